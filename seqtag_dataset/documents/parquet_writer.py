"""Parquet output: the input's rows or records, with an `entities` column."""

import datetime
import pickle
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import groupby, islice
from pathlib import Path
from typing import Any, cast

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import simplejson

from ..errors import OptionError, format_option, wrap_errors
from .arrow_rows import (
    ENTITIES_COLUMN,
    ENTITIES_TYPE,
    ArrowRecord,
    add_entities_field,
)
from .inputs import OpenedInput
from .passages import Passage, group_by_document
from .records import VerbatimJsonNumber, dump_json, replace_surrogates
from .writers import build_span_records, collect_entities

_ROW_GROUP_BYTES = 1 << 24
# Buffering many small tables takes far more resident memory than their `nbytes`.
_MAX_ROW_GROUP_ROWS = 10_000
_RECORD_BATCH_SIZE = 1000
_CONVERSION_ERRORS = (pa.ArrowException, KeyError, OverflowError, TypeError, ValueError)
_PARSER_BY_TYPE_PREDICATE: dict[Callable[[pa.DataType], bool], Callable[[str], object]] = {
    # pandas keeps nanoseconds.
    pa.types.is_timestamp: pd.Timestamp,
    pa.types.is_duration: pd.Timedelta,
    pa.types.is_date: datetime.date.fromisoformat,
    pa.types.is_time: datetime.time.fromisoformat,
    # A redaction accepts no other bytes.
    pa.types.is_fixed_size_binary: lambda text: uuid.UUID(text).bytes,
}


def write_parquet(
    path: Path, passages: Iterable[Passage], inputs: Sequence[OpenedInput], is_redaction: bool
) -> None:
    """In a redaction, `passages` come from a `Redactor`. It copies no metadata, which has names."""
    schema = _unify_input_schemas(inputs)
    if is_redaction:
        if schema is None:
            raise OptionError(
                "a redaction is a copy of its input, which is not Parquet or Arrow; "
                f"pass another extension in {format_option('output')}"
            )
        records = (
            simplejson.loads(passage.text, use_decimal=True, allow_nan=True)
            for passage in passages
            if passage.text
        )
        _write_records(path, records, {field.name: _drop_order(field.type) for field in schema})
    elif schema is None:
        _write_records(path, build_span_records(passages), {ENTITIES_COLUMN: ENTITIES_TYPE})
    else:
        output_schema = add_entities_field(schema)
        _write_tables(path, _copy_rows(passages, schema, output_schema), output_schema)


def _drop_order(data_type: pa.DataType) -> pa.DataType:
    """A redaction rebuilds a dictionary in the order in which its values appear."""
    if pa.types.is_dictionary(data_type):
        return pa.dictionary(data_type.index_type, data_type.value_type)
    return data_type


def _unify_input_schemas(inputs: Sequence[OpenedInput]) -> pa.Schema | None:
    """The schema of one Parquet file for all `inputs`, or `None` if none is an Arrow table."""
    schemas = [item.arrow_schema for item in inputs if item.arrow_schema is not None]
    if not schemas:
        return None
    if len(schemas) < len(inputs):
        reason = "only some are Parquet or Arrow"
    elif len({repr(opened_input.class_names) for opened_input in inputs}) > 1:
        reason = "their ClassLabel names differ"
    else:
        try:
            unified_schema = pa.unify_schemas(schemas)
        except pa.ArrowException as error:
            reason = str(error)
        else:
            shared_names = set.intersection(*(set(schema.names) for schema in schemas))
            fields = [
                field if field.name in shared_names else field.with_nullable(True)
                for field in unified_schema
            ]
            return pa.schema(fields, unified_schema.metadata)
    raise OptionError(
        f"the inputs cannot be written as one table ({reason}); "
        f"pass {format_option('output', 'DIRECTORY/')}"
    )


def _copy_rows(
    passages: Iterable[Passage], schema: pa.Schema, output_schema: pa.Schema
) -> Iterator[pa.Table]:
    records_with_entities = (
        (cast(ArrowRecord, document.record), collect_entities(document, document_passages)[1])
        for document, document_passages in group_by_document(passages)
    )
    # Each run of consecutive rows is a slice, which unlike `take` supports every type.
    for _, run in groupby(
        enumerate(records_with_entities),
        lambda item: (id(item[1][0].batch), item[1][0].row_index - item[0]),
    ):
        records, entity_lists = zip(*(pair for _, pair in run), strict=True)
        rows = records[0].batch.slice(records[0].row_index, len(records))
        columns = [
            rows.column(field.name)
            if field.name in rows.schema.names
            else pa.nulls(len(rows), field.type)
            for field in schema
        ]
        yield pa.Table.from_arrays(
            [*columns, pa.array(entity_lists, ENTITIES_TYPE)], schema=output_schema
        )


