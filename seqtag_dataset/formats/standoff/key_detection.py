"""Detecting which keys of a JSON record hold its text, words, spans and span fields."""

import ast
import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

from ...core.sentence import ScoredEntity
from ..column_roles import TAG_COLUMN_NAMES, WORD_COLUMN_NAMES, find_column_by_name
from ..json_files import TEXT_KEYS, Record
from .documents import RawSpan
from .offsets import is_on_word_boundaries

SPAN_KEYS = ("spans", "entities", "label", "labels", "ner", "annotations")
LABEL_STUDIO_ANNOTATION_KEYS = ("annotations", "completions")
_METADATA_KEYS = {"id", "annotator", "created_at", "updated_at", "answer"}
_OFFSET_FIELD_PAIRS = (
    ("start", "end"),
    ("start_offset", "end_offset"),
    ("start_char", "end_char"),
    ("start_position", "end_position"),
    ("begin", "end"),
)
_TYPE_FIELDS = (
    *("label", "type", "labels", "entity_type", "entity_group", "tag", "class", "category"),
    "entity",
)
_QUOTED_TEXT_FIELDS = ("text", "entity_value")
_PREDICTION_KEY_PATTERN = re.compile(
    r"(.*[._])?(pred(icted|ictions?|s)?|suggestion)([._].*)?", re.I
)
# `seqtag tag` keeps an input's own values under `input_KEY`, `meta` and `container`.
_IGNORED_KEY_PATTERN = re.compile(r"drafts|relations|tokens|versions|meta|container|input_.*")
# Lists that doccano writes for every record, also if they are empty.
_DOCCANO_KEYS = {"Comments", "cats"}
_SPAN_LITERAL_START_PATTERN = re.compile(r"""\s*(?:\[\s*[\[({]|\{\s*["']entities["'])""")
_NUMPY_ITEM_SEPARATOR_PATTERN = re.compile(r"(?<=\})\s+(?=\{)")
_MAX_OFFSET_CANDIDATE_COUNT = 6

KeyPath = tuple[str, ...]


class SpanFields(NamedTuple):
    """The keys within a span object, or the indices within a triple."""

    start: str | int
    end: str | int
    type: str | int
    quote: str | None = None


_TRIPLE_SPAN_FIELDS = SpanFields(0, 1, 2)


def is_label_studio_task(record: Record) -> bool:
    """Whether `record` is a Label Studio task."""
    return isinstance(record.get("data"), Mapping) and any(
        key in record for key in (*LABEL_STUDIO_ANNOTATION_KEYS, "predictions")
    )


def is_scored_entity_list(value: Any) -> bool:
    """Whether `value` is a non-empty list of entities as `seqtag tag` writes them."""
    first_item = value[0] if isinstance(value, list) and value else None
    return isinstance(first_item, dict) and first_item.keys() == ScoredEntity.__required_keys__


