"""The console output, errors, saved files and uploads of `seqtag train` and `train_tagger`."""

import json
import logging
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from helpers import DEVICE, build_corpus
from huggingface_hub import ModelCard
from mock_hub import serve_mock_hub
from safetensors.torch import load_file, save_file
from training_helpers import CONLL_TEXT, make_train_runner, read_files, save_base_model  # noqa: F401

from seqtag_dataset import SeqTagTrainer, Tagger, load_dataset, train_tagger
from seqtag_dataset.errors import DataError, OptionError
from seqtag_dataset.training import arguments
from seqtag_dataset.training.evaluator import Evaluator

ONE_STEP = ["--max_steps", 1]


@pytest.fixture
def micro_batches(monkeypatch):
    """Records each micro-batch's shape and autocast state, and calls `hook(global_step)`."""

    class Recorder(list):
        hook = staticmethod(lambda global_step: None)

    recorder, original = Recorder(), SeqTagTrainer.compute_loss

    def compute_loss(self, model, inputs, *args, **kwargs):
        if model.training:
            recorder.append((*inputs["input_ids"].shape, self.accelerator.native_amp))
            recorder.hook(self.state.global_step)
        return original(self, model, inputs, *args, **kwargs)

    monkeypatch.setattr(SeqTagTrainer, "compute_loss", compute_loss)
    return recorder


@pytest.fixture
def library_log():
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    yield messages
    logging.getLogger("transformers").removeHandler(handler)


@pytest.mark.parametrize(
    "native, options, mixed",
    [(True, [], True), (True, ["--bf16", "false"], False), (False, [], False)],
)
def test_bf16_is_used_where_it_is_native(
    run_train, micro_batches, monkeypatch, native, options, mixed
):
    save_base_model("base")
    monkeypatch.setattr(arguments, "has_native_bf16", lambda device: native)
    assert run_train(*ONE_STEP, *options)[0] == 0 and micro_batches[0][2] == mixed
    assert {w.dtype for w in load_file("out/model.safetensors").values()} == {torch.float32}


def test_one_long_sentence_pads_no_others_unless_batch_size_is_given(run_train, micro_batches):
    save_base_model("base")
    Path("data/train.txt").write_text("Ana B-PER\n" * 60 + "\n" + "Bo B-PER\n\n" * 15)
    assert run_train(*ONE_STEP, "--holdout", 0)[0] == 0
    assert (
        run_train(*ONE_STEP, "--holdout", 0, "--per_device_train_batch_size", 16, out="reference")[
            0
        ]
        == 0
    )
    assert [rows for rows, *_ in micro_batches] == [1, 15, 16] and micro_batches[1][
        1
    ] < 10 < micro_batches[2][1]


@pytest.mark.parametrize("step", [2, 3])
def test_sigint_saves_checkpoint_that_resumes_to_same_weights(
    run_train, micro_batches, capsys, step
):
    config = save_base_model("base").config
    config.hidden_dropout_prob = 0.1
    config.save_pretrained("base")
    Path("data/train.txt").write_text(CONLL_TEXT * 20)
    Path("data/dev.txt").write_text(CONLL_TEXT)
    options = ["--num_train_epochs", 2, "--learning_rate", 0.01, "--holdout", 0]
    keep_last_options = [*options, "--load_best_model_at_end", "false"]
    assert run_train(*keep_last_options, out="reference")[0] == 0
    micro_batches.hook = lambda global_step: (
        global_step == step - 1 and signal.raise_signal(signal.SIGINT)
    )
    handler = signal.getsignal(signal.SIGINT)
    assert run_train(*keep_last_options)[0] == 130
    assert [path.name for path in Path("out").iterdir()] == [f"checkpoint-{step}"]
    state = json.loads(Path(f"out/checkpoint-{step}/trainer_state.json").read_text())
    assert any("eval_f1" in entry for entry in state["log_history"]) == (step == 3)
    assert signal.getsignal(signal.SIGINT) is handler
    assert run_train(*keep_last_options, "--resume")[0] == 0
    assert (
        Path("out/model.safetensors").read_bytes()
        == Path("reference/model.safetensors").read_bytes()
    )
    assert not list(Path("out").glob("checkpoint-*"))


def test_checkpoints_are_kept_only_on_request(run_train):
    save_base_model("base")
    assert run_train(*ONE_STEP)[0] == 0 and not list(Path("out").glob("checkpoint-*"))
    assert (
        "pass --model out with another --output-dir" in run_train("--max_steps", 2, "--resume")[0]
    )
    assert run_train(*ONE_STEP, "--keep-checkpoints", out="kept")[0] == 0
    assert run_train("--max_steps", 2, "--resume", out="kept")[0] == 0
    assert len(list(Path("kept").glob("checkpoint-*"))) == 2