def _write_tables(path: Path, tables: Iterable[pa.Table], schema: pa.Schema) -> None:
    with (
        wrap_errors("the Parquet output", "cannot be written", pa.ArrowException),
        open(path, "ab") as file,
        pq.ParquetWriter(file, schema) as writer,
    ):
        row_group: list[pa.Table] = []
        byte_count = row_count = 0
        for table in tables:
            row_group.append(table)
            byte_count += table.nbytes
            row_count += len(table)
            if byte_count >= _ROW_GROUP_BYTES or row_count >= _MAX_ROW_GROUP_ROWS:
                writer.write_table(pa.concat_tables(row_group))
                row_group, byte_count, row_count = [], 0, 0
        if row_group:
            writer.write_table(pa.concat_tables(row_group))


def _write_records(
    path: Path, records: Iterator[Mapping[str, Any]], preferred_types: Mapping[str, pa.DataType]
) -> None:
    """A column gets the first type that holds all its values: preferred, inferred, or JSON text.

    The last record may add a column or change a type, so the records are spooled to disk.
    """
    with tempfile.TemporaryFile() as spool_file:
        batch_count = 0
        inferred_types: dict[str, pa.DataType | None] = {}
        while batch := list(islice(records, _RECORD_BATCH_SIZE)):
            pickle.dump(batch, spool_file)
            batch_count += 1
            for key in dict.fromkeys(key for record in batch for key in record):
                inferred_types[key] = _widen_type(inferred_types.get(key, pa.null()), batch, key)

        def read_batches() -> Iterator[list[Mapping[str, Any]]]:
            spool_file.seek(0)
            return (pickle.load(spool_file) for _ in range(batch_count))

        candidate_types = {
            key: [preferred_types.get(key), inferred_types.get(key)]
            for key in inferred_types or preferred_types
        }
        for batch in read_batches():
            for key, data_types in candidate_types.items():
                data_types[:] = [
                    data_type for data_type in data_types if _can_convert(batch, key, data_type)
                ]
        type_by_key = {key: next(iter(types), None) for key, types in candidate_types.items()}
        schema = pa.schema(
            (replace_surrogates(key), data_type or pa.string())
            for key, data_type in type_by_key.items()
        )
        tables = (
            pa.Table.from_arrays(
                [_convert_column(batch, key, data_type) for key, data_type in type_by_key.items()],
                schema=schema,
            )
            for batch in read_batches()
        )
        _write_tables(path, tables, schema)


def _widen_type(
    data_type: pa.DataType | None, records: list[Mapping[str, Any]], key: str
) -> pa.DataType | None:
    """A type for both `data_type` and the values under `key`, or `None` if there is none."""
    if data_type is not None:
        with suppress(*_CONVERSION_ERRORS):
            batch_type = pa.array([_to_plain_value(record.get(key)) for record in records]).type
            schemas = [pa.schema({"values": each_type}) for each_type in (data_type, batch_type)]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return None


def _can_convert(records: list[Mapping[str, Any]], key: str, data_type: pa.DataType | None) -> bool:
    """Parquet has no empty struct."""
    if data_type is not None and pa.struct([]) not in _iterate_nested_types(data_type):
        with suppress(*_CONVERSION_ERRORS):
            _convert_column(records, key, data_type)
            return True
    return False


def _iterate_nested_types(data_type: pa.DataType) -> Iterator[pa.DataType]:
    yield data_type
    for field_index in range(data_type.num_fields):
        yield from _iterate_nested_types(data_type.field(field_index).type)


def _convert_column(
    records: list[Mapping[str, Any]], key: str, data_type: pa.DataType | None
) -> pa.Array:
    """Without `data_type`, each value becomes its JSON text."""
    if data_type is None:
        values = (record.get(key) for record in records)
        json_texts = [None if value is None else dump_json(value) for value in values]
        return pa.array(json_texts, pa.string())
    if isinstance(data_type, pa.BaseExtensionType):
        storage = _convert_column(records, key, data_type.storage_type)
        return pa.ExtensionArray.from_storage(data_type, storage)
    return pa.array([_from_json_value(record.get(key), data_type) for record in records], data_type)


def _from_json_value(value: Any, data_type: pa.DataType) -> Any:
    """Invert the conversion of an Arrow value to JSON. Raises if `value` does not fit the type."""
    if isinstance(value, Mapping) and pa.types.is_struct(data_type):
        # pyarrow would silently drop a key that the struct type lacks.
        return {
            key: _from_json_value(item, data_type.field(key).type) for key, item in value.items()
        }
    if isinstance(value, list) and pa.types.is_map(data_type):
        return [
            (_from_json_value(key, data_type.key_type), _from_json_value(item, data_type.item_type))
            for key, item in value
        ]
    if isinstance(value, list) and data_type.num_fields == 1:
        return [_from_json_value(item, data_type.field(0).type) for item in value]
    if isinstance(value, str):
        for is_matching_type, parse_value in _PARSER_BY_TYPE_PREDICATE.items():
            if is_matching_type(data_type):
                return parse_value(value)
    if isinstance(value, Decimal) and pa.types.is_decimal(data_type):
        return value
    return _to_plain_value(value)


def _to_plain_value(value: object) -> Any:
    if isinstance(value, str):
        return replace_surrogates(value)
    if isinstance(value, Mapping):
        return {key: _to_plain_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_to_plain_value, value))
    if isinstance(value, VerbatimJsonNumber):
        return simplejson.loads(value.encoded_json)
    return float(value) if isinstance(value, Decimal) else value
