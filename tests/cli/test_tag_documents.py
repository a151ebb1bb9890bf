"""`seqtag tag` on documents: offsets, keys and text come through as they are."""

import csv
import io
import json
import os
import re
import signal
import sys
import zipfile
from html.parser import HTMLParser

import pytest
from helpers import FIXTURES_DIRECTORY, SAMPLE_CORPUS, read_jsonl
from tag_command_helpers import (
    TAGGER_PATH,
    format_jsonl,
    make_name_finder,
    make_tag_runner,
    parse_jsonl,
    stub_predictions,
)

from seqtag_dataset import Tagger, load_dataset

FILE_FORMATS = ["conll", "csv", "jsonl", "spans", "doccano", "label-studio", "html", "redacted"]
NESTED_NAMES = [("Bank of America", "ORG"), ("America", "LOC"), ("Ana Roe", "PER"), ("Oslo", "LOC")]
WRAPPED = (
    "Early in the spring of that year, Ana Roe joined the Bank of\r\n"
    "America and then moved with all of her books and plants to\r\n"
    "Oslo, where she stayed for the rest of her long and quiet\r\n"
    "life.\r\n\r\n  Nobody in Oslo\tknew. \r\n"
)


@pytest.fixture
def stub_tagger(monkeypatch):
    stub_predictions(monkeypatch, make_name_finder(NESTED_NAMES))


@pytest.fixture
def run_tag(run_seqtag, tmp_path, monkeypatch):
    return make_tag_runner(run_seqtag, tmp_path, monkeypatch)


def get_entity_texts(record):
    assert all(record["text"][e["start"] : e["end"]] == e["text"] for e in record["entities"])
    return [entity["text"] for entity in record["entities"]]


def test_spans_match_predict(run_tag):
    rows = [{"id": 7, "text": "Ana Roe moved to Oslo.", "meta": {"a": [1]}}, {"id": 8, "text": ""}]
    tagger = Tagger.from_pretrained(TAGGER_PATH)
    expected = list(tagger.predict(row["text"] for row in rows))
    found = parse_jsonl(run_tag({"in.jsonl": format_jsonl(*rows)}, "in.jsonl", "--format", "spans"))
    assert found == [{**row, "entities": e} for row, e in zip(rows, expected, strict=True)]
    best = max(entity["score"] for entity in expected[0])
    found = parse_jsonl(run_tag({}, "in.jsonl", "--format", "spans", "--threshold", best))
    assert [entity["score"] for entity in found[0]["entities"]] == [best]


def test_wrapped_text_is_one_verbatim_document(stub_tagger, run_tag):
    [record] = parse_jsonl(run_tag({"a.txt": "\ufeff" + WRAPPED}, "a.txt", "--format", "spans"))
    assert (record["id"], record["text"]) == ("a.txt", WRAPPED)
    assert get_entity_texts(record) == ["Ana Roe", "Bank of\r\nAmerica", "America", "Oslo", "Oslo"]
    sentences = parse_jsonl(run_tag({}, "a.txt", "--format", "jsonl"))
    assert [(s["line"], s["offsets"][0]) for s in sentences] == [(1, [0, 5]), (6, [2, 8])]
    assert "Bank\tB-ORG\nof\tI-ORG\nAmerica\tI-ORG\n" in run_tag({}, "a.txt")
    assert "[Bank of [America LOC] ORG] and" in run_tag({}, "a.txt", "--format", "color")


def test_lines_are_joined_only_on_request(stub_tagger, run_tag):
    files = {"a.txt": "loans at Bank of\nAmerica trips\nflights to Oslo\nhotels\n"}
    found = parse_jsonl(run_tag(files, "a.txt", "--format", "spans"))
    assert [(r["id"], get_entity_texts(r)) for r in found][1:3] == [
        ("a.txt:2", ["America"]),
        ("a.txt:3", ["Oslo"]),
    ]
    [record] = parse_jsonl(run_tag({}, "a.txt", "--format", "spans", "--layout", "wrapped"))
    assert get_entity_texts(record)[0] == "Bank of\nAmerica"
    found = parse_jsonl(
        run_tag({"b.txt": WRAPPED}, "b.txt", "--format", "spans", "--layout", "lines")
    )
    assert get_entity_texts(found[1]) == ["America"]


