import json
import random
import shutil
from unittest.mock import Mock

import pytest
from helpers import FIXTURES_DIRECTORY, build_corpus, generate_random_tags, tag_strings_to_spans
from inference_helpers import (
    HIGH_VARIANCE_INIT,
    HIGH_VARIANCE_INIT_BY_MODEL_TYPE,
    SENTENCES,
    has_entities,
    is_valid_tag_sequence,
)
from tiny_models import create_model_and_transform, read_sample_texts

from seqtag_dataset import SeqTagError, Tagger, mix
from seqtag_dataset.core.schemes import spans_to_tag_strings
from seqtag_dataset.inference.window_merging import merge_window_spans


@pytest.mark.parametrize("model_type, family", [("t5", "t5"), ("gpt2", "qwen"), ("bert", "bert")])
@pytest.mark.downloads
def test_any_input_gets_one_valid_tag_per_word(sample, model_type, family):
    limits = {"max_source_length": 64, "max_target_length": 96}
    model, transform = create_model_and_transform(
        model_type,
        family,
        sample,
        transform_options=limits,
        **HIGH_VARIANCE_INIT_BY_MODEL_TYPE[model_type],
    )
    long_sentence = " ".join(read_sample_texts()[:12]).split()
    sentences = [
        [],
        [""],
        ["1,2" * 500, "a"],
        ["\ud800", "\0", "</s>", "a b"],
        long_sentence,
        *SENTENCES[:3],
    ]
    tagger = Tagger(model.train(), transform)
    for options in ({"batch_size": 3}, {"num_beams": 1 if model_type == "bert" else 2}):
        predicted_tags = tagger.tag(iter(sentences), **options)
        assert all(
            is_valid_tag_sequence(tags, words)
            for tags, words in zip(predicted_tags, sentences, strict=True)
        )
        assert has_entities(predicted_tags[4][:40]) and has_entities(predicted_tags[4][-40:])
    assert all(module.training for module in model.modules())
    assert tagger.tag([]) == []


def test_tags_are_independent_of_order_and_batch_size(sample):
    tagger = Tagger(*create_model_and_transform("gpt2", "qwen", sample, **HIGH_VARIANCE_INIT))
    predicted_tags = tagger.tag(SENTENCES, batch_size=4)
    assert predicted_tags == [tagger.tag([words])[0] for words in SENTENCES] and has_entities(
        predicted_tags[0]
    )


def test_recurrent_model_uses_generate(sample, monkeypatch):
    model, transform = create_model_and_transform("mamba", "qwen", sample, **HIGH_VARIANCE_INIT)
    generate = Mock(wraps=model.generate)
    monkeypatch.setattr(model, "generate", generate)
    [tags] = Tagger(model, transform).tag(SENTENCES[:1])
    assert (
        generate.call_count == 1
        and is_valid_tag_sequence(tags, SENTENCES[0])
        and has_entities(tags)
    )


def test_max_positions_limits_window_length(sample):
    model, transform = create_model_and_transform(
        "gpt2", "qwen", sample, adds_tag_tokens=False, n_positions=128, **HIGH_VARIANCE_INIT
    )
    words = " ".join(read_sample_texts()[:6]).split()
    [tags] = Tagger(model, transform).tag([words])
    assert (
        is_valid_tag_sequence(tags, words) and has_entities(tags[:20]) and has_entities(tags[-20:])
    )


def test_consistent_windows_merge_to_original_spans():
    def to_scored_spans(tags):
        return dict.fromkeys(tag_strings_to_spans(tags), 0.9)

    rng = random.Random(0)
    for _ in range(300):
        tags = generate_random_tags(rng, 40)
        starts = range(0, 31, 6)
        consistent_windows = [
            (start, 10, to_scored_spans(tags[start : start + 10])) for start in starts
        ]
        assert list(merge_window_spans(consistent_windows).items()) == list(
            to_scored_spans(tags).items()
        )
        spans = list(
            merge_window_spans(
                [(start, 10, to_scored_spans(generate_random_tags(rng, 10))) for start in starts]
            )
        )
        assert tag_strings_to_spans(spans_to_tag_strings(spans, 40)) == spans


def test_prompt_and_types_select_task_in_mixed_dataset():
    person_dataset = build_corpus([(["Ana"], ["B-PER"])], prompt="People:", labels_in_prompt=True)
    drug_dataset = build_corpus([(["aspirin", "x"], ["B-DRUG", "B-DOSE"])], prompt="Drugs:")
    tagger = Tagger(
        *create_model_and_transform(
            "gpt2", "qwen", mix([person_dataset, drug_dataset]), **HIGH_VARIANCE_INIT
        )
    )
    assert tagger.resolve_prompt("People:", None) == ("People: <Person>", ["PER"])
    assert tagger.resolve_prompt(None, ["DRUG"]) == ("Drugs:", ["DOSE", "DRUG"])
    predicted_types = {tag[2:] for tags in tagger.tag(SENTENCES, prompt="Drugs:") for tag in tags}
    assert predicted_types - {""} and predicted_types <= {"", "DRUG", "DOSE"}
    for options, message in (({}, "several tasks"), ({"types": ["LOC"]}, "types=")):
        with pytest.raises(SeqTagError, match=message):
            tagger.tag(SENTENCES, **options)
    with pytest.raises(SeqTagError, match="raw text"):
        tagger.tag(["Ana left"], prompt="Drugs:")


@pytest.mark.downloads
def test_hub_token_classifier_tags_raw_text():
    tagger = Tagger.from_pretrained("dslim/bert-base-NER")
    text = "It rained.  Then Maria Lindqvist flew to New  York."
    assert tagger(text) == [
        {"text": "Maria Lindqvist", "type": "PER", "start": 17, "end": 32},
        {"text": "New  York", "type": "LOC", "start": 41, "end": 50},
    ]
    assert tagger(["", text]) == [[], tagger(text)]
    assert {entity["type"] for entity in tagger(text, types=["LOC"])} == {"LOC"}


def test_chat_model_tags_from_few_shot_prompt(tmp_path, sample):
    model, transform = create_model_and_transform(
        "llama", "qwen", sample, adds_tag_tokens=False, **HIGH_VARIANCE_INIT
    )
    model.save_pretrained(tmp_path)
    transform.tokenizer.save_pretrained(tmp_path)
    with pytest.raises(SeqTagError, match="types"):
        Tagger.from_pretrained(tmp_path)
    prompt = "Ana left -> <Person>Ana</Person> left\n"
    types = transform.tag_vocabulary.types
    predicted_tags = Tagger.from_pretrained(
        tmp_path, prompt=prompt, types=types, dtype="float32"
    ).tag(SENTENCES)
    assert predicted_tags == Tagger(model, transform).tag(SENTENCES, prompt=prompt)
    assert predicted_tags != Tagger(model, transform).tag(SENTENCES) and has_entities(
        predicted_tags[0]
    )


def test_format_1_tagger_loads_and_future_format_is_rejected(tmp_path):
    tagger = Tagger.from_pretrained(FIXTURES_DIRECTORY / "tagger-format-1")
    assert tagger.tag([["Ana", "Roe", "moved", "to", "Oslo", "in", "the", "spring", "."]]) == [
        ["B-PER", "I-PER", "O", "O", "B-LOC", "O", "O", "O", "O"]
    ]
    future_directory = shutil.copytree(FIXTURES_DIRECTORY / "tagger-format-1", tmp_path / "later")
    (future_directory / "seqtag.json").write_text(json.dumps({"seqtag_format": 99}))
    with pytest.raises(SeqTagError, match="upgrade"):
        Tagger.from_pretrained(future_directory)
