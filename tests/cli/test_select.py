"""`seqtag select`: the ranking, what it skips, its memory and its output formats."""

import gc
import json
import random
from pathlib import Path

import pytest
from helpers import FIXTURES_DIRECTORY, build_corpus
from mock_server import serve_mock_model
from tag_command_helpers import load_tagger, parse_jsonl

from seqtag_dataset import ModelError, Tagger
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.data.training_record import HeldOutRecord, TrainingDataRecord
from seqtag_dataset.documents.passages import Document, Passage
from seqtag_dataset.documents.writers import OutputFormat
from seqtag_dataset.inference.selection import select_documents

CLASSIFIER, GENERATIVE_TAGGER = (
    FIXTURES_DIRECTORY / "tagger-format-2",
    FIXTURES_DIRECTORY / "tagger-format-1",
)
TEXTS = ["Ana Roe left Oslo. She saw Bo.", "It rained.", "The Bank of Oslo met Ana", "Bo ran far"]


@pytest.fixture
def run_select(run_seqtag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Tagger, "from_pretrained", lambda path, **_: load_tagger(path))
    Path("pool.txt").write_text("\n".join(TEXTS) + "\n")

    def run_command(*arguments, model=CLASSIFIER):
        status, output = run_seqtag("select", model, *arguments)
        assert status == 0
        return output

    return run_command


def make_passage(text, log_probability=-1.0):
    sentences = [
        Sentence(part.split(), log_probability=log_probability) for part in text.split(".")
    ]
    return Passage(Document(text, {}), text, sentences=sentences)


def get_texts(selection):
    return [document.passages[0].text for document in selection.documents]


@pytest.mark.parametrize("model", [CLASSIFIER, GENERATIVE_TAGGER])
def test_documents_are_ranked_by_uncertainty_per_word(run_select, run_seqtag, model):
    def compute_uncertainty(text):
        tagger = load_tagger(model)
        [sentences] = tagger.predict_documents([tagger.split_text(text)])
        word_count = sum(len(sentence.words) for sentence in sentences)
        return -sum(sentence.log_probability for sentence in sentences) / word_count

    assert min(map(compute_uncertainty, TEXTS)) > 0
    records = parse_jsonl(run_select("pool.txt", "--count", 3, "--format", "doccano", model=model))
    expected_texts = sorted(TEXTS, key=compute_uncertainty, reverse=True)[:3]
    assert [record["text"] for record in records] == expected_texts
    tagged_records = parse_jsonl(run_seqtag("tag", model, "pool.txt", "--format", "doccano")[1])
    assert all(record in tagged_records for record in records)


def test_served_model_ranks_by_its_log_probabilities(run_seqtag, tmp_path):
    def build_scored_choice(body):
        text = body["messages"][-1]["content"].splitlines()[-1]
        tokens = [{"token": text, "logprob": -9.0 if "Bank" in text else -1.0}]
        return {
            "message": {"content": text},
            "finish_reason": "stop",
            "logprobs": {"content": tokens},
        }

    (tmp_path / "pool.txt").write_text("\n".join(TEXTS))
    with serve_mock_model(build_scored_choice) as server:
        server.cards = [{"id": "llama3:8b"}]
        options = ["--base-url", server.base_url, "--types", "PER", "--format", "spans"]
        status, output = run_seqtag(
            "select", "llama3:8b", tmp_path / "pool.txt", "--count", 1, *options
        )
    assert status == 0
    assert [record["text"] for record in parse_jsonl(output)] == [TEXTS[2]]


def test_duplicates_and_annotated_documents_are_skipped(run_select):
    Path("more.txt").write_text("it RAINED\nThe Bank of Oslo met Ana!\n...\nA new text\n")
    Path("done.conll").write_text("\n".join(f"{word} O" for word in TEXTS[0].split()))
    Path("done.jsonl").write_text(json.dumps({"text": "Bo ran far.", "label": [[0, 2, "PER"]]}))
    options = ["--annotated", "done.conll", "--annotated", "done.jsonl", "--format", "spans"]
    records = parse_jsonl(run_select("pool.txt", "more.txt", "--count", 9, *options))
    assert {record["text"] for record in records} == {*TEXTS[1:3], "A new text"}
    assert len(records) == 3