def test_run_prints_its_plan_evaluations_and_selected_step(run_train, monkeypatch):
    save_base_model("base")
    Path("data/dev.txt").write_text(CONLL_TEXT)
    stderr, original = [], SeqTagTrainer.score
    monkeypatch.setattr(
        SeqTagTrainer,
        "score",
        lambda *args, **kwargs: stderr.append(sys.stderr.getvalue()) or original(*args, **kwargs),
    )
    status, output = run_train("--num_train_epochs", 2, "--learning_rate", 1e-12, "--holdout", 0)
    first_words = [line.split()[0] for line in stderr[0].splitlines() if line]
    assert (
        " ".join(first_words)
        == "Task Model Sentences Steps Rate Batches Precision Seed Epoch Epoch Kept"
    )
    assert "Kept the model of step 1, which had the best validation F1" in stderr[0]
    assert status == 0 and output.endswith("seqtag tag out FILE\n")


def test_only_harmless_warnings_are_hidden(run_train, library_log):
    def collect_warnings(out, *options, **kwargs):
        library_log.clear()
        assert run_train(*ONE_STEP, *options, out=out, **kwargs)[0] == 0
        return "\n".join(library_log)

    model = save_base_model("base")
    weights = {k: v for k, v in model.state_dict().items() if "classifier" not in k}
    save_file(weights, "base/model.safetensors")
    assert collect_warnings("quiet") == "" and "classifier.weight" in collect_warnings(
        "verbose", "--verbose"
    )
    del weights["bert.embeddings.word_embeddings.weight"]
    save_file(weights, "base/model.safetensors")
    assert "word_embeddings" in collect_warnings("damaged")
    save_base_model("t5", "t5")
    Path("data/dev.txt").write_text(CONLL_TEXT)
    assert collect_warnings("tied", "--holdout", 0, model="t5") == ""


@pytest.mark.parametrize(
    "kind, lora",
    [("bert", []), ("t5", []), ("llama", []), ("bert", ["--lora"]), ("t5", ["--lora"])],
)
def test_card_code_builds_training_inputs(run_train, capsys, kind, lora):
    save_base_model("base", kind)
    assert run_train(*ONE_STEP, "--prompt", "Find 'all' ```:", *lora)[0] == 0
    card, names = Path("out/README.md").read_text(), {}
    for _, code in re.findall(r"^(`{3,})python\n(.*?)^\1$", card, re.DOTALL | re.MULTILINE):
        exec(code, names)
    assert len(capsys.readouterr().out.splitlines()) > 1
    transform = Tagger.from_pretrained("out").transform
    rows = build_corpus([(names["words"], ["B-PER", *"OOOOO"])], prompt="Find 'all' ```:")
    assert names["inputs"].input_ids[0].tolist() == transform.apply(rows)[0]["input_ids"].tolist()


