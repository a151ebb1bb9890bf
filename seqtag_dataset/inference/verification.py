"""A tagger's outputs for fixed sentences, to verify that loading or casting did not change it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..core.sentence import Sentence
from ..core.spans import Span
from ..core.tasks import CLASSIFICATION_TASK, SEQ2SEQ_TASK
from ..errors import format_option
from ..models.architectures import get_max_positions, unwrap_peft_model
from ..models.dtypes import uses_half_precision
from ..models.inference_mode import get_input_device, isolate_inference
from ..models.loading import compute_stored_weights_digest
from ..models.onnx_graph import OnnxClassifier
from ..tokenization.text_encoder import bytes_to_ids
from ..tokenization.transform import SeqTagTransform

# Stored reference outputs depend on these four constants.
_REFERENCE_WORDS = [
    "Ana",
    "O'Roe",
    "LEFT",
    "the",
    "café",
    "(",
    "中文",
    ")",
    "in",
    "1998",
    "for",
    "Oslo",
    ".",
]
_MAX_REFERENCE_TOKENS, _MAX_SAMPLED_POSITIONS, _MAX_SAMPLED_LOGIT_COLUMNS = 48, 16, 16

SAMPLE_SENTENCES = (
    "Yesterday Maria Lindqvist of Siemens flew from Berlin to New York with a French doctor .",
    "In March 2019 , John paid $ 40 to the Red Cross in London for aspirin against diabetes .",
)

# Tolerances of the relative logit error. Unrelated weights have an error above 1.
_FLOAT32_TOLERANCE = 0.02
# 8-bit kernels also round their inputs, differently on each device.
_INT8_TOLERANCE = 0.1
_HALF_PRECISION_TOLERANCE = 0.5
_MAX_LOGIT_ERROR_AFTER_CONVERSION = 0.2
"""For a model that was cast or quantized, against itself in float32."""


@dataclass(frozen=True)
class ReferenceOutputs:
    """The "probe" of `seqtag.json`. Each row of numbers is a string, to keep the file readable."""

    formatted_token_ids: list[str]
    formatted_logits: list[str]
    """Empty if the model could not be run when it was saved."""
    is_half_precision: bool
    base_digest: str | None = None
    """Identifies an adapter's base, as half-precision logits are too coarse to do so."""

    @classmethod
    def compute_from_model(cls, transform: SeqTagTransform, model: Any) -> "ReferenceOutputs":
        formatted_token_ids = _format_reference_token_ids(transform)
        if model is None:
            return cls(formatted_token_ids, [], False)
        base_digest = None
        try:
            if unwrap_peft_model(model) is not model and (
                base_name := model.active_peft_config.base_model_name_or_path
            ):
                base_digest = compute_stored_weights_digest(base_name)
            logits = _compute_subsampled_logits(transform, model)
        except Exception as error:  # The weights must be saved whatever happens here.
            warnings.warn(f"the weights will not be checked on loading: {error}", stacklevel=2)
            return cls(formatted_token_ids, [], False, base_digest)
        logit_rows = logits.tolist() if logits.isfinite().all() else []
        formatted_logits = [
            " ".join(f"{logit:.6g}" for logit in logit_row) for logit_row in logit_rows
        ]
        return cls(formatted_token_ids, formatted_logits, uses_half_precision(model), base_digest)

    @classmethod
    def from_dict(cls, stored_outputs: Mapping[str, Any]) -> "ReferenceOutputs":
        return cls(
            stored_outputs["ids"],
            stored_outputs["logits"],
            stored_outputs["half_precision"],
            stored_outputs.get("base_digest"),
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "ids": self.formatted_token_ids,
            "logits": self.formatted_logits,
            "half_precision": self.is_half_precision,
            **({"base_digest": self.base_digest} if self.base_digest else {}),
        }

    @property
    def has_float32_logits(self) -> bool:
        return bool(self.formatted_logits) and not self.is_half_precision

    def describe_token_id_mismatch(self, transform: SeqTagTransform) -> str | None:
        """Return a description of the mismatch, or `None` if there is none."""
        if _format_reference_token_ids(transform) == self.formatted_token_ids:
            return None
        return "its tokenizer or settings give other token ids than when it was saved"

    def describe_base_mismatch(self, base_name: str) -> str | None:
        """Return a description of the mismatch, or `None` if there is none."""
        digest = compute_stored_weights_digest(base_name) if self.base_digest else None
        if digest in (None, self.base_digest):
            return None
        return f"its base model {base_name} has other weights than when the adapter was saved"

    def describe_logit_mismatch(
        self, transform: SeqTagTransform, model: Any, is_requantized: bool = False
    ) -> str | None:
        """Return a description of the mismatch, or `None` if there is none.

        `is_requantized` means that the model is quantized otherwise than when it was saved.
        """
        if not self.formatted_logits:
            return None
        expected_logits = torch.tensor(
            [
                [float(logit_text) for logit_text in formatted_row.split()]
                for formatted_row in self.formatted_logits
            ]
        )
        logits, is_half_precision = (
            _compute_subsampled_logits(transform, model),
            uses_half_precision(model),
        )
        # An overflow is caused by the dtype, and tagging reports it.
        if is_half_precision and not logits.isfinite().all():
            return None
        is_8bit = getattr(model, "is_loaded_in_8bit", False)
        tolerance = _INT8_TOLERANCE if is_8bit else _FLOAT32_TOLERANCE
        if is_half_precision or self.is_half_precision or is_requantized:
            tolerance = _HALF_PRECISION_TOLERANCE
        if (
            logits.shape == expected_logits.shape
            and compute_relative_error(logits, expected_logits) <= tolerance
        ):
            return None
        hint = (
            f" (unless {format_option('dtype', 'float32')} loads it)" if is_half_precision else ""
        )
        if is_requantized:
            hint = f" (unless it loads without {format_option('quantization')})"
        return f"its weights or config give other logits than when it was saved{hint}"


