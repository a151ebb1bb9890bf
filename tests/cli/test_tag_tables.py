"""`seqtag tag` with Parquet and Arrow files, and with an output directory that can be resumed."""

import datetime
import json
import random
import shutil
import signal
import uuid
from decimal import Decimal
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from filelock import FileLock
from helpers import FIXTURES_DIRECTORY
from tag_command_helpers import (
    TAGGER_PATH,
    format_jsonl,
    make_name_finder,
    make_tag_runner,
    parse_jsonl,
    stub_predictions,
)

from seqtag_dataset.documents.arrow_rows import ENTITIES_TYPE
from seqtag_dataset.documents.passages import Document, Passage, split_into_chunks

OSLO = {"text": "Oslo", "type": "LOC", "start": 3, "end": 7, "score": 0.75}
find_names = make_name_finder([("Ana Roe", "PER"), ("Oslo", "LOC")])


@pytest.fixture
def run_tag(run_seqtag, tmp_path, monkeypatch):
    stub_predictions(monkeypatch, find_names)
    return make_tag_runner(run_seqtag, tmp_path, monkeypatch)


def build_typed_table():
    return pa.table(
        {
            "id": pa.array([1, 2**64 - 1, None], pa.uint64()),
            "text": pa.array(["", None, "In Oslo."], pa.large_string()),
            "sent_at": pa.array([0, 1_000, None], pa.timestamp("ns", "Europe/Oslo")),
            "day": [datetime.date(2020, 1, 2)] * 3,
            "price": pa.array([Decimal("1.10"), None, Decimal("2.25")], pa.decimal128(5, 2)),
            "weight": pa.array([0.1, float("inf"), None], pa.float32()),
            "topic": pa.array(["a", "b", "Ana Roe"]).dictionary_encode(),
            "meta": [{"to": ["x"]}, None, {"to": ["ana.roe@example.org"]}],
        },
        metadata={"author": "Ana Roe"},
    )


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}


def test_parquet_output_preserves_types_and_metadata(run_tag):
    table = build_typed_table().append_column("image", [[b"\xff", None, b""]])
    pq.write_table(table, "in.parquet", row_group_size=2)
    assert run_tag({}, "in.parquet", "-o", "out.parquet") == ""
    output = pq.read_table("out.parquet")
    assert output.drop_columns("entities").equals(pq.read_table("in.parquet"), check_metadata=True)
    assert output["entities"].type == ENTITIES_TYPE
    assert output["entities"].to_pylist() == [[], None, [OSLO]]

    first, second, _ = parse_jsonl(run_tag({}, "in.parquet", "--format", "spans"))
    assert (first["day"], first["price"], first["image"]) == ("2020-01-02", 1.1, "/w==")
    assert (second["id"], second["text"], second["entities"]) == (2**64 - 1, None, None)
    for output_format in ("conll", "csv", "jsonl", "doccano", "label-studio", "html"):
        assert "LOC" in run_tag({}, "in.parquet", "--format", output_format)
    [*_, task] = json.loads(run_tag({}, "in.parquet", "--format", "label-studio"))
    assert task["data"]["topic"] == "Ana Roe"


def test_saved_dataset_keeps_features_and_old_entities(run_tag):
    label = datasets.ClassLabel(names=["bad", "good"])
    rows = datasets.Dataset.from_dict({"review": ["In Oslo."], "entities": [1]})
    rows = rows.cast_column("entities", label)
    datasets.DatasetDict(train=rows, test=rows.select([])).save_to_disk("saved")
    assert "['review'] as --text-column" in run_tag({}, "saved", "-o", "out")
    assert run_tag({}, "saved", "--text-column", "review", "-o", "out") == ""
    output = datasets.load_dataset("out", split="train", data_dir="train")
    assert output.features["input_entities"] == label
    assert output[:] == {"review": ["In Oslo."], "input_entities": [1], "entities": [[OSLO]]}


def test_pandas_metadata_follows_renamed_column(run_tag):
    frame = pd.DataFrame({"text": ["In Oslo."], "entities": pd.array([3], "Int8")}, ["row"])
    frame.to_parquet("in.parquet")
    run_tag({}, "in.parquet", "-o", "out.parquet")
    output = pd.read_parquet("out.parquet")
    assert list(output["entities"]["row"]) == [OSLO] and output["input_entities"].dtype == "Int8"


