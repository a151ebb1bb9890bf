"""Typed word spans, which may nest."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ..errors import DataError

MAX_NESTING_DEPTH = 16


class Span(NamedTuple):
    """A run of words with a type. Lists of spans are in order of start, with outer ones first.

    Attributes:
        start: The index of its first word. For entities that were scored by characters, of its
            first character.
        end: The index after its last.
        type: Its type, such as `"PER"`.
    """

    start: int
    end: int
    type: str

    def shift_by(self, word_offset: int) -> "Span":
        return Span(self.start + word_offset, self.end + word_offset, self.type)


def sort_spans(spans: Iterable[Span]) -> list[Span]:
    """Sort by start, outer first. For equal extents, the type that sorts first is the outer."""
    return sorted(spans, key=lambda span: (span.start, -span.end, span.type))


def split_nesting_levels(spans: Sequence[Span]) -> list[list[Span]]:
    """Group sorted spans by nesting level, outermost first. There is at least one level."""
    spans_by_level: list[list[Span]] = [[]]
    enclosing_span_ends: list[int] = []
    for span in spans:
        while enclosing_span_ends and enclosing_span_ends[-1] <= span.start:
            enclosing_span_ends.pop()
        if enclosing_span_ends and span.end > enclosing_span_ends[-1]:
            raise DataError(
                f"{span} crosses {spans_by_level[len(enclosing_span_ends) - 1][-1]}; "
                "spans may only nest"
            )
        if len(enclosing_span_ends) == len(spans_by_level):
            spans_by_level.append([])
        spans_by_level[len(enclosing_span_ends)].append(span)
        enclosing_span_ends.append(span.end)
    return spans_by_level


def is_flat(spans: Sequence[Span]) -> bool:
    return all(previous_span.end <= next_span.start for previous_span, next_span in pairwise(spans))


def limit_nesting_depth(spans: list[Span], max_depth: int | None) -> list[Span]:
    return (
        spans
        if max_depth is None
        else sort_spans(
            span for level_spans in split_nesting_levels(spans)[:max_depth] for span in level_spans
        )
    )


def find_crossing_spans(spans: Sequence[Span]) -> list[tuple[Span, Span]]:
    """Return each span that must be dropped for the rest to nest, with one that it crosses."""
    try:
        split_nesting_levels(spans)
        return []
    except DataError:
        kept_span_boundaries: list[tuple[int, Span]] = []
        crossing_pairs = []
    # The kept spans are no shorter, so a boundary of theirs inside a span means a crossing.
    for span in sorted(spans, key=lambda span: span.start - span.end):
        boundary_index = bisect_left(kept_span_boundaries, (span.start + 1,))
        if (
            boundary_index < len(kept_span_boundaries)
            and kept_span_boundaries[boundary_index][0] < span.end
        ):
            crossing_pairs.append((span, kept_span_boundaries[boundary_index][1]))
        else:
            insort(kept_span_boundaries, (span.start, span))
            insort(kept_span_boundaries, (span.end, span))
    return crossing_pairs


def make_overlap_error(span: Span) -> DataError:
    """The error for a nested span where each word must get exactly one tag."""
    return DataError(f"{span} overlaps the span before it, but each word can have one tag only")
