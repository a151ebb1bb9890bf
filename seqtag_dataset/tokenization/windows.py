"""Fits sentences to a model's length: groups short ones, and splits long ones into windows."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ..core.labels import TagVocabulary
from ..core.sentence import Sentence
from ..core.spans import Span
from ..errors import DataError, format_option, quote_excerpt
from ..metrics.alignment import concatenate_sentences, get_text_offset
from .example_encoder import ExampleEncoder
from .word_encoder import count_tokens

_INITIAL_WINDOW_WORD_COUNT = 128

StartIndexAndWindow = tuple[int, Sentence]
"""The index of a window's first word in its sentence, and the window."""


class LengthLimits(NamedTuple):
    max_source_length: int
    max_target_length: int
    max_total_length: int
    """For a decoder-only model, which reads source and target as one sequence."""

    def allows_lengths(self, source_length: Any, target_length: Any) -> Any:
        """Takes integers or arrays."""
        return (
            (source_length <= self.max_source_length)
            & (target_length <= self.max_target_length)
            & (source_length + target_length <= self.max_total_length)
        )


class WindowSplitter:
    """Splits sentences that exceed the length limits, so that nothing is truncated.

    With `ignore_gold_spans`, each window reserves tokens for the longest possible target.
    """

    def __init__(
        self, example_encoder: ExampleEncoder, length_limits: LengthLimits, ignore_gold_spans: bool
    ) -> None:
        self._example_encoder, self._length_limits = example_encoder, length_limits
        self._ignore_gold_spans = ignore_gold_spans

    def is_length_bound_within_limits(
        self, overhead_token_count: Any, byte_count: Any, word_count: Any
    ) -> Any:
        """Test without tokenizing: a word has at most one token per byte, and two for its space.

        `byte_count` covers the words, one separator between each two, and normalization growth.
        Takes integers or arrays.
        """
        text_token_count_bound = byte_count + word_count + 1
        target_length_bound = self._example_encoder.estimate_target_length_bound(
            text_token_count_bound, word_count
        )
        return self._length_limits.allows_lengths(
            text_token_count_bound + overhead_token_count, target_length_bound
        )

    def estimate_normalization_extra_bytes(self, text: str) -> int:
        """Bound the bytes that a normalizer adds: one ligature can expand to 18 letters."""
        if text.isascii() or not self._example_encoder.word_encoder.text_encoder.has_normalizer:
            return 0
        normalized_text = unicodedata.normalize("NFKD", text).lower()
        return max(0, _count_utf8_bytes(normalized_text) - _count_utf8_bytes(text))

    def split_sentences(self, sentences: Sequence[Sentence]) -> list[list[StartIndexAndWindow]]:
        """Return each sentence's windows, which do not overlap."""
        possibly_long_indices = [
            sentence_index
            for sentence_index, sentence in enumerate(sentences)
            if not self._is_guaranteed_to_fit(sentence)
        ]
        within_limit_flags = self._compute_within_limit_flags(
            [sentences[sentence_index] for sentence_index in possibly_long_indices]
        )
        too_long_indices = {
            sentence_index
            for sentence_index, is_within_limits in zip(
                possibly_long_indices, within_limit_flags, strict=True
            )
            if not is_within_limits
        }
        return [
            list(self._split_long_sentence(sentence))
            if sentence_index in too_long_indices
            else [(0, sentence)]
            for sentence_index, sentence in enumerate(sentences)
        ]

    def split_with_overlap(self, sentence: Sentence) -> Iterator[StartIndexAndWindow]:
        """For inference: yield windows that share a quarter of their words, for context.

        A word that fits in no window is truncated.
        """
        window_start, word_count = 0, len(sentence.words)
        if word_count and self._is_guaranteed_to_fit(sentence):
            yield 0, sentence
            return
        while window_start < word_count:
            window_end = self._find_window_end(sentence, window_start)
            if window_end > window_start:
                yield window_start, _slice_sentence(sentence, window_start, window_end)
            else:
                word, window_end = sentence.words[window_start], window_start + 1
                while word and not self._is_within_limits(Sentence([word], None, sentence.prompt)):
                    word = word[: len(word) // 2]
                window = Sentence([word], None, sentence.prompt)
                self.check_first_word_fits(window)
                yield window_start, window
            window_start = (
                window_end
                if window_end == word_count
                else window_end - (window_end - window_start) // 4
            )

    def check_first_word_fits(self, sentence: Sentence) -> None:
        if self._find_window_end(sentence, 0) == 0:
            raise self._make_no_word_fits_error(sentence, 0)

    def _split_long_sentence(self, sentence: Sentence) -> Iterator[StartIndexAndWindow]:
        window_start, word_count, spans = 0, len(sentence.words), sentence.spans
        while window_start < word_count:
            if spans and not self._ignore_gold_spans:
                # Keep only the spans that can be in this window, so that splitting is linear.
                first_span_index = bisect_left(spans, (window_start,))
                end_span_index = bisect_left(
                    spans, (window_start + self._length_limits.max_source_length,)
                )
                sentence = sentence._replace(spans=spans[first_span_index:end_span_index])
            window_end = self._find_window_end(sentence, window_start)
            if window_end == window_start:
                raise self._make_no_word_fits_error(sentence, window_start)
            if window_end < word_count and not self._ignore_gold_spans:
                window_end = _move_end_before_crossing_span(sentence, window_start, window_end)
            yield window_start, _slice_sentence(sentence, window_start, window_end)
            window_start = window_end

    def _find_window_end(self, sentence: Sentence, window_start: int) -> int:
        """Return the end of the longest window, which is its start if no word fits."""
        word_count = len(sentence.words)
        if self._ignore_gold_spans:
            sentence = sentence._replace(spans=None)

        def is_window_too_long(window_end: int) -> bool:
            return not self._is_within_limits(_slice_sentence(sentence, window_start, window_end))

        # Exponential search keeps the cost proportional to the window, not to the sentence.
        last_fitting_end, window_end = (
            window_start,
            min(window_start + _INITIAL_WINDOW_WORD_COUNT, word_count),
        )
        while not is_window_too_long(window_end):
            if window_end == word_count:
                return window_end
            last_fitting_end, window_end = (
                window_end,
                min(2 * window_end - window_start, word_count),
            )
        return (
            bisect_left(range(window_end), True, last_fitting_end + 1, key=is_window_too_long) - 1
        )

    def _is_guaranteed_to_fit(self, sentence: Sentence) -> bool:
        text = " ".join(sentence.words)
        byte_count = _count_utf8_bytes(text) + self.estimate_normalization_extra_bytes(text)
        overhead_token_count = self._example_encoder.count_source_overhead_tokens(sentence.prompt)
        return self.is_length_bound_within_limits(
            overhead_token_count, byte_count, len(sentence.words)
        )

    def _is_within_limits(self, sentence: Sentence) -> bool:
        return self._compute_within_limit_flags([sentence])[0]

    def _compute_within_limit_flags(self, sentences: Sequence[Sentence]) -> list[bool]:
        """Tokenize the sentences, and return whether each is within the limits."""
        example_encoder = self._example_encoder
        if self._ignore_gold_spans:
            sentences = [sentence._replace(spans=None) for sentence in sentences]
        _, source_ids, target_ids = example_encoder.encode_sentences(sentences)
        if self._ignore_gold_spans:
            target_lengths = [
                example_encoder.compute_max_target_length(sentence.words) for sentence in sentences
            ]
        else:
            target_lengths = list(map(count_tokens, target_ids))
        return list(
            map(self._length_limits.allows_lengths, map(count_tokens, source_ids), target_lengths)
        )

    def _make_no_word_fits_error(self, sentence: Sentence, word_index: int) -> DataError:
        smallest_length_limit = min(self._length_limits)
        if self._is_within_limits(Sentence(["a"], [], sentence.prompt)):
            return DataError(
                f"the word {quote_excerpt(sentence.words[word_index])} does not fit in "
                f"{smallest_length_limit} tokens; {_format_increase_limits_hint()}"
            )
        overhead_token_count = (
            self._example_encoder.count_source_overhead_tokens(sentence.prompt) - 1
        )
        return DataError(
            f"the prompt and special tokens take {overhead_token_count} tokens, "
            f"so no word fits within the limit of {smallest_length_limit}; shorten the prompt, "
            f"or {_format_increase_limits_hint()}"
        )


def _move_end_before_crossing_span(sentence: Sentence, window_start: int, window_end: int) -> int:
    for span in sentence.spans or ():
        if span.start < window_end < span.end:
            if span.start > window_start:
                return span.start
            entity_text = quote_excerpt(" ".join(sentence.words[span.start : span.end]))
            raise DataError(
                f"the entity {entity_text} does not fit in one window; "
                f"{_format_increase_limits_hint()}"
            )
    return window_end


def _slice_sentence(sentence: Sentence, window_start: int, window_end: int) -> Sentence:
    clipped_spans = sentence.spans and [
        Span(
            max(span_start, window_start) - window_start,
            min(span_end, window_end) - window_start,
            entity_type,
        )
        for span_start, span_end, entity_type in sentence.spans
        if span_start < window_end and span_end > window_start
    ]
    return Sentence(sentence.words[window_start:window_end], clipped_spans, sentence.prompt)


def _count_utf8_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def _format_increase_limits_hint() -> str:
    option_names = f"{format_option('max_source_length')} and {format_option('max_target_length')}"
    return f"increase {option_names}, up to the model's maximum length"


_BLANK_LINE_PATTERN = re.compile(r"(?:\r\n|\r(?!\n)|\n)[^\S\r\n]*[\r\n]")
_PER_WORD_COLUMNS = ("tokens", "ner_tags", "offsets")


def group_adjacent_sentences(
    sentences: Iterable[Sentence], max_group_words: int
) -> Iterator[list[Sentence]]:
    """Yield runs of adjacent sentences of one paragraph, with at most `max_group_words` in total.

    A sentence that is longer, or has no document text, is a group of its own.
    """
    sentence_group: list[Sentence] = []
    group_word_count = 0
    text_offset = None
    for sentence in sentences:
        group_word_count += len(sentence.words)
        previous_text_offset = text_offset
        text_offset = get_text_offset(sentence) if max_group_words and sentence.words else None
        if sentence_group and (
            group_word_count > max_group_words
            or not _is_next_in_paragraph(
                sentence_group[-1], previous_text_offset, sentence, text_offset
            )
        ):
            yield sentence_group
            sentence_group, group_word_count = [], len(sentence.words)
        sentence_group.append(sentence)
    if sentence_group:
        yield sentence_group


def _is_next_in_paragraph(
    previous_sentence: Sentence,
    previous_text_offset: int | None,
    sentence: Sentence,
    text_offset: int | None,
) -> bool:
    """`seqtag tag` reads a file by paragraphs, so no group may cross a paragraph boundary."""
    previous_text = previous_sentence.text
    if previous_text_offset is None or previous_text is None:
        return False
    last_word_end_offset = previous_sentence.offsets[-1][1] - previous_text_offset
    return (
        previous_sentence.document == sentence.document
        and previous_sentence.prompt == sentence.prompt
        and (previous_sentence.spans is None) == (sentence.spans is None)
        and text_offset == previous_text_offset + len(previous_text)
        and not _BLANK_LINE_PATTERN.search(previous_text, last_word_end_offset)
    )


def merge_sentence_group(sentence_group: list[Sentence]) -> Sentence:
    merged_sentence = (
        concatenate_sentences(sentence_group) if len(sentence_group) > 1 else sentence_group[0]
    )
    return (
        merged_sentence._replace(spans=None) if sentence_group[0].spans is None else merged_sentence
    )


def merge_adjacent_rows(
    tag_vocabulary: TagVocabulary,
    max_group_words: int,
    batch: Mapping[str, list[Any]],
    row_indices: list[int],
) -> dict[str, list[Any]]:
    """Return one row for each sentence group. A per-sentence column keeps its first value."""
    from ..data.schema import rows_to_sentences

    merged_batch: dict[str, list[Any]] = {column_name: [] for column_name in batch}
    group_start = 0
    for sentence_group in group_adjacent_sentences(
        rows_to_sentences(batch, tag_vocabulary), max_group_words
    ):
        for column_name, column_values in batch.items():
            group_values = column_values[group_start : group_start + len(sentence_group)]
            merged_batch[column_name].append(_merge_column_values(column_name, group_values))
        group_start += len(sentence_group)
    return merged_batch


def _merge_column_values(column_name: str, group_values: list[Any]) -> Any:
    if len(group_values) == 1:
        return group_values[0]
    if column_name == "text":
        return "".join(group_values)
    if column_name == "inner_tags":
        return [
            list(chain(*level_tags_per_sentence))
            for level_tags_per_sentence in zip(*group_values, strict=True)
        ]
    return list(chain(*group_values)) if column_name in _PER_WORD_COLUMNS else group_values[0]
