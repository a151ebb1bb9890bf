"""Merging the predictions of a sentence's overlapping windows."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import inf

import numpy as np

from ..core.spans import Span, find_crossing_spans, sort_spans, split_nesting_levels


def select_window_words(window_bounds: Sequence[tuple[int, int]]) -> np.ndarray:
    """Select each word from the window in which it is further from the edge.

    `window_bounds` has each window's start and end in words. The result has each word's index
    among the concatenated words of all the windows.
    """
    selected_indices = np.arange(window_bounds[-1][1])
    previous_window_end = repeated_word_count = 0
    for window_start, window_end in window_bounds:
        window_switch_index = (window_start + previous_window_end) // 2
        repeated_word_count += previous_window_end - window_start
        selected_indices[window_switch_index:window_end] = (
            np.arange(window_switch_index, window_end) + repeated_word_count
        )
        previous_window_end = window_end
    return selected_indices


def merge_window_spans(
    windows: Sequence[tuple[int, int, Mapping[Span, float]]],
) -> dict[Span, float]:
    """Each window is its first word's index, its length, and its spans with their scores.

    An inner span comes from the window in which it starts further from the edge, if it fits there.
    """
    if len(windows) == 1:
        return dict(windows[0][2])
    outer_scores_by_window = [
        {span: span_scores[span] for span in split_nesting_levels(list(span_scores))[0]}
        for _, _, span_scores in windows
    ]
    merged_score_by_span = _merge_flat_spans(
        [
            (window_start, window_word_count, outer_span_scores)
            for (window_start, window_word_count, _), outer_span_scores in zip(
                windows, outer_scores_by_window, strict=True
            )
        ]
    )
    window_switch_indices = [
        0,
        *(
            (window_start + previous_window_start + window_word_count) // 2
            for (previous_window_start, window_word_count, _), (window_start, _, _) in pairwise(
                windows
            )
        ),
        inf,
    ]
    outer_spans = list(merged_score_by_span)
    for (window_start, _, span_scores), outer_span_scores, (
        assigned_word_start,
        assigned_word_end,
    ) in zip(windows, outer_scores_by_window, pairwise(window_switch_indices), strict=True):
        for span in span_scores.keys() - outer_span_scores.keys():
            inner_span = span.shift_by(window_start)
            parent_span = (
                outer_spans[bisect_left(outer_spans, (inner_span.start + 1,)) - 1]
                if outer_spans
                else None
            )
            if (
                assigned_word_start <= inner_span.start < assigned_word_end
                and parent_span
                and parent_span.start <= inner_span.start < inner_span.end <= parent_span.end
            ):
                merged_score_by_span.setdefault(inner_span, span_scores[span])
    for span, _ in find_crossing_spans(sort_spans(merged_score_by_span)):
        del merged_score_by_span[span]
    return {span: merged_score_by_span[span] for span in sort_spans(merged_score_by_span)}


def _merge_flat_spans(
    windows: Sequence[tuple[int, int, Mapping[Span, float]]],
) -> dict[Span, float]:
    """Switch from one window to the next near the middle of their overlap, where both have context.

    If possible, the split is inside no span of either window. A span that is joined across it
    gets the lower score of its parts.
    """
    merged_score_by_span: dict[Span, float] = {}
    previous_window_end = 0
    for window_start, window_word_count, span_scores in windows:
        current_span_scores = {
            span.shift_by(window_start): score for span, score in span_scores.items()
        }
        earlier_span_score_pairs: list[tuple[Span, float]] = []
        while merged_score_by_span and next(reversed(merged_score_by_span)).end > window_start:
            earlier_span_score_pairs.insert(0, merged_score_by_span.popitem())
        span_interior_indices = {
            window_switch_index
            for span_start, span_end, _ in (*dict(earlier_span_score_pairs), *current_span_scores)
            for window_switch_index in range(span_start + 1, span_end)
        }
        # At either end of the overlap, one window cannot see whether an entity continues.
        overlap_bounds = (window_start, previous_window_end)
        window_switch_index = min(
            range(window_start, previous_window_end + 1),
            key=lambda candidate_index: (
                candidate_index in span_interior_indices or candidate_index in overlap_bounds,
                abs(2 * candidate_index - window_start - previous_window_end),
            ),
        )
        joinable_start_and_score_by_type = {}
        for (span_start, span_end, type_), score in earlier_span_score_pairs:
            if span_start < window_switch_index:
                merged_score_by_span[
                    Span(span_start, min(span_end, window_switch_index), type_)
                ] = _cap_truncated_span_score(score) if span_end > window_switch_index else score
            if span_start < window_switch_index <= span_end:
                joinable_start_and_score_by_type[type_] = (span_start, score)
        for (span_start, span_end, type_), score in current_span_scores.items():
            if (
                span_start < window_switch_index < span_end
                and type_ in joinable_start_and_score_by_type
            ):
                joined_span_start, earlier_score = joinable_start_and_score_by_type.pop(type_)
                del merged_score_by_span[Span(joined_span_start, window_switch_index, type_)]
                merged_score_by_span[Span(joined_span_start, span_end, type_)] = min(
                    earlier_score, score
                )
            elif span_end > window_switch_index:
                merged_score_by_span[
                    Span(max(span_start, window_switch_index), span_end, type_)
                ] = _cap_truncated_span_score(score) if span_start < window_switch_index else score
        previous_window_end = window_start + window_word_count
    return merged_score_by_span


def _cap_truncated_span_score(score: float) -> float:
    """A truncated span competes with the whole span, so its probability is at most `1 - score`."""
    return min(score, 1 - score)
