"""Time tagging with fine-tuned models, which are trained once and cached in benchmarks/models."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import pipeline

from collator import SeqTagCollator
from seqtag_dataset import Tagger, load_dataset

from .harness import (
    CHAT_MODEL,
    CORPORA_DIRECTORY,
    REPOSITORY_ROOT,
    T5_MODEL,
    BenchmarkResult,
    build_few_shot_prompt,
    get_cpu_time,
    load_corpus,
    run_python,
    time_against_baseline,
)

WIKINEURAL_DIRECTORY = CORPORA_DIRECTORY / "wikineural-en-small"
# Long enough to predict a realistic number of entities, which is what affects the speed.
STEP_COUNT_BY_MODEL = {T5_MODEL: 130, CHAT_MODEL: 60}
BASELINE_SCRIPT = """
import sys
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
_, model_directory, path = sys.argv
tokenizer, model = AutoTokenizer.from_pretrained(model_directory), AutoModelForSeq2SeqLM.from_pretrained(model_directory)
lines = sorted(open(path, encoding="utf-8").read().splitlines(), key=len)
for start in range(0, len(lines), 32):
    batch = tokenizer(lines[start : start + 32], padding=True, return_tensors="pt")
    print(tokenizer.batch_decode(model.generate(**batch, max_new_tokens=batch["input_ids"].shape[1] * 3 // 2 + 4)))
"""


def train_or_reuse_model(model: str) -> Path:
    model_directory = REPOSITORY_ROOT / "benchmarks" / "models" / model.partition("/")[2]
    if not (model_directory / "seqtag.json").exists():
        run_python(
            "-m",
            "seqtag_dataset",
            "train",
            WIKINEURAL_DIRECTORY / "train.conllu",
            "--model",
            model,
            "--output-dir",
            model_directory,
            "--resume",
            "--holdout=0",
            "--per_device_train_batch_size=8",
            f"--max_steps={STEP_COUNT_BY_MODEL[model]}",
        )
    return model_directory


@torch.inference_mode()
def generate_unconstrained(
    tagger: Tagger,
    sentences: list[list[str]],
    batch_size: int,
    num_beams: int = 1,
    prompt: str = "",
) -> int:
    """Generate on length-sorted batches, and return the number of rows that emit no EOS."""
    transform, model = tagger.transform, tagger.model
    sentence_count = len(sentences)
    input_ids = transform(
        {
            "tokens": sentences,
            "ner_tags": [[]] * sentence_count,
            "prompt": [prompt] * sentence_count,
        }
    )["input_ids"]
    order = sorted(range(sentence_count), key=lambda index: len(input_ids[index]))
    collator, unfinished_count = SeqTagCollator(transform.tokenizer, model), 0
    for start in range(0, sentence_count, batch_size):
        batch_indices = order[start : start + batch_size]
        # A tight max_new_tokens, so that rows without EOS do not inflate the baseline's time.
        token_count = len(transform.tokenizer.tokenize(" ".join(sentences[batch_indices[-1]])))
        batch = collator([{"input_ids": input_ids[index]} for index in batch_indices]).to(
            model.device
        )
        output = model.generate(
            **batch, max_new_tokens=token_count * 3 // 2 + 4, num_beams=num_beams, do_sample=False
        )
        generated_ids = (
            output if model.config.is_encoder_decoder else output[:, batch["input_ids"].shape[1] :]
        )
        unfinished_count += int((generated_ids != transform.tokenizer.eos_token_id).all(1).sum())
    return unfinished_count


def time_against_generate(
    case: str, tagger: Tagger, sentences: Any, **options: Any
) -> BenchmarkResult:
    sentences, unfinished_counts = list(sentences), []
    result = time_against_baseline(
        f"{case}, {len(sentences)} sentences",
        lambda: tagger.tag(sentences, **options),
        lambda: unfinished_counts.append(generate_unconstrained(tagger, sentences, **options)),
        run_count=1,
        clock=get_cpu_time,
    )
    return result._replace(
        note=f"{unfinished_counts[0]} of the baseline's rows hit its limit"
        if unfinished_counts[0]
        else ""
    )


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    test_sentences = load_dataset(WIKINEURAL_DIRECTORY, split="test")["tokens"]
    for model, sentence_count in ((T5_MODEL, 256), (CHAT_MODEL, 128)):
        tagger, name = (
            Tagger.from_pretrained(train_or_reuse_model(model), dtype="float32"),
            model.partition("/")[2],
        )
        tagger.tag(test_sentences[:1])
        generate_unconstrained(tagger, test_sentences[:1], 1)
        yield time_against_generate(
            f"{name}, batch 1", tagger, test_sentences[: sentence_count // 8], batch_size=1
        )
        yield time_against_generate(
            f"{name}, batch 32", tagger, test_sentences[:sentence_count], batch_size=32
        )
    yield time_against_generate(
        f"{name}, 2,000-token prompt, batch 4",
        tagger,
        test_sentences[:4],
        batch_size=4,
        prompt=build_few_shot_prompt(),
    )
    tagger = Tagger.from_pretrained(train_or_reuse_model(T5_MODEL), dtype="float32")
    yield time_against_generate(
        "flan-t5-small, 4 beams, batch 8", tagger, test_sentences[:64], batch_size=8, num_beams=4
    )
    yield time_against_generate(
        "flan-t5-small, tweets, 4 beams, batch 8",
        tagger,
        load_corpus("tweets")["tokens"][:32],
        batch_size=8,
        num_beams=4,
    )
    for corpus_name in ("tweets", "Yorùbá"):
        yield time_against_generate(
            f"flan-t5-small, {corpus_name}, batch 32",
            tagger,
            load_corpus(corpus_name)["tokens"][:64],
            batch_size=32,
        )
    classifier = Tagger.from_pretrained("dslim/bert-base-NER", dtype="float32")
    ner_pipeline = pipeline(
        "token-classification", "dslim/bert-base-NER", aggregation_strategy="first", batch_size=32
    )
    texts = [" ".join(words) for words in test_sentences[:256]]
    yield time_against_baseline(
        "bert-base-NER, raw text, 256 sentences",
        lambda: classifier(texts),
        lambda: ner_pipeline(texts),
        run_count=1,
        clock=get_cpu_time,
        note="against `pipeline`",
    )
    long_text = " ".join(load_corpus("28,000-word sentence")["tokens"][0][:3000]).replace(".", ",")
    yield time_against_baseline(
        "bert-base-NER, 3,000 words without a full stop",
        lambda: classifier(long_text),
        lambda: ner_pipeline(long_text, stride=128),
        run_count=1,
        clock=get_cpu_time,
        note="against `pipeline`",
    )
    text_path, model_directory = work_directory / "text.txt", train_or_reuse_model(T5_MODEL)
    text_path.write_text("\n".join(texts[:64]), encoding="utf-8")
    tag_arguments = ["tag", model_directory, text_path, "--dtype=float32"]
    yield time_against_baseline(
        "`seqtag tag`, flan-t5-small, 64 of the sentences",
        partial(run_python, "-m", "seqtag_dataset", *tag_arguments),
        partial(run_python, "-c", BASELINE_SCRIPT, model_directory, text_path),
        run_count=1,
        clock=get_cpu_time,
    )
