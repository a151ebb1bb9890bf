"""`seqtag tag` loses no data of a record, and a redaction keeps no name that was found."""

import csv
import io
import json
import quopri
import random
import unicodedata
from decimal import Decimal
from urllib.parse import quote, quote_plus

import pytest
from helpers import FIXTURES_DIRECTORY
from tag_command_helpers import (
    format_jsonl,
    make_name_finder,
    make_tag_runner,
    parse_jsonl,
    stub_predictions,
)

from seqtag_dataset.core.spans import Span

CASES = FIXTURES_DIRECTORY / "redaction-cases"
EXPECTED = json.loads((CASES / "expected.json").read_text("utf-8"))
NAMES = [
    *((name, "PER") for name in ("Tom Berg", "José Müller", "Hope Winter", "Ida van Ørn")),
    *(("Bank of England", "ORG"), ("New York", "LOC"), ("US", "LOC"), ("555 123 4567", "PHONE")),
]


@pytest.fixture
def run_tag(run_seqtag, tmp_path, monkeypatch):
    stub_predictions(monkeypatch, make_name_finder(NAMES))
    return make_tag_runner(run_seqtag, tmp_path, monkeypatch)


@pytest.fixture
def redact_files(run_tag):
    return lambda files, *options: run_tag(files, *files, "--format", "redacted", *options)


@pytest.mark.downloads
@pytest.mark.parametrize("name", EXPECTED)
def test_redaction_cases_with_real_model(run_seqtag, tmp_path, monkeypatch, name):
    run_tag = make_tag_runner(run_seqtag, tmp_path, monkeypatch, "dslim/bert-base-NER")
    output = run_tag({}, CASES / name, "--format", "redacted")
    assert [text for text in EXPECTED[name]["absent"] if text.lower() in output.lower()] == []
    assert [text for text in EXPECTED[name]["present"] if text not in output] == []


@pytest.mark.parametrize(
    "name, recurrence, expected",
    [
        ("Tom Berg", "tom.berg@x.org TOMBERG tOm_bErG", "[PER]@x.org [PER] [PER]"),
        ("Tom Berg", "myBergFile, berg2, the Bergs", "my[PER]File, [PER]2, the [PER]"),
        ("Tom Berg", "Ｂｅｒｇ or Be\xadrg or 是Berg的", "[PER] or [PER] or 是[PER]的"),
        ("Tom Berg", "tberg@x.org or @tomb, by the tomb", "[PER]@x.org or @[PER], by the tomb"),
        ("Tom Berg", "as tberg, tjberg, bergtom or btom@x", "as [PER], [PER], [PER] or [PER]@x"),
        ("Tom Berg", r"hi\nberg\\ttom C:\tom a%20berg", r"hi\n[PER]\\t[PER] C:\[PER] a%20[PER]"),
        ("Tom Berg", r"\ud83d\ude00berg \ud83d \u12", r"\ud83d\ude00[PER] \ud83d \u12"),
        ("José Müller", r"M&uuml;ller, M%FCller, M\xc3\xbcller", "[PER], [PER], [PER]"),
        ("José Müller", "To: =?UTF-8?Q?Jos=C3=A9_M=C3=BC=\nller?=", "To: =?UTF-8?Q?[PER]\n[PER]?="),
        ("José Müller", "=?utf-8?b?TcO8bGxlcg==?= =?x?b?A?=", "[PER] =?x?b?A?="),
        ("José Müller", "Mrs Mül-\r\n ler, well-\nknown", "Mrs [PER]\r\n [PER], well-\nknown"),
        ("Tom Berg", "tomorrow an iceberg in Bergen", None),
        ("José Müller", "Jose\u0301 or MUELLER or muller", "[PER] or [PER] or [PER]"),
        ("Ida van Ørn", "a van for Orn or Oern", "a van for [PER] or [PER]"),
        ("Hope Winter", "I hope so. Ask Hope or hope@x.org", "I hope so. Ask [PER] or [PER]@x.org"),
        ("Bank of England", "bank-of-england, not a Bank", "[ORG], not a Bank"),
        ("US", "Tell us about the U.S. now", "Tell us about the [LOC]. now"),
    ],
)
def test_name_variants_are_redacted(redact_files, name, recurrence, expected):
    record = {"text": f"It is {name}", "note": recurrence}
    [redacted] = parse_jsonl(redact_files({"a.jsonl": format_jsonl(record)}))
    assert redacted["note"] == (expected or recurrence)


