"""Reading records with lists of words and tags: JSON, sentence tables and dataset rows."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from enum import Enum
from itertools import islice
from typing import Any

from ..core.labels import Tag, tags_to_spans
from ..core.options import CorpusOptions, ReadMode, get_read_mode
from ..core.sentence import Sentence
from ..core.tag_parser import TagParser
from ..errors import DataError, FileError, SeqTagError, format_option, quote_excerpt
from .base import ErrorHandler, Reader, ignore_error, raise_error
from .column_roles import (
    DOCUMENT_COLUMN_NAMES,
    TAG_COLUMN_NAMES,
    WORD_COLUMN_NAMES,
    find_column_by_name,
    select_column_roles,
)
from .column_statistics import ColumnStatistics, is_sample_conclusive
from .json_files import Record, RecordStream
from .standoff.key_detection import find_scalar_list_keys, find_words_key
from .standoff.schemas import FROM_DATASET_HINT

_SAMPLE_RECORD_COUNT = 300


class RecordFormat(Enum):
    """Where records of words and tags come from. The values are shown by `seqtag check`."""

    JSON_LINES = "JSON Lines"
    JSON_ARRAY = "JSON array"
    SENTENCE_ROWS = "sentence rows"
    PARALLEL_FILES = "seq.in and seq.out"
    PARQUET = "Parquet"
    ARROW = "Arrow"
    DATASET_ROWS = "rows"


class TagListRecordReader(Reader):
    """Reads records of word and tag lists. `tag_names_by_key` decodes integer tags."""

    def __init__(
        self,
        name: str,
        records: RecordStream,
        options: CorpusOptions,
        record_format: RecordFormat,
        tag_names_by_key: Mapping[str, list[str]] | None = None,
    ) -> None:
        self.name, self.record_stream, self.record_format = name, records, record_format
        self.skipped_counts = Counter()
        self._tag_by_raw_value: dict[object, Tag | None] = {}
        tag_names_by_key = tag_names_by_key or {}
        sample_records = list(islice(records(ignore_error), _SAMPLE_RECORD_COUNT))
        if not sample_records:
            list(records(raise_error))
            raise FileError(name, None, "there are no sentences")
        self.first_line_number = sample_records[0][0]
        first_line_number, first_record = next(
            (
                (line_number, record)
                for line_number, record in sample_records
                if find_scalar_list_keys(record)
            ),
            sample_records[0],
        )
        scalar_list_keys = list(
            dict.fromkeys(
                key for _, record in sample_records for key in find_scalar_list_keys(record)
            )
        )
        unknown_schema_error = FileError(
            name, first_line_number, f"there are no words and tags, nor spans; {FROM_DATASET_HINT}"
        )
        if not scalar_list_keys or (
            len(scalar_list_keys) < 2
            and "text" in first_record
            and find_words_key(first_record) is None
        ):
            raise unknown_schema_error
        column_statistics = _compute_column_statistics(
            scalar_list_keys, sample_records, tag_names_by_key
        )
        if (
            len(sample_records) == _SAMPLE_RECORD_COUNT
            and not is_sample_conclusive(column_statistics)
            and not tag_names_by_key
        ):
            column_statistics = _compute_column_statistics(
                scalar_list_keys, records(ignore_error), tag_names_by_key
            )
        if self.record_format is RecordFormat.SENTENCE_ROWS:
            options = _convert_column_indices_to_keys(options, scalar_list_keys)
        sentence_key_index = find_column_by_name(
            scalar_list_keys, ("sentence", "sent", "utterance")
        )
        if (
            options.token_column is None
            and find_column_by_name(scalar_list_keys, WORD_COLUMN_NAMES) is None
            and sentence_key_index is not None
        ):
            options = replace(options, token_column=scalar_list_keys[sentence_key_index])
        try:
            column_roles = select_column_roles(column_statistics, scalar_list_keys, options)
        except SeqTagError as error:
            raise FileError(name, first_line_number, str(error)) from None
        if (
            column_roles.tag_column_index is None
            and _has_span_like_list(first_record)
            and get_read_mode(options) is not ReadMode.WORDS
        ):
            raise unknown_schema_error
        self.word_key = scalar_list_keys[column_roles.word_column_index]
        self.tag_key = (
            None
            if column_roles.tag_column_index is None
            else scalar_list_keys[column_roles.tag_column_index]
        )
        self.is_labeled = column_roles.tag_column_index is not None
        document_key_index = find_column_by_name(list(first_record), DOCUMENT_COLUMN_NAMES)
        self.document_id_key = (
            None if document_key_index is None else list(first_record)[document_key_index]
        )
        self.used_keys = [key for key in (self.word_key, self.tag_key, self.document_id_key) if key]
        """The record keys that are read."""
        if self.tag_key and self.tag_key in tag_names_by_key and options.tag_names is None:
            options = replace(options, tag_names=tag_names_by_key[self.tag_key])
        self.tag_parser = TagParser(
            {}
            if column_roles.tag_column_index is None
            else column_statistics[column_roles.tag_column_index].value_counts,
            options,
        )
        is_tag_key_inferred = (
            options.tag_column is None and get_read_mode(options) is not ReadMode.WORDS
        )
        self.sampled_list_keys = (
            scalar_list_keys
            if is_tag_key_inferred and not self.tag_parser.syntax.is_entity_tag_set
            else None
        )
        """Set if the sample has no entities, as tags may appear later under another key."""

    def describe_format(self) -> dict[str, object]:
        return {
            "format": self.record_format.value,
            "token_column": self.word_key,
            "tag_column": self.tag_key,
        }

    def read_sentences(self, on_error: ErrorHandler = raise_error) -> Iterator[Sentence]:
        document_index = 0
        # Ids are wrapped in a list, to distinguish "no previous record" from a `None` id.
        previous_document_id: list[object] = []
        for record_number, (line_number, record) in enumerate(self.record_stream(on_error), 1):
            if self.sampled_list_keys and (
                unsampled_keys := [
                    key
                    for key in find_scalar_list_keys(record)
                    if key not in self.sampled_list_keys
                ]
            ):
                self._reject_tag_key_missing_from_sample(unsampled_keys, line_number)
            try:
                sentence = self.parse_record(record, line_number)
            except FileError as error:
                is_json_array = self.record_format is RecordFormat.JSON_ARRAY
                on_error(
                    FileError(self.name, line_number, f"{error.reason} (record {record_number})")
                    if is_json_array
                    else error
                )
                continue
            if sentence.words:
                raw_document_id = record.get(self.document_id_key or "")
                document_id = [None if is_nan(raw_document_id) else raw_document_id]
                document_index += bool(previous_document_id) and document_id != previous_document_id
                previous_document_id = document_id
                yield sentence._replace(document=document_index) if document_index else sentence

    def _reject_tag_key_missing_from_sample(self, keys: list[str], line_number: int) -> None:
        if (index := find_column_by_name(keys, TAG_COLUMN_NAMES)) is not None:
            raise FileError(
                self.name,
                line_number,
                f"the lines above have no {quote_excerpt(keys[index])}; "
                "give it to all of them or to "
                f"none, or pass {format_option('tag_column')} to choose other tags",
            )

    def parse_record(
        self, record: Record, line_number: int, should_parse_tags: bool = True
    ) -> Sentence:
        try:
            words = _get_words(record, self.word_key)
            tags = (
                self._parse_tags(record, words, line_number)
                if should_parse_tags and self.is_labeled
                else []
            )
            spans = tags_to_spans(tags) if tags else None
            return Sentence(
                words,
                spans,
                document=0,
                line_numbers=[line_number] * len(words),
                original_tags=tags,
            )
        except SeqTagError as error:
            raise FileError(self.name, line_number, str(error)) from None

    def _parse_tags(self, record: Record, words: list[str], line_number: int) -> list[Tag | None]:
        raw_tags = record.get(self.tag_key or "")
        if not isinstance(raw_tags, list) or len(raw_tags) != len(words):
            raise DataError(
                f"{len(words)} words, "
                f"but {quote_excerpt(self.tag_key)} is {quote_excerpt(raw_tags)}; "
                "give each word one tag"
            )
        try:
            tags = list(map(self._tag_by_raw_value.__getitem__, raw_tags))
        except (KeyError, TypeError):
            tags = [
                self.tag_parser.parse_tag(_to_tag_string(value), line_number) for value in raw_tags
            ]
            self._tag_by_raw_value.update(zip(raw_tags, tags, strict=True))
        if not all(words) and any(tag for word, tag in zip(words, tags, strict=True) if not word):
            raise DataError("an entity contains an empty word; add the word, or delete it")
        return tags


def is_nan(value: object) -> bool:
    """NaN marks a missing id in a column of floats, and differs from every id, even itself."""
    return isinstance(value, float) and math.isnan(value)


def _convert_column_indices_to_keys(options: CorpusOptions, keys: list[str]) -> CorpusOptions:
    """Convert column indices to keys: a table without a header uses its indices as keys."""
    key_by_option_name = {
        option_name: str(getattr(options, option_name))
        for option_name in ("token_column", "tag_column")
    }
    option_overrides: dict[str, Any] = {
        option_name: key for option_name, key in key_by_option_name.items() if key in keys
    }
    return replace(options, **option_overrides)


def _get_words(record: Record, key: str) -> list[str]:
    words = record.get(key)
    try:
        if isinstance(words, list) and b"\0" not in "".join(words).encode():
            return words
    except (TypeError, UnicodeError):
        pass
    raise DataError(
        f"{quote_excerpt(key)} is {quote_excerpt(words)}; "
        "it must be a list of strings of valid text"
    )


def _to_tag_string(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str) or type(value) is int:
        return str(value)
    raise DataError(f"{quote_excerpt(value)} is not a tag; give each word one string or integer")


def _has_span_like_list(record: Record) -> bool:
    return any(
        isinstance(value, list) and value and isinstance(value[0], list | dict)
        for value in record.values()
    )


def _compute_column_statistics(
    keys: list[str],
    records: Iterable[tuple[int, Record]],
    tag_names_by_key: Mapping[str, list[str]],
) -> list[ColumnStatistics]:
    column_statistics = [ColumnStatistics() for _ in keys]
    for _, record in records:
        for key, column in zip(keys, column_statistics, strict=True):
            if not (isinstance(values := record.get(key), list) and values):
                continue
            if key in tag_names_by_key:
                # Two columns with the same class names may still differ in content.
                column.content_hash = hash((column.content_hash, *map(str, values)))
            else:
                column.add_values(list(map(str, values)))
    for key, column in zip(keys, column_statistics, strict=True):
        if key in tag_names_by_key:
            column.add_values(tag_names_by_key[key])
    return column_statistics
