"""Converting a model to the requested device and dtype, and verifying its logits afterwards."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from ..errors import OptionError, format_option, require_choice
from ..models.dtypes import (
    DTYPE_NAMES,
    cast_model,
    is_quantized,
    select_fastest_dtype,
)
from ..models.onnx_graph import OnnxClassifier
from ..tokenization.transform import SeqTagTransform
from .task_handlers import HANDLER_BY_TASK, make_int8_error
from .verification import compute_sample_sentence_logits, describe_logit_mismatch

_MULTI_DEVICE_MAP_NAMES = ("auto", "balanced", "balanced_low_0", "sequential")


class DeviceAndDtypeConfig:
    """The device or device map, and the dtype, that a user requested."""

    def __init__(
        self, device: str | None, dtype: str | torch.dtype, device_map: Any = None
    ) -> None:
        if not isinstance(dtype, torch.dtype):
            require_choice("dtype", dtype, DTYPE_NAMES)
        if device is not None and device_map is not None:
            raise OptionError(
                f"pass either {format_option('device')} or {format_option('device_map')}"
            )
        self._requested_dtype, self.device_map = dtype, device_map
        if device_map is not None:
            device = _get_first_device(device_map)
        self._device_name = device or ("cpu" if dtype == "int8" else _select_default_device())
        try:
            self._device = torch.empty(0, device=self._device_name).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise self._make_device_error(error) from None
        if dtype == "int8" and self._device.type != "cpu":
            raise OptionError(
                f"{format_option('dtype', 'int8')} runs only on the CPU; "
                f"pass {format_option('dtype', 'auto')}"
            )

    @property
    def has_auto_dtype(self) -> bool:
        return self._requested_dtype == "auto"

    def get_loading_device_map(self, loads_on_target_device: bool) -> Any:
        """A float32 model that is yet to be cast stays in main memory."""
        if self.device_map is not None:
            return self.device_map
        return self._device if loads_on_target_device else "cpu"

    def select_float_dtype(self, stored_config: PretrainedConfig) -> torch.dtype:
        """`stored_config` must not be a loaded model's config, as loading overwrites its dtype."""
        if self.has_auto_dtype:
            return select_fastest_dtype(self._device, stored_config)
        if isinstance(self._requested_dtype, torch.dtype):
            return self._requested_dtype
        return getattr(
            torch, "float32" if self._requested_dtype == "int8" else self._requested_dtype
        )

    def cast_and_move_model(
        self,
        model: PreTrainedModel,
        transform: SeqTagTransform,
        float_dtype: torch.dtype,
        reload_model: Callable[[], PreTrainedModel],
    ) -> PreTrainedModel:
        """`model` is float32 or `float_dtype`. An automatic cast that changes logits is undone."""
        if self._requested_dtype == "int8" and is_quantized(model):
            raise make_int8_error(model, "its weights are quantized already")
        if model.dtype != float_dtype:
            compute_logits = partial(compute_sample_sentence_logits, transform, model, 1)
            expected_logits = compute_logits() if self.has_auto_dtype else None
            cast_model(model, float_dtype)
            self._move_to_device(model)
            if expected_logits is not None and describe_logit_mismatch(
                compute_logits, expected_logits
            ):
                model = reload_model()
        HANDLER_BY_TASK[transform.task_spec].restore_output_precision(model)
        return self._move_to_device(model)

    def quantize_if_int8_requested(
        self, model: PreTrainedModel, transform: SeqTagTransform
    ) -> OnnxClassifier | None:
        """Quantize for `dtype='int8'`, and return any graph that replaces the forward pass."""
        if self._requested_dtype != "int8":
            return None
        return HANDLER_BY_TASK[transform.task_spec].quantize_to_int8(model, transform)

    def _move_to_device(self, model: PreTrainedModel) -> PreTrainedModel:
        if self.device_map is not None:
            return model.eval()
        try:
            return model.to(self._device).eval()
        except RuntimeError as error:
            raise self._make_device_error(error) from error

    def _make_device_error(self, error: Exception) -> OptionError:
        formatted_option = format_option("device", self._device_name)
        if self.device_map is not None:
            formatted_option = format_option("device_map", self.device_map)
        return OptionError(f"{formatted_option} cannot be used: {error}")


def _get_first_device(device_map: Any) -> str | None:
    """Return `None` if transformers chooses the devices."""
    if isinstance(device_map, Mapping):
        device_map = next((device for device in device_map.values() if device != "disk"), "cpu")
    if device_map in _MULTI_DEVICE_MAP_NAMES:
        return None
    return str(torch.device(device_map) if isinstance(device_map, int) else device_map)


def _select_default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"
