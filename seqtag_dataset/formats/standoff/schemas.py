"""The schema of a file of JSON records: which keys hold the text, the spans and their fields."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ...errors import DataError, quote_excerpt
from ..json_files import Record, SpacyPairRecord
from .documents import Annotation, RawSpan, RecordSkipReason
from .key_detection import (
    LABEL_STUDIO_ANNOTATION_KEYS,
    SpanFields,
    as_item_list,
    get_text_fields,
    parse_list_literal,
)

FROM_DATASET_HINT = (
    "to read another shape, turn each record into a text and its spans:\n"
    '    rows = [{"text": ..., "spans": [{"start": 0, "end": 3, "type": "PER"}]} for r in ...]\n'
    "    data = seqtag_dataset.from_dataset(rows)"
)
OFFSET_UNIT_KEY = "seqtag_offsets"
"""The key of `meta` under which `seqtag tag --format doccano` states its offset unit."""
_INTEGER_PATTERN = re.compile(r"-?[0-9]{1,15}")
_PRODIGY_ANSWERS = ("accept", "reject", "ignore")


class AnnotationFormat(Enum):
    """The conventions that a file follows. The values are shown by `seqtag check`."""

    LABEL_STUDIO = "Label Studio JSON"
    LABEL_STUDIO_MIN = "Label Studio JSON-MIN"
    GLINER = "GLiNER"
    SPACY = "spaCy pairs"
    PRODIGY = "Prodigy"
    DOCCANO = "doccano"
    SEQTAG = "tagged documents"
    GENERIC = "entity objects"


_LABEL_STUDIO_REGION_FIELDS = SpanFields("start", "end", "labels", "text")


@dataclass(frozen=True)
class SpanRecordSchema:
    annotation_format: AnnotationFormat
    span_fields_by_key: Mapping[str, SpanFields | None]
    """For each key that holds spans, their fields: `None` if no record has a span there."""
    text_key: str | None = None
    words_key: str | None = None
    """Set in place of `text_key` if the offsets count words."""

    def get_content(self, record: Record) -> object:
        if self.words_key:
            return record.get(self.words_key)
        if self.annotation_format is AnnotationFormat.LABEL_STUDIO and isinstance(
            task_data := record.get("data"), dict
        ):
            return task_data.get(self.text_key)
        key = self.text_key or ""
        return record[key] if key in record else get_text_fields(record).get(key)

    def has_span_list(self, record: Record) -> bool:
        """Whether `record` has a value, even an empty list, under one of the span keys."""
        return [*map(record.get, self.span_fields_by_key)].count(None) < len(
            self.span_fields_by_key
        )

    def parse_gold_annotations(self, record: Record) -> list[Annotation] | RecordSkipReason:
        if self.annotation_format is AnnotationFormat.LABEL_STUDIO:
            return self._parse_label_studio_task(record)
        if self.annotation_format is AnnotationFormat.LABEL_STUDIO_MIN:
            if record.get("annotation_id") is None:
                return RecordSkipReason.UNANNOTATED
            annotator_ids = _parse_annotator_ids(record.get("annotator"))
            return [Annotation(self.parse_spans(record), annotator_ids, is_reviewed=True)]
        prodigy_answer = (
            record.get("answer") if self.annotation_format is not AnnotationFormat.SEQTAG else None
        )
        if prodigy_answer in ("reject", "ignore"):
            return (
                RecordSkipReason.REJECTED
                if prodigy_answer == "reject"
                else RecordSkipReason.IGNORED
            )
        if record.get("status") == "Discarded" and record.keys() >= {"annotation", "prediction"}:
            # Argilla 1 keeps the annotation of a discarded record.
            return RecordSkipReason.REJECTED
        # Prodigy omits an empty list, but states that the record was accepted.
        is_accepted = prodigy_answer == "accept"
        spans = self.parse_spans(record)
        if not (spans or is_accepted or self.has_span_list(record)):
            return RecordSkipReason.UNANNOTATED
        annotator_id = (
            record.get("_annotator_id") or record.get("_session_id") or record.get("annotator")
        )
        is_reviewed = is_accepted or self.annotation_format is AnnotationFormat.SEQTAG
        is_partial = record.get("_view_id") == "ner"
        task_hash = str(record.get("_task_hash")) if is_accepted else None
        return [
            Annotation(
                spans, _parse_annotator_ids(annotator_id), is_reviewed, False, is_partial, task_hash
            )
        ]

    def parse_predictions(self, record: Record) -> list[RawSpan]:
        """Return the predicted spans, whatever the record's annotation status."""
        if self.annotation_format is not AnnotationFormat.LABEL_STUDIO:
            if self.annotation_format is AnnotationFormat.SEQTAG and record.get("entities") is None:
                raise DataError("the key 'entities' is missing; tag the record again")
            return self.parse_spans(record)
        predictions = [
            prediction
            for key in self.span_fields_by_key
            for prediction in _get_object_list(record, key)
        ]
        return _parse_label_studio_regions(predictions[-1]) if predictions else []

    def parse_spans(self, record: Record) -> list[RawSpan]:
        spans: list[RawSpan] = []
        for span_key, fields in self.span_fields_by_key.items():
            value = record.get(span_key)
            if not isinstance(value, (list, tuple, dict)):
                if value in (None, ""):
                    continue
                if (parsed_list := parse_list_literal(value)) is None:
                    raise DataError(
                        f"{quote_excerpt(span_key)} is {quote_excerpt(value)}; "
                        "it must be a list of spans"
                    )
                value = parsed_list
            for span_item in as_item_list(value):
                spans += _parse_span(
                    span_item, fields, self.annotation_format is AnnotationFormat.SEQTAG
                )
        if self.annotation_format is AnnotationFormat.GLINER:
            return [span._replace(end=span.end + 1) for span in spans]
        return spans

    def _parse_label_studio_task(self, record: Record) -> list[Annotation] | RecordSkipReason:
        annotation_keys = (
            LABEL_STUDIO_ANNOTATION_KEYS
            if self.span_fields_by_key.keys() & LABEL_STUDIO_ANNOTATION_KEYS
            else self.span_fields_by_key
        )
        raw_annotations = [
            raw_annotation
            for key in annotation_keys
            for raw_annotation in _get_object_list(record, key)
        ]
        annotations = [
            Annotation(
                _parse_label_studio_regions(raw_annotation),
                _parse_annotator_ids(raw_annotation.get("completed_by")),
                is_reviewed=True,
                is_ground_truth=bool(
                    raw_annotation.get("ground_truth") or raw_annotation.get("honeypot")
                ),
            )
            for raw_annotation in raw_annotations
            if not (raw_annotation.get("was_cancelled") or raw_annotation.get("skipped"))
        ]
        return annotations or (
            RecordSkipReason.CANCELLED if raw_annotations else RecordSkipReason.UNANNOTATED
        )


