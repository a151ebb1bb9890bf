"""Resolving one schema for a file of JSON records, and validating every record against it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from ...core.options import CorpusOptions, OffsetUnit, ReadMode, as_list, get_read_mode
from ...errors import DataError, FileError, format_option, quote_excerpt
from ..base import ErrorHandler, ignore_error
from ..column_roles import DOCUMENT_COLUMN_NAMES, find_column_by_name
from ..json_files import Record, RecordStream
from . import key_detection, schemas
from .documents import Annotation, Document, RawSpan, RecordSkipReason, TextOrWords
from .key_detection import KeyPath, SpanFields
from .offsets import is_on_word_boundaries, matches_quoted_text
from .schemas import FROM_DATASET_HINT, AnnotationFormat, SpanRecordSchema

_HEAD_RECORD_COUNT = 100
_TYPE_FIELD_SAMPLE_SPAN_COUNT = 1000
_UPLOAD_PATH_PATTERN = re.compile(r"/data/(upload|local-files)/.+")
_URL_PATTERN = re.compile(r"[a-z0-9-]+://\S+")


class RecordFile(NamedTuple):
    name: str
    record_stream: RecordStream
    annotator: str | None = None
    """Set if the file is one annotator's part of an export."""


class _LocatedRecord(NamedTuple):
    file_name: str
    line_number: int
    record: Record

    def make_error(self, reason: str) -> FileError:
        return FileError(self.file_name, self.line_number, reason)


def has_span_records(file: RecordFile, options: CorpusOptions) -> bool:
    """Whether the records are documents with spans, as opposed to lists of words and tags."""
    head_records = [
        record for _, record in islice(file.record_stream(ignore_error), _HEAD_RECORD_COUNT)
    ]
    if not head_records:
        return False
    if options.text_column or any(
        record.keys() >= {"tokenized_text", "ner"} for record in head_records
    ):
        return True
    span_keys = _select_span_keys([file], options)
    span_key_values = [record[key] for record in head_records for key in span_keys if key in record]
    if any(map(key_detection.detect_span_fields, span_key_values)) or (
        span_key_values and not any(span_key_values)
    ):
        return True
    if any(map(key_detection.has_word_and_tag_lists, head_records)):
        return False
    if any(
        key_detection.is_label_studio_task(head_record)
        or schemas.detect_annotation_format(head_record, key_detection.find_span_keys(head_record))
        for head_record in head_records
    ):
        return True
    if any(map(key_detection.find_predicted_span_key, head_records)):
        return True
    if any(record.get(key) == [] for record in head_records for key in key_detection.SPAN_KEYS):
        return True
    text_key = key_detection.find_text_key(head_records[0])
    if not any(map(key_detection.find_scalar_list_keys, head_records)):
        return text_key is not None
    return text_key == "text" and any(
        key_detection.find_unknown_span_key(record, record)
        and not key_detection.find_words_key(record)
        for record in head_records
    )


