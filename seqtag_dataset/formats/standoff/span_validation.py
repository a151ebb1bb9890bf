"""Validating raw spans. Offsets are never shifted, and every adjustment is counted."""

from collections import Counter
from collections.abc import Sequence
from enum import Enum

from ...core.options import CorpusOptions
from ...core.sentence_splitting import strip_character_range
from ...core.spans import (
    MAX_NESTING_DEPTH,
    Span,
    find_crossing_spans,
    is_flat,
    limit_nesting_depth,
    sort_spans,
    split_nesting_levels,
)
from ...core.tag_parser import TagParser
from ...errors import DataError, format_option, quote_excerpt
from .documents import RawSpan, TextOrWords
from .offsets import matches_quoted_text


class SpanChangeKind(Enum):
    TRIMMED = "trimmed of white space"
    DROPPED = "dropped as bad"
    REPEATED = "repeated, and counted once"
    TOO_DEEP = "left out by {depth}"
    SPLITS_WORD = "cutting a word"
    JOINS_SENTENCES = "joining two sentences"

    def describe_change(self) -> str:
        return self.value.format(depth=format_option("depth"))


class SpanChangeLog:
    """The number of spans that each change applied to, and the first of them in its context."""

    def __init__(self) -> None:
        self.count_by_change: Counter[SpanChangeKind] = Counter()
        self.example_by_change: dict[SpanChangeKind, str] = {}

    def add_span(self, change: SpanChangeKind, content: TextOrWords, span: Span | RawSpan) -> None:
        self.count_by_change[change] += 1
        if change not in self.example_by_change:
            self.example_by_change[change] = _format_span_in_context(content, span)


class SpanValidator:
    """Validates the spans of one pass over a file."""

    def __init__(
        self,
        tag_parser: TagParser,
        options: CorpusOptions,
        suggests_dropping_bad_spans: bool = True,
    ) -> None:
        self._tag_parser, self._options, self._suggests_dropping_bad_spans = (
            tag_parser,
            options,
            suggests_dropping_bad_spans,
        )
        self.change_log = SpanChangeLog()
        self.span_count = self.invalid_span_count = 0

    def validate_spans(
        self, content: TextOrWords, raw_spans: Sequence[RawSpan], line_number: int
    ) -> list[Span]:
        """Return valid spans with their types renamed. Offsets must already index `content`."""
        spans, invalid_spans_with_reasons = [], list[tuple[Span | RawSpan, str]]()
        self.span_count += len(raw_spans)
        for raw_span in raw_spans:
            if not raw_span.type:
                invalid_spans_with_reasons.append((raw_span, "has no type"))
                continue
            if (entity_type := self._tag_parser.parse_type(raw_span.type, line_number)) is None:
                continue
            covered_text = content[raw_span.start : raw_span.end]
            # The fast path, for a span that needs no further check.
            if (
                isinstance(covered_text, str)
                and len(covered_text) == raw_span.end - raw_span.start > 0 <= raw_span.start
                and covered_text[0].isalnum()
                and covered_text[-1].isalnum()
                and raw_span.quoted_text in (None, covered_text)
                and not (raw_span.gap_ranges or raw_span.splits_character)
            ):
                spans.append(Span(raw_span.start, raw_span.end, entity_type))
            elif reason := _find_span_error(content, raw_span):
                invalid_spans_with_reasons.append((raw_span, reason))
            else:
                bounds = raw_span.start, raw_span.end
                if (
                    isinstance(content, str)
                    and (trimmed_bounds := strip_character_range(content, *bounds)) != bounds
                ):
                    self.change_log.add_span(SpanChangeKind.TRIMMED, content, raw_span)
                    bounds = trimmed_bounds or bounds
                spans.append(Span(*bounds, entity_type))
        if invalid_spans_with_reasons:
            self._drop_or_reject_invalid_spans(content, invalid_spans_with_reasons)
        return self.resolve_nesting(content, spans)

    def resolve_nesting(self, content: TextOrWords, spans: Sequence[Span]) -> list[Span]:
        """Return each span once, in order, with none that crosses another or exceeds `depth`."""
        if is_flat(spans):
            return list(spans)
        count_by_span = Counter(sort_spans(spans))
        for span in count_by_span if len(count_by_span) < len(spans) else ():
            for _ in range(count_by_span[span] - 1):
                self.change_log.add_span(SpanChangeKind.REPEATED, content, span)
        crossing_spans_with_reasons = [
            (
                span,
                f"crosses the span {crossed_span.start}-{crossed_span.end} "
                f"({quote_excerpt(crossed_span.type)})",
            )
            for span, crossed_span in find_crossing_spans(list(count_by_span))
        ]
        self._drop_or_reject_invalid_spans(content, crossing_spans_with_reasons)
        for span, _ in crossing_spans_with_reasons:
            del count_by_span[span]
        kept_spans = limit_nesting_depth(list(count_by_span), self._options.depth)
        for span in (
            sort_spans(count_by_span.keys() - set(kept_spans))
            if len(kept_spans) < len(count_by_span)
            else ()
        ):
            self.change_log.add_span(SpanChangeKind.TOO_DEEP, content, span)
        if (
            len(kept_spans) > MAX_NESTING_DEPTH
            and len(split_nesting_levels(kept_spans)) > MAX_NESTING_DEPTH
        ):
            raise DataError(
                f"spans nest more than {MAX_NESTING_DEPTH} deep; pass {format_option('depth')}"
            )
        return kept_spans

    def _drop_or_reject_invalid_spans(
        self, content: TextOrWords, invalid_spans_with_reasons: Sequence[tuple[Span | RawSpan, str]]
    ) -> None:
        self.invalid_span_count += len(invalid_spans_with_reasons)
        for span, reason in invalid_spans_with_reasons:
            if self._options.bad_spans == "drop":
                self.change_log.add_span(SpanChangeKind.DROPPED, content, span)
                continue
            hint = (
                f"correct it, or pass {format_option('bad_spans', 'drop')}"
                if self._suggests_dropping_bad_spans
                else "most spans of the file are invalid, so correct them, or check "
                f"{format_option('text_column')} and {format_option('offsets')}"
            )
            raise DataError(
                f"the span {span.start}-{span.end} ({quote_excerpt(span.type)}) in "
                f"{_format_span_in_context(content, span)} {reason}; {hint}"
            )


