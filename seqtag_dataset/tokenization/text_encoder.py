"""Encodes text as token ids, such that text never becomes a control token.

Throughout this package, a sequence of token ids is held as `bytes` (see `ids_to_bytes`), which
concatenate and hash far faster than lists.
"""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, models

from ..errors import ModelError

TOKEN_ID_DTYPE = np.dtype("<i8")

# A left context is a short text that represents whatever precedes the text to be encoded.
TEXT_START_CONTEXT = ""
AFTER_WORD_CONTEXT = "a"
SENTINEL_TOKEN = "\ufdd0"
"""A Unicode noncharacter that is registered as an added token. It separates concatenated texts,
and is the left context of text that follows any added token."""

_SENTINEL_ID = -1
_TEXTS_PER_CHUNK = 32
_BRACKETED_TOKEN_PATTERN = re.compile(r"<.+>|\[.+\]")
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


def ids_to_bytes(token_ids: Sequence[int]) -> bytes:
    return np.array(token_ids, dtype=TOKEN_ID_DTYPE).tobytes()


def bytes_to_ids(token_id_bytes: bytes) -> list[int]:
    return memoryview(token_id_bytes).cast("q").tolist()


# No real id has a high byte of FF, so splitting at these bytes stays aligned to whole ids.
_SENTINEL_ID_BYTES = ids_to_bytes([_SENTINEL_ID])


