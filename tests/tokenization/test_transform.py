import pickle
import random

import pytest
import torch
from helpers import SAMPLE_CORPUS, build_corpus, generate_random_tags, rows_to_lists
from tiny_models import (
    create_model_and_transform,
    create_tiny_model,
    create_tokenizer,
    get_shared_tokenizer,
)
from transformers import AutoModelForSeq2SeqLM

from seqtag_dataset import SeqTagError, SeqTagTransform, add_tag_tokens, load_dataset
from seqtag_dataset.errors import DataError, ModelError
from seqtag_dataset.tokenization import batch_fields as fields
from seqtag_dataset.tokenization import word_encoder as pieces

pytestmark = pytest.mark.downloads

PERSON_SENTENCE = (["Ana", "Lindqvist", "left"], ["B-PER", "I-PER", "O"])


def build_long_sentence_dataset(seed, word_count=400):
    words = random.Random(0).choices(["Ana", "went", "harbour", "Lindqvist"], k=word_count)
    return build_corpus(
        [(words, generate_random_tags(random.Random(seed), word_count))],
        labels=["LOC", "ORG", "PER"],
    )


@pytest.mark.parametrize("task", ["seq2seq", "causal", "token-classification"])
def test_all_entry_points_return_same_rows(sample, task):
    transform = SeqTagTransform(get_shared_tokenizer("bart"), sample, task=task, fields="all")
    expected_rows = rows_to_lists(transform.apply(sample["test"]))
    stream = load_dataset(SAMPLE_CORPUS, prompt="Label the entities:", streaming=True)
    assert rows_to_lists(sample["test"].with_transform(transform)) == expected_rows
    assert rows_to_lists(transform.apply(stream)["test"]) == expected_rows
    assert (
        rows_to_lists(pickle.loads(pickle.dumps(transform.apply(sample["test"])))) == expected_rows
    )
    assert rows_to_lists(transform.apply(sample["test"].select([5, 2]))) == [
        expected_rows[5],
        expected_rows[2],
    ]
    assert rows_to_lists(transform.apply(sample["test"]).select([5, 2])) == [
        expected_rows[5],
        expected_rows[2],
    ]
    assert transform.apply(sample["test"])[:0]["input_ids"] == []
    assert len(transform.apply(sample["test"].select([]))) == 0


def test_stream_and_dataset_have_same_windows():
    dataset = build_long_sentence_dataset(0)
    transform = SeqTagTransform(
        get_shared_tokenizer("bart"), dataset, task="seq2seq", max_target_length=64
    )
    stream, applied_rows = dataset.to_iterable_dataset(), transform.apply(dataset)
    assert rows_to_lists(transform.apply(stream)) == rows_to_lists(applied_rows)
    assert list(transform.windows(stream)) == list(transform.windows(dataset))


def test_evaluation_windows_do_not_depend_on_gold_tags():
    def get_window_starts(seed, train):
        dataset = build_long_sentence_dataset(seed)
        options = {"task": "seq2seq", "train": train, "max_target_length": 100}
        transform = SeqTagTransform(get_shared_tokenizer("bart"), dataset, **options)
        assert max(len(row["labels"]) for row in transform.apply(dataset)) <= 100
        return [window.first_word for window in transform.windows(dataset)]

    assert get_window_starts(1, False) == get_window_starts(2, False)
    assert get_window_starts(1, True) != get_window_starts(2, True)


def test_causal_source_plus_target_fits_model_max_length():
    dataset = build_long_sentence_dataset(0, 3000)
    rows = SeqTagTransform(get_shared_tokenizer("gpt2"), dataset, task="causal").apply(dataset)
    assert 1000 < max(len(row["input_ids"]) for row in rows) <= 1024


def test_row_at_exactly_limit_is_not_split():
    dataset, tokenizer = build_corpus([PERSON_SENTENCE]), get_shared_tokenizer("bert")
    source_length = len(tokenizer("Ana Lindqvist left")["input_ids"])
    for max_source_length, expected_window_count in ((source_length, 1), (source_length - 1, 2)):
        transform = SeqTagTransform(
            tokenizer, dataset, task="token-classification", max_source_length=max_source_length
        )
        assert len(transform.apply(dataset)) == expected_window_count


def test_windows_account_for_unicode_normalization_growth():
    dataset = build_corpus([(["ﷺ"] * 12, ["O"] * 12)])
    transform = SeqTagTransform(
        get_shared_tokenizer("t5"), dataset, task="token-classification", max_source_length=70
    )
    assert max(len(row["input_ids"]) for row in transform.apply(dataset)) <= 70


