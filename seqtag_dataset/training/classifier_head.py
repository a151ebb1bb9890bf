"""A token classifier's head: resizing it for a corpus, and tuning the bias of its `O` label.

Most words are outside any entity, so a trained token classifier has low recall on unseen entities.
The correction is stored in the head's bias, so every runtime applies it.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch

from ..core.labels import LabelVocabulary, Tag, TagVocabulary, split_nested_span_label
from ..core.sentence import Sentence
from ..core.settings import Settings
from ..data.schema import rows_to_sentences
from ..errors import ModelError, SeqTagError
from ..inference.calibration import ScoreAndCorrectness, pair_scores_with_correctness
from ..metrics.scores import compute_score
from ..models.architectures import (
    find_classifier_head,
    get_label_names,
    is_token_classifier,
    parse_label_tags,
)

_EQUIVALENT_PREFIXES_BY_IOB2_PREFIX = {"B": "BS", "I": "IE"}
_MAX_LABEL_PRIOR_SENTENCES = 10_000


@torch.no_grad()
def resize_classification_head(
    model: Any, settings: Settings, train_rows: datasets.Dataset
) -> None:
    """Rebuild the head for the corpus's tags. Each row is initialized from equivalent labels."""
    tag_vocabulary, head = TagVocabulary(settings.tag_name_by_type), get_classifier_head(model)
    label_names = [*tag_vocabulary.names, *settings.nested_span_labels]
    base_tag_by_label_id = _get_base_model_tags(model, tag_vocabulary)
    new_weight = head.weight.new_empty(len(label_names), head.in_features)
    new_weight.normal_(std=getattr(model.config, "initializer_range", 0.02))
    new_bias = new_weight.new_zeros(len(new_weight))
    if not base_tag_by_label_id:
        # Start from the log label priors, so that early gradients do not distort the encoder.
        label_vocabulary = LabelVocabulary(tag_vocabulary, settings.nested_span_labels)
        new_bias += (
            _estimate_label_priors(train_rows, label_vocabulary, tag_vocabulary).log().to(new_bias)
        )
    for label_id, tag in enumerate(tag_vocabulary.tags):
        same_type_tag_by_label_id = _select_base_tags_of_type(base_tag_by_label_id, tag, settings)
        same_prefix_label_ids = [
            candidate_label_id
            for candidate_label_id, base_tag in same_type_tag_by_label_id.items()
            if _has_equivalent_prefix(base_tag, tag)
        ]
        if base_label_ids := same_prefix_label_ids or list(same_type_tag_by_label_id):
            new_weight[label_id] = head.weight[base_label_ids].mean(0)
            if head.bias is not None:
                # A row copied from another prefix (`B-PER` from `I-PER`) must rank lower in a tie.
                new_bias[label_id] = head.bias[base_label_ids].mean() - (
                    0 if same_prefix_label_ids else 1e-4
                )
    base_id_by_label = {
        label_name: label_id for label_id, label_name in model.config.id2label.items()
    }
    for label_id, label_name in enumerate(settings.nested_span_labels, len(tag_vocabulary.tags)):
        if (base_label_id := base_id_by_label.get(label_name)) is not None:
            new_weight[label_id], new_bias[label_id] = (
                head.weight[base_label_id],
                0 if head.bias is None else head.bias[base_label_id],
            )
    head.weight, head.out_features = torch.nn.Parameter(new_weight), len(new_weight)
    if head.bias is not None:
        head.bias = torch.nn.Parameter(new_bias)
    model.config.id2label = dict(enumerate(label_names))
    model.config.label2id = {
        label_name: label_id for label_id, label_name in enumerate(label_names)
    }
    model.num_labels = len(new_weight)


