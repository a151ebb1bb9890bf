"""The options of a corpus. Each is a keyword in Python and a flag of the commands."""

import codecs
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any

from ..errors import OptionError, format_option, quote_excerpt, require_choice
from .markup import SPACING_MODES


class OffsetUnit(Enum):
    """The unit of span offsets. The values are those of the option `offsets`."""

    CHARACTERS = "characters"
    UTF16 = "utf-16"
    UTF8 = "utf-8"
    GRAPHEMES = "graphemes"
    CRLF = "crlf"
    """Characters, with CRLF counted as one."""
    INCLUSIVE = "inclusive"
    """Characters or words, with `end` as the index of the span's last one."""


_OFFSET_UNIT_CHOICES = ("auto", *(unit.value for unit in OffsetUnit))


class OptionType(Enum):
    """Determines how a value is validated, and how it is parsed from the command line."""

    STRING = auto()
    FLAG = auto()
    POSITIVE_INT = auto()
    COLUMN = auto()
    COLUMN_LIST = auto()
    NAME_LIST = auto()
    MAPPING = auto()


def _define_option(option_type: OptionType, description: str, default: object = None) -> Any:
    return field(default=default, metadata={"type": option_type, "description": description})


@dataclass(kw_only=True)
class CorpusOptions:
    token_column: int | str | None = _define_option(
        OptionType.COLUMN, "The column of words: an index from 0, or a name."
    )
    tag_column: int | str | Sequence[int | str] | None = _define_option(
        OptionType.COLUMN_LIST,
        "The column of tags: an index from 0, a name, or a key of MISC; 2,3 for nested tags.",
    )
    text_column: str | None = _define_option(
        OptionType.STRING, "The key or column that holds each record's text."
    )
    offsets: str = _define_option(
        OptionType.STRING, f"The unit of span offsets: {', '.join(_OFFSET_UNIT_CHOICES)}.", "auto"
    )
    bad_spans: str = _define_option(
        OptionType.STRING, "For an invalid span: error or drop.", "error"
    )
    empty_records: str = _define_option(
        OptionType.STRING, "For records without spans: auto, keep or drop.", "auto"
    )
    annotator: int | str | Sequence[int | str] | None = _define_option(
        OptionType.COLUMN_LIST,
        "The annotator to use where annotations differ: an id, email or file name, or a list.",
    )
    depth: int | None = _define_option(
        OptionType.POSITIVE_INT, "The maximum nesting depth of spans."
    )
    encoding: str = _define_option(
        OptionType.STRING, "The files' encoding, if not UTF-8.", "utf-8-sig"
    )
    label_map: Mapping[str, str | None] | None = _define_option(
        OptionType.MAPPING, "Rename, merge or drop entity types: GPE=LOC,MISC="
    )
    tag_names: Sequence[str] | None = _define_option(
        OptionType.NAME_LIST, "The names of integer tags: O,B-PER,I-PER"
    )
    labels: Sequence[str] | None = _define_option(
        OptionType.NAME_LIST, "The allowed entity types: PER,LOC"
    )
    prompt: str | None = _define_option(
        OptionType.STRING, "The prompt that precedes each sentence."
    )
    spacing: str = _define_option(
        OptionType.STRING, "Spaces around inline tags: auto, together, after or both.", "auto"
    )
    label_names: Mapping[str, str] | None = _define_option(
        OptionType.MAPPING, "The names in inline tags: PER=Person,LOC=Place"
    )
    labels_in_prompt: bool = _define_option(
        OptionType.FLAG, "List the tags after the prompt.", False
    )

    def __post_init__(self) -> None:
        for option_name, option_metadata in OPTION_METADATA_BY_NAME.items():
            value = getattr(self, option_name)
            if value is not None and (
                violated_requirement := _find_violated_requirement(
                    option_metadata["type"], value, option_name
                )
            ):
                raise OptionError(
                    f"{format_option(option_name, value)} must {violated_requirement}"
                )
        require_choice("spacing", self.spacing, ("auto", *SPACING_MODES))
        require_choice("offsets", self.offsets, _OFFSET_UNIT_CHOICES)
        require_choice("empty_records", self.empty_records, ("auto", "keep", "drop"))
        require_choice("bad_spans", self.bad_spans, ("error", "drop"))
        require_choice("labels_in_prompt", self.labels_in_prompt, (True, False))
        try:
            codecs.lookup(self.encoding)
            "".encode(self.encoding)
        except (LookupError, TypeError):
            raise OptionError(
                f"{format_option('encoding', self.encoding)} is not a codec"
            ) from None
        for entity_type in self.labels or ():
            if entity_type == "O" or entity_type[:2] in ("B-", "I-"):
                raise OptionError(
                    f"{format_option('labels')} lists types such as 'PER', "
                    f"not tags such as {entity_type!r}"
                )


