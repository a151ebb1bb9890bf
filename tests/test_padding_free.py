"""Packed batches give the loss and gradients of padded batches, or the model is refused."""

import copy
import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from architectures import ARCHITECTURES, COMMON_SIZES, DECODER_CONFIG, ENCODER_CONFIG
from helpers import DEVICE
from tiny_models import build_random_model, create_training_arguments, get_shared_tokenizer

from collator import CollatorError, SeqTagCollator
from seqtag_dataset import SeqTagTransform
from seqtag_dataset.training.batching import BatchPacker
from seqtag_dataset.training.block_attention import BlockAttentionMask

VOCAB_SIZE = 120
WINDOW = 12
TOKENIZER = SimpleNamespace(pad_token_id=1)
CAUSAL, CLASSIFIER = hf.AutoModelForCausalLM, hf.AutoModelForTokenClassification
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [9.0] * 8,
    "factor": 4.0,
    "original_max_position_embeddings": WINDOW,
}
GPT_NEO = {**COMMON_SIZES, "attention_types": [[["global", "local"], 1]], "window_size": 2 * WINDOW}
# Each family's model type, config fields and Auto class.
FAMILIES = {name: (name, fields, auto) for name, (fields, _, auto) in ARCHITECTURES.items()} | {
    "bert": ("bert", ENCODER_CONFIG, CLASSIFIER),
    "distilbert": ("distilbert", {**COMMON_SIZES, "hidden_dim": 64}, CLASSIFIER),
    "modernbert": ("modernbert", {**ENCODER_CONFIG, "local_attention": 2 * WINDOW}, CLASSIFIER),
    "llama-classifier": ("llama", DECODER_CONFIG, CLASSIFIER),
    "gpt2": ("gpt2", COMMON_SIZES, CAUSAL),
    "opt": ("opt", {**COMMON_SIZES, "ffn_dim": 64}, CAUSAL),
    "gpt_neo": ("gpt_neo", GPT_NEO, CAUSAL),
    "gemma2": ("gemma2", {**DECODER_CONFIG, "attn_logit_softcapping": None}, CAUSAL),
    "mistral": ("mistral", DECODER_CONFIG, CAUSAL),
    "lfm2": ("lfm2", {**DECODER_CONFIG, "layer_types": ["conv", "full_attention"]}, CAUSAL),
    "bert-language-model": ("bert", ENCODER_CONFIG, CAUSAL),
    "longrope": ("llama", {**DECODER_CONFIG, "rope_parameters": LONGROPE}, CAUSAL),
    "dynamic-rope": (
        "llama",
        {
            **DECODER_CONFIG,
            "max_position_embeddings": 2 * WINDOW,
            "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
        },
        CAUSAL,
    ),
    "big_bird": ("big_bird", ENCODER_CONFIG, CLASSIFIER),
    "router-loss": (
        "mixtral",
        {**ARCHITECTURES["mixtral"][0], "output_router_logits": True},
        CAUSAL,
    ),
}
REFUSED_FAMILIES = {
    *("t5", "t5gemma", "bart", "mbart", "marian", "led"),
    *("mamba", "falcon_h1", "lfm2", "mpt", "deberta-v2"),
    *("bert-language-model", "big_bird", "router-loss"),
}


def build_model(family, attn_implementation=None, **overrides):
    """Return a model in eval mode whose attention window, if it has one, is `WINDOW` tokens."""
    model_type, fields, auto_class = FAMILIES[family]
    if model_type not in hf.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {model_type}")
    fields = copy.deepcopy(fields)
    text_fields = fields.get("text_config", fields)
    text_fields |= {"vocab_size": VOCAB_SIZE, "pad_token_id": 1, "initializer_range": 0.1}
    text_fields |= {"bos_token_id": 2, "eos_token_id": 2, **overrides}
    if "hidden_size_per_layer_input" in fields:
        fields["vocab_size_per_layer_input"] = VOCAB_SIZE
    if model_type.startswith(("gemma", "mistral", "mixtral")):
        text_fields.setdefault("sliding_window", WINDOW)
    if model_type == "llama4_text":
        fields |= {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "floor_scale": 30}
    if model_type == "t5gemma":
        for side in ("encoder", "decoder"):
            fields[side]["vocab_size"] = VOCAB_SIZE
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **fields)
    return auto_class.from_config(config, attn_implementation=attn_implementation).to(DEVICE).eval()


