"""An ambiguous export is rejected with a hint that works; an unambiguous one needs no option."""

import csv
import json
import random
import warnings

import pytest

from seqtag_dataset.core.options import CorpusOptions, ReadMode
from seqtag_dataset.errors import FileError
from seqtag_dataset.files.discovery import resolve_single_file
from seqtag_dataset.formats.detection import open_source_reader

TEXT = "Ana Roe left Oslo."
PERSON, LOCATION = [0, 7, "PER"], [13, 17, "LOC"]
BOTH_ENTITIES = [("Ana Roe", "PER"), ("Oslo", "LOC")]
GOLD_RECORD = {"text": TEXT, "label": [PERSON, LOCATION]}


@pytest.fixture
def write_records(tmp_path):
    def write_export(records, name="export.jsonl"):
        with open(tmp_path / name, "w", newline="") as file:
            if name.endswith(".csv"):
                csv.writer(file).writerows(records)
            else:
                file.writelines(json.dumps(record) + "\n" for record in records)
        return tmp_path / name

    return write_export


def read_entities(path, mode=ReadMode.GOLD, **options):
    reader = open_source_reader(resolve_single_file(str(path)), CorpusOptions(**options), mode)
    return [
        [(" ".join(sentence.words[start:end]), type_) for start, end, type_ in sentence.spans]
        for sentence in reader.read_sentences()
    ]


def make_objects(*triples):
    return [{"start": start, "end": end, "label": type_} for start, end, type_ in triples]


@pytest.mark.parametrize(
    "text, span, unit, expected",
    [
        (TEXT, [0, 6, "PER"], "inclusive", "Ana Ro"),
        ("🎉 Ana Roe left", [3, 10, "PER"], "utf-16", "na Roe"),
        ("Zoë met Ana today", [9, 12, "PER"], "utf-8", "na"),
    ],
)
def test_predicted_offsets_are_not_corrected(write_records, text, span, unit, expected):
    path = write_records([{"text": text, "label": [span]}] * 4)
    corrected = read_entities(path)
    with pytest.warns(UserWarning, match=f"offsets='{unit}'"):
        assert read_entities(path, ReadMode.PREDICTIONS) == [[(expected, "PER")]] * 4 != corrected
    assert read_entities(path, ReadMode.PREDICTIONS, offsets=unit) == corrected
    quoted_span = {**make_objects(span)[0], "text": corrected[0][0][0]}
    path = write_records([{"text": text, "label": [quoted_span]}] * 4)
    assert read_entities(path, ReadMode.PREDICTIONS) == corrected


def test_predictions_may_all_split_words(write_records):
    path = write_records([{"text": TEXT, "label": [[1, 5, "PER"]]}] * 4)
    assert read_entities(path, ReadMode.PREDICTIONS) == [[("na R", "PER")]] * 4


@pytest.mark.parametrize(
    "key, value", [("llm", []), ("llm", None), ("y_pred", None), ("llm", [{"name": "Oslo"}])]
)
def test_copied_gold_is_not_scored_as_predictions(run_seqtag, write_records, key, value):
    gold = write_records([GOLD_RECORD], "gold.jsonl")
    predicted = write_records([{**GOLD_RECORD, key: value}])
    status, output = run_seqtag("score", gold, predicted)
    assert f"--predicted-column label or --predicted-column {key}" in f"{status} {output}"
    if not value:
        _, output = run_seqtag("score", gold, predicted, "--predicted-column", key, "--json")
        assert json.loads(output)["f1"] == 0


def test_tool_keys_are_not_taken_for_predictions(run_seqtag, write_records):
    path = write_records([{**GOLD_RECORD, "Comments": [], "topics": ["travel"], "model": "a"}])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert json.loads(run_seqtag("score", path, path, "--json")[1])["f1"] == 1


