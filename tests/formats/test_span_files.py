"""Exports of annotation tools give exactly their spans, through every entry point."""

import json
import random
import tracemalloc

import datasets
import pytest
from helpers import (
    CORPORA_DIRECTORY,
    FIXTURES_DIRECTORY,
    get_tagged_sentences,
    reconstruct_documents,
)

from seqtag_dataset import SeqTagError, export, from_dataset, load_dataset, mix, write_conll
from seqtag_dataset.formats import json_files

CASE_DIRECTORY = FIXTURES_DIRECTORY / "span-cases"
REAL_EXPORT_DIRECTORY = CORPORA_DIRECTORY.parent / "spans"
CASES = json.loads((CASE_DIRECTORY / "expected.json").read_text("utf-8"))
TEXT = "Ana Roe left. Oslo slept."
SPANS = [[0, 7, "PER"], [14, 18, "LOC"]]
EXPECTED_DOCUMENTS = [(TEXT, [(0, 7, "PER"), (14, 18, "LOC")])]


@pytest.fixture
def write_file(tmp_path):
    def write_export(content, name="export.json"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return path

    return write_export


def get_entities(rows):
    return [
        sorted([text[a:b], t] for a, b, t in spans) for text, spans in reconstruct_documents(rows)
    ]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_span_case(name, streaming):
    case = CASES[name]
    options = {"split": "train", "streaming": streaming, **case.get("options", {})}
    if "entities" in case:
        actual = get_entities(load_dataset(CASE_DIRECTORY / name, **options))
        assert actual == list(map(sorted, case["entities"]))
        return
    with pytest.raises(SeqTagError, match=case["error_mentions"]) as raised:
        load_dataset(CASE_DIRECTORY / name, **options)
    assert f"{name}:{case.get('error_line', 2)}: record " in str(raised.value)
    if "with_drop" in case:
        with pytest.warns(UserWarning, match="dropped 1 bad span"):
            rows = load_dataset(CASE_DIRECTORY / name, bad_spans="drop", **options)
        assert get_entities(rows) == case["with_drop"]


@pytest.mark.skipif(not REAL_EXPORT_DIRECTORY.is_dir(), reason="the real exports are not here")
@pytest.mark.parametrize(
    "directory, split, suffix, document_count",
    [
        ("doccano-setswana", "train", "", 454),
        ("label-studio-museum", "train", "", 261),
        ("prodigy-fashion", "train", "-training", 1235),
        ("prodigy-fashion", "validation", "-eval", 500),
        ("brat-litbank", "train", "-train", 80),
        ("brat-litbank", "validation", "-dev", 10),
        ("brat-litbank", "test", "-test", 10),
    ],
)
def test_real_export(directory, split, suffix, document_count):
    actual = reconstruct_documents(load_dataset(REAL_EXPORT_DIRECTORY / directory, split=split))
    lines = (
        (REAL_EXPORT_DIRECTORY / "expected" / f"{directory}{suffix}.tsv").read_text().splitlines()
    )
    spans = [
        f"{index}\t{a}\t{b}\t{t}"
        for index, (_, document_spans) in enumerate(actual)
        for a, b, t in document_spans
    ]
    assert len(actual) == document_count and sorted(spans) == sorted(lines)
    if directory == "brat-litbank":
        files = sorted((REAL_EXPORT_DIRECTORY / directory / suffix[1:]).glob("*.txt"))
        assert [text for text, _ in actual] == [file.read_bytes().decode() for file in files]


def make_random_document(rng):
    parts = [*"aZé北ก서1.,-'!\n \t\u200e\u0301😀", "Dr.", " the ", ". Then ", "\r\n\r\n", "🇳🇴"]
    text = "x" + "".join(rng.choices(parts, k=rng.randrange(40)))
    visible = [i for i, c in enumerate(text) if not c.isspace() and c != "\u200e"]
    spans = set()
    for _ in range(rng.randrange(6)):
        start, last = sorted(rng.choices(visible, k=2))
        if not any(a < start < b <= last or start < a <= last < b - 1 for a, b, _ in spans):
            spans.add((start, last + 1, rng.choice(["A", "B b"])))
    return text, sorted(spans)


@pytest.mark.parametrize("unit", ["characters", "utf-16"])
def test_random_spans_round_trip(write_file, unit):
    def convert_offset(text, offset):
        return len(text[:offset].encode("utf-16-le")) // 2 if unit == "utf-16" else offset

    rng = random.Random(unit)
    documents = [make_random_document(rng) for _ in range(1500)]
    records = [
        {
            "text": text,
            "spans": [
                {
                    "start": convert_offset(text, a),
                    "end": convert_offset(text, b),
                    "type": t,
                    "text": text[a:b],
                }
                for a, b, t in spans
            ],
        }
        for text, spans in documents
    ]
    assert reconstruct_documents(load_dataset(write_file(records), split="train")) == documents


SPAN_OBJECTS = [{"start": a, "end": b, "label": t} for a, b, t in SPANS]


def make_task(data, *text_names):
    """The first span is on the text `text_names[0]`; a second is there too, or on the other text."""
    second_name, result_type = (
        (text_names[0], "taxonomy") if text_names[-1] == "taxonomy" else (text_names[-1], "labels")
    )
    results = [
        {
            "id": t,
            "type": result_type,
            "to_name": name,
            "value": {"start": a, "end": b, result_type: [[t] if result_type == "taxonomy" else t]},
        }
        for (a, b, t), name in zip(SPANS, (text_names[0], second_name), strict=True)
    ]
    return {"data": data, "annotations": [{"result": results}]}


EQUIVALENT_EXPORTS = {
    "one object over several lines": json.dumps({"text": TEXT, "label": SPANS}, indent=1),
    "older doccano": json.dumps({"id": 1, "data": TEXT, "labels": SPANS}),
    "pairs on lines": json.dumps([TEXT, {"entities": SPANS}]) + "\r\n",
    "pairs in a wrapper": {"classes": ["PER"], "annotations": [None, [TEXT, {"entities": SPANS}]]},
    "a mark and a comma too many": f"\ufeff[{json.dumps({'text': TEXT, 'label': SPANS})},]",
    "offsets as floats": [{"text": TEXT, "label": [[float(a), float(b), t] for a, b, t in SPANS]}],
    "a rejected span": [
        {
            "text": TEXT,
            "spans": [*SPAN_OBJECTS, {"start": 8, "end": 9, "label": "X", "answer": "reject"}],
        }
    ],
    "other data beside the text": [{"text": TEXT, "data": {"source": "an email"}, "label": SPANS}],
    "words beside a text of another name": [
        {"content": TEXT, "tokens": TEXT.split(), "entities": SPAN_OBJECTS}
    ],
    "a taxonomy on the second text": [make_task({"text": "x", "note": TEXT}, "note", "taxonomy")],
    "words beside the text": [{"text": TEXT, "tokens": TEXT.split(), "entities": SPAN_OBJECTS}],
    "the quoted field of several": [
        {
            "title": "x",
            "note": TEXT,
            "spans": [{**SPAN_OBJECTS[0], "text": "Ana Roe"}, SPAN_OBJECTS[1]],
        }
    ],
}


@pytest.mark.parametrize("content", EQUIVALENT_EXPORTS.values(), ids=EQUIVALENT_EXPORTS)
def test_export_matches_clean_equivalent(write_file, content):
    assert (
        reconstruct_documents(load_dataset(write_file(content), split="train"))
        == EXPECTED_DOCUMENTS
    )


INVALID_EXPORTS = {
    "cut short": (json.dumps([{"text": TEXT, "label": SPANS}] * 2)[:-9], "not valid JSON near"),
    "an unknown shape": ([{"text": TEXT, "ents": [{"from": 0, "to": 3}]}], "from_dataset"),
    "texts alone": ([{"text": TEXT}], "(?s)no spans.*from_dataset"),
    "two kinds of span": ([{"text": TEXT, "label": SPANS, "entities": SPAN_OBJECTS}], "tag_column"),
    "two texts": ([{"a": TEXT, "b": TEXT, "label": SPANS}], "text_column"),
    "spans on two texts": (
        [make_task({"text": TEXT, "title": TEXT}, "text", "title")],
        "text_column",
    ),
    "words or characters": (
        [
            {
                "text": "Christopher left",
                "tokens": ["Christopher", "left"],
                "spans": [{"start": 0, "end": 1, "type": "X"}],
            }
        ],
        "token_column='tokens'",
    ),
    "an empty list of types": (
        [{"text": TEXT, "x": [{"start": 0, "end": 3, "labels": []}]}],
        "has no type",
    ),
    "triples beside words": (
        [{"key": "abc", "tokens": ["a"], "ner": [[0, 1, "X"]]}],
        "from_dataset",
    ),
    "no text": ([{"text": TEXT, "label": SPANS}, {"label": SPANS}], "record 2: 'text' is None"),
    "no type": ([{"text": TEXT, "spans": [SPAN_OBJECTS[0], {"start": 1, "end": 2}]}], "and a type"),
    "half a character": ([{"text": "\ud83d a", "label": [[2, 3, "X"]]}], "not valid text"),
    "a blank span": ([{"text": TEXT, "label": [[3, 4, "X"]]}], r"Ana\[ \]Roe.*white space"),
    "either unit": ([{"text": "😀 a , b", "label": [[3, 4, "X"], [2, 3, "X"]]}], "offsets="),
}


@pytest.mark.parametrize("content, message", INVALID_EXPORTS.values(), ids=INVALID_EXPORTS)
def test_invalid_export_error_gives_cause(write_file, content, message):
    with pytest.raises(SeqTagError, match=message):
        load_dataset(write_file(content))


def test_options_resolve_ambiguity(write_file):
    path = write_file([{"a": "x", "b": TEXT, "label": SPANS, "entities": SPAN_OBJECTS[:1]}])
    assert (
        reconstruct_documents(load_dataset(path, text_column="b", tag_column="label")["train"])
        == EXPECTED_DOCUMENTS
    )
    conflicting_export = CASE_DIRECTORY / "label_studio_annotations_differ.json"
    assert [
        len(get_entities(load_dataset(conflicting_export, annotator=a)["train"])[0])
        for a in (1, "2")
    ] == [
        1,
        3,
    ]
    twice = [
        {"id": 1, "text": TEXT, "x": SPAN_OBJECTS[:n], "annotator": n, "annotation_id": n}
        for n in (1, 2)
    ]
    with pytest.raises(SeqTagError, match="annotator"):
        load_dataset(write_file(twice))
    assert (
        reconstruct_documents(load_dataset(write_file(twice), annotator=[3, 2])["train"])
        == EXPECTED_DOCUMENTS
    )
    renamed = load_dataset(CASE_DIRECTORY / "nested.jsonl", label_map={"FAC": None}, depth=1)[
        "train"
    ]
    assert get_entities(renamed) == [[["Ana Roe", "PER"], ["University of Oslo", "ORG"]]]
    assert "inner_tags" not in renamed.features


def test_brat_accepts_crlf_and_rejects_discontinuous_span(write_file):
    write_file("Ana\r\nleft Oslo", "brat/a.txt")
    path = write_file("T1\tLOC 9 13\tOslo\r\n", "brat/a.ann")
    rows = load_dataset(path, split="train")
    assert get_entities(rows) == [[["Oslo", "LOC"]]] and rows[0]["document_id"] == "a"
    write_file("T1\tLOC 0 3;10 14\tAna Oslo\n", "brat/a.ann")
    with pytest.raises(SeqTagError, match=r"a\.ann: .*has a gap"):
        load_dataset(path.parent)


def test_size_limit_applies_only_to_json_array(write_file, monkeypatch):
    record = {"text": TEXT, "label": SPANS, "note": "x" * 10_000}
    monkeypatch.setattr(json_files, "MAX_JSON_DOCUMENT_LENGTH", 100_000)
    with pytest.raises(SeqTagError, match=r"limit of 100,000.*JSON Lines"):
        load_dataset(write_file([record] * 20))
    path = write_file((json.dumps(record) + "\n") * 2000)
    list(load_dataset(CASE_DIRECTORY / "doccano.jsonl", split="train", streaming=True))
    tracemalloc.start()
    assert sum(1 for _ in load_dataset(path, split="train", streaming=True)) == 4000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


@pytest.mark.parametrize("name", ["doccano.jsonl", "nested.jsonl"])
def test_all_entry_points_give_same_rows(name, tmp_path):
    rows = load_dataset(CASE_DIRECTORY / name, split="train")
    records = [
        {**record, "label": [{"start": a, "end": b, "type": t} for a, b, t in record["label"]]}
        for record in map(json.loads, (CASE_DIRECTORY / name).read_text().splitlines())
    ]
    stored = datasets.Dataset.from_list(records)
    directory = export(rows, tmp_path / "out")
    for other in (
        load_dataset(CASE_DIRECTORY / name, split="train", streaming=True),
        from_dataset(records),
        from_dataset(stored),
        from_dataset(stored.to_iterable_dataset()),
        from_dataset(rows),
        mix([rows]),
        mix([load_dataset(CASE_DIRECTORY / name, split="train", streaming=True)]),
        load_dataset(directory, split="train", spacing="auto"),
        datasets.load_dataset(str(directory), split="train"),
    ):
        assert list(other) == list(rows) and other.features == rows.features


def test_span_corpus_mixes_with_conll_and_converts(sample, tmp_path):
    rows = load_dataset(CASE_DIRECTORY / "doccano.jsonl", split="train", prompt="A:")
    mixed = mix([rows, sample["test"]])
    assert get_tagged_sentences(mixed) == get_tagged_sentences(rows) + get_tagged_sentences(
        sample["test"]
    )
    assert (mixed[0]["text"], mixed[-1]["text"]) == ("Ana Roe moved to Oslo. ", None)
    assert list(load_dataset(export(mixed, tmp_path / "out"), split="train")) == list(mixed)
    write_conll(rows, tmp_path / "rows.conll")
    assert get_tagged_sentences(
        load_dataset(tmp_path / "rows.conll")["train"]
    ) == get_tagged_sentences(rows)


def test_check_counts_all_spans_and_records(run_seqtag, write_file):
    spans = [[0, 8, "PER"], [0, 7, "PER"], [9, 16, "X"], [20, 99, "X"]]
    path = write_file([{"text": TEXT, "spans": spans, "answer": a} for a in ("accept", "ignore")])
    assert "--bad-spans drop" in run_seqtag("check", path)[1]
    [file] = json.loads(run_seqtag("check", path, "--bad-spans", "drop", "--json")[1])["files"]
    assert (file["format"], file["offsets"]) == ("Prodigy", "characters")
    assert file["skipped"] == {"ignored record": 1}
    assert [(actual["change"].split()[0], actual["count"]) for actual in file["spans"]] == [
        (change, 1) for change in ("trimmed", "dropped", "repeated,", "cutting", "joining")
    ]
    assert "l[eft. Os]lo" in run_seqtag("check", path, "--bad-spans", "drop")[1]
    assert "utf-16" in run_seqtag("check", CASE_DIRECTORY / "doccano_utf16_offsets.jsonl")[1]


def test_score_compares_exports_by_characters(run_seqtag, write_file):
    gold = write_file(
        [{"text": "Take 250mg. Go.", "label": [[5, 8, "N"], [12, 14, "V"]]}] * 2, "a.json"
    )
    other = write_file([{"text": "Take 250mg. Go.", "label": [[5, 10, "N"], [12, 14, "V"]]}] * 2)
    result = json.loads(run_seqtag("score", gold, other, "--json")[1])
    assert (result["f1"], result["errors"]["boundary"]) == (0.5, 2)
    assert (
        "in place of" in run_seqtag("score", gold, write_file([{"text": TEXT, "label": SPANS}]))[0]
    )


@pytest.mark.parametrize("name", ["label_studio.json", "doccano.jsonl", "prodigy.jsonl"])
def test_tagged_records_load_with_their_new_entities(run_seqtag, tmp_path, name):
    command = [
        "tag",
        FIXTURES_DIRECTORY / "tagger-format-1",
        CASE_DIRECTORY / name,
        "--format",
        "spans",
    ]
    assert run_seqtag(*command, "-o", tmp_path / "out.jsonl")[0] == 0
    written = [json.loads(line)["entities"] for line in (tmp_path / "out.jsonl").open()]
    actual = reconstruct_documents(load_dataset(tmp_path / "out.jsonl", split="train"))
    assert [spans for _, spans in actual] == [
        [(e["start"], e["end"], e["type"]) for e in some] for some in written
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"tokenized_text": ["Ana", "ran"], "ner_tags": ["B-PER", "O"]},
        {"tokens": ["Ana", "ran"], "tags": ["B-PER", "O"], "data": [{"text": "source"}]},
        {"sentence": ["Ana", "ran"], "pos": ["NNP", "VBD"], "tags": ["B-PER", "O"]},
    ],
)
def test_tag_lists_are_not_detected_as_spans(write_file, record):
    assert get_tagged_sentences(load_dataset(write_file(record))["train"]) == [
        (["Ana", "ran"], ["B-PER", "O"])
    ]


def test_brat_accepts_any_document_name_and_file_list(write_file):
    files = [
        write_file("T1\tPER 0 3\tAna\n", "brat/license.ann"),
        write_file("Ana left.", "brat/license.txt"),
    ]
    for data in (load_dataset(files[0].parent), load_dataset(data_files=files)):
        assert get_entities(data["train"]) == [[["Ana", "PER"]]]


def test_nested_rows_round_trip_through_json(tmp_path):
    rows = load_dataset(CASE_DIRECTORY / "nested.jsonl", split="train")
    rows.to_json(tmp_path / "rows.jsonl")
    reloaded = load_dataset(
        tmp_path / "rows.jsonl", tag_names=rows.features["ner_tags"].feature.names
    )
    assert reloaded["train"][0]["target"] == rows[0]["target"]