def generate_rows(model, max_length=WINDOW, row_count=6, seed=0):
    """Return rows with a shared prefix, gaps in their labels, and the pad token among their ids."""
    rng, rows = random.Random(seed), []
    for length in [max_length, *(rng.randint(6, max_length) for _ in range(row_count - 1))]:
        input_ids = [5, 6, 7, *rng.choices([1, *range(3, 20)], k=length - 3)]
        labels = input_ids if model.can_generate() else [token_id % 2 for token_id in input_ids]
        prompt_length = rng.randint(3, length - 1)
        labels = [
            label if index == prompt_length or (index > prompt_length and index != 8) else -100
            for index, label in enumerate(labels)
        ]
        rows.append({"input_ids": input_ids, "labels": labels})
    return rows


def compute_loss_and_gradients(model, batch):
    loss = model(**hf.BatchEncoding(batch).to(DEVICE)).loss
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return loss, torch.cat([gradient.flatten() for gradient in gradients])


def pack_like_trainer(model, rows):
    padded_batch = SeqTagCollator(TOKENIZER, model)(rows)
    [batch] = BatchPacker(model, TOKENIZER.pad_token_id).pack_micro_batches(padded_batch, None)
    return batch


def get_sdpa_input_shapes(profile):
    sdpa_name = "aten::scaled_dot_product_attention"
    return [event.input_shapes for event in profile.events() if event.name == sdpa_name]


def assert_matches_padded_batch(model, batch, rows):
    expected = compute_loss_and_gradients(model, SeqTagCollator(TOKENIZER, model)(rows))
    actual = compute_loss_and_gradients(model, batch)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_padded_batches_or_is_refused(family):
    model = build_model(family)
    if family in REFUSED_FAMILIES:
        with pytest.raises(CollatorError, match="failed verification"):
            SeqTagCollator(TOKENIZER, model, padding_free=True)
        return
    collator = SeqTagCollator(TOKENIZER, model, padding_free=True)
    for max_length in (WINDOW, WINDOW + 1, 3 * WINDOW):
        rows = generate_rows(model, max_length, seed=max_length)
        batch = collator(rows)
        assert "position_ids" in batch or max_length > WINDOW
        assert_matches_padded_batch(model, batch, rows)
    rows = generate_rows(model)
    assert_matches_padded_batch(model, pack_like_trainer(model, rows), rows)


@pytest.mark.skipif(DEVICE != "cpu", reason="block attention is used only on a CPU")
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_block_attention_computes_fewer_scores(family):
    model = build_model(family, attn_pdrop=0.0, attention_probs_dropout_prob=0.0).train()
    model.gradient_checkpointing_enable()
    batch = pack_like_trainer(model, generate_rows(model, row_count=5))
    with torch.profiler.profile(record_shapes=True) as profile:
        model(**batch).loss.backward()
    query_counts = [shape[2] for shape, *_ in get_sdpa_input_shapes(profile)]
    assert len(batch["input_ids"]) == 1
    assert max(query_counts) <= WINDOW < batch["input_ids"].shape[1]


@pytest.mark.parametrize("seed", range(10))
def test_block_attention_matches_dense_attention_for_any_mask(seed):
    torch.manual_seed(seed)
    dense_mask = (torch.rand(1, 1, 12, 12) < 0.1 * seed) | torch.eye(12, dtype=torch.bool)
    block_mask, states = BlockAttentionMask.from_dense(dense_mask), torch.randn(3, 1, 2, 12, 4)
    actual, expected = (
        torch.nn.functional.scaled_dot_product_attention(*states, attn_mask=mask, scale=0.3)
        for mask in (block_mask, dense_mask)
    )
    torch.testing.assert_close(actual, expected)
    assert block_mask.is_used_by_sdpa
    for plain_tensor in (actual, ~block_mask, copy.deepcopy(block_mask), copy.copy(block_mask)):
        assert type(plain_tensor) is torch.Tensor
    block_mask[..., 1] = True
    actual, expected = (
        torch.nn.functional.scaled_dot_product_attention(*states, attn_mask=mask)
        for mask in (block_mask, block_mask.clone())
    )
    torch.testing.assert_close(actual, expected)


