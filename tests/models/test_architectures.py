"""Each common architecture trains, saves, reloads unchanged, and tags."""

import pytest
import torch
import transformers as hf
from architectures import ARCHITECTURES, save_random_model
from helpers import SAMPLE_CORPUS
from tiny_models import create_training_arguments

from collator import SeqTagCollator
from seqtag_dataset import (
    SeqTagError,
    SeqTagTrainer,
    SeqTagTransform,
    Tagger,
    add_tag_tokens,
    load_dataset,
    lora_config,
)
from seqtag_dataset.models.lora import peft_supports_head_bias

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WORDS = ["Ana", "Roe", "left", "Oslo", "."]


def load_model_and_transform(model_type, directory, data, *, lora=False, **options):
    if model_type == "mixtral" and torch.__version__.startswith("2.8."):
        pytest.skip("transformers runs experts on a kernel that this torch lacks for CPUs")
    task, auto_class, tokenizer = save_random_model(model_type, directory, **options)
    if task == "token-classification":
        transform = SeqTagTransform(tokenizer, data, task=task)
        labels = {"id2label": transform.id2label, "label2id": transform.label2id}
        model = auto_class.from_pretrained(directory, **labels, ignore_mismatched_sizes=True)
    else:
        model = auto_class.from_pretrained(directory)
        add_tag_tokens(tokenizer, data, model=model)
        transform = SeqTagTransform(tokenizer, data, task=task)
    if lora and model_type == "phi" and not peft_supports_head_bias():
        with pytest.raises(SeqTagError, match="upgrade peft"):
            lora_config(model, transform)
        pytest.skip("this release of peft drops the bias of the head")
    if lora:
        model = pytest.importorskip("peft").get_peft_model(model, lora_config(model, transform))
    return model, transform


def compute_logits(model, transform, rows):
    batch = SeqTagCollator(transform.tokenizer, model)(list(transform.apply(rows)))
    with torch.no_grad():
        return model.eval()(**batch).logits


def assert_reloads_identically(model, transform, rows, directory):
    args = create_training_arguments(directory, max_steps=1, learning_rate=1e-2)
    trainer = SeqTagTrainer(model, args, train_dataset=rows, transform=transform)
    untrained = compute_logits(model, transform, rows)
    trainer.train()
    trainer.save_model()
    trained = compute_logits(model, transform, rows)
    assert not torch.allclose(untrained, trained, atol=1e-3)
    tagger = Tagger.from_pretrained(directory, device="cpu", dtype="float32")
    reloaded = compute_logits(tagger.model, transform, rows)
    torch.testing.assert_close(reloaded, trained, atol=1e-4, rtol=1e-4)
    assert tagger.tag([WORDS]) == Tagger(model, transform).tag([WORDS])


@pytest.fixture(scope="module")
def rows(sample):
    return sample["train"].select(range(2))


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_trained_model_reloads_with_identical_logits(model_type, lora, rows, tmp_path):
    model, transform = load_model_and_transform(model_type, tmp_path / "base", rows, lora=lora)
    assert_reloads_identically(model, transform, rows, tmp_path / "tagger")


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("phi", {"spare_rows": 16}),
        ("t5gemma", {"tie_word_embeddings": False}),
    ],
)
def test_adapter_reloads_with_padded_vocabulary_and_untied_embeddings(
    model_type, options, rows, tmp_path
):
    model, transform = load_model_and_transform(
        model_type, tmp_path / "base", rows, lora=True, **options
    )
    assert_reloads_identically(model, transform, rows, tmp_path / "tagger")


@pytest.mark.parametrize("labels_in_prompt", [False, True])
def test_lora_keeps_lm_head_untied_despite_config(labels_in_prompt, tmp_path):
    rows = load_dataset(SAMPLE_CORPUS, labels_in_prompt=labels_in_prompt)["train"].select(range(2))
    _, auto_class, tokenizer = save_random_model("t5", tmp_path / "base", spare_rows=16)
    flan = auto_class.from_pretrained(tmp_path / "base")
    flan.lm_head.weight = torch.nn.Parameter(torch.randn_like(flan.lm_head.weight) / 10)
    flan.save_pretrained(tmp_path / "flan")
    model = auto_class.from_pretrained(tmp_path / "flan")
    add_tag_tokens(tokenizer, rows, model=model)
    transform = SeqTagTransform(tokenizer, rows, task="seq2seq")
    unwrapped = compute_logits(model, transform, rows)
    model = pytest.importorskip("peft").get_peft_model(model, lora_config(model, transform))
    torch.testing.assert_close(compute_logits(model, transform, rows), unwrapped)
    assert_reloads_identically(model, transform, rows, tmp_path / "tagger")


@pytest.mark.parametrize("model_type", ["mistral3", "qwen3_vl"])
def test_command_trains_multimodal_model_as_causal(model_type, run_seqtag, tmp_path):
    save_random_model(model_type, tmp_path / "base")
    (tmp_path / "train.conll").write_text("Ana B-PER\nleft O\n")
    options = ["--model", tmp_path / "base", "--output-dir", tmp_path / "out", "--max-steps", 1]
    assert not run_seqtag("train", tmp_path / "train.conll", *options)[0]
    assert Tagger.from_pretrained(tmp_path / "out").transform.task == "causal"


@pytest.mark.parametrize(
    ("model_type", "lora", "options"),
    [
        ("mpnet", False, {"max_position_embeddings": 40}),
        ("roberta", True, {"max_position_embeddings": 40}),
        ("mpt", False, {"max_seq_len": 96}),
        ("led", False, {"max_encoder_position_embeddings": 64}),
        ("led", False, {"max_decoder_position_embeddings": 48}),
    ],
)
def test_sentence_longer_than_position_limit_is_tagged(model_type, lora, options, rows, tmp_path):
    model, transform = load_model_and_transform(model_type, tmp_path, rows, lora=lora, **options)
    [tags] = Tagger(model, transform).tag([["in"] * 100])
    assert len(tags) == 100


def test_router_logits_do_not_change_tags_of_unmerged_adapter(rows, tmp_path):
    model, transform = load_model_and_transform("mixtral", tmp_path, rows, lora=True)
    expected = Tagger(model, transform).tag(rows["tokens"])
    model.config.output_router_logits = True
    assert Tagger(model, transform).tag(rows["tokens"]) == expected


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [("t5", False), ("t5", True), ("bart", False), ("llama", False)],
)
def test_stock_trainer_accumulation_matches_single_batch(model_type, lora, rows, tmp_path):
    # Only a model that counts the labels itself weighs unequal batches exactly.
    rows = rows.select([0, 1, 1, 1] if model_type == "llama" else [0] * 4)
    losses_and_gradient_norms = []
    for steps in (1, 4):
        model, transform = load_model_and_transform(model_type, tmp_path / "base", rows, lora=lora)
        model.train = lambda mode=True, model=model: torch.nn.Module.train(model, False)
        batches = {"per_device_train_batch_size": 4 // steps, "gradient_accumulation_steps": steps}
        args = create_training_arguments(tmp_path, max_steps=1, logging_steps=1, **batches)
        collator = SeqTagCollator(transform.tokenizer, model)
        trainer = hf.Trainer(model, args, collator, transform.apply(rows))
        losses_and_gradient_norms.append(
            [trainer.train().training_loss, trainer.state.log_history[0]["grad_norm"]]
        )
    assert losses_and_gradient_norms[1] == pytest.approx(losses_and_gradient_norms[0], rel=1e-4)
