"""Measure concurrent requests against a mock server, and how the answer parser scales."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from seqtag_dataset import Tagger, parse_tagged_text
from tests.mock_server import MODEL_NAME, serve_mock_model, tag_known_names

from .harness import BenchmarkResult, load_corpus, time_against_baseline

SENTENCE_COUNT = 480
LATENCY_SECONDS = 0.05


def respond_after_latency(body: dict[str, Any]) -> Any:
    time.sleep(LATENCY_SECONDS)
    return tag_known_names(body)


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    rows = load_corpus("WikiNEuRal", prompt=None)
    sentences = rows[:SENTENCE_COUNT]["tokens"]
    with serve_mock_model(respond_after_latency) as server:
        # Each run has its own tagger, so that both include building the grammars.
        concurrent_tagger, serial_tagger = (
            Tagger.from_pretrained(
                MODEL_NAME, base_url=server.base_url, types=["LOC", "MISC", "ORG", "PER"]
            )
            for _ in range(2)
        )
        yield time_against_baseline(
            f"{SENTENCE_COUNT} sentences, 16 concurrent requests against 1",
            partial(concurrent_tagger.tag, sentences, batch_size=16),
            partial(serial_tagger.tag, sentences, batch_size=1),
            run_count=1,
            note="a mock that answers in 50 ms",
        )
    label_names = {"PER": "Person", "LOC": "Location", "ORG": "Organization"}
    for row_count in (400, 4000):
        text, answer = (" ".join(rows[:row_count][column]) for column in ("source", "target"))
        yield time_against_baseline(
            f"`parse_tagged_text`, {len(text.split()):,} words",
            partial(parse_tagged_text, answer.replace(" was ", " "), text, label_names),
            note='every "was" is missing',
        )