def test_block_attention_bounds_copies_of_a_long_prefix():
    model = build_model("llama")
    rows = [{"input_ids": [5] * 200 + [index, 6, 7]} for index in range(64)]
    batch = pack_like_trainer(model, [{**row, "labels": [-100] * 202 + [7]} for row in rows])
    with torch.profiler.profile(record_shapes=True) as profile:
        model(**hf.BatchEncoding(batch).to(DEVICE))
    key_count = sum(shape[2] for _, shape, *_ in get_sdpa_input_shapes(profile))
    assert key_count / model.config.num_hidden_layers <= 3 * batch["input_ids"].numel()


def test_reentrant_checkpointing_with_dropout_keeps_the_gradient():
    model, gradients = build_model("gpt2").train(), []
    batch = pack_like_trainer(build_model("llama"), generate_rows(model))
    for _ in range(2):
        torch.manual_seed(0)
        model.zero_grad()
        model(**hf.BatchEncoding(batch).to(DEVICE)).loss.backward()
        gradients.append([weight.grad for weight in model.parameters()])
        model.gradient_checkpointing_enable({"use_reentrant": True})
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("family", ["llama", "roberta", "modernbert"])
def test_eager_attention_matches_padded_batches(family):
    model = build_model(family, "eager")
    rows = generate_rows(model)
    batch = SeqTagCollator(TOKENIZER, model, padding_free=True)(rows)
    assert batch["attention_mask"].is_floating_point()
    assert_matches_padded_batch(model, batch, rows)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "bert", "lfm2", "falcon_h1", "mpt"])
def test_bfloat16_does_not_change_which_families_are_refused(family):
    model = build_model(family, initializer_range=0.02).bfloat16()
    if family in REFUSED_FAMILIES:
        with pytest.raises(CollatorError, match="failed verification"):
            SeqTagCollator(TOKENIZER, model, padding_free=True)
    else:
        collator = SeqTagCollator(TOKENIZER, model, padding_free=True)
        assert "position_ids" in collator(generate_rows(model))


def test_mixing_below_rounding_error_is_refused():
    model = build_model("llama").bfloat16()
    model.model.norm.register_forward_hook(lambda _, __, states: states + 1e-6 * states.roll(1, 1))
    with pytest.raises(CollatorError, match="affect each other"):
        SeqTagCollator(TOKENIZER, model, padding_free=True)


def test_unknown_position_numbering_is_refused_in_bfloat16():
    model = build_model("llama", initializer_range=0.02).bfloat16()

    def scale_default_positions(module, args, kwargs):
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = 3 * torch.arange(kwargs["input_ids"].shape[1])[None].to(DEVICE)

    model.register_forward_pre_hook(scale_default_positions, with_kwargs=True)
    with pytest.raises(CollatorError, match="position_ids"):
        SeqTagCollator(TOKENIZER, model, padding_free=True)


def test_4bit_model_is_packed(tmp_path):
    pytest.importorskip("bitsandbytes")
    build_model("llama", hidden_size=64).save_pretrained(tmp_path)
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    model = CAUSAL.from_pretrained(tmp_path, quantization_config=config, device_map=DEVICE).train()
    rows = generate_rows(model)
    batch = SeqTagCollator(TOKENIZER, model, padding_free=True)(rows)
    assert "position_ids" in batch
    expected_loss = model(**SeqTagCollator(TOKENIZER, model)(rows).to(DEVICE)).loss
    torch.testing.assert_close(model(**batch.to(DEVICE)).loss, expected_loss, rtol=0.01, atol=0)


def test_verification_preserves_modes_gradients_and_random_state():
    model = build_model("bert").train()
    model.bert.embeddings.eval()
    model.classifier.register_forward_hook(lambda _, __, logits: logits + 0 * torch.rand(()))
    expected_modes = [module.training for module in model.modules()]
    expected_state = torch.get_rng_state()
    with torch.inference_mode():
        SeqTagCollator(TOKENIZER, model, padding_free=True)
    assert [module.training for module in model.modules()] == expected_modes
    assert torch.get_rng_state().equal(expected_state)
    assert all(weight.grad is None for weight in model.parameters())
    assert not model.get_input_embeddings()._forward_hooks


