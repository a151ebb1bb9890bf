"""Time `load_dataset` on each file format, and `from_dataset` on a large dataset."""

import csv
import gzip
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow.json
import pyarrow.parquet as pq

from seqtag_dataset import export

from .harness import (
    CORPORA_DIRECTORY,
    CORPUS_FILES,
    REPOSITORY_ROOT,
    BenchmarkResult,
    load_corpus,
    measure_in_subprocess,
)

SEQTAG_IMPORTS = "from seqtag_dataset import load_dataset; import datasets; datasets.Dataset.from_dict({'a': [1]})"
BASELINE_IMPORTS = "from benchmarks.baselines import add_seqtag_columns; from datasets import load_dataset; import datasets; datasets.Dataset.from_dict({'a': [1]})"
PANDAS_CSV_CODE = """
import pandas
table = pandas.read_csv({path!r}, keep_default_na=False).groupby("sentence_id", sort=False).agg(list)
datasets.Dataset.from_pandas(table)
"""
CLASS_LABEL_DATASET_SETUP = """
from functools import partial
from benchmarks.baselines import render_rows_baseline
from benchmarks.harness import PROMPT
from seqtag_dataset import from_dataset, load_dataset
data = load_dataset({path!r}, split="train").select_columns(["tokens", "ner_tags"])
data.info.description, tag_names = "", data.features["ner_tags"].feature.names
"""


def write_repeated_corpus(directory: Path, copy_count: int) -> Path:
    path = directory / f"copies-{copy_count}.conll"
    corpus_bytes = (CORPORA_DIRECTORY / CORPUS_FILES["WikiNEuRal"]).read_bytes().rstrip() + b"\n\n"
    with path.open("wb") as file:
        for _ in range(copy_count):
            file.write(corpus_bytes)
    return path


def compare_loaders(
    case: str,
    work_directory: Path,
    seqtag_code: str,
    baseline_code: str,
    is_cached: bool = False,
    setup_code: str = "",
    baseline_setup_code: str = "",
    run_count: int = 1,
) -> BenchmarkResult:
    def measure_load(imports: str, code: str) -> tuple[float, float]:
        with tempfile.TemporaryDirectory(dir=work_directory) as cache_directory:
            runs = [
                measure_in_subprocess(imports, code, HF_DATASETS_CACHE=cache_directory)
                for _ in range(1 + is_cached)
            ]
        return runs[-1]

    programs = [
        (setup_code + SEQTAG_IMPORTS, seqtag_code),
        (baseline_setup_code + BASELINE_IMPORTS, baseline_code),
    ]
    runs = [[measure_load(*program) for program in programs] for _ in range(run_count)]
    best_runs = [min(column) for column in zip(*runs, strict=True)]
    memory_note = " against ".join(f"+{added_mb:.0f} MB" for _, added_mb in best_runs)
    return BenchmarkResult(case, best_runs[0][0], best_runs[1][0], memory_note)


