"""Train on LitBank's nested spans and on its outermost spans alone, and score both on all spans."""

from collections.abc import Iterator
from pathlib import Path

from seqtag_dataset import Tagger, evaluate_tagger

from .harness import CORPORA_DIRECTORY, MINILM_MODEL, T5_MODEL, BenchmarkResult
from .quality import run_module_with_cpu_time

LITBANK_DIRECTORY = CORPORA_DIRECTORY.parent / "spans" / "brat-litbank"
FLAGS_BY_TRAINING_SPANS = {"all spans": (), "`depth=1`": ("--depth", 1)}
CASES = ((MINILM_MODEL, "all spans"), (MINILM_MODEL, "`depth=1`"), (T5_MODEL, "all spans"))


def train_and_score(model: str, training_spans: str, output_directory: Path) -> BenchmarkResult:
    seconds, _ = run_module_with_cpu_time(
        *("seqtag_dataset", "train", LITBANK_DIRECTORY / "train", "--holdout", 0),
        *("--num_train_epochs", 1),
        *("--model", model, "--output-dir", output_directory),
        *FLAGS_BY_TRAINING_SPANS[training_spans],
    )
    score = evaluate_tagger(Tagger.from_pretrained(output_directory), LITBANK_DIRECTORY)
    return BenchmarkResult(
        f"LitBank, {model.partition('/')[2]}, {training_spans}",
        seconds,
        note=f"F1 {score.f1:.3f}; outer F1 {score.outer.f1:.3f}; "
        f"inner F1 {score.inner.f1:.3f} and recall {score.inner.recall:.3f}",
    )


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    for index, (model, training_spans) in enumerate(CASES):
        yield train_and_score(model, training_spans, work_directory / str(index))
