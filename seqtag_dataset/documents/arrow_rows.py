"""The rows of an Arrow table as documents, and the `entities` column that is added to it."""

import base64
import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from ..core.options import CorpusOptions
from ..core.sentence import ScoredEntity
from ..errors import FileError, format_option, quote_excerpt, wrap_errors
from ..files.arrow_file import ArrowFile
from ..formats.column_roles import (
    TAG_COLUMN_NAMES,
    WORD_COLUMN_NAMES,
    find_column_by_name,
)
from .passages import CHUNK_DOCUMENT_COUNT, Document, Passage, make_pretokenized_passage
from .records import VerbatimJsonNumber, make_backup_key, make_record_document
from .text_readers import TEXT_COLUMN_NAMES

ENTITIES_COLUMN = "entities"
ENTITIES_TYPE = pa.list_(
    pa.struct(
        {
            "text": pa.string(),
            "type": pa.string(),
            "start": pa.int64(),
            "end": pa.int64(),
            "score": pa.float64(),
        }
    )
)
# Type names, as older versions of pyarrow lack the view types.
_STRING_TYPE_NAMES = ("string", "large_string", "string_view")
_BINARY_TYPE_NAMES = ("binary", "large_binary", "binary_view", "fixed_size_binary")
_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"


def _is_text_type(data_type: pa.DataType) -> bool:
    """A column of only nulls has the null type if its type was inferred."""
    value_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    return str(value_type) in _STRING_TYPE_NAMES or pa.types.is_null(value_type)


def _is_list_type(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_word_list_type(data_type: pa.DataType) -> bool:
    return _is_list_type(data_type) and _is_text_type(data_type.value_type)


def _contains_binary(data_type: pa.DataType) -> bool:
    if isinstance(data_type, pa.BaseExtensionType):
        is_uuid = data_type.extension_name == "arrow.uuid"
        return not is_uuid and _contains_binary(data_type.storage_type)
    if pa.types.is_dictionary(data_type):
        return _contains_binary(data_type.value_type)
    return str(data_type).partition("[")[0] in _BINARY_TYPE_NAMES or any(
        _contains_binary(data_type.field(index).type) for index in range(data_type.num_fields)
    )


def find_input_column(file: ArrowFile, options: CorpusOptions) -> str | None:
    """The column of texts or of word lists, or `None` if the table has one word in each row."""
    text_names = [field.name for field in file.schema if _is_text_type(field.type)]
    word_list_names = [field.name for field in file.schema if _is_word_list_type(field.type)]
    list_names = [field.name for field in file.schema if _is_list_type(field.type)]

    def find_name(names: list[str], expected_names: Sequence[str]) -> str | None:
        index = find_column_by_name(names, expected_names)
        return None if index is None else names[index]

    requested_column = options.token_column if options.text_column is None else options.text_column
    if requested_column is not None:
        name_by_index: dict[int | str, str] = dict(enumerate(file.schema.names))
        name = name_by_index.get(requested_column, str(requested_column))
        if name in text_names + word_list_names:
            return None if options.text_column is None and name in text_names else name
    else:
        text_name = find_name(text_names, TEXT_COLUMN_NAMES)
        word_list_name = find_name(word_list_names, (*WORD_COLUMN_NAMES, "sentence"))
        if word_list_name and (not text_name or find_name(list_names, TAG_COLUMN_NAMES)):
            return word_list_name
        if text_name or find_name(text_names, WORD_COLUMN_NAMES):
            return text_name
    problem = (
        "cannot determine the text column"
        if requested_column is None
        else f"{quote_excerpt(requested_column)} is not a column of texts or words"
    )
    raise FileError(
        file.name,
        None,
        f"{problem}; pass one of {quote_excerpt(text_names + word_list_names, 200)} as "
        f"{format_option('text_column')}",
    )


def reject_binary_columns(file: ArrowFile) -> None:
    for field in file.schema:
        if _contains_binary(field.type):
            raise FileError(
                file.name,
                None,
                f"the column {quote_excerpt(field.name)} holds bytes, in which names cannot be "
                "found or redacted; remove the column",
            )


class _JsonColumnCache(dict[str, list[Any]]):
    """Converts a batch's columns to JSON values on demand. Parquet output needs only the ids."""

    def __init__(self, batch: pa.RecordBatch, file_name: str) -> None:
        self.batch, self.column_names, self._file_name = batch, batch.schema.names, file_name

    def __missing__(self, column_name: str) -> list[Any]:
        reason = f"the column {quote_excerpt(column_name)} cannot be converted to JSON"
        with wrap_errors(self._file_name, reason, pa.ArrowException, ValueError, OverflowError):
            self[column_name] = _to_json_value(self.batch.column(column_name).to_pylist())
        return self[column_name]


def _to_json_value(value: object) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Decimal):
        return VerbatimJsonNumber(str(value))
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


