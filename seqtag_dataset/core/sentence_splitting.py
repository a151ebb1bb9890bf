"""Sentence segmentation of raw text, shared by loading and tagging.

sentencex and the line breaks propose boundaries, and those that may lie inside a name are rejected.
The language of a text is unknown, and a false boundary makes an entity impossible to predict,
whereas a missed one only makes a sentence longer. So an ambiguous period is not a boundary.

Saved taggers depend on these rules: a change of behaviour needs a new `SPLITTER_VERSION`.
"""

import re

# ruff: noqa: SIM905 - the formatter would put each word of a list literal on its own line.
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, pairwise

import regex
import sentencex

from .sentence import Offsets, Sentence
from .word_splitting import ENGLISH_ABBREVIATION_PATTERN, WHITESPACE_OR_CONTROL_CLASS, WordStyle

_LINE_PATTERN = re.compile(r"([^\r\n\v\f\x85\u2028\u2029]*)(\r\n|[\r\n\v\f\x85\u2028\u2029]|$)")
_LIST_ITEM_PATTERN = re.compile(r"\s*(?:[-*•–>#]+|\(?\d{1,3}[.)])\s")
_FINAL_PUNCTUATION_PATTERN = re.compile(r"[.!?…。！？؟।][\s\"'”’»)\]*_]{0,6}$")
_HARD_WRAP_WIDTH_RANGE = range(40, 133)
_MIN_LINE_FILL_FRACTION = 0.75


def are_paragraphs_hard_wrapped(paragraphs: Sequence[Sequence[str]]) -> bool:
    """Return whether the text is hard-wrapped: most lines leave no space for the next word."""
    max_line_length = max((len(line) for lines in paragraphs for line in lines), default=0)
    line_pairs = [line_pair for lines in paragraphs for line_pair in pairwise(lines)]
    full_line_count = sum(
        _is_line_full(*line_pair, max_line_length) and not has_final_punctuation(line_pair[0])
        for line_pair in line_pairs
    )
    return max_line_length in _HARD_WRAP_WIDTH_RANGE and 2 * full_line_count > len(line_pairs)


def has_final_punctuation(line: str) -> bool:
    """Return whether `line` ends with sentence-final punctuation."""
    return _FINAL_PUNCTUATION_PATTERN.search(line[-8:]) is not None


def find_sentence_line_breaks(text: str) -> Iterator[tuple[int, bool]]:
    """Yield the offset of each line break that ends a sentence, and whether it ends a paragraph."""
    lines: list[str] = []
    line_end_offsets: list[int] = []
    for match in _LINE_PATTERN.finditer(text):
        if line := match[1].rstrip():
            lines.append(line)
            line_end_offsets.append(match.end(1))
        elif lines:
            if len(lines) > 1:
                yield from (
                    (line_end_offsets[line_index], False)
                    for line_index in _find_sentence_final_lines(lines)
                )
            yield line_end_offsets[-1], True
            lines, line_end_offsets = [], []


def _find_sentence_final_lines(lines: Sequence[str]) -> Iterator[int]:
    is_hard_wrapped, max_line_length = are_paragraphs_hard_wrapped([lines]), max(map(len, lines))
    ends_with_punctuation = has_final_punctuation(lines[-1])
    for line_index, (line, next_line) in enumerate(pairwise(lines)):
        # An ambiguous break continues the sentence, as a false boundary could split a name.
        continues_sentence = line[-1] == "," or next_line.lstrip()[0].islower() or len(lines) == 2
        continues_sentence |= line.rpartition(" ")[2].islower() and line[-1].isalpha()
        is_line_wrap = (is_hard_wrapped and _is_line_full(line, next_line, max_line_length)) or (
            ends_with_punctuation and continues_sentence and not has_final_punctuation(line)
        )
        if _LIST_ITEM_PATTERN.match(next_line) or not is_line_wrap:
            yield line_index


def _is_line_full(line: str, next_line: str, wrap_width: int) -> bool:
    return len(line) + len(next_line.split(None, 1)[0]) >= _MIN_LINE_FILL_FRACTION * wrap_width


