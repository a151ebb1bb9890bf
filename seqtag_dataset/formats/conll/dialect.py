"""The syntax of a CoNLL-style file: separator, header, quoting and comments."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Container, Sequence
from functools import cached_property

from ...core.options import CorpusOptions
from ...core.schemes import looks_like_tag
from ...errors import DataError, SeqTagError, pluralize, quote_excerpt
from ...files.text_file import TextFile
from ..column_roles import (
    CONLLU_COLUMNS,
    ColumnRoles,
    contains_tag,
    has_word_and_tag_column_names,
    is_header_row,
)
from ..column_statistics import ColumnStatistics

QUOTED_CELL_PATTERN = re.compile(r'"(?:[^"]|"")*"')
# Excel quotes commas even between tabs. Padding and a leading byte order mark would be dropped.
_NEEDS_QUOTES_PATTERN = re.compile(r'[",;]|^[ \ufeff]| $')
_NUMBER_PATTERN = re.compile(r"[-+]?[\d.]+")


def needs_quotes(text: str) -> bool:
    return _NEEDS_QUOTES_PATTERN.search(text) is not None


def has_csv_quoting(file: TextFile) -> bool:
    """Whether the quotes of a tab-separated file are CSV quoting, not part of its words.

    A CSV writer quotes all cells of a column or only those that need it, and doubles inner quotes.
    """
    unnecessarily_quoted_columns = set()
    for _, text_block in file.read_blocks():
        for line in set(text_block.split("\n")) if '"' in text_block else ():
            if '"' not in line or (line[0] == "#" and "\t" not in line):
                continue
            for column_index, cell in enumerate(line.split("\t")):
                if '"' not in cell:
                    continue
                if not QUOTED_CELL_PATTERN.fullmatch(cell := cell.strip(" ")):
                    return False
                if column_index not in unnecessarily_quoted_columns and not needs_quotes(
                    cell[1:-1]
                ):
                    unnecessarily_quoted_columns.add(column_index)
    return not any(
        _column_has_unquoted_cell(file, column_index)
        for column_index in unnecessarily_quoted_columns
    )


def _column_has_unquoted_cell(file: TextFile, column_index: int) -> bool:
    unquoted_cell_pattern = re.compile(
        rf'\n(?:[^\t\n]*\t){{{column_index}}} *([^ "\t\n][^\t\n]*).*'
    )
    for _, text_block in file.read_blocks():
        for match in unquoted_cell_pattern.finditer(f"\n{text_block}"):
            line = match[0][1:]
            cells = [cell for cell in line.split("\t") if cell]
            is_row = len(cells) > 1 and not line.startswith(("# ", "-DOCSTART-"))
            # `csv.QUOTE_NONNUMERIC` leaves numbers unquoted.
            is_non_numeric = not ('"' in line and _NUMBER_PATTERN.fullmatch(match[1]))
            if is_row and is_non_numeric and not has_word_and_tag_column_names(cells):
                return True
    return False


SEPARATOR_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", " ": "space"}
DOCSTART_PATTERN = re.compile(r'(?:^|[ \t,;"])-DOCSTART-(?:$|[ \t,;"])')
_GLOBAL_COLUMNS_PATTERN = re.compile(r"#\s*global\.columns\s*=(.*)")
_RANGE_OR_EMPTY_NODE_ID_PATTERN = re.compile(r"\d+[-.]\d+")
_MAX_TITLE_ROWS = 10

NumberedLine = tuple[int, str]


class ConllDialect:
    """The separator, column count and header, detected from a file's first lines."""

    def __init__(
        self, file: TextFile, head_lines: Sequence[NumberedLine], options: CorpusOptions
    ) -> None:
        self._file = file
        self._entity_types = options.labels or ()
        self.column_names: list[str] = []
        self.header_cells: list[str] = []
        self.first_data_line_number = 1
        """The number of the first line after any title and header."""
        self.preamble_line_counts: Counter[str] = Counter()
        """The number of title, comment and header lines before the first data line."""
        head_lines = [
            (line_number, line)
            for line_number, line in head_lines
            if line.strip(" \t") and not DOCSTART_PATTERN.search(line)
        ]
        if head_lines and re.fullmatch(r"sep=.", head_lines[0][1]):
            self.first_data_line_number = head_lines.pop(0)[0] + 1
            self.preamble_line_counts["header"] += 1
        data_lines = [line for _, line in head_lines if line[0] != "#"] or [
            line for _, line in head_lines
        ]
        self.separator = max(
            SEPARATOR_NAMES, key=lambda separator: _score_separator(separator, data_lines[:200])
        )
        declared_column_name_lists = [
            match[1].split()
            for _, line in head_lines
            if (match := _GLOBAL_COLUMNS_PATTERN.fullmatch(line))
        ]
        tab_separated_rows = [line.split("\t") for line in data_lines[:200]]
        self._is_conllu_file = bool(declared_column_name_lists) or (
            _are_conllu_rows(tab_separated_rows)
            and not is_header_row(tab_separated_rows[0], [], CorpusOptions())
        )
        rows = [
            (line_number, cells)
            for line_number, line in head_lines
            if any(cells := self._try_split_line(line))
        ]
        if not (
            self._is_conllu_file
            and (declared_column_name_lists or tab_separated_rows[0][0][:1].isdigit())
        ):
            self._detect_header(rows, options)
        if self.header_cells:
            rows_above_header = [
                cells
                for line_number, cells in rows
                if line_number < self.first_data_line_number - 1
            ]
            self.preamble_line_counts.update(
                "comment" if cells[0][:1] == "#" else "title" for cells in rows_above_header
            )
            self.preamble_line_counts["header"] += 1
        rows = [
            (line_number, cells)
            for line_number, cells in rows
            if line_number >= self.first_data_line_number
        ]
        data_rows = [cells for _, cells in rows if not cells[0].startswith("#")]
        self._detect_column_count(data_rows or [cells for _, cells in rows])
        if declared_column_name_lists:
            self.column_names, self.column_count = (
                declared_column_name_lists[-1],
                len(declared_column_name_lists[-1]),
            )
        if (
            not self.column_names
            and self.column_count >= len(CONLLU_COLUMNS)
            and _are_conllu_rows(data_rows)
        ):
            self.column_names = [
                *CONLLU_COLUMNS,
                *map(str, range(len(CONLLU_COLUMNS), self.column_count)),
            ]
        self.id_column_index = (
            self.column_names.index("ID")
            if "ID" in self.column_names and not self.header_cells
            else None
        )

    @cached_property
    def uses_csv_quoting(self) -> bool:
        """Whether cells use CSV quoting. Lazy, because it scans the whole file."""
        if self.separator != "\t":
            return self.separator != " "
        return not self._is_conllu_file and has_csv_quoting(self._file)

    def is_range_or_empty_node(self, cells: Sequence[str]) -> bool:
        """Whether this is a CoNLL-U range (`1-2`) or empty node (`8.1`)."""
        id_column_index = self.id_column_index
        return id_column_index is not None and any(
            map(
                _RANGE_OR_EMPTY_NODE_ID_PATTERN.fullmatch,
                cells[id_column_index : id_column_index + 1],
            )
        )

    def split_line(self, line: str) -> list[str]:
        if self.separator in ",;":
            return _split_csv(line, self.separator)
        if "\t" not in line.strip(" \t") and self.separator == " ":
            return _split_on_whitespace(line)
        cells = [cell.strip(" ") or cell for cell in line.split("\t")]
        if '"' in line and self.uses_csv_quoting:
            return [
                cell[1:-1].replace('""', '"') if QUOTED_CELL_PATTERN.fullmatch(cell) else cell
                for cell in cells
            ]
        return cells

    def split_lines_in_bulk(self, text: str, row_count: int) -> list[str] | None:
        """Split consecutive lines into one flat list of cells, with an LF item between rows.

        Returns `None` if the result could differ from `split_line` and `fit_to_column_count`.
        """
        separator, row_stride = self.separator, self.column_count + 1
        if "-DOCSTART-" in text or (separator != "\t" and "\t" in text):
            return None
        if separator == " " and "#" in text and " = " in text:
            return None
        flattened_text = text.replace("\n", f"{separator}\n{separator}")
        if separator != " " and " " in text:
            padded_text = f"{separator}{flattened_text}{separator}"
            if f" {separator}" in padded_text or f"{separator} " in padded_text:
                return None
        if '"' in text and self.uses_csv_quoting:
            try:
                tab_separated_lines = [
                    "\t".join(self.split_line(line))
                    if '"' in line
                    else line.replace(separator, "\t")
                    for line in text.split("\n")
                ]
            except SeqTagError:
                return None
            flat_cells = "\t\n\t".join(tab_separated_lines).split("\t")
        else:
            flat_cells = flattened_text.split(separator)
        if (
            len(flat_cells) != row_count * row_stride - 1
            or flat_cells[self.column_count :: row_stride].count("\n") != row_count - 1
        ):
            return None
        if (separator == " " or self._has_tab_padding) and not all(flat_cells):
            return None
        if (
            self.id_column_index is not None
            and not "".join(flat_cells[self.id_column_index :: row_stride]).isdigit()
        ):
            return None
        return flat_cells

    def format_column_count_error(self, line: str, cells: list[str]) -> str:
        field_count_text = pluralize(len(cells), "field")
        reason = (
            f"{quote_excerpt(line)} has {field_count_text} where other lines have "
            f"{self.column_count}"
        )
        if len(cells) < self.column_count:
            return f"{reason}; add the missing word or tag"
        if self.separator == " ":
            return f"{reason}; if a word or tag contains a space, separate the columns with tabs"
        return f"{reason}; remove the extra ones, or quote a cell that contains the separator"

    def fit_to_column_count(self, line: str, cells: list[str]) -> list[str] | None:
        """Pad, trim or regroup `cells` to `column_count`, or return `None` if ambiguous."""
        column_count = self.column_count
        if len(cells) == column_count and cells[-1].strip(" ") and not self._has_tab_padding:
            return cells
        nonempty_cells = [cell for cell in cells if cell.strip(" ")]
        if len(nonempty_cells) == column_count and self.separator in " \t":
            return nonempty_cells
        if self.separator == " " or (self.separator == "\t" and len(nonempty_cells) == 1):
            whitespace_split_cells = _split_on_whitespace(line)
            if len(whitespace_split_cells) == column_count and looks_like_tag(
                whitespace_split_cells[-1]
            ):
                return whitespace_split_cells
            if self.separator == " " and len(whitespace_split_cells) > column_count > 1:
                multiword_tag = " ".join(whitespace_split_cells[column_count - 1 :])
                # Label Studio's filler column proves that the extra fields are not the word's.
                if looks_like_tag(whitespace_split_cells[column_count - 1]) and (
                    whitespace_split_cells[1] == "-X-" or multiword_tag[2:] in self._entity_types
                ):
                    return [*whitespace_split_cells[: column_count - 1], multiword_tag]
        if self.separator == " " or any(cell.strip(" ") for cell in cells[column_count:]):
            return None
        if len(cells) < column_count and not self.header_cells:
            return None
        return (cells + [""] * column_count)[:column_count]

    def _try_split_line(self, line: str) -> list[str]:
        try:
            return [cell.strip(" ") for cell in self.split_line(line)]
        except SeqTagError:
            # The parser reports the error later, with its line number.
            return []

    def _detect_header(self, rows: Sequence[tuple[int, list[str]]], options: CorpusOptions) -> None:
        for index, (line_number, cells) in enumerate(rows[:_MAX_TITLE_ROWS]):
            if contains_tag(cells):
                return
            rows_below = [
                row for _, row in rows[index + 1 : index + 21] if not row[0].startswith("#")
            ]
            if cells[0].startswith("#") and not (
                self.separator != " " and rows_below and len(rows_below[0]) == len(cells)
            ):
                continue
            if self.separator == " " and rows_below and len(rows_below[0]) != len(cells):
                continue
            if is_header_row(cells, rows_below, options):
                self.column_names = self.header_cells = cells
                self.first_data_line_number = line_number + 1
                return

    def _detect_column_count(self, rows: Sequence[list[str]]) -> None:
        self._has_tab_padding = False
        """Whether repeated tabs align the columns, so that empty cells are padding."""
        if self.header_cells:
            self.column_count = len(self.header_cells)
            return
        if len(cell_counts := {len(cells) for cells in rows}) <= 1:
            self.column_count = max(cell_counts, default=1)
            return
        tagged_rows = [
            cells for cells in map(_strip_trailing_empty_cells, rows) if looks_like_tag(cells[-1])
        ]
        sample_rows = (
            tagged_rows
            if 4 * len(tagged_rows) >= len(rows)
            else list(map(_strip_trailing_empty_cells, rows))
        )
        [(self.column_count, modal_row_count)] = Counter(map(len, sample_rows)).most_common(1)
        row_count_by_nonempty_width = Counter(len(cells) - cells.count("") for cells in sample_rows)
        [(modal_nonempty_width, modal_nonempty_row_count)] = (
            row_count_by_nonempty_width.most_common(1)
        )
        if modal_nonempty_row_count > modal_row_count and self.separator == "\t":
            self.column_count, self._has_tab_padding = modal_nonempty_width, True