def test_annotated_text_with_other_sentence_boundaries_is_skipped():
    annotated_texts = [
        "Ana Roe left",
        "the old harbour of Oslo",
        "Bo ran `` far '' and Ana ran too",
    ]
    new_text = "Ana Roe left. She saw the old harbour of Lima"
    texts = ["Ana Roe left the old harbour of Oslo. Hi", 'Bo ran "far". And Ana ran too', new_text]
    annotated_sentences = [Sentence(text.split()) for text in annotated_texts]
    selection = select_documents(
        map(make_passage, texts), 9, TrainingDataRecord(), annotated_sentences
    )
    assert (get_texts(selection), selection.annotated_document_count) == ([new_text], 2)


def test_the_taggers_own_corpus_is_skipped_without_losing_new_text():
    corpus_texts, new_texts = (
        [f"{name} {index}" for index in range(64)] for name in ("old", "new")
    )
    splits = {
        split_name: build_corpus([(text.split(), ["B-PER", "O"]) for text in texts])
        for split_name, texts in (("train", corpus_texts[:32]), ("test", corpus_texts[32:]))
    }
    record = TrainingDataRecord.from_training_corpora(
        [(HeldOutRecord(), splits)], TrainingDataRecord()
    )

    def select_texts(texts, count):
        return set(get_texts(select_documents(map(make_passage, texts), count, record)))

    assert select_texts(new_texts, 200) == set(new_texts)
    assert select_texts(corpus_texts + new_texts, 200) <= set(new_texts)
    assert select_texts([corpus_texts[-1], *new_texts], 20) < set(new_texts)
    assert select_texts([".".join(corpus_texts[30:33]), *new_texts], 200) == set(new_texts)


def test_a_tagger_without_probabilities_is_refused():
    with pytest.raises(ModelError):
        select_documents([make_passage("Ana left", None)], 1, TrainingDataRecord())


def test_a_stream_is_ranked_in_bounded_memory():
    rng = random.Random(0)
    log_probability_by_text = {f"text {index}": -rng.random() for index in range(3000)}
    passage_counts = []

    def stream_passages():
        for _ in range(2):
            passage_counts.append(sum(type(item) is Passage for item in gc.get_objects()))
            yield from (make_passage(*item) for item in log_probability_by_text.items())

    selection = select_documents(stream_passages(), 5, TrainingDataRecord())
    assert (
        get_texts(selection) == sorted(log_probability_by_text, key=log_probability_by_text.get)[:5]
    )
    assert passage_counts[1] - passage_counts[0] < 10


@pytest.mark.parametrize("output_format", [item.value for item in OutputFormat if item != "colour"])
def test_selecting_everything_into_a_directory_equals_tagging(
    run_select, run_seqtag, output_format
):
    Path("in").mkdir()
    Path("in/a.csv").write_text(f"id,text\n1,{TEXTS[0]}\n2,{TEXTS[1]}\n")
    Path("in/b.csv").write_text("id,text\n")
    Path("in/c.txt").write_text(f"{TEXTS[2]}\n\n{TEXTS[3]}\n")
    Path("in/d.conll").write_text("Ana O\nran O\n\nBo O\nleft O\n")
    options = ["in", "--format", output_format, "--threshold", 1]
    run_select(*options, "--count", 9, "-o", "selected/")
    assert run_seqtag("tag", CLASSIFIER, *options, "-o", "tagged/")[0] == 0
    selected_files, tagged_files = (
        {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}
        for directory in ("selected", "tagged")
    )
    assert len(tagged_files) == 4 and selected_files == tagged_files
