"""Per-parameter learning rates, for the models where a uniform rate gives a lower F1."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

_UNIT_SCALE_PARAMETER_RMS = 0.25
_MIN_PARAMETER_RMS = 1e-3
_MAX_INVERSE_MODEL_SIZE_SCALE = 4
_EMBEDDING_LR_SCALE = 0.25
_LAYER_INDEX_PATTERN = re.compile(r"\.(\d+)\.")

LearningRateScaleFunction: TypeAlias = Callable[[torch.Tensor], float]
"""Maps a parameter to the multiplier of its learning rate."""


class LearningRateScaling(NamedTuple):
    build_scale_function: Callable[[Any], LearningRateScaleFunction]
    """Takes the model."""
    description_suffix: str
    """Appended to the learning rate in the console and on the model card."""


def compute_rms_lr_scale(parameter: torch.Tensor) -> float:
    """As in T5's pre-training. The RMS of its tensors varies by a factor of several hundred."""
    return (
        max(float(parameter.detach().square().mean().sqrt()), _MIN_PARAMETER_RMS)
        / _UNIT_SCALE_PARAMETER_RMS
    )


def build_layerwise_lr_decay(model: Any) -> LearningRateScaleFunction:
    """Lower layers hold the general features that find unseen entities, so they change less."""
    parameter_by_name = dict(model.base_model.named_parameters(prefix="encoder"))
    depth_by_parameter_name = {
        parameter_name: int(layer_match[1]) + 1
        for parameter_name in parameter_by_name
        if (layer_match := _LAYER_INDEX_PATTERN.search(parameter_name))
    }
    max_depth = max(depth_by_parameter_name.values(), default=1)
    embedding_parameter_ids = {
        id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)
    }
    scale_by_parameter_id = {
        id(parameter): _EMBEDDING_LR_SCALE
        ** (1 - depth_by_parameter_name.get(parameter_name, 0) / max_depth)
        for parameter_name, parameter in parameter_by_name.items()
        if parameter_name in depth_by_parameter_name
        or id(parameter) in embedding_parameter_ids
        or ".embeddings." in parameter_name
    }
    return lambda parameter: scale_by_parameter_id.get(id(parameter), 1.0)


RMS_LR_SCALING = LearningRateScaling(
    lambda _: compute_rms_lr_scale, ", scaled by each tensor's RMS"
)
LAYERWISE_LR_DECAY = LearningRateScaling(
    build_layerwise_lr_decay, " in the top layer, and less in those below"
)


def build_parameter_groups(
    original_groups: list[dict[str, Any]],
    get_lr_scale: LearningRateScaleFunction,
    scales_learning_rate: bool,
) -> list[dict[str, Any]]:
    """Split `original_groups` into one group for each scale, which a GPU updates in one kernel.

    The groups do not depend on `scales_learning_rate`, so that a checkpoint's optimizer state
    loads with or without an explicit learning rate.
    """
    group_by_index_and_scale: dict[tuple[int, float], dict[str, Any]] = {}
    for group_index, original_group in enumerate(original_groups):
        for parameter in original_group["params"]:
            lr_scale = get_lr_scale(parameter)
            learning_rate = original_group["lr"] * (lr_scale if scales_learning_rate else 1)
            empty_group = {**original_group, "params": [], "lr": learning_rate}
            group_by_index_and_scale.setdefault((group_index, lr_scale), empty_group)[
                "params"
            ].append(parameter)
    # Trainer logs the learning rate of the first group, so that one is empty and unscaled.
    return [{**original_groups[0], "params": []}, *group_by_index_and_scale.values()]


def get_inverse_model_size_scale(config: Any) -> float:
    """1 for BERT-base, and 2 for a model with a quarter of its non-embedding parameters."""
    text_config = config.get_text_config()
    hidden_size = getattr(text_config, "hidden_size", 768)
    layer_count = getattr(text_config, "num_hidden_layers", 12)
    return min(
        768 / hidden_size * math.sqrt(12 / max(layer_count, 1)), _MAX_INVERSE_MODEL_SIZE_SCALE
    )
