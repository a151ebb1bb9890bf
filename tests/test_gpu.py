"""Training and inference on a GPU match the CPU results."""

import json

import pytest
import torch
from training_helpers import CONLL_TEXT, save_base_model

from seqtag_dataset import Tagger

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

WORDS = [["Ana", "Roe", "left", "Oslo"], ["Bo", "ran"]]
TAGS = [["B-PER", "I-PER", "O", "B-LOC"], ["B-PER", "O"]]


@pytest.fixture
def run_train(run_seqtag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for split in ("train", "dev", "test"):
        (tmp_path / "data" / f"{split}.txt").write_text(CONLL_TEXT)

    def run_command(*options):
        torch.cuda.reset_peak_memory_stats()
        baseline_memory = torch.cuda.memory_allocated()
        base_flags = ["--model", "base", "--output-dir", "out", "--learning_rate", 0.01, "--json"]
        schedule_flags = ["--eval_strategy", "steps", "--eval_steps", 30, "--save_steps", 30]
        status, output = run_seqtag("train", "data", *base_flags, *schedule_flags, *options)
        assert status == 0 and torch.cuda.max_memory_allocated() > baseline_memory
        return json.loads(output)["test"]["f1"]

    return run_command


@pytest.mark.parametrize("model_type", ["bert", "t5", "bart", "gpt2", "llama"])
def test_gpu_trained_tagger_matches_cpu_in_each_dtype(run_train, model_type):
    save_base_model("base", model_type)
    assert run_train("--max_steps", 90) == 1
    reference = list(Tagger.from_pretrained("out", device="cpu", dtype="float32").predict(WORDS))
    for dtype in ("auto", "float32", "bfloat16", "float16"):
        tagger = Tagger.from_pretrained("out", dtype=dtype)
        assert tagger.model.device.type == "cuda"
        assert tagger.tag(WORDS) == tagger.tag(WORDS, batch_size=1) == TAGS
        if model_type != "bert":
            assert tagger.tag(WORDS, num_beams=3) == TAGS
        scores = [entity["score"] for entities in tagger.predict(WORDS) for entity in entities]
        assert scores == pytest.approx(
            [entity["score"] for entities in reference for entity in entities], abs=0.03
        )


@pytest.mark.parametrize("options", [[], ["--lora"], ["--fp16"]])
def test_gpu_training_resumes_from_checkpoint(run_train, options):
    save_base_model("base")
    run_train("--max_steps", 30, *options)
    assert run_train("--max_steps", 90, "--resume", *options) == 1
    assert Tagger.from_pretrained("out").tag(WORDS) == TAGS
