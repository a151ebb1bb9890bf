"""Time tokenization and collation, from dataset rows to padded batches."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, DataCollatorForTokenClassification

from collator import SeqTagCollator
from seqtag_dataset import SeqTagTransform, add_tag_tokens

from .harness import (
    BERT_MODEL,
    CHAT_MODEL,
    CORPUS_FILES,
    T5_MODEL,
    BenchmarkResult,
    build_few_shot_prompt,
    load_corpus,
    measure_seconds,
    time_against_baseline,
)

MODEL_BY_TASK = {"seq2seq": T5_MODEL, "causal": CHAT_MODEL, "token-classification": BERT_MODEL}


def tokenize_seq2seq_baseline(tokenizer: Any, batch: Any) -> Any:
    return tokenizer(batch["source"], text_target=batch["target"])


def tokenize_causal_baseline(tokenizer: Any, batch: Any) -> Any:
    message = [{"role": "user", "content": "\0"}]
    template = tokenizer.apply_chat_template(message, tokenize=False, add_generation_prompt=True)
    prompts = tokenizer([template.replace("\0", source) for source in batch["source"]])["input_ids"]
    targets = tokenizer([target + tokenizer.eos_token for target in batch["target"]])["input_ids"]
    pairs = list(zip(prompts, targets, strict=True))
    return {
        "input_ids": [prompt_ids + target_ids for prompt_ids, target_ids in pairs],
        "labels": [[-100] * len(prompt_ids) + target_ids for prompt_ids, target_ids in pairs],
    }


def tokenize_classification_baseline(tokenizer: Any, batch: Any) -> Any:
    encoded = tokenizer(batch["tokens"], is_split_into_words=True)
    encoded["labels"] = []
    for index, tags in enumerate(batch["ner_tags"]):
        word_ids = encoded.word_ids(index)
        pairs = zip(word_ids, [None, *word_ids], strict=False)
        encoded["labels"].append(
            [
                -100 if word_id is None or word_id == previous_word_id else tags[word_id]
                for word_id, previous_word_id in pairs
            ]
        )
    return encoded


BASELINE_TOKENIZE_BY_TASK = dict(
    zip(
        MODEL_BY_TASK,
        (tokenize_seq2seq_baseline, tokenize_causal_baseline, tokenize_classification_baseline),
        strict=True,
    )
)


def build_seqtag_pipeline(
    tokenizer: Any, data: Any, task: str, fields: str = "model"
) -> tuple[Any, Any]:
    rows = SeqTagTransform(tokenizer, data, task=task, fields=fields).apply(data)
    return rows, SeqTagCollator(tokenizer)


def build_baseline_pipeline(tokenizer: Any, data: Any, task: str) -> tuple[Any, Any]:
    rows = data.map(
        partial(BASELINE_TOKENIZE_BY_TASK[task], tokenizer),
        batched=True,
        remove_columns=data.column_names,
    )
    is_classification = task == "token-classification"
    return rows, (
        DataCollatorForTokenClassification if is_classification else DataCollatorForSeq2Seq
    )(tokenizer)


def iterate_epoch(rows: Any, collator: Any, batch_size: int = 32, **options: Any) -> None:
    for _ in DataLoader(rows, batch_size, shuffle=True, collate_fn=collator, **options):
        pass


def load_tokenizer_and_corpus(task: str, corpus_name: str, **config: Any) -> tuple[Any, Any]:
    """Load a tokenizer with the tag tokens added, and the corpus in that tokenizer's spacing."""
    tokenizer, data = (
        AutoTokenizer.from_pretrained(MODEL_BY_TASK[task]),
        load_corpus(corpus_name, **config),
    )
    if task != "token-classification":
        add_tag_tokens(tokenizer, data)
    return tokenizer, load_corpus(
        corpus_name, spacing=SeqTagTransform(tokenizer, data, task=task).spacing, **config
    )


def time_first_and_later_epochs(
    case: str, task: str, tokenizer: Any, data: Any
) -> Iterator[BenchmarkResult]:
    def time_two_epochs(build_pipeline: Any) -> tuple[float, float]:
        data.cleanup_cache_files()
        tokenizer_copy, rows_and_collator = copy.deepcopy(tokenizer), []
        first_seconds = measure_seconds(
            lambda: (
                rows_and_collator.extend(build_pipeline(tokenizer_copy, data, task)),
                iterate_epoch(*rows_and_collator),
            )
        )
        return first_seconds, measure_seconds(lambda: iterate_epoch(*rows_and_collator))

    runs = [
        (*time_two_epochs(build_seqtag_pipeline), *time_two_epochs(build_baseline_pipeline))
        for _ in range(3)
    ]
    first_seconds, later_seconds, baseline_first_seconds, baseline_later_seconds = map(
        min, zip(*runs, strict=True)
    )
    yield BenchmarkResult(f"{task}, {case}, first epoch", first_seconds, baseline_first_seconds)
    yield BenchmarkResult(f"{task}, {case}, later epoch", later_seconds, baseline_later_seconds)


def time_loader_variants(task: str) -> Iterator[BenchmarkResult]:
    tokenizer, data = load_tokenizer_and_corpus(task, "WNUT-17")
    seqtag_pipeline, baseline_pipeline = (
        build_seqtag_pipeline(tokenizer, data, task),
        build_baseline_pipeline(tokenizer, data, task),
    )
    all_fields_pipeline = build_seqtag_pipeline(tokenizer, data, task, "all")
    yield time_against_baseline(
        f'{task}, `fields="all"`',
        lambda: iterate_epoch(*all_fields_pipeline),
        lambda: iterate_epoch(*baseline_pipeline),
    )
    yield time_against_baseline(
        f"{task}, one row at a time",
        lambda: iterate_epoch(*seqtag_pipeline, 1),
        lambda: iterate_epoch(*baseline_pipeline, 1),
    )
    yield time_against_baseline(
        f"{task}, two workers",
        *(
            partial(iterate_epoch, *pipeline, num_workers=2)
            for pipeline in (seqtag_pipeline, baseline_pipeline)
        ),
    )

    def make_collation_loop(rows: Any, collator: Any) -> Any:
        row_list = list(rows)
        return lambda: [
            collator(row_list[start : start + 32]) for start in range(0, len(row_list), 32)
        ]

    yield time_against_baseline(
        f"{task}, collator alone",
        make_collation_loop(*seqtag_pipeline),
        make_collation_loop(*baseline_pipeline),
    )
    yield time_against_baseline(
        f"{task}, collator alone, on lists",
        make_collation_loop(baseline_pipeline[0], seqtag_pipeline[1]),
        make_collation_loop(*baseline_pipeline),
    )


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    for task in MODEL_BY_TASK:
        for corpus_name in CORPUS_FILES:
            yield from time_first_and_later_epochs(
                corpus_name, task, *load_tokenizer_and_corpus(task, corpus_name)
            )
        yield from time_loader_variants(task)
    yield from time_first_and_later_epochs(
        "2,000-token prompt",
        "causal",
        *load_tokenizer_and_corpus("causal", "33 types", prompt=build_few_shot_prompt()),
    )
