"""Write sentences as a tab-separated file that the reader parses back unchanged."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from ...core.schemes import spans_to_tag_strings
from ...core.sentence import Sentence
from ...core.spans import split_nesting_levels
from ...errors import DataError, quote_excerpt
from ..column_statistics import LANGUAGE_PREFIX_PATTERN
from .dialect import DOCSTART_PATTERN, QUOTED_CELL_PATTERN, needs_quotes

_UNWRITABLE_CHARACTER_PATTERN = re.compile(r"[\t\r\n\0]")
_LOOKAHEAD_SENTENCE_COUNT = 500


def format_conll(
    word_lists: Iterable[Sequence[str]],
    sentences: Iterable[Sentence],
    scheme: str = "IOB2",
    depth: int = 1,
) -> Iterator[str]:
    """Yield the file's text. `word_lists` is a first pass over the words, to choose quoting."""
    use_quotes = _is_quoting_required(chain.from_iterable(word_lists))
    yield from _format_sentences(((sentence, use_quotes) for sentence in sentences), scheme, depth)


def format_conll_stream(sentences: Iterable[Sentence]) -> Iterator[str]:
    """Yield the file's text in a single pass over `sentences`."""
    return _format_sentences(_iter_with_quoting_flag(iter(sentences)), "IOB2")


def _iter_with_quoting_flag(sentences: Iterator[Sentence]) -> Iterator[tuple[Sentence, bool]]:
    """Decide on quoting at the first word that it affects, with a bounded lookahead."""
    for sentence in sentences:
        if _is_quoting_required(sentence.words) or '"' in "".join(sentence.words):
            break
        yield sentence, False
    else:
        return
    buffered_sentences = [sentence, *islice(sentences, _LOOKAHEAD_SENTENCE_COUNT)]
    use_quotes = _is_quoting_required(
        word for sentence in buffered_sentences for word in sentence.words
    )
    for sentence in chain(buffered_sentences, sentences):
        if _is_quoting_required(sentence.words) and not use_quotes:
            for word in filter(_is_stripped_when_read, sentence.words):
                raise _make_unwritable_word_error(word)
        yield sentence, use_quotes


def _make_unwritable_word_error(word: str) -> DataError:
    return DataError(
        f"the word {quote_excerpt(word)} cannot be written to a CoNLL file; use JSON Lines"
    )


def _format_sentences(
    sentences_with_quoting: Iterable[tuple[Sentence, bool]], scheme: str, depth: int = 1
) -> Iterator[str]:
    # Empty before the first sentence, and then the one id of the previous sentence's document.
    previous_document_ids: list[object] = []
    for sentence, use_quotes in sentences_with_quoting:
        words, tags, document_id = sentence.words, sentence.to_tags(scheme), sentence.document
        for level_spans in (
            [*split_nesting_levels(sentence.spans or ()), *[[]] * depth][1:depth]
            if depth > 1
            else ()
        ):
            inner_tags = spans_to_tag_strings(level_spans, len(words), scheme)
            tags = list(map("\t".join, zip(tags, inner_tags, strict=True)))
        if previous_document_ids and previous_document_ids != [document_id]:
            yield "-DOCSTART-" + "\tO" * depth + "\n\n"
        if not previous_document_ids and _may_be_misdetected_as_first_word(words[0]):
            yield (
                "word\ttag"
                + "".join(f"\ttag{nesting_level}" for nesting_level in range(2, depth + 1))
                + "\n"
            )
        previous_document_ids = [document_id]
        word_cells = map(_quote_word_if_needed, words) if use_quotes else words
        yield (
            "".join([f"{cell}\t{tag}\n" for cell, tag in zip(word_cells, tags, strict=True)]) + "\n"
        )


def _is_quoting_required(words: Iterable[str]) -> bool:
    """Whether the reader would alter any word if all were written unquoted."""
    has_word_stripped_when_read = has_alphanumeric_word = has_stray_quote = has_quoted_word = (
        has_unnecessary_quotes
    ) = False
    for word in words:
        if word.isalnum():
            has_alphanumeric_word = True
            continue
        if _UNWRITABLE_CHARACTER_PATTERN.search(word) or DOCSTART_PATTERN.search(word):
            raise _make_unwritable_word_error(word)
        has_word_stripped_when_read |= _is_stripped_when_read(word)
        if QUOTED_CELL_PATTERN.fullmatch(word):
            has_quoted_word = True
            has_unnecessary_quotes |= not needs_quotes(word[1:-1])
        else:
            has_stray_quote |= '"' in word
    return has_word_stripped_when_read or (
        has_quoted_word
        and not has_stray_quote
        and not (has_unnecessary_quotes and has_alphanumeric_word)
    )


def _is_stripped_when_read(word: str) -> bool:
    return word.strip(" ") not in ("", word) or word.startswith("\ufeff")


def _quote_word_if_needed(word: str) -> str:
    return (
        '"' + word.replace('"', '""') + '"' if '"' in word or _is_stripped_when_read(word) else word
    )


def _may_be_misdetected_as_first_word(word: str) -> bool:
    format_signatures = ('{"', "[{", "[[", "#FORMAT", "<?xml", "version ")
    return word.startswith(format_signatures) or LANGUAGE_PREFIX_PATTERN.match(word) is not None
