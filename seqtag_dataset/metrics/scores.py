"""Span precision, recall and F1, with exact and relaxed matching."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import InitVar, asdict, dataclass, replace
from functools import cached_property
from typing import Any

from ..core.garbage_collection import disable_garbage_collection
from ..core.sentence import Sentence
from ..core.spans import Span, is_flat
from ..errors import DataError
from .bootstrap import Comparison, CorrectAndTotalCounts, compute_f1_interval, run_paired_test
from .input_conversion import Annotations, LabelMap, convert_annotations, select_scored_spans
from .matching import (
    ERROR_KINDS,
    Mismatch,
    classify_errors,
    count_relaxed_matches,
    remove_exact_matches,
)

_ScoredRow = tuple[Sequence[Span], Sequence[Span], Sequence[float], Sequence[str], Hashable]
"""A sentence's gold spans, predicted spans, their scores if any, its words and its document."""


@dataclass(frozen=True)
class Figures:
    """Precision, recall and F1, each from 0 to 1.

    Attributes:
        precision: The fraction of the predicted spans that are correct.
        recall: The fraction of the gold spans that were found.
        f1: Their harmonic mean. In a macro average, the mean of the types' F1.
        support: The number of gold spans.
    """

    precision: float
    recall: float
    f1: float
    support: int


@dataclass(frozen=True)
class Errors:
    """Counts of errors. A gold span that was not found counts under one of the first three.

    Attributes:
        type: Gold spans whose words were predicted with another type.
        boundary: Gold spans that a wrong prediction overlaps, with other words.
        missed: The other gold spans that were not found.
        spurious: Wrong predictions that overlap none of those gold spans.
    """

    type: int
    boundary: int
    missed: int
    spurious: int


