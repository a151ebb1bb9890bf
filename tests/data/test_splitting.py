"""`hold_out` splits a corpus so that no held-out sentence is in training."""

import json
import random

import datasets
import pytest
from helpers import FIXTURES_DIRECTORY

from seqtag_dataset import SeqTagError, from_dataset, hold_out, mix
from seqtag_dataset.data.schema import get_settings
from seqtag_dataset.data.splitting import RowSplitFeatures, partition_rows
from seqtag_dataset.data.training_record import (
    HELD_OUT_FILE_NAME,
    HeldOutRecord,
    TrainingDataRecord,
    _hash_sentences,
    _unpack_bloom_filter,
    hold_out_missing_splits,
)


def build_rows(documents, **config):
    """Each sentence is one word, which is an entity if it is capitalized."""
    rows = [
        {
            "tokens": [word],
            "ner_tags": ["B-X" if word.istitle() else "O"],
            "document_id": str(index),
        }
        for index, words in enumerate(documents)
        for word in words
    ]
    return from_dataset(datasets.Dataset.from_list(rows), **config)


def build_contents(documents):
    rows = [
        (word, index, word.istitle()) for index, words in enumerate(documents) for word in words
    ]
    return RowSplitFeatures(*zip(*rows, strict=True))


def build_documents(sizes, prefix="W"):
    return [[f"{prefix}{index}.{i}" for i in range(size)] for index, size in enumerate(sizes)]


def are_disjoint(splits, column):
    values = [set(map(str, split[column])) for split in splits.values()]
    return sum(map(len, values)) == len(set().union(*values))


def count_rows(splits):
    return {name: len(split) for name, split in splits.items()}


def get_texts_by_split(documents, seed=0):
    splits = hold_out(build_rows(documents), seed=seed)
    return {name: {words[0] for words in rows["tokens"]} for name, rows in splits.items()}


def test_splits_keep_documents_whole_and_approximate_fractions():
    rng = random.Random(0)
    documents = build_documents(rng.randint(1, 5) for _ in range(1000))
    for _ in range(200):
        rng.choice(documents).append(rng.choice(rng.choice(documents)))
    rows = build_rows(documents, prompt="Find:")
    splits = hold_out(rows, 0.1, 0.2)
    assert are_disjoint(splits, "document_id") and are_disjoint(splits, "tokens")
    fractions = {name: count / len(rows) for name, count in count_rows(splits).items()}
    assert fractions == pytest.approx({"train": 0.7, "validation": 0.1, "test": 0.2}, abs=0.04)
    kept_words = {words[0] for split in splits.values() for words in split["tokens"]}
    assert kept_words == {word for words in documents for word in words}
    ids = [list(map(int, split["id"])) for split in splits.values()]
    assert all(split_ids == sorted(split_ids) for split_ids in ids) and get_settings(
        splits
    ) == get_settings(rows)


def test_sentence_shared_by_all_documents_is_only_in_train():
    splits = hold_out(build_rows([[*words, "Signed"] for words in build_documents([4] * 100)]))
    assert are_disjoint(splits, "document_id") and are_disjoint(splits, "tokens")
    assert ["Signed"] in list(splits["train"]["tokens"])


@pytest.mark.parametrize("sizes", [[50] * 4, [34, 33, 33], [80] + [1] * 20])
def test_three_documents_are_split_by_document(sizes):
    rows = build_rows(build_documents(sizes))
    for seed in range(5):
        splits = hold_out(rows, seed=seed)
        assert are_disjoint(splits, "document_id") and len(splits["train"]) >= max(sizes) - 1


@pytest.mark.parametrize("sizes", [[100], [60, 40]])
def test_fewer_than_three_documents_are_split_by_sentence(sizes):
    rows = build_rows([words * 2 for words in build_documents(sizes)])
    splits, record = hold_out_missing_splits(datasets.DatasetDict(train=rows), 0.1)
    assert are_disjoint(splits, "tokens") and sum(count_rows(splits).values()) == 200
    assert "by sentence" in record.console_message and "by sentence" in record.describe_split(
        "test"
    )


def test_split_assignment_is_stable_when_corpus_grows():
    for seed in range(2):
        rng = random.Random(seed)
        documents = build_documents(rng.randint(1, 9) for _ in range(350))
        original_splits = get_texts_by_split(documents[:300], seed)
        # New documents that quote old ones must not move them.
        for words in documents[300:]:
            words.append(rng.choice(sorted(original_splits["train"])))
        extended_splits = get_texts_by_split(rng.sample(documents, 350), seed)
        assert all(texts <= extended_splits[name] for name, texts in original_splits.items())
    assert get_texts_by_split(documents[:300], seed=0) != original_splits


def test_random_partitions_are_disjoint_and_have_entities():
    rng, partition_count = random.Random(0), 0
    for seed in range(300):
        words = [f"{rng.choice('Www')}{index}" for index in range(rng.randint(3, 60))]
        documents = [rng.choices(words, k=rng.randint(1, 12)) for _ in range(rng.randint(1, 12))]
        contents = build_contents(documents)
        if partition := partition_rows(contents, {"validation": 0.1, "test": 0.3}, seed):
            partition_count += 1
            texts = [
                {contents.sentence_texts[i] for i in rows}
                for rows in partition.indices_by_split.values()
            ]
            assert (
                sum(map(len, texts))
                == len(set(contents.sentence_texts))
                == len(set().union(*texts))
            )
            assert all(any(map(str.istitle, split_texts)) for split_texts in texts)
    assert partition_count > 150


