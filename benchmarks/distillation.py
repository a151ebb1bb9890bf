"""Distil a student from a few labelled sentences and raw text. It trains on a GPU if there is one.

Speed is always measured on one CPU thread, against the teacher in ONNX Runtime int8.
"""

import json
import random
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from seqtag_dataset import Tagger

from .harness import MINILM_MODEL, ROBERTA_MODEL, BenchmarkResult, run_python
from .quality import CORPUS_SPLITS
from .runtimes import build_onnx_runtime_baseline, time_against_fastest_baseline
from .threads import limit_to_one_thread

LABELLED_SENTENCE_COUNT = 1000
VALIDATION_SENTENCE_COUNT = 150
TIMED_SENTENCE_COUNT = 256
TEACHER_EPOCH_COUNT = 5
NO_CHECKPOINT_OPTIONS = ("--eval_strategy", "no", "--save_strategy", "no")


class DistillationCase(NamedTuple):
    corpus_name: str
    word_column_index: int
    model_name: str
    student_layer_count: int


CASES = (
    DistillationCase("WikiNEuRal", 1, ROBERTA_MODEL, 3),
    DistillationCase("WNUT-17", 0, MINILM_MODEL, 2),
)


def write_corpus_and_raw_text(case: DistillationCase, directory: Path) -> None:
    """A seeded sample of train keeps its tags, and the rest becomes lines of text."""
    corpus_directory, file_name_by_split = CORPUS_SPLITS[case.corpus_name]
    train_blocks, dev_blocks, test_blocks = (
        re.split(r"\n\s*\n", (corpus_directory / file_name).read_text("utf-8").strip())
        for file_name in file_name_by_split.values()
    )
    suffix = Path(file_name_by_split["train"]).suffix
    random.Random(0).shuffle(train_blocks)
    (directory / "gold").mkdir(parents=True, exist_ok=True)
    for stem, blocks in (
        ("train", train_blocks[:LABELLED_SENTENCE_COUNT]),
        ("dev", dev_blocks[:VALIDATION_SENTENCE_COUNT]),
        ("test", test_blocks),
    ):
        (directory / "gold" / f"{stem}{suffix}").write_text("\n\n".join(blocks) + "\n", "utf-8")
    raw_lines = (
        " ".join(line.split("\t")[case.word_column_index] for line in block.split("\n")) + "\n"
        for block in train_blocks[LABELLED_SENTENCE_COUNT:]
    )
    (directory / "raw.txt").write_text("".join(raw_lines), "utf-8")


def train_model(case: DistillationCase, output_directory: Path, *options: object) -> Any:
    """Return the test score. The labels are cached beside the model, and not for the user."""
    directory = output_directory.parent
    output = run_python(
        *("-m", "seqtag_dataset", "train", directory / "gold", "--model", case.model_name),
        *("--output-dir", output_directory, "--json", *options, *NO_CHECKPOINT_OPTIONS),
        HF_ASSETS_CACHE=str(directory / "assets"),
    )
    return json.loads(output)["test"]


def train_teacher(case: DistillationCase, directory: Path) -> None:
    train_model(case, directory / "teacher", "--num_train_epochs", TEACHER_EPOCH_COUNT)


def train_student(case: DistillationCase, directory: Path) -> Any:
    return train_model(
        case,
        directory / "student",
        *("--num-layers", case.student_layer_count, "--teacher", directory / "teacher"),
        *("--unlabeled", directory / "raw.txt"),
    )


def train_without_teacher(case: DistillationCase, directory: Path) -> Any:
    return train_model(case, directory / "gold-only", "--num-layers", case.student_layer_count)


def time_student(case: DistillationCase, directory: Path) -> Iterator[BenchmarkResult]:
    baselines = {}
    for name, fuses_attention in (("plain", False), ("fused", True)):
        tag = build_onnx_runtime_baseline(directory, fuses_attention, str(directory / "teacher"))
        for batch_size in (4, 8):
            baseline_name = f"the teacher in ONNX Runtime int8 ({name}, batch {batch_size})"
            baselines[baseline_name] = partial(tag, batch_size=batch_size)
    students = {
        dtype: Tagger.from_pretrained(directory / "student", device="cpu", dtype=dtype).tag
        for dtype in ("int8", "float32")
    }
    yield from time_against_fastest_baseline(
        f"{case.corpus_name}, student",
        TIMED_SENTENCE_COUNT,
        students,
        baselines,
        directory / "gold",
    )


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    for case in CASES:
        directory = work_directory / case.corpus_name
        write_corpus_and_raw_text(case, directory)
        train_teacher(case, directory)
        score = train_student(case, directory)
        f1_note = (
            f"Whole test split: student {score['f1']:.3f}, teacher {score['teacher']['f1']:.3f}, "
            f"no teacher {train_without_teacher(case, directory)['f1']:.3f}"
        )
        with limit_to_one_thread():
            results = list(time_student(case, directory))
        for result in results:
            yield result._replace(note=f"{result.note}. {f1_note}")
