"""Streaming a text file or a pipe as blocks, lines or CSV rows, with line numbers in errors."""

import csv
import io
import re
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from lzma import LZMAError
from typing import IO, TYPE_CHECKING, Any
from zipfile import BadZipFile

from ..errors import FileError, format_option

MAX_LINE_LENGTH = 1_000_000
MAX_JSON_LINE_LENGTH = 16_000_000
READ_BLOCK_SIZE = _HEAD_CHARACTER_COUNT = 1 << 16
CSV_DELIMITERS = "\t,;"
READ_ERRORS = (OSError, EOFError, zlib.error, LZMAError, BadZipFile)

# Python's csv module, misused on Windows, ends every line with CR CR LF.
_LINE_ENDING_PATTERN = re.compile(r"\r\r?\n|\r")
# Files joined with `cat` keep their byte order marks. One that fills a cell is a word.
_LEADING_BOM_PATTERN = re.compile(r"^\ufeff(?![\t ])", re.MULTILINE)
_FILE_TYPE_BY_MAGIC_BYTES = {
    "PK\x03\x04": "an xlsx workbook or another zip archive",
    "\udcd0\udccf\x11": "an xls workbook",
    "%PDF-": "a PDF document",
    "\x1f\udc8b": "gzip data without .gz in its name",
}
_SUFFIX_BY_MAGIC_BYTES = {
    "PAR1": ".parquet",
    "ARROW1": ".arrow",
    "\udcff" * 4: ".arrow",
    "x\udc9c": ".spacy",
}


