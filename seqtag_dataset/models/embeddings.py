"""The input and output embeddings: resizing them, and adding the inline tags as tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from tokenizers import AddedToken
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..core.markup import format_closing_tag, format_opening_tag
from ..core.settings import Settings
from ..tokenization.templates import get_stop_token_ids, get_surrounding_special_ids
from ..tokenization.text_encoder import bytes_to_ids
from ..tokenization.word_encoder import WordEncoder
from .architectures import (
    get_max_positions,
    iter_text_configs,
    probe_and_set_accepts_loss_kwargs,
    restore_ignored_weights_and_pad_id,
    unwrap_peft_model,
)
from .inference_mode import get_decoder_start_token_id

if TYPE_CHECKING:
    from ..data.schema import AnyDataset, AnyDatasetDict

_ROWS_PER_CHUNK = 1024


def get_embedding_layers_by_role(model: Any) -> dict[str, Any]:
    """Return the embedding layers and the output layer, by role. Their weights may be tied."""
    model = unwrap_peft_model(model)
    layer_by_role = {"input": model.get_input_embeddings(), "output": model.get_output_embeddings()}
    if model.config.is_encoder_decoder:
        layer_by_role["decoder"] = getattr(model.get_decoder(), "embed_tokens", None)
    for name, module in model.named_modules():
        if name.endswith("embed_tokens_per_layer"):
            layer_by_role["per_layer"] = module
    return {role: layer for role, layer in layer_by_role.items() if layer is not None}


def get_embedding_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Return the weights and biases of the embedding layers, excluding any adapter."""
    tensor_by_name = {
        f"{role}.{name}": getattr(getattr(layer, "original_module", layer), name, None)
        for role, layer in get_embedding_layers_by_role(model).items()
        for name in ("weight", "bias")
    }
    return {name: tensor for name, tensor in tensor_by_name.items() if tensor is not None}


@torch.no_grad()
def grow_embeddings(model: Any, tokenizer: Any) -> None:
    """Give each token a row in every matrix. New rows are initialized to the mean row."""
    # T5 has more rows than tokens, so resizing to the tokenizer would shrink it.
    new_vocab_size = max([len(tokenizer) - 1, *tokenizer.added_tokens_decoder]) + 1
    old_vocab_size = len(model.get_input_embeddings().weight)
    if new_vocab_size <= old_vocab_size:
        return
    old_parameter_by_role = {
        role: layer.weight for role, layer in get_embedding_layers_by_role(model).items()
    }
    old_weight_by_role = {role: weight.detach() for role, weight in old_parameter_by_role.items()}
    model.resize_token_embeddings(new_vocab_size, mean_resizing=False)
    layer_by_role = get_embedding_layers_by_role(model)
    for role, layer in layer_by_role.items():
        # Resizing ties layers whenever the config says so, as Flan-T5's wrongly does, and it
        # skips a decoder's own embeddings.
        is_wrongly_tied = (
            layer.weight is layer_by_role["input"].weight
            and old_parameter_by_role[role] is not old_parameter_by_role["input"]
        )
        if is_wrongly_tied or len(layer.weight) < new_vocab_size:
            resized_weight = old_weight_by_role[role].new_empty(
                new_vocab_size, old_weight_by_role[role].shape[1]
            )
            resized_weight[: len(old_weight_by_role[role])] = old_weight_by_role[role]
            layer.weight = torch.nn.Parameter(
                resized_weight, old_parameter_by_role[role].requires_grad
            )
        layer.weight[len(old_weight_by_role[role]) :] = _compute_mean_row(old_weight_by_role[role])
    for config in iter_text_configs(model.config):
        if getattr(config, "vocab_size", None) == old_vocab_size:
            config.vocab_size = new_vocab_size


def _compute_mean_row(embedding_matrix: torch.Tensor) -> torch.Tensor:
    """Sum in chunks, as a CPU would first copy a whole half-precision table to float32."""
    chunk_sums = [
        chunk.sum(0, dtype=torch.float32) for chunk in embedding_matrix.split(_ROWS_PER_CHUNK)
    ]
    return torch.stack(chunk_sums).sum(0) / len(embedding_matrix)