_NEWLINE_OR_SURROGATE_PATTERN = re.compile("[\n\r\v\f\x85\u2028\u2029\ud800-\udfff]")
_STRIPPED_TEXT_PATTERN = regex.compile(
    rf"[^{WHITESPACE_OR_CONTROL_CLASS}](?:.*[^{WHITESPACE_OR_CONTROL_CLASS}])?", regex.DOTALL
)
_CHUNK_CHARACTER_COUNT = 10_000
_LOOKBEHIND_LENGTH = 30
_WORD_CACHE_SIZE = 4096
_MAX_ABBREVIATION_LENGTH = 5
_WORD_INITIAL_ABBREVIATION_PATTERN = regex.compile(rf"(?<!\w)(?:{ENGLISH_ABBREVIATION_PATTERN})")
_LAST_WORD_PATTERN = regex.compile(r"(?r)\w*")
_NEXT_WORD_PATTERN = re.compile(r"\s*(\w+)(\.?)")

# Excluded: sentencex's Italian and Dutch lists include many ordinary words and given names, and
# its Catalan and Danish rules are over 100 times slower than these.
_LATIN_SCRIPT_LANGUAGES = ("de", "es", "fi", "fr", "pl", "pt", "sk")
_NON_LATIN_LANGUAGES = ("bg", "el", "ru", "uk")
# Titles and parts of addresses and organization names that neither those lists nor
# `_ABBREVIATION_SHAPE_PATTERN` cover. The upper-case and capitalized forms match too.
_EXTRA_ABBREVIATIONS = frozenset(
    case_variant
    for abbreviation in """
    avv dott Egr geom Ist mons Osp Sig sigg Soc
    gebr mevr mej weth
    avgda ctra cía Ntra pça pza rdo Trav
    Apt Bul bulv Cad doç Mah Sok şti
    Kab Kec Kel prov brgy
    özv ifj nám gen inż
    акад бул ген пер пров наб обл
    λεωφ καθ
    """.split()
    for case_variant in (abbreviation, abbreviation.capitalize(), abbreviation.upper())
)
# Matched against a word without its diacritics.
_ABBREVIATION_SHAPE_PATTERN = regex.compile(
    r"""
    \d{1,3} | (?=[IVX])X{0,3}(?:IX|IV|V?I{0,3})      # An ordinal: 3. Oktober, XIV. Lajos
    | \p{Lu}\p{L} | \p{Ll}?[\p{Ll}--[aeiouy]]        # One or two letters: EE. UU., ул. Ленина
    | [\p{Lo}--[\p{Han}\p{Hiragana}\p{Katakana}]]\p{M}*(?:(?<=\p{ccc=Virama})\p{Lo}\p{M}*)?
                                                     # One syllable of a caseless script: डॉ., د.
    | (?i:[a-z--[aeiouy]])[a-z--[aeiouy]]+           # No vowel, and no acronym: Kft., Blvd.
    """,
    regex.VERBOSE | regex.VERSION1,
)
_DIACRITIC_PATTERN = re.compile("[\u0300-\u036f]")
_STREET_ABBREVIATION_SUFFIXES = ("str", "pl")  # Hauptstr., Bahnhofpl.
# English words that match these rules, but often end a sentence.
_NON_ABBREVIATION_WORDS = frozenset("in is it me no of on so to up us".split())
# Function words that often start a sentence. Those that also start names (De, El, La, Van) are
# excluded.
_SENTENCE_INITIAL_WORDS = frozenset(
    """
    A After Also Although And As At Because Before But By During For From He Her Here His How
    However I If In It Its Many Most My No Now On Our Please She Since So Some That The Their Then
    There These They This Those To We What When Where Which While Who Why With You Your
    Aber Am Auch Auf Bei Danach Dann Das Der Die Diese Dieser Doch Ein Eine Er Es Für Ich Im Mit
    Nach Sie Und Wir
    Además Después Esta Este Esto Luego Pero Por Ce Cette Elle Ils Je Mais Nous Questo Questa
    Het Hij Ik Zij Det Detta Jag Jest Ale
    В Мы Но Он Она Они Это Я
    """.split()
)


