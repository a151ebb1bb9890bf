"""A tiny base model and corpus for `seqtag train`."""

import pytest
import torch
from helpers import DEVICE
from tiny_models import create_tiny_model, create_tokenizer

CONLL_TEXT = "Ana B-PER\nRoe I-PER\nleft O\nOslo B-LOC\n\nBo B-PER\nran O\n\n"


def save_base_model(directory, model_type="bert", **options):
    tokenizer = create_tokenizer("qwen" if model_type == "llama" else "made-wordpiece")
    model = create_tiny_model(model_type, tokenizer, **options)
    if model_type == "bert":
        torch.nn.init.normal_(model.classifier.bias)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(name="run_train")
def make_train_runner(run_seqtag, tmp_path, monkeypatch):
    """Train `base` on `data` into `out`, in a temporary directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.txt").write_text(CONLL_TEXT)

    def run_command(*options, model="base", out="out"):
        device_flags = ["--use_cpu"] if DEVICE == "cpu" else []
        return run_seqtag(
            "train", "data", "--model", model, "--output-dir", out, *device_flags, *options
        )

    return run_command
