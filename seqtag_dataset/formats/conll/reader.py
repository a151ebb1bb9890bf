"""Parse a CoNLL-style file into sentences, with a bulk fast path and a per-line fallback."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import NoReturn

from ...core.labels import Tag
from ...core.options import CorpusOptions
from ...core.sentence import Sentence
from ...core.tag_parser import TagParser
from ...errors import DataError, SeqTagError, format_option, quote_excerpt
from ...files.text_file import TextFile
from ..base import ErrorHandler, Reader, make_no_sentences_error, raise_error
from ..column_roles import (
    CONLLU_COLUMNS,
    MISC_ENTITY_PREFILTER_PATTERN,
    POS_COLUMN_NAMES,
    contains_tag,
    find_column_by_name,
    reject_misc_entity_tags,
    select_column_roles,
)
from ..column_statistics import (
    LANGUAGE_PREFIX_PATTERN,
    MAX_DISTINCT_VALUES,
    ColumnStatistics,
    is_sample_conclusive,
)
from .boundaries import (
    BoundaryDetector,
    RowDiscardingAssembler,
    RowSink,
    SentenceAssembler,
    find_boundary_columns,
)
from .dialect import (
    COMMENT_HINT,
    DOCSTART_PATTERN,
    SEPARATOR_NAMES,
    CommentDetector,
    ConllDialect,
    NumberedLine,
)

_TAG_COLUMN_SAMPLE_LINE_COUNT = 500
_ID_RANGE_LINE_PATTERN = re.compile(r"\n(\d+[-.]\d+\t.*)\n")
_NEWDOC_COMMENT_PATTERN = re.compile(r"#\s*newdoc\b")


class ConllReader(Reader):
    """Reads a file with one word per line. A row group is the lines between two blank lines."""

    def __init__(
        self, file: TextFile, head_lines: Sequence[NumberedLine], options: CorpusOptions
    ) -> None:
        self.name, self._file = file.name, file
        self.dialect = dialect = ConllDialect(file, head_lines, options)
        column_statistics = _compute_column_statistics(dialect, head_lines)
        if (
            not (
                dialect.column_names == list(CONLLU_COLUMNS)
                or is_sample_conclusive(column_statistics)
            )
            or not column_statistics[0].value_counts
        ):
            column_statistics = _compute_whole_file_statistics(dialect, file)
        if not column_statistics[0].value_counts:
            self._raise_no_rows_error(head_lines)
        data_line_numbers = [
            line_number
            for line_number, line in head_lines
            if line_number >= dialect.first_data_line_number and line and line[0] != "#"
        ]
        first_row_line_number = min(data_line_numbers, default=1)
        try:
            self.column_roles = column_roles = select_column_roles(
                column_statistics, dialect.column_names, options
            )
            self.boundary_columns = find_boundary_columns(
                column_statistics, dialect.column_names, column_roles
            )
        except SeqTagError as error:
            raise file.make_error(first_row_line_number, str(error)) from None
        self.is_labeled = column_roles.tag_column_index is not None
        tag_counts = (
            Counter[str]()
            if column_roles.tag_column_index is None
            else column_statistics[column_roles.tag_column_index].value_counts
        )
        if column_roles.misc_tag_key:
            self._misc_tag_pattern = re.compile(
                rf"(?:^|\|){re.escape(column_roles.misc_tag_key)}=([^|]*)"
            )
            tag_counts = self._count_misc_tags()
        is_pos_column = (
            column_roles.tag_column_index is not None
            and find_column_by_name(dialect.column_names, POS_COLUMN_NAMES)
            == column_roles.tag_column_index
        )
        self.tag_parser = TagParser(tag_counts, options, is_pos_column)
        self._comment_detector = CommentDetector(
            dialect,
            column_roles,
            head_lines,
            column_statistics,
            partial(_compute_whole_file_statistics, dialect, file),
        )
        self._may_have_id_ranges = dialect.column_names[:1] == ["ID"]
        self.has_language_prefix = (
            not dialect.column_names
            and column_statistics[column_roles.word_column_index].has_language_prefix
        )
        if (
            column_roles.tag_column_index is not None
            and not dialect.column_names
            and _may_start_with_header(column_statistics[column_roles.tag_column_index])
        ):
            raise file.make_error(
                first_row_line_number,
                "this may be a header or a word; if a header, pass its names as "
                f"{format_option('token_column')} and {format_option('tag_column')}, "
                "and if a word, put a header such as 'word' and 'tag' above it",
            )

    def _raise_no_rows_error(self, head_lines: Sequence[NumberedLine]) -> NoReturn:
        dialect = self.dialect
        for line_number, line in head_lines:
            is_row = line.strip(' \t,;"') and line[0] != "#" and not DOCSTART_PATTERN.search(line)
            if is_row and line_number >= dialect.first_data_line_number:
                raise self._file.make_error(
                    line_number,
                    f"{quote_excerpt(line)} is not a row of {dialect.column_count} cells",
                )
        raise make_no_sentences_error(self)

    def describe_format(self) -> dict[str, object]:
        dialect, column_roles = self.dialect, self.column_roles

        def get_column_name(index: int | None) -> int | str | None:
            return (
                dialect.column_names[index] if dialect.column_names and index is not None else index
            )

        return {
            "format": f"{SEPARATOR_NAMES[dialect.separator]}-separated",
            "columns": dialect.column_count,
            "token_column": get_column_name(column_roles.word_column_index),
            "tag_column": column_roles.misc_tag_key
            or get_column_name(column_roles.tag_column_index),
        }

    def read_sentences(self, on_error: ErrorHandler = raise_error) -> Iterator[Sentence]:
        return self._parse_sentences(
            SentenceAssembler(self._create_boundary_detector(on_error)), on_error
        )

    def validate_file(self) -> bool:
        assembler = RowDiscardingAssembler(self._create_boundary_detector(raise_error))
        return sum(1 for _ in self._parse_sentences(assembler, raise_error)) > 0

    def _create_boundary_detector(self, on_error: ErrorHandler) -> BoundaryDetector:
        return BoundaryDetector(
            self.boundary_columns,
            lambda *line_and_reason: on_error(self._file.make_error(*line_and_reason)),
        )

    def read_data_blocks(self) -> Iterator[tuple[int, str]]:
        """Start a read: reset `skipped_counts`, and yield the blocks of lines below the header."""
        self.skipped_counts = self.dialect.preamble_line_counts.copy()
        first_data_line_number = self.dialect.first_data_line_number
        for line_number, text_block in self._file.read_blocks():
            if line_number < first_data_line_number:
                *preamble_lines, text_block = text_block.split(
                    "\n", first_data_line_number - line_number
                )
                if len(preamble_lines) < first_data_line_number - line_number:
                    continue
                line_number = first_data_line_number
            yield line_number, text_block

    def _parse_sentences(
        self, assembler: SentenceAssembler, on_error: ErrorHandler
    ) -> Iterator[Sentence]:
        separator = self.dialect.separator
        blank_line_pattern = re.compile(rf"\n[ \t{separator}]+(?=\n)")
        for line_number, text_block in self.read_data_blocks():
            if f"{separator}\n" in text_block or " \n" in text_block:
                text_block = blank_line_pattern.sub("\n", f"\n{text_block}\n")[1:-1]
            # Strip blank lines at the block's edges, which would disable the fast path.
            if text_block.startswith("\n"):
                assembler.add_blank_line()
                line_number, text_block = line_number + 1, text_block[1:]
            row_groups = text_block.removesuffix("\n").split("\n\n")
            if "\n\n# " in text_block or not self._try_parse_bulk(
                line_number, row_groups, assembler
            ):
                for group_index, row_group in enumerate(row_groups):
                    if group_index:
                        assembler.add_blank_line()
                    self._parse_row_group(line_number, row_group, assembler, on_error)
                    line_number += row_group.count("\n") + 2
            if text_block.endswith("\n"):
                assembler.add_blank_line()
            yield from assembler.pop_sentences()
        assembler.end_sentence()
        yield from assembler.pop_sentences()

    def _parse_row_group(
        self, line_number: int, row_group: str, assembler: SentenceAssembler, on_error: ErrorHandler
    ) -> None:
        line_start = 0
        # Parse leading comments line by line, so that the rest can use the fast path.
        while (
            row_group.startswith(("#", "\n"), line_start)
            and (line_end := row_group.find("\n", line_start)) >= 0
        ):
            self.parse_line(line_number, row_group[line_start:line_end], assembler, on_error)
            line_number, line_start = line_number + 1, line_end + 1
        for group_part in (
            _ID_RANGE_LINE_PATTERN.split(row_group[line_start:])
            if self._may_have_id_ranges
            else [row_group[line_start:]]
        ):
            if not self._try_parse_bulk(line_number, [group_part], assembler):
                for row_line_number, line in enumerate(group_part.split("\n"), line_number):
                    self.parse_line(row_line_number, line, assembler, on_error)
            line_number += group_part.count("\n") + 1

    def _try_parse_bulk(
        self, line_number: int, row_groups: list[str], assembler: SentenceAssembler
    ) -> bool:
        """The fast path: parse all row groups at once, with the same result as `parse_line`.

        Returns `False`, having added nothing, on a comment, a new tag or an irregular row.
        """
        column_roles, tag_by_string, header = (
            self.column_roles,
            self.tag_parser.parsed_tag_by_text,
            self.dialect.header_cells,
        )
        if column_roles.tag_column_index is None or (
            header and header[column_roles.tag_column_index] in tag_by_string
        ):
            return False
        row_group_sizes = [row_group.count("\n") + 1 for row_group in row_groups]
        flat_cells = self.dialect.split_lines_in_bulk("\n".join(row_groups), sum(row_group_sizes))
        if flat_cells is None:
            return False
        row_stride = self.dialect.column_count + 1
        words, tag_cells = (
            flat_cells[column_roles.word_column_index :: row_stride],
            flat_cells[column_roles.tag_column_index :: row_stride],
        )
        try:
            tags = list(
                map(
                    tag_by_string.__getitem__,
                    map(self._extract_misc_tag, tag_cells)
                    if column_roles.misc_tag_key
                    else tag_cells,
                )
            )
        except KeyError:
            return False
        if self.has_language_prefix:
            words = list(map(_strip_language_prefix, words))
        if not all(words):
            return False
        misc_column_index = column_roles.unread_misc_column_index
        if misc_column_index is not None and MISC_ENTITY_PREFILTER_PATTERN.search(
            "|".join(flat_cells[misc_column_index::row_stride])
        ):
            return False
        assembler.add_rows(line_number, row_group_sizes, words, tags, flat_cells, row_stride)
        return True

    def parse_line(
        self, line_number: int, line: str, assembler: RowSink, on_error: ErrorHandler
    ) -> None:
        try:
            if cells := self._split_row_or_record_boundary(line, assembler):
                word, optional_tag_list = self._parse_word_and_tags(line_number, line, cells)
        except SeqTagError as error:
            hint = (
                f", or {COMMENT_HINT}" if line[0] == "#" and COMMENT_HINT not in str(error) else ""
            )
            on_error(self._file.make_error(line_number, f"{error}{hint}"))
            return
        if not cells:
            return
        if self.column_roles.unread_misc_column_index is not None:
            try:
                reject_misc_entity_tags(cells[self.column_roles.unread_misc_column_index])
            except SeqTagError as error:
                # The error applies to the whole file, so raise it once instead of on every line.
                raise self._file.make_error(line_number, str(error)) from None
        assembler.add_rows(line_number, [1], [word], optional_tag_list, cells, len(cells))

    def _split_row_or_record_boundary(self, line: str, assembler: RowSink) -> list[str] | None:
        """Return a row's cells, or `None` after recording a boundary or a skipped line."""
        dialect, column_roles = self.dialect, self.column_roles
        if not line:
            assembler.add_blank_line()
            return None
        if line.startswith(("#", '"#')) and self._comment_detector.is_comment(
            line, assembler.follows_word_row, self.tag_parser.parsed_tag_by_text
        ):
            self.skipped_counts["comment"] += 1
            if _NEWDOC_COMMENT_PATTERN.match(line):
                assembler.end_document()
            return None
        if DOCSTART_PATTERN.search(line):
            assembler.end_document()
            return None
        raw_cells = dialect.split_line(line)
        if dialect.is_range_or_empty_node(raw_cells):
            self.skipped_counts["range"] += 1
        elif raw_cells == dialect.header_cells:
            self.skipped_counts["header"] += 1
            assembler.end_sentence()
        elif not "".join(raw_cells).strip(" "):
            assembler.add_blank_line()
        elif (cells := dialect.fit_to_column_count(line, raw_cells)) is None:
            raise DataError(dialect.format_column_count_error(line, raw_cells))
        elif column_roles.tag_column_index is None or (
            cells[column_roles.word_column_index] + cells[column_roles.tag_column_index]
        ).strip(" "):
            return cells
        else:
            # A spreadsheet's blank row may still fill other columns, such as the row number.
            self.skipped_counts["wordless row"] += 1
            assembler.add_blank_line()
        return None

    def _parse_word_and_tags(
        self, line_number: int, line: str, cells: Sequence[str]
    ) -> tuple[str, list[Tag | None]]:
        word, tag_column_index = (
            cells[self.column_roles.word_column_index],
            self.column_roles.tag_column_index,
        )
        if tag_column_index is not None and not cells[tag_column_index].strip(" "):
            raise DataError(f"{quote_excerpt(word)} has no tag; add one, or delete the line")
        optional_tag_list = (
            []
            if tag_column_index is None
            else [
                self.tag_parser.parse_tag(self.get_tag_string(cells[tag_column_index]), line_number)
            ]
        )
        if self.has_language_prefix:
            if not LANGUAGE_PREFIX_PATTERN.match(word):
                raise DataError(
                    f"{quote_excerpt(word)} lacks the language prefix of the preceding words; add "
                    "it, or add a header such as 'word' and 'tag' to keep the prefixes"
                )
            word = _strip_language_prefix(word)
        if not word and (self.dialect.separator != "\t" or any(optional_tag_list)):
            raise DataError(f"{quote_excerpt(line)} has no word; add it, or delete the line")
        return word, optional_tag_list

    def get_tag_string(self, cell: str) -> str:
        return self._extract_misc_tag(cell) if self.column_roles.misc_tag_key else cell

    def _extract_misc_tag(self, cell: str) -> str:
        match = self._misc_tag_pattern.search(cell)
        return match[1] if match else "O"

    def _count_misc_tags(self) -> Counter[str]:
        tag_counts = Counter({"O": 1})
        for _, line in self._file.read_lines():
            if line[:1] != "#" and (
                match := self._misc_tag_pattern.search(line.replace("\t", "|"))
            ):
                tag_counts[match[1]] += 1
                if tag_counts.total() > 1000:
                    break
        if tag_counts.total() == 1:
            option_text = format_option("tag_column", self.column_roles.misc_tag_key)
            raise self._file.make_error(
                None, f"{option_text} is neither a column nor a key of MISC"
            )
        return tag_counts