def split_text(
    text: str, style: WordStyle | None = None, keep: Sequence[Offsets] = ()
) -> Iterator[list[Offsets]]:
    """Split raw text into sentences and words, as loading and tagging do.

    Args:
        text: The text.
        style: The [word style](docs/glossary.md#word-style). A tagger's is
            `tagger.transform.settings.word_style`. The default splits off `'s` and `n't`, does not
            split at hyphens, and uses the latest sentence boundary rules.
        keep: Character ranges `(start, end)`, such as known entities. Each will start and end at a
            word boundary, and lie within one sentence.

    Yields:
        Each sentence, as a list of its words' `(start, end)` in `text`.

    Example:
        >>> list(split_text("Ana's in. Go!"))
        [[(0, 3), (3, 5), (6, 8), (8, 9)], [(10, 12), (12, 13)]]
    """
    style = style or WordStyle()
    word_offsets = style.find_word_offsets(text)
    if keep:
        word_offsets = _split_words_at_offsets(
            text,
            word_offsets,
            sorted({offset for protected_range in keep for offset in protected_range}),
        )
    sentence_end_word_indices = {
        bisect_left(word_offsets, (end,))
        for end in find_sentence_ends(text, style.splitter_version)
    }
    for start, end in keep if sentence_end_word_indices else ():
        sentence_end_word_indices.difference_update(
            range(bisect_left(word_offsets, (start + 1,)), bisect_left(word_offsets, (end,)))
        )
    for start_index, end_index in pairwise(
        sorted({0, *sentence_end_word_indices, len(word_offsets)})
    ):
        yield word_offsets[start_index:end_index]


def strip_character_range(text: str, start: int, end: int) -> Offsets | None:
    """Strip whitespace and invisible characters from a range; return `None` if nothing is left."""
    match = _STRIPPED_TEXT_PATTERN.search(text, start, end)
    return match.span() if match else None


def find_sentence_ends(text: str, splitter_version: int) -> list[int]:
    """Return the character offsets at which sentences end, under that splitter version."""
    line_breaks: Iterable[tuple[int, bool]]
    if text.isprintable():  # Fast path for a single line.
        single_line_text, line_breaks = text, [(len(text), True)]
    else:
        single_line_text = _NEWLINE_OR_SURROGATE_PATTERN.sub(" ", text)
        line_breaks = find_sentence_line_breaks(text)
    end_offsets, chunk_start = [], 0
    for line_break_offset, ends_paragraph in line_breaks:
        # sentencex is superlinear in the text length, so it gets chunks. The last sentence of a
        # chunk may be incomplete, so the next chunk starts with it.
        while chunk_start < line_break_offset:
            chunk_end = min(chunk_start + _CHUNK_CHARACTER_COUNT, line_break_offset)
            chunk = single_line_text[chunk_start:chunk_end]
            candidate_offset = chunk_end
            for boundary in sentencex.get_sentence_boundaries("en", chunk)[:-1]:
                candidate_offset = chunk_start + boundary["end_index"]
                if _is_sentence_end(single_line_text, candidate_offset, splitter_version):
                    end_offsets.append(candidate_offset)
            chunk_start = candidate_offset if chunk_end < line_break_offset else chunk_end
        if ends_paragraph or _is_sentence_end(
            single_line_text, line_break_offset, splitter_version, at_line_break=True
        ):
            end_offsets.append(line_break_offset)
    return end_offsets


