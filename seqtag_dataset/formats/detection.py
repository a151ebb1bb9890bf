"""Detecting a file's format and opening its reader, and distinguishing raw text from columns."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import TYPE_CHECKING

from ..core.options import CorpusOptions, OffsetUnit, ReaderOptions, ReadMode
from ..errors import FileError, format_option, quote_excerpt
from ..files.features import ClassNames, find_class_names
from ..files.sources import BinaryFormat, Source
from ..files.text_file import CSV_DELIMITERS, TextFile, parse_csv_sample
from .base import ErrorHandler, Reader, ignore_error
from .class_labels import decode_span_types, has_only_placeholder_tags
from .column_roles import WORD_COLUMN_NAMES, find_column_by_name
from .conll.reader import ConllReader
from .flat_tables import reshape_table
from .json_files import Record, RecordStream, is_json, is_json_document, open_json_records
from .nested_spans import NestedSpanReader
from .records import RecordFormat, TagListRecordReader
from .sentence_rows import (
    detect_sentence_table,
    detect_span_table,
    detect_word_tag_lines,
    is_header_only,
    read_parallel_records,
)
from .standoff.brat import BratDocumentSource
from .standoff.docbin import DocBinDocumentSource
from .standoff.key_detection import find_offset_fields, find_span_keys
from .standoff.records import RecordFile, SpanRecordParser, has_span_records
from .standoff.schemas import FROM_DATASET_HINT

if TYPE_CHECKING:
    from .standoff.reader import DocumentSource

_HEAD_LINE_COUNT = 2000
_MAX_HEAD_CHARACTERS = 1 << 18
_UNSUPPORTED_FORMAT_MESSAGE_BY_PATTERN = {
    r"#FORMAT=WebAnno": "WebAnno TSV is not supported; export as CoNLL 2002 instead",
    r"<\?xml ": "XML is not supported; export as CoNLL instead",
    r"T\d+\t\S+ \d+ \d+\t": "these are brat's spans; load the directory that also has their .txt",
    r"version https://git-lfs": "this is a Git LFS pointer, not the data; run git lfs pull",
    r"\S+\|t\|.*\n\S+\|a\|": f"PubTator is not supported; {FROM_DATASET_HINT}",
    r"((#|---|version:).*\n)*nlu: *\n": f"Rasa YAML is not supported; {FROM_DATASET_HINT}",
}
_ENTITY_TAG_PATTERN = re.compile(r"[BIMESLUbi][-_]\S+|\S+[-_][BIES]")
_NOUN_OR_VERB_TAG_PATTERN = re.compile(r"NN\w{0,2}|NOUN|PROPN|VERB|V[BV]\w*")
# Several words, or in scripts without spaces more characters than most words have.
_PHRASE_PATTERN = re.compile(
    "[\u3000-\u9fff\uff00-\uff65]{3}|[\u0e00-\u109f\u1780-\u17ff]{7}|\\S[ \t]+\\S"
)


def open_source_reader(
    source: Source, options: CorpusOptions, read_mode: ReadMode = ReadMode.GOLD
) -> Reader:
    options = ReaderOptions.from_options(options, read_mode)
    if source.is_arrow:
        return _open_arrow_reader(source, options)
    if source.binary_format is BinaryFormat.DOCBIN:
        options = replace(options, offsets=OffsetUnit.CHARACTERS.value)
        return _open_span_reader(source.name, DocBinDocumentSource(source, options), options)
    if not source.parts:
        file = source.as_text_file(options.encoding)
        return open_reader(file, options, read_mode, source.card_class_names)
    if source.parts[0].name.endswith(".ann"):
        return _open_span_reader(source.name, BratDocumentSource(source, options.encoding), options)
    files = [source_part.as_text_file(options.encoding) for source_part in source.parts]
    if source.parts[0].name.endswith("seq.in"):
        records = partial(read_parallel_records, files[0], files[1])
        return TagListRecordReader(files[1].name, records, options, RecordFormat.PARALLEL_FILES)
    annotator_files = [
        RecordFile(file.name, open_json_records(file), PurePath(file.name).stem) for file in files
    ]
    return _open_span_reader(source.name, SpanRecordParser(annotator_files, options), options)


def _open_arrow_reader(source: Source, options: CorpusOptions) -> Reader:
    # Imported lazily, as text files do not need pyarrow.
    from ..files.arrow_file import ArrowFile

    file = ArrowFile(source)
    is_parquet = source.binary_format is BinaryFormat.PARQUET
    record_format = RecordFormat.PARQUET if is_parquet else RecordFormat.ARROW
    class_names = source.card_class_names | find_class_names(file.read_features())
    records, record_class_names = reshape_table(file.name, file, options, class_names)
    reader = open_record_reader(file.name, records, options, record_format, record_class_names)
    # Only a span reader has parsed its types by now. Integer tags raise when they are read.
    first_line_by_type = reader.tag_parser.first_line_by_type
    if first_line_by_type and all(map(str.isdecimal, first_line_by_type)):
        raise FileError(
            file.name,
            min(first_line_by_type.values()),
            "the span types are integers without names; pass them in order, as in "
            f"{format_option('tag_names', ['PER', 'LOC'])}",
        )
    tag_column = reader.describe_format().get("tag_column")
    for key, card_names in source.card_class_names.items() if options.tag_names is None else ():
        if tag_column in key.split(".") and card_names != class_names[key]:
            raise FileError(
                file.name,
                None,
                f"the file and README.md have different class names for {tag_column}; "
                f"correct one, or pass {format_option('tag_names')}",
            )
    return reader


def _open_span_reader(
    source_name: str, document_source: "DocumentSource", options: CorpusOptions
) -> Reader:
    # Imported lazily, as a file of words and tags does not need the sentence splitter.
    from .standoff.reader import SpanReader

    return SpanReader(source_name, document_source, options)


def open_reader(
    file: TextFile,
    options: CorpusOptions,
    read_mode: ReadMode = ReadMode.GOLD,
    class_names: ClassNames | None = None,
) -> Reader:
    """Detect the format and dialect of `file`."""
    options = ReaderOptions.from_options(options, read_mode)
    if is_json(file):
        record_format = (
            RecordFormat.JSON_ARRAY if is_json_document(file) else RecordFormat.JSON_LINES
        )
        return open_record_reader(
            file.name, open_json_records(file), options, record_format, class_names
        )
    head_lines = []
    head_character_count = 0
    for line_number, line in islice(file.read_lines(), 50 * _HEAD_LINE_COUNT):
        head_lines.append((line_number, line))
        head_character_count += len(line)
        if head_character_count > _MAX_HEAD_CHARACTERS or (
            len(head_lines) >= _HEAD_LINE_COUNT and head_character_count > _HEAD_LINE_COUNT
        ):
            break
    non_blank_lines = [(line_number, line) for line_number, line in head_lines if line.strip()]
    if not non_blank_lines:
        raise file.make_error(None, "the file is empty; remove it, or add sentences")
    sample_lines = [line for _, line in non_blank_lines[:60]]
    for pattern, reason in _UNSUPPORTED_FORMAT_MESSAGE_BY_PATTERN.items():
        if re.match(pattern, "\n".join(sample_lines)):
            raise file.make_error(non_blank_lines[0][0], reason)
    if len(sample_lines) == len(non_blank_lines) and is_header_only(sample_lines, options):
        raise file.make_error(
            non_blank_lines[-1][0],
            "the table has a header but no rows; add rows, or remove the file",
        )
    if span_records := detect_span_table(file, [line for _, line in head_lines]):
        return _open_span_reader(
            file.name, SpanRecordParser([RecordFile(file.name, span_records)], options), options
        )
    if records := detect_word_tag_lines(file, sample_lines) or detect_sentence_table(
        file, sample_lines, options
    ):
        return _open_tag_column_readers(
            lambda tag_column_options: TagListRecordReader(
                file.name, records, tag_column_options, RecordFormat.SENTENCE_ROWS, class_names
            ),
            options,
        )
    if options.token_column is None and _has_one_span_per_row(sample_lines):
        raise file.make_error(
            non_blank_lines[0][0],
            "tables with one span on each row are not supported; group the rows by their text "
            f"and, {FROM_DATASET_HINT}",
        )
    return _open_tag_column_readers(partial(ConllReader, file, head_lines), options)


def _has_one_span_per_row(lines: Sequence[str]) -> bool:
    """Whether columns of start and end offsets index a column of texts, with no column of tags."""
    for delimiter in CSV_DELIMITERS:
        column_names = [name.strip(' "').lower() for name in lines[0].split(delimiter)]
        if not (offset_column_names := find_offset_fields(column_names)):
            continue
        rows = parse_csv_sample((f"{line}\n" for line in lines[1:]), delimiter)
        rows = [row for row in rows if len(row) == len(column_names)]
        columns = [list(column) for column in zip(*rows, strict=True)]
        has_word_tags = any(
            "O" in column or any(map(_ENTITY_TAG_PATTERN.fullmatch, column)) for column in columns
        )
        # pandas writes the offsets as floats if a text without spans leaves them empty.
        end_cells = [
            row[column_names.index(offset_column_names[1])].strip().removesuffix(".0")
            for row in rows
        ]
        end_offsets = [
            int(end_offset) if end_offset.isdecimal() and len(end_offset) < 16 else None
            for end_offset in end_cells
        ]
        for column in () if has_word_tags else filter(_is_mostly_phrases, columns):
            end_in_range_flags = [
                end_offset <= len(text)
                for text, end_offset in zip(column, end_offsets, strict=True)
                if end_offset
            ]
            if 2 * sum(end_in_range_flags) > len(end_in_range_flags):
                return True
    return False


def open_record_reader(
    source_name: str,
    records: RecordStream,
    options: CorpusOptions,
    record_format: RecordFormat,
    tag_names_by_key: Mapping[str, list[str]] | None = None,
) -> Reader:
    if has_only_placeholder_tags(records, options, tag_names_by_key or {}):
        options = replace(ReaderOptions.from_options(options, ReadMode.WORDS), tag_column=None)
        return TagListRecordReader(source_name, records, options, record_format, tag_names_by_key)
    names_by_column_and_field = {
        (column, field_name): names
        for (column, _, field_name), names in (
            (key.rpartition("."), names) for key, names in (tag_names_by_key or {}).items()
        )
        if column
    }
    if names_by_column_and_field and options.tag_names is None:
        records = partial(decode_span_types, source_name, records, names_by_column_and_field)
    record_file = RecordFile(source_name, records)
    if has_span_records(record_file, options):
        return _open_span_reader(source_name, SpanRecordParser([record_file], options), options)
    inner_tags = next((record.get("inner_tags") for _, record in records(ignore_error)), None)
    if isinstance(inner_tags, list) and inner_tags and options.tag_column is None:
        nesting_level_keys = [
            f"inner_tags {nesting_level}" for nesting_level in range(len(inner_tags))
        ]
        records = partial(_expand_inner_tags, records, nesting_level_keys)
        options = replace(options, tag_column=["ner_tags", *nesting_level_keys])
        if tag_names_by_key and "ner_tags" in tag_names_by_key:
            tag_names_by_key = {
                **tag_names_by_key,
                **dict.fromkeys(nesting_level_keys, tag_names_by_key["ner_tags"]),
            }
    reader = _open_tag_column_readers(
        lambda tag_column_options: TagListRecordReader(
            source_name, records, tag_column_options, record_format, tag_names_by_key
        ),
        options,
    )
    is_tag_column_inferred = reader.is_labeled and options.tag_column is None
    if is_tag_column_inferred and not reader.tag_parser.syntax.is_entity_tag_set:
        _reject_spans_beside_parts_of_speech(reader, records)
    return reader


def _reject_spans_beside_parts_of_speech(reader: Reader, records: RecordStream) -> None:
    for line_number, record in islice(records(ignore_error), _HEAD_LINE_COUNT):
        for span_key in find_span_keys(record):
            tag_key = reader.describe_format()["tag_column"]
            raise FileError(
                reader.name,
                line_number,
                f"there are spans under {quote_excerpt(span_key)} and tags under "
                f"{quote_excerpt(tag_key)}; pass {format_option('tag_column')} to choose",
            )


def _expand_inner_tags(
    records: RecordStream, nesting_level_keys: list[str], on_error: ErrorHandler
) -> Iterator[tuple[int, Record]]:
    """Give each level of `inner_tags` a key, for nested rows saved without their settings."""
    for line_number, record in records(on_error):
        yield (
            line_number,
            {
                **record,
                **dict(zip(nesting_level_keys, record.get("inner_tags") or (), strict=False)),
            },
        )


def _open_tag_column_readers(
    open_column_reader: Callable[[CorpusOptions], Reader], options: CorpusOptions
) -> Reader:
    if not isinstance(options.tag_column, list | tuple):
        return open_column_reader(options)
    readers = [
        open_column_reader(replace(options, tag_column=tag_column))
        for tag_column in options.tag_column
    ]
    return NestedSpanReader(readers, options)


def is_raw_text(file: TextFile) -> bool:
    """Whether `file` is plain text, not a table of words. Raise if it could be either."""
    _, head_text = next(file.read_blocks(), (1, ""))
    non_blank_lines = [line.strip(" ") for line in head_text.split("\n") if line.strip(" \t,;")]
    non_comment_lines = [
        line for line in non_blank_lines if not re.match(r"#\s|-DOCSTART-", line)
    ] or non_blank_lines
    if not non_comment_lines or re.match(r'\s*\{\s*"', non_comment_lines[0]):
        return False
    for delimiter in (*CSV_DELIMITERS, None) if len(non_comment_lines) > 1 else "\t":
        if not (
            columns := _transpose_modal_width_rows(
                [line.split(delimiter) for line in non_comment_lines]
            )
        ):
            continue
        if any(map(_is_tag_column, columns)) or (delimiter and _has_word_column_header(columns)):
            return False
        non_uppercase_columns = [column for column in columns if not _is_uppercase_column(column)]
        if (
            len(non_uppercase_columns) == 1
            and columns[0][:2] in (["0", "1"], ["1", "2"])
            and delimiter
        ):
            return _is_mostly_phrases(non_uppercase_columns[0])
        may_be_table = len(non_uppercase_columns) == 1 or delimiter == "\t"
        if (
            may_be_table
            and len(non_comment_lines) > 1
            and not any(map(_is_mostly_phrases, columns))
        ):
            input_format_option = format_option("input_format")
            raise file.make_error(
                None, f"this could be columns or text; pass {input_format_option} conll or text"
            )
    non_metadata_lines = [
        line for line in non_blank_lines if not re.match(r"# [\w.]+( \w+)? =|-DOCSTART-", line)
    ]
    return (
        len(non_comment_lines) == 1
        or _is_mostly_phrases(non_comment_lines)
        or any(map(has_multiple_fields, non_metadata_lines))
    )


def is_text_column(column_names: list[str], rows: list[list[str]], text_column_index: int) -> bool:
    """Whether a column holds whole texts, and not a corpus's words or sentence ids."""
    columns = [list(column) for column in zip(*rows, strict=True)]
    if not any(map(_is_tag_column, columns[:text_column_index] + columns[text_column_index + 1 :])):
        return (
            not columns
            or not any(columns[text_column_index])
            or any(map(_PHRASE_PATTERN.search, columns[text_column_index]))
        )
    word_column_index = find_column_by_name(column_names, WORD_COLUMN_NAMES)
    return _is_mostly_phrases(
        columns[text_column_index if word_column_index is None else word_column_index]
    )


