"""The model and LoRA options of `seqtag train` and `train_tagger`."""

import copy
import json
from pathlib import Path

import pytest
import torch
from architectures import save_random_model
from peft import get_peft_model
from safetensors.torch import load_file
from tiny_models import create_training_arguments
from training_helpers import make_train_runner, save_base_model  # noqa: F401

from seqtag_dataset import SeqTagTransform, add_tag_tokens, lora_config, train_tagger
from seqtag_dataset.models.loading import ModelOptions
from seqtag_dataset.models.lora import LoraOptions, attach_adapter, peft_supports_head_bias
from seqtag_dataset.training.base_model import load_base_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    "stored_dtype, lora, bf16, expected",
    [
        (torch.bfloat16, True, True, torch.bfloat16),
        (torch.bfloat16, True, False, torch.float32),
        (torch.bfloat16, False, True, torch.float32),
        (torch.float32, True, True, torch.float32),
    ],
)
def test_only_frozen_base_stays_in_half_precision(stored_dtype, lora, bf16, expected, tmp_path):
    save_base_model(tmp_path).to(stored_dtype).save_pretrained(tmp_path)
    args = create_training_arguments(tmp_path, bf16=bf16)
    assert load_base_model(str(tmp_path), None, lora, ModelOptions(), args).model.dtype == expected


def test_4bit_tagger_reproduces_its_reported_score(run_train, run_seqtag):
    save_base_model("base", "llama", initializer_range=0.1)
    Path("data/test.txt").write_text(Path("data/train.txt").read_text())
    model_flags = ["--lora", "--quantization", "4bit", "--attn-implementation", "eager"]
    lora_flags = [
        "--lora-rank",
        4,
        "--lora-dropout",
        0.1,
        "--lora-target-modules",
        "v_proj,up_proj",
    ]
    run_flags = ["--max_steps", 4, "--learning_rate", 0.03, "--holdout", 0, "--json"]
    status, output = run_train(*model_flags, *lora_flags, *run_flags)
    assert status == 0
    reported = json.loads(output)["test"]
    evaluated = json.loads(run_seqtag("evaluate", "out", "data", "--json")[1])["test"]
    assert reported["f1"] > 0 and {key: evaluated[key] for key in reported} == reported
    assert json.loads(Path("out/seqtag.json").read_text())["base_quantization"]["load_in_4bit"]
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (4, 8, 0.1)
    assert sorted(config["target_modules"]) == ["up_proj", "v_proj"]
    names = load_file("out/adapter_model.safetensors")
    assert all("lora_" in name or "trainable_tokens" in name for name in names)


def test_trained_weights_stay_in_float32_on_half_precision_base(run_train):
    save_base_model("base")
    tagger = train_tagger("data", "base", "out", lora=True, dtype="bfloat16", max_steps=1)
    weights = load_file("out/adapter_model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
    assert tagger.model.dtype == torch.bfloat16
    assert torch.equal(
        tagger.model.classifier.weight.cpu(), weights["base_model.model.classifier.weight"]
    )


@pytest.mark.parametrize("model_type", ["gemma3_text", "phi", "marian"])
def test_tag_embeddings_get_gradients_of_peft(model_type, sample, tmp_path):
    """These have scaled and tied embeddings, an output bias, and aliased embeddings."""
    if model_type == "phi" and not peft_supports_head_bias():
        pytest.skip("this release of peft drops the bias of the head")
    task, auto_class, tokenizer = save_random_model(model_type, tmp_path)
    model = auto_class.from_pretrained(tmp_path)
    token_ids = torch.tensor([[5, *add_tag_tokens(tokenizer, sample, model=model), 6]])
    transform = SeqTagTransform(tokenizer, sample, task=task)
    reference = get_peft_model(copy.deepcopy(model), lora_config(copy.deepcopy(model), transform))
    gradients = []
    for adapted in (reference, attach_adapter(model, transform, LoraOptions())):
        rows = [row for name, row in adapted.named_parameters() if "tokens_delta" in name]
        for row in rows:
            row.data += 0.1
        loss = adapted.eval()(input_ids=token_ids, labels=token_ids).loss
        gradients.append(torch.cat(torch.autograd.grad(loss, rows)))
    assert gradients[0].any()
    torch.testing.assert_close(gradients[1], gradients[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--quantization 4bit", "pass --lora"),
        ("--lora --quantization 3bit", "'4bit', '8bit'"),
        ("--dtype int8", "--quantization 8bit"),
        ("--dtype float16", "--fp16"),
        ("--lora-rank 4", "--lora-rank needs --lora"),
        ("--lora --lora-dropout 1", "--lora-dropout"),
        ("--lora --lora-target-modules query,vlaue", "'vlaue'; choose from dense, key, query"),
    ],
)
def test_invalid_option_is_rejected(flags, expected, run_train):
    save_base_model("base")
    assert expected in run_train(*flags.split())[0]
