"""The hyperparameters of a training run, computed once from the corpus, model and devices."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow.compute as pc
import torch
from transformers import TrainingArguments
from transformers.utils import is_torch_xla_available

from ..data.schema import get_class_names
from ..data.training_record import HeldOutRecord
from ..errors import pluralize
from ..models.dtypes import has_native_bf16
from ..models.loading import ModelOptions
from ..tokenization.transform import SeqTagTransform
from .arguments import (
    CHECKPOINTING_ARGUMENT_NAME,
    RunOptions,
    build_training_arguments,
)
from .batching import get_default_micro_batch_tokens
from .checkpoints import read_peak_learning_rates, read_planned_step_count
from .loss import supports_sampled_softmax
from .optimization import LearningRateScaling
from .task_setup import TASK_SETUP_BY_NAME, TaskSetup

_DEFAULT_SENTENCES_PER_STEP = 16
_SHORT_RUN_STEP_COUNT = 700
_LORA_LEARNING_RATE = 1e-3
_SOFTMAX_SAMPLE_TOKEN_COUNT = 1024
# Unconstrained `generate` emits tokens that the sampled loss never penalized. Flan-T5 did so after
# each token had been sampled twice on average (60 steps), and rarely after 23 times (725 steps).
_MIN_SOFTMAX_SAMPLES_PER_TOKEN = 20
# With fewer, noise decides which epoch has the best F1, and ties go to the earliest.
_MIN_ENTITIES_FOR_BEST_EPOCH = 500
# An 8B model keeps 8 MB of activations for each token, or 1 MB with gradient checkpointing.
_LARGE_MODEL_MIN_PARAMETER_COUNT = 2_000_000_000
_LARGE_MODEL_MICRO_BATCH_TOKENS = 2048
_TORCH_ADAMW_NAMES = ("adamw_torch", "adamw_torch_fused")
_MIXED_PRECISION_DISPLAY_NAMES = {"bf16": "bfloat16 (mixed)", "fp16": "float16 (mixed)"}


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """Read by the trainer, the console and the model card."""

    args: TrainingArguments
    transform: SeqTagTransform
    hub_model_name: str | None
    """`None` for a local base model, whose path means nothing on another machine."""
    model_type: str
    uses_lora: bool
    sentence_count_by_split: Mapping[str, int]
    """By split."""
    global_batch_size: int
    """The rows of one optimizer step, over all devices and accumulation steps."""
    steps_per_epoch: int
    total_step_count: int
    learning_rate_scaling: LearningRateScaling | None
    """Defines the optimizer's parameter groups."""
    scales_learning_rate: bool
    """Whether those groups get different learning rates."""
    max_micro_batch_tokens: int | None
    softmax_sample_token_count: int | None
    disables_dropout: bool
    uses_early_stopping: bool
    shows_progress_bar: bool
    pseudo_label_notice: str
    """Describes the base tagger's pseudo-labels. Empty if there are none."""
    base_model_options: ModelOptions | None
    """The dtype and the quantization that the base model was loaded with."""
    padding_free: bool = False
    """Whether batches are packed, which is known once the trainer has verified the model."""

    def describe_settings(self) -> dict[str, str]:
        """The settings by heading, for display."""
        args, transform = self.args, self.transform
        model_description = self.hub_model_name or f"a local {self.model_type} model"
        epoch_count = self.total_step_count / self.steps_per_epoch
        learning_rate_scaling = self.learning_rate_scaling if self.scales_learning_rate else None
        precision_description = _MIXED_PRECISION_DISPLAY_NAMES.get(args.mixed_precision, "float32")
        if base_model_options := self.base_model_options:
            weight_format = base_model_options.quantization or str(
                base_model_options.dtype
            ).removeprefix("torch.")
            if weight_format != "float32":
                mixed_precision_name = _MIXED_PRECISION_DISPLAY_NAMES.get(args.mixed_precision)
                precision_description = ", ".join(
                    filter(None, [f"{weight_format} weights", mixed_precision_name])
                )
        value_by_heading = {
            "Task": (
                f"{transform.task}, {pluralize(len(transform.settings.tag_name_by_type), 'type')}"
            ),
            "Model": f"{model_description}, with a LoRA adapter"
            if self.uses_lora
            else model_description,
            "Sentences": ", ".join(
                f"{sentence_count:,} {split_name}"
                for split_name, sentence_count in self.sentence_count_by_split.items()
            ),
        }
        if context_word_count := transform.context_words:
            value_by_heading["Context"] = (
                f"neighbouring sentences share a row, up to {context_word_count} words"
            )
        return value_by_heading | {
            "Steps": f"{self.total_step_count:,} of {pluralize(self.global_batch_size, 'row')} "
            f"each, {round(epoch_count, 2):g} epoch{'' if epoch_count == 1 else 's'}",
            "Rate": f"{args.learning_rate:g}"
            + (learning_rate_scaling.description_suffix if learning_rate_scaling else ""),
            "Batches": ("padding-free (packed)" if self.padding_free else "padded")
            + (", with gradient checkpointing" if args.gradient_checkpointing else ""),
            "Precision": f"{precision_description} on {args.device.type.upper()}",
            "Seed": str(args.seed),
        }


