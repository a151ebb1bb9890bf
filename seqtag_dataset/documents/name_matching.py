"""Finding every recurrence of a set of names, in any case, accent form, separator and escaping.

Names and texts are folded to lower-case words without accents, and searched with one Aho-Corasick
automaton, so the time is linear in the length of the text and of the names.
"""

import html
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from email.errors import MessageError
from email.header import decode_header, make_header
from functools import lru_cache
from string import ascii_lowercase
from typing import NamedTuple
from urllib.parse import unquote

import ahocorasick
import regex

# Any other type may be a person's (PER, PATIENT, author), which is the safe assumption.
_NON_PERSON_TYPE_PATTERN = re.compile(
    r"org|corp|company|group|loc|gpe|geo|place|city|country|address|street|fac|building|misc|other"
    r"|norp|nationality|language|product|event|work|creative|art|law|date|time|tim$|money|percent"
    r"|quantity|cardinal|ordinal|email|url|phone",
    re.IGNORECASE,
)
# Words that are also names or parts of names. An omission causes over-redaction, never a leak.
_NAMES_THAT_ARE_COMMON_WORDS = frozenset(
    """
    am an and are as at be but by can do for he her his if in is it me my no not of on or our she
    so the to up us was we who you al ben bin da das de del den der des di die du el la le les ten
    ter van von angel apple april archer art august autumn baker ball bank banks bar bath bear
    bell berry best bill bird bishop black blue bond book brook brown buck bush butler carpenter
    case chase china chip church clay cliff close cook cross daisy dawn day dean doctor drew
    early earl east faith field fields fish fisher ford forest foster fox frank free frost gates
    gene glass gold good grace grant gray green grey guy hall hand hazel head hill holly hope
    house hunt hunter iris ivy jack job jobs joy judge june key king knight lake lamb lane law
    light lily little long lord love low major man march mark marks mason max may miles miller
    mills miss mobile moon more new nice north orange page park parks pat patience pearl penny
    polish pool porter post power price prince queen rain ray read reading reed rice rich river
    rob rock rose ruby sandy sharp shell short sky small smart snow south spring star stone storm
    street strong sue summer sun swift target turkey visa walker wall ward waters way weeks well
    wells west white wild will winter wise wolf wood woods young
    """.split()  # noqa: SIM905
)
_DIACRITIC_PATTERN = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f]")
# Letters that Unicode does not decompose, and apostrophes that it classifies as letters.
_TO_BASE_LETTER_TABLE = str.maketrans(
    {"\xf8": "o", "\u0142": "l", "\u0111": "d", "\xf0": "d", "\u0131": "i", "\xfe": "th"}
    | {"\xe6": "ae", "\u0153": "oe", "\u02bb": " ", "\u02bc": " "}
)
_UMLAUT_TO_DIGRAPH_TABLE = str.maketrans(
    {"\xe4": "ae", "\xf6": "oe", "\xfc": "ue", "\xf8": "oe", "\xe5": "aa"}
)
_DIGRAPH_TRAILING_E_PATTERN = re.compile(r"(?<=[aou])e(?=\w\w)")
_LETTER_RUN_PATTERN = regex.compile(r"[\p{L}\p{M}]+")
_IDENTIFIER_PREFIX_PATTERN = re.compile(r"(?:[@#_\d]|\w[./])$")
_IDENTIFIER_SUFFIX_PATTERN = re.compile(r"[@_\d]|[./]\w")
_MIN_NAME_LENGTH_FOR_PLURAL = 4
_MIN_DISTINCTIVE_SURNAME_LENGTH = 4
_MIN_UNAMBIGUOUS_LOGIN_LENGTH = 5
# A hyphen or a quoted-printable soft line break, after which the word continues on the next line.
MID_WORD_LINE_BREAK_PATTERN = re.compile(
    r"(?:(?<=[^\W\d])[-\xad\u2010][ \t]*|=)(?:\r\n?|\n)[ \t>]*"
)
# The escaped bytes of one UTF-8 character, or else one byte. `%` denotes the escape prefix.
_ESCAPED_BYTES_PATTERN = "%[CD]h%[89AB]h|%Eh(?:%[89AB]h){2}|%F[0-4](?:%[89AB]h){3}|%hh".replace(
    "h", "[0-9A-F]"
)
_MAX_ESCAPE_NESTING_DEPTH = 3


