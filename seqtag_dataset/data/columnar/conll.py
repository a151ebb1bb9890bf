"""Parsing a CoNLL-style file into sentence tables, with NumPy on its bytes.

A regular line is a row whose cells need no trimming or unquoting, and whose tag has occurred
before. Every other line that is not empty goes to `ConllReader.parse_line`, in file order.
"""

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.labels import Tag
from ...formats.base import raise_error
from ...formats.column_roles import MISC_ENTITY_PREFILTER_PATTERN
from ...formats.conll.reader import ConllReader
from .tables import IrregularInputError, build_sentence_table, cast_to_strings, join_text_blocks

_MIN_SAMPLE_LINE_COUNT = 1000


class _LineKind(IntEnum):
    """In order of precedence: of several boundaries between two rows, the greatest applies."""

    ROW = -1
    SKIPPED = 0
    SENTENCE_BOUNDARY = 1
    DOCUMENT_BOUNDARY = 2


def read_conll_tables(reader: ConllReader) -> Iterator[pa.Table]:
    """Yield a prefix of the file's sentences, and raise `IrregularInputError` unless it is all."""
    boundary_columns = reader.boundary_columns
    if (
        not reader.is_labeled
        or reader.has_language_prefix
        or boundary_columns.sentence_id_column is not None
        or boundary_columns.document_id_column is not None
    ):
        raise IrregularInputError
    parser, grouper = _BlockParser(reader), _SentenceGrouper()
    for line_number, block in join_text_blocks(reader.read_data_blocks()):
        rows = parser.parse_block(line_number, block)
        yield from grouper.add_rows(*rows, list(parser.index_by_tag))
    yield from grouper.flush_sentences(list(parser.index_by_tag))


class _Block:
    """LF-terminated lines, with the byte offsets of their cells."""

    def __init__(self, content: bytes, separator: str) -> None:
        self.content, self.bytes = content, np.frombuffer(content, np.uint8)
        self.is_delimiter = (self.bytes == ord("\n")) | (self.bytes == ord(separator))
        self.cell_ends = np.flatnonzero(self.is_delimiter)
        self.cell_starts = np.concatenate([[0], self.cell_ends[:-1] + 1])
        last_cell_indices = np.flatnonzero(self.bytes[self.cell_ends] == ord("\n"))
        self.first_cell_indices = np.concatenate([[0], last_cell_indices[:-1] + 1])
        self.cell_counts = last_cell_indices + 1 - self.first_cell_indices
        self.line_starts = self.cell_starts[self.first_cell_indices]
        self.line_ends = self.cell_ends[last_cell_indices]
        # A view of the bytes in which the cells alternate with their delimiters.
        offsets = np.empty(2 * len(self.cell_ends), np.int32)
        offsets[::2], offsets[1::2] = self.cell_starts, self.cell_ends
        self._cells_and_delimiters = pa.StringArray.from_buffers(
            len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(content)
        )

    def take_column(self, line_indices: np.ndarray, column_index: int) -> pa.Array:
        cell_indices = self.first_cell_indices[line_indices] + column_index
        return self._cells_and_delimiters.take(2 * cell_indices)

    def find_byte(self, character: str) -> np.ndarray:
        if character.encode() not in self.content:
            return np.empty(0, np.intp)
        return np.flatnonzero(self.bytes == ord(character))


class _LineRecorder:
    """A `RowSink` that keeps what `ConllReader.parse_line` finds in one line."""

    follows_word_row = False
    line_kind = _LineKind.SKIPPED
    word: str
    tag: Tag | None
    cells: Sequence[str]

    def add_rows(
        self,
        first_line_number: int,
        row_group_sizes: Sequence[int],
        words: list[str],
        tags: list[Tag | None],
        flat_cells: Sequence[str],
        row_stride: int,
    ) -> None:
        [self.word], [self.tag], self.cells = words, tags, flat_cells
        self.line_kind, self.follows_word_row = _LineKind.ROW, True

    def end_sentence(self) -> None:
        self.line_kind, self.follows_word_row = _LineKind.SENTENCE_BOUNDARY, False

    add_blank_line = end_sentence

    def end_document(self) -> None:
        self.line_kind, self.follows_word_row = _LineKind.DOCUMENT_BOUNDARY, False