def build_training_plan(
    *,
    run_options: RunOptions,
    argument_values: Mapping[str, Any],
    model: Any,
    model_name: str,
    transform: SeqTagTransform,
    sentence_count_by_split: Mapping[str, int],
    train_row_count: int,
    checkpoint_path: Path | None,
    pseudo_label_notice: str = "",
    base_model_options: ModelOptions | None = None,
) -> TrainingPlan:
    """Complete `argument_values` with the defaults that depend on the model, corpus and devices.

    `train_row_count` is the number of training rows after `transform.apply`.
    """
    preliminary_args, argument_overrides = (
        build_training_arguments(argument_values),
        run_options.argument_overrides,
    )
    task_setup, train_sentence_count = (
        TASK_SETUP_BY_NAME[transform.task],
        sentence_count_by_split["train"],
    )
    has_explicit_duration = (
        "num_train_epochs" in argument_overrides or preliminary_args.max_steps > 0
    )
    uses_deepspeed = bool(
        preliminary_args.deepspeed or getattr(preliminary_args, "deepspeed_plugin", None)
    )

    # With context, a row has several sentences. A step keeps its number of sentences.
    rows_per_sentence = (
        min(train_row_count / train_sentence_count, 1) if transform.context_words else 1
    )
    target_rows_per_step = math.ceil(_DEFAULT_SENTENCES_PER_STEP * rows_per_sentence)
    device_count = _count_data_parallel_devices(preliminary_args, model)
    per_device_batch_size = argument_overrides.get(
        "per_device_train_batch_size", math.ceil(target_rows_per_step / device_count)
    )
    all_devices_batch_size = per_device_batch_size * device_count
    batches_per_epoch = (math.floor if preliminary_args.dataloader_drop_last else math.ceil)(
        train_row_count / all_devices_batch_size
    )
    steps_per_epoch = max(
        math.ceil(batches_per_epoch / preliminary_args.gradient_accumulation_steps), 1
    )
    epoch_count = preliminary_args.num_train_epochs
    if not has_explicit_duration:
        epoch_count = compute_default_epoch_count(
            train_sentence_count, task_setup, model.config, preliminary_args.device
        )
        if "per_device_train_batch_size" not in argument_overrides:
            # Rounding up per device enlarges the batch, so add epochs to keep the step count.
            target_step_count = epoch_count * math.ceil(train_row_count / target_rows_per_step)
            epoch_count = round(
                target_step_count / math.ceil(train_row_count / all_devices_batch_size)
            )
        # The default depends on the device and the release, and must not shorten a resumed run.
        planned_step_count = read_planned_step_count(checkpoint_path) if checkpoint_path else 0
        if planned_step_count > epoch_count * steps_per_epoch:
            argument_values = {**argument_values, "max_steps": planned_step_count}
            has_explicit_duration = True

    learning_rate_scaling = task_setup.get_learning_rate_scaling(model.config)
    if run_options.lora or uses_deepspeed or preliminary_args.optim not in _TORCH_ADAMW_NAMES:
        learning_rate_scaling = None
    if stored_learning_rates := read_peak_learning_rates(checkpoint_path):
        # Trainer restores the checkpoint's learning rates, whatever the arguments are.
        learning_rate, scales_learning_rate = (
            stored_learning_rates[0],
            len(set(stored_learning_rates)) > 1,
        )
    elif "learning_rate" in argument_overrides:
        learning_rate, scales_learning_rate = argument_overrides["learning_rate"], False
    elif run_options.lora:
        learning_rate, scales_learning_rate = _LORA_LEARNING_RATE, False
    else:
        learning_rate, scales_learning_rate = (
            task_setup.get_default_learning_rate(model.config),
            True,
        )

    is_large_model = model.num_parameters() >= _LARGE_MODEL_MIN_PARAMETER_COUNT
    if (
        is_large_model
        and model.supports_gradient_checkpointing
        and CHECKPOINTING_ARGUMENT_NAME not in argument_values
    ):
        argument_values = {
            CHECKPOINTING_ARGUMENT_NAME: True,
            # Checkpointing changes Trainer's default, and a vision tower gets no gradient.
            "ddp_find_unused_parameters": True,
            **argument_values,
        }
    args = build_training_arguments(
        {
            **argument_values,
            "per_device_train_batch_size": per_device_batch_size,
            "num_train_epochs": epoch_count,
            "learning_rate": learning_rate,
            # ConsoleProgressCallback draws the only progress bar.
            "disable_tqdm": True,
        }
    )
    total_step_count = (
        args.max_steps if args.max_steps > 0 else math.ceil(epoch_count * steps_per_epoch)
    )
    uses_sampled_softmax = not run_options.full_softmax and _should_use_sampled_softmax(
        model, args, steps_per_epoch, total_step_count
    )
    # With DeepSpeed, every process must run the same number of forward passes.
    uses_micro_batches = not (
        uses_deepspeed
        or is_torch_xla_available()
        or "per_device_train_batch_size" in argument_overrides
    )
    max_micro_batch_tokens = (
        _LARGE_MODEL_MICRO_BATCH_TOKENS
        if is_large_model
        else get_default_micro_batch_tokens(args.device)
    )
    return TrainingPlan(
        args=args,
        transform=transform,
        hub_model_name=None if Path(model_name).is_dir() else model_name,
        model_type=model.config.model_type,
        uses_lora=run_options.lora,
        sentence_count_by_split=sentence_count_by_split,
        global_batch_size=all_devices_batch_size * args.gradient_accumulation_steps,
        steps_per_epoch=steps_per_epoch,
        total_step_count=total_step_count,
        learning_rate_scaling=learning_rate_scaling,
        scales_learning_rate=scales_learning_rate,
        max_micro_batch_tokens=max_micro_batch_tokens if uses_micro_batches else None,
        softmax_sample_token_count=_SOFTMAX_SAMPLE_TOKEN_COUNT if uses_sampled_softmax else None,
        # In under two epochs a model cannot overfit, and converges faster without dropout.
        disables_dropout=epoch_count < 2
        and args.max_steps < 0
        and not run_options.lora_options.lora_dropout,
        # A step-based evaluation interval may be too short to show an improvement.
        uses_early_stopping=args.load_best_model_at_end
        and args.eval_strategy == "epoch"
        and not has_explicit_duration,
        shows_progress_bar=not preliminary_args.disable_tqdm,
        pseudo_label_notice=pseudo_label_notice,
        base_model_options=base_model_options,
    )