OPTION_METADATA_BY_NAME = {option.name: option.metadata for option in fields(CorpusOptions)}


class ReadMode(Enum):
    """Which annotations of a file the caller needs. It is never inferred from the content."""

    GOLD = "gold"
    PREDICTIONS = "predictions"
    """Only a system's output, never the gold annotations that the file also contains."""
    WORDS = "words"
    """No annotations: any tags in the file are neither selected nor validated."""


@dataclass(kw_only=True)
class ReaderOptions(CorpusOptions):
    """The user's options and the caller's mode, as the readers receive them."""

    mode: ReadMode = ReadMode.GOLD

    @classmethod
    def from_options(cls, options: CorpusOptions, mode: ReadMode) -> "ReaderOptions":
        return cls(
            **{
                option_name: getattr(options, option_name)
                for option_name in OPTION_METADATA_BY_NAME
            },
            mode=mode,
        )


def get_read_mode(options: CorpusOptions) -> ReadMode:
    return options.mode if isinstance(options, ReaderOptions) else ReadMode.GOLD


def build_corpus_options(option_values: Mapping[str, Any]) -> CorpusOptions:
    for unknown_name in option_values.keys() - OPTION_METADATA_BY_NAME.keys():
        close_matches = difflib.get_close_matches(unknown_name, OPTION_METADATA_BY_NAME, n=1)
        hint = (
            f"did you mean {close_matches[0]}?"
            if close_matches
            else f"choose from {', '.join(OPTION_METADATA_BY_NAME)}"
        )
        raise OptionError(f"{quote_excerpt(unknown_name)} is not an option; {hint}")
    return CorpusOptions(**option_values)


def as_list(value: Any) -> list[Any]:
    """Normalize an option that accepts `None`, one value or a list."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _find_violated_requirement(
    option_type: OptionType, value: object, option_name: str
) -> str | None:
    """Return the requirement that `value` violates, if any."""
    column_keys = as_list(value) if option_type is OptionType.COLUMN_LIST else [value]
    is_column_option = option_type in (OptionType.COLUMN, OptionType.COLUMN_LIST)
    if is_column_option and not (
        column_keys and all(type(column_key) in (int, str) for column_key in column_keys)
    ):
        return (
            "be an index from 0 or a name" if option_name != "annotator" else "be an id or an email"
        )
    if option_type is OptionType.POSITIVE_INT and not (type(value) is int and value > 0):
        return "be a positive integer"
    if option_type is OptionType.STRING and not isinstance(value, str):
        return "be a string"
    if option_type is OptionType.NAME_LIST and not (
        isinstance(value, list | tuple) and all(map(_is_valid_name, value))
    ):
        return "be a list of names"
    if option_type is OptionType.MAPPING and not (
        isinstance(value, Mapping)
        and all(map(_is_valid_name, value))
        and all(
            _is_valid_name(new_name) or (new_name is None and option_name == "label_map")
            for new_name in value.values()
        )
    ):
        return "map types to names"
    return None


def _is_valid_name(value: object) -> bool:
    return isinstance(value, str) and value.isprintable() and value == value.strip() != ""
