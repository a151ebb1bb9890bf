import json
import shutil

import pytest
from helpers import FIXTURES_DIRECTORY, SAMPLE_CORPUS

from seqtag_dataset import Tagger, export, from_dataset, load_dataset, mix
from seqtag_dataset.core.settings import PromptConfig, Settings
from seqtag_dataset.core.word_splitting import WordStyle
from seqtag_dataset.data.schema import get_settings
from seqtag_dataset.errors import DataError, DependencyError

TEXT = "Er kam am 3. Oktober 1990."
MINIMAL_JSON = (
    '{"seqtag_format": 1, "spacing": "auto", "names": {"PER": "Person"}, '
    '"corpora": [{"prompt": "Tag:", "types": ["PER"], "labels_in_prompt": false}]}'
)
FULL_JSON = (
    '{"seqtag_format": 2, "spacing": "both", "names": {"PER": "Person"}, '
    '"corpora": [{"prompt": "", "types": ["PER"], "labels_in_prompt": true}], '
    '"word_style": {"cuts": ["hyphens"], "accents": "NFD"}, "has_text": true, '
    '"joined_labels": ["B-PER|B-PER"], "pseudo_labelled_types": ["PER"], "splitter_version": 2}'
)
TAG_NAMES = {"PER": "Person"}
MINIMAL_SETTINGS = Settings(
    "auto", TAG_NAMES, (PromptConfig("Tag:", ("PER",)),), WordStyle(splitter_version=1)
)
FULL_SETTINGS = Settings(
    "both",
    TAG_NAMES,
    (PromptConfig("", ("PER",), True),),
    WordStyle(("hyphens",), "NFD", 2),
    True,
    ("B-PER|B-PER",),
    ("PER",),
)


def get_splitter_version(data):
    return get_settings(data).word_style.splitter_version


@pytest.mark.parametrize(
    "settings, stored", [(MINIMAL_SETTINGS, MINIMAL_JSON), (FULL_SETTINGS, FULL_JSON)]
)
def test_stored_json_is_stable(settings, stored):
    assert settings.to_json() == stored
    restored = Settings.from_dict(json.loads(stored))
    assert vars(restored) == vars(settings)


@pytest.mark.parametrize(
    "change, error_type",
    [
        ({"splitter_version": 3}, DependencyError),
        ({"word_style": {"cuts": ["unknown"]}}, DataError),
        ({"word_style": {"unknown": 1}}, DataError),
        ({"word_style": None}, DataError),
    ],
)
def test_unknown_stored_values_are_rejected(change, error_type):
    with pytest.raises(error_type):
        Settings.from_dict({**json.loads(MINIMAL_JSON), **change})


def test_old_tagger_keeps_splitter_version(tmp_path):
    shutil.copytree(FIXTURES_DIRECTORY / "tagger-format-2", tmp_path / "copy")
    assert len(list(Tagger.from_pretrained(tmp_path / "copy").split_text(TEXT))) == 2

    path = tmp_path / "copy" / "seqtag.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "splitter_version": 2}))
    assert len(list(Tagger.from_pretrained(tmp_path / "copy").split_text(TEXT))) == 1


def test_old_export_keeps_splitter_version(tmp_path):
    old_dataset = load_dataset(FIXTURES_DIRECTORY / "export-format-1", split="train")
    exported_again = load_dataset(export(old_dataset, tmp_path / "out"))
    derived = [
        old_dataset,
        from_dataset(old_dataset, prompt="New:"),
        mix([old_dataset, old_dataset]),
        exported_again,
    ]
    assert list(map(get_splitter_version, derived)) == [1, 1, 1, 1]
    new_dataset = load_dataset(
        SAMPLE_CORPUS, split="test", label_names=get_settings(old_dataset).tag_name_by_type
    )
    assert get_splitter_version(mix([old_dataset, new_dataset])) == 2


def test_span_file_uses_latest_splitter_version(tmp_path):
    path = tmp_path / "train.jsonl"
    path.write_text(json.dumps({"text": TEXT, "label": [[0, 2, "PER"]]}))
    data = load_dataset(export(path, tmp_path / "out"), split="train")
    assert (data[:]["text"], get_splitter_version(data)) == ([TEXT], 2)


@pytest.mark.parametrize(
    "corpus, expected_version", [(FIXTURES_DIRECTORY / "export-format-1", 1), (SAMPLE_CORPUS, 2)]
)
def test_continued_training_stores_splitter_version_of_training_data(
    run_seqtag, tmp_path, corpus, expected_version
):
    options = ["--model", FIXTURES_DIRECTORY / "tagger-format-2", "--max_steps", 1, "--holdout", 0]
    assert run_seqtag("train", corpus, "--output-dir", tmp_path, *options)[0] == 0
    stored = Settings.from_dict(json.loads((tmp_path / "seqtag.json").read_text()))
    assert stored.word_style.splitter_version == expected_version
