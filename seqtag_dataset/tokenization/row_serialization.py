"""Serializes each window to one binary value, which `apply` stores in the column `input_ids`.

A default Trainer removes every column that the model does not take, and keeps that one. Arrow also
returns one flat value several times faster than a struct or a list of words.

The fields, in order: row index, first word index, prompt, words, document metadata, tag ids. Only
scoring needs the metadata, which is `DOCUMENT_METADATA_COLUMNS` in a row's first window.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.labels import TagVocabulary
from ..core.sentence import Sentence
from ..data.mapping import get_list_lengths, unflatten_like, validate_and_join_words
from ..errors import DataError
from .example_encoder import ExampleEncoder
from .windows import StartIndexAndWindow, WindowSplitter

SERIALIZED_WINDOW_FEATURES = datasets.Features({"input_ids": datasets.Value("large_binary")})
DOCUMENT_METADATA_COLUMNS = ("document_id", "offsets", "text")

# UTF-8 never contains the bytes FE and FF. Tag ids may, so they are the last field.
_FIELD_SEPARATOR, _METADATA_SEPARATOR, _WORD_SEPARATOR = b"\xff", b"\xfe", "\0"
_FIELD_SEPARATOR_COUNT = 5


def has_serialized_windows(dataset: object) -> bool:
    return isinstance(dataset, datasets.Dataset) and dataset.features == SERIALIZED_WINDOW_FEATURES


def deserialize_window(serialized_window: bytes, tag_vocabulary: TagVocabulary) -> Sentence:
    _, _, prompt_bytes, joined_word_bytes, _, tag_id_bytes = serialized_window.split(
        _FIELD_SEPARATOR, _FIELD_SEPARATOR_COUNT
    )
    return _deserialize_sentence(prompt_bytes, joined_word_bytes, tag_id_bytes, tag_vocabulary)


def deserialize_window_position(serialized_window: bytes) -> tuple[int, int]:
    """Return a window's row index and the index of its first word."""
    row_index, first_word_index, _ = serialized_window.split(_FIELD_SEPARATOR, 2)
    return int(row_index), int(first_word_index)


def deserialize_sentences(
    serialized_windows: Iterable[bytes], tag_vocabulary: TagVocabulary
) -> list[Sentence]:
    """Join consecutive windows into sentences. The windows may come in any order."""
    fields_per_window = (
        serialized_window.split(_FIELD_SEPARATOR, _FIELD_SEPARATOR_COUNT)
        for serialized_window in serialized_windows
    )
    sorted_window_fields = sorted(
        (int(row_index), int(first_word_index), content_fields)
        for row_index, first_word_index, *content_fields in fields_per_window
    )
    word_separator = _WORD_SEPARATOR.encode()
    fields_per_sentence: list[tuple[bytes, list[bytes], list[bytes], bytes]] = []
    continuation_position = None
    for row_index, first_word_index, (
        prompt_bytes,
        joined_word_bytes,
        metadata_bytes,
        tag_id_bytes,
    ) in sorted_window_fields:
        if (row_index, first_word_index) != continuation_position:
            fields_per_sentence.append((prompt_bytes, [], [], metadata_bytes))
        _, word_bytes_per_window, tag_bytes_per_window, _ = fields_per_sentence[-1]
        word_bytes_per_window.append(joined_word_bytes)
        tag_bytes_per_window.append(tag_id_bytes)
        continuation_position = (
            row_index,
            first_word_index + joined_word_bytes.count(word_separator) + 1,
        )
    return [
        _deserialize_document_fields(
            _deserialize_sentence(
                prompt_bytes,
                word_separator.join(word_bytes_per_window),
                b"".join(tag_bytes_per_window),
                tag_vocabulary,
            ),
            metadata_bytes,
        )
        for prompt_bytes, word_bytes_per_window, tag_bytes_per_window, metadata_bytes in (
            fields_per_sentence
        )
    ]


def _deserialize_sentence(
    prompt_bytes: bytes,
    joined_word_bytes: bytes,
    tag_id_bytes: bytes,
    tag_vocabulary: TagVocabulary,
) -> Sentence:
    words, tag_ids = joined_word_bytes.decode().split(_WORD_SEPARATOR), array("i", tag_id_bytes)
    nesting_depth = len(tag_ids) // len(words)
    tag_ids_per_level = [
        tag_ids[nesting_level::nesting_depth] for nesting_level in range(nesting_depth)
    ]
    spans = tag_vocabulary.levels_to_spans(tag_ids_per_level) if tag_ids else None
    return Sentence(words, spans, prompt_bytes.decode())


