"""Cached, vectorized maps over `Dataset` and `IterableDataset`, through one interface."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets.exceptions import DatasetGenerationError

from ..errors import DataError, FileError, SeqTagError
from .columnar.tables import get_list_lengths, lengths_to_offsets, make_list_array
from .schema import AnyDataset, AnyDatasetDict


@cache
def _hash_package_source() -> str:
    """Hash every module, so that no list of the packages that produce rows can go stale."""
    hasher = xxhash.xxh3_128()
    for module_path in sorted(Path(__file__).parents[1].rglob("*.py")):
        hasher.update(module_path.read_bytes())
    return hasher.hexdigest()


def compute_fingerprint(*key_parts: object) -> str:
    """Hash `key_parts` with this package's source code, which datasets' own fingerprint omits."""
    return xxhash.xxh3_128_hexdigest(ascii((_hash_package_source(), key_parts)).encode())


@contextmanager
def wrap_cache_errors(cache_directory: object) -> Iterator[None]:
    try:
        yield
    except (OSError, DatasetGenerationError) as error:
        cause = error.__cause__ if isinstance(error, DatasetGenerationError) else error
        if isinstance(cause, SeqTagError):
            raise cause from None
        # A worker process passes on only the message of the cause, so parse the errno.
        if not (errno_match := re.search(r"\[Errno (\d+)\]", str(cause))):
            raise
        reason = os.strerror(int(errno_match[1]))
        raise FileError(
            str(cache_directory or datasets.config.HF_DATASETS_CACHE),
            None,
            f"the cache cannot be written ({reason}); free disk space, or set "
            "HF_DATASETS_CACHE to another directory",
        ) from None


def unflatten_like(list_array: pa.Array, flat_values: pa.Array) -> pa.ListArray:
    """Group `flat_values` into lists with the same lengths as those of `list_array`."""
    return make_list_array(lengths_to_offsets(get_list_lengths(list_array)), flat_values)


def validate_and_join_words(
    batch: pa.Table, row_indices: Sequence[int], tag_vocabulary_size: int
) -> pa.Array:
    """Validate rows that a user may have edited, and return each row's words joined by NUL."""
    word_lists, tag_id_lists = (
        batch[column_name].combine_chunks() for column_name in ("tokens", "ner_tags")
    )
    joined_words, word_counts, tag_counts = (
        pc.binary_join(word_lists, "\0"),
        get_list_lengths(word_lists),
        get_list_lengths(tag_id_lists),
    )
    separator_counts = pc.count_substring(joined_words, "\0").fill_null(-2).to_numpy()
    if (
        invalid_mask := (separator_counts != word_counts - 1)
        | ((tag_counts != word_counts) & (tag_counts > 0))
    ).any():
        raise DataError(
            f"row {row_indices[invalid_mask.argmax()]} must have words in tokens, and one tag for "
            "each in ner_tags"
        )
    tag_ids = tag_id_lists.flatten().fill_null(-1).to_numpy()
    if (invalid_mask := (tag_ids < 0) | (tag_ids >= tag_vocabulary_size)).any():
        row_index = row_indices[tag_counts.cumsum().searchsorted(invalid_mask.argmax(), "right")]
        raise DataError(
            f"row {row_index}: ner_tags has ids outside the range 0 to {tag_vocabulary_size - 1}"
        )
    return joined_words


_ARROW_BATCH_SIZE = 5000
_HEAD_RECORD_COUNT = 400


def get_fingerprint(dataset: AnyDataset) -> str | None:
    """Return a `Dataset`'s fingerprint, which has no public accessor, or `None` for a stream."""
    return dataset._fingerprint if isinstance(dataset, datasets.Dataset) else None


def make_dataset_dict(splits: Mapping[str, AnyDataset]) -> AnyDatasetDict:
    if all(isinstance(split, datasets.Dataset) for split in splits.values()):
        return datasets.DatasetDict(splits)
    return datasets.IterableDatasetDict(splits)


