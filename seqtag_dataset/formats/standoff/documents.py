"""Raw documents and spans, and selecting the gold annotation among several of one text."""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from ...core.sentence import Offsets
from ...errors import DataError, format_option, quote_excerpt

TextOrWords = str | list[str]
"""A text, or a list of words if the offsets count words."""


class RawSpan(NamedTuple):
    """A span as written: its offsets are in the file's unit, and are not yet validated."""

    start: int
    end: int
    type: str
    quoted_text: str | None = None
    """The covered text, if the file states it."""
    gap_ranges: tuple[tuple[int, int], ...] = ()
    """The ranges between the fragments of a brat span."""
    annotated_field: str | None = None
    """Label Studio's `to_name`: the field that was annotated."""
    score: float | None = None
    """The tagger's confidence, in a file that `seqtag tag` wrote."""
    splits_character: bool = False
    """An offset in the file's unit points inside a character."""


class Annotation(NamedTuple):
    """One annotator's spans for one text."""

    spans: list[RawSpan]
    annotator_ids: tuple[str, ...] = ()
    """The annotator's id and email address, if the file has them."""
    is_reviewed: bool = False
    """The file states that the text was reviewed, so an empty list means "no entities"."""
    is_ground_truth: bool = False
    is_partial: bool = False
    """The annotator's other spans are in other records, as in Prodigy's binary mode."""
    prodigy_task_hash: str | None = None
    """Prodigy's `_task_hash`. `None` for other tools."""


class Tokenization(NamedTuple):
    """The words and sentences of a text, if its file defines them."""

    word_offsets: list[Offsets]
    sentence_starts: list[int] | None
    """Character offsets. `None` leaves the boundaries to the sentence splitter."""


class Document(NamedTuple):
    id: str
    content: TextOrWords
    annotations: list[Annotation]
    file_name: str
    line_number: int | None = None
    record_number: int | None = None
    """1-based."""
    deduplication_key: str | None = None
    """Records with equal `deduplication_key` and `content` are duplicates."""
    tokenization: Tokenization | None = None


class RecordSkipReason(Enum):
    """Why a record is skipped. The values are the keys in `seqtag check --json`."""

    UNANNOTATED = "unannotated record"
    CANCELLED = "cancelled record"
    REJECTED = "rejected record"
    IGNORED = "ignored record"
    REPEATED = "repeated record"
    EMPTY = "empty record"
    BLANK_TEXT = "blank text"


def select_gold_spans(
    annotations: Sequence[Annotation], preferred_annotators: Sequence[str]
) -> list[RawSpan]:
    """Return a document's gold spans. `preferred_annotators` is in order of preference."""
    if len(annotations) == 1:
        return annotations[0].spans
    annotations = _merge_prodigy_annotations(annotations)
    # doccano exports an empty copy for each member who never opened the text.
    reviewed_annotations = [
        annotation for annotation in annotations if annotation.spans or annotation.is_reviewed
    ]
    for annotator_name in preferred_annotators:
        if matching_annotations := [
            annotation
            for annotation in reviewed_annotations
            if annotator_name in annotation.annotator_ids
        ]:
            if len({annotation.prodigy_task_hash for annotation in matching_annotations}) > 1:
                raise _make_conflict_error(matching_annotations)
            return matching_annotations[-1].spans
    gold_candidates = [
        annotation for annotation in reviewed_annotations if annotation.is_ground_truth
    ]
    gold_candidates = gold_candidates or [
        annotation for annotation in reviewed_annotations if annotation.spans
    ]
    if len(set(map(_get_span_set, gold_candidates))) > 1:
        raise _make_conflict_error(gold_candidates)
    return gold_candidates[0].spans if gold_candidates else []


def _make_conflict_error(annotations: Sequence[Annotation]) -> DataError:
    annotator_names = list(
        dict.fromkeys(
            annotator_name
            for annotation in annotations
            for annotator_name in annotation.annotator_ids[-1:]
        )
    )
    hint = "merge its records into one that has all the correct spans"
    if len(annotator_names) > 1:
        choices_text = ", ".join(map(quote_excerpt, annotator_names))
        hint = f"pass {format_option('annotator')} to select one of {choices_text}"
    elif annotator_names and len({annotation.prodigy_task_hash for annotation in annotations}) == 1:
        hint += (
            f", or pass {format_option('annotator', annotator_names[0])} to use that annotator's "
            "last one"
        )
    return DataError(f"the annotations of its text differ; {hint}")


def _get_span_set(annotation: Annotation) -> frozenset[tuple[int, int, str]]:
    return frozenset(span[:3] for span in annotation.spans)


def _merge_prodigy_annotations(annotations: Sequence[Annotation]) -> list[Annotation]:
    """Merge each annotator's binary answers, and the passes that only add to the previous one."""
    partial_spans_by_annotator = defaultdict[tuple[str, ...], list[RawSpan]](list)
    for annotation in annotations:
        if annotation.is_partial:
            partial_spans_by_annotator[annotation.annotator_ids] += annotation.spans
    merged_annotations = [
        Annotation(spans, annotator_ids, prodigy_task_hash="")
        for annotator_ids, spans in partial_spans_by_annotator.items()
    ]
    last_index_by_annotator = {
        annotation.annotator_ids: last_index
        for last_index, annotation in enumerate(merged_annotations)
    }
    for annotation in (annotation for annotation in annotations if not annotation.is_partial):
        last_index = (
            None
            if annotation.prodigy_task_hash is None
            else last_index_by_annotator.get(annotation.annotator_ids)
        )
        if (
            last_index is not None
            and (spans := _merge_annotation_passes(merged_annotations[last_index], annotation))
            is not None
        ):
            merged_annotations[last_index] = annotation._replace(spans=spans)
        else:
            last_index_by_annotator[annotation.annotator_ids] = len(merged_annotations)
            merged_annotations.append(annotation)
    return merged_annotations


def _merge_annotation_passes(
    earlier_annotation: Annotation, later_annotation: Annotation
) -> list[RawSpan] | None:
    """Return the spans of both, or `None` if the later one may correct the earlier one."""
    earlier_spans, later_spans = _get_span_set(earlier_annotation), _get_span_set(later_annotation)
    # Records without an annotator may come from annotators who disagree.
    if earlier_spans == later_spans or (
        later_annotation.annotator_ids and earlier_spans < later_spans
    ):
        return later_annotation.spans
    if (
        not later_annotation.spans
        and later_annotation.annotator_ids
        and later_annotation.prodigy_task_hash == earlier_annotation.prodigy_task_hash
    ):
        return None
    if {span.type for span in earlier_annotation.spans} & {
        span.type for span in later_annotation.spans
    }:
        return None
    has_overlap = any(
        earlier_span.start < later_span.end and later_span.start < earlier_span.end
        for earlier_span in earlier_annotation.spans
        for later_span in later_annotation.spans
    )
    return None if has_overlap else earlier_annotation.spans + later_annotation.spans
