"""The ONNX program in docs/inference-optimization.md reproduces the tagger's entities."""

import json
import re

import pytest
from helpers import FIXTURES_DIRECTORY, REPOSITORY_ROOT, run_python
from tiny_models import create_model_and_transform, read_sample_texts

from seqtag_dataset import Tagger

DOCUMENTED_PROGRAM = re.findall(
    r"```python\n(.*?)```",
    (REPOSITORY_ROOT / "docs/inference-optimization.md").read_text("utf-8"),
    re.S,
)[-1]
SENTENCES = [text.split() for text in read_sample_texts()[:12]] + [["中文", "[SEP]", "é", "Oslo"]]


@pytest.mark.parametrize("model_variant", ["nested", "byte-level"])
def test_documented_onnx_program_matches_tagger(model_variant, sample, run_seqtag, tmp_path):
    directory = FIXTURES_DIRECTORY / "tagger-format-2"
    if model_variant == "byte-level":
        model, transform = create_model_and_transform("bert", "qwen", sample, initializer_range=0.4)
        model.save_pretrained(directory := tmp_path / "model")
        transform.tokenizer.save_pretrained(directory)
    assert not run_seqtag("onnx", directory, tmp_path / "exported")[0]
    program = f"import sys; sys.modules['torch'] = None\n{DOCUMENTED_PROGRAM}"
    program += f"print(json.dumps(list(map(predict_entities, {SENTENCES!a}))))"
    predicted = json.loads(run_python("-c", program, cwd=tmp_path).splitlines()[-1])
    expected = Tagger.from_pretrained(directory, dtype="float32").predict(SENTENCES)

    def get_spans(predictions):
        return [
            sorted((entity["start"], entity["end"], entity["type"]) for entity in entities)
            for entities in predictions
        ]

    assert get_spans(predicted) == get_spans(expected) and any(predicted)
    assert b"site-packages" not in (tmp_path / "exported" / "model.onnx").read_bytes()


def test_export_rejects_generative_model_and_nonempty_directory(run_seqtag, tmp_path):
    assert (
        "only token classifiers"
        in run_seqtag("onnx", FIXTURES_DIRECTORY / "tagger-format-1", tmp_path / "new")[0]
    )
    assert not any(tmp_path.iterdir())
    (tmp_path / "notes.txt").touch()
    assert "holds files" in run_seqtag("onnx", FIXTURES_DIRECTORY / "tagger-format-2", tmp_path)[0]
