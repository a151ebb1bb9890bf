"""Aligning files of predictions with a gold file, for `seqtag score`."""

import warnings
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate, zip_longest

from ..core.sentence import Sentence
from ..core.tag_parser import warn_unused_types
from ..errors import (
    DataError,
    FileError,
    format_option,
    format_options_as_flags,
    pluralize,
    quote_excerpt,
)
from ..files.progress import track_progress
from ..metrics.alignment import (
    Alignment,
    DocumentSegment,
    align_segments,
    build_document_segments,
    compute_word_offsets,
    concatenate_sentences,
)
from ..metrics.input_conversion import LabelMap, select_scored_spans
from .base import Reader
from .standoff.reader import SpanReader
from .standoff.records import SpanRecordParser


def align_prediction_files(
    gold_reader: Reader,
    prediction_readers: Sequence[Reader],
    label_map: LabelMap | None,
    strict: bool,
    scheme: Sequence[str] | None,
) -> list[Alignment]:
    """Align by characters where a file has texts, and otherwise by word position."""
    readers = [gold_reader, *prediction_readers]
    for reader in readers:
        if not reader.is_labeled:
            raise FileError(reader.name, 1, "the file has words but no tags to score")
    gold_sentences, *system_outputs = (
        list(track_progress(reader.read_sentences(), "Reading", "sentences")) for reader in readers
    )
    warn_unused_types(
        "label_map",
        label_map,
        {
            entity_type
            for reader in readers
            for entity_type in reader.tag_parser.types_before_label_map
        },
    )
    gold_and_predicted_pairs = [
        select_scored_spans(gold_sentences, system_output, strict, scheme)
        for system_output in system_outputs
    ]
    segments = build_document_segments(
        gold_and_predicted_pairs[0][0], [gold_reader.name] * len(gold_sentences)
    )
    if not gold_reader.has_text and any(reader.has_text for reader in prediction_readers):
        segments = [
            DocumentSegment(sentence._replace(offsets=compute_word_offsets(sentence.words)), origin)
            for sentence, origin in segments
        ]
    gold_segments = [segment.sentence for segment in segments]
    allow_extra_sentences = isinstance(gold_reader, SpanReader) and bool(gold_reader.skipped_counts)
    predictions_per_file = []
    for reader, (_, predicted_sentences) in zip(
        prediction_readers, gold_and_predicted_pairs, strict=True
    ):
        if gold_reader.has_text and reader.has_text:
            predictions_per_file.append(
                _match_predictions_by_text(gold_reader, gold_segments, reader, predicted_sentences)
            )
            continue
        # Only texts and skipped records can explain other word or sentence boundaries.
        may_have_other_boundaries = gold_reader.has_text or reader.has_text or allow_extra_sentences
        matched_predictions = (
            _match_predictions_by_characters(
                gold_segments, predicted_sentences, allow_extra_sentences
            )
            if may_have_other_boundaries
            else None
        )
        if matched_predictions is None:
            matched_predictions = _match_predictions_by_position(
                gold_reader, gold_sentences, reader, predicted_sentences
            )
            if gold_reader.has_text:
                matched_predictions = [
                    segment.sentence for segment in build_document_segments(matched_predictions)
                ]
            else:
                matched_predictions = [
                    matched_sentence._replace(offsets=gold_segment.offsets)
                    for matched_sentence, gold_segment in zip(
                        matched_predictions, gold_segments, strict=True
                    )
                ]
        predictions_per_file.append(matched_predictions)
    with format_options_as_flags(tag_column="--predicted-column"):
        for reader, matched_predictions in zip(
            prediction_readers, predictions_per_file, strict=True
        ):
            _check_inferred_span_key(gold_reader, gold_segments, reader, matched_predictions)
    return align_segments(segments, *predictions_per_file)


