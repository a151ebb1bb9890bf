"""Time commands on inputs so small that starting the process dominates."""

import compileall
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from .entry_points import SEQSCORE_SCRIPT
from .harness import (
    CORPORA_DIRECTORY,
    CORPUS_FILES,
    REPOSITORY_ROOT,
    T5_MODEL,
    BenchmarkResult,
    measure_cpu_seconds,
    run_python,
)
from .tagging import BASELINE_SCRIPT, train_or_reuse_model


def time_command(
    case: str, arguments: Sequence[object], baseline_arguments: Sequence[object], run_count: int
) -> BenchmarkResult:
    commands = (["-m", "seqtag_dataset", *arguments], baseline_arguments)
    runs = [
        [measure_cpu_seconds(partial(run_python, *command)) for command in commands]
        for _ in range(run_count)
    ]
    return BenchmarkResult(case, *map(min, zip(*runs, strict=True)))


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    # pip compiles the packages that it installs, but not a clone.
    for package_name in ("seqtag_dataset", "collator"):
        compileall.compile_dir(REPOSITORY_ROOT / package_name, quiet=1)
    corpus_path = CORPORA_DIRECTORY / CORPUS_FILES["Yorùbá"]
    yield time_command(
        "`seqtag check`, 983 sentences",
        ["check", corpus_path],
        [SEQSCORE_SCRIPT, "validate", "--labels", "BIO", corpus_path],
        run_count=5,
    )
    model_directory = train_or_reuse_model(T5_MODEL)
    text_path = work_directory / "text.txt"
    text_path.write_text("Maria Lopez flew from Lisbon to Oslo on Monday .", encoding="utf-8")
    yield time_command(
        "`seqtag tag`, flan-t5-small, one sentence",
        ["tag", model_directory, text_path, "--dtype=float32"],
        ["-c", BASELINE_SCRIPT, model_directory, text_path],
        run_count=2,
    )
