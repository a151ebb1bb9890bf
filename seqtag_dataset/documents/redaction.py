"""Redaction: a copy of the input with `[TYPE]` in place of each name.

Every string that reaches the output is tagged: the text, and the fields, which are a record's other
keys and values, a table's cells and the components of an output path. Every name that was found is
then replaced wherever it recurs in its scope: a record, a row, a text file or a corpus's document.
The scope of the output paths is the whole run.
"""

import pickle
import re
import tempfile
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, groupby
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from .name_matching import MID_WORD_LINE_BREAK_PATTERN, CharacterSpan, NameMatcher
from .passages import Document, Passage, RowType, TableRow
from .records import VerbatimJsonNumber, dump_json, merge_into_record
from .stale_annotations import StaleAnnotationRemover
from .text_readers import BYTE_ORDER_MARK

# Marks a passage whose text is a field, so that it is filtered from the tagger's output.
_FIELD_SENTINEL_DOCUMENT = Document(None, {})
_FIELD_CACHE_SIZE = 4096
_MAX_SPOOL_MEMORY_BYTES = 1 << 24
# A shorter number that equals a found entity is more likely a count or an id.
_MIN_REDACTED_DIGIT_COUNT = 6
_LINE_OR_CELL_BREAK_PATTERN = re.compile(r"([\t\n\v\f\r\x85\u2028\u2029]\s*)")
_FILE_EXTENSION_PATTERN = re.compile(
    r"(\.(te?xt|md|[ct]sv|jsonl?|ndjson|conll[up]*|bio|iob2?|bmes|parquet))?(\.(gz|bz2|xz))?$",
    re.IGNORECASE,
)
_JSON_LITERALS = ("true", "false", "null")

# A passage's text, row or record; its line ending; and the tagged spans of each of its strings.
_SpooledPassage = tuple[Any, str, dict[str, list[CharacterSpan]]]


@dataclass(slots=True)
class _MetadataField:
    """A string other than the main text that is tagged: a key, value, cell or path component."""

    passage: Passage
    is_key_or_file_name: bool
    """Whether it is a key, a column name or a file name."""
    is_sent_to_tagger: bool = False

    def get_spans(self) -> list[CharacterSpan]:
        """In an identifier, ignore single lower-case words (`author`): they are false positives."""
        if self.passage.text.lower() in _JSON_LITERALS:
            return []
        return [
            span
            for span in _get_entity_spans(self.passage)
            if not (self.is_key_or_file_name and _is_lower_case_word(self.passage.text, span))
        ]


@dataclass(slots=True)
class _PassageWithFields:
    """A passage, with the other strings that are written with it."""

    passage: Passage
    record: Mapping[str, Any] | None
    """The JSON record to write, if the passage is one."""
    metadata_fields: list[_MetadataField]


