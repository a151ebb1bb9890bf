"""Splits many texts at once in NumPy arrays of code points, with the result of `text_to_sentences`.

A chunk is a run of characters without whitespace. Most chunks split by their characters' classes
alone, so only the others go through the word pattern.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cache
from itertools import chain, pairwise
from typing import Any

import numpy as np
import regex

from ..core.garbage_collection import disable_garbage_collection
from ..core.sentence import Offsets, Sentence
from ..core.sentence_splitting import find_sentence_ends, text_to_sentences
from ..core.word_splitting import (
    CONNECTOR_CLASS,
    MAX_TITLE_ABBREVIATION_LENGTH,
    MULTI_CHARACTER_CLASS,
    WordStyle,
    build_alnum_class,
)

# Below this many characters, the fixed cost of the array operations exceeds their gain.
_MIN_CHARACTER_COUNT = 1500
_BASIC_PLANE_SIZE = 1 << 16
_CODEC = ("utf-32-le", "surrogatepass")
_SPACE, _PERIOD, _NUL = map(ord, " .\0")


class _CharacterClass(IntEnum):
    WHITESPACE = 0
    ALNUM = 1
    """A run of these is one word."""
    STANDALONE = 2
    """Each is one word."""
    CONNECTOR = 3
    """Punctuation that needs the word pattern, unless it ends its chunk."""
    OTHER = 4
    """Always needs the word pattern."""


class _OffsetsView(Sequence[Offsets]):
    """A sentence's part of the offset arrays. Tagging reads only its entities' offsets."""

    __slots__ = ("_ends", "_starts", "_word_indices")

    def __init__(self, starts: memoryview, ends: memoryview, word_indices: range) -> None:
        self._starts, self._ends, self._word_indices = starts, ends, word_indices

    def __len__(self) -> int:
        return len(self._word_indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        word_index = self._word_indices[index]
        return self._starts[word_index], self._ends[word_index]

    def __iter__(self) -> Iterator[Offsets]:
        word_slice = slice(self._word_indices.start, self._word_indices.stop)
        return zip(self._starts[word_slice], self._ends[word_slice], strict=True)

    def __eq__(self, other: object) -> bool:
        return list(self) == other

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


@disable_garbage_collection()
def texts_to_sentences(texts: Sequence[str], style: WordStyle) -> list[list[Sentence]]:
    """Return each text's sentences."""
    if sum(map(len, texts)) < _MIN_CHARACTER_COUNT:
        return [list(text_to_sentences(text, style)) for text in texts]
    joined_text = " ".join(["", *texts, ""])
    code_points = np.frombuffer(joined_text.encode(*_CODEC), "<u4")
    # Text `i` is `joined_text[text_starts[i] : text_starts[i + 1] - 1]`.
    text_starts = np.cumsum([1, *(len(text) + 1 for text in texts)])
    word_starts, word_ends = _find_word_bounds(code_points, text_starts, style)
    words = _join_ranges(code_points, word_starts, word_ends, _SPACE)[0].split(" ")
    text_first_words = word_starts.searchsorted(text_starts)
    text_start_by_word = text_starts[:-1].repeat(np.diff(text_first_words))
    offset_arrays = (word_starts - text_start_by_word).data, (word_ends - text_start_by_word).data
    sentence_ends = [
        text_start + end_offset
        for text, text_start in zip(texts, text_starts.tolist(), strict=False)
        for end_offset in find_sentence_ends(text, style.splitter_version)
    ]
    sentence_first_words = np.union1d(text_first_words, word_starts.searchsorted(sentence_ends))
    text_first_sentences = sentence_first_words.searchsorted(text_first_words)
    # A sentence's text reaches to the next sentence's first word, or to the bounds of its text.
    sentence_text_starts = word_starts[sentence_first_words[:-1]]
    sentence_text_ends = np.roll(sentence_text_starts, -1)
    has_words = np.diff(text_first_words) > 0
    sentence_text_starts[text_first_sentences[:-1][has_words]] = text_starts[:-1][has_words]
    sentence_text_ends[text_first_sentences[1:][has_words] - 1] = text_starts[1:][has_words] - 1
    sentences = [
        Sentence(
            words[first:end],
            offsets=_OffsetsView(*offset_arrays, range(first, end)),
            text=joined_text[start:stop],
        )
        for (first, end), start, stop in zip(
            pairwise(sentence_first_words.tolist()),
            sentence_text_starts.tolist(),
            sentence_text_ends.tolist(),
            strict=True,
        )
    ]
    return [sentences[first:end] for first, end in pairwise(text_first_sentences.tolist())]


