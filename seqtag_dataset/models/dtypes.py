"""The dtypes that a device supports natively, and casting a model to them."""

from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from .architectures import find_classifier_head

DTYPE_NAMES = ("auto", "float32", "bfloat16", "float16", "int8")
HALF_DTYPES = (torch.float16, torch.bfloat16)


def has_native_bf16(device: torch.device | str) -> bool:
    """Emulated bfloat16 is slower than float32."""
    device = torch.device(device)
    if device.type == "cuda":
        return torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # Every processor with AMX has these instructions too.
    return bool(torch.cpu._is_avx512_bf16_supported())


def has_vnni_instructions() -> bool:
    """Without VNNI, x86 sums pairs of 8-bit products in 16 bits, which can overflow."""
    return bool(torch.cpu._is_vnni_supported())


def is_quantized(model: Any) -> bool:
    return bool(getattr(model, "is_quantized", False))


def uses_half_precision(model: Any) -> bool:
    """A 4-bit bitsandbytes layer has a compute dtype of its own."""
    used_dtypes = {weight.dtype for weight in model.parameters()}
    used_dtypes |= {getattr(module, "compute_dtype", None) for module in model.modules()}
    return not used_dtypes.isdisjoint(HALF_DTYPES)


def select_fastest_dtype(device: torch.device, stored_config: PretrainedConfig) -> torch.dtype:
    if has_native_bf16(device):
        return torch.bfloat16
    # These models were trained with a wider range than float16 has.
    may_overflow_float16 = stored_config.dtype == torch.bfloat16 or any(
        model_family in stored_config.model_type for model_family in ("t5", "switch", "gemma")
    )
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7
    return torch.float16 if has_tensor_cores and not may_overflow_float16 else torch.float32


def cast_model(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Keep in float32 what `from_pretrained(dtype=dtype)` would."""
    float32_module_names = {*(model._keep_in_fp32_modules_strict or ())}
    if dtype is torch.float16:
        float32_module_names.update(model._keep_in_fp32_modules or ())
    for tensor_name, tensor in (*model.named_parameters(), *model.named_buffers()):
        keeps_original_dtype = (
            # Rounded rotary frequencies would shift every distant position.
            "inv_freq" in tensor_name
            # Packed 4-bit weights may be stored in a floating-point tensor.
            or hasattr(tensor, "quant_state")
            or any(f".{module_name}." in f".{tensor_name}." for module_name in float32_module_names)
        )
        if tensor.is_floating_point() and not keeps_original_dtype:
            tensor.data = tensor.data.to(dtype)
    model.config.dtype = dtype


def upcast_classifier_head(model: PreTrainedModel) -> None:
    """In bfloat16, logits near 10 have a resolution of 0.06, which would show in the scores."""
    if model.dtype in HALF_DTYPES and (head := find_classifier_head(model)) is not None:
        upcast_module(head)


def upcast_module(module: torch.nn.Module) -> None:
    """Make one module of a half-precision model compute in float32."""
    module.float().register_forward_pre_hook(_cast_inputs_to_weight_dtype)


def _cast_inputs_to_weight_dtype(
    module: torch.nn.Module, inputs: tuple[Any, ...]
) -> tuple[Any, ...]:
    # A replica of DataParallel has no `parameters()`.
    weights = (getattr(layer, "weight", None) for layer in module.modules())
    dtype = next(weight.dtype for weight in weights if weight is not None)
    return inputs[0].to(dtype), *inputs[1:]
