"""The error analysis of one system on one corpus, for the commands that print scores."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, NamedTuple

from ..core.sentence import Sentence
from ..core.spans import Span
from .alignment import Alignment, compute_word_offsets, slice_sentence
from .matching import Mismatch
from .scores import Figures, compute_precision_recall_f1, compute_score

RELAXED_METRIC_DESCRIPTIONS = {
    "boundaries": "exact boundaries, any type",
    "overlap": "same type, overlapping words",
    "partial": "any type, half for an overlap",
}
_CONFIDENCE_THRESHOLDS = [percent / 100 for percent in range(100)]
_CONTEXT_WORD_COUNT = 25
# A missed entity has no predicted span whose score could support the prediction.
_MISSED_ENTITY_CONFIDENCE = 0.5


class ErrorContext(NamedTuple):
    sentence: Sentence
    span_overlaps_error: list[bool]
    """For each span of `sentence`, whether it overlaps the error."""


def collect_entity_texts(sentences: Iterable[Sentence]) -> set[str]:
    return {
        _get_entity_text(sentence, span) for sentence in sentences for span in sentence.spans or ()
    }


def _get_entity_text(sentence: Sentence, span: Span) -> str:
    # Without spaces, as two corpora may split one name into different words.
    return "".join(sentence.words[span.start : span.end])


class ErrorAnalysis:
    """A score with its confusion matrix, threshold curve and error contexts.

    `training_entity_texts` is from `collect_entity_texts`; `notes` describe the scored rows.
    """

    ranking_description = "the most confident first"

    def __init__(
        self,
        alignment: Alignment,
        training_entity_texts: Collection[str] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self._gold_sentences, self._predicted_sentences, self._source_locations = alignment
        self._training_entity_texts = training_entity_texts
        self.notes = notes
        self.score = compute_score(
            self._gold_sentences, self._predicted_sentences, alignment.get_document_keys()
        )

    @cached_property
    def ranked_errors(self) -> list[Mismatch]:
        return self.score.error_list

    @cached_property
    def f1_interval(self) -> tuple[float, float]:
        return self.score.interval()

    def compute_seen_unseen_recall(self) -> dict[str, dict[str, float]]:
        """Recall on the gold entities whose words are an entity in training, and on the others."""
        if self._training_entity_texts is None:
            return {}
        recalled_flags_by_group: dict[str, list[bool]] = {"seen": [], "unseen": []}
        for gold, predicted in zip(self._gold_sentences, self._predicted_sentences, strict=True):
            predicted_spans = set(predicted.spans or ())
            for span in gold.spans or ():
                is_seen_in_training = _get_entity_text(gold, span) in self._training_entity_texts
                recalled_flags_by_group["seen" if is_seen_in_training else "unseen"].append(
                    span in predicted_spans
                )
        return {
            group_name: {
                "recall": sum(recalled_flags) / max(len(recalled_flags), 1),
                "support": len(recalled_flags),
            }
            for group_name, recalled_flags in recalled_flags_by_group.items()
        }

    def count_confusions(self) -> dict[str, Counter[str]]:
        """For each gold type, the types that were predicted for exactly the same words."""
        confusion_counts = {
            type_: Counter({type_: round(metrics.recall * metrics.support)})
            for type_, metrics in self.score.per_type.items()
        }
        for error_kind, _, gold, predicted, _ in self.score.error_list:
            if error_kind == "type" and gold and predicted:
                confusion_counts[gold.type][predicted.type] += 1
        return confusion_counts

    def build_confusion_matrix(self) -> list[list[object]]:
        """Rows with a header. Boundary and missed columns make each row sum to its support."""
        confusion_counts = self.count_confusions()
        error_counts = Counter(
            (error_kind, span.type)
            for error_kind, _, gold, predicted, _ in self.score.error_list
            if (span := gold or predicted)
        )
        return [
            ["gold \\ predicted", *confusion_counts, "boundary", "missed"],
            *(
                [
                    type_,
                    *(
                        count_by_predicted_type[predicted_type]
                        for predicted_type in confusion_counts
                    ),
                    error_counts["boundary", type_],
                    error_counts["missed", type_],
                ]
                for type_, count_by_predicted_type in confusion_counts.items()
            ),
            ["spurious", *(error_counts["spurious", type_] for type_ in confusion_counts), "", ""],
        ]

    def compute_threshold_curve(self) -> dict[float, Figures]:
        """Precision, recall and F1 at each threshold that keeps at least one predicted entity."""
        all_confidences: list[float] = []
        correct_confidences: list[float] = []
        for gold, predicted in zip(self._gold_sentences, self._predicted_sentences, strict=True):
            gold_spans = set(gold.spans or ())
            scored_spans = zip(predicted.spans or (), predicted.scores, strict=False)
            all_confidences += predicted.scores
            correct_confidences += [
                confidence for span, confidence in scored_spans if span in gold_spans
            ]
        all_confidences.sort()
        correct_confidences.sort()
        metrics_by_threshold = {}
        for threshold in _CONFIDENCE_THRESHOLDS:
            correct_count, predicted_count = (
                len(confidences) - bisect_left(confidences, threshold)
                for confidences in (correct_confidences, all_confidences)
            )
            if predicted_count:
                metrics_by_threshold[threshold] = compute_precision_recall_f1(
                    correct_count, predicted_count, self.score.support
                )
        return metrics_by_threshold

    def format_location(self, error: Mismatch) -> str:
        line_number, file_name = (
            self._get_line_number(error),
            self._source_locations[error.sentence].file_name,
        )
        location = file_name if line_number is None else f"{file_name}:{line_number}"
        if self._has_ambiguous_line_numbers:
            return f"{location} (document {self._gold_sentences[error.sentence].document})"
        return location

    @cached_property
    def _has_ambiguous_line_numbers(self) -> bool:
        """True for a directory of texts or a one-line JSON array, where a line is ambiguous."""
        locations = {
            (source_location.file_name, *sentence.line_numbers[:1], sentence.document)
            for source_location, sentence in zip(
                self._source_locations, self._gold_sentences, strict=True
            )
            if sentence.text is not None
        }
        return len({location[:-1] for location in locations}) < len(locations)

    def get_error_contexts(
        self, error: Mismatch, context_word_count: int = _CONTEXT_WORD_COUNT
    ) -> list[ErrorContext]:
        """The gold and the predicted version of an error, with context words on each side."""
        gold_and_predicted = (
            self._gold_sentences[error.sentence],
            self._predicted_sentences[error.sentence],
        )
        start, end = _get_enclosing_range(span for span in (error.gold, error.predicted) if span)
        overlapping_spans = {
            candidate_span
            for sentence in gold_and_predicted
            for candidate_span in sentence.spans or ()
            if candidate_span.start < end and start < candidate_span.end
        }
        start, end = _get_enclosing_range(overlapping_spans)
        start, end = max(start - context_word_count, 0), end + context_word_count
        overlapping_spans = {span.shift_by(-start) for span in overlapping_spans}
        contexts = []
        for sentence in gold_and_predicted:
            context_sentence = slice_sentence(sentence._replace(scores=()), start, end)
            spans = [span for span in context_sentence.spans or () if span.end <= end - start]
            overlaps_error = [span in overlapping_spans for span in spans]
            contexts.append(ErrorContext(context_sentence._replace(spans=spans), overlaps_error))
        return contexts

    def serialize_error(self, error: Mismatch) -> dict[str, object]:
        """Convert to JSON. Offsets count a document's characters, or else a sentence's words."""
        sentence = self._gold_sentences[error.sentence]
        file_name, text_offset = self._source_locations[error.sentence]

        def serialize_span(span: Span | None) -> dict[str, object] | None:
            if span is None:
                return None
            start, end, type_ = span
            text, _ = render_text_with_spans(
                slice_sentence(sentence._replace(spans=[]), start, end)
            )
            if sentence.text is not None:
                start = text_offset + sentence.offsets[start][0]
                end = text_offset + sentence.offsets[end - 1][1]
            return {"text": text, "type": type_, "start": start, "end": end}

        return {
            "file": file_name,
            "line": self._get_line_number(error),
            **({} if sentence.text is None else {"document": sentence.document}),
            "kind": error.kind,
            "score": error.score,
            "gold": serialize_span(error.gold),
            "predicted": serialize_span(error.predicted),
            "context": render_text_with_spans(self.get_error_contexts(error)[0].sentence)[0],
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.score.to_dict(),
            "interval": self.f1_interval,
            **{
                metric_name: asdict(getattr(self.score, metric_name))
                for metric_name in RELAXED_METRIC_DESCRIPTIONS
            },
            **self.compute_seen_unseen_recall(),
            "confusion": {
                type_: +count_by_predicted_type
                for type_, count_by_predicted_type in self.count_confusions().items()
            },
        }

    def _get_line_number(self, error: Mismatch) -> int | None:
        line_numbers, span = (
            self._gold_sentences[error.sentence].line_numbers,
            error.gold or error.predicted,
        )
        return line_numbers[span.start] if line_numbers and span else None


class LabelErrorAnalysis(ErrorAnalysis):
    """An analysis of out-of-fold predictions, whose errors are ranked as errors of the gold.

    `gold_label_probabilities` has, for each sentence, the model's probability of each word's gold
    label. It is empty for each sentence of a model that has none.
    """

    ranking_description = "the likeliest label errors first"

    def __init__(
        self,
        alignment: Alignment,
        gold_label_probabilities: Sequence[Sequence[float]],
        notes: Sequence[str] = (),
    ) -> None:
        super().__init__(alignment, None, notes)
        self._gold_label_probabilities = gold_label_probabilities

    @cached_property
    def ranked_errors(self) -> list[Mismatch]:
        """An error's score averages the confidence in the prediction and that against the gold.

        The latter is 1 minus its words' lowest gold label probability. Alone, it would rank the
        entities that the model misses above the wrong labels.
        """
        if not any(self._gold_label_probabilities):
            return self.score.error_list
        errors = []
        for error in self.score.error_list:
            start, end = _get_enclosing_range(filter(None, (error.gold, error.predicted)))
            min_probability = min(self._gold_label_probabilities[error.sentence][start:end])
            confidence = _MISSED_ENTITY_CONFIDENCE if error.score is None else error.score
            errors.append(error._replace(score=(confidence + 1 - min_probability) / 2))
        return sorted(errors, key=lambda error: -(error.score or 0))


def render_text_with_spans(sentence: Sentence) -> tuple[str, list[tuple[int, int, str]]]:
    """The words as one string, and the spans as character offsets into it."""
    if sentence.text is None:
        text, offsets = " ".join(sentence.words), compute_word_offsets(sentence.words)
    else:
        text_start = sentence.offsets[0][0]
        text = sentence.text[text_start : sentence.offsets[-1][1]]
        offsets = [
            (word_start - text_start, word_end - text_start)
            for word_start, word_end in sentence.offsets
        ]
    return text, [
        (offsets[word_start][0], offsets[word_end - 1][1], type_)
        for word_start, word_end, type_ in sentence.spans or ()
    ]


def _get_enclosing_range(spans: Iterable[Span]) -> tuple[int, int]:
    starts, ends, _ = zip(*spans, strict=True)
    return min(starts), max(ends)
