"""The trainer callbacks of a training run."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import reduce
from tqdm.auto import tqdm
from transformers import TrainerCallback

from ..data.training_record import TrainingDataRecord
from .checkpoints import RunManifest
from .plan import TrainingPlan
from .trainer import BeforeSaveCallback

_MAX_EVALUATIONS_WITHOUT_IMPROVEMENT = 3


class TrainingInterrupted(KeyboardInterrupt):
    """Its message says what was saved and how to resume. It is empty outside the main process."""


class EarlyStoppingCallback(TrainerCallback):
    """Stops when neither validation F1 nor validation loss improves.

    F1 alone is not enough, as it can stay at 0 for several epochs on a small corpus. The only
    state is `log_history`, which checkpoints store, so a resumed run stops at the same step.
    """

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        evaluation_logs = [log_entry for log_entry in state.log_history if "eval_f1" in log_entry]
        if (
            state.global_step < state.max_steps
            and _has_plateaued([log_entry["eval_f1"] for log_entry in evaluation_logs])
            and _has_plateaued([-log_entry["eval_loss"] for log_entry in evaluation_logs])
        ):
            control.should_training_stop = True


def _has_plateaued(metric_values: Sequence[float]) -> bool:
    recent_evaluation_count = _MAX_EVALUATIONS_WITHOUT_IMPROVEMENT
    return len(metric_values) > recent_evaluation_count and max(
        metric_values[-recent_evaluation_count:]
    ) <= max(metric_values[:-recent_evaluation_count])


class SaveOnInterruptCallback(TrainerCallback):
    """Defers the first SIGINT to the end of the step, saves a checkpoint, and then raises."""

    def __init__(self) -> None:
        self._has_received_sigint = False
        self._raises_after_save = False

    @contextmanager
    def defer_sigint(self, is_main_process: bool) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # DataLoader workers inherit the handler, and must not print.
        installing_process_id = os.getpid()

        def record_signal(*_: object) -> None:
            self._has_received_sigint = True
            signal.signal(signal.SIGINT, previous_handler)
            if is_main_process and os.getpid() == installing_process_id:
                os.write(2, b"\nFinishing this step to save it. Ctrl-C again stops at once.\n")

        previous_handler = signal.signal(signal.SIGINT, record_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous_handler)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A run that resumed from an epoch's last step would skip that epoch's evaluation.
        if state.epoch % 1:
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_interrupted = self._has_received_sigint
        if args.world_size > 1:
            interrupt_flag = torch.tensor(float(is_interrupted), device=args.device)
            is_interrupted = bool(reduce(interrupt_flag, "sum"))
        if is_interrupted and not control.should_training_stop:
            self._raises_after_save = control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._raises_after_save:
            raise TrainingInterrupted(
                f"Stopped, and saved step {state.global_step} of {state.max_steps}."
            )


class RunMetadataCallback(BeforeSaveCallback):
    """Writes the training record beside every saved model, and the manifest in every checkpoint."""

    def __init__(self, manifest: RunManifest, training_data_record: TrainingDataRecord) -> None:
        self._manifest, self._training_data_record = manifest, training_data_record
        self.is_saving = False
        """Whether a save has started and not finished."""

    def before_save(self, args: Any, directory: Path, is_checkpoint: bool) -> None:
        self.is_saving = True
        if args.should_save:
            directory.mkdir(parents=True, exist_ok=True)
            self._training_data_record.write_to_directory(directory)
            if is_checkpoint:
                self._manifest.write_to_checkpoint(directory)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.is_saving = False


class ConsoleProgressCallback(TrainerCallback):
    """Prints the plan, one progress bar, and a line for each evaluation, on standard error.

    If that is not a terminal, a line for each logging step replaces the bar.
    """

    def __init__(self, plan: TrainingPlan, holdout_notice: str) -> None:
        self._plan, self._holdout_notice = plan, holdout_notice
        self._progress_bar: Any = None
        """`None` outside the main process."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        lines = [
            f"{heading:<10} {setting_description}"
            for heading, setting_description in self._plan.describe_settings().items()
        ]
        for notice in filter(None, (self._holdout_notice, self._plan.pseudo_label_notice)):
            lines += ["", notice]
        if state.global_step:
            lines += ["", f"Resuming from step {state.global_step:,}."]
        print_status("\n".join([*lines, ""]))
        self._progress_bar = tqdm(
            desc="Training",
            total=state.max_steps,
            initial=state.global_step,
            unit="step",
            smoothing=0.02,
            dynamic_ncols=True,
            leave=False,
            disable=None if self._plan.shows_progress_bar else True,
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._progress_bar is not None:
            self._progress_bar.set_description("Training", refresh=False)
            self._progress_bar.update()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._progress_bar is not None:
            self._progress_bar.set_description("Evaluating")

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._progress_bar is None:
            return
        logged_metrics = kwargs["logs"]
        epoch_and_step_prefix = f"Epoch {round(state.epoch or 0, 2):g}, step {state.global_step:,}"
        if "eval_f1" in logged_metrics:
            precision, recall, f1 = (
                100 * logged_metrics[f"eval_{metric_name}"]
                for metric_name in ("precision", "recall", "f1")
            )
            print_status(
                f"{epoch_and_step_prefix}: validation F1 {f1:.2f} (P {precision:.2f}, "
                f"R {recall:.2f}), loss {logged_metrics['eval_loss']:.3g}"
            )
        elif "loss" in logged_metrics and self._progress_bar.disable:
            print_status(
                f"{epoch_and_step_prefix} of {state.max_steps:,}: "
                f"training loss {logged_metrics['loss']:.3g}"
            )
        elif "loss" in logged_metrics:
            self._progress_bar.set_postfix_str(f"loss {logged_metrics['loss']:.3g}")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.close()
        if not state.is_world_process_zero:
            return
        if state.global_step < state.max_steps:
            unimproved_evaluation_count = _MAX_EVALUATIONS_WITHOUT_IMPROVEMENT
            print_status(
                "Stopped early, "
                f"after {unimproved_evaluation_count} evaluations without improvement."
            )
        print_status(f"Kept the model of {describe_selected_step(args, state)}.")

    def close(self) -> None:
        if self._progress_bar is not None:
            self._progress_bar.close()


def describe_selected_step(args: Any, state: Any) -> str:
    """The step whose weights the model has after training, and the reason."""
    if not (args.load_best_model_at_end and state.best_model_checkpoint):
        return f"step {state.global_step:,}, the last"
    metric_display_name = (
        args.metric_for_best_model.removeprefix("eval_").replace("f1", "F1").replace("_", " ")
    )
    best_step = int(state.best_model_checkpoint.rpartition("-")[2])
    return f"step {best_step:,}, which had the best validation {metric_display_name}"


def print_status(message: str) -> None:
    """Print on standard error, above any progress bar."""
    tqdm.write(message, file=sys.stderr)