class _BlockParser:
    def __init__(self, reader: ConllReader) -> None:
        self._reader, self._dialect, self._roles = reader, reader.dialect, reader.column_roles
        self._recorder = _LineRecorder()
        self._pending_boundary: int = _LineKind.DOCUMENT_BOUNDARY
        self.index_by_tag: dict[Tag | None, int] = {None: 0}

    def parse_block(
        self, line_number: int, content: bytes
    ) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """Return each row's word, its tag index, and the `_LineKind` of its preceding boundary."""
        reader, roles = self._reader, self._roles
        assert roles.tag_column_index is not None
        block = _Block(content, self._dialect.separator)
        is_regular = self._find_regular_lines(block)
        candidate_lines = np.flatnonzero(is_regular)
        tag_cells = block.take_column(candidate_lines, roles.tag_column_index).dictionary_encode()
        cell_indices, distinct_cells = (
            tag_cells.indices.to_numpy(),
            tag_cells.dictionary.to_pylist(),
        )
        tag_strings, new_tag_strings = list(map(reader.get_tag_string, distinct_cells)), set()
        header_cells = self._dialect.header_cells
        # The dictionary is in order of first occurrence.
        for cell_index, tag_string in enumerate(tag_strings):
            if header_cells and distinct_cells[cell_index] == header_cells[roles.tag_column_index]:
                is_regular[candidate_lines[cell_indices == cell_index]] = False
            elif not (
                tag_string in reader.tag_parser.parsed_tag_by_text or tag_string in new_tag_strings
            ):
                new_tag_strings.add(tag_string)
                is_regular[candidate_lines[(cell_indices == cell_index).argmax()]] = False

        line_kinds = np.where(
            is_regular, np.int8(_LineKind.ROW), np.int8(_LineKind.SENTENCE_BOUNDARY)
        )
        parsed_rows = self._parse_irregular_lines(line_number, block, is_regular, line_kinds)
        tag_index_by_cell_index = np.array(
            [
                self._get_tag_index(reader.tag_parser.parsed_tag_by_text.get(tag_string))
                for tag_string in tag_strings
            ],
            np.int32,
        )
        tag_index_by_line = np.zeros(len(line_kinds), np.int32)
        tag_index_by_line[candidate_lines] = tag_index_by_cell_index.take(cell_indices)
        regular_lines = row_lines = np.flatnonzero(is_regular)
        words = block.take_column(regular_lines, roles.word_column_index)
        if parsed_rows:
            parsed_lines, parsed_words, parsed_tags, _ = map(list, zip(*parsed_rows, strict=True))
            tag_index_by_line[parsed_lines] = list(map(self._get_tag_index, parsed_tags))
            row_lines = np.concatenate([regular_lines, parsed_lines])
            order = row_lines.argsort(kind="stable")
            row_lines = row_lines[order]
            words = pa.concat_arrays([words, pa.array(parsed_words, pa.string())]).take(order)

        boundaries = np.zeros(len(row_lines) + 1, np.int8)
        boundaries[0] = self._pending_boundary
        boundary_lines = np.flatnonzero(line_kinds > _LineKind.SKIPPED)
        np.maximum.at(
            boundaries, row_lines.searchsorted(boundary_lines), line_kinds[boundary_lines]
        )
        boundaries, self._pending_boundary = boundaries[:-1], boundaries[-1]
        if (number_column := reader.boundary_columns.word_number_column) is not None:
            # Word numbers that restart without a blank line need `BoundaryDetector`.
            first_number = reader.boundary_columns.first_word_number
            is_first_number = np.zeros(len(line_kinds), bool)
            number_cells = block.first_cell_indices[regular_lines] + number_column
            number_starts = block.cell_starts[number_cells]
            is_first_number[regular_lines] = (
                block.bytes[number_starts] == ord(first_number)
            ) & block.is_delimiter[number_starts + 1]
            for line_index, _, _, cells in parsed_rows:
                is_first_number[line_index] = cells[number_column] == first_number
            if (is_first_number[row_lines] & (boundaries == 0)).any():
                raise IrregularInputError
        return words, tag_index_by_line[row_lines], boundaries

    def _get_tag_index(self, tag: Tag | None) -> int:
        return self.index_by_tag.setdefault(tag, len(self.index_by_tag))

    def _find_regular_lines(self, block: _Block) -> np.ndarray:
        """Return a mask of the rows for which `parse_line` would only split at the separator."""
        dialect = self._dialect
        is_regular = (block.cell_counts == dialect.column_count) & (
            block.bytes[block.line_starts] != ord("#")
        )
        irregular_offsets = [
            block.cell_ends[block.cell_starts == block.cell_ends],
            np.array([match.start() for match in re.finditer(b"-DOCSTART-", block.content)], int),
        ]
        if dialect.separator != "\t":
            irregular_offsets.append(block.find_byte("\t"))
        if dialect.separator != " ":
            # For offset 0, index -1 is the block's final LF.
            spaces = block.find_byte(" ")
            irregular_offsets.append(
                spaces[block.is_delimiter[spaces - 1] | block.is_delimiter[spaces + 1]]
            )
        if b'"' in block.content and dialect.uses_csv_quoting:
            irregular_offsets.append(block.find_byte('"'))
        is_regular[block.line_ends.searchsorted(np.concatenate(irregular_offsets))] = False
        if dialect.id_column_index is not None:
            line_indices = np.flatnonzero(is_regular)
            is_word_id = pc.ascii_is_decimal(
                block.take_column(line_indices, dialect.id_column_index)
            )
            is_regular[line_indices] = is_word_id.to_numpy(zero_copy_only=False)
        if (misc_column_index := self._roles.unread_misc_column_index) is not None:
            line_indices = np.flatnonzero(is_regular)
            misc_cells = block.take_column(line_indices, misc_column_index).dictionary_encode()
            is_tagless = [
                not MISC_ENTITY_PREFILTER_PATTERN.search(cell)
                for cell in misc_cells.dictionary.to_pylist()
            ]
            is_regular[line_indices] = np.array(is_tagless, bool)[misc_cells.indices.to_numpy()]
        return is_regular

    def _parse_irregular_lines(
        self, line_number: int, block: _Block, is_regular: np.ndarray, line_kinds: np.ndarray
    ) -> list[tuple[int, str, Tag | None, Sequence[str]]]:
        """Set their `line_kinds`, and return the line index, word, tag and cells of each row."""
        line_indices = np.flatnonzero(~is_regular & (block.line_ends > block.line_starts))
        # `ConllReader` has a faster path than this for a file with empty cells in most rows.
        if 2 * len(line_indices) > max(len(is_regular), _MIN_SAMPLE_LINE_COUNT):
            raise IrregularInputError
        recorder, parsed_rows, previous_index = self._recorder, [], -1
        for line_index, start, end in zip(
            line_indices.tolist(),
            block.line_starts[line_indices].tolist(),
            block.line_ends[line_indices].tolist(),
            strict=True,
        ):
            if line_index > previous_index + 1:
                recorder.follows_word_row = bool(is_regular[line_index - 1])
            recorder.line_kind, previous_index = _LineKind.SKIPPED, line_index
            line = block.content[start:end].decode()
            self._reader.parse_line(line_number + line_index, line, recorder, raise_error)
            line_kinds[line_index] = int(recorder.line_kind)
            if recorder.line_kind is _LineKind.ROW:
                parsed_rows.append((line_index, recorder.word, recorder.tag, recorder.cells))
        if len(is_regular) > previous_index + 1:
            recorder.follows_word_row = bool(is_regular[-1])
        return parsed_rows


