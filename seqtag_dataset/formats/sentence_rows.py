"""Files with a sentence on each row, as records of words and tags or of a text and its spans."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, dropwhile, islice, zip_longest
from typing import Any

from ..core.options import CorpusOptions, as_list
from ..core.schemes import looks_like_tag
from ..errors import FileError, quote_excerpt
from ..files.text_file import CSV_DELIMITERS, TextFile, parse_csv_sample
from .base import ErrorHandler
from .column_roles import (
    DOCUMENT_COLUMN_NAMES,
    POS_COLUMN_NAMES,
    TAG_COLUMN_NAMES,
    find_column_by_name,
    normalize_column_name,
)
from .conll.dialect import QUOTED_CELL_PATTERN
from .json_files import TEXT_KEYS, Record, RecordStream
from .standoff.key_detection import SPAN_KEYS, detect_span_fields, parse_list_literal

_WORD_TAG_PATTERN_BY_SEPARATOR = {
    separator: re.compile(rf".+\{separator}(?:O|[BIESLU]-.+)") for separator in "|_"
}
_WORD_TAG_PATTERN_BY_SEPARATOR["/"] = re.compile(r".+/(?:O|[BIESLU]-.+|[A-Z$]+|\W+)")
_LIST_ITEM_PATTERN = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+"""
_LIST_LITERAL_PATTERN = re.compile(rf"\[\s*(?:(?:{_LIST_ITEM_PATTERN})(?:,\s*|\s+|(?=\])))*\]")
_SPACE_DELIMITED_FIELD_PATTERN = re.compile(r"[^ \t]+")
_SPAN_CELL_START_PATTERN = re.compile(
    r"""[\t,;] ?"?\[\s*(?:\]|[(\[]\s*\d|\{\s*["'])|^"\[[(\[{]|\{["']+entities["']"""
)


def detect_word_tag_lines(file: TextFile, head_lines: Sequence[str]) -> RecordStream | None:
    """Detect lines such as `Ana/B-PER left/O`."""
    fields = " ".join(head_lines).split()
    if len(fields) > len(head_lines) and not any("\t" in line for line in head_lines):
        for separator, pattern in _WORD_TAG_PATTERN_BY_SEPARATOR.items():
            if sum(map(bool, map(pattern.fullmatch, fields))) >= 0.8 * len(fields):
                # WikiNER has a part of speech between the word and the tag.
                has_part_of_speech = sum(
                    field.count(separator) > 1 for field in fields
                ) >= 0.9 * len(fields)
                return partial(_read_word_tag_lines, file, separator, has_part_of_speech)
    return None


def _read_word_tag_lines(
    file: TextFile, separator: str, has_part_of_speech: bool, on_error: ErrorHandler
) -> Iterator[tuple[int, Record]]:
    infix_pattern = rf"\{separator}[^{separator}]+" * has_part_of_speech + rf"\{separator}"
    # Both a word and a prefixed type may contain the separator.
    word_tag_pattern = re.compile(
        rf"(.+){infix_pattern}(O|[BIESLU]-.+)|(.+){infix_pattern}([^{separator}]+)"
    )
    for line_number, line in file.read_lines():
        matches_or_fields = [
            word_tag_pattern.fullmatch(field) or field
            for field in _SPACE_DELIMITED_FIELD_PATTERN.findall(line)
        ]
        if untagged_fields := [match for match in matches_or_fields if isinstance(match, str)]:
            reason = (
                f"{quote_excerpt(untagged_fields[0])} is not a word, {separator!r} and a tag; "
                "correct it"
            )
            on_error(file.make_error(line_number, reason))
        elif matches_or_fields:
            yield (
                line_number,
                {
                    "tokens": [match[1] or match[3] for match in matches_or_fields],
                    "tags": [match[2] or match[4] for match in matches_or_fields],
                },
            )


def read_parallel_records(
    word_file: TextFile, tag_file: TextFile, on_error: ErrorHandler
) -> Iterator[tuple[int, Record]]:
    """Pair the lines of `seq.in` with those of `seq.out`."""
    for (word_line_number, word_line), (tag_line_number, tag_line) in zip_longest(
        word_file.read_lines(), tag_file.read_lines(), fillvalue=(0, "")
    ):
        record = {
            "tokens": _SPACE_DELIMITED_FIELD_PATTERN.findall(word_line),
            "tags": _SPACE_DELIMITED_FIELD_PATTERN.findall(tag_line),
        }
        if record["tokens"] or record["tags"]:
            yield word_line_number or tag_line_number, record