def _find_word_bounds(
    code_points: np.ndarray, text_starts: np.ndarray, style: WordStyle
) -> tuple[np.ndarray, np.ndarray]:
    """Return the words' starts and ends. `code_points` starts and ends with a space."""
    classes = _build_class_table(style.split_rules).take(code_points, mode="clip")
    is_visible = classes != _CharacterClass.WHITESPACE.value
    chunk_starts, chunk_ends = (np.flatnonzero(np.diff(is_visible)) + 1).reshape(-1, 2).T
    needs_pattern = np.zeros(len(chunk_starts), bool)
    needs_pattern[chunk_ends.searchsorted(_find_pattern_characters(code_points, classes))] = True
    # The pattern looks past a chunk only to see whether the text goes on, so NUL ends each text.
    separators = np.full(len(chunk_starts) + 1, _SPACE)
    separators[chunk_starts.searchsorted(text_starts) - 1] = _NUL
    pattern_text, source_indices = _join_ranges(
        code_points,
        chunk_starts[needs_pattern],
        chunk_ends[needs_pattern],
        separators[:-1][needs_pattern],
    )
    matched_offsets = np.fromiter(
        chain.from_iterable(style.find_word_offsets(pattern_text + "\0")), int
    )
    is_visible[source_indices] = False
    is_alnum = is_visible & (classes == _CharacterClass.ALNUM.value)
    is_boundary = ~(is_alnum[:-1] & is_alnum[1:])
    # Both are indexed by the character before the boundary.
    is_word_start, is_word_end = is_boundary & is_visible[1:], is_boundary & is_visible[:-1]
    is_word_start[source_indices[matched_offsets[::2]] - 1] = True
    is_word_end[source_indices[matched_offsets[1::2] - 1]] = True
    return np.flatnonzero(is_word_start) + 1, np.flatnonzero(is_word_end) + 1


def _find_pattern_characters(code_points: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the indices of the characters whose chunk needs the word pattern."""
    indices = np.flatnonzero(classes >= _CharacterClass.CONNECTOR.value)
    distances = np.arange(1, MAX_TITLE_ABBREVIATION_LENGTH + 2)[:, None]
    follows_alnum = classes.take(indices - distances, mode="clip") == _CharacterClass.ALNUM.value
    may_end_abbreviation = (
        (code_points[indices] == _PERIOD) & follows_alnum[0] & ~follows_alnum.all(0)
    )
    is_final_connector = (classes[indices] == _CharacterClass.CONNECTOR.value) & (
        classes[indices + 1] == _CharacterClass.WHITESPACE.value
    )
    return indices[may_end_abbreviation | ~is_final_connector]


def _join_ranges(
    code_points: np.ndarray, starts: np.ndarray, ends: np.ndarray, separators: np.ndarray | int
) -> tuple[str, np.ndarray]:
    """Return the ranges' texts, each followed by its separator, and the characters' old indices."""
    lengths = ends - starts + 1
    joined_ends = lengths.cumsum()
    source_indices = (ends + 1 - joined_ends).repeat(lengths)
    source_indices += np.arange(len(source_indices))
    joined_code_points = code_points.take(source_indices)
    joined_code_points[joined_ends - 1] = separators
    return joined_code_points.tobytes().decode(*_CODEC), source_indices


@cache
def _build_class_table(split_rules: tuple[str, ...]) -> np.ndarray:
    """Return each code point's `_CharacterClass`. The last item is for all beyond U+FFFF."""
    pattern_by_class = {
        _CharacterClass.OTHER: MULTI_CHARACTER_CLASS,
        _CharacterClass.CONNECTOR: CONNECTOR_CLASS,
        _CharacterClass.WHITESPACE: r"\s",
    }
    if "letters" not in split_rules:
        digit_exclusion = r"--\p{N}" * ("digits" in split_rules)
        pattern_by_class[_CharacterClass.ALNUM] = build_alnum_class(split_rules) + digit_exclusion
    characters = np.arange(_BASIC_PLANE_SIZE, dtype="<u4").tobytes().decode(*_CODEC)
    table = np.full(_BASIC_PLANE_SIZE + 1, _CharacterClass.STANDALONE, np.uint8)
    table[-1] = _CharacterClass.OTHER
    for character_class, pattern in pattern_by_class.items():
        for match in regex.finditer(f"[{pattern}]+", characters, regex.VERSION1):
            table[match.start() : match.end()] = character_class
    return table
