"""`SeqTagTrainer` packs batches where that is verified, and rejects scoring of sharded models."""

from unittest import mock

import pytest
import torch
from tiny_models import create_model_and_transform, create_training_arguments
from training_helpers import make_train_runner, save_base_model  # noqa: F401

from collator import SeqTagCollator
from seqtag_dataset import SeqTagTrainer
from seqtag_dataset.errors import OptionError
from seqtag_dataset.models.lora import LoraOptions, attach_adapter


@pytest.fixture
def build_trainer(sample, tmp_path, monkeypatch):
    # Attention dominates the cost of a tiny model, whose rows would otherwise never be joined.
    monkeypatch.setattr("collator.packing._BREAK_EVEN_LENGTH_PER_HIDDEN_SIZE", 1000)

    def create_trainer(model_type="llama", trainer_class=SeqTagTrainer, arguments=None, **options):
        family = "qwen" if model_type == "llama" else "made-wordpiece"
        model, transform = create_model_and_transform(model_type, family, sample)
        arguments = {"per_device_train_batch_size": 8, "max_grad_norm": 0, **(arguments or {})}
        args = create_training_arguments(
            tmp_path, max_steps=1, optim="sgd", learning_rate=1, **arguments
        )
        rows = transform.apply(sample["train"].take(8))
        return trainer_class(model, args, train_dataset=rows, **options)

    return create_trainer


def run_step(trainer):
    """Return the training loss and the new weights, and the inputs of each forward pass."""
    inputs = []
    with trainer.model.register_forward_pre_hook(
        lambda _, __, kwargs: inputs.append(kwargs), with_kwargs=True
    ):
        loss = trainer.train().training_loss
    weights = torch.cat([weight.flatten() for weight in trainer.model.parameters()])
    return (torch.tensor(loss), weights), inputs


@pytest.mark.parametrize(
    "arguments, options",
    [
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}, {}),
        ({"label_smoothing_factor": 0.1}, {"pass_tokens": 128}),
        ({}, {"sampled_tokens": 8}),
    ],
)
def test_packed_step_matches_padded_step(build_trainer, arguments, options):
    expected, padded_inputs = run_step(
        build_trainer(arguments=arguments, padding_free=False, **options)
    )
    actual, inputs = run_step(build_trainer(arguments=arguments, **options))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert all("position_ids" in batch for batch in inputs)
    assert not any("position_ids" in batch for batch in padded_inputs)
    token_counts = [batch["input_ids"].numel() for batch in inputs]
    assert sum(token_counts) < sum(batch["input_ids"].numel() for batch in padded_inputs)
    assert max(token_counts) <= options.get("pass_tokens", 2048)


def test_packed_collator_supports_sampled_softmax(build_trainer):
    expected, _ = run_step(build_trainer(sampled_tokens=8))
    trainer = build_trainer(sampled_tokens=8)
    tokenizer = trainer.transform.tokenizer
    trainer.data_collator = SeqTagCollator(tokenizer, trainer.model, padding_free=True)
    torch.testing.assert_close(run_step(trainer)[0], expected, rtol=1e-4, atol=1e-5)


def test_evaluation_loss_is_unchanged_and_predictions_stay_padded(build_trainer, sample):
    rows = sample["test"].take(3)
    packed, padded = build_trainer(pass_tokens=96), build_trainer(padding_free=False)
    expected = padded.predict(rows)
    assert packed.evaluate(rows)["eval_loss"] == pytest.approx(expected.metrics["test_loss"], 1e-5)
    assert (packed.predict(rows).predictions == expected.predictions).all()


@pytest.mark.parametrize("padding_free", [False, True])
def test_label_of_first_token_is_not_counted(build_trainer, padding_free):
    trainer = build_trainer(padding_free=padding_free, pass_tokens=96)
    pad_rows, rows = trainer.data_collator, trainer.train_dataset

    def label_all_tokens(rows):
        batch = pad_rows(rows)
        return {**batch, "labels": batch["input_ids"].where(batch["attention_mask"] != 0, -100)}

    trainer.data_collator = label_all_tokens
    batch = trainer._prepare_inputs(label_all_tokens(list(rows)))
    expected_loss = pytest.approx(trainer.model(**batch).loss.item(), 1e-5)
    assert trainer.evaluate(rows)["eval_loss"] == expected_loss
    assert trainer.train().training_loss == expected_loss