class _SentenceGrouper:
    """Buffers the rows of the last sentence, which the next block may continue."""

    def __init__(self) -> None:
        self._buffered_rows: list[tuple[pa.Array, np.ndarray, np.ndarray]] = []
        self._document_index = -1

    def add_rows(
        self,
        words: pa.Array,
        tag_indices: np.ndarray,
        boundaries: np.ndarray,
        tags: Sequence[Tag | None],
    ) -> Iterator[pa.Table]:
        if boundaries.any():
            last_start = np.flatnonzero(boundaries)[-1]
            self._buffered_rows.append(
                (words[:last_start], tag_indices[:last_start], boundaries[:last_start])
            )
            yield from self.flush_sentences(tags)
            words, tag_indices = words[last_start:], tag_indices[last_start:]
            boundaries = boundaries[last_start:]
        self._buffered_rows.append((words, tag_indices, boundaries))

    def flush_sentences(self, tags: Sequence[Tag | None]) -> Iterator[pa.Table]:
        """Yield the buffered rows as complete sentences."""
        buffered_rows, self._buffered_rows = self._buffered_rows, []
        if not any(len(words) for words, _, _ in buffered_rows):
            return
        word_chunks, tag_index_chunks, boundary_chunks = zip(*buffered_rows, strict=True)
        boundaries = np.concatenate(boundary_chunks)
        sentence_starts = np.flatnonzero(boundaries)
        starts_document = boundaries[sentence_starts] == _LineKind.DOCUMENT_BOUNDARY
        document_indices = self._document_index + starts_document.cumsum()
        self._document_index = document_indices[-1]
        yield build_sentence_table(
            pa.concat_arrays(word_chunks),
            np.append(sentence_starts, len(boundaries)),
            [np.concatenate(tag_index_chunks)],
            tags,
            cast_to_strings(pa.array(document_indices)),
        )
