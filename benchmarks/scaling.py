"""Measure time and memory at ten times the input: more sentences, or one longer sentence."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from seqtag_dataset.checks.corpus import check_corpus
from seqtag_dataset.core.options import CorpusOptions
from seqtag_dataset.files.discovery import find_splits

from .harness import (
    CORPORA_DIRECTORY,
    CORPUS_FILES,
    T5_MODEL,
    BenchmarkResult,
    measure_in_subprocess,
)
from .loading import SEQTAG_IMPORTS, write_repeated_corpus

BATCHING_IMPORTS = f"""
from torch.utils.data import DataLoader
from transformers import AutoTokenizer
from collator import SeqTagCollator
from seqtag_dataset import SeqTagTransform, add_tag_tokens, load_dataset
tokenizer = AutoTokenizer.from_pretrained({T5_MODEL!r})
"""
BATCHING_CODE = """
data = load_dataset({path!r}, split="train", streaming={streaming})
add_tag_tokens(tokenizer, data)
rows = SeqTagTransform(tokenizer, data, task="seq2seq").apply(data)
for batch in DataLoader(rows, 32, shuffle=not {streaming}, collate_fn=SeqTagCollator(tokenizer)): pass
"""
CHECK_IMPORTS = "from benchmarks.scaling import check_file"
CHECK_CODE = "check_file({path!r})"


def check_file(path: str) -> None:
    check_corpus(find_splits(path), CorpusOptions())


def measure_scaling(
    case: str, imports: str, code_template: str, paths: list[Path], **template_values: object
) -> BenchmarkResult:
    measurements = []
    for path in paths:
        with tempfile.TemporaryDirectory(dir=path.parent) as cache_directory:
            measurements.append(
                measure_in_subprocess(
                    imports,
                    code_template.format(path=str(path), **template_values),
                    HF_DATASETS_CACHE=cache_directory,
                )
            )
    (small_seconds, small_mb), (large_seconds, large_mb) = measurements
    note = f"{large_seconds / small_seconds:.1f}x the time of a tenth; +{large_mb:.0f} MB against +{small_mb:.0f} MB"
    return BenchmarkResult(case, large_seconds, None, note)


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    yield measure_scaling(
        "400 MB, first load",
        SEQTAG_IMPORTS,
        "load_dataset({path!r})",
        [write_repeated_corpus(work_directory, copy_count) for copy_count in (14, 140)],
    )
    corpus_paths = [write_repeated_corpus(work_directory, copy_count) for copy_count in (9, 90)]
    yield measure_scaling(
        "1,043,100 sentences, file to batches",
        BATCHING_IMPORTS,
        BATCHING_CODE,
        corpus_paths,
        streaming=False,
    )
    yield measure_scaling(
        "1,043,100 sentences, streamed to batches",
        BATCHING_IMPORTS,
        BATCHING_CODE,
        corpus_paths,
        streaming=True,
    )
    yield measure_scaling("1,043,100 sentences, checked", CHECK_IMPORTS, CHECK_CODE, corpus_paths)
    sentence = (
        CORPORA_DIRECTORY / CORPUS_FILES["28,000-word sentence"]
    ).read_bytes().strip() + b"\n"
    sentence_paths = [work_directory / f"sentence-{copy_count}.txt" for copy_count in (1, 10)]
    for path, copy_count in zip(sentence_paths, (1, 10), strict=True):
        path.write_bytes(sentence * copy_count)
    yield measure_scaling(
        "one 280,000-word sentence, file to batches",
        BATCHING_IMPORTS,
        BATCHING_CODE,
        sentence_paths,
        streaming=False,
    )
