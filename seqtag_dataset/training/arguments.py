"""The options of a training run, and `TrainingArguments` with this package's static defaults."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate.utils import parse_flag_from_env
from transformers import HfArgumentParser, TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import is_torch_xla_available

from ..errors import (
    DependencyError,
    OptionError,
    SeqTagError,
    format_option,
    require_choice,
    require_positive_int,
)
from ..files.discovery import PathLike
from ..inference.tagger import Tagger
from ..models.dtypes import has_native_bf16
from ..models.loading import ModelOptions
from ..models.lora import LoraOptions

TRAINING_ARGUMENT_NAMES = frozenset(
    field.name for field in dataclasses.fields(TrainingArguments) if field.init
) - {"output_dir"}
# Newer releases of transformers deprecate `gradient_checkpointing` in favour of this name.
CHECKPOINTING_ARGUMENT_NAME = (
    "activation_checkpointing"
    if "activation_checkpointing" in TRAINING_ARGUMENT_NAMES
    else "gradient_checkpointing"
)
_BATCH_SIZE_ARGUMENT_NAMES = ("per_device_train_batch_size", "per_device_eval_batch_size")
_BEST_MODEL_METRIC_NAMES = ("f1", "macro_f1", "precision", "recall", "loss")
_REQUIRED_OPTION_BY_OPTION = {
    "teacher": "unlabeled",
    "unlabeled": "teacher",
    "unlabeled_options": "unlabeled",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options that `train_tagger` and `seqtag train` share."""

    task: str | None = None
    holdout: float = 0.1
    lora: bool = False
    resume: bool = False
    keep_checkpoints: bool = False
    push: str | None = None
    public: bool = False
    full_softmax: bool = False
    padding_free: bool | None = None
    num_beams: int = 1
    max_source_length: int | None = None
    max_target_length: int | None = None
    teacher: PathLike | Tagger | None = None
    unlabeled: PathLike | Sequence[PathLike] | None = None
    unlabeled_options: Mapping[str, Any] | None = None
    num_layers: int | None = None
    server_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The keywords of `Tagger.from_pretrained` for a teacher that is behind a server."""
    model_options: ModelOptions = dataclasses.field(default_factory=ModelOptions)
    lora_options: LoraOptions = dataclasses.field(default_factory=LoraOptions)
    argument_overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The fields of `TrainingArguments` that the user set."""

    def __post_init__(self) -> None:
        self.lora_options.reject_options_without_lora(self.lora)
        if not isinstance(self.teacher, str | os.PathLike | Tagger | None):
            raise OptionError(
                f"teacher must be a Hub name, a directory or a Tagger, not a "
                f"{type(self.teacher).__name__}"
            )
        for option_name, required_name in _REQUIRED_OPTION_BY_OPTION.items():
            if getattr(self, option_name) and not getattr(self, required_name):
                raise OptionError(
                    f"{format_option(option_name)} needs {format_option(required_name)}"
                )
        if self.server_options and not isinstance(self.teacher, str | os.PathLike):
            raise OptionError(
                f"{format_option(min(self.server_options))} needs a model's name as "
                f"{format_option('teacher')}"
            )
        if self.num_layers is not None:
            require_positive_int("num_layers", self.num_layers)
            if self.lora:
                raise OptionError(
                    f"{format_option('num_layers')} saves a new model, which an adapter cannot "
                    f"hold; omit {format_option('lora', True)}"
                )


def _get_field_names(dataclass: Any) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(dataclass))


RUN_OPTION_NAMES = _get_field_names(RunOptions) - {
    "model_options",
    "lora_options",
    "server_options",
    "argument_overrides",
}
SERVER_OPTION_NAMES = frozenset({"base_url", "served_model_name", "timeout"})
MODEL_OPTION_NAMES = _get_field_names(ModelOptions)
LORA_OPTION_NAMES = _get_field_names(LoraOptions)


class _TrainingFlagParser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; other options must be fields of TrainingArguments")


def parse_training_flags(flags: Sequence[str]) -> dict[str, Any]:
    """The fields of `TrainingArguments` that command-line `flags` set, without the defaults."""
    parser = _TrainingFlagParser(TrainingArguments, allow_abbrev=False)
    parser.set_defaults(**dict.fromkeys(TRAINING_ARGUMENT_NAMES))
    value_by_name = vars(parser.parse_args(list(flags)))
    return {
        argument_name: value_by_name[argument_name]
        for argument_name in TRAINING_ARGUMENT_NAMES
        if value_by_name[argument_name] is not None
    }