def parse_list_literal(value: object) -> list[Any] | None:
    """Parse a string with a JSON, Python or NumPy list, or with spaCy's `{"entities": [...]}`."""
    if not isinstance(value, str) or not (literal := value.strip()).startswith(("[", "{")):
        return None
    for parse_function in (json.loads, ast.literal_eval, _parse_numpy_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed_value = parse_function(literal)
            if isinstance(parsed_value, dict) and parsed_value.keys() == {"entities"}:
                parsed_value = parsed_value["entities"]
            return parsed_value if isinstance(parsed_value, list) else None
    return None


def _parse_numpy_literal(literal: str) -> object:
    return ast.literal_eval(_NUMPY_ITEM_SEPARATOR_PATTERN.sub(",", literal))


@lru_cache(maxsize=256)
def is_prediction_key(key: object) -> bool:
    return bool(_PREDICTION_KEY_PATTERN.fullmatch(str(key))) and not str(key).startswith("input_")


@lru_cache(maxsize=256)
def is_ignored_key(key: object) -> bool:
    """Whether span detection and validation skip `key`, unless `tag_column` names it."""
    return bool(_IGNORED_KEY_PATTERN.fullmatch(str(key))) or is_prediction_key(key)


def is_tool_metadata_key(key: object) -> bool:
    """Whether an annotation tool or `seqtag tag` writes `key` for a purpose other than spans."""
    return (
        key in _METADATA_KEYS
        or key in _DOCCANO_KEYS
        or bool(_IGNORED_KEY_PATTERN.fullmatch(str(key)))
    )


def detect_span_fields(value: object) -> SpanFields | None:
    """Return the fields of the first span in `value`, or `None` if it is not a span list."""
    items = as_item_list(value)
    first_item = items[0] if items else None
    if isinstance(first_item, list | tuple):
        is_triple = (
            len(first_item) == 3
            and isinstance(first_item[2], str)
            and not isinstance(first_item[0], str)
        )
        return _TRIPLE_SPAN_FIELDS if is_triple else None
    if not isinstance(first_item, dict):
        return None
    for start_key, end_key in _OFFSET_FIELD_PAIRS:
        if start_key in first_item and end_key in first_item:
            type_key = next((key for key in _TYPE_FIELDS if first_item.get(key) is not None), None)
            quote_key = next((key for key in _QUOTED_TEXT_FIELDS if key in first_item), "text")
            return None if type_key is None else SpanFields(start_key, end_key, type_key, quote_key)
    return None


def find_offset_fields(field_names: Sequence[str]) -> tuple[str, str] | None:
    return next(
        (field_pair for field_pair in _OFFSET_FIELD_PAIRS if set(field_pair) <= set(field_names)),
        None,
    )


def find_type_fields(objects_with_text: Sequence[tuple[Record, str]]) -> list[str]:
    """Return the keys that may hold the type, given span objects and the text that each covers."""
    first_span = objects_with_text[0][0]
    values_by_key = {
        key: [str(span_object.get(key)) for span_object, _ in objects_with_text]
        for key in first_span
    }
    covered_texts = [text.strip().casefold() for _, text in objects_with_text]
    quoted_text_keys = {
        key
        for key, values in values_by_key.items()
        if 2 * sum(map(str.__eq__, map(str.casefold, values), covered_texts))
        > len(objects_with_text)
    }
    conventional_keys = [key for key in _TYPE_FIELDS if first_span.get(key) is not None]
    type_keys = [key for key in conventional_keys if key not in quoted_text_keys]
    if not type_keys:
        other_string_keys = [
            field_name
            for field_name, field_value in first_span.items()
            if isinstance(field_value, str) and field_name not in quoted_text_keys
        ]
        return [conventional_keys[0], *other_string_keys]
    # A constant such as `"type": "entity"` adds nothing to a preferred key whose value varies.
    first_key_values = values_by_key[type_keys[0]]
    return type_keys[:1] + [
        key
        for key in type_keys[1:]
        if values_by_key[key] != first_key_values
        and not len(set(values_by_key[key])) == 1 < len(set(first_key_values))
    ]


def may_have_other_type_field(span_object: Record, fields: SpanFields, covered_text: str) -> bool:
    has_other_candidate = sum(span_object.get(key) is not None for key in _TYPE_FIELDS) > 1
    return (
        has_other_candidate
        or str(span_object.get(str(fields.type))).casefold() == covered_text.casefold()
    )


def find_span_keys(record: Record, known_keys: Mapping[str, object] = {}) -> dict[str, SpanFields]:
    """Return the keys other than `known_keys` that hold gold spans, each with their fields."""
    return {
        key: fields
        for key, value in record.items()
        if value
        and key not in known_keys
        and (value[0] in "[{" if type(value) is str else isinstance(value, (list, tuple, dict)))
        and not is_ignored_key(key)
        and (fields := detect_span_fields(value))
    }


def find_predicted_span_key(record: Record) -> str | None:
    keys = filter(is_prediction_key, record)
    return next((key for key in keys if detect_span_fields(record[key])), None)


def find_unknown_span_key(record: Record, keys: Iterable[str]) -> str | None:
    """Return one of `keys` that seems to hold spans, in a record with no recognized spans."""
    for key in keys:
        if is_ignored_key(key) or not (items := as_item_list(value := record.get(key))):
            continue
        has_container_items = any(isinstance(item, list | tuple | dict) for item in items)
        if (key in SPAN_KEYS and has_container_items) or contains_offsets(value):
            return key
    return None


def find_list_paths(parent: Record, parent_path: KeyPath = ()) -> Iterator[KeyPath]:
    for key, value in parent.items():
        if isinstance(value, dict):
            yield from find_list_paths(value, (*parent_path, key))
        elif isinstance(value, list):
            yield (*parent_path, key)


def find_word_aligned_list_paths(
    parent: Record, text: str, skipped_paths: Container[KeyPath], parent_path: KeyPath = ()
) -> Iterator[KeyPath]:
    """Yield the path of each list in which every item has the offsets of whole words of `text`."""
    for key, value in parent.items():
        if not (value and isinstance(value, (list, tuple, dict))):
            continue
        path = (*parent_path, key)
        if path in skipped_paths or (key != "meta" and is_ignored_key(key)):
            continue
        if isinstance(value, dict):
            yield from find_word_aligned_list_paths(value, text, skipped_paths, path)
        # In a nested list the type may be the key, as in `{"PER": [[0, 7]]}`.
        elif all(_has_word_aligned_offsets(item, text, not parent_path) for item in value):
            yield path


def _has_word_aligned_offsets(item: object, text: str, needs_type: bool) -> bool:
    scalars = [
        scalar
        for child in _get_child_values(item)
        for scalar in _get_child_values(child) or [child]
    ]
    integers = [scalar for scalar in scalars if type(scalar) is int][:_MAX_OFFSET_CANDIDATE_COUNT]
    # The second integer may be an end or a length.
    return (not needs_type or str in map(type, scalars)) and any(
        is_on_word_boundaries(text, RawSpan(start, end, ""), checks_unspaced_scripts=True)
        for first_integer, second_integer in combinations(integers, 2)
        for start, end in (
            (min(first_integer, second_integer), max(first_integer, second_integer)),
            (first_integer, first_integer + second_integer),
        )
    )


def _get_child_values(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple)) else ()