class SpanRecordParser:
    """Resolves the schema of one file, or of one file per annotator, and parses its documents."""

    def __init__(self, files: Sequence[RecordFile], options: CorpusOptions) -> None:
        self._files, self._options, self._read_mode = files, options, get_read_mode(options)
        selected_span_keys = _select_span_keys(files, options)
        self._rejects_other_span_keys = (
            not selected_span_keys and self._read_mode is not ReadMode.WORDS
        )
        self._schema, located_record = self._resolve_span_schema(selected_span_keys)
        self._schema = self._resolve_content_key(located_record)
        self._schema = self._resolve_type_fields(located_record)
        self._metadata_paths: set[KeyPath] = (
            set() if self._read_mode is ReadMode.GOLD else {("meta",)}
        )
        if any(self._schema.span_fields_by_key.values()):
            # Skip the usual metadata without inspecting it in every record.
            self._metadata_paths.update(key_detection.find_list_paths(located_record.record))
        self._unrecognized_span_paths: set[KeyPath] = set()
        self.is_labeled = (
            bool(self._schema.span_fields_by_key) and self._read_mode is not ReadMode.WORDS
        )
        self.has_text = self._schema.words_key is None
        self._has_label_studio_tasks = (
            self._schema.annotation_format is AnnotationFormat.LABEL_STUDIO
        )
        self._is_any_label_studio_format = (
            self._has_label_studio_tasks
            or self._schema.annotation_format is AnnotationFormat.LABEL_STUDIO_MIN
        )
        self._is_gold_read_mode = self._read_mode is ReadMode.GOLD

    def describe_format(self) -> dict[str, object]:
        schema = self._schema
        return {
            "format": schema.annotation_format.value if self.is_labeled else "texts",
            "token_column": schema.text_key or schema.words_key,
            "tag_column": ", ".join(filter(None, schema.span_fields_by_key)) or None,
            "span_fields": {
                key: fields._asdict() for key, fields in schema.span_fields_by_key.items() if fields
            },
        }

    def declares_utf16_offsets(self) -> bool:
        """Whether `seqtag tag --format doccano` marked any record's offsets as UTF-16."""
        offset_unit_path = ("meta", schemas.OFFSET_UNIT_KEY)
        return self._schema.annotation_format is AnnotationFormat.DOCCANO and any(
            key_detection.get_nested_value(located_record.record, offset_unit_path)
            == OffsetUnit.UTF16.value
            for located_record in _iterate_located_records(self._files)
        )

    def collect_candidate_span_keys(self) -> dict[str, bool]:
        """Map each unread key that could hold a system's output to whether it has a value."""
        has_value_by_key: dict[str, bool] = {}
        excluded_keys = {
            *self._schema.span_fields_by_key,
            self._schema.text_key,
            self._schema.words_key,
        }
        for located_record in _iterate_located_records(self._files):
            for key, value in located_record.record.items():
                is_empty = value in (None, "", [], {}, "[]")
                if key in excluded_keys:
                    continue
                if is_empty or isinstance(value, list | dict) or key_detection.as_item_list(value):
                    has_value_by_key[key] = has_value_by_key.get(key, False) or not is_empty
                else:
                    excluded_keys.add(key)
        return {
            key: has_value
            for key, has_value in has_value_by_key.items()
            if key not in excluded_keys and not key_detection.is_tool_metadata_key(key)
        }

    @property
    def inferred_span_key(self) -> str | None:
        """The span key, if only its content selected it, and no option, name or tool did."""
        is_inferred = self._rejects_other_span_keys and not self._has_label_studio_tasks
        return next(iter(self._schema.span_fields_by_key), None) if is_inferred else None

    def _resolve_span_schema(
        self, selected_span_keys: list[str]
    ) -> tuple[SpanRecordSchema, _LocatedRecord]:
        """Resolve the annotation format and the span keys from the first record that has spans."""
        span_fields_by_key: dict[str, SpanFields | None] = dict.fromkeys(selected_span_keys)
        first_located_record = schema_and_record = record_with_spans = unknown_spans_error = (
            only_predictions_error
        ) = None
        for located_record in _iterate_located_records(self._files):
            record, first_located_record = (
                located_record.record,
                first_located_record or located_record,
            )
            if self._should_read_as_label_studio_task(record, selected_span_keys):
                span_keys = selected_span_keys or ["annotations"]
                schema = SpanRecordSchema(AnnotationFormat.LABEL_STUDIO, dict.fromkeys(span_keys))
                if self._parse_sample_spans(schema, record):
                    return schema, located_record
                schema_and_record = schema_and_record or (schema, located_record)
                continue
            for key in selected_span_keys:
                span_fields_by_key[key] = span_fields_by_key[
                    key
                ] or key_detection.detect_span_fields(record.get(key))
            if not selected_span_keys:
                span_fields_by_key = dict(islice(key_detection.find_span_keys(record).items(), 1))
            if any(span_fields_by_key.values()):
                record_with_spans = record_with_spans or located_record
                if all(span_fields_by_key.values()):
                    break
                continue
            span_keys = selected_span_keys or [
                key for key in key_detection.SPAN_KEYS if record.get(key) == []
            ]
            tool = schemas.detect_annotation_format(record, {})
            if not schema_and_record and (tool or any(key in record for key in span_keys)):
                # The empty key represents a span key that the tool omits from every record.
                schema_and_record = (
                    SpanRecordSchema(
                        tool or AnnotationFormat.GENERIC, dict.fromkeys(span_keys or [""])
                    ),
                    located_record,
                )
            should_check_for_error = self._rejects_other_span_keys and not unknown_spans_error
            if should_check_for_error and (
                unknown_span_key := key_detection.find_unknown_span_key(record, record)
            ):
                unknown_spans_error = located_record.make_error(
                    _describe_unknown_spans(record, unknown_span_key)
                )
            should_check_for_error = self._rejects_other_span_keys and not (
                schema_and_record or only_predictions_error
            )
            if should_check_for_error and (
                predicted_span_key := key_detection.find_predicted_span_key(record)
            ):
                only_predictions_error = located_record.make_error(
                    "there are no gold spans, only predictions; pass "
                    f"{format_option('tag_column', predicted_span_key)} to use them as gold"
                )
        assert first_located_record, "has_span_records found a record"
        if not (record_with_spans or schema_and_record) and self._read_mode is not ReadMode.WORDS:
            _reject_sagemaker_manifest(first_located_record)
        if record_with_spans:
            tool = schemas.detect_annotation_format(record_with_spans.record, span_fields_by_key)
            schema_and_record = (
                SpanRecordSchema(tool or AnnotationFormat.GENERIC, span_fields_by_key),
                record_with_spans,
            )
        elif unknown_spans_error:
            raise unknown_spans_error
        elif not schema_and_record:
            if selected_span_keys:
                raise first_located_record.make_error(
                    f"{format_option('tag_column', selected_span_keys[0])} holds no spans"
                )
            if only_predictions_error:
                raise only_predictions_error
            schema_and_record = SpanRecordSchema(AnnotationFormat.GENERIC, {}), first_located_record
        schema, located_record = schema_and_record
        entities = located_record.record.get("entities")
        if selected_span_keys == ["entities"] and (
            not entities or key_detection.is_scored_entity_list(entities)
        ):
            schema = replace(schema, annotation_format=AnnotationFormat.SEQTAG)
        return schema, located_record

    @staticmethod
    def _should_read_as_label_studio_task(record: Record, selected_span_keys: list[str]) -> bool:
        """Whether the spans to read are the results of a Label Studio task."""
        if not key_detection.is_label_studio_task(record):
            return False
        if not selected_span_keys:
            return (
                bool(record.keys() & key_detection.LABEL_STUDIO_ANNOTATION_KEYS)
                or "text" not in record
            )
        return set(selected_span_keys) <= {
            *key_detection.LABEL_STUDIO_ANNOTATION_KEYS,
            "predictions",
        } and not any(
            key_detection.detect_span_fields(record.get(key)) for key in selected_span_keys
        )

    def _parse_sample_spans(self, schema: SpanRecordSchema, record: Record) -> list[RawSpan]:
        # Reading reports the error, with the record's number.
        with suppress(DataError):
            if schema.annotation_format is not AnnotationFormat.LABEL_STUDIO:
                return schema.parse_spans(record)
            if isinstance(annotations := schema.parse_gold_annotations(record), list):
                return [span for annotation in annotations for span in annotation.spans]
        return []

    def _resolve_content_key(self, located_record: _LocatedRecord) -> SpanRecordSchema:
        schema, options, record = self._schema, self._options, located_record.record
        spans = self._parse_sample_spans(schema, record)
        text_key = (
            options.text_column
            or key_detection.find_text_key(record, spans)
            or self._find_text_key_by_span_values(record)
        )
        word_list_keys = as_list(options.token_column) or as_list(
            key_detection.find_words_key(record)
        )
        if word_list_keys and self._offsets_index_words(
            located_record, spans, text_key, str(word_list_keys[0])
        ):
            return replace(schema, words_key=str(word_list_keys[0]))
        # Triples in a record with a word list may have inclusive or exclusive ends.
        is_content_key_ambiguous = word_list_keys and not key_detection.is_text_key_name(
            text_key or ""
        )
        if not text_key or (is_content_key_ambiguous and not options.text_column):
            hint = f"pass {format_option('text_column')} to name it, or {FROM_DATASET_HINT}"
            raise located_record.make_error(f"cannot determine which key holds the text; {hint}")
        return replace(schema, text_key=text_key)

    def _find_text_key_by_span_values(self, record: Record) -> str | None:
        """A span's `value` can identify the text. It is not validated, as Rasa normalizes it."""
        span_fields_by_key = {
            key: fields and fields._replace(quote="value")
            for key, fields in self._schema.span_fields_by_key.items()
        }
        schema = replace(self._schema, span_fields_by_key=span_fields_by_key)
        return key_detection.find_text_key(record, self._parse_sample_spans(schema, record))

    def _resolve_type_fields(self, located_record: _LocatedRecord) -> SpanRecordSchema:
        """Resolve which key of a span object holds its type, where several could."""
        schema, span_fields_by_key = self._schema, dict(self._schema.span_fields_by_key)
        if self._read_mode is ReadMode.WORDS:
            return schema
        type_field_by_key = _parse_tag_column_option(self._files, self._options)
        for span_key, fields in schema.span_fields_by_key.items():
            if not fields or fields.start == 0:
                continue
            if requested_type_field := type_field_by_key.get(span_key):
                span_fields_by_key[span_key] = fields._replace(type=requested_type_field)
                continue
            objects_with_text = self._iterate_span_objects(span_key, fields, [located_record])
            if schema.annotation_format is AnnotationFormat.PRODIGY or not any(
                key_detection.may_have_other_type_field(span_object, fields, covered_text)
                for span_object, covered_text in objects_with_text
            ):
                continue
            objects_with_text = self._iterate_span_objects(
                span_key, fields, _iterate_located_records(self._files)
            )
            type_fields = key_detection.find_type_fields(
                list(islice(objects_with_text, _TYPE_FIELD_SAMPLE_SPAN_COUNT))
            )
            if len(type_fields) > 1:
                choices_text = " or ".join(
                    format_option("tag_column", f"{span_key}.{type_field}")
                    for type_field in type_fields
                )
                raise located_record.make_error(
                    f"cannot determine which key holds a span's type; pass {choices_text}"
                )
            span_fields_by_key[span_key] = fields._replace(type=type_fields[0])
        return replace(schema, span_fields_by_key=span_fields_by_key)

    def _iterate_span_objects(
        self, span_key: str, fields: SpanFields, located_records: Iterable[_LocatedRecord]
    ) -> Iterator[tuple[Record, str]]:
        """Yield each span object under `span_key` that has a type, with the text that it covers."""
        for located_record in located_records:
            content = self._schema.get_content(located_record.record)
            for span_object in key_detection.as_item_list(located_record.record.get(span_key)):
                if not isinstance(span_object, dict) or span_object.get(fields.type) is None:
                    continue
                start, end = span_object.get(fields.start), span_object.get(fields.end)
                can_slice_content = (
                    isinstance(content, str | list) and type(start) is type(end) is int
                )
                covered_content = content[start:end] if can_slice_content else ""  # type: ignore[index]
                yield (
                    span_object,
                    covered_content
                    if isinstance(covered_content, str)
                    else " ".join(map(str, covered_content)),
                )

    def _offsets_index_words(
        self,
        located_record: _LocatedRecord,
        spans: list[RawSpan],
        text_key: str | None,
        words_key: str,
    ) -> bool:
        """Whether the offsets index the list of words, in a record that may also have a text."""
        tool, options = self._schema.annotation_format, self._options
        if tool is AnnotationFormat.GLINER or options.token_column is not None:
            return True
        if tool not in (AnnotationFormat.GENERIC, AnnotationFormat.SEQTAG) or options.text_column:
            return False
        if not (text_key and key_detection.is_text_key_name(text_key)):
            return True
        if not spans:
            # `seqtag tag` prefers the words of such a record to its text.
            return tool is AnnotationFormat.SEQTAG and key_detection.has_word_and_tag_lists(
                located_record.record
            )
        text = key_detection.get_record_text(located_record.record, text_key) or ""
        if any(span.end > len(located_record.record[words_key]) for span in spans):
            return False
        if spans[0].quoted_text is not None:
            return not all(matches_quoted_text(text, span) for span in spans)
        if all(is_on_word_boundaries(text, span, checks_unspaced_scripts=True) for span in spans):
            return False
        raise located_record.make_error(
            "the spans may count words or characters; "
            f"pass {format_option('token_column', words_key)} "
            f"for words, or {format_option('text_column', text_key)} for characters"
        )

    def read_documents(
        self, on_error: ErrorHandler, skipped_counts: Counter[str]
    ) -> Iterator[Document]:
        for file in self._files:
            for record_number, (line_number, record) in enumerate(file.record_stream(on_error), 1):
                try:
                    document_or_skip_reason = self._parse_record(
                        file, line_number, record_number, record
                    )
                except DataError as error:
                    on_error(FileError(file.name, line_number, f"record {record_number}: {error}"))
                    continue
                if isinstance(document_or_skip_reason, RecordSkipReason):
                    skipped_counts[document_or_skip_reason.value] += 1
                else:
                    yield document_or_skip_reason

    def _parse_record(
        self, file: RecordFile, line_number: int, record_number: int, record: Record
    ) -> Document | RecordSkipReason:
        schema = self._schema
        annotations = self._parse_annotations(record)
        if isinstance(annotations, RecordSkipReason):
            return annotations
        content = _validate_content(schema, schema.get_content(record))
        if self._is_any_label_studio_format and self.is_labeled:
            annotations = [
                self._select_spans_of_text_key(record, content, parsed_annotation)
                for parsed_annotation in annotations
            ]
        if file.annotator:
            annotations = [
                parsed_annotation._replace(
                    annotator_ids=(*parsed_annotation.annotator_ids, file.annotator)
                )
                for parsed_annotation in annotations
            ]
        deduplication_key = record.get("_input_hash", record.get("id"))
        if deduplication_key is None and any(
            annotation.annotator_ids for annotation in annotations
        ):
            deduplication_key = ""
        may_deduplicate = deduplication_key is not None and self._is_gold_read_mode
        document_id = _get_document_id(record, record_number)
        deduplication_key = str(deduplication_key) if may_deduplicate else None
        return Document(
            document_id,
            content,
            annotations,
            file.name,
            line_number,
            record_number,
            deduplication_key,
        )

    def _parse_annotations(self, record: Record) -> list[Annotation] | RecordSkipReason:
        schema = self._schema
        if not self.is_labeled:
            return [Annotation([])]
        if self._rejects_other_span_keys:
            self._reject_spans_under_other_keys(record)
        if not self._is_gold_read_mode:
            return [Annotation(schema.parse_predictions(record))]
        annotations = schema.parse_gold_annotations(record)
        keeps_empty_records = self._options.empty_records == "keep"
        return (
            [Annotation([])]
            if keeps_empty_records and annotations is RecordSkipReason.UNANNOTATED
            else annotations
        )

    def _reject_spans_under_other_keys(self, record: Record) -> None:
        """No record may have spans under a key that the schema does not read."""
        schema = self._schema
        if (
            self._has_label_studio_tasks
            and record.keys() & key_detection.LABEL_STUDIO_ANNOTATION_KEYS
        ):
            return
        if other_keys := key_detection.find_span_keys(record, schema.span_fields_by_key):
            quoted_keys = " and ".join(
                map(quote_excerpt, [*schema.span_fields_by_key, *other_keys])
            )
            raise DataError(
                f"there are spans under {quoted_keys}; pass {format_option('tag_column')} to choose"
            )
        if any(map(record.get, schema.span_fields_by_key)):
            return
        self._reject_unrecognized_span_lists(record)
        # If the record has an explicit empty span list, check only the conventional span keys.
        candidate_keys = (
            filter(record.get, key_detection.SPAN_KEYS) if schema.has_span_list(record) else record
        )
        key = key_detection.find_unknown_span_key(record, candidate_keys)
        if key is not None:
            raise DataError(_describe_unknown_spans(record, key))

    def _reject_unrecognized_span_lists(self, record: Record) -> None:
        """Offsets in a record without spans are metadata if a record with spans has their key."""
        schema = self._schema
        if not isinstance(text := schema.get_content(record), str):
            return
        for key_path in key_detection.find_word_aligned_list_paths(
            record, text, self._metadata_paths
        ):
            if key_path not in self._unrecognized_span_paths and any(
                key_detection.get_nested_value(located_record.record, key_path) is not None
                and any(map(located_record.record.get, schema.span_fields_by_key))
                for located_record in _iterate_located_records(self._files)
            ):
                self._metadata_paths.add(key_path)
                continue
            self._unrecognized_span_paths.add(key_path)
            value_excerpt = quote_excerpt(key_detection.get_nested_value(record, key_path), 90)
            span_key = next(iter(schema.span_fields_by_key))
            tag_column_option = format_option("tag_column", span_key)
            raise DataError(
                f"{quote_excerpt('.'.join(map(str, key_path)))} is {value_excerpt}, "
                "which is not a known shape "
                f"of spans; {f'pass {tag_column_option} to ignore it or, ' if span_key else ''}"
                f"{FROM_DATASET_HINT}"
            )

    def _select_spans_of_text_key(
        self, record: Record, content: TextOrWords, annotation: Annotation
    ) -> Annotation:
        """A Label Studio task may show several texts, each with its own spans."""
        text, text_key, spans = str(content), self._schema.text_key, annotation.spans
        is_path_or_url = _UPLOAD_PATH_PATTERN.fullmatch(text) or (
            spans and _URL_PATTERN.fullmatch(text)
        )
        if is_path_or_url and not any(
            span.quoted_text and matches_quoted_text(text, span) for span in spans
        ):
            raise DataError(
                f"the text {quote_excerpt(text)} is the path of an uploaded file, "
                "which the export does "
                f"not contain; read each file yourself and, {FROM_DATASET_HINT}"
            )
        other_field_spans = [
            span
            for span in spans
            if span.annotated_field not in (None, text_key)
            and isinstance(record["data"].get(span.annotated_field), str)
            and not (span.quoted_text and matches_quoted_text(text, span))
        ]
        if not other_field_spans:
            return annotation
        if not self._options.text_column:
            quoted_keys = (
                f"{quote_excerpt(text_key)} and "
                f"{quote_excerpt(other_field_spans[0].annotated_field)}"
            )
            raise DataError(
                f"there are spans on {quoted_keys}; pass {format_option('text_column')} to choose"
            )
        return annotation._replace(spans=[span for span in spans if span not in other_field_spans])


