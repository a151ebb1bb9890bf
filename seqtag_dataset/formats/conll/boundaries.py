"""Sentence and document boundaries, from blank lines, id columns and word numbers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, count
from operator import ne
from typing import Protocol

from ...core.labels import Tag, tags_to_spans
from ...core.sentence import Sentence
from ...errors import DataError, quote_excerpt
from ..column_roles import (
    DOCUMENT_COLUMN_NAMES,
    SENTENCE_COLUMN_NAMES,
    SENTENCE_SCOPE_COLUMN_NAMES,
    ColumnRoles,
    find_column_by_name,
)
from ..column_statistics import ColumnStatistics

_SENTENCE_ID_PATTERN = re.compile(r"(?i)(?:sent(?:ence)?[\W_]*\d+)?")
_SUCCESSOR_BY_NUMBER = {str(number): str(number + 1) for number in range(200)}


@dataclass(frozen=True)
class BoundaryColumns:
    """The indices of the columns that mark boundaries, or `None` where there is none."""

    sentence_id_column: int | None
    has_id_on_first_row_only: bool
    """Whether only the first row of a sentence has its id."""
    document_id_column: int | None
    word_number_column: int | None
    first_word_number: str
    """The number of a sentence's first word: `0` or `1`."""
    repeated_value_columns: tuple[int, ...]
    """Other columns whose value mostly repeats, such as a document name."""


def find_boundary_columns(
    columns: Sequence[ColumnStatistics], column_names: Sequence[str], roles: ColumnRoles
) -> BoundaryColumns:
    candidate_columns = [
        index
        for index, column in enumerate(columns)
        if index not in (roles.word_column_index, roles.tag_column_index)
        and not column.has_only_placeholders
    ]

    def find_candidate(expected_names: Sequence[str]) -> int | None:
        return find_column_by_name(
            [name if index in candidate_columns else "" for index, name in enumerate(column_names)],
            expected_names,
        )

    sentence_id_column = find_candidate(SENTENCE_COLUMN_NAMES)
    if sentence_id_column is None:
        prefixed_id_columns = (
            index
            for index in candidate_columns
            if all(map(_SENTENCE_ID_PATTERN.fullmatch, columns[index].value_counts))
        )
        sentence_id_column = next(prefixed_id_columns, None)
    document_id_column = find_candidate(
        DOCUMENT_COLUMN_NAMES + (() if sentence_id_column is None else SENTENCE_SCOPE_COLUMN_NAMES)
    )
    candidate_columns = [
        index
        for index in candidate_columns
        if index not in (sentence_id_column, document_id_column)
    ]
    word_number_candidates = [
        index
        for index in candidate_columns
        if index < roles.word_column_index or index == find_candidate(["id"])
    ]
    word_number_columns = [
        index for index in word_number_candidates if columns[index].is_word_number_column
    ]
    # Prefer the column with the most restarts: a row number increments but never restarts.
    word_number_column = max(
        word_number_columns,
        key=lambda index: (columns[index].counter_restart_count, index),
        default=None,
    )
    if sentence_id_column is None and not (
        word_number_columns and columns[word_number_column or 0].counter_restart_count
    ):
        _reject_unnamed_sentence_ids(
            columns, column_names, [] if "HEAD" in column_names else candidate_columns
        )
    return BoundaryColumns(
        sentence_id_column=sentence_id_column,
        has_id_on_first_row_only=sentence_id_column is not None
        and "" in columns[sentence_id_column].value_counts,
        document_id_column=document_id_column,
        word_number_column=word_number_column,
        first_word_number=""
        if word_number_column is None
        else columns[word_number_column].counter_start_value,
        repeated_value_columns=tuple(
            index for index in candidate_columns if columns[index].often_repeats_previous_value
        ),
    )


def _reject_unnamed_sentence_ids(
    columns: Sequence[ColumnStatistics],
    column_names: Sequence[str],
    candidate_columns: Sequence[int],
) -> None:
    for index in candidate_columns:
        column = columns[index]
        is_binary_column = column.value_counts.keys() == {"0", "1"} and (
            column_names or column.first_value == "1"
        )
        if column.may_be_sentence_ids and not is_binary_column:
            raise DataError(
                f"column {quote_excerpt(column_names[index]) if column_names else index} may "
                "number the sentences; "
                "if it does, name it 'sentence_id' in a header row, and if not, put an empty "
                "line after each sentence"
            )


