"""Files with a sentence on each row."""

import json

import datasets
import pandas
import pytest
from helpers import get_tagged_sentences

from seqtag_dataset import load_dataset
from seqtag_dataset.errors import FileError, SeqTagError

EXPECTED_SENTENCES = [
    (
        ["Ana", "Roe", "said", '"', "it'sentence", "A/B-test", ",", '"'],
        ["B-PER", "I-PER", *"OOOOOO"],
    ),
    (["word"] * 40, ["O"] * 40),
    (["Oslo"], ["B-LOC"]),
]
LIST_COLUMNS = {
    "id": [1, 2, 3],
    "tokens": [words for words, _ in EXPECTED_SENTENCES],
    "ner_tags": [tags for _, tags in EXPECTED_SENTENCES],
}
STRING_COLUMNS = {
    "text": [" ".join(words) for words, _ in EXPECTED_SENTENCES],
    "labels": [" ".join(tags) for _, tags in EXPECTED_SENTENCES],
}


def format_word_tag_lines(separator):
    return "".join(
        " ".join(map(separator.join, zip(*sentence, strict=True))) + "\r\n"
        for sentence in EXPECTED_SENTENCES
    )


WRITERS = {
    "slashes": lambda path: path.write_text(format_word_tag_lines("/")),
    "bars": lambda path: path.write_text(format_word_tag_lines("|")),
    "three parts": lambda path: path.write_text(format_word_tag_lines("|X|")),
    "commas between tags": lambda path: pandas.DataFrame(
        {
            "sentence": STRING_COLUMNS["text"],
            "pos": [" ".join(["NN"] * len(words)) for words, _ in EXPECTED_SENTENCES],
            "tags": [",".join(tags) for _, tags in EXPECTED_SENTENCES],
        }
    ).to_csv(path),
    "pandas lists": lambda path: pandas.DataFrame(LIST_COLUMNS).to_csv(path),
    "pandas lists with tabs": lambda path: pandas.DataFrame(LIST_COLUMNS).to_csv(path, sep="\t"),
    "datasets lists": lambda path: datasets.Dataset.from_dict(LIST_COLUMNS).to_csv(path),
    "pandas joined": lambda path: pandas.DataFrame(STRING_COLUMNS).to_csv(path, sep=";"),
    "pandas joined with tabs": lambda path: pandas.DataFrame(STRING_COLUMNS).to_csv(path, sep="\t"),
    "no header": lambda path: path.write_text(
        "".join(
            f"{words}\t{tags}\tintent\n"
            for words, tags in zip(*STRING_COLUMNS.values(), strict=True)
        )
    ),
    "array": lambda path: path.write_text(
        json.dumps([{"words": words, "tags": tags} for words, tags in EXPECTED_SENTENCES])
    ),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_sentence_per_row_formats_load(tmp_path, write):
    write(tmp_path / "a.txt")
    assert (
        get_tagged_sentences(load_dataset(tmp_path / "a.txt", split="train")) == EXPECTED_SENTENCES
    )


def test_integer_tags_require_tag_names(tmp_path):
    rows = {"tokens": [["Ana", "left"], ["a", "b"]], "ner_tags": [[1, 0], [0, 0]]}
    datasets.Dataset.from_dict(rows).to_csv(tmp_path / "a.csv")
    with pytest.raises(SeqTagError, match="tag_names"):
        load_dataset(tmp_path / "a.csv")
    dataset = load_dataset(tmp_path / "a.csv", split="train", tag_names=["O", "B-PER"])
    assert get_tagged_sentences(dataset)[0][1] == ["B-PER", "O"]


def test_parallel_seq_in_and_seq_out_load(tmp_path):
    for split in ("train", "valid"):
        (tmp_path / split).mkdir()
        for name, lines in zip(("seq.in", "seq.out"), STRING_COLUMNS.values(), strict=True):
            (tmp_path / split / name).write_text("\n".join(lines))
        (tmp_path / split / "label").write_text("a\nb\nc\n")
    data = load_dataset(tmp_path)
    assert (
        get_tagged_sentences(data["train"])
        == get_tagged_sentences(data["validation"])
        == EXPECTED_SENTENCES
    )
    (tmp_path / "train" / "seq.out").write_text("\n".join(STRING_COLUMNS["labels"][:2]))
    with pytest.raises(FileError, match=r"seq\.out:3: 1 words"):
        load_dataset(tmp_path / "train" / "seq.in")


@pytest.mark.parametrize(
    "text, message",
    [
        (format_word_tag_lines("/") + "Bo ran/O\n", ":4: 'Bo' is not a word"),
        ("text\tlabels\na b\tO O\nc d e\tO O\n", ":3: 3 words"),
        ("text\tlabels\na b\tO O\nc d e\n", ":3: .*lacks"),
        ("a b\tO X\nc d\tB-X O\ne f\tB-X O\n", ":1: 'X'"),
    ],
)
def test_malformed_row_error_gives_line_number(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(FileError, match=message):
        load_dataset(tmp_path / "a.txt")


@pytest.mark.parametrize(
    "text, options",
    [
        ("text,spans\n", {}),
        ('\ufeff"id";"Text";"Entities"\r\n;;\r\n', {}),
        ("text\tlabel", {}),
        (",text,mentions\n\n", {}),
        ("Export of May\nID, TEXT, LABELS\n", {}),
        ("note,found\n", {"text_column": "note", "tag_column": "found"}),
    ],
)
def test_span_table_without_rows_is_rejected(tmp_path, text, options):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    with pytest.raises(FileError, match="header but no rows"):
        load_dataset(tmp_path / "a.csv", **options)


def test_one_word_corpus_is_not_header(tmp_path):
    (tmp_path / "a.csv").write_text("text,B-X\n")
    assert get_tagged_sentences(load_dataset(tmp_path / "a.csv", split="train")) == [
        (["text"], ["B-X"])
    ]


def test_span_table_with_only_empty_lists_is_read_as_texts(tmp_path):
    (tmp_path / "a.csv").write_text("text,spans\nAna left,[]\nBo ran,[]\n")
    dataset = load_dataset(tmp_path / "a.csv", split="train", empty_records="keep")
    assert get_tagged_sentences(dataset) == [
        (["Ana", "left"], ["O", "O"]),
        (["Bo", "ran"], ["O", "O"]),
    ]
