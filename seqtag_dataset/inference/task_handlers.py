"""What differs between tasks when a model is loaded, quantized or saved."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..core.tasks import CAUSAL_TASK, CLASSIFICATION_TASK, SEQ2SEQ_TASK, TaskSpec
from ..errors import FileError, ModelError, OptionError, format_option
from ..files.discovery import PathLike
from ..models.architectures import (
    get_label_names,
    get_max_positions,
    is_token_classifier,
    parse_label_tags,
)
from ..models.dtypes import upcast_classifier_head
from ..models.inference_mode import get_decoder_start_token_id
from ..models.loading import SETTINGS_FILE
from ..models.onnx_graph import OnnxClassifier, load_int8_classifier, require_onnx
from ..models.quantization import has_int8_kernels, quantize_linear_layers
from ..tokenization.generative import GenerativeExampleEncoder
from ..tokenization.text_encoder import bytes_to_ids
from ..tokenization.transform import SeqTagTransform
from .verification import compute_sample_sentence_logits, describe_logit_mismatch

_TRANSFORMERS_DEFAULT_MAX_LENGTH = 20
_MAX_GENERATION_LENGTH = 2048


class TaskHandler(ABC):
    """An external model is one that this package did not train, and so has no stored settings."""

    verifies_external_model_cast: bool
    """Whether an external model loads in float32, so that a cast can be verified against it."""
    saves_settings_for_external_model: bool

    @abstractmethod
    def load_external_model(
        self,
        name_or_path: PathLike,
        model_config: Any,
        load_weights: Callable[[], Any],
        prompt: str | None,
        types: Sequence[str] | None,
        has_few_shot_examples: bool,
    ) -> tuple[Any, Sequence[str] | None]:
        """Validate the user's options, and return the model and its types."""

    @abstractmethod
    def quantize_to_int8(self, model: Any, transform: SeqTagTransform) -> OnnxClassifier | None:
        """Quantize in place, or return a graph that replaces the forward pass."""

    def restore_output_precision(self, model: Any) -> None:
        """Undo a cast to half precision where it would show in the scores."""
        return

    def prepare_for_saving(self, model: Any, transform: SeqTagTransform) -> None:
        """Complete what transformers needs to run the saved model without this package."""
        return


class TokenClassificationHandler(TaskHandler):
    verifies_external_model_cast = True
    # Settings would declare that the model has this package's labels and tagging scheme.
    saves_settings_for_external_model = False

    def load_external_model(
        self,
        name_or_path: PathLike,
        model_config: Any,
        load_weights: Callable[[], Any],
        prompt: str | None,
        types: Sequence[str] | None,
        has_few_shot_examples: bool,
    ) -> tuple[Any, Sequence[str] | None]:
        if (
            not is_token_classifier(model_config)
            or get_label_names(model := load_weights()) is None
        ):
            raise FileError(
                name_or_path, None, "is not a token classifier with named labels; train it"
            )
        if prompt is not None or types is not None:
            raise OptionError(
                f"a token classifier has its own labels; pass {format_option('types')} when tagging"
            )
        return model, [tag.type for tag in parse_label_tags(model).values() if tag]

    def quantize_to_int8(self, model: Any, transform: SeqTagTransform) -> OnnxClassifier:
        require_onnx(f"{format_option('dtype', 'int8')} for a token classifier")
        onnx_classifier = load_int8_classifier(model)
        compute_logits = partial(compute_sample_sentence_logits, transform, model)
        compute_int8_logits = partial(compute_logits, onnx_classifier=onnx_classifier)
        if mismatch_description := describe_logit_mismatch(compute_int8_logits, compute_logits()):
            raise make_int8_error(model, mismatch_description)
        return onnx_classifier

    def restore_output_precision(self, model: Any) -> None:
        upcast_classifier_head(model)