class TextEncoder:
    """Wraps a tokenizer. Text that spells a special token or a tag gets ordinary token ids."""

    def __init__(self, tokenizer: Any, inline_tags: Collection[str]) -> None:
        self._tokenizer = tokenizer
        added_tokens_by_id, inline_tags = tokenizer.added_tokens_decoder, frozenset(inline_tags)
        self.id_and_added_token_by_text: dict[str, tuple[int, AddedToken]] = {
            token.content: (token_id, token) for token_id, token in added_tokens_by_id.items()
        }
        # Some tokenizers do not mark `<think>` or `[INST]` as special.
        self._control_token_ids = set(tokenizer.all_special_ids) | {
            token_id
            for token_id, token in added_tokens_by_id.items()
            if token.special
            or token.content in inline_tags
            or _BRACKETED_TOKEN_PATTERN.fullmatch(token.content)
        }
        # GPT-2's unknown token is also its EOS token, so it must remain a control token.
        non_unk_special_tokens = [
            token
            for token_attribute_name, token in tokenizer.special_tokens_map.items()
            if token_attribute_name != "unk_token"
        ]
        self.unknown_token_id: int | None = (
            None if tokenizer.unk_token in non_unk_special_tokens else tokenizer.unk_token_id
        )
        self._control_token_ids.discard(self.unknown_token_id)
        self._backend_tokenizer = backend = getattr(tokenizer, "backend_tokenizer", None)
        self.has_normalizer = backend is None or backend.normalizer is not None
        self._original_id_by_raw_id: dict[int, int] = {}
        self._raw_sentinel_id = _SENTINEL_ID
        self._encode_to_raw_ids: Callable[[list[str]], list[list[int]]] = (
            self._encode_with_slow_tokenizer
        )
        if backend is not None:
            self._control_free_tokenizer = self._build_control_free_tokenizer(added_tokens_by_id)
            self._encode_to_raw_ids = self._encode_with_fast_tokenizer
        self._raw_ids_to_remap = (
            self._control_token_ids - {self._raw_sentinel_id} | self._original_id_by_raw_id.keys()
        )
        self._ids_by_left_context: dict[str, bytes] = {}
        self.unknown_text_ids = (
            b"" if self.unknown_token_id is None else ids_to_bytes([self.unknown_token_id])
        )
        """Replaces text that has no tokens of its own: the unknown token, or else `?`."""
        self.unknown_text_ids = self.unknown_text_ids or self.encode_text(TEXT_START_CONTEXT, "?")
        if not self.unknown_text_ids:
            raise ModelError(
                "the tokenizer has no unknown token and cannot encode '?'; set tokenizer.unk_token"
            )

    def _build_control_free_tokenizer(self, added_tokens_by_id: dict[int, AddedToken]) -> Tokenizer:
        """Share the backend's vocabulary, but not its control tokens, truncation or padding.

        The new tokenizer numbers added tokens differently. Its output is called raw ids.
        """
        backend: Any = self._backend_tokenizer
        control_free_tokenizer: Any = Tokenizer(backend.model)
        control_free_tokenizer.normalizer, control_free_tokenizer.pre_tokenizer = (
            backend.normalizer,
            backend.pre_tokenizer,
        )
        non_control_token_by_id = {
            token_id: token
            for token_id, token in added_tokens_by_id.items()
            if token_id not in self._control_token_ids and token_id != self.unknown_token_id
        }
        control_free_tokenizer.add_tokens(list(non_control_token_by_id.values()))
        self._original_id_by_raw_id = {
            control_free_tokenizer.token_to_id(token.content): token_id
            for token_id, token in non_control_token_by_id.items()
        }
        # If the vocabulary has gaps, the next id may be in use; skip such ids with filler tokens.
        while (
            backend.model.id_to_token(
                next_added_token_id := control_free_tokenizer.get_vocab_size()
            )
            is not None
        ):
            control_free_tokenizer.add_tokens(
                [f"{SENTINEL_TOKEN}{next_added_token_id}{SENTINEL_TOKEN * 2}"]
            )
        control_free_tokenizer.add_tokens([AddedToken(SENTINEL_TOKEN, normalized=False)])
        self._raw_sentinel_id = control_free_tokenizer.token_to_id(SENTINEL_TOKEN)
        return control_free_tokenizer

    def _encode_with_fast_tokenizer(self, texts: list[str]) -> list[list[int]]:
        encodings = self._control_free_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _encode_with_slow_tokenizer(self, texts: list[str]) -> list[list[int]]:
        def encode_text_part(text_part: str, split_special_tokens: bool = False) -> list[int]:
            tokens = self._tokenizer.tokenize(text_part, split_special_tokens=split_special_tokens)
            token_ids = self._tokenizer.convert_tokens_to_ids(tokens)
            if split_special_tokens or self._control_token_ids.isdisjoint(token_ids):
                return token_ids
            return encode_text_part(text_part, split_special_tokens=True)

        return [
            [
                token_id
                for text_part in text.split(SENTINEL_TOKEN)
                for token_id in (_SENTINEL_ID, *encode_text_part(text_part))
            ][1:]
            for text in texts
        ]

    def _remap_raw_ids(self, raw_ids: list[int]) -> bytes:
        if self._raw_ids_to_remap.isdisjoint(raw_ids):
            token_ids = np.array(raw_ids, dtype=TOKEN_ID_DTYPE)
            token_ids[token_ids == self._raw_sentinel_id] = _SENTINEL_ID
            return token_ids.tobytes()
        return ids_to_bytes([*chain.from_iterable(map(self._remap_raw_id, raw_ids))])

    def _remap_raw_id(self, raw_id: int) -> list[int]:
        if raw_id == self._raw_sentinel_id:
            return [_SENTINEL_ID]
        if raw_id in self._original_id_by_raw_id:
            return [self._original_id_by_raw_id[raw_id]]
        if raw_id not in self._control_token_ids:
            return [raw_id]
        # T5 and XLM-R have `</s>` in the base vocabulary too, so encode it character by character.
        unknown_text_ids, backend = bytes_to_ids(self.unknown_text_ids), self._backend_tokenizer
        if backend is None or isinstance(backend.model, models.WordLevel):
            return unknown_text_ids
        token_ids: list[int] = []
        for character_token_id in map(backend.model.token_to_id, backend.id_to_token(raw_id)):
            is_missing_or_control = (
                character_token_id is None or character_token_id in self._control_token_ids
            )
            token_ids += unknown_text_ids if is_missing_or_control else [character_token_id]
        return token_ids

    def encode_text(self, left_context: str, text: str) -> bytes:
        return self.encode_texts(left_context, [text])[0]

    def encode_texts(self, left_context: str, texts: Sequence[str]) -> list[bytes]:
        """Return the ids that each text has after `left_context`, without the context's own ids.

        Encoded alone, a text would get the dummy prefix of SentencePiece-style tokenizers.
        """
        concatenated_text = "".join(texts)
        if SENTINEL_TOKEN in concatenated_text or _SURROGATE_PATTERN.search(concatenated_text):
            texts = [
                _SURROGATE_PATTERN.sub("\ufffd", text.replace(SENTINEL_TOKEN, "\ufffd"))
                for text in texts
            ]
        if left_context == TEXT_START_CONTEXT:
            return [
                self._remap_raw_ids(raw_ids) for raw_ids in self._encode_to_raw_ids(list(texts))
            ]
        separator = SENTINEL_TOKEN + left_context.removeprefix(SENTINEL_TOKEN)
        # One long text costs far less than many short ones; several chunks run in parallel.
        joined_text_chunks = [
            separator + separator.join(texts[chunk_start : chunk_start + _TEXTS_PER_CHUNK])
            for chunk_start in range(0, len(texts), _TEXTS_PER_CHUNK)
        ]
        raw_ids = [*chain.from_iterable(self._encode_to_raw_ids(joined_text_chunks))]
        ids_per_text = self._remap_raw_ids(raw_ids).split(_SENTINEL_ID_BYTES)[1:]
        if left_context == SENTINEL_TOKEN:
            return ids_per_text
        if left_context not in self._ids_by_left_context:
            self._ids_by_left_context[left_context] = self.encode_text(SENTINEL_TOKEN, left_context)
        left_context_ids = self._ids_by_left_context[left_context]
        # A text that merged with its context is encoded again after a stronger separator.
        fallback_left_context = {AFTER_WORD_CONTEXT: "\n", "\n": SENTINEL_TOKEN}.get(
            left_context, AFTER_WORD_CONTEXT
        )
        return [
            token_ids[len(left_context_ids) :]
            if token_ids.startswith(left_context_ids)
            else self.encode_text(fallback_left_context, text)
            for text, token_ids in zip(texts, ids_per_text, strict=True)
        ]


_SPACE_INSIDE_TOKEN_PATTERN = re.compile(r"[^\s▁Ġ][ ▁Ġ]+[^\s▁Ġ]")


def has_multiword_tokens(tokenizer: Any) -> bool:
    """Scan the whole vocabulary, as a sample of text would miss a rare merge across a space."""
    added_vocabulary = tokenizer.get_added_vocab()
    if any(" " in token.strip() for token in added_vocabulary):
        return True
    backend = getattr(tokenizer, "backend_tokenizer", None)
    for token in tokenizer.get_vocab():
        if token in added_vocabulary or not _SPACE_INSIDE_TOKEN_PATTERN.search(token):
            continue
        if backend is None or backend.pre_tokenizer is None:
            return True
        decoded_token = tokenizer.convert_tokens_to_string([token]).replace("▁", " ").strip()
        if " " in decoded_token and len(backend.pre_tokenizer.pre_tokenize_str(decoded_token)) == 1:
            return True
    return False
