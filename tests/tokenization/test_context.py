"""A token classifier reads adjacent sentences as one input, in training and in inference."""

import json
import random
from pathlib import Path

import pytest
from helpers import build_corpus
from inference_helpers import HIGH_VARIANCE_INIT
from tiny_models import create_model_and_transform, create_training_arguments
from training_helpers import make_train_runner, save_base_model  # noqa: F401

from seqtag_dataset import (
    SeqTagTrainer,
    SeqTagTransform,
    Tagger,
    from_dataset,
    score,
)
from seqtag_dataset.errors import DataError, OptionError

DOCUMENT_TEXT = "Ana left. Bo ran. Then Oslo won the long race. Go!\r\nSo be it.\r\n \r\nAna is in."
CHARACTER_SPANS = [[0, 3, "PER"], [10, 12, "PER"], [23, 27, "LOC"]]
EXPECTED_GROUP_TEXTS = [
    "Ana left . Bo ran .",
    "Then Oslo won the long race .",
    "Go ! So be it .",
    "Ana is in .",
]


def build_text_dataset(*documents):
    return from_dataset([{"text": text, "spans": spans} for text, spans in documents])


def create_context_model(dataset, context_words=8, **transform_options):
    return create_model_and_transform(
        "bert",
        "made-wordpiece",
        dataset,
        transform_options={"context_words": context_words, **transform_options},
        **HIGH_VARIANCE_INIT,
    )


def generate_random_texts(text_count):
    rng, vocabulary = random.Random(0), ["Ana", "left.", "Oslo", "won!", "the", "Bo", "ran.\n\n"]
    return [" ".join(rng.choices(vocabulary, k=rng.randint(1, 60))) for _ in range(text_count)]


def test_sentences_are_grouped_within_paragraph_up_to_context_words():
    dataset = build_text_dataset((DOCUMENT_TEXT, CHARACTER_SPANS), ("Bo ran.", []))
    _, transform = create_context_model(dataset)
    windows = list(transform.windows(dataset))
    assert [" ".join(window.words) for window in windows] == [*EXPECTED_GROUP_TEXTS, "Bo ran ."]
    assert [window.row for window in windows] == [0, 2, 3, 5, 6]
    for applied_rows in (transform.apply(dataset), transform.apply(dataset.to_iterable_dataset())):
        tags = [
            [transform.id2label[label_id] for label_id in row["labels"] if label_id >= 0]
            for row in applied_rows
        ]
        assert list(map(len, tags)) == [len(window.words) for window in windows]
        assert tags[0] == ["B-PER", "O", "O", "B-PER", "O", "O"]


def test_non_adjacent_sentences_are_not_grouped():
    dataset = build_text_dataset((DOCUMENT_TEXT, CHARACTER_SPANS))
    _, transform = create_context_model(dataset, 100)
    assert len(transform.apply(dataset)) == 2
    assert len(transform.apply(dataset.select([0, 2, 1]))) == 3
    dataset_without_text = build_corpus([(["Ana"], ["B-PER"]), (["Oslo"], ["B-LOC"])])
    assert len(transform.apply(dataset_without_text)) == 2


def test_apply_and_windows_agree_without_document_ids():
    dataset = build_text_dataset((DOCUMENT_TEXT, CHARACTER_SPANS), ("Bo ran.", [])).remove_columns(
        "document_id"
    )
    _, transform = create_context_model(dataset)
    assert len(transform.apply(dataset)) == len(list(transform.windows(dataset))) == 5


def test_grouping_adds_no_labels_to_unlabeled_rows():
    dataset = from_dataset(
        {
            "train": [{"text": DOCUMENT_TEXT, "spans": CHARACTER_SPANS}],
            "test": [{"text": DOCUMENT_TEXT}],
        }
    )
    for unlabeled_rows in (dataset["test"], dataset["test"].to_iterable_dataset()):
        with pytest.raises(DataError, match="train=False"):
            list(create_context_model(dataset)[1].apply(unlabeled_rows))
        applied_rows = list(create_context_model(dataset, train=False)[1].apply(unlabeled_rows))
        assert len(applied_rows) == len(EXPECTED_GROUP_TEXTS) and "labels" not in applied_rows[0]


def test_grouping_keeps_nested_labels_aligned_with_words():
    dataset = build_text_dataset(("Ana left. Oslo Bank won.", [[10, 19, "ORG"], [10, 14, "LOC"]]))
    _, transform = create_context_model(dataset)
    [row] = transform.apply(dataset)
    tags = [transform.id2label[label_id] for label_id in row["labels"] if label_id >= 0]
    assert tags == ["O", "O", "O", "B-ORG|B-LOC", "I-ORG", "O", "O"]


