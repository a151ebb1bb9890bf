"""One schema for each file: every record and span is loaded exactly, counted, or rejected."""

import csv
import json
import random
import zipfile
from collections import Counter

import pytest
import regex
from helpers import FIXTURES_DIRECTORY, tag_strings_to_spans

from seqtag_dataset import load_dataset
from seqtag_dataset.core.options import CorpusOptions, ReadMode
from seqtag_dataset.errors import FileError
from seqtag_dataset.files.discovery import find_splits, resolve_single_file
from seqtag_dataset.formats.detection import open_source_reader

CASE_DIRECTORY = FIXTURES_DIRECTORY / "span-faults"
CASES = json.loads((CASE_DIRECTORY / "expected.json").read_text("utf-8"))
ANNOTATOR_ARCHIVE = CASE_DIRECTORY / "doccano_file_per_annotator.zip"
TEXT = "Ana Roe left Oslo."
PERSON, LOCATION = [0, 7, "PER"], [13, 17, "LOC"]
BOTH_ENTITIES = [("Ana Roe", "PER"), ("Oslo", "LOC")]


def format_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def write_file(tmp_path):
    def write_export(content, name="export.jsonl"):
        text = content if isinstance(content, str) else format_lines(content)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_export


def open_path(path, mode=ReadMode.GOLD, **options):
    return open_source_reader(resolve_single_file(str(path)), CorpusOptions(**options), mode)


def read_documents(reader):
    """Return each document's id and its sorted entities, as text and type."""
    documents = []
    for sentence in reader.read_sentences():
        if not sentence.offsets or sentence.offsets[0][0] == 0:
            documents.append((sentence.document, []))
        documents[-1][1].extend((" ".join(sentence.words[a:b]), t) for a, b, t in sentence.spans)
    return [(document_id, sorted(entities)) for document_id, entities in documents]


def read_entities(path, mode=ReadMode.GOLD, **options):
    return [entities for _, entities in read_documents(open_path(path, mode, **options))]


def make_objects(*triples, **extra):
    return [{"start": start, "end": end, "label": t, **extra} for start, end, t in triples]


def make_results(*triples):
    values = ({"start": start, "end": end, "labels": [t]} for start, end, t in triples)
    return {"result": [{"type": "labels", "value": value} for value in values]}


# The cases allow an error for these, but their keys and offsets are unambiguous.
READABLE_CASES = regex.compile("rasa_style|begin_end|inclusive|utf8|doccano_grapheme|to_name")


@pytest.mark.parametrize("name", CASES)
def test_fault_case(name):
    case, error = CASES[name], None
    path = CASE_DIRECTORY / name.partition("#")[0]
    try:
        rows = load_dataset(path, split="train", streaming=True, **case.get("options", {}))
    except FileError as raised:
        error = str(raised).replace(str(path), "")
    if error is not None:
        assert "or_error" in case and not READABLE_CASES.match(name), error
        assert case["or_error"] in error and case.get("not_mentioned", "\0") not in error
        return
    tag_names, rows = rows.features["ner_tags"].feature.names, list(rows)
    entities = [
        [" ".join(row["tokens"][start:end]), type_]
        for row in rows
        for start, end, type_ in tag_strings_to_spans([tag_names[tag] for tag in row["ner_tags"]])
    ]
    assert sorted(entities) == sorted(case["entities"])
    assert len(rows) == case.get("documents", len(rows))