class Redactor:
    """Redacts a stream of passages, and the paths of the files that they are written to.

    Args:
        tag_passages: Sets the tagged sentences of each passage, lazily and in order.
        output_paths: The relative output path of each input, if the output is a directory.
        has_per_line_scope: Whether each line of a text file is a scope. A detected layout may be
            wrong, so by default the file is.
        encoding: The output's encoding.
    """

    def __init__(
        self,
        tag_passages: Callable[[Iterable[Passage]], Iterator[Passage]],
        output_paths: Sequence[PurePath] = (),
        has_per_line_scope: bool = False,
        encoding: str = "utf-8",
    ) -> None:
        self._tag_passages, self._output_paths, self._has_per_line_scope = (
            tag_passages,
            output_paths,
            has_per_line_scope,
        )
        self._ensure_ascii = not encoding.lower().startswith("utf")
        # Keys and categorical values repeat in every record, and are tagged once.
        self._get_cached_field = lru_cache(_FIELD_CACHE_SIZE)(_make_metadata_field)
        self._field_by_path: dict[PurePath, _MetadataField] = {}
        self._type_by_name_in_all_inputs: dict[str, str] = {}

    def redact_passages(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        """Passages whose `redacted_text` is the output. Invalid options raise at once."""
        pending_passages: deque[_PassageWithFields] = deque()

        def interleave_field_passages() -> Iterator[Passage]:
            for passage in passages:
                pending_passages.append(passage_with_fields := self._attach_fields(passage))
                for field in [
                    *passage_with_fields.metadata_fields,
                    *self._get_path_fields(passage.input_index).values(),
                ]:
                    if not field.is_sent_to_tagger:
                        field.is_sent_to_tagger = True
                        yield field.passage
                yield passage

        tagged_passages = self._tag_passages(interleave_field_passages())
        passages_with_fields = (
            pending_passages.popleft()
            for tagged_passage in tagged_passages
            if tagged_passage.document is not _FIELD_SENTINEL_DOCUMENT
        )
        return (
            Passage(None, redacted_text, input_index=input_index)
            for (input_index, _), scope_passages in groupby(
                passages_with_fields, self._get_name_scope_key
            )
            for redacted_text in self._redact_scope(scope_passages, input_index)
        )

    def get_redacted_paths(self) -> list[PurePath]:
        """The output paths, redacted and distinct. Call it after `redact` is exhausted."""
        redacted_by_path = {PurePath(): PurePath()}
        name_counts_by_directory: dict[PurePath, Counter[str]] = defaultdict(Counter)
        matcher = NameMatcher(self._type_by_name_in_all_inputs)
        for path, field in self._field_by_path.items():
            stem, extension = _split_extension(path.name)
            # The offsets of a percent-decoded field do not fit `stem`. The matcher has its names.
            spans = [
                *(field.get_spans() if unquote(stem) == stem else ()),
                *matcher.find_spans(stem),
            ]
            stem = _replace_with_placeholders(stem, spans).replace("/", "_")
            unique_name = _make_unique_name(stem, name_counts_by_directory[path.parent], extension)
            redacted_by_path[path] = redacted_by_path[path.parent] / unique_name
        return [redacted_by_path[path] for path in self._output_paths]

    def _attach_fields(self, passage: Passage) -> _PassageWithFields:
        record = None
        strings_with_key_flags: Iterable[tuple[str, bool]] = ()
        if passage.table_row:
            strings_with_key_flags = [
                (cell, passage.table_row.type is RowType.HEADER) for cell in passage.table_row.cells
            ]
        elif passage.document and passage.document.is_record_or_row:
            record = StaleAnnotationRemover(passage).remove_from_json(passage.document.record)
            if passage.text and (passage.text, False) not in _iterate_json_strings(record):
                record = merge_into_record(record, text=passage.text)
            strings_with_key_flags = _iterate_json_strings(record)
        fields = [
            self._get_cached_field(string, is_key_or_file_name)
            for string, is_key_or_file_name in dict.fromkeys(strings_with_key_flags)
            if string.strip() and (passage.document is None or string != passage.text)
        ]
        return _PassageWithFields(passage, record, fields)

    def _get_path_fields(self, input_index: int) -> dict[PurePath, _MetadataField]:
        """A field for the file name and for each directory above it, outermost first."""
        if not self._output_paths:
            return {}
        output_path = self._output_paths[input_index]
        ancestors_and_path = [*reversed(output_path.parents[:-1]), output_path]
        for path in ancestors_and_path:
            if path not in self._field_by_path:
                stem = unquote(_split_extension(path.name)[0])
                space_separated_stem = re.sub("[_.=-]", " ", stem)
                self._field_by_path[path] = _make_metadata_field(space_separated_stem, True)
        return {path: self._field_by_path[path] for path in ancestors_and_path}

    def _get_name_scope_key(self, passage_with_fields: _PassageWithFields) -> tuple[int, object]:
        passage, document = passage_with_fields.passage, passage_with_fields.passage.document
        is_text_record = document and document.is_record_or_row and not document.is_pretokenized
        if self._has_per_line_scope or passage.table_row or is_text_record:
            return passage.input_index, object()
        return passage.input_index, document.group_id if document else 0

    def _redact_scope(
        self, scope_passages: Iterator[_PassageWithFields], input_index: int
    ) -> Iterator[str]:
        """The first pass collects the names, and the second replaces them."""
        field_by_path = self._get_path_fields(input_index)
        type_by_name: dict[str, str] = {}

        def collect_entity_names(text: str, spans: list[CharacterSpan]) -> list[CharacterSpan]:
            for start, end, type_ in spans:
                type_by_name.setdefault(text[start:end], type_)
            return spans

        # A text file may be larger than memory.
        with tempfile.SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES) as spool_file:
            passage_count = 0
            for passage_with_fields in scope_passages:
                text = passage_with_fields.passage.text
                spans_by_string = {
                    text: collect_entity_names(text, _get_entity_spans(passage_with_fields.passage))
                }
                for field in passage_with_fields.metadata_fields:
                    spans = collect_entity_names(field.passage.text, field.get_spans())
                    spans_by_string.setdefault(field.passage.text, []).extend(spans)
                text_row_or_record = passage_with_fields.passage.table_row or (
                    text if passage_with_fields.record is None else passage_with_fields.record
                )
                pickle.dump(
                    (text_row_or_record, passage_with_fields.passage.line_ending, spans_by_string),
                    spool_file,
                )
                passage_count += 1
            for field in field_by_path.values():
                collect_entity_names(field.passage.text, field.get_spans())
            if self._output_paths:
                for entity_text, type_ in type_by_name.items():
                    self._type_by_name_in_all_inputs.setdefault(entity_text, type_)
            matcher = NameMatcher(type_by_name)
            spool_file.seek(0)
            spooled_passages = (pickle.load(spool_file) for _ in range(passage_count))
            for text_row_or_record, line_ending, spans_by_string in _join_mid_word_line_breaks(
                spooled_passages
            ):
                replacer = _NameReplacer(matcher, spans_by_string)
                if isinstance(text_row_or_record, str):
                    yield replacer.redact_string(text_row_or_record) + line_ending
                elif isinstance(text_row_or_record, TableRow):
                    yield replacer.redact_row(text_row_or_record)
                else:
                    yield (
                        dump_json(replacer.redact_json(text_row_or_record), self._ensure_ascii)
                        + "\n"
                    )


