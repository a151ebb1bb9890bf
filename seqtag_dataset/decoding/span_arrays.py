"""The scored spans of many sentences, as flat arrays."""

from collections.abc import Container, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..core.garbage_collection import disable_garbage_collection
from ..core.sentence import Sentence
from ..core.spans import Span


class SpanArrays(NamedTuple):
    """Each array has one item per span. The spans are sorted by sentence, then as `sort_spans`."""

    sentence_indices: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    type_ids: np.ndarray
    """Indices into `type_names`."""
    scores: np.ndarray
    type_names: Sequence[str]
    sentence_log_probabilities: Sequence[float | None]

    @classmethod
    def from_span_scores(
        cls, span_scores: Sequence[Mapping[Span, float]], log_probabilities: Sequence[float | None]
    ) -> "SpanArrays":
        """Both arguments have one item for each sentence."""
        id_by_type: dict[str, int] = {}
        span_rows = [
            (sentence_index, start, end, id_by_type.setdefault(type_, len(id_by_type)))
            for sentence_index, score_by_span in enumerate(span_scores)
            for start, end, type_ in score_by_span
        ]
        scores = np.array(
            [score for score_by_span in span_scores for score in score_by_span.values()]
        )
        sentence_indices, starts, ends, type_ids = np.array(span_rows, int).reshape(-1, 4).T
        return cls(
            sentence_indices, starts, ends, type_ids, scores, list(id_by_type), log_probabilities
        )

    def match_types(self, types: Container[str]) -> np.ndarray:
        """Return whether each span's type is in `types`."""
        return np.array([type_ in types for type_ in self.type_names], bool)[self.type_ids]

    def select_spans(self, is_selected: np.ndarray) -> "SpanArrays":
        fields: list[Any] = [
            field[is_selected] if isinstance(field, np.ndarray) else field for field in self
        ]
        return SpanArrays(*fields)

    @disable_garbage_collection()
    def attach_to_sentences(self, sentences: Sequence[Sentence]) -> list[Sentence]:
        """Return copies of `sentences` that have these predictions, and no original tags."""
        span_types = map(self.type_names.__getitem__, self.type_ids.tolist())
        spans = list(map(Span, self.starts.tolist(), self.ends.tolist(), span_types))
        scores = self.scores.tolist()
        bounds = self.sentence_indices.searchsorted(np.arange(len(sentences) + 1)).tolist()
        # Positional arguments take a third of the time of `_replace`.
        return [
            Sentence(
                sentence.words,
                spans[start:end],
                sentence.prompt,
                sentence.document,
                sentence.line_numbers,
                (),
                sentence.offsets,
                sentence.text,
                scores[start:end],
                log_probability,
            )
            for sentence, (start, end), log_probability in zip(
                sentences, pairwise(bounds), self.sentence_log_probabilities, strict=True
            )
        ]
