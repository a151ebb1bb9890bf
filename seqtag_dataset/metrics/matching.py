"""Matching predicted spans to gold spans, and classifying the mismatches."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.spans import Span, sort_spans

ERROR_KINDS = ("type", "boundary", "missed", "spurious")
# Up to this many pairs, comparing all of them is faster than sorting.
_MAX_BRUTE_FORCE_PAIRS = 64


class Mismatch(NamedTuple):
    """One error of a `Score`.

    Attributes:
        kind: `"type"`, `"boundary"`, `"missed"` or `"spurious"`, as in `Errors`.
        sentence: The index of its sentence in the lists that were scored.
        gold: The gold `Span`, or `None` if the error is spurious.
        predicted: The predicted `Span`, or `None` if the gold one was missed.
        score: The predicted span's score, or `None` if it has none.
    """

    kind: str
    sentence: int
    gold: Span | None
    predicted: Span | None
    score: float | None


def remove_exact_matches(
    gold_spans: Sequence[Span], predicted_spans: Sequence[Span]
) -> tuple[list[Span], list[Span]]:
    """Return the false negatives and the false positives."""
    matched_spans = set(gold_spans).intersection(predicted_spans)
    return [span for span in gold_spans if span not in matched_spans], [
        span for span in predicted_spans if span not in matched_spans
    ]


def classify_errors(
    false_negatives: Sequence[Span], false_positives: Sequence[Span]
) -> Iterator[tuple[str, Span | None, Span | None]]:
    """Yield each error's kind, gold span and nearest overlapping predicted span."""
    for gold_group, predicted_group in _group_overlapping_spans(false_negatives, false_positives):
        overlapping_predictions: list[Span] = []
        for span in gold_group:
            if overlapping_spans := _find_overlapping_spans(span, predicted_group):
                overlapping_predictions += overlapping_spans
                nearest_prediction = _find_nearest_span(span, overlapping_spans)
                yield (
                    "type" if nearest_prediction[:2] == span[:2] else "boundary",
                    span,
                    nearest_prediction,
                )
            else:
                yield "missed", span, None
        for span in predicted_group:
            if span not in overlapping_predictions:
                yield "spurious", None, span


def count_relaxed_matches(
    gold_spans: Sequence[Span], predicted_spans: Sequence[Span]
) -> Counter[str]:
    """Count matches under each relaxed rule of SemEval 2013. A gold span matches at most once.

    Equal spans are matched first, so that an outer span never consumes an inner span's match.
    """
    unmatched_spans = remove_exact_matches(gold_spans, predicted_spans)
    exact_match_count = len(gold_spans) - len(unmatched_spans[0])
    untyped_gold_counts, untyped_predicted_counts = (
        Counter(Span(span.start, span.end, "") for span in spans) for spans in unmatched_spans
    )
    return Counter(
        boundaries=exact_match_count + (untyped_gold_counts & untyped_predicted_counts).total(),
        overlap=exact_match_count + _count_overlap_matches(*unmatched_spans),
        partial_overlap=_count_overlap_matches(
            list((untyped_gold_counts - untyped_predicted_counts).elements()),
            list((untyped_predicted_counts - untyped_gold_counts).elements()),
        ),
    )


def _count_overlap_matches(gold_spans: Sequence[Span], predicted_spans: Sequence[Span]) -> int:
    """Greedily match predictions, from left to right, with overlapping gold spans of their type."""
    match_count = 0
    for gold_group, predicted_group in _group_overlapping_spans(gold_spans, predicted_spans):
        unmatched_gold = list(gold_group)
        for span in predicted_group:
            if overlapping_spans := _find_overlapping_spans(span, unmatched_gold):
                same_type_spans = [
                    gold_span for gold_span in overlapping_spans if gold_span.type == span.type
                ]
                match_count += bool(same_type_spans)
                is_typed_match = same_type_spans and span.type
                unmatched_gold.remove(
                    _find_nearest_span(span, same_type_spans)
                    if is_typed_match
                    else overlapping_spans[0]
                )
    return match_count


def _find_overlapping_spans(span: Span, other_spans: Sequence[Span]) -> list[Span]:
    start, end, _ = span
    return [
        other_span
        for other_span in other_spans
        if other_span.start < end and start < other_span.end
    ]


def _find_nearest_span(span: Span, other_spans: list[Span]) -> Span:
    if len(other_spans) == 1:
        return other_spans[0]
    return min(
        other_spans,
        key=lambda other_span: abs(other_span.start - span.start) + abs(other_span.end - span.end),
    )


def _group_overlapping_spans(
    gold_spans: Sequence[Span], predicted_spans: Sequence[Span]
) -> Sequence[tuple[Sequence[Span], Sequence[Span]]]:
    """Partition spans into groups such that no two groups overlap."""
    if len(gold_spans) * len(predicted_spans) <= _MAX_BRUTE_FORCE_PAIRS:
        return [(gold_spans, predicted_spans)]
    groups: list[tuple[list[Span], list[Span]]] = []
    gold_set, max_span_end = set(gold_spans), 0
    for span in sort_spans([*gold_spans, *predicted_spans]):
        if span.start >= max_span_end:
            groups.append(([], []))
        groups[-1][span not in gold_set].append(span)
        max_span_end = max(max_span_end, span.end)
    return groups