@pytest.mark.parametrize("separator", ",;\t")
def test_table_output_preserves_other_cells(stub_tagger, run_tag, separator):
    rows = [["id", "review", "label"], ["a", 'Ana Roe said "no",\r\nin Oslo.', "x"], ["b", "", ""]]
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows(rows)
    assert "--text-column" in run_tag({"in.csv": "\ufeff" + table.getvalue()}, "in.csv")
    first, blank = parse_jsonl(
        run_tag({}, "in.csv", "--text-column", "review", "--format", "spans")
    )
    assert [first[key] for key in rows[0]] == rows[1] and get_entity_texts(first) == [
        "Ana Roe",
        "Oslo",
    ]
    assert (blank["id"], blank["entities"]) == ("b", [])
    first, _ = parse_jsonl(run_tag({}, "in.csv", "--text-column", "review", "--format", "doccano"))
    assert (first["label"][0], first["meta"]["label"]) == ([0, 7, "PER"], "x")


@pytest.mark.parametrize(
    "name, text, encoding",
    [
        ("a.txt", "\ufeff" + WRAPPED, "utf-8"),
        (
            "a.txt",
            "\ufeff Oslo  is cold\r\n\nAna Roe left\rso did I\n" + "x y\n" * 30 + "é",
            "utf-8",
        ),
        ("a.txt", "Café in Oslo\r\n", "cp1252"),
        (
            "a.csv",
            '\ufeffA title\r\n"by";text\r\n"Ana Roe";"Ana Roe\n""left"""\r\n\r\n1;in Oslo',
            "utf-8",
        ),
    ],
)
def test_redaction_changes_only_entities(stub_tagger, run_tag, tmp_path, name, text, encoding):
    options = ["--encoding", encoding] * (encoding != "utf-8")
    assert (
        run_tag({name: text.encode(encoding)}, name, "--format", "redacted", "-o", "x", *options)
        == ""
    )
    for words, type_ in NESTED_NAMES:
        text = text.replace(words, f"[{type_}]")
    text = re.sub(r"Bank of\r\n\[LOC]", "[ORG]\r\n[ORG]", text)
    assert (tmp_path / "x").read_bytes() == text.encode(encoding)


def test_redaction_covers_all_record_keys(stub_tagger, run_tag):
    record = {
        "text": "Ana Roe left.",
        "meta": {"to": ["ana.roe@example.org"], "note": "Roe's banana", "page": 3},
        "tokens": [{"text": "Ana", "start": 0}],
        "spans": [{"start": 8, "end": 12, "text": "left", "label": "X"}],
    }
    meta = {"to": ["[PER]@example.org"], "note": "[PER]'s banana", "page": 3}
    output = run_tag({"in.jsonl": format_jsonl(record)}, "in.jsonl", "--format", "redacted")
    assert parse_jsonl(output) == [{"text": "[PER] left.", "meta": meta}]


def test_annotation_formats_use_tool_schema_and_offset_unit(stub_tagger, run_tag):
    task = {"id": 1, "data": {"text": "😀 in Oslo"}, "annotations": [], "predictions": [4]}
    files = {"tasks.json": json.dumps([task], indent=1)}
    assert parse_jsonl(run_tag(files, "tasks.json", "--format", "doccano"))[0]["label"] == [
        [6, 10, "LOC"]
    ]
    [written] = json.loads(run_tag({}, "tasks.json", "--format", "label-studio"))
    [prediction] = written["predictions"]
    [region] = prediction["result"]
    assert (written["id"], written["data"], prediction["score"]) == (1, task["data"], 0.75)
    assert region["value"] == {"start": 5, "end": 9, "text": "Oslo", "labels": ["LOC"]}
    assert (region["from_name"], region["to_name"], region["type"]) == ("label", "text", "labels")
    assert json.loads(run_tag({"none.txt": ""}, "none.txt", "--format", "label-studio")) == []