def write_csv_and_jsonl(directory: Path, copy_count: int) -> tuple[str, str]:
    data = load_corpus("WikiNEuRal")
    tag_names = data.features["ner_tags"].feature.names
    rows = [
        (row["tokens"], [tag_names[tag] for tag in row["ner_tags"]]) for row in data
    ] * copy_count
    with (directory / "a.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(
            json.dumps({"tokens": words, "ner_tags": tags}) + "\n" for words, tags in rows
        )
    with (directory / "a.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["sentence_id", "word", "tag"])
        writer.writerows(
            (sentence_index, *pair)
            for sentence_index, row in enumerate(rows)
            for pair in zip(*row, strict=True)
        )
    return str(directory / "a.csv"), str(directory / "a.jsonl")


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    def format_load_calls(
        path: object, options: str = "", column_names: str = "itg"
    ) -> tuple[str, str]:
        baseline_code = f"load_dataset('conll', data_files={str(path)!r}, column_names={list(column_names)}, {options})"
        return f"load_dataset({str(path)!r}, {options})", baseline_code

    large_path = write_repeated_corpus(work_directory, 14)
    yield compare_loaders(
        "40 MB, first load", work_directory, *format_load_calls(large_path), run_count=2
    )
    two_column_path = work_directory / "two-columns.conll"
    two_column_path.write_bytes(re.sub(rb"(?m)^\d+\t", b"", large_path.read_bytes()))
    yield compare_loaders(
        "the same in two columns",
        work_directory,
        *format_load_calls(two_column_path, column_names="wt"),
        run_count=2,
    )
    seqtag_code, baseline_code = format_load_calls(large_path, "split='train'")
    yield compare_loaders(
        "40 MB, the baseline making our columns",
        work_directory,
        seqtag_code,
        f"add_seqtag_columns({baseline_code}, 't', 'g')",
    )
    yield compare_loaders(
        "40 MB, cached", work_directory, *format_load_calls(large_path), is_cached=True
    )
    yield compare_loaders(
        "40 MB, `num_proc=2`", work_directory, *format_load_calls(large_path, "num_proc=2")
    )
    streaming_calls = format_load_calls(large_path, "streaming=True, split='train'")
    yield compare_loaders(
        "40 MB, streamed", work_directory, *(f"for row in {call}: pass" for call in streaming_calls)
    )
    gzip_path = work_directory / "large.conll.gz"
    gzip_path.write_bytes(gzip.compress(large_path.read_bytes(), 4))
    yield compare_loaders("40 MB, gzip", work_directory, *format_load_calls(gzip_path))
    csv_path, jsonl_path = write_csv_and_jsonl(work_directory, 14)
    yield compare_loaders(
        "the same as CSV",
        work_directory,
        format_load_calls(csv_path)[0],
        PANDAS_CSV_CODE.format(path=csv_path),
    )
    parquet_path = str(work_directory / "a.parquet")
    pq.write_table(pyarrow.json.read_json(jsonl_path), parquet_path)
    for name, loader_name, path in (
        ("JSON Lines", "json", jsonl_path),
        ("Parquet", "parquet", parquet_path),
    ):
        seqtag_code = format_load_calls(path)[0]
        baseline_code = f"load_dataset({loader_name!r}, data_files={path!r}, split='train')"
        yield compare_loaders(f"the same as {name}", work_directory, seqtag_code, baseline_code)
        yield compare_loaders(
            f"{name}, the baseline making our columns",
            work_directory,
            seqtag_code,
            f"add_seqtag_columns({baseline_code}, 'tokens', 'ner_tags')",
            run_count=2,
        )
    dataset_setup = CLASS_LABEL_DATASET_SETUP.format(path=str(large_path))
    yield compare_loaders(
        "the same as a `Dataset`, with `from_dataset`",
        work_directory,
        "from_dataset(data, prompt=PROMPT)",
        "data.map(partial(render_rows_baseline, tag_names), batched=True)",
        setup_code=dataset_setup,
        baseline_setup_code=dataset_setup,
    )
    export_code = f"load_dataset({str(export(large_path, work_directory / 'exported'))!r})"
    yield compare_loaders("the same, exported", work_directory, export_code, export_code)
    for name in ("Chinese", "Yorùbá", "tweets", "33 types", "28,000-word sentence"):
        yield compare_loaders(
            name,
            work_directory,
            *format_load_calls(
                CORPORA_DIRECTORY / CORPUS_FILES[name],
                column_names="wxyt" if name == "33 types" else "wt",
            ),
            run_count=2,
        )
    legacy_datasets_setup = (
        f"import sys; sys.path.insert(0, {str(Path(sys.prefix) / 'datasets-3.6')!r}); "
    )
    for name, script_input_path, column_names in (
        ("40 MB", large_path, "itg"),
        ("Yorùbá", CORPORA_DIRECTORY / CORPUS_FILES["Yorùbá"], "wt"),
    ):
        script_code = f"datasets.load_dataset({str(REPOSITORY_ROOT / 'seqtag_dataset.py')!r}, data_files={str(script_input_path)!r}, trust_remote_code=True)"
        baseline_code = format_load_calls(script_input_path, column_names=column_names)[1]
        yield compare_loaders(
            f"{name}, the script under datasets 3.6",
            work_directory,
            script_code,
            baseline_code,
            setup_code=legacy_datasets_setup,
        )
