"""Encodes words, tags and prompts separately, such that their token ids can be concatenated."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import compress
from operator import not_
from typing import Any

from ..errors import ModelError, format_option, quote_excerpt
from .text_encoder import (
    AFTER_WORD_CONTEXT,
    SENTINEL_TOKEN,
    TEXT_START_CONTEXT,
    TOKEN_ID_DTYPE,
    TextEncoder,
    bytes_to_ids,
    ids_to_bytes,
)

MAX_CACHED_WORDS = 1 << 18
MAX_CACHED_CHARACTERS = 1 << 21
TOKENIZER_PROBE_WORDS = ("a", "Ana", "harbour", "1998", ".", "'s", "(", "é", "中")
"""Two left contexts count as equivalent if these words get the same ids after both."""
_BEFORE_LAST_WORD_PATTERN = re.compile(r".*\S(?= \S)", re.DOTALL)

TextOrTokenId = str | int


class WordTokenCache(dict[str, bytes]):
    """A bounded cache of each word's token ids, for one `left_context` and `word_prefix`.

    The ids include those of `word_prefix`, which is usually a space. Every word gets a token.
    """

    def __init__(
        self,
        text_encoder: TextEncoder,
        left_context: str,
        word_prefix: str,
        multi_token_tags: Collection[str],
    ) -> None:
        self._text_encoder, self._multi_token_tags = text_encoder, multi_token_tags
        self._left_context, self._word_prefix = left_context, word_prefix
        self._word_prefix_only_ids = text_encoder.encode_text(left_context, word_prefix.rstrip(" "))
        self._cached_character_count = 0

    def __missing__(self, word: str) -> bytes:
        return self.encode_words([word])[0]

    def encode_words(self, words: Sequence[str]) -> list[bytes]:
        """Return each word's token ids. All cache misses are tokenized in one call."""
        cached_ids: list[Any] = list(map(self.get, words))
        if all(cached_ids):
            return cached_ids
        uncached_words = list(set(compress(words, map(not_, cached_ids))))
        new_ids_by_word = dict(
            zip(uncached_words, self._tokenize_words(uncached_words), strict=True)
        )
        for word in new_ids_by_word.keys() & self._multi_token_tags:
            new_ids_by_word[word] = self._escape_tag_like_word(word, new_ids_by_word[word])
        if (
            len(self) + len(new_ids_by_word) > MAX_CACHED_WORDS
            or self._cached_character_count > MAX_CACHED_CHARACTERS
        ):
            self.clear()
            self._cached_character_count = 0
        self.update(new_ids_by_word)
        self._cached_character_count += sum(map(len, uncached_words))
        return list(map(new_ids_by_word.get, words, cached_ids))

    def _tokenize_words(self, words: Sequence[str]) -> list[bytes]:
        word_prefix, prefix_only_ids = self._word_prefix, self._word_prefix_only_ids
        unknown_text_ids = self._text_encoder.unknown_text_ids
        prefixed_words = [word_prefix + word for word in words]
        return [
            token_ids + unknown_text_ids if token_ids == prefix_only_ids else token_ids
            for token_ids in self._text_encoder.encode_texts(self._left_context, prefixed_words)
        ]

    def _escape_tag_like_word(self, word: str, tag_token_ids: bytes) -> bytes:
        """A word that spells a multi-token tag needs other ids, or it would decode as the tag."""
        [first_two_character_ids] = self._tokenize_words([word[:2]])
        escaped_ids = first_two_character_ids + self._text_encoder.encode_text("\n", word[2:])
        if escaped_ids == tag_token_ids:
            return tag_token_ids + self._text_encoder.unknown_text_ids
        return escaped_ids


