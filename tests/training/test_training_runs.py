"""`seqtag train`: base taggers, resuming, the output directory and held-out splits."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
import transformers as hf
import xxhash
from helpers import build_corpus, run_python
from tiny_models import (
    create_model_and_transform,
    create_tiny_model,
    create_tokenizer,
    create_training_arguments,
)
from training_helpers import CONLL_TEXT, make_train_runner, read_files, save_base_model  # noqa: F401

from collator import SeqTagCollator
from seqtag_dataset import SeqTagTrainer, SeqTagTransform, Tagger, add_tag_tokens, load_dataset
from seqtag_dataset.training import plan
from seqtag_dataset.training.checkpoints import compute_weights_digest

NO_UPDATE = ["--max_steps", 1, "--learning_rate", 1e-12, "--save_strategy", "no"]
SAVE_EACH_STEP = ["--save_strategy", "steps", "--save_steps", 1, "--learning_rate", 0.01]
requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="needs Linux's limits and devices"
)


def get_head_rows(model):
    rows = torch.cat([model.classifier.weight, model.classifier.bias[:, None]], 1).detach().cpu()
    return {label: rows[index] for index, label in model.config.id2label.items()}


@pytest.mark.parametrize(
    "labels, sources, lora",
    [
        ("O B-PER I-PER B-LOC I-LOC", {}, []),
        ("B-PER I-PER O B-ORG I-ORG", {"B-LOC": "", "I-LOC": ""}, ["--lora"]),
        ("PAD O I-PER B-PER X", {"B-LOC": "", "I-LOC": ""}, []),
        (
            "O B-person L-person I-person U-person U-LOC I-LOC",
            {"B-PER": "B-person U-person", "I-PER": "I-person L-person", "B-LOC": "U-LOC"},
            ["--lora"],
        ),
    ],
)
def test_head_weights_are_mapped_by_label(run_train, labels, sources, lora):
    before = get_head_rows(save_base_model("base", id2label=dict(enumerate(labels.split()))))
    assert run_train(*NO_UPDATE, *lora)[0] == 0
    after = get_head_rows(Tagger.from_pretrained("out", dtype="float32").model)
    kept = ["B-ORG", "I-ORG"] if "ORG" in labels else []
    assert list(after) == ["O", "B-LOC", "I-LOC", *kept, "B-PER", "I-PER"]
    for label, row in after.items():
        if old := [before[name] for name in sources.get(label, label).split()]:
            assert row.allclose(torch.stack(old).mean(0), atol=1e-6), label
        else:
            assert not any(row.allclose(other, atol=1e-3) for other in before.values())


def test_classifier_without_begin_tags_gives_same_entities(run_train, sample):
    model = save_base_model("base", id2label={0: "I-PER", 1: "O", 2: "I-LOC"})
    torch.nn.init.zeros_(model.classifier.bias)
    model.save_pretrained("base")
    assert run_train(*NO_UPDATE)[0] == 0
    words = list(sample["train"]["tokens"])
    tags = Tagger.from_pretrained("out", dtype="float32").tag(words)
    assert tags == Tagger.from_pretrained("base", dtype="float32").tag(words) and "'I-" in str(tags)


@pytest.mark.parametrize(
    "kind, first, second",
    [("t5", [], []), ("t5", [], ["--lora"]), ("llama", ["--lora"], []), ("bert", ["--lora"], [])],
)
def test_continued_training_starts_from_tagger_weights(run_train, tmp_path, kind, first, second):
    save_base_model("base", kind)
    prompt_options = ["--prompt", "Find:", "--label-names", "PER=Human"]
    assert run_train(*SAVE_EACH_STEP, "--max_steps", 2, *prompt_options, *first, out="old")[0] == 0
    (tmp_path / "data" / "train.txt").write_text(CONLL_TEXT + "tea B-DRINK\nran O\n")
    assert run_train(*NO_UPDATE, *second, model="old")[0] == 0
    old, new = (
        Tagger.from_pretrained(name, device="cpu", dtype="float32") for name in ("old", "out")
    )
    assert new.transform.settings.tag_name_by_type == {
        **old.transform.settings.tag_name_by_type,
        "DRINK": "DRINK",
    }
    assert new.resolve_prompt(None, None)[0] == old.resolve_prompt(None, None)[0]
    rows = build_corpus([(["Ana", "Oslo"], ["B-PER", "B-LOC"])], prompt="Find:")
    batch = SeqTagCollator(old.transform.tokenizer, old.model)(list(old.transform.apply(rows)))
    batch.pop("labels", None)
    if kind == "t5":
        batch["decoder_input_ids"] = batch["input_ids"]
    before, after = old.model(**batch).logits, new.model(**batch).logits
    shared = [0, 3, 4, 5, 6] if kind == "bert" else slice(before.shape[-1])
    assert after[..., shared].allclose(before, atol=1e-4)
    if first:
        assert "omit --lora" in run_train("--lora", model="old", out="stacked")[0]
        assert run_train(*SAVE_EACH_STEP, "--max_steps", 2, model="old", out="moved")[0] == 0
        moved = Tagger.from_pretrained("moved", device="cpu", dtype="float32").model
        assert not moved(**batch).logits[..., shared].allclose(before, atol=1e-2)


def test_saved_max_length_fits_whole_target(sample, tmp_path):
    model, transform = create_model_and_transform("t5", "made-wordpiece", sample)
    SeqTagTrainer(model, create_training_arguments(tmp_path), transform=transform).save_model()
    reopened = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    assert reopened.generate(torch.tensor([[9, 8]]), min_length=30).shape[1] >= 30
    model.generation_config.max_length = 77
    SeqTagTrainer(model, create_training_arguments(tmp_path), transform=transform).save_model()
    assert hf.GenerationConfig.from_pretrained(tmp_path).max_length == 77


@pytest.mark.parametrize("kind", ["bart", "llama"])
def test_base_model_generation_settings_are_reset(run_train, kind):
    save_base_model("base", kind)
    style = {"min_length": 56, "no_repeat_ngram_size": 1, "do_sample": True, "temperature": 9.0}
    hf.GenerationConfig(**style, decoder_start_token_id=0).save_pretrained("base")
    assert run_train("--max_steps", 40, "--learning_rate", 0.01, "--save_strategy", "no")[0] == 0
    tagger = Tagger.from_pretrained("out", device="cpu", dtype="float32")
    rows = build_corpus([(["Ana", "Roe", "left", "Oslo"], ["B-PER", "I-PER", "O", "B-LOC"])])
    tokenizer, task = tagger.transform.tokenizer, tagger.transform.task
    source = torch.tensor([tagger.transform.apply(rows)[0]["input_ids"].tolist()])
    labels = SeqTagTransform(tokenizer, rows, task=task).apply(rows)[0]["labels"]
    written = tagger.model.generate(source)[0, 1 if kind == "bart" else source.shape[1] :]
    assert written.tolist() == labels[labels >= 0].tolist()


@pytest.mark.parametrize(
    "options, sampled",
    [
        (["--max_steps", 60], None),
        (["--max_steps", 725], 1024),
        (["--max_steps", 725, "--full-softmax"], None),
        (["--max_steps", 725, "--data-files", "train=train.txt,dev=train.txt"], None),
    ],
)
def test_loss_is_sampled_only_if_kept_model_has_many_steps(
    run_train, monkeypatch, options, sampled
):
    save_base_model("base", "t5", vocab_size=32128)
    trainers = []
    monkeypatch.setattr(SeqTagTrainer, "train", lambda self, **_: trainers.append(self))
    assert run_train(*options)[0] == 0
    assert trainers[0]._softmax_sample_token_count == sampled


@pytest.mark.parametrize("target", ["out", "base"])
def test_resuming_never_overwrites_model_without_checkpoints(run_train, tmp_path, target):
    save_base_model("base")
    assert run_train(*NO_UPDATE, "--resume")[0] == 0
    assert run_train(*SAVE_EACH_STEP, "--max_steps", 1, out="other")[0] == 0
    before = read_files(tmp_path / target)
    assert "no checkpoint" in run_train(*NO_UPDATE, "--resume", out=target)[0]
    explicit_checkpoint = ["--resume_from_checkpoint", "other/checkpoint-1"]
    assert "is not empty" in run_train(*NO_UPDATE, *explicit_checkpoint, out=target)[0]
    assert read_files(tmp_path / target) == before


@pytest.mark.parametrize("lora", [[], ["--lora"]])
def test_only_same_run_resumes(run_train, tmp_path, lora):
    save_base_model("base")
    save_base_model("other", seed=1)
    assert run_train(*SAVE_EACH_STEP, "--max_steps", 1, *lora)[0] == 0
    before, resume_options = (
        read_files(tmp_path / "out"),
        [*SAVE_EACH_STEP, "--max_steps", 2, "--resume"],
    )
    assert "from another --model" in run_train(*resume_options, *lora, model="other")[0]
    assert (
        "without --max-source-length"
        in run_train(*resume_options, *lora, "--max-source-length", 99)[0]
    )
    assert " --lora;" in run_train(*resume_options, *([] if lora else ["--lora"]))[0]
    (tmp_path / "data" / "train.txt").write_text(CONLL_TEXT.replace("Bo B-PER", "Bo B-LOC"))
    assert "other sentences or tags" in run_train(*resume_options, *lora)[0]
    assert read_files(tmp_path / "out") == before
    # The identity depends on neither the corpus's delimiter nor the model's path.
    (tmp_path / "data" / "train.txt").write_text(CONLL_TEXT.replace(" ", "\t"))
    shutil.move("base", "moved")
    assert run_train(*resume_options, *lora, model="moved")[0] == 0
    assert (tmp_path / "out" / "checkpoint-2").is_dir() and Tagger.from_pretrained("out")


@pytest.mark.parametrize(
    "flags, expected_message",
    [
        (["--per_device_train_batch_size", 2], "with a batch size of 1,"),
        (["--gradient_accumulation_steps", 2], "with a batch size of 1,"),
        (["--num_train_epochs", 1], "is at step 3, and this run has only 2 steps"),
        (["--num_train_epochs", 1.5], "has finished after step 3; increase --num-train-epochs"),
        ([], "has finished after step 3; increase --max-steps"),
    ],
)
def test_resuming_refuses_another_schedule(
    run_train, tmp_path, monkeypatch, flags, expected_message
):
    monkeypatch.setattr(plan, "compute_default_epoch_count", lambda *_: 1)
    save_base_model("base")
    common_flags = [*SAVE_EACH_STEP, "--holdout", 0, "--per_device_train_batch_size", 1]
    assert run_train(*common_flags, "--num_train_epochs", 1.5)[0] == 0
    expected_files = read_files(tmp_path / "out")
    assert expected_message in run_train(*common_flags, "--resume", *flags)[0]
    assert read_files(tmp_path / "out") == expected_files


def test_resuming_accepts_the_same_batch_in_accumulation_steps(run_train, tmp_path):
    save_base_model("base")
    assert run_train(*SAVE_EACH_STEP, "--max_steps", 1)[0] == 0
    batch_flags = ["--per_device_train_batch_size", 8, "--gradient_accumulation_steps", 2]
    assert run_train(*SAVE_EACH_STEP, "--max_steps", 2, "--resume", *batch_flags)[0] == 0
    assert (tmp_path / "out" / "checkpoint-2").is_dir()


def test_checkpoint_without_manifest_is_only_base_model(run_train, tmp_path):
    save_base_model("base")
    assert run_train(*SAVE_EACH_STEP, "--max_steps", 1)[0] == 0
    (tmp_path / "out" / "checkpoint-1" / "seqtag_run.json").unlink()
    message = run_train(*SAVE_EACH_STEP, "--max_steps", 2, "--resume")[0]
    assert "seqtag_run.json" in message and "--model" in message
    assert run_train(*NO_UPDATE, model="out/checkpoint-1", out="continued")[0] == 0


def test_weights_digest_hashes_bytes_of_any_dtype():
    model = create_tiny_model("bert", create_tokenizer("made-wordpiece")).cpu()
    float32_bytes = b"".join(p.detach().numpy().tobytes() for p in model.base_model.parameters())
    digests = [compute_weights_digest(model), compute_weights_digest(model.bfloat16())]
    assert digests[0] == xxhash.xxh3_128_hexdigest(float32_bytes)
    layer = model.base_model.embeddings.LayerNorm
    for value in (1, 2):
        packed = torch.full((4, 1), value, dtype=torch.uint8)
        layer.weight = torch.nn.Parameter(packed, requires_grad=False)
        digests.append(compute_weights_digest(model))
    assert len(set(digests)) == 4


@pytest.mark.parametrize(
    "truncated_file", ["trainer_state.json", "optimizer.pt", "model.safetensors"]
)
def test_resuming_skips_truncated_checkpoint(run_train, tmp_path, truncated_file):
    save_base_model("base")
    assert run_train(*SAVE_EACH_STEP, "--max_steps", 3)[0] == 0
    expected = (tmp_path / "out" / "model.safetensors").read_bytes()
    os.truncate(tmp_path / "out" / "checkpoint-3" / truncated_file, 100)
    (tmp_path / "out" / "checkpoint-4").mkdir()
    (tmp_path / "out" / "model.safetensors").unlink()
    assert run_train(*SAVE_EACH_STEP, "--max_steps", 3, "--resume")[0] == 0
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == expected


@requires_linux
def test_output_directory_is_locked_until_its_run_is_killed(run_train, tmp_path):
    save_base_model("base")
    command = ["-m", "seqtag_dataset", "train", "data", "--model", "base", "--output-dir", "out"]
    long_run_options = [
        "--use_cpu",
        "--max_steps",
        "1000000",
        "--save_strategy",
        "no",
        "--logging_steps",
        "1",
    ]
    with subprocess.Popen(
        [sys.executable, "-u", *command, *long_run_options], stderr=subprocess.PIPE, text=True
    ) as first:
        try:
            assert any("training loss" in line for line in first.stderr)
            for resume in ([], ["--resume"]):
                assert "in use by another run" in run_train(*NO_UPDATE, *resume)[0]
        finally:
            first.kill()
    assert run_train(*NO_UPDATE)[0] == 0
    assert not list((tmp_path / "out").glob(".*"))


@requires_linux
def test_processes_share_output_directory_batch_and_errors(run_train, tmp_path):
    save_base_model("base")
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        port = probe_socket.getsockname()[1]
    script = tmp_path / "runs.py"
    script.write_text(
        "import gc, pytest\n"
        "from seqtag_dataset import SeqTagError, train_tagger\n"
        "gc.freeze()\n"
        "def train(**options):\n"
        "    train_tagger('data', 'base', 'out', use_cpu=True, save_total_limit=2, **options)\n"
        "train(max_steps=1)\n"
        "pytest.raises(SeqTagError, train, max_steps=2)\n"
        "train(max_steps=2, resume=True)\n"
    )
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    run_python("-m", "torch.distributed.run", *launch, script, env=environment, timeout=240)
    state = json.loads((tmp_path / "out" / "checkpoint-2" / "trainer_state.json").read_text())
    assert state["train_batch_size"] == 8 and Tagger.from_pretrained("out")


@requires_linux
@pytest.mark.parametrize("written", ["weights", "optimizer", "tokenizer", "final weights"])
def test_full_disk_is_one_message(run_train, tmp_path, monkeypatch, written):
    import resource

    save_base_model("base")
    weights = (tmp_path / "base" / "model.safetensors").stat().st_size
    options = NO_UPDATE if written == "final weights" else [*SAVE_EACH_STEP, "--max_steps", 1]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        if written == "tokenizer":
            patch.setattr(
                hf.PreTrainedTokenizerBase,
                "save_pretrained",
                lambda self, *_, **__: self.backend_tokenizer.save("/dev/full"),
            )
        else:
            max_file_size = weights * 3 // 2 if written == "optimizer" else weights // 2
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, limits[1]))
        try:
            message = run_train(*options)[0]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith("error: out: saving failed") and "disk is full" in message
    if written != "final weights":
        assert run_train(*options, "--resume")[0] == 0


@pytest.mark.parametrize("order", ["tagged.txt,untagged.txt", "untagged.txt,tagged.txt"])
def test_tagged_sentences_of_every_held_out_split_are_scored(run_train, tmp_path, order):
    save_base_model("base")
    (tmp_path / "data" / "tagged.txt").write_text(CONLL_TEXT)
    (tmp_path / "data" / "untagged.txt").write_text("Ana\nleft\n\nBo\nran\n")
    splits = f"train=train.txt,dev={order},test={order},tweets=tagged.txt,secret=untagged.txt"
    with pytest.warns(UserWarning, match="2 sentences without tags"):
        status, output = run_train("--max_steps", 1, "--json", "--data-files", splits)
    scores = json.loads(output)
    assert status == 0 and list(scores) == ["test", "tweets"] and scores["test"] == scores["tweets"]


def test_messages_name_flags(run_train):
    save_base_model("base")
    assert "--eval-strategy needs" in run_train("--eval_strategy", "epoch")[0]


class UnlistedLlama(hf.LlamaForCausalLM):
    """Like Mistral 3, a causal model that is not in Trainer's list of them."""


