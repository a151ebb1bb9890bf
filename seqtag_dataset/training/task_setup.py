"""What training does differently for each task: model preparation and default hyperparameters."""

from abc import ABC, abstractmethod
from typing import Any

import datasets
from transformers import GenerationConfig

from ..core.tasks import CAUSAL_TASK, CLASSIFICATION_TASK, SEQ2SEQ_TASK
from ..data.schema import get_settings
from ..errors import ModelError
from ..models.architectures import get_label_names
from ..models.embeddings import add_tag_tokens, clamp_model_max_length
from ..tokenization.transform import SeqTagTransform
from .classifier_head import resize_classification_head
from .optimization import (
    LAYERWISE_LR_DECAY,
    RMS_LR_SCALING,
    LearningRateScaling,
    get_inverse_model_size_scale,
)

_SPECIAL_TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


class TaskSetup(ABC):
    supports_sentence_context = False
    """Whether neighbouring sentences can share a row."""
    has_outside_label = False
    """Whether the model has an `O` label whose bias can be tuned."""
    shifts_labels = False
    """Whether the logits at each position predict the next position's label."""
    is_padding_free_by_default = False
    """Whether packed batches are faster than padded ones that are grouped by length."""

    @abstractmethod
    def prepare_model(self, model: Any, tokenizer: Any, splits: datasets.DatasetDict) -> None:
        """Adapt a base model and its tokenizer to the corpus's types, in place."""

    @abstractmethod
    def get_default_learning_rate(self, model_config: Any) -> float:
        """The default for full fine-tuning."""

    @abstractmethod
    def get_training_duration_scale(self, model_config: Any) -> float:
        """How slowly the model converges, relative to a BERT-base token classifier."""

    def converges_early(self, model_config: Any) -> bool:
        """Whether validation F1 gains too little after a short run to justify more CPU time."""
        return False

    def get_learning_rate_scaling(self, model_config: Any) -> LearningRateScaling | None:
        return None

    def validate_labels(self, model: Any, transform: SeqTagTransform) -> None:
        """Raise `ModelError` if the model's label ids differ from the transform's."""
        return


class TokenClassificationSetup(TaskSetup):
    supports_sentence_context = True
    has_outside_label = True

    def prepare_model(self, model: Any, tokenizer: Any, splits: datasets.DatasetDict) -> None:
        resize_classification_head(model, get_settings(splits), splits["train"])
        clamp_model_max_length(tokenizer, model)

    def get_default_learning_rate(self, model_config: Any) -> float:
        """For the top layer. A model wider or deeper than BERT-base needs a lower rate."""
        return float(f"{1e-4 * get_inverse_model_size_scale(model_config):.2g}")

    def get_training_duration_scale(self, model_config: Any) -> float:
        return max(get_inverse_model_size_scale(model_config), 1)

    def get_learning_rate_scaling(self, model_config: Any) -> LearningRateScaling:
        return LAYERWISE_LR_DECAY

    def validate_labels(self, model: Any, transform: SeqTagTransform) -> None:
        expected_labels = list(transform.id2label.values())
        model_labels = get_label_names(model) or expected_labels
        if model_labels != expected_labels or model.config.num_labels != len(expected_labels):
            raise ModelError(
                "the model's id2label differs from the transform's; load a base model with "
                "id2label=transform.id2label and label2id=transform.label2id, or fine-tune the "
                "classifier with train_tagger, which keeps the weights of each label"
            )


class GenerativeSetup(TaskSetup):
    def prepare_model(self, model: Any, tokenizer: Any, splits: datasets.DatasetDict) -> None:
        # A summarizer's min_length and n-gram blocking, or a chat model's sampling, would prevent
        # an exact copy of the sentence. Only the special tokens are kept.
        special_token_id_by_field = {
            field_name: getattr(model.generation_config, field_name)
            for field_name in _SPECIAL_TOKEN_FIELDS
        }
        model.generation_config = GenerationConfig(**special_token_id_by_field)
        add_tag_tokens(tokenizer, splits, model=model)

    def get_training_duration_scale(self, model_config: Any) -> float:
        return 2


class Seq2SeqSetup(GenerativeSetup):
    def get_default_learning_rate(self, model_config: Any) -> float:
        return 1e-3 if _is_t5(model_config) else 1e-4

    def converges_early(self, model_config: Any) -> bool:
        return _is_t5(model_config)

    def get_learning_rate_scaling(self, model_config: Any) -> LearningRateScaling | None:
        return RMS_LR_SCALING if _is_t5(model_config) else None


class CausalLMSetup(GenerativeSetup):
    shifts_labels = True
    is_padding_free_by_default = True

    def get_default_learning_rate(self, model_config: Any) -> float:
        return 2e-4


def _is_t5(model_config: Any) -> bool:
    return hasattr(model_config, "relative_attention_num_buckets")


TASK_SETUP_BY_NAME: dict[str, TaskSetup] = {
    CLASSIFICATION_TASK.name: TokenClassificationSetup(),
    SEQ2SEQ_TASK.name: Seq2SeqSetup(),
    CAUSAL_TASK.name: CausalLMSetup(),
}
