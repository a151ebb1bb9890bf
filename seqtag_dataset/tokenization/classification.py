"""The example encoder for token classification."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..core.labels import LabelVocabulary, TagVocabulary
from ..core.sentence import Sentence
from ..core.settings import Settings
from .batch_fields import IGNORE_INDEX, ByteRowsByField, split_into_byte_rows
from .example_encoder import EncodedBatch, ExampleEncoder, count_tokens_per_word, get_word_indices
from .templates import get_surrounding_special_ids
from .text_encoder import TOKEN_ID_DTYPE
from .word_encoder import TextOrTokenId, WordEncoder, count_tokens


class EncodedWindowArrays(NamedTuple):
    """The model's inputs for many windows, as flat arrays."""

    token_ids: np.ndarray
    """The windows' concatenated ids, with their special tokens."""
    window_token_counts: np.ndarray
    first_token_indices: np.ndarray
    """For each word, the index of its first token in `token_ids`."""


class TokenClassificationExampleEncoder(ExampleEncoder):
    """Labels each word's first token, and with `label_all_tokens` its continuation tokens too."""

    supported_transform_options = ("label_all_tokens", "context_words")

    def __init__(self, tokenizer: Any, settings: Settings, label_all_tokens: bool = False) -> None:
        super().__init__(WordEncoder(tokenizer, ()), *get_surrounding_special_ids(tokenizer))
        self.spacing = settings.spacing
        self.label_vocabulary = LabelVocabulary(
            TagVocabulary(settings.tag_name_by_type), settings.nested_span_labels
        )
        self._continuation_id_by_label_id = (
            np.array(self.label_vocabulary.continuation_label_ids) if label_all_tokens else None
        )
        self._needs_token_type_ids = "token_type_ids" in tokenizer.model_input_names

    def _get_prefix_segments(self, prompt: str) -> list[TextOrTokenId]:
        """A token classifier does not read the prompt."""
        return [""]

    def encode_window_arrays(
        self, words: list[str], window_word_counts: np.ndarray
    ) -> EncodedWindowArrays:
        """Encode the concatenated `words` of windows. No window is empty."""
        window_ends = window_word_counts.cumsum()
        window_starts = window_ends - window_word_counts
        first_words, mid_sentence_words = [], words.copy()
        for start in window_starts.tolist():
            first_words.append(words[start])
            # A placeholder, so that a first word is tokenized in only one form.
            mid_sentence_words[start] = "a"
        word_token_ids = self.word_encoder.mid_sentence_cache.encode_words(mid_sentence_words)
        first_word_ids = self.word_encoder.sentence_start_cache.encode_words(first_words)
        for start, end, token_ids in zip(
            window_starts.tolist(), window_ends.tolist(), first_word_ids, strict=True
        ):
            word_token_ids[start] = self._source_leading_ids + token_ids
            word_token_ids[end - 1] += self._source_trailing_ids
        word_token_counts = count_tokens_per_word([word_token_ids])
        first_token_indices = word_token_counts.cumsum() - word_token_counts
        first_token_indices[window_starts] += count_tokens(self._source_leading_ids)
        return EncodedWindowArrays(
            np.frombuffer(b"".join(word_token_ids), TOKEN_ID_DTYPE),
            np.add.reduceat(word_token_counts, window_starts),
            first_token_indices,
        )

    def _get_word_token_starts_and_counts(
        self, sentences: Sequence[Sentence], encoded_batch: EncodedBatch
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each word's first token index in the concatenated sources, and its token count."""
        word_token_ids = self._get_word_token_ids_without_prompt(sentences, encoded_batch)
        word_token_counts = count_tokens_per_word(word_token_ids)
        row_index_per_word = np.arange(len(sentences)).repeat(list(map(len, word_token_ids)))
        leading_token_count = count_tokens(self._source_leading_ids)
        special_tokens_per_row = leading_token_count + count_tokens(self._source_trailing_ids)
        special_token_offsets = row_index_per_word * special_tokens_per_row + leading_token_count
        return (
            word_token_counts.cumsum() - word_token_counts + special_token_offsets,
            word_token_counts,
        )

    def build_model_fields(
        self, sentences: Sequence[Sentence], encoded_batch: EncodedBatch, is_training: bool
    ) -> ByteRowsByField:
        fields = {"input_ids": encoded_batch.source_ids}
        if self._needs_token_type_ids:
            fields["token_type_ids"] = [
                bytes(len(source_ids)) for source_ids in encoded_batch.source_ids
            ]
        label_ids_per_sentence = (
            self.label_vocabulary.spans_to_ids(sentence.spans or (), len(sentence.words))
            for sentence in sentences
        )
        word_label_ids = np.fromiter(chain.from_iterable(label_ids_per_sentence), TOKEN_ID_DTYPE)
        continuation_label_ids = None
        if self._continuation_id_by_label_id is not None:
            continuation_label_ids = self._continuation_id_by_label_id[word_label_ids]
        label_rows = self._align_word_values_to_tokens(
            sentences, encoded_batch, word_label_ids, continuation_label_ids, IGNORE_INDEX
        )
        fields["labels"] = [
            b"" if sentence.spans is None else label_row
            for sentence, label_row in zip(sentences, label_rows, strict=True)
        ]
        return fields

    def build_extra_fields(
        self, sentences: Sequence[Sentence], encoded_batch: EncodedBatch
    ) -> ByteRowsByField:
        fields = super().build_extra_fields(sentences, encoded_batch)
        word_indices = get_word_indices(encoded_batch.word_token_ids)
        fields["words_ids"] = self._align_word_values_to_tokens(
            sentences, encoded_batch, word_indices, word_indices, -1
        )
        return fields

    def _align_word_values_to_tokens(
        self,
        sentences: Sequence[Sentence],
        encoded_batch: EncodedBatch,
        first_token_values: np.ndarray,
        continuation_values: np.ndarray | None,
        fill_value: int,
    ) -> list[bytes]:
        first_token_indices, word_token_counts = self._get_word_token_starts_and_counts(
            sentences, encoded_batch
        )
        total_token_count = sum(map(len, encoded_batch.source_ids)) // TOKEN_ID_DTYPE.itemsize
        token_values = np.full(total_token_count, fill_value, TOKEN_ID_DTYPE)
        if continuation_values is not None:
            special_token_offsets = (
                first_token_indices - word_token_counts.cumsum() + word_token_counts
            )
            special_offset_per_token = special_token_offsets.repeat(word_token_counts)
            non_special_token_indices = (
                np.arange(len(special_offset_per_token)) + special_offset_per_token
            )
            token_values[non_special_token_indices] = continuation_values.repeat(word_token_counts)
        token_values[first_token_indices] = first_token_values
        return split_into_byte_rows(token_values, encoded_batch.source_ids)