def _deserialize_document_fields(sentence: Sentence, metadata_bytes: bytes) -> Sentence:
    if not metadata_bytes:
        return sentence
    document_id, offsets_text, sentence_text = map(
        bytes.decode, metadata_bytes.split(_METADATA_SEPARATOR)
    )
    flat_offsets = list(map(int, offsets_text.split()))
    word_offsets = list(zip(flat_offsets[::2], flat_offsets[1::2], strict=True))
    return sentence._replace(document=document_id, offsets=word_offsets, text=sentence_text)


def serialize_batch_as_windows(
    example_encoder: ExampleEncoder,
    window_splitter: WindowSplitter,
    tag_vocabulary: TagVocabulary,
    tag_id_by_dataset_id: Sequence[int],
    batch: pa.Table,
    row_indices: list[int],
) -> pa.Table:
    """Return one row for each window, with the batch's tag ids mapped to `tag_vocabulary`'s."""
    joined_words = validate_and_join_words(batch, row_indices, len(tag_id_by_dataset_id))
    word_counts = get_list_lengths(batch["tokens"].combine_chunks())
    prompts = batch["prompt"].combine_chunks().fill_null("")
    if "inner_tags" in batch.column_names:
        tag_ids = _interleave_nesting_levels(batch, row_indices, len(tag_id_by_dataset_id))
    else:
        tag_ids = batch["ner_tags"].combine_chunks()
    field_columns = [
        pa.array(row_indices).cast(pa.string()),
        pa.scalar("0"),
        prompts,
        joined_words,
        _serialize_document_metadata(batch),
        _serialize_tag_ids(tag_ids, tag_id_by_dataset_id),
    ]
    serialized_rows = _join_columns_per_row(field_columns, _FIELD_SEPARATOR)
    possibly_long_indices = _find_possibly_long_rows(
        example_encoder, window_splitter, prompts, joined_words, word_counts
    )
    possibly_long_sentences = [
        deserialize_window(serialized_rows[batch_row_index].as_py(), tag_vocabulary)
        for batch_row_index in possibly_long_indices
    ]
    windows_per_sentence = window_splitter.split_sentences(possibly_long_sentences)
    windows_by_long_row = {
        batch_row_index: windows
        for batch_row_index, windows in zip(
            possibly_long_indices, windows_per_sentence, strict=True
        )
        if len(windows) > 1
    }
    if windows_by_long_row:
        serialized_rows = [
            serialized_window
            for batch_row_index, serialized_row in enumerate(serialized_rows.to_pylist())
            for serialized_window in (
                _split_serialized_row(serialized_row, windows_by_long_row[batch_row_index])
                if batch_row_index in windows_by_long_row
                else [serialized_row]
            )
        ]
    return pa.table([serialized_rows], schema=SERIALIZED_WINDOW_FEATURES.arrow_schema)


def _interleave_nesting_levels(
    batch: pa.Table, row_indices: list[int], tag_vocabulary_size: int
) -> pa.ListArray:
    """Order tag ids by word and then by level, so that a window's ids are one slice."""
    interleaved_rows = []
    for row_index, outer_tag_ids, inner_tag_id_lists in zip(
        row_indices, batch["ner_tags"].to_pylist(), batch["inner_tags"].to_pylist(), strict=True
    ):
        tag_ids_per_level = [outer_tag_ids, *(inner_tag_id_lists or ())]
        tag_ids = [
            tag_id
            for word_tag_ids in zip(*tag_ids_per_level, strict=False)
            for tag_id in word_tag_ids
        ]
        has_equal_lengths = len(tag_ids) == sum(map(len, tag_ids_per_level))
        if not has_equal_lengths or not all(
            tag_id in range(tag_vocabulary_size) for tag_id in tag_ids
        ):
            raise DataError(
                f"row {row_index}: each list in inner_tags must have one tag id per word, from 0 "
                f"to {tag_vocabulary_size - 1}"
            )
        interleaved_rows.append(tag_ids)
    return pa.array(interleaved_rows, pa.list_(pa.int64()))