SCORED = [{"text": "Oslo", "type": "LOC", "start": 13, "end": 17, "score": 0.5}]
WORDS = {"tokens": ["Ana", "Oslo"], "ner_tags": ["B-PER", "O"]}
PREDICTION_RECORDS = {
    "spans": lambda found: {"text": TEXT, "label": [PERSON], "entities": SCORED * found},
    "spans of a rejected record": lambda found: {
        "text": TEXT,
        "spans": make_objects(PERSON),
        "answer": "reject",
        "entities": SCORED * found,
    },
    "spans of a task": lambda found: {
        "data": {"text": TEXT},
        "annotations": [make_results(PERSON)],
        "predictions": [make_results(PERSON)],
        "entities": SCORED * found,
    },
    "spans of words": lambda found: {
        **WORDS,
        "entities": [{**SCORED[0], "start": 1, "end": 2}] * found,
    },
    "label-studio": lambda found: {
        "data": {"text": TEXT},
        "annotations": [make_results(PERSON)],
        "predictions": [make_results(PERSON), make_results(*[LOCATION] * found)],
    },
    "label-studio without annotations": lambda found: {
        "data": {"text": TEXT, "label": [PERSON]},
        "predictions": [make_results(*[LOCATION] * found)],
    },
    "doccano": lambda found: {
        "id": 1,
        "text": TEXT,
        "label": [LOCATION] * found,
        "meta": {"label": [PERSON]},
    },
    "another system's key": lambda found: {
        "text": TEXT,
        "entities": make_objects(PERSON),
        "predicted_spans": [LOCATION] * found,
    },
    "jsonl": lambda found: {**WORDS, "ner_tags": ["O", "B-LOC" if found else "O"]},
}


@pytest.mark.parametrize("make_record", PREDICTION_RECORDS.values(), ids=PREDICTION_RECORDS)
def test_predictions_mode_reads_only_predictions(write_file, make_record):
    records = [make_record(False)] * 301
    assert read_entities(write_file(records), ReadMode.PREDICTIONS) == [[]] * 301
    path = write_file([*records, make_record(True)])
    assert read_entities(path, ReadMode.PREDICTIONS) == [[]] * 301 + [[("Oslo", "LOC")]]


def test_first_prediction_in_record_10001(write_file):
    records = [{"text": "A", "label": [[0, 1, "PER"]], "entities": []}] * 10_000
    path = write_file([*records, PREDICTION_RECORDS["spans"](True)])
    assert open_path(path, ReadMode.PREDICTIONS).tag_parser.first_line_by_type == {"LOC": 10_001}


def test_annotations_are_predictions_only_on_request(write_file):
    task = {"data": {"text": TEXT}, "annotations": [make_results(PERSON)], "predictions": []}
    with pytest.raises(FileError, match="tag_column='annotations'"):
        read_entities(write_file([task]), ReadMode.PREDICTIONS)
    entities = read_entities(write_file([task]), ReadMode.PREDICTIONS, tag_column="annotations")
    assert entities == [[("Ana Roe", "PER")]]


VALID = json.dumps({"text": TEXT, "label": [PERSON]})
INVALID_RECORDS = {
    "nested more than 100": VALID[:-1] + ', "x": ' + "[" * 600 + "]" * 600 + "}",
    "more than 100 levels": VALID[:-1] + ', "x": ' + "[" * 60_000 + "]" * 60_000 + "}",
    "too many digits": VALID[:-1] + ', "x": ' + "9" * 5000 + "}",
    "'text' is": json.dumps({"text": "\ud83d", "label": []}),
    "the id": json.dumps({"id": "\ud83d", "text": TEXT, "label": []}),
    "the type": json.dumps({"text": TEXT, "label": [[0, 3, "\ud83d"]]}),
    "'label' is 3": json.dumps({"text": TEXT, "label": 3}),
    "needs a start": json.dumps({"text": TEXT, "label": make_objects(PERSON)}),
    "known shape": json.dumps({"text": TEXT, "label": [], "entities": [{"from": 0, "to": 3}]}),
}


@pytest.mark.parametrize("template", ["{}\n{}\n", "[{},\n{}]"], ids=["lines", "array"])
@pytest.mark.parametrize("expected", INVALID_RECORDS)
def test_invalid_record_is_rejected_with_its_line(write_file, expected, template):
    with pytest.raises(FileError, match=expected) as raised:
        read_entities(write_file(template.format(VALID, INVALID_RECORDS[expected])))
    assert raised.value.line == 2