class CharacterSpan(NamedTuple):
    start: int
    end: int
    type: str


class _SearchKeyEntry(NamedTuple):
    key_length: int
    type: str
    is_person: bool
    is_common_word: bool
    original_spellings: set[str]
    """The names, or words of names, that fold to this key. Empty for a derived login name."""


class NameMatcher:
    """Matches each name whole, and each capitalized word of a person's name."""

    def __init__(self, type_by_name: Mapping[str, str]) -> None:
        entry_by_key: dict[str, _SearchKeyEntry] = {}
        for name, type_ in type_by_name.items():
            is_person = not _NON_PERSON_TYPE_PATTERN.match(type_)
            for spelling in [name, *_split_person_name(name)] if is_person else [name]:
                for search_key in _generate_search_keys(spelling, is_person):
                    entry = _SearchKeyEntry(
                        len(search_key),
                        type_,
                        is_person,
                        search_key in _NAMES_THAT_ARE_COMMON_WORDS,
                        set(),
                    )
                    if (
                        search_key not in entry_by_key
                        or is_person > entry_by_key[search_key].is_person
                    ):
                        entry_by_key[search_key] = entry
                    entry_by_key[search_key].original_spellings.add(spelling)
        for name, type_ in type_by_name.items():
            if not _NON_PERSON_TYPE_PATTERN.match(type_):
                for search_key, may_be_common_word in _generate_login_names(name):
                    if search_key not in entry_by_key or not (
                        may_be_common_word or entry_by_key[search_key].original_spellings
                    ):
                        entry_by_key[search_key] = _SearchKeyEntry(
                            len(search_key), type_, True, may_be_common_word, set()
                        )
        self._aho_corasick_automaton = ahocorasick.Automaton()
        for search_key, entry in entry_by_key.items():
            self._aho_corasick_automaton.add_word(search_key, entry)
        self._aho_corasick_automaton.make_automaton()

    def find_spans(self, text: str) -> Iterator[CharacterSpan]:
        """Yield the matches, which may overlap."""
        if not len(self._aho_corasick_automaton):
            return
        yield from self._find_literal_spans(text)
        for decoded_text in _generate_unescaped_texts(text):
            for start, end, type_ in self._find_literal_spans(decoded_text.text):
                yield CharacterSpan(
                    decoded_text.source_starts[start], decoded_text.source_ends[end - 1], type_
                )

    def _find_literal_spans(self, text: str) -> Iterator[CharacterSpan]:
        folded_text, source_offsets = _fold_with_offsets(text)
        for last_folded_index, entry in self._aho_corasick_automaton.iter(folded_text):
            first_folded_index = last_folded_index + 1 - entry.key_length
            if all(
                _is_word_boundary(text, source_offsets, boundary_index)
                for boundary_index in (first_folded_index, last_folded_index + 1)
            ):
                start, end = (
                    source_offsets[first_folded_index],
                    source_offsets[last_folded_index] + 1,
                )
                while _DIACRITIC_PATTERN.match(text, end):
                    end += 1
                if _is_used_as_name(text, start, end, entry):
                    yield CharacterSpan(start, end, entry.type)


class _DecodedText(NamedTuple):
    """`source_starts` and `source_ends` give the source span of each character of `text`."""

    text: str
    source_starts: Sequence[int]
    source_ends: Sequence[int]

    def decode_escapes(
        self, escape_pattern: re.Pattern[str], decoder: Callable[[str], str]
    ) -> "_DecodedText":
        chunks: list[str] = []
        new_source_starts: list[int] = []
        new_source_ends: list[int] = []
        copied_until = 0
        for match in escape_pattern.finditer(self.text):
            start, end = match.span()
            if (replacement := decoder(match[0])) != match[0]:
                chunks += self.text[copied_until:start], replacement
                new_source_starts += [
                    *self.source_starts[copied_until:start],
                    *[self.source_starts[start]] * len(replacement),
                ]
                new_source_ends += [
                    *self.source_ends[copied_until:start],
                    *[self.source_ends[end - 1]] * len(replacement),
                ]
                copied_until = end
        if not chunks:
            return self
        new_source_starts += self.source_starts[copied_until:]
        new_source_ends += self.source_ends[copied_until:]
        return _DecodedText(
            "".join(chunks) + self.text[copied_until:], new_source_starts, new_source_ends
        )


