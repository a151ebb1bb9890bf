"""Running inference on a model that may be in training mode or shared between threads."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.backends import cuda

from ..errors import ModelError, OptionError, format_option

_cudnn_flag_lock = threading.Lock()
_active_cudnn_context_count = 0
_was_cudnn_attention_enabled = False


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """cuDNN builds an execution plan for each shape, which is slow, and few shapes recur.

    The flag is global to the process, so the last thread to exit restores it.
    """
    global _active_cudnn_context_count, _was_cudnn_attention_enabled
    with _cudnn_flag_lock:
        if not _active_cudnn_context_count:
            _was_cudnn_attention_enabled = cuda.cudnn_sdp_enabled()
            # If the user disabled the memory-efficient kernel, keep their configuration.
            cuda.enable_cudnn_sdp(
                _was_cudnn_attention_enabled and not cuda.mem_efficient_sdp_enabled()
            )
        _active_cudnn_context_count += 1
    try:
        yield
    finally:
        with _cudnn_flag_lock:
            _active_cudnn_context_count -= 1
            if not _active_cudnn_context_count:
                cuda.enable_cudnn_sdp(_was_cudnn_attention_enabled)


_eval_mode_lock = threading.Lock()
_eval_context_count_by_model_id: Counter[int] = Counter()
_training_modules_by_model_id: dict[int, list[torch.nn.Module]] = {}


class NanLogitsError(ModelError):
    """The model's outputs hold NaN or infinity."""


class OutOfMemoryError(OptionError, torch.OutOfMemoryError):
    """torch's error, with the options that reduce memory use."""


_MEMORY_SAVING_VALUE_BY_OPTION = {
    "dtype": "bfloat16",
    "quantization": "4bit",
    "device_map": "auto",
    "lora": True,
    "gradient_checkpointing": True,
}


@contextmanager
def explain_out_of_memory(*suggested_option_names: str) -> Iterator[None]:
    """Raise a failed allocation as an error that names the options which reduce memory use."""
    try:
        yield
    except Exception as error:
        if (allocation_error := _find_allocation_error(error)) is None:
            raise
        option_hints = [
            format_option(option_name, _MEMORY_SAVING_VALUE_BY_OPTION[option_name])
            if option_name in _MEMORY_SAVING_VALUE_BY_OPTION
            else f"a smaller {format_option(option_name)}"
            for option_name in suggested_option_names
        ]
        error_text = " ".join(str(allocation_error).split()) or type(allocation_error).__name__
        raise OutOfMemoryError(
            f"out of memory ({error_text}); try {', or '.join(option_hints)}"
        ) from allocation_error


def _find_allocation_error(error: BaseException | None) -> BaseException | None:
    """Return the innermost failed allocation among an error and its causes."""
    if error is None:
        return None
    # For main memory, torch raises a plain `RuntimeError` that names its allocator class.
    is_allocation_error = isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    )
    return _find_allocation_error(error.__cause__) or (error if is_allocation_error else None)


@contextmanager
def temporarily_set_eval_mode(model: Any) -> Iterator[None]:
    """Set evaluation mode, and restore the modes when the last thread exits."""
    model_id = id(model)
    with _eval_mode_lock:
        _eval_context_count_by_model_id[model_id] += 1
        for module in model.modules():
            if module.training:
                module.training = False
                _training_modules_by_model_id.setdefault(model_id, []).append(module)
    try:
        yield
    finally:
        with _eval_mode_lock:
            _eval_context_count_by_model_id[model_id] -= 1
            if not _eval_context_count_by_model_id[model_id]:
                del _eval_context_count_by_model_id[model_id]
                for module in _training_modules_by_model_id.pop(model_id, ()):
                    module.training = True


@contextmanager
def isolate_inference(model: Any) -> Iterator[None]:
    """Run inference during training without changing the random number generator's state."""
    # LayerDrop draws a random number on the CPU even in evaluation mode.
    forked_rng = torch.random.fork_rng(devices=[])
    with temporarily_set_eval_mode(model), disable_cudnn_attention(), torch.no_grad(), forked_rng:
        yield


def get_input_device(model: Any) -> torch.device:
    """Return the device for inputs. `model.device` is `meta` if the first weight is offloaded."""
    device = model.device
    if device.type != "meta" or not hasattr(model, "hf_device_map"):
        return device
    # accelerate runs offloaded layers on the first accelerator in the map.
    accelerators = (name for name in model.hf_device_map.values() if name not in ("cpu", "disk"))
    return torch.device(next(accelerators, "cpu"))


def reject_nan_or_positive_inf_logits(logits: torch.Tensor, dtype: torch.dtype | None) -> None:
    """Raise on NaN or positive infinity. Negative infinity is valid: it masks a token."""
    if (logits < torch.inf).all():
        return
    dtype_name = str(dtype or "its precision").removeprefix("torch.")
    hint = (
        "its weights are corrupt, or its training diverged"
        if dtype is torch.float32
        else f"it may overflow, as T5 does in float16; pass {format_option('dtype', 'float32')}"
    )
    raise NanLogitsError(f"the model's outputs are NaN or infinite in {dtype_name}; {hint}")


def get_decoder_start_token_id(model: Any, target_ids: list[int]) -> int:
    """Return the decoder's first input in training. For mBART it is the target's last token."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return int(model.prepare_decoder_input_ids_from_labels(torch.tensor([target_ids]))[0, 0])
    return int(model.config.decoder_start_token_id)
