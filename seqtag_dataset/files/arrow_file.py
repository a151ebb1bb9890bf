"""Streaming Parquet and Arrow files as record batches or as records."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import FileError, wrap_errors
from .sources import BinaryFormat, Source
from .text_file import READ_ERRORS

_RECORD_BATCH_SIZE = 500
_PARQUET_BUFFER_SIZE = 1 << 20
_IPC_FILE_MAGIC_BYTES = b"ARROW1"
_IPC_END_OF_STREAM_MARKER = b"\xff\xff\xff\xff\0\0\0\0"
_GIT_LFS_POINTER_PREFIX = b"version https://git-lfs"
_ARROW_ERRORS = (pa.ArrowException, ValueError, OverflowError, *READ_ERRORS)


class ArrowFile:
    """A Parquet or Arrow IPC file, or the shards in `source.parts` as one table.

    It holds no open file, so it can be pickled. Each read starts from the first row.
    """

    def __init__(self, source: Source) -> None:
        self.name, self._shards = source.name, source.parts or (source,)
        self.binary_format = source.binary_format
        with _open_shard(self._shards[0]) as reader:
            self.schema: pa.Schema = (
                reader.schema_arrow if isinstance(reader, pq.ParquetFile) else reader.schema
            )
        if len(set(self.schema.names)) < len(self.schema.names):
            raise FileError(self.name, None, "two columns have the same name; rename one")

    def read_features(self) -> dict[str, Any]:
        """Return the features that datasets stored in the schema, in their JSON form."""
        with wrap_errors(self.name, "its features are corrupt", ValueError, AttributeError):
            metadata = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
            return dict(metadata.get("info", {}).get("features") or {})

    def read_batches(
        self, columns: Sequence[str] | None = None, batch_size: int = 5000
    ) -> Iterator[pa.RecordBatch]:
        """Yield validated, non-empty batches of at most `batch_size` rows."""
        for shard in self._shards:
            with _open_shard(shard) as reader:
                for batch in _iterate_batches(reader, columns, batch_size):
                    # Corrupt offsets would otherwise crash the process.
                    batch.validate(full=True)
                    if batch.num_rows:
                        yield batch

    def __call__(self, on_error: object = None) -> Iterator[tuple[int, dict[str, Any]]]:
        """As a `RecordStream`, yield rows numbered from 1, without columns of images or audio."""
        columns = [field.name for field in self.schema if not _contains_binary(field.type)]
        row_number = 1
        for batch in self.read_batches(columns, _RECORD_BATCH_SIZE):
            with wrap_errors(self.name, "has a value that cannot be read", *_ARROW_ERRORS):
                records = batch.to_pylist()
            yield from enumerate(records, row_number)
            row_number += len(records)

    def has_rows(self) -> bool:
        return next(self.read_batches(self.schema.names[:1], 1), None) is not None


@contextmanager
def _open_shard(source: Source) -> Iterator[Any]:
    assert source.binary_format
    reason = f"is truncated, corrupt or not {source.binary_format.value}"
    with wrap_errors(source.name, reason, *_ARROW_ERRORS), source.open_binary() as stream:
        head_bytes = stream.read(len(_GIT_LFS_POINTER_PREFIX))
        if head_bytes == _GIT_LFS_POINTER_PREFIX:
            raise FileError(source.name, None, "is a Git LFS pointer; run git lfs pull")
        if source.binary_format is BinaryFormat.PARQUET:
            yield pq.ParquetFile(
                stream,
                buffer_size=_PARQUET_BUFFER_SIZE,
                pre_buffer=False,
                page_checksum_verification=True,
                # Spark writes INT96. Nanoseconds overflow silently outside the years 1677 to 2262.
                coerce_int96_timestamp_unit="us",
            )
        elif head_bytes.startswith(_IPC_FILE_MAGIC_BYTES):
            yield pa.ipc.open_file(stream)
        elif _has_end_of_stream_marker(stream):
            yield pa.ipc.open_stream(stream)
        else:
            raise FileError(source.name, None, f"{reason}: the end-of-stream marker is missing")


def _has_end_of_stream_marker(stream: IO[bytes]) -> bool:
    """pyarrow reads a stream that is truncated between two batches without an error."""
    stream.seek(max(stream.seek(0, io.SEEK_END) - len(_IPC_END_OF_STREAM_MARKER), 0))
    last_bytes = stream.read()
    stream.seek(0)
    return last_bytes == _IPC_END_OF_STREAM_MARKER


def _iterate_batches(
    reader: Any, columns: Sequence[str] | None, batch_size: int
) -> Iterator[pa.RecordBatch]:
    if isinstance(reader, pq.ParquetFile):
        # Arrow's threads can deadlock at exit if they still hold a Python file.
        yield from reader.iter_batches(batch_size, columns=columns, use_threads=False)
        return
    is_random_access = isinstance(reader, pa.ipc.RecordBatchFileReader)
    for batch in (
        map(reader.get_batch, range(reader.num_record_batches)) if is_random_access else reader
    ):
        batch = batch if columns is None else batch.select(columns)
        batch.validate()
        yield from (batch.slice(start, batch_size) for start in range(0, len(batch), batch_size))


def _contains_binary(data_type: pa.DataType) -> bool:
    return data_type in (pa.binary(), pa.large_binary()) or any(
        _contains_binary(data_type.field(index).type) for index in range(data_type.num_fields)
    )