@pytest.mark.parametrize(
    "pattern",
    [
        "x" * 20 + "." * 79 + "x",
        "." * 80 + "x" * 20,
        "x" * 35 + "." * 30 + "x" * 35,
        ("x" * 20 + "." * 30) * 2,
    ],
    ids=["last labelled", "newest first", "one gap", "two gaps"],
)
def test_unannotated_run_is_rejected_at_any_position(write_records, pattern):
    path = write_records([{"text": TEXT, "label": [PERSON] * (flag == "x")} for flag in pattern])
    with pytest.raises(FileError, match="empty_records"):
        read_entities(path)
    assert len(read_entities(path, empty_records="drop")) == pattern.count("x")


@pytest.mark.parametrize("labelled_fraction", [0.02, 0.1, 0.5])
def test_true_negatives_need_no_option(write_records, labelled_fraction):
    rng = random.Random(0)
    for _ in range(3):
        labels = [[PERSON] * (rng.random() < labelled_fraction) for _ in range(150)]
        assert (
            len(read_entities(write_records({"text": "Ana Roe", "label": x} for x in labels)))
            == 150
        )


@pytest.mark.parametrize("other_records", [[], [GOLD_RECORD]], ids=["alone", "beside spans"])
@pytest.mark.parametrize(
    "extra",
    [
        {"pii": [{"kind": "PER", "span": [0, 7]}]},
        {"pii": [{"kind": "LOC", "offset": 13, "length": 4}]},
        {"pii": {"PER": [[0, 7]]}},
        {"meta": {"entities": [PERSON]}},
    ],
)
def test_unknown_spans_beside_empty_list_are_rejected(write_records, extra, other_records):
    path = write_records([*other_records, {"text": TEXT, "label": [], **extra}])
    with pytest.raises(FileError, match="not a known shape"):
        read_entities(path)
    assert read_entities(path, tag_column="label")[-1] == []


def test_metadata_lists_are_not_spans(write_records):
    shared = {"sections": [{"title": "a", "from": 0, "to": 7}], "meta": {"label": [PERSON]}}
    negative = {"text": TEXT, "label": [], "images": [{"name": "a", "size": [640, 480]}]}
    path = write_records([{**negative, **shared}, {**GOLD_RECORD, **shared}])
    assert read_entities(path) == [[], BOTH_ENTITIES]


def make_prodigy_records(*passes):
    keys = {"text": TEXT, "_input_hash": 1, "_annotator_id": "a", "answer": "accept"}
    return [{**keys, "_task_hash": task, "spans": make_objects(*spans)} for task, spans in passes]


@pytest.mark.parametrize("annotator", [None, "a"])
def test_prodigy_passes_are_joined(write_records, annotator):
    for later in ([LOCATION], [PERSON, LOCATION]):
        path = write_records(make_prodigy_records((1, [PERSON]), (2, later), (3, [])))
        assert read_entities(path, annotator=annotator) == [BOTH_ENTITIES]
    path = write_records(make_prodigy_records((1, [PERSON]), (2, [[13, 17, "PER"]])))
    with pytest.raises(FileError, match=r"merge .* correct spans$"):
        read_entities(path, annotator=annotator)


def test_corrected_answer_needs_annotator(write_records):
    path = write_records(make_prodigy_records((1, [[0, 7, "ORG"]]), (1, [PERSON])))
    with pytest.raises(FileError, match="annotator='a' to use that annotator's last"):
        read_entities(path)
    assert read_entities(path, annotator="a") == [BOTH_ENTITIES[:1]]


def test_hint_for_one_record_per_span_keeps_all_spans(write_records):
    path = write_records([{"id": 1, "text": TEXT, "label": [span]} for span in (PERSON, LOCATION)])
    with pytest.raises(FileError, match="merge its records"):
        read_entities(path)