def _decode_byte_escapes(escaped_bytes: str) -> str:
    escaped_bytes = escaped_bytes.replace("=", "%").replace("\\x", "%")
    return unquote(escaped_bytes, "utf-8" if escaped_bytes.count("%") > 1 else "cp1252")


def _decode_mime_word(encoded_word: str) -> str:
    with suppress(MessageError, LookupError, ValueError):
        return str(make_header(decode_header(encoded_word)))
    return encoded_word


_ESCAPE_DECODERS: list[tuple[re.Pattern[str], Callable[[str], str]]] = [
    (
        re.compile(r'(?:\\u(?i:d[89ab][\da-f]{2}))?\\u(?i:[\da-f]{4})|\\["\\/bfnrt]', re.ASCII),
        lambda escape: json.loads(f'"{escape}"'),
    ),
    (re.compile(r"&#?\w{1,32};"), html.unescape),
    (
        re.compile(_ESCAPED_BYTES_PATTERN.replace("%", r"(?:%|\\x)"), re.IGNORECASE),
        _decode_byte_escapes,
    ),
    (re.compile(r"=\?[\w-]+\?[Bb]\?[A-Za-z0-9+/=]+\?="), _decode_mime_word),
    (MID_WORD_LINE_BREAK_PATTERN, lambda _: ""),
    (re.compile(_ESCAPED_BYTES_PATTERN.replace("%", "=")), _decode_byte_escapes),
    # The continuation prefix of a WordPiece token.
    (re.compile(r" ##(?=\w)"), lambda _: ""),
]


def _generate_unescaped_texts(text: str) -> Iterator[_DecodedText]:
    """Yield the text after each decoder that changes it.

    Every stage is searched, as an apparent escape may be literal: `C:\\tom`, `name=ADA`.
    """
    decoded_text = _DecodedText(text, range(len(text)), range(1, len(text) + 1))
    for _ in range(_MAX_ESCAPE_NESTING_DEPTH):
        text_before_pass = decoded_text
        for escape_pattern, decoder in _ESCAPE_DECODERS:
            text_before_decoder, decoded_text = (
                decoded_text,
                decoded_text.decode_escapes(escape_pattern, decoder),
            )
            if decoded_text is not text_before_decoder:
                yield decoded_text
        if decoded_text is text_before_pass:
            return


def fold_text(text: str) -> str:
    """Lower-case words without accents, separated by single spaces."""
    return " ".join("".join(map(_fold_character, text)).split())


def _split_person_name(name: str) -> list[str]:
    """Both `Lund-Berg` and its parts. A lower-case particle such as `van` is excluded."""
    words = [*name.split(), *_LETTER_RUN_PATTERN.findall(name)]
    return [word for word in words if name.islower() or not word.islower()]


def _generate_search_keys(spelling: str, is_person: bool) -> Iterator[str]:
    folded_spelling = fold_text(spelling)
    # An initial or a digit would match everywhere; one CJK character can be a whole name.
    if len(folded_spelling) < 2 and unicodedata.category(folded_spelling or " ") != "Lo":
        return
    digraph_spelling = fold_text(
        unicodedata.normalize("NFC", spelling.lower()).translate(_UMLAUT_TO_DIGRAPH_TABLE)
    )
    for search_key in (
        folded_spelling,
        digraph_spelling,
        _DIGRAPH_TRAILING_E_PATTERN.sub("", folded_spelling),
    ):
        yield search_key
        yield search_key.replace(" ", "")
    if spelling.isupper() and folded_spelling.isalpha():
        # An acronym with periods.
        yield " ".join(folded_spelling)
    if (
        is_person
        and len(folded_spelling) >= _MIN_NAME_LENGTH_FOR_PLURAL
        and folded_spelling not in _NAMES_THAT_ARE_COMMON_WORDS
    ):
        # A plural, or a genitive without an apostrophe.
        yield folded_spelling + "s"


