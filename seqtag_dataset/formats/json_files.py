"""The values and records of a JSON Lines file, or of one JSON document.

All parsing uses the standard library's decoder, which accepts all that Python writes (NaN, large
integers, lone surrogates). Streaming parsers built on yajl reject or silently replace those.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ..errors import FileError, quote_excerpt
from ..files.text_file import TextFile
from .base import ErrorHandler, raise_error

Record = Mapping[str, Any]
RecordStream = Callable[[ErrorHandler], Iterable[tuple[int, Record]]]
"""Each call reads from the start, and yields every record with its line number."""

MAX_JSON_DOCUMENT_LENGTH = 256_000_000
MAX_JSON_DEPTH = 100
TEXT_KEYS = ("text", "data", "content", "body", "sentence", "document")
"""Conventional keys of a record's text, in order of preference."""

_JSON_DOCUMENT_START_PATTERN = re.compile(
    r'\s*(?:\[\s*(?:\{\s*"|\[\s*"|\]\s*$)|\{[ \t]*[\r\n]\s*")'
)
_JSON_LINES_START_PATTERN = re.compile(
    r'\s*(?:\{\s*"(?:[^"\\\t\n]|\\.)*"\s*:|\["(?:[^"\\\n]|\\.)*",\s*\{)'
)
_LEADING_COMMENTS_PATTERN = re.compile(r"(?:\s*(?:#|//|```)[^\t\n]*\n)*")
_NON_WHITESPACE_PATTERN = re.compile(r"\S|\Z")
_RECORD_LIST_KEYS = ("annotations", "data", "documents", "examples", "records", "tasks")
_RECORD_MARKER_KEYS = {"text", "tokens", "words", "spans", "entities", "label"}
_DEFAULT_DECODER = json.JSONDecoder()


class SpacyPairRecord(dict[str, Any]):
    """A record that was written as spaCy's `[text, {"entities": ...}]`."""


def is_json(file: TextFile) -> bool:
    # JSON below a comment is still JSON, whose reader gives the best error for that line.
    head_text = _LEADING_COMMENTS_PATTERN.sub("", file.read_head(), 1)
    return bool(
        _JSON_DOCUMENT_START_PATTERN.match(head_text) or _JSON_LINES_START_PATTERN.match(head_text)
    )


def is_json_document(file: TextFile) -> bool:
    return bool(_JSON_DOCUMENT_START_PATTERN.match(file.read_head()))


@dataclass(frozen=True)
class JsonRecordStream:
    """A `RecordStream` that exposes its file, for the vectorized parser."""

    file: TextFile

    def __call__(self, on_error: ErrorHandler) -> Iterator[tuple[int, Record]]:
        return _read_records(self.file, on_error)


def open_json_records(file: TextFile) -> RecordStream:
    return JsonRecordStream(file)


def as_record(value: object) -> Record | None:
    if isinstance(value, list | tuple) and [type(element) for element in value] == [str, dict]:
        return SpacyPairRecord(value[1], text=value[0])
    return value if isinstance(value, Mapping) else None


def read_json_values(
    file: TextFile,
    on_error: ErrorHandler = raise_error,
    decoder: json.JSONDecoder = _DEFAULT_DECODER,
) -> Iterator[tuple[int, Any]]:
    """Yield each non-blank line's value, or each item of an array, with its line number."""
    if _is_json_array_file(file) or is_json_document(file):
        yield from _read_json_document(file, decoder)
        return
    for line_number, line in file.read_lines():
        if line and not line.isspace():
            try:
                value = decoder.decode(line)
                _check_nesting_depth(value, line, 0, len(line))
            except json.JSONDecodeError:
                on_error(
                    file.make_error(
                        line_number, f"{quote_excerpt(line)} is not a JSON object; correct it"
                    )
                )
            except (ValueError, RecursionError) as error:
                on_error(_make_decoder_limit_error(file, line_number, error))
            else:
                yield line_number, value


def _is_json_array_file(file: TextFile) -> bool:
    head_text = file.read_head()
    return head_text.lstrip().startswith("[") and not _JSON_LINES_START_PATTERN.match(head_text)


def _read_records(file: TextFile, on_error: ErrorHandler) -> Iterator[tuple[int, Record]]:
    values = read_json_values(file, on_error)
    first_values = list(islice(values, 2))
    if (
        len(first_values) == 1
        and isinstance(first_values[0][1], dict)
        and not _is_json_array_file(file)
    ):
        line_number, top_level_object = first_values[0]
        first_values = [
            (line_number, unwrapped_record)
            for unwrapped_record in _unwrap_records(file, line_number, top_level_object)
        ]
    for line_number, value in chain(first_values, values):
        if (record := value if type(value) is dict else as_record(value)) is not None:
            yield line_number, record
        # Some tools write null for an unannotated text.
        elif value is not None:
            on_error(
                file.make_error(
                    line_number, f"{quote_excerpt(value)} is not a JSON object; correct it"
                )
            )


