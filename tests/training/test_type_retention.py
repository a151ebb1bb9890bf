"""Fine-tuning a tagger on a corpus with a new type retains the types that the corpus lacks."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import DEVICE, build_corpus, generate_random_tags
from tiny_models import create_model_and_transform, create_tiny_model, create_tokenizer
from transformers import BertConfig

from seqtag_dataset import Tagger, evaluate_tagger, from_dataset, mix
from seqtag_dataset.core.spans import Span
from seqtag_dataset.data.schema import get_settings
from seqtag_dataset.inference.split_selection import count_spans_by_type
from seqtag_dataset.training.classifier_head import get_outside_and_pseudo_label_ids
from seqtag_dataset.training.pseudo_labels import (
    add_pseudo_labels,
    pseudo_label_base_types,
    read_sentences,
)

DEVICE_OPTIONS = ["--use_cpu"] if DEVICE == "cpu" else []
OLD_TAGS = ["B-PER", "O", "B-LOC", "O", "O"]
NEW_TAGS = ["O", "O", "O", "O", "B-DRINK"]
WORDS = ["Ana", "left", "Oslo", "with", "tea"]


def write_corpus(directory, tags, splits=("train",)):
    """Write every rotation of `WORDS`, so that a tag depends on the word and not on its index."""
    directory.mkdir()
    lines = [f"{word} {tag}\n" for word, tag in zip(WORDS, tags, strict=True)]
    for split in splits:
        blocks = ("".join(lines[index:] + lines[:index]) for index in range(len(lines)))
        (directory / f"{split}.txt").write_text("\n".join(blocks))


@pytest.fixture
def run_train(run_seqtag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(Path("old"), OLD_TAGS)
    write_corpus(Path("new"), NEW_TAGS, ("train", "dev", "test"))
    tokenizer = create_tokenizer("made-wordpiece")
    create_tiny_model("bert", tokenizer).save_pretrained("base")
    tokenizer.save_pretrained("base")

    def run_command(data, model, output_directory, *options):
        paths = [data, "--model", model, "--output-dir", output_directory]
        schedule = ["--max_steps", 30, "--learning_rate", 0.01, "--eval_strategy", "no"]
        status, output = run_seqtag(
            "train", *paths, *schedule, "--save_strategy", "no", "--json", *DEVICE_OPTIONS, *options
        )
        assert status == 0
        return json.loads(output)

    run_command("old", "base", "teacher")
    return run_command


def test_old_types_are_retained_and_not_scored_as_false_positives(run_train, run_seqtag):
    reported = run_train("new", "teacher", "student")["test"]
    assert Tagger.from_pretrained("student").tag([WORDS]) == [[*OLD_TAGS[:-1], "B-DRINK"]]
    assert "5 LOC, 5 PER" in Path("student", "README.md").read_text()
    evaluated = json.loads(run_seqtag("evaluate", "student", "new", "--json")[1])
    for score in (reported, evaluated["validation"], evaluated["test"]):
        assert (score["f1"], score["support"]) == (1, 5)
    # Where gold has the retained types, they are scored.
    [score] = json.loads(run_seqtag("evaluate", "student", "old", "--json")[1]).values()
    assert (score["recall"], score["support"]) == (1, 10)
    student = Tagger.from_pretrained("student")
    check_stray_gold_spans(Tagger.from_pretrained("teacher"), student)
    # The student has the type LOC, so only its predictions show that the names differ.
    with pytest.warns(UserWarning, match="3 of the 3 'LOC' spans are predicted as 'DRINK'"):
        evaluate_tagger(student, build_corpus([(WORDS, [*NEW_TAGS[:-1], "B-LOC"])] * 3))


def build_rows(person_count, sentence_count):
    """Every sentence has a person, which only the first `person_count` label."""
    labelled = (WORDS, ["B-PER", *NEW_TAGS[1:]])
    sentences = [labelled] * person_count + [(WORDS, NEW_TAGS)] * (sentence_count - person_count)
    return from_dataset(build_corpus(sentences), labels=["DRINK", "LOC", "PER"])


def check_stray_gold_spans(teacher, student):
    for person_count, is_retained in [(1, True), (4, True), (10, False), (20, False)]:
        rows = build_rows(person_count, 20)
        data = {"train": rows, "validation": build_rows(1, 2), "test": build_rows(1, 2)}
        splits, _ = pseudo_label_base_types(
            data, {"PER": "PER"}, lambda: teacher, ["validation", "test"]
        )
        counts = {
            name: count_spans_by_type(read_sentences(rows))["PER"] for name, rows in splits.items()
        }
        assert list(counts.values()) == ([20, 2, 0] if is_retained else [person_count, 1, 1])
        score = evaluate_tagger(student, rows)
        assert score.support == 20 + (0 if is_retained else person_count)
        assert (score.f1 == 1) == (person_count != 10)
    assert evaluate_tagger(student, build_rows(1, 20), types=["PER"]).precision == 1 / 20


def test_foreign_classifier_retains_only_types_in_labels_option(run_train):
    Path("teacher", "seqtag.json").unlink()
    run_train("new", "teacher", "student", "--labels", "DRINK,PER")
    tagger = Tagger.from_pretrained("student")
    assert tagger.tag([WORDS]) == [["B-PER", *NEW_TAGS[1:]]]
    assert tagger.transform.settings.pseudo_labelled_types == ("PER",)


@pytest.mark.parametrize("architecture, family", [("bert", "made-wordpiece"), ("llama", "qwen")])
def test_pseudo_labels_are_predictions_that_overlap_no_gold_span(architecture, family):
    rng = random.Random(0)
    # A teacher that was trained on a mix knows each type under another prompt.
    prompts = {"PER": "People:", "LOC": "Places:"}
    teacher_data = mix([build_corpus([(["a"], [f"B-{t}"])], prompt=p) for t, p in prompts.items()])
    teacher = Tagger(
        *create_model_and_transform(
            architecture, family, teacher_data, seed=1, initializer_range=0.5
        )
    )
    words = [rng.choices(WORDS, k=6) for _ in range(20)]
    rows = build_corpus([(sentence, generate_random_tags(rng, 6, ["DRINK"])) for sentence in words])
    data = from_dataset({"train": rows, "test": rows}, labels=["DRINK", "person"])

    labelled, counts = add_pseudo_labels(data, teacher, {"train": {"PER": "person"}})

    predictions = list(teacher.predict(words, prompt="People:", types=["PER"]))
    pairs = zip(read_sentences(data["train"]), read_sentences(labelled["train"]), strict=True)
    for (gold, result), entities in zip(pairs, predictions, strict=True):
        expected = [
            Span(entity["start"], entity["end"], "person")
            for entity in entities
            if all(
                span.end <= entity["start"] or entity["end"] <= span.start for span in gold.spans
            )
        ]
        assert result.spans == sorted([*gold.spans, *expected])
    assert 0 < counts["train"]["person"] < sum(map(len, predictions))
    assert labelled["test"].to_list() == data["test"].to_list()
    assert get_settings(labelled["train"]).pseudo_labelled_types == ("person",)
    assert get_settings(labelled["test"]).pseudo_labelled_types == ()


def test_fitted_bias_keeps_odds_of_retained_types():
    labels = ["O", "B-DRINK", "I-DRINK", "B-PER", "I-PER", "B-PER|B-DRINK"]
    config = BertConfig(id2label=dict(enumerate(labels)))
    settings = replace(
        get_settings(build_corpus([(WORDS, OLD_TAGS)])), pseudo_labelled_types=("PER",)
    )
    assert get_outside_and_pseudo_label_ids(config, settings) == [0, 3, 4]