@pytest.mark.parametrize("format", ["spans", "doccano"])
def test_output_round_trips_entities(stub_tagger, run_tag, tmp_path, format):
    rows = [{"id": "a", "text": "😀😀 Ana Roe left.\r\nSee Oslo.", "entities": [[0, 2, "OLD"]]}]
    assert (
        run_tag({"in.jsonl": format_jsonl(*rows)}, "in.jsonl", "--format", format, "-o", "x.jsonl")
        == ""
    )
    loaded = load_dataset(tmp_path / "x.jsonl", split="train")
    tags = loaded.features["ner_tags"].feature.names
    pairs = [pair for row in loaded for pair in zip(row["tokens"], row["ner_tags"], strict=True)]
    marked = [(word, tags[tag]) for word, tag in pairs if tag]
    assert marked == [("Ana", "B-PER"), ("Roe", "I-PER"), ("Oslo", "B-LOC")]


def test_html_escapes_text_and_nests_entities(stub_tagger, run_tag, tmp_path):
    text = "<script>x</script> &amp; {{ 1 }} the Bank of America"
    run_tag({"in.jsonl": format_jsonl({"id": "<i>", "text": text})}, "in.jsonl", "-o", "x.html")
    seen = []
    parser = HTMLParser()
    parser.handle_data = seen.append
    parser.handle_starttag = lambda name, attributes: seen.append(
        f"({dict(attributes).get('data-type', name)})"
    )
    parser.handle_endtag = lambda name: seen.append(f"(/{name})")
    parser.feed((tmp_path / "x.html").read_text())
    shown = text.replace("Bank of America", "(ORG)Bank of (LOC)America(/mark)(/mark)")
    assert f"(bdi)<i>(/bdi)(/h2)(p){shown}(/p)" in "".join(seen)


def test_directory_input_gives_directory_output(stub_tagger, run_tag, tmp_path):
    files = {"in/a.txt": "Oslo is cold\nAna Roe left\n", "in/a.ann": "", "in/sub/b.txt": ""}
    files["in/not-annotated.txt"] = "Ana Roe is new."
    assert run_tag(files, "in", "--format", "spans", "-o", "out") == ""
    [record] = read_jsonl(tmp_path / "out/a.jsonl")
    assert (record["id"], record["text"]) == ("a.txt", files["in/a.txt"])
    assert len(list((tmp_path / "out").rglob("*.*"))) == 3
    assert read_jsonl(tmp_path / "out/sub/b.jsonl")[0]["text"] == ""
    for taken in ("in", "out"):
        assert "holds files" in run_tag({}, "in", "--format", "redacted", "-o", taken)
    (tmp_path / "empty").mkdir()
    run_tag({}, "in/a.txt", "in/sub/b.txt", "--format", "redacted", "-o", "empty")
    assert (tmp_path / "empty/a.txt").read_text() == "[LOC] is cold\n[PER] left\n"
    assert sorted(path.name for path in (tmp_path / "empty").iterdir()) == ["a.txt", "sub"]


def test_corpus_is_tagged_in_all_storage_formats(stub_tagger, run_seqtag, run_tag, tmp_path):
    with zipfile.ZipFile(tmp_path / "corpus.zip", "w") as archive:
        archive.write(SAMPLE_CORPUS / "test.conll", "test.conll")
    assert run_seqtag("export", SAMPLE_CORPUS, "export")[0] == 0
    for index, corpus in enumerate([SAMPLE_CORPUS, "corpus.zip", "export"]):
        assert run_tag({}, corpus, "-o", f"out{index}") == ""
        assert (tmp_path / f"out{index}/test.conll").read_text() == run_tag(
            {}, SAMPLE_CORPUS / "test.conll"
        )


