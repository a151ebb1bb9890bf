"""The output directory of a training run: locking it, and finding a checkpoint to resume from."""

import json
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import torch
import xxhash
from accelerate.utils import broadcast_object_list
from safetensors import SafetensorError, safe_open
from transformers import TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

from ..core.word_splitting import WordStyle
from ..errors import FileError, SeqTagError, format_option, wrap_errors
from ..files import atomic
from ..hub.cards import CARD_FILE_NAME, HUB_METADATA_TAG
from ..models.loading import SETTINGS_FILE
from ..tokenization.transform import SeqTagTransform

_MANIFEST_FILE = "seqtag_run.json"
_IS_TEMPORARY_KEY = "temporary"
LOCK_FILE_NAME = ".seqtag-train.lock"
_CHECKPOINT_NAME_PATTERN = re.compile(r"checkpoint-(\d+)")
_MODEL_FILE_GLOBS = ("*config.json", "tokenizer*", SETTINGS_FILE, "*.safetensors", "*.bin")
_MISMATCH_DESCRIPTION_BY_KEY = {
    "corpus": "on other sentences or tags",
    "settings": "with other types, prompt or spacing",
}


@dataclass(frozen=True)
class RunManifest:
    """Stored in each checkpoint, so that only the same run resumes from it."""

    run_identity: dict[str, Any]
    """The options and digests that must be equal to resume."""
    is_temporary: bool
    """Whether the checkpoint is deleted when the run finishes."""

    @classmethod
    def read_from_checkpoint(cls, checkpoint_path: Path) -> "RunManifest":
        hint = f"to fine-tune its weights, pass it as {format_option('model_name_or_path')}"
        with wrap_errors(checkpoint_path, f"has no valid {_MANIFEST_FILE}", hint=hint):
            run_identity = {**json.loads((checkpoint_path / _MANIFEST_FILE).read_bytes())}
        is_temporary = bool(run_identity.pop(_IS_TEMPORARY_KEY, False))
        return cls(run_identity, is_temporary)

    def write_to_checkpoint(self, checkpoint_path: Path) -> None:
        manifest_dict = {**self.run_identity, _IS_TEMPORARY_KEY: self.is_temporary}
        (checkpoint_path / _MANIFEST_FILE).write_text(
            json.dumps(manifest_dict, indent=2) + "\n", "utf-8"
        )


def resolve_run_manifest(
    run_identity: dict[str, Any], checkpoint_path: Path | None, keeps_checkpoints: bool
) -> RunManifest:
    """Raises `FileError` if `checkpoint_path` was saved by a run with another identity."""
    if checkpoint_path is None:
        return RunManifest(run_identity, not keeps_checkpoints)
    stored_manifest = RunManifest.read_from_checkpoint(checkpoint_path)
    for identity_key, current_value in run_identity.items():
        if stored_manifest.run_identity.get(identity_key, current_value) != current_value:
            raise make_resume_mismatch_error(
                checkpoint_path,
                _describe_mismatch(identity_key, stored_manifest.run_identity[identity_key]),
            )
    return RunManifest(run_identity, stored_manifest.is_temporary and not keeps_checkpoints)


def make_resume_mismatch_error(checkpoint_path: Path, mismatch_description: str) -> FileError:
    hint = f"repeat that run's options, or choose another {format_option('output_directory')}"
    return FileError(checkpoint_path, None, f"was trained {mismatch_description}; {hint}")


def _describe_mismatch(identity_key: str, stored_value: Any) -> str:
    if identity_key == "model":
        return f"from another {format_option('model_name_or_path')}"
    if identity_key == "global_batch_size":
        return (
            f"with a batch size of {stored_value}, the product of "
            f"{format_option('per_device_train_batch_size')}, "
            f"{format_option('gradient_accumulation_steps')} and the number of devices"
        )
    if identity_key in _MISMATCH_DESCRIPTION_BY_KEY:
        return _MISMATCH_DESCRIPTION_BY_KEY[identity_key]
    was_set = stored_value or identity_key == "holdout"
    return (
        f"with {format_option(identity_key, stored_value)}"
        if was_set
        else f"without {format_option(identity_key)}"
    )


