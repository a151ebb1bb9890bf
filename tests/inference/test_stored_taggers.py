"""Taggers that commit 8265ae9 saved give the predictions and scores that it gave.

`tagger-raw-text` has a word style, a calibration, context and a held-out record. Its corpus is
generated from templates. `tagger-lora` is an adapter of `tagger-format-1` that adds a type.
"""

import json

import pytest
from helpers import FIXTURES_DIRECTORY

from seqtag_dataset import Tagger
from seqtag_dataset.inference.saving import save_settings

EXPECTED_PREDICTIONS = {
    "tagger-raw-text": {
        "Eva's dog saw Rome. The Lima-based firm hired Tom Berg.": [
            ("Eva", "PER", 0.7693),
            ("Rome", "LOC", 0.8319),
            ("Lima", "LOC", 0.8323),
            ("Tom Berg", "PER", 0.7573),
        ]
    },
    "tagger-lora": {
        "Ana left Oslo": [("Ana", "PER", 0.9982), ("Oslo", "LOC", 0.9951)],
        "Bo had tea": [("Bo", "PER", 0.9863), ("tea", "DRINK", 0.9778)],
    },
}


@pytest.mark.parametrize("name", EXPECTED_PREDICTIONS)
def test_stored_tagger_reproduces_entities_and_scores(name, monkeypatch):
    # The adapter names its base by a relative path.
    monkeypatch.chdir(FIXTURES_DIRECTORY)
    tagger = Tagger.from_pretrained(name, dtype="float32")
    for text, expected in EXPECTED_PREDICTIONS[name].items():
        [entities] = tagger.predict([text])
        assert [
            (entity["text"], entity["type"], pytest.approx(entity["score"], abs=1e-4))
            for entity in entities
        ] == expected


def test_stored_held_out_record_reproduces_test_score(run_seqtag):
    paths = [
        FIXTURES_DIRECTORY / "tagger-raw-text",
        FIXTURES_DIRECTORY / "tagger-raw-text-corpus.jsonl.gz",
    ]
    status, output = run_seqtag("evaluate", *paths, "--json", "--dtype", "float32")
    assert status == 0
    [score] = json.loads(output).values()
    assert (score["support"], round(score["f1"], 4)) == (124, 0.9145)


def test_save_preserves_stored_keys(tmp_path):
    tagger = Tagger.from_pretrained(FIXTURES_DIRECTORY / "tagger-raw-text", dtype="float32")
    save_settings(tagger.transform, tmp_path, tagger.model)
    expected, saved = (
        json.loads((directory / "seqtag.json").read_text())
        for directory in (FIXTURES_DIRECTORY / "tagger-raw-text", tmp_path)
    )
    del expected["calibration"]
    assert len(saved["probe"].pop("logits")) == len(expected["probe"].pop("logits"))
    assert saved == expected