@contextmanager
def wrap_option_errors(*extra_error_types: type[Exception]) -> Iterator[None]:
    """For the constructors in which transformers validates options, never for the training loop."""
    wrapped_error_types: tuple[type[Exception], ...] = (ValueError, OSError, *extra_error_types)
    try:
        yield
    except SeqTagError:
        raise
    except ImportError as error:
        raise DependencyError(str(error)) from error
    except wrapped_error_types as error:
        raise OptionError(str(error)) from error


def resolve_training_argument_values(
    argument_overrides: Mapping[str, Any],
    output_directory: Path,
    *,
    has_validation_split: bool = True,
    selects_best_epoch: bool = False,
) -> dict[str, Any]:
    """Merge `argument_overrides` with the defaults that do not depend on the model."""
    for argument_name in (*_BATCH_SIZE_ARGUMENT_NAMES, "gradient_accumulation_steps"):
        require_positive_int(argument_name, argument_overrides.get(argument_name, 1))
    eval_strategy = argument_overrides.get(
        "eval_strategy", "epoch" if has_validation_split else "no"
    )
    if eval_strategy != "no" and not has_validation_split:
        raise OptionError(
            f"{format_option('eval_strategy')} needs a validation split; add a dev file"
        )
    metric_name = argument_overrides.get("metric_for_best_model", "f1")
    require_choice(
        "metric_for_best_model", metric_name.removeprefix("eval_"), _BEST_MODEL_METRIC_NAMES
    )
    # TrainingArguments requires both strategies to be equal in order to load the best model.
    save_strategy = argument_overrides.get(
        "save_strategy", "epoch" if eval_strategy == "no" else eval_strategy
    )
    loads_best_model = argument_overrides.get(
        "load_best_model_at_end", selects_best_epoch and eval_strategy == save_strategy == "epoch"
    )
    has_accelerator = torch.accelerator.is_available() or is_torch_xla_available()
    use_cpu = bool(argument_overrides.get("use_cpu")) or not has_accelerator
    default_arguments = {
        "bf16": has_native_bf16("cpu" if use_cpu else "cuda")
        and not argument_overrides.get("fp16"),
        "dataloader_pin_memory": not use_cpu and torch.cuda.is_available(),
        "eval_strategy": eval_strategy,
        "load_best_model_at_end": loads_best_model,
        # The filter would synchronize with the device in each step, and hide a diverged loss.
        "logging_nan_inf_filter": False,
        "logging_steps": 50,
        "metric_for_best_model": metric_name if loads_best_model else None,
        "per_device_eval_batch_size": 32,
        "save_strategy": save_strategy,
        "save_total_limit": 2,
        "warmup_steps": 0.05,
    }
    argument_overrides = dict(argument_overrides)
    if (uses_checkpointing := argument_overrides.pop("gradient_checkpointing", None)) is not None:
        default_arguments[CHECKPOINTING_ARGUMENT_NAME] = uses_checkpointing
    return {
        **default_arguments,
        **argument_overrides,
        "output_dir": str(output_directory),
        # TrainingArguments accepts bf16 on a CPU only with use_cpu=True.
        "use_cpu": use_cpu,
        # The run uploads by itself: Trainer would create a public repository.
        "push_to_hub": False,
    }


def uses_deepspeed_zero3(args: TrainingArguments) -> bool:
    """`accelerate launch` sets the stage on the plugin only, until the model is prepared."""
    deepspeed_plugin = getattr(args, "deepspeed_plugin", None)
    return is_deepspeed_zero3_enabled() or getattr(deepspeed_plugin, "zero_stage", None) == 3


def require_unsharded_run(args: TrainingArguments) -> None:
    """A run scores its model, which needs all the weights in each process."""
    if args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP") or uses_deepspeed_zero3(args):
        raise OptionError(
            "FSDP and DeepSpeed ZeRO-3 are not supported, as scoring needs the whole model in each "
            f"process; to use less memory, pass {format_option('lora', True)} or use ZeRO-2, or "
            "train a sharded model with SeqTagTrainer and eval_strategy='no'"
        )


def build_training_arguments(argument_values: Mapping[str, Any]) -> TrainingArguments:
    with wrap_option_errors():
        # TrainingArguments modifies the dicts and lists that it is given.
        return TrainingArguments(**deepcopy(dict(argument_values)))
