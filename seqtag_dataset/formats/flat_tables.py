"""Tables whose rows are not lists of words and tags: words, strings, or whole documents."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from ..core.options import CorpusOptions, as_list
from ..errors import FileError, quote_excerpt
from ..files.features import ClassNames
from .base import ErrorHandler, ignore_error
from .column_roles import (
    DOCUMENT_COLUMN_NAMES,
    POS_COLUMN_NAMES,
    SENTENCE_COLUMN_NAMES,
    SENTENCE_SCOPE_COLUMN_NAMES,
    TAG_COLUMN_NAMES,
    WORD_COLUMN_NAMES,
    find_column_by_name,
)
from .json_files import Record, RecordStream
from .records import is_nan
from .sentence_rows import parse_cell_items
from .standoff.key_detection import (
    find_span_keys,
    find_words_key,
    has_word_and_tag_lists,
    is_text_key_name,
)

_HEAD_ROW_COUNT = 100


def reshape_table(
    name: str, rows: RecordStream, options: CorpusOptions, class_names: ClassNames
) -> tuple[RecordStream, ClassNames]:
    """Return one record for each sentence, and its class names. Other `rows` are unchanged."""
    head_rows = [row for _, row in islice(rows(ignore_error), _HEAD_ROW_COUNT)]
    if not head_rows or find_words_key(head_rows[0]):
        return rows, class_names
    if (sentences_key := _find_sentences_key(head_rows)) is None:
        return _convert_flat_table(name, rows, head_rows, options), class_names
    prefix = f"{sentences_key}."
    return partial(_split_documents, name, rows, sentences_key), {
        key.removeprefix(prefix): names
        for key, names in class_names.items()
        if key.startswith(prefix)
    }


def _find_sentences_key(head_rows: Sequence[Record]) -> str | None:
    """Return the key of a list of sentence objects, as in OntoNotes, unless there are spans."""
    if any(map(find_span_keys, head_rows)):
        return None
    keys = {
        key
        for row in head_rows
        for key, value in row.items()
        if isinstance(value, list)
        and any(isinstance(item, dict) and has_word_and_tag_lists(item) for item in value[:1])
    }
    return keys.pop() if len(keys) == 1 else None


def _split_documents(
    name: str, rows: RecordStream, sentences_key: str, on_error: ErrorHandler
) -> Iterator[tuple[int, Record]]:
    """A sentence has the number of its document's row."""
    for row_number, row in rows(on_error):
        sentences = row.get(sentences_key)
        if not isinstance(sentences, list) or not all(isinstance(item, dict) for item in sentences):
            reason = f"{quote_excerpt(sentences_key)} is {quote_excerpt(sentences)}"
            on_error(FileError(name, row_number, f"{reason}; it must be a list of sentences"))
            continue
        for sentence in sentences:
            yield row_number, {**sentence, "document_id": row_number}


def _convert_flat_table(
    name: str, rows: RecordStream, head_rows: Sequence[Record], options: CorpusOptions
) -> RecordStream:
    keys = list(map(str, head_rows[0]))

    def find_key(names: Sequence[str], requested_keys: object = None) -> str | None:
        index = find_column_by_name(keys, names)
        inferred_key = None if index is None else keys[index]
        return next((key for key in as_list(requested_keys) if key in keys), inferred_key)

    word_key = find_key((*WORD_COLUMN_NAMES, "sentence"), options.token_column)
    tag_key = find_key(TAG_COLUMN_NAMES + POS_COLUMN_NAMES, options.tag_column)
    if not word_key or any(
        find_span_keys(row) or any(isinstance(value, list | dict) for value in row.values())
        for row in head_rows
    ):
        return rows
    word_lists, tag_lists = (
        [parse_cell_items(str(row.get(key or "", ""))) for row in head_rows]
        for key in (word_key, tag_key)
    )
    if 2 * sum(len(tags) > 1 for tags in tag_lists) > len(head_rows) or any(
        len(words) == len(tags) > 1 and "O" in tags
        for words, tags in zip(word_lists, tag_lists, strict=True)
    ):
        return partial(_split_cells, rows, [word_key, *as_list(options.tag_column or tag_key)])
    if 2 * sum(len(words) > 1 for words in word_lists) > len(head_rows):
        return rows
    sentence_key = find_key(SENTENCE_COLUMN_NAMES)
    if sentence_key in (None, word_key):
        if is_text_key_name(word_key):
            return rows
        reason = "has a word in each row, but no sentence numbers; add a column sentence_id"
        raise FileError(name, None, reason)
    document_key = find_key(DOCUMENT_COLUMN_NAMES + SENTENCE_SCOPE_COLUMN_NAMES)
    return partial(_group_word_rows, rows, sentence_key, document_key)


def _split_cells(
    rows: RecordStream, keys: list[str], on_error: ErrorHandler
) -> Iterator[tuple[int, Record]]:
    for row_number, row in rows(on_error):
        lists = {key: parse_cell_items(row[key]) for key in keys if isinstance(row.get(key), str)}
        yield row_number, {**row, **lists}


def _group_word_rows(
    rows: RecordStream, sentence_key: str | None, document_key: str | None, on_error: ErrorHandler
) -> Iterator[tuple[int, Record]]:
    """A sentence has the number of its first row. A missing id continues the previous one."""
    id_keys = (sentence_key, document_key)
    sentence: dict[str, Any] = {}
    first_row_number, ids = 0, [None, None]
    for row_number, row in rows(on_error):
        row_ids = [
            previous_id if row_id in (None, "") or is_nan(row_id) else row_id
            for row_id, previous_id in zip(
                (row.get(key or "") for key in id_keys), ids, strict=True
            )
        ]
        if not sentence or row_ids != ids:
            if sentence:
                yield first_row_number, sentence
            first_row_number, ids = row_number, row_ids
            sentence = {key: [] for key in row if key not in id_keys} | {"document_id": ids[1]}
        for key in row.keys() - id_keys:
            sentence[key].append(row[key])
    if sentence:
        yield first_row_number, sentence