def map_batches(
    dataset: AnyDataset,
    map_function: Callable[[Any, list[int]], Any],
    features: datasets.Features | None,
    cache_key: object,
    batch_size: int = 1000,
) -> AnyDataset:
    """Replace all columns by `map_function(batch, indices)`; `cache_key` covers its inputs."""
    map_options = {"batched": True, "batch_size": batch_size, "with_indices": True}
    if isinstance(dataset, datasets.IterableDataset):
        input_column_names = list(dataset.features or next(iter(dataset), {}))
        return dataset.map(map_function, remove_columns=input_column_names, **map_options)
    if not len(dataset):
        return datasets.Dataset.from_dict(
            {column_name: [] for column_name in features or ()}, features
        )
    with wrap_cache_errors(
        next((Path(cache_file["filename"]).parent for cache_file in dataset.cache_files), None)
    ):
        return dataset.map(
            map_function,
            remove_columns=dataset.column_names,
            features=features,
            new_fingerprint=compute_fingerprint(cache_key),
            **map_options,
        )


def iter_python_rows(
    rows: Any, columns: Collection[object] | None = None
) -> Iterator[Mapping[str, Any]]:
    """Iterate rows as Python values, ignoring the dataset's format, with at least `columns`."""
    if not isinstance(rows, datasets.Dataset):
        return iter(rows.with_format(None) if isinstance(rows, AnyDataset) else rows)
    batches = _format_as_arrow(rows, rows.column_names if columns is None else columns).iter(500)
    return (row for batch in batches for row in batch.to_pylist())


class DatasetRecordStream:
    """A `RecordStream` of a `Dataset`, which also provides Arrow batches."""

    def __init__(self, dataset: datasets.Dataset) -> None:
        self._dataset = dataset.with_format("arrow")
        # Format detection reads the first records several times.
        self._head_records = self._dataset[:_HEAD_RECORD_COUNT].to_pylist()

    def __call__(self, on_error: object) -> Iterator[tuple[int, Mapping[str, Any]]]:
        yield from enumerate(self._head_records)
        for start in range(_HEAD_RECORD_COUNT, len(self._dataset), _HEAD_RECORD_COUNT):
            yield from enumerate(
                self._dataset[start : start + _HEAD_RECORD_COUNT].to_pylist(), start
            )

    def read_batches(self, columns: Collection[object]) -> Iterator[pa.Table]:
        return _format_as_arrow(self._dataset, columns).iter(_ARROW_BATCH_SIZE)


def _format_as_arrow(dataset: datasets.Dataset, columns: Collection[object]) -> datasets.Dataset:
    return dataset.with_format(
        "arrow", [column_name for column_name in dataset.column_names if column_name in columns]
    )


def map_arrow_batches(
    dataset: AnyDataset,
    input_columns: Collection[object],
    map_table: Callable[[pa.Table, list[int]], pa.Table],
    features: datasets.Features,
    cache_key: object,
) -> AnyDataset:
    """Like `map_batches`, for a `map_table` of Arrow tables that reads only `input_columns`."""
    if isinstance(dataset, datasets.Dataset):
        arrow_dataset = _format_as_arrow(dataset, input_columns)
        mapped_dataset = map_batches(
            arrow_dataset, map_table, features, cache_key, _ARROW_BATCH_SIZE
        )
        mapped_dataset.reset_format()
        return mapped_dataset
    # IterableDataset's Arrow format converts row by row, and fails on an untyped empty list.
    map_batch = partial(_map_batch_as_table, map_table, input_columns)
    return map_batches(dataset.with_format(None), map_batch, None, cache_key).cast(features)


def _map_batch_as_table(
    map_table: Callable[..., pa.Table],
    input_columns: Collection[object],
    batch: Any,
    row_indices: list[int],
) -> dict[str, list[Any]]:
    try:
        table = pa.table(
            {
                column_name: column_values
                for column_name, column_values in batch.items()
                if column_name in input_columns
            }
        )
    except (pa.ArrowInvalid, pa.ArrowTypeError, UnicodeError) as error:
        raise DataError(f"the stream's words or tags have mixed data types: {error}") from None
    return map_table(table, row_indices).to_pydict()