@dataclass(frozen=True)
class TextFile:
    """`open` must preserve line endings, and decode invalid bytes as surrogate escapes."""

    name: str
    open: Callable[[], AbstractContextManager[IO[str]]]

    def make_error(self, line_number: int | None, reason: str) -> FileError:
        return FileError(self.name, line_number, reason)

    def read_blocks(self) -> Iterator[tuple[int, str]]:
        """Yield each block's first line number and its LF-joined lines; faster than by line."""
        line_number, incomplete_line = 1, ""
        with self._open_stream(lambda: line_number) as file:
            while chunk := file.read(max(READ_BLOCK_SIZE, len(incomplete_line))):
                text = (
                    incomplete_line + chunk
                    if incomplete_line or line_number > 1
                    else chunk.removeprefix("\ufeff")
                )
                # The LF that belongs to a final CR may come with the next chunk.
                trailing_carriage_returns = text[len(text[:-2]) + len(text[-2:].rstrip("\r")) :]
                text = _normalize_line_endings(text.removesuffix(trailing_carriage_returns))
                self._check_encoding(line_number, text)
                self._check_line_length(line_number, text)
                block, last_newline, incomplete_line = text.rpartition("\n")
                incomplete_line += trailing_carriage_returns
                if last_newline:
                    yield line_number, _remove_byte_order_marks(block)
                    line_number += block.count("\n") + 1
        if incomplete_line:
            yield (
                line_number,
                _remove_byte_order_marks(
                    _normalize_line_endings(incomplete_line).removesuffix("\n")
                ),
            )

    def read_lines(self) -> Iterator[tuple[int, str]]:
        for line_number, block in self.read_blocks():
            yield from enumerate(block.split("\n"), line_number)

    def read_raw_lines(self, max_length: int = -1) -> Iterator[str]:
        """Yield lines with their endings and any byte order mark, split at `max_length`."""
        line_number = 1
        with self._open_stream(lambda: line_number) as file:
            while line := file.readline(max_length):
                yield line
                line_number += 1

    def read_validated_lines(self, max_length: int = -1) -> Iterator[str]:
        """Like `read_raw_lines`, but raise for a line that is not valid text."""
        for line_number, line in enumerate(self.read_raw_lines(max_length), 1):
            self._check_encoding(line_number, line)
            yield line

    def read_length_checked_lines(self) -> Iterator[str]:
        """Yield a corpus's lines with their endings, enforcing the limit on their length."""
        for line_number, line in enumerate(self.read_validated_lines(MAX_LINE_LENGTH + 2), 1):
            self._check_line_length(line_number, line)
            yield line.removeprefix("\ufeff") if line_number == 1 else line

    def parse_csv_rows(
        self, lines: Iterable[str], delimiter: str, error_hint: str = "", **dialect_options: Any
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's first line number and cells. `lines` are this file's, with endings."""
        csv_reader = _make_csv_reader(lines, delimiter=delimiter, strict=True, **dialect_options)
        line_number = 1
        try:
            for cells in csv_reader:
                yield line_number, cells
                line_number = csv_reader.line_num + 1
        except csv.Error as error:
            raise self.make_error(
                line_number,
                f"a quoted cell is malformed ({error}); put quotes around the cell and double "
                f"those in it{error_hint}",
            ) from None

    def read_head(self) -> str:
        """Return enough of the file's start to detect its format."""
        with self._open_stream(lambda: 1) as file:
            return file.read(_HEAD_CHARACTER_COUNT).removeprefix("\ufeff")

    def read_all(self, max_length: int, error_hint: str) -> str:
        """Return the whole text with its line endings, for a format that cannot be streamed."""
        chunks, character_count = [], 0
        with self._open_stream(lambda: 1) as file:
            while chunk := file.read(1 << 22):
                chunks.append(chunk)
                if (character_count := character_count + len(chunk)) > max_length:
                    raise self.make_error(
                        None, f"is over the limit of {max_length:,} characters; {error_hint}"
                    )
        text = "".join(chunks).removeprefix("\ufeff")
        self._check_encoding(1, text)
        return text

    @contextmanager
    def _open_stream(self, get_line_number: Callable[[], int]) -> Iterator[IO[str]]:
        try:
            with self.open() as file:
                yield file
        except UnicodeError as error:
            raise self.make_error(
                get_line_number(), f"{error}; {_format_encoding_hint()}"
            ) from None
        except READ_ERRORS as error:
            raise self.make_error(None, f"cannot be read: {error}") from None

    def _check_encoding(self, line_number: int, text: str) -> None:
        invalid_character_index = text.find("\0")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            invalid_character_index = error.start
        if invalid_character_index >= 0:
            for magic_bytes, file_type in _FILE_TYPE_BY_MAGIC_BYTES.items():
                if line_number == 1 and text.startswith(magic_bytes):
                    raise self.make_error(
                        1, f"this is {file_type}, which is not supported; save it as TSV"
                    )
            for magic_bytes, suffix in _SUFFIX_BY_MAGIC_BYTES.items():
                if line_number == 1 and text.startswith(magic_bytes):
                    reason = f"this is not text; pass it as a file whose name ends in {suffix}"
                    raise self.make_error(None, reason)
            invalid_line_number = line_number + text.count("\n", 0, invalid_character_index)
            raise self.make_error(
                invalid_line_number,
                f"this is not text in the expected encoding; {_format_encoding_hint()}",
            )

    def _check_line_length(self, line_number: int, text: str) -> None:
        # Only the first line can have grown over several chunks.
        max_length = MAX_JSON_LINE_LENGTH if text.startswith(("{", '["')) else MAX_LINE_LENGTH
        if len(text) > max_length and text.find("\n", 0, max_length + 1) < 0:
            raise self.make_error(
                line_number,
                f"the line is longer than the limit of {max_length:,} characters; put one word on "
                "each line, or one sentence on each line of JSON Lines",
            )


def parse_csv_sample(
    lines: Iterable[str], delimiter: str, **dialect_options: Any
) -> list[list[str]]:
    """Return the rows before the first malformed one, for detecting a table's schema."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows += _make_csv_reader(lines, delimiter=delimiter, **dialect_options)
    return rows


def _make_csv_reader(lines: Iterable[str], **dialect_options: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_JSON_LINE_LENGTH))
    return csv.reader(lines, **dialect_options)


def _format_encoding_hint() -> str:
    example_options_text = (
        f"{format_option('encoding', 'cp1252')} or {format_option('encoding', 'utf-16')}"
    )
    return f"save the file as UTF-8, or pass its encoding, such as {example_options_text}"


def _remove_byte_order_marks(block: str) -> str:
    return _LEADING_BOM_PATTERN.sub("", block) if "\ufeff" in block else block


def _normalize_line_endings(text: str) -> str:
    if "\r" not in text:
        return text
    return (
        _LINE_ENDING_PATTERN.sub("\n", text)
        if "\r\r" in text
        else text.replace("\r\n", "\n").replace("\r", "\n")
    )


if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class RewindablePipe:
    """Spools the bytes read so far to an anonymous temporary file."""

    def __init__(self, name: str, pipe: io.BufferedIOBase) -> None:
        self.name, self._pipe = name, pipe
        self._spool_file: IO[bytes] = tempfile.SpooledTemporaryFile(16 * READ_BLOCK_SIZE)  # noqa: SIM115
        self._is_at_eof = False
        weakref.finalize(self, self._spool_file.close)

    def as_text_file(self, encoding: str) -> TextFile:
        def open_text() -> IO[str]:
            byte_stream = io.BufferedReader(_SpoolReader(self), READ_BLOCK_SIZE)
            return io.TextIOWrapper(byte_stream, encoding, "surrogateescape", "")

        return TextFile(self.name, open_text)

    def read_at(self, byte_offset: int, max_byte_count: int) -> bytes:
        self._spool_file.seek(byte_offset)
        chunk = self._spool_file.read(max_byte_count)
        if not chunk and not self._is_at_eof:
            chunk = self._pipe.read1(max_byte_count)
            self._spool_file.write(chunk)
            # Do not read past EOF: a terminal would block for a second one.
            self._is_at_eof = not chunk
        return chunk


class _SpoolReader(io.RawIOBase):
    def __init__(self, rewindable_pipe: RewindablePipe) -> None:
        self._rewindable_pipe, self._offset = rewindable_pipe, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        buffer_view = memoryview(buffer)
        chunk = self._rewindable_pipe.read_at(self._offset, len(buffer_view))
        buffer_view[: len(chunk)] = chunk
        self._offset += len(chunk)
        return len(chunk)