def detect_annotation_format(
    record: Record, span_fields_by_key: Mapping[str, SpanFields | None]
) -> AnnotationFormat | None:
    """Return the format whose marker keys `record` has, or `None` if it has none and no spans."""
    if "annotation_id" in record:
        return AnnotationFormat.LABEL_STUDIO_MIN
    if record.keys() >= {"tokenized_text", "ner"}:
        return AnnotationFormat.GLINER
    if isinstance(record, SpacyPairRecord):
        return AnnotationFormat.SPACY
    if record.get("answer") in _PRODIGY_ANSWERS:
        return AnnotationFormat.PRODIGY
    if any(
        fields and fields.start in (0, "start_offset") for fields in span_fields_by_key.values()
    ):
        return AnnotationFormat.DOCCANO
    return AnnotationFormat.GENERIC if any(span_fields_by_key.values()) else None


def _get_object_list(parent: Record, key: str) -> list[Record]:
    value = [] if parent.get(key) is None else parent[key]
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise DataError(
            f"{quote_excerpt(key)} is {quote_excerpt(value)}; it must be a list of objects"
        )
    return value


def _parse_annotator_ids(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    identifiers = (value.get("id"), value.get("email")) if isinstance(value, dict) else (value,)
    return tuple(str(identifier) for identifier in identifiers if identifier is not None)


def _parse_label_studio_regions(annotation: Record) -> list[RawSpan]:
    """Return the spans of a Label Studio annotation, without its choices, ratings and relations."""
    if "result" not in annotation:
        raise DataError(
            f"the annotation {quote_excerpt(annotation)} has no key 'result'; correct it"
        )
    results = _get_object_list(annotation, "result")
    for result in results:
        if not isinstance(result.get("type"), str) or not isinstance(result.get("value", {}), dict):
            raise DataError(f"the result {quote_excerpt(result, 90)} needs a 'type' and a 'value'")
    labeled_region_ids = {
        str(region.get("id")) for region in results if region["type"].endswith("labels")
    }
    spans: list[RawSpan] = []
    for result in results:
        result_type, result_value, annotated_field = (
            result["type"],
            result.get("value", {}),
            result.get("to_name"),
        )
        # A note or a rating on a region does not make it an entity.
        type_key = (
            result_type if result_type.endswith(("labels", "taxonomy", "choices")) else "labels"
        )
        is_typed_region = "start" in result_value and (
            type_key == result_type or "labels" in result_value
        )
        if result_type.endswith("labels") or (
            is_typed_region and str(result.get("id")) not in labeled_region_ids
        ):
            entity_types = result_value.get(type_key, result_value.get("labels")) or []
            if isinstance(entity_types, list):
                # A taxonomy gives the path to each type.
                entity_types = [
                    (type_or_path or [""])[-1] if isinstance(type_or_path, list) else type_or_path
                    for type_or_path in entity_types
                ]
            annotated_field = annotated_field if isinstance(annotated_field, str) else None
            spans += _parse_span(
                {**result_value, "labels": entity_types},
                _LABEL_STUDIO_REGION_FIELDS,
                annotated_field=annotated_field,
            )
    return spans


def _parse_span(
    span_item: Any,
    fields: SpanFields | None,
    reads_score: bool = False,
    annotated_field: str | None = None,
) -> Iterator[RawSpan]:
    """Yield one span for each type of `span_item`, which must have the file's `fields`."""
    start = end = entity_types = quoted_text = score = None
    if fields and fields.start == 0:
        if isinstance(span_item, (list, tuple)) and len(span_item) == 3:
            start, end, entity_types = span_item
    elif fields and isinstance(span_item, dict):
        if span_item.get("answer") in ("reject", "ignore"):
            return
        start, end, entity_types = (
            span_item.get(fields.start),
            span_item.get(fields.end),
            span_item.get(fields.type),
        )
        quoted_text = (
            span_item[fields.quote] if isinstance(span_item.get(fields.quote), str) else None
        )
        if reads_score and isinstance(span_item.get("score"), int | float):
            score = span_item["score"]
    if isinstance(span_item, dict) and "startOffset" in span_item and "start" in span_item:
        raise DataError(
            "Label Studio's HTML and paragraph tasks are not supported, as their offsets are "
            f"relative to elements; {FROM_DATASET_HINT}"
        )
    if type(start) is not int or type(end) is not int:
        start, end = _parse_offset(start), _parse_offset(end)
    if start is None or end is None or entity_types is None:
        expected_keys_hint = ""
        if fields and fields.start != 0:
            expected_keys_hint = f", under the keys {', '.join(map(repr, fields[:3]))}"
        raise DataError(
            f"the span {quote_excerpt(span_item, 90)} needs a start, an end and a type"
            f"{expected_keys_hint}; correct it, "
            "or convert the records and pass them to from_dataset"
        )
    for entity_type in (
        (entity_types or [""]) if isinstance(entity_types, list) else (entity_types,)
    ):
        if not isinstance(entity_type, (str, int)) or isinstance(entity_type, bool):
            raise DataError(f"the type {quote_excerpt(entity_type)} is not a name; correct it")
        yield RawSpan(start, end, str(entity_type), quoted_text, (), annotated_field, score)


def _parse_offset(value: object) -> int | None:
    integer_text = str(value).removesuffix(".0")
    return int(integer_text) if _INTEGER_PATTERN.fullmatch(integer_text) else None
