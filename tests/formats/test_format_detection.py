"""Format detection on a file's first lines stays valid for the rest, or raises an error."""

import json

import pytest
from helpers import get_tagged_sentences

from seqtag_dataset import load_dataset, write_conll
from seqtag_dataset.errors import FileError

BEYOND_HEAD_COUNT = 1100
CONLLU_ROW_TEMPLATE = "{}\t{}\t_\t{}\t_\t_\t0\tdep\t_\t{}\n"


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="file.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_text


def read_sentences(path, **options):
    return get_tagged_sentences(load_dataset(path, split="train", streaming=True, **options))


LAST_SENTENCE_CASES = {
    "binary feature column with blank lines": (
        "1\tAna\tB-PER\n0\tran\tO\n0\toff\tO\n\n1\tNew\tB-LOC\n1\tYork\tI-LOC\n0\tslept\tO\n",
        ("New York slept", "B-LOC I-LOC O"),
    ),
    "a counter that first restarts late": (
        "1\ta\tO\n2\tb\tB-X\n\n" * BEYOND_HEAD_COUNT + "1\tc\tO\n2\td\tO\n1\te\tB-X\n2\tf\tI-X\n",
        ("e f", "B-X I-X"),
    ),
    "first multiword entity beyond the head, suffix tags": (
        "a\tO\nb\tPER_S\n\n" * BEYOND_HEAD_COUNT + "c\tPER_B\nd\tPER_E\n",
        ("c d", "B-PER I-PER"),
    ),
    "first multiword entity beyond the head, untyped tags": (
        "a\tO\nb\tS\n\n" * BEYOND_HEAD_COUNT + "c\tB\nd\tE\n",
        ("c d", "B-Entity I-Entity"),
    ),
    "ranges in a later column": (
        "# global.columns = FORM ID UPOS\ndu\t1-2\tX\nde\t1\tADP\nle\t2\tDET\n",
        ("de le", "B-ADP B-DET"),
    ),
    "a part of speech spelled O": (
        "I\tO\nlike\tVBP\ndog\tNN\nfood\tNN\n",
        ("I like dog food", "B-O B-VBP B-NN B-NN"),
    ),
    "POS tag O in a column named pos": (
        "word\tpos\nI\tO\ndog\tSb\nfood\tSb\n",
        ("I dog food", "B-O B-Sb B-Sb"),
    ),
    "a comment as wide as a row": (
        "a DT B-NP B-X\n\n# text = O\nO UH O O\n",
        ("O", "O"),
    ),
    "every cell of one column quoted": (
        'word\ttag\n"a"\tO\n"b""c"\tB-X\n',
        ('a b"c', "O B-X"),
    ),
    "all text quoted": ('"a"\t"O"\n5\t"B-X"\n', ("a 5", "O B-X")),
    "literal quotes, some around commas": (
        'a\tO\n"b"\tO\n"1,2"\tB-X\n',
        ('a "b" "1,2"', "O O B-X"),
    ),
    "concatenated JSON Lines with BOMs": (
        '\ufeff{"tokens": ["a"], "tags": ["B-X"]}\n\ufeff{"tokens": ["b"], "tags": ["O"]}\n',
        ("b", "O"),
    ),
}


@pytest.mark.parametrize("text, expected", LAST_SENTENCE_CASES.values(), ids=LAST_SENTENCE_CASES)
def test_last_sentence_is_parsed_exactly(write_file, text, expected):
    assert read_sentences(write_file(text))[-1] == (expected[0].split(), expected[1].split())


ERROR_CASES = {
    "late entities in MISC": (
        (CONLLU_ROW_TEMPLATE.format(1, "a", "X", "_") + "\n") * BEYOND_HEAD_COUNT
        + CONLLU_ROW_TEMPLATE.format(1, "b", "X", "NE=U-PER"),
        f":{2 * BEYOND_HEAD_COUNT + 1}: .*tag_column='NE'",
    ),
    "a counter that stops counting": (
        "1\ta\tO\n2\tb\tB-X\n" * BEYOND_HEAD_COUNT + "1\tc\tB-X\n0\td\tI-X\n",
        f":{2 * BEYOND_HEAD_COUNT + 2}: the word number 0 follows 1",
    ),
    "unnamed numbers that start again": (
        "".join(f"{n % 30}\tAna\tB-X\n{n % 30}\tran\tO\n" for n in range(60)),
        ":1: column 0 may number the sentences",
    ),
    "a late list of tags": (
        '{"tokens": ["a"], "pos": ["DT"]}\n' * BEYOND_HEAD_COUNT
        + '{"tokens": ["b"], "pos": ["NN"], "ner_tags": ["B-X"]}\n',
        f":{BEYOND_HEAD_COUNT + 1}: the lines above have no 'ner_tags'",
    ),
    "a late word without a language": (
        "en:a\tO\nen:b\tB-X\n\n" * BEYOND_HEAD_COUNT + "c\tO\n",
        f":{3 * BEYOND_HEAD_COUNT + 1}: 'c' lacks the language",
    ),
    "an untagged hashtag that opens a sentence": ("a\tB-X\n\n#Oslo\nis\tO\n", ":3: "),
    "a bare # inside a sentence": ("Room O\n#\n5 B-X\n", ":2: "),
    "a # with a misspelled tag inside a sentence": ("Room O\n# BX\n5 B-X\nb B-X\n", ":2: 'BX'"),
    "a # with a misspelled tag first": ("a B-LOC\n\n# LOC\n5 O\n", ":3: .*may be a comment"),
    "a # that is a column short": ("a DT B-X\n# SYM\nb NN O\n", ":2: "),
    "a word piece with a misspelled tag": ("a B-X\n\n##ing BX\nb B-X\n", ":3: 'BX'"),
}