def test_tables_merge_only_if_types_agree(run_tag):
    pq.write_table(pa.table({"text": [None], "count": [None]}), "a.parquet")
    table = pa.table({"count": [1], "text": ["In Oslo."]})
    required_field = pa.field("extra", pa.bool_(), nullable=False)
    pq.write_table(table.append_column(required_field, [[True]]), "b.parquet")
    pq.write_table(pa.table({"count": ["1"], "text": ["x"]}), "c.parquet")
    assert run_tag({}, "a.parquet", "b.parquet", "-o", "out.parquet") == ""
    assert pq.read_table("out.parquet").to_pylist() == [
        {"text": None, "count": None, "extra": None, "entities": None},
        {"text": "In Oslo.", "count": 1, "extra": True, "entities": [OSLO]},
    ]
    for name, class_names in (("d", ["x", "y"]), ("e", ["y", "x"])):
        rows = datasets.Dataset.from_dict({"text": ["x"], "label": [0]})
        rows = rows.cast_column("label", datasets.ClassLabel(names=class_names))
        rows.to_parquet(f"{name}.parquet")
    for pattern, expected_text in (("[bc].parquet", "count"), ("[de].parquet", "ClassLabel")):
        assert expected_text in run_tag({}, pattern, "-o", "merged.parquet")
    assert not Path("merged.parquet").exists()


def test_binary_corpora_are_tagged_as_words(run_tag):
    directory = FIXTURES_DIRECTORY / "binary-formats"
    [parquet_path] = directory.rglob("*.parquet")
    run_tag({}, parquet_path, "-o", "out.parquet")
    assert pq.read_table("out.parquet").drop_columns("entities") == pq.read_table(parquet_path)
    for path in (parquet_path, directory / "train.spacy"):
        assert "Tessa\tO\nQuill\tO\n" in run_tag({}, path)
    assert run_tag({}, directory / "train.spacy", "--format", "redacted", "-o", "redacted/") == ""
    assert "Tessa Quill" in Path("redacted/train.txt").read_text()
    pq.write_table(pa.table({"tokens": [["in", "Oslo"], [], ["a", None]]}), "words.parquet")
    assert run_tag({}, "words.parquet").startswith("error: words.parquet:3: ")


def test_records_become_typed_parquet_columns(run_tag):
    records = [{"text": "a \ud83d", "count": 1, "id": 2**62 + 1, "empty": {}}] * 1000
    records += [{"text": "In Oslo.", "count": 0.5, "id": 0.5, "label": [[0, 2, "X"]], "late": True}]
    assert run_tag({"in.jsonl": format_jsonl(*records)}, "in.jsonl", "-o", "out.parquet") == ""
    first, *_, last = pq.read_table("out.parquet").to_pylist()
    assert (first["text"], first["id"], first["empty"]) == ("a \ufffd", str(2**62 + 1), "{}")
    assert (last["count"], last["late"], last["label"]) == (0.5, True, '[[0, 2, "X"]]')
    assert (first["entities"], last["entities"]) == ([], [OSLO])
    assert run_tag({"none.txt": ""}, "none.txt", "-o", "none.parquet") == ""
    assert pq.read_schema("none.parquet").field("entities").type == ENTITIES_TYPE


def test_redacted_parquet_has_no_names_and_keeps_types(run_tag):
    Path("in").mkdir()
    pq.write_table(build_typed_table(), "in/Ana Roe.parquet")
    assert run_tag({}, "in", "--format", "redacted", "-o", "out") == ""
    assert [path.name for path in Path("out").iterdir()] == ["[PER].parquet"]
    output, table = pq.read_table("out/[PER].parquet"), pq.read_table("in/Ana Roe.parquet")
    assert output.schema == table.schema and not output.schema.metadata
    assert output.to_pylist()[:2] == table.to_pylist()[:2]
    assert output.select(["text", "topic", "meta"]).to_pylist()[2] == {
        "text": "In [LOC].",
        "topic": "[PER]",
        "meta": {"to": ["[PER]@example.org"]},
    }
    pq.write_table(pa.table({"text": ["x"], "votes": [{"Oslo": 3}]}), "keys.parquet")
    run_tag({}, "keys.parquet", "--format", "redacted", "-o", "out.parquet")
    assert pq.read_table("out.parquet")["votes"].to_pylist() == [{"[LOC]": 3}]
    pq.write_table(pa.table({"text": ["x"], "scan": [{"bytes": b"Ana Roe"}]}), "scans.parquet")
    assert "'scan' holds bytes" in run_tag({}, "scans.parquet", "--format", "redacted")


