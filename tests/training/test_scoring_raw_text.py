"""The score of rows that keep their text is the one that the tagger gets on that text."""

import json
import random
import re

import pytest
from helpers import build_corpus
from tiny_models import create_model_and_transform, create_training_arguments

from seqtag_dataset import SeqTagTrainer, Tagger, load_dataset, mix

WORDS = [
    "Ana",
    "left",
    "Oslo",
    "the",
    "river.",
    "Then",
    "northwest",
    "Bo's",
    "Go!",
    "\n\n",
    "\u200b",
]


def load_texts(path, texts, spans):
    records = (json.dumps({"text": t, "label": s}) for t, s in zip(texts, spans, strict=True))
    path.write_text("\n".join(records))
    return load_dataset(path.parent, split=path.stem, offsets="characters")


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """A trainer, rows whose spans cut words and join sentences, and their texts' expected scores."""
    directory, rng = tmp_path_factory.mktemp("texts"), random.Random(0)
    train = load_texts(directory / "train.jsonl", ["Ana left."], [[[0, 3, "PER"]]])
    model, transform = create_model_and_transform(
        "bert", "made-wordpiece", train, transform_options={"max_source_length": 16}
    )
    texts = [" ".join(["Bo", *rng.choices(WORDS, k=30)]) for _ in range(12)]
    predictions = [
        {(e["start"], e["end"]) for e in entities} for entities in Tagger(model, transform)(texts)
    ]
    gold = []
    for text, predicted in zip(texts, predictions, strict=True):
        unreachable = [match.span() for match in re.finditer(r"west|[.!] [A-Z]", text)]
        reachable = [
            (a, b)
            for a, b in predicted
            if b - a < 13 and all(b <= c or d <= a for c, d in unreachable)
        ]
        gold.append({*unreachable, *reachable})
    rows = load_texts(
        directory / "test.jsonl", texts, [[[*s, "PER"] for s in sorted(g)] for g in gold]
    )
    true_positives = sum(len(g & f) for g, f in zip(gold, predictions, strict=True))
    expected = true_positives / sum(map(len, predictions)), true_positives / sum(map(len, gold))
    assert 0.2 < min(expected) <= max(expected) < 1
    return (
        SeqTagTrainer(model, create_training_arguments(directory), transform=transform),
        rows,
        expected,
    )


@pytest.mark.parametrize(
    "prepare_rows",
    [
        lambda rows, apply: rows,
        lambda rows, apply: rows.shuffle(seed=0),
        lambda rows, apply: apply(rows).shuffle(seed=0),
        lambda rows, apply: apply(rows.shuffle(seed=0)),
        lambda rows, apply: apply(rows.to_iterable_dataset()),
        lambda rows, apply: rows.repeat(2),
    ],
)
def test_rows_are_scored_as_their_raw_text(scored, prepare_rows):
    trainer, rows, expected = scored
    dataset = prepare_rows(rows, trainer.transform.apply)
    score, metrics = trainer.score(dataset), trainer.evaluate(dataset)
    assert (score.precision, score.recall) == pytest.approx(expected)
    assert (metrics["eval_precision"], metrics["eval_recall"]) == pytest.approx(expected)


def test_only_selected_rows_are_scored(scored):
    trainer, rows, _ = scored
    selected = rows.select([n for n in range(len(rows)) if n % 3])
    score = trainer.score(selected)
    assert score == trainer.score(trainer.transform.apply(selected))
    assert score.support == sum(tags.count(1) for tags in selected["ner_tags"])
    assert trainer.score(trainer.transform.apply(rows).select(range(0, 40, 2))).support > 0


def test_rows_without_text_or_with_edited_words_are_scored_on_their_words(scored):
    trainer, rows, _ = scored
    edited = rows.map(lambda row: {"tokens": [f"{word}x" for word in row["tokens"]]})
    assert trainer.score(edited) == trainer.score(edited.remove_columns(["text", "offsets"]))
    assert trainer.score(rows) != trainer.score(rows.remove_columns(["text", "offsets"]))
    parts = [rows, build_corpus([(["Ana", "left"], ["B-PER", "O"])] * 5)]
    true_positives = sum(score.recall * score.support for score in map(trainer.score, parts))
    for mixed in (mix(parts), trainer.transform.apply(mix(parts))):
        score = trainer.score(mixed)
        assert score.recall * score.support == pytest.approx(true_positives)