def has_tag_column(file: TextFile) -> bool:
    """Whether the first lines of `file` are rows of words and tags, as opposed to plain text."""
    head_lines = list(islice(file.read_lines(), _TAG_COLUMN_SAMPLE_LINE_COUNT))
    column_statistics = _compute_column_statistics(
        ConllDialect(file, head_lines, CorpusOptions()), head_lines
    )
    data_line_count = sum(line.strip()[:1] not in ("", "#") for _, line in head_lines)
    # In plain text, few lines have the same number of fields.
    if (
        len(column_statistics) < 2
        or 2 * column_statistics[0].value_counts.total() <= data_line_count
    ):
        return False
    # Without an `O`, a column of bare B/I/E/S prefixes may be the English word "I".
    return any(
        (column.has_entity_tags and contains_tag(column.value_counts))
        or column.has_only_outside_tags
        or (column.tag_syntax.is_part_of_speech and column.is_mostly_upper_case)
        for column in column_statistics
    )


def _compute_column_statistics(
    dialect: ConllDialect, lines: Iterable[NumberedLine]
) -> list[ColumnStatistics]:
    """Compute each column's statistics, skipping comments and malformed lines."""
    column_statistics = [ColumnStatistics() for _ in range(dialect.column_count)]
    group_rows: list[list[str]] = []
    for line_number, line in chain(lines, [(dialect.first_data_line_number, "")]):
        if line_number < dialect.first_data_line_number:
            continue
        try:
            raw_cells = dialect.split_line(line)
        except SeqTagError:
            continue
        if dialect.is_range_or_empty_node(raw_cells):
            continue
        is_boundary = not "".join(raw_cells).strip(" ") or DOCSTART_PATTERN.search(line)
        cells = None if is_boundary else dialect.fit_to_column_count(line, raw_cells)
        if cells and (cells[0][:1] != "#" or contains_tag(cells)):
            group_rows.append(cells)
        if group_rows and (is_boundary or len(group_rows) > MAX_DISTINCT_VALUES):
            for column, values in zip(
                column_statistics, zip(*group_rows, strict=True), strict=True
            ):
                column.add_values(values)
            group_rows = []
    return column_statistics


def _compute_whole_file_statistics(dialect: ConllDialect, file: TextFile) -> list[ColumnStatistics]:
    return _compute_column_statistics(dialect, file.read_lines())


def _strip_language_prefix(word: str) -> str:
    """Return the word without its language prefix, or an empty string if it has none."""
    prefix_match = LANGUAGE_PREFIX_PATTERN.match(word)
    return word[prefix_match.end() :] if prefix_match else ""


def _may_start_with_header(tag_statistics: ColumnStatistics) -> bool:
    """Whether only the first value of a column of unprefixed tags is not uppercase."""
    first_value = tag_statistics.first_value or ""
    other_values = [value for value in tag_statistics.value_counts if value != first_value]
    return (
        not tag_statistics.tag_syntax.affix_position
        and tag_statistics.value_counts[first_value] == 1
        and first_value != first_value.upper()
        and len(other_values) > 1
        and all(value == value.upper() for value in other_values)
    )
