"""Sentences from documents with spans."""

import math
import re
import warnings
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Protocol

from ...core.labels import iter_nested_span_labels
from ...core.options import CorpusOptions, OffsetUnit, ReadMode, as_list, get_read_mode
from ...core.sentence import Offsets, Sentence
from ...core.sentence_splitting import split_text, text_to_sentences
from ...core.spans import Span, is_flat
from ...core.tag_parser import TagParser
from ...core.word_splitting import WordStyle, infer_style_from_spans
from ...errors import FileError, SeqTagError, format_option, pluralize
from ..base import ErrorHandler, Reader, ignore_error, raise_error
from .documents import (
    Annotation,
    Document,
    RawSpan,
    RecordSkipReason,
    Tokenization,
    select_gold_spans,
)
from .offsets import OffsetUnitDetector, convert_offsets
from .records import SpanRecordParser
from .schemas import FROM_DATASET_HINT
from .span_validation import SpanChangeKind, SpanChangeLog, SpanValidator

_WORD_STYLE_SAMPLE_SPAN_COUNT = 1000
_MAX_CACHED_CHARACTERS = 1_000_000
_MIN_CONSECUTIVE_EMPTY_RECORDS = 10
_EMPTY_RANGE_P_VALUE_THRESHOLD = 1e-4
_MIN_INTERIOR_EMPTY_RANGE_FRACTION = 0.25


class DocumentSource(Protocol):
    is_labeled: bool
    has_text: bool

    def describe_format(self) -> dict[str, object]: ...

    def read_documents(
        self, on_error: ErrorHandler, skipped_counts: Counter[str]
    ) -> Iterator[Document]: ...


class _FileStatistics:
    """What the first pass collects about a file as a whole."""

    def __init__(self) -> None:
        self.offset_unit_detector = OffsetUnitDetector()
        self.duplicates_by_document_index = defaultdict[int, list[Annotation]](list)
        """By a document's index, the annotations of its later duplicates."""
        self.duplicate_document_indices: set[int] = set()
        self.cached_documents: list[Document] | None = []
        """`None` once the file exceeds `_MAX_CACHED_CHARACTERS`."""
        self._first_index_by_hash: dict[int, int] = {}
        self._annotated_flags = bytearray()

    def observe_documents(self, documents: Iterable[Document]) -> Iterator[Document]:
        cached_character_count = 0
        for document_index, document in enumerate(documents):
            content = document.content
            if self.cached_documents is not None:
                self.cached_documents.append(document)
                if (
                    cached_character_count := cached_character_count + len(content) + 100
                ) > _MAX_CACHED_CHARACTERS:
                    self.cached_documents = None
            self.offset_unit_detector.add_document(document)
            first_occurrence_index = document_index
            if document.deduplication_key is not None:
                document_hash = hash(
                    (
                        document.deduplication_key,
                        content if isinstance(content, str) else tuple(content),
                    )
                )
                first_occurrence_index = self._first_index_by_hash.setdefault(
                    document_hash, document_index
                )
            if first_occurrence_index != document_index:
                self.duplicate_document_indices.add(document_index)
                self.duplicates_by_document_index[first_occurrence_index] += document.annotations
            self._annotated_flags.append(False)
            for annotation in document.annotations:
                if annotation.spans or annotation.is_reviewed:
                    self._annotated_flags[first_occurrence_index] = True
            yield document

    def find_unannotated_range(self) -> range | None:
        """Return the indices of the longest range of empty records, if it seems unannotated."""
        annotated_flags = bytes(
            is_annotated
            for document_index, is_annotated in enumerate(self._annotated_flags)
            if document_index not in self.duplicate_document_indices
        )
        record_count, annotated_record_count = len(annotated_flags), annotated_flags.count(1)
        empty_range_pattern = rb"\x00{%d,}" % _MIN_CONSECUTIVE_EMPTY_RECORDS
        empty_ranges = sorted(
            (range(*match.span()) for match in re.finditer(empty_range_pattern, annotated_flags)),
            key=len,
        )
        if not (empty_ranges and annotated_record_count):
            return None
        longest_range = empty_ranges[-1]
        second_longest_length = len(empty_ranges[-2]) if len(empty_ranges) > 1 else 0
        is_at_file_edge = len(longest_range) > second_longest_length and (
            longest_range.start == 0 or longest_range.stop == record_count
        )
        # True negatives cluster by topic, so an interior range must also be a large fraction.
        if (
            not is_at_file_edge
            and len(longest_range) < _MIN_INTERIOR_EMPTY_RANGE_FRACTION * record_count
        ):
            return None
        # The probability that a random order leaves this gap empty, times the number of gaps.
        log_probability = math.log(1 if is_at_file_edge else annotated_record_count + 1) + sum(
            math.log(1 - len(longest_range) / (record_count - annotated_index))
            for annotated_index in range(annotated_record_count)
        )
        return longest_range if log_probability < math.log(_EMPTY_RANGE_P_VALUE_THRESHOLD) else None