class WordEncoder:
    """Provides the token ids of words and tags, to training targets and to decoding alike."""

    def __init__(self, tokenizer: Any, inline_tags: Sequence[str]) -> None:
        if conflicting_tags := set(inline_tags) & set(
            map(str, tokenizer.special_tokens_map.values())
        ):
            raise ModelError(
                f"the tag {min(conflicting_tags)} is one of the tokenizer's special tokens; rename "
                f"its type with {format_option('label_names')}"
            )
        self.text_encoder = TextEncoder(tokenizer, inline_tags)
        single_token_tags = [
            tag for tag in inline_tags if tag in self.text_encoder.id_and_added_token_by_text
        ]
        self.tag_token_ids = [
            self.text_encoder.id_and_added_token_by_text[tag][0] for tag in single_token_tags
        ]
        self._single_token_tags = frozenset(single_token_tags)
        self._single_token_tag_char_counts = set(map(len, single_token_tags))
        self._multi_token_tags = frozenset(inline_tags) - self._single_token_tags
        self.left_context_after_tag = ">" if self._multi_token_tags else SENTINEL_TOKEN
        self._cache_by_context_and_prefix: dict[tuple[str, str], WordTokenCache] = {}
        self._cache_by_probe_word_ids: dict[tuple[bytes, ...], WordTokenCache] = {}
        # The sentinel is the cheaper left context, as no context word has to be tokenized.
        probe_texts = [f" {word}" for word in TOKENIZER_PROBE_WORDS]
        ids_after_sentinel = self.text_encoder.encode_texts(SENTINEL_TOKEN, probe_texts)
        sentinel_acts_as_word = ids_after_sentinel == self.text_encoder.encode_texts(
            AFTER_WORD_CONTEXT, probe_texts
        )
        self.mid_sentence_cache = self.get_word_cache(
            SENTINEL_TOKEN if sentinel_acts_as_word else AFTER_WORD_CONTEXT, " "
        )
        self.sentence_start_cache = self.get_word_cache(TEXT_START_CONTEXT, "")

    def get_word_cache(self, left_context: str, word_prefix: str) -> WordTokenCache:
        """Contexts that are equivalent for this tokenizer share one cache."""
        context_key = (left_context, word_prefix)
        if context_key not in self._cache_by_context_and_prefix:
            cache = WordTokenCache(
                self.text_encoder, left_context, word_prefix, self._multi_token_tags
            )
            probe_word_ids = tuple(cache.encode_words(TOKENIZER_PROBE_WORDS))
            shared_cache = self._cache_by_probe_word_ids.setdefault(probe_word_ids, cache)
            self._cache_by_context_and_prefix[context_key] = shared_cache
        return self._cache_by_context_and_prefix[context_key]

    def encode_tag(self, left_context: str, separator: str, tag: str) -> bytes:
        segments = self.split_at_added_tokens(separator + tag, self.find_single_token_tags(tag))
        token_ids = self.encode_segments(left_context, segments)
        if not token_ids or self.text_encoder.unknown_token_id in bytes_to_ids(token_ids):
            raise ModelError(
                f"the tokenizer's vocabulary cannot encode the tag {quote_excerpt(tag)}; call "
                "add_tag_tokens(tokenizer, data, model=model) first"
            )
        return token_ids

    def find_single_token_tags(self, text: str) -> frozenset[str]:
        """Return the single-token tags in `text`, in time independent of the number of tags."""
        bracket_offsets = [match.start() for match in re.finditer("<", text)]
        return self._single_token_tags & {
            text[tag_offset : tag_offset + tag_char_count]
            for tag_offset in bracket_offsets
            for tag_char_count in self._single_token_tag_char_counts
        }

    def split_at_added_tokens(
        self, text: str, allowed_tokens: Iterable[str]
    ) -> list[TextOrTokenId]:
        """Return alternating texts and ids of `allowed_tokens`, starting and ending with a text."""
        matching_tokens = [token for token in allowed_tokens if token in text]
        if not matching_tokens:
            return [text]
        matching_tokens.sort(key=len, reverse=True)
        segments: list[Any]
        # Compiling a pattern for each of many tags would dominate the transform's construction.
        if text.count(matching_tokens[0]) == len(matching_tokens) == 1:
            segments = list(text.partition(matching_tokens[0]))
        else:
            segments = re.split(f"({'|'.join(map(re.escape, matching_tokens))})", text)
        for segment_index in range(1, len(segments), 2):
            segments[segment_index], added_token = self.text_encoder.id_and_added_token_by_text[
                segments[segment_index]
            ]
            if added_token.lstrip:
                segments[segment_index - 1] = segments[segment_index - 1].rstrip()
            if added_token.rstrip:
                segments[segment_index + 1] = segments[segment_index + 1].lstrip()
        return segments

    def encode_segments(self, left_context: str, segments: Sequence[TextOrTokenId]) -> bytes:
        ids_per_segment = []
        for segment in segments:
            if isinstance(segment, int):
                ids_per_segment.append(ids_to_bytes([segment]))
                left_context = SENTINEL_TOKEN
            elif segment:
                ids_per_segment.append(self.text_encoder.encode_text(left_context, segment))
        return b"".join(ids_per_segment)

    def encode_prefix(self, segments: Sequence[TextOrTokenId]) -> tuple[bytes, WordTokenCache]:
        """Encode what precedes a sentence. Return its constant ids, and a cache for first words.

        The prefix's last word can merge with the sentence's first, so the cache encodes both.
        """
        *word_independent_segments, trailing_text = segments
        assert isinstance(trailing_text, str)
        left_context = SENTINEL_TOKEN if word_independent_segments else TEXT_START_CONTEXT
        if match := _BEFORE_LAST_WORD_PATTERN.match(trailing_text):
            word_independent_segments.append(match[0])
            left_context, trailing_text = AFTER_WORD_CONTEXT, trailing_text[match.end() :]
        word_independent_ids = self.encode_segments(TEXT_START_CONTEXT, word_independent_segments)
        if trailing_text in ("", " "):
            return word_independent_ids, self.get_word_cache(left_context, trailing_text)
        return word_independent_ids, WordTokenCache(
            self.text_encoder, left_context, trailing_text, self._multi_token_tags
        )


def count_tokens(token_ids: bytes) -> int:
    return len(token_ids) // TOKEN_ID_DTYPE.itemsize
