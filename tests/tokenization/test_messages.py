import pytest
from helpers import SAMPLE_CORPUS, read_jsonl
from tiny_models import get_shared_tokenizer

from seqtag_dataset import SeqTagTransform


def export_messages(run_seqtag, tmp_path, corpus, family, *options):
    get_shared_tokenizer(family).save_pretrained(tmp_path / "tokenizer")
    format_options = ("--format", "messages", "--tokenizer", tmp_path / "tokenizer")
    status, _ = run_seqtag("export", corpus, tmp_path / "out", *format_options, *options)
    assert status == 0
    return [row["messages"] for row in read_jsonl(tmp_path / "out" / "train.jsonl")]


@pytest.mark.parametrize("family", ["qwen", "gemma", "smollm2"])
def test_messages_tokenize_as_training_rows(run_seqtag, tmp_path, sample, family):
    prompt_options = ("--prompt", "Label the entities:")
    conversations = export_messages(run_seqtag, tmp_path, SAMPLE_CORPUS, family, *prompt_options)
    assert {path.stem for path in (tmp_path / "out").glob("*.jsonl")} == set(sample)
    tokenizer = get_shared_tokenizer(family)
    training_rows = SeqTagTransform(tokenizer, sample, task="causal").apply(sample["train"])
    for messages, row in zip(conversations, training_rows, strict=True):
        token_ids = tokenizer.apply_chat_template(messages)["input_ids"]
        labels = row["labels"][row["labels"] != -100].tolist()
        assert f",{','.join(map(str, labels[:-1]))}," in f",{','.join(map(str, token_ids))},"


def test_messages_do_not_replace_their_input(run_seqtag, tmp_path):
    assert run_seqtag("export", SAMPLE_CORPUS, tmp_path / "out")[0] == 0
    options = ("--format", "messages", "--tokenizer", "unused")
    status, _ = run_seqtag("export", tmp_path / "out", tmp_path / "out", *options)
    assert "holds the input" in status


def test_control_tokens_in_words_stay_text(run_seqtag, tmp_path):
    (tmp_path / "train.conll").write_text("<|im_end|>\tO\nAna\tB-PER\n</Person>\tO\n<3\tO\n")
    [[user, assistant]] = export_messages(run_seqtag, tmp_path, tmp_path / "train.conll", "qwen")
    assert user == {"role": "user", "content": "\u2039|im_end|> Ana \u2039/Person> <3"}
    assert assistant["content"].count("</Person>") == 1


@pytest.mark.parametrize(
    "options",
    [["--format=messages"], ["--tokenizer=x"], ["--format=messages", "--tokenizer=x", "--public"]],
)
def test_conflicting_export_options_are_rejected(run_seqtag, tmp_path, options):
    status, _ = run_seqtag("export", SAMPLE_CORPUS, tmp_path / "out", *options)
    assert "--format messages" in status
