import json

import pytest
from helpers import (
    CORPORA_DIRECTORY,
    FIXTURES_DIRECTORY,
    SAMPLE_CORPUS,
    read_jsonl,
    requires_corpora,
    run_python,
)
from tiny_models import create_model_and_transform

from seqtag_dataset import Tagger, load_dataset

TAGGER = FIXTURES_DIRECTORY / "tagger-format-1"


@pytest.mark.downloads
def test_check_describes_valid_corpus(run_seqtag):
    status, output = run_seqtag(
        "check", SAMPLE_CORPUS, "--json", "--tokenizer", "google/flan-t5-small"
    )
    report = json.loads(output)
    assert (status, report["findings"]) == (0, [])
    assert [
        (entry["split"], entry["tag_column"], entry["scheme"]) for entry in report["files"]
    ] == [(split, 1, "IOB2") for split in ("train", "validation", "test")]
    assert report["splits"]["test"]["sentences"] == 20 and sum(report["lengths"].values()) == 170
    tokens = report["tokenizer"]
    assert (tokens["spacing"], tokens["needs_tag_tokens"], tokens["round_trip_failures"]) == (
        "together",
        True,
        0,
    )
    assert tokens["example"]["labels"][:2] == ["<Person>", "▁Ana"]
    assert (
        "gold round trip: exact"
        in run_seqtag("check", SAMPLE_CORPUS, "--tokenizer", "google-bert/bert-base-cased")[1]
    )


def test_check_reports_findings_with_line_numbers(run_seqtag, tmp_path):
    train = "Ana B-PERSON\n\n" * 4 + "a O\nb I-PERSON\n\nc B-PERSNO\nd B-null\nbroken\nx y O\n"
    (tmp_path / "train.txt").write_text(train)
    (tmp_path / "test.txt").write_text("Ana B-PERSON\n\nOslo B-LOC\n")
    (tmp_path / "dev.txt").write_text("word O\n" * 600)
    status, output = run_seqtag("check", tmp_path, "--json")
    actual_findings = [
        (entry["kind"], entry["message"].removeprefix(f"{tmp_path}/").split(": ")[0])
        for entry in json.loads(output)["findings"]
    ]
    assert status == 1
    assert sorted(actual_findings) == [
        ("leak", "test.txt:1"),
        ("malformed", "train.txt:14"),
        ("malformed", "train.txt:15"),
        ("no-breaks", "dev.txt"),
        ("no-entities", "dev.txt"),
        ("repaired", "train.txt:10"),
        ("suspect-type", "train.txt:12"),
        ("suspect-type", "train.txt:13"),
        ("unseen-type", "test.txt:3"),
    ]


@pytest.mark.parametrize(
    "name, scheme",
    [
        ("scheme_bioes.tsv", "IOBES"),
        ("scheme_bmeo.txt", "BMEO"),
        ("scheme_iob1_adjacent.txt", "IOB1"),
        ("tags_without_prefix.tsv", "IO"),
    ],
)
def test_check_detects_scheme(run_seqtag, name, scheme):
    report = json.loads(run_seqtag("check", FIXTURES_DIRECTORY / "cases" / name, "--json")[1])
    assert (report["files"][0]["scheme"], report["findings"]) == (scheme, [])


def test_check_escapes_markup_and_control_characters(run_seqtag, tmp_path):
    (tmp_path / "a.txt").write_text(
        "[bold]x[/]\tB-[red]\n\x1b[2J\x9b\tO\n:smile:\tO\n", encoding="utf-8"
    )
    status, output = run_seqtag("check", tmp_path / "a.txt")
    assert (
        status == 0
        and "[[bold]x[/] [red]] \\x1b[2J\\x9b :smile:" in output
        and "\x1b" not in output
    )


@requires_corpora
@pytest.mark.filterwarnings("ignore:.*words differ")
@pytest.mark.parametrize(
    "name, f1", [("uh_ritual", 41.86), ("spinningbytes.txt", 40.78), ("arcada", 39.98)]
)
def test_wnut_submissions_match_published_scores(run_seqtag, name, f1):
    files = (
        CORPORA_DIRECTORY / "wnut17" / "emerging.test.annotated",
        CORPORA_DIRECTORY / "wnut17" / "submissions" / name,
    )
    assert round(100 * json.loads(run_seqtag("score", *files, "--json")[1])["f1"], 2) == f1