def compute_weights_digest(model: Any) -> str:
    """Hash the raw bytes of the weights, in any dtype, except the head's, which may be random."""
    hasher = xxhash.xxh3_128()
    for parameter in model.base_model.parameters():
        hasher.update(parameter.data.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return hasher.hexdigest()


def compute_run_identity(
    splits: Iterable[datasets.Dataset],
    transform: SeqTagTransform,
    weights_digest: str,
    uses_lora: bool,
    holdout_fraction: float,
) -> dict[str, Any]:
    corpus_hasher = xxhash.xxh3_128()
    for split_dataset in splits:
        hashed_columns = [
            column_name
            for column_name in ("tokens", "ner_tags", "inner_tags")
            if column_name in split_dataset.column_names
        ]
        for batch in split_dataset.select_columns(hashed_columns).iter(1000):
            corpus_hasher.update(json.dumps([batch[name] for name in hashed_columns]).encode())
    # The corpus digest already covers the words, so the word style is replaced with a constant.
    placeholder_word_style = WordStyle(splitter_version=1)
    settings = replace(
        transform.settings, spacing=transform.spacing, word_style=placeholder_word_style
    )
    return {
        "lora": uses_lora,
        **transform.stored_options,
        "model": weights_digest,
        "holdout": holdout_fraction,
        "settings": json.loads(settings.to_json()),
        "corpus": corpus_hasher.hexdigest(),
    }


def read_peak_learning_rates(checkpoint_path: Path | None) -> list[float] | None:
    """The peak learning rate of each parameter group, if the checkpoint stores them."""
    if checkpoint_path is None or not (checkpoint_path / SCHEDULER_NAME).exists():
        return None
    return torch.load(checkpoint_path / SCHEDULER_NAME, "cpu", weights_only=True).get("base_lrs")


def read_planned_step_count(checkpoint_path: Path) -> int:
    """The length of the run that saved the checkpoint."""
    return _read_trainer_state(checkpoint_path)["max_steps"]


def _read_trainer_state(checkpoint_path: Path) -> dict[str, Any]:
    return json.loads((checkpoint_path / TRAINER_STATE_NAME).read_bytes())


@contextmanager
def acquire_output_directory(args: TrainingArguments, resume: bool) -> Iterator[Path | None]:
    """Lock `args.output_dir` for this run, and yield the checkpoint to resume from, if any."""
    with ExitStack() as exit_stack:
        checkpoint_or_error: Path | SeqTagError | None = None
        # The main process decides for all, before any of them writes.
        if args.process_index == 0:
            output_directory = Path(args.output_dir)
            try:
                with wrap_errors(output_directory, "cannot be written to", OSError):
                    exit_stack.enter_context(lock_directory(output_directory))
                    checkpoint_or_error = _find_checkpoint_to_resume(
                        output_directory, resume, args.resume_from_checkpoint
                    )
                    if checkpoint_or_error is None:
                        _require_no_user_readme(output_directory)
            except SeqTagError as error:
                checkpoint_or_error = error
        [checkpoint_or_error] = broadcast_object_list([checkpoint_or_error])
        if isinstance(checkpoint_or_error, SeqTagError):
            raise checkpoint_or_error
        yield checkpoint_or_error


def remove_temporary_checkpoints(directory: Path) -> None:
    for checkpoint_path in _list_checkpoints(directory):
        # A checkpoint without a manifest belongs to another program.
        with suppress(FileError):
            if RunManifest.read_from_checkpoint(checkpoint_path).is_temporary:
                shutil.rmtree(checkpoint_path)


def lock_directory(directory: Path) -> AbstractContextManager[None]:
    return atomic.lock_directory(directory, LOCK_FILE_NAME, "output_directory")


def _list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoint directories, sorted by descending step."""
    match_path_pairs = (
        (_CHECKPOINT_NAME_PATTERN.fullmatch(path.name), path) for path in directory.iterdir()
    )
    paths_by_step = {
        int(name_match[1]): path for name_match, path in match_path_pairs if name_match
    }
    return [paths_by_step[step] for step in sorted(paths_by_step, reverse=True)]


def _find_checkpoint_to_resume(
    output_directory: Path, resume: bool, explicit_checkpoint_path: str | None
) -> Path | None:
    """Raises `FileError` if the run would overwrite files that it does not resume from."""
    if explicit_checkpoint_path:
        checkpoint_path = Path(explicit_checkpoint_path)
        if not _is_checkpoint_complete(checkpoint_path):
            raise FileError(checkpoint_path, None, "is not a complete checkpoint; choose another")
        if checkpoint_path.resolve().parent != output_directory.resolve():
            _require_empty_directory(output_directory, hint_mentions_resume=False)
        return checkpoint_path
    checkpoints = _list_checkpoints(output_directory)
    if not resume:
        _require_empty_directory(output_directory, hint_mentions_resume=bool(checkpoints))
        return None
    latest_checkpoint = next(filter(_is_checkpoint_complete, checkpoints), None)
    if latest_checkpoint is None and any(
        any(output_directory.glob(file_glob)) for file_glob in _MODEL_FILE_GLOBS
    ):
        raise FileError(
            output_directory,
            None,
            f"contains a finished model and no checkpoint to resume from; to fine-tune it, pass "
            f"{format_option('model_name_or_path', output_directory)} with another "
            f"{format_option('output_directory')}. A run with "
            f"{format_option('keep_checkpoints', True)} can be resumed after it has finished",
        )
    return latest_checkpoint


def _require_empty_directory(directory: Path, hint_mentions_resume: bool) -> None:
    if any(path.name != LOCK_FILE_NAME for path in directory.iterdir()):
        hint = f"choose another {format_option('output_directory')}"
        if hint_mentions_resume:
            hint = (
                f"pass {format_option('resume', True)} to resume from its last checkpoint, "
                f"or {hint}"
            )
        raise FileError(directory, None, f"is not empty; {hint}")


def _require_no_user_readme(directory: Path) -> None:
    readme_path = directory / CARD_FILE_NAME
    if readme_path.exists() and f"- {HUB_METADATA_TAG}".encode() not in readme_path.read_bytes():
        hint = f"choose another {format_option('output_directory')}"
        raise FileError(
            directory, None, f"has a {CARD_FILE_NAME} that the card would replace; {hint}"
        )


def require_remaining_steps(
    checkpoint_path: Path, args: TrainingArguments, total_step_count: int, steps_per_epoch: int
) -> None:
    """Raises `FileError` if the checkpoint is past the run's end, or would be trained past it."""
    global_step = _read_trainer_state(checkpoint_path)["global_step"]
    directory = Path(args.output_dir)
    # Trainer skips only whole epochs. Within one, it takes a step before it checks the length.
    would_overwrite_finished_model = (
        global_step == total_step_count
        and (args.max_steps > 0 or total_step_count % steps_per_epoch)
        and (directory / SETTINGS_FILE).exists()
    )
    length_option = format_option("max_steps" if args.max_steps > 0 else "num_train_epochs")
    if global_step > total_step_count:
        reason = f"is at step {global_step}, and this run has only {total_step_count} steps"
        raise FileError(checkpoint_path, None, f"{reason}; increase {length_option}")
    if would_overwrite_finished_model:
        hint = f"increase {length_option} to train longer"
        raise FileError(directory, None, f"has finished after step {global_step}; {hint}")


def _is_checkpoint_complete(checkpoint_path: Path) -> bool:
    """Trainer writes its state last, but a power failure can still truncate the earlier files."""
    try:
        _read_trainer_state(checkpoint_path)
        for weights_path in checkpoint_path.glob("*.safetensors"):
            safe_open(weights_path, "pt")
    except (OSError, ValueError, SafetensorError):
        return False
    return all(
        map(zipfile.is_zipfile, [*checkpoint_path.glob("*.pt"), *checkpoint_path.glob("*.pth")])
    )
