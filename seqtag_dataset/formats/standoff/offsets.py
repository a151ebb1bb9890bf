"""Converting a file's offsets to code points, and detecting which unit they count."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import regex

from ...core.options import OffsetUnit
from ...errors import FileError, format_option, quote_excerpt
from .documents import Annotation, Document, RawSpan, TextOrWords

_ASTRAL_CHARACTER_PATTERN = re.compile("[\U00010000-\U0010ffff]")
_NON_ASCII_PATTERN = re.compile("[^\0-\x7f]")
_CRLF_PATTERN = re.compile("\r\n")
_GRAPHEME_PATTERN = regex.compile(r"\X")
_COMBINING_MARK_PATTERN = regex.compile(r"\p{M}")
# In these scripts a name often ends between two letters, so a boundary there is no evidence.
_UNSPACED_SCRIPT_PATTERN = regex.compile(
    r"[\p{Han}\p{scx=Hira}\p{scx=Kana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)

_MAX_SAMPLED_SPANS = 300
_MAX_SAMPLED_CHARACTERS = 1_000_000
_MIN_IMPROVED_TO_WORSENED_RATIO = 3
_MIN_IMPROVED_SPANS_WITHOUT_QUOTES = 3
_MIN_ALIGNED_FRACTION = 0.9
_MIN_SPAN_COUNT_FOR_ALIGNMENT_ERROR = 3


def convert_offsets(content: TextOrWords, spans: list[RawSpan], unit: OffsetUnit) -> list[RawSpan]:
    """Return `spans` with offsets that index `content`, and with exclusive ends."""
    if unit is OffsetUnit.INCLUSIVE:
        return [span._replace(end=span.end + 1) for span in spans]
    if unit is OffsetUnit.CHARACTERS or not spans or not isinstance(content, str):
        return spans
    # For each range that `unit` counts differently: its bounds in `unit`, and the shift after it.
    range_starts, range_ends, cumulative_shifts = [], [], [0]
    for start, end, length_in_unit in _find_differently_counted_ranges(content, unit):
        range_starts.append(start - cumulative_shifts[-1])
        range_ends.append(range_starts[-1] + length_in_unit)
        cumulative_shifts.append(end - range_ends[-1])
    if not range_starts:
        return spans

    def convert_offset(offset: int) -> int:
        return offset + cumulative_shifts[bisect_right(range_ends, offset)]

    def is_inside_character(offset: int) -> bool:
        return bisect_right(range_starts, offset - 1) > bisect_right(range_ends, offset)

    return [
        span._replace(
            start=convert_offset(span.start),
            end=convert_offset(span.end),
            gap_ranges=tuple(
                (convert_offset(start), convert_offset(end)) for start, end in span.gap_ranges
            ),
            splits_character=is_inside_character(span.start) or is_inside_character(span.end),
        )
        for span in spans
    ]


def _find_differently_counted_ranges(text: str, unit: OffsetUnit) -> Iterator[tuple[int, int, int]]:
    """Yield the start, end and length in `unit` of each range that `unit` counts differently."""
    if unit is OffsetUnit.UTF16:
        return ((*match.span(), 2) for match in _ASTRAL_CHARACTER_PATTERN.finditer(text))
    if unit is OffsetUnit.UTF8:
        return (
            (*match.span(), len(match[0].encode())) for match in _NON_ASCII_PATTERN.finditer(text)
        )
    if unit is OffsetUnit.CRLF or text.isascii():
        return ((*match.span(), 1) for match in _CRLF_PATTERN.finditer(text))
    return (
        (grapheme.start(), grapheme.end(), 1)
        for grapheme in _GRAPHEME_PATTERN.finditer(text)
        if len(grapheme[0]) > 1
    )


def matches_quoted_text(text: str, span: RawSpan) -> bool:
    """Tools differ in how they quote white space, and Label Studio escapes a line break."""
    if span.quoted_text is None:
        return True
    covered_text = text[span.start : span.end]
    return covered_text == span.quoted_text or _remove_whitespace(
        covered_text
    ) == _remove_whitespace(span.quoted_text)


def _remove_whitespace(text: str) -> str:
    return "".join(text.replace("\\n", "").split())


def is_on_word_boundaries(text: str, span: RawSpan, checks_unspaced_scripts: bool = False) -> bool:
    """Unless `checks_unspaced_scripts`, any offset in a script without spaces is a boundary."""
    start, end = span.start, span.end
    return (
        0 <= start < end <= len(text)
        and not (span.splits_character or text[start].isspace() or text[end - 1].isspace())
        and not (
            _is_inside_word(text, start, checks_unspaced_scripts)
            or _is_inside_word(text, end, checks_unspaced_scripts)
        )
    )


def _is_inside_word(text: str, offset: int, checks_unspaced_scripts: bool = False) -> bool:
    adjacent_characters = text[max(offset - 1, 0) : offset + 1]
    return (
        len(adjacent_characters) == 2
        and adjacent_characters.isalnum()
        and (checks_unspaced_scripts or not _UNSPACED_SCRIPT_PATTERN.search(adjacent_characters))
    )


def _fits_quote_or_word_boundaries(
    text: str, span: RawSpan, checks_unspaced_scripts: bool = False
) -> bool:
    if span.quoted_text is None:
        return is_on_word_boundaries(text, span, checks_unspaced_scripts)
    return not span.splits_character and span.end <= len(text) and matches_quoted_text(text, span)


@dataclass
class _OffsetUnitComparison:
    """Compares `unit` with character offsets, on the spans for which the two differ."""

    unit: OffsetUnit
    differing_span_count: int = 0
    aligned_span_count: int = 0
    improved_span_count: int = 0
    worsened_span_count: int = 0
    has_improved_quoted_span: bool = False
    example_for_error: tuple[Document, RawSpan, RawSpan] | None = None
    converted_spans: list[RawSpan] = field(default_factory=list)

    def add_document(self, document: Document, spans: list[RawSpan]) -> None:
        text, checks_unspaced_scripts = str(document.content), self.unit is OffsetUnit.UTF16
        converted_spans = convert_offsets(text, spans, self.unit)
        self.converted_spans += converted_spans
        if converted_spans is spans:
            return
        for span, converted_span in zip(spans, converted_spans, strict=True):
            if converted_span == span:
                continue
            was_aligned, is_aligned = (
                _fits_quote_or_word_boundaries(text, span, checks_unspaced_scripts),
                _fits_quote_or_word_boundaries(text, converted_span, checks_unspaced_scripts),
            )
            if self.example_for_error is None or (
                is_aligned > was_aligned and not self.improved_span_count
            ):
                self.example_for_error = document, span, converted_span
            self.differing_span_count += 1
            self.aligned_span_count += is_aligned
            self.improved_span_count += is_aligned > was_aligned
            self.worsened_span_count += was_aligned > is_aligned
            self.has_improved_quoted_span |= (
                is_aligned > was_aligned and span.quoted_text is not None
            )

    @property
    def is_better_than_code_points(self) -> bool:
        if self.improved_span_count <= _MIN_IMPROVED_TO_WORSENED_RATIO * self.worsened_span_count:
            return False
        return (
            self.unit is OffsetUnit.UTF16 or 2 * self.aligned_span_count > self.differing_span_count
        )

    @property
    def is_conclusive(self) -> bool:
        """UTF-16 is as common as code points, so it needs less evidence than the other units."""
        return self.unit is OffsetUnit.UTF16 or (
            (
                self.has_improved_quoted_span
                or self.improved_span_count >= _MIN_IMPROVED_SPANS_WITHOUT_QUOTES
            )
            and self.aligned_span_count >= _MIN_ALIGNED_FRACTION * self.differing_span_count
        )

    def make_ambiguous_unit_error(self) -> FileError:
        assert self.example_for_error
        document, span, converted_span = self.example_for_error
        interpretations = " and ".join(
            f"{quote_excerpt(document.content[shown_span.start : shown_span.end])} with "
            f"{format_option('offsets', offset_unit.value)}"
            for shown_span, offset_unit in (
                (span, OffsetUnit.CHARACTERS),
                (converted_span, self.unit),
            )
        )
        reason = f"the offset unit is ambiguous: a span is {interpretations}; pass one"
        return FileError(document.file_name, document.line_number, reason)


class OffsetUnitDetector:
    """Samples each class of text on which the units differ, wherever it occurs in the file."""

    def __init__(self) -> None:
        self._quote_match_count_by_unit = Counter[OffsetUnit]()
        """The number of spans over words whose quote matches in each unit."""
        self._sampled_documents: list[tuple[Document, list[RawSpan]]] = []
        self._span_count_by_text_class = Counter[tuple[bool, ...]]()
        self._character_count_by_text_class = Counter[tuple[bool, ...]]()
        self._has_astral_character = False

    def add_document(self, document: Document) -> None:
        text = document.content
        spans = [span for annotation in document.annotations for span in annotation.spans]
        if not isinstance(text, str):
            self._count_word_quote_matches(text, spans)
            return
        if not spans:
            return
        annotated_prefix = text if text.isascii() else text[: max(span.end for span in spans) + 2]
        # The class is (has CRLF,), or (has CRLF, has astral character, has combining mark).
        text_class: tuple[bool, ...] = ("\r\n" in annotated_prefix,)
        if not annotated_prefix.isascii():
            has_astral_character = bool(_ASTRAL_CHARACTER_PATTERN.search(annotated_prefix))
            text_class += (
                has_astral_character,
                bool(_COMBINING_MARK_PATTERN.search(annotated_prefix)),
            )
            self._has_astral_character |= has_astral_character
        if (
            self._span_count_by_text_class[text_class] < _MAX_SAMPLED_SPANS
            and self._character_count_by_text_class[text_class] < _MAX_SAMPLED_CHARACTERS
        ):
            self._span_count_by_text_class[text_class] += len(spans)
            self._character_count_by_text_class[text_class] += len(text)
            self._sampled_documents.append((document, spans))

    def _count_word_quote_matches(self, words: list[str], spans: list[RawSpan]) -> None:
        for span in spans if self._quote_match_count_by_unit.total() < _MAX_SAMPLED_SPANS else ():
            if span.quoted_text is None:
                continue
            for unit, end in (
                (OffsetUnit.CHARACTERS, span.end),
                (OffsetUnit.INCLUSIVE, span.end + 1),
            ):
                covered_text = "".join(words[span.start : end])
                if end <= len(words) and _remove_whitespace(covered_text) == _remove_whitespace(
                    span.quoted_text
                ):
                    self._quote_match_count_by_unit[unit] += 1

    def detect_unit_from_quotes(self) -> OffsetUnit:
        """Use only quoted spans, as a system's boundary errors can resemble another unit."""
        detector = OffsetUnitDetector()
        detector._quote_match_count_by_unit = self._quote_match_count_by_unit
        for document, spans in self._sampled_documents:
            quoted_spans = [span for span in spans if span.quoted_text is not None]
            detector.add_document(document._replace(annotations=[Annotation(quoted_spans)]))
        return detector.detect_unit()

    def detect_unit(self) -> OffsetUnit:
        """Raise `FileError` if several units fit the spans, or if none does."""
        quote_match_count_by_unit = self._quote_match_count_by_unit
        if (
            quote_match_count_by_unit[OffsetUnit.INCLUSIVE]
            > _MIN_IMPROVED_TO_WORSENED_RATIO * quote_match_count_by_unit[OffsetUnit.CHARACTERS]
        ):
            return OffsetUnit.INCLUSIVE
        texts_with_misaligned_spans = [
            (str(document.content), misaligned_spans)
            for document, spans in self._sampled_documents
            if (
                misaligned_spans := [
                    raw_span
                    for raw_span in spans
                    if not _fits_quote_or_word_boundaries(str(document.content), raw_span)
                ]
            )
        ]
        if not (texts_with_misaligned_spans or self._has_astral_character):
            return OffsetUnit.CHARACTERS
        # A unit that aligns none of those spans cannot be better, and needs no full comparison.
        comparison_by_unit = {
            unit: _OffsetUnitComparison(unit)
            for unit in OffsetUnit
            if unit is OffsetUnit.UTF16
            or any(
                _fits_quote_or_word_boundaries(text, span)
                for text, spans in texts_with_misaligned_spans
                for span in convert_offsets(text, spans, unit)
            )
        }
        misaligned_span_count = sum(len(spans) for _, spans in texts_with_misaligned_spans)
        for unit, comparison in comparison_by_unit.items():
            for document, spans in self._sampled_documents:
                comparison.add_document(document, spans)
                is_ruled_out = (
                    _MIN_IMPROVED_TO_WORSENED_RATIO * comparison.worsened_span_count
                    >= misaligned_span_count
                )
                if is_ruled_out and unit is not OffsetUnit.UTF16:
                    break
        better_comparisons = [
            comparison
            for comparison in comparison_by_unit.values()
            if comparison.is_better_than_code_points
        ]
        if better_comparisons:
            best_net_improvement = max(
                candidate.improved_span_count - candidate.worsened_span_count
                for candidate in better_comparisons
            )
            best_comparison, *tied_comparisons = (
                candidate
                for candidate in better_comparisons
                if candidate.improved_span_count - candidate.worsened_span_count
                == best_net_improvement
            )
            if not best_comparison.is_conclusive or any(
                candidate.converted_spans != best_comparison.converted_spans
                for candidate in tied_comparisons
            ):
                raise best_comparison.make_ambiguous_unit_error()
            self._check_alignment(best_comparison.unit)
            return best_comparison.unit
        utf16_comparison = comparison_by_unit[OffsetUnit.UTF16]
        if (
            utf16_comparison.differing_span_count
            and utf16_comparison.worsened_span_count
            <= _MIN_IMPROVED_TO_WORSENED_RATIO * utf16_comparison.improved_span_count
        ):
            raise utf16_comparison.make_ambiguous_unit_error()
        if 2 * misaligned_span_count > sum(
            raw_span.quoted_text is None
            for _, spans in self._sampled_documents
            for raw_span in spans
        ):
            self._check_alignment(OffsetUnit.CHARACTERS)
        return OffsetUnit.CHARACTERS

    def _check_alignment(self, unit: OffsetUnit) -> None:
        """Reject offsets that fit no unit, such as 1-based ones or those of another text."""
        unquoted_spans: Sequence[tuple[Document, str, RawSpan]] = [
            (document, str(document.content), span)
            for document, spans in self._sampled_documents
            for span in convert_offsets(document.content, spans, unit)
            if span.quoted_text is None
        ]
        misaligned_examples = [
            (document, text[span.start : span.end])
            for document, text, span in unquoted_spans
            if _is_inside_word(text, span.start) or _is_inside_word(text, span.end)
        ]
        if len(unquoted_spans) >= _MIN_SPAN_COUNT_FOR_ALIGNMENT_ERROR and 2 * len(
            misaligned_examples
        ) > len(unquoted_spans):
            document, covered_text = misaligned_examples[0]
            raise FileError(
                document.file_name,
                document.line_number,
                f"most spans start or end inside a word, such as {quote_excerpt(covered_text)}; "
                "correct "
                f"the offsets, or pass {format_option('offsets', unit.value)} if that is intended",
            )