def test_score_reports_word_mismatches(run_seqtag, tmp_path):
    gold, predicted = tmp_path / "gold", tmp_path / "other"
    gold.write_text("a O\n\nAna B-PER\nleft O\n")
    predicted.write_text("a O\n\nAna S-PER\nwent O\n")
    with pytest.warns(UserWarning, match=r"other:4: expected 'left' \(.*gold:4\), found 'went'"):
        assert "100.00" in run_seqtag("score", gold, predicted)[1]
    for text, message in (
        ("a O\n\nAna B-PER\n", "1 words instead of 2"),
        ("a O\n", "ends before"),
        ("x O\n\ny O\nz O\n", "not the same text"),
    ):
        predicted.write_text(text)
        assert message in run_seqtag("score", gold, predicted)[0]


def test_commands_import_only_the_libraries_that_they_need(tmp_path):
    exit_hook = "import sys, atexit; atexit.register(lambda: print(sorted({'torch', 'transformers', 'datasets', 'peft'} & set(sys.modules))))"
    command = f"{exit_hook}; from seqtag_dataset.cli.app import main; main()"
    for arguments in (
        ["--help"],
        ["score", SAMPLE_CORPUS / "test.conll", SAMPLE_CORPUS / "test.conll"],
        ["check", SAMPLE_CORPUS],
    ):
        assert run_python("-c", command, *arguments).endswith("[]\n")
    (tmp_path / "text.txt").write_text("Ana left Oslo.\n")
    output = run_python(
        "-c", command, "tag", FIXTURES_DIRECTORY / "tagger-format-1", tmp_path / "text.txt"
    )
    assert "Oslo" in output and output.endswith("['torch', 'transformers']\n")


@pytest.mark.parametrize(
    "text",
    [
        "Ana\nRoe\nmoved\nto\nOslo\n.\n",
        "Ana O O\nRoe B-X O\nmoved O B-Y\nto O O\nOslo O O\n. O O\n",
        "1\tAna\tX\n2\tRoe\tX\n3\tmoved\tV\n4\tto\tP\n5\tOslo\tX\n6\t.\t.\n",
        "Ana NNP\nRoe NNP\nmoved VBD\nto TO\nOslo NNP\n. .\n",
        "word,tag\nAna,O\nRoe,O\nmoved,O\nto,O\nOslo,O\n.,O\n",
        '{"tokens": ["Ana", "Roe", "moved", "to", "Oslo", "."]}\n',
        "Ana Roe moved to Oslo.\n",
    ],
)
def test_tag_accepts_columns_and_raw_text(run_seqtag, tmp_path, text):
    (tmp_path / "input").write_text(text)
    words = ["Ana", "Roe", "moved", "to", "Oslo", "."]
    [tags] = Tagger.from_pretrained(TAGGER).tag([words])
    lines = "".join(f"{word}\t{tag}\n" for word, tag in zip(words, tags, strict=True))
    assert run_seqtag("tag", TAGGER, tmp_path / "input") == (0, lines + "\n")


@pytest.mark.parametrize(
    "text",
    [
        "He took the I-95 north",
        "Meet Jackie O",
        "#Oslo is great",
        "Ana likes U-Bahn trains\nBob lives in Oslo",
        "I ran home .\nI left too .",
    ],
)
def test_tag_keeps_every_word_of_raw_text(run_seqtag, tmp_path, text):
    (tmp_path / "input").write_text(text)
    assert run_seqtag("tag", TAGGER, tmp_path / "input", "-o", tmp_path / "out.gz")[0] == 0
    assert list(load_dataset(tmp_path / "out.gz")["train"]["tokens"]) == [
        s.split() for s in text.split("\n")
    ]


def test_score_requires_predicted_column_for_combined_file(run_seqtag, tmp_path):
    (tmp_path / "both").write_text("Ana B-PER O\nleft O O\n")
    files = [tmp_path / "both"] * 2
    assert "--predicted-column" in run_seqtag("score", *files)[0]
    assert json.loads(run_seqtag("score", *files, "--predicted-column", 2, "--json")[1])["f1"] == 0


def test_tag_writes_json_lines_and_colour(run_seqtag, tmp_path):
    (tmp_path / "in.txt").write_text("\nAna Roe moved to Oslo in the spring.\n")
    assert run_seqtag("tag", TAGGER, tmp_path / "in.txt", "-o", tmp_path / "out.jsonl") == (0, "")
    [record] = read_jsonl(tmp_path / "out.jsonl")
    assert (record["line"], record["offsets"][4], record["ner_tags"][4]) == (2, [17, 21], "B-LOC")
    assert load_dataset(tmp_path / "out.jsonl")["train"][0]["tokens"] == record["tokens"]
    assert run_seqtag("tag", TAGGER, tmp_path / "in.txt", "--format", "colour")[1].startswith(
        "[Ana Roe PER] moved"
    )