def add_tag_tokens(
    tokenizer: PreTrainedTokenizerBase,
    data: AnyDataset | AnyDatasetDict | Settings,
    model: PreTrainedModel | None = None,
) -> list[int]:
    """Make each inline tag one token, for a generative task. Calling it again changes nothing.

    Args:
        tokenizer: The tokenizer, which is changed in place.
        data: One loaded split or a dict of them, which gives the tags.
        model: The model, which is changed in place too. Its new rows start from the embeddings of
            each type's name. If it has fewer positions than `tokenizer.model_max_length`, that
            limit is lowered to match. A stock Trainer then also accumulates its gradients and saves
            its weights correctly.

    Returns:
        The tags' ids: the opening and the closing one of each type, with the types in sorted order.

    Raises:
        SeqTagError: The data was not made by this package.
    """
    from ..data.schema import get_settings

    settings = get_settings(data)
    added_vocab = tokenizer.get_added_vocab()
    missing_tag_tokens = [tag for tag in settings.inline_tags if tag not in added_vocab]
    old_vocab_size = len(tokenizer)
    tokenizer.add_tokens(
        [AddedToken(tag, normalized=False, special=False) for tag in missing_tag_tokens]
    )
    token_id_by_tag = dict(
        zip(
            settings.inline_tags, tokenizer.convert_tokens_to_ids(settings.inline_tags), strict=True
        )
    )
    if model is not None and token_id_by_tag:
        old_embedding_row_count = model.get_input_embeddings().weight.shape[0]
        grow_embeddings(model, tokenizer)
        uninitialized_id_by_tag = {
            tag: token_id
            for tag, token_id in token_id_by_tag.items()
            if token_id >= old_embedding_row_count
            or (tag not in added_vocab and token_id >= old_vocab_size)
        }
        _initialize_tag_embeddings(
            model, WordEncoder(tokenizer, ()), settings, uninitialized_id_by_tag
        )
    if model is not None:
        clamp_model_max_length(tokenizer, model)
        if model.config.is_encoder_decoder:
            target_suffix_id_bytes = get_surrounding_special_ids(tokenizer, for_target=True)[
                1
            ] or get_stop_token_ids(tokenizer)
            model.generation_config.decoder_start_token_id = get_decoder_start_token_id(
                model, bytes_to_ids(target_suffix_id_bytes)
            )
        probe_and_set_accepts_loss_kwargs(model)
        restore_ignored_weights_and_pad_id(model)
    return list(token_id_by_tag.values())


def clamp_model_max_length(tokenizer: Any, model: Any) -> None:
    if max_positions := get_max_positions(model):
        tokenizer.model_max_length = min(tokenizer.model_max_length, max_positions)


@torch.no_grad()
def _initialize_tag_embeddings(
    model: Any,
    word_encoder: WordEncoder,
    settings: Settings,
    uninitialized_id_by_tag: dict[str, int],
) -> None:
    tag_names = list(settings.tag_name_by_type.values())
    *token_ids_per_tag_name, closing_parenthesis_ids = map(
        bytes_to_ids, word_encoder.mid_sentence_cache.encode_words([*tag_names, ")"])
    )
    for embedding_tensor in get_embedding_tensors(model).values():
        for tag_name, tag_name_token_ids in zip(tag_names, token_ids_per_tag_name, strict=True):
            tag_name_embedding = embedding_tensor[tag_name_token_ids].mean(0)
            # Averaging with ")" distinguishes a closing tag from its opening tag at step 0.
            for tag, tag_embedding in (
                (format_opening_tag(tag_name), tag_name_embedding),
                (
                    format_closing_tag(tag_name),
                    (tag_name_embedding + embedding_tensor[closing_parenthesis_ids[-1]]) / 2,
                ),
            ):
                if tag in uninitialized_id_by_tag:
                    embedding_tensor[uninitialized_id_by_tag[tag]] = tag_embedding
