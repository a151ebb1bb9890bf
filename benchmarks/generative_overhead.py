"""Measure the time that generative tagging spends outside the model, at a GPU's batch sizes."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers as hf

from seqtag_dataset import SeqTagTransform, Tagger, add_tag_tokens
from seqtag_dataset.decoding.torch_backend import GPU_FORWARD_OVERHEAD_TOKENS, TorchBackend

from .harness import CHAT_MODEL, T5_MODEL, BenchmarkResult, load_corpus

SENTENCE_COUNT = 1024
HIDDEN_SIZE = 16
# The fraction of the words before which the model opens a span, about as in WikiNEuRal.
SPAN_START_FRACTION = 0.07


def build_tiny_tagger(task: str, corpus: Any) -> Tagger:
    """Its random entities ignore capitalization, so more drafts fail than with a trained model."""
    torch.manual_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(T5_MODEL if task == "seq2seq" else CHAT_MODEL)
    tag_ids = add_tag_tokens(tokenizer, corpus)
    if task == "seq2seq":
        sizes = {"d_model": HIDDEN_SIZE, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
        config = hf.T5Config(
            vocab_size=len(tokenizer), decoder_start_token_id=0, tie_word_embeddings=False, **sizes
        )
        model = hf.T5ForConditionalGeneration(config)
    else:
        sizes = {"intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = hf.LlamaForCausalLM(
            hf.LlamaConfig(vocab_size=len(tokenizer), hidden_size=HIDDEN_SIZE, **sizes)
        )
    transform = SeqTagTransform(tokenizer, corpus, task=task)
    # A word's logit is 0, and a tag's is random.
    model.lm_head = lm_head = torch.nn.Linear(HIDDEN_SIZE, len(tokenizer))
    lm_head.requires_grad_(False).bias.zero_()
    lm_head.weight.zero_()[tag_ids] = torch.randn(len(tag_ids), HIDDEN_SIZE)
    sample_ids = torch.randint(3, len(tokenizer), (16, 32))
    decoder_inputs = {"decoder_input_ids": sample_ids} if task == "seq2seq" else {}
    with torch.no_grad():
        opening_logits = model.eval()(sample_ids, **decoder_inputs).logits[..., tag_ids[::2]]
    lm_head.bias[tag_ids[::2]] = -opening_logits.amax(-1).quantile(1 - SPAN_START_FRACTION)
    return Tagger(model, transform)


def measure_host_overhead(
    case: str, tagger: Tagger, sentences: list[list[str]], batch_size: int
) -> BenchmarkResult:
    """Compare the thread's CPU time with the part of it in the encoder and the decoder."""
    model, start_times, end_times = tagger.model, [], []
    tagger.tag(sentences[:1])
    stacks = [model.get_decoder(), *[model.get_encoder()] * model.config.is_encoder_decoder]
    hook_handles = [
        handle
        for stack in stacks
        for handle in (
            stack.register_forward_pre_hook(lambda *_: start_times.append(time.thread_time())),
            stack.register_forward_hook(lambda *_: end_times.append(time.thread_time())),
        )
    ]
    start = time.thread_time()
    entity_count = sum(map(len, tagger.predict(sentences, batch_size=batch_size)))
    total_seconds, model_seconds = time.thread_time() - start, sum(end_times) - sum(start_times)
    for handle in hook_handles:
        handle.remove()
    host_microseconds = 1e6 * (total_seconds - model_seconds) / len(sentences)
    note = (
        f"{host_microseconds:.0f} µs a sentence outside the model; "
        f"{len(end_times)} forward passes, {entity_count:,} entities"
    )
    return BenchmarkResult(case, total_seconds, model_seconds, note)


def time_tiny_taggers(device: str) -> Iterator[BenchmarkResult]:
    """Drafts are as long as on a GPU, whatever the device."""
    corpus = load_corpus("WikiNEuRal")
    for name, task in (("T5", "seq2seq"), ("Llama", "causal")):
        tagger = build_tiny_tagger(task, corpus)
        tagger.model.to(device)
        for case_index, batch_size in enumerate((256, 1024)):
            # Each case has other sentences, so that it too must tokenize new words.
            sentences = corpus[case_index * SENTENCE_COUNT : (case_index + 1) * SENTENCE_COUNT]
            with patch.object(TorchBackend, "forward_overhead_tokens", GPU_FORWARD_OVERHEAD_TOKENS):
                result = measure_host_overhead(
                    f"Tiny {name}, batch {batch_size:,}, {SENTENCE_COUNT:,} sentences",
                    tagger,
                    sentences["tokens"],
                    batch_size,
                )
            yield result


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    yield from time_tiny_taggers("cpu")