def test_scope_is_file_unless_layout_is_lines(redact_files):
    files = {"a.txt": "Ask for Berg\nIt is Tom Berg\n"}
    assert redact_files(files) == "Ask for [PER]\nIt is [PER]\n"
    assert redact_files(files, "--layout", "lines") == "Ask for Berg\nIt is [PER]\n"


def test_name_hyphenated_across_line_documents_is_redacted(redact_files):
    text = "It is José Müller\nAsk Mül-\r\nler in New York -\nor not\nend-\n"
    assert (
        redact_files({"a.txt": text})
        == "It is [PER]\nAsk [PER]\r\n[PER] in [LOC] -\nor not\nend-\n"
    )


def test_only_spans_of_text_are_removed(redact_files):
    region = {"type": "labels", "value": {"start": 0, "end": 8, "labels": ["X"]}}
    choice = {"type": "choices", "value": {"choices": ["urgent"]}}
    preserved = {
        "label": [{"start": 100, "end": 4000, "label": "silence"}, {"start": 0, "end": 3}],
        "entities": [{"start": 1, "end": 5, "label": "note"}],
    }
    record = {
        "text": "Tom Berg left",
        "spans": [{"entity_type": "PERSON", "start_position": 0, "end_position": 8}],
        "annotations": [{"id": 1, "result": [region, choice]}],
        "keywords": ["Tom", "Berg", "left"],
        "wordpieces": ["Be", "##rg"],
    }
    assert parse_jsonl(redact_files({"a.jsonl": format_jsonl(record | preserved)})) == [
        {
            "text": "[PER] left",
            "annotations": [{"id": 1, "result": [choice]}],
            "keywords": ["[PER]", "[PER]", "left"],
            "wordpieces": ["[PER]", "[PER]"],
            **preserved,
        }
    ]


@pytest.mark.parametrize(
    "template",
    [
        '{"messages": [{"role": "user", "content": "I am NAME"}, {"content": "hi"}], "n": [1]}\n',
        '{"text": "Hi"}\n{"text": null, "author": "NAME"}\n{"author": "NAME"}\n{}\n',
    ],
)
def test_records_without_text_are_redacted(redact_files, template):
    output = redact_files({"a.jsonl": template.replace("NAME", "Tom Berg")})
    assert output == template.replace("NAME", "[PER]")


def test_boolean_cell_is_not_name(redact_files, monkeypatch):
    stub_predictions(monkeypatch, make_name_finder([("FALSE", "ORG"), ("Acme", "ORG")]))
    table = "text,active\nAsk {} now,FALSE\n"
    assert redact_files({"a.csv": table.format("Acme")}) == table.format("[ORG]")


def test_output_paths_share_one_scope(run_tag, tmp_path):
    files = {"in/a_berg.txt": "Ask for Berg.", "in/b.txt": "It is Tom Berg.", "in/tberg/c.txt": ""}
    assert run_tag(files, "in", "--format", "redacted", "-o", "out") == ""
    paths = {p.relative_to(tmp_path / "out").as_posix() for p in tmp_path.glob("out/**/*.txt")}
    assert paths == {"a_[PER].txt", "b.txt", "[PER]/c.txt"}


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_word_level_formats_preserve_records_and_can_be_scored(
    run_tag, run_seqtag, tmp_path, format
):
    records = [
        {"id": 1, "text": "", "label": [], "note": "no words"},
        {"id": 2, "text": "It is Tom Berg. So it is.", "label": [[6, 14, "PER"]], "tag": "B-X"},
        {"id": 3, "text": "New York", "label": [[0, 3, "ORG"]], "x": 'a\t"\u2028\n -DOCSTART- b'},
    ]
    assert run_tag({"a.jsonl": format_jsonl(*records)}, "a.jsonl", "-o", f"out.{format}") == ""
    output = (tmp_path / f"out.{format}").read_text("utf-8")
    if format == "csv":
        rows = csv.DictReader(io.StringIO(output))
        assert [json.loads(row["meta"]) for row in rows if row["meta"]] == records
        assert run_tag({"a.txt": "Hi"}, "a.txt", "--format", "csv").split()[1:] == ["0,0,Hi,O"]
    else:
        assert [row["meta"] for row in parse_jsonl(output) if "meta" in row] == records
    status, report = run_seqtag("score", "a.jsonl", f"out.{format}", "--json")
    assert status == 0
    assert json.loads(report)["f1"] == 0.5


