"""Sentence tables, the columnar form of `Sentence`, and their construction from tags.

A sentence table has the columns of `SENTENCE_SCHEMA` and, for raw text, those of `TEXT_SCHEMA`.
Every sentence has at least one word. Its `spans` are sorted, and null if it is unlabelled.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.labels import Tag, TagVocabulary
from ...core.sentence import Sentence
from ...errors import DataError, SeqTagError
from ..schema import ENTITY_TYPE_MISMATCH_MESSAGE, rows_to_sentences

_SPAN_TYPE = pa.struct({"start": pa.int32(), "end": pa.int32(), "type": pa.string()})
SENTENCE_SCHEMA = pa.schema(
    {"tokens": pa.list_(pa.string()), "spans": pa.list_(_SPAN_TYPE), "document_id": pa.string()}
)
TEXT_SCHEMA = pa.schema({"text": pa.string(), "offsets": pa.list_(pa.list_(pa.int64()))})

_MAX_TABLE_SENTENCE_COUNT = 1000
_MAX_TABLE_WORD_COUNT = 100_000
_MIN_BLOCK_BYTE_COUNT = 1 << 19


class IrregularInputError(Exception):
    """The input needs the per-row code, which either reads it or reports its error."""


class FlatSpans(NamedTuple):
    """The sorted spans of a table. `starts` and `ends` index the words of all its sentences."""

    starts: np.ndarray
    ends: np.ndarray
    type_indices: np.ndarray


def join_text_blocks(blocks: Iterable[tuple[int, str]]) -> Iterator[tuple[int, bytes]]:
    """Join the blocks of `TextFile.read_blocks` into larger ones, of LF-terminated UTF-8 lines."""
    encoded_blocks: list[bytes] = []
    for line_number, text_block in blocks:
        if not encoded_blocks:
            first_line_number, byte_count = line_number, 0
        encoded_blocks.append(text_block.encode())
        byte_count += len(encoded_blocks[-1]) + 1
        if byte_count >= _MIN_BLOCK_BYTE_COUNT:
            yield first_line_number, b"\n".join([*encoded_blocks, b""])
            encoded_blocks = []
    if encoded_blocks:
        yield first_line_number, b"\n".join([*encoded_blocks, b""])


def lengths_to_offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()])


def get_list_lengths(list_array: pa.Array) -> np.ndarray:
    return pc.list_value_length(list_array).fill_null(0).to_numpy()


def make_list_array(
    offsets: np.ndarray, values: pa.Array | np.ndarray, null_mask: np.ndarray | None = None
) -> pa.ListArray:
    return pa.ListArray.from_arrays(
        offsets.astype(np.int32), values, mask=None if null_mask is None else pa.array(null_mask)
    )


def combine_chunks(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Unlike Arrow's method, this does not copy a single chunk."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def cast_to_strings(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `str(value)` for each value."""
    values = combine_chunks(values)
    if not values.null_count and (values.type == pa.string() or pa.types.is_integer(values.type)):
        return values.cast(pa.string())
    return pa.array(map(str, values.to_pylist()), pa.string())