def test_prefix_is_stored_once_and_only_targets_have_logits():
    rows = [
        {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, -100, -100, 9]},
        {"input_ids": [5, 6, 10, 11, 12], "labels": [-100, -100, -100, 11, 12]},
    ]
    model = build_model("llama")
    batch = SeqTagCollator(TOKENIZER, model, padding_free=True)(rows)
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8, 9, 10, 11, 12]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 4, 2, 3, 4]]
    assert batch["labels"].tolist() == [[-100, 9, -100, 11, 12]]
    assert model(**batch.to(DEVICE)).logits.shape == (1, 5, VOCAB_SIZE)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_random_batches_are_bounded_and_match_padded_batches(family):
    model, rng = build_model(family), random.Random(0)
    for seed in range(12):
        multiple = rng.choice([1, 4])
        collator = SeqTagCollator(
            TOKENIZER, model, padding_free=True, max_packed_length=30, pad_to_multiple_of=multiple
        )
        rows = generate_rows(model, rng.randint(6, 28), rng.randint(1, 9), seed)
        rows += rng.choice(
            [
                [rows[0]],
                [{"input_ids": [5], "labels": [-100]}],
                [{"input_ids": [5, 6, 7], "labels": [-100] * 3}],
                [{"input_ids": [1, 0, 1], "labels": [1, 0, 1]}],
            ]
        )
        batch = collator(rows)
        packed_length = batch["attention_mask"].shape[3]
        assert packed_length <= 30 and packed_length % multiple == 0
        assert_matches_padded_batch(model, batch, rows)


@pytest.mark.parametrize(
    "model_type, task", [("llama", "causal"), ("bert", "token-classification")]
)
def test_word_ids_and_loss_masks_stay_aligned(sample, model_type, task):
    tokenizer = get_shared_tokenizer("qwen")
    transform = SeqTagTransform(tokenizer, sample, task=task, fields="all")
    rows = list(transform.apply(sample["train"].select(range(6))))
    model = build_random_model(model_type, tokenizer, num_labels=20).eval()
    padded = SeqTagCollator(tokenizer, model)(rows)
    packed = SeqTagCollator(tokenizer, model, padding_free=True)(rows)
    assert "position_ids" in packed

    def select_labelled_values(batch):
        is_labelled = batch["labels"] != -100
        logits = model(**batch).logits
        if task == "causal":
            logits, word_ids = logits.roll(1, dims=1), batch["words_ids"]
        else:
            word_ids = batch["words_ids"][is_labelled]
        weights = batch["loss_weight_mask"]
        assert not weights[~is_labelled].any()
        return logits[is_labelled], batch["labels"][is_labelled], weights[is_labelled], word_ids

    torch.testing.assert_close(select_labelled_values(packed), select_labelled_values(padded))


@pytest.mark.parametrize(
    "rows",
    [
        [{"input_ids": [3, 4]}, {"input_ids": [5]}],
        [{"input_ids": [3] * 31, "labels": [3] * 31}],
        [{"input_ids": [1, 3, 4], "attention_mask": [0, 1, 1], "labels": [-100, -100, 4]}],
    ],
)
def test_prompts_long_rows_and_left_padded_rows_stay_padded(rows):
    model = build_model("llama")
    batch = SeqTagCollator(TOKENIZER, model, padding_free=True, max_packed_length=30)(rows)
    torch.testing.assert_close(dict(batch), dict(SeqTagCollator(TOKENIZER, model)(rows)))


def compute_variable_length_attention(
    query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, **_
):
    """A reference for `flash_attn_varlen_func`, whose tensors are (token, head, dimension)."""
    assert cu_seqlens_q.dtype == torch.int32 and cu_seqlens_q.equal(cu_seqlens_k)
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    outputs = [
        torch.nn.functional.scaled_dot_product_attention(
            *(states[start:end].transpose(0, 1) for states in (query, key, value)),
            is_causal=causal,
            enable_gqa=True,
        )
        for start, end in pairwise(cu_seqlens_q.tolist())
    ]
    return torch.cat(outputs, dim=1).transpose(0, 1).contiguous()


