import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest
from helpers import (
    FIXTURES_DIRECTORY,
    REPOSITORY_ROOT,
    SAMPLE_CORPUS,
    build_corpus,
    get_tagged_sentences,
    run_python,
)
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt
from mock_hub import serve_mock_hub
from tiny_models import get_shared_tokenizer

from seqtag_dataset import SeqTagError, SeqTagTransform, export, load_dataset, mix
from seqtag_dataset.data.schema import get_settings
from seqtag_dataset.errors import OptionError
from seqtag_dataset.hub import export as export_module

PROMPT = "Label the entities:"
DESCRIPTION = (
    "These sentences are model-written and model-labelled, and their people and firms are invented."
)
OLD_DATASETS = Path(sys.prefix) / "datasets-3.6"
requires_old_datasets = pytest.mark.skipif(
    not OLD_DATASETS.is_dir(), reason="`make test` installs datasets 3.6"
)
OLD_DATASETS_ENVIRONMENT = {**os.environ, "PYTHONPATH": str(OLD_DATASETS)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "sample-corpus"
    return export(SAMPLE_CORPUS, directory, prompt=PROMPT, language="en", description=DESCRIPTION)


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def test_streaming_dataset_is_rejected(tmp_path):
    with pytest.raises(SeqTagError, match="without streaming"):
        export(load_dataset(SAMPLE_CORPUS, streaming=True), tmp_path / "out")


@pytest.mark.parametrize("name", ["test-ood", "my test", "a/b", "../x", "", "all", "ALL", "x\n"])
def test_unloadable_split_name_is_rejected(sample, tmp_path, name):
    with pytest.raises(OptionError, match=re.escape(repr(name))):
        export(datasets.DatasetDict({name: sample["test"]}), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_unusual_split_names_round_trip(sample, tmp_path):
    names = ["test_ood", "test", "test.v2", "2020", "prüfung", "_x", "null"]
    directory = export(datasets.DatasetDict(dict.fromkeys(names, sample["test"])), tmp_path / "out")
    for load in (load_dataset, datasets.load_dataset):
        assert load(str(directory)).num_rows == dict.fromkeys(names, len(sample["test"]))


def test_dataset_card_md_matches_sample_export(exported):
    expected, generated = (
        DatasetCard.load(path)
        for path in (REPOSITORY_ROOT / "dataset_card.md", exported / "README.md")
    )
    assert (expected.data.to_dict(), expected.text) == (generated.data.to_dict(), generated.text)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("config", [None, "together", "after", "both"])
@pytest.mark.downloads
def test_datasets_library_loads_same_rows_and_settings(exported, config, streaming):
    library_dataset = datasets.load_dataset(str(exported), config, streaming=streaming)
    expected = load_dataset(SAMPLE_CORPUS, prompt=PROMPT, spacing=config or "auto")
    assert {name: list(rows) for name, rows in library_dataset.items()} == {
        name: list(rows) for name, rows in expected.items()
    }

    def get_labels(data):
        transform = SeqTagTransform(get_shared_tokenizer("gpt2"), data, task="causal")
        return [row["labels"].tolist() for row in transform.apply(data["test"])]

    assert get_labels(library_dataset) == get_labels(expected)


LOAD_WITHOUT_PACKAGE_CODE = """
import json, sys
sys.modules["seqtag_dataset"] = None
import datasets
loaded = [datasets.load_dataset(sys.argv[1], "after", split="test", streaming=s) for s in (False, True)]
print(json.dumps([datasets.__version__, *([list(d), d.features["ner_tags"].feature.names, json.loads(d.description)["corpora"]] for d in loaded)]))
"""
LOAD_WITH_SCRIPT_CODE = """
import json, sys, datasets
options = dict(data_files={"test": "test.conll"}, prompt=sys.argv[2], spacing="after", trust_remote_code=True)
loaded = [datasets.load_dataset(sys.argv[1], split="test", streaming=s, **options) for s in (False, True)]
print(json.dumps([datasets.__version__, *([list(d), d.features["ner_tags"].feature.names, json.loads(d.description)["corpora"]] for d in loaded)]))
"""


def get_expected_test_split():
    data = load_dataset(SAMPLE_CORPUS, prompt=PROMPT, spacing="after", split="test")
    return [
        [
            list(data),
            data.features["ner_tags"].feature.names,
            json.loads(data.description)["corpora"],
        ]
    ] * 2


@pytest.mark.parametrize(
    "uses_old_datasets", [False, pytest.param(True, marks=requires_old_datasets)]
)
def test_export_loads_without_this_package(exported, uses_old_datasets):
    version, *loaded = json.loads(
        run_python(
            "-c",
            LOAD_WITHOUT_PACKAGE_CODE,
            exported,
            env=OLD_DATASETS_ENVIRONMENT if uses_old_datasets else None,
        )
    )
    assert (
        version == ("3.6.0" if uses_old_datasets else datasets.__version__)
        and loaded == get_expected_test_split()
    )


@requires_old_datasets
def test_loading_script_runs_under_datasets_3_6():
    output = run_python(
        "-c",
        LOAD_WITH_SCRIPT_CODE,
        REPOSITORY_ROOT / "seqtag_dataset.py",
        PROMPT,
        env=OLD_DATASETS_ENVIRONMENT,
        cwd=SAMPLE_CORPUS,
    )
    assert json.loads(output) == ["3.6.0", *get_expected_test_split()]


@pytest.mark.parametrize("streaming", [False, True])
def test_load_dataset_rerenders_export_with_new_options(exported, streaming):
    for config in ({}, {"spacing": "together"}, {"prompt": "New:", "label_map": {"MISC": None}}):
        reloaded = load_dataset(exported, split="test", streaming=streaming, **config)
        direct = load_dataset(SAMPLE_CORPUS, split="test", **{"prompt": PROMPT, **config})
        assert list(reloaded) == list(direct) and get_settings(reloaded) == get_settings(direct)


@pytest.mark.downloads
def test_format_1_export_loads():
    for data in (
        load_dataset(FIXTURES_DIRECTORY / "export-format-1"),
        datasets.load_dataset(str(FIXTURES_DIRECTORY / "export-format-1")),
    ):
        assert get_tagged_sentences(data["train"])[0] == (
            ["Ana", "Roe", "left", "Oslo"],
            ["B-PER", "I-PER", "O", "B-LOC"],
        )
        transform = SeqTagTransform(get_shared_tokenizer("gpt2"), data, task="causal")
        text = transform.tokenizer.decode(transform.apply(data["train"])[0]["input_ids"][:-1])
        assert (
            text
            == "Tag: <Person> <Town> Ana Roe left Oslo -><Person> Ana Roe</Person> left<Town> Oslo</Town>"
        )


def test_mixed_dataset_export_preserves_prompts(tmp_path):
    mixed = mix(
        [
            build_corpus([(["a"], ["B-X"])], prompt="X:"),
            build_corpus([(["b"], ["B-Y"])], prompt="Y:"),
        ]
    )
    reloaded = load_dataset(export(mixed, tmp_path / "out"), split="train")
    assert reloaded[:] == mixed[:] and get_settings(reloaded) == get_settings(mixed)


def test_user_text_is_escaped_in_card(tmp_path):
    words = ["```", "\n---\n# Title", "<script>", "![x](y)", "{{ 7 }}", "\x1b[2J"]
    data = build_corpus([(words, ["B-<b>|*x*", "B-no", *["O"] * 4])], prompt="a: b\n---\n")
    directory = export(
        data, tmp_path / "out", license="other: x", language=["no"], description="<b>\n# x"
    )
    card = DatasetCard.load(directory / "README.md")
    assert (card.data.license, card.data.language) == ("other: x", ["no"])
    html = MarkdownIt("commonmark").enable("table").render(card.text)
    assert "<td>&lt;b&gt;|*x* spans</td>" in html and html.count("<h1>") == 1
    assert not any(markup in html for markup in ("<script>", "<img", "<b>", "\x1b"))
    assert datasets.load_dataset(str(directory), split="train")[:] == data[:]


def test_only_unmodified_export_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(SeqTagError, match="not an export"):
        export(SAMPLE_CORPUS, tmp_path)
    output_directory = export(SAMPLE_CORPUS, tmp_path / "out")
    original_files = read_files(output_directory)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            export_module,
            "render_dataset_card",
            lambda *_: (_ for _ in ()).throw(KeyboardInterrupt),
        )
        export(SAMPLE_CORPUS, output_directory, prompt="x")
    assert read_files(output_directory) == original_files and sorted(
        path.name for path in tmp_path.iterdir()
    ) == [
        "mine.txt",
        "out",
    ]
    export(SAMPLE_CORPUS, output_directory, spacing="after")
    assert [path.name for path in output_directory.iterdir() if path.is_dir()] == ["after"]
    for name in ("README.md", "notes.txt"):
        export_directory = export(SAMPLE_CORPUS / "test.conll", tmp_path / name[:5])
        (export_directory / name).write_text("mine")
        with pytest.raises(SeqTagError, match=f"{name} was added or edited"):
            export(SAMPLE_CORPUS, export_directory)


def test_second_export_invalidates_cache(tmp_path):
    for word in ("Ana", "Eva"):
        directory = export(build_corpus([([word], ["B-PER"])]), tmp_path / "out")
        assert datasets.load_dataset(str(directory))["train"][0]["tokens"] == [word]


def test_edited_words_and_prompts_update_derived_columns_and_card(tmp_path):
    rows = build_corpus([(["Ana", "left"], ["B-PER", "O"])], prompt="Tag:")
    edited = rows.map(lambda row: {"tokens": ["Anon", "left"], "prompt": "Find:"})
    directory = export(edited, tmp_path / "out")
    [row] = datasets.load_dataset(str(directory), split="train")
    assert (row["source"], row["target"]) == ("Find: Anon left", "<Person> Anon </Person> left")
    assert "Ana" not in (directory / "README.md").read_text()


def test_renumbered_class_labels_are_rejected(tmp_path):
    names = datasets.ClassLabel(names=["B-PER", "O", "I-PER"])
    rows = build_corpus([(["Ana"], ["B-PER"])]).map(lambda row: {"ner_tags": [0]})
    rows = rows.cast_column("ner_tags", datasets.Sequence(names))
    for operation in (lambda: export(rows, tmp_path / "out"), lambda: mix([rows, rows])):
        with pytest.raises(SeqTagError, match="class labels of ner_tags"):
            operation()


def test_editing_export_invalidates_cache(tmp_path):
    directory = export(build_corpus([(["Ana"], ["B-PER"]), (["Eva"], ["B-PER"])]), tmp_path / "out")
    first = load_dataset(directory, split="train")
    assert load_dataset(directory, split="train").cache_files == first.cache_files
    [file] = directory.glob("auto/*")
    pq.write_table(pq.read_table(file).slice(1), file)
    edited = load_dataset(directory, split="train")
    assert edited[:]["tokens"] == [["Eva"]] and get_settings(edited) == get_settings(first)


def rewrite_file(path, change):
    path.write_bytes(change(path.read_bytes()))


TEST_SHARD = "auto/test-00000-of-00001.parquet"
CORRUPTIONS = {
    "a missing file": (lambda directory: (directory / TEST_SHARD).unlink(), "test"),
    "no files": (lambda directory: [path.unlink() for path in directory.glob("*/*")], "missing"),
    "a missing shard": (
        lambda directory: (directory / TEST_SHARD).rename(
            directory / "auto/test-00000-of-00002.parquet"
        ),
        "test lacks 1 Parquet file",
    ),
    "a truncated file": (
        lambda directory: rewrite_file(directory / TEST_SHARD, lambda content: content[:-99]),
        "test-.* is truncated",
    ),
    "broken YAML": (
        lambda directory: rewrite_file(
            directory / "README.md", lambda content: content.replace(b"configs:", b"configs: [")
        ),
        "README.md",
    ),
    "a truncated card": (
        lambda directory: rewrite_file(directory / "README.md", lambda content: content[:50]),
        "README.md",
    ),
    "no card": (lambda directory: (directory / "README.md").unlink(), "README.md"),
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_export_raises_clear_error(exported, tmp_path, corruption, streaming):
    directory = shutil.copytree(exported, tmp_path / "out")
    corrupt, message = CORRUPTIONS[corruption]
    corrupt(directory)
    with pytest.raises(SeqTagError, match=f"{message}.*export it again"):
        load_dataset(directory, streaming=streaming)


def test_corrupt_parquet_page_raises_clear_error(exported, tmp_path):
    directory = shutil.copytree(exported, tmp_path / "out")
    rewrite_file(directory / TEST_SHARD, lambda data: data[:4] + bytes(500) + data[504:])
    with pytest.raises(SeqTagError, match=r"cannot be read.*export it again"):
        load_dataset(directory)


def test_push_is_private_by_default_and_deletes_stale_files(run_seqtag, tmp_path):
    command = ["export", SAMPLE_CORPUS, tmp_path / "out", "--push", "team/corpus"]
    with serve_mock_hub() as hub:
        # A subprocess, so that library log handlers write to the captured stderr too.
        process = subprocess.run(
            [sys.executable, "-m", "seqtag_dataset", *command], capture_output=True, text=True
        )
        assert process.stderr == "" and hub.private is True
        assert hub.files == read_files(tmp_path / "out")

        hub.private, original_files = False, dict(hub.files)
        assert "is public" in run_seqtag(*command, "--prompt", "secret")[0]
        assert hub.files == original_files
        assert run_seqtag(*command, "--public", "--spacing", "after")[0] == 0
        assert hub.files == read_files(tmp_path / "out")
