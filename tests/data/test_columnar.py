"""The column-wise readers and row builder, against plain per-row oracles."""

import json
import random
from functools import partial

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import FIXTURES_DIRECTORY

from seqtag_dataset import from_dataset, load_dataset
from seqtag_dataset.core.labels import TagVocabulary, iter_nested_span_labels
from seqtag_dataset.core.options import CorpusOptions
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.core.settings import Settings
from seqtag_dataset.core.spans import Span, sort_spans, split_nesting_levels
from seqtag_dataset.data.columnar import tables
from seqtag_dataset.data.columnar.reading import read_sentence_tables
from seqtag_dataset.data.columnar.rows import RowBuilder
from seqtag_dataset.data.columnar.tables import rows_to_table, sentences_to_table
from seqtag_dataset.errors import DataError, FileError, SeqTagError
from seqtag_dataset.files import text_file
from seqtag_dataset.files.arrow_file import ArrowFile
from seqtag_dataset.files.sources import make_local_source
from seqtag_dataset.formats.conll.reader import ConllReader
from seqtag_dataset.formats.detection import open_source_reader
from seqtag_dataset.formats.records import TagListRecordReader

TAG_NAME_BY_TYPE = {"LOC": "Lieu é", "ORG": "ORG", "PER": "Person"}
WORDS = ["Ana", "é", "中", "😀", "a b", "<Person>", ".", "#", "#tag", '"', "1", "0"]
TAGS = ["O"] * 9 + [f"{letter}-{type_}" for letter in "BIES" for type_ in TAG_NAME_BY_TYPE]


def generate_nested_spans(rng, start, end, max_depth):
    spans = []
    while max_depth and start < end:
        span_end = rng.randint(start + 1, end)
        if rng.random() < 0.5:
            spans.append(Span(start, span_end, rng.choice(list(TAG_NAME_BY_TYPE))))
            spans += generate_nested_spans(rng, start, span_end, max_depth - 1)
        start = span_end
    return sort_spans(set(spans))


def render_expected_target(sentence, spacing):
    target, follows_word = "", False
    for index, word in enumerate(sentence.words):
        opening_tags = [f"<{TAG_NAME_BY_TYPE[s.type]}>" for s in sentence.spans if s.start == index]
        closing_tags = [
            f"</{TAG_NAME_BY_TYPE[s.type]}>" for s in sentence.spans[::-1] if s.end == index + 1
        ]
        space = " " * (index > 0)
        if spacing == "together":
            word = " " * (follows_word and not opening_tags) + word
            target += "".join([*opening_tags, word, *closing_tags])
        elif spacing == "after":
            target += "".join([*opening_tags, space, word, *closing_tags])
        else:
            target += space + " ".join([*opening_tags, word, *closing_tags])
        follows_word = not closing_tags
    return target


def build_expected_row(row_index, sentence, settings):
    spans_by_level = split_nesting_levels(sentence.spans or []) + [[]] * settings.nesting_depth
    tag_ids_by_level = [
        TagVocabulary(TAG_NAME_BY_TYPE).spans_to_ids(spans, len(sentence.words))
        for spans in spans_by_level[: settings.nesting_depth]
    ]
    is_labeled = sentence.spans is not None
    row = {
        "id": f"7:{row_index}",
        "document_id": f"7:{sentence.document}",
        "tokens": sentence.words,
        "ner_tags": tag_ids_by_level[0] if is_labeled else [],
        "prompt": sentence.prompt,
        "source": " ".join([sentence.prompt] * bool(sentence.prompt) + sentence.words),
        "target": render_expected_target(sentence, settings.spacing) if is_labeled else "",
    }
    if settings.nesting_depth > 1:
        row["inner_tags"] = tag_ids_by_level[1:] if is_labeled else []
    return row


@pytest.mark.parametrize("spacing", ["auto", "together", "after", "both"])
def test_row_builder_matches_per_row_oracle(spacing):
    rng = random.Random(spacing)
    for _ in range(60):
        max_depth, sentences = rng.randint(0, 3), []
        for _ in range(rng.randint(2, 9)):
            words = rng.choices([*WORDS, ""], k=rng.randint(1, 6))
            spans = generate_nested_spans(rng, 0, len(words), max_depth)
            prompt, document = rng.choice(["", "Tag:"]), rng.choice([0, "d"])
            sentences.append(Sentence(words, rng.choice([spans] * 4 + [None]), prompt, document))
        labels = {label for s in sentences for label in iter_nested_span_labels(s.spans or ())}
        settings = Settings(spacing, TAG_NAME_BY_TYPE, (), nested_span_labels=tuple(sorted(labels)))
        # A slice has non-zero offsets into its buffers.
        table, sentences = sentences_to_table(sentences)[1:], sentences[1:]
        rows = RowBuilder(table, settings).build_rows(
            list(map(str, range(len(sentences)))), [s.prompt for s in sentences], "7:"
        )
        assert rows.to_pylist() == [
            build_expected_row(*pair, settings) for pair in enumerate(sentences)
        ]
        decoded_table = rows_to_table(rows[1:], TagVocabulary(TAG_NAME_BY_TYPE))
        assert decoded_table["spans"].to_pylist() == table[1:]["spans"].to_pylist()


