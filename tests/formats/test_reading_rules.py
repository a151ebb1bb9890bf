"""CoNLL dialects beyond the fixture files, and property tests of the reader and writer."""

import json
import random
import tracemalloc

import pytest
from helpers import (
    FIXTURES_DIRECTORY,
    build_corpus,
    generate_random_tags,
    get_tagged_sentences,
    tag_strings_to_spans,
)
from seqeval.metrics.sequence_labeling import get_entities
from seqscore.encoding import get_encoding

from seqtag_dataset import SeqTagError, load_dataset, write_conll
from seqtag_dataset.core.options import CorpusOptions
from seqtag_dataset.core.schemes import POSITION_LETTERS_BY_SCHEME, spans_to_tag_strings
from seqtag_dataset.files import text_file as lines
from seqtag_dataset.files.sources import make_local_source
from seqtag_dataset.formats.conll.dialect import ConllDialect
from seqtag_dataset.formats.detection import open_source_reader

EXPECTED_SENTENCES = [
    (["Ana", "Roe", "left"], ["B-PER", "I-PER", "O"]),
    (["We", "stayed"], ["O", "O"]),
]
EXPECTED_POS_SENTENCES = [(["Ana", "Roe", "#"], ["B-NNP", "B-NNP", "B-SYM"]), (["We"], ["B-PRP"])]


def read_sentences(path, **options):
    sentences = open_source_reader(
        make_local_source(path), CorpusOptions(**options)
    ).read_sentences()
    return [(sentence.words, sentence.to_tags()) for sentence in sentences]


