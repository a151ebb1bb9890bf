"""Time one training epoch against a plain `Trainer` with random batches."""

from collections.abc import Iterator
from pathlib import Path
from time import process_time
from typing import Any

from datasets import DatasetDict
from transformers import PrinterCallback, Trainer, TrainingArguments, set_seed

from collator import SeqTagCollator
from seqtag_dataset import (
    SeqTagTrainer,
    SeqTagTransform,
    Tagger,
    add_tag_tokens,
    score,
)
from seqtag_dataset.models.loading import load_model, load_tokenizer
from seqtag_dataset.training.arguments import RunOptions
from seqtag_dataset.training.corpora import TrainingCorpus
from seqtag_dataset.training.run import run_training

from .batches import (
    MODEL_BY_TASK,
    build_baseline_pipeline,
    build_seqtag_pipeline,
    load_tokenizer_and_corpus,
)
from .harness import T5_MODEL, BenchmarkResult, load_corpus, measure_cpu_seconds


def build_trainer(
    trainer_class: type,
    model: Any,
    rows: Any,
    collator: Any,
    output_directory: Path,
    **options: Any,
) -> Any:
    common_arguments = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    args = TrainingArguments(
        str(output_directory),
        per_device_train_batch_size=16,
        num_train_epochs=1,
        **common_arguments,
    )
    collator.model = model
    trainer = trainer_class(model, args, collator, rows, **options)
    trainer.remove_callback(PrinterCallback)
    return trainer


def time_training_epochs(
    task: str, corpus_name: str, sentence_count: int, work_directory: Path
) -> Iterator[BenchmarkResult]:
    tokenizer, data = load_tokenizer_and_corpus(task, corpus_name)
    data = data.shuffle(seed=0).select(range(sentence_count))

    def time_epoch(trainer_class: type, build_pipeline: Any, **options: Any) -> float:
        model = load_model(MODEL_BY_TASK[task], task, data.features["ner_tags"].feature.names)
        return measure_cpu_seconds(
            build_trainer(
                trainer_class,
                model,
                *build_pipeline(tokenizer, data, task),
                work_directory,
                **options,
            ).train
        )

    baseline_seconds = time_epoch(Trainer, build_baseline_pipeline)
    case = f"{MODEL_BY_TASK[task].partition('/')[2]}, {sentence_count} of {corpus_name}, batch 16"
    yield BenchmarkResult(case, time_epoch(SeqTagTrainer, build_seqtag_pipeline), baseline_seconds)
    if task == "seq2seq":
        sampled_seconds = time_epoch(SeqTagTrainer, build_seqtag_pipeline, sampled_tokens=1024)
        yield BenchmarkResult(f"{case}, `sampled_tokens=1024`", sampled_seconds, baseline_seconds)


def train_and_score_baseline(
    task: str, model_name: str, data: Any, output_directory: Path
) -> float:
    """Train for one epoch in float32, save, and return the test F1 of a `Tagger`."""
    set_seed(42)
    tokenizer, labels = load_tokenizer(model_name), data["train"].features["ner_tags"].feature.names
    model = load_model(model_name, task, labels, dtype="float32")
    if task == "seq2seq":
        add_tag_tokens(tokenizer, data, model=model)
    transform = SeqTagTransform(tokenizer, data, task=task)
    rows = transform.apply(data["train"])
    trainer = build_trainer(Trainer, model, rows, SeqTagCollator(tokenizer), output_directory)
    trainer.args.learning_rate = 1e-3 if task == "seq2seq" else 5e-5
    trainer.train()
    trainer.save_model()
    tags = Tagger(model, transform).tag(list(data["test"]["tokens"]))
    return score([[labels[tag] for tag in row] for row in data["test"]["ner_tags"]], tags).f1


def time_train_command(
    task: str, model_name: str, train_size: int, test_size: int, work_directory: Path
) -> BenchmarkResult:
    """Measure the CPU time of `seqtag train`, without its imports."""
    rows, output_directory = (
        load_corpus("WikiNEuRal", prompt=None).shuffle(seed=0),
        work_directory / f"command-{task}",
    )
    data = DatasetDict(train=rows.take(train_size), test=rows.skip(train_size).take(test_size))
    options = RunOptions(
        holdout=0, argument_overrides={"num_train_epochs": 1, "disable_tqdm": True}
    )
    start = process_time()
    scores = run_training(
        [TrainingCorpus(data, None, ())], model_name, output_directory / "seqtag", options
    ).score_by_split
    baseline_start = process_time()
    baseline_f1 = train_and_score_baseline(task, model_name, data, output_directory / "baseline")
    case = f"`seqtag train`, {model_name.partition('/')[2]}, {train_size:,} of WikiNEuRal and {test_size} to test"
    note = f"F1 {scores['test'].f1:.3f} against {baseline_f1:.3f}"
    return BenchmarkResult(case, baseline_start - start, process_time() - baseline_start, note)


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    yield from time_training_epochs("seq2seq", "WikiNEuRal", 400, work_directory)
    yield from time_training_epochs("token-classification", "tweets", 320, work_directory)
    yield time_train_command(
        "token-classification", "distilbert/distilbert-base-uncased", 800, 200, work_directory
    )
    yield time_train_command("seq2seq", T5_MODEL, 192, 32, work_directory)