def _score_separator(separator: str, lines: Sequence[str]) -> tuple[bool, bool, bool, bool]:
    """Return a sort key. Ties go to the first in `SEPARATOR_NAMES`, so tabs precede spaces."""
    rows = [[cell.strip(' "') for cell in line.strip(" ").split(separator)] for line in lines]
    rows = [cells for cells in rows if any(cells)]
    multi_cell_rows = [cells for cells in rows if len(cells) > 1]
    splits_most_rows = 2 * len(multi_cell_rows) >= len(rows) > 0
    most_rows_have_tags = 2 * sum(contains_tag(cells) for cells in multi_cell_rows) >= len(rows) > 0
    return (
        most_rows_have_tags and separator == "\t",
        most_rows_have_tags,
        splits_most_rows,
        not splits_most_rows and separator == " ",
    )


def _split_on_whitespace(line: str) -> list[str]:
    return [cell for cell in line.replace("\t", " ").split(" ") if cell]


def _split_csv(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return [cell.strip(" \t") for cell in line.split(separator)]
    try:
        csv_reader = csv.reader(
            [line.rstrip(" ")], delimiter=separator, skipinitialspace=True, strict=True
        )
        return [cell.strip(" \t") for cell in next(csv_reader)]
    except csv.Error as error:
        raise DataError(
            f'a quoted cell is malformed or spans several lines ({error}); write a quote as """"'
        ) from None


def _strip_trailing_empty_cells(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]


def _are_conllu_rows(rows: Sequence[list[str]]) -> bool:
    conllu_row_count = sum(
        len(cells) >= len(CONLLU_COLUMNS)
        and cells[0].isdigit()
        and (cells[6].isdigit() or cells[6] == "_")
        for cells in rows
    )
    return 2 * conllu_row_count > len(rows)


COMMENT_HINT = "write a comment as '# note = ...'"
_METADATA_COMMENT_PATTERN = re.compile(r"(?:# ?[\w.-]+(?: \w+)? =|#(?:begin|end) document)[^\t]*")
# Matches a hashtag, but neither `#id=4` nor a `####` separator line.
_HASHTAG_PATTERN = re.compile(r"#(?![\w.-]+[=:])(?:#*[^\s#]\S*)?")


class CommentDetector:
    """Distinguishes comments from rows whose word starts with `#`.

    Any other line is parsed as a row, so that a missing or misspelled tag is reported.
    """

    def __init__(
        self,
        dialect: ConllDialect,
        column_roles: ColumnRoles,
        head_lines: Sequence[NumberedLine],
        column_statistics: Sequence[ColumnStatistics],
        compute_file_statistics: Callable[[], Sequence[ColumnStatistics]],
    ) -> None:
        self._dialect, self._column_roles, self._compute_file_statistics = (
            dialect,
            column_roles,
            compute_file_statistics,
        )
        # Even when tags are ignored, the last column distinguishes rows from comments.
        self._tag_column_index = (
            len(column_statistics) - 1
            if column_roles.tag_column_index is None
            else column_roles.tag_column_index
        )
        self._tag_statistics = column_statistics[self._tag_column_index]
        self._has_free_text_comments = any(re.match(r"# \S+ \S", line) for _, line in head_lines)

    def is_comment(self, line: str, follows_word_row: bool, parsed_tags: Container[str]) -> bool:
        dialect = self._dialect
        if dialect.separator in " \t" and _METADATA_COMMENT_PATTERN.fullmatch(line):
            return True
        try:
            raw_cells = dialect.split_line(line)
        except SeqTagError:
            return line[0] == "#"
        first_cell, cells = raw_cells[0], dialect.fit_to_column_count(line, raw_cells)
        if not first_cell.startswith("#"):
            return False
        if dialect.column_names[:1] == ["ID"] and not dialect.header_cells:
            return True
        tag = cells[self._tag_column_index].strip(" ") if cells and dialect.column_count > 1 else ""
        if self._tag_statistics.is_plausible_tag(tag) or tag in parsed_tags:
            return False
        is_hashtag = _HASHTAG_PATTERN.fullmatch(first_cell) is not None
        if self._column_roles.word_column_index != 0:
            return not (tag and is_hashtag and first_cell != "#" and dialect.separator != " ")
        if dialect.column_count == 1:
            return cells is None or " " in first_cell
        if not tag:
            return not (is_hashtag and self._is_malformed_row(raw_cells, follows_word_row))
        if " " in first_cell:
            return first_cell.startswith("# ") and not self._is_unprefixed_tag_in_file(tag)
        if first_cell == "#" and dialect.separator == " " and not follows_word_row:
            return self._is_row_shaped_comment(line, tag)
        return not (is_hashtag or follows_word_row or dialect.separator != " ")

    def _is_malformed_row(self, raw_cells: list[str], follows_word_row: bool) -> bool:
        """Whether a `#word` line with the wrong column count or no tag is a row."""
        if raw_cells == ["#"]:
            return follows_word_row or not self._has_free_text_comments
        if raw_cells[0] == "#" and self._dialect.separator == " ":
            data_row_indicators = (
                follows_word_row,
                looks_like_tag(raw_cells[-1]),
                len(raw_cells) < self._dialect.column_count,
            )
            return sum(data_row_indicators) > 1
        has_no_extra_cells = len(raw_cells) <= self._dialect.column_count or not any(raw_cells[1:])
        return follows_word_row or has_no_extra_cells or contains_tag(raw_cells)

    def _is_row_shaped_comment(self, line: str, tag: str) -> bool:
        """Whether a line such as `# S1` before a sentence is a comment, not the word `#`."""
        tag_statistics = self._tag_statistics
        is_entity_type = any(
            known_tag[2:].casefold() == tag.casefold() for known_tag in tag_statistics.value_counts
        )
        if (
            tag != tag.upper()
            and not is_entity_type
            and (tag_statistics.tag_syntax.affix_position or not tag_statistics.has_lower_case)
        ):
            return True
        if tag == "#" or self._is_unprefixed_tag_in_file(tag):
            return False
        if any(map(str.isdigit, tag)) or tag in ("newdoc", "newpar"):
            return True
        if self._column_roles.tag_column_index is None:
            return False
        raise DataError(
            f"{quote_excerpt(line)} may be a comment or the word '#', "
            "as no other word has that tag; "
            f"correct the tag, separate the columns with tabs, or {COMMENT_HINT}"
        )

    def _is_unprefixed_tag_in_file(self, text: str) -> bool:
        return not self._tag_statistics.tag_syntax.affix_position and text in self._tags_in_file

    @cached_property
    def _tags_in_file(self) -> Container[str]:
        return self._compute_file_statistics()[self._tag_column_index].value_counts
