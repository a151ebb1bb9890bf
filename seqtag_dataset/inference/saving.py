"""Saving taggers and their settings."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ..errors import (
    FileError,
    ModelError,
    wrap_errors,
)
from ..files.discovery import PathLike
from ..models.architectures import (
    restore_ignored_weights_and_pad_id,
    unwrap_peft_model,
)
from ..models.loading import (
    SETTINGS_FILE,
    find_model_file,
    get_bitsandbytes_config,
    reject_offloaded_weights,
)
from ..models.lora import (
    copy_with_merged_adapter,
    patch_adapter_saving,
    resolve_base_model_path,
    save_added_token_embeddings,
)
from ..models.quantization import Int8Linear
from ..tokenization.transform import SeqTagTransform
from .calibration import CALIBRATION_KEY, Calibration
from .serialization import InferenceConfig, TaggerComponents
from .task_handlers import HANDLER_BY_TASK
from .verification import ReferenceOutputs


def save_tagger(
    components: TaggerComponents,
    source_name_or_path: str | None,
    directory: Path,
    merge_adapter: bool,
) -> None:
    """`source_name_or_path` is where the tagger was loaded from, if it was."""
    model, transform, inference_config = components
    _check_savable(model, inference_config)
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper.
    _check_output_directory(directory)
    is_adapter = unwrap_peft_model(model) is not model
    if is_adapter:
        reject_offloaded_weights(model, "an adapter")
    if is_adapter and not merge_adapter:
        _check_adapter_reloadable(model)
    elif is_adapter:
        reference_outputs = ReferenceOutputs.compute_from_model(transform, model)
        model = copy_with_merged_adapter(model)
        if reference_outputs.describe_logit_mismatch(transform, model):
            raise ModelError("merging this adapter changes its logits; omit merge_adapter")
    from ..data.training_record import HELD_OUT_FILE_NAME

    with wrap_errors(directory, "cannot be written"):
        directory.mkdir(parents=True, exist_ok=True)
        # A failed write then leaves no incomplete tagger, and the directory can be used again.
        with TemporaryDirectory(prefix=".partial-", dir=directory) as staging_directory:
            _write_tagger(TaggerComponents(model, transform, inference_config), staging_directory)
            if source_name_or_path and (
                held_out_record_path := find_model_file(source_name_or_path, HELD_OUT_FILE_NAME)
            ):
                shutil.copyfile(held_out_record_path, Path(staging_directory, HELD_OUT_FILE_NAME))
            for staged_path in list(Path(staging_directory).iterdir()):
                staged_path.replace(directory / staged_path.name)


def _check_savable(model: Any, inference_config: InferenceConfig) -> None:
    if model is None:
        raise ModelError("this tagger has no torch model to save")
    if inference_config.few_shot_examples:
        raise ModelError("few-shot examples cannot be saved; pass examples to from_pretrained")
    if any(isinstance(module, Int8Linear) for module in model.modules()):
        raise ModelError("int8 weights cannot be saved; load the tagger with dtype='float32'")
    if stored_dtype := inference_config.rounded_from_dtype:
        stored_name, loaded_name = map(_format_dtype, (stored_dtype, model.dtype))
        raise ModelError(
            f"loading rounded the weights from {stored_name} to {loaded_name}; to save them, "
            f"load the tagger with dtype={stored_name!r}"
        )


def _format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _check_adapter_reloadable(model: Any) -> None:
    if model.active_peft_config.is_prompt_learning:
        raise ModelError("a prompt-learning adapter cannot be saved as a tagger; use LoRA")
    if len(model.peft_config) > 1:
        raise ModelError(
            f"a tagger has one adapter, but the model has {sorted(model.peft_config)}; call "
            "delete_adapter for the others, or pass merge_adapter=True"
        )
    if not model.active_peft_config.base_model_name_or_path:
        raise ModelError("the adapter's base model was never saved; pass merge_adapter=True")


def _check_output_directory(directory: Path) -> None:
    """An existing file could be overwritten, or be loaded together with the new files."""
    # This module imports peft, which loading a tagger does not need.
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

    for path in sorted(directory.glob("[!.]*")):
        is_trainer_output = path.name == "runs" or path.match(f"{PREFIX_CHECKPOINT_DIR}-*")
        if not (is_trainer_output and path.is_dir()):
            reason = f"holds {path.name} already; choose a new or empty output_directory"
            raise FileError(directory, None, reason)


def _write_tagger(components: TaggerComponents, directory: str) -> None:
    model, transform, inference_config = components
    task_handler = HANDLER_BY_TASK[transform.task_spec]
    task_handler.prepare_for_saving(model, transform)
    if task_handler.saves_settings_for_external_model or not inference_config.is_external_model:
        save_settings(transform, directory, model, inference_config.calibration)
    with patch_adapter_saving(model):
        model.save_pretrained(directory)
    transform.tokenizer.save_pretrained(directory)


def save_settings(
    transform: SeqTagTransform,
    directory: PathLike,
    model: Any = None,
    calibration: Calibration | None = None,
) -> None:
    """Write `seqtag.json` and any embedding rows. Call it before saving the weights.

    `model` is `None` if it is sharded. The reference outputs then hold only token ids.
    """
    settings = replace(transform.settings, spacing=transform.spacing)
    stored_settings = {**settings.to_dict(), "transform": transform.stored_options}
    Path(directory).mkdir(parents=True, exist_ok=True)
    if model is not None:
        restore_ignored_weights_and_pad_id(model)
        if (base_model := unwrap_peft_model(model)) is not model:
            stored_settings["base_class"] = type(base_model).__name__
            stored_settings["base_dtype"] = _format_dtype(base_model.dtype)
            if quantization_config := get_bitsandbytes_config(base_model.config):
                stored_settings["base_quantization"] = quantization_config
            resolve_base_model_path(model)
            save_added_token_embeddings(model, transform, directory)
    stored_settings["probe"] = ReferenceOutputs.compute_from_model(transform, model).to_dict()
    if calibration:
        stored_settings[CALIBRATION_KEY] = calibration.to_dict()
    Path(directory, SETTINGS_FILE).write_text(
        json.dumps(stored_settings, indent=2) + "\n", encoding="utf-8"
    )