@pytest.mark.parametrize(
    "nested_span_labels, message", [((), "overlaps"), (("B-PER|B-LOC",), "crosses")]
)
def test_row_builder_rejects_crossing_spans(nested_span_labels, message):
    table = sentences_to_table([Sentence(list("abc"), [Span(0, 2, "PER"), Span(1, 3, "LOC")])])
    with pytest.raises(DataError, match=message):
        RowBuilder(
            table, Settings("auto", TAG_NAME_BY_TYPE, (), nested_span_labels=nested_span_labels)
        )


def generate_conll(rng):
    separator, has_word_numbers = rng.choice("\t\t ,"), rng.random() < 0.4
    header = separator.join(["id"] * has_word_numbers + ["word", "tag"])
    words = [word for word in WORDS if separator == "\t" or word not in ("a b", '"')]
    boundaries = ["", "", "", "\n", separator, "\n# sent_id = 1", "\n# newdoc", "-DOCSTART-", None]
    lines = []
    if rng.random() < 0.3:
        lines, boundaries = [header], [*boundaries, header]
    for _ in range(rng.randint(1, 12)):
        for word_number in range(1, rng.randint(2, 7)):
            cells = [str(word_number)] * has_word_numbers + [rng.choice(words), rng.choice(TAGS)]
            lines.append(separator.join(cells))
        if (boundary := rng.choice(boundaries)) is not None:
            lines.append(boundary)
    return rng.choice(["\n", "\r\n"]).join(lines).encode()


def generate_json_lines(rng):
    document_ids, lines = rng.choice([[], [1, 2], ["a", "b", None]]), []
    for _ in range(rng.randint(1, 12)):
        word_count = rng.choice([0, *range(1, 6), *range(1, 6)])
        record = {
            "tokens": rng.choices(WORDS, k=word_count),
            "tags": rng.choices(TAGS, k=word_count),
        }
        if document_ids:
            record["doc_id"] = rng.choice(document_ids)
        lines += [json.dumps({**record, "x": {"y": 1.5}}, ensure_ascii=rng.random() < 0.5)]
        lines += [""] * (rng.random() < 0.1)
    return "\n".join(lines).encode()


def read_or_get_error(path, read_tables):
    """Return the sentences with each type's first line number, or the error's message."""
    try:
        reader = open_source_reader(
            make_local_source(path), CorpusOptions(label_map={"ORG": "LOC"})
        )
        sentences = [
            (row["tokens"], row["spans"], row["document_id"])
            for table in read_tables(reader)
            for row in table.to_pylist()
        ]
        return sentences, reader.tag_parser.first_line_by_type
    except SeqTagError as error:
        return str(error)


def read_per_row(reader):
    return [sentences_to_table(list(reader.read_sentences()))]


def read_fixture(paths, rng):
    return rng.choice(paths).read_bytes()


@pytest.mark.parametrize(
    "generate_content",
    [
        generate_conll,
        generate_json_lines,
        partial(read_fixture, sorted((FIXTURES_DIRECTORY / "cases").glob("*"))),
    ],
    ids=["conll", "json_lines", "fixtures"],
)
def test_mutated_files_match_per_row_reader(tmp_path, monkeypatch, thorough, generate_content):
    rng, path, result_types = random.Random(0), tmp_path / "a.txt", set()
    insertions = [bytes([byte]) for byte in b'\t\n ",#-_O01B[]{}:\\\x00\xff']
    insertions += [b"\n\n", b"-DOCSTART-", b"null", b"\\u0000", b"\\udc00", b"\\ud800", b""]
    for _ in range(2500 if thorough else 100):
        content = bytearray(generate_content(rng))
        for _ in range(rng.choice([0, 0, 1, 2])):
            offset = rng.randrange(len(content) + 1)
            content[offset : offset + rng.choice([0, 1, 5])] = rng.choice(insertions)
        path.write_bytes(content)
        monkeypatch.setattr(text_file, "READ_BLOCK_SIZE", rng.choice([30, 1000]))
        monkeypatch.setattr(tables, "_MIN_BLOCK_BYTE_COUNT", rng.choice([1, 100, 10_000]))
        expected = read_or_get_error(path, read_per_row)
        assert read_or_get_error(path, read_sentence_tables) == expected, bytes(content)
        result_types.add(type(expected))
    assert result_types == {tuple, str}


