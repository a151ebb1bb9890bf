"""Detecting the format of an input file, and reading its documents."""

import io
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from ..core.options import CorpusOptions, ReadMode
from ..errors import FileError, format_option, quote_excerpt
from ..files.features import ClassNames, find_class_names
from ..files.sources import Source, compute_cache_keys
from ..files.text_file import CSV_DELIMITERS, READ_BLOCK_SIZE, TextFile
from ..formats.base import Reader
from ..formats.column_roles import WORD_COLUMN_NAMES, find_column_by_name, normalize_column_name
from ..formats.detection import (
    has_multiple_fields,
    is_raw_text,
    is_text_column,
    open_reader,
    open_source_reader,
)
from ..formats.json_files import Record, is_json
from ..formats.sentence_rows import detect_sentence_table, detect_word_tag_lines
from ..formats.standoff.key_detection import (
    find_scalar_list_keys,
    find_text_key,
    find_words_key,
    get_record_text,
    has_word_and_tag_lists,
    is_text_key_name,
)
from .passages import Passage, make_pretokenized_passage
from .records import is_string_array, make_corpus_passages, make_record_document, read_records
from .text_readers import (
    BYTE_ORDER_MARK,
    TableSchema,
    TextLayout,
    detect_table_schema,
    has_paragraphs,
    is_hard_wrapped,
    parse_sample_rows,
    read_file_as_document,
    read_lines_as_documents,
    read_rows_as_documents,
)

if TYPE_CHECKING:
    import pyarrow as pa

_TABLE_FILE_NAME_PATTERN = re.compile(r"\.[ct]sv(\.(gz|bz2|xz))?$", re.IGNORECASE)
_JSON_FILE_NAME_PATTERN = re.compile(r"\.(jsonl?|ndjson)(\.(gz|bz2|xz))?$", re.IGNORECASE)
_CORPUS_FILE_NAME_PATTERN = re.compile(
    r"\.(conll[up]*|bio|iob2?|bmes)(\.(gz|bz2|xz))?$", re.IGNORECASE
)
_SAMPLE_RECORD_COUNT = 100
_MAX_HEAD_LINE_COUNT = 2000
_MAX_INPUT_GROUP_BYTES = 1 << 20
_DESCRIPTION_BY_LAYOUT = {
    TextLayout.lines: "raw text, one text a line",
    TextLayout.paragraphs: "raw text, one document a file",
    TextLayout.wrapped: "hard-wrapped text, whose lines are joined",
}


class InputFormat(str, Enum):
    conll = "conll"
    text = "text"
    csv = "csv"
    json = "json"


class OpenedInput(NamedTuple):
    name: str
    """The path relative to the directory that was passed, or else the path as it was passed."""
    description: str
    """How the input is read, for display only."""
    read_passages: Callable[[], Iterator[Passage]]
    is_in_directory: bool = False
    layout: TextLayout | None = None
    """Set if the input is raw text."""
    table_schema: TableSchema | None = None
    """Set if the input is a table of texts."""
    has_records: bool = False
    """Whether the documents are JSON records or table rows, which have keys of their own."""
    file_path: str | None = None
    """The local file that holds the input, whose permissions limit those of the output."""
    source: Source | None = None
    """Unset for standard input and for an export."""
    arrow_schema: "pa.Schema | None" = None
    """Set if the documents are the rows of a Parquet or Arrow file."""
    class_names: ClassNames | None = None
    """The names of such a file's integer labels."""