@pytest.mark.parametrize(
    "name", ["sentence_number_column.csv", "sentence_on_a_row.csv", "word_slash_tag_lines.txt"]
)
def test_tabular_corpus_is_not_detected_as_text_table(stub_tagger, run_tag, name):
    expected = load_dataset(FIXTURES_DIRECTORY / "cases" / name, split="train")["tokens"]
    found = parse_jsonl(run_tag({}, FIXTURES_DIRECTORY / "cases" / name, "--format", "jsonl"))
    assert [record["tokens"] for record in found] == list(expected)


def test_quoting_is_detected_beyond_file_head(stub_tagger, run_tag, tmp_path):
    sentences = [["a"]] * 600 + [['"b,"', "c"], [" d"]]
    run_tag(
        {"in.jsonl": format_jsonl(*({"tokens": s} for s in sentences))}, "in.jsonl", "-o", "x.conll"
    )
    assert list(load_dataset(tmp_path / "x.conll", split="train")["tokens"]) == sentences


def test_word_records_keep_keys_and_use_word_offsets(stub_tagger, run_tag):
    record = {"id": "x", "tokens": ["in", "Oslo"]}
    entity = {"text": "Oslo", "type": "LOC", "start": 1, "end": 2, "score": 0.75}
    output = run_tag({"in.jsonl": format_jsonl(record)}, "in.jsonl", "--format", "spans")
    assert parse_jsonl(output) == [{**record, "entities": [entity]}]


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.jsonl", '{"text": "a b"}\n\n{"text": "c\n'),
        ("a.jsonl", '{"text": "a b"}\n\n{"title": 3}\n'),
        ("a.csv", "id,text\n1,a b\n2,c, d\n"),
        ("a.csv", 'id,text\n1,a b\n2,"c d\n3,e f\n'),
        ("a.txt", b"a b c.\nd e f g.\n\xff\n"),
    ],
)
def test_invalid_record_prints_one_error_and_no_output(run_tag, tmp_path, name, text):
    for output in ("out.jsonl", "out/"):
        assert run_tag({name: text}, name, "-o", output).startswith(f"error: {name}:3: ")
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    "format, line",
    [("conll", "said so\n"), ("html", "said so\n"), ("spans", '{"text": "Ana said no."}\n')],
)
def test_output_streams_before_stdin_ends(run_seqtag, monkeypatch, format, line):
    data = io.BytesIO(line.encode() * 200_000)

    def stop_at_a_word(chunks):
        next(chunk for chunk in chunks if "said" in chunk)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data))
    monkeypatch.setattr(sys.stdout, "writelines", stop_at_a_word)
    assert run_seqtag("tag", TAGGER_PATH, "-", "--format", format, "--batch-size", 2)[0] == 0
    assert 0 < data.tell() < len(data.getvalue()) / 4


def test_raw_text_line_may_exceed_corpus_line_limit(stub_tagger, run_tag):
    line = "Ana Roe left" + " " * 1000 + "early. "
    [record] = parse_jsonl(run_tag({"a.txt": line * 1100}, "a.txt", "--format", "spans"))
    assert get_entity_texts(record) == ["Ana Roe"] * 1100


def test_redacted_word_list_keeps_line_breaks(stub_tagger, run_tag, tmp_path):
    run_tag(
        {"in/a.txt": "Guests\r\nOslo\r\n\r\nlater\r\n"}, "in", "--format", "redacted", "-o", "out"
    )
    assert (tmp_path / "out/a.txt").read_bytes() == b"Guests\r\n[LOC]\r\n\r\nlater\r\n"


@pytest.mark.parametrize(
    "table, options",
    [
        ("id,type,note\n1,call,Ana Roe left.\n2,message,So did I.\n", ["--input-format", "csv"]),
        ("1,Ana Roe left.,2\n2,So did I.,1\n", ["--text-column", "1"]),
    ],
)
def test_data_row_is_not_detected_as_header(run_tag, table, options):
    assert "names no column" in run_tag({"a.csv": table}, "a.csv", "--format", "redacted", *options)


