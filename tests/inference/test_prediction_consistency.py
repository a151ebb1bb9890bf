"""Predictions match the model's output for any options, dtype, training mode and device map."""

import gc
from concurrent.futures import ThreadPoolExecutor
from itertools import tee

import pytest
import torch
import transformers as hf
from helpers import DEVICE
from tiny_models import (
    create_model_and_transform,
    create_tiny_model,
    create_tokenizer,
    read_sample_texts,
)

from collator import SeqTagCollator
from seqtag_dataset import SeqTagError, SeqTagTransform, Tagger, TagLogitsProcessor, add_tag_tokens
from seqtag_dataset.core.garbage_collection import disable_garbage_collection
from seqtag_dataset.models.lora import LoraOptions, attach_adapter

SENTENCES = [text.split() for text in read_sample_texts()[:8]]
FAMILY_AND_OPTIONS = {
    "t5": ("made-wordpiece", {"initializer_factor": 2.0}),
    "bart": ("made-wordpiece", {"init_std": 0.4}),
    "gpt2": ("qwen", {"initializer_range": 0.4}),
    "bert": ("made-wordpiece", {"initializer_range": 0.4}),
}


def create_high_variance_model(model_type, data):
    return create_model_and_transform(
        model_type, FAMILY_AND_OPTIONS[model_type][0], data, **FAMILY_AND_OPTIONS[model_type][1]
    )


def collect_types(tag_lists):
    return {tag[2:] for tags in tag_lists for tag in tags if tag != "O"}


@pytest.mark.parametrize("model_type", ["t5", "gpt2", "bert"])
def test_types_option_only_filters_spans(sample, model_type):
    tagger = Tagger(*create_high_variance_model(model_type, sample))
    all_tags = tagger.tag(SENTENCES)
    assert len(collect_types(all_tags)) > 1
    for type_ in collect_types(all_tags):
        expected = [[tag if tag[2:] == type_ else "O" for tag in tags] for tags in all_tags]
        assert tagger.tag(SENTENCES, types=[type_]) == expected