def test_card_has_scores_and_no_file_has_corpus_text_or_paths(run_train, tmp_path):
    save_base_model("base", "t5")
    records = (
        {"id": f"Zyxwa-{n}", "text": f"Zyxwa quaffed{n}", "label": [[0, 5, "<script>"]]}
        for n in range(20)
    )
    Path("data/train.txt").unlink()
    Path("data/train.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    options = [*ONE_STEP, "--json", "--prompt", "<script>"]
    status, output = run_train(*options, model=tmp_path / "base", out=tmp_path / "out")
    card = ModelCard.load("out/README.md")
    results = {r.metric_type: (r.dataset_split, r.metric_value) for r in card.data.eval_results}
    assert status == 0 and results["f1"] == ("test", round(json.loads(output)["test"]["f1"], 4))
    assert "<" not in re.sub("(?s)```.*?```", "", card.content) and "&#60;script" in card.content
    for path, content in read_files(tmp_path / "out").items():
        assert not any(word.encode() in content for word in ("Zyxwa", "quaffed", str(tmp_path))), (
            path
        )


def test_unrelated_readme_is_not_overwritten(run_train):
    save_base_model("base")
    Path("out").mkdir()
    Path("out/README.md").write_text("Mine")
    assert "README.md that the card would replace" in run_train(*ONE_STEP, "--resume")[0]


@pytest.fixture
def hub():
    with serve_mock_hub() as server:
        yield server


def test_push_is_private_and_contains_only_model(run_train, micro_batches, hub):
    save_base_model("base")
    Path("out").mkdir()
    Path("out/notes.txt").write_text("Ana Roe")
    push = [*ONE_STEP, "--push", "team/tagger"]
    assert "is not empty" in run_train(*push)[0] and hub.private is None
    hub.files["adapter_config.json"] = b"{}"
    assert run_train(*push, "--resume", "--keep-checkpoints")[0] == 0 and hub.private is True
    model_files = [p for p in Path("out").iterdir() if p.name not in ("notes.txt", "checkpoint-1")]
    assert hub.files == {path.name: path.read_bytes() for path in model_files}
    assert b"from_pretrained('team/tagger')" in hub.files["README.md"]
    hub.private, hub.files = False, {}
    micro_batches.clear()
    assert "is public" in run_train(*push, out="refused")[0] and not micro_batches and not hub.files
    assert "no other machine" in run_train(*push, "--lora", "--public", out="refused")[0]
    assert run_train(*push, "--public", out="public")[0] == 0 and "model.safetensors" in hub.files
    assert {path.name for path in Path("public").iterdir()} - set(hub.files) == {
        "seqtag_held_out.json"
    }


def test_push_deletes_stale_weights_only_at_top_level(run_train, hub):
    save_base_model("base")
    nested = {"v1/model.safetensors", "v1/adapter_config.json", "seqtag-v1/config.json"}
    stale = {"model-00001-of-00002.safetensors", "model.safetensors.index.json"}
    hub.private, hub.files = True, dict.fromkeys(nested | stale, b"old")
    train_tagger("data", "base", "out", max_steps=1, push="team/tagger")
    assert {name for name, content in hub.files.items() if content == b"old"} == nested


def test_push_to_hub_has_private_default_of_push(run_train, hub):
    save_base_model("base")
    options = [*ONE_STEP, "--push_to_hub", "--hub_model_id", "team/tagger"]
    assert (
        "--hub-revision" in run_train(*options, "--hub_revision", "v2")[0] and hub.private is None
    )
    assert run_train(*options)[0] == 0 and hub.private is True
    assert hub.files == {path.name: path.read_bytes() for path in Path("out").iterdir()}
    hub.private, hub.files = False, {}
    assert "is public" in run_train(*options, out="refused")[0] and not hub.files
    assert run_train(*options, "--hub_private_repo", "false", out="public")[0] == 0 and hub.files


@pytest.mark.parametrize(
    "owner_class, method",
    [
        (SeqTagTrainer, "compute_loss"),
        (Evaluator, "tag_and_align"),
        (Evaluator, "save_calibration"),
    ],
)
def test_value_error_from_bug_keeps_its_traceback(run_train, monkeypatch, owner_class, method):
    def raise_bug(*args, **kwargs):
        raise ValueError("bug")

    save_base_model("base")
    Path("data/dev.txt").write_text(CONLL_TEXT)
    monkeypatch.setattr(owner_class, method, raise_bug)
    with pytest.raises(ValueError, match="bug") as raised:
        run_train(*ONE_STEP)
    assert raised.type is ValueError and raised.traceback[-1].name == "raise_bug"


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"max_step": 1}, "did you mean max_steps"),
        ({"per_device_train_batch_size": 0}, "per_device_train_batch_size=0"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        ({"optim": "abacus"}, "abacus"),
        ({"learning_rate": -1.0}, "-1.0"),
    ],
)
def test_invalid_option_is_rejected_before_training(run_train, options, expected):
    save_base_model("base")
    with pytest.raises(OptionError, match=expected):
        train_tagger("data", "base", "out", **options)
    assert not Path("out").exists()


def test_train_tagger_saves_what_command_saves(run_train):
    save_base_model("base")
    sentences = (f"Ana B-PER\nsaw{n} O\nOslo B-LOC\n\n" for n in range(30))
    Path("data/train.txt").write_text("".join(sentences))
    assert run_train("--num_train_epochs", 2, "--seed", 1, "--label-map", "LOC=GPE")[0] == 0
    expected = {path.name: content for path, content in read_files(Path("out")).items()}
    assert "seqtag_held_out.json" in expected
    options = {"num_train_epochs": 2, "seed": 1, "label_map": {"LOC": "GPE"}, "task": None}
    tagger = train_tagger(Path("data"), "base", "python/out", use_cpu=DEVICE == "cpu", **options)
    assert {path.name: content for path, content in read_files(Path("python")).items()} == expected
    assert isinstance(tagger, Tagger) and list(tagger.transform.settings.tag_name_by_type) == [
        "GPE",
        "PER",
    ]
    rows = load_dataset("data", split="train")
    train_tagger(rows, "base", "loaded", use_cpu=DEVICE == "cpu", **options)
    assert Path("loaded/model.safetensors").read_bytes() == expected["model.safetensors"]


def test_train_tagger_converts_records_and_rejects_streams(run_train):
    save_base_model("base")
    records = [{"words": ["Ana", "left"], "tags": ["S-PER", "O"]}]
    train_tagger({"train": records, "dev": records}, "base", "out", max_steps=1)
    assert "### validation" in Path("out/README.md").read_text()
    with pytest.raises(DataError, match="stream"):
        train_tagger(load_dataset("data", streaming=True), "base", "streamed")