def test_sentence_scope_is_document(redact_files):
    sentences = [("a", ["Ask", "Berg"]), ("a", ["Tom", "Berg"]), ("b", ["Berg", "too"])]
    records = [{"document_id": group, "tokens": words} for group, words in sentences]
    output = parse_jsonl(redact_files({"a.jsonl": format_jsonl(*records)}))
    assert [record["text"] for record in output] == ["Ask [PER]", "[PER]", "Berg too"]


def test_line_endings_within_entity_are_preserved(redact_files, monkeypatch):
    stub_predictions(monkeypatch, lambda words: [Span(0, len(words), "PER")])
    assert redact_files({"a.txt": "Berg\r\nLund\r\nRoe\r\n"}) == "[PER]\r\n" * 3


def test_keys_lists_and_numbers_are_redacted(redact_files):
    record = {
        "text": "Tom Berg of New York has 555 123 4567",
        "votes": {"Tom Berg": 1, "José Müller": 2, "[PER] 2": 3},
        "route": ["to", "new", "york"],
        "phone": 5551234567,
        "pieces": ["tom", "be", "##rg", "of", "new", "york", "has", "555", "123", "4567"],
    }
    assert parse_jsonl(redact_files({"a.jsonl": format_jsonl(record)})) == [
        {
            "text": "[PER] of [LOC] has [PHONE]",
            "votes": {"[PER]": 1, "[PER] 2": 2, "[PER] 2 2": 3},
            "route": ["to", "[LOC]", "[LOC]"],
            "phone": "[PHONE]",
        }
    ]


def test_output_paths_are_redacted_and_no_more_readable_than_input(run_tag, tmp_path):
    files = {
        "in/berg/Tom Berg letter.txt": "It is Tom Berg here.",
        "in/berg/José_Müller letter.txt": "Ask for Müller today.",
        "in/notes.txt": "It rained all day.",
    }
    run_tag(files, "in")
    (tmp_path / "in/notes.txt").chmod(0o600)
    assert run_tag({}, "in", "--format", "redacted", "-o", "out") == ""
    output = tmp_path / "out"
    assert {p.relative_to(output).as_posix(): p.read_text() for p in output.rglob("*.txt")} == {
        "[PER]/[PER] letter.txt": "Ask for [PER] today.",
        "[PER]/[PER] letter 2.txt": "It is [PER] here.",
        "notes.txt": "It rained all day.",
    }
    run_tag({}, "in/notes.txt", "--format", "redacted", "-o", "copy.txt")
    for path in (output / "notes.txt", tmp_path / "copy.txt"):
        assert path.stat().st_mode & 0o777 == 0o600


def test_concatenated_inputs_are_separated(redact_files):
    files = {"a.csv": "id,text\n1,Tom Berg left", "b.csv": "\ufeffid,text\n2,So did I\n"}
    assert redact_files(files) == "id,text\n1,[PER] left\n2,So did I\n"
    assert "--output" in redact_files({**files, "b.csv": "text,id\nSo did I,2\n"})
    assert redact_files({"a.txt": "It rained", "b.txt": "It snowed"}) == "It rained\nIt snowed"


