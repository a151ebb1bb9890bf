"""Tiny configs of the common model architectures."""

import pytest
import torch
import transformers as hf
from tiny_models import create_tokenizer

COMMON_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER_CONFIG = {**COMMON_SIZES, "intermediate_size": 64}
DECODER_CONFIG = {**ENCODER_CONFIG, "num_key_value_heads": 1, "head_dim": 16}
BART_CONFIG = {"d_model": 32} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
GEMMA_CONFIG = {**DECODER_CONFIG, "layer_types": ["sliding_attention", "full_attention"]}
PER_LAYER_INPUT_CONFIG = {
    **GEMMA_CONFIG,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 0,
}
MAMBA_CONFIG = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16}
VISION_CONFIG = {**ENCODER_CONFIG, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
QWEN_VISION_CONFIG = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 32}

SEQ2SEQ_CONFIGS = {
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2},
    "t5gemma": {
        "encoder": DECODER_CONFIG,
        "decoder": {**DECODER_CONFIG, "cross_attention_hidden_size": 32},
    },
    "bart": BART_CONFIG,
    "mbart": BART_CONFIG,
    "marian": BART_CONFIG,
    "led": {**BART_CONFIG, "attention_window": 8},
}
CAUSAL_CONFIGS = {
    "llama": DECODER_CONFIG,
    "qwen2": DECODER_CONFIG,
    "gemma3_text": GEMMA_CONFIG,
    "gemma3n_text": {
        **PER_LAYER_INPUT_CONFIG,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.0, 0.0],
    },
    "gemma4_text": {**PER_LAYER_INPUT_CONFIG, "global_head_dim": 16},
    "phi": ENCODER_CONFIG,
    "mixtral": {**DECODER_CONFIG, "num_local_experts": 4},
    "llama4_text": {**DECODER_CONFIG, "intermediate_size_mlp": 64, "num_local_experts": 2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4},
    "falcon_h1": {**DECODER_CONFIG, **MAMBA_CONFIG},
    "mpt": {"d_model": 32, "n_heads": 2, "n_layers": 1},
}
MULTIMODAL_CONFIGS = {
    "gemma3": {
        "text_config": GEMMA_CONFIG,
        "vision_config": VISION_CONFIG,
        "mm_tokens_per_image": 4,
    },
    "mistral3": {"text_config": DECODER_CONFIG, "vision_config": {**VISION_CONFIG, "head_dim": 16}},
    "qwen3_vl": {
        "text_config": DECODER_CONFIG,
        "vision_config": {
            **QWEN_VISION_CONFIG,
            "intermediate_size": 32,
            "deepstack_visual_indexes": [],
        },
    },
}
CLASSIFIER_CONFIGS = {
    "roberta": ENCODER_CONFIG,
    "deberta-v2": ENCODER_CONFIG,
    "modernbert": ENCODER_CONFIG,
    "mpnet": ENCODER_CONFIG,
}
_CONFIG_GROUPS = (
    (SEQ2SEQ_CONFIGS, "seq2seq", hf.AutoModelForSeq2SeqLM),
    (CAUSAL_CONFIGS, "causal", hf.AutoModelForCausalLM),
    (MULTIMODAL_CONFIGS, "causal", hf.AutoModelForImageTextToText),
    (CLASSIFIER_CONFIGS, "token-classification", hf.AutoModelForTokenClassification),
)
ARCHITECTURES = {
    model_type: (config_fields, task, auto_class)
    for configs, task, auto_class in _CONFIG_GROUPS
    for model_type, config_fields in configs.items()
}


def save_random_model(model_type, directory, *, spare_rows=0, **options):
    """Save a random model and a tokenizer. Return the task, the Auto class and the tokenizer."""
    if model_type not in hf.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {model_type}")
    config_fields, task, auto_class = ARCHITECTURES[model_type]
    tokenizer = create_tokenizer("qwen")
    vocab_size = len(tokenizer) + spare_rows
    pad_id = 1 if model_type in CLASSIFIER_CONFIGS else tokenizer.pad_token_id
    eos_id = tokenizer.eos_token_id
    vocab_fields = {
        "vocab_size": vocab_size,
        "pad_token_id": pad_id,
        "eos_token_id": eos_id,
        "bos_token_id": eos_id,
    }
    if "hidden_size_per_layer_input" in config_fields:
        vocab_fields["vocab_size_per_layer_input"] = vocab_size
    if task == "seq2seq" and model_type not in ("mbart", "t5gemma"):
        vocab_fields["decoder_start_token_id"] = eos_id
    sub_configs = {
        name: config_fields[name] | vocab_fields
        for name in ("encoder", "decoder", "text_config")
        if name in config_fields
    }
    top_level_fields = {} if model_type in MULTIMODAL_CONFIGS else vocab_fields
    if model_type == "mistral3":
        sub_configs["text_config"]["model_type"], top_level_fields["image_token_index"] = (
            "mistral",
            vocab_size + 99,
        )
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(
        model_type, **{**config_fields, **top_level_fields, **sub_configs, **options}
    )
    model = auto_class.from_config(config)
    # Zero-initialized biases and gates would mask errors in their inputs.
    for weight in model.parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return task, auto_class, tokenizer