@pytest.mark.parametrize("kind", ["m2m_100", "unlisted"])
def test_slight_label_smoothing_gives_nearly_plain_loss(sample, tmp_path, kind):
    tokenizer = create_tokenizer("made-wordpiece")
    shape = create_tiny_model("bart" if kind == "m2m_100" else "llama", tokenizer).config
    if kind == "m2m_100":
        sizes = {k: v for k, v in shape.to_dict().items() if k.startswith(("encoder_", "decoder_"))}
        sizes |= {"vocab_size": len(tokenizer), "pad_token_id": 0, "decoder_start_token_id": 2}
        model = hf.M2M100ForConditionalGeneration(hf.M2M100Config(d_model=32, **sizes))
    else:
        model = UnlistedLlama(shape)
    add_tag_tokens(tokenizer, sample, model=model)
    transform = SeqTagTransform(
        tokenizer, sample, task="seq2seq" if kind == "m2m_100" else "causal"
    )
    rows = list(transform.apply(sample["test"]))
    args = create_training_arguments(tmp_path, label_smoothing_factor=1e-7)
    trainer = SeqTagTrainer(model.eval(), args, transform=transform)
    plain = model(**SeqTagCollator(tokenizer)(rows)).loss.item()
    assert trainer.compute_loss(model, trainer.data_collator(rows)).item() == pytest.approx(
        plain, rel=1e-5
    )


