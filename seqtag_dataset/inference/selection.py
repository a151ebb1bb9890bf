"""Active learning by uncertainty sampling: the documents that are most worth annotating."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..core.sentence import Sentence
from ..data.splitting import is_distinctive, normalize_for_deduplication, normalize_for_overlap
from ..data.training_record import TrainingDataRecord
from ..documents.passages import Passage, RowType, group_by_document
from ..errors import ModelError

# A Bloom filter rarely matches this many sentences, and most of a document, by chance.
_MIN_CONCLUSIVE_MATCH_COUNT = 3


class SelectedDocument(NamedTuple):
    """The first three fields are its priority."""

    is_new: bool
    """False if the tagger's Bloom filter matches it, which may be a false positive."""
    uncertainty: float
    """The negative log probability of its predicted tags, divided by its number of words."""
    negated_index: int
    """Unique, so that a tie goes to the earlier document."""
    word_count: int
    normalized_text: str
    passages: list[Passage]


class Selection(NamedTuple):
    documents: list[SelectedDocument]
    """The highest priority first."""
    input_document_count: int
    annotated_document_count: int
    structural_passages: list[Passage]
    """Each input's table header, if any, and its end."""

    def get_untagged_passages(self, in_input_order: bool) -> list[Passage]:
        """The selected passages as they were read. The input's order includes its structure."""
        documents = self.documents
        if in_input_order:
            documents = sorted(documents, key=lambda document: -document.negated_index)
        passages = [
            passage
            if passage.document and passage.document.is_pretokenized
            else replace(passage, sentences=())
            for document in documents
            for passage in document.passages
        ]
        if not in_input_order:
            return passages
        return sorted(
            [*self.structural_passages, *passages],
            key=lambda passage: (passage.input_index, passage.ends_input),
        )


def select_documents(
    tagged_passages: Iterable[Passage],
    count: int,
    training_record: TrainingDataRecord,
    annotated_sentences: Iterable[Sentence] = (),
) -> Selection:
    """Find the `count` most uncertain distinct documents, and keep no others in memory.

    A document is skipped if most of its text is in `annotated_sentences`, or in the corpus that
    `training_record` describes.
    """
    annotated_texts = [normalize_for_overlap(sentence.words) for sentence in annotated_sentences]
    annotated_text_set, joined_annotated_text = set(annotated_texts), "".join(annotated_texts)

    def is_inside_annotated_text(text: str) -> bool:
        return text in annotated_text_set or (
            is_distinctive(text) and text in joined_annotated_text
        )

    bloom_filter = training_record.annotated_filter or training_record.sentence_filter
    corpus_record = TrainingDataRecord(sentence_filter=bloom_filter)
    heap: list[SelectedDocument] = []
    heap_texts: set[str] = set()
    document_count = annotated_count = inconclusive_count = 0
    structural_passages: dict[tuple[int, bool], Passage] = {}
    for _, passage_iterator in group_by_document(
        _record_structure(tagged_passages, structural_passages)
    ):
        document_count += 1
        passages = list(passage_iterator)
        sentences = [sentence for passage in passages for sentence in passage.sentences]
        texts = [normalize_for_deduplication("".join(sentence.words)) for sentence in sentences]
        # Punctuation alone has nothing to annotate.
        if not (normalized_text := "".join(texts)) or normalized_text in heap_texts:
            continue
        matched_texts = _find_matching_majority(texts, corpus_record.may_contain)
        overlap_texts = [
            normalize_for_overlap(sentence.words) for sentence in sentences if annotated_texts
        ]
        if len(matched_texts) >= _MIN_CONCLUSIVE_MATCH_COUNT or _find_matching_majority(
            overlap_texts, annotated_text_set.__contains__
        ):
            annotated_count += 1
            continue
        inconclusive_count += bool(matched_texts)
        word_count = sum(len(sentence.words) for sentence in sentences)
        uncertainty = -sum(map(_get_log_probability, sentences)) / word_count
        document = SelectedDocument(
            not matched_texts, uncertainty, -document_count, word_count, normalized_text, passages
        )
        if len(heap) == count and document < heap[0]:
            continue
        # A search that allows other sentence boundaries is slow, so only candidates get it.
        if any(
            _find_matching_majority(segments, is_inside_annotated_text)
            for segments in (overlap_texts, ["".join(overlap_texts)])
        ):
            annotated_count += 1
            continue
        heapq.heappush(heap, document)
        heap_texts.add(normalized_text)
        if len(heap) > count:
            heap_texts.remove(heapq.heappop(heap).normalized_text)
    set_bit_count = int.from_bytes(bloom_filter, "big").bit_count()
    false_positive_rate = set_bit_count / (8 * len(bloom_filter) or 1)
    # Inconclusive matches fill up a short selection only if chance explains about half of them.
    if inconclusive_count > 2 * false_positive_rate * document_count + 1:
        heap = [document for document in heap if document.is_new]
        annotated_count += inconclusive_count
    return Selection(
        sorted(heap, reverse=True), document_count, annotated_count, [*structural_passages.values()]
    )


def _record_structure(
    passages: Iterable[Passage], structural_passages: dict[tuple[int, bool], Passage]
) -> Iterator[Passage]:
    """Yield `passages`, and add each input's first header and its end to `structural_passages`."""
    for passage in passages:
        if passage.ends_input or (passage.table_row and passage.table_row.type is RowType.HEADER):
            structural_passages.setdefault((passage.input_index, passage.ends_input), passage)
        yield passage


def _find_matching_majority(texts: Sequence[str], is_match: Callable[[str], bool]) -> set[str]:
    """The matching texts, or none unless they have most of the characters of `texts`."""
    matched_texts = list(filter(is_match, texts))
    is_majority = 2 * sum(map(len, matched_texts)) > sum(map(len, texts))
    return set(matched_texts) if is_majority else set()


def _get_log_probability(sentence: Sentence) -> float:
    if sentence.log_probability is None:
        raise ModelError("the tagger reports no probabilities, so it cannot rank documents")
    return sentence.log_probability
