"""Measure the overhead of confidence scores and Viterbi decoding, as a fraction of tagging time."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from seqtag_dataset import Tagger, load_dataset
from seqtag_dataset.core.labels import TagVocabulary
from seqtag_dataset.decoding.span_scores import DecodedTarget
from seqtag_dataset.decoding.viterbi import LabelTransitions, ViterbiDecoder, WordLogits

from .harness import (
    T5_MODEL,
    BenchmarkResult,
    load_corpus,
    measure_cpu_seconds,
    time_against_baseline,
)
from .tagging import WIKINEURAL_DIRECTORY, train_or_reuse_model


def measure_method_overhead(
    case: str, tagger: Tagger, sentences: Sequence[list[str]], owner_class: type, method_name: str
) -> BenchmarkResult:
    """Time the method within one run, because run-to-run variance exceeds the overhead."""
    durations, original_method = [], getattr(owner_class, method_name)

    def call_and_time(*arguments: Any) -> Any:
        start = time.process_time()
        result = original_method(*arguments)
        durations.append(time.process_time() - start)
        return result

    tagger.tag([sentences[0][:9]])
    with patch.object(owner_class, method_name, call_and_time):
        total_seconds = measure_cpu_seconds(lambda: list(tagger.predict(sentences)))
    return BenchmarkResult(
        case,
        total_seconds,
        total_seconds - sum(durations),
        f"{sum(durations) / total_seconds:.2%} of the time",
    )


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    test_sentences = load_dataset(WIKINEURAL_DIRECTORY, split="test")["tokens"][:256]
    long_sentence = max(load_corpus("28,000-word sentence")["tokens"], key=len)[:3000]
    for dtype in ("float32", "int8"):
        tagger = Tagger.from_pretrained("dslim/bert-base-NER", dtype=dtype)
        for case, sentences in (
            ("256 sentences", test_sentences),
            ("one sentence of 3,000 words", [long_sentence]),
        ):
            yield measure_method_overhead(
                f"bert-base-NER, {dtype}, {case}", tagger, sentences, ViterbiDecoder, "decode_spans"
            )
    tagger = Tagger.from_pretrained(train_or_reuse_model(T5_MODEL))
    yield measure_method_overhead(
        "flan-t5-small, 256 sentences",
        tagger,
        test_sentences,
        DecodedTarget,
        DecodedTarget.compute_span_scores.__name__,
    )
    rng, tags = np.random.default_rng(0), TagVocabulary(map(str, range(200))).tags
    logits = rng.normal(size=(28_000, len(tags)))
    logits[rng.random(len(logits)) < 0.85, 0] += 9
    viterbi = ViterbiDecoder(LabelTransitions([[tag] for tag in tags]))
    for case, sentence_count in (("1,400 sentences", 1400), ("one sentence", 1)):
        yield time_against_baseline(
            f"Decoding alone, 401 labels, 28,000 words as {case}",
            lambda sentence_count=sentence_count: viterbi.decode_spans(
                WordLogits(logits, np.full(sentence_count, len(logits) // sentence_count))
            ),
            note="random logits",
            clock=time.process_time,
        )