def test_predictions_must_be_list(write_file):
    path = write_file([{"data": {"text": TEXT}, "predictions": 3}])
    with pytest.raises(FileError, match="'predictions' is 3"):
        read_entities(path, ReadMode.PREDICTIONS)


def test_array_accepts_all_that_python_writes(write_file):
    record = {"text": TEXT, "label": [PERSON, LOCATION], "x": [float("nan"), 2**70, "\ud83d"]}
    assert read_entities(write_file(json.dumps([record]))) == [BOTH_ENTITIES]


def test_list_inside_record_is_not_unwrapped(write_file):
    attachments = [{"text": "Bo", "label": [[0, 2, "PER"]]}]
    record = {"review": TEXT, "ner": [PERSON, LOCATION], "documents": attachments}
    assert read_entities(write_file([record] * 2)) == [BOTH_ENTITIES] * 2


def test_missing_span_key_is_unannotated_unless_kept():
    path = CASE_DIRECTORY / "records_without_label_key.jsonl"
    reader = open_path(path)
    assert len(read_documents(reader)) == 1 and reader.skipped_counts == {"unannotated record": 2}
    assert len(read_entities(path, empty_records="keep")) == 3


def test_check_shows_schema(run_seqtag):
    status, output = run_seqtag("check", CASE_DIRECTORY / "presidio.json")
    assert status == 0 and "full_text" in output
    assert "start_position, end_position, entity_type" in output
    _, output = run_seqtag("check", CASE_DIRECTORY / "utf8_byte_offsets.jsonl", "--json")
    assert json.loads(output)["files"][0]["offsets"] == "utf-8"


def test_offsets_that_fit_no_unit_are_rejected(write_file):
    path = write_file([{"text": TEXT, "label": [[1, 8, "PER"], [14, 18, "LOC"]]}] * 3)
    with pytest.raises(FileError, match=r"'na Roe '.*offsets='characters'"):
        read_entities(path)
    assert list(map(len, read_entities(path, offsets="characters"))) == [2, 2, 2]


def test_ambiguous_offset_unit_is_rejected(write_file):
    path = write_file([{"text": TEXT, "label": [[13, 16, "LOC"]]}])
    with pytest.raises(FileError, match="'Oslo' with offsets='inclusive'"):
        read_entities(path)
    assert read_entities(path, offsets="inclusive") == [[("Oslo", "LOC")]]


def test_korean_particles_do_not_imply_inclusive_offsets(write_file):
    path = write_file([{"text": "민수는 서울에 갔다", "label": [[0, 2, "PER"], [4, 6, "LOC"]]}] * 9)
    reader = open_path(path)
    assert reader.describe_format()["offsets"] == "characters"


def test_offset_inside_character_is_bad_span(write_file):
    path = write_file([{"text": "Zoë left", "label": [[0, 3, "PER"]]}])
    with pytest.raises(FileError, match="inside a character"):
        read_entities(path, offsets="utf-8")


@pytest.mark.parametrize("bad_count, suggests_drop", [(1, True), (3, False)])
def test_drop_is_suggested_only_if_most_spans_are_valid(write_file, bad_count, suggests_drop):
    labels = [[[50, 60, "PER"]]] * bad_count + [[PERSON]] * 2
    with pytest.raises(FileError) as raised:
        read_entities(write_file([{"text": TEXT, "label": label} for label in labels]))
    assert ("bad_spans" in raised.value.reason) == suggests_drop


def make_prodigy_record(annotator, *triples, view="ner_manual", answer="accept"):
    spans = make_objects(*triples)
    keys = {"_input_hash": 1, "_annotator_id": annotator, "_view_id": view}
    return {"text": TEXT, "spans": spans, "answer": answer, **keys}


def test_prodigy_copies_are_one_document(write_file):
    binary = [make_prodigy_record("a", span, view="ner") for span in (PERSON, LOCATION)]
    binary.append(make_prodigy_record("a", [8, 12, "ORG"], view="ner", answer="reject"))
    assert read_entities(write_file(binary)) == [BOTH_ENTITIES]
    path = CASE_DIRECTORY / "prodigy_annotators_differ.jsonl"
    assert read_entities(path, annotator="a") == [BOTH_ENTITIES]
    assert read_entities(path, annotator=["c", "b"]) == [BOTH_ENTITIES[:1]]