@dataclass(frozen=True)
class InputOpener:
    """Holds the user's options. Unset options are detected from each file's first lines."""

    options: CorpusOptions
    format: InputFormat | None = None
    layout: TextLayout | None = None
    is_for_redaction: bool = False
    """Whether the output is a copy of the input, with the same line breaks.

    Every string of such a copy is tagged, so a record needs no text.
    """
    reads_partition_columns: bool = False
    """Whether directory names such as `year=2020` become columns. An output directory has them."""

    def open_file(
        self,
        open_with_encoding: Callable[[str], TextFile],
        input_name: str,
        is_in_directory: bool = False,
    ) -> OpenedInput:
        encoding = self.options.encoding
        file = open_with_encoding(encoding)
        # Decoding as plain UTF-8 keeps a byte order mark, which a redaction copies.
        bom_preserving_file = open_with_encoding("utf-8" if encoding == "utf-8-sig" else encoding)
        head_text = _read_first_lines(file)
        head_file = TextFile(file.name, lambda: io.StringIO(head_text, newline=""))
        # Raises if the file is binary.
        next(head_file.read_blocks(), None)
        input_format = self.format or (InputFormat.text if self.layout else None)
        if input_format is InputFormat.json or (
            input_format in (None, InputFormat.conll) and _looks_like_json(head_file, head_text)
        ):
            return self._open_json(file, input_name)._replace(has_records=True)
        if input_format is InputFormat.conll or (
            input_format is None and self._is_tokenized_corpus(file, head_text)
        ):
            return self._open_tokenized_corpus(file, input_name)
        if input_format is not InputFormat.text and (
            table_schema := self._detect_text_table_schema(file, head_text, input_format)
        ):
            quoted_column_name = quote_excerpt(
                table_schema.column_names[table_schema.text_column_index]
            )
            read_passages = partial(
                read_rows_as_documents, bom_preserving_file, input_name, table_schema
            )
            description = f"a table with texts under {quoted_column_name}"
            return OpenedInput(
                input_name, description, read_passages, table_schema=table_schema, has_records=True
            )
        if input_format is None and head_text.strip():
            if not is_raw_text(head_file):
                if self.is_for_redaction and not any(
                    map(has_multiple_fields, head_text.splitlines())
                ):
                    read_passages = partial(
                        read_file_as_document, bom_preserving_file, input_name, True
                    )
                    return OpenedInput(
                        input_name, "a word on each line, which are joined", read_passages
                    )
                error_hint = f"; for raw text, pass {format_option('input_format', 'text')}"
                return self._open_tokenized_corpus(file, input_name, error_hint)
            if _TABLE_FILE_NAME_PATTERN.search(file.name):
                _reject_table_without_text_column(file, head_text)
        return self._open_raw_text(bom_preserving_file, input_name, head_text, is_in_directory)

    def open_source(self, source: Source, input_name: str, is_in_directory: bool) -> OpenedInput:
        if source.is_arrow:
            opened_input = self._open_arrow_table(source, input_name, is_in_directory)
        elif source.parts or source.binary_format:
            opened_input = self._open_corpus_source(source, input_name)
        else:
            opened_input = self.open_file(source.as_text_file, input_name, is_in_directory)
        return opened_input._replace(
            is_in_directory=is_in_directory, file_path=source.path, source=source
        )

    def _open_corpus_source(self, source: Source, input_name: str) -> OpenedInput:
        reader = open_source_reader(source, self.options, ReadMode.WORDS)
        return OpenedInput(
            input_name,
            "a corpus",
            lambda: make_corpus_passages(reader.read_sentences(), input_name),
        )

    def _open_arrow_table(
        self, source: Source, input_name: str, is_in_directory: bool
    ) -> OpenedInput:
        # Imported lazily, as text files do not need pyarrow.
        from ..files.arrow_file import ArrowFile
        from . import arrow_rows

        file = ArrowFile(source)
        try:
            if (column_name := arrow_rows.find_input_column(file, self.options)) is None:
                return self._open_corpus_source(source, input_name)
            description = f"a table with texts under {quote_excerpt(column_name)}"
        except FileError:
            requested_columns = (self.options.text_column, self.options.token_column)
            if not self.is_for_redaction or requested_columns != (None, None):
                raise
            column_name, description = None, "a table"
        if self.is_for_redaction:
            arrow_rows.reject_binary_columns(file)
        partition_values = (
            arrow_rows.parse_partition_values(input_name, file.schema)
            if is_in_directory and self.reads_partition_columns
            else {}
        )
        return OpenedInput(
            input_name,
            description,
            partial(arrow_rows.read_row_passages, file, column_name, input_name, partition_values),
            has_records=True,
            arrow_schema=arrow_rows.add_partition_fields(file.schema, partition_values),
            class_names=find_class_names(file.read_features()),
        )

    def _is_tokenized_corpus(self, file: TextFile, head_text: str) -> bool:
        """Decided by an option, by the file extension, or by a tag for each word of a line."""
        if self.options.text_column is not None:
            return False
        sample_lines = [line for line in head_text.splitlines() if line.strip()][:60]
        return bool(
            self.options.token_column is not None
            or (sample_lines and _CORPUS_FILE_NAME_PATTERN.search(file.name))
            or detect_word_tag_lines(file, sample_lines)
            or detect_sentence_table(file, sample_lines, self.options)
        )

    def _open_raw_text(
        self, file: TextFile, input_name: str, head_text: str, is_in_directory: bool
    ) -> OpenedInput:
        layout = self.layout or _detect_layout(head_text, is_in_directory)
        # In detected wrapped text, the sentence splitter decides which line breaks to join.
        ignores_line_breaks = self.layout is TextLayout.wrapped
        read_passages = (
            partial(read_lines_as_documents, file, input_name)
            if layout is TextLayout.lines
            else partial(read_file_as_document, file, input_name, ignores_line_breaks)
        )
        return OpenedInput(input_name, _DESCRIPTION_BY_LAYOUT[layout], read_passages, layout=layout)

    def _detect_text_table_schema(
        self, file: TextFile, head_text: str, input_format: InputFormat | None
    ) -> TableSchema | None:
        text_column = self.options.text_column
        is_table_requested = input_format is InputFormat.csv or text_column is not None
        if not is_table_requested and not _TABLE_FILE_NAME_PATTERN.search(file.name):
            return None
        schema = detect_table_schema(head_text, text_column)
        if schema is None and is_table_requested:
            column_description = "texts" if text_column is None else quote_excerpt(text_column)
            raise file.make_error(
                1,
                f"{quote_excerpt(head_text.splitlines()[0] if head_text else '')} names no column "
                f"of {column_description}; pass one of its names as {format_option('text_column')}",
            )
        if schema is None or is_table_requested:
            return schema
        complete_rows = [row for row in schema.sample_rows if len(row) == len(schema.column_names)]
        return (
            schema
            if is_text_column(schema.column_names, complete_rows, schema.text_column_index)
            else None
        )

    def _open_json(self, file: TextFile, input_name: str) -> OpenedInput:
        text_key = self.options.text_column
        read_file_records = partial(read_records, file, self._has_text_or_words)
        is_pretokenized = self.options.token_column is not None
        if text_key is None and not is_pretokenized:
            sample_records = [
                record for _, record in islice(read_file_records(), _SAMPLE_RECORD_COUNT)
            ]
            text_key = _detect_text_key(sample_records)
            is_pretokenized = not self.is_for_redaction or any(map(_may_have_words, sample_records))
        if text_key is not None or not is_pretokenized:
            return OpenedInput(
                input_name,
                "records"
                if text_key is None
                else f"records with texts under {quote_excerpt(text_key)}",
                lambda: _read_text_records(
                    read_file_records(), file, input_name, text_key, not self.is_for_redaction
                ),
            )
        error_hint = f"; for raw texts, pass their key as {format_option('text_column')}"
        reader = self._open_corpus_reader(file, error_hint)
        return OpenedInput(
            input_name,
            "records with words",
            lambda: self._read_word_records(read_file_records(), input_name, reader),
        )

    def _has_text_or_words(self, record: Record) -> bool:
        """Whether `record` has a text or words, as opposed to only wrapping other records."""
        if self.options.text_column is not None:
            return _get_text_under_key(record, self.options.text_column) is not None
        return is_text_key_name(find_text_key(record) or "") or bool(self._get_word_lists(record))

    def _get_word_lists(self, record: Record) -> list[list[object]]:
        return [
            value
            for key, value in record.items()
            if isinstance(value, list)
            and (
                key == self.options.token_column or normalize_column_name(key) in WORD_COLUMN_NAMES
            )
        ]

    def _read_word_records(
        self, records: Iterable[tuple[int, Record]], input_name: str, reader: Reader
    ) -> Iterator[Passage]:
        """Pair each record with its sentence. The reader skips a record that has no words."""
        sentences = iter(reader.read_sentences())
        sentence = next(sentences, None)
        for record_number, (line_number, record) in enumerate(records, 1):
            document = make_record_document(record, input_name, record_number)
            document.is_pretokenized = True
            word_lists = self._get_word_lists(record)
            if (
                sentence is None
                or (word_lists and not any(word_lists))
                or (sentence.line_numbers and sentence.line_numbers[0] > line_number)
            ):
                yield make_pretokenized_passage(document, [])
            else:
                document.group_id = sentence.document
                yield make_pretokenized_passage(document, sentence.words)
                sentence = next(sentences, None)

    def _open_tokenized_corpus(
        self, file: TextFile, input_name: str, error_hint: str = ""
    ) -> OpenedInput:
        reader = self._open_corpus_reader(file, error_hint)
        return OpenedInput(
            input_name,
            "a corpus of words",
            lambda: make_corpus_passages(reader.read_sentences(), input_name),
        )

    def _open_corpus_reader(self, file: TextFile, error_hint: str) -> Reader:
        try:
            return open_reader(file, self.options, ReadMode.WORDS)
        except FileError as error:
            raise FileError(error.path, error.line, error.reason + error_hint) from None


