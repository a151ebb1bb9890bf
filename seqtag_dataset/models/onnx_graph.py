"""Exporting a token classifier to ONNX, caching its int8 graph, and running it."""

import importlib.util
import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import xxhash
from filelock import FileLock
from huggingface_hub import constants
from transformers import PreTrainedModel

from ..errors import DependencyError, ModelError, wrap_errors
from ..files.atomic import create_directory_atomically
from .dtypes import has_vnni_instructions
from .inference_mode import temporarily_set_eval_mode

ONNX_GRAPH_FILE = "model.onnx"
_CHECKSUM_FILE = "checksum.xxh128"
_CONVERTER_PACKAGES = ("seqtag-dataset", "torch", "transformers", "onnxruntime", "onnxscript")


def require_onnx(feature_description: str) -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise DependencyError(
            f"{feature_description} needs ONNX Runtime: pip install 'seqtag-dataset[onnx]'"
        )


class OnnxClassifier:
    def __init__(self, graph_path: Path) -> None:
        import onnxruntime

        session_options = onnxruntime.SessionOptions()
        session_options.intra_op_num_threads = torch.get_num_threads()
        session_options.log_severity_level = 4
        self._graph_path = graph_path
        self._session = onnxruntime.InferenceSession(
            graph_path, session_options, ["CPUExecutionProvider"]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._graph_path,)

    def __call__(self, input_ids: np.ndarray, attention_mask: np.ndarray) -> np.ndarray:
        return self._session.run(None, {"input_ids": input_ids, "attention_mask": attention_mask})[
            0
        ]


class _LogitsOnlyModule(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


@contextmanager
def _wrap_conversion_errors(model: PreTrainedModel) -> Iterator[None]:
    """Silence the converters' logs, and reduce their errors to one line."""
    previous_log_disable_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except OSError:
        raise
    except Exception as error:
        cause_first_line = str(error.__cause__ or error).strip().partition("\n")[0]
        model_type = model.config.model_type
        raise ModelError(
            f"this {model_type} model cannot be converted to ONNX: {cause_first_line}"
        ) from error
    finally:
        logging.disable(previous_log_disable_level)


def export_onnx_graph(model: PreTrainedModel, graph_path: Path) -> None:
    """`model` is in float32 on the CPU. Weights beyond 2 GB go into a file beside the graph."""
    dummy_input_ids = torch.arange(14).view(2, 7) % model.config.vocab_size
    dummy_attention_mask = (torch.arange(14) < 12).view(2, 7).long()
    dynamic_axes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    # The exporter decomposes fused attention into redundant operations.
    original_attn_implementation = model.config._attn_implementation
    with _wrap_conversion_errors(model), temporarily_set_eval_mode(model):
        model.set_attn_implementation("eager")
        try:
            onnx_program = torch.onnx.export(
                _LogitsOnlyModule(model),
                (dummy_input_ids, dummy_attention_mask),
                input_names=["input_ids", "attention_mask"],
                output_names=["logits"],
                dynamic_shapes=(dynamic_axes, dynamic_axes),
                dynamo=True,
                verbose=False,
            )
        finally:
            model.set_attn_implementation(original_attn_implementation)
        assert onnx_program is not None
        # These hold stack traces, with the paths of this installation.
        for node in onnx_program.model.graph:
            node.metadata_props.clear()
        onnx_program.save(graph_path)


def write_int8_graph(model: PreTrainedModel, graph_path: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with TemporaryDirectory(dir=graph_path.parent) as temporary_directory:
        export_onnx_graph(model, Path(temporary_directory) / ONNX_GRAPH_FILE)
        onnx_model = onnx.load(Path(temporary_directory) / ONNX_GRAPH_FILE)
    # The quantizer infers shapes again, and fails on the exporter's annotations.
    del onnx_model.graph.value_info[:]
    *_, head_node_name = (node.name for node in onnx_model.graph.node if node.op_type == "MatMul")
    with _wrap_conversion_errors(model):
        quantize_dynamic(
            onnx_model,
            graph_path,
            op_types_to_quantize=["MatMul"],
            nodes_to_exclude=[head_node_name],
            per_channel=True,
            reduce_range=not has_vnni_instructions(),
            use_external_data_format=True,
        )


def load_int8_classifier(model: PreTrainedModel) -> OnnxClassifier:
    """Load the model's int8 graph from the cache. A missing or corrupt entry is rebuilt."""
    cache_directory = Path(constants.HF_ASSETS_CACHE) / "seqtag-dataset" / "int8"
    cache_entry_directory = cache_directory / _compute_cache_key(model)
    hint = "set HF_ASSETS_CACHE to another directory"
    with wrap_errors(cache_directory, "cannot be written", OSError, hint=hint):
        # The graphs hold the weights, which may be private.
        cache_directory.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(cache_entry_directory.with_suffix(".lock")):
            with suppress(OSError):
                if (cache_entry_directory / _CHECKSUM_FILE).read_bytes() == _compute_checksum(
                    cache_entry_directory
                ):
                    return OnnxClassifier(cache_entry_directory / ONNX_GRAPH_FILE)
            shutil.rmtree(cache_entry_directory, ignore_errors=True)
            with create_directory_atomically(cache_entry_directory) as staging_directory:
                staging_directory.chmod(0o700)
                write_int8_graph(model, staging_directory / ONNX_GRAPH_FILE)
                (staging_directory / _CHECKSUM_FILE).write_bytes(
                    _compute_checksum(staging_directory)
                )
            return OnnxClassifier(cache_entry_directory / ONNX_GRAPH_FILE)


def _compute_cache_key(model: PreTrainedModel) -> str:
    versions_and_cpu_support = [*map(version, _CONVERTER_PACKAGES), has_vnni_instructions()]
    hasher = xxhash.xxh3_128(f"{versions_and_cpu_support}{model.config.to_json_string()}".encode())
    for name, weight in model.state_dict().items():
        hasher.update(name.encode())
        hasher.update(weight.contiguous().numpy().data)
    return hasher.hexdigest()


def _compute_checksum(cache_entry_directory: Path) -> bytes:
    """Hash the graph and its external weights."""
    hasher = xxhash.xxh3_128()
    for path in sorted(
        set(cache_entry_directory.iterdir()) - {cache_entry_directory / _CHECKSUM_FILE}
    ):
        with path.open("rb") as file:
            for chunk in iter(partial(file.read, 1 << 20), b""):
                hasher.update(chunk)
    return hasher.hexdigest().encode()