def test_annotator_selects_doccano_member_file(write_file, tmp_path):
    for name, label in {"admin": [], "jon": [PERSON], "mira": [PERSON, LOCATION]}.items():
        write_file([{"id": 1, "text": TEXT, "label": label}], f"{name}.jsonl")
    with pytest.raises(FileError, match=r"annotator.*'jon', 'mira'"):
        read_entities(tmp_path)
    assert read_entities(tmp_path, annotator=["admin", "mira"]) == [BOTH_ENTITIES]


def test_files_of_different_splits_are_not_copies(write_file, tmp_path):
    for name in ("train", "test"):
        write_file([{"id": 1, "text": TEXT, "label": [PERSON]}], f"{name}.jsonl")
    assert [len(sources[0].parts) for sources in find_splits(tmp_path).values()] == [0, 0]


def test_data_files_select_members_of_archive():
    data_files = {"train": "j*.jsonl", "test": "mira.jsonl"}
    data = load_dataset(ANNOTATOR_ARCHIVE, data_files=data_files, streaming=True)
    labelled = {name: [any(row["ner_tags"]) for row in rows] for name, rows in data.items()}
    assert labelled == {"train": [False, True, True], "test": [True, False, False]}
    with pytest.raises(FileError, match=r"zip/nobody\.jsonl"):
        find_splits(ANNOTATOR_ARCHIVE, "nobody.jsonl")


@pytest.mark.parametrize(
    "pattern, is_rejected",
    [
        ("x" * 142 + "." * 439, True),
        ("x." * 40 + "." * 30, True),
        ("x" * 500 + "..", False),
        ("x........." * 30 + "." * 20, False),
        ("x" * 50 + "." * 40 + "x" * 50 + "." * 30, False),
    ],
    ids=["unfinished", "half empty", "short run", "sparse", "clustered"],
)
def test_final_run_of_empty_records(write_file, pattern, is_rejected):
    path = write_file([{"text": TEXT, "label": [PERSON] * (flag == "x")} for flag in pattern])
    if is_rejected:
        with pytest.raises(FileError, match="empty_records"):
            open_path(path)
    else:
        assert len(read_entities(path)) == len(pattern)


def test_accepted_empty_records_are_gold(write_file):
    records = [{"text": TEXT, "spans": [PERSON] * (n < 20), "answer": "accept"} for n in range(60)]
    assert len(read_entities(write_file(records))) == 60


def test_unsupported_exports_are_named(write_file, tmp_path):
    with zipfile.ZipFile(tmp_path / "project.zip", "w") as archive:
        archive.writestr("exportedproject.json", "{}")
        archive.writestr("source/a.txt", TEXT)
    job = {"annotations": {"entities": [{"startOffset": 0, "endOffset": 7, "label": "PER"}]}}
    manifest = write_file([{"source": TEXT, "job": job, "job-metadata": {}}], "output.manifest")
    for path, name in ((tmp_path / "project.zip", "INCEpTION"), (manifest, "Ground Truth")):
        with pytest.raises(FileError, match=f"(?s){name}.*not supported.*from_dataset"):
            load_dataset(path)


@pytest.mark.parametrize("separator", ",;\t")
def test_table_cells_keep_their_white_space(tmp_path, separator):
    rows = [["Export", ""], ["text", "spans"], [f"A\r\n\r\n {TEXT}", [(6, 13, "PER")]], [TEXT, ""]]
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    reader = open_path(tmp_path / "rows.csv", offsets="characters")
    assert read_documents(reader) == [("0", [("Ana Roe", "PER")])]
    assert reader.skipped_counts == {"unannotated record": 1}


def test_space_after_each_separator_is_not_part_of_text(write_file):
    path = write_file(f"id; text; spans\n1; {TEXT}; {[PERSON, LOCATION]}\n", "rows.csv")
    assert read_entities(path) == [BOTH_ENTITIES]


