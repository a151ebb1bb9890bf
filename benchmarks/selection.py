"""Simulate annotation in rounds, and compare the choice of `seqtag select` with a random one."""

import random
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from statistics import mean
from time import process_time
from typing import Any, NamedTuple

import torch

from seqtag_dataset import Tagger, evaluate_tagger, load_dataset, train_tagger
from seqtag_dataset.documents.passages import (
    Document,
    Passage,
    make_pretokenized_passage,
    tag_passages,
)
from seqtag_dataset.inference.evaluation import load_training_record
from seqtag_dataset.inference.selection import select_documents

from .harness import MINILM_MODEL, BenchmarkResult
from .quality import CORPUS_SPLITS

SEEDS = (0, 1, 2)
EPOCH_COUNT = 8
SIZE_FACTOR = 4 if torch.cuda.is_available() else 1
POOL_WORD_COUNT = 30_000 * SIZE_FACTOR
# The words of the random first round, and the totals after each round of `select`.
ROUND_WORD_COUNTS = [word_count * SIZE_FACTOR for word_count in (1_500, 3_000, 4_500)]
RANDOM_WORD_COUNT = 7_500 * SIZE_FACTOR


class PoolDocument(NamedTuple):
    row_indices: list[int]
    words: list[str]
    text: str | None


def read_documents(rows: Any) -> list[PoolDocument]:
    """As for `seqtag select`, each sentence of a corpus without texts is a document."""
    if "text" not in rows.column_names:
        return [PoolDocument([index], words, None) for index, words in enumerate(rows["tokens"])]
    documents = []
    for _, group in groupby(enumerate(rows), lambda item: item[1]["document_id"]):
        row_indices, document_rows = zip(*group, strict=True)
        words = [word for row in document_rows for word in row["tokens"]]
        text = "".join(row["text"] for row in document_rows)
        documents.append(PoolDocument(list(row_indices), words, text))
    return documents


def take_words(documents: Iterable[PoolDocument], max_word_count: int) -> list[PoolDocument]:
    """The longest prefix of `documents` that has at most `max_word_count` words."""
    taken_documents = []
    for document in documents:
        if (max_word_count := max_word_count - len(document.words)) < 0:
            break
        taken_documents.append(document)
    return taken_documents


def rank_documents(tagger: Tagger, documents: Sequence[PoolDocument]) -> list[PoolDocument]:
    passages = (
        make_pretokenized_passage(Document(index, {}, is_pretokenized=True), document.words)
        if document.text is None
        else Passage(Document(index, {}), document.text)
        for index, document in enumerate(documents)
    )
    selection = select_documents(
        tag_passages(passages, tagger.split_text, tagger.predict_documents),
        len(documents),
        load_training_record(tagger.name_or_path),
    )
    return [documents[selected.passages[0].document.id] for selected in selection.documents]


def simulate_annotation(corpus_name: str, seed: int, work_directory: Path) -> tuple[float, float]:
    """Return the test F1 after the rounds of `select`, and that of the random choice."""
    path, file_name_by_split = CORPUS_SPLITS[corpus_name]
    rows = load_dataset(path / file_name_by_split["train"], split="train")
    documents = read_documents(rows)
    random.Random(seed).shuffle(documents)
    pool = take_words(documents, POOL_WORD_COUNT)

    def train_on(annotated_documents: Sequence[PoolDocument]) -> Tagger:
        return train_tagger(
            rows.select([index for item in annotated_documents for index in item.row_indices]),
            MINILM_MODEL,
            tempfile.mkdtemp(dir=work_directory),
            holdout=0,
            num_train_epochs=EPOCH_COUNT,
            save_strategy="no",
            seed=seed,
        )

    annotated = take_words(pool, ROUND_WORD_COUNTS[0])
    for word_count in ROUND_WORD_COUNTS[1:]:
        candidates = [document for document in pool if document not in annotated]
        annotated = take_words(
            annotated + rank_documents(train_on(annotated), candidates), word_count
        )
    selected_f1, random_f1 = (
        evaluate_tagger(train_on(final_documents), path / file_name_by_split["test"]).f1
        for final_documents in (annotated, take_words(pool, RANDOM_WORD_COUNT))
    )
    print(f"{corpus_name}, seed {seed}: {selected_f1:.3f} against {random_f1:.3f}", flush=True)
    return selected_f1, random_f1


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    for corpus_name in ("WikiNEuRal", "fashion"):
        start_time = process_time()
        f1_pairs = [simulate_annotation(corpus_name, seed, work_directory) for seed in SEEDS]
        selected_f1, random_f1 = map(mean, zip(*f1_pairs, strict=True))
        yield BenchmarkResult(
            f"`select` against random, {corpus_name}",
            process_time() - start_time,
            note=f"F1 {selected_f1:.3f} with {ROUND_WORD_COUNTS[-1]:,} words, against "
            f"{random_f1:.3f} with {RANDOM_WORD_COUNT:,}",
        )