def _transpose_modal_width_rows(rows: Sequence[list[str]]) -> list[list[str]]:
    [(column_count, modal_row_count)] = Counter(map(len, rows)).most_common(1)
    if column_count < 2 or modal_row_count < 0.7 * len(rows):
        return []
    modal_width_rows = (row for row in rows if len(row) == column_count)
    return [[cell.strip(' "') for cell in column] for column in zip(*modal_width_rows, strict=True)]


def _is_tag_column(column: list[str]) -> bool:
    alphanumeric_cells = [cell for cell in column if any(map(str.isalnum, cell))]
    if not alphanumeric_cells:
        return len(column) > 1 and set(column) == {"_"}
    outside_tag_count = alphanumeric_cells.count("O")
    tag_count = outside_tag_count + sum(
        bool(_ENTITY_TAG_PATTERN.fullmatch(cell)) for cell in alphanumeric_cells
    )
    if tag_count >= 0.8 * len(alphanumeric_cells) or (
        outside_tag_count > 1 and 2 * outside_tag_count > len(alphanumeric_cells)
    ):
        return True
    has_outside_tag = outside_tag_count or (
        "0" in alphanumeric_cells and any(map(str.isalpha, alphanumeric_cells))
    )
    is_part_of_speech = (
        sum(bool(_NOUN_OR_VERB_TAG_PATTERN.fullmatch(cell)) for cell in alphanumeric_cells)
        >= len(alphanumeric_cells) / 8
    )
    return (
        len(alphanumeric_cells) > 1
        and _is_uppercase_column(alphanumeric_cells)
        and bool(has_outside_tag or is_part_of_speech)
    )


def _is_uppercase_column(cells: list[str]) -> bool:
    return all(cell.isascii() and cell == cell.upper() and " " not in cell for cell in cells)


def _has_word_column_header(columns: list[list[str]]) -> bool:
    word_column_index = find_column_by_name([column[0] for column in columns], WORD_COLUMN_NAMES)
    return (
        word_column_index is not None
        and len(columns[0]) > 1
        and not _is_mostly_phrases(columns[word_column_index][1:])
    )


def _is_mostly_phrases(cells: list[str]) -> bool:
    return 2 * sum(bool(_PHRASE_PATTERN.search(cell)) for cell in cells) >= len(cells)


def has_multiple_fields(line: str) -> bool:
    return bool(re.search(r"\S[ \t]+\S|[^\W\d][,;]\w", line))
