import io
import json
from pathlib import Path

import datasets
import huggingface_hub.constants
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import DEVICE, FIXTURES_DIRECTORY, SAMPLE_CORPUS, get_tagged_sentences
from mock_hub import PrivateRepositoryHandler, serve_mock_hub
from training_helpers import save_base_model

from seqtag_dataset import FileError, OptionError, Tagger, export, load_dataset

TAG_NAMES = ["O", "B-LOC", "B-PER"]
CARD = """---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/a-*
  - split: dev
    path: [en/b.parquet]
- config_name: no
  data_files: no.jsonl
dataset_info:
- config_name: no
  features:
  - name: tokens
    sequence: string
  - name: ner_tags
    list:
      class_label:
        names: {'0': O, '2': B-ORG, '1': B-LOC}
---
"""


def build_parquet_bytes(word, tag_ids=(2, 0)):
    features = datasets.Features(
        tokens=datasets.Sequence(datasets.Value("string")),
        ner_tags=datasets.Sequence(datasets.ClassLabel(names=TAG_NAMES)),
    )
    table = pa.table({"tokens": [[word, "left"]], "ner_tags": [tag_ids]}, features.arrow_schema)
    pq.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


def build_repository_files(card=CARD):
    return {
        "README.md": card.encode(),
        "en/a-00000-of-00002.parquet": build_parquet_bytes("Ana"),
        "en/a-00001-of-00002.parquet": build_parquet_bytes("Bo"),
        "en/b.parquet": build_parquet_bytes("Eva"),
        "no.jsonl": b'{"tokens": ["Nor", "left"], "ner_tags": [2, 0]}',
    }


def load_first_words(*arguments, **options):
    data = load_dataset(*arguments, **options)
    return {split: [row["tokens"][0] for row in rows] for split, rows in data.items()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serve_mock_hub(PrivateRepositoryHandler) as hub:
        hub.name, hub.token, hub.revisions = "team/ner", "hf_test", {}
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield hub


def test_commands_need_no_option_for_class_labels(hub, run_seqtag, tmp_path):
    hub.revisions["main"] = {
        ".gitattributes": b"*.parquet filter=lfs",
        "data/train-00000-of-00001.parquet": build_parquet_bytes("Ana"),
        "data/validation-00000-of-00001.parquet": build_parquet_bytes("Oslo", (1, 0)),
        "data/test-00000-of-00001.parquet": build_parquet_bytes("Bo", (-1, -1)),
    }
    status, output = run_seqtag("check", "team/ner", "--json")
    assert not status and json.loads(output)["splits"]["validation"]["types"] == {"LOC": 1}
    assert "cannot be loaded from the Hub (404" in run_seqtag("check", "team/other")[0]
    save_base_model("base")
    device_flags = ["--use_cpu"] if DEVICE == "cpu" else []
    status, _ = run_seqtag(
        "train", "team/ner", "--model", "base", "--output-dir", "out", *device_flags
    )
    assert not status
    assert list(Tagger.from_pretrained("out").transform.settings.tag_name_by_type) == ["LOC", "PER"]
    status, output = run_seqtag("evaluate", "out", "team/ner", "--json")
    assert not status and list(json.loads(output)) == ["validation"]
    assert not run_seqtag("export", "team/ner", "exported")[0]
    assert load_first_words("exported:after") == {
        "train": ["Ana"],
        "validation": ["Oslo"],
        "test": ["Bo"],
    }


def test_card_defines_configs_splits_and_class_names(hub):
    hub.revisions["main"] = build_repository_files()
    hub.revisions["v1"] = build_repository_files(CARD.replace("en\n", "en\n  default: true\n", 1))
    expected = {"train": ["Ana", "Bo"], "validation": ["Eva"]}
    assert load_first_words("team/ner", "en") == expected
    assert load_first_words("team/ner", revision="v1", streaming=True) == expected
    for path in ("team/ner:no", "hf://datasets/team/ner@v1:no"):
        rows = load_dataset(path, split="train")
        assert get_tagged_sentences(rows) == [(["Nor", "left"], ["B-ORG", "O"])]
    with pytest.raises(FileError, match="several configs; choose one of 'en', 'no'"):
        load_dataset("team/ner")
    with pytest.raises(FileError, match="team/other: no such file or directory"):
        load_dataset("team/other")
    with pytest.raises(OptionError, match="conflicts with data_files"):
        load_dataset("team/ner:en", data_files="no.jsonl")


def test_script_dataset_loads_from_parquet_conversion(hub):
    hub.revisions["main"] = {"ner.py": b"raise SystemExit", "raw/train.txt": b"Raw B-PER"}
    with pytest.raises(FileError, match="needs its loading script"):
        load_dataset("team/ner")
    hub.revisions["refs/convert/parquet"] = {
        "de/train/0000.parquet": build_parquet_bytes("Ana"),
        "de/test/0000.parquet": build_parquet_bytes("Bo"),
        "en/partial-train/0000.parquet": build_parquet_bytes("Eva"),
    }
    assert load_first_words("team/ner:de") == {"train": ["Ana"], "test": ["Bo"]}
    with pytest.raises(FileError, match="no complete Parquet conversion"):
        load_dataset("team/ner:en")


def write_repository(directory, card):
    for name, content in build_repository_files(card).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content)


def test_edited_card_invalidates_cache(tmp_path):
    for entity_type in ("ORG", "FAC"):
        write_repository(tmp_path, CARD.replace("ORG", entity_type).replace("\n", "\r\n"))
        [(_, tags)] = get_tagged_sentences(load_dataset(tmp_path, "no", split="train"))
        assert tags == [f"B-{entity_type}", "O"]


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("en/b.parquet", "en/c.parquet", "no file matches the pattern 'en/c.parquet'"),
        ("configs:", "configs: [", r"README\.md: its front matter is malformed"),
        ("no\n  features", "en\n  features", "different class names for ner_tags"),
    ],
)
def test_card_that_contradicts_files_raises(tmp_path, old_text, new_text, message):
    write_repository(tmp_path, CARD.replace(old_text, new_text))
    with pytest.raises(FileError, match=message):
        load_dataset(tmp_path, "en")


def test_name_needs_repository_with_that_config(tmp_path):
    with pytest.raises(OptionError, match="name='de' needs"):
        load_dataset(SAMPLE_CORPUS / "train.conll", "de")
    with pytest.raises(FileError, match="no config 'de'; omit it"):
        load_dataset(SAMPLE_CORPUS, "de")
    with pytest.raises(FileError, match="no config 'de'; choose one of 'both'"):
        load_dataset(export(SAMPLE_CORPUS, tmp_path / "out", spacing="both"), "de")


def test_tag_reads_texts_by_name_and_config(hub, run_seqtag):
    pq.write_table(table := pa.table({"text": ["In Oslo."], "stars": [5]}), buffer := io.BytesIO())
    hub.revisions["main"] = build_repository_files() | {"en/b.parquet": buffer.getvalue()}
    tagger_path = FIXTURES_DIRECTORY / "tagger-format-2"
    assert run_seqtag("tag", tagger_path, "team/ner:en", "-o", "out")[0] == 0
    assert len(list(Path("out").rglob("*.parquet"))) == 3
    [output_path] = Path("out").rglob("b.parquet")
    assert pq.read_table(output_path).drop_columns("entities") == table
