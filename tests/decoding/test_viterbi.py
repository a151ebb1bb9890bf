"""Viterbi paths and span marginals, compared with brute-force enumeration."""

import itertools
from collections import Counter

import numpy as np
import pytest
from helpers import tag_strings_to_spans

from seqtag_dataset.core.schemes import spans_to_tag_strings
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.core.spans import Span
from seqtag_dataset.core.tag_parser import build_tag_parser
from seqtag_dataset.decoding.viterbi import LabelTransitions, ViterbiDecoder, WordLogits


def build_labels(prefixes, types="XY"):
    return ["O", *(f"{prefix}-{type_}" for type_ in types for prefix in prefixes)]


def create_decoder(labels, is_iob1=False):
    nested_names = [label.split("|") for label in labels]
    tag_by_name = build_tag_parser(itertools.chain(*nested_names)).parsed_tag_by_text
    label_tags = [[tag_by_name[name] for name in tag_names] for tag_names in nested_names]
    return ViterbiDecoder(LabelTransitions(label_tags, is_iob1))


def decode_sentences(decoder, sentence_logits):
    lengths = np.array(list(map(len, sentence_logits)))
    spans = decoder.decode_spans(WordLogits(np.concatenate(sentence_logits), lengths))
    return spans.attach_to_sentences([Sentence(["x"] * length) for length in lengths])


def get_span_scores(sentence):
    return dict(zip(sentence.spans, sentence.scores, strict=True))


def create_strict_parser(scheme):
    def parse_tags(tags):
        spans = tag_strings_to_spans(tags)
        return spans if spans_to_tag_strings(spans, len(tags), scheme) == tags else None

    return parse_tags


def parse_nested_labels(labels):
    tags_by_level = zip(*((*label.split("|"), "O")[:2] for label in labels), strict=True)
    outer_spans, inner_spans = (create_strict_parser("IOB2")(list(tags)) for tags in tags_by_level)
    if outer_spans is None or inner_spans is None:
        return None
    is_nested = all(
        any(outer.start <= inner.start and inner.end <= outer.end for outer in outer_spans)
        for inner in inner_spans
    )
    spans = sorted(outer_spans + inner_spans, key=lambda span: (span.start, -span.end))
    return spans if is_nested else None


def parse_pos_tags(tags):
    return [Span(index, index + 1, tag) for index, tag in enumerate(tags)]


@pytest.mark.parametrize(
    "labels, parse_labels, is_iob1",
    [
        (build_labels("BI"), create_strict_parser("IOB2"), False),
        (build_labels("BI"), tag_strings_to_spans, True),
        (build_labels("I"), tag_strings_to_spans, False),
        (build_labels("BIES", "X"), create_strict_parser("IOBES"), False),
        ([*build_labels("BILU", "X"), "U-Y"], create_strict_parser("BILOU"), False),
        (build_labels("BME", "X"), create_strict_parser("BMEO"), False),
        (build_labels("IE"), tag_strings_to_spans, False),
        (build_labels("BI")[1:], create_strict_parser("IOB2"), False),
        (["NOUN", "VERB", "ADJ"], parse_pos_tags, False),
        (
            [*build_labels("BI", "X"), "B-X|B-Y", "I-X|B-Y", "I-X|I-Y", "B-Y"],
            parse_nested_labels,
            False,
        ),
    ],
)
def test_spans_and_scores_equal_brute_force(labels, parse_labels, is_iob1, monkeypatch):
    monkeypatch.setattr("seqtag_dataset.decoding.viterbi._MAX_LOGITS_PER_CHUNK", 100)
    rng = np.random.default_rng(0)
    sentence_logits = [rng.normal(0, 2, (length, len(labels))) for length in [1, 4, 0, 2, 3] * 6]
    valid_paths_by_length = {
        length: [
            (label_path, spans)
            for label_path in itertools.product(range(len(labels)), repeat=length)
            if (spans := parse_labels([labels[label_id] for label_id in label_path])) is not None
        ]
        for length in range(1, 5)
    }
    sentences = decode_sentences(create_decoder(labels, is_iob1), sentence_logits)
    monkeypatch.setattr("seqtag_dataset.decoding.viterbi._MAX_DENSE_LABEL_COUNT", 0)
    sentences += decode_sentences(create_decoder(labels, is_iob1), sentence_logits)
    for logits, sentence in zip(sentence_logits * 2, sentences, strict=True):
        if not len(logits):
            assert (sentence.spans, sentence.log_probability) == ([], 0)
            continue
        label_paths, spans_by_path = zip(*valid_paths_by_length[len(logits)], strict=True)
        path_weights = np.exp(logits[np.arange(len(logits)), np.array(label_paths)].sum(1))
        marginals = Counter()
        for spans, probability in zip(
            spans_by_path, path_weights / path_weights.sum(), strict=True
        ):
            marginals.update(dict.fromkeys(spans, probability))
        assert sentence.spans == spans_by_path[path_weights.argmax()]
        assert sentence.scores == pytest.approx([marginals[span] for span in sentence.spans])
        best_path_probability = path_weights.max() / path_weights.sum()
        assert sentence.log_probability == pytest.approx(np.log(best_path_probability))


def test_long_sentence_with_extreme_logits_is_numerically_stable():
    labels = build_labels("BI", [f"T{type_index}" for type_index in range(100)])
    logits = np.random.default_rng(0).normal(0, 3, (6, len(labels)))
    logits[0, 0] = 5000
    logits[1, 2] = 1000
    logits[3, ::2] = -np.inf
    single_scores, repeated_scores = map(
        get_span_scores,
        decode_sentences(create_decoder(labels), [logits, np.tile(logits, (500, 1))]),
    )
    expected_scores = {
        span.shift_by(6 * repetition): score
        for repetition in range(500)
        for span, score in single_scores.items()
    }
    assert repeated_scores == pytest.approx(expected_scores)
    assert all(0 <= score <= 1 for score in repeated_scores.values())
