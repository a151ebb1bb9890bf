"""A batch's fields (`input_ids`, `labels`, ...) as bytes and as arrays, and a cache of rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .text_encoder import TOKEN_ID_DTYPE

IGNORE_INDEX = -100
MAX_ROW_CACHE_BYTES = 64 << 20
_CACHE_ENTRY_OVERHEAD_BYTES = 300

ByteRowsByField = dict[str, list[bytes]]
"""Each field's ids, row by row. An unlabeled row has empty bytes in fields that need tags."""
ArrayRowsByField = dict[str, list[np.ndarray]]


def split_into_byte_rows(flat_values: np.ndarray, reference_rows: Sequence[bytes]) -> list[bytes]:
    """Split `flat_values` into rows of the same lengths as `reference_rows`."""
    flat_bytes, row_end = flat_values.astype(TOKEN_ID_DTYPE, copy=False).tobytes(), 0
    return [flat_bytes[row_end : (row_end := row_end + len(row))] for row in reference_rows]


def byte_fields_to_arrays(
    byte_fields: ByteRowsByField, *, add_loss_mask: bool = False
) -> ArrayRowsByField:
    """Convert the fields that every row has, and add `attention_mask`.

    Rows are views of a new buffer for each field, so that mutating one cannot corrupt a cache.
    """
    array_fields = {}
    for field_name, byte_rows in byte_fields.items():
        if not all(byte_rows):
            continue
        flat_ids = np.frombuffer(bytearray().join(byte_rows), TOKEN_ID_DTYPE)
        flat_array_by_field = {field_name: flat_ids}
        if field_name == "input_ids":
            flat_array_by_field["attention_mask"] = np.ones_like(flat_ids)
        elif field_name == "labels" and add_loss_mask:
            flat_array_by_field["loss_weight_mask"] = (flat_ids != IGNORE_INDEX).astype(np.float32)
        row_end, bytes_per_id = 0, TOKEN_ID_DTYPE.itemsize
        row_slices = [
            slice(row_end, row_end := row_end + len(row) // bytes_per_id) for row in byte_rows
        ]
        for output_field_name, flat_values in flat_array_by_field.items():
            array_fields[output_field_name] = [flat_values[row_slice] for row_slice in row_slices]
    return array_fields


class EncodedRowCache:
    """Caches encoded rows up to `MAX_ROW_CACHE_BYTES`.

    It never evicts, as eviction would not raise the hit rate when every epoch is shuffled.
    """

    def __init__(self) -> None:
        self._encoded_row_by_key: dict[bytes, tuple[bytes, ...]] = {}
        self._field_names: list[str] = []
        self._size_in_bytes = 0

    def get_or_encode(
        self, row_keys: list[bytes], encode_rows: Callable[[list[bytes]], ByteRowsByField]
    ) -> ByteRowsByField:
        encoded_rows: list[Any] = list(map(self._encoded_row_by_key.get, row_keys))
        if not encoded_rows or not all(encoded_rows):
            missing_keys = [key for key, row in zip(row_keys, encoded_rows, strict=True) if not row]
            newly_encoded_fields = encode_rows(missing_keys)
            self._field_names = list(newly_encoded_fields)
            new_row_by_key = dict(
                zip(missing_keys, zip(*newly_encoded_fields.values(), strict=True), strict=True)
            )
            if self._size_in_bytes < MAX_ROW_CACHE_BYTES:
                stored_columns = (missing_keys, *newly_encoded_fields.values())
                self._size_in_bytes += sum(sum(map(len, column)) for column in stored_columns)
                self._size_in_bytes += _CACHE_ENTRY_OVERHEAD_BYTES * len(missing_keys)
                self._encoded_row_by_key.update(new_row_by_key)
            if len(missing_keys) == len(row_keys):
                return newly_encoded_fields
            encoded_rows = [
                row or new_row_by_key[key] for key, row in zip(row_keys, encoded_rows, strict=True)
            ]
        return dict(zip(self._field_names, map(list, zip(*encoded_rows, strict=True)), strict=True))