def _iterate_located_records(files: Sequence[RecordFile]) -> Iterator[_LocatedRecord]:
    return (
        _LocatedRecord(file.name, *numbered_record)
        for file in files
        for numbered_record in file.record_stream(ignore_error)
    )


def _parse_tag_column_option(
    files: Sequence[RecordFile], options: CorpusOptions
) -> dict[str, str | None]:
    """Return each span key that `tag_column` names, with the type field of a `KEY.FIELD` value."""
    type_field_by_key: dict[str, str | None] = {}
    for option_value in map(str, as_list(options.tag_column)):
        span_key, _, type_field = option_value.rpartition(".")
        records = (
            (located_record.record for located_record in _iterate_located_records(files))
            if span_key
            else ()
        )
        record = next(
            (
                candidate
                for candidate in records
                if option_value in candidate or key_detection.as_item_list(candidate.get(span_key))
            ),
            None,
        )
        if record is None or option_value in record:
            type_field_by_key[option_value] = None
        else:
            type_field_by_key[span_key] = type_field
    return type_field_by_key


def _select_span_keys(files: Sequence[RecordFile], options: CorpusOptions) -> list[str]:
    """Return the span keys that `tag_column`, `seqtag tag` or the read mode select, if any."""
    if options.tag_column is not None:
        return list(_parse_tag_column_option(files, options))
    if (first_located_record := next(_iterate_located_records(files), None)) is None:
        return []
    needs_predictions = get_read_mode(options) is ReadMode.PREDICTIONS
    if isinstance(first_located_record.record.get("entities"), list):
        entity_lists = (
            located_record.record.get("entities")
            for located_record in _iterate_located_records(files)
        )
        entities = next(filter(None, entity_lists), None)
        if key_detection.is_scored_entity_list(entities) or (
            needs_predictions and entities is None
        ):
            return ["entities"]
    if not needs_predictions:
        return []
    prediction_keys: dict[str, None] = {}
    has_task_predictions = False
    for located_record in _iterate_located_records(files):
        has_task_predictions = has_task_predictions or bool(
            located_record.record.get("predictions")
        )
        for key, value in located_record.record.items():
            if key in prediction_keys or not key_detection.is_prediction_key(key):
                continue
            has_spans = key_detection.detect_span_fields(value) or key_detection.contains_offsets(
                value
            )
            if key == "predictions" or isinstance(value, list) or has_spans:
                prediction_keys[key] = None
    if key_detection.is_label_studio_task(first_located_record.record) and not has_task_predictions:
        hint = f"to score its annotations, pass {format_option('tag_column', 'annotations')}"
        raise first_located_record.make_error(f"no Label Studio task has 'predictions'; {hint}")
    if len(prediction_keys) > 1 and not key_detection.has_word_and_tag_lists(
        first_located_record.record
    ):
        quoted_keys = " and ".join(map(quote_excerpt, prediction_keys))
        raise first_located_record.make_error(
            f"there are predictions under {quoted_keys}; pass {format_option('tag_column')}"
        )
    return list(prediction_keys)


