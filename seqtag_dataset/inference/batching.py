"""From a stream of documents to model batches: buffering, encoding and sorting by length."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import neg
from typing import NamedTuple, TypeVar

import numpy as np

from ..core.sentence import Sentence
from ..core.word_splitting import WordStyle
from ..tokenization.classification import EncodedWindowArrays, TokenClassificationExampleEncoder
from ..tokenization.transform import SeqTagTransform
from ..tokenization.windows import LengthLimits, WindowSplitter, group_adjacent_sentences
from ..tokenization.word_encoder import count_tokens
from .batch_splitting import texts_to_sentences
from .predictor import EncodedSentenceGroup, EncodedWindow, ProgressCallback
from .window_merging import select_window_words

TextOrSentences = str | Iterable[Sentence]
"""A document: raw text, or its sentences."""

SentenceGroup = list[Sentence]
"""Sentences that the model reads together. A group never spans two buffers."""

_WindowResult = TypeVar("_WindowResult")
BatchFunction = Callable[[Sequence[EncodedWindow]], Sequence[_WindowResult | None]]
"""Returns a result for each window of a batch, or `None` to leave it to the next function."""

GPU_MAX_BATCH_TOKENS = 16384
# Enough batches for sorting by length to leave little padding.
_BATCHES_PER_BUFFER = 32
_MIN_DEFAULT_BATCH_SIZE = 32
# Bounds the memory of a buffer of unusually long sentences.
_NOMINAL_CHARACTERS_PER_SENTENCE = 200
# A window that is shorter than this fraction of a batch's longest would be mostly padding.
_MIN_FRACTION_OF_LONGEST_WINDOW = 0.5


class SentenceBuffer(NamedTuple):
    """Consecutive sentences, of many documents or of a part of one."""

    sentences: list[Sentence]
    groups: list[SentenceGroup]
    """The same sentences in groups, except the empty ones."""
    document_ends: list[int]
    """For each document that ends in this buffer, the index after its last sentence."""


def get_buffer_capacity(batch_size: int | None, default_batch_size: int = 0) -> int:
    """Return the number of sentences in a buffer."""
    return _BATCHES_PER_BUFFER * (batch_size or max(default_batch_size, _MIN_DEFAULT_BATCH_SIZE))


def split_documents(
    documents: Iterable[TextOrSentences], word_style: WordStyle, buffer_capacity: int
) -> Iterator[Iterable[Sentence]]:
    """Yield each document's sentences. Consecutive texts are split together."""
    texts: list[str] = []
    character_count, max_character_count = 0, buffer_capacity * _NOMINAL_CHARACTERS_PER_SENTENCE
    for document in documents:
        if isinstance(document, str):
            texts.append(document)
            character_count += len(document)
            if len(texts) < buffer_capacity and character_count < max_character_count:
                continue
        if texts:
            yield from texts_to_sentences(texts, word_style)
            texts, character_count = [], 0
        if not isinstance(document, str):
            yield document
    yield from texts_to_sentences(texts, word_style)


def fill_buffers(
    documents: Iterable[Iterable[Sentence]], context_word_count: int, buffer_capacity: int
) -> Iterator[SentenceBuffer]:
    """Group the sentences that share context, and read the groups into bounded buffers."""
    sentences, groups, document_ends = buffer = SentenceBuffer([], [], [])
    character_count, max_character_count = 0, buffer_capacity * _NOMINAL_CHARACTERS_PER_SENTENCE
    for document in documents:
        # `None` marks the end of the document.
        for group in chain(group_adjacent_sentences(document, context_word_count), [None]):
            if group is None:
                document_ends.append(len(sentences))
            else:
                sentences += group
                if group[0].words:
                    groups.append(group)
                for sentence in group:
                    character_count += len("".join(sentence.words))
            if (
                len(sentences) >= buffer_capacity
                or len(document_ends) >= buffer_capacity
                or character_count >= max_character_count
            ):
                yield buffer
                sentences, groups, document_ends = buffer = SentenceBuffer([], [], [])
                character_count = 0
    if sentences or document_ends:
        yield buffer


