"""A saved tagger loads unchanged, or is rejected with a one-line error."""

import json
import shutil
from datetime import datetime

import pytest
import torch
import transformers as hf
from helpers import SAMPLE_CORPUS
from safetensors.torch import load_file, save_file
from tiny_models import (
    QWEN_CHAT_TEMPLATE,
    create_model_and_transform,
    create_tiny_model,
    create_tokenizer,
    create_training_arguments,
    get_shared_tokenizer,
)

from seqtag_dataset import (
    SeqTagError,
    SeqTagTrainer,
    SeqTagTransform,
    Tagger,
    add_tag_tokens,
    lora_config,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SENTENCES = [["Ana", "Roe", "left", "Oslo", "in", "1998", "."]]


def save_tagger(model, transform, directory, **options):
    trainer = SeqTagTrainer(
        model, create_training_arguments(directory, **options), transform=transform
    )
    trainer.save_model()
    return directory


@pytest.fixture(scope="module")
def taggers_directory(sample, tmp_path_factory):
    root = tmp_path_factory.mktemp("taggers")
    save_tagger(*create_model_and_transform("bert", "bert", sample), root / "bert")
    save_tagger(*create_model_and_transform("gpt2", "qwen", sample), root / "gpt2")
    tokenizer = create_tokenizer("qwen")
    create_tiny_model("llama", tokenizer).save_pretrained(root / "base")
    model = hf.AutoModelForCausalLM.from_pretrained(root / "base")
    add_tag_tokens(tokenizer, sample, model=model)
    transform = SeqTagTransform(tokenizer, sample, task="causal")
    peft = pytest.importorskip("peft")
    save_tagger(peft.get_peft_model(model, lora_config(model, transform)), transform, root / "lora")
    return root


def delete_file(name):
    return lambda directory: (directory / name).unlink()


def write_file(name, text):
    return lambda directory: (directory / name).write_text(text)


def truncate_file(name):
    return lambda directory: (directory / name).write_bytes((directory / name).read_bytes()[:200])


def edit_json(name, *removed_keys, **changes):
    def rewrite_json(directory):
        content = json.loads((directory / name).read_text()) | changes
        (directory / name).write_text(
            json.dumps({key: content[key] for key in content.keys() - removed_keys})
        )

    return rewrite_json


def modify_weights(change):
    def rewrite_weights(directory):
        weights = change(load_file(directory / "model.safetensors"))
        save_file({name: weight.clone() for name, weight in weights.items()}, directory / "changed")
        (directory / "changed").replace(directory / "model.safetensors")

    return rewrite_weights


def replace_base_model(directory):
    create_tiny_model("llama", get_shared_tokenizer("qwen"), seed=1).save_pretrained(
        directory.parent / "other"
    )
    edit_json("adapter_config.json", base_model_name_or_path=str(directory.parent / "other"))(
        directory
    )


CORRUPTIONS = {
    "base tokenizer": (
        "gpt2",
        lambda directory: create_tokenizer("qwen").save_pretrained(directory),
        "token ids",
    ),
    "no chat template": ("gpt2", delete_file("chat_template.jinja"), "token ids"),
    "no tokenizer config": ("bert", delete_file("tokenizer_config.json"), "token ids"),
    "tokenizer config is a list": (
        "gpt2",
        write_file("tokenizer_config.json", "[]"),
        "not an object",
    ),
    "truncated tokenizer": ("gpt2", truncate_file("tokenizer.json"), "cannot be loaded"),
    "unknown spacing": ("gpt2", edit_json("seqtag.json", spacing="zz"), "spacing 'zz'"),
    "other spacing": ("gpt2", edit_json("seqtag.json", spacing="both"), "token ids"),
    "settings are a list": ("gpt2", write_file("seqtag.json", "[]"), "seqtag.json: is corrupt"),
    "no transform": ("gpt2", edit_json("seqtag.json", "transform"), "'transform' is missing"),
    "no version": ("gpt2", edit_json("seqtag.json", "seqtag_format"), "'seqtag_format' is missing"),
    "no names": ("gpt2", edit_json("seqtag.json", "names"), "corrupt.*names"),
    "no task": ("gpt2", edit_json("seqtag.json", transform={}), "seqtag.json: is corrupt"),
    "empty probe": ("gpt2", edit_json("seqtag.json", probe={}), "seqtag.json: is corrupt"),
    "no classifier": (
        "bert",
        modify_weights(
            lambda weights: {key: weight for key, weight in weights.items() if "classif" not in key}
        ),
        "lack 2 weights, such as classifier",
    ),
    "other weights": (
        "gpt2",
        modify_weights(lambda weights: {key: weight.roll(1, 0) for key, weight in weights.items()}),
        "other logits",
    ),
    "truncated weights": ("gpt2", truncate_file("model.safetensors"), "cannot be loaded"),
    "other size": (
        "bert",
        edit_json("config.json", hidden_size=16),
        "config.json gives another shape",
    ),
    "size is a string": ("gpt2", edit_json("config.json", n_embd="big"), "cannot be loaded"),
    "fewer layers": ("gpt2", edit_json("config.json", n_layer=1), "other logits"),
    "truncated adapter": ("lora", truncate_file("adapter_model.safetensors"), "is corrupt"),
    "no adapter": (
        "lora",
        delete_file("adapter_model.safetensors"),
        "no adapter_model.safetensors",
    ),
    "empty adapter config": ("lora", write_file("adapter_config.json", "{}"), "is missing"),
    "other base": ("lora", replace_base_model, "other logits.*base model .*other"),
    "moved base": (
        "lora",
        edit_json("adapter_config.json", base_model_name_or_path="./moved"),
        "names the base ./moved: no such directory",
    ),
}


@pytest.mark.parametrize("case", CORRUPTIONS)
@pytest.mark.downloads
def test_modified_or_corrupt_directory_is_rejected(case, taggers_directory, tmp_path):
    tagger_name, corrupt, message_pattern = CORRUPTIONS[case]
    directory = shutil.copytree(taggers_directory / tagger_name, tmp_path / "tagger")
    corrupt(directory)
    with pytest.raises(SeqTagError, match=message_pattern) as raised:
        Tagger.from_pretrained(directory)
    assert str(raised.value).startswith(str(directory)) and "\n" not in str(raised.value)


@pytest.mark.downloads
def test_modified_tagger_loads_without_reference_outputs(taggers_directory, tmp_path):
    directory = shutil.copytree(taggers_directory / "gpt2", tmp_path / "tagger")
    edit_json("config.json", n_layer=1)(directory)
    edit_json("seqtag.json", "probe")(directory)
    assert Tagger.from_pretrained(directory).model.config.n_layer == 1


@pytest.mark.parametrize("weights_dtype", [torch.float32, torch.bfloat16])
def test_bf16_trained_tagger_loads_in_any_dtype(weights_dtype, sample, tmp_path):
    model, transform = create_model_and_transform("llama", "qwen", sample)
    args = create_training_arguments(
        tmp_path, max_steps=1, bf16=True, per_device_train_batch_size=1
    )
    rows = sample["train"].select([0])
    trainer = SeqTagTrainer(model.to(weights_dtype), args, train_dataset=rows, transform=transform)
    trainer.train()
    trainer.save_model()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert Tagger.from_pretrained(tmp_path, dtype=dtype).model.dtype == dtype


def test_save_preserves_training_mode_and_rng_state(sample, tmp_path):
    model, transform = create_model_and_transform("bart", "qwen", sample, attention_dropout=0.5)
    trainer = SeqTagTrainer(model.train(), create_training_arguments(tmp_path), transform=transform)
    state = torch.get_rng_state()
    trainer.save_model()
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training for module in model.modules())


