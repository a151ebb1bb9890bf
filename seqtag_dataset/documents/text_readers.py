"""Reading text files verbatim, and CSV and TSV files that have a column of texts."""

import io
import re
from collections.abc import Iterator
from enum import Enum
from itertools import zip_longest
from typing import NamedTuple

from ..core.sentence_splitting import (
    are_paragraphs_hard_wrapped,
    find_sentence_line_breaks,
    has_final_punctuation,
)
from ..errors import format_option, quote_excerpt
from ..files.text_file import CSV_DELIMITERS, TextFile, parse_csv_sample
from ..formats.column_roles import find_column_by_name
from .passages import Document, Passage, RowType, TableRow
from .records import make_record_document

BYTE_ORDER_MARK = "\ufeff"
_TARGET_PASSAGE_CHARACTERS = 20_000


class TextLayout(str, Enum):
    lines = "lines"
    paragraphs = "paragraphs"
    wrapped = "wrapped"


def is_hard_wrapped(head_text: str) -> bool:
    paragraphs = _split_paragraphs(head_text)
    if len(paragraphs) == 1 and 1 < len(paragraphs[0]) < 4:
        # Too few lines to estimate a wrap width.
        return len(list(find_sentence_line_breaks(head_text + "\n"))) == 1
    return are_paragraphs_hard_wrapped(paragraphs)


def has_paragraphs(head_text: str) -> bool:
    """Whether blank lines are too frequent for a file of one text per line."""
    paragraphs = _split_paragraphs(head_text)
    return len(paragraphs) > 1 and 10 * len(paragraphs) > sum(map(len, paragraphs))


def _split_paragraphs(text: str) -> list[list[str]]:
    paragraph_texts = re.split(r"\n\s*\n", "\n".join(text.splitlines()).strip())
    return [
        [line.rstrip() for line in paragraph_text.split("\n")] for paragraph_text in paragraph_texts
    ]


def read_lines_as_documents(file: TextFile, input_name: str) -> Iterator[Passage]:
    for line_number, line in enumerate(file.read_validated_lines(), 1):
        if line.startswith(BYTE_ORDER_MARK):
            yield Passage(None, BYTE_ORDER_MARK)
            line = line[1:]
        if text := line.strip() and line.rstrip("\r\n"):
            document_id = f"{input_name}:{line_number}"
            document = Document(document_id, {"id": document_id})
            yield Passage(document, text, line_number, line_ending=line[len(text) :])
        else:
            yield Passage(None, line)


def read_file_as_document(
    file: TextFile, input_name: str, ignores_line_breaks: bool
) -> Iterator[Passage]:
    """Yield a passage per paragraph. A long paragraph is split at a line that ends a sentence."""
    document = Document(input_name, {"id": input_name})
    passage_lines: list[str] = []
    first_line_number, passage_start, passage_length = 1, 0, 0
    for line_number, line in enumerate(file.read_validated_lines(), 1):
        if line_number == 1 and line.startswith(BYTE_ORDER_MARK):
            yield Passage(None, BYTE_ORDER_MARK)
            line = line[1:]
        passage_lines.append(line)
        passage_length += len(line)
        if line.isspace() or passage_length > _TARGET_PASSAGE_CHARACTERS * (
            1 if has_final_punctuation(line) else 10
        ):
            text = "".join(passage_lines)
            yield Passage(
                document,
                text,
                first_line_number,
                passage_start,
                ignores_line_breaks=ignores_line_breaks,
            )
            passage_lines, first_line_number, passage_start, passage_length = (
                [],
                line_number + 1,
                passage_start + passage_length,
                0,
            )
    if passage_lines or not passage_start:
        yield Passage(
            document,
            "".join(passage_lines),
            first_line_number,
            passage_start,
            ignores_line_breaks=ignores_line_breaks,
        )


TEXT_COLUMN_NAMES = ("text", "body", "content", "fulltext", "message", "sentence", "document")
_MAX_TITLE_ROW_COUNT = 10
_SAMPLE_ROW_COUNT = 200


class TableSchema(NamedTuple):
    delimiter: str
    header_row_index: int
    """The number of title rows above the header."""
    column_names: list[str]
    text_column_index: int
    sample_rows: list[list[str]]


