"""The base class of the tasks' example encoders, which build model inputs from sentences."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..core.sentence import Sentence
from .batch_fields import ByteRowsByField, split_into_byte_rows
from .text_encoder import TOKEN_ID_DTYPE
from .word_encoder import TextOrTokenId, WordEncoder, WordTokenCache, count_tokens

UNLIMITED_LENGTH = 1 << 60


class EncodedBatch(NamedTuple):
    """Token ids, with one item for each sentence in every list."""

    word_token_ids: list[list[bytes]]
    """Each word's ids in mid-sentence form, that is, after another word and a space."""
    source_ids: list[bytes]
    """The source: special tokens, the prompt (except for token classification) and the words."""
    target_ids: list[bytes]
    """Empty for token classification, and for an unlabeled sentence."""


class ExampleEncoder(ABC):
    """A source is a prefix (special tokens and the prompt), the sentence's words and a suffix."""

    supported_transform_options: ClassVar[tuple[str, ...]] = ()
    """The task-specific options of `SeqTagTransform` that this task accepts."""
    spacing: str

    def __init__(
        self, word_encoder: WordEncoder, source_leading_ids: bytes, source_trailing_ids: bytes
    ) -> None:
        self.word_encoder = word_encoder
        self._source_leading_ids, self._source_trailing_ids = (
            source_leading_ids,
            source_trailing_ids,
        )
        self._encode_prefix_cached = lru_cache(maxsize=64)(self._encode_prefix)

    def _encode_prefix(self, prompt: str) -> tuple[bytes, WordTokenCache]:
        prompt_ids, first_word_cache = self.word_encoder.encode_prefix(
            self._get_prefix_segments(prompt)
        )
        return self._source_leading_ids + prompt_ids, first_word_cache

    @abstractmethod
    def _get_prefix_segments(self, prompt: str) -> list[TextOrTokenId]:
        """Return the segments between the leading special tokens and the sentence."""

    def get_source_prefix_ids(self, prompt: str) -> bytes:
        """Return the ids that every source with this prompt starts with."""
        return self._encode_prefix_cached(prompt)[0]

    def count_source_overhead_tokens(self, prompt: str) -> int:
        """Return an upper bound on the number of source tokens that belong to no word."""
        prefix_ids, first_word_cache = self._encode_prefix_cached(prompt)
        return count_tokens(prefix_ids + first_word_cache["a"] + self._source_trailing_ids)

    def encode_sentences(self, sentences: Sequence[Sentence]) -> EncodedBatch:
        all_words = [*chain.from_iterable(sentence.words for sentence in sentences)]
        all_word_token_ids = self.word_encoder.mid_sentence_cache.encode_words(all_words)
        # Fill each cache with one tokenizer call, not one for each sentence.
        for prompt in {sentence.prompt for sentence in sentences}:
            _, first_word_cache = self._encode_prefix_cached(prompt)
            first_word_cache.encode_words(
                [sentence.words[0] for sentence in sentences if sentence.prompt == prompt]
            )
        word_token_ids, source_ids, first_word_index = [], [], 0
        for sentence in sentences:
            prefix_ids, first_word_cache = self._encode_prefix_cached(sentence.prompt)
            end_word_index = first_word_index + len(sentence.words)
            word_token_ids.append(all_word_token_ids[first_word_index:end_word_index])
            source_parts = [
                prefix_ids,
                first_word_cache[sentence.words[0]],
                *all_word_token_ids[first_word_index + 1 : end_word_index],
                self._source_trailing_ids,
            ]
            source_ids.append(b"".join(source_parts))
            first_word_index = end_word_index
        return EncodedBatch(
            word_token_ids, source_ids, self._encode_targets(sentences, word_token_ids)
        )

    def _encode_targets(
        self, sentences: Sequence[Sentence], word_token_ids: list[list[bytes]]
    ) -> list[bytes]:
        return [b""] * len(sentences)

    def compute_max_target_length(self, words: Sequence[str]) -> int:
        """Return an upper bound on the target's token count, for any tagging of `words`."""
        return 0

    def estimate_target_length_bound(self, word_token_count: Any, word_count: Any) -> Any:
        """Return a looser upper bound that needs no tokenization. Takes integers or arrays."""
        return 0

    def get_max_total_length(self, max_positions: int) -> int:
        """Return the limit on the sum of the source and target lengths."""
        return 2 * UNLIMITED_LENGTH

    @abstractmethod
    def build_model_fields(
        self, sentences: Sequence[Sentence], encoded_batch: EncodedBatch, is_training: bool
    ) -> ByteRowsByField: ...

    def build_extra_fields(
        self, sentences: Sequence[Sentence], encoded_batch: EncodedBatch
    ) -> ByteRowsByField:
        """Build the fields that `fields="all"` adds."""
        word_token_ids = self._get_word_token_ids_without_prompt(sentences, encoded_batch)
        sentence_token_ids = list(map(b"".join, word_token_ids))
        word_token_counts = count_tokens_per_word(word_token_ids)
        word_index_per_token = get_word_indices(word_token_ids).repeat(word_token_counts)
        return {
            "original_sentence_ids": sentence_token_ids,
            "words_ids": split_into_byte_rows(word_index_per_token, sentence_token_ids),
        }

    def _get_word_token_ids_without_prompt(
        self, sentences: Sequence[Sentence], encoded_batch: EncodedBatch
    ) -> list[list[bytes]]:
        first_words = [sentence.words[0] for sentence in sentences]
        first_word_ids = self.word_encoder.sentence_start_cache.encode_words(first_words)
        return [
            [sentence_start_ids, *mid_sentence_ids[1:]]
            for sentence_start_ids, mid_sentence_ids in zip(
                first_word_ids, encoded_batch.word_token_ids, strict=True
            )
        ]


def count_tokens_per_word(word_token_ids: Sequence[list[bytes]]) -> np.ndarray:
    """Return each word's token count, flattened over all sentences."""
    byte_counts = np.fromiter(map(len, chain.from_iterable(word_token_ids)), TOKEN_ID_DTYPE)
    return byte_counts // TOKEN_ID_DTYPE.itemsize


def get_word_indices(word_token_ids: Sequence[list[bytes]]) -> np.ndarray:
    """Return each word's index within its sentence, flattened over all sentences."""
    return np.concatenate([np.arange(0), *map(np.arange, map(len, word_token_ids))])