@pytest.fixture
def write_file(tmp_path):
    def write_content(text):
        (tmp_path / "file.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "file.txt"

    return write_content


def format_corpus(
    row_template, preamble="", sentence_separator="\n", tags=("B-PER", "I-PER", "O", "O", "O")
):
    word_records = [(1, 1, "Ana"), (1, 2, "Roe"), (1, 3, "left"), (2, 1, "We"), (2, 2, "stayed")]
    rows = [
        row_template.format(s=sentence_id, i=word_number, w=word, t=tag)
        for (sentence_id, word_number, word), tag in zip(word_records, tags, strict=True)
    ]
    return preamble + "".join(rows[:3]) + sentence_separator + "".join(rows[3:])


EQUIVALENT_FILES = {
    "old Mac line ends": format_corpus("{w}\t{t}\r", sentence_separator="\r"),
    "doubled CR": format_corpus("{w},{t}\r\r\n", sentence_separator="\r\r\n"),
    "padded cells": format_corpus(" {w} \t {t} \n"),
    "trailing tabs": format_corpus("{w}\t{t}\t\t\n", sentence_separator="\t\t\t\n"),
    "empty first column": format_corpus(",{w},{t}\n", ",Word,Tag\n", ",,\n"),
    "aligned with tabs": "Ana\t\t\tB-PER\nRoe\t\tI-PER\nleft\tO\n\nWe\t\t\tO\nstayed\tO\n",
    "comma and space": format_corpus("{w}, {t}\n"),
    "all quoted": format_corpus('"{w}"\t"{t}"\n', '"Token"\t"NER"\n'),
    "sep line": format_corpus("{w};{t}\n", "sep=;\n", ";\n"),
    "title rows": format_corpus("{w},{t}\n", "Batch 2,\nChecked in May,\n,\nword,label\n", ",\n"),
    "header with one known name": format_corpus("{w}\t{t}\n", "Wort\tLabel\n"),
    "header twice": format_corpus("{w}\t{t}\n", "word\ttag\n", "\nword\ttag\n"),
    "numbered header": format_corpus("{i}\t{w}\t{t}\n", "#\tWord\tTag\n"),
    "tags before words": format_corpus("{t},{w},x\n", "label,token,note\n"),
    "prefixed sentence ids": format_corpus("Sentence: {s}\t{w}\t{t}\n", sentence_separator=""),
    "sentence ids": format_corpus("s{s}\t{i}\t{w}\t{t}\n", sentence_separator=""),
    "numbered tokens": format_corpus("{s},{i},{w},{t}\n", "Sentence #,Token #,Word,Tag\n", ""),
    "sentence numbers last": format_corpus("{w},{t},{s}\n", "word,tag,sent_id\n", ""),
    "concatenated files with BOMs": format_corpus(
        "{w} {t}\n", sentence_separator="\n\ufeff-DOCSTART- O\n\n"
    ),
    "notes beside an empty row": format_corpus("{w};{t};x\n", "word;tag;note\n", ";;x\n"),
    "German chunks": format_corpus("{w} x NE I-NC {t}\n"),
    "a wide header": format_corpus("{w}\t{t}\t_\t_\n", "TOKEN\tNE-COARSE-LIT\tNEL-LIT\tMISC\n"),
    "restarting counter": format_corpus("{i}\t{w}\t{t}\n", sentence_separator=""),
    "DOCSTART without a blank line": format_corpus(
        "{w} {t}\n", sentence_separator="-DOCSTART- O\n"
    ),
    "suffixes": format_corpus("{w} {t}\n", tags=("PER_B", "PER_I", "O", "O", "O")),
    "underscore outside": format_corpus("{i}\t{w}\t{t}\n", tags=("B-PER", "I-PER", "_", "_", "_")),
    "IOE": format_corpus("{w} {t}\n", tags=("I-PER", "E-PER", "O", "O", "O")),
    "CoNLL-U with a column more": format_corpus(
        "{i}\t{w}\t_\tX\t_\t_\t0\tdep\t_\t_\t{t}\n", "1-2\tAnaRoe" + "\t_" * 8 + "\n"
    ),
    "JSON Lines with other keys": "".join(
        json.dumps({"id": 1, "labels": tags, "pos": ["X"] * len(tags), "words": words}) + "\r\n\r\n"
        for words, tags in EXPECTED_SENTENCES
    ),
}


@pytest.mark.parametrize("text", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_dialects_parse_to_same_sentences(write_file, text):
    assert read_sentences(write_file(text)) == EXPECTED_SENTENCES


@pytest.mark.parametrize("separator", "\t ,")
def test_pos_tags_become_single_word_spans(write_file, separator):
    assert (
        read_sentences(write_file("Ana|NNP\nRoe|NNP\n#|SYM\n\nWe|PRP\n".replace("|", separator)))
        == EXPECTED_POS_SENTENCES
    )


ERROR_CASES = {
    "empty": (" \n\n", "is empty"),
    "comments only": ("# text = a\n# b c d e\n", "empty"),
    "header only": ("word\ttag\n", "empty"),
    "words only": ("Ana\nleft\n", "no tags"),
    "prose": ("Ana went home early today.\nWe stayed.\nIt rained all day.\n", r":\d: "),
    "extra field": ("Ana B-PER\nRoe I-PER sure\nleft O\n", ":2: "),
    "word with a space and no tag": ("Ana\tPER\nNew York\t\nleft\tO\n", ":2: .*no tag"),
    "word with a space and a column short": ("a\tDT\tO\nNew York\tB-LOC\nb\tDT\tO\n", ":2: "),
    "unquoted comma": ("word,tag\nAcme,B-ORG\nInc.,,I-ORG\n", ":3: "),
    "spaces and tabs as separators": ("a DT\tO\nb NN\tB-X\nc NN\tO\nd NN\tO\n", "contains a space"),
    "untagged hashtag": ("Ana\tB-PER\n#home\nleft\tO\n", ":2: "),
    "prefix missing": ("Ana\tB-PER\nRoe\tPER\nBo\tB-PER\n", ":2: 'PER'"),
    "nested tags": ("Ana\tB-PER|B-ORG\nleft\tO\n", ":1: .*not one tag"),
    "unnamed sentence numbers": (
        format_corpus("{s}\t{w}\t{t}\n", sentence_separator=""),
        ":1: .*'sentence_id'",
    ),
    "numbers for tags": ("Ana\t1\nleft\t0\n", "tag_names"),
    "unknown header": ("Wort\tKlasse\nAna\tPER\nin\tO\nOslo\tLOC\n", ":1: .*header"),
    "part of speech first": ("NNP Ana B-PER\nVBD left O\n", "token_column"),
    "two unprefixed columns": ("Ana NNP PROPN\nleft VBD VERB\n", "tag_column"),
    "late second column": ("a\tB-X\tO\n\n" * 9000 + "b\tO\tB-Y\n", "tag_column"),
    "unclosed quote": ('word,tag\n"Ana,B-PER\nleft,O\n', ":2: .*quote"),
    "UTF-16": ("Ana\tB-PER\n".encode("utf-16-le"), ":1: .*encoding"),
    "xlsx": (b"PK\x03\x04\x14\x00\x06\x00", "xlsx"),
    "WebAnno": ("#FORMAT=WebAnno TSV 3.3\n\n1-1\t0-3\tAna\tPER\n", "WebAnno"),
    "spans beside words": ('{"tokens": ["Ana"], "spans": [{"start": 0}]}\n', "from_dataset"),
    "Label Studio JSON": ('[\n {"data": {"text": "Ana"}, "start": 0}\n]', "from_dataset"),
    "brackets": ("Ana (PERSON)\nleft *\nearly *\n", "CoNLL-2012"),
    "JSON under a comment": (
        '# mine\n{"tokens": ["a"], "tags": ["O"]}\n',
        ":1: .*not a JSON object",
    ),
    "JSON without its first tags": (
        '{"tokens": ["a"], "ner_tags": null, "pos": ["X"]}\n{"tokens": ["b"], "ner_tags": ["B-X"], "pos": ["Y"]}\n',
        ":1: 1 words",
    ),
    "entities in MISC": ("1\tAna\t_\tX\t_\t_\t0\tdep\t_\tNER=PERSON\n", "tag_column='NER'"),
    "namespaced CoNLL-U Plus column": (
        "# global.columns = FORM UPOS MY:CLASS\nAna\tX\t1:PER\n",
        "tag_column",
    ),
    "truncated JSON": ('{"tokens": ["a"], "tags": ["O"]}\n{"tokens": ["a"', ":2: "),
    "JSON of unequal lists": ('{"tokens": ["a", "b"], "tags": ["O"]}\n', ":1: 2 words"),
}


@pytest.mark.parametrize("text, message", ERROR_CASES.values(), ids=ERROR_CASES)
def test_invalid_file_raises_descriptive_error(write_file, text, message):
    with pytest.raises(SeqTagError, match=message):
        load_dataset(write_file(text))


def test_options_resolve_ambiguous_files(write_file):
    integer_tagged_text = format_corpus("{w}\t{t}\n", tags="12000")
    assert (
        read_sentences(write_file(integer_tagged_text), tag_names=["O", "B-PER", "I-PER"])
        == EXPECTED_SENTENCES
    )
    assert (
        read_sentences(write_file(format_corpus("NN {w} {t}\n")), token_column=1)
        == EXPECTED_SENTENCES
    )
    assert (
        read_sentences(
            write_file(format_corpus("{w};{t}\n", "Wort;Art\n")),
            token_column="Wort",
            tag_column="Art",
        )
        == EXPECTED_SENTENCES
    )
    assert (
        read_sentences(FIXTURES_DIRECTORY / "cases" / "excel_ansi_cp1252.txt", encoding="cp1252")[
            1
        ][0][0]
        == "Renée"
    )


def test_hash_and_space_words_are_preserved(write_file):
    assert read_sentences(write_file("a\tO\n#-1\tart-film\nb\tO\n#1 Hits\tsong\n"))[0][0] == [
        "a",
        "#-1",
        "b",
        "#1 Hits",
    ]
    assert read_sentences(write_file("we pron\n# punct\nok adj\n"))[0][0] == ["we", "#", "ok"]
    assert read_sentences(write_file("서\tB-LC\n \tI-LC\n울\tI-LC\n")) == [
        (["서", " ", "울"], ["B-LC", "I-LC", "I-LC"])
    ]


def test_conllu_head_column_is_not_sentence_id(write_file):
    rows = [
        f"{word_number}\tw\t_\tX\t_\t_\t{head}\tdep\t_\t_\n"
        for word_number, head in enumerate((2, 2, 0), 1)
    ]
    assert len(read_sentences(write_file("".join(rows)))) == 1


def test_outside_tag_is_inferred_from_entity_beyond_head(write_file):
    assert read_sentences(write_file("a\tNN\t_\n\n" * 3000 + "b\tNN\tB-X\n"))[-2:] == [
        (["a"], ["O"]),
        (["b"], ["B-X"]),
    ]


def test_label_map_renames_and_labels_restricts_types(write_file):
    path = write_file("a I-LOC\nb I-GPE\nc I-MISC\nd I-PER\ne I-Per\n")
    label_map = {"GPE": "LOC", "MISC": None, "Per": "PER"}
    data = load_dataset(path, split="train", label_map=label_map, labels=["PER", "LOC", "ORG"])
    assert get_tagged_sentences(data)[0][1] == ["B-LOC", "B-LOC", "O", "B-PER", "I-PER"]
    assert data.features["ner_tags"].feature.names[1::2] == ["B-LOC", "B-ORG", "B-PER"]
    with pytest.raises(SeqTagError, match=r":2: .*'GPE' is not in labels"):
        load_dataset(path, labels=["LOC"])
    with pytest.raises(SeqTagError, match=r"'PER' and 'Person'.*label_map"):
        load_dataset(write_file("a B-PER\nb B-Person\n"))


def test_overlong_line_raises_with_bounded_memory(write_file):
    path = write_file(b"word " * 8_000_000)
    tracemalloc.start()
    with pytest.raises(SeqTagError, match=r":1: .*limit of 1,000,000"):
        read_sentences(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10_000_000


EDGE_CASE_WORDS = [
    "Ana",
    "O",
    "B-PER",
    "I",
    "#",
    "#tag",
    '"',
    '"a"',
    '""',
    "1",
    "2",
    "a b",
    " a",
    "word",
    "tag",
]
EDGE_CASE_WORDS += [
    ",",
    ";",
    "_",
    "é",
    "\u2028",
    "\ufeffx",
    '{"a":',
    "0",
    "# newdoc",
    "1-2",
    "sep=,",
]
EDGE_CASE_WORDS += ["en:a", "en:b", "\ufeff", '"a,b"', '"1"', "# a = b", "a/O b/O"]


@pytest.mark.parametrize("scheme", POSITION_LETTERS_BY_SCHEME)
def test_write_read_round_trip(tmp_path, scheme):
    rng, path = random.Random(scheme), tmp_path / "written.conll"
    for _ in range(300):
        vocabulary = rng.sample(EDGE_CASE_WORDS, rng.randint(1, 6))
        lengths = [rng.randint(1, 6) for _ in range(rng.randint(1, 4))]
        types = rng.choice([("PER",), ("PER", "creative-work", "Job Title", "NP")])
        sentences = [
            (rng.choices(vocabulary, k=length), generate_random_tags(rng, length, types))
            for length in lengths
        ]
        write_conll(
            ({"tokens": words, "ner_tags": tags} for words, tags in sentences), path, scheme
        )
        assert read_sentences(path) == sentences, path.read_text("utf-8")


def test_round_trip_preserves_document_ids(write_file, tmp_path):
    text = "-DOCSTART- O\n\na B-X\n\nb O\n\n-DOCSTART- O\n\n# newdoc id = 2\nc O\n\n# newdoc\nd O\n"
    data = load_dataset(write_file(text), split="train")
    assert list(data["document_id"]) == ["0", "0", "1", "2"]
    write_conll(data, tmp_path / "again.conll", "bilou")
    assert load_dataset(tmp_path / "again.conll", split="train")[:] == data[:]


def test_failed_write_preserves_existing_file(write_file):
    path = write_file("old")
    with pytest.raises(SeqTagError, match="cannot be written to a CoNLL file"):
        write_conll(build_corpus([(["a\tb"], ["O"])]), path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_spans_match_seqeval_and_seqscore():
    rng = random.Random(0)
    for _ in range(1000):
        tags = rng.choices(
            ["O", *(f"{role}-{type_}" for role in "BIES" for type_ in "XY")], k=rng.randint(1, 8)
        )
        assert tag_strings_to_spans(tags) == [
            (start, last_index + 1, type_) for type_, start, last_index in get_entities(tags)
        ]
        spans = tag_strings_to_spans(tags)
        for scheme, seqscore_encoding in {
            "IOB2": "BIO",
            "IOB1": "IOB",
            "IOBES": "BIOES",
            "BILOU": "BILOU",
            "BMES": "BMES",
        }.items():
            mentions = get_encoding(seqscore_encoding).decode_labels(
                spans_to_tag_strings(spans, len(tags), scheme)
            )
            assert [
                (mention.span.start, mention.span.end, mention.type) for mention in mentions
            ] == spans


def read_sentences_or_error(path):
    try:
        return read_sentences(path)
    except SeqTagError as error:
        return str(error)


def test_mutated_files_parse_identically_in_bulk_and_per_line(write_file, monkeypatch, thorough):
    rng = random.Random(0)
    file_contents = [
        path.read_bytes()
        for path in sorted((FIXTURES_DIRECTORY / "cases").glob("*"))
        if path.stem != "expected"
    ]
    file_contents += [text.encode() for text in EQUIVALENT_FILES.values()]
    insertions = [bytes([byte]) for byte in b'\t\n\r ",;#-_O0B[]{}:|\x00\xff'] + [
        b"\n\n",
        b"-DOCSTART-",
        b"null",
        b"",
    ]
    result_types = set()
    for _ in range(2500 if thorough else 800):
        content = bytearray((rng.choice(file_contents) + b"\n") * rng.randint(1, 3))
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(content))
            content[offset : offset + rng.choice([0, 1, 1, 5])] = rng.choice(insertions)
        path = write_file(bytes(content))
        expected = read_sentences_or_error(path)
        result_types.add(type(expected))
        with monkeypatch.context() as patch:
            patch.setattr(ConllDialect, "split_lines_in_bulk", lambda *_: None)
            assert read_sentences_or_error(path) == expected, content
        with monkeypatch.context() as patch:
            patch.setattr(lines, "READ_BLOCK_SIZE", rng.randint(4, 40))
            small_block_result = read_sentences_or_error(path)
            assert small_block_result == expected or (
                isinstance(small_block_result, str) and isinstance(expected, str)
            ), content
    assert result_types == {list, str}