def detect_table_schema(head_text: str, text_column: int | str | None) -> TableSchema | None:
    """The schema with the most columns among those whose header names the text column."""
    candidate_schemas = []
    for delimiter in f"{CSV_DELIMITERS}|":
        rows = parse_sample_rows(head_text, delimiter)
        for row_index, header_cells in enumerate(rows[:_MAX_TITLE_ROW_COUNT]):
            text_column_index = _find_text_column(header_cells, text_column)
            has_only_titles_above = all(
                _count_nonblank_cells(row) < _count_nonblank_cells(header_cells)
                for row in rows[:row_index]
            )
            # A single cell may be a title, so it is a header only in the first row.
            if (
                text_column_index is not None
                and has_only_titles_above
                and (len(header_cells) > 1 or row_index == 0)
            ):
                candidate_schemas.append(
                    TableSchema(
                        delimiter, row_index, header_cells, text_column_index, rows[row_index + 1 :]
                    )
                )
                break
    return max(candidate_schemas, key=lambda schema: len(schema.column_names), default=None)


def _count_nonblank_cells(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def parse_sample_rows(head_text: str, delimiter: str) -> list[list[str]]:
    return parse_csv_sample(io.StringIO(head_text, newline=""), delimiter)[:_SAMPLE_ROW_COUNT]


def _find_text_column(header_cells: list[str], text_column: int | str | None) -> int | None:
    if isinstance(text_column, int):
        return text_column if 0 <= text_column < len(header_cells) and any(header_cells) else None
    column_names = [cell.strip() for cell in header_cells]
    if text_column is None:
        return find_column_by_name(
            [name if len(name) < 20 else "" for name in column_names], TEXT_COLUMN_NAMES
        )
    # A number in a row with a sentence is a row id in a table without a header.
    if text_column.isdecimal() and any(" " in name for name in column_names):
        return None
    return column_names.index(text_column) if text_column in column_names else None


def read_rows_as_documents(
    file: TextFile, input_name: str, schema: TableSchema
) -> Iterator[Passage]:
    column_keys: list[str] = []
    for index, key in enumerate(map(str.strip, schema.column_names)):
        while not key or key in column_keys:
            key = f"{key or 'column'}_{index}"
        column_keys.append(key)
    unnamed_column_keys = [
        column_key
        for column_key, column_name in zip(column_keys, schema.column_names, strict=True)
        if not column_name.strip()
    ]
    for index, (line_number, raw_text, cells) in enumerate(_read_rows(file, schema.delimiter)):
        if cells == schema.column_names:
            yield Passage(None, raw_text, table_row=TableRow(raw_text, cells, RowType.HEADER))
        elif index < schema.header_row_index or not _count_nonblank_cells(cells):
            yield Passage(None, raw_text, table_row=TableRow(raw_text, cells, RowType.TITLE))
        elif any(cells[len(column_keys) :]) or len(cells) <= schema.text_column_index:
            raise file.make_error(
                line_number,
                f"{quote_excerpt(raw_text)} does not have the {len(column_keys)} cells of the "
                "header; put "
                f"quotes around a cell that contains {schema.delimiter!r} or a line break",
            )
        else:
            record = dict(zip_longest(column_keys, cells[: len(column_keys)], fillvalue=""))
            for key in unnamed_column_keys:
                if not record[key]:
                    del record[key]
            document = make_record_document(record, input_name, line_number)
            row = TableRow(raw_text, cells, RowType.DATA)
            yield Passage(document, cells[schema.text_column_index], line_number, table_row=row)


def _read_rows(file: TextFile, delimiter: str) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each row's first line number, its raw text and its cells."""
    row_lines: list[str] = []

    def read_and_buffer_lines() -> Iterator[str]:
        for line in file.read_validated_lines():
            row_lines.append(line)
            yield line.removeprefix(BYTE_ORDER_MARK) if len(row_lines) == 1 else line

    error_hint = f", or pass {format_option('input_format', 'text')}"
    for line_number, cells in file.parse_csv_rows(read_and_buffer_lines(), delimiter, error_hint):
        yield line_number, "".join(row_lines), cells
        row_lines.clear()