def redact_table(run_tag, table):
    pq.write_table(table, "in.parquet")
    assert run_tag({}, "in.parquet", "--format", "redacted", "-o", "out.parquet") == ""
    return pq.read_table("out.parquet")


def test_redaction_keeps_nested_and_temporal_types(run_tag):
    def build_table(name):
        visit = {"on": datetime.date(9999, 12, 31), "fee": Decimal("1.50"), "by": name}
        columns = {
            "messages": [[{"role": "user", "content": f"I am {name}"}], None],
            "visits": [[visit], []],
            "votes": pa.array([[(name, 1)], []], pa.map_(pa.string(), pa.int8())),
            "elapsed": pa.array([-1, 10**12], pa.duration("us")),
            "opens_at": [datetime.time(9, 30, 0, 5), None],
            "sent_at": pa.array([[1], [None]], pa.list_(pa.timestamp("ns", "Europe/Oslo"))),
            "vector": pa.ExtensionArray.from_storage(
                pa.fixed_shape_tensor(pa.float32(), [2]),
                pa.array([[0.1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
            ),
        }
        if hasattr(pa, "uuid"):
            columns["key"] = pa.array([uuid.UUID(int=5).bytes, None], pa.binary(16)).cast(pa.uuid())
        return pa.table(columns)

    assert redact_table(run_tag, build_table("Ana Roe")).equals(build_table("[PER]"))
    assert "--text-column" in run_tag(
        {}, "in.parquet", "--format", "redacted", "--text-column", "x"
    )
    sizes = pd.Categorical(["large", "small"], ["small", "large"], ordered=True)
    assert not redact_table(run_tag, pa.table({"size": sizes}))["size"].type.ordered


def test_redaction_drops_token_ids(run_tag):
    record = {"text": "Ana Roe", "labels": [-100, 7], "user_ids": [3]}
    table = pa.Table.from_pylist([{**record, "input_ids": [5, 7], "prompt_token_ids": [[5]]}])
    assert redact_table(run_tag, table).to_pylist() == [{"text": "[PER]", "user_ids": [3]}]
    assert redact_table(run_tag, pa.Table.from_pylist([record])).column_names == list(record)


def test_partition_columns_survive(run_tag):
    rows = [
        {"text": "a", "year": "2020", "by": "Ana Roe"},
        {"text": "b", "year": "2021", "by": None},
    ]
    pq.write_to_dataset(pa.Table.from_pylist(rows), "in", ["year", "by"])
    for output in ("out.parquet", "out"):
        assert run_tag({}, "in", "-o", output) == ""
    merged_rows = pq.read_table("out.parquet").sort_by("text").to_pylist()
    assert merged_rows == [{**row, "entities": []} for row in rows]
    assert pq.read_schema(next(Path("out").rglob("*.parquet"))).names == ["text", "entities"]
    assert run_tag({}, "in", "--format", "redacted", "-o", "redacted") == ""
    assert [path.name for path in Path("redacted/year=2020").iterdir()] == ["by=[PER]"]


def test_int96_timestamps_do_not_overflow(run_tag):
    table = pa.table({"text": ["x"], "valid_until": [datetime.datetime(9999, 12, 31)]})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert run_tag({}, "in.parquet", "-o", "out.parquet") == ""
    assert pq.read_table("out.parquet").drop_columns("entities") == table


@pytest.mark.parametrize(
    "options, expected_text",
    [
        (["--format", "parquet"], "--output"),
        (["-o", "x.parquet.gz"], "omit .gz"),
        (["-o", "x.parquet", "--format", "redacted"], "not Parquet"),
        (["--resume", "-o", "x.jsonl"], "DIRECTORY/"),
        (["--resume", "-o", "x/", "--format", "redacted"], "omit --resume"),
        (["--num-proc", "0"], "--num-proc 0"),
    ],
)
def test_conflicting_options_are_rejected(run_tag, tmp_path, options, expected_text):
    assert expected_text in run_tag({"a.txt": "It rained."}, "a.txt", *options)
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


@pytest.fixture
def interrupted_job(run_tag, monkeypatch):
    """Stop a job in its second file. Returns its arguments and the sentences tagged afterwards."""
    monkeypatch.setattr("seqtag_dataset.documents.inputs._MAX_INPUT_GROUP_BYTES", 0)
    arguments, tagged_sentences = ["in", "--format", "spans", "-o", "in/out"], []
    stub_predictions(
        monkeypatch, lambda words: signal.raise_signal(signal.SIGTERM) if "Second" in words else []
    )
    files = {"in/a.txt": "First one.", "in/b.txt": "Second one."}
    assert run_tag(files, *arguments) == 128 + signal.SIGTERM
    assert list(read_directory("in/out")) == ["a.jsonl"]
    stub_predictions(monkeypatch, lambda words: tagged_sentences.append(words) or [])
    return arguments, tagged_sentences


def test_resume_tags_only_unfinished_files(run_tag, interrupted_job):
    arguments, tagged_sentences = interrupted_job
    assert "--resume" in run_tag({}, *arguments)
    with FileLock("in/out/.seqtag-job-lock"):
        assert "in use" in run_tag({}, *arguments, "--resume")
    for _ in range(2):
        assert run_tag({}, *arguments, "--resume") == ""
        assert tagged_sentences == [["Second", "one", "."]]
    assert sorted(read_directory("in/out")) == ["a.jsonl", "b.jsonl"]


def test_resume_rejects_different_job(run_tag, run_seqtag, interrupted_job):
    arguments = [*interrupted_job[0], "--resume"]
    shutil.copytree(TAGGER_PATH, "other-tagger")
    with open("other-tagger/config.json", "a") as file:
        file.write("\n")
    assert "the tagger has changed" in run_seqtag("tag", "other-tagger", *arguments)[0]
    assert "--threshold was 0.0" in run_tag({}, *arguments, "--threshold", 0.5)
    assert "--format was 'spans'" in run_tag({}, *arguments, "--format", "doccano")
    assert "--layout was unset" in run_tag({}, *arguments, "--layout", "lines")
    assert "b.txt has changed" in run_tag({"in/b.txt": "Second two."}, *arguments)
    assert "c.txt is new" in run_tag({"in/c.txt": "Third one."}, *arguments)
    assert "holds files" in run_tag({}, "in/a.txt", "-o", "other-tagger", "--resume")
    assert list(read_directory("in/out")) == ["a.jsonl"]


def test_resume_accepts_corrected_input(run_tag, monkeypatch):
    monkeypatch.setattr("seqtag_dataset.documents.inputs._MAX_INPUT_GROUP_BYTES", 0)
    arguments = ["in", "--text-column", "text", "-o", "out", "--resume"]
    line = format_jsonl({"text": "In Oslo."})
    assert "b.jsonl:2:" in run_tag({"in/a.jsonl": line, "in/b.jsonl": line + "{}\n"}, *arguments)
    assert "a.jsonl has changed" in run_tag({"in/a.jsonl": line * 2}, *arguments)
    assert run_tag({"in/a.jsonl": line, "in/b.jsonl": line}, *arguments) == ""
    assert sorted(read_directory("out")) == ["a.conll", "b.conll"]


def test_resumed_small_files_keep_their_batches(run_seqtag, tmp_path, monkeypatch):
    run_tag = make_tag_runner(run_seqtag, tmp_path, monkeypatch)
    files = {f"in/{index}.txt": "Ana Roe left Oslo " * index for index in range(1, 9)}
    arguments = ["in", "--format", "spans", "-o", "out", "--resume"]
    run_tag(files, *arguments)
    expected = read_directory("out")
    for name in ("2.jsonl", "5.jsonl"):
        Path("out", name).unlink()
    assert run_tag({}, *arguments) == ""
    assert read_directory("out") == expected and b"score" in expected["5.jsonl"]


def test_chunks_do_not_depend_on_earlier_thousands():
    rng = random.Random(0)
    passages = [Passage(Document(0, {}), "x" * rng.randrange(1200)) for _ in range(3500)]
    chunks = list(split_into_chunks(passages))
    assert [len(chunk) for chunk in split_into_chunks(passages, 16)] == [len(passages)]
    assert len(chunks) > 4 and [item for chunk in chunks for item in chunk] == passages
    assert chunks == [
        chunk
        for start in range(0, len(passages), 1000)
        for chunk in split_into_chunks(passages[start : start + 1000])
    ]
