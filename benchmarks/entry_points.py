"""Time conversion, export, scoring, the tokenizer builders and the commands that run no model."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from seqeval.metrics import classification_report
from tokenizers import BertWordPieceTokenizer, Tokenizer, models
from transformers import AutoTokenizer, BertTokenizer, DebertaTokenizer, PreTrainedTokenizerFast

import seqtag_dataset as seqtag

from .baselines import mix_baseline, render_rows_baseline, write_conll_baseline
from .harness import (
    BERT_MODEL,
    CORPORA_DIRECTORY,
    CORPUS_FILES,
    PROMPT,
    T5_MODEL,
    BenchmarkResult,
    load_corpus,
    run_python,
    time_against_baseline,
)

SEQSCORE_SCRIPT = Path(sys.executable).with_name("seqscore")


def time_data_entry_points(corpus_name: str, work_directory: Path) -> Iterator[BenchmarkResult]:
    data, other_corpus = load_corpus(corpus_name), load_corpus("33 types", prompt="Other:")
    tag_names = data.features["ner_tags"].feature.names
    plain_dataset = data.select_columns(["tokens", "ner_tags"])
    plain_dataset.info.description = ""
    render_baseline = partial(
        plain_dataset.map, partial(render_rows_baseline, tag_names), batched=True
    )

    def clear_outputs() -> None:
        data.cleanup_cache_files()
        other_corpus.cleanup_cache_files()
        shutil.rmtree(work_directory / "out", ignore_errors=True)

    def export_baseline() -> None:
        for mode in range(4):
            render_baseline(load_from_cache_file=False).to_parquet(
                work_directory / f"{mode}.parquet"
            )

    yield time_against_baseline(
        f"`from_dataset`, {corpus_name}",
        lambda: seqtag.from_dataset(plain_dataset, prompt=PROMPT),
        render_baseline,
        reset=clear_outputs,
    )
    yield time_against_baseline(
        f"`mix`, {corpus_name}",
        lambda: seqtag.mix([data, other_corpus]),
        lambda: mix_baseline([data, other_corpus]),
        reset=clear_outputs,
    )
    yield time_against_baseline(
        f"`export`, {corpus_name}",
        lambda: seqtag.export(data, work_directory / "out"),
        export_baseline,
        reset=clear_outputs,
    )
    yield time_against_baseline(
        f"`write_conll`, {corpus_name}",
        lambda: seqtag.write_conll(data, work_directory / "gold.conll"),
        lambda: write_conll_baseline(data, tag_names, work_directory / "baseline.conll"),
    )
    gold = [[tag_names[tag] for tag in tags] for tags in data["ner_tags"]]
    predicted = [tags[1:] + tags[:1] if index % 5 == 0 else tags for index, tags in enumerate(gold)]
    score_baseline = partial(classification_report, gold, predicted, zero_division=0)
    yield time_against_baseline(
        f"`score`, {corpus_name}", lambda: seqtag.score(gold, predicted), score_baseline
    )
    gold_path = work_directory / "gold.conll"
    run_seqtag = partial(run_python, "-m", "seqtag_dataset")
    yield time_against_baseline(
        f"`seqtag check`, {corpus_name}",
        partial(run_seqtag, "check", gold_path),
        partial(run_python, SEQSCORE_SCRIPT, "validate", "--labels", "BIO", gold_path),
    )
    yield time_against_baseline(
        f"`seqtag score`, {corpus_name}",
        partial(run_seqtag, "score", gold_path, gold_path),
        partial(
            run_python,
            SEQSCORE_SCRIPT,
            "score",
            "--labels",
            "BIO",
            "--reference",
            gold_path,
            gold_path,
        ),
    )


def time_dataset_commands(corpus_name: str, work_directory: Path) -> Iterator[BenchmarkResult]:
    def run_with_empty_cache(*arguments: object) -> None:
        with tempfile.TemporaryDirectory(dir=work_directory) as cache_directory:
            run_python("-m", "seqtag_dataset", *arguments, HF_DATASETS_CACHE=cache_directory)

    corpus_path = CORPORA_DIRECTORY / CORPUS_FILES[corpus_name]
    yield time_against_baseline(
        f"`seqtag check --tokenizer`, {corpus_name}",
        partial(run_with_empty_cache, "check", corpus_path, "--tokenizer", T5_MODEL),
        run_count=2,
    )
    yield time_against_baseline(
        f"`seqtag export`, {corpus_name}",
        partial(run_with_empty_cache, "export", corpus_path, work_directory / "exported"),
        run_count=2,
    )


def time_tokenizer_builders() -> Iterator[BenchmarkResult]:
    for name in ("WikiNEuRal", "Yorùbá"):
        texts = [" ".join(words) for words in load_corpus(name)["tokens"]]
        train_baseline = BertWordPieceTokenizer(lowercase=False).train_from_iterator
        yield time_against_baseline(
            f"`train_wordpiece`, {name}",
            partial(seqtag.train_wordpiece, texts),
            partial(train_baseline, texts, show_progress=False),
        )
    for model in (BERT_MODEL, "google-bert/bert-base-multilingual-cased"):
        vocab = AutoTokenizer.from_pretrained(model).get_vocab()
        yield time_against_baseline(
            f"`bert_tokenizer`, {len(vocab):,} tokens",
            partial(seqtag.bert_tokenizer, vocab, lowercase=False),
            partial(BertTokenizer, vocab=vocab),
        )
        yield time_against_baseline(
            f"`word_level_tokenizer`, {len(vocab):,} tokens",
            partial(seqtag.word_level_tokenizer, vocab),
            partial(build_baseline_word_level_tokenizer, vocab),
        )
    bpe = json.loads(
        AutoTokenizer.from_pretrained("openai-community/gpt2").backend_tokenizer.to_str()
    )["model"]
    for merge_count in (5_000, 50_000):
        merges = [tuple(pair) for pair in bpe["merges"][:merge_count]]
        vocab = {token: i for token, i in bpe["vocab"].items() if i < 256 + merge_count}
        yield time_against_baseline(
            f"`deberta_tokenizer`, {merge_count:,} merges",
            partial(seqtag.deberta_tokenizer, vocab, merges),
            partial(DebertaTokenizer, vocab=vocab, merges=merges),
        )


def build_baseline_word_level_tokenizer(vocab: dict[str, int]) -> PreTrainedTokenizerFast:
    backend = Tokenizer(models.WordLevel(vocab, "[UNK]"))
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]")


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    yield time_against_baseline(
        "`import seqtag_dataset`", partial(run_python, "-c", "import seqtag_dataset")
    )
    yield time_against_baseline(
        "importing `load_dataset`",
        *(
            partial(run_python, "-c", f"from {name} import load_dataset")
            for name in ("seqtag_dataset", "datasets")
        ),
    )
    yield time_against_baseline(
        "`seqtag --help`",
        partial(run_python, "-m", "seqtag_dataset", "--help"),
        partial(run_python, SEQSCORE_SCRIPT, "--help"),
    )
    for name in ("WikiNEuRal", "Yorùbá", "33 types", "28,000-word sentence"):
        yield from time_data_entry_points(name, work_directory)
    for name in ("WikiNEuRal", "Chinese"):
        yield from time_dataset_commands(name, work_directory)
    yield from time_tokenizer_builders()