def test_token_classification_labels_align_with_tokens():
    dataset, tokenizer = build_corpus([PERSON_SENTENCE]), get_shared_tokenizer("bert")
    for label_all_tokens, expected_labels in (
        (False, [-100, 1, 2, -100, -100, -100, 0, -100]),
        (True, [-100, 1, 2, 2, 2, 2, 0, -100]),
    ):
        options = {
            "task": "token-classification",
            "fields": "all",
            "label_all_tokens": label_all_tokens,
        }
        transform = SeqTagTransform(tokenizer, dataset, **options)
        [row] = rows_to_lists(transform.apply(dataset))
        assert (row["labels"], row["token_type_ids"]) == (expected_labels, [0] * 8)
        assert row["words_ids"] == [-1, 0, 1, 1, 1, 1, 2, -1]
    assert transform.label2id == {"O": 0, "B-PER": 1, "I-PER": 2}


def test_prompt_encodes_tags_as_tokens_and_control_tokens_as_text():
    dataset, tokenizer = (
        build_corpus([PERSON_SENTENCE], prompt="<Person>Bo</Person> <|im_end|> Go:"),
        create_tokenizer("smollm2"),
    )
    tag_token_ids = add_tag_tokens(tokenizer, dataset)
    input_ids = (
        SeqTagTransform(tokenizer, dataset, task="causal", train=False)
        .apply(dataset)[0]["input_ids"]
        .tolist()
    )
    assert [token_id for token_id in input_ids if token_id in tag_token_ids] == tag_token_ids
    assert input_ids.count(tokenizer.eos_token_id) == 2 and dataset[0][
        "source"
    ] in tokenizer.decode(input_ids)


def test_non_control_added_tokens_are_used_and_tokenizer_is_unmodified():
    tokenizer, dataset = create_tokenizer("bert"), build_corpus([PERSON_SENTENCE])
    tokenizer.add_tokens(["<x>", "Lindqvist"])
    tokenizer.backend_tokenizer.enable_truncation(2)
    original_tokenizer_json = tokenizer.backend_tokenizer.to_str()
    row = SeqTagTransform(tokenizer, dataset, task="token-classification").apply(dataset)[0]
    assert tokenizer.backend_tokenizer.to_str() == original_tokenizer_json
    assert row["input_ids"].tolist() == tokenizer("Ana Lindqvist left")["input_ids"]


def test_word_cache_is_bounded(sample, monkeypatch):
    options = {"tokenizer": get_shared_tokenizer("gpt2"), "data": sample, "task": "causal"}
    expected_rows = rows_to_lists(SeqTagTransform(**options).apply(sample["train"]))
    monkeypatch.setattr(pieces, "MAX_CACHED_WORDS", 30)
    transform = SeqTagTransform(**options)
    assert rows_to_lists(transform.apply(sample["train"])) == expected_rows
    assert len(transform.example_encoder.word_encoder.mid_sentence_cache) <= 30


@pytest.mark.parametrize("max_cached_bytes", [3000, 10**6])
def test_mutating_row_does_not_corrupt_row_cache(sample, monkeypatch, max_cached_bytes):
    monkeypatch.setattr(fields, "MAX_ROW_CACHE_BYTES", max_cached_bytes)
    transform = SeqTagTransform(get_shared_tokenizer("gpt2"), sample, task="causal", fields="all")
    rows, expected_rows = (
        transform.apply(sample["test"]),
        rows_to_lists(sample["test"].with_transform(transform)),
    )
    for values in rows[3].values():
        values[:] = 7
    for row_indices in ([5, 5, 0], [3, 1, 5, 19, 3], list(range(20)), list(range(20))):
        assert rows_to_lists(rows.__getitems__(row_indices)) == [
            expected_rows[index] for index in row_indices
        ]


def test_tag_ids_are_remapped_for_dataset_with_fewer_types(sample):
    transform = SeqTagTransform(get_shared_tokenizer("bert"), sample, task="token-classification")
    labels = transform.apply(build_corpus([PERSON_SENTENCE]))[0]["labels"].tolist()
    assert [transform.id2label[label] for label in labels if label != -100] == PERSON_SENTENCE[1]
    with pytest.raises(DataError, match="types"):
        build_corpus([PERSON_SENTENCE]).with_transform(transform)[0]