def _join_columns_per_row(columns: Sequence[pa.Array | pa.Scalar], separator: bytes) -> pa.Array:
    operands = (operand.cast(pa.large_binary()) for operand in (*columns, pa.scalar(separator)))
    return pc.binary_join_element_wise(*operands)


def _serialize_document_metadata(batch: pa.Table) -> pa.Array | pa.Scalar:
    if not set(DOCUMENT_METADATA_COLUMNS) <= set(batch.column_names):
        return pa.scalar(b"")
    document_ids, word_offsets, sentence_texts = (
        batch[column_name].combine_chunks() for column_name in DOCUMENT_METADATA_COLUMNS
    )
    offset_pair_texts = pc.binary_join(word_offsets.flatten().cast(pa.list_(pa.string())), " ")
    joined_offsets_per_row = pc.binary_join(unflatten_like(word_offsets, offset_pair_texts), " ")
    metadata_columns = [document_ids.cast(pa.string()), joined_offsets_per_row, sentence_texts]
    return _join_columns_per_row(metadata_columns, _METADATA_SEPARATOR).fill_null(b"")


def _serialize_tag_ids(tag_ids: pa.ListArray, tag_id_by_dataset_id: Sequence[int]) -> pa.Array:
    tag_count_per_row = get_list_lengths(tag_ids)
    remapped_ids = np.array(tag_id_by_dataset_id, np.int32)[tag_ids.flatten().to_numpy()]
    byte_offsets = np.concatenate([[0], tag_count_per_row.cumsum() * remapped_ids.itemsize])
    arrow_buffers = [None, pa.py_buffer(byte_offsets.astype(np.int64)), pa.py_buffer(remapped_ids)]
    return pa.Array.from_buffers(pa.large_binary(), len(tag_count_per_row), arrow_buffers)


def _find_possibly_long_rows(
    example_encoder: ExampleEncoder,
    window_splitter: WindowSplitter,
    prompts: pa.Array,
    joined_words: pa.Array,
    word_counts: np.ndarray,
) -> list[int]:
    """Return the indices of the rows whose byte length does not prove that they fit."""
    byte_counts = pc.binary_length(joined_words).to_numpy().astype(np.int64)
    is_ascii = pc.string_is_ascii(joined_words).to_numpy(zero_copy_only=False)
    non_ascii_indices = np.flatnonzero(~is_ascii)
    non_ascii_texts = joined_words.take(non_ascii_indices).to_pylist()
    byte_counts[non_ascii_indices] += np.fromiter(
        map(window_splitter.estimate_normalization_extra_bytes, non_ascii_texts), int
    )
    dictionary_encoded_prompts = prompts.dictionary_encode()
    unique_prompts = dictionary_encoded_prompts.dictionary.to_pylist()
    overhead_tokens_per_prompt = np.array(
        list(map(example_encoder.count_source_overhead_tokens, unique_prompts))
    )
    overhead_tokens_per_row = overhead_tokens_per_prompt[
        dictionary_encoded_prompts.indices.to_numpy()
    ]
    is_guaranteed_to_fit = window_splitter.is_length_bound_within_limits(
        overhead_tokens_per_row, byte_counts, word_counts
    )
    return np.flatnonzero(~is_guaranteed_to_fit).tolist()


def _split_serialized_row(
    serialized_row: bytes, windows: list[StartIndexAndWindow]
) -> Iterator[bytes]:
    """Slice the row's own tag ids, so that a span across a window boundary can be rejoined."""
    row_index, _, prompt_bytes, _, metadata_bytes, tag_id_bytes = serialized_row.split(
        _FIELD_SEPARATOR, _FIELD_SEPARATOR_COUNT
    )
    tag_bytes_per_word = len(tag_id_bytes) // sum(len(window.words) for _, window in windows)
    for first_word_index, window in windows:
        end_word_index = first_word_index + len(window.words)
        window_fields = [
            row_index,
            b"%d" % first_word_index,
            prompt_bytes,
            _WORD_SEPARATOR.join(window.words).encode(),
            b"" if first_word_index else metadata_bytes,
            tag_id_bytes[
                first_word_index * tag_bytes_per_word : end_word_index * tag_bytes_per_word
            ],
        ]
        yield _FIELD_SEPARATOR.join(window_fields)
