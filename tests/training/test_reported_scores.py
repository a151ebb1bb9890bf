"""The score that `seqtag train` reports is that of the tagger that it saves."""

import json
import random
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers as hf
from helpers import DEVICE, generate_random_tags
from safetensors.torch import load_file, save_file
from tiny_models import create_tiny_model, create_tokenizer, create_training_arguments

from seqtag_dataset import SeqTagError, SeqTagTrainer, SeqTagTransform, Tagger, lora_config

WORDS_BY_TYPE = {"PER": ["Ana", "Bo"], "LOC": ["Oslo", "Rome"], "": ["in", "the", "left", "of"]}
TRAINING_OPTIONS = ["--learning_rate", 0.01, "--eval_strategy", "no", "--save_strategy", "no"]
QUANTIZATION = {"4bit": {"load_in_4bit": True}, "8bit": {"load_in_8bit": True}}


def write_random_corpus(directory, rng):
    directory.mkdir()
    for split, sentence_count in (("train", 16), ("dev", 4), ("test", 16)):
        sentences = (
            generate_random_tags(rng, rng.randint(2, 5), ("PER", "LOC"))
            for _ in range(sentence_count)
        )
        blocks = (
            "".join(f"{rng.choice(WORDS_BY_TYPE[tag[2:]])} {tag}\n" for tag in tags)
            for tags in sentences
        )
        (directory / f"{split}.txt").write_text("\n".join(blocks))


def save_base(directory, architecture, quantization=None, dtype="float32", has_head=True):
    tokenizer = create_tokenizer("qwen" if architecture == "llama" else "made-wordpiece")
    model = create_tiny_model(architecture, tokenizer, initializer_range=0.1)
    if quantization:
        model = model if has_head else model.base_model
        model.save_pretrained(f"{directory}-unquantized")
        config = hf.BitsAndBytesConfig(**QUANTIZATION[quantization])
        model = type(model).from_pretrained(
            f"{directory}-unquantized", quantization_config=config, dtype=dtype
        )
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


@pytest.fixture
def run_train(run_seqtag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(*options, model="base", output_directory="out"):
        device = ["--use_cpu"] if DEVICE == "cpu" else []
        paths = ["data", "--model", model, "--output-dir", output_directory]
        return run_seqtag("train", *paths, "--json", "--bf16", "false", *device, *options)

    return run_command


@pytest.mark.parametrize(
    "architecture, method",
    [
        *product(["bert", "t5", "llama"], ["full", "lora"]),
        *[("bert", "4bit"), ("t5", "4bit"), ("llama", "8bit")],
    ],
)
def test_reported_score_equals_evaluation_of_reloaded_tagger(
    run_train, run_seqtag, architecture, method
):
    rng = random.Random(f"{architecture} {method}")
    write_random_corpus(Path("data"), rng)
    # Causal checkpoints are usually stored in bfloat16.
    dtype = "bfloat16" if architecture == "llama" else "float32"
    quantization = method if method in QUANTIZATION else None
    save_base("base", architecture, quantization, dtype, has_head=architecture != "bert")
    options = ["--max_steps", 12, "--seed", rng.randrange(100), *["--lora"] * (method != "full")]
    status, output = run_train(*options, *TRAINING_OPTIONS)
    assert status == 0
    reported = json.loads(output)["test"]
    status, output = run_seqtag("evaluate", "out", "data", "--json", "--dtype", "float32")
    assert status == 0
    evaluated = json.loads(output)["test"]
    assert reported["f1"] > 0
    assert {key: evaluated[key] for key in reported} == reported


def test_quantized_adapter_is_verified_on_loading(run_train):
    write_random_corpus(Path("data"), random.Random(0))
    save_base("base", "bert", "4bit")
    assert "pass --lora" in run_train("--max_steps", 1)[0]
    assert run_train("--lora", "--max_steps", 4, *TRAINING_OPTIONS)[0] == 0
    assert "cannot be merged" in run_train(model="out", output_directory="further")[0]
    with pytest.raises(SeqTagError, match="quantized already"):
        Tagger.from_pretrained("out", dtype="int8")
    assert Tagger.from_pretrained("out", dtype="bfloat16").tag([["Ana"]])
    path = Path("out", "adapter_model.safetensors")
    weights = {name: w * ("lora_B" not in name) for name, w in load_file(path).items()}
    path.unlink()
    save_file(weights, path)
    with pytest.raises(SeqTagError, match="other logits"):
        Tagger.from_pretrained("out")


@pytest.mark.parametrize("quantization", QUANTIZATION)
def test_base_quantized_while_loading_is_quantized_again(
    sample, tmp_path, monkeypatch, quantization
):
    from peft import get_peft_model

    # bitsandbytes would then repack the weights at the first evaluation.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    save_base(tmp_path / "base", "bert")
    transform = SeqTagTransform(
        create_tokenizer("made-wordpiece"), sample, task="token-classification"
    )
    model = hf.AutoModelForTokenClassification.from_pretrained(
        tmp_path / "base",
        quantization_config=hf.BitsAndBytesConfig(**QUANTIZATION[quantization]),
        id2label=transform.id2label,
        ignore_mismatched_sizes=True,
    )
    model = get_peft_model(model, lora_config(model, transform))
    SeqTagTrainer(
        model, create_training_arguments(tmp_path / "out"), transform=transform
    ).save_model()
    reloaded = Tagger.from_pretrained(tmp_path / "out", device=DEVICE, dtype="float32").model
    input_ids = torch.arange(5, 15, device=model.device)[None]
    with torch.no_grad():
        assert torch.equal(reloaded(input_ids).logits, model.eval()(input_ids).logits)
    assert not any(hasattr(w, "quant_state") and w.shape[1] != 1 for w in reloaded.parameters())