def test_model_is_saved_if_forward_pass_fails(sample, tmp_path):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("no memory is left")

    model, transform = create_model_and_transform("gpt2", "qwen", sample)
    model.lm_head.register_forward_pre_hook(run_out_of_memory)
    with pytest.warns(UserWarning, match="will not be checked"):
        save_tagger(model, transform, tmp_path)
    reloaded = Tagger.from_pretrained(tmp_path, device="cpu", dtype="float32").model
    assert torch.equal(reloaded.lm_head.weight, model.lm_head.weight)


def test_chat_template_prompt_is_independent_of_date(sample, tmp_path, monkeypatch):
    def encode_prompt_in_year(year):
        clock = type("Clock", (), {"now": lambda: datetime(year, 3, 1)})
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        return Tagger.from_pretrained(tmp_path).transform(sample["test"][:1])["input_ids"][0]

    tokenizer = create_tokenizer("qwen")
    tokenizer.chat_template = "Today is {{ strftime_now('%d %b %Y') }}.\n" + QWEN_CHAT_TEMPLATE
    transform = SeqTagTransform(tokenizer, sample, task="causal")
    save_tagger(create_tiny_model("llama", tokenizer), transform, tmp_path)
    assert encode_prompt_in_year(2031).tolist() == encode_prompt_in_year(2042).tolist()


def test_qwen2_reloads_with_tokenizer_of_another_family(sample, tmp_path):
    size_options = {"num_key_value_heads": 1, "intermediate_size": 64}
    model, transform = create_model_and_transform(
        "qwen2", "llama2-metaspace", sample, **size_options
    )
    reloaded = Tagger.from_pretrained(save_tagger(model, transform, tmp_path)).transform.tokenizer
    text = " ".join(SENTENCES[0])
    assert reloaded(text)["input_ids"] == transform.tokenizer(text)["input_ids"]


@pytest.mark.parametrize("name", ["taggr", "./taggr"])
@pytest.mark.parametrize("command", ["train", "tag", "check"])
def test_mistyped_directory_error_suggests_close_match(
    command, name, run_seqtag, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tagger").mkdir()
    options = {
        "train": [SAMPLE_CORPUS, "--model", name, "--output-dir", "out"],
        "tag": [name, SAMPLE_CORPUS / "test.conll"],
        "check": [SAMPLE_CORPUS, "--tokenizer", name],
    }
    status, output = run_seqtag(command, *options[command])
    message = " ".join(f"{status} {output}".split())
    assert status and "taggr: no such directory" in message and "did you mean tagger?" in message


def test_classifier_with_placeholder_labels_loads(tmp_path):
    labels = ["PAD", "O", "B-PER", "I-PER", "X", "LABEL_5", "_"]
    tokenizer = get_shared_tokenizer("qwen")
    model = create_tiny_model("bert", tokenizer, id2label=dict(enumerate(labels)))
    model.classifier.bias.data = torch.tensor([9.0, 0, 5, 0, 9, 9, 9])
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert Tagger.from_pretrained(tmp_path).tag([["Ana"]]) == [["B-PER"]]
