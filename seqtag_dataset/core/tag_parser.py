"""Parsing one corpus's tag strings, with its options applied."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping

from ..errors import DataError, format_option, quote_excerpt
from .labels import Tag
from .options import CorpusOptions
from .schemes import TagSyntax, looks_like_tag, reject_negative_tag_id

_PADDING_TAG_PATTERN = re.compile(r"[\[<]?pad[\]>]?|-100", re.IGNORECASE)


class TagParser:
    """Parses each distinct tag once, with `tag_names`, `label_map` and `labels` applied."""

    def __init__(
        self,
        tag_counts: Mapping[str, int],
        options: CorpusOptions,
        has_pos_column_name: bool = False,
    ) -> None:
        self._options = options
        self._tag_name_by_id = {
            str(tag_id): tag_name for tag_id, tag_name in enumerate(options.tag_names or ())
        }
        tag_counts = Counter(options.tag_names) if self._tag_name_by_id else tag_counts
        # `label_map` may map to whole tags, as for `LABEL_1`, and then also defines `O`.
        tag_replacements = {
            tag_text: replacement or "O"
            for tag_text, replacement in (options.label_map or {}).items()
        }
        tag_replacements = {
            tag_text: replacement
            for tag_text, replacement in tag_replacements.items()
            if replacement == "O" or replacement[:2] in ("B-", "I-")
        }
        self._tag_replacements = tag_replacements if set(tag_replacements.values()) - {"O"} else {}
        tag_counts = {
            self._tag_replacements.get(tag_text, tag_text): count
            for tag_text, count in tag_counts.items()
        }
        self.syntax = TagSyntax.infer_from_counts(tag_counts, has_pos_column_name)
        self.parsed_tag_by_text: dict[str, Tag | None] = {}
        self._type_by_original_type: dict[str, str | None] = {}
        self.first_line_by_type: dict[str, int] = {}
        """The line number of each type's first occurrence."""
        self.types_before_label_map: set[str] = set()

    def parse_tag(self, tag_text: str, line_number: int) -> Tag | None:
        if tag_text not in self.parsed_tag_by_text:
            self.parsed_tag_by_text[tag_text] = tag = self._parse_tag_uncached(tag_text)
            if tag:
                self.first_line_by_type.setdefault(tag.type, line_number)
        return self.parsed_tag_by_text[tag_text]

    def resolve_tag_string(self, tag_text: str) -> str:
        if (
            self._tag_name_by_id
            and tag_text not in self._tag_name_by_id
            and tag_text.lstrip("-").isdigit()
        ):
            reject_negative_tag_id(tag_text)
            raise DataError(
                f"the tag {tag_text} is not among the {len(self._tag_name_by_id)} tag names"
            )
        tag_text = self._tag_name_by_id.get(tag_text, tag_text)
        if tag_text in self._tag_replacements:
            self.types_before_label_map.add(tag_text)
        return self._tag_replacements.get(tag_text, tag_text)

    def _parse_tag_uncached(self, tag_text: str) -> Tag | None:
        tag = self.syntax.parse_tag(self.resolve_tag_string(tag_text))
        if tag is None:
            return None
        type_ = self._apply_label_map(tag.type)
        return None if type_ is None else Tag(tag.position_letter, type_, tag.type.casefold())

    def parse_type(self, original_type: str, line_number: int) -> str | None:
        """Resolve the type of a standoff span. Return `None` if the type is dropped."""
        if original_type not in self._type_by_original_type:
            type_name = self.resolve_tag_string(original_type).strip()
            if not type_name or not type_name.isprintable():
                raise DataError(
                    f"the type {quote_excerpt(original_type)} is not a name; correct it"
                )
            self._type_by_original_type[original_type] = type_ = (
                None if type_name == "O" else self._apply_label_map(type_name)
            )
            if type_:
                self.first_line_by_type.setdefault(type_, line_number)
        return self._type_by_original_type[original_type]

    def _apply_label_map(self, original_type: str) -> str | None:
        self.types_before_label_map.add(original_type)
        type_ = (self._options.label_map or {}).get(original_type, original_type)
        if type_ is None or (type_ == "O" and original_type != "O"):
            return None
        if self._options.labels is not None and type_ not in self._options.labels:
            raise DataError(
                f"the type {quote_excerpt(type_)} is not in {format_option('labels')}; "
                f"add it there, or rename or drop it with {format_option('label_map')}"
            )
        return type_


def build_tag_parser(
    tags: Iterable[str], label_map: Mapping[str, str | None] | None = None
) -> TagParser:
    """Parse in-memory tags. Afterwards each of them is in the parser's cache."""
    tag_counts = Counter(tags)
    for tag_text in tag_counts:
        if not isinstance(tag_text, str):
            raise DataError(
                f"the tag {quote_excerpt(tag_text)} is not a string; pass names, not ids"
            )
        if _PADDING_TAG_PATTERN.fullmatch(tag_text):
            raise DataError(
                f"{quote_excerpt(tag_text)} is padding, not a tag; remove the padded positions"
            )
    parser = TagParser(tag_counts, CorpusOptions(label_map=label_map))
    # If any tag has a prefix, the tags without one are errors, even if they are the majority.
    prefixed_tag_counts = {
        tag_text: count
        for tag_text, count in tag_counts.items()
        if looks_like_tag(tag_text) and tag_text[0] in "BIO"
    }
    if not parser.syntax.affix_position and prefixed_tag_counts.keys() - {"O"}:
        parser.syntax = TagSyntax.infer_from_counts(prefixed_tag_counts)
    for tag_text in tag_counts:
        parser.parse_tag(tag_text, 0)
    return parser


def warn_unused_types(
    option_name: str, configured_types: Iterable[str] | None, corpus_types: set[str]
) -> None:
    if unused_types := sorted(set(configured_types or ()) - corpus_types):
        warnings.warn(
            f"{format_option(option_name)} has no effect on {unused_types}: no such type occurs",
            stacklevel=3,
        )