@pytest.mark.parametrize("max_source_length", [None, 12])
def test_inference_inputs_match_training_inputs(max_source_length):
    dataset = build_text_dataset(
        *((text, []) for text in generate_random_texts(5)), (DOCUMENT_TEXT, CHARACTER_SPANS)
    )
    model, transform = create_context_model(dataset, max_source_length=max_source_length)
    inference_inputs = set()

    def record_inputs(_, args, inputs):
        rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        inference_inputs.update(
            tuple(input_ids[attention_mask > 0].tolist()) for input_ids, attention_mask in rows
        )

    model.register_forward_pre_hook(record_inputs, with_kwargs=True)
    Tagger(model, transform)([*generate_random_texts(5), DOCUMENT_TEXT])
    training_inputs = {tuple(row["input_ids"].tolist()) for row in transform.apply(dataset)}
    if max_source_length is None:
        assert inference_inputs == training_inputs
    else:
        assert max(map(len, inference_inputs | training_inputs)) == max_source_length


def test_entities_are_independent_of_other_texts_and_stay_within_sentences():
    tagger, documents = (
        Tagger(*create_context_model(build_text_dataset((DOCUMENT_TEXT, CHARACTER_SPANS)), 20)),
        generate_random_texts(40),
    )
    batched_entities = tagger(documents, batch_size=1)
    assert batched_entities == [tagger(text, batch_size=1) for text in documents]
    for text, entities in zip(documents, batched_entities, strict=True):
        sentence_ends = [sentence.offsets[-1][1] for sentence in tagger.split_text(text)]
        assert not any(
            entity["start"] < end < entity["end"] for entity in entities for end in sentence_ends
        )
    assert batched_entities != Tagger(
        *create_context_model(build_text_dataset((DOCUMENT_TEXT, CHARACTER_SPANS)), None)
    )(documents)


def test_trainer_score_matches_tagger_predictions(tmp_path):
    model, transform = create_context_model(
        build_text_dataset((DOCUMENT_TEXT, CHARACTER_SPANS)), 20
    )
    documents = generate_random_texts(8)
    predicted_entities = Tagger(model, transform)(documents)
    gold_entities = [entities[::2] for entities in predicted_entities]
    gold_dataset = build_text_dataset(*zip(documents, gold_entities, strict=True))
    trainer = SeqTagTrainer(model, create_training_arguments(tmp_path), transform=transform)
    expected_f1 = score(gold_entities, predicted_entities).f1
    assert 0 < expected_f1 < 1
    assert (
        trainer.score(gold_dataset).f1
        == trainer.score(transform.apply(gold_dataset)).f1
        == expected_f1
    )


def test_context_words_raises_where_it_would_be_ignored():
    dataset = build_text_dataset((DOCUMENT_TEXT, CHARACTER_SPANS))
    _, transform = create_context_model(dataset)
    with pytest.raises(OptionError, match=r"transform\.apply"):
        dataset.with_transform(transform)[0]
    with pytest.raises(OptionError, match=r"context_words.*task='token-classification'"):
        SeqTagTransform(transform.tokenizer, dataset, task="causal", context_words=8)
    with pytest.raises(OptionError, match="context_words=-1"):
        create_context_model(dataset, -1)


def test_train_command_enables_context_only_for_text_corpora(run_train, run_seqtag):
    # With id2label set, the random classification head is kept and predicts many entities.
    save_base_model("base", id2label=dict(enumerate(["O", "B-PER", "I-PER"])), **HIGH_VARIANCE_INIT)
    assert run_train("--max_steps", 1, out="words")[0] == 0
    assert Tagger.from_pretrained("words").transform.context_words == 0
    Path("data/train.txt").unlink()
    record = {"text": "Ana left. Bo ran. Oslo won. Go!", "label": CHARACTER_SPANS[:2]}
    Path("data/train.jsonl").write_text(f"{json.dumps(record)}\n" * 8)
    train_flags = ["--learning_rate", 0, "--per_device_eval_batch_size", 8]
    assert run_train("--num_train_epochs", 1, "--holdout", 0, *train_flags)[0] == 0
    assert "2 of 4 rows each" in Path("out/README.md").read_text()
    tagger = Tagger.from_pretrained("out")
    assert tagger.transform.context_words == 100
    text = "\n".join(generate_random_texts(6))
    Path("new.txt").write_text(text)
    _, output = run_seqtag("tag", "out", "new.txt", "--layout", "paragraphs", "--format", "spans")
    cli_entities, [expected_entities] = json.loads(output)["entities"], tagger.predict([text])
    assert expected_entities and cli_entities == [
        pytest.approx(entity, abs=0.02) for entity in expected_entities
    ]

    Path("data/train.jsonl").unlink()
    Path("data/train.txt").write_text("Ana B-PER\n")
    assert run_train("--max_steps", 1, model="out", out="further")[0] == 0
    assert Tagger.from_pretrained("further").transform.context_words == 0