class SpanReader(Reader):
    """Scans the file when it is opened, for its offset unit, duplicates, types and word style."""

    span_change_log: SpanChangeLog
    missing_tags_message = (
        f"has texts but no spans; label it with `seqtag tag` or, {FROM_DATASET_HINT}"
    )

    def __init__(self, name: str, document_source: DocumentSource, options: CorpusOptions) -> None:
        self.name, self.document_source, self._options = name, document_source, options
        self.is_labeled, self.has_text = document_source.is_labeled, document_source.has_text
        should_detect_unit = options.offsets == "auto"
        self._offset_unit = (
            OffsetUnit.CHARACTERS if should_detect_unit else OffsetUnit(options.offsets)
        )
        self._duplicates_by_document_index: dict[int, list[Annotation]] = {}
        self._duplicate_document_indices: set[int] = set()
        self._suggests_dropping_bad_spans = True
        self._document_cache: tuple[list[Document], Counter[str]] | None = None
        # Most files have code point offsets and no duplicates, so the first scan assumes that.
        statistics = _FileStatistics()
        validator = self._scan_documents(statistics)
        if statistics.cached_documents and not self._first_error:
            # Parse a small file only once, as its records may be much larger than their texts.
            skipped_counts = self.skipped_counts.copy()
            del skipped_counts[RecordSkipReason.EMPTY.value]
            self._document_cache = statistics.cached_documents, skipped_counts
        offset_unit = (
            self._detect_offset_unit(statistics.offset_unit_detector)
            if should_detect_unit
            else self._offset_unit
        )
        if offset_unit is not self._offset_unit or statistics.duplicate_document_indices:
            self._offset_unit, self._duplicate_document_indices = (
                offset_unit,
                statistics.duplicate_document_indices,
            )
            self._duplicates_by_document_index = dict(statistics.duplicates_by_document_index)
            validator = self._scan_documents()
        if self._first_error and 2 * validator.invalid_span_count > validator.span_count:
            self._suggests_dropping_bad_spans = False
            self._scan_documents()
        if not self._first_error and get_read_mode(options) is ReadMode.GOLD:
            self._reject_unfinished_annotation(statistics)

    def _detect_offset_unit(self, detector: OffsetUnitDetector) -> OffsetUnit:
        if get_read_mode(self._options) is not ReadMode.PREDICTIONS:
            return detector.detect_unit()
        if (
            isinstance(self.document_source, SpanRecordParser)
            and self.document_source.declares_utf16_offsets()
        ):
            return OffsetUnit.UTF16
        quote_based_unit = detector.detect_unit_from_quotes()
        with suppress(FileError):
            if (boundary_based_unit := detector.detect_unit()) is not quote_based_unit:
                warnings.warn(
                    f"{self.name}: scoring the offsets as {quote_based_unit.value}, "
                    "although many spans split "
                    f"a word; pass {format_option('offsets', boundary_based_unit.value)} if the "
                    "system uses that unit",
                    stacklevel=1,
                )
        return quote_based_unit

    def _scan_documents(self, statistics: _FileStatistics | None = None) -> SpanValidator:
        self.tag_parser = TagParser({"O": 1}, self._options)
        self.nested_span_labels = frozenset()
        self._first_error: SeqTagError | None = None
        self._has_words = False
        validator = self._create_validator()
        word_style_sample: list[tuple[str, list[Offsets]]] = []
        sampled_span_count = 0
        for document, _, spans in self._read_documents_with_spans(
            self._store_first_error, validator, statistics
        ):
            content = document.content
            self._has_words = self._has_words or bool(
                WordStyle().find_word_offsets("".join(content))
            )
            if not is_flat(spans):
                self.nested_span_labels = self.nested_span_labels.union(
                    iter_nested_span_labels(spans)
                )
            if (
                spans
                and sampled_span_count < _WORD_STYLE_SAMPLE_SPAN_COUNT
                and isinstance(content, str)
            ):
                word_style_sample.append((content, [(span.start, span.end) for span in spans]))
                sampled_span_count += len(spans)
        self.word_style = self._inferred_word_style = infer_style_from_spans(word_style_sample)
        return validator

    def _store_first_error(self, error: SeqTagError) -> None:
        self._first_error = self._first_error or error

    def _reject_unfinished_annotation(self, statistics: _FileStatistics) -> None:
        if not self._has_words and (
            unannotated_count := self.skipped_counts[RecordSkipReason.UNANNOTATED.value]
        ):
            reason = (
                f"there is no gold annotation in {pluralize(unannotated_count, 'record')}; "
                "annotate them"
            )
            raise FileError(self.name, None, reason)
        if self._options.empty_records == "auto" and (
            empty_range := statistics.find_unannotated_range()
        ):
            raise FileError(
                self.name,
                None,
                f"{len(empty_range):,} consecutive records, "
                f"from document {empty_range.start + 1:,}, "
                "have no spans, as in an unfinished project; pass "
                f"{format_option('empty_records', 'drop')} to exclude all records without "
                f"spans, or {format_option('empty_records', 'keep')} if they have no entities",
            )

    def infer_word_style(self) -> WordStyle:
        return self._inferred_word_style if self.has_text else super().infer_word_style()

    def validate_file(self) -> bool:
        if self._first_error:
            raise self._first_error
        return self._has_words

    def describe_format(self) -> dict[str, object]:
        return {
            **self.document_source.describe_format(),
            "offsets": self._offset_unit.value if self.has_text else "words",
        }

    def _create_validator(self) -> SpanValidator:
        return SpanValidator(self.tag_parser, self._options, self._suggests_dropping_bad_spans)

    def _read_documents_with_spans(
        self,
        on_error: ErrorHandler,
        validator: SpanValidator,
        statistics: _FileStatistics | None = None,
    ) -> Iterator[tuple[Document, list[RawSpan], list[Span]]]:
        """Yield each document once, with its spans before and after validation."""
        cached_documents, skipped_counts = self._document_cache or (None, Counter())
        self.skipped_counts, self.span_change_log = skipped_counts.copy(), validator.change_log
        documents = cached_documents or self.document_source.read_documents(
            on_error, self.skipped_counts
        )
        if statistics:
            documents = statistics.observe_documents(documents)
        preferred_annotators = [
            str(annotator_name) for annotator_name in as_list(self._options.annotator)
        ]
        drops_empty_records = (
            self._options.empty_records == "drop"
            and self.is_labeled
            and get_read_mode(self._options) is ReadMode.GOLD
        )
        for document_index, document in enumerate(documents):
            if document_index in self._duplicate_document_indices:
                self.skipped_counts[RecordSkipReason.REPEATED.value] += 1
                continue
            annotations = document.annotations + self._duplicates_by_document_index.get(
                document_index, []
            )
            try:
                raw_spans = select_gold_spans(annotations, preferred_annotators)
                raw_spans = convert_offsets(document.content, raw_spans, self._offset_unit)
                spans = validator.validate_spans(
                    document.content, raw_spans, document.line_number or 1
                )
            except SeqTagError as error:
                message_prefix = (
                    f"record {document.record_number}: " if document.record_number else ""
                )
                on_error(
                    FileError(document.file_name, document.line_number, f"{message_prefix}{error}")
                )
                continue
            if drops_empty_records and not raw_spans:
                self.skipped_counts[RecordSkipReason.EMPTY.value] += 1
            else:
                yield document, raw_spans, spans

    def read_sentences(self, on_error: ErrorHandler = raise_error) -> Iterator[Sentence]:
        for document, raw_spans, spans in self._read_documents_with_spans(
            on_error, self._create_validator()
        ):
            content, line_number = document.content, document.line_number or 1
            if isinstance(content, str):
                sentences_with_spans = _assign_spans_to_sentences(
                    _split_document(content, document.tokenization, spans, self.word_style), spans
                )
            else:
                sentences_with_spans = [(Sentence(content), spans)] if content else []
            if not sentences_with_spans:
                self.skipped_counts[RecordSkipReason.BLANK_TEXT.value] += 1
            remaining_scores = self._get_span_confidences(raw_spans, spans, line_number)
            for sentence, word_spans in sentences_with_spans:
                yield Sentence(
                    sentence.words,
                    word_spans if self.is_labeled else None,
                    document=document.id,
                    line_numbers=[line_number] * len(sentence.words),
                    offsets=sentence.offsets,
                    text=sentence.text,
                    scores=remaining_scores[: len(word_spans)],
                )
                remaining_scores = remaining_scores[len(word_spans) :]

    def _get_span_confidences(
        self, raw_spans: list[RawSpan], spans: list[Span], line_number: int
    ) -> tuple[float, ...]:
        """Return one score for each span, or none if any span lacks one."""
        if not raw_spans or raw_spans[0].score is None:
            return ()
        score_by_span = {
            (
                raw_span.start,
                raw_span.end,
                self.tag_parser.parse_type(raw_span.type, line_number),
            ): raw_span.score
            for raw_span in raw_spans
            if raw_span.type
        }
        scores = tuple(score for span in spans if (score := score_by_span.get(span)) is not None)
        return scores if len(scores) == len(spans) else ()

    def collect_span_changes(self) -> SpanChangeLog:
        for document, _, spans in self._read_documents_with_spans(
            ignore_error, self._create_validator()
        ):
            if spans and isinstance(text := document.content, str):
                offsets_per_sentence = [
                    sentence.offsets
                    for sentence in _split_document(
                        text, document.tokenization, (), self.word_style
                    )
                ]
                word_boundaries = {
                    offset
                    for word_ranges in offsets_per_sentence
                    for word_range in word_ranges
                    for offset in word_range
                }
                sentence_starts = [word_ranges[0][0] for word_ranges in offsets_per_sentence]
                for span in spans:
                    if not {span.start, span.end} <= word_boundaries:
                        self.span_change_log.add_span(SpanChangeKind.SPLITS_WORD, text, span)
                    if bisect_left(sentence_starts, span.start + 1) < bisect_left(
                        sentence_starts, span.end
                    ):
                        self.span_change_log.add_span(SpanChangeKind.JOINS_SENTENCES, text, span)
        return self.span_change_log


