"""Aligning gold and predicted spans by characters, whatever their word and sentence boundaries."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ..core.sentence import Sentence
from ..core.sentence_splitting import split_text
from ..core.spans import Span


class SourceLocation(NamedTuple):
    """The file and character offset of a gold sentence or text."""

    file_name: str
    text_offset: int = 0
    """The index in its document of the first character of its `text`."""


class DocumentSegment(NamedTuple):
    """Adjacent sentences of one document, concatenated; or one sentence that has no `text`."""

    sentence: Sentence
    source_location: SourceLocation


class Alignment(NamedTuple):
    """Parallel lists, in which a gold and a predicted sentence have the same words."""

    gold_sentences: Sequence[Sentence]
    predicted_sentences: Sequence[Sentence]
    source_locations: Sequence[SourceLocation]

    def get_document_keys(self) -> list[tuple[str, int | str]]:
        locations_and_sentences = zip(self.source_locations, self.gold_sentences, strict=True)
        return [
            (location.file_name, sentence.document)
            for location, sentence in locations_and_sentences
        ]


def get_text_offset(sentence: Sentence) -> int | None:
    """The index of `sentence.text` in its document; `None` without a text or with edited words."""
    text, words, offsets = sentence.text, sentence.words, sentence.offsets
    if text is None or len(offsets) != len(words):
        return None
    text_offset = offsets[0][0] - text.find(words[0])
    return (
        text_offset
        if [text[start - text_offset : end - text_offset] for start, end in offsets] == words
        else None
    )


def build_document_segments(
    sentences: Sequence[Sentence], file_names: Sequence[str] | None = None
) -> list[DocumentSegment]:
    """Rebuild texts from sentences in any order, so that gold spans do not decide their splitting.

    Segments are in the order of their first sentences, and offsets count in the segment's text.
    """
    file_names = file_names or [""] * len(sentences)
    segment_by_first_index: dict[int, DocumentSegment] = {}
    text_offset_by_index: dict[int, int] = {}
    for index, sentence in enumerate(sentences):
        if (text_offset := get_text_offset(sentence)) is None:
            textless_sentence = sentence._replace(text=None, offsets=())
            segment_by_first_index[index] = DocumentSegment(
                textless_sentence, SourceLocation(file_names[index])
            )
        else:
            text_offset_by_index[index] = text_offset
    sentence_index_groups: list[list[int]] = []
    # Maps a document and end offset to the groups of rows that end there, keyed by last index.
    groups_by_end_offset: defaultdict[tuple[object, int], dict[int, list[int]]] = defaultdict(dict)
    for index in sorted(text_offset_by_index, key=text_offset_by_index.__getitem__):
        sentence = sentences[index]
        document_key = file_names[index], sentence.prompt, sentence.document
        if preceding_groups := groups_by_end_offset.get(
            (document_key, text_offset_by_index[index])
        ):
            # Texts may share a document id, so the preceding row has priority.
            index_group = preceding_groups.pop(
                index - 1 if index - 1 in preceding_groups else next(iter(preceding_groups))
            )
        else:
            sentence_index_groups.append(index_group := [])
        index_group.append(index)
        groups_by_end_offset[document_key, text_offset_by_index[index] + len(sentence.text or "")][
            index
        ] = index_group
    for index_group in sentence_index_groups:
        location = SourceLocation(file_names[index_group[0]], text_offset_by_index[index_group[0]])
        segment_by_first_index[index_group[0]] = DocumentSegment(
            concatenate_sentences(
                [sentences[sentence_index] for sentence_index in index_group], location.text_offset
            ),
            location,
        )
    return [segment_by_first_index[index] for index in sorted(segment_by_first_index)]


def concatenate_sentences(sentences: Sequence[Sentence], text_offset: int = 0) -> Sentence:
    """Concatenate adjacent sentences, and subtract `text_offset` from their offsets."""
    words: list[str] = []
    spans: list[Span] = []
    for sentence in sentences:
        spans += (span.shift_by(len(words)) for span in sentence.spans or ())
        words += sentence.words
    return Sentence(
        words,
        spans,
        sentences[0].prompt,
        sentences[0].document,
        [line_number for sentence in sentences for line_number in sentence.line_numbers],
        offsets=[
            (start - text_offset, end - text_offset)
            for source_sentence in sentences
            for start, end in source_sentence.offsets
        ],
        text="".join(sentence.text or "" for sentence in sentences),
        scores=[score for sentence in sentences for score in sentence.scores],
    )


def align_segments(
    segments: Sequence[DocumentSegment], *system_predictions: Sequence[Sentence]
) -> list[Alignment]:
    """Align each system, which has one sentence for each segment, with the same gold sentences."""
    aligned_sentence_tuples: list[Sequence[Sentence]] = []
    locations: list[SourceLocation] = []
    for (gold_sentence, location), *predictions in zip(segments, *system_predictions, strict=True):
        gold_and_predicted = [gold_sentence, *predictions]
        if gold_sentence.offsets:
            gold_and_predicted = _unify_word_boundaries(gold_and_predicted)
        aligned_sentence_tuples += (
            [gold_and_predicted]
            if gold_sentence.text is None
            else _split_at_sentence_ends(gold_and_predicted)
        )
        locations += [location] * (len(aligned_sentence_tuples) - len(locations))
    gold_sentences, *sentences_by_system = (
        [aligned_sentences[version_index] for aligned_sentences in aligned_sentence_tuples]
        for version_index in range(len(system_predictions) + 1)
    )
    return [
        Alignment(gold_sentences, predicted_sentences, locations)
        for predicted_sentences in sentences_by_system
    ]


def _unify_word_boundaries(gold_and_predicted: Sequence[Sentence]) -> list[Sentence]:
    """Give all versions of a text the gold words, split further at predicted span boundaries."""
    gold_sentence = gold_and_predicted[0]
    text = gold_sentence.text or " ".join(gold_sentence.words)
    character_spans_by_version = [
        [
            (sentence_version.offsets[start][0], sentence_version.offsets[end - 1][1], type_)
            for start, end, type_ in sentence_version.spans or ()
        ]
        for sentence_version in gold_and_predicted
    ]
    boundary_offsets = {boundary for word_range in gold_sentence.offsets for boundary in word_range}
    boundary_offsets.update(
        boundary for spans in character_spans_by_version for span in spans for boundary in span[:2]
    )
    word_offsets = [
        (start, end)
        for start, end in pairwise(sorted(boundary_offsets))
        if not text[start:end].isspace()
    ]
    line_numbers = gold_sentence.line_numbers and [
        gold_sentence.line_numbers[max(bisect_left(gold_sentence.offsets, (end,)) - 1, 0)]
        for _, end in word_offsets
    ]
    unified_sentence = gold_sentence._replace(
        words=[text[start:end] for start, end in word_offsets],
        offsets=word_offsets,
        line_numbers=line_numbers,
    )
    return [
        unified_sentence._replace(
            spans=[
                Span(bisect_left(word_offsets, (start,)), bisect_left(word_offsets, (end,)), type_)
                for start, end, type_ in spans
            ],
            scores=sentence_version.scores,
        )
        for sentence_version, spans in zip(
            gold_and_predicted, character_spans_by_version, strict=True
        )
    ]


def _split_at_sentence_ends(gold_and_predicted: Sequence[Sentence]) -> Iterator[list[Sentence]]:
    """Split all versions of a text at each sentence boundary that no span crosses."""
    gold_document = gold_and_predicted[0]
    sentence_start_indices = {
        bisect_left(gold_document.offsets, (word_offsets[0][0],))
        for word_offsets in split_text(gold_document.text or "")
    }
    span_interior_indices = {
        word_index
        for sentence_version in gold_and_predicted
        for start, end, _ in sentence_version.spans or ()
        for word_index in range(start + 1, end)
    }
    for start, end in pairwise(
        sorted({0, *sentence_start_indices, len(gold_document.words)} - span_interior_indices)
    ):
        yield [
            slice_sentence(sentence_version, start, end) for sentence_version in gold_and_predicted
        ]


def slice_sentence(sentence: Sentence, start: int, end: int) -> Sentence:
    """The words from `start` to `end`, with the spans that start there. `text` stays whole."""
    spans = sentence.spans or []
    first_span_index, end_span_index = (
        bisect_left(spans, word_index, key=lambda candidate_span: candidate_span.start)
        for word_index in (start, end)
    )
    return sentence._replace(
        words=sentence.words[start:end],
        spans=[span.shift_by(-start) for span in spans[first_span_index:end_span_index]],
        line_numbers=sentence.line_numbers[start:end],
        offsets=sentence.offsets[start:end],
        scores=sentence.scores[first_span_index:end_span_index],
    )


def compute_word_offsets(words: Sequence[str]) -> list[tuple[int, int]]:
    """Each word's start and end in `" ".join(words)`."""
    offsets, start = [], 0
    for word in words:
        offsets.append((start, start + len(word)))
        start += len(word) + 1
    return offsets