class BoundaryDetector:
    """Tracks the id columns across calls. `report_error` takes a line number and a reason."""

    def __init__(
        self, boundary_columns: BoundaryColumns, report_error: Callable[[int, str], None]
    ) -> None:
        self._boundary_columns, self._report_error = boundary_columns, report_error
        self._last_id_by_column: dict[int, str] = {}
        self._id_column_indices = [
            column_index
            for column_index in (
                boundary_columns.sentence_id_column,
                boundary_columns.document_id_column,
            )
            if column_index is not None
        ]
        self._last_word_number = ""
        self._last_row: Sequence[str] = ()
        self._has_word_number_boundaries = False

    def find_boundaries(
        self,
        line_number: int,
        row_indices_after_blank: Sequence[int],
        flat_cells: Sequence[str],
        row_stride: int,
    ) -> dict[int, bool]:
        """Map the index of each row that starts a sentence to whether it starts a document.

        `flat_cells` is row-major, with `row_stride` items per row.
        """
        boundary_columns = self._boundary_columns
        sentence_start_rows = row_indices_after_blank
        if boundary_columns.sentence_id_column is not None:
            sentence_start_rows = [
                row_index
                for row_index in row_indices_after_blank
                if self._is_sentence_start(row_index, flat_cells, row_stride)
            ]
            self._last_row = flat_cells[(len(flat_cells) - 1) // row_stride * row_stride :]
        starts_document_by_row = dict.fromkeys(sentence_start_rows, False)
        if boundary_columns.word_number_column is not None:
            word_numbers = flat_cells[boundary_columns.word_number_column :: row_stride]
            starts_document_by_row.update(
                dict.fromkeys(
                    self._find_word_number_restarts(
                        line_number, word_numbers, row_indices_after_blank
                    ),
                    False,
                )
            )
        for column_index in self._id_column_indices:
            id_cells = flat_cells[column_index::row_stride]
            for row_index in compress(count(), map(ne, id_cells, [None, *id_cells])):
                if id_cells[row_index] and id_cells[row_index] != self._last_id_by_column.get(
                    column_index
                ):
                    starts_document_by_row[row_index] = (
                        column_index == boundary_columns.document_id_column
                    )
                    self._last_id_by_column[column_index] = id_cells[row_index]
        return starts_document_by_row

    def _is_sentence_start(
        self, row_index: int, flat_cells: Sequence[str], row_stride: int
    ) -> bool:
        """Whether a row after a blank line starts a sentence, even if its id is unchanged."""
        boundary_columns, current_row = (
            self._boundary_columns,
            flat_cells[row_index * row_stride : (row_index + 1) * row_stride],
        )
        previous_row = (
            flat_cells[(row_index - 1) * row_stride : row_index * row_stride]
            if row_index
            else self._last_row or current_row
        )
        if (
            boundary_columns.word_number_column is not None
            and current_row[boundary_columns.word_number_column]
            == boundary_columns.first_word_number
        ):
            return True
        lacks_sentence_id = not (
            boundary_columns.has_id_on_first_row_only
            or current_row[boundary_columns.sentence_id_column or 0]
        )
        return lacks_sentence_id or any(
            current_row[column_index] not in ("", previous_row[column_index])
            for column_index in boundary_columns.repeated_value_columns
        )

    def _find_word_number_restarts(
        self, line_number: int, word_numbers: Sequence[str], row_indices_after_blank: Sequence[int]
    ) -> list[int]:
        """Once a restart alone has ended a sentence, any other decrease is an error."""
        first_word_number, previous_word_number, self._last_word_number = (
            self._boundary_columns.first_word_number,
            self._last_word_number,
            word_numbers[-1],
        )
        if not self._has_word_number_boundaries:
            restart_count_after_blanks = [
                word_numbers[row_index] for row_index in row_indices_after_blank
            ].count(first_word_number)
            if word_numbers.count(first_word_number) == restart_count_after_blanks:
                return []
        restart_row_indices, after_blank_index_set = [], set(row_indices_after_blank)
        previous_word_numbers = [previous_word_number, *word_numbers]
        for row_index in compress(
            count(), map(ne, word_numbers, map(_SUCCESSOR_BY_NUMBER.get, previous_word_numbers))
        ):
            if row_index in after_blank_index_set:
                continue
            previous_word_number, word_number = (
                previous_word_numbers[row_index],
                word_numbers[row_index],
            )
            if word_number == first_word_number:
                restart_row_indices.append(row_index)
                self._has_word_number_boundaries = True
            elif self._has_word_number_boundaries and _is_non_increasing(
                previous_word_number, word_number
            ):
                self._report_error(
                    line_number
                    + row_index
                    + sum(
                        0 < row_after_blank <= row_index
                        for row_after_blank in row_indices_after_blank
                    ),
                    f"the word number {word_number} follows {previous_word_number}, "
                    "but elsewhere these "
                    "numbers alone end sentences; correct it, or remove the column and put an "
                    "empty line after each sentence",
                )
        return restart_row_indices


def _is_non_increasing(previous_value: str, value: str) -> bool:
    """Compare as strings, which is faster and avoids the digit limit of `int`."""
    return (
        (len(value), value) <= (len(previous_value), previous_value)
        and previous_value.isdecimal()
        and value.isdecimal()
    )


SentenceColumns = tuple[list[str], list[Tag | None], Sequence[int]]
"""Words, tags (empty for an unlabeled file) and line numbers."""


class RowSink(Protocol):
    """The methods of `SentenceAssembler` through which a parser passes on rows and boundaries."""

    follows_word_row: bool

    def add_rows(
        self,
        first_line_number: int,
        row_group_sizes: Sequence[int],
        words: list[str],
        tags: list[Tag | None],
        flat_cells: Sequence[str],
        row_stride: int,
    ) -> None: ...

    def add_blank_line(self) -> None: ...

    def end_sentence(self) -> None: ...

    def end_document(self) -> None: ...


class SentenceAssembler:
    """Groups rows into sentences and documents."""

    def __init__(self, boundary_detector: BoundaryDetector) -> None:
        self._boundary_detector = boundary_detector
        self._document_index, self._document_has_words = 0, False
        self._unfinished_sentence: SentenceColumns | None = None
        self._completed_sentences: list[Sentence] = []
        self.follows_word_row = False
        """Whether the last line, apart from comments, was a word's row."""

    def add_rows(
        self,
        first_line_number: int,
        row_group_sizes: Sequence[int],
        words: list[str],
        tags: list[Tag | None],
        flat_cells: Sequence[str],
        row_stride: int,
    ) -> None:
        """Append groups of `row_group_sizes` rows, which are one blank line apart in the file."""
        row_indices_after_blank = (
            list(accumulate(row_group_sizes[:-1])) if len(row_group_sizes) > 1 else []
        )
        if not self.follows_word_row:
            row_indices_after_blank.append(0)
        self._append_rows(
            first_line_number,
            row_indices_after_blank,
            words,
            tags,
            self._boundary_detector.find_boundaries(
                first_line_number, row_indices_after_blank, flat_cells, row_stride
            ),
        )
        self.follows_word_row = True

    def _append_rows(
        self,
        line_number: int,
        row_indices_after_blank: Sequence[int],
        words: list[str],
        tags: list[Tag | None],
        starts_document_by_row: dict[int, bool],
    ) -> None:
        start_row, after_blank_index_set = 0, set(row_indices_after_blank)
        for stop_row in sorted({*row_indices_after_blank, *starts_document_by_row, len(words)}):
            if stop_row > start_row:
                rows = (
                    words[start_row:stop_row],
                    tags[start_row:stop_row],
                    range(line_number + start_row, line_number + stop_row),
                )
                self._unfinished_sentence = (
                    rows
                    if self._unfinished_sentence is None
                    else _extend_sentence_columns(self._unfinished_sentence, *rows)
                )
                start_row, line_number = stop_row, line_number + (stop_row in after_blank_index_set)
            if starts_document_by_row.get(stop_row):
                self.end_document()
            elif stop_row in starts_document_by_row:
                self.end_sentence()

    def add_blank_line(self) -> None:
        """Record a blank line. The next row determines whether it ends the sentence."""
        self.follows_word_row = False

    def end_sentence(self) -> None:
        self.follows_word_row = False
        if self._unfinished_sentence is not None:
            words, tags, line_numbers = self._unfinished_sentence
            spans = tags_to_spans(tags) if tags else None
            self._completed_sentences.append(
                Sentence(
                    words,
                    spans,
                    document=self._document_index,
                    line_numbers=line_numbers,
                    original_tags=tags,
                )
            )
            self._unfinished_sentence, self._document_has_words = None, True

    def end_document(self) -> None:
        self.end_sentence()
        self._document_index += self._document_has_words
        self._document_has_words = False

    def pop_sentences(self) -> list[Sentence]:
        sentences, self._completed_sentences = self._completed_sentences, []
        return sentences


def _extend_sentence_columns(
    sentence_columns: SentenceColumns,
    words: list[str],
    tags: list[Tag | None],
    line_numbers: Sequence[int],
) -> SentenceColumns:
    merged_line_numbers = (
        sentence_columns[2] if isinstance(sentence_columns[2], list) else list(sentence_columns[2])
    )
    sentence_columns[0].extend(words)
    sentence_columns[1].extend(tags)
    merged_line_numbers.extend(line_numbers)
    return sentence_columns[0], sentence_columns[1], merged_line_numbers


class RowDiscardingAssembler(SentenceAssembler):
    """Discards the rows, for a validation pass that only collects errors and types."""

    def _append_rows(self, line_number: int, *rows: object) -> None:
        self._unfinished_sentence = self._unfinished_sentence or ([], [], [line_number])
