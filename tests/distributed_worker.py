"""One process of a torchrun job; it records the first word of each training row."""

import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from helpers import build_corpus, get_tagged_sentences, read_jsonl
from tiny_models import create_model_and_transform, create_tiny_model, create_training_arguments
from transformers import Trainer

import seqtag_dataset as seqtag
from collator import SeqTagCollator
from seqtag_dataset.data import builder

# Trainer calls `gc.collect`, which would scan the objects of every imported module.
gc.freeze()
directory = Path(sys.argv[1])
load_options = {
    "data_files": str(directory / "train-*.txt"),
    "split": "train",
    "cache_dir": directory / "cache",
}
with mock.patch.object(builder, "require_tags", wraps=builder.require_tags) as require_tags_spy:
    map_dataset = seqtag.load_dataset(**load_options)
results = {"builds": require_tags_spy.call_count}
iterable_dataset = seqtag.load_dataset(**load_options, streaming=True)
tokenizer = seqtag.word_level_tokenizer({f"w{n}": n for n in range(32)})
transform = seqtag.SeqTagTransform(tokenizer, map_dataset, task="token-classification")


def train_and_record(name, trainer_class, rows, **options):
    model = create_tiny_model("bert", tokenizer, id2label=transform.id2label)
    first_words = results[name] = []

    def record_words(module, args, inputs):
        if module.training:
            # Desynchronize the ranks' RNG states, as dropout does on batches of different shapes.
            torch.rand(int(os.environ["RANK"]) + 1)
            first_words.extend(tokenizer.convert_ids_to_tokens(inputs["input_ids"][:, 0]))

    model.register_forward_pre_hook(record_words, with_kwargs=True)
    options = {"per_device_train_batch_size": 4, "max_steps": 4, "learning_rate": 1e-2, **options}
    args = create_training_arguments(directory / "out", ddp_backend="gloo", **options)
    trainer = trainer_class(model, args, SeqTagCollator(tokenizer), transform.apply(rows))
    trainer.train()
    return trainer


train_and_record("stock stored", Trainer, map_dataset)
train_and_record(
    "stock streamed",
    Trainer,
    iterable_dataset,
    per_device_train_batch_size=8,
    accelerator_config={"split_batches": True},
)
train_and_record("seqtag streamed", seqtag.SeqTagTrainer, iterable_dataset)
train_and_record("seqtag twice", seqtag.SeqTagTrainer, map_dataset, max_steps=8)
trainer = train_and_record("seqtag stored", seqtag.SeqTagTrainer, map_dataset)


def train_uneven_rows(model_type="bert", **options):
    """The first process gets the longest row, so only it needs several micro-batches."""
    lengths = (30, 2, 2, 2, 2, 2, 2, 2)
    rows = build_corpus([([f"w{n}"] * size, ["B-PER"] * size) for n, size in enumerate(lengths)])
    if model_type == "bert":
        uneven_transform = seqtag.SeqTagTransform(tokenizer, rows, task="token-classification")
        model = create_tiny_model("bert", tokenizer, id2label=uneven_transform.id2label)
    else:
        model, uneven_transform = create_model_and_transform(model_type, "qwen", rows)
    size_options = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
    }
    size_options["per_device_eval_batch_size"] = 4
    args = create_training_arguments(
        directory / "out", ddp_backend="gloo", optim="sgd", learning_rate=0.1, **size_options
    )
    trainer = seqtag.SeqTagTrainer(model, args, None, rows, transform=uneven_transform, **options)
    assert trainer.padding_free == options.get("padding_free", model_type == "llama")
    trainer.train()
    eval_loss = trainer.evaluate(rows)["eval_loss"]
    return eval_loss, torch.cat([weight.flatten() for weight in model.parameters()])


torch.testing.assert_close(
    train_uneven_rows(pass_tokens=16), train_uneven_rows(), rtol=1e-4, atol=1e-5
)
torch.testing.assert_close(
    train_uneven_rows("llama", pass_tokens=128),
    train_uneven_rows("llama", padding_free=False),
    rtol=1e-4,
    atol=1e-5,
)
# An odd number of rows, which Trainer's evaluation loop pads with repeats.
odd_rows = map_dataset.select(range(13))
words, gold = zip(*get_tagged_sentences(odd_rows), strict=True)
results["f1"] = trainer.evaluate(odd_rows)["eval_f1"]
results["single-process f1"] = seqtag.score(
    gold, seqtag.Tagger(trainer.model, transform).tag(words)
).f1
texts = seqtag.load_dataset(directory / "texts.jsonl", split="train")
results["f1 of texts"] = trainer.evaluate(transform.apply(texts))["eval_f1"]
predicted = seqtag.Tagger(trainer.model, transform)(
    [row["text"] for row in read_jsonl(directory / "texts.jsonl")]
)
results["entities of texts"] = [
    (entity["start"], entity["end"]) for entities in predicted for entity in entities
]
(directory / f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