class GenerativeHandler(TaskHandler):
    # The model may be too large for float32, and is usually stored in half precision.
    verifies_external_model_cast = False
    saves_settings_for_external_model = True

    def load_external_model(
        self,
        name_or_path: PathLike,
        model_config: Any,
        load_weights: Callable[[], Any],
        prompt: str | None,
        types: Sequence[str] | None,
        has_few_shot_examples: bool,
    ) -> tuple[Any, Sequence[str] | None]:
        if not (types or has_few_shot_examples):
            raise FileError(
                name_or_path,
                None,
                f"has no {SETTINGS_FILE}; save it with Tagger.save_pretrained, or pass "
                f"{format_option('examples')}, "
                f"or its {format_option('types')} and {format_option('prompt')}",
            )
        return load_weights(), types

    def quantize_to_int8(self, model: Any, transform: SeqTagTransform) -> None:
        if not has_int8_kernels():
            raise make_int8_error(model, "generative models need an x86 processor for it")
        compute_logits = partial(compute_sample_sentence_logits, transform, model)
        expected_logits = compute_logits()
        # Calibrate on two of the three samples, so that the verification includes an unseen one.
        quantize_linear_layers(model, partial(compute_logits, 2))
        if mismatch_description := describe_logit_mismatch(compute_logits, expected_logits):
            raise make_int8_error(model, mismatch_description)

    def prepare_for_saving(self, model: Any, transform: SeqTagTransform) -> None:
        """Set the start and stop tokens of `generation_config`, and a length if it has none."""
        assert isinstance(transform.example_encoder, GenerativeExampleEncoder)
        generation_config = model.generation_config
        eos_ids = generation_config.eos_token_id
        eos_ids = [eos_ids] if isinstance(eos_ids, int) else list(eos_ids or ())
        stop_ids = bytes_to_ids(transform.example_encoder.target_stop_ids)
        self._set_start_and_eos_token_ids(model, stop_ids, eos_ids)
        has_default_max_length = generation_config.max_length in (
            None,
            _TRANSFORMERS_DEFAULT_MAX_LENGTH,
        )
        if generation_config.max_new_tokens is None and has_default_max_length:
            generation_config.max_length = min(
                self._get_max_output_length(transform),
                get_max_positions(model) or _MAX_GENERATION_LENGTH,
                _MAX_GENERATION_LENGTH,
            )
        # Otherwise transformers may rebuild the generation config from the model's config.
        generation_config._from_model_config = False

    @abstractmethod
    def _get_max_output_length(self, transform: SeqTagTransform) -> int:
        """The longest sequence that `generate` must return."""

    @abstractmethod
    def _set_start_and_eos_token_ids(
        self, model: Any, stop_ids: list[int], eos_ids: list[int]
    ) -> None:
        """`stop_ids` end every target, and `eos_ids` are the generation config's."""


class Seq2SeqHandler(GenerativeHandler):
    def _get_max_output_length(self, transform: SeqTagTransform) -> int:
        # The decoder's start token counts too.
        return transform.length_limits.max_target_length + 1

    def _set_start_and_eos_token_ids(
        self, model: Any, stop_ids: list[int], eos_ids: list[int]
    ) -> None:
        model.generation_config.decoder_start_token_id = get_decoder_start_token_id(model, stop_ids)
        if stop_ids[-1] not in eos_ids:
            model.generation_config.eos_token_id = stop_ids[-1]


class CausalHandler(GenerativeHandler):
    def _get_max_output_length(self, transform: SeqTagTransform) -> int:
        return transform.length_limits.max_total_length

    def _set_start_and_eos_token_ids(
        self, model: Any, stop_ids: list[int], eos_ids: list[int]
    ) -> None:
        if stop_ids[-1] not in eos_ids:
            model.generation_config.eos_token_id = [stop_ids[-1], *eos_ids]


HANDLER_BY_TASK: dict[TaskSpec, TaskHandler] = {
    CLASSIFICATION_TASK: TokenClassificationHandler(),
    SEQ2SEQ_TASK: Seq2SeqHandler(),
    CAUSAL_TASK: CausalHandler(),
}


def make_int8_error(model: Any, reason: str) -> ModelError:
    return ModelError(
        f"this {model.config.model_type} model cannot be used in int8: {reason}; "
        f"pass {format_option('dtype', 'auto')}"
    )