def test_doccano_records_all_have_same_keys(stub_tagger, run_tag):
    rows = [{"id": 1, "text": "Oslo", "data": "x", "label": [[0, 4, "OLD"]]}, {"text": "No."}]
    output = run_tag({"a.jsonl": format_jsonl(*rows)}, "a.jsonl", "--format", "doccano")
    meta = {"data": "x", "label": [[0, 4, "OLD"]]}
    assert parse_jsonl(output) == [
        {"id": 1, "text": "Oslo", "label": [[0, 4, "LOC"]], "meta": meta},
        {"id": "a.jsonl:2", "text": "No.", "label": [], "meta": {}},
    ]


def test_wrapper_object_keys_are_preserved(stub_tagger, run_tag):
    files = {"a.json": json.dumps({"version": 2, "documents": [{"text": "No."}]}, indent=1)}
    expected = {"text": "No.", "container": {"version": 2}, "entities": []}
    assert parse_jsonl(run_tag(files, "a.json", "--format", "spans")) == [expected]


def test_record_without_words_keeps_alignment(stub_tagger, run_tag):
    rows = [{"id": 1, "tokens": ["a"]}, {"id": 2, "tokens": []}, {"id": 3, "tokens": ["Oslo"]}]
    for text in (json.dumps(rows), format_jsonl(*rows)):
        records = parse_jsonl(run_tag({"a.json": text}, "a.json", "--format", "spans"))
        assert [(r["id"], len(r["entities"])) for r in records] == [(1, 0), (2, 0), (3, 1)]


@pytest.mark.parametrize("document_id", ["=1+1", "\t=1+1", "\r=1+1", "\n@A1", "a\r=1+1", "-1\n"])
def test_csv_output_escapes_formulas(stub_tagger, run_tag, tmp_path, document_id):
    run_tag(
        {"a.jsonl": format_jsonl({"id": document_id, "text": "Oslo"})}, "a.jsonl", "-o", "x.csv"
    )
    with open(tmp_path / "x.csv", newline="") as file:
        _, row = csv.reader(file)
    assert row[0] == (document_id if document_id[0] == "a" else f" {document_id}")


@pytest.mark.parametrize("format", FILE_FORMATS)
def test_unusual_json_values_are_written_or_refused(stub_tagger, run_tag, tmp_path, format):
    digits = "7" * 5000
    line = f'{{"id": {digits}, "data": {{"text": "a \\ud83d b"}}, "predictions": 3}}\n'
    assert run_tag({"a.jsonl": line}, "a.jsonl", "--format", format, "-o", "x") == ""
    output = (tmp_path / "x").read_text("utf-8")
    assert ("\ufffd" if format == "html" else "\\ud83d") in output
    assert format == "conll" or digits in output
    line = '{"text": "a b", "x": ' + "[" * 600 + "]" * 600 + "}\n"
    message = run_tag({"a.jsonl": line}, "a.jsonl", "--format", format)
    assert message.startswith("error: a.jsonl:1: ") and "100" in message


def test_absolute_input_paths_give_directory(stub_tagger, run_tag, tmp_path):
    files = {"a.txt": "It rained.", "sub/b.txt": "It snowed."}
    assert run_tag(files, *(tmp_path / name for name in files), "-o", "out") == ""
    assert (tmp_path / "out/a.conll").is_file() and (tmp_path / "out/sub/b.conll").is_file()


@pytest.mark.parametrize("output", ["out", "new/", "x.conll"])
def test_sigterm_leaves_no_partial_output(run_tag, monkeypatch, tmp_path, output):
    def raise_sigterm(words):
        # The default action would kill the test process.
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    (tmp_path / "out").mkdir()
    stub_predictions(monkeypatch, raise_sigterm)
    assert run_tag({"a.txt": "It rained."}, "a.txt", "-o", output) == 128 + signal.SIGTERM
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.txt", "out"]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_partial_output_does_not_block_retry(stub_tagger, run_tag):
    files = {"a.txt": "It rained.", f"out/.{'0' * 32}.partial/a.conll": ""}
    assert run_tag(files, "a.txt", "-o", "out") == ""
    assert os.path.isfile("out/a.conll")
