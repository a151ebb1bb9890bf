"""Parsing JSON Lines and Arrow record batches of words and tags into sentence tables."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ...core.labels import Tag
from ...formats.base import ignore_error
from ...formats.json_files import MAX_JSON_DEPTH, JsonRecordStream
from ...formats.records import RecordFormat, TagListRecordReader
from .tables import (
    IrregularInputError,
    build_sentence_table,
    cast_to_strings,
    combine_chunks,
    expand_to_all_words,
    flatten_lists,
    flatten_words,
    join_text_blocks,
    lengths_to_offsets,
)

_ARROW_TYPE_BY_JSON_TYPE = {str: pa.string(), int: pa.int64()}

NumberedBatch = tuple[np.ndarray, pa.Table | pa.RecordBatch]
"""Records, with the line number or row number of each."""


def read_record_tables(reader: TagListRecordReader) -> Iterator[pa.Table]:
    """Yield a prefix of the sentences, and raise `IrregularInputError` unless it is all."""
    if not reader.is_labeled or reader.sampled_list_keys:
        raise IrregularInputError
    stream = reader.record_stream
    if isinstance(stream, JsonRecordStream) and reader.record_format is RecordFormat.JSON_LINES:
        batches = _parse_json_lines(reader, stream)
    elif hasattr(stream, "read_batches"):
        batches = _number_rows(stream.read_batches(reader.used_keys), reader.first_line_number)
    else:
        raise IrregularInputError
    document_index, previous_document_id = 0, None
    for line_numbers, batch in batches:
        starts_document = np.zeros(len(batch), bool)
        if reader.document_id_key:
            document_ids = combine_chunks(batch[reader.document_id_key])
            if not _holds_strings_or_integers(document_ids):
                raise IrregularInputError
            id_indices = pc.dictionary_encode(document_ids).indices.fill_null(-1).to_numpy()
            starts_document[1:] = np.diff(id_indices) != 0
            starts_document[0] = previous_document_id not in (None, [document_ids[0].as_py()])
            previous_document_id = [document_ids[-1].as_py()]
        document_indices = document_index + starts_document.cumsum()
        document_index = document_indices[-1]
        table, has_words = parse_record_batch(
            reader, batch, line_numbers, cast_to_strings(pa.array(document_indices))
        )
        # An empty record does not start a document.
        if reader.document_id_key and not has_words.all():
            raise IrregularInputError
        if len(table):
            yield table


def parse_record_batch(
    reader: TagListRecordReader,
    batch: pa.Table | pa.RecordBatch,
    line_numbers: np.ndarray,
    document_ids: pa.Array,
    allows_unlabeled_records: bool = False,
) -> tuple[pa.Table, np.ndarray]:
    """The vectorized `parse_record`. Return the sentences, and a mask of the records with words."""
    if not {reader.word_key, reader.tag_key} <= set(batch.schema.names):
        raise IrregularInputError
    word_counts, words = flatten_words(batch[reader.word_key])
    tag_counts, raw_tags = flatten_lists(batch[reader.tag_key])
    is_labeled = tag_counts > 0 if allows_unlabeled_records else np.ones(len(batch), bool)
    if (tag_counts != word_counts)[is_labeled].any() or (
        batch[reader.tag_key].null_count and not allows_unlabeled_records
    ):
        raise IrregularInputError
    tag_indices, tags = _parse_tags(reader, raw_tags, tag_counts, line_numbers)
    tag_indices = expand_to_all_words(tag_indices, is_labeled, word_counts, len(tags))
    tags.append(None)
    empty_word_indices = np.flatnonzero(pc.binary_length(words).to_numpy() == 0)
    if any(tags[tag_index] for tag_index in np.unique(tag_indices[empty_word_indices])):
        raise IrregularInputError
    has_words = word_counts > 0
    table = build_sentence_table(
        words,
        lengths_to_offsets(word_counts[has_words]),
        [tag_indices],
        tags,
        document_ids.filter(has_words),
        ~is_labeled[has_words],
    )
    return table, has_words


def _parse_tags(
    reader: TagListRecordReader,
    raw_tags: pa.Array,
    tag_counts: np.ndarray,
    line_numbers: np.ndarray,
) -> tuple[np.ndarray, list[Tag | None]]:
    """Parse each distinct tag, in order of first occurrence. Return the indices and the tags."""
    if raw_tags.null_count or not _holds_strings_or_integers(raw_tags):
        raise IrregularInputError
    encoded_tags, tag_parser = raw_tags.dictionary_encode(), reader.tag_parser
    tag_indices, tags = encoded_tags.indices.to_numpy(), []
    for tag_index, tag_string in enumerate(map(str, encoded_tags.dictionary.to_pylist())):
        if tag_string not in tag_parser.parsed_tag_by_text:
            word_index = (tag_indices == tag_index).argmax()
            record_index = tag_counts.cumsum().searchsorted(word_index, "right")
            tag_parser.parse_tag(tag_string, int(line_numbers[record_index]))
        tags.append(tag_parser.parsed_tag_by_text[tag_string])
    return tag_indices, tags


def _holds_strings_or_integers(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string()) or pa.types.is_integer(values.type)


def _number_rows(
    batches: Iterable[pa.Table | pa.RecordBatch], row_number: int
) -> Iterator[NumberedBatch]:
    for batch in batches:
        yield np.arange(row_number, row_number + len(batch)), batch
        row_number += len(batch)


def _parse_json_lines(
    reader: TagListRecordReader, stream: JsonRecordStream
) -> Iterator[NumberedBatch]:
    parse_options = pyarrow.json.ParseOptions(
        _infer_json_schema(reader), unexpected_field_behavior="ignore"
    )
    for line_number, block in join_text_blocks(stream.file.read_blocks()):
        line_indices = _find_object_lines(np.frombuffer(block, np.uint8))
        if not len(line_indices):
            continue
        read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block))
        try:
            batch = pyarrow.json.read_json(pa.BufferReader(block), read_options, parse_options)
            # Arrow decodes an escaped lone surrogate to invalid UTF-8.
            if b"\\ud" in block or b"\\uD" in block:
                batch.validate(full=True)
        except pa.ArrowInvalid:
            raise IrregularInputError from None
        if len(batch) != len(line_indices):
            raise IrregularInputError
        yield line_number + line_indices, batch


def _infer_json_schema(reader: TagListRecordReader) -> pa.Schema:
    """Take the data types from the first record with words. Arrow rejects any other type."""
    records = (record for _, record in reader.record_stream(ignore_error))
    record = next((record for record in records if record.get(reader.word_key)), {})
    try:
        type_by_key = {
            reader.word_key: pa.list_(pa.string()),
            reader.tag_key: pa.list_(
                _ARROW_TYPE_BY_JSON_TYPE[type(record[reader.tag_key or ""][0])]
            ),
        }
        if key := reader.document_id_key:
            type_by_key.setdefault(key, _ARROW_TYPE_BY_JSON_TYPE[type(record[key])])
        return pa.schema(type_by_key)
    except (LookupError, TypeError, UnicodeError):
        raise IrregularInputError from None


def _find_object_lines(block_bytes: np.ndarray) -> np.ndarray:
    """Return the indices of the non-empty lines, which must each be one shallow `{...}`.

    Arrow would also accept an object that spans lines, any depth, and integers of any length.
    """
    line_ends = np.flatnonzero(block_bytes == ord("\n"))
    line_starts = np.concatenate([[0], line_ends[:-1] + 1])
    line_indices = np.flatnonzero(line_ends > line_starts)
    # `[` and `{` differ only in this bit.
    opening_brackets = np.flatnonzero(block_bytes | 0x20 == ord("{"))
    # An integer over Python's limit of 4,300 digits fills at least one row of this sample.
    sample = block_bytes[: len(block_bytes) // 2048 * 2048 : 64].reshape(-1, 32)
    if (
        ((sample >= ord("0")) & (sample <= ord("9"))).all(axis=1).any()
        or (block_bytes[line_starts[line_indices]] != ord("{")).any()
        or (block_bytes[line_ends[line_indices] - 1] != ord("}")).any()
        or np.diff(opening_brackets.searchsorted(line_ends), prepend=0).max() > MAX_JSON_DEPTH
    ):
        raise IrregularInputError
    return line_indices