@pytest.mark.parametrize("document_ids", [[1, 2, None], ["a", "b"], [0.5, 1.5], [None]])
def test_parquet_matches_per_row_reader(tmp_path, monkeypatch, document_ids):
    rng, path = random.Random(0), tmp_path / "a.parquet"
    monkeypatch.setattr(ArrowFile.read_batches, "__defaults__", (None, 3))
    for min_word_count in (0, 1, 1):
        word_counts = [rng.randint(min_word_count, 4) for _ in range(20)]
        columns = {
            "tokens": [rng.choices(WORDS, k=word_count) for word_count in word_counts],
            "tags": [rng.choices(TAGS, k=word_count) for word_count in word_counts],
            "doc_id": rng.choices(document_ids, k=20),
        }
        pq.write_table(pa.table(columns), path)
        expected = read_or_get_error(path, read_per_row)
        assert len(expected[0]) == np.count_nonzero(word_counts)
        assert read_or_get_error(path, read_sentence_tables) == expected


def test_negative_tag_id_is_not_a_type():
    for config in ({}, {"tag_names": ["O", "B-PER"]}):
        with pytest.raises(FileError, match=r"train row:0: .*'-100' marks a word as ignored"):
            from_dataset([{"tokens": ["a", "b"], "ner_tags": [-100, 0]}], **config)


@pytest.mark.parametrize(
    "content",
    [
        "Ana\tB-PER\n#1\tO\n\t\n",
        "-DOCSTART- -X- O\n\nAna NNP B-PER\nleft VBD O\n\n",
        "# sent_id = 1\n1\tAna\tB-PER\n2\tleft\tO\n\n",
        '{"tokens": ["Ana", "left"], "tags": ["B-PER", "O"], "doc_id": 3}\n\n',
    ],
)
def test_common_files_need_no_per_row_reader(tmp_path, monkeypatch, content):
    (tmp_path / "a.txt").write_text(content * 9)
    reader = open_source_reader(make_local_source(tmp_path / "a.txt"), CorpusOptions())
    for reader_class in (ConllReader, TagListRecordReader):
        monkeypatch.setattr(reader_class, "read_sentences", None)
    assert sum(map(len, read_sentence_tables(reader))) == 9


@pytest.mark.parametrize(
    "last_lines, message",
    [
        ('{"tokens": ["a"], "tags": ["O"]} {"tokens": ["a"], "tags": ["O"]}', "not a JSON object"),
        ('{"tokens": ["a"],\n"tags": ["O"]}', "not a JSON object"),
        ('{"tokens": ["a"], "tags": ["O"], "x": ' + "[" * 200 + "]" * 200 + "}", "levels deep"),
        ('{"tokens": ["a"], "tags": ["O"], "x": ' + "1" * 5000 + "}", "too many digits"),
        pytest.param(
            '{"tokens": ["a"], "tags": ["O"], "x": Inf}',
            "not a JSON object",
            marks=pytest.mark.xfail(
                int(pa.__version__.partition(".")[0]) < 27,
                reason="pyarrow 21 accepts Inf, which changes no row under an unused key",
            ),
        ),
        ('{"tokens": [1], "tags": ["O"]}', "list of strings"),
        ('{"tokens": ["\\udc00"], "tags": ["O"]}', "list of strings"),
        ('{"tokens": ["a"], "tags": [1]}', "is an integer"),
        ('{"tokens": []}', "one tag"),
    ],
    ids=lambda value: value[-20:],
)
def test_json_that_arrow_might_accept_is_rejected(tmp_path, last_lines, message):
    (tmp_path / "a.jsonl").write_text('{"tokens": ["Ana"], "tags": ["B-PER"]}\n' * 450 + last_lines)
    with pytest.raises(FileError, match=f":451: .*{message}"):
        load_dataset(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    "records, config",
    [
        ([{"tokens": ["Ana", "left"], "tags": [1, 0]}], {"tag_names": ["O", "B-PER"]}),
        ([{"tokens": ["Ana", "left"], "tags": ["B-PER", "O"], "note": None}], {}),
        ([{"text": "Ana left", "spans": [{"start": 0, "end": 3, "label": "PER"}]}], {}),
    ],
)
def test_from_dataset_accepts_data_frames_and_numpy_lists(records, config):
    expected = from_dataset(records, **config)[:]
    assert expected["target"] == ["<Person> Ana </Person> left"]
    table = pa.Table.from_pylist(records)
    for data in (
        pd.DataFrame(records, index=[5]),
        table.to_pandas(),
        table.to_pandas(types_mapper=pd.ArrowDtype),
        list(datasets.Dataset(table).with_format("numpy")),
    ):
        assert from_dataset(data, **config)[:] == expected
        assert from_dataset({"train": data}, **config)["train"][:] == expected


def test_data_frame_error_gives_row_index():
    data_frame = pd.DataFrame({"tokens": [["Ana"], ["Bo"]], "tags": [np.array(["B-PER"]), np.nan]})
    with pytest.raises(FileError, match="train row:1: 1 words, but 'tags' is None"):
        from_dataset(data_frame)