def _find_span_error(content: TextOrWords, span: RawSpan) -> str | None:
    if span.splits_character:
        return "starts or ends inside a character"
    if span.start >= span.end:
        return "does not end after its start"
    if span.start < 0 or span.end > len(content):
        unit_name = "characters" if isinstance(content, str) else "words"
        return f"is out of range for its text of {len(content):,} {unit_name}"
    if not isinstance(content, str):
        covered_text = " ".join(content[span.start : span.end])
        content, span = covered_text, span._replace(start=0, end=len(covered_text))
    if not strip_character_range(content, span.start, span.end):
        return "contains only white space"
    if any(strip_character_range(content, *gap) for gap in span.gap_ranges):
        return "has a gap"
    return (
        None
        if matches_quoted_text(content, span)
        else f"is quoted as {quote_excerpt(span.quoted_text)}"
    )


def _format_span_in_context(content: TextOrWords, span: Span | RawSpan) -> str:
    start, end = (min(max(offset, 0), len(content)) for offset in (span.start, span.end))
    context_length = 25 if isinstance(content, str) else 4
    content_slices = (
        content[max(start - context_length, 0) : start],
        content[start:end],
        content[end : end + context_length],
    )
    left_context, span_text, right_context = (
        content_slice if isinstance(content_slice, str) else " ".join(content_slice)
        for content_slice in content_slices
    )
    span_text = span_text if len(span_text) <= 60 else f"{span_text[:40]} ... {span_text[-15:]}"
    separator = "" if isinstance(content, str) else " "
    return quote_excerpt(
        f"{left_context}{separator}[{span_text}]{separator}{right_context}".strip(), 130
    )