def _check_inferred_span_key(
    gold_reader: Reader,
    gold_sentences: Sequence[Sentence],
    prediction_reader: Reader,
    predicted_sentences: Sequence[Sentence],
) -> None:
    """Raise if the inferred span key duplicates gold while another key may hold predictions."""
    prediction_parser, gold_parser = (
        _get_record_parser(prediction_reader),
        _get_record_parser(gold_reader),
    )
    if prediction_parser is None or not (span_key := prediction_parser.inferred_span_key):
        return
    has_value_by_key = prediction_parser.collect_candidate_span_keys()
    other_keys = [key for key, has_value in has_value_by_key.items() if not has_value]
    predictions_equal_gold = bool(has_value_by_key) and _get_entity_sets(
        gold_sentences
    ) == _get_entity_sets(predicted_sentences)
    if predictions_equal_gold and gold_parser:
        gold_keys = gold_parser.collect_candidate_span_keys()
        other_keys += [
            key for key in has_value_by_key if has_value_by_key[key] and key not in gold_keys
        ]
    if not other_keys:
        return
    option_choices = " or ".join(
        format_option("tag_column", key) for key in (span_key, *other_keys[:3])
    )
    quoted_keys = " or ".join(map(quote_excerpt, other_keys[:3]))
    if predictions_equal_gold:
        raise FileError(
            prediction_reader.name,
            None,
            f"the spans under {quote_excerpt(span_key)} equal the gold spans, so the predictions "
            f"may be under {quoted_keys}; pass {option_choices}",
        )
    warnings.warn(
        f"{prediction_reader.name}: scoring the spans under {quote_excerpt(span_key)}, "
        f"and not {quoted_keys}, which is empty in every record; pass {option_choices} to choose",
        stacklevel=1,
    )


def _get_record_parser(reader: Reader) -> SpanRecordParser | None:
    source = reader.document_source if isinstance(reader, SpanReader) else None
    return source if isinstance(source, SpanRecordParser) else None


def _get_entity_sets(sentences: Sequence[Sentence]) -> list[set[tuple[str, str]]]:
    """Return each sentence's entities, in a form that is independent of its word boundaries."""
    return [
        {
            (_join_without_whitespace(sentence.words[start:end]), entity_type)
            for start, end, entity_type in sentence.spans or ()
        }
        for sentence in sentences
    ]


def _match_predictions_by_text(
    gold_reader: Reader,
    gold_segments: Sequence[Sentence],
    prediction_reader: Reader,
    predicted_sentences: Sequence[Sentence],
) -> list[Sentence]:
    """Find each gold text's prediction. Gold omits unannotated records, so others may remain."""
    predictions_by_text: defaultdict[str | None, deque[Sentence]] = defaultdict(deque)
    for sentence, _ in build_document_segments(predicted_sentences):
        predictions_by_text[sentence.text].append(sentence)
    gold_texts = {gold_segment.text for gold_segment in gold_segments}
    extra_sentences = [
        prediction_queue[0]
        for text, prediction_queue in predictions_by_text.items()
        if text not in gold_texts
    ]
    matched_predictions = []
    for gold_segment in gold_segments:
        if not predictions_by_text[gold_segment.text]:
            gold_excerpt_with_location = FileError(
                gold_reader.name,
                _get_first_line_number(gold_segment),
                quote_excerpt(gold_segment.text),
            )
            predicted_excerpt = (
                quote_excerpt(extra_sentences[0].text) if extra_sentences else "no record"
            )
            line_number = _get_first_line_number(extra_sentences[0]) if extra_sentences else None
            raise FileError(
                prediction_reader.name,
                line_number,
                f"has {predicted_excerpt} in place of {gold_excerpt_with_location}",
            )
        matched_predictions.append(predictions_by_text[gold_segment.text].popleft())
    if len(extra_sentences) > gold_reader.skipped_counts.total():
        warnings.warn(
            f"{prediction_reader.name}: ignoring {pluralize(len(extra_sentences), 'text')} "
            f"that {gold_reader.name} lacks",
            stacklevel=1,
        )
    return matched_predictions


def _get_first_line_number(sentence: Sentence) -> int | None:
    return sentence.line_numbers[0] if sentence.line_numbers else None


def _match_predictions_by_characters(
    gold_segments: Sequence[Sentence],
    predicted_sentences: Sequence[Sentence],
    allow_extra_sentences: bool,
) -> list[Sentence] | None:
    """Find each gold text, in order, as consecutive predicted sentences with the same characters.

    Returns `None` if a text is missing, or if sentences remain without `allow_extra_sentences`.
    """
    sentence_texts = [_join_without_whitespace(sentence.words) for sentence in predicted_sentences]
    predicted_text = "".join(sentence_texts)
    sentence_start_offsets = [0, *accumulate(map(len, sentence_texts))]
    boundary_offsets = set(sentence_start_offsets)
    matched_predictions, match_end, matched_character_count = [], 0, 0
    for gold_segment in gold_segments:
        gold_text = _join_without_whitespace(gold_segment.words)
        match_start = predicted_text.find(gold_text, match_end)
        while (
            match_start >= 0 and not {match_start, match_start + len(gold_text)} <= boundary_offsets
        ):
            match_start = predicted_text.find(gold_text, match_start + 1)
        if match_start < 0:
            return None
        match_end, matched_character_count = (
            match_start + len(gold_text),
            matched_character_count + len(gold_text),
        )
        covered_sentences = predicted_sentences[
            bisect_right(sentence_start_offsets, match_start) - 1 : bisect_right(
                sentence_start_offsets, match_end
            )
            - 1
        ]
        prediction = (
            concatenate_sentences(covered_sentences)
            if covered_sentences
            else gold_segment._replace(spans=[])
        )
        if not gold_segment.offsets and prediction.words != gold_segment.words:
            return None
        if gold_segment.offsets and covered_sentences:
            prediction = prediction._replace(
                offsets=_find_word_offsets_in_gold(prediction.words, gold_segment)
            )
        matched_predictions.append(prediction)
    return (
        matched_predictions
        if matched_character_count == len(predicted_text) or allow_extra_sentences
        else None
    )


