"""`Tagger.save_pretrained`, and the options of `Tagger.from_pretrained` for large models."""

import json
import shutil

import pytest
import torch
import transformers as hf
from helpers import FIXTURES_DIRECTORY
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from tiny_models import create_tiny_model, create_tokenizer

from seqtag_dataset import SeqTagTransform, Tagger, add_tag_tokens, lora_config, train_tagger
from seqtag_dataset.errors import FileError, ModelError, OptionError
from seqtag_dataset.models.loading import compute_stored_weights_digest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

open({marker_path!r}, "w").close()

class CustomConfig(LlamaConfig):
    model_type = "custom"

class CustomModel(LlamaForCausalLM):
    config_class = CustomConfig
"""


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    directory, tokenizer = tmp_path_factory.mktemp("base"), create_tokenizer("qwen")
    model = create_tiny_model("llama", tokenizer, initializer_range=0.1)
    model.bfloat16().save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture
def create_adapter_tagger(base_directory, sample):
    def create_tagger(
        dtype="float32", base=base_directory, adapter_name="default", **loading_options
    ):
        tokenizer = create_tokenizer("qwen")
        model = hf.AutoModelForCausalLM.from_pretrained(base, dtype=dtype, **loading_options)
        add_tag_tokens(tokenizer, sample, model=model)
        transform = SeqTagTransform(tokenizer, sample, task="causal")
        model = get_peft_model(model, lora_config(model, transform, r=2), adapter_name)
        for parameter in model.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, std=0.03)
        return Tagger(model, transform)

    return create_tagger


@torch.no_grad()
def compute_logits(tagger):
    token_ids = [5, 6, *tagger.transform.example_encoder.word_encoder.tag_token_ids]
    return tagger.model.eval()(torch.tensor([token_ids], device=tagger.model.device)).logits.cpu()


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("merge_adapter", [False, True])
def test_adapter_reloads_with_equal_logits(create_adapter_tagger, merge_adapter, tmp_path):
    tagger = create_adapter_tagger()
    expected = compute_logits(tagger)
    tagger.save_pretrained(tmp_path, merge_adapter=merge_adapter)
    assert torch.equal(compute_logits(tagger), expected)
    reloaded = Tagger.from_pretrained(tmp_path, dtype="float32")
    torch.testing.assert_close(compute_logits(reloaded), expected, atol=1e-4, rtol=1e-4)
    vocabulary_size = expected.shape[-1]
    has_embedding_table = any(
        vocabulary_size in tensor.shape
        for path in tmp_path.glob("*.safetensors")
        for tensor in load_file(path).values()
    )
    assert has_embedding_table == merge_adapter


def test_saving_never_replaces_file(create_adapter_tagger, base_directory, tmp_path):
    tagger = create_adapter_tagger()
    (tmp_path / "checkpoint-2").mkdir()
    tagger.save_pretrained(tmp_path)
    for directory in (tmp_path, base_directory):
        expected = {path: path.read_bytes() for path in directory.glob("*.*")}
        for merge_adapter in (False, True):
            with pytest.raises(FileError, match="new or empty output_directory"):
                tagger.save_pretrained(directory, merge_adapter=merge_adapter)
        assert {path: path.read_bytes() for path in directory.glob("*.*")} == expected


def test_weights_rounded_on_loading_are_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("seqtag_dataset.models.dtypes.has_native_bf16", lambda _: True)
    tagger = Tagger.from_pretrained(FIXTURES_DIRECTORY / "tagger-raw-text", device="cpu")
    with pytest.raises(ModelError, match=r"to bfloat16; .* dtype='float32'"):
        tagger.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_half_precision_adapter_reloads_exactly_and_detects_changed_base(
    create_adapter_tagger, base_directory, tmp_path
):
    base = shutil.copytree(base_directory, tmp_path / "base")
    tagger = create_adapter_tagger("bfloat16", base)
    tagger.save_pretrained(tmp_path / "first")
    Tagger.from_pretrained(tmp_path / "first", device="cpu").save_pretrained(tmp_path / "second")
    reloaded = Tagger.from_pretrained(tmp_path / "second", device="cpu")
    assert torch.equal(compute_logits(reloaded), compute_logits(tagger))
    weights = load_file(base / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * 1.01
    save_file(weights, tmp_path / "changed", {"format": "pt"})
    (tmp_path / "changed").replace(base / "model.safetensors")
    with pytest.raises(FileError, match=r"base model .* has other weights"):
        Tagger.from_pretrained(tmp_path / "first")


def test_base_digest_ignores_sharding_and_file_format(base_directory, tmp_path):
    expected = compute_stored_weights_digest(str(base_directory))
    model = hf.AutoModelForCausalLM.from_pretrained(base_directory, dtype="float32")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="10KB")
    torch.save(load_file(base_directory / "model.safetensors"), tmp_path / "pytorch_model.bin")
    assert expected and compute_stored_weights_digest(str(tmp_path / "sharded")) == expected
    assert compute_stored_weights_digest(str(tmp_path)) == expected


def test_named_adapter_on_relative_base_reloads_from_another_directory(
    create_adapter_tagger, base_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(base_directory.parent)
    tagger = create_adapter_tagger(base=base_directory.name, adapter_name="ner")
    tagger.save_pretrained(tmp_path / "saved")
    monkeypatch.chdir(tmp_path)
    reloaded = Tagger.from_pretrained("saved", dtype="float32")
    expected = compute_logits(tagger)
    torch.testing.assert_close(compute_logits(reloaded), expected, atol=1e-4, rtol=1e-4)
    tagger.model.add_adapter("other", tagger.model.active_peft_config)
    with pytest.raises(ModelError, match="delete_adapter"):
        tagger.save_pretrained("both")


@pytest.mark.parametrize("is_tied", [False, True])
def test_embedding_layers_are_refused_as_lora_targets(is_tied, sample):
    tokenizer = create_tokenizer("qwen")
    model = create_tiny_model("llama", tokenizer, tie_word_embeddings=is_tied)
    add_tag_tokens(tokenizer, sample, model=model)
    transform = SeqTagTransform(tokenizer, sample, task="causal")
    for target_modules in (["q_proj", "lm_head"], ["embed_tokens"], ".*_head"):
        with pytest.raises(OptionError, match="embedding or output layer"):
            lora_config(model, transform, target_modules=target_modules)


@pytest.mark.parametrize("offloaded_name", ["model", "lm_head"])
def test_offloading_is_refused_for_adapters_and_training(
    offloaded_name, create_adapter_tagger, base_directory, sample, tmp_path
):
    device_map = {"model": "cpu", "lm_head": "cpu", offloaded_name: "disk"}
    create_adapter_tagger().save_pretrained(tmp_path / "adapter")
    with pytest.raises(OptionError, match="device_map offloads"):
        Tagger.from_pretrained(tmp_path / "adapter", model_kwargs={"device_map": device_map})
    with pytest.raises(OptionError, match="device_map offloads"):
        train_tagger(sample, str(base_directory), tmp_path / "out", device_map=device_map)


def test_quantized_adapter_reloads_exactly_and_refuses_merging(create_adapter_tagger, tmp_path):
    quantization = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16")
    tagger = create_adapter_tagger("bfloat16", quantization_config=quantization)
    with pytest.raises(ModelError, match="quantized"):
        tagger.save_pretrained(tmp_path, merge_adapter=True)
    assert not list(tmp_path.iterdir())
    tagger.save_pretrained(tmp_path)
    assert torch.equal(compute_logits(Tagger.from_pretrained(tmp_path)), compute_logits(tagger))


@pytest.mark.parametrize(
    "training_dtype, dtype, is_large",
    [("float32", "bfloat16", False), ("bfloat16", "auto", True)],
)
def test_half_precision_base_is_never_loaded_in_float32(
    create_adapter_tagger, training_dtype, dtype, is_large, tmp_path, monkeypatch
):
    create_adapter_tagger(training_dtype).save_pretrained(tmp_path)
    monkeypatch.setattr("seqtag_dataset.models.dtypes.has_native_bf16", lambda _: False)
    if is_large:
        monkeypatch.setattr(
            "seqtag_dataset.inference.serialization._MAX_PARAMETER_COUNT_FOR_FLOAT32_LOAD", 1
        )
    loaded_dtypes, load_model = [], hf.LlamaForCausalLM.from_pretrained

    def record_dtype(*arguments, **options):
        loaded_dtypes.append((model := load_model(*arguments, **options)).dtype)
        return model

    monkeypatch.setattr(hf.LlamaForCausalLM, "from_pretrained", record_dtype)
    Tagger.from_pretrained(tmp_path, device="cpu", dtype=dtype)
    assert loaded_dtypes == [torch.bfloat16]


def test_saving_keeps_calibration_and_held_out_record(tmp_path):
    source_directory, directory = FIXTURES_DIRECTORY / "tagger-raw-text", tmp_path / "tagger"
    texts, file_names = ["Eva's dog saw Rome."], {path.name for path in source_directory.iterdir()}
    tagger = Tagger.from_pretrained(source_directory, dtype="float32")
    expected = list(tagger.predict(texts))
    tagger.save_pretrained(directory)
    assert {path.name for path in directory.iterdir()} == file_names
    assert list(Tagger.from_pretrained(directory, dtype="float32").predict(texts)) == expected


def test_model_kwargs_quantize_classifier_except_its_head():
    model_kwargs = {
        "quantization_config": hf.BitsAndBytesConfig(load_in_8bit=True),
        "device_map": "auto",
        "attn_implementation": "eager",
    }
    directory = FIXTURES_DIRECTORY / "tagger-raw-text"
    model = Tagger.from_pretrained(directory, dtype="float32", model_kwargs=model_kwargs).model
    assert model.is_loaded_in_8bit and model.config._attn_implementation == "eager"
    expected = load_file(directory / "model.safetensors")["classifier.weight"]
    assert torch.equal(model.classifier.weight.cpu(), expected)
    with pytest.raises(OptionError, match="device or device_map"):
        Tagger.from_pretrained(directory, device="cpu", model_kwargs=model_kwargs)
    with pytest.raises(OptionError, match="revision"):
        Tagger.from_pretrained(directory, model_kwargs={"revision": "main"})


def test_remote_code_runs_only_with_explicit_trust(base_directory, tmp_path, monkeypatch):
    prompts, marker_path = [], tmp_path / "imported"
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "y")
    directory = shutil.copytree(base_directory, tmp_path / "custom")
    (directory / "custom.py").write_text(REMOTE_CODE.format(marker_path=str(marker_path)))
    auto_map = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomModel"}
    update_json(
        directory / "config.json", model_type="custom", auto_map=auto_map, trust_remote_code=True
    )
    with pytest.raises(FileError, match="pass trust_remote_code=True"):
        Tagger.from_pretrained(directory, types=["PER"])
    assert not marker_path.exists()
    tagger = Tagger.from_pretrained(directory, types=["PER"], trust_remote_code=True)
    assert marker_path.exists() and type(tagger.model).__name__ == "CustomModel"
    tagger.save_pretrained(tmp_path / "saved")
    with pytest.raises(FileError, match="pass trust_remote_code=True"):
        Tagger.from_pretrained(tmp_path / "saved")
    reloaded = Tagger.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    assert type(reloaded.model).__name__ == "CustomModel" and not prompts


def test_attention_kernel_named_by_config_needs_trust(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    directory = shutil.copytree(FIXTURES_DIRECTORY / "tagger-raw-text", tmp_path / "tagger")
    update_json(directory / "config.json", attn_implementation="team/kernel")
    with pytest.raises(FileError, match="trust_remote_code"):
        Tagger.from_pretrained(directory)


@pytest.mark.parametrize("method_name", ["from_pretrained", "forward"])
def test_out_of_memory_error_names_flags(method_name, run_seqtag, tmp_path, monkeypatch):
    def allocate_too_much(*_, **__):
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(hf.BertForTokenClassification, method_name, allocate_too_much)
    (tmp_path / "input.txt").write_text("Eva saw Rome.\n")
    status, _ = run_seqtag("tag", FIXTURES_DIRECTORY / "tagger-raw-text", tmp_path / "input.txt")
    assert "out of memory" in status and "--quantization 4bit" in status
