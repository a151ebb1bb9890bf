"""Finding and removing a record's annotations that would describe its text before redaction."""

import re
from collections.abc import Mapping
from typing import Any

import regex

from ..formats.column_roles import normalize_column_name
from .name_matching import fold_text
from .passages import Passage

_NORMALIZED_WORD_LIST_KEYS = ("token", "word", "tokenizedtext")
_NORMALIZED_SPAN_LIST_KEYS = (
    *("label", "entitie", "span", "annotation", "completion", "prediction", "ner", "result"),
    *_NORMALIZED_WORD_LIST_KEYS,
)
_NORMALIZED_TOKEN_ID_KEY_SUFFIXES = ("inputid", "tokenid")
_START_END_KEY_PAIRS = (
    ("begin", "end"),
    *((f"start{suffix}", f"end{suffix}") for suffix in ("", "_offset", "_char", "_position")),
)
# A script without case may have a word boundary at any character.
_INSIDE_WORD_PATTERN = regex.compile(r"(?<=\p{Cased})\p{Cased}")


class StaleAnnotationRemover:
    """Removes the spans and the tokenizations of a passage's text, which redaction invalidates."""

    def __init__(self, passage: Passage) -> None:
        self._text = passage.text
        self._folded_text = fold_text(passage.text)
        self._folded_text_without_spaces = self._folded_text.replace(" ", "")
        self._has_word_offsets = bool(passage.document and passage.document.is_pretokenized)
        # Offsets may count any unit, of which UTF-8 bytes are the smallest.
        self._max_span_offset = len(passage.text.encode(errors="replace"))

    def remove_from_json(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.remove_from_json, value))
        if not isinstance(value, Mapping):
            return value
        filtered_object = {}
        token_id_keys = _find_token_id_keys(value)
        for key, item in value.items():
            if key in token_id_keys:
                continue
            if isinstance(item, list) and item:
                item = self._remove_from_list(
                    normalize_column_name(re.sub("^(input_)+", "", key)), item
                )
                if not item:
                    continue
            filtered_object[key] = self.remove_from_json(item)
        return filtered_object

    def _remove_from_list(self, normalized_key: str, items: list[Any]) -> list[Any]:
        if all(isinstance(item, str) for item in items):
            return [] if self._is_tokenization(normalized_key, items) else items
        if normalized_key not in _NORMALIZED_SPAN_LIST_KEYS:
            return items
        offsets_per_item = list(map(_get_span_offsets, items))
        span_offsets = list(filter(None, offsets_per_item))
        if all(0 <= start <= end <= self._max_span_offset for start, end in span_offsets) and any(
            self._is_on_word_boundaries(*span) for span in span_offsets
        ):
            return [
                item for item, offsets in zip(items, offsets_per_item, strict=True) if not offsets
            ]
        return items

    def _is_tokenization(self, normalized_key: str, strings: list[str]) -> bool:
        """Under another key, only subwords count: the matcher finds names in a list of words."""
        folded_text = fold_text(" ".join(strings))
        unspaced_text = folded_text.replace(" ", "")
        if normalized_key in _NORMALIZED_WORD_LIST_KEYS:
            return (
                bool(self._folded_text_without_spaces)
                and self._folded_text_without_spaces in unspaced_text
            )
        return (
            len(strings) > 1
            and unspaced_text == self._folded_text_without_spaces
            and folded_text != self._folded_text
        )

    def _is_on_word_boundaries(self, start: int, end: int) -> bool:
        return self._has_word_offsets or (
            end <= len(self._text)
            and not any(_INSIDE_WORD_PATTERN.match(self._text, offset) for offset in (start, end))
        )


def _find_token_id_keys(record: Mapping[str, Any]) -> set[str]:
    """A tokenizer decodes these lists to the original text. A causal model's `labels` copy them."""
    list_keys = [
        key for key, item in record.items() if isinstance(item, list) and _holds_only_integers(item)
    ]
    token_id_keys = {
        key
        for key in list_keys
        if normalize_column_name(key).endswith(_NORMALIZED_TOKEN_ID_KEY_SUFFIXES)
    }
    return token_id_keys and token_id_keys | {key for key in list_keys if key.endswith("labels")}


def _holds_only_integers(value: object) -> bool:
    return all(map(_holds_only_integers, value)) if isinstance(value, list) else type(value) is int


def _get_span_offsets(item: object) -> tuple[int, int] | None:
    """The start and end of a span object, a Label Studio region or a `[start, end, type]` list."""
    if isinstance(item, Mapping):
        span_fields = item["value"] if isinstance(item.get("value"), Mapping) else item
        for start_key, end_key in _START_END_KEY_PAIRS:
            start = span_fields.get(start_key)
            # A token object may have no end.
            end = span_fields.get(end_key, start)
            if type(start) is int and type(end) is int:
                return start, end
    elif isinstance(item, list) and list(map(type, item)) == [int, int, str]:
        return item[0], item[1]
    return None