@pytest.mark.downloads
def test_types_option_does_not_relabel_excluded_entities():
    tagger = Tagger.from_pretrained("dslim/bert-base-NER")
    entities = tagger("Maria left Bergen for California.", types=["PER"])
    assert [entity["text"] for entity in entities] == ["Maria"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("model_type, family", [("t5", "t5"), ("mamba", "qwen"), ("bert", "bert")])
@pytest.mark.downloads
def test_nan_logits_raise_error(sample, model_type, family, dtype):
    model, transform = create_model_and_transform(model_type, family, sample)
    model.get_input_embeddings().weight.data.fill_(torch.nan)
    with pytest.raises(SeqTagError, match=f"NaN .* in {str(dtype).removeprefix('torch.')}"):
        Tagger(model.to(dtype), transform).tag(SENTENCES[:1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["bart", "gpt2", "bert"])
def test_model_can_be_cast_between_calls(sample, model_type, dtype):
    model, transform = create_high_variance_model(model_type, sample)
    tagger = Tagger(model, transform)
    words = [sentence[:2] for sentence in SENTENCES]
    float32_tags = tagger.tag(words)
    model.to(dtype)
    cast_tags = tagger.tag(words)
    assert cast_tags == Tagger(model, transform).tag(words) and collect_types(cast_tags)
    assert (
        sum(
            expected_tags == actual_tags
            for expected_tags, actual_tags in zip(float32_tags, cast_tags, strict=True)
        )
        >= len(words) - 2
    )


def test_concurrent_calls_keep_dropout_disabled(sample):
    model, transform = create_high_variance_model("bert", sample)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.5
    tagger = Tagger(model.train(), transform)
    sequential_tags = tagger.tag(SENTENCES)
    with ThreadPoolExecutor(6) as executor:
        concurrent_tags = list(
            executor.map(lambda _: tagger.tag(SENTENCES, batch_size=1), range(24))
        )
    assert concurrent_tags == [sequential_tags] * 24 and all(
        module.training for module in model.modules()
    )


@pytest.mark.parametrize(
    "model_type, family, offloaded_module, other_modules",
    [
        ("llama", "qwen", "lm_head", "model"),
        ("llama", "qwen", "model.embed_tokens", "model.layers model.norm model.rotary_emb lm_head"),
        ("bert", "made-wordpiece", "bert.embeddings", "bert.encoder classifier"),
    ],
)
def test_disk_offloaded_module_gives_same_tags(
    sample, tmp_path, model_type, family, offloaded_module, other_modules
):
    tagger = Tagger(*create_model_and_transform(model_type, family, sample, initializer_range=0.4))
    tagger.save_pretrained(tmp_path / "tagger")
    device_map = {offloaded_module: "disk", **dict.fromkeys(other_modules.split(), DEVICE)}
    offloaded_tagger = Tagger.from_pretrained(
        tmp_path / "tagger",
        dtype="float32",
        model_kwargs={"device_map": device_map, "offload_folder": tmp_path / "disk"},
    )
    assert next(offloaded_tagger.model.get_submodule(offloaded_module).parameters()).is_meta
    assert offloaded_tagger.tag(SENTENCES) == tagger.tag(SENTENCES)


def test_classifier_with_virtual_tokens_raises_error(sample):
    model, transform = create_high_variance_model("bert", sample)
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="TOKEN_CLS", num_virtual_tokens=3)
    with pytest.raises(SeqTagError, match="virtual tokens"):
        Tagger(peft.get_peft_model(model, config), transform).tag(SENTENCES)


def test_input_error_reaches_consumer_that_zips_inputs_with_results(sample):
    def read_texts():
        yield from read_sample_texts()[:8]
        raise OSError("read failed")

    texts, inputs = tee(read_texts())
    results = Tagger(*create_high_variance_model("bert", sample)).predict(inputs)
    with pytest.raises(OSError, match="read failed"):
        list(zip(texts, results, strict=False))


def test_garbage_collection_stays_enabled_after_overlapping_contexts(monkeypatch):
    def exit_other_context_after_check():
        gc.enable()
        return False

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", exit_other_context_after_check)
        with disable_garbage_collection():
            pass
    assert gc.isenabled()


@pytest.mark.downloads
def test_mbart_decodes_from_training_start_token(sample):
    tokenizer = create_tokenizer("bart")
    config_fields = create_tiny_model("bart", tokenizer, init_std=0.4).config.to_diff_dict()
    del config_fields["decoder_start_token_id"], config_fields["model_type"]
    model = hf.MBartForConditionalGeneration(hf.MBartConfig(**config_fields)).eval()
    add_tag_tokens(tokenizer, sample, model=model)
    transform = SeqTagTransform(tokenizer, sample, task="seq2seq")
    row = transform.apply(sample["train"])[0]
    batch = SeqTagCollator(tokenizer, model)([row])
    decoder_inputs = []
    model.get_decoder().embed_tokens.register_forward_pre_hook(
        lambda _, ids: decoder_inputs.append(ids[0])
    )
    words = sample["train"][0]["tokens"]
    [tags] = Tagger(model, transform).tag([words])
    training_start_id = batch["decoder_input_ids"][0, 0]
    assert (
        next(ids for ids in decoder_inputs if ids.shape[1] > 2 and ids[0, 1] == 0)[0, 0]
        == training_start_id
    )
    processor = TagLogitsProcessor(transform, [words])
    output = model.generate(batch["input_ids"], **processor.generate_options)
    assert output[0, 0] == training_start_id and processor.tags(output) == [tags]


def test_truncated_generation_raises_error(sample):
    model, transform = create_model_and_transform("mamba", "qwen", sample)
    model.generation_config.max_time = 1e-9
    with pytest.raises(SeqTagError, match="max_time"):
        Tagger(model, transform).tag(SENTENCES[:1])


@pytest.mark.parametrize("placeholder_label", ["PAD", "X", "_", "LABEL_3", "[CLS]"])
def test_placeholder_label_is_never_predicted(sample, placeholder_label):
    tokenizer = create_tokenizer("made-wordpiece")
    labels = dict(enumerate(["O", "B-PER", "I-PER", placeholder_label]))
    model = create_tiny_model("bert", tokenizer, id2label=labels)
    model.classifier.bias.data = torch.tensor([0.0, 50.0, 0.0, 100.0])
    transform = SeqTagTransform(tokenizer, sample, task="token-classification")
    assert Tagger(model, transform).tag([["Ana", "Roe"]]) == [["B-PER", "B-PER"]]


def test_switch_transformers_encoder_runs_without_cache(sample):
    tokenizer = create_tokenizer("made-wordpiece")
    config_fields = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_heads": 2, "num_experts": 2}
    layers = ("layers", "decoder_layers", "sparse_encoder_layers", "sparse_decoder_layers")
    config = hf.SwitchTransformersConfig(
        vocab_size=len(tokenizer),
        decoder_start_token_id=0,
        **config_fields,
        **{f"num_{name}": 2 for name in layers},
    )
    torch.manual_seed(0)
    model = hf.SwitchTransformersForConditionalGeneration(config).eval()
    add_tag_tokens(tokenizer, sample, model=model)
    transform = SeqTagTransform(tokenizer, sample, task="seq2seq")
    processor = TagLogitsProcessor(transform, SENTENCES[:1])
    [ids] = transform(
        {
            "tokens": SENTENCES[:1],
            "ner_tags": [[0] * len(SENTENCES[0])],
            "prompt": ["Label the entities:"],
        }
    )["input_ids"]
    output = model.generate(torch.tensor(ids)[None], **processor.generate_options)
    expected_tags = processor.tags(output)
    assert Tagger(model, transform).tag(SENTENCES[:1]) == expected_tags
    adapter_model = attach_adapter(model, transform, LoraOptions())
    assert Tagger(adapter_model, transform).tag(SENTENCES[:1]) == expected_tags
