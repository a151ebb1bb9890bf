"""`SeqTagTrainer`, and a stock `Trainer` on applied rows."""

import json
import os
import socket
import sys

import pytest
import torch
from helpers import REPOSITORY_ROOT, SAMPLE_CORPUS, build_corpus, get_tagged_sentences, run_python
from peft import get_peft_model
from safetensors.torch import save_file
from tiny_models import (
    BUILDER_FAMILIES,
    TASK_BY_MODEL_TYPE,
    create_model_and_transform,
    create_tiny_model,
    create_tokenizer,
    create_training_arguments,
)
from transformers import Trainer, TrainingArguments

from collator import SeqTagCollator
from seqtag_dataset import (
    SeqTagError,
    SeqTagTrainer,
    SeqTagTransform,
    Tagger,
    add_tag_tokens,
    load_dataset,
    lora_config,
    score,
)
from seqtag_dataset.errors import ModelError
from seqtag_dataset.models.loading import load_model
from seqtag_dataset.training.evaluation import read_gold_sentences
from seqtag_dataset.training.loss import compute_sampled_softmax_loss

SMALL_MODELS = [
    ("t5", "made-wordpiece"),
    ("bart", "made-wordpiece"),
    ("llama", "qwen"),
    ("bert", "made-wordpiece"),
]