def detect_sentence_table(
    file: TextFile, head_lines: Sequence[str], options: CorpusOptions
) -> RecordStream | None:
    """Detect a table with a column of sentences and a column of their tags."""
    for delimiter in CSV_DELIMITERS:
        has_list_literals = any(
            re.search(rf"""(?:^|{delimiter})"?\[['"\d]""", line) for line in head_lines[:9]
        )
        rows: list[list[str]] = []
        with suppress(FileError):
            rows += (
                cells for _, cells in _parse_rows(file, head_lines, delimiter, has_list_literals)
            )
        # Title rows and a header may precede the first sentence.
        first_data_row_index = next(
            (row_index for row_index, cells in enumerate(rows[:10]) if _has_tag_list_cell(cells)), 1
        )
        cells_above_data = chain.from_iterable(rows[:first_data_row_index])
        if any(
            looks_like_tag(str(item))
            for cell in cells_above_data
            for item in parse_cell_items(cell)
        ):
            first_data_row_index = 0
        has_header = (
            0 < first_data_row_index <= len(rows) and len(rows[first_data_row_index - 1]) > 1
        )
        header = rows[first_data_row_index - 1] if has_header else []
        if list_column_indices := _find_per_word_columns(
            header, rows[first_data_row_index:], options
        ):
            return partial(
                _read_sentence_table,
                file,
                delimiter,
                has_list_literals,
                header,
                first_data_row_index,
                list_column_indices,
            )
    return None


def detect_span_table(file: TextFile, head_lines: Sequence[str]) -> RecordStream | None:
    """Detect a table with a header, a column of texts and a column of JSON or Python span lists."""
    if not any(map(_SPAN_CELL_START_PATTERN.search, head_lines)):
        return None
    for delimiter in CSV_DELIMITERS:
        rows = parse_csv_sample(
            (f"{line}\n" for line in head_lines), delimiter, skipinitialspace=True
        )
        span_rows = (
            row
            for row in rows
            if any(detect_span_fields(parse_list_literal(cell_text)) for cell_text in row)
        )
        if len(first_span_row := next(span_rows, None) or _find_empty_span_row(rows)) < 2:
            continue
        header = next(
            row
            for row in rows
            if (len(row) == len(first_span_row) and not _is_title_row(row)) or row is first_span_row
        )
        if header is not first_span_row:
            list_column_indices = [
                column_index
                for column_index, cell in enumerate(first_span_row)
                if parse_list_literal(cell) is not None
            ]
            has_space_after_delimiter = any(
                f"{delimiter} ".join(header) == line for line in head_lines
            )
            return partial(
                _read_span_table,
                file,
                delimiter,
                has_space_after_delimiter,
                header,
                list_column_indices,
            )
    return None


def _find_empty_span_row(rows: Sequence[list[str]]) -> list[str]:
    """Return a row with `[]` in a span column that is empty throughout, or else an empty list."""
    header, *data_rows = list(dropwhile(_is_title_row, rows)) or [[]]
    span_column_index = find_column_by_name(header, list(map(normalize_column_name, SPAN_KEYS)))
    if span_column_index is None or find_column_by_name(header, TEXT_KEYS) is None:
        return []
    span_rows = [
        row for row in data_rows if len(row) == len(header) and row[span_column_index].strip()
    ]
    are_all_span_lists_empty = span_rows and all(
        parse_list_literal(row[span_column_index]) == [] for row in span_rows
    )
    return span_rows[0] if are_all_span_lists_empty else []


def is_header_only(lines: Sequence[str], options: CorpusOptions) -> bool:
    """Whether `lines` are a span table's header without rows, which resembles a one-word corpus."""
    known_column_names = [*TEXT_KEYS, *SPAN_KEYS, options.text_column, *as_list(options.tag_column)]
    known_column_names = [
        normalize_column_name(name) for name in known_column_names if isinstance(name, str)
    ]
    for delimiter in CSV_DELIMITERS:
        rows = [
            row for row in parse_csv_sample(lines, delimiter, skipinitialspace=True) if any(row)
        ]
        header, *data_rows = list(dropwhile(_is_title_row, rows)) or [[]]
        unknown_header_cells = [
            cell for cell in header if normalize_column_name(cell) not in known_column_names
        ]
        known_name_count = len(header) - len(unknown_header_cells)
        has_tag_like_cell = any(
            cell.isupper() or looks_like_tag(cell) for cell in unknown_header_cells
        )
        if not data_rows and (
            known_name_count > 1 or (known_name_count and len(rows) == 1 and not has_tag_like_cell)
        ):
            return True
    return False


def _is_title_row(cells: Sequence[str]) -> bool:
    return sum(map(bool, cells)) < 2


def _read_span_table(
    file: TextFile,
    delimiter: str,
    has_space_after_delimiter: bool,
    header: list[str],
    list_column_indices: list[int],
    on_error: ErrorHandler,
) -> Iterator[tuple[int, Record]]:
    # Offsets count the line endings and the spaces within a cell, so neither is normalized,
    # unless the header too has a space after each delimiter.
    rows = file.parse_csv_rows(
        file.read_length_checked_lines(), delimiter, skipinitialspace=has_space_after_delimiter
    )
    is_below_header = False
    for line_number, cells in rows:
        if [cell.lstrip(" ") for cell in cells] == header:
            is_below_header = True
        elif not is_below_header or not any(map(str.strip, cells)):
            continue
        elif len(cells) != len(header):
            reason = f"expected {len(header)} cells, found {len(cells)}; correct the row"
            on_error(file.make_error(line_number, reason))
        else:
            cell_values: list[object] = [cell or None for cell in cells]
            for index in list_column_indices:
                if (parsed_list := parse_list_literal(cells[index])) is not None:
                    cell_values[index] = parsed_list
            yield line_number, dict(zip(map(str.strip, header), cell_values, strict=True))