def test_json_stays_valid_in_legacy_encoding(redact_files, tmp_path):
    record = {"text": "It is 😀 in Łódź"}
    assert redact_files({"a.jsonl": format_jsonl(record)}, "--encoding", "cp1252", "-o", "x") == ""
    assert parse_jsonl((tmp_path / "x").read_text("cp1252")) == [record]


KEYS = "data documents label entities predictions meta words id input_entities annotations".split()
NUMBERS = ["1.10", "1e400", "12345678901234567890.123456789", "-7"]
# The stub finds a name only as it is spelled in `NAMES`.
RESPELLINGS = [
    str,
    str.upper,
    str.lower,
    lambda name: unicodedata.normalize("NFD", name),
    lambda name: name.replace(" ", "_"),
    lambda name: name.replace(" ", "").lower(),
    lambda name: name.split()[-1],
    lambda name: json.dumps(json.dumps(f"\n{name.lower()}")),
    lambda name: quote(quote_plus(f"/{name}")),
    lambda name: name.encode("ascii", "xmlcharrefreplace").decode(),
    lambda name: quopri.encodestring(name.encode(), header=True).decode(),
    lambda name: f"{name[:-2]}-\n{name[-2:]}",
]


def generate_json(rng, make_string, depth):
    choice = rng.randrange(6 if depth else 3)
    if choice < 3:
        return [json.dumps(make_string()), rng.choice(NUMBERS), "true"][choice]
    items = [generate_json(rng, make_string, depth - 1) for _ in range(rng.randrange(4))]
    if choice == 3:
        return f"[{', '.join(items)}]"
    keys = rng.sample([*KEYS, "text", make_string()], len(items))
    body = ", ".join(f"{json.dumps(key)}: {item}" for key, item in zip(keys, items, strict=True))
    return f"{{{body}}}" if choice == 4 else f"[{{{body}}}]"


def generate_records(rng):
    """JSON Lines in which each record has one findable name, in any value, and its respellings."""
    lines = []
    for _ in range(150):
        name = rng.choice(["Tom Berg", "José Müller"])

        def make_string(name=name):
            return f"k{rng.randrange(10**9)} {rng.choice(RESPELLINGS)(name)} ."

        values = {key: generate_json(rng, make_string, 3) for key in rng.sample(KEYS, 4)}
        values |= {"body": json.dumps(make_string()), "note": json.dumps(make_string())}
        values[rng.choice(["body", "note"])] = json.dumps(f"It is {name}")
        lines.append("{" + ", ".join(f'"{key}": {value}' for key, value in values.items()) + "}\n")
    return "".join(lines)


def iterate_items(value):
    if isinstance(value, dict):
        yield from value.items()
    for item in value.values() if isinstance(value, dict) else value if type(value) is list else ():
        yield from iterate_items(item)


def mask_names(value):
    """`value` with each generated string cut down to its first word, which is no name."""
    if isinstance(value, dict):
        return {mask_names(key): mask_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(mask_names, value))
    return value.split()[0] if isinstance(value, str) else value


@pytest.mark.parametrize("format", ["spans", "doccano", "label-studio", "jsonl", "redacted"])
def test_random_records_change_only_in_names(run_tag, format):
    text = generate_records(random.Random(0))
    output = run_tag({"a.jsonl": text}, "a.jsonl", "--text-column", "body", "--format", format)
    inputs = parse_jsonl(text, parse_float=Decimal)
    if format == "label-studio":
        outputs = json.loads(output, parse_float=Decimal)
    else:
        outputs = parse_jsonl(output, parse_float=Decimal)
    if format == "jsonl":
        outputs = [sentence for sentence in outputs if "meta" in sentence]
    if format == "redacted":
        assert mask_names(outputs) == mask_names(inputs)
        assert [part for part in ("tom", "berg", "jos", "ller") if part in output.lower()] == []
        return
    for record, written in zip(inputs, outputs, strict=True):
        items = [(key.replace("input_", ""), value) for key, value in iterate_items(written)]
        for key, value in record.items():
            assert (key.replace("input_", ""), value) in items
