"""Input detection and output files of the commands."""

import csv
import gzip
import json
import os
import subprocess
import sys

import datasets
import pytest
from helpers import FIXTURES_DIRECTORY, SAMPLE_CORPUS, get_tagged_sentences
from tiny_models import create_model_and_transform

from seqtag_dataset import SeqTagError, load_dataset, write_conll

TAGGER = FIXTURES_DIRECTORY / "tagger-format-1"
ROWS = [{"tokens": ["Ana"], "ner_tags": ["B-PER"]}]


def get_tagged_words(run_seqtag, path, *options):
    status, output = run_seqtag("tag", TAGGER, path, "--format", "jsonl", *options)
    assert status == 0
    return [word for line in output.splitlines() for word in json.loads(line)["tokens"]]


@pytest.mark.parametrize(
    "text",
    [
        "flights to NYC\nhotels in LA\n",
        "Yesterday, E-Trade hired Ana Roe in Oslo.\n",
        "Near Boston, I-95 was closed by Ana Roe.\nToday, I-90 is shut too.\n",
        "# Ana Roe went to Oslo\nBergen\nParis\n",
        "Ana\tI went to Oslo.\n",
        "Ana\tI went to Oslo.\nBob\tI stayed home.\n",
        "我在北京\n他在上海\n",
        "我在北京,他在上海\n你好,世界\n",
        "สมชายเดินทางไปกรุงเทพ\nเขากลับบ้านเมื่อวานนี้\n",
        "Oslo,Norway\nParis,France\n",
        "Hello\nThanks\nsee you\n",
        "id,text\n1,Ana went home\n2,Bob stayed in\n",
    ],
)
def test_format_detection_preserves_all_text(run_seqtag, tmp_path, text):
    (tmp_path / "input").write_text(text, encoding="utf-8")
    assert "".join(get_tagged_words(run_seqtag, tmp_path / "input")) == "".join(text.split())


def test_chinese_text_is_split_into_words(run_seqtag, tmp_path):
    (tmp_path / "input").write_text("我在北京\n他在上海\n", encoding="utf-8")
    assert get_tagged_words(run_seqtag, tmp_path / "input") == list("我在北京他在上海")


@pytest.mark.parametrize(
    "text",
    [
        "Ana B\nRoe I\nran O\n",
        "Ana _\nRoe _\n\nran _\n",
        "Ana NE\nRoe NE\nran VVFIN\n",
        "Ana PER\nRoe PER\nran 0\n",
        "word;pos\nAna;n\nRoe;n\nran;v\n",
    ],
)
def test_tag_columns_are_not_read_as_words(run_seqtag, tmp_path, text):
    (tmp_path / "input").write_text(text)
    assert get_tagged_words(run_seqtag, tmp_path / "input") == ["Ana", "Roe", "ran"]


@pytest.mark.parametrize(
    "text", ["Ana\tOslo\nBob\tParis\n", "Baltimore MD\nGary IN\n", "1\tAna\tOslo\n2\tBo\tBergen\n"]
)
def test_ambiguous_table_requires_input_format(run_seqtag, tmp_path, text):
    (tmp_path / "input").write_text(text)
    assert "--input-format" in run_seqtag("tag", TAGGER, tmp_path / "input")[0]
    assert (
        get_tagged_words(run_seqtag, tmp_path / "input", "--input-format", "text") == text.split()
    )


@pytest.mark.parametrize("input_argument", ["-", ".", "*.conll", "test.conll"])
def test_tag_refuses_to_overwrite_input(run_seqtag, tmp_path, monkeypatch, input_argument):
    monkeypatch.chdir(tmp_path)
    gold = tmp_path / "test.conll"
    gold.write_text("Ana\tB-X\nran\tO\n")
    with gold.open() as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        assert "is also the input" in run_seqtag("tag", TAGGER, input_argument, "-o", gold)[0]
    assert gold.read_text() == "Ana\tB-X\nran\tO\n"