def test_accumulated_batch_without_labels_adds_no_loss(build_trainer):
    trainer = build_trainer(
        arguments={"per_device_train_batch_size": 7, "gradient_accumulation_steps": 2}
    )
    pad_rows, expected_losses = trainer.data_collator, []

    def unlabel_single_row(rows):
        batch = pad_rows(rows)
        if len(rows) == 1:
            batch["labels"][:] = -100
        else:
            expected_losses.append(trainer.model(**trainer._prepare_inputs(batch)).loss.item())
        return batch

    trainer.data_collator = unlabel_single_row
    assert trainer.train().training_loss == pytest.approx(expected_losses[0], 1e-5)


def test_classifier_is_packed_only_on_request(build_trainer):
    expected, padded_inputs = run_step(build_trainer("bert"))
    actual, inputs = run_step(build_trainer("bert", padding_free=True))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert "position_ids" in inputs[0] and "position_ids" not in padded_inputs[0]


class CustomLossTrainer(SeqTagTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


@pytest.mark.parametrize(
    "options, conflict",
    [
        ({"trainer_class": CustomLossTrainer}, "custom loss"),
        ({"compute_loss_func": lambda *_, **__: 0}, "custom loss"),
        ({"arguments": {"neftune_noise_alpha": 5}}, "neftune_noise_alpha"),
        ({"model_type": "t5"}, "model_type='t5'"),
    ],
)
def test_conflict_disables_default_packing_and_rejects_explicit(build_trainer, options, conflict):
    assert not build_trainer(**options).padding_free
    with pytest.raises(OptionError, match=conflict):
        build_trainer(padding_free=True, **options)


def test_changed_attention_implementation_disables_packing(build_trainer):
    trainer = build_trainer()
    trainer.model.set_attn_implementation("eager")
    assert "position_ids" not in run_step(trainer)[1][0]


@pytest.mark.parametrize(
    "flags, expected", [([], "padding-free"), (["--no-padding-free"], "padded")]
)
def test_model_card_reports_batch_layout(run_train, tmp_path, flags, expected):
    save_base_model("base", "llama")
    assert run_train("--max_steps", "1", *flags)[0] == 0
    assert f"| Batches | {expected}" in (tmp_path / "out" / "README.md").read_text()


def test_sharded_trainer_rejects_evaluation_before_training(build_trainer, sample):
    with mock.patch.object(SeqTagTrainer, "is_sharded", True):
        with pytest.raises(OptionError, match="eval_strategy='no'"):
            build_trainer("bert", arguments={"eval_strategy": "epoch"}, eval_dataset=sample["test"])
        trainer = build_trainer("bert")
        for method in (trainer.evaluate, trainer.score):
            with pytest.raises(OptionError, match="FSDP"):
                method(sample["test"])


def test_command_rejects_fsdp_before_loading_model(run_train, monkeypatch):
    assert "FSDP and DeepSpeed ZeRO-3" in run_train("--fsdp", "full_shard", model="missing")[0]
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert "FSDP and DeepSpeed ZeRO-3" in run_train(model="missing")[0]


@pytest.mark.parametrize(
    "model_type, family, uses_lora",
    [("bert", "made-wordpiece", False), ("t5", "made-wordpiece", False), ("llama", "qwen", True)],
)
def test_training_step_reads_no_value_from_the_device(
    model_type, family, uses_lora, sample, tmp_path, monkeypatch
):
    """A meta tensor has no values, so any synchronization with that device raises."""
    model, transform = create_model_and_transform(
        model_type, family, sample, attn_implementation="eager"
    )
    if uses_lora:
        model = attach_adapter(model, transform, LoraOptions())
    args = create_training_arguments(tmp_path, per_device_train_batch_size=16)
    trainer = SeqTagTrainer(model, args, None, transform.apply(sample["train"]), pass_tokens=128)
    assert trainer.padding_free == (model_type == "llama")
    model.to("meta")
    meta_device = property(lambda _: torch.device("meta"))
    monkeypatch.setattr(type(args), "device", meta_device)
    monkeypatch.setattr(type(trainer.accelerator), "device", meta_device)
    # transformers itself reads whether a mask has padding.
    monkeypatch.setattr(
        "transformers.masking_utils._ignore_bidirectional_mask_sdpa", lambda *_: False
    )
    forward_calls = []
    model.register_forward_hook(lambda *_: forward_calls.append(None))

    trainer.is_in_train = True
    [batch], label_count = trainer.get_batch_samples(
        iter(trainer.get_train_dataloader()), 1, args.device
    )
    assert trainer.training_step(model, batch, label_count).is_meta
    assert len(forward_calls) > 1
