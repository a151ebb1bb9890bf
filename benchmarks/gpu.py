"""Training and tagging on a GPU, with seqtag and the baselines both tagging in bfloat16."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
from transformers import pipeline

from seqtag_dataset import Tagger
from seqtag_dataset.models.inference_mode import disable_cudnn_attention

from .harness import GPT_MODEL, MINILM_MODEL, T5_MODEL, BenchmarkResult, measure_seconds, run_python
from .quality import load_sentences, make_quality_result, train_baseline, train_with_seqtag
from .tagging import generate_unconstrained

CORPUS_NAME = "WikiNEuRal"
TagFunction = Callable[[list[list[str]]], object]


def run_module_with_wall_time(*arguments: object) -> tuple[float, str]:
    start = perf_counter()
    output = run_python("-m", *arguments)
    return perf_counter() - start, output


def time_against_fastest_baseline(
    case: str, sentence_count: int, tag_with_seqtag: TagFunction, baselines: dict[str, TagFunction]
) -> BenchmarkResult:
    """Warm up on dev sentences and time on test sentences, so that no input is cached."""
    warmup_sentences, timed_sentences = (
        load_sentences(CORPUS_NAME, "dev")[:sentence_count],
        load_sentences(CORPUS_NAME, "test")[:sentence_count],
    )
    seconds_by_name = {}
    for name, tag_sentences in {"seqtag": tag_with_seqtag, **baselines}.items():
        # Disable cuDNN attention for the baselines too, so that the comparison is fair.
        with disable_cudnn_attention():
            tag_sentences(warmup_sentences)
            seconds_by_name[name] = measure_seconds(partial(tag_sentences, timed_sentences))
    fastest_baseline = min(baselines, key=seconds_by_name.__getitem__)
    return BenchmarkResult(
        f"{case}, {sentence_count:,} sentences",
        seconds_by_name["seqtag"],
        seconds_by_name[fastest_baseline],
        f"against {fastest_baseline}",
    )


def time_classifier(name: str, model_directory: Path) -> Iterator[BenchmarkResult]:
    tagger = Tagger.from_pretrained(model_directory)
    ner_pipeline = pipeline(
        "token-classification",
        str(model_directory),
        aggregation_strategy="first",
        dtype=torch.bfloat16,
    )

    def tag_with_seqtag(sentences: list[list[str]], batch_size: int | None = None) -> object:
        return list(tagger.predict(map(" ".join, sentences), batch_size=batch_size))

    def tag_with_pipeline(sentences: list[list[str]], batch_size: int) -> object:
        return ner_pipeline(sorted(map(" ".join, sentences), key=len), batch_size=batch_size)

    unbatched_baselines = {"`pipeline`": partial(tag_with_pipeline, batch_size=1)}
    yield time_against_fastest_baseline(
        f"{name}, batch 1", 200, partial(tag_with_seqtag, batch_size=1), unbatched_baselines
    )
    baselines = {
        f"`pipeline`, batch {size}": partial(tag_with_pipeline, batch_size=size)
        for size in (64, 256)
    }
    yield time_against_fastest_baseline(f"{name}, best batch", 1500, tag_with_seqtag, baselines)


def time_generative_tagger(name: str, model_directory: Path) -> Iterator[BenchmarkResult]:
    tagger = Tagger.from_pretrained(model_directory)
    unbatched_baselines = {"`generate`": partial(generate_unconstrained, tagger, batch_size=1)}
    yield time_against_fastest_baseline(
        f"{name}, batch 1", 16, partial(tagger.tag, batch_size=1), unbatched_baselines
    )
    baselines = {
        f"`generate`, batch {n}": partial(generate_unconstrained, tagger, batch_size=n)
        for n in (500, 1500)
    }
    yield time_against_fastest_baseline(f"{name}, best batch", 1500, tagger.tag, baselines)


def time_training_and_tagging(model: str, work_directory: Path) -> Iterator[BenchmarkResult]:
    name = model.partition("/")[2]
    seqtag_run = train_with_seqtag(
        model, CORPUS_NAME, work_directory / name, run_module_with_wall_time
    )
    baseline_run = (
        train_baseline(model, CORPUS_NAME, work_directory / "baseline", run_module_with_wall_time)
        if model == MINILM_MODEL
        else None
    )
    yield make_quality_result(model, CORPUS_NAME, seqtag_run, baseline_run)._replace(
        case=f"Training {name}"
    )
    yield from (time_classifier if model == MINILM_MODEL else time_generative_tagger)(
        f"Tagging, {name}", work_directory / name
    )


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    if not torch.cuda.is_available():
        raise SystemExit("this group needs a CUDA GPU")
    for model in (MINILM_MODEL, T5_MODEL, GPT_MODEL):
        yield from time_training_and_tagging(model, work_directory)