class SentenceGroupEncoder:
    """Splits groups of sentences into windows that fit the model, and encodes each window once."""

    def __init__(self, transform: SeqTagTransform, max_positions: int | None) -> None:
        self._example_encoder, self._word_style = (
            transform.example_encoder,
            transform.settings.word_style,
        )
        length_limits = transform.length_limits
        if max_positions:
            length_limits = LengthLimits(
                min(length_limits.max_source_length, max_positions),
                min(length_limits.max_target_length, max_positions),
                min(
                    length_limits.max_total_length,
                    self._example_encoder.get_max_total_length(max_positions),
                ),
            )
        self.length_limits = length_limits
        self._window_splitter = WindowSplitter(
            transform.example_encoder, length_limits, ignore_gold_spans=True
        )

    def encode_groups(
        self, sentence_groups: Sequence[SentenceGroup], prompt: str
    ) -> list[EncodedSentenceGroup]:
        words_by_group = list(map(self._normalize_words, sentence_groups))
        # One tokenizer call for a whole buffer is far faster than one for each sentence.
        word_cache = self._example_encoder.word_encoder.mid_sentence_cache
        word_cache.encode_words(list(chain.from_iterable(words_by_group)))
        windows_by_group = [
            list(self._window_splitter.split_with_overlap(Sentence(words, None, prompt)))
            for words in words_by_group
        ]
        windows = list(chain.from_iterable(windows_by_group))
        first_word_indices = [first_word_index for first_word_index, _ in windows]
        window_sentences = [sentence for _, sentence in windows]
        encoded_batch = self._example_encoder.encode_sentences(window_sentences)
        encoded_windows = map(
            EncodedWindow,
            first_word_indices,
            window_sentences,
            encoded_batch.source_ids,
            encoded_batch.word_token_ids,
        )
        return [
            EncodedSentenceGroup(sentence_group, list(islice(encoded_windows, len(group_windows))))
            for sentence_group, group_windows in zip(sentence_groups, windows_by_group, strict=True)
        ]

    def encode_group_arrays(
        self, sentence_groups: Sequence[SentenceGroup]
    ) -> tuple[EncodedWindowArrays, np.ndarray]:
        """For a token classifier: return the windows, and each group's last window index.

        A word that is in several windows has one first token, where it has the most context.
        """
        words_by_group = list(map(self._normalize_words, sentence_groups))
        encoded_windows = self._encode_window_arrays(words_by_group)
        is_too_long = encoded_windows.window_token_counts > self.length_limits.max_source_length
        if not is_too_long.any():
            return encoded_windows, np.arange(len(sentence_groups))
        words_by_window: list[list[str]] = []
        last_window_indices, selected_word_indices, window_word_count = [], [], 0
        for words, needs_splitting in zip(words_by_group, is_too_long.tolist(), strict=True):
            windows = [(0, Sentence(words))]
            if needs_splitting:
                windows = list(self._window_splitter.split_with_overlap(Sentence(words)))
                window_bounds = [(start, start + len(window.words)) for start, window in windows]
                selected_word_indices.append(window_word_count + select_window_words(window_bounds))
            else:
                selected_word_indices.append(
                    np.arange(window_word_count, window_word_count + len(words))
                )
            for _, window in windows:
                words_by_window.append(window.words)
                window_word_count += len(window.words)
            last_window_indices.append(len(words_by_window) - 1)
        encoded_windows = self._encode_window_arrays(words_by_window)
        first_token_indices = encoded_windows.first_token_indices[
            np.concatenate(selected_word_indices)
        ]
        return (
            encoded_windows._replace(first_token_indices=first_token_indices),
            np.array(last_window_indices),
        )

    def _encode_window_arrays(self, words_by_window: list[list[str]]) -> EncodedWindowArrays:
        assert isinstance(self._example_encoder, TokenClassificationExampleEncoder)
        return self._example_encoder.encode_window_arrays(
            list(chain.from_iterable(words_by_window)), np.fromiter(map(len, words_by_window), int)
        )

    def _normalize_words(self, sentence_group: SentenceGroup) -> list[str]:
        """Words of raw text get the corpus's Unicode form. Pre-split words stay as given."""
        words = sentence_group[0].words
        if len(sentence_group) > 1:
            words = list(chain.from_iterable(sentence.words for sentence in sentence_group))
        return self._word_style.normalize_words(words) if sentence_group[0].offsets else words


def run_in_batches(
    encoded_groups: Sequence[EncodedSentenceGroup],
    batch_function_chain: Sequence[BatchFunction[_WindowResult]],
    batch_size: int | None,
    max_batch_tokens: int,
    on_progress: ProgressCallback,
) -> list[list[_WindowResult]]:
    """Run the windows longest first, and return each group's results in its windows' order.

    Each function gets the windows for which the functions before it returned `None`.
    """
    windows = [window for sentence_group in encoded_groups for window in sentence_group.windows]
    # A group's sentences count as finished with its last window.
    finished_sentence_counts = [
        len(sentence_group.sentences) * (window is sentence_group.windows[-1])
        for sentence_group in encoded_groups
        for window in sentence_group.windows
    ]
    window_token_counts = [count_tokens(window.input_id_bytes) for window in windows]
    pending_window_indices = sorted(
        range(len(windows)), key=window_token_counts.__getitem__, reverse=True
    )
    result_by_window_index: dict[int, _WindowResult] = {}
    for run_batch in batch_function_chain:
        pending_lengths = [
            window_token_counts[window_index] for window_index in pending_window_indices
        ]
        for batch_slice in slice_batches(pending_lengths, batch_size, max_batch_tokens):
            batch_window_indices = pending_window_indices[batch_slice]
            index_result_pairs = zip(
                batch_window_indices,
                run_batch([windows[window_index] for window_index in batch_window_indices]),
                strict=True,
            )
            result_by_window_index.update(
                (window_index, result)
                for window_index, result in index_result_pairs
                if result is not None
            )
            on_progress(
                sum(
                    finished_sentence_counts[window_index]
                    for window_index in batch_window_indices
                    if window_index in result_by_window_index
                )
            )
        pending_window_indices = [
            window_index
            for window_index in pending_window_indices
            if window_index not in result_by_window_index
        ]
    ordered_results = map(result_by_window_index.pop, range(len(windows)))
    return [
        list(islice(ordered_results, len(sentence_group.windows)))
        for sentence_group in encoded_groups
    ]


def slice_batches(
    descending_lengths: Sequence[int],
    batch_size: int | None,
    max_batch_tokens: int,
    limits_padding: bool = True,
) -> Iterator[slice]:
    """Without a `batch_size`, a batch holds one row or at most `max_batch_tokens` with padding."""
    batch_start, row_count = 0, len(descending_lengths)
    while batch_start < row_count:
        max_length = descending_lengths[batch_start]
        batch_end = batch_start + (batch_size or max(1, max_batch_tokens // max_length))
        if limits_padding and not batch_size:
            min_length = _MIN_FRACTION_OF_LONGEST_WINDOW * max_length
            batch_end = bisect_right(
                descending_lengths, -min_length, batch_start, min(batch_end, row_count), key=neg
            )
        yield slice(batch_start, batch_end)
        batch_start = batch_end