def _split_document(
    text: str, tokenization: Tokenization | None, spans: Sequence[Span], word_style: WordStyle
) -> Iterator[Sentence]:
    """Yield sentences whose texts concatenate to `text`, with no boundary inside a span."""
    if tokenization is None:
        yield from text_to_sentences(
            text, word_style, protected_ranges=[span[:2] for span in spans]
        )
        return
    word_offsets, sentence_starts = tokenization
    if sentence_starts is None:
        sentence_starts = [offsets[0][0] for offsets in split_text(text, word_style)]
    boundary_indices = {bisect_left(word_offsets, (start,)) for start in sentence_starts}
    for start, end, _ in spans:
        boundary_indices.difference_update(
            range(bisect_left(word_offsets, (start + 1,)), bisect_left(word_offsets, (end,)))
        )
    for start_index, stop_index in pairwise(sorted({0, *boundary_indices, len(word_offsets)})):
        offsets = word_offsets[start_index:stop_index]
        text_start = offsets[0][0] if start_index else 0
        text_end = word_offsets[stop_index][0] if stop_index < len(word_offsets) else len(text)
        words = [text[start:end] for start, end in offsets]
        yield Sentence(words, offsets=offsets, text=text[text_start:text_end])


def _assign_spans_to_sentences(
    sentences: Iterable[Sentence], spans: Sequence[Span]
) -> list[tuple[Sentence, list[Span]]]:
    """Return each sentence with its spans, converted from character offsets to word indices."""
    sentences_with_spans, span_index = [], 0
    for sentence in sentences:
        word_offsets, word_spans = sentence.offsets, []
        while span_index < len(spans) and spans[span_index].start < word_offsets[-1][1]:
            start, end, entity_type = spans[span_index]
            start_word_index, stop_word_index = (
                bisect_left(word_offsets, (start + 1,)) - 1,
                bisect_left(word_offsets, (end,)),
            )
            word_spans.append(Span(start_word_index, stop_word_index, entity_type))
            span_index += 1
        sentences_with_spans.append((sentence, word_spans))
    return sentences_with_spans
