"""Measure how `seqtag tag` scales, with a tiny model so that input and output dominate."""

import random
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer, BertConfig, BertForTokenClassification

from .harness import BERT_MODEL, CORPORA_DIRECTORY, CORPUS_FILES, BenchmarkResult
from .scaling import measure_scaling

IMPORTS = """
from seqtag_dataset import Tagger
from seqtag_dataset.cli.app import build_app
app = build_app(["tag"])
"""
TAG_CODE = """
app(["tag", {model!r}, {path!r}, "--format", "spans", "-o", {output!r}], standalone_mode=False)
"""


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    tokenizer, model_directory = (
        AutoTokenizer.from_pretrained(BERT_MODEL),
        work_directory / "tiny-classifier",
    )
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=16,
        id2label=dict(enumerate(["O", "B-PER", "I-PER"])),
    )
    BertForTokenClassification(config).save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)

    rows = (CORPORA_DIRECTORY / CORPUS_FILES["WNUT-17"]).read_text("utf-8").splitlines()
    words = [word for row in rows if (word := row.partition("\t")[0]).isalpha()]
    paths, rng = [], random.Random(0)
    for line_count in (100_000, 1_000_000):
        paths.append(work_directory / f"{line_count}-lines.txt")
        with paths[-1].open("w", encoding="utf-8") as file:
            # A unique word on each line exposes any cache that grows without bound.
            file.writelines(
                f"{' '.join(rng.choices(words, k=5))} {line_index}.\n"
                for line_index in range(line_count)
            )
    output_path = str(work_directory / "tagged.jsonl")
    yield measure_scaling(
        "`seqtag tag`, a million short lines",
        IMPORTS,
        TAG_CODE,
        paths,
        model=str(model_directory),
        output=output_path,
    )
