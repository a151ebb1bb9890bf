"""Exporting a token classifier to ONNX."""

import json
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel

from ..core.tasks import CLASSIFICATION_TASK
from ..errors import FileError, ModelError, wrap_errors
from ..files.atomic import create_directory_atomically, require_empty_directory
from ..files.discovery import PathLike
from ..models.inference_mode import get_input_device, isolate_inference
from ..models.onnx_graph import ONNX_GRAPH_FILE, OnnxClassifier, export_onnx_graph, require_onnx
from .batching import SentenceGroupEncoder
from .classification import TokenClassificationPredictor
from .serialization import is_untrained_generative_model, load_tagger_components
from .verification import compute_relative_error

_MAX_RELATIVE_LOGIT_ERROR = 0.01


def export_onnx(model: PathLike, folder: PathLike) -> None:
    """Export a token classifier to ONNX, so that it runs without torch.

    It writes `model.onnx`, `tokenizer.json` and `labels.json`, which
    [a short program](docs/inference-optimization.md#onnx-export) can run.

    Args:
        model: The classifier's directory or Hub name.
        folder: A new or empty directory.

    Raises:
        SeqTagError: The `onnx` extra is not installed, the directory is not empty, or the model is
            generative or gives other logits in ONNX.
    """
    require_onnx("exporting")
    output_directory = Path(folder).expanduser()
    if output_directory.is_file():
        raise FileError(folder, None, "is a file; name a new or empty directory")
    require_empty_directory(output_directory)
    generative_model_error = FileError(
        model, None, "is generative; only token classifiers are saved as ONNX"
    )
    if is_untrained_generative_model(model):
        raise generative_model_error
    torch_model, transform, inference_config = load_tagger_components(
        model, "cpu", "float32", None, None, None
    )
    if transform.task_spec is not CLASSIFICATION_TASK:
        raise generative_model_error
    if not transform.tokenizer.is_fast:
        raise FileError(model, None, "has a tokenizer that cannot be saved as tokenizer.json")
    predictor = TokenClassificationPredictor(torch_model, transform, inference_config)
    transitions = predictor.label_transitions
    labels_json_content = {
        "columns": predictor.tag_logit_columns,
        "types": transitions.type_names,
        "allowed": transitions.is_allowed.astype(int).tolist(),
        "layers": [
            {
                "types": level_transitions.type_id_by_label.tolist(),
                "continues": level_transitions.continues_span.astype(int).tolist(),
            }
            for level_transitions in transitions.nesting_levels
        ],
        "max_tokens": SentenceGroupEncoder(
            transform, predictor.max_positions
        ).length_limits.max_source_length,
    }
    with create_directory_atomically(output_directory) as staging_directory:
        export_onnx_graph(torch_model, staging_directory / ONNX_GRAPH_FILE)
        _verify_onnx_logits(torch_model, OnnxClassifier(staging_directory / ONNX_GRAPH_FILE))
        tokenizer = Tokenizer.from_str(transform.tokenizer.backend_tokenizer.to_str())
        tokenizer.no_padding()
        tokenizer.no_truncation()
        (staging_directory / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
        (staging_directory / "labels.json").write_text(
            json.dumps(labels_json_content) + "\n", encoding="utf-8"
        )


def _verify_onnx_logits(model: PreTrainedModel, onnx_classifier: OnnxClassifier) -> None:
    """Compare with torch on input shapes other than the one that was traced."""
    for row_count, sequence_length in ((1, 3), (3, 12)):
        input_ids = np.arange(row_count * sequence_length, dtype=np.int64).reshape(
            row_count, sequence_length
        )
        attention_mask = (
            np.arange(sequence_length) < sequence_length - np.arange(row_count)[:, None]
        )
        inputs = (input_ids % model.config.vocab_size, attention_mask.astype(np.int64))
        with isolate_inference(model), wrap_errors(model.name_or_path, "cannot be run as ONNX"):
            onnx_and_torch_logits = onnx_classifier(*inputs), _compute_token_logits(model, *inputs)
            relative_error = compute_relative_error(
                *(torch.from_numpy(logits[attention_mask]) for logits in onnx_and_torch_logits)
            )
        if not relative_error <= _MAX_RELATIVE_LOGIT_ERROR:
            raise ModelError(
                "ONNX export failed verification: "
                f"relative logit error {relative_error:.2g} exceeds "
                f"{_MAX_RELATIVE_LOGIT_ERROR} (model_type={model.config.model_type!r})"
            )


def _compute_token_logits(
    model: PreTrainedModel, input_id_array: np.ndarray, attention_mask_array: np.ndarray
) -> np.ndarray:
    """Return a token classifier's logits: (rows, tokens, labels)."""
    input_ids, attention_mask = (
        torch.from_numpy(input_array).to(get_input_device(model))
        for input_array in (input_id_array, attention_mask_array)
    )
    return model(input_ids=input_ids, attention_mask=attention_mask).logits.float().cpu().numpy()
