"""Measure what Viterbi decoding, marginal scores and word segmentation change in the results."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.metrics import roc_auc_score

from seqtag_dataset import Tagger, score
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.inference.calibration import pair_scores_with_correctness
from seqtag_dataset.inference.prompts import ResolvedPrompt

from .harness import CORPORA_DIRECTORY, BenchmarkResult, get_cpu_time, read_gold_sentences

EWT_PATH = CORPORA_DIRECTORY / "uner-en-ewt" / "en_ewt-ud-test.iob2"
TEST_FILES = {
    "WikiNEuRal": CORPORA_DIRECTORY / "wikineural-en-small" / "test.conllu",
    "WikiGold": CORPORA_DIRECTORY / "wikigold" / "wikigold.conll.txt",
    "EWT": EWT_PATH,
}
SpanTriple = tuple[int, int, str]


class GoldText(NamedTuple):
    text: str
    entities: list[SpanTriple]
    """In characters."""


def compare_with_argmax(tagger: Tagger, corpus_name: str) -> BenchmarkResult:
    """Decode one set of logits both ways, and rank the Viterbi entities by both scores."""
    gold_sentences = read_gold_sentences(TEST_FILES[corpus_name])
    gold_spans = [sentence.spans for sentence in gold_sentences]
    types = {span.type for spans in gold_spans for span in spans}
    documents = [[Sentence(sentence.words)] for sentence in gold_sentences]
    start_time = get_cpu_time()
    word_logits = tagger.compute_word_logits(documents)
    resolved_prompt = ResolvedPrompt("", sorted(types))
    predictions = [
        sentence
        for [sentence] in tagger.decode_word_logits(documents, word_logits, resolved_prompt)
    ]
    seconds = get_cpu_time() - start_time

    config, argmax_spans, mean_probabilities = tagger.model.config, [], []
    word_probabilities = torch.from_numpy(word_logits.logits).double().softmax(1).numpy()
    sentence_probabilities = np.split(
        word_probabilities, word_logits.sentence_lengths.cumsum()[:-1]
    )
    for prediction, probabilities in zip(predictions, sentence_probabilities, strict=True):
        argmax_tags = [config.id2label[label_id] for label_id in probabilities.argmax(1)]
        argmax_spans.append(
            [
                (start, last + 1, type_)
                for type_, start, last in get_entities(argmax_tags)
                if type_ in types
            ]
        )
        label_ids = [config.label2id[tag] for tag in prediction.to_tags()]
        tag_probabilities = probabilities[np.arange(len(label_ids)), label_ids]
        mean_probabilities += [
            tag_probabilities[span.start : span.end].mean() for span in prediction.spans
        ]
    scores, is_correct = zip(
        *pair_scores_with_correctness(gold_sentences, predictions), strict=True
    )
    viterbi_f1 = score(gold_spans, [prediction.spans for prediction in predictions]).f1
    return BenchmarkResult(
        f"{corpus_name}, words",
        seconds,
        note=f"F1 {viterbi_f1:.3f} against {score(gold_spans, argmax_spans).f1:.3f}; "
        f"AUROC {roc_auc_score(is_correct, scores):.3f} against "
        f"{roc_auc_score(is_correct, mean_probabilities):.3f}",
    )


def locate_entities(sentences: Sequence[Sentence], text: str) -> GoldText:
    """Convert the sentences' spans to offsets in `text`, which has their words in order."""
    entities, offset = [], 0
    for sentence in sentences:
        word_offsets = []
        for word in sentence.words:
            start = text.index(word, offset)
            offset = start + len(word)
            word_offsets.append((start, offset))
        entities += [
            (word_offsets[start][0], word_offsets[end - 1][1], type_)
            for start, end, type_ in sentence.spans
        ]
    return GoldText(text, entities)


def score_raw_texts(tagger: Tagger, case: str, gold_texts: list[GoldText]) -> BenchmarkResult:
    texts, gold_entities = zip(*gold_texts, strict=True)
    types = sorted({type_ for entities in gold_entities for *_, type_ in entities})
    start_time = get_cpu_time()
    predictions = list(tagger.predict(texts, types=types))
    seconds = get_cpu_time() - start_time
    return BenchmarkResult(case, seconds, note=f"F1 {score(gold_entities, predictions).f1:.3f}")


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    tagger = Tagger.from_pretrained("dslim/bert-base-NER", dtype="float32")
    for corpus_name in TEST_FILES:
        yield compare_with_argmax(tagger, corpus_name)
    texts = re.findall(r"^# text = (.*)", EWT_PATH.read_text("utf-8"), re.MULTILINE)
    pairs_by_document: dict[int | str, list[tuple[Sentence, str]]] = {}
    for sentence, text in zip(read_gold_sentences(EWT_PATH), texts, strict=True):
        pairs_by_document.setdefault(sentence.document, []).append((sentence, text))
    sentence_texts, document_texts = [], []
    for pairs in pairs_by_document.values():
        sentence_texts += [locate_entities([sentence], text) for sentence, text in pairs]
        sentences, texts = zip(*pairs, strict=True)
        document_texts.append(locate_entities(sentences, " ".join(texts)))
    yield score_raw_texts(tagger, "EWT, each sentence's raw text", sentence_texts)
    yield score_raw_texts(tagger, f"EWT, {len(document_texts)} whole documents", document_texts)