def read_input_passages(
    inputs: Sequence[OpenedInput], skipped_indices: Container[int] = ()
) -> Iterator[Passage]:
    """One stream of passages. Each input ends with an empty one, even if it has no documents."""
    for input_group in _group_inputs(inputs):
        if all(input_index in skipped_indices for input_index in input_group):
            continue
        for input_index in input_group:
            for passage in inputs[input_index].read_passages():
                passage.input_index = input_index
                yield passage
            ends_chunk = input_index == input_group[-1]
            yield Passage(None, "", input_index=input_index, ends_input=True, ends_chunk=ends_chunk)


def _group_inputs(inputs: Sequence[OpenedInput]) -> Iterator[range]:
    """Yield the indices of inputs that share batches: a run of small files, or one other input.

    A resumed job skips only whole groups, so that its batches are those of an uninterrupted job.
    """
    input_count_by_path = Counter(opened_input.file_path for opened_input in inputs)
    group_start, group_byte_count = 0, 0.0
    for input_index, opened_input in enumerate(inputs):
        path = opened_input.file_path
        byte_count = (
            # The members of an archive share its path.
            os.path.getsize(path) / input_count_by_path[path]
            if path and opened_input.arrow_schema is None
            else math.inf
        )
        group_byte_count += byte_count
        if input_index and group_byte_count > _MAX_INPUT_GROUP_BYTES:
            yield range(group_start, input_index)
            group_start, group_byte_count = input_index, byte_count
    yield range(group_start, len(inputs))