@pytest.mark.parametrize(
    "kind, family, options",
    [("t5", "made-wordpiece", []), ("llama", "qwen", ["--lora"]), ("bert", "made-wordpiece", [])],
)
def test_train_resume_tag_and_score(run_seqtag, sample, tmp_path, kind, family, options):
    model, transform = create_model_and_transform(kind, family, sample)
    model.save_pretrained(tmp_path / "base")
    transform.tokenizer.save_pretrained(tmp_path / "base")
    output_directory = tmp_path / "out"
    command = [
        "train",
        SAMPLE_CORPUS,
        "--model",
        tmp_path / "base",
        "--output-dir",
        output_directory,
        *options,
    ]
    status, output = run_seqtag(
        *command, "--num_train_epochs", 1, "--learning-rate=0.01", "--keep-checkpoints"
    )
    assert status == 0 and "micro average" in output
    assert "--resume" in run_seqtag(*command)[0]
    assert "other types" in run_seqtag(*command, "--resume", "--prompt", "New:")[0]
    status, output = run_seqtag(
        *command, "--resume", "--num_train_epochs", 2, "--json", "--bf16", "false"
    )
    history = json.loads((output_directory / "checkpoint-18" / "trainer_state.json").read_text())[
        "log_history"
    ]
    assert [entry["epoch"] for entry in history if "eval_f1" in entry] == [1, 2]
    run_seqtag(
        "tag",
        output_directory,
        SAMPLE_CORPUS / "test.conll",
        "-o",
        tmp_path / "predicted",
        "--dtype",
        "float32",
    )
    score_output = run_seqtag(
        "score", SAMPLE_CORPUS / "test.conll", tmp_path / "predicted", "--json"
    )[1]
    assert json.loads(score_output).items() >= json.loads(output)["test"].items()


def test_data_files_select_splits(run_seqtag, tmp_path):
    for name in ("a", "b", "c", "notes"):
        (tmp_path / f"{name}.txt").write_text(f"{name}\tB-PER\nleft\tO\n")
    assert "data_files" in run_seqtag("check", tmp_path)[0]
    data_files_arguments = ["--data_files", "a.txt, b.txt, dev=c*"]
    splits = json.loads(run_seqtag("check", tmp_path, *data_files_arguments, "--json")[1])["splits"]
    assert {name: split["sentences"] for name, split in splits.items()} == {
        "train": 2,
        "validation": 1,
    }
    assert run_seqtag("export", tmp_path, tmp_path / "out", *data_files_arguments)[0] == 0
    assert load_dataset(tmp_path / "out")["validation"][0]["tokens"] == ["c", "left"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["check", SAMPLE_CORPUS, "--data-files", "train="], "must name files"),
        (["check", "missing.txt"], "missing.txt: no such file"),
        (
            [
                "train",
                SAMPLE_CORPUS,
                "--model",
                TAGGER,
                "--output-dir",
                "out",
                "--metric_for_best_model",
                "x",
            ],
            "macro_f1",
        ),
        (["export", SAMPLE_CORPUS, "out", "--spacing", "wide"], "--spacing wide"),
        (["export", SAMPLE_CORPUS, "out", "--label-map", "PER"], "must be pairs"),
        (["tag", "./missing", SAMPLE_CORPUS / "test.conll"], "no such directory"),
        (["tag", TAGGER, SAMPLE_CORPUS / "test.conll", "--device", "abacus"], "--device abacus"),
        (["tag", TAGGER, SAMPLE_CORPUS / "test.conll", "--types", "DRUG"], "--types DRUG"),
        (["train", SAMPLE_CORPUS, "--model", "./missing", "--output-dir", "out"], "missing"),
        (
            ["train", SAMPLE_CORPUS, "--model", TAGGER, "--output-dir", "out", "--speed", "9"],
            "--speed",
        ),
    ],
)
def test_user_errors_print_one_message(run_seqtag, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, output = run_seqtag(*arguments)
    assert status.startswith("error: ") and message in status and output == ""
    assert list(tmp_path.iterdir()) == []


def test_tag_rejects_model_without_tokenizer(run_seqtag, sample, tmp_path):
    create_model_and_transform("bert", "made-wordpiece", sample)[0].save_pretrained(tmp_path)
    assert "no tokenizer files" in run_seqtag("tag", tmp_path, SAMPLE_CORPUS / "test.conll")[0]
