"""Measure `seqtag tag` on Parquet: two workers against one, and ten times the rows."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoConfig, AutoModelForTokenClassification, AutoTokenizer

from .documents import IMPORTS
from .harness import MINILM_MODEL, BenchmarkResult, load_corpus, measure_seconds, run_python
from .scaling import measure_scaling

WORKER_ROW_COUNT = 8000
SCALING_ROW_COUNTS = (10_000, 100_000)
TAG_CODE = 'app(["tag", {model!r}, {path!r}, "-o", {output!r}], standalone_mode=False)'


def save_random_classifier(directory: Path, **config_overrides: int) -> Path:
    """MiniLM's architecture, with a bias towards `O` so that most words are not entities."""
    torch.manual_seed(0)
    id2label = dict(enumerate(["O", "B-PER", "I-PER"]))
    config = AutoConfig.from_pretrained(MINILM_MODEL, id2label=id2label, **config_overrides)
    model = AutoModelForTokenClassification.from_config(config)
    model.classifier.bias.data[0] = 0.04 * config.hidden_size**0.5
    model.save_pretrained(directory)
    AutoTokenizer.from_pretrained(MINILM_MODEL).save_pretrained(directory)
    return directory


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    sentences = [" ".join(words) for words in load_corpus("WikiNEuRal")["tokens"]]

    def write_rows(row_count: int) -> Path:
        path = work_directory / f"{row_count}-rows.parquet"
        texts = list(islice(cycle(sentences), row_count))
        pq.write_table(pa.table({"id": range(row_count), "text": texts}), path)
        return path

    model = save_random_classifier(work_directory / "minilm")
    command = ["-m", "seqtag_dataset", "tag", model, write_rows(WORKER_ROW_COUNT)]
    seconds, tables = [], []
    for worker_count in (2, 1):
        output_path = work_directory / f"{worker_count}-workers.parquet"
        options = ["--num-proc", worker_count, "--dtype", "float32", "-o", output_path]
        # The workers divide these threads, so each has one.
        threads = {"OMP_NUM_THREADS": str(worker_count), "RAYON_NUM_THREADS": "1"}
        seconds.append(measure_seconds(partial(run_python, *command, *options, **threads)))
        tables.append(pq.read_table(output_path))
    yield BenchmarkResult(
        f"`seqtag tag`, {WORKER_ROW_COUNT:,} Parquet rows, two workers against one",
        *seconds,
        "identical rows" if tables[0] == tables[1] else "DIFFERENT ROWS",
    )

    tiny_model = save_random_classifier(
        work_directory / "tiny",
        hidden_size=12,
        num_hidden_layers=1,
        intermediate_size=12,
        num_attention_heads=1,
    )
    yield measure_scaling(
        f"`seqtag tag`, {SCALING_ROW_COUNTS[1]:,} Parquet rows",
        IMPORTS,
        TAG_CODE,
        list(map(write_rows, SCALING_ROW_COUNTS)),
        model=str(tiny_model),
        output=str(work_directory / "tagged.parquet"),
    )