def _generate_login_names(full_name: str) -> Iterator[tuple[str, bool]]:
    """Yield each login name, such as `tberg` or `bergtom`, and whether it may be a common word."""
    folded_words = [
        folded_word
        for word in full_name.split()
        if (folded_word := fold_text(word).replace(" ", ""))
    ]
    if len(folded_words) < 2:
        return
    first_name, surname = folded_words[0], folded_words[-1]
    given_name_initials = "".join(word[0] for word in folded_words[:-1])
    for login_name in (
        first_name[0] + surname,
        given_name_initials + surname,
        surname + first_name[0],
        surname + first_name,
        first_name + surname,
    ):
        yield login_name, login_name in _NAMES_THAT_ARE_COMMON_WORDS or len(login_name) < 3
    if len(surname) >= _MIN_DISTINCTIVE_SURNAME_LENGTH:
        # A middle initial that the name omits.
        for login_name in (
            first_name[0] + middle_initial + surname for middle_initial in ascii_lowercase
        ):
            yield login_name, login_name in _NAMES_THAT_ARE_COMMON_WORDS
    # A short first name and one letter often spell a word: `tomb`, `same`, `bed`.
    for login_name in (first_name + surname[0], surname[0] + first_name):
        yield (
            login_name,
            login_name in _NAMES_THAT_ARE_COMMON_WORDS
            or len(login_name) < _MIN_UNAMBIGUOUS_LOGIN_LENGTH,
        )


@lru_cache(maxsize=1 << 16)
def _fold_character(character: str) -> str:
    unicode_category = unicodedata.category(character)
    if unicode_category == "Cf" and character != "\u200b":
        return ""
    if unicode_category[0] not in "LMN":
        return " "
    nfkd_characters = unicodedata.normalize("NFKD", character).casefold()
    return _DIACRITIC_PATTERN.sub("", nfkd_characters).translate(_TO_BASE_LETTER_TABLE)


def _fold_with_offsets(text: str) -> tuple[str, list[int]]:
    """The folded text, and for each of its characters the offset of its source in `text`."""
    folded_characters, source_offsets = [" "], []
    for offset, character in enumerate(text):
        for folded_character in _fold_character(character):
            if folded_character != " " or folded_characters[-1] != " ":
                folded_characters.append(folded_character)
                source_offsets.append(offset)
    return "".join(folded_characters)[1:], source_offsets


def _is_word_boundary(text: str, source_offsets: list[int], folded_index: int) -> bool:
    """Camel case has boundaries, and a script without case has one at every character."""
    if folded_index in (0, len(source_offsets)):
        return True
    left_character, right_character = (
        text[source_offsets[folded_index - 1]],
        text[source_offsets[folded_index]],
    )
    if source_offsets[folded_index - 1] == source_offsets[folded_index] or (
        left_character.isdigit() and right_character.isdigit()
    ):
        return False
    if not all(
        character.islower() or character.isupper()
        for character in (left_character, right_character)
    ):
        return True
    next_character = text[source_offsets[folded_index] + 1 : source_offsets[folded_index] + 2]
    return right_character.isupper() and (left_character.islower() or next_character.islower())


def _is_used_as_name(text: str, start: int, end: int, entry: _SearchKeyEntry) -> bool:
    """A common word depends on its context: `hope@example.org`, not `I hope so`."""
    if not entry.is_common_word:
        return True
    word = text[start:end]
    if entry.original_spellings:
        if word in entry.original_spellings or word.isupper():
            return True
        if entry.is_person and not word.islower():
            return True
    return entry.is_person and bool(
        word == text
        or _IDENTIFIER_PREFIX_PATTERN.search(text[max(start - 2, 0) : start])
        or _IDENTIFIER_SUFFIX_PATTERN.match(text, end)
    )