MEASURE_LENGTH = {
    "characters": len,
    "utf-16": lambda text: len(text.encode("utf-16-le")) // 2,
    "utf-8": lambda text: len(text.encode()),
    "graphemes": lambda text: len(regex.findall(r"\X", text)),
    "crlf": lambda text: len(text.replace("\r\n", "\n")),
    "inclusive": len,
}
NAMES = ["Ana Roe", "Zoë Müller", "Oslo", "Tromsø", "Harrow Steel"]
FILLERS = ["left", "saw the", "🎉 met", "cafe\u0301 near", "wrote\r\nto", "and, later,"]
SPAN_FIELDS = [None, ("start", "end", "label"), ("start_offset", "end_offset", "type")]


def make_random_export(rng):
    """Return records in a random schema and offset unit, and each id's entities."""
    unit, fields = rng.choice(list(MEASURE_LENGTH)), rng.choice(SPAN_FIELDS)
    text_key, span_key = rng.choice(["text", "content"]), rng.choice(["label", "spans", "found"])
    has_quotes = fields and rng.random() < 0.3
    records, expected = [], {}
    for index in range(rng.randrange(6, 12)):
        text, spans, entities = "We", [], []
        for _ in range(rng.choice([0, 2, 3]) if index else 3):
            name, type_ = rng.choice(NAMES), rng.choice("AB")
            text += f" {rng.choice(FILLERS)} "
            start, end = MEASURE_LENGTH[unit](text), MEASURE_LENGTH[unit](text + name)
            triple = [start, end - (unit == "inclusive"), type_]
            quote = {"text": name} if has_quotes else {}
            spans.append(dict(zip(fields, triple, strict=True), **quote) if fields else triple)
            entities.append((name, type_))
            text += name
        records.append({"id": index, text_key: f"{text} today.", span_key: spans})
        expected[str(index)] = sorted(entities)
    rng.shuffle(records)
    return records, expected, text_key, span_key


def mutate_key(rng, mapping, key):
    mutation = rng.choice(["rename", "remove", "null"])
    if key in mapping and mutation == "null":
        mapping[key] = None
    elif key in mapping and (value := mapping.pop(key)) is not None and mutation == "rename":
        mapping[rng.choice(["other", "entities", "body"])] = value


def test_mutated_export_is_loaded_exactly_counted_or_rejected(write_file):
    outcomes = Counter()
    for seed in range(240):
        rng = random.Random(seed)
        records, expected, text_key, span_key = make_random_export(rng)
        mutation = rng.choice(["none", "copy", "empty copy", "text", "spans", "field"])
        for record in rng.sample(records, rng.choice([1, 2, len(records)])):
            if mutation.endswith("copy"):
                copy = {**record, span_key: []} if mutation == "empty copy" else record
                records.insert(rng.randrange(len(records)), copy)
            elif mutation in ("text", "spans"):
                mutate_key(rng, record, text_key if mutation == "text" else span_key)
            elif mutation == "field" and record[span_key]:
                span = rng.choice(record[span_key])
                if isinstance(span, dict):
                    mutate_key(rng, span, rng.choice(list(span)))
                else:
                    span[rng.randrange(3)] = None
        path = write_file(records if seed % 2 else json.dumps(records, indent=1))
        try:
            reader = open_path(path)
            documents = read_documents(reader) if reader.is_labeled else None
        except FileError as error:
            # Only a mutation, or too few spans to tell the unit, is a reason to reject.
            assert mutation in ("text", "spans", "field") or "offsets=" in error.reason, seed
            documents = None
        outcomes[documents is None] += 1
        if documents is not None:
            assert all(entities == expected[key] for key, entities in documents), seed
            assert len(dict(documents)) == len(documents), seed
            assert len(documents) + reader.skipped_counts.total() == len(records), seed
            assert mutation == "spans" or len(documents) == len(expected), seed
    assert outcomes[False] > 120 and outcomes[True] > 30, outcomes
