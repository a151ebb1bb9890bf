"""All tests that import spaCy, which takes seconds."""

import json
import random
import sys

import pytest
from helpers import (
    FIXTURES_DIRECTORY,
    generate_random_tags,
    get_tagged_sentences,
    reconstruct_documents,
)

from seqtag_dataset import DependencyError, FileError, load_dataset

spacy = pytest.importorskip("spacy")
from spacy.tokens import Doc, DocBin, Span  # noqa: E402

FIXTURE_PATH = FIXTURES_DIRECTORY / "binary-formats" / "train.spacy"
VOCAB = spacy.vocab.Vocab()
WORDS = ["Ana", "Roe", "left", "Oslo"]
TAGS = ["B-PER", "I-PER", "O", "B-LOC"]


def make_doc(words=WORDS, groups=None, **options):
    doc = Doc(VOCAB, words, **options)
    for key, spans in (groups or {}).items():
        doc.spans[key] = [Span(doc, *span) for span in spans]
    return doc


@pytest.fixture
def load_docs(tmp_path):
    def save_and_load_docs(*docs, **options):
        DocBin(docs=docs).to_disk(tmp_path / "train.spacy")
        return load_dataset(tmp_path / "train.spacy", split="train", **options)

    return save_and_load_docs


def test_fixture_has_expected_entities(run_seqtag):
    documents = reconstruct_documents(load_dataset(FIXTURE_PATH, split="train"))
    entities = [
        [text[start:end], type_] for text, spans in documents for start, end, type_ in spans
    ]
    expected = json.loads(FIXTURE_PATH.with_name("expected.json").read_text())["train.spacy"]
    assert entities == expected["entities"]
    status, output = run_seqtag("score", FIXTURE_PATH, FIXTURE_PATH, "--json")
    assert (status or 0, json.loads(output)["f1"]) == (0, 1)


def test_random_documents_keep_text_words_sentences_and_entities(load_docs):
    rng, docs, expected_sentences = random.Random(0), [], []
    for _ in range(60):
        words, tags, sentence_starts = [], [], []
        for _ in range(rng.randint(1, 3)):
            sentence_tags = generate_random_tags(rng, rng.randint(2, 6))
            sentence_words = rng.choices(
                ["Ana", "U.S.", "can't", "😀", ".", "New York", "東京"], k=len(sentence_tags)
            )
            expected_sentences.append((sentence_words, sentence_tags))
            for index, (word, tag) in enumerate(zip(sentence_words, sentence_tags, strict=True)):
                tokens = [(word, tag)]
                if rng.random() < 0.2:
                    tokens.insert(
                        0, (rng.choice(["\n\n", " ", "\xa0"]), tag if tag[0] == "I" else "O")
                    )
                words += [token for token, _ in tokens]
                tags += [token_tag for _, token_tag in tokens]
                sentence_starts += [index == 0, False][: len(tokens)]
        spaces = [rng.random() < 0.8 for _ in words]
        docs.append(make_doc(words, spaces=spaces, ents=tags, sent_starts=sentence_starts))
    rows = load_docs(*docs)
    assert get_tagged_sentences(rows) == expected_sentences
    assert reconstruct_documents(rows) == [
        (doc.text, [(span.start_char, span.end_char, span.label_) for span in doc.ents])
        for doc in docs
    ]


def test_sentences_are_split_if_unset_and_never_inside_entity(load_docs):
    words, tags = ["Ana", "left", ".", "It", "rained", "."], ["B-PER", *"OOOOO"]
    spaces = [True, False, True, True, False, False]
    rows = load_docs(
        make_doc(words, spaces=spaces, ents=tags),
        make_doc(words, spaces=spaces, ents=tags, sent_starts=[True, *[False] * 5]),
        make_doc(ents=TAGS, sent_starts=[True, True, False, True]),
        make_doc([]),
    )
    assert rows[:]["tokens"] == [words[:3], words[3:], words, WORDS[:3], WORDS[3:]]


def test_missing_annotation_differs_from_outside(load_docs):
    docs = [make_doc(ents=TAGS), make_doc(["Eva"]), make_doc(["Rain"], ents=["O"])]
    assert get_tagged_sentences(load_docs(*docs)) == [(WORDS, TAGS), (["Rain"], ["O"])]
    docs[1] = make_doc(["Eva", "Bo"], ents=["B-PER", None])
    with pytest.raises(FileError, match=r"train\.spacy:2: .*'Bo'.*empty_records"):
        load_docs(*docs)
    assert get_tagged_sentences(load_docs(*docs, empty_records="drop")) == [(WORDS, TAGS)]
    assert get_tagged_sentences(load_docs(*docs, empty_records="keep"))[1] == (
        ["Eva", "Bo"],
        ["B-PER", "O"],
    )


def test_unannotated_test_split_is_unlabelled(load_docs, tmp_path):
    with pytest.raises(FileError, match="no spans"):
        load_docs(make_doc())
    load_docs(make_doc(ents=TAGS))
    DocBin(docs=[make_doc()]).to_disk(tmp_path / "test.spacy")
    rows = load_dataset(tmp_path, split="test", tag_column="ents", streaming=True)
    assert get_tagged_sentences(rows) == [(WORDS, [])]


def test_span_group_is_read_unless_it_conflicts_with_entities(load_docs):
    flat_spans, nested_spans = [(0, 2, "PER"), (3, 4, "LOC")], [(0, 1, "NAME"), (0, 2, "PER")]
    for tags in (None, ["O"] * 4, TAGS):
        rows = load_docs(make_doc(ents=tags, groups={"sc": flat_spans}))
        assert get_tagged_sentences(rows) == [(WORDS, TAGS)]
    doc = make_doc(ents=TAGS, groups={"sc": nested_spans})
    with pytest.raises(FileError, match="'ents' and 'sc'; pass tag_column"):
        load_docs(doc)
    with pytest.raises(FileError, match=r"'spans'.*\['ents', 'sc'\]"):
        load_docs(doc, tag_column="spans")
    assert get_tagged_sentences(load_docs(doc, tag_column="ents")) == [(WORDS, TAGS)]
    [(_, spans)] = reconstruct_documents(load_docs(doc, tag_column="sc"))
    assert spans == [(0, 3, "NAME"), (0, 7, "PER")]
    with pytest.raises(FileError, match=r"train\.spacy:1: .*crosses"):
        load_docs(make_doc(groups={"sc": [(0, 2, "PER"), (1, 3, "ORG")]}))


@pytest.mark.parametrize("length", [0, 100, -1])
def test_truncated_file_raises_file_error(tmp_path, length):
    (tmp_path / "a.spacy").write_bytes(FIXTURE_PATH.read_bytes()[:length])
    with pytest.raises(FileError, match="truncated"):
        load_dataset(tmp_path / "a.spacy")


def test_missing_spacy_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "spacy.tokens", None)
    with pytest.raises(DependencyError, match=r"seqtag-dataset\[spacy\]"):
        load_dataset(FIXTURE_PATH, streaming=True)