def test_mix_with_raw_text_preserves_document_ids():
    texts = from_dataset([{"text": "Ana left.", "spans": [[0, 3, "X"]]}])
    mixed = mix([build_rows(build_documents([2] * 30)), texts])
    assert len(set(mixed["document_id"])) == 31


def test_hold_out_creates_only_missing_splits():
    rows = build_rows(build_documents([2] * 50))
    expected = count_rows(hold_out(rows))
    splits = hold_out(datasets.DatasetDict(train=rows, test=rows.take(3)))
    assert count_rows(splits) == {**expected, "train": 100 - expected["validation"], "test": 3}
    assert count_rows(hold_out(splits)) == count_rows(splits)
    without_validation = count_rows(hold_out(rows, validation=0))
    assert without_validation == {"train": 100 - expected["test"], "test": expected["test"]}


def test_three_entities_are_assigned_one_per_split():
    splits = hold_out(
        build_rows([[f"w{index}"] for index in range(47)] + [["Ana"], ["Bo"], ["Cy"]])
    )
    assert [sum(tags[0] for tags in split["ner_tags"]) for split in splits.values()] == [1, 1, 1]


def test_hold_out_rejects_invalid_inputs():
    rows = build_rows(build_documents([1] * 20))
    for arguments, message in [
        ([rows.take(9)], "9 sentences is too small"),
        ([build_rows([["Same"]] * 50)], "too small"),
        ([build_rows([[f"w{index}", "Signed"] for index in range(100)])], "too small"),
        ([rows.to_iterable_dataset()], "stream"),
        ([datasets.DatasetDict(test=rows)], "no train split"),
        (["corpus.conll"], "takes rows"),
        ([rows, 10], "validation=10"),
        ([rows, 0.5, 0.5], "nothing to train on"),
    ]:
        with pytest.raises(SeqTagError, match=message):
            hold_out(*arguments)


@pytest.mark.parametrize("sizes", [[3] * 60, [180]])
def test_record_finds_rows_in_edited_corpus_but_not_in_unrelated_corpus(sizes, tmp_path):
    documents = build_documents(sizes)
    splits, record = hold_out_missing_splits(datasets.DatasetDict(train=build_rows(documents)), 0.1)
    other_documents = build_documents(sizes, prefix="V")
    other_rows = datasets.DatasetDict(train=build_rows(other_documents))
    other_splits, other_record = hold_out_missing_splits(other_rows, 0.1)
    corpora = [(other_record, other_splits), (record, splits)]
    TrainingDataRecord.from_training_corpora(corpora, TrainingDataRecord()).write_to_directory(
        tmp_path
    )
    stored = TrainingDataRecord.from_dict(json.loads((tmp_path / HELD_OUT_FILE_NAME).read_text()))
    assert stored.find_held_out_rows(build_contents(documents))[1] == record.indices_by_split
    new_documents = build_documents(sizes, prefix="U")
    edited = build_contents([*new_documents, *documents[::-1]])
    found_texts = {
        edited.sentence_texts[index] for index in stored.find_held_out_rows(edited)[1]["test"]
    }
    assert found_texts == {words[0] for words in splits["test"]["tokens"]}
    unrelated = build_contents([*new_documents, sorted(found_texts)[:3]])
    assert stored.find_held_out_rows(unrelated)[1] == {}


def test_copies_that_differ_in_case_or_punctuation_share_split():
    documents = build_documents([4] * 60)
    copies = [[f"{word.upper()} !" for word in words] for words in documents]
    splits = hold_out(build_rows([*documents, *copies]))
    assert sum(count_rows(splits).values()) == 480
    for rows in splits.values():
        words = {words[0] for words in rows["tokens"]}
        assert {f"{word.upper()} !" for word in words if "!" not in word} <= words


def build_training_record(texts, base_record):
    return TrainingDataRecord.from_training_corpora(
        [(HeldOutRecord(), {"train": build_rows([texts])})], base_record
    )


@pytest.mark.parametrize("sizes", [(40, 1000), (1000, 40)])
def test_overlap_estimate_covers_base_tagger_and_ignores_new_sentences(sizes):
    rng = random.Random(0)
    base_texts, texts, new_texts = build_documents([*sizes, 2000])
    record = build_training_record(texts, build_training_record(base_texts, TrainingDataRecord()))
    for trained_texts in (base_texts, texts):
        assert record.estimate_overlap(f"{t.lower()}!" for t in trained_texts[:8]) == 1
    for count in (60, 150, 240):
        sample = rng.sample(base_texts + texts, count) + rng.sample(new_texts, 300 - count)
        assert record.estimate_overlap(sample) == pytest.approx(count / 300, abs=0.06)
    samples = (rng.sample(new_texts, rng.randint(1, 100)) for _ in range(100))
    assert not any(map(record.estimate_overlap, samples))


def test_sentence_filter_cannot_confirm_one_sentence():
    texts, new_texts = build_documents([520, 2000])
    bits = _unpack_bloom_filter(build_training_record(texts, TrainingDataRecord()).sentence_filter)
    assert bits[_hash_sentences(new_texts) % len(bits)].mean() > 0.05


@pytest.mark.parametrize(
    "case", json.loads((FIXTURES_DIRECTORY / "held-out-without-digests.json").read_text())
)
def test_record_without_digests_matches_only_original_corpus(case):
    record = HeldOutRecord.from_dict(case["record"])
    original_contents, other_contents = (
        build_contents(
            [[*words, *case["shared"]] for words in build_documents(case["sizes"], prefix)]
        )
        for prefix in "WV"
    )
    expected = {name: case["record"][name] for name in ("validation", "test")}
    assert record.find_held_out_indices(original_contents) == expected
    assert record.find_held_out_indices(other_contents) == {}
