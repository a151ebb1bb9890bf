"""Dynamic int8 quantization and fused linear layers for a CPU, on torch's oneDNN kernels."""

import platform
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from .dtypes import has_native_bf16, has_vnni_instructions

_MAX_RELATIVE_LAYER_ERROR = 0.05
# oneDNN is fast only on unsigned inputs.
_UINT8_ZERO_POINT = 128
# Adding this in float32 rounds to an integer, and leaves it in the lowest byte of the bit pattern.
_ROUNDING_OFFSET = 2.0**23 + _UINT8_ZERO_POINT
PREPACK_ROW_COUNT_HINT = 256


def has_int8_kernels() -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and torch.backends.mkldnn.is_available()


class Int8Linear(torch.nn.Module):
    """Weights are scaled per output channel and inputs per token, so rows are independent."""

    def __init__(
        self,
        weight: torch.Tensor,
        weight_scales: torch.Tensor,
        input_smoothing_scales: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> None:
        super().__init__()
        self.weight, self.weight_scales, self.input_smoothing_scales, self.bias = (
            weight,
            weight_scales,
            input_smoothing_scales,
            bias,
        )
        self._zero_point_corrections = (
            -_UINT8_ZERO_POINT * weight.sum(1, dtype=torch.int32) * weight_scales
        )
        self._weight_zero_points = torch.zeros(len(weight_scales), dtype=torch.long)
        # `addcmul` is not vectorized if two of its operands are broadcast along a row.
        self._rounding_offsets = torch.full((weight.shape[1],), _ROUNDING_OFFSET)

    @classmethod
    def from_float(cls, float_layer: Any, calibration_inputs: torch.Tensor) -> "Int8Linear":
        """Quantize `float_layer`, given sample inputs of shape (tokens, features)."""
        weight = (
            float_layer.weight.data.T
            if isinstance(float_layer, Conv1D)
            else float_layer.weight.data
        )
        # As in SmoothQuant, move half of the outlier channels' log magnitude into the weights.
        channel_rms = calibration_inputs.square().mean(0).sqrt()
        input_smoothing_scales = (
            (channel_rms / channel_rms.median().clamp(min=1e-12)).clamp(1, 1e4).rsqrt()
        )
        weight = weight / input_smoothing_scales
        weight_scales = weight.abs().amax(1).clamp(min=1e-12) / (
            127 if has_vnni_instructions() else 63
        )
        weight = weight.div_(weight_scales[:, None]).round_().to(torch.int8).contiguous()
        return cls(
            weight,
            weight_scales / 127,
            input_smoothing_scales,
            None if float_layer.bias is None else float_layer.bias.data,
        )

    @cached_property
    def _prepacked_weight(self) -> torch.Tensor:
        return torch.ops.onednn.qlinear_prepack(
            self.weight, [PREPACK_ROW_COUNT_HINT, self.weight.shape[1]]
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_prepacked_weight"}

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs, row_scales = self.multiply_unscaled(inputs.reshape(-1, inputs.shape[-1]))
        outputs.mul_(row_scales)
        if self.bias is not None:
            outputs.add_(self.bias)
        return outputs.view(*inputs.shape[:-1], -1)

    def multiply_unscaled(self, input_rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the outputs without the bias, as a matrix and a factor for each of its rows."""
        scaled_inputs = input_rows * self.input_smoothing_scales
        row_abs_maxima = scaled_inputs.abs().amax(1, keepdim=True).clamp_(min=1e-12)
        torch.addcmul(
            self._rounding_offsets, scaled_inputs, 127 / row_abs_maxima, out=scaled_inputs
        )
        outputs = torch.ops.onednn.qlinear_pointwise.default(
            # Several times as fast as a cast from float32.
            scaled_inputs.view(torch.int32).to(torch.uint8),
            *(
                1.0,
                0,
                self._prepacked_weight,
                self.weight_scales,
                self._weight_zero_points,
                self._zero_point_corrections,
            ),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        return outputs, row_abs_maxima


def quantize_linear_layers(model: PreTrainedModel, run_calibration: Callable[[], object]) -> None:
    """Quantize the layers that calibration calls, except the head and those with a large error."""
    name_by_layer = {
        layer: name
        for name, layer in model.named_modules()
        if type(layer) in (torch.nn.Linear, Conv1D)
    }
    lm_head = model.get_output_embeddings()
    activations_by_layer: dict[torch.nn.Module, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def record_activations(
        layer: torch.nn.Module, inputs: tuple[torch.Tensor], outputs: torch.Tensor
    ) -> None:
        input_output_pair = (inputs[0].flatten(0, -2).clone(), outputs.flatten(0, -2).clone())
        activations_by_layer.setdefault(layer, []).append(input_output_pair)

    hook_handles = [
        layer.register_forward_hook(record_activations)
        for layer in name_by_layer
        if layer is not lm_head
    ]
    run_calibration()
    for hook_handle in hook_handles:
        hook_handle.remove()
    while activations_by_layer:
        layer, input_output_pairs = activations_by_layer.popitem()
        inputs, outputs = map(torch.cat, zip(*input_output_pairs, strict=True))
        quantized_layer = Int8Linear.from_float(layer, inputs)
        relative_errors = (quantized_layer(inputs) - outputs).norm(dim=1) / outputs.norm(
            dim=1
        ).clamp(min=1e-12)
        if relative_errors.mean() <= _MAX_RELATIVE_LAYER_ERROR:
            model.set_submodule(name_by_layer[layer], quantized_layer)
        del name_by_layer[layer]


TensorFunction = Callable[[torch.Tensor], torch.Tensor]

KERNEL_ROW_COUNT_MULTIPLE = 4
"""oneDNN compiles a kernel for each number of rows, so callers round their row count up."""


def fuse_linear_layers(*layers: Any, rms_norm: Any = None) -> TensorFunction:
    """Fuse layers that have no bias and share their input. Their outputs are concatenated.

    `rms_norm` is a T5 layer norm to apply to the input first.
    """
    layer_types = {type(layer) for layer in layers}
    if layer_types == {Int8Linear}:
        return _fuse_int8_layers(layers, rms_norm)
    if rms_norm is not None:
        linear_function = fuse_linear_layers(*layers)
        return lambda input_rows: linear_function(apply_rms_norm(input_rows, rms_norm))
    if len(layer_types) > 1:
        layer_functions = list(map(fuse_linear_layers, layers))
        return lambda input_rows: torch.cat(
            [layer_function(input_rows) for layer_function in layer_functions], 1
        )
    return _build_prepacked_linear(torch.cat([layer.weight.data for layer in layers]), "none", "")


def _fuse_int8_layers(layers: Sequence[Int8Linear], rms_norm: Any) -> TensorFunction:
    """A row's quantized values do not depend on its scale, so the norm only rescales outputs."""
    norm_weight = 1 if rms_norm is None else rms_norm.weight.data
    fused_layer = Int8Linear(
        torch.cat([layer.weight for layer in layers]),
        torch.cat([layer.weight_scales for layer in layers]),
        layers[0].input_smoothing_scales * norm_weight,
        None,
    )

    def apply_layers(input_rows: torch.Tensor) -> torch.Tensor:
        outputs, row_scales = fused_layer.multiply_unscaled(input_rows)
        if rms_norm is not None:
            row_scales *= _compute_inverse_rms(input_rows, rms_norm)
        return outputs.mul_(row_scales)

    return apply_layers


def fuse_gated_projection(
    rms_norm: Any, up_layer: Any, activation: TensorFunction, gate_layers: Sequence[Any]
) -> TensorFunction:
    """Fuse the part of a feed-forward block before its last layer. It may have no gate."""
    is_gelu = isinstance(activation, NewGELUActivation)
    if is_gelu and not isinstance(up_layer, Int8Linear):
        apply_up_layer = _build_prepacked_linear(up_layer.weight.data, "gelu", "tanh")
        gate_functions = list(map(fuse_linear_layers, gate_layers))

        def apply_with_gelu_kernel(input_rows: torch.Tensor) -> torch.Tensor:
            normalized_rows = apply_rms_norm(input_rows, rms_norm)
            gates = (gate_function(normalized_rows) for gate_function in gate_functions)
            return reduce(torch.Tensor.mul_, gates, apply_up_layer(normalized_rows))

        return apply_with_gelu_kernel
    apply_layers = fuse_linear_layers(up_layer, *gate_layers, rms_norm=rms_norm)
    # The exact GELU is within 0.0005 of the tanh approximation, and torch's kernel is faster.
    apply_activation = torch.nn.functional.gelu if is_gelu else activation

    def apply_with_one_product(input_rows: torch.Tensor) -> torch.Tensor:
        up_rows, *gates = apply_layers(input_rows).chunk(1 + len(gate_layers), 1)
        return reduce(torch.Tensor.mul_, gates, apply_activation(up_rows))

    return apply_with_one_product


def apply_rms_norm(input_rows: torch.Tensor, rms_norm: Any) -> torch.Tensor:
    normalized_rows = input_rows * _compute_inverse_rms(input_rows, rms_norm)
    return normalized_rows.to(rms_norm.weight.dtype).mul_(rms_norm.weight)


def _compute_inverse_rms(input_rows: torch.Tensor, rms_norm: Any) -> torch.Tensor:
    squared_norms = torch.linalg.vector_norm(input_rows, dim=1, keepdim=True).square_()
    return squared_norms.div_(input_rows.shape[1]).add_(rms_norm.variance_epsilon).rsqrt_()


def _build_prepacked_linear(
    weight: torch.Tensor, post_op_name: str, post_op_algorithm: str
) -> TensorFunction:
    dtype = torch.bfloat16 if has_native_bf16("cpu") else torch.float32
    prepacked_weight = torch.ops.mkldnn._reorder_linear_weight(
        weight.to(dtype), PREPACK_ROW_COUNT_HINT
    )
    linear_kernel = torch.ops.mkldnn._linear_pointwise.default
    return lambda input_rows: linear_kernel(
        input_rows.to(dtype), prepacked_weight, None, post_op_name, [], post_op_algorithm
    )