def _join_without_whitespace(words: Sequence[str]) -> str:
    return "".join("".join(words).split())


def _find_word_offsets_in_gold(
    words: Sequence[str], gold_sentence: Sentence
) -> list[tuple[int, int]]:
    """Return the offsets of `words` in the gold text, ignoring differences in whitespace."""
    non_whitespace_offsets = [
        index
        for word, (start, _) in zip(gold_sentence.words, gold_sentence.offsets, strict=True)
        for index, character in enumerate(word, start)
        if not character.isspace()
    ]
    word_offsets, end = [], 0
    for word in words:
        start, end = end, end + len(_join_without_whitespace([word]))
        word_offsets.append(
            (
                non_whitespace_offsets[min(start, len(non_whitespace_offsets) - 1)],
                non_whitespace_offsets[max(end, 1) - 1] + 1,
            )
        )
    return word_offsets


def _match_predictions_by_position(
    gold_reader: Reader,
    gold_sentences: Sequence[Sentence],
    prediction_reader: Reader,
    predicted_sentences: Sequence[Sentence],
) -> list[Sentence]:
    """Copy the predicted spans to the gold words. Sentences must have the same lengths."""
    matched_predictions = []
    word_count = mismatched_word_count = 0
    first_mismatch_message = ""
    for gold_sentence, predicted_sentence in zip_longest(gold_sentences, predicted_sentences):
        if gold_sentence is None or predicted_sentence is None:
            longer_reader, shorter_reader = (
                (gold_reader, prediction_reader)
                if gold_sentence
                else (prediction_reader, gold_reader)
            )
            line_number = _get_first_line_number(gold_sentence or predicted_sentence)
            raise FileError(
                longer_reader.name, line_number, f"{shorter_reader.name} ends before this sentence"
            )
        if gold_sentence.words != predicted_sentence.words:
            word_pairs = list(zip_longest(gold_sentence.words, predicted_sentence.words))
            mismatch_indices = [
                index
                for index, (gold_word, predicted_word) in enumerate(word_pairs)
                if gold_word != predicted_word
            ]
            gold_excerpt, predicted_excerpt = (
                "the end" if mismatched_word is None else quote_excerpt(mismatched_word)
                for mismatched_word in word_pairs[mismatch_indices[0]]
            )
            gold_line_number, line_number = (
                sentence.line_numbers[min(mismatch_indices[0], len(sentence.line_numbers) - 1)]
                for sentence in (gold_sentence, predicted_sentence)
            )
            mismatch_message = (
                f"expected {gold_excerpt} ({gold_reader.name}:{gold_line_number}), "
                f"found {predicted_excerpt}"
            )
            if len(gold_sentence.words) != len(predicted_sentence.words):
                length_description = (
                    f"{len(predicted_sentence.words)} words instead of {len(gold_sentence.words)}"
                )
                raise FileError(
                    prediction_reader.name,
                    line_number,
                    f"{mismatch_message}, in a sentence of {length_description}",
                )
            first_mismatch_message = (
                first_mismatch_message
                or f"{prediction_reader.name}:{line_number}: {mismatch_message}"
            )
            mismatched_word_count += len(mismatch_indices)
        word_count += len(gold_sentence.words)
        matched_predictions.append(
            gold_sentence._replace(spans=predicted_sentence.spans, scores=predicted_sentence.scores)
        )
    mismatch_summary = (
        f"{first_mismatch_message}; {mismatched_word_count:,} of {word_count:,} words differ"
    )
    if 2 * mismatched_word_count > word_count:
        raise DataError(f"{mismatch_summary}, so these are not the same text")
    if mismatched_word_count:
        warnings.warn(f"{mismatch_summary}, and tags are compared by position", stacklevel=1)
    return matched_predictions