def compute_input_digests(inputs: Sequence[OpenedInput]) -> list[object]:
    """A JSON value that identifies each input's content."""
    sources = [opened_input.source for opened_input in inputs if opened_input.source]
    source_digests = iter(compute_cache_keys(sources))
    return [
        next(source_digests) if opened_input.source else _hash_passages(opened_input)
        for opened_input in inputs
    ]


def _hash_passages(opened_input: OpenedInput) -> str:
    hasher = xxhash.xxh3_128()
    for passage in opened_input.read_passages():
        hasher.update(ascii(passage).encode())
    return hasher.hexdigest()


def _read_first_lines(file: TextFile) -> str:
    """The first lines. Only a line longer than `READ_BLOCK_SIZE` is truncated."""
    lines: list[str] = []
    character_count = 0
    for line in file.read_raw_lines(READ_BLOCK_SIZE):
        lines.append(line)
        character_count += len(line)
        if character_count >= READ_BLOCK_SIZE or len(lines) == _MAX_HEAD_LINE_COUNT:
            break
    return "".join(lines).removeprefix(BYTE_ORDER_MARK)


def _looks_like_json(head_file: TextFile, head_text: str) -> bool:
    """JSON read as raw text would hide a name from the tagger behind an escape such as `\\n`."""
    has_json_name_and_start = _JSON_FILE_NAME_PATTERN.search(head_file.name) and head_text.lstrip()[
        :1
    ] in (
        "[",
        "{",
        '"',
    )
    return bool(has_json_name_and_start) or is_json(head_file) or is_string_array(head_file)


def _detect_layout(head_text: str, is_in_directory: bool) -> TextLayout:
    if is_hard_wrapped(head_text):
        return TextLayout.wrapped
    return (
        TextLayout.paragraphs if is_in_directory or has_paragraphs(head_text) else TextLayout.lines
    )


def _reject_table_without_text_column(file: TextFile, head_text: str) -> None:
    for delimiter in CSV_DELIMITERS:
        rows = list(filter(None, parse_sample_rows(head_text, delimiter)[:-1]))
        if rows and len(set(map(len, rows))) == 1 < len(rows[0]):
            raise file.make_error(
                1,
                f"cannot determine the text column in {quote_excerpt(rows[0])}; pass its name as "
                f"{format_option('text_column')}, "
                f"or {format_option('input_format', 'text')} to tag whole lines",
            )


def _detect_text_key(records: Iterable[Record]) -> str | None:
    """`None` if the records hold words: with tags, or without a conventional text key."""
    text_key_counts: Counter[str] = Counter()
    for record in records:
        text_key = find_text_key(record)
        if find_words_key(record) and (
            has_word_and_tag_lists(record) or not is_text_key_name(text_key or "")
        ):
            return None
        if text_key:
            text_key_counts[text_key] += 1
    return max(text_key_counts, key=text_key_counts.__getitem__, default=None)


def _may_have_words(record: Record) -> bool:
    """Whether `record` has a list under a word key, or two scalar lists of equal length."""
    list_keys = find_scalar_list_keys(record)
    return (
        find_words_key(record) is not None
        or find_column_by_name(list_keys, ("sentence", "sent", "utterance")) is not None
        or len({len(record[key]) for key in list_keys}) < len(list_keys)
    )


def _get_text_under_key(record: Record, text_key: str) -> str | None:
    """A text at the top level has precedence over one in a Label Studio task's `data`."""
    return (
        text if isinstance(text := record.get(text_key), str) else get_record_text(record, text_key)
    )


def _read_text_records(
    records: Iterable[tuple[int, Record]],
    file: TextFile,
    input_name: str,
    text_key: str | None,
    requires_text: bool,
) -> Iterator[Passage]:
    for record_number, (line_number, record) in enumerate(records, 1):
        text = None if text_key is None else _get_text_under_key(record, text_key)
        if text is None and requires_text:
            raise file.make_error(
                line_number,
                f"{quote_excerpt(record)} has no text under {quote_excerpt(text_key)}; add one, "
                f"which may be empty, or pass another key as {format_option('text_column')}",
            )
        document = make_record_document(record, input_name, record_number)
        yield Passage(document, text or "", line_number)