def train_stock_trainer(model, transform, rows, output_directory, **options):
    args = create_training_arguments(
        output_directory, learning_rate=1e-2, logging_steps=1, **{"max_steps": 6, **options}
    )
    collator = SeqTagCollator(transform.tokenizer, model=model)
    trainer = Trainer(model, args, data_collator=collator, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    "kind, family", [("t5", "t5"), ("bart", "bart"), ("gpt2", "gpt2"), ("llama", "smollm2")]
)
@pytest.mark.downloads
def test_basic_example_runs_with_default_arguments(sample, kind, family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, transform = create_model_and_transform(kind, family, sample)
    rows = transform.apply(sample["train"].select(range(12))).shuffle(seed=0).select(range(8))
    collator = SeqTagCollator(transform.tokenizer, model=model)
    before = model(**collator(list(rows))).loss
    Trainer(model, train_dataset=rows, data_collator=collator).train()
    assert model(**collator(list(rows)).to(model.device)).loss < before


@pytest.mark.parametrize("family", BUILDER_FAMILIES)
@pytest.mark.downloads
def test_each_built_tokenizer_trains(sample, family, tmp_path):
    model, transform = create_model_and_transform("bert", family, sample)
    losses = train_stock_trainer(model, transform, transform.apply(sample["train"]), tmp_path)
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.skipif(
    not hasattr(TrainingArguments, "dataloader_multiprocessing_context"), reason="an older Trainer"
)
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_dataloader_workers_do_not_change_loss(sample, context, tmp_path):
    def collect_losses(**options):
        model, transform = create_model_and_transform("llama", "qwen", sample)
        return train_stock_trainer(
            model, transform, transform.apply(sample["train"]), tmp_path, **options
        )

    assert (
        collect_losses(dataloader_num_workers=1, dataloader_multiprocessing_context=context)
        == collect_losses()
    )


def test_stream_trains_as_stored_rows_do(sample, tmp_path):
    def collect_losses(data):
        model, transform = create_model_and_transform("t5", "made-wordpiece", data)
        rows = transform.apply(data["train"])
        return train_stock_trainer(
            model, transform, rows, tmp_path, train_sampling_strategy="sequential"
        )

    assert collect_losses(
        load_dataset(SAMPLE_CORPUS, prompt="Label the entities:", streaming=True)
    ) == collect_losses(sample)


@pytest.mark.parametrize("kind, family", SMALL_MODELS)
def test_accumulation_changes_neither_loss_nor_gradient(sample, kind, family, tmp_path):
    def run_step(batch_size, accumulation_steps):
        model, transform = create_model_and_transform(kind, family, sample)
        options = {
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": accumulation_steps,
        }
        args = create_training_arguments(
            tmp_path, max_steps=1, optim="sgd", learning_rate=1, max_grad_norm=0, **options
        )
        result = SeqTagTrainer(model, args, train_dataset=transform.apply(sample["train"])).train()
        return result.training_loss, torch.cat([p.flatten() for p in model.parameters()])

    (expected_loss, expected_weights), (loss, accumulated) = run_step(16, 1), run_step(4, 4)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert accumulated.allclose(expected_weights, atol=1e-5)


class MeanLossTrainer(SeqTagTrainer):
    """Ignores `num_items_in_batch`, as most overrides do."""

    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


class NormalizedLossTrainer(SeqTagTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits, labels = model(**inputs).logits.flatten(0, 1), inputs["labels"].flatten()
        summed_loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        return summed_loss / num_items_in_batch


class DelegatingTrainer(SeqTagTrainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


@pytest.mark.parametrize("subclass", [MeanLossTrainer, NormalizedLossTrainer, DelegatingTrainer])
@pytest.mark.parametrize("pass_tokens", [None, 32])
def test_overridden_loss_is_exact_under_accumulation(sample, tmp_path, subclass, pass_tokens):
    def run_step(trainer_class, accumulation_steps, pass_tokens):
        model, transform = create_model_and_transform("bert", "made-wordpiece", sample)
        args = create_training_arguments(
            tmp_path,
            max_steps=1,
            optim="sgd",
            learning_rate=1,
            max_grad_norm=0,
            per_device_train_batch_size=16 // accumulation_steps,
            gradient_accumulation_steps=accumulation_steps,
        )
        rows = transform.apply(sample["train"].select(range(16)))
        loss = trainer_class(model, args, None, rows, pass_tokens=pass_tokens).train().training_loss
        return loss, torch.cat([p.flatten() for p in model.parameters()])

    expected_loss, expected_weights = run_step(SeqTagTrainer, 1, None)
    loss, weights = run_step(subclass, 4, pass_tokens)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert weights.allclose(expected_weights, atol=1e-5)


@pytest.mark.parametrize("kind, family", SMALL_MODELS)
def test_micro_batches_fit_token_budget_and_keep_loss_and_gradient(sample, kind, family, tmp_path):
    def run_step(budget):
        model, transform = create_model_and_transform(kind, family, sample)
        shapes = []
        hook = model.register_forward_pre_hook(
            lambda _, __, inputs: shapes.append(inputs["input_ids"].shape), with_kwargs=True
        )
        options = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
        args = create_training_arguments(
            tmp_path, max_steps=1, optim="sgd", learning_rate=1, **options
        )
        rows = transform.apply(sample["train"])
        trainer = SeqTagTrainer(
            model, args, None, rows, group_by_length=False, pass_tokens=budget, padding_free=False
        )
        losses = [trainer.train().training_loss]
        hook.remove()
        losses.append(trainer.evaluate(sample["test"])["eval_loss"])
        return losses, torch.cat([p.flatten() for p in model.parameters()]), shapes

    (expected_losses, expected_weights, batch_shapes), (losses, weights, shapes) = (
        run_step(None),
        run_step(48),
    )
    assert losses == pytest.approx(expected_losses, rel=1e-4) and weights.allclose(
        expected_weights, atol=1e-5
    )
    assert len(shapes) > len(batch_shapes) == 2 and sum(rows for rows, _ in shapes) == 16
    assert all(rows == 1 or rows * width <= 48 for rows, width in shapes)
    assert sum(shape.numel() for shape in shapes) < sum(shape.numel() for shape in batch_shapes)


@pytest.mark.parametrize("kind, family", SMALL_MODELS)
def test_f1_selects_best_checkpoint_which_loads_as_tagger(sample, kind, family, tmp_path):
    model, transform = create_model_and_transform(kind, family, sample)
    seen = sample["train"].select(range(8))
    stream = load_dataset(SAMPLE_CORPUS, prompt="Label the entities:", streaming=True)["test"]
    schedule = {"max_steps": 60, "eval_steps": 30, "save_steps": 30, "learning_rate": 1e-2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "seen_f1"}
    args = create_training_arguments(
        tmp_path, eval_strategy="steps", save_strategy="steps", **schedule, **best
    )
    eval_datasets = {
        "seen": transform.apply(seen),
        "rows": sample["test"],
        "stream": transform.apply(stream),
    }
    trainer = SeqTagTrainer(model, args, None, seen, eval_datasets, transform=transform)
    trainer.train()
    metrics = trainer.evaluate()
    assert metrics["eval_seen_f1"] == trainer.state.best_metric > 0.3
    assert metrics["eval_rows_f1"] == metrics["eval_stream_f1"] and metrics["eval_rows_loss"] > 0
    words, gold = zip(*get_tagged_sentences(seen), strict=True)
    tagger = Tagger.from_pretrained(trainer.state.best_model_checkpoint, dtype="float32")
    assert score(gold, tagger.tag(words)).f1 == metrics["eval_seen_f1"]


def test_resuming_restores_weights_with_legacy_names(sample, tmp_path):
    model, transform = create_model_and_transform("bert", "made-wordpiece", sample)
    model.config.save_pretrained(tmp_path / "base")
    legacy_weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight
        for name, weight in model.state_dict().items()
    }
    save_file(legacy_weights, tmp_path / "base" / "model.safetensors")

    def train_from(checkpoint):
        model = load_model(tmp_path / "base", "token-classification", None)
        args = create_training_arguments(
            tmp_path, max_steps=4, save_strategy="steps", save_steps=2, learning_rate=1e-2
        )
        SeqTagTrainer(model, args, None, sample["train"], transform=transform).train(checkpoint)
        return torch.cat([p.flatten() for p in model.parameters()])

    assert train_from(None).allclose(train_from(str(tmp_path / "checkpoint-2")), atol=1e-6)


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.downloads
def test_evaluation_scores_whole_sentences_not_windows(sample, train):
    options = {"train": train, "task": "seq2seq", "max_source_length": 24}
    transform = SeqTagTransform(
        create_model_and_transform("t5", "t5", sample)[1].tokenizer, sample, **options
    )
    data = build_corpus([(["the"] * 84, (["B-PER"] + ["I-PER"] * 6) * 12), (["c"], ["B-LOC"])])
    windows = transform.apply(data).shuffle(seed=0)
    assert len(windows) > 4 and read_gold_sentences(windows, transform) == read_gold_sentences(
        data, transform
    )


@pytest.mark.downloads
def test_batches_are_grouped_by_tokens_without_tokenizing_first(sample, tmp_path):
    model, transform = create_model_and_transform("t5", "t5", sample)
    # These words have equal byte counts and different token counts.
    sentences = [[("word", "x;q)")[n % 7 < 3]] * (1 + n % 40) for n in range(803)]
    data = build_corpus([(words, ["O"] * len(words)) for words in sentences])

    def measure_padding(**options):
        trainer = SeqTagTrainer(
            model, create_training_arguments(tmp_path), None, data, transform=transform, **options
        )
        loader = trainer.get_train_dataloader()
        assert options or "word" not in transform.example_encoder.word_encoder.mid_sentence_cache
        masks = [batch["attention_mask"] for batch in loader]
        assert list(map(len, masks)) == [8] * 100 + [3]
        return 1 - torch.cat([mask.flatten() for mask in masks]).float().mean()

    assert measure_padding() < 0.05 and measure_padding(group_by_length=False) > 0.3


@pytest.mark.parametrize("kind, family", [SMALL_MODELS[0], SMALL_MODELS[2]])
def test_sampled_softmax_is_full_loss_over_vocabulary_subset(sample, kind, family):
    model, transform = create_model_and_transform(kind, family, sample)
    batch = SeqTagCollator(transform.tokenizer, model)(list(transform.apply(sample["test"])))
    full_loss, all_token_ids = model(**batch).loss, list(range(model.config.vocab_size))
    assert compute_sampled_softmax_loss(
        model, model, batch, all_token_ids, 1
    ).item() == pytest.approx(full_loss.item())
    assert (
        compute_sampled_softmax_loss(model, model, batch, [], 1) < full_loss == model(**batch).loss
    )


@pytest.mark.parametrize("kind, family", SMALL_MODELS)
def test_lora_trains_tags_and_survives_reload(sample, kind, family, tmp_path):
    tokenizer, task = create_tokenizer(family), TASK_BY_MODEL_TYPE.get(kind, "causal")
    create_tiny_model(
        kind, tokenizer, **({"num_labels": 9} if kind == "bert" else {})
    ).save_pretrained(tmp_path / "base")
    model = load_model(tmp_path / "base", task, None)
    tags = [] if kind == "bert" else add_tag_tokens(tokenizer, sample, model=model)
    transform = SeqTagTransform(tokenizer, sample, task=task)
    layers = [model.get_input_embeddings(), model.get_output_embeddings()] if tags else []
    before = [layer.weight.clone() for layer in layers]
    model = get_peft_model(model, lora_config(model, transform))
    args = create_training_arguments(tmp_path / "adapter", max_steps=5, learning_rate=1e-2)
    trainer = SeqTagTrainer(model, args, train_dataset=transform.apply(sample["train"]))
    trainer.train()
    trainer.save_model()
    tagger = Tagger.from_pretrained(tmp_path / "adapter", device="cpu", dtype="float32")
    batch = trainer.data_collator(list(transform.apply(sample["test"])))
    assert tagger.model(**batch).logits.allclose(model.eval()(**batch).logits, atol=1e-4)
    words = list(sample["test"]["tokens"])
    assert tagger.tag(words) == Tagger(model, transform).tag(words)
    after = [tagger.model.get_input_embeddings(), tagger.model.get_output_embeddings()]
    for old, layer in zip(before, after, strict=False):
        assert (layer.weight != old).any(1).nonzero().flatten().tolist() == tags


def test_model_that_mismatches_transform_is_rejected(sample, tmp_path):
    model, transform = create_model_and_transform("bert", "made-wordpiece", sample)
    model.config.id2label = dict(enumerate(reversed(transform.tag_vocabulary.names)))
    with pytest.raises(ModelError, match="id2label"):
        SeqTagTrainer(
            model,
            create_training_arguments(tmp_path),
            train_dataset=transform.apply(sample["train"]),
        )
    with pytest.raises(SeqTagError, match="task='token-classification'"):
        Tagger(model, create_model_and_transform("t5", "made-wordpiece", sample)[1])


def test_two_processes_see_each_row_once_and_build_one_cache(tmp_path):
    # The files differ in size, so sharding by file would block one process.
    for name, numbers in (("train-a", range(8)), ("train-b", range(8, 32))):
        rows = "".join(f"w{n}\tB-X\n" + "pad\tO\n" * (n % 5) + "\n" for n in numbers)
        (tmp_path / f"{name}.txt").write_text(rows)
    texts = [{"text": f"w{n} pad\n\nw9 pad", "label": [[0, 2, "X"]]} for n in range(5)]
    (tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, texts)))
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        port = probe_socket.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    worker = REPOSITORY_ROOT / "tests" / "distributed_worker.py"
    run_python(
        "-m", "torch.distributed.run", *launch, worker, tmp_path, env=environment, timeout=240
    )
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert sum(rank["builds"] for rank in ranks) == 1
    for variant in ("stock stored", "stock streamed", "seqtag stored", "seqtag streamed"):
        assert sorted(ranks[0][variant] + ranks[1][variant]) == sorted(
            f"w{n}" for n in range(32)
        ), variant
    second_epoch = ranks[0]["seqtag twice"][16:] + ranks[1]["seqtag twice"][16:]
    assert (
        len(set(second_epoch)) == 32 and ranks[0]["seqtag twice"][16:] != ranks[0]["seqtag stored"]
    )
    assert ranks[0]["f1"] == ranks[1]["f1"] == ranks[0]["single-process f1"] > 0
    predicted = ranks[0]["entities of texts"]
    f1 = 2 * predicted.count([0, 2]) / (len(predicted) + len(texts))
    assert ranks[0]["f1 of texts"] == ranks[1]["f1 of texts"] == f1 > 0
