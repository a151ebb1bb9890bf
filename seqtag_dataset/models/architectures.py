"""Differences between model architectures: task, head, labels, position limit and saving."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ..core.labels import Tag, split_nested_span_label
from ..core.schemes import looks_like_tag
from ..core.tag_parser import build_tag_parser
from ..core.tasks import CAUSAL_TASK, CLASSIFICATION_TASK, SEQ2SEQ_TASK, TaskSpec
from .inference_mode import isolate_inference

_MAX_POSITION_CONFIG_FIELDS = (
    "max_position_embeddings",
    "max_seq_len",
    "max_encoder_position_embeddings",
    "max_decoder_position_embeddings",
)


def unwrap_peft_model(model: Any) -> Any:
    """Return the transformers model inside a peft model. Its layers still hold the adapter."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_token_classifier(config: Any) -> bool:
    """Return whether the checkpoint was saved with a token classification head."""
    return "TokenClassification" in " ".join(config.architectures or ())


def infer_task(config: Any) -> TaskSpec:
    if is_token_classifier(config):
        return CLASSIFICATION_TASK
    if config.is_encoder_decoder:
        return SEQ2SEQ_TASK
    config_class, remote_auto_classes = type(config), getattr(config, "auto_map", ())
    if config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        is_causal = getattr(config, "is_decoder", False)
    elif CAUSAL_TASK.auto_model_class_name in remote_auto_classes:
        is_causal = "AutoModelForMaskedLM" not in remote_auto_classes
    else:
        is_causal = (
            config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            or needs_image_text_auto_class(config)
        )
    return CAUSAL_TASK if is_causal else CLASSIFICATION_TASK


def needs_image_text_auto_class(config: Any) -> bool:
    """Some multimodal language models are unknown to `AutoModelForCausalLM`."""
    return (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )


def iter_text_configs(config: Any) -> Iterator[Any]:
    """Yield a config and, recursively, its sub-configs for text."""
    yield config
    for attribute_name in ("text_config", "encoder", "decoder"):
        if isinstance(
            sub_config := getattr(config, attribute_name, None), transformers.PretrainedConfig
        ):
            yield from iter_text_configs(sub_config)


def estimate_parameter_count(config: Any) -> int:
    """Estimate a dense transformer's size from its width and depth, without building it."""
    text_config = config.get_text_config(decoder=True)
    hidden_size, layer_count, vocabulary_size = (
        getattr(text_config, field_name, None) or 0
        for field_name in ("hidden_size", "num_hidden_layers", "vocab_size")
    )
    stack_count = 2 if config.is_encoder_decoder else 1
    return (12 * hidden_size * layer_count * stack_count + vocabulary_size) * hidden_size


def get_max_positions(model: Any) -> int | None:
    """Return the maximum number of tokens in a source or a target, or `None` without a limit."""
    config = model.config
    if config.is_encoder_decoder and hasattr(config, "relative_attention_num_buckets"):
        return None
    position_limits = [
        getattr(sub_config, field_name, 0)
        for sub_config in iter_text_configs(config)
        for field_name in _MAX_POSITION_CONFIG_FIELDS
    ]
    position_limits += [
        len(embedding_layer.weight) - embedding_layer.padding_idx - 1
        for embedding_layer in _iter_offset_position_embeddings(model)
    ]
    return min(
        (
            position_limit
            for position_limit in position_limits
            if position_limit and position_limit > 0
        ),
        default=None,
    )


def _iter_offset_position_embeddings(model: Any) -> Iterator[Any]:
    """RoBERTa-style models start their position ids after the padding index."""
    for module_name, embedding_layer in model.named_modules():
        if (
            "position_embeddings" in module_name
            and getattr(embedding_layer, "padding_idx", None) is not None
        ):
            yield embedding_layer


def restore_ignored_weights_and_pad_id(model: Any) -> None:
    """Make `save_pretrained` write every weight, with a config that matches the weights."""
    # Marian omits its position embeddings, although they are trainable once loaded.
    unwrap_peft_model(model)._keys_to_ignore_on_save = None
    # Trainer writes the tokenizer's pad token into the config, which would shift the position ids.
    for embedding_layer in _iter_offset_position_embeddings(model):
        model.config.pad_token_id = embedding_layer.padding_idx


def probe_and_set_accepts_loss_kwargs(model: Any) -> None:
    """Run the model to tell Trainer whether it ignores `num_items_in_batch`, as T5 and BART do.

    Trainer assumes that a model which takes the argument divides its loss by it.
    """
    model = unwrap_peft_model(model)
    if hasattr(model, "accepts_loss_kwargs"):
        return
    input_ids = torch.ones((1, 3), dtype=torch.long, device=model.device)
    try:
        with isolate_inference(model):
            divides_loss_by_item_count = bool(
                model(input_ids=input_ids, labels=input_ids, num_items_in_batch=1e12).loss < 1e-9
            )
    except (RuntimeError, TypeError, ValueError):
        # The model cannot run on its current device. Normalization by Trainer is always correct.
        divides_loss_by_item_count = False
    model.accepts_loss_kwargs = divides_loss_by_item_count


_PLACEHOLDER_LABEL_PATTERN = re.compile(
    r"[\[<]?(pad|unk|cls|sep)[\]>]?|</?s>|label_\d+|-100", re.IGNORECASE
)


def get_head_modules_by_name(model: Any) -> dict[str, torch.nn.Module]:
    """Return a token classifier's trainable modules above its encoder, by name."""
    model = unwrap_peft_model(model)
    return {
        name: module
        for name, module in model.named_children()
        if module is not model.base_model and list(module.parameters())
    }


def find_classifier_head(model: Any) -> torch.nn.Linear | None:
    """Return the linear layer that outputs the logits. Under an adapter, it is the trained copy."""
    head_layers = [
        layer for module in get_head_modules_by_name(model).values() for layer in module.modules()
    ]
    for layer in reversed(head_layers):
        if isinstance(layer, torch.nn.Linear) and layer.out_features == model.config.num_labels:
            return layer
    return None


def get_label_names(model: Any) -> list[str] | None:
    """Return a classifier's labels, or `None` if they are the defaults `LABEL_0`, `LABEL_1`..."""
    labels = [label for _, label in sorted(model.config.id2label.items())]
    return None if labels == [f"LABEL_{index}" for index in range(len(labels))] else labels


def parse_label_tags(model: Any) -> dict[int, Tag | None]:
    """Return the tag of each label id, omitting nested labels and placeholders such as `PAD`."""
    label_by_id = {
        label_id: label
        for label_id, label in model.config.id2label.items()
        if not _PLACEHOLDER_LABEL_PATTERN.fullmatch(label)
        and len(split_nested_span_label(label)) == 1
    }
    if "O" in label_by_id.values():
        # Without an outside tag, `X` is a part of speech.
        label_by_id = {
            label_id: label for label_id, label in label_by_id.items() if label not in ("X", "_")
        }
    if any(looks_like_tag(label) and label[0] in "BI" for label in label_by_id.values()):
        label_by_id = {
            label_id: label
            for label_id, label in label_by_id.items()
            if looks_like_tag(label) or label == "0"
        }
    tag_by_label = build_tag_parser(label_by_id.values()).parsed_tag_by_text
    return {label_id: tag_by_label[label] for label_id, label in label_by_id.items()}