def get_nested_value(record: Record, path: KeyPath) -> object:
    value: object = record
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def contains_offsets(value: object) -> bool:
    """Whether any list nested in `value` has an item with two integers and a string."""
    if isinstance(value, dict):
        return any(map(contains_offsets, value.values()))
    if isinstance(value, str):
        value = as_item_list(value)
    if not isinstance(value, list | tuple):
        return False
    for item in value:
        item_values = item.values() if isinstance(item, dict) else item
        value_types = list(map(type, item_values)) if isinstance(item, list | tuple | dict) else []
        if (value_types.count(int) > 1 and str in value_types) or (
            value_types and contains_offsets(item)
        ):
            return True
    return False


def find_text_key(record: Record, spans: Sequence[RawSpan] = ()) -> str | None:
    """Return the key that the quotes, Label Studio or convention select, or the only string."""
    fields = get_text_fields(record)
    text_by_key = {
        candidate_key: value
        for candidate_key, value in fields.items()
        if isinstance(value, str) and candidate_key not in _METADATA_KEYS
    }
    keys_matching_spans = [
        text_key
        for text_key, text in text_by_key.items()
        if any(
            span.quoted_text and text[span.start : span.end] == span.quoted_text for span in spans
        )
    ] or [
        text_key
        for text_key in text_by_key
        if any(text_key == span.annotated_field for span in spans)
    ]
    if spans and not keys_matching_spans and "text" in fields:
        return "text"
    candidate_keys = keys_matching_spans or list(text_by_key)
    text_key = next(
        (
            candidate_key
            for conventional_name in TEXT_KEYS
            for candidate_key in candidate_keys
            if str(candidate_key).lower() == conventional_name
        ),
        None,
    )
    if text_key is None:
        return candidate_keys[0] if len(candidate_keys) == 1 else None
    if not spans or keys_matching_spans or text_key.lower() == "text":
        return text_key
    # A name such as `document` may also label a file name or a title.
    word_aligned_keys = [
        candidate_key
        for candidate_key in candidate_keys
        if all(is_on_word_boundaries(text_by_key[candidate_key], span) for span in spans)
    ]
    word_and_character_counts_by_key = {
        candidate_key: (len(text_by_key[candidate_key].split()), len(text_by_key[candidate_key]))
        for candidate_key in candidate_keys
    }
    has_other_candidate = any(
        text_key not in word_aligned_keys
        or word_and_character_counts_by_key[candidate_key]
        > word_and_character_counts_by_key[text_key]
        for candidate_key in word_aligned_keys
    )
    return None if has_other_candidate else text_key


def get_record_text(record: Record, text_column: str | None) -> str | None:
    text = get_text_fields(record).get(text_column or find_text_key(record) or "")
    return text if isinstance(text, str) else None


def find_words_key(record: Record) -> str | None:
    string_list_keys = [
        key
        for key, value in record.items()
        if isinstance(value, list) and value and isinstance(value[0], str)
    ]
    index = find_column_by_name(string_list_keys, ("tokenizedtext", *WORD_COLUMN_NAMES))
    return None if index is None else string_list_keys[index]


def is_text_key_name(key: str) -> bool:
    return key.lower() in TEXT_KEYS


def find_scalar_list_keys(record: Record) -> list[str]:
    """Return the keys of lists that could be words or tags, which excludes booleans."""
    return [
        key
        for key, value in record.items()
        if isinstance(value, list)
        and value
        and (
            (isinstance(value[0], str | int) and not isinstance(value[0], bool))
            or _is_malformed_tag_list(key, value)
        )
    ]


def _is_malformed_tag_list(key: object, items: list[Any]) -> bool:
    """Whether a tag column has nulls or floats. Ignoring it would select another column."""
    return (
        (items[0] is None or isinstance(items[0], float))
        and any(isinstance(item, str | int | float) for item in items)
        and find_column_by_name([str(key)], TAG_COLUMN_NAMES) is not None
    )


def has_word_and_tag_lists(record: Record) -> bool:
    """Whether two lists of scalars are equally long, as words and their tags are."""
    list_lengths = [len(record[key]) for key in find_scalar_list_keys(record)]
    return len(set(list_lengths)) < len(list_lengths) and find_words_key(record) is not None


def get_text_fields(record: Record) -> Record:
    """Label Studio keeps a task's texts under `data`; in other records that may be anything."""
    if not isinstance(data := record.get("data"), dict):
        return record
    return data if record.keys() & LABEL_STUDIO_ANNOTATION_KEYS else {**data, **record}


def as_item_list(value: Any) -> Sequence[Any]:
    """A list of spans may be serialized as a string or, by datasets, as an object of lists."""
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, str) and _SPAN_LITERAL_START_PATTERN.match(value):
        return parse_list_literal(value) or ()
    if not isinstance(value, dict):
        return ()
    columns = value.values()
    if not all(isinstance(column, list) for column in columns) or len(set(map(len, columns))) > 1:
        return [value]
    return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
