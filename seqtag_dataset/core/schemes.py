"""Tagging schemes (IOB2, BILOU and others): detecting, parsing and writing them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

from ..errors import DataError, format_option, quote_excerpt, require_choice
from .labels import Tag
from .spans import Span, make_overlap_error

DEFAULT_ENTITY_TYPE = "Entity"
_CANONICAL_POSITION_LETTERS = dict(zip("BIMELSUW", "BIIEESSS", strict=True))
_TAG_PATTERN_BY_AFFIX = {
    "prefix": re.compile(r"(?P<role>[BIMELSUWbimelsuw])[-_](?P<type>.+)"),
    "suffix": re.compile(r"(?P<type>.+)[-_](?P<role>[BIES])"),
    "bare": re.compile(r"(?P<role>[BIMELSUbi])(?P<type>)"),
}
_COMPOUND_TAG_PATTERN = re.compile(r'[|;,+ ][BI]-.|^".+"$|^\(\w[^)]*$|^[^(]*\w\)$')
_OUTSIDE_TAGS = ("O", "o")
EMPTY_CELL_PLACEHOLDERS = ("_", "-", "*")
# The most frequent tags of Penn, Universal Dependencies, STTS and similar tag sets.
_POS_TAG_PATTERN = re.compile(
    r"(?i)NN\w{0,2}|VB\w?|V[VAM]\w+|JJ\w?|RB\w?|DT|IN|CC|PRP\$?|TO|ART|APPR"
    r"|NOUN|PROPN|VERB|AUX|ADJ\w?|ADV|ADP|DET|PRON|PREP|[CS]?CONJ|PUNCT?"
)
# Tag sets of this size are rarely entity types.
_MAX_ENTITY_TYPE_COUNT = 20
ONE_WORD_PER_LINE_HINT = (
    "put one word and its tag on each line, or give each row a sentence and as many tags as it "
    "has words"
)

# Letters for a span's only word, first word, inner words and last word.
POSITION_LETTERS_BY_SCHEME = {
    "IOB2": "BBII",
    "IOB1": "IIII",
    "IOE2": "EIIE",
    "IOE1": "IIII",
    "IOBES": "SBIE",
    "BILOU": "UBIL",
    "BMES": "SBME",
    "BMEO": "BBME",
}
_SCHEME_ALIASES = {"BIO": "IOB2", "IOE": "IOE2", "BIOES": "IOBES"}


def looks_like_tag(tag_text: str) -> bool:
    """Whether `tag_text` is a tag by its spelling alone, without the rest of its column."""
    return (
        tag_text in _OUTSIDE_TAGS or _TAG_PATTERN_BY_AFFIX["prefix"].fullmatch(tag_text) is not None
    )


def reject_negative_tag_id(tag_text: str) -> None:
    if tag_text[:1] == "-" and tag_text[1:].isdigit():
        raise DataError(
            f"the tag {quote_excerpt(tag_text)} marks a word as ignored or unlabelled; "
            "give each word a tag, or remove the row"
        )


@dataclass(frozen=True)
class TagSyntax:
    """A column's tag syntax: where the B/I/E/S letter is (`None`: absent), and outside tags."""

    affix_position: str | None
    outside_tags: tuple[str, ...]
    is_part_of_speech: bool = False
    """In a part-of-speech column, `O` is a type too."""

    @classmethod
    def infer_from_counts(
        cls, tag_counts: Mapping[str, int], has_pos_column_name: bool = False
    ) -> "TagSyntax":
        outside_candidates = (*_OUTSIDE_TAGS, "0", *EMPTY_CELL_PLACEHOLDERS, "")
        entity_tag_counts = {
            tag_text: count
            for tag_text, count in tag_counts.items()
            if tag_text not in outside_candidates
        }
        has_outside_tag = len(entity_tag_counts) < len(tag_counts)
        affix_position = next(
            (
                affix_position
                for affix_position in _TAG_PATTERN_BY_AFFIX
                if _tag_set_uses_affix(affix_position, entity_tag_counts, has_outside_tag)
            ),
            None,
        )
        half_tag_count = max(sum(tag_counts.values()) / 2, 1)
        are_outside_tags_rare = (
            all(
                tag_counts.get(outside_candidate, 0) < half_tag_count
                for outside_candidate in outside_candidates
            )
            and "0" not in tag_counts
        )
        if (
            not affix_position
            and are_outside_tags_rare
            and (has_pos_column_name or _is_part_of_speech_tag_set(entity_tag_counts))
        ):
            return cls(None, (), is_part_of_speech=True)
        if "O" in tag_counts:
            return cls(affix_position, _OUTSIDE_TAGS)
        # Without an affix, a rare `_` is a missing tag, and a rare `-` may be one of many types.
        plausible_outside_tags = [
            outside_candidate
            for outside_candidate in ("o", *EMPTY_CELL_PLACEHOLDERS)
            if tag_counts.get(outside_candidate, 0)
            >= (
                1
                if affix_position
                or (outside_candidate != "_" and len(entity_tag_counts) < _MAX_ENTITY_TYPE_COUNT)
                else half_tag_count
            )
        ]
        if "0" in tag_counts:
            plausible_outside_tags.append("0")
        if plausible_outside_tags:
            return cls(affix_position, (max(plausible_outside_tags, key=tag_counts.__getitem__),))
        return cls(affix_position, _OUTSIDE_TAGS if affix_position else ())

    @property
    def is_entity_tag_set(self) -> bool:
        return bool(self.affix_position or self.outside_tags)

    def matches_affix(self, tag_text: str) -> bool:
        return (
            self.affix_position is not None
            and _TAG_PATTERN_BY_AFFIX[self.affix_position].fullmatch(tag_text) is not None
        )

    def parse_tag(self, text: str) -> Tag | None:
        """Parse one tag. The caller adds the file and line to any `DataError`."""
        text = text.strip()
        if text in self.outside_tags:
            return None
        if not text or (text == "_" and not self.affix_position):
            raise DataError("the word has no tag; add one (O for a word outside any entity)")
        is_tag_list = " " in text and all(map(looks_like_tag, text.split()))
        if is_tag_list or text.startswith(("['", '["')):
            raise DataError(f"{quote_excerpt(text)} is a list of tags; {ONE_WORD_PER_LINE_HINT}")
        if not text.isprintable() or _COMPOUND_TAG_PATTERN.search(text):
            raise DataError(f"{quote_excerpt(text)} is not one tag; give each word one plain tag")
        if self.affix_position and (
            match := _TAG_PATTERN_BY_AFFIX[self.affix_position].fullmatch(text)
        ):
            return Tag(
                _CANONICAL_POSITION_LETTERS[match["role"].upper()],
                match["type"].strip() or DEFAULT_ENTITY_TYPE,
            )
        if text == "0" or (text == "O" and not self.is_part_of_speech):
            outside_tag_description = (
                repr(self.outside_tags[0]) if self.outside_tags else "no outside tag"
            )
            raise DataError(
                f"{text!r} is not a tag here, as other lines use {outside_tag_description}; "
                "correct it"
            )
        reject_negative_tag_id(text)
        if text.isdigit():
            raise DataError(
                f"the tag {quote_excerpt(text)} is an integer; pass the tag names, as in "
                f"{format_option('tag_names', ['O', 'B-PER', 'I-PER'])}, "
                f"or pass {format_option('tag_column')} if this is the wrong column"
            )
        if self.affix_position or text[:2] in ("B-", "I-"):
            raise DataError(
                f"{quote_excerpt(text)} is not spelled like the other tags; correct it, or pass "
                f"{format_option('tag_column')} if this is the wrong column"
            )
        return Tag("I" if self.outside_tags else "S", text)