def can_select_best_epoch(splits: datasets.DatasetDict, held_out_record: HeldOutRecord) -> bool:
    """Whether the validation split is the corpus's own, or has enough entities to rank epochs."""
    if "validation" not in held_out_record.indices_by_split:
        return True
    validation_rows = splits["validation"]
    tag_names = get_class_names(validation_rows) or []
    tag_ids = pc.list_flatten(
        validation_rows.with_format("arrow", ["ner_tags"])[:]["ner_tags"]
    ).to_pylist()
    return (
        sum(tag_names[tag_id].startswith("B-") for tag_id in tag_ids)
        >= _MIN_ENTITIES_FOR_BEST_EPOCH
    )


def compute_default_epoch_count(
    sentence_count: int, task_setup: TaskSetup, model_config: Any, device: torch.device
) -> int:
    """Enough steps to learn from a small corpus, and a bounded time for a large one on a CPU."""
    steps_per_epoch = math.ceil(sentence_count / _DEFAULT_SENTENCES_PER_STEP)
    if device.type != "cpu":
        return min(max(round(3000 / steps_per_epoch), 3), 20)
    # Four times the sentences get twice the steps.
    duration_scale = task_setup.get_training_duration_scale(model_config)
    epoch_count = math.sqrt(50_000 * duration_scale / sentence_count)
    if task_setup.converges_early(model_config) or not has_native_bf16("cpu"):
        epoch_count = min(epoch_count, _SHORT_RUN_STEP_COUNT / steps_per_epoch)
    return min(max(round(epoch_count), 1), 20)


def _count_data_parallel_devices(args: TrainingArguments, model: Any) -> int:
    """The factor by which Trainer multiplies `per_device_train_batch_size`."""
    process_count = 1 if args.accelerator_config.split_batches else args.world_size
    # Trainer does not replicate a model that a device map has split.
    device_map_gpus = {*(getattr(model, "hf_device_map", None) or {}).values()} - {"cpu", "disk"}
    return process_count * (1 if len(device_map_gpus) > 1 else max(args.n_gpu, 1))


def _should_use_sampled_softmax(
    model: Any, args: TrainingArguments, steps_per_epoch: int, total_step_count: int
) -> bool:
    """Whether even the earliest checkpoint that could be kept has sampled each token enough."""
    if args.device.type != "cpu" or args.label_smoothing_factor:
        return False
    if not supports_sampled_softmax(model):
        return False
    earliest_checkpoint_step: float = total_step_count
    if args.load_best_model_at_end:
        evaluation_interval = args.eval_steps if args.eval_strategy == "steps" else steps_per_epoch
        earliest_checkpoint_step = min(
            total_step_count,
            evaluation_interval
            if evaluation_interval >= 1
            else evaluation_interval * total_step_count,
        )
    vocabulary_size = model.get_output_embeddings().out_features
    return (
        earliest_checkpoint_step * _SOFTMAX_SAMPLE_TOKEN_COUNT
        >= _MIN_SOFTMAX_SAMPLES_PER_TOKEN * vocabulary_size
    )