def test_output_extension_selects_format(run_seqtag, tmp_path):
    words = ["Ana", "=1+1", "@bo", "a,b", '"', "-", "-5"]
    (tmp_path / "in.jsonl").write_text((json.dumps({"tokens": words}) + "\n") * 2)
    for name in ("x.conll", "x.jsonl.gz", "x.csv"):
        assert run_seqtag("tag", TAGGER, tmp_path / "in.jsonl", "-o", tmp_path / name)[0] == 0
        expected = get_tagged_sentences(load_dataset(tmp_path / "x.conll", split="train"))
        assert get_tagged_sentences(load_dataset(tmp_path / name, split="train")) == expected
    with gzip.open(tmp_path / "x.jsonl.gz") as lines:
        assert [json.loads(line)["tokens"] for line in lines] == [words] * 2
    with (tmp_path / "x.csv").open() as lines:
        cells = [row["word"] for row in csv.DictReader(lines)]
    assert cells == ["Ana", " =1+1", " @bo", "a,b", '"', "-", "-5"] * 2
    assert (
        "cannot be written" in run_seqtag("tag", TAGGER, tmp_path / "in.jsonl", "-o", "x.xlsx")[0]
    )


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="descriptors have no names here")
def test_write_conll_appends_to_descriptor_and_keeps_file_mode(tmp_path):
    (tmp_path / "all").write_text("earlier\n")
    with (tmp_path / "all").open("a") as redirected:
        write_conll(ROWS, f"/dev/fd/{redirected.fileno()}")
    assert (tmp_path / "all").read_text() == "earlier\nAna\tB-PER\n\n"
    (tmp_path / "all").chmod(0o600)
    write_conll(ROWS, tmp_path / "all")
    assert (tmp_path / "all").stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no device that is always full")
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_stdout_write_error_prints_one_message(options):
    with open("/dev/full", "w") as full_device:
        command = [sys.executable, "-m", "seqtag_dataset", "check", SAMPLE_CORPUS, *options]
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (
        1,
        "error: [Errno 28] No space left on device\n",
    )


def test_version_flag_prints_version(run_seqtag):
    status, output = run_seqtag("--version")
    assert status == 0 and output.startswith("seqtag 0.")


def test_write_conll_rejects_negative_tag_ids(tmp_path):
    tags = datasets.Sequence(datasets.ClassLabel(names=["O", "B-PER"]))
    unlabeled = datasets.Dataset.from_dict({"tokens": [["Ana"]], "ner_tags": [[-1]]})
    with pytest.raises(SeqTagError, match="row 0 has the tag id -1"):
        write_conll(unlabeled.cast_column("ner_tags", tags), tmp_path / "out")


def test_write_conll_detects_one_scheme_for_all_rows(tmp_path):
    rows = [{"tokens": list("abc")[: len(t)], "ner_tags": t} for t in (["X", "X", "O"], ["X", "X"])]
    write_conll(rows, tmp_path / "out")
    assert (tmp_path / "out").read_text().endswith("\n\na\tB-X\nb\tI-X\n\n")


def test_score_reports_disjoint_types(run_seqtag, tmp_path):
    files = tmp_path / "gold", tmp_path / "predicted"
    files[0].write_text("Ana B-PER\nran O\n")
    files[1].write_text("Ana B-person\nran O\n")
    assert "no type is shared" in run_seqtag("score", *files)[0]
    with pytest.warns(UserWarning, match=r"--label-map has no effect on \['org'\]"):
        assert "100.00" in run_seqtag("score", *files, "--label-map", "person=PER,org=ORG")[1]
    files[1].write_text("Ana B-LOC\nran O\n")
    with pytest.warns(UserWarning, match="no type is shared"):
        assert json.loads(run_seqtag("score", *files, "--json")[1])["errors"]["type"] == 1
    files[1].write_text("Ana LABEL_1\nran LABEL_0\n")
    assert "--label-map" in run_seqtag("score", *files)[0]
    assert "100.00" in run_seqtag("score", *files, "--label-map", "LABEL_0=O,LABEL_1=B-PER")[1]


def test_score_requires_predicted_column_if_ambiguous(run_seqtag, tmp_path):
    (tmp_path / "gold").write_text("Ana B-PER\nran O\n")
    (tmp_path / "predicted").write_text("Ana B-PER 0\nran O 1\n")
    assert "--predicted-column" in run_seqtag("score", tmp_path / "gold", tmp_path / "predicted")[0]


def test_base_model_accepts_types_prompt_and_examples(run_seqtag, sample, tmp_path):
    model, transform = create_model_and_transform(
        "llama", "qwen", sample, adds_tag_tokens=False, initializer_range=0.4
    )
    model.save_pretrained(tmp_path)
    transform.tokenizer.save_pretrained(tmp_path)
    status, output = run_seqtag(
        "tag", tmp_path, SAMPLE_CORPUS / "dev.conll", "--types", "X", "--prompt", "X:"
    )
    assert status == 0 and "\tB-X\n" in output
    (tmp_path / "few.conll").write_text("Ana\tB-Y\nran\tO\n")
    status, output = run_seqtag(
        "tag", tmp_path, SAMPLE_CORPUS / "dev.conll", "--examples", tmp_path / "few.conll"
    )
    assert status == 0 and "\tB-Y\n" in output


def test_export_keeps_directory_mode(run_seqtag, tmp_path):
    (tmp_path / "out").mkdir(0o700)
    assert run_seqtag("export", SAMPLE_CORPUS, tmp_path / "out")[0] == 0
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700
