"""JSON records and corpus sentences as documents, read and written without loss."""

import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import simplejson

from ..core.sentence import Sentence
from ..errors import quote_excerpt
from ..files.text_file import TextFile
from ..formats.column_roles import DOCUMENT_COLUMN_NAMES, find_column_by_name
from ..formats.json_files import Record, as_record, read_json_values
from .passages import Document, Passage, make_pretokenized_passage

_MAX_INTEGER_DIGIT_COUNT = 100
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
_STRING_ARRAY_PATTERN = re.compile(r'\s*\[\s*"(?:[^"\\\n]|\\.)*"\s*(?:,\s*"|\]\s*\Z)')
_RECORD_LIST_KEYS = ("annotations", "data", "documents", "examples", "records", "tasks")


@dataclass(frozen=True, repr=False)
class VerbatimJsonNumber(simplejson.RawJSON):
    """A number that is written back verbatim, as `float` would round it."""

    encoded_json: str

    def __repr__(self) -> str:
        return self.encoded_json


def dump_json(value: object, ensure_ascii: bool = False, nan_as_null: bool = False) -> str:
    """A lone surrogate, which JSON can hold and UTF-8 cannot, stays an escape."""
    json_text = simplejson.dumps(
        value, ensure_ascii=ensure_ascii, allow_nan=True, ignore_nan=nan_as_null
    )
    return _SURROGATE_PATTERN.sub(
        lambda surrogate_match: ascii(surrogate_match[0])[1:-1], json_text
    )


def merge_into_record(record: Record, /, **new_fields: object) -> dict[str, Any]:
    """A copy of `record` with `new_fields`. A conflicting value moves to `input_KEY`."""
    merged_record = dict(record)
    for key, value in new_fields.items():
        if merged_record.get(key) not in (None, value):
            merged_record[make_backup_key(key, merged_record)] = merged_record[key]
        merged_record[key] = value
    return merged_record


def make_backup_key(key: str, existing_keys: Container[str]) -> str:
    """The unused name to which an input's value moves when the output needs `key`."""
    while (key := f"input_{key}") in existing_keys:
        pass
    return key


def replace_surrogates(text: str) -> str:
    return _SURROGATE_PATTERN.sub("\ufffd", text)


def is_string_array(file: TextFile) -> bool:
    return bool(_STRING_ARRAY_PATTERN.match(file.read_head()))


def read_records(
    file: TextFile, has_text_or_words: Callable[[Record], bool]
) -> Iterator[tuple[int, Record]]:
    """Yield each record with its line number.

    A string becomes `{"text": ...}`. An object that fails `has_text_or_words` may wrap a list of
    records, each of which then gets the object's other keys under `wrapper_fields`.
    """
    decoder = json.JSONDecoder(parse_float=VerbatimJsonNumber, parse_int=_parse_integer)
    for line_number, json_value in read_json_values(file, decoder=decoder):
        if json_value is None:
            continue
        record = _make_record(json_value, file, line_number)
        record_list_key = (
            None if has_text_or_words(record) else _find_record_list_key(record, has_text_or_words)
        )
        if record_list_key is None:
            yield line_number, record
            continue
        wrapper_fields = {
            other_key: item for other_key, item in record.items() if other_key != record_list_key
        }
        for item in filter(None, record[record_list_key]):
            inner_record = _make_record(item, file, line_number)
            yield (
                line_number,
                merge_into_record(inner_record, container=wrapper_fields)
                if wrapper_fields
                else inner_record,
            )


def _make_record(value: object, file: TextFile, line_number: int) -> Record:
    record = {"text": value} if isinstance(value, str) else as_record(value)
    if record is None:
        raise file.make_error(
            line_number, f"{quote_excerpt(value)} is not a JSON object; correct it"
        )
    return record


def _find_record_list_key(
    record: Record, has_text_or_words: Callable[[Record], bool]
) -> str | None:
    for key in _RECORD_LIST_KEYS:
        if isinstance(candidate_records := record.get(key), list):
            first_record = as_record(next(filter(None, candidate_records), None))
            if first_record and "start" not in first_record and has_text_or_words(first_record):
                return key
    return None


def _parse_integer(digits: str) -> int | VerbatimJsonNumber:
    return int(digits) if len(digits) <= _MAX_INTEGER_DIGIT_COUNT else VerbatimJsonNumber(digits)


def make_record_document(
    record: Mapping[str, Any], input_name: str, record_number: int
) -> Document:
    """A record without an id is identified by `input_name` and `record_number`."""
    keys = list(record)
    id_key_index = find_column_by_name(keys, ("id", *DOCUMENT_COLUMN_NAMES[1::2]))
    has_id = id_key_index is not None and record[keys[id_key_index]] not in (None, "")
    document_id = record[keys[id_key_index or 0]] if has_id else f"{input_name}:{record_number}"
    return Document(document_id, record, str(document_id), is_record_or_row=True)


def make_corpus_passages(sentences: Iterable[Sentence], input_name: str) -> Iterator[Passage]:
    """Sentences with a text are joined into their documents; each other sentence is a document."""
    sentence_index = 0
    for group_id, document_sentences in groupby(sentences, lambda sentence: sentence.document):
        sentence_texts = []
        for sentence in document_sentences:
            if sentence.text is not None:
                sentence_texts.append(sentence.text)
                continue
            line_or_sentence_number = (
                sentence.line_numbers[0] if sentence.line_numbers else sentence_index
            )
            document_id = f"{input_name}:{line_or_sentence_number}"
            record = {"id": document_id, "document_id": str(group_id), "tokens": sentence.words}
            document = Document(document_id, record, group_id, is_pretokenized=True)
            yield make_pretokenized_passage(document, sentence.words)
            sentence_index += 1
        if sentence_texts:
            yield Passage(
                Document(group_id, {"id": group_id}, group_id, is_record_or_row=True),
                "".join(sentence_texts),
            )