def test_finished_run_takes_no_further_step(run_train):
    save_base_model("base")
    assert run_train(*SAVE_EACH_STEP, "--max_steps", 2)[0] == 0
    assert (
        "has finished after step 2" in run_train(*SAVE_EACH_STEP, "--max_steps", 2, "--resume")[0]
    )


def write_documents(directory, count):
    documents = (
        f"-DOCSTART- O\n\nAna B-PER\nsaw{n} O\n\nBo B-PER\nran{n} O\n\n" for n in range(count)
    )
    (directory / "data" / "train.txt").write_text("".join(documents))


def test_missing_splits_are_held_out_and_reported_before_training(run_train, tmp_path, monkeypatch):
    save_base_model("base")
    write_documents(tmp_path, 20)
    before, original_step = [], SeqTagTrainer.training_step

    def record_step(self, *args):
        before.append((self, sys.stderr.getvalue()))
        return original_step(self, *args)

    monkeypatch.setattr(SeqTagTrainer, "training_step", record_step)
    status, output = run_train("--max_steps", 1)
    [(trainer, stderr)] = before
    held_out = json.loads((tmp_path / "out" / "seqtag_held_out.json").read_text())
    validation_count, test_count = len(held_out["validation"]), len(held_out["test"])
    assert f"({validation_count} sentences) for validation and" in stderr
    assert status == 0 and f"({test_count} sentences) held out" in output
    assert set(held_out["validation"]).isdisjoint(held_out["test"])
    rows = load_dataset("data", split="train").select(held_out["validation"])
    assert rows.to_list() == trainer.eval_dataset.to_list()
    assert len(trainer.train_dataset) == 40 - validation_count - test_count
    # So few entities cannot rank the epochs.
    assert not trainer.args.load_best_model_at_end
    write_documents(tmp_path, 3000)
    assert (
        run_train("--max_steps", 1, out="large")[0] == 0
        and before[1][0].args.load_best_model_at_end
    )
    write_documents(tmp_path, 2)
    assert (
        "seen in training" in run_train("--max_steps", 1, out="small")[1]
        and "too small" in before[2][1]
    )
    assert "--holdout 10.0 must be a fraction" in run_train("--holdout", 10, out="invalid")[0]


def test_resuming_requires_same_holdout(run_train, tmp_path):
    save_base_model("base")
    write_documents(tmp_path, 20)
    resume_options = [*SAVE_EACH_STEP, "--max_steps", 2, "--resume"]
    assert run_train(*SAVE_EACH_STEP, "--max_steps", 1)[0] == 0
    assert "trained with --holdout 0.1;" in run_train(*resume_options, "--holdout", 0)[0]
    assert run_train(*resume_options)[0] == 0
    assert (
        "seen in training"
        in run_train(*SAVE_EACH_STEP, "--max_steps", 1, "--holdout", 0, out="all")[1]
    )
    assert "test" not in json.loads((tmp_path / "all" / "seqtag_held_out.json").read_text())
    assert "trained with --holdout 0;" in run_train(*resume_options, out="all")[0]
    assert run_train(*resume_options, "--holdout", 0, out="all")[0] == 0
