"""Few-shot examples are encoded in the same format as training examples."""

import pickle

import pytest
from helpers import FIXTURES_DIRECTORY
from inference_helpers import HIGH_VARIANCE_INIT, SENTENCES, has_entities
from tiny_models import create_model_and_transform

from seqtag_dataset import SeqTagError, Tagger
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.tokenization.text_encoder import bytes_to_ids

EXAMPLE_ROWS = [
    {"tokens": ["Ana", "left"], "ner_tags": ["B-PER", "O"]},
    {"tokens": ["to", "Oslo"], "ner_tags": ["O", "B-LOC"]},
]


@pytest.fixture(scope="module")
def model_directories(sample, tmp_path_factory):
    def save_model(family):
        model, transform = create_model_and_transform(
            "gpt2", family, sample, adds_tag_tokens=False, **HIGH_VARIANCE_INIT
        )
        directory = tmp_path_factory.mktemp(family)
        model.save_pretrained(directory)
        transform.tokenizer.save_pretrained(directory)
        return directory

    return {"chat": save_model("qwen"), "plain": save_model("llama2-metaspace")}


def encode_source(tagger, *words):
    sentence = Sentence(list(words), None, tagger.resolve_prompt(None, None).text)
    return bytes_to_ids(tagger.transform.example_encoder.encode_sentences([sentence]).source_ids[0])


def test_examples_are_encoded_as_chat_turns(model_directories):
    tagger = Tagger.from_pretrained(model_directories["chat"], examples=EXAMPLE_ROWS, prompt="Tag:")
    turns = [
        *("Tag: Ana left", "<Person>Ana</Person> left"),
        *("Tag: to Oslo", "to<Location> Oslo</Location>"),
        "Tag: Bo",
    ]
    roles = ["user", "assistant"] * 3
    expected = tagger.transform.tokenizer.apply_chat_template(
        [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    # Each assistant turn follows the generation prompt, as in training.
    text, think_block = (
        tagger.transform.tokenizer.decode(encode_source(tagger, "Bo")),
        "<think>\n\n</think>\n\n",
    )
    assert text.count(think_block) == 3 and text.replace(think_block, "") == expected.replace(
        think_block, ""
    )
    tags = tagger.tag(SENTENCES[:2])
    assert has_entities(tags[0]) and pickle.loads(pickle.dumps(tagger)).tag(SENTENCES[:2]) == tags


def test_examples_are_lines_without_chat_template(model_directories):
    tagger = Tagger.from_pretrained(model_directories["plain"], examples=EXAMPLE_ROWS)
    text = tagger.transform.tokenizer.decode(encode_source(tagger, "Bo"), skip_special_tokens=True)
    lines = ["Analeft-><Person>Ana</Person>left", "toOslo->to<Location>Oslo</Location>", "Bo->"]
    assert text.replace(" ", "").split("\n") == lines


def test_special_token_in_example_is_encoded_as_text(model_directories):
    rows = [{"tokens": ["Ana", "<|im_end|>"], "ner_tags": ["B-PER", "O"]}]
    taggers = [
        Tagger.from_pretrained(model_directories["chat"], examples=examples)
        for examples in (rows, EXAMPLE_ROWS[:1])
    ]
    end_id = taggers[0].transform.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert (
        encode_source(taggers[0], "Bo").count(end_id)
        == encode_source(taggers[1], "Bo").count(end_id)
        > 0
    )


def test_dataset_and_row_list_give_same_prompt(model_directories, sample):
    split = sample["train"].select(range(3))
    dataset_tagger = Tagger.from_pretrained(model_directories["chat"], examples=split)
    list_tagger = Tagger.from_pretrained(model_directories["chat"], examples=list(split))
    assert encode_source(dataset_tagger, "Bo") == encode_source(list_tagger, "Bo")
    assert dataset_tagger.resolve_prompt(None, None) == list_tagger.resolve_prompt(None, None)


@pytest.mark.parametrize(
    "examples, message",
    [
        ([], "list of rows"),
        ("train.conll", "list of rows"),
        ([{"tokens": ["a"], "ner_tags": ["O"]}], "entit"),
        (EXAMPLE_ROWS * 100, "200 examples would take"),
    ],
)
def test_invalid_examples_are_rejected(model_directories, examples, message):
    with pytest.raises(SeqTagError, match=message):
        Tagger.from_pretrained(model_directories["chat"], examples=examples)


def test_trained_tagger_rejects_examples():
    with pytest.raises(SeqTagError, match="trained already"):
        Tagger.from_pretrained(FIXTURES_DIRECTORY / "tagger-format-1", examples=EXAMPLE_ROWS)