def _describe_unknown_spans(record: Record, key: str) -> str:
    return (
        f"{quote_excerpt(key)} is {quote_excerpt(record[key], 90)}, "
        f"which is not a known shape of spans; {FROM_DATASET_HINT}"
    )


def _reject_sagemaker_manifest(located_record: _LocatedRecord) -> None:
    keys = located_record.record.keys()
    if keys & {"source", "source-ref"} and any(str(key).endswith("-metadata") for key in keys):
        reason = f"SageMaker Ground Truth manifests are not supported; {FROM_DATASET_HINT}"
        raise located_record.make_error(reason)


@lru_cache(maxsize=64)
def _find_document_id_key(keys: tuple[str, ...]) -> str | None:
    index = find_column_by_name(keys, DOCUMENT_COLUMN_NAMES)
    return None if index is None else keys[index]


def _get_document_id(record: Record, record_number: int) -> str:
    raw_id = record.get("id")
    if raw_id is None and (id_key := _find_document_id_key(tuple(record))) is not None:
        raw_id = record[id_key]
    document_id = str(record_number - 1 if raw_id is None else raw_id)
    if not _is_valid_unicode(document_id):
        raise DataError(f"the id {quote_excerpt(document_id)} is not valid text; correct it")
    return document_id


def _validate_content(schema: SpanRecordSchema, content: object) -> TextOrWords:
    if schema.words_key is None:
        if isinstance(content, str) and _is_valid_unicode(content):
            return content
    elif isinstance(content, list) and all(isinstance(word, str) for word in content):
        joined_text = "".join(content)
        if _is_valid_unicode(joined_text) and "\0" not in joined_text:
            return content
    quoted_key = quote_excerpt(schema.words_key or schema.text_key)
    raise DataError(
        f"{quoted_key} is {quote_excerpt(content)}, which is not valid text; correct it"
    )


def _is_valid_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeError:
        return False