def _has_tag_list_cell(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and any(
        items and _are_all_tags(items) for items in map(parse_cell_items, cells)
    )


def _are_all_tags(items: Sequence[str | int]) -> bool:
    return all(looks_like_tag(str(item)) for item in items)


def _find_per_word_columns(
    header: Sequence[str], rows: Sequence[list[str]], options: CorpusOptions
) -> list[int]:
    """Return the indices of the columns with one item per word, if one of them has tags."""
    column_count = len(header or (rows[0] if rows else ()))
    parsed_rows = [
        list(map(parse_cell_items, cells)) for cells in rows if len(cells) == column_count
    ]
    named_tag_columns = [find_column_by_name(header, TAG_COLUMN_NAMES + POS_COLUMN_NAMES)]
    named_tag_columns += [index for index, name in enumerate(header) if name == options.tag_column]
    for column_index in range(column_count if column_count > 1 else 0):
        multiword_rows = [row for row in parsed_rows if len(row[column_index]) > 1]
        if 3 * len(multiword_rows) < len(rows) or not multiword_rows:
            continue
        tagged_row_count = sum(_are_all_tags(row[column_index]) for row in multiword_rows)
        equal_length_columns = [
            other_index
            for other_index in range(column_count)
            if 2 * sum(len(row[other_index]) == len(row[column_index]) for row in multiword_rows)
            >= len(multiword_rows)
        ]
        # `New York` beside `B-Job Title` is one word and its tag.
        has_no_tag_prefix = not any(str(row[column_index][0])[1:2] == "-" for row in multiword_rows)
        is_named_tag_column = (
            column_index in named_tag_columns
            and has_no_tag_prefix
            and 3 * len(multiword_rows) >= 2 * len(rows)
        )
        if len(equal_length_columns) > 1 and (
            2 * tagged_row_count >= len(multiword_rows) or is_named_tag_column
        ):
            return equal_length_columns
    return []


def _read_sentence_table(
    file: TextFile,
    delimiter: str,
    has_list_literals: bool,
    header: Sequence[str],
    first_data_row_index: int,
    list_column_indices: Sequence[int],
    on_error: ErrorHandler,
) -> Iterator[tuple[int, Record]]:
    key_by_column_index = {
        index: header[index] if header else str(index) for index in list_column_indices
    }
    document_column_index = find_column_by_name(header, DOCUMENT_COLUMN_NAMES)
    rows = _parse_rows(file, (line for _, line in file.read_lines()), delimiter, has_list_literals)
    for line_number, cells in islice(rows, first_data_row_index, None):
        if cells == header:
            continue
        if len(cells) <= max(*list_column_indices, document_column_index or 0):
            reason = f"{quote_excerpt(delimiter.join(cells))} lacks its words or its tags; add them"
            on_error(file.make_error(line_number, reason))
            continue
        record: dict[str, object] = {
            key: parse_cell_items(cells[index]) for index, key in key_by_column_index.items()
        }
        if document_column_index is not None:
            record["document_id"] = cells[document_column_index]
        yield line_number, record


def _parse_rows(
    file: TextFile, lines: Iterable[str], delimiter: str, has_list_literals: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each non-empty row."""
    rows: Iterator[tuple[int, list[str]]]
    if delimiter == "\t" and not has_list_literals:
        rows = enumerate(map(_split_tsv_line, lines), 1)
    else:
        csv_rows = file.parse_csv_rows((f"{line}\n" for line in lines), delimiter)
        rows = ((line_number, list(map(str.strip, cells))) for line_number, cells in csv_rows)
    return ((line_number, cells) for line_number, cells in rows if any(cells))


def _split_tsv_line(line: str) -> list[str]:
    """A quote is a word here, unless the writer doubled it or quoted every cell."""
    cells = line.split("\t")
    is_fully_quoted = all(map(QUOTED_CELL_PATTERN.fullmatch, cells))
    return [
        _unquote_cell(cell) if is_fully_quoted or '""' in cell else cell.strip() for cell in cells
    ]


def _unquote_cell(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if QUOTED_CELL_PATTERN.fullmatch(cell) else cell


def parse_cell_items(cell: str) -> list[str | int]:
    """Parse space-separated words, or a list as JSON, Python or NumPy prints it."""
    if cell.startswith("[") and _LIST_LITERAL_PATTERN.fullmatch(cell):
        with suppress(ValueError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(_LIST_ITEM_PATTERN, cell)]
    comma_separated_items: list[Any] = re.split(", ?", cell)
    if len(comma_separated_items) > 1 and all(
        " " not in possible_tag and looks_like_tag(possible_tag)
        for possible_tag in comma_separated_items
    ):
        return comma_separated_items
    return re.findall(r"[^ \t\n]+", cell)