@dataclass(frozen=True)
class Score(Figures):
    """How well predictions match gold. Its first four attributes are the micro average.

    Attributes:
        precision: The fraction of the predicted spans that are correct, from 0 to 1.
        recall: The fraction of the gold spans that were found.
        f1: Their harmonic mean.
        support: The number of gold spans.
        macro: The `Figures` averaged over the types of both sides.
        per_type: A dict of each type's `Figures`.
        errors: The `Errors`, counted by kind.
        outer: The `Figures` of the outermost spans, or `None` if no spans nest.
        inner: Those of the spans inside others. In both, a span is correct wherever the other side
            has it, outside or inside.
        boundaries: The `Figures` if a span is correct when it has a gold span's words.
        overlap: The `Figures` if a span is correct when it overlaps a gold span of its type.
        partial: As `boundaries`, but a span that only overlaps a gold one counts as 0.5.
        malformed_fraction: After unconstrained decoding, the fraction of the model's answers that
            are not valid targets. Otherwise `None`.
        error_list: A `Mismatch` for each error, with the highest score first.
    """

    macro: Figures
    per_type: dict[str, Figures]
    errors: Errors
    outer: Figures | None = None
    inner: Figures | None = None
    malformed_fraction: float | None = None
    scored_rows: InitVar[Sequence[_ScoredRow]] = ()

    def __post_init__(self, scored_rows: Sequence[_ScoredRow]) -> None:
        # Not a field, so that `repr`, `asdict` and equality exclude the corpus.
        self._scored_rows: Sequence[_ScoredRow]
        object.__setattr__(self, "_scored_rows", scored_rows)

    def with_malformed_fraction(self, malformed_fraction: float) -> "Score":
        return replace(self, malformed_fraction=malformed_fraction, scored_rows=self._scored_rows)

    def to_dict(self) -> dict[str, Any]:
        """Convert the score to a dict, for JSON.

        Returns:
            The micro average, `macro`, `per_type` and `errors`, with `outer` and `inner` if spans
            nest.
        """
        return {
            field_name: value for field_name, value in asdict(self).items() if value is not None
        }

    @property
    def partial(self) -> Figures:
        """Types are ignored, and a span that only overlaps a gold one counts as 0.5."""
        match_count_by_rule = self._relaxed_match_counts
        return self._compute_relaxed_metrics(
            match_count_by_rule["boundaries"] + match_count_by_rule["partial_overlap"] / 2
        )

    @property
    def boundaries(self) -> Figures:
        """A span is correct if it has the gold words, whatever its type."""
        return self._compute_relaxed_metrics(self._relaxed_match_counts["boundaries"])

    @property
    def overlap(self) -> Figures:
        """A span is correct if it overlaps a gold span of its type."""
        return self._compute_relaxed_metrics(self._relaxed_match_counts["overlap"])

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Compute a confidence interval for F1, from a seeded bootstrap.

        It resamples documents where at least three are known, and otherwise sentences or texts.

        Args:
            level: The confidence, between 0 and 1.

        Returns:
            The lower and upper bound.

        Raises:
            OptionError: `level` is out of range.
        """
        mention_keys = [
            (document_key, gold_or_predicted_index, *words[span.start : span.end])
            for gold, predicted, _, words, document_key in self._scored_rows
            for gold_or_predicted_index, spans in enumerate((gold, predicted))
            for span in spans
            if words and words[0]
        ]
        distinct_mention_fraction = (
            len(set(mention_keys)) / len(mention_keys) if mention_keys else 1.0
        )
        return compute_f1_interval(
            self._span_counts_per_sentence, self._document_keys, distinct_mention_fraction, level
        )

    def against(self, other: "Score", level: float = 0.95) -> Comparison:
        """Run the paired test of `compare` on two scores that you already have.

        Args:
            other: Another system's `Score` on the same sentences, in the same order.
            level: The confidence of the interval, between 0 and 1.

        Returns:
            A `Comparison`, with this system as the first.

        Raises:
            SeqTagError: The two differ in their number of sentences or of gold spans, or `level` is
                out of range.
        """
        if (
            len(self._span_counts_per_sentence) != len(other._span_counts_per_sentence)
            or self.support != other.support
        ):
            raise DataError("a paired test needs two scores of the same gold sentences")
        return run_paired_test(
            self._span_counts_per_sentence,
            other._span_counts_per_sentence,
            self._document_keys,
            level,
        )

    @cached_property
    def error_list(self) -> list[Mismatch]:
        """All errors by descending score, then those without a score in corpus order."""
        errors = []
        for sentence_index, (gold, predicted, scores, _, _) in enumerate(self._scored_rows):
            score_by_span: dict[Span | None, float] = dict(zip(predicted, scores, strict=False))
            for error_kind, gold_span, predicted_span in classify_errors(
                *remove_exact_matches(gold, predicted)
            ):
                errors.append(
                    Mismatch(
                        error_kind,
                        sentence_index,
                        gold_span,
                        predicted_span,
                        score_by_span.get(predicted_span),
                    )
                )
        return sorted(errors, key=lambda error: (error.score is None, -(error.score or 0)))

    @cached_property
    def _span_counts_per_sentence(self) -> list[CorrectAndTotalCounts]:
        return [
            (len(set(gold).intersection(predicted)), len(gold) + len(predicted))
            for gold, predicted, _, _, _ in self._scored_rows
        ]

    @property
    def _document_keys(self) -> list[Hashable]:
        return [row[-1] for row in self._scored_rows]

    @cached_property
    def _relaxed_match_counts(self) -> Counter[str]:
        differing_rows = [
            (gold, predicted) for gold, predicted, *_ in self._scored_rows if gold != predicted
        ]
        exact_match_count = self.support - sum(len(gold) for gold, _ in differing_rows)
        match_count_by_rule = Counter(boundaries=exact_match_count, overlap=exact_match_count)
        for gold, predicted in differing_rows:
            match_count_by_rule.update(count_relaxed_matches(gold, predicted))
        return match_count_by_rule

    def _compute_relaxed_metrics(self, match_count: float) -> Figures:
        predicted_count = sum(len(predicted) for _, predicted, *_ in self._scored_rows)
        return compute_precision_recall_f1(match_count, predicted_count, self.support)


@disable_garbage_collection()
def score(
    gold: Annotations,
    predicted: Annotations,
    *,
    strict: bool = False,
    scheme: str | Sequence[str] | None = None,
    label_map: LabelMap | None = None,
) -> Score:
    """Score predicted spans against gold ones, as conlleval does.

    Args:
        gold: For each sentence or text, a list of tags in any scheme, or a list of entities. An
            entity is a dict with `start`, an exclusive `end` and `type`, or a triple of those.
        predicted: The same for the predictions. Both sides must count in one unit, which is
            words if either has tags.
        strict: Whether a span of tags counts only if it is well formed in gold's scheme.
        scheme: With `strict`, the scheme of both sides, or a list of one for each. The default is
            the one that the gold tags fit best.
        label_map: Renames types or whole tags on both sides; `None` as a value drops a type.

    Returns:
        A `Score`.

    Raises:
        SeqTagError: The sides differ in length or in unit, or clearly in their types or, with
            `strict`, their scheme; or a tag or an entity is malformed.

    Example:
        >>> score([["B-PER", "O", "B-LOC"]], [["B-PER", "O", "O"]]).recall
        0.5
        >>> score([[{"start": 0, "end": 7, "type": "PER"}]], [[(0, 3, "PER")]]).partial.f1
        0.5
    """
    gold_sentences, predicted_sentences = convert_annotations([gold, predicted], label_map)
    return compute_score(*select_scored_spans(gold_sentences, predicted_sentences, strict, scheme))


@disable_garbage_collection()
def compare(
    gold: Annotations,
    first: Annotations,
    second: Annotations,
    *,
    level: float = 0.95,
    strict: bool = False,
    scheme: str | Sequence[str] | None = None,
    label_map: LabelMap | None = None,
) -> Comparison:
    """Test whether two systems differ in F1 by more than chance, by a paired and seeded bootstrap.

    Args:
        gold: The gold tags or entities, as in `score`.
        first: One system's predictions.
        second: The other's.
        level: The confidence of the interval, between 0 and 1.
        strict, scheme, label_map: As in `score`.

    Returns:
        A `Comparison`.

    Raises:
        SeqTagError: As in `score`, or `level` is out of range.

    Example:
        >>> compare([["B-PER"]] * 9, [["B-PER"]] * 9, [["O"]] * 9).p_value < 0.05
        True
    """
    gold_sentences, *sentences_by_system = convert_annotations([gold, first, second], label_map)
    first_score, second_score = (
        compute_score(*select_scored_spans(gold_sentences, system_sentences, strict, scheme))
        for system_sentences in sentences_by_system
    )
    return first_score.against(second_score, level)


def compute_score(
    gold_sentences: Sequence[Sentence],
    predicted_sentences: Iterable[Sentence],
    document_keys: Iterable[Hashable] | None = None,
) -> Score:
    """Score aligned sentences, whose spans may nest. `document_keys` overrides their `document`."""
    if document_keys is None:
        document_keys = (sentence.document for sentence in gold_sentences)
    scored_rows: list[_ScoredRow] = [
        (gold.spans or (), predicted.spans or (), predicted.scores, gold.words, document_key)
        for gold, predicted, document_key in zip(
            gold_sentences, predicted_sentences, document_keys, strict=True
        )
    ]
    gold_count_by_type = Counter(span.type for row in scored_rows for span in row[0])
    predicted_count_by_type = Counter(span.type for row in scored_rows for span in row[1])
    correct_count_by_type = gold_count_by_type.copy()
    error_count_by_kind = dict.fromkeys(ERROR_KINDS, 0)
    for gold, predicted, _, _, _ in scored_rows:
        if gold != predicted:
            false_negatives, false_positives = remove_exact_matches(gold, predicted)
            for span in false_negatives:
                correct_count_by_type[span.type] -= 1
            for error_kind, _, _ in classify_errors(false_negatives, false_positives):
                error_count_by_kind[error_kind] += 1
    metrics_by_type = {
        type_: compute_precision_recall_f1(
            correct_count_by_type[type_], predicted_count_by_type[type_], gold_count_by_type[type_]
        )
        for type_ in sorted({*gold_count_by_type, *predicted_count_by_type})
    }
    correct_count = correct_count_by_type.total()
    micro_average = compute_precision_recall_f1(
        correct_count, predicted_count_by_type.total(), gold_count_by_type.total()
    )
    precision, recall, f1 = (
        sum(getattr(metrics, metric_name) for metrics in metrics_by_type.values())
        / max(len(metrics_by_type), 1)
        for metric_name in ("precision", "recall", "f1")
    )
    inner_gold_counts = _count_inner_spans((row[0], row[1]) for row in scored_rows)
    inner_predicted_counts = _count_inner_spans((row[1], row[0]) for row in scored_rows)
    outer_metrics = inner_metrics = None
    if inner_gold_counts[1] or inner_predicted_counts[1]:
        inner_metrics = _compute_nesting_level_metrics(inner_gold_counts, inner_predicted_counts)
        outer_metrics = _compute_nesting_level_metrics(
            (
                correct_count - inner_gold_counts[0],
                gold_count_by_type.total() - inner_gold_counts[1],
            ),
            (
                correct_count - inner_predicted_counts[0],
                predicted_count_by_type.total() - inner_predicted_counts[1],
            ),
        )
    return Score(
        **asdict(micro_average),
        macro=Figures(precision, recall, f1, micro_average.support),
        per_type=metrics_by_type,
        errors=Errors(**error_count_by_kind),
        outer=outer_metrics,
        inner=inner_metrics,
        scored_rows=scored_rows,
    )


def _count_inner_spans(
    span_list_pairs: Iterable[tuple[Sequence[Span], Sequence[Span]]],
) -> tuple[int, int]:
    """Count the nested spans of each pair's first list: those also in its second, and all.

    Predicted spans may cross each other, which `split_nesting_levels` would reject.
    """
    matched_inner_span_count = inner_span_count = 0
    for spans, reference_spans in span_list_pairs:
        if len(spans) > 1 and not is_flat(spans):
            inner_spans, max_span_end = set(), 0
            for span in spans:
                if span.end <= max_span_end:
                    inner_spans.add(span)
                max_span_end = max(max_span_end, span.end)
            inner_span_count += len(inner_spans)
            matched_inner_span_count += len(inner_spans.intersection(reference_spans))
    return matched_inner_span_count, inner_span_count


def _compute_nesting_level_metrics(
    gold_matched_and_total: tuple[int, int], predicted_matched_and_total: tuple[int, int]
) -> Figures:
    """Each argument is the number of matched spans and of all spans at one nesting level."""
    precision, recall = (
        matched_count / max(total_count, 1)
        for matched_count, total_count in (predicted_matched_and_total, gold_matched_and_total)
    )
    return Figures(
        precision,
        recall,
        2 * precision * recall / (precision + recall or 1),
        gold_matched_and_total[1],
    )


def compute_precision_recall_f1(
    correct_count: float, predicted_count: int, gold_count: int
) -> Figures:
    if not correct_count:
        return Figures(0.0, 0.0, 0.0, gold_count)
    f1 = 2 * correct_count / (predicted_count + gold_count)
    return Figures(correct_count / predicted_count, correct_count / gold_count, f1, gold_count)