def test_predictions_are_gold_only_on_request(write_records):
    pending = {"text": TEXT, "prediction": make_objects(PERSON), "annotation": None}
    with pytest.raises(FileError, match="tag_column='prediction'"):
        read_entities(write_records([pending]))
    assert read_entities(write_records([pending]), tag_column="prediction") == [BOTH_ENTITIES[:1]]
    annotated = {**pending, "annotation": make_objects(LOCATION)}
    path = write_records([pending, annotated, {**annotated, "status": "Discarded"}])
    assert read_entities(path) == [BOTH_ENTITIES[1:]]


def make_typed_record(**columns):
    spans = [{"start": start, "end": end} for start, end, _ in (PERSON, LOCATION)]
    for key, values in columns.items():
        spans = [{**span, key: value} for span, value in zip(spans, values, strict=True)]
    return {"text": TEXT, "spans": spans}


def test_type_field_is_resolved_or_requested(write_records):
    types, names, constant = ["PER", "LOC"], ["Ana Roe", "Oslo"], ["entity"] * 2
    for columns in ({"label": names, "type": types}, {"label": types, "type": constant}):
        assert read_entities(write_records([make_typed_record(**columns)])) == [BOTH_ENTITIES]
    for key, columns in {
        "tag": {"type": constant},
        "type": {"label": ["T1", "T2"]},
        "kind": {"entity": names},
    }.items():
        path = write_records([make_typed_record(**columns, **{key: types})])
        with pytest.raises(FileError, match=f"tag_column='spans.{key}'"):
            read_entities(path)
        assert read_entities(path, tag_column=f"spans.{key}") == [BOTH_ENTITIES]


@pytest.mark.parametrize("repeat_count", [1, 100])
def test_table_with_one_span_per_row_is_rejected(write_records, repeat_count):
    rows = [[TEXT, *PERSON], [TEXT, *LOCATION]] * repeat_count
    with pytest.raises(FileError, match=r"(?s)one span on each row.*from_dataset"):
        read_entities(write_records([["text", "start", "end", "label"], *rows], "rows.csv"))


def test_table_of_words_may_have_offsets(write_records):
    rows = [["word", "start", "end", "tag"], ["Ana", 0, 3, "B-PER"], ["left", 4, 8, "O"]]
    assert read_entities(write_records(rows, "rows.csv")) == [[("Ana", "PER")]]


@pytest.mark.parametrize(
    "literal",
    [
        json.dumps([PERSON, LOCATION]),
        str({"entities": [tuple(PERSON), tuple(LOCATION)]}),
        "[{}\n {}]".format(*make_objects(PERSON, LOCATION)),
    ],
    ids=["json", "spacy", "numpy"],
)
def test_serialized_span_lists_are_parsed(write_records, literal):
    rows = [["text", "annotation"], [TEXT, "[]"], [TEXT, literal]]
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    for path in (write_records(rows, "rows.csv"), write_records(records)):
        assert read_entities(path) == [[], BOTH_ENTITIES]


@pytest.mark.parametrize(
    "kind, value", [("textarea", {"text": ["note"]}), ("rating", {"rating": 3})]
)
def test_label_studio_region_notes_are_ignored(write_records, kind, value):
    results = [
        {"id": "a", "type": "labels", "value": {"start": 0, "end": 7, "labels": ["PER"]}},
        {"id": "b", "type": kind, "value": {"start": 8, "end": 12, **value}},
    ]
    path = write_records([{"data": {"text": TEXT}, "annotations": [{"result": results}]}])
    assert read_entities(path) == [BOTH_ENTITIES[:1]]


@pytest.mark.parametrize("end", [1, 2])
def test_quotes_select_unit_of_word_offsets(write_records, end):
    span = {"start": 0, "end": end, "type": "PER", "text": "Ana Roe"}
    path = write_records([{"tokens": TEXT.split(), "entities": [span]}])
    assert read_entities(path) == [BOTH_ENTITIES[:1]]


def test_check_warns_of_split_words(run_seqtag, write_records):
    path = write_records([GOLD_RECORD] * 3 + [{"text": TEXT, "label": [[0, 5, "PER"]]}])
    assert "a word is split by 1 span" in run_seqtag("check", path, "--json")[1]