def describe_logit_mismatch(
    compute_logits: Callable[[], torch.Tensor], expected_logits: torch.Tensor
) -> str | None:
    """Return a description of the mismatch, or `None` if there is none."""
    try:
        relative_error = compute_relative_error(compute_logits(), expected_logits)
    except Exception as error:  # ONNX Runtime's errors have no more specific base class.
        return f"the forward pass fails ({' '.join(str(error).split())})"
    if relative_error <= _MAX_LOGIT_ERROR_AFTER_CONVERSION:
        return None
    return f"relative logit error {relative_error:.2f} exceeds {_MAX_LOGIT_ERROR_AFTER_CONVERSION}"


def compute_relative_error(logits: torch.Tensor, expected_logits: torch.Tensor) -> float:
    """Return the relative L2 error of centered logits, as a row's mean does not affect its tag."""
    logits, expected_logits = (
        logit_matrix - logit_matrix.mean(1, keepdim=True)
        for logit_matrix in (logits, expected_logits)
    )
    return float((logits - expected_logits).norm() / expected_logits.norm().clamp(min=1e-3))


def _make_reference_sentence(transform: SeqTagTransform, prompt: str) -> Sentence:
    types = list(transform.settings.tag_name_by_type)
    spans = [Span(0, 2, types[0]), Span(11, 12, types[-1])] if types else []
    return Sentence(_REFERENCE_WORDS, spans, prompt)


def _format_reference_token_ids(transform: SeqTagTransform) -> list[str]:
    settings, example_encoder = transform.settings, transform.example_encoder
    prompts = [settings.render_prompt(prompt_config) for prompt_config in settings.prompt_configs]
    encoded_batch = example_encoder.encode_sentences(
        [_make_reference_sentence(transform, prompt) for prompt in prompts]
    )
    token_id_rows = [
        *map(bytes_to_ids, [*encoded_batch.source_ids, *encoded_batch.target_ids[:1]]),
        example_encoder.word_encoder.tag_token_ids,
    ]
    return [" ".join(map(str, token_id_row)) for token_id_row in token_id_rows if token_id_row]


def compute_sample_sentence_logits(
    transform: SeqTagTransform,
    model: Any,
    sentence_count: int | None = None,
    onnx_classifier: OnnxClassifier | None = None,
) -> torch.Tensor:
    """Return the logits of the first sample sentences, to compare two dtypes of one model."""
    sample_word_lists = [_REFERENCE_WORDS, *(text.split() for text in SAMPLE_SENTENCES)][
        :sentence_count
    ]
    return torch.cat(
        [
            _compute_subsampled_logits(transform, model, words, onnx_classifier)
            for words in sample_word_lists
        ]
    )


def _compute_subsampled_logits(
    transform: SeqTagTransform,
    model: Any,
    words: list[str] = _REFERENCE_WORDS,
    onnx_classifier: OnnxClassifier | None = None,
) -> torch.Tensor:
    """Return a (positions, columns) sample of the logits for one sentence."""
    encoded_batch = transform.example_encoder.encode_sentences(
        [_make_reference_sentence(transform, "")._replace(words=words)]
    )
    max_length = min(_MAX_REFERENCE_TOKENS, get_max_positions(model) or _MAX_REFERENCE_TOKENS)
    source_ids, target_ids = (
        bytes_to_ids(encoded_batch.source_ids[0]),
        bytes_to_ids(encoded_batch.target_ids[0])[:max_length],
    )
    values_by_input_name = {"input_ids": (source_ids + target_ids)[-max_length:]}
    if transform.task_spec is SEQ2SEQ_TASK:
        values_by_input_name = {"input_ids": source_ids[:max_length], "labels": target_ids}
    values_by_input_name["attention_mask"] = [1] * len(values_by_input_name["input_ids"])
    model_inputs = {
        input_name: torch.tensor([input_values], device=get_input_device(model))
        for input_name, input_values in values_by_input_name.items()
    }
    with isolate_inference(model):
        if onnx_classifier:
            batch_logits = torch.from_numpy(
                onnx_classifier(*(input_tensor.numpy() for input_tensor in model_inputs.values()))
            )
        else:
            # The class's method, as mixed-precision training wraps the instance's in autocast.
            batch_logits = type(model).forward(model, **model_inputs).logits
    logits = batch_logits[0].float().cpu()
    if transform.task_spec is CLASSIFICATION_TASK:
        sampled_column_indices = _sample_evenly(range(logits.shape[1]), _MAX_SAMPLED_LOGIT_COLUMNS)
    else:
        tag_token_ids, half_column_count = (
            transform.example_encoder.word_encoder.tag_token_ids,
            _MAX_SAMPLED_LOGIT_COLUMNS // 2,
        )
        sampled_column_indices = [
            *_sample_evenly(tag_token_ids, half_column_count),
            *_sample_evenly(target_ids, half_column_count),
        ]
    return logits[_sample_evenly(range(len(logits)), _MAX_SAMPLED_POSITIONS)][
        :, sampled_column_indices
    ]


def _sample_evenly(items: Sequence[int], sample_count: int) -> list[int]:
    sample_count = min(sample_count, len(items))
    return [
        items[sample_index * len(items) // sample_count] for sample_index in range(sample_count)
    ]
