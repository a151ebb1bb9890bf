"""`seqtag cross-validate`: its folds, its ranking of label errors, and resuming."""

import json
import random
from pathlib import Path

import pytest
from helpers import DEVICE, read_jsonl
from training_helpers import save_base_model

from seqtag_dataset import DataError
from seqtag_dataset.data.splitting import RowSplitFeatures, SplitUnit, split_into_folds
from seqtag_dataset.tokenization.transform import SeqTagTransform
from seqtag_dataset.training import cross_validation

TAG_BY_WORD = {"Ana": "B-PER", "Oslo": "B-LOC"}
OTHER_WORDS = ["left", "with", "tea", "from", "the", "old", "river", "today"]


def generate_sentences(seed, count):
    rng = random.Random(seed)
    return [[*rng.sample([*TAG_BY_WORD, *OTHER_WORDS], 8), "."] for _ in range(count)]


def format_conll(sentences):
    return [
        line
        for words in sentences
        for line in (*(f"{word} {TAG_BY_WORD.get(word, 'O')}" for word in words), "")
    ]


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    save_base_model(directory := tmp_path_factory.mktemp("base"))
    return directory


@pytest.fixture
def run_cross_validate(run_seqtag, base_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    Path("corpus.conll").write_text("\n".join(format_conll(generate_sentences(0, 8))))

    def run_command(*options, corpus="corpus.conll", model=base_model):
        return run_seqtag(
            *("cross-validate", corpus, "--model", model, "--folds", 2, "--holdout", 0),
            *("--max_steps", 1, "--save_strategy", "no", "--use_cpu", DEVICE == "cpu", *options),
        )

    return run_command


def test_folds_separate_documents_and_duplicates():
    rng = random.Random(0)
    for _ in range(100):
        documents = [
            [f"d{index}", *rng.sample(["Thanks", "a", "b", f"e{index}"], rng.randrange(3))]
            for index in range(rng.randrange(8, 20))
        ]
        documents += [[f"{text.upper()}!" for text in texts] for texts in documents[:2]]
        ids, texts = zip(*[(i, t) for i, doc in enumerate(documents) for t in doc], strict=True)
        fold_count = rng.randrange(2, 6)
        folds, unit = split_into_folds(RowSplitFeatures(texts, ids, [True] * len(ids)), fold_count)
        assert unit is SplitUnit.DOCUMENT and len(folds) == fold_count
        assert sorted(i for fold in folds for i in fold.test_indices) == list(range(len(ids)))
        for train_indices, test_indices in folds:
            test_ids = {ids[index] for index in test_indices}
            assert test_ids.isdisjoint(ids[index] for index in train_indices)
            assert (0 in test_ids) == (len(documents) - 2 in test_ids)
            test_texts = {texts[index].lower().strip("!") for index in test_indices}
            assert train_indices == [
                index
                for index, text in enumerate(texts)
                if text.lower().strip("!") not in test_texts
            ]


@pytest.mark.parametrize("document_ids", [[0] * 6 + [1] * 6, [0] * 10 + [1, 2]])
def test_few_or_oversized_documents_are_split_by_sentence(document_ids):
    features = RowSplitFeatures(list("abcdefghijkl"), document_ids, [True] * 12)
    folds, unit = split_into_folds(features, 3)
    assert unit is SplitUnit.SENTENCE
    assert [len(fold.test_indices) for fold in folds] == [4, 4, 4]
    with pytest.raises(DataError):
        split_into_folds(features._replace(has_entity=[True] + [False] * 11), 3)


def test_planted_errors_rank_first_with_their_lines(run_cross_validate):
    Path("corpus").mkdir()
    expected_errors = set()
    for seed, (file_name, old_line, new_line) in enumerate(
        [
            ("train.conll", "Ana B-PER", "Ana B-LOC"),
            ("dev.conll", "Oslo B-LOC", "Oslo O"),
            ("test.conll", "tea O", "tea B-PER"),
        ]
    ):
        lines = format_conll(generate_sentences(seed, 20))
        lines[line_index := lines.index(old_line, 50)] = new_line
        Path("corpus", file_name).write_text("\n".join(lines))
        expected_errors.add((f"corpus/{file_name}", line_index + 1))
    options = ["--max_steps", 20, "--learning_rate", 0.01]
    outputs = ["--json", "--errors", "errors.jsonl", "--report", "report.html"]
    status, output = run_cross_validate(*options, *outputs, corpus="corpus")
    assert status == 0
    errors = read_jsonl("errors.jsonl")
    assert {(error["file"], error["line"]) for error in errors[:3]} == expected_errors
    assert {error["kind"] for error in errors[:3]} == {"type", "spurious", "missed"}
    scores = [error["score"] for error in errors]
    assert scores == sorted(scores, reverse=True)
    report = Path("report.html").read_text()
    positions = [report.index(f"{error['file']}:{error['line']}<") for error in errors[:3]]
    assert positions == sorted(positions)
    score = json.loads(output)["corpus"]
    assert score["support"] == sum(p.read_text().count("B-") for p in Path("corpus").iterdir())
    assert score["interval"][0] < score["f1"] <= score["interval"][1]
    assert not list(Path("cache").rglob("*.safetensors"))


def test_no_text_of_a_fold_reaches_its_training(run_cross_validate, monkeypatch):
    sentences = [" ".join(words).capitalize() for words in generate_sentences(1, 22)]
    texts = [f"Ana {sentences[i]} {sentences[i + 1]}  Thank you Oslo ." for i in range(0, 12, 2)]
    records = [
        {"text": text, "label": [[0, 3, "PER"], [len(text) - 6, len(text) - 2, "LOC"]]}
        for text in [*texts, texts[0].upper()]
    ]
    Path("export.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    Path("raw.txt").write_text("\n".join([*texts, *sentences[12:]]))
    status, _ = run_cross_validate(
        "--output-dir", "teachers", "--errors", "errors.jsonl", corpus="export.jsonl"
    )
    assert status == 0
    for error in read_jsonl("errors.jsonl"):
        span = error["gold"] or error["predicted"]
        assert records[error["line"] - 1]["text"][span["start"] : span["end"]] == span["text"]

    def normalize_words(words):
        return "".join(words).replace(" ", "").lower()

    training_texts_by_fold, apply = [], SeqTagTransform.apply

    def record_rows(transform, rows):
        training_texts_by_fold.append(set(map(normalize_words, rows["tokens"])))
        return apply(transform, rows)

    monkeypatch.setattr(SeqTagTransform, "apply", record_rows)
    options = ["--teacher", "teachers/fold-1", "--unlabeled", "raw.txt", "--output-dir", "folds"]
    with pytest.warns(UserWarning, match="teacher"):
        assert run_cross_validate(*options, corpus="export.jsonl")[0] == 0
    test_texts_by_fold = [
        {normalize_words(gold[0]) for gold, *_ in read_jsonl(f"folds/fold-{number}.jsonl")}
        for number in (1, 2)
    ]
    assert all(test_texts_by_fold)
    for training_texts, test_texts in zip(training_texts_by_fold, test_texts_by_fold, strict=True):
        assert set(map(normalize_words, sentences[12:])) < training_texts
        assert set().union(*test_texts_by_fold) - test_texts < training_texts
        assert training_texts.isdisjoint(test_texts)


@pytest.mark.parametrize("directory_options", [[], ["--output-dir", "folds"]])
def test_finished_folds_survive_an_interruption(run_cross_validate, monkeypatch, directory_options):
    trained_folds, run_training = [], cross_validation.run_training

    def interrupt_every_second_run(corpora, model_name, directory, run_options):
        trained_folds.append(directory.name)
        if len(trained_folds) in (2, 4):
            raise KeyboardInterrupt
        return run_training(corpora, model_name, directory, run_options)

    monkeypatch.setattr(cross_validation, "run_training", interrupt_every_second_run)
    assert run_cross_validate(*directory_options)[0] == 130
    status, output = run_cross_validate(*directory_options)
    assert status == 0
    assert run_cross_validate(*directory_options, "--resume") == (0, output)
    assert trained_folds == ["fold-1", "fold-2", "fold-2"]
    if directory_options:
        assert "--seed" in run_cross_validate(*directory_options, "--seed", 1)[0]
    corpus_path = Path("corpus.conll")
    corpus_path.write_text(corpus_path.read_text().replace("tea O", "tea B-LOC", 1))
    status, _ = run_cross_validate(*directory_options)
    if directory_options:
        assert "corpus" in status and len(trained_folds) == 3
    else:
        assert status == 130 and trained_folds[3] == "fold-1"


def test_export_is_located_by_row_and_a_deleted_fold_is_trained_again(
    run_cross_validate, run_seqtag
):
    assert run_seqtag("export", "corpus.conll", "export")[0] == 0
    options = ["--output-dir", "folds", "--errors", "errors.jsonl"]
    assert run_cross_validate(*options, corpus="export")[0] == 0
    errors, sentences = read_jsonl("errors.jsonl"), generate_sentences(0, 8)
    assert errors
    for error in errors:
        span = error["gold"] or error["predicted"]
        assert " ".join(sentences[error["line"] - 1][span["start"] : span["end"]]) == span["text"]
    Path("folds/fold-1.jsonl").unlink()
    assert run_cross_validate(*options, corpus="export")[0] == 0
    assert read_jsonl("errors.jsonl") == errors


def test_generative_model_is_scored_on_every_sentence(run_cross_validate):
    save_base_model("llama", "llama")
    status, output = run_cross_validate("--json", "--errors", "errors.jsonl", model="llama")
    assert status == 0
    lines = Path("corpus.conll").read_text().split("\n")
    assert json.loads(output)["corpus.conll"]["support"] == sum("B-" in line for line in lines)
    errors = read_jsonl("errors.jsonl")
    assert errors
    for error in errors:
        span = error["gold"] or error["predicted"]
        assert lines[error["line"] - 1].split()[0] == span["text"].split()[0]


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (["--folds", 1], "--folds 1"),
        (["--folds", 9], "--folds 9"),
        (["--push", "user/model"], "--push"),
        (["--errors", "corpus.conll"], "corpus.conll"),
        (["--output-dir", "."], "empty"),
        (["--teacher", "x", "--unlabeled", "-"], "--unlabeled"),
    ],
)
def test_bad_options_are_refused_before_training(
    run_cross_validate, monkeypatch, options, expected_text
):
    monkeypatch.delattr(cross_validation, "run_training")
    assert expected_text in run_cross_validate(*options)[0]