class ArrowRecord(Mapping[str, Any]):
    """A row as a JSON record. Parquet output copies the row from `batch` instead."""

    def __init__(self, columns: _JsonColumnCache, row_index: int) -> None:
        self._columns, self.batch, self.row_index = columns, columns.batch, row_index

    def __getitem__(self, column_name: str) -> Any:
        return self._columns[column_name][self.row_index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.column_names)

    def __len__(self) -> int:
        return len(self._columns.column_names)


def make_row_passage(document: Document, value: object, row_number: int = 0) -> Passage | None:
    """Return `None` unless `value` is a text, a list of words or null."""
    if value is None or isinstance(value, str):
        document.has_null_text = value is None
        return Passage(document, value or "", row_number)
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        document.is_pretokenized = True
        return make_pretokenized_passage(document, value)
    return None


def parse_partition_values(relative_path: str, schema: pa.Schema) -> dict[str, str | None]:
    """The columns that Hive partitioning stores only in the path, as in `year=2020/a.parquet`."""
    pairs = (name.partition("=") for name in PurePosixPath(relative_path).parts[:-1])
    return {
        unquote(key): None if value == _NULL_PARTITION_VALUE else unquote(value)
        for key, separator, value in pairs
        if key and separator and unquote(key) not in schema.names
    }


def add_partition_fields(schema: pa.Schema, partition_keys: Iterable[str]) -> pa.Schema:
    return pa.schema([*schema, *((key, pa.string()) for key in partition_keys)], schema.metadata)


def read_row_passages(
    file: ArrowFile,
    column_name: str | None,
    input_name: str,
    partition_values: Mapping[str, str | None],
) -> Iterator[Passage]:
    """Without `column_name`, every row has a null text."""
    row_number = 0
    for batch in file.read_batches(batch_size=CHUNK_DOCUMENT_COUNT):
        if partition_values:
            partition_columns = (
                pa.array([value] * len(batch), pa.string()) for value in partition_values.values()
            )
            batch = pa.RecordBatch.from_arrays(
                [*batch.columns, *partition_columns],
                schema=add_partition_fields(batch.schema, partition_values),
            )
        values = pa.nulls(len(batch)) if column_name is None else batch.column(column_name)
        columns = _JsonColumnCache(batch, file.name)
        for row_index, value in enumerate(values.to_pylist()):
            row_number += 1
            document = make_record_document(ArrowRecord(columns, row_index), input_name, row_number)
            if (passage := make_row_passage(document, value, row_number)) is None:
                reason = f"{quote_excerpt(value)} has a null word; remove or replace it"
                raise FileError(file.name, row_number, reason)
            yield passage


def add_entities_field(schema: pa.Schema) -> pa.Schema:
    """Append `entities`. An existing column of that name is renamed, in the metadata too."""
    metadata = dict(schema.metadata or {})
    backup_name = make_backup_key(ENTITIES_COLUMN, schema.names)
    if b"huggingface" in metadata:
        # Without the input's fingerprint, which would select its cached maps.
        features = json.loads(metadata[b"huggingface"]).get("info", {}).get("features") or {}
        features = {
            backup_name if name == ENTITIES_COLUMN else name: feature
            for name, feature in features.items()
        }
        metadata[b"huggingface"] = json.dumps({"info": {"features": features}}).encode()
    if b"pandas" in metadata and ENTITIES_COLUMN in schema.names:
        pandas_metadata = schema.pandas_metadata
        for column in pandas_metadata["columns"]:
            if column["name"] == ENTITIES_COLUMN:
                column["name"] = column["field_name"] = backup_name
        metadata[b"pandas"] = json.dumps(pandas_metadata).encode()
    fields = [
        field.with_name(backup_name) if field.name == ENTITIES_COLUMN else field for field in schema
    ]
    return pa.schema([*fields, (ENTITIES_COLUMN, ENTITIES_TYPE)], metadata or None)


def add_entities_column(
    table: pa.Table | pa.RecordBatch, entity_lists: Sequence[list[ScoredEntity] | None]
) -> pa.Table | pa.RecordBatch:
    return type(table).from_arrays(
        [*table.columns, pa.array(entity_lists, ENTITIES_TYPE)],
        schema=add_entities_field(table.schema),
    )