def _is_sentence_end(
    text: str, offset: int, splitter_version: int, at_line_break: bool = False
) -> bool:
    """Return whether to keep the candidate boundary at `offset`, under `splitter_version`."""
    punctuated_word = text[max(offset - _LOOKBEHIND_LENGTH, 0) : offset].rstrip().rpartition(" ")[2]
    word, last_character = punctuated_word[:-1], punctuated_word[-1:]
    has_period = last_character == "."
    # Fast path for the common case, a long word of letters only.
    is_long_alphabetic_word = len(word) > _MAX_ABBREVIATION_LENGTH and word.isalpha()
    if (
        has_period
        and not is_long_alphabetic_word
        and _ends_with_english_abbreviation(punctuated_word)
    ):
        return False
    if splitter_version == 1:
        return True
    if last_character.isalnum():
        # sentencex takes the "(1)" of "Article 5 (1)" for the start of a list item.
        return at_line_break
    next_word_match = _NEXT_WORD_PATTERN.match(text, offset)
    if next_word_match and next_word_match[1] in _SENTENCE_INITIAL_WORDS and not next_word_match[2]:
        return True
    if text[offset - 1] == "." and text[offset : offset + 1].strip():  # Dipl.-Ing., DVO.EKD
        return False
    if not next_word_match:
        return True
    if not word.isalnum():
        word = _LAST_WORD_PATTERN.findall(word)[0]
    next_character = next_word_match[1][0]
    if at_line_break:
        if next_character.isdigit() and next_word_match[2]:  # A numbered list item.
            return True
    elif (
        next_character.islower() and last_character in ".!?" and word.istitle()
    ):  # Kerrang! magazine
        return False
    elif (
        (next_character.islower() or next_character.isdigit())
        and has_period
        and 0 < len(word) < _MAX_ABBREVIATION_LENGTH
    ):  # Abs. 2, 1990. október
        return False
    return not has_period or not (
        word.endswith(_STREET_ABBREVIATION_SUFFIXES)
        or (len(word) <= _MAX_ABBREVIATION_LENGTH and _may_be_abbreviation(word))
    )


@lru_cache(_WORD_CACHE_SIZE)
def _ends_with_english_abbreviation(text: str) -> bool:
    return any(
        match.end() == len(text)
        for match in _WORD_INITIAL_ABBREVIATION_PATTERN.finditer(f"{text} x")
    )


@lru_cache(_WORD_CACHE_SIZE)
def _may_be_abbreviation(word: str) -> bool:
    if not word or word in _NON_ABBREVIATION_WORDS:
        return False
    unaccented_word = _DIACRITIC_PATTERN.sub("", unicodedata.normalize("NFD", word))
    word = unicodedata.normalize("NFC", word)
    if word in _EXTRA_ABBREVIATIONS or _ABBREVIATION_SHAPE_PATTERN.fullmatch(unaccented_word):
        return True
    # sentencex does not expose its abbreviation lists, so segment a minimal text instead.
    probe_sentence = f"x {word}. Xyz"
    languages = _LATIN_SCRIPT_LANGUAGES if unaccented_word[:1].isascii() else _NON_LATIN_LANGUAGES
    return any(len(sentencex.segment(language, probe_sentence)) == 1 for language in languages)


def _split_words_at_offsets(
    text: str, word_offsets: list[Offsets], boundary_offsets: Sequence[int]
) -> list[Offsets]:
    """Split each word that contains one of the sorted character offsets in `boundary_offsets`."""
    new_word_offsets: list[Offsets] = []
    copied_word_count = 0
    for boundary in boundary_offsets:
        word_index = bisect_left(word_offsets, (boundary,), copied_word_count)
        new_word_offsets += word_offsets[copied_word_count:word_index]
        copied_word_count = word_index
        if new_word_offsets and new_word_offsets[-1][0] < boundary < new_word_offsets[-1][1]:
            start, end = new_word_offsets.pop()
            new_word_offsets += filter(
                None,
                (
                    strip_character_range(text, start, boundary),
                    strip_character_range(text, boundary, end),
                ),
            )
    return new_word_offsets + word_offsets[copied_word_count:]


def text_to_sentences(
    text: str,
    style: WordStyle,
    document_id: int | str = 0,
    protected_ranges: Sequence[Offsets] = (),
) -> Iterator[Sentence]:
    """Yield sentences whose `text` fields concatenate to `text`.

    `protected_ranges` is the `keep` argument of `split_text`.
    """
    sentence_start = 0
    for word_offsets, next_sentence_offsets in pairwise(
        chain(split_text(text, style, protected_ranges), [[(len(text), 0)]])
    ):
        words = [text[start:end] for start, end in word_offsets]
        yield Sentence(
            words,
            document=document_id,
            offsets=word_offsets,
            text=text[sentence_start : next_sentence_offsets[0][0]],
        )
        sentence_start = next_sentence_offsets[0][0]