@pytest.mark.parametrize("text, message", ERROR_CASES.values(), ids=ERROR_CASES)
def test_row_contradicting_detection_reports_line_number(write_file, text, message):
    with pytest.raises(FileError, match=message):
        read_sentences(write_file(text))


@pytest.mark.parametrize(
    "words", [["en:a", "en:b"], ["a", "\ufeffb"], ["a", '"b"'], ['"a"', '"b"'], ["a", '"1,2"']]
)
def test_ambiguous_words_round_trip(tmp_path, words):
    write_conll([{"tokens": words, "ner_tags": ["B-X", "O"]}], tmp_path / "a.conll")
    assert read_sentences(tmp_path / "a.conll") == [(words, ["B-X", "O"])]


@pytest.mark.parametrize(
    "text",
    [
        "Ana B-PER 0\nran O 1\n",
        "Ana 0 B-PER\nran 1 O\n",
        "Ana B-PER LABEL_0\nran O LABEL_1\n",
        "Ana B-PER person\nran O person\n",
        '{"tokens": ["Ana", "ran"], "ner_tags": ["B-PER", "O"], "output": [0, 1]}\n',
    ],
)
def test_score_requires_predicted_column_when_ambiguous(run_seqtag, write_file, text):
    gold_path = write_file("Ana B-PER\nran O\n", "gold.txt")
    assert "pass --predicted-column" in str(run_seqtag("score", gold_path, write_file(text))[0])


@pytest.mark.parametrize("text", ["Ana NNP O 0.9\nran VBD O 0.8\n", "1 Ana O\n2 ran O\n"])
def test_score_ignores_non_prediction_columns(run_seqtag, write_file, text):
    assert (
        run_seqtag("score", write_file("Ana B-PER\nran O\n", "gold.txt"), write_file(text))[0] == 0
    )


def test_check_reports_skipped_lines_and_files(run_seqtag, write_file, tmp_path):
    write_file("Batch 2,\n# mine\nword,tag\nAna,B-PER\n\nword,tag\nran,O\n", "train.csv")
    rows = [("1-2", "du", "_", "_"), (1, "de", "ADP", "NE=O"), (2, "le", "DET", "NE=O")]
    conllu_path = write_file(
        "# text = du\n" + "".join(CONLLU_ROW_TEMPLATE.format(*row) for row in rows), "dev.conllu"
    )
    write_file("About.", "README.md")
    report = json.loads(run_seqtag("check", tmp_path, "--json")[1])
    assert report["files"][0]["skipped"] == {"title": 1, "comment": 1, "header": 2}
    assert [file["file"] for file in report["passed_over"]] == [str(tmp_path / "README.md")]
    output = run_seqtag("check", tmp_path)[1]
    assert "Skipped in train.csv: 1 title, 1 comment, 2 headers" in output
    assert "Skipped README.md: " in output
    output = run_seqtag("check", conllu_path, "--tag-column", "UPOS")[1]
    assert "Skipped in dev.conllu: 1 comment, 1 range" in output


@pytest.mark.parametrize(
    "rare_type, is_suspect",
    [("GPE", False), ("ERA", False), ("PRE", True), ("PERS", True), ("PR", True), ("PAR", True)],
)
def test_check_flags_rare_types_within_one_edit(run_seqtag, write_file, rare_type, is_suspect):
    output = run_seqtag("check", write_file("a B-PER\n" * 3 + f"b B-{rare_type}\n"))[1]
    assert ("misspelling" in output) == is_suspect


def test_check_does_not_flag_similar_pos_tags(run_seqtag, write_file):
    text = "in B-ADP\n" * 30 + "soon B-ADV\n" * 8 + "of B-APD\n"
    [line] = [
        line
        for line in run_seqtag("check", write_file(text))[1].split("\n")
        if "misspelling" in line
    ]
    assert "APD" in line


def test_check_uses_singular_counts_and_cli_flags(run_seqtag, write_file):
    output = run_seqtag("check", write_file("a B-PER\nb PER\nc B-PER\n"))[1]
    assert "1 error, 0 warnings" in output
    assert "--tag-column" in output and "tag_column" not in output


@pytest.mark.parametrize("header, cell_template", [("pmid", "{d}"), ("token_id", "{n}")])
def test_blank_line_ends_sentence_when_next_document_repeats_id(tmp_path, header, cell_template):
    sentences = [
        [
            f"{cell_template.format(d=document_id, n=word_number)}\t0\tw\tB-X\n"
            for word_number in (1, 2, 3)
        ]
        for document_id in (7, 8, 9)
    ]
    (tmp_path / "a.tsv").write_text(
        f"{header}\tsent_id\tword\ttag\n" + "\n".join(map("".join, sentences))
    )
    assert len(load_dataset(tmp_path / "a.tsv", split="train")) == 3


def test_unnamed_restarting_sentence_ids_raise(tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"{index % 10}\tw\tB-X\n" * 4 for index in range(300)))
    with pytest.raises(FileError, match="sentence_id"):
        load_dataset(tmp_path / "a.tsv")