def flatten_lists(column: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Return the lengths and the values of any kind of list column. A null list is empty."""
    column = combine_chunks(column)
    if pa.types.is_null(column.type):
        return np.zeros(len(column), np.int32), pa.nulls(0)
    if not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        raise IrregularInputError
    return get_list_lengths(column), column.flatten()


def flatten_words(column: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, pa.StringArray]:
    """Like `flatten_lists`, for lists of strings that contain neither a null nor a NUL."""
    word_counts, words = flatten_lists(column)
    if column.null_count or words.null_count or words.type not in (pa.string(), pa.large_string()):
        raise IrregularInputError
    words = words.cast(pa.string())
    if len(words):
        _, offset_buffer, data_buffer = words.buffers()
        start, end = np.frombuffer(offset_buffer, np.int32, len(words) + 1, 4 * words.offset)[
            [0, -1]
        ]
        if end > start and not np.frombuffer(data_buffer, np.uint8)[start:end].min():
            raise IrregularInputError
    return word_counts, words


def decode_spans(
    tag_indices: np.ndarray,
    tags: Sequence[Tag | None],
    word_offsets: np.ndarray,
    types: Sequence[str],
) -> FlatSpans:
    """The vectorized `tags_to_spans`. Word `i` has the tag `tags[tag_indices[i]]`."""
    type_index_by_type = {type_: index for index, type_ in enumerate(types)}
    # Two tags can belong to one span only if they have the same group index.
    group_index_by_types: dict[tuple[str, str], int] = {}
    tag_properties = np.array(
        [
            (
                type_index_by_type[tag.type],
                group_index_by_types.setdefault(tag[1:], len(group_index_by_types)),
                tag.position_letter in "IE",
                tag.position_letter in "BI",
            )
            if tag
            else (-1, -1, False, False)
            for tag in tags
        ],
        np.int32,
    ).reshape(-1, 4)
    word_indices = np.flatnonzero((tag_properties[:, 0] >= 0).take(tag_indices))
    type_indices, group_indices, can_continue, can_be_continued = tag_properties.take(
        tag_indices[word_indices], axis=0
    ).T
    is_sentence_start = np.zeros(len(tag_indices) + 1, bool)
    is_sentence_start[word_offsets] = True
    is_span_boundary = np.ones(len(word_indices) + 1, bool)
    is_span_boundary[1:-1] = (
        (np.diff(word_indices) != 1)
        | (np.diff(group_indices) != 0)
        | ((can_continue[1:] & can_be_continued[:-1]) == 0)
        | is_sentence_start[word_indices[1:]]
    )
    return FlatSpans(
        word_indices[is_span_boundary[:-1]],
        word_indices[is_span_boundary[1:]] + 1,
        type_indices[is_span_boundary[:-1]],
    )


def build_sentence_table(
    words: pa.Array,
    word_offsets: np.ndarray,
    tag_indices_by_level: Sequence[np.ndarray],
    tags: Sequence[Tag | None],
    document_ids: pa.Array,
    is_unlabeled: np.ndarray | None = None,
) -> pa.Table:
    """Build a table from flat words, and for each nesting level one index into `tags` a word."""
    types = sorted({tag.type for tag in tags if tag})
    spans, *inner_spans = (
        decode_spans(tag_indices, tags, word_offsets, types) for tag_indices in tag_indices_by_level
    )
    if inner_spans:
        starts, ends, type_indices = map(np.concatenate, zip(spans, *inner_spans, strict=True))
        starts, negated_ends, type_indices = np.unique([starts, -ends, type_indices], axis=1)
        spans = FlatSpans(starts, -negated_ends, type_indices)
    span_offsets = spans.starts.searchsorted(word_offsets)
    sentence_starts = word_offsets[:-1].repeat(np.diff(span_offsets))
    span_structs = pa.StructArray.from_arrays(
        [
            (spans.starts - sentence_starts).astype(np.int32),
            (spans.ends - sentence_starts).astype(np.int32),
            pa.array(types, pa.string()).take(spans.type_indices),
        ],
        fields=list(_SPAN_TYPE),
    )
    return pa.Table.from_arrays(
        [
            make_list_array(word_offsets, words),
            make_list_array(span_offsets, span_structs, is_unlabeled),
            document_ids,
        ],
        schema=SENTENCE_SCHEMA,
    )


def expand_to_all_words(
    values: np.ndarray, is_present: np.ndarray, word_counts: np.ndarray, fill_value: int
) -> np.ndarray:
    """Given a value for each word of the sentences in `is_present`, fill in the other words'."""
    if is_present.all():
        return values
    all_values = np.full(word_counts.sum(), fill_value, values.dtype)
    all_values[is_present.repeat(word_counts)] = values
    return all_values


def sentences_to_table(sentences: Sequence[Sentence]) -> pa.Table:
    columns: list[object] = [
        [sentence.words for sentence in sentences],
        [sentence.spans for sentence in sentences],
        [str(sentence.document) for sentence in sentences],
    ]
    schema = SENTENCE_SCHEMA
    if any(sentence.text is not None for sentence in sentences):
        columns.append([sentence.text for sentence in sentences])
        columns.append([sentence.offsets for sentence in sentences])
        schema = pa.schema([*SENTENCE_SCHEMA, *TEXT_SCHEMA])
    return pa.Table.from_arrays(columns, schema=schema)


def batch_sentences(sentences: Iterable[Sentence]) -> Iterator[list[Sentence]]:
    """Yield batches of bounded size. The sentences before an error are yielded before it."""
    batch: list[Sentence] = []
    word_count = 0
    try:
        for sentence in sentences:
            batch.append(sentence)
            word_count += len(sentence.words)
            if len(batch) == _MAX_TABLE_SENTENCE_COUNT or word_count >= _MAX_TABLE_WORD_COUNT:
                yield batch
                batch, word_count = [], 0
    except SeqTagError:
        if batch:
            yield batch
        raise
    if batch:
        yield batch


def rows_to_table(rows: pa.Table, tag_vocabulary: TagVocabulary) -> pa.Table:
    """The vectorized `rows_to_sentences`, which validates rows that a user may have edited."""
    try:
        word_counts, words = flatten_words(rows["tokens"])
        if not word_counts.all():
            raise IrregularInputError
        tag_counts, tag_ids = flatten_lists(rows["ner_tags"])
        is_labeled = tag_counts > 0
        levels = [(is_labeled, tag_counts[is_labeled], tag_ids)]
        if "inner_tags" in rows.column_names:
            level_counts, tag_id_lists = flatten_lists(rows["inner_tags"])
            first_list_indices = lengths_to_offsets(level_counts)[:-1]
            for level in range(level_counts.max(initial=0)):
                has_level = is_labeled & (level_counts > level)
                level_lists = tag_id_lists.take(first_list_indices[has_level] + level)
                levels.append((has_level, *flatten_lists(level_lists)))
        tag_ids_by_level = []
        for has_level, tag_counts, tag_ids in levels:
            tag_ids = tag_ids.cast(pa.int64()).fill_null(-1).to_numpy()
            if (tag_counts != word_counts[has_level]).any() or not (
                0 <= tag_ids.min(initial=0) <= tag_ids.max(initial=0) < len(tag_vocabulary.tags)
            ):
                raise IrregularInputError
            tag_ids_by_level.append(expand_to_all_words(tag_ids, has_level, word_counts, 0))
        table = build_sentence_table(
            words,
            lengths_to_offsets(word_counts),
            tag_ids_by_level,
            tag_vocabulary.tags,
            cast_to_strings(rows["document_id"]),
            ~is_labeled,
        )
        if "text" not in rows.column_names:
            return table
        table = copy_text_columns(rows, table)
        has_text = pc.binary_length(table["text"]).fill_null(0).to_numpy() > 0
        if (get_list_lengths(table["offsets"]) != word_counts)[has_text].any():
            raise IrregularInputError
        return table
    except IrregularInputError:
        _raise_invalid_rows_error(rows, tag_vocabulary)


def copy_text_columns(rows: pa.Table, table: pa.Table) -> pa.Table:
    for field in TEXT_SCHEMA:
        table = table.append_column(field, rows[field.name].cast(field.type))
    return table


def _raise_invalid_rows_error(rows: pa.Table, tag_vocabulary: TagVocabulary) -> NoReturn:
    try:
        rows_to_sentences(rows.to_pydict(), tag_vocabulary)
    except TypeError:
        raise DataError(ENTITY_TYPE_MISMATCH_MESSAGE) from None
    raise DataError("tokens must be lists of strings, without null or NUL") from None