@pytest.mark.parametrize("family", ["llama", "roberta"])
def test_flash_attention_arguments_separate_rows(family, monkeypatch):
    def select_kernel_arguments(max_seqlen_q, max_seqlen_k, is_causal, **_):
        return {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k, "causal": is_causal}

    utilities = hf.modeling_flash_attention_utils
    kernels = (
        None,
        compute_variable_length_attention,
        None,
        utilities._pad_input,
        utilities._unpad_input,
    )
    monkeypatch.setattr(
        utilities,
        "lazy_import_flash_attention",
        lambda *_, **__: (kernels, (select_kernel_arguments, None)),
    )
    model = build_model(family, max_position_embeddings=40)
    rows = generate_rows(model)
    expected = compute_loss_and_gradients(model, SeqTagCollator(TOKENIZER, model)(rows))
    model.config._attn_implementation = "flash_attention_2"
    batch = SeqTagCollator(TOKENIZER, model, padding_free=True, pad_to_multiple_of=4)(rows)
    assert (
        "attention_mask" not in batch and batch["cu_seq_lens_q"][-1] == batch["input_ids"].numel()
    )
    torch.testing.assert_close(compute_loss_and_gradients(model, batch), expected)


@pytest.mark.parametrize(
    "family, uses_lora, options",
    [
        ("llama", True, {"gradient_checkpointing": True, "dataloader_num_workers": 1}),
        ("llama", False, {"bf16": True, "label_smoothing_factor": 0.1}),
        ("bert", True, {"gradient_checkpointing": True}),
    ],
)
def test_stock_trainer_matches_padded_run(tmp_path, family, uses_lora, options):
    def run_trainer(padding_free):
        model = build_model(family, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        rows = generate_rows(model, row_count=11)
        if uses_lora:
            peft = pytest.importorskip("peft")
            task_type = "CAUSAL_LM" if family == "llama" else "TOKEN_CLS"
            config = peft.LoraConfig(task_type=task_type, init_lora_weights=False)
            model = peft.get_peft_model(model, config)
        collator = SeqTagCollator(TOKENIZER, model, padding_free=padding_free)
        args = create_training_arguments(
            tmp_path,
            max_steps=2,
            per_device_train_batch_size=3,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.1,
            logging_steps=1,
            **options,
        )
        trainer = hf.Trainer(model, args, collator, rows, rows)
        trainer.train()
        step_logs = trainer.state.log_history[:2]
        metrics = [log[name] for log in step_logs for name in ("loss", "grad_norm")]
        return [*metrics, trainer.evaluate()["eval_loss"]]

    tolerance = 0.02 if "bf16" in options else 1e-4
    assert run_trainer(True) == pytest.approx(run_trainer(False), rel=tolerance)


@pytest.mark.parametrize(
    "options, error_pattern",
    [
        ({"model": None}, "needs model"),
        ({"padding_side": "left"}, "padding_side='left'"),
        ({"padding": "max_length", "max_length": 9}, "padding='max_length'"),
        ({"return_tensors": "np"}, "return_tensors='np'"),
        ({"label_pad_token_id": 0}, "label_pad_token_id=0"),
        ({"max_packed_length": 0}, "max_packed_length=0"),
        ({"max_packed_length": 4}, "max_packed_length is 4"),
        ({}, "labels of the same length"),
    ],
)
def test_invalid_options_or_rows_raise_collator_error(options, error_pattern):
    with pytest.raises(CollatorError, match=error_pattern):
        options = {"model": build_model("llama"), **options}
        SeqTagCollator(TOKENIZER, padding_free=True, **options)([{"input_ids": [3], "labels": 0}])


def test_prompt_tuning_is_refused():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(build_model("llama"), config)
    with pytest.raises(CollatorError, match="virtual tokens"):
        SeqTagCollator(TOKENIZER, model, padding_free=True)


def test_changing_attention_after_verification_raises_collator_error():
    model = build_model("llama")
    collator = SeqTagCollator(TOKENIZER, model, padding_free=True)
    model.set_attn_implementation("eager")
    with pytest.raises(CollatorError, match="create the collator again"):
        collator(generate_rows(model))
