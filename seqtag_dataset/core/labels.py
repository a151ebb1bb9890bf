"""Scheme-independent tags, their decoding into spans, and their label ids.

A token classifier has one label for each word, however many spans contain it. The joined label
`I-ORG|B-LOC` is a word that continues an organization and begins a location inside it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count, zip_longest
from typing import NamedTuple

from .spans import Span, make_overlap_error, sort_spans, split_nesting_levels


class Tag(NamedTuple):
    """A scheme-independent tag. A word outside every entity has `None` instead."""

    position_letter: str
    """The word's position in its span: `B` (first), `I` (inner), `E` (last) or `S` (only)."""
    type: str
    original_type: str = ""
    """The type before `label_map`, so that merging two types does not merge their spans."""


def tags_to_spans(tags: Sequence[Tag | None]) -> list[Span]:
    """Find spans as conlleval does: a tag that cannot continue an entity starts one.

    >>> tags_to_spans([Tag("I", "PER"), Tag("I", "PER"), None, Tag("S", "LOC")])
    [Span(start=0, end=2, type='PER'), Span(start=3, end=4, type='LOC')]
    """
    spans: list[Span] = []
    start = end = 0
    span_type = ""
    continuable_type = previous_original_type = None
    for word_index in compress(count(), tags):
        position_letter, type_, original_type = tags[word_index]  # type: ignore[misc]
        if (
            word_index != end
            or type_ != continuable_type
            or original_type != previous_original_type
            or position_letter not in "IE"
        ):
            if end:
                spans.append(Span(start, end, span_type))
            start, span_type = word_index, type_
        end, previous_original_type = word_index + 1, original_type
        continuable_type = type_ if position_letter in "BI" else None
    if end:
        spans.append(Span(start, end, span_type))
    return spans


class TagVocabulary:
    """The ids of the IOB2 tags of a set of types: `O`, then `B-` and `I-` for each type."""

    def __init__(self, types: Iterable[str]) -> None:
        self.types = sorted(types)
        self.tags: list[Tag | None] = [
            None,
            *(Tag(position_letter, type_) for type_ in self.types for position_letter in "BI"),
        ]
        self.names = [f"{tag.position_letter}-{tag.type}" if tag else "O" for tag in self.tags]
        self.begin_tag_id_by_type = {type_: 2 * index + 1 for index, type_ in enumerate(self.types)}

    def spans_to_ids(self, spans: Iterable[Span], word_count: int) -> list[int]:
        tag_ids, previous_span_end = [0] * word_count, 0
        for start, end, type_ in spans:
            if start < previous_span_end:
                raise make_overlap_error(Span(start, end, type_))
            previous_span_end = end
            tag_ids[start] = begin_tag_id = self.begin_tag_id_by_type[type_]
            if end - start > 1:
                tag_ids[start + 1 : end] = [begin_tag_id + 1] * (end - start - 1)
        return tag_ids

    def levels_to_spans(self, tag_ids_by_level: Sequence[Iterable[int]]) -> list[Span]:
        if len(tag_ids_by_level) == 1:
            return self.ids_to_spans(tag_ids_by_level[0])
        return sort_spans(
            {span for tag_ids in tag_ids_by_level for span in self.ids_to_spans(tag_ids)}
        )

    def ids_to_spans(self, tag_ids: Iterable[int]) -> list[Span]:
        tags = self.tags
        return tags_to_spans([tags[tag_id] for tag_id in tag_ids])


_TAG_SEPARATOR_PATTERN = re.compile(r"\|(?=[BI]-)")


def split_nested_span_label(label: str) -> list[str]:
    return _TAG_SEPARATOR_PATTERN.split(label)


def iter_nested_span_labels(spans: Sequence[Span]) -> Iterator[str]:
    """Yield every joined label that these spans could need, in word or character offsets."""
    enclosing_spans: list[Span] = []
    for span in spans:
        enclosing_spans = [
            *(outer_span for outer_span in enclosing_spans if outer_span.end > span.start),
            span,
        ]
        if len(enclosing_spans) > 1:
            yield "|".join(
                f"{'B' if enclosing_span.start == span.start else 'I'}-{enclosing_span.type}"
                for enclosing_span in enclosing_spans
            )
            yield "|".join(f"I-{enclosing_span.type}" for enclosing_span in enclosing_spans)


class LabelVocabulary:
    """The IOB2 tags with the ids of the tag vocabulary, then the joined labels."""

    def __init__(self, tag_vocabulary: TagVocabulary, nested_span_labels: Sequence[str]) -> None:
        self._tag_vocabulary = tag_vocabulary
        self.names = [*tag_vocabulary.names, *nested_span_labels]
        id_by_tag = {tag_string: index for index, tag_string in enumerate(tag_vocabulary.names)}
        self._tag_ids_by_label_id = [(index,) for index in id_by_tag.values()] + [
            tuple(id_by_tag[tag_name] for tag_name in split_nested_span_label(label))
            for label in nested_span_labels
        ]
        self._label_id_by_tag_ids = {
            label_tag_ids: index for index, label_tag_ids in enumerate(self._tag_ids_by_label_id)
        }
        self.has_nested_labels = bool(nested_span_labels)

    @property
    def tags_by_label_id(self) -> list[list[Tag | None]]:
        return [
            [self._tag_vocabulary.tags[tag_id] for tag_id in label_tag_ids]
            for label_tag_ids in self._tag_ids_by_label_id
        ]

    @property
    def continuation_label_ids(self) -> list[int]:
        """For each label, the label id of its word's later tokens: an odd `B-` id plus 1."""
        return [
            self._find_longest_prefix_label_id(tag_id + tag_id % 2 for tag_id in label_tag_ids)
            for label_tag_ids in self._tag_ids_by_label_id
        ]

    def spans_to_ids(self, spans: Sequence[Span], word_count: int) -> list[int]:
        if not self.has_nested_labels:
            return self._tag_vocabulary.spans_to_ids(spans, word_count)
        tag_ids_by_level = (
            self._tag_vocabulary.spans_to_ids(level_spans, word_count)
            for level_spans in split_nesting_levels(spans)
        )
        return list(map(self._find_longest_prefix_label_id, zip(*tag_ids_by_level, strict=True)))

    def ids_to_spans(self, label_ids: Sequence[int]) -> list[Span]:
        tag_ids_by_level = zip_longest(
            *(self._tag_ids_by_label_id[label_id] for label_id in label_ids), fillvalue=0
        )
        return self._tag_vocabulary.levels_to_spans(list(tag_ids_by_level))

    def _find_longest_prefix_label_id(self, tag_ids: Iterable[int]) -> int:
        """Drop the innermost tags until the combination is a label of the corpus."""
        label_tag_ids = tuple(tag_ids)
        while label_tag_ids not in self._label_id_by_tag_ids:
            label_tag_ids = label_tag_ids[:-1]
        return self._label_id_by_tag_ids[label_tag_ids]
