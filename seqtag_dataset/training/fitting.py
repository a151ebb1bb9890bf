"""Building the trainer of a `TrainingPlan`, running it, and saving its model."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import datasets
import torch
from safetensors import SafetensorError
from transformers import PrinterCallback, get_scheduler
from transformers.trainer import TRAINING_ARGS_NAME

from ..errors import (
    FileError,
    format_option,
)
from .arguments import (
    RunOptions,
    wrap_option_errors,
)
from .callbacks import (
    ConsoleProgressCallback,
    EarlyStoppingCallback,
    RunMetadataCallback,
    SaveOnInterruptCallback,
    TrainingInterrupted,
    print_status,
)
from .checkpoints import (
    make_resume_mismatch_error,
    read_peak_learning_rates,
)
from .classifier_head import OutsideBiasFit
from .optimization import build_parameter_groups
from .plan import TrainingPlan
from .trainer import SeqTagTrainer


def build_trainer(
    plan: TrainingPlan,
    model: Any,
    train_rows: datasets.Dataset,
    validation_rows: datasets.Dataset | None,
    run_options: RunOptions,
) -> SeqTagTrainer:
    """Also creates the optimizer, so that every invalid option is reported before training."""
    args = plan.args
    if plan.disables_dropout:
        _disable_dropout(model)
    with wrap_option_errors(RuntimeError):
        trainer = SeqTagTrainer(
            model,
            args,
            train_dataset=train_rows,
            eval_dataset=validation_rows,
            transform=plan.transform,
            sampled_tokens=plan.softmax_sample_token_count,
            pass_tokens=plan.max_micro_batch_tokens,
            padding_free=run_options.padding_free,
            callbacks=[EarlyStoppingCallback()] if plan.uses_early_stopping else None,
        )
        # DeepSpeed creates its own optimizer.
        if not trainer.is_deepspeed_enabled:
            trainer.create_optimizer()
    with wrap_option_errors(TypeError):
        get_scheduler(
            args.lr_scheduler_type,
            torch.optim.SGD([torch.zeros(1)], args.learning_rate or 1),
            args.get_warmup_steps(plan.total_step_count),
            plan.total_step_count,
            scheduler_specific_kwargs=args.lr_scheduler_kwargs,
        )
    if plan.learning_rate_scaling and trainer.optimizer:
        get_lr_scale = plan.learning_rate_scaling.build_scale_function(model)
        parameter_groups = build_parameter_groups(
            trainer.optimizer.param_groups, get_lr_scale, plan.scales_learning_rate
        )
        optimizer_class, optimizer_kwargs = trainer.get_optimizer_cls_and_kwargs(args, model)
        trainer.optimizer = optimizer_class(parameter_groups, **optimizer_kwargs)
    trainer.remove_callback(PrinterCallback)
    if "per_device_eval_batch_size" in run_options.argument_overrides:
        trainer.tagging_batch_size = args.eval_batch_size
    return trainer


def _disable_dropout(model: torch.nn.Module) -> None:
    module: Any
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0


def require_same_parameter_groups(trainer: SeqTagTrainer, checkpoint_path: Path | None) -> None:
    if not (
        checkpoint_path
        and trainer.optimizer
        and (stored_learning_rates := read_peak_learning_rates(checkpoint_path))
    ):
        return
    if len(stored_learning_rates) != len(trainer.optimizer.param_groups):
        raise make_resume_mismatch_error(checkpoint_path, f"with another {format_option('optim')}")


def train_and_save(
    trainer: SeqTagTrainer,
    checkpoint_path: Path | None,
    metadata_callback: RunMetadataCallback,
    console_callback: ConsoleProgressCallback,
) -> tuple[OutsideBiasFit | None, list[str]]:
    """Returns the tuned bias, if any, and the names of the saved files."""
    interrupt_callback = SaveOnInterruptCallback()
    for callback in (metadata_callback, console_callback, interrupt_callback):
        trainer.add_callback(callback)
    is_main_process = trainer.is_world_process_zero()
    try:
        with (
            closing(console_callback),
            interrupt_callback.defer_sigint(is_main_process),
            wrap_save_errors(Path(trainer.args.output_dir), lambda: metadata_callback.is_saving),
        ):
            with trainer.model.register_load_state_dict_post_hook(_ignore_missing_tied_weights):
                trainer.train(resume_from_checkpoint=checkpoint_path and str(checkpoint_path))
            outside_bias_fit = _tune_outside_bias(trainer)
            return outside_bias_fit, _save_final_model(trainer)
    except TrainingInterrupted as interruption:
        hint = f"To resume, repeat the run with {format_option('resume', True)}."
        raise TrainingInterrupted(f"{interruption} {hint}" if is_main_process else "") from None


def _ignore_missing_tied_weights(model: torch.nn.Module, incompatible_keys: Any) -> None:
    """A tied weight is saved under one of its names, so Trainer need not warn of the others."""
    weight_by_name = dict(model.named_parameters(remove_duplicate=False))
    missing_keys = incompatible_keys.missing_keys
    loaded_weight_ids = {
        id(weight)
        for weight_name, weight in weight_by_name.items()
        if weight_name not in missing_keys
    }
    missing_keys[:] = [
        weight_name
        for weight_name in missing_keys
        if id(weight_by_name.get(weight_name)) not in loaded_weight_ids
    ]


def _tune_outside_bias(trainer: SeqTagTrainer) -> OutsideBiasFit | None:
    outside_bias_fit = trainer.tune_outside_bias()
    if outside_bias_fit and trainer.is_world_process_zero():
        change_description = outside_bias_fit.describe_change()
        print_status(
            f"The bias of O is {change_description}, "
            f"which gives validation F1 {100 * outside_bias_fit.f1:.2f}."
        )
    return outside_bias_fit


def _save_final_model(trainer: SeqTagTrainer) -> list[str]:
    """Returns the names of the files that this process wrote."""
    if not trainer.args.should_save:
        trainer.save_model()
        return []
    directory = Path(trainer.args.output_dir)
    old_mtime_by_file = _read_modification_times(directory)
    trainer.save_model()
    # Nothing reads this pickle, and it contains local paths.
    (directory / TRAINING_ARGS_NAME).unlink(missing_ok=True)
    new_mtime_by_file = _read_modification_times(directory)
    return [
        file_name
        for file_name, mtime in new_mtime_by_file.items()
        if mtime != old_mtime_by_file.get(file_name)
    ]


def _read_modification_times(directory: Path) -> dict[str, int]:
    file_paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.stat().st_mtime_ns for path in file_paths}


@contextmanager
def wrap_save_errors(
    directory: Path, is_saving: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Report a failed write as a `FileError`. Any other exception keeps its traceback."""
    try:
        yield
    except Exception as error:
        # On a full disk, torch raises `RuntimeError` and tokenizers a bare `Exception`.
        is_write_error = isinstance(error, OSError | SafetensorError)
        if not (is_saving() and (is_write_error or type(error) in (RuntimeError, Exception))):
            raise
        raise FileError(
            directory,
            None,
            f"saving failed ({' '.join(str(error).split())}); if the disk is full, free some "
            f"space and pass {format_option('resume', True)} to resume from the last complete "
            "checkpoint",
        ) from error
