"""Configures a model's `RowPacker`, and verifies on that model that packing changes no output.

A tolerance that admits bfloat16's rounding error also admits real errors. So the checks for mixed
rows and for position ids do not rely on one: they compare values that are exactly equal, or exactly
zero, in every dtype.
"""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .packing import IGNORE_INDEX, RowPacker

# Config fields for a behaviour that starts at a length that the short sample rows do not reach.
# These are implemented in the mask that a packed batch replaces, so they limit each row.
_ROW_LIMIT_CONFIG_KEY_PATTERN = re.compile("sliding_window|attention_chunk_size")
# These can depend on a token's index in the packed row, so they limit the packed row.
_PACKED_LIMIT_CONFIG_KEY_PATTERN = re.compile(
    "(original_)?max_position_embeddings|floor_scale|index_topk|index_block_size"
    "|(?!sliding_window$).*window(_size)?"
)
_SAMPLE_ROW_LENGTHS = (7, 5, 6)
_SAMPLE_SHARED_PREFIX_LENGTH = 2
_SAMPLE_PAD_VALUES = {"input_ids": 0, "labels": IGNORE_INDEX}
_FLOAT32_TOLERANCE = 1e-4
_REDUCED_PRECISION_TOLERANCE = 0.1


class AttentionSettings(NamedTuple):
    """The config values that verification depends on, and that callers change after loading."""

    attn_implementation: str
    output_router_logits: bool


def get_attention_settings(model: Any) -> AttentionSettings:
    text_config = model.config.get_text_config()
    output_router_logits = bool(getattr(text_config, "output_router_logits", False))
    return AttentionSettings(text_config._attn_implementation or "eager", output_router_logits)


def get_attention_mask_dtype(model: Any) -> torch.dtype:
    uses_eager_attention = get_attention_settings(model).attn_implementation == "eager"
    return model.dtype if uses_eager_attention else torch.bool


def build_verified_packer(model: Any, max_packed_length: int) -> RowPacker:
    """Return the packer for `model`. Raises `ValueError`, or the error of a failed forward pass."""
    packer = _build_unverified_packer(model, max_packed_length)
    sample_batch = _build_sample_batch(model, packer)
    with _capture_embeddings_in_eval_mode(model) as input_embeddings:
        padded_output = _run_model(
            model,
            {
                field_name: torch.from_numpy(field_array)
                for field_name, field_array in sample_batch.items()
            },
        )
        if padded_output.logits.shape[:-1] != sample_batch["labels"].shape:
            raise ValueError("it does not return logits for each input token")
        has_causal_attention = not _compute_token_dependency_mask(
            padded_output.logits[0, 1], input_embeddings[0]
        )[0, 2:].any()
        if packer.is_language_model and not has_causal_attention:
            raise ValueError("it is a language model with bidirectional attention")
        packer = replace(packer, has_causal_attention=has_causal_attention)
        # Without a quadratic cost or a length limit, the sample rows share one packed row.
        sample_packer = replace(packer, hidden_size=sys.maxsize, max_packed_length=sys.maxsize)
        input_embeddings.clear()
        _check_packed_output(model, sample_packer, sample_batch, padded_output, input_embeddings)
        _check_position_ids(model, sample_packer, sample_batch)
    return packer


def _build_unverified_packer(model: Any, max_packed_length: int) -> RowPacker:
    if model.config.is_encoder_decoder:
        raise ValueError("it is an encoder-decoder")
    attn_implementation, output_router_logits = get_attention_settings(model)
    uses_flash_attention = "flash" in attn_implementation
    if not uses_flash_attention and attn_implementation not in ("sdpa", "eager"):
        raise ValueError(f"attn_implementation={attn_implementation!r} is not sdpa, eager or flash")
    if output_router_logits:
        raise ValueError("output_router_logits=True adds an auxiliary loss that packing changes")
    for adapter_config in getattr(model, "peft_config", {}).values():
        if adapter_config.is_prompt_learning or getattr(
            adapter_config, "alora_invocation_tokens", None
        ):
            raise ValueError("its adapter uses virtual tokens or invocation tokens in each row")
    text_config = model.config.get_text_config()
    # A forward pass on short rows would switch BigBird to full attention permanently.
    if getattr(text_config, "attention_type", None) == "block_sparse":
        raise ValueError("attention_type='block_sparse' depends on the length of the packed row")
    max_packed_length = _get_min_config_length_limit(
        text_config,
        _PACKED_LIMIT_CONFIG_KEY_PATTERN,
        sys.maxsize if uses_flash_attention else max_packed_length,
    )
    base_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    is_language_model = base_model.can_generate()
    forward_parameters = inspect.signature(base_model.forward).parameters
    position_embedding_layers = (
        module
        for module_name, module in model.named_modules()
        if module_name.endswith(".position_embeddings")
    )
    return RowPacker(
        is_language_model=is_language_model,
        has_causal_attention=is_language_model,
        supports_logits_to_keep=is_language_model and "logits_to_keep" in forward_parameters,
        uses_flash_attention=uses_flash_attention,
        hidden_size=text_config.hidden_size,
        max_input_row_length=_get_min_config_length_limit(
            text_config, _ROW_LIMIT_CONFIG_KEY_PATTERN, max_packed_length
        ),
        max_packed_length=max_packed_length,
        position_padding_index=getattr(next(position_embedding_layers, None), "padding_idx", None),
    )