def _join_mid_word_line_breaks(
    spooled_passages: Iterator[_SpooledPassage],
) -> Iterator[_SpooledPassage]:
    """Join a line that ends inside a word with the next, so that the matcher sees the word."""
    for content, line_ending, spans_by_string in spooled_passages:
        if isinstance(content, str) and line_ending:
            chunks, spans, joined_length = [content], list(spans_by_string[content]), len(content)
            while MID_WORD_LINE_BREAK_PATTERN.search(content + line_ending) and (
                next_passage := next(spooled_passages, None)
            ):
                joined_length += len(line_ending)
                chunks.append(line_ending)
                content, line_ending, spans_by_string = next_passage
                chunks.append(content)
                spans += (
                    CharacterSpan(start + joined_length, end + joined_length, type_)
                    for start, end, type_ in spans_by_string[content]
                )
                joined_length += len(content)
            content = "".join(chunks)
            spans_by_string = {content: spans}
        yield content, line_ending, spans_by_string


@dataclass(frozen=True)
class _NameReplacer:
    """Replaces the spans that the tagger found in a string, and the recurrences of all names."""

    matcher: NameMatcher
    tagged_spans_by_string: Mapping[str, list[CharacterSpan]]

    def redact_string(self, string: str, extra_spans: Iterable[CharacterSpan] = ()) -> str:
        tagged_spans = self.tagged_spans_by_string.get(string, ())
        return _replace_with_placeholders(
            string, [*tagged_spans, *self.matcher.find_spans(string), *extra_spans]
        )

    def redact_json(self, value: object) -> object:
        if isinstance(value, str):
            return self.redact_string(value)
        if isinstance(value, Mapping):
            key_use_counts: Counter[str] = Counter()
            return {
                _make_unique_name(self.redact_string(key), key_use_counts): self.redact_json(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            if all(isinstance(item, str) for item in value):
                return self._redact_string_list(value)
            return list(map(self.redact_json, value))
        if (
            isinstance(value, int | VerbatimJsonNumber)
            and len(str(value)) >= _MIN_REDACTED_DIGIT_COUNT
        ):
            for start, end, type_ in self.matcher.find_spans(str(value)):
                if end - start == len(str(value)):
                    return f"[{type_}]"
        return value

    def redact_row(self, row: TableRow) -> str:
        """Each cell keeps its quotes, and the row keeps its delimiters and its line ending."""
        raw_text_offset = int(row.raw_text.startswith(BYTE_ORDER_MARK))
        chunks = [row.raw_text[:raw_text_offset]]
        for cell in row.cells:
            is_quoted = row.raw_text.startswith('"', raw_text_offset)
            redacted_cell = self.redact_string(cell)
            # A type may contain a delimiter.
            needs_quotes = is_quoted or any(
                delimiter in redacted_cell and delimiter not in cell for delimiter in ",;|"
            )
            chunks.append(
                '"' + redacted_cell.replace('"', '""') + '"' if needs_quotes else redacted_cell
            )
            raw_text_offset += len(cell) + (cell.count('"') + 2) * is_quoted
            chunks.append(row.raw_text[raw_text_offset : raw_text_offset + 1])
            raw_text_offset += 1
        return "".join(chunks) + row.raw_text[raw_text_offset:]

    def _redact_string_list(self, strings: list[str]) -> list[str]:
        """A name may span several items, as in `["New", "York"]`."""
        item_starts = list(accumulate((len(string) + 1 for string in strings), initial=0))
        spans_per_item: list[list[CharacterSpan]] = [[] for _ in strings]
        for start, end, type_ in self.matcher.find_spans(" ".join(strings)):
            for item_index in range(
                bisect_right(item_starts, start) - 1, bisect_right(item_starts, end - 1)
            ):
                item_start = item_starts[item_index]
                spans_per_item[item_index].append(
                    CharacterSpan(max(start - item_start, 0), end - item_start, type_)
                )
        return list(map(self.redact_string, strings, spans_per_item))


def _make_metadata_field(text: str, is_key_or_file_name: bool) -> _MetadataField:
    return _MetadataField(Passage(_FIELD_SENTINEL_DOCUMENT, text), is_key_or_file_name)


def _get_entity_spans(passage: Passage) -> list[CharacterSpan]:
    return [
        CharacterSpan(entity["start"], entity["end"], entity["type"])
        for entity in passage.get_entities()
    ]


def _is_lower_case_word(text: str, span: CharacterSpan) -> bool:
    word = text[span.start : span.end]
    return word.islower() and not re.search(r"[ @]", word)


def _replace_with_placeholders(text: str, spans: Iterable[CharacterSpan]) -> str:
    """Overlapping spans get one placeholder. Line breaks and tabs within a span are kept."""
    merged_spans: list[CharacterSpan] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not merged_spans or span.start >= merged_spans[-1].end:
            merged_spans.append(span)
        elif span.end > merged_spans[-1].end:
            merged_spans[-1] = merged_spans[-1]._replace(end=span.end)
    chunks, copied_until = [], 0
    for start, end, type_ in merged_spans:
        chunks.append(text[copied_until:start])
        for part_index, text_or_separator in enumerate(
            _LINE_OR_CELL_BREAK_PATTERN.split(text[start:end])
        ):
            chunks.append(
                text_or_separator if part_index % 2 or not text_or_separator else f"[{type_}]"
            )
        copied_until = end
    return "".join(chunks) + text[copied_until:]


def _split_extension(file_name: str) -> tuple[str, str]:
    stem = _FILE_EXTENSION_PATTERN.sub("", file_name, 1)
    return stem, file_name[len(stem) :]


def _make_unique_name(stem: str, use_counts: Counter[str], extension: str = "") -> str:
    """Two names that are redacted alike give `[PER]` and `[PER] 2`."""
    name = original_name = stem + extension
    while use_counts[name]:
        use_counts[original_name] += 1
        name = f"{stem} {use_counts[original_name]}{extension}"
    use_counts[name] = 1
    return name


def _iterate_json_strings(value: object) -> Iterator[tuple[str, bool]]:
    """Yield each string in a JSON value, and whether it is a key."""
    if isinstance(value, str):
        yield value, False
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield key, True
            yield from _iterate_json_strings(item)
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_json_strings(item)
