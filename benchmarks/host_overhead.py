"""Tagging with a model of no layers, against the tokenizer's `encode_batch`, on one thread.

What remains of tagging is all the work that a GPU cannot take over.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer, BertConfig, BertForTokenClassification

from seqtag_dataset import SeqTagTransform, Tagger, load_dataset

from .harness import (
    BERT_MODEL,
    CORPORA_DIRECTORY,
    ROBERTA_MODEL,
    BenchmarkResult,
    load_corpus,
    measure_cpu_seconds,
)

_HIDDEN_SIZE = 32
_RUN_COUNT = 3


def build_zero_layer_classifier(tokenizer: Any, corpus: Any) -> BertForTokenClassification:
    """Each token's logits follow its label counts in `corpus`, so entities are realistically few."""
    transform = SeqTagTransform(tokenizer, corpus, task="token-classification")
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=_HIDDEN_SIZE,
        num_hidden_layers=0,
        num_attention_heads=1,
        id2label=transform.id2label,
    )
    label_counts = torch.full((len(tokenizer), _HIDDEN_SIZE), 0.1)
    label_counts[:, transform.label2id["O"]] = 0.5
    rows = transform.apply(corpus)[:]
    token_ids, label_ids = (
        torch.cat(list(map(torch.tensor, rows[field]))) for field in ("input_ids", "labels")
    )
    is_labelled = label_ids >= 0
    label_counts.index_put_(
        (token_ids[is_labelled], label_ids[is_labelled]), torch.tensor(1.0), accumulate=True
    )
    model = BertForTokenClassification(config).eval()
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
    torch.nn.init.ones_(model.bert.embeddings.LayerNorm.weight)
    torch.nn.init.eye_(model.classifier.weight)
    model.bert.embeddings.word_embeddings.weight.data = label_counts.log()
    return model


def read_texts_by_case() -> dict[str, list[str]]:
    def join_words(corpus_name: str) -> list[str]:
        return list(map(" ".join, load_corpus(corpus_name)["tokens"]))

    exports_directory = CORPORA_DIRECTORY.parent / "spans"
    filings = load_dataset(CORPORA_DIRECTORY / "sec-filings" / "FIN3.txt", split="train")
    return {
        "WikiNEuRal sentences": join_words("WikiNEuRal"),
        "WNUT-17 tweets": join_words("WNUT-17"),
        "SEC filing sentences": list(map(" ".join, filings["tokens"])),
        "Chinese Weibo posts": list(map("".join, load_corpus("Chinese")["tokens"])),
        "Reddit comments": [
            json.loads(line)["text"]
            for path in sorted(exports_directory.glob("prodigy-fashion/*.jsonl"))
            for line in path.read_bytes().splitlines()
        ],
        "LitBank chapters": [
            path.read_text(encoding="utf-8")
            for path in sorted(exports_directory.glob("brat-litbank/*/*.txt"))
        ],
    }


def time_case(
    case: str, texts: list[str], create_tagger: Callable[[], Tagger]
) -> Iterator[BenchmarkResult]:
    """Each run has a new tagger, so that its word cache is cold."""
    seconds_by_method: dict[str, list[float]] = {"predict": [], "predict_documents": []}
    tokenizer_seconds = []
    for _ in range(_RUN_COUNT):
        for method_name, seconds in seconds_by_method.items():
            tagger = create_tagger()
            results = getattr(tagger, method_name)(texts)
            seconds.append(measure_cpu_seconds(partial(sum, map(len, results))))
        tokenizer = Tokenizer.from_str(tagger.transform.tokenizer.backend_tokenizer.to_str())
        tokenizer_seconds.append(measure_cpu_seconds(partial(tokenizer.encode_batch, texts)))
    sentence_count = sum(map(len, tagger.predict_documents(texts)))
    for method_name, seconds in seconds_by_method.items():
        yield BenchmarkResult(
            f"{case}, `{method_name}`",
            min(seconds),
            min(tokenizer_seconds),
            f"{sentence_count / min(seconds):,.0f} sentences/s",
        )


def time_single_sentences(case: str, texts: list[str], tagger: Tagger) -> BenchmarkResult:
    """The baseline is the model's forward pass alone, so the difference is a call's fixed cost."""
    encodings = [tagger.transform.tokenizer(text, return_tensors="pt") for text in texts]
    seconds = measure_cpu_seconds(lambda: [tagger(text) for text in texts])
    with torch.inference_mode():
        model_seconds = measure_cpu_seconds(
            lambda: [tagger.model(**inputs).logits for inputs in encodings]
        )
    milliseconds = 1000 * (seconds - model_seconds) / len(texts)
    return BenchmarkResult(
        case,
        seconds,
        model_seconds,
        f"against the forward pass; {milliseconds:.2f} ms more for each call",
    )


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    corpus, texts_by_case = load_corpus("WikiNEuRal"), read_texts_by_case()
    for model_name in (ROBERTA_MODEL, BERT_MODEL):
        model = build_zero_layer_classifier(AutoTokenizer.from_pretrained(model_name), corpus)

        def create_tagger(model: Any = model, model_name: str = model_name) -> Tagger:
            tokenizer = AutoTokenizer.from_pretrained(model_name)
            transform = SeqTagTransform(tokenizer, corpus, task="token-classification")
            return Tagger(model, transform)

        name = model_name.partition("/")[2]
        for case, texts in texts_by_case.items():
            yield from time_case(f"{name}, {len(texts):,} {case}", texts, create_tagger)
        texts = texts_by_case["WikiNEuRal sentences"][:500]
        yield time_single_sentences(f"{name}, 500 calls of one sentence", texts, create_tagger())