def _get_min_config_length_limit(
    config: Any, key_pattern: re.Pattern[str], default_limit: int
) -> int:
    # `dir` includes properties, such as ModernBERT's `sliding_window`.
    config_keys = {*dir(config), *config.attribute_map}
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    length_limits = [
        getattr(config, config_key, None) or rope_parameters.get(config_key)
        for config_key in filter(key_pattern.fullmatch, config_keys | rope_parameters.keys())
    ]
    return min(
        [
            default_limit,
            *(
                length_limit
                for length_limit in length_limits
                if type(length_limit) is int and length_limit > 0
            ),
        ]
    )


def _build_sample_batch(model: Any, packer: RowPacker) -> dict[str, np.ndarray]:
    """Return right-padded rows that share a prefix, and have labels on their last two tokens."""
    row_lengths = np.array(_SAMPLE_ROW_LENGTHS)[:, None]
    column_indices = np.arange(row_lengths.max())
    if packer.max_input_row_length < len(column_indices):
        raise ValueError(
            f"its attention window or max_packed_length is {packer.max_input_row_length} tokens, "
            f"and verification needs {len(column_indices)}"
        )
    # Special tokens are at either end of a vocabulary.
    vocab_size = model.config.get_text_config().vocab_size
    input_ids = np.random.default_rng(0).integers(
        vocab_size // 8, vocab_size // 2, (len(row_lengths), len(column_indices))
    )
    input_ids[:, :_SAMPLE_SHARED_PREFIX_LENGTH] = input_ids[0, :_SAMPLE_SHARED_PREFIX_LENGTH]
    is_non_padding = column_indices < row_lengths
    has_label = is_non_padding & (column_indices >= row_lengths - 2)
    labels = np.where(has_label, input_ids if packer.is_language_model else 0, IGNORE_INDEX)
    return {
        "input_ids": input_ids,
        "attention_mask": is_non_padding.astype(np.int64),
        "labels": labels,
    }


@contextmanager
def _capture_embeddings_in_eval_mode(model: Any) -> Iterator[list[torch.Tensor]]:
    """Disable dropout and record input embeddings, then restore the modes and the random state."""
    input_embeddings = []

    def record_embeddings(
        module: Any, layer_inputs: Any, embedding_output: torch.Tensor
    ) -> torch.Tensor:
        input_embeddings.append(embedding_output.detach().requires_grad_())
        return input_embeddings[-1].clone()

    modules_in_training_mode = [module for module in model.modules() if module.training]
    cuda_devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with (
        torch.random.fork_rng(list(cuda_devices), device_type="cuda"),
        torch.inference_mode(False),
        torch.enable_grad(),
        model.get_input_embeddings().register_forward_hook(record_embeddings),
    ):
        try:
            model.eval()
            yield input_embeddings
        finally:
            for module in modules_in_training_mode:
                module.training = True


def _run_model(model: Any, inputs: Mapping[str, Any]) -> Any:
    return model(
        **{
            input_name: input_value.to(model.device)
            if torch.is_tensor(input_value)
            else input_value
            for input_name, input_value in inputs.items()
        },
        return_dict=True,
    )