def _unwrap_records(file: TextFile, line_number: int, top_level_object: Record) -> list[Any]:
    """Return the records inside a file's only object, or that object if it is a record itself."""
    if top_level_object.keys() & _RECORD_MARKER_KEYS or any(
        isinstance(top_level_object.get(key), str) for key in TEXT_KEYS
    ):
        return [top_level_object]
    record_list_keys = [key for key, items in top_level_object.items() if _is_record_list(items)]
    if not set(record_list_keys) & set(_RECORD_LIST_KEYS):
        return [top_level_object]
    if len(record_list_keys) > 1:
        quoted_keys = " and ".join(map(quote_excerpt, record_list_keys))
        raise file.make_error(
            line_number, f"there are records under {quoted_keys}; save each list as a file"
        )
    return top_level_object[record_list_keys[0]]


def _is_record_list(items: object) -> bool:
    first_record = as_record(next(filter(None, items), None)) if isinstance(items, list) else None
    return bool(
        first_record
        and first_record.keys() & {"text", "data", "tokens"}
        and "start" not in first_record
    )


def _read_json_document(file: TextFile, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """Decode one array item at a time, so that only the text is held in memory."""
    text = file.read_all(MAX_JSON_DOCUMENT_LENGTH, "save it as JSON Lines, which may have any size")

    def peek_non_whitespace(index: int) -> tuple[int, str]:
        match = _NON_WHITESPACE_PATTERN.search(text, index)
        assert match
        return match.start(), match[0]

    line_number, previous_value_offset, is_inside_array = 1, 0, False
    next_offset, next_character = peek_non_whitespace(0)
    try:
        while is_inside_array or next_character:
            if next_character == ("]" if is_inside_array else "["):
                is_inside_array = not is_inside_array
                next_offset, next_character = peek_non_whitespace(next_offset + 1)
                continue
            line_number += text.count("\n", previous_value_offset, next_offset)
            previous_value_offset = next_offset
            value, value_end = decoder.raw_decode(text, next_offset)
            _check_nesting_depth(value, text, next_offset, value_end)
            next_offset, next_character = peek_non_whitespace(value_end)
            if is_inside_array and next_character == ",":
                next_offset, next_character = peek_non_whitespace(next_offset + 1)
            elif is_inside_array and next_character != "]":
                raise json.JSONDecodeError("Expecting ',' delimiter", text, next_offset)
            yield line_number, value
    except json.JSONDecodeError as error:
        context_excerpt = quote_excerpt(text[max(error.pos - 25, 0) : error.pos + 25])
        hint = "the file may be truncated" if error.pos >= len(text) - 1 else "correct it"
        reason = f"not valid JSON near {context_excerpt} ({error.msg}); {hint}"
        raise file.make_error(error.lineno, reason) from None
    except (ValueError, RecursionError) as error:
        raise _make_decoder_limit_error(file, line_number, error) from None


def _check_nesting_depth(value: object, text: str, start_offset: int, end_offset: int) -> None:
    """Raise `RecursionError` for a value, decoded from `text[start:end]`, that is too deep."""
    if end_offset - start_offset <= 2 * MAX_JSON_DEPTH:
        return
    # An upper bound on the depth: each level opens a container that follows no sibling object.
    open_bracket_count = text.count("[", start_offset, end_offset) + text.count(
        "{", start_offset, end_offset
    )
    if open_bracket_count > MAX_JSON_DEPTH:
        open_bracket_count -= text.count("},{", start_offset, end_offset) + text.count(
            "}, {", start_offset, end_offset
        )
    if open_bracket_count <= MAX_JSON_DEPTH:
        return
    containers: list[Any] = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        children = chain.from_iterable(
            container.values() if type(container) is dict else container for container in containers
        )
        if not (containers := [child for child in children if type(child) in (dict, list)]):
            return
    raise RecursionError


def _make_decoder_limit_error(file: TextFile, line_number: int, error: Exception) -> FileError:
    # Other than for syntax, the decoder raises ValueError only for Python's limit on int digits.
    return file.make_error(
        line_number,
        f"the JSON is nested more than {MAX_JSON_DEPTH} levels deep; flatten it"
        if isinstance(error, RecursionError)
        else "a JSON integer has too many digits; write it as a string",
    )
