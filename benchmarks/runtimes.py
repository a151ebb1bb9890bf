"""Compare tagging time and F1 with ONNX Runtime and CTranslate2, on one thread."""

import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path

import ctranslate2
import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from seqeval.metrics import f1_score
from transformers import AutoModelForTokenClassification, AutoTokenizer, pipeline

from seqtag_dataset import Tagger, load_dataset
from seqtag_dataset.models.dtypes import has_vnni_instructions

from .harness import CHAT_MODEL, T5_MODEL, BenchmarkResult
from .tagging import WIKINEURAL_DIRECTORY, train_or_reuse_model

NER_MODEL = "dslim/bert-base-NER"
TagFunction = Callable[[list[list[str]]], list[list[str]]]


def map_length_sorted_batches(
    items: list, batch_size: int, process_batch: Callable[[list], list]
) -> list:
    order, results = sorted(range(len(items)), key=lambda i: len(items[i])), {}
    for start in range(0, len(items), batch_size):
        batch_indices = order[start : start + batch_size]
        results.update(
            zip(batch_indices, process_batch([items[i] for i in batch_indices]), strict=True)
        )
    return [results[index] for index in range(len(items))]


def build_onnx_runtime_baseline(
    work_directory: Path, fuse_attention: bool, model_name: str = NER_MODEL
) -> Callable[..., list[list[str]]]:
    """Export and quantize the model. Each word gets the argmax label of its first token."""
    model = AutoModelForTokenClassification.from_pretrained(model_name, attn_implementation="eager")
    tokenizer, input_names = (
        AutoTokenizer.from_pretrained(model_name, add_prefix_space=True),
        ["input_ids", "attention_mask"],
    )
    float_path, int8_path = (
        work_directory / "float.onnx",
        work_directory / f"int8-{fuse_attention}.onnx",
    )
    if not float_path.exists():
        # The fusion patterns match only the graphs of the TorchScript exporter.
        torch.onnx.export(
            model,
            (),
            float_path,
            kwargs=dict(
                tokenizer(
                    ["a b", "c"], padding=True, return_token_type_ids=False, return_tensors="pt"
                )
            ),
            input_names=input_names,
            dynamic_axes={name: {0: "rows", 1: "tokens"} for name in input_names},
            dynamo=False,
        )
    if not int8_path.exists():
        onnx_model = (
            optimize_model(
                str(float_path), "bert", model.config.num_attention_heads, model.config.hidden_size
            ).model
            if fuse_attention
            else onnx.load(float_path)
        )
        quantize_dynamic(
            onnx_model,
            int8_path,
            ["MatMul", "Attention"],
            per_channel=True,
            # Without VNNI, 8-bit weights saturate the kernel's 16-bit sums.
            reduce_range=not has_vnni_instructions(),
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, labels = onnxruntime.InferenceSession(int8_path, options), model.config.id2label
    input_dtypes = {i.name: np.int32 if "32" in i.type else np.int64 for i in session.get_inputs()}

    def predict_label_ids(rows: list) -> list:
        ids = np.full((len(rows), max(map(len, rows))), tokenizer.pad_token_id)
        for padded_row, row in zip(ids, rows, strict=True):
            padded_row[: len(row)] = row.ids
        inputs = {
            index: array.astype(input_dtypes[index])
            for index, array in zip(input_names, (ids, ids != tokenizer.pad_token_id), strict=True)
        }
        return session.run(None, inputs)[0].argmax(-1).tolist()

    def tag_sentences(sentences: list[list[str]], batch_size: int) -> list[list[str]]:
        rows = tokenizer(sentences, is_split_into_words=True).encodings
        return [
            [
                labels[label_ids[(row.word_to_tokens(index) or [0])[0]]]
                for index in range(len(words))
            ]
            for words, row, label_ids in zip(
                sentences,
                rows,
                map_length_sorted_batches(rows, batch_size, predict_label_ids),
                strict=True,
            )
        ]

    return tag_sentences


def build_pipeline_baseline() -> Callable[..., list[list[str]]]:
    ner_pipeline = pipeline(
        "token-classification", NER_MODEL, aggregation_strategy="first", device="cpu"
    )

    def tag_sentences(sentences: list[list[str]], batch_size: int) -> list[list[str]]:
        predictions = ner_pipeline([" ".join(words) for words in sentences], batch_size=batch_size)
        sentence_tags = [["O"] * len(words) for words in sentences]
        for words, tags, entities in zip(sentences, sentence_tags, predictions, strict=True):
            word_offsets = [0, *accumulate(len(word) + 1 for word in words[:-1])]
            for entity in entities:
                word_indices = [
                    word_index
                    for word_index, offset in enumerate(word_offsets)
                    if entity["start"] <= offset < entity["end"]
                ]
                for word_index in word_indices:
                    tags[word_index] = (
                        f"{'B' if word_index == word_indices[0] else 'I'}-{entity['entity_group']}"
                    )
        return sentence_tags

    return tag_sentences


def build_ctranslate2_baseline(
    model_directory: Path, work_directory: Path
) -> Callable[..., list[list[str]]]:
    """Unconstrained greedy decoding. A miscopied word invalidates only the entity that has it."""
    transform = Tagger.from_pretrained(model_directory, dtype="float32").transform
    tokenizer, converted_directory = (
        transform.tokenizer,
        work_directory / f"ct2-{model_directory.name}",
    )
    if not converted_directory.exists():
        ctranslate2.converters.TransformersConverter(str(model_directory)).convert(
            str(converted_directory), quantization="int8"
        )
    is_causal = transform.task == "causal"
    model_class = ctranslate2.Generator if is_causal else ctranslate2.Translator
    model = model_class(str(converted_directory), compute_type="int8", intra_threads=1)
    type_by_name = {name: type_ for type_, name in transform.settings.tag_name_by_type.items()}
    template_length = transform.example_encoder.count_source_overhead_tokens("") if is_causal else 0

    def generate_ids(rows: list[list[str]]) -> list[list[int]]:
        max_length = (max(map(len, rows)) - template_length) * 3 // 2 + 8
        if is_causal:
            results = model.generate_batch(
                rows, max_length=max_length, include_prompt_in_result=False
            )
            return [result.sequences_ids[0] for result in results]
        results = model.translate_batch(rows, beam_size=1, max_decoding_length=max_length)
        return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    def parse_inline_tags(words: list[str], text: str) -> list[str]:
        tags, cursor = ["O"] * len(words), 0
        for name, entity_text in re.findall(r"<(\w+)>([^<]*)</\1>", text):
            entity_words = entity_text.split()
            starts = (
                index
                for index in range(cursor, len(words))
                if words[index : index + len(entity_words)] == entity_words
            )
            if entity_words and name in type_by_name and (start := next(starts, None)) is not None:
                cursor = start + len(entity_words)
                tags[start:cursor] = [f"B-{type_by_name[name]}"] + [f"I-{type_by_name[name]}"] * (
                    len(entity_words) - 1
                )
        return tags

    def tag_sentences(sentences: list[list[str]], batch_size: int) -> list[list[str]]:
        sentence_count = len(sentences)
        encoded = transform(
            {
                "tokens": sentences,
                "ner_tags": [[]] * sentence_count,
                "prompt": [""] * sentence_count,
            }
        )
        rows = [tokenizer.convert_ids_to_tokens(row.tolist()) for row in encoded["input_ids"]]
        texts = tokenizer.batch_decode(map_length_sorted_batches(rows, batch_size, generate_ids))
        return list(map(parse_inline_tags, sentences, texts))

    return tag_sentences


def time_against_fastest_baseline(
    case: str,
    sentence_count: int,
    seqtag_variants: dict[str, TagFunction],
    baselines: dict[str, TagFunction],
    corpus_directory: Path = WIKINEURAL_DIRECTORY,
) -> Iterator[BenchmarkResult]:
    """Compare each variant with the fastest baseline, by the minimum CPU time of two runs."""
    test_split = load_dataset(corpus_directory, split="test").select(range(sentence_count))
    sentences, tag_names = list(test_split["tokens"]), test_split.features["ner_tags"].feature.names
    gold = [[tag_names[tag] for tag in tags] for tags in test_split["ner_tags"]]
    seconds_by_name, f1_by_name = {}, {}
    for name, tag in [*seqtag_variants.items(), *baselines.items()] * 2:
        start = time.process_time()
        tags = tag(sentences)
        seconds_by_name[name] = min(time.process_time() - start, seconds_by_name.get(name, np.inf))
        f1_by_name[name] = f1_score(gold, tags)
    fastest_baseline = min(baselines, key=seconds_by_name.__getitem__)
    for name in seqtag_variants:
        note = f"F1 {f1_by_name[name]:.3f}, against {f1_by_name[fastest_baseline]:.3f} of {fastest_baseline}"
        yield BenchmarkResult(
            f"{case}, {name}, {sentence_count} sentences",
            seconds_by_name[name],
            seconds_by_name[fastest_baseline],
            note,
        )


def bind_batch_size(taggers: dict[str, Tagger], batch_size: int | None) -> dict[str, TagFunction]:
    return {name: partial(tagger.tag, batch_size=batch_size) for name, tagger in taggers.items()}


def load_taggers_by_dtype(model: object) -> dict[str, Tagger]:
    return {
        dtype: Tagger.from_pretrained(model, device="cpu", dtype=dtype)
        for dtype in ("float32", "auto", "int8")
    }


def time_classifiers(work_directory: Path) -> Iterator[BenchmarkResult]:
    taggers = load_taggers_by_dtype(NER_MODEL)
    int8_taggers = {"int8": taggers.pop("int8")}
    onnx_baselines = {
        "plain": build_onnx_runtime_baseline(work_directory, False),
        "fused": build_onnx_runtime_baseline(work_directory, True),
    }
    for case, sentence_count, batch_size, baseline_batch_sizes in (
        ("batch 1", 128, 1, [1]),
        ("best batch", 256, None, [4, 8]),
    ):
        baselines = {
            f"ONNX Runtime int8 ({name}, batch {size})": partial(tag_sentences, batch_size=size)
            for name, tag_sentences in onnx_baselines.items()
            for size in baseline_batch_sizes
        }
        yield from time_against_fastest_baseline(
            f"bert-base-NER, {case}",
            sentence_count,
            bind_batch_size(int8_taggers, batch_size),
            baselines,
        )
    baselines = {"`pipeline`": partial(build_pipeline_baseline(), batch_size=1)}
    yield from time_against_fastest_baseline(
        "bert-base-NER", 128, bind_batch_size(taggers, None), baselines
    )


def time_generative_taggers(
    model_directory: Path, work_directory: Path
) -> Iterator[BenchmarkResult]:
    taggers, tag_with_ctranslate2 = (
        load_taggers_by_dtype(model_directory),
        build_ctranslate2_baseline(model_directory, work_directory),
    )
    is_causal = taggers["auto"].transform.task == "causal"
    for batch_size, sentence_count in ((1, 12), (32, 64)) if is_causal else ((1, 24), (32, 192)):
        baselines = {"CTranslate2 int8": partial(tag_with_ctranslate2, batch_size=batch_size)}
        yield from time_against_fastest_baseline(
            f"{model_directory.name}, batch {batch_size}",
            sentence_count,
            bind_batch_size(taggers, batch_size),
            baselines,
        )


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    yield from time_classifiers(work_directory)
    for model in (T5_MODEL, CHAT_MODEL):
        yield from time_generative_taggers(train_or_reuse_model(model), work_directory)