def _compute_token_dependency_mask(
    logits: torch.Tensor, input_embeddings: torch.Tensor
) -> torch.Tensor:
    """Return which input tokens affect `logits`. A masked token's gradient is exactly zero."""
    [gradient] = torch.autograd.grad(logits.float().square().sum(), input_embeddings)
    return gradient.ne(0).any(dim=-1).cpu()


def _check_packed_output(
    model: Any,
    packer: RowPacker,
    sample_batch: Mapping[str, np.ndarray],
    padded_output: Any,
    input_embeddings: list[torch.Tensor],
) -> None:
    """Check that the middle row depends on no other row, and that logits and loss are unchanged."""
    is_middle_row = np.zeros(sample_batch["labels"].shape, dtype=bool)
    is_middle_row[1] = True
    is_other_row = ~is_middle_row
    is_other_row[:, :_SAMPLE_SHARED_PREFIX_LENGTH] = False
    # `loss_weight_mask` is packed like the logits, and any other field like `input_ids`.
    row_marker_fields = {"loss_weight_mask": is_middle_row, "is_other_row": is_other_row}
    pad_values = {**_SAMPLE_PAD_VALUES, **dict.fromkeys(row_marker_fields, False)}
    packed_inputs = packer.pack_rows(
        {**sample_batch, **row_marker_fields}, pad_values, get_attention_mask_dtype(model)
    )
    is_middle_row_logit, is_other_row_token = map(packed_inputs.pop, row_marker_fields)
    packed_output = _run_model(model, packed_inputs)
    if _compute_token_dependency_mask(
        packed_output.logits[is_middle_row_logit], input_embeddings[0]
    )[is_other_row_token].any():
        raise ValueError("its packed rows affect each other, as in recurrence or convolution")
    packed_logits = packed_output.logits[packed_inputs["labels"] != IGNORE_INDEX].float()
    expected_logits = padded_output.logits[
        torch.from_numpy(sample_batch["labels"] != IGNORE_INDEX)
    ].float()
    relative_logit_errors = (packed_logits - expected_logits).norm(dim=-1) / expected_logits.norm(
        dim=-1
    )
    if _computes_in_float32(model):
        relative_logit_error, tolerance = relative_logit_errors.max(), _FLOAT32_TOLERANCE
    else:
        # The median ignores a token that rounding error routes to another expert.
        relative_logit_error, tolerance = (
            relative_logit_errors.median(),
            _REDUCED_PRECISION_TOLERANCE,
        )
    relative_loss_error = (
        packed_output.loss - padded_output.loss
    ).abs() / padded_output.loss.clamp(min=1)
    for output_name, relative_error in (
        ("logits", relative_logit_error.item()),
        ("loss", relative_loss_error.item()),
    ):
        if not relative_error <= tolerance:
            raise ValueError(
                f"packing changes its {output_name}: "
                f"relative error {relative_error:.2g} > {tolerance}"
            )


def _computes_in_float32(model: Any) -> bool:
    """A GPU may use TF32, and accelerate keeps `_original_forward` when it adds autocast."""
    return (
        all(weight.is_cpu and weight.dtype == torch.float32 for weight in model.parameters())
        and not torch.is_autocast_enabled("cpu")
        and not hasattr(model, "_original_forward")
    )


def _check_position_ids(
    model: Any, packer: RowPacker, sample_batch: Mapping[str, np.ndarray]
) -> None:
    """Check that the model uses `position_ids`, and that a packed row's equal its defaults."""
    first_row = {field_name: field_array[:1] for field_name, field_array in sample_batch.items()}
    packed_inputs = packer.pack_rows(first_row, _SAMPLE_PAD_VALUES, get_attention_mask_dtype(model))
    position_ids = packed_inputs["position_ids"]
    default_position_overrides = {"position_ids": None}
    if model.config.model_type == "opt":
        # OPT derives its default positions from a 2D mask, and fails on a 4D one.
        default_position_overrides["attention_mask"] = None
    with torch.no_grad():
        default_position_logits, packed_logits, rolled_position_logits = (
            _run_model(model, {**packed_inputs, **input_overrides}).logits.float()
            for input_overrides in (
                default_position_overrides,
                {},
                {"position_ids": position_ids.roll(3)},
            )
        )
    # The left side is zero unless a kernel is nondeterministic.
    if not 2 * packed_logits.dist(default_position_logits) < rolled_position_logits.dist(
        default_position_logits
    ):
        raise ValueError("it ignores position_ids, or numbers positions differently")
