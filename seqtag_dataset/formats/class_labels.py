"""Conventions of Hub datasets in records: placeholder tags, and span types that are class ids."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from ..core.options import CorpusOptions, as_list
from ..errors import DataError, FileError
from .base import ErrorHandler, ignore_error
from .column_roles import TAG_COLUMN_NAMES, find_column_by_name
from .json_files import Record, RecordStream
from .standoff.key_detection import SPAN_KEYS, find_words_key

_PLACEHOLDER_TAGS = (None, "", -1, -100)


def has_only_placeholder_tags(
    records: RecordStream, options: CorpusOptions, tag_names_by_key: Mapping[str, list[str]]
) -> bool:
    """Whether the tag column is blank in every record, as in a test split with hidden labels."""
    remaining_records = (record for _, record in records(ignore_error))
    first_record = next(remaining_records, {})
    keys = list(first_record)
    if options.tag_column is not None:
        tag_key = as_list(options.tag_column)[0]
    else:
        tag_key_index = find_column_by_name(list(map(str, keys)), TAG_COLUMN_NAMES)
        tag_key = None if tag_key_index is None else keys[tag_key_index]
    if tag_key not in keys or not (options.token_column or find_words_key(first_record)):
        return False
    # Under a key that may hold spans, an empty list means "no entities".
    may_hold_spans = tag_key not in tag_names_by_key and (
        tag_key in SPAN_KEYS or find_column_by_name([str(tag_key)], TAG_COLUMN_NAMES) is None
    )

    def is_placeholder(tags: object) -> bool:
        if not isinstance(tags, list):
            return tags is None
        return all(tag in _PLACEHOLDER_TAGS for tag in tags) and bool(tags or not may_hold_spans)

    return all(
        is_placeholder(record.get(tag_key)) for record in chain([first_record], remaining_records)
    )


def decode_span_types(
    source_name: str,
    records: RecordStream,
    names_by_column_and_field: Mapping[tuple[str, str], list[str]],
    on_error: ErrorHandler,
) -> Iterator[tuple[int, Record]]:
    """Replace class ids with their names, in lists of objects and in objects of lists."""
    for line_number, record in records(on_error):
        decoded_record = dict(record)
        try:
            for (column, field_name), names in names_by_column_and_field.items():
                if column in record:
                    decoded_record[column] = _decode_field(
                        decoded_record[column], field_name, names
                    )
        except DataError as error:
            on_error(FileError(source_name, line_number, f"in {column}, {error}"))
        else:
            yield line_number, decoded_record


def _decode_field(value: Any, field_name: str, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_decode_field(item, field_name, names) for item in value]
    if isinstance(value, dict) and field_name in value:
        return {**value, field_name: _decode_class_ids(value[field_name], names)}
    return value


def _decode_class_ids(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_decode_class_ids(item, names) for item in value]
    # -1 is datasets' id for "no label". The span reader rejects a span without a type.
    if type(value) is not int or value == -1:
        return None if value == -1 else value
    if not 0 <= value < len(names):
        raise DataError(f"the class id {value} is not among the {len(names)} names")
    return names[value]
