"""The default length, batch size, learning rates, early stopping and `O` bias of a run."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import create_model_and_transform
from training_helpers import CONLL_TEXT, make_train_runner, save_base_model  # noqa: F401

from seqtag_dataset import SeqTagTrainer, Tagger, train_tagger
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.core.spans import Span
from seqtag_dataset.data.schema import get_settings
from seqtag_dataset.inference.classification import TokenClassificationPredictor
from seqtag_dataset.training import plan
from seqtag_dataset.training.arguments import RunOptions, resolve_training_argument_values
from seqtag_dataset.training.callbacks import EarlyStoppingCallback
from seqtag_dataset.training.classifier_head import (
    CANDIDATE_BIAS_PENALTIES,
    fit_outside_bias,
    select_penalty_index,
)
from seqtag_dataset.training.optimization import build_layerwise_lr_decay
from seqtag_dataset.training.task_setup import TASK_SETUP_BY_NAME

FROZEN = ["--learning_rate", 0, "--holdout", 0]
CLASSIFICATION = TASK_SETUP_BY_NAME["token-classification"]
SEQ2SEQ = TASK_SETUP_BY_NAME["seq2seq"]


@pytest.mark.parametrize(
    "task_setup, model_config, device, has_bf16, expected",
    [
        (CLASSIFICATION, transformers.BertConfig(hidden_size=768), "cpu", True, [20, 4, 2, 1]),
        (CLASSIFICATION, transformers.BertConfig(hidden_size=1024), "cpu", True, [20, 4, 2, 1]),
        (CLASSIFICATION, transformers.BertConfig(hidden_size=256), "cpu", True, [20, 7, 4, 1]),
        (SEQ2SEQ, transformers.BartConfig(), "cpu", True, [20, 5, 3, 1]),
        (SEQ2SEQ, transformers.BartConfig(), "cpu", False, [20, 3, 1, 1]),
        (CLASSIFICATION, transformers.BertConfig(hidden_size=256), "cuda", True, [20, 14, 4, 3]),
        (SEQ2SEQ, transformers.T5Config(), "cpu", True, [20, 3, 1, 1]),
        (SEQ2SEQ, transformers.T5Config(), "cuda", True, [20, 14, 4, 3]),
    ],
)
def test_epoch_count_depends_on_corpus_model_and_device(
    monkeypatch, task_setup, model_config, device, has_bf16, expected
):
    monkeypatch.setattr(plan, "has_native_bf16", lambda _: has_bf16)
    assert expected == [
        plan.compute_default_epoch_count(
            sentence_count, task_setup, model_config, torch.device(device)
        )
        for sentence_count in (10, 3400, 11_600, 1_000_000)
    ]


@pytest.fixture
def plan_on_gpus(monkeypatch, tmp_path):
    """Plans a run of 3,000 sentences on simulated GPUs."""

    def build_plan(
        process_count, gpus_per_process, row_count=3000, parameter_count=10**8, **overrides
    ):
        values = resolve_training_argument_values({"use_cpu": True, **overrides}, tmp_path)

        def build_gpu_arguments(values):
            args = SimpleNamespace(**vars(transformers.TrainingArguments(**values)))
            args.device = torch.device("cuda")
            args.world_size, args.n_gpu = process_count, gpus_per_process
            return args

        monkeypatch.setattr(plan, "build_training_arguments", build_gpu_arguments)
        return plan.build_training_plan(
            run_options=RunOptions(argument_overrides=overrides),
            argument_values=values,
            model=SimpleNamespace(
                config=transformers.BertConfig(),
                num_parameters=lambda: parameter_count,
                supports_gradient_checkpointing=True,
            ),
            model_name="team/model",
            transform=SimpleNamespace(task="token-classification", context_words=100),
            sentence_count_by_split={"train": 3000},
            train_row_count=row_count,
            checkpoint_path=None,
        )

    return build_plan


@pytest.mark.parametrize("processes, gpus", [(1, 1), (4, 1), (8, 1), (1, 4), (1, 8)])
def test_global_batch_and_steps_are_independent_of_gpu_count(plan_on_gpus, processes, gpus):
    result = plan_on_gpus(processes, gpus)
    assert result.args.per_device_train_batch_size * processes * gpus == 16
    assert (result.global_batch_size, result.total_step_count) == (16, 3008)
    assert result.args.learning_rate == 1e-4


@pytest.mark.parametrize("gpu_count, row_count", [(3, 3000), (32, 3000), (4, 900), (8, 900)])
def test_batch_that_gpus_do_not_divide_keeps_steps(plan_on_gpus, gpu_count, row_count):
    expected, result = (plan_on_gpus(count, 1, row_count) for count in (1, gpu_count))
    assert 0 < result.global_batch_size - expected.global_batch_size < gpu_count
    assert abs(result.total_step_count - expected.total_step_count) <= result.steps_per_epoch / 2


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize(
    "parameter_count, overrides, expected",
    [
        (10**9, {}, (False, 16384)),
        (8 * 10**9, {}, (True, 2048)),
        (8 * 10**9, {"per_device_eval_batch_size": 1}, (True, 2048)),
        (8 * 10**9, {"gradient_checkpointing": False}, (False, 2048)),
    ],
)
def test_large_model_gets_checkpointing_and_small_micro_batches(
    plan_on_gpus, parameter_count, overrides, expected
):
    result = plan_on_gpus(1, 1, parameter_count=parameter_count, **overrides)
    assert (result.args.gradient_checkpointing, result.max_micro_batch_tokens) == expected
    assert bool(result.args.ddp_find_unused_parameters) == result.args.gradient_checkpointing


@pytest.mark.parametrize(
    "model_type, flags",
    [("llama", ["--lora"]), ("llama", ["--lora", "--quantization", "4bit"]), ("t5", [])],
)
def test_default_checkpointing_trains_the_same_weights(run_train, monkeypatch, model_type, flags):
    save_base_model("base", model_type)
    flags = ["--max_steps", 2, "--warmup_steps", 0, "--optim", "sgd", *flags]
    assert run_train(*flags, out="expected")[0] == 0
    monkeypatch.setattr(plan, "_LARGE_MODEL_MIN_PARAMETER_COUNT", 0)
    assert run_train(*flags)[0] == 0
    assert "with gradient checkpointing" in Path("out/README.md").read_text()
    actual, expected = (
        load_file(next(Path(directory).glob("*model.safetensors")))
        for directory in ("out", "expected")
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-7)


def test_explicit_batch_size_or_epoch_count_is_not_rescaled(plan_on_gpus):
    result = plan_on_gpus(4, 1, per_device_train_batch_size=16)
    assert (result.global_batch_size, result.total_step_count) == (64, 752)
    assert plan_on_gpus(3, 1, num_train_epochs=20).args.num_train_epochs == 20


@pytest.mark.parametrize(
    "options",
    [
        ["--num_train_epochs", 1.5, "--gradient_accumulation_steps", 2],
        ["--num_train_epochs", 2, "--dataloader_drop_last"],
    ],
)
def test_card_reports_steps_that_ran(run_train, monkeypatch, options):
    save_base_model("base")
    Path("data/train.txt").write_text(CONLL_TEXT * 20)
    step_counts, original_train = [], SeqTagTrainer.train
    monkeypatch.setattr(
        SeqTagTrainer,
        "train",
        lambda self, **kwargs: step_counts.append(original_train(self, **kwargs).global_step),
    )
    assert run_train(*options, "--holdout", 0)[0] == 0
    assert f"| Steps | {step_counts[0]} of " in Path("out/README.md").read_text()


def test_new_head_is_initialized_to_label_priors(run_train):
    save_base_model("base")
    Path("data/train.txt").write_text("Ana B-PER\n" + "left O\n" * 9)
    assert run_train(*FROZEN, "--max_steps", 1)[0] == 0
    priors = load_file("out/model.safetensors")["classifier.bias"].softmax(0)
    assert priors.tolist() == pytest.approx([10 / 13, 2 / 13, 1 / 13])


def test_larger_classifiers_get_lower_learning_rates():
    configs = [
        transformers.BertConfig(hidden_size=384, num_hidden_layers=6),
        transformers.DistilBertConfig(),
        transformers.RobertaConfig(),
        transformers.RobertaConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16),
    ]
    assert list(map(CLASSIFICATION.get_default_learning_rate, configs)) == [
        2.8e-4,
        1.4e-4,
        1e-4,
        5.3e-5,
    ]


@pytest.mark.parametrize("kind", ["bert", "distilbert", "deberta-v2", "gpt2", "llama"])
def test_learning_rates_increase_from_embeddings_to_head(kind):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "vocab_size": 9}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModelForTokenClassification.from_config(config)
    get_scale = build_layerwise_lr_decay(model)
    scales = [get_scale(weight) for weight in model.parameters()]
    assert scales == sorted(scales) and set(scales) == {0.25, 0.5, 1.0}


@pytest.mark.parametrize("options, ratio", [([], 0.25), (["--learning_rate", 4e-4], 1)])
def test_explicit_learning_rate_disables_layerwise_decay(run_train, options, ratio):
    before = save_base_model("base").state_dict()
    assert run_train("--max_steps", 1, "--warmup_steps", 0, *options)[0] == 0
    after, name = load_file("out/model.safetensors"), "bert.embeddings.word_embeddings.weight"
    max_update = float((after[name] - before[name]).abs().max())
    # Adam's first update has the magnitude of the learning rate.
    assert max_update == pytest.approx(4e-4 * ratio, rel=0.02)


@pytest.mark.parametrize("options", [{}, {"learning_rate": 1e-3}])
def test_t5_learning_rates_scale_with_tensor_rms_unless_explicit(run_train, sample, options):
    model, transform = create_model_and_transform("t5", "made-wordpiece", sample)
    model.save_pretrained("base")
    transform.tokenizer.save_pretrained("base")
    tagger = train_tagger(
        sample["train"], "base", "out", max_steps=1, warmup_steps=0, holdout=0, **options
    )
    trained = transformers.AutoModelForSeq2SeqLM.from_pretrained("out")
    assert tagger.transform.task == "seq2seq"
    for before, after in zip(model.parameters(), trained.parameters(), strict=True):
        # Adam's first update has the magnitude of the learning rate.
        expected = 1e-3 if options else 4e-3 * before.square().mean().sqrt().item()
        assert (after - before.cpu()).abs().max().item() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_resumed_run_keeps_learning_rates_of_its_checkpoint(run_train, kind):
    save_base_model("base", kind)
    assert run_train("--max_steps", 1, "--keep-checkpoints")[0] == 0
    rate_row = re.search(r"\| Rate .*", Path("out/README.md").read_text())[0]
    assert "with another --optim" in run_train("--max_steps", 2, "--resume", "--optim", "sgd")[0]
    assert run_train("--max_steps", 2, "--resume", "--learning_rate", 0.5)[0] == 0
    assert Path("out/checkpoint-2").is_dir() and rate_row in Path("out/README.md").read_text()


def test_resumed_run_is_not_shortened_by_a_lower_default(run_train, monkeypatch):
    save_base_model("base")
    flags = ["--holdout", 0, "--save_strategy", "epoch", "--save_total_limit", 9]
    monkeypatch.setattr(plan, "compute_default_epoch_count", lambda *_: 3)
    assert run_train(*flags)[0] == 0
    expected = load_file("out/model.safetensors")
    monkeypatch.setattr(plan, "compute_default_epoch_count", lambda *_: 1)
    assert run_train(*flags, "--resume_from_checkpoint", "out/checkpoint-2", out="resumed")[0] == 0
    torch.testing.assert_close(load_file("resumed/model.safetensors"), expected)


def test_early_stopping_applies_only_without_explicit_length(run_train):
    save_base_model("base")
    Path("data/dev.txt").write_text(CONLL_TEXT)
    for out, length, epochs in (("early", [], 4), ("complete", ["--num_train_epochs", 6], 6)):
        assert run_train(*FROZEN, *length, "--keep-checkpoints", out=out)[0] == 0
        steps = [int(path.name.split("-")[1]) for path in Path(out).glob("checkpoint-*")]
        assert max(steps) == epochs


@pytest.mark.parametrize(
    "f1s, losses, stops",
    [
        ([0, 0, 0, 0], [4, 3, 2, 1], False),
        ([1, 2, 1, 3], [1, 2, 3, 4], False),
        ([1, 3, 2, 2], [2, 1, 3, 4], False),
        ([1, 3, 2, 3, 2], [2, 1, 3, 4, 1], True),
    ],
)
def test_improvement_in_f1_or_loss_prevents_early_stopping(f1s, losses, stops):
    history = [{"eval_f1": f1, "eval_loss": loss} for f1, loss in zip(f1s, losses, strict=True)]
    state = SimpleNamespace(log_history=[{"loss": 1}, *history], global_step=5, max_steps=9)
    control = transformers.TrainerControl()
    EarlyStoppingCallback().on_evaluate(None, state, control)
    assert control.should_training_stop == stops


def test_penalty_is_regularized_and_never_lowers_f1():
    rising = 0.8 - 0.002 * (CANDIDATE_BIAS_PENALTIES - 4) ** 2
    assert [
        CANDIDATE_BIAS_PENALTIES[select_penalty_index(rising, count)] for count in (30, 10_000)
    ] == [1, 4]
    assert (
        CANDIDATE_BIAS_PENALTIES[
            select_penalty_index(np.where(CANDIDATE_BIAS_PENALTIES > 0, 0.799, 0.8), 30)
        ]
        == 0
    )


def save_low_recall_tagger():
    """Every word gets the same logits, in which `O` leads `B-PER` by 2.2."""
    model = save_base_model("base", id2label=dict(enumerate(["O", "B-PER", "I-PER"])))
    with torch.no_grad():
        model.classifier.weight.zero_()
        model.classifier.bias.copy_(torch.tensor([2.2, 0, -9]))
    model.save_pretrained("base")


@pytest.mark.parametrize("lora", [[], ["--lora"]])
def test_fitted_bias_is_in_saved_weights_and_on_card(run_train, lora):
    save_low_recall_tagger()
    for split, count in (("train", 1), ("dev", 40)):
        Path(f"data/{split}.txt").write_text("Ana B-PER\nleft O\n\n" * count)
    status, output = run_train(*FROZEN, "--max_steps", 1, "--json", *lora)
    assert status == 0 and json.loads(output)["validation"]["f1"] == pytest.approx(2 / 3)
    card = Path("out/README.md").read_text()
    penalty = float(re.search(r"lowered by ([\d.]+)", card)[1])
    tagger = Tagger.from_pretrained("out", dtype="float32")
    assert tagger.model.classifier.bias.tolist() == pytest.approx([2.2 - penalty, 0, -9])
    assert tagger.tag([["Ana"]]) == [["B-PER"]]


def test_bias_and_calibration_share_one_pass_over_the_validation_split(run_train):
    save_low_recall_tagger()
    Path("data/dev.txt").write_text("Ana B-PER\nleft O\n\n" * 60)
    for split in ("train", "test"):
        Path(f"data/{split}.txt").write_text("Bo B-PER\nran O\n\n")
    predictor_class = TokenClassificationPredictor
    with mock.patch.object(
        predictor_class, "_build_batches", autospec=True, side_effect=predictor_class._build_batches
    ) as build_batches:
        assert run_train(*FROZEN, "--max_steps", 1, "--eval_strategy", "no")[0] == 0
    buffers = [call.args[1] for call in build_batches.call_args_list]
    assert sum(row.words[0] == "Ana" for buffer in buffers for row in buffer.sentences) == 60
    [entities] = Tagger.from_pretrained("out").predict([["Ana", "left"]])
    # Half of the tagger's entities are correct. Uncalibrated, they score about 0.6.
    assert [entity["score"] for entity in entities] == pytest.approx([0.5, 0.5], abs=0.02)


def test_large_validation_split_is_sampled_in_contiguous_blocks(run_train, sample):
    model, scored_samples = save_base_model("base", id2label=dict(enumerate(["O", "B-PER"]))), []
    model.config.label2id = {"O": 0, "B-PER": 1}
    gold = [Sentence(["Ana"], [Span(0, 1, "PER")], document=index) for index in range(20_000)]
    fit_outside_bias(
        model,
        get_settings(sample),
        gold,
        lambda sentences, _: scored_samples.append(sentences) or ([], []),
    )
    indices = {sentence.document for sentence in scored_samples[0]}
    assert len(indices) == 5000 and sum(index + 1 in indices for index in indices) >= 4900


def test_bias_is_not_tuned_on_fewer_than_30_entities(run_train):
    save_low_recall_tagger()
    for split in ("train", "dev"):
        Path(f"data/{split}.txt").write_text("Ana B-PER\nleft O\n\n" * 29)
    assert run_train(*FROZEN, "--max_steps", 1)[0] == 0
    assert load_file("out/model.safetensors")["classifier.bias"][0] == pytest.approx(2.2)