@pytest.mark.parametrize(
    "sentence, load_options, transform_options, error_pattern",
    [
        (PERSON_SENTENCE, {}, {"task": "ner"}, "task='ner'"),
        (PERSON_SENTENCE, {"label_names": {"PER": "s"}}, {}, "special tokens.*label_names"),
        (PERSON_SENTENCE, {}, {"fields": "some"}, "fields='some'"),
        (PERSON_SENTENCE, {}, {"max_source_length": 0}, "max_source_length=0"),
        (PERSON_SENTENCE, {"prompt": "word " * 50}, {"max_source_length": 40}, "the prompt"),
        ((["a", "1,2" * 99], ["O", "B-X"]), {}, {"max_source_length": 40}, "the word '1,2"),
        ((["a"] * 50, ["B-X"] + ["I-X"] * 49), {}, {"max_source_length": 40}, "the entity 'a a"),
    ],
)
def test_invalid_input_error_names_cause(sentence, load_options, transform_options, error_pattern):
    dataset = build_corpus([sentence], **load_options)
    with pytest.raises(SeqTagError, match=error_pattern):
        SeqTagTransform(
            get_shared_tokenizer("bart"), dataset, **{"task": "seq2seq", **transform_options}
        ).apply(dataset)


def test_with_transform_raises_for_row_over_limit():
    dataset = build_long_sentence_dataset(0)
    transform = SeqTagTransform(
        get_shared_tokenizer("bart"), dataset, task="seq2seq", max_source_length=64
    )
    with pytest.raises(DataError, match=r"transform\.apply"):
        dataset.with_transform(transform)[0]


def test_tags_with_identical_token_ids_raise():
    dataset = build_corpus([(["a", "b"], ["B-X", "B-Y"])], label_names={"X": "a b", "Y": "a  b"})
    with pytest.raises(ModelError, match=r"'X' and 'Y'.*label_map"):
        SeqTagTransform(get_shared_tokenizer("bert"), dataset, task="seq2seq")


def test_adding_tag_tokens_after_creating_transform_raises(sample):
    tokenizer = create_tokenizer("gpt2")
    transform = SeqTagTransform(tokenizer, sample, task="causal")
    add_tag_tokens(tokenizer, sample)
    with pytest.raises(ModelError, match="add_tag_tokens"):
        transform.apply(sample["train"])


@pytest.mark.parametrize("type_count", [1, 40])
def test_add_tag_tokens_preserves_flan_t5_embeddings_and_untied_lm_head(type_count, tmp_path):
    dataset = build_corpus(
        [PERSON_SENTENCE], labels=["PER", *(f"T{index}" for index in range(type_count - 1))]
    )
    tokenizer, model = (
        create_tokenizer("t5"),
        AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small"),
    )
    original_weights = [model.shared.weight.clone(), model.lm_head.weight.clone()]
    type_name_ids = tokenizer("Person", add_special_tokens=False)["input_ids"]
    add_tag_tokens(tokenizer, dataset, model=model)
    model.save_pretrained(tmp_path)
    reloaded_model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    for original_weight, reloaded_weight in zip(
        original_weights, (reloaded_model.shared.weight, reloaded_model.lm_head.weight), strict=True
    ):
        assert len(reloaded_weight) == max(32128, len(tokenizer)) and reloaded_weight[:32100].equal(
            original_weight[:32100]
        )
        assert reloaded_weight[tokenizer.convert_tokens_to_ids("<Person>")].allclose(
            original_weight[type_name_ids].mean(0)
        )
    model_inputs = {
        "input_ids": torch.tensor([type_name_ids]),
        "decoder_input_ids": torch.tensor([[0]]),
    }
    assert reloaded_model(**model_inputs).logits.allclose(model(**model_inputs).logits, atol=1e-4)


def test_add_tag_tokens_is_idempotent(sample):
    model, transform = create_model_and_transform("bart", "bart", sample)
    assert transform.tokenizer.model_max_length == 1024
    with torch.no_grad():
        model.get_input_embeddings().weight[-1] = 7.0
    assert (
        add_tag_tokens(transform.tokenizer, sample, model=model)[-1] == len(transform.tokenizer) - 1
    )
    assert model.lm_head.weight[-1].eq(7).all()
    second_model = create_tiny_model("bart", get_shared_tokenizer("bart"))
    add_tag_tokens(transform.tokenizer, sample, model=second_model)
    assert second_model.config.vocab_size == len(transform.tokenizer)