def _is_part_of_speech_tag_set(tag_counts: Mapping[str, int]) -> bool:
    pos_tag_count = sum(compress(tag_counts.values(), map(_POS_TAG_PATTERN.fullmatch, tag_counts)))
    # Tweets are tagged with single letters, and `O` is their pronoun.
    return 2 * pos_tag_count > sum(tag_counts.values()) or {"N", "V"} <= set(
        map(str.upper, tag_counts)
    )


def _tag_set_uses_affix(
    affix_position: str, tag_counts: Mapping[str, int], has_outside_tag: bool
) -> bool:
    matches = list(filter(None, map(_TAG_PATTERN_BY_AFFIX[affix_position].fullmatch, tag_counts)))
    if affix_position == "suffix" and has_outside_tag and len(matches) == len(tag_counts) > 0:
        return True
    # `e-commerce` and `NN-S` are types, unless other tags start entities the same way.
    if not any(
        match["role"] in ("BIESUbi" if affix_position == "prefix" else "BIbi") for match in matches
    ):
        return False
    return 2 * sum(tag_counts[match.string] for match in matches) >= sum(tag_counts.values())


def resolve_scheme_name(scheme: str) -> str:
    canonical_name = _SCHEME_ALIASES.get(str(scheme).upper(), str(scheme).upper())
    require_choice("scheme", canonical_name, POSITION_LETTERS_BY_SCHEME)
    return canonical_name


def spans_to_tag_strings(spans: Sequence[Span], word_count: int, scheme: str = "IOB2") -> list[str]:
    """Convert spans to one tag for each word.

    >>> spans_to_tag_strings([Span(0, 2, "PER")], 3, "BILOU")
    ['B-PER', 'L-PER', 'O']
    """
    single_word_letter, first_letter, inner_letter, last_letter = tuple(
        POSITION_LETTERS_BY_SCHEME[scheme]
    )
    tags = ["O"] * word_count
    previous_span: Span | None = None
    for span in spans:
        start, end, type_ = span
        if previous_span and previous_span.end > start:
            raise make_overlap_error(span)
        position_letters = (
            single_word_letter
            if end - start == 1
            else first_letter + inner_letter * (end - start - 2) + last_letter
        )
        tags[start:end] = [f"{letter}-{type_}" for letter in position_letters]
        if previous_span and (previous_span.end, previous_span.type) == (start, type_):
            if scheme == "IOB1":
                tags[start] = f"B-{type_}"
            elif scheme == "IOE1":
                tags[start - 1] = f"E-{type_}"
        previous_span = span
    return tags


def get_position_letter(tag_text: str, syntax: TagSyntax) -> str:
    match = (
        _TAG_PATTERN_BY_AFFIX[syntax.affix_position].fullmatch(tag_text.strip())
        if syntax.affix_position
        else None
    )
    return match["role"].upper() if match else ""


def detect_scheme(position_letters: Iterable[str], most_spans_start_with_b: bool) -> str:
    """Return the name of the scheme that uses these position letters."""
    used_letters = set(position_letters)
    if used_letters & {"L", "U"}:
        return "BILOU"
    if "M" in used_letters:
        return "BMES" if used_letters & {"S", "W"} else "BMEO"
    if "S" in used_letters or {"B", "E"} <= used_letters:
        return "IOBES"
    if "E" in used_letters:
        return "IOE"
    return "IOB2" if most_spans_start_with_b else "IOB1"