def _estimate_label_priors(
    rows: datasets.Dataset, label_vocabulary: LabelVocabulary, tag_vocabulary: TagVocabulary
) -> torch.Tensor:
    """Return each label's fraction of the words, with add-one smoothing."""
    sampled_rows = rows.with_format(None)[:: 1 + len(rows) // _MAX_LABEL_PRIOR_SENTENCES]
    label_ids = [
        label_id
        for sentence in rows_to_sentences(sampled_rows, tag_vocabulary)
        for label_id in label_vocabulary.spans_to_ids(sentence.spans or (), len(sentence.words))
    ]
    return (
        torch.bincount(torch.tensor(label_ids), minlength=len(label_vocabulary.names)) + 1
    ) / len(label_ids)


def get_outside_and_pseudo_label_ids(config: Any, settings: Settings) -> list[int]:
    """Return the ids of `O` and of the labels that have only pseudo-labelled types.

    Validation cannot score those types, so a bias fitted on it must not change their odds against
    `O`.
    """
    return [
        label_id
        for label_id, label in config.id2label.items()
        if label == "O"
        # `tag[2:]` is the entity type, without the `B-` or `I-` prefix.
        or all(tag[2:] in settings.pseudo_labelled_types for tag in split_nested_span_label(label))
    ]


def get_classifier_head(model: Any) -> torch.nn.Linear:
    if (head := find_classifier_head(model)) is None:
        raise ModelError(f"{type(model).__name__} has no linear head; choose another model")
    return head


def get_classifier_tags(model: Any) -> Mapping[int, Tag | None]:
    if is_token_classifier(model.config) and get_label_names(model):
        # Labels that are not valid tags match none of the corpus.
        with suppress(SeqTagError):
            return parse_label_tags(model)
    return {}


def _get_base_model_tags(model: Any, tag_vocabulary: TagVocabulary) -> Mapping[int, Tag | None]:
    has_trained_head = is_token_classifier(model.config)
    # As in tagging, labels without names are numbered as the corpus's are.
    if (
        has_trained_head
        and not get_label_names(model)
        and model.config.num_labels == len(tag_vocabulary.tags)
    ):
        return dict(enumerate(tag_vocabulary.tags))
    return get_classifier_tags(model)


def _select_base_tags_of_type(
    base_tag_by_label_id: Mapping[int, Tag | None], tag: Tag | None, settings: Settings
) -> dict[int, Tag | None]:
    if tag is None:
        return {
            label_id: base_tag
            for label_id, base_tag in base_tag_by_label_id.items()
            if base_tag is None
        }
    for casefolded_type_name in (
        tag.type.casefold(),
        settings.tag_name_by_type[tag.type].casefold(),
    ):
        if label_ids := [
            label_id
            for label_id, base_tag in base_tag_by_label_id.items()
            if base_tag and base_tag.type.casefold() == casefolded_type_name
        ]:
            return {label_id: base_tag_by_label_id[label_id] for label_id in label_ids}
    return {}


def _has_equivalent_prefix(base_tag: Tag | None, tag: Tag | None) -> bool:
    """Return whether `base_tag`, of the same type and in any scheme, maps to the IOB2 `tag`."""
    return (
        base_tag is None
        or tag is None
        or base_tag.position_letter in _EQUIVALENT_PREFIXES_BY_IOB2_PREFIX[tag.position_letter]
    )


CANDIDATE_BIAS_PENALTIES = np.arange(-1, 6.5, 0.5)
# F1 is noisy between adjacent penalties, so it is smoothed with a Gaussian kernel.
_SMOOTHING_KERNEL_WIDTH = 0.5
# A quadratic prior around the penalty that suits most corpora. A penalty at distance 1 must
# raise F1 by 0.5 / entity_count, and one at distance 2 by 2 / entity_count.
_PRIOR_MEAN_PENALTY, _PENALTY_PRIOR_WEIGHT = 0.75, 0.5
_MIN_ENTITIES_FOR_BIAS_FIT = 30
_MAX_SENTENCES_FOR_BIAS_FIT = 5000
# Sentences are sampled in contiguous blocks, so that they keep their context.
_SENTENCES_PER_SAMPLE_BLOCK = 50


class OutsideBiasFit(NamedTuple):
    bias_penalty: float
    """The amount that was subtracted from the bias of `O` and of any pseudo-labelled types."""
    f1: float
    scored_outcomes: list[ScoreAndCorrectness]
    """The entities that the changed model predicts, for its calibration."""

    def describe_change(self) -> str:
        return f"{'lowered' if self.bias_penalty > 0 else 'raised'} by {abs(self.bias_penalty):g}"


def fit_outside_bias(
    model: Any,
    settings: Settings,
    gold_sentences: Sequence[Sentence],
    tag_and_align: Callable[[list[Sentence], np.ndarray], tuple[list[Sentence], list[Sentence]]],
) -> OutsideBiasFit | None:
    """Subtract the best penalty from the bias in place. Returns `None` if none can be fitted.

    `tag_and_align` takes gold sentences and a value to add to each label's logit.
    """
    head = find_classifier_head(model)
    head_bias = None if head is None else head.bias
    penalized_label_ids = get_outside_and_pseudo_label_ids(model.config, settings)
    block_starts = range(0, len(gold_sentences), _SENTENCES_PER_SAMPLE_BLOCK)
    sampled_block_count = min(
        len(block_starts), _MAX_SENTENCES_FOR_BIAS_FIT // _SENTENCES_PER_SAMPLE_BLOCK
    )
    sampled_block_starts = sorted(random.Random(0).sample(block_starts, sampled_block_count))
    sampled_sentences = [
        sentence_in_block
        for block_start in sampled_block_starts
        for sentence_in_block in gold_sentences[
            block_start : block_start + _SENTENCES_PER_SAMPLE_BLOCK
        ]
    ]
    entity_count = sum(len(sentence.spans or ()) for sentence in sampled_sentences)
    if head_bias is None or entity_count < _MIN_ENTITIES_FOR_BIAS_FIT:
        return None
    is_penalized_label = np.isin(np.arange(len(head_bias)), penalized_label_ids)

    def evaluate_penalty(bias_penalty: float) -> OutsideBiasFit:
        label_bias = np.where(is_penalized_label, -bias_penalty, 0).astype(np.float32)
        aligned_sentences = tag_and_align(sampled_sentences, label_bias)
        return OutsideBiasFit(
            bias_penalty,
            compute_score(*aligned_sentences).f1,
            pair_scores_with_correctness(*aligned_sentences),
        )

    candidate_fits = list(map(evaluate_penalty, CANDIDATE_BIAS_PENALTIES.tolist()))
    f1_scores = np.array([candidate_fit.f1 for candidate_fit in candidate_fits])
    best_fit = candidate_fits[select_penalty_index(f1_scores, entity_count)]
    with torch.no_grad():
        head_bias[penalized_label_ids] -= best_fit.bias_penalty
    return best_fit


def select_penalty_index(f1_scores: np.ndarray, entity_count: int) -> int:
    """Return the best penalty's index. A smaller `entity_count` gives the prior more weight."""
    smoothing_kernel = np.exp(
        -0.5
        * ((CANDIDATE_BIAS_PENALTIES[:, None] - CANDIDATE_BIAS_PENALTIES) / _SMOOTHING_KERNEL_WIDTH)
        ** 2
    )
    prior_costs = (
        _PENALTY_PRIOR_WEIGHT * (CANDIDATE_BIAS_PENALTIES - _PRIOR_MEAN_PENALTY) ** 2 / entity_count
    )
    best_penalty_index = int(
        (smoothing_kernel @ f1_scores / smoothing_kernel.sum(1) - prior_costs).argmax()
    )
    zero_penalty_index = int(np.abs(CANDIDATE_BIAS_PENALTIES).argmin())
    return (
        best_penalty_index
        if f1_scores[best_penalty_index] >= f1_scores[zero_penalty_index]
        else zero_penalty_index
    )
