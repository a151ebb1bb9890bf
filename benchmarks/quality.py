"""Measure the time and test F1 of `seqtag train` with default options. This takes hours."""

import json
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from seqtag_dataset import Tagger, load_dataset
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.inference.calibration import (
    CALIBRATION_KEY,
    Calibration,
    ScoreAndCorrectness,
    pair_scores_with_correctness,
)
from seqtag_dataset.models.loading import SETTINGS_FILE

from .harness import (
    CHAT_MODEL,
    CORPORA_DIRECTORY,
    MINILM_MODEL,
    ROBERTA_MODEL,
    T5_MODEL,
    BenchmarkResult,
    get_cpu_time,
    measure_cpu_seconds,
    read_gold_sentences,
    run_python,
)

CORPUS_SPLITS = {
    "WikiNEuRal": (
        CORPORA_DIRECTORY / "wikineural-en-small",
        {"train": "train.conllu", "dev": "dev.conllu", "test": "test.conllu"},
    ),
    "WNUT-17": (
        CORPORA_DIRECTORY / "wnut17",
        {
            "train": "wnut17train.conll",
            "dev": "emerging.dev.conll",
            "test": "emerging.test.annotated",
        },
    ),
    "fashion": (
        CORPORA_DIRECTORY.parent / "spans" / "prodigy-fashion",
        {"train": "fashion_brands_training.jsonl", "test": "fashion_brands_eval.jsonl"},
    ),
}
CALIBRATION_BIN_COUNT = 10
TimedRunner = Callable[..., tuple[float, str]]


def run_module_with_cpu_time(*arguments: object) -> tuple[float, str]:
    """Run a module on one thread, and return its CPU seconds and its stdout."""
    start = get_cpu_time()
    output = run_python("-m", *arguments, OMP_NUM_THREADS="1")
    return get_cpu_time() - start, output


def train_with_seqtag(
    model: str,
    corpus_name: str,
    output_directory: Path,
    run_module: TimedRunner = run_module_with_cpu_time,
) -> tuple[float, float]:
    path, files = CORPUS_SPLITS[corpus_name]
    data_files = ",".join(map("=".join, files.items()))
    options = [
        "--data-files",
        data_files,
        "--model",
        model,
        "--output-dir",
        output_directory,
        "--json",
    ]
    seconds, output = run_module("seqtag_dataset", "train", path, *options)
    return seconds, json.loads(output)["test"]["f1"]


def train_baseline(
    model: str,
    corpus_name: str,
    output_directory: Path,
    run_module: TimedRunner = run_module_with_cpu_time,
) -> tuple[float, float]:
    path, files = CORPUS_SPLITS[corpus_name]
    seconds, output = run_module(
        "benchmarks.baseline_ner", model, path, json.dumps(files), output_directory
    )
    return seconds, float(output.splitlines()[-1])


def make_quality_result(
    model: str,
    corpus_name: str,
    seqtag_run: tuple[float, float],
    baseline_run: tuple[float, float] | None = None,
) -> BenchmarkResult:
    note = f"F1 {seqtag_run[1]:.3f}" + (f" against {baseline_run[1]:.3f}" if baseline_run else "")
    return BenchmarkResult(
        f"{model.partition('/')[2]}, {corpus_name}",
        seqtag_run[0],
        baseline_run and baseline_run[0],
        note,
    )


def load_sentences(corpus_name: str, split: str) -> list[list[str]]:
    path, files = CORPUS_SPLITS[corpus_name]
    return list(load_dataset(path / files[split], split="train")["tokens"])


def compute_calibration_error(scores: np.ndarray, is_correct: np.ndarray) -> float:
    """The expected calibration error, over bins of equal width."""
    error_by_bin, _ = np.histogram(
        scores, CALIBRATION_BIN_COUNT, (0, 1), weights=scores - is_correct
    )
    return np.abs(error_by_bin).sum() / len(scores)


def describe_calibration(pairs: list[ScoreAndCorrectness], model_directory: Path) -> str:
    scores, is_correct = np.array(pairs).T
    description = f"calibration error {compute_calibration_error(scores, is_correct):.3f}"
    settings = json.loads((model_directory / SETTINGS_FILE).read_text("utf-8"))
    if CALIBRATION_KEY not in settings:
        return f"{description}, with no calibration stored"
    stored = Calibration.from_dict(settings[CALIBRATION_KEY])
    raw_scores = Calibration(1 / stored.slope, -stored.intercept / stored.slope)(scores)
    return f"{description}, against {compute_calibration_error(raw_scores, is_correct):.3f} raw"


def measure_tagging(model: str, model_directory: Path) -> BenchmarkResult:
    path, files = CORPUS_SPLITS["WikiNEuRal"]
    gold_sentences = read_gold_sentences(path / files["test"])
    documents = [[Sentence(sentence.words)] for sentence in gold_sentences]
    tagger, predictions = Tagger.from_pretrained(model_directory), []
    seconds = measure_cpu_seconds(
        lambda: predictions.extend(chain.from_iterable(tagger.predict_documents(documents)))
    )
    pairs = pair_scores_with_correctness(gold_sentences, predictions)
    note = (
        f"{len(documents) / seconds:.0f} sentences a second; "
        f"{describe_calibration(pairs, model_directory)}"
    )
    return BenchmarkResult(f"Tagging with {model.partition('/')[2]}", seconds, None, note)


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    for corpus_name in CORPUS_SPLITS:
        seqtag_run = train_with_seqtag(
            MINILM_MODEL, corpus_name, work_directory / "seqtag" / corpus_name
        )
        baseline_run = train_baseline(
            MINILM_MODEL, corpus_name, work_directory / "baseline" / corpus_name
        )
        yield make_quality_result(MINILM_MODEL, corpus_name, seqtag_run, baseline_run)
    for corpus_name in CORPUS_SPLITS:
        yield make_quality_result(
            ROBERTA_MODEL,
            corpus_name,
            train_with_seqtag(ROBERTA_MODEL, corpus_name, work_directory / "roberta" / corpus_name),
        )
    for model, subdirectory, corpus_name in (
        (T5_MODEL, "t5", "WikiNEuRal"),
        (CHAT_MODEL, "chat", "fashion"),
    ):
        output_directory = work_directory / subdirectory / corpus_name
        yield make_quality_result(
            model, corpus_name, train_with_seqtag(model, corpus_name, output_directory)
        )
    for model, subdirectory in (
        (MINILM_MODEL, "seqtag"),
        (ROBERTA_MODEL, "roberta"),
        (T5_MODEL, "t5"),
    ):
        yield measure_tagging(model, work_directory / subdirectory / "WikiNEuRal")
