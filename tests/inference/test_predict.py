"""`predict` lazily yields scored entities for texts and for word lists."""

import copy
import itertools
import math
import pickle
import unicodedata
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import tag_strings_to_spans
from inference_helpers import HIGH_VARIANCE_INIT, HIGH_VARIANCE_INIT_BY_MODEL_TYPE, SENTENCES
from tiny_models import (
    create_model_and_transform,
    create_tiny_model,
    create_tokenizer,
    read_sample_texts,
)

from seqtag_dataset import SeqTagError, SeqTagTransform, Tagger
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.core.spans import Span
from seqtag_dataset.decoding.automaton import TargetAutomaton, TargetVocabulary
from seqtag_dataset.inference.prompts import ResolvedPrompt
from seqtag_dataset.inference.window_merging import merge_window_spans
from seqtag_dataset.tokenization.text_encoder import bytes_to_ids

TEXTS = read_sample_texts()[:6]


@pytest.fixture(scope="module")
def classifier(sample):
    return Tagger(
        *create_model_and_transform("bert", "made-wordpiece", sample, **HIGH_VARIANCE_INIT)
    )


def get_spans(entities):
    return [Span(entity["start"], entity["end"], entity["type"]) for entity in entities]


def get_span_lists(sentences):
    return [sentence.spans for sentence in sentences]


def test_tag_and_call_are_consistent_with_predict(classifier):
    text, words = " ".join(TEXTS), SENTENCES[0]
    text_entities, empty_text_entities, word_entities, empty_list_entities = classifier.predict(
        iter([text, "", words, []])
    )
    assert empty_text_entities == empty_list_entities == [] and text_entities and word_entities
    assert all(
        text[entity["start"] : entity["end"]] == entity["text"] and 0 < entity["score"] <= 1
        for entity in text_entities
    )
    assert all(
        " ".join(words[entity["start"] : entity["end"]]) == entity["text"]
        for entity in word_entities
    )
    assert classifier(text) == [
        {key: value for key, value in entity.items() if key != "score"} for entity in text_entities
    ]
    assert tag_strings_to_spans(classifier.tag([words])[0]) == get_spans(word_entities)


def test_threshold_drops_lower_scoring_entities(classifier):
    sentences = [text.split() for text in read_sample_texts()[:40]]
    predictions = list(classifier.predict(sentences))
    scores = sorted(entity["score"] for entities in predictions for entity in entities)
    median_score = scores[len(scores) // 2]
    expected = [
        [entity for entity in entities if entity["score"] >= median_score]
        for entities in predictions
    ]
    assert list(classifier.predict(sentences, threshold=median_score)) == expected != predictions
    tags = classifier.tag(sentences, threshold=median_score)
    assert list(map(tag_strings_to_spans, tags)) == list(map(get_spans, expected))
    assert classifier(TEXTS[0], threshold=1) == []


@pytest.mark.parametrize(
    "inputs, options, message",
    [
        ("Ana left", {}, r"pass \[text\]"),
        ([], {"threshold": 80}, "from 0 to 1"),
        ([], {"threshold": math.nan}, "from 0 to 1"),
        ([], {"batch_size": 0}, "batch_size"),
        ([], {"num_beams": 2}, "generative"),
    ],
)
def test_invalid_arguments_are_rejected_before_iteration(classifier, inputs, options, message):
    with pytest.raises(SeqTagError, match=message):
        classifier.predict(inputs, **options)


@pytest.mark.parametrize(
    "item, max_buffered_batches", [("Ana left.", 64), ("", 64), (["a" * 99] * 70, 2)]
)
def test_infinite_input_is_read_with_bounded_buffer(classifier, item, max_buffered_batches):
    read_counter = itertools.count()
    results = classifier.predict((item for _ in read_counter), batch_size=2)
    next(results)
    assert next(read_counter) <= 2 * max_buffered_batches and torch.is_grad_enabled()


def test_context_does_not_enlarge_buffer(sample):
    options = {"transform_options": {"context_words": 100}, **HIGH_VARIANCE_INIT}
    tagger, read_counter = (
        Tagger(*create_model_and_transform("bert", "made-wordpiece", sample, **options)),
        itertools.count(),
    )
    documents = (tagger.split_text("Ana left. " * 16) for _ in read_counter)
    next(tagger.predict_documents(documents, batch_size=4))
    # A GPU reads a second buffer of 128 sentences.
    assert 16 * next(read_counter) in (128, 256)


def test_asynchronous_device_runs_next_buffer_before_results_are_yielded(classifier, monkeypatch):
    texts = [*read_sample_texts()[:70], *[""] * 70, TEXTS[0]]
    expected = list(classifier.predict(texts, batch_size=1))
    monkeypatch.setattr("seqtag_dataset.inference.classification._is_asynchronous", lambda _: True)
    spy = mock.Mock(wraps=classifier.predictor)
    for method_name in ("_build_batches", "_run_batches", "_copy_to_host"):
        getattr(spy, method_name).side_effect = getattr(classifier.predictor, method_name)
        monkeypatch.setattr(classifier.predictor, method_name, getattr(spy, method_name))
    results = classifier.predict(texts, batch_size=1)
    first_result = next(results)
    assert [name for name, _, _ in spy.mock_calls] == [
        *("_build_batches", "_run_batches"),
        *("_build_batches", "_copy_to_host", "_run_batches"),
    ]
    assert [first_result, *results] == expected
    assert spy._copy_to_host.call_count == spy._build_batches.call_count


class TorchCallRecorder(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.function_names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.function_names.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "config_options, accepts_4d_mask",
    [
        ({}, True),
        ({"is_decoder": True}, False),
        ({"_attn_implementation": "eager"}, False),
    ],
)
def test_asynchronous_device_gives_same_entities_with_one_synchronization(
    sample, monkeypatch, config_options, accepts_4d_mask
):
    model, transform = create_model_and_transform(
        "bert", "made-wordpiece", sample, **config_options, **HIGH_VARIANCE_INIT
    )
    expected = list(Tagger(model, transform).predict(TEXTS, batch_size=5))
    monkeypatch.setattr("seqtag_dataset.inference.classification._is_asynchronous", lambda _: True)
    tagger = Tagger(model, transform)
    tagger(TEXTS[0])
    with TorchCallRecorder() as recorder:
        assert list(tagger.predict(TEXTS, batch_size=5)) == expected
    if accepts_4d_mask:
        synchronizing_names = {"__bool__", "__int__", "item", "tolist", "nonzero", "cpu"}
        assert [name for name in recorder.function_names if name in synchronizing_names] == ["cpu"]


def test_word_logits_decode_to_predictions_with_label_bias(classifier):
    documents = [list(classifier.split_text(" ".join(TEXTS))), [], [Sentence([]), Sentence(["x"])]]
    word_logits = classifier.compute_word_logits(documents)
    prompt = classifier.resolve_prompt(None, None)
    unbiased = classifier.decode_word_logits(documents, word_logits, prompt)
    assert unbiased == list(classifier.predict_documents(documents))
    label_bias = 8.0 * (np.arange(word_logits.logits.shape[1]) == 0)
    biased_model = copy.deepcopy(classifier.model)
    biased_model.classifier.bias.data += biased_model.classifier.bias.new_tensor(label_bias)
    expected = next(Tagger(biased_model, classifier.transform).predict_documents(documents))
    [biased, *_] = classifier.decode_word_logits(documents, word_logits, prompt, label_bias)
    assert get_span_lists(biased) == get_span_lists(expected) != get_span_lists(unbiased[0])


def test_label_probabilities_are_softmax_of_gold_tags(classifier):
    sentence = Sentence(["Ana", "Roe", "left", "Oslo"], [Span(0, 2, "PER"), Span(3, 4, "UNKNOWN")])
    [[], [probabilities]] = classifier.compute_label_probabilities([[], [sentence]])
    softmax = torch.tensor(classifier.compute_word_logits([[sentence]]).logits).softmax(1)
    label_ids = [classifier.transform.label2id[tag] for tag in ("B-PER", "I-PER", "O")]
    assert probabilities.tolist() == pytest.approx([*softmax[range(3), label_ids].tolist(), 0])


class CapitalizedWordPredictor:
    """A `Predictor` without a model: each capitalized word is a person, scored by its length."""

    max_positions = None

    def resolve_prompt(self, prompt, types):
        return ResolvedPrompt("", ["PER"])

    def validate_request(self, request):
        assert request.num_beams == 1

    def predict(self, groups, request, on_progress):
        return [
            {
                Span(index, index + 1, "PER"): len(word) / 10
                for index, word in enumerate(sentence.words)
                if word.istitle()
            }
            for group in groups
            for sentence in group.sentences
        ]


def test_tagger_accepts_predictor_without_torch_model(classifier):
    tagger = Tagger.from_predictor(CapitalizedWordPredictor(), classifier.transform)
    expected = [{"text": "Marta", "type": "PER", "start": 9, "end": 14, "score": 0.5}]
    for tagger_copy in (tagger, pickle.loads(pickle.dumps(tagger))):
        assert list(tagger_copy.predict(["Bo left. Marta stayed.", ""], threshold=0.3)) == [
            expected,
            [],
        ]


def test_buffer_size_does_not_change_order_or_offsets(classifier):
    texts = [*read_sample_texts()[:40], "\n\n".join(read_sample_texts()[:80]), "", TEXTS[0]]
    buffered_predictions, unbuffered_predictions = (
        classifier.predict(texts, batch_size=1),
        classifier.predict(texts),
    )
    for buffered, unbuffered in zip(buffered_predictions, unbuffered_predictions, strict=True):
        assert buffered == [pytest.approx(entity, abs=1e-3) for entity in unbuffered]


def test_word_cache_size_is_bounded(classifier, monkeypatch):
    monkeypatch.setattr("seqtag_dataset.tokenization.word_encoder.MAX_CACHED_CHARACTERS", 1000)
    classifier.tag(([f"word{number}", "x"] for number in range(900)), batch_size=4)
    assert len(classifier.transform.example_encoder.word_encoder.mid_sentence_cache) < 400


def test_format_characters_and_normalization_form_do_not_change_entities(sample):
    tagger = Tagger(*create_model_and_transform("gpt2", "qwen", sample, **HIGH_VARIANCE_INIT))
    plain = "José Müller left São Paulo for Zürich with Renée."
    with_format_characters = (
        "\ufeffJosé Mül\u00adler \u200eleft São\u200b Paulo for Zü\u2060rich with Renée\u200f."
    )
    texts = [
        plain,
        with_format_characters,
        *(unicodedata.normalize("NFD", text) for text in (plain, with_format_characters)),
    ]

    def normalize_entity(entity):
        visible_text = "".join(
            character for character in entity["text"] if unicodedata.category(character) != "Cf"
        )
        return unicodedata.normalize("NFC", visible_text), entity["type"], round(entity["score"], 3)

    first, *others = ([*map(normalize_entity, entities)] for entities in tagger.predict(texts))
    assert first and others == [first] * 3


def iter_teacher_forced_probabilities(model, transform, sentence):
    """Yield each target token's parser state and its probability among the allowed tokens."""
    encoded = transform.example_encoder.encode_sentences([sentence])
    source, target = bytes_to_ids(encoded.source_ids[0]), bytes_to_ids(encoded.target_ids[0])
    if transform.task == "seq2seq":
        logits = model(torch.tensor([source]), labels=torch.tensor([target])).logits[0]
    else:
        logits = model(torch.tensor([source + target])).logits[0, len(source) - 1 : -1]
    vocabulary = TargetVocabulary(transform.example_encoder, transform.tag_vocabulary.types)
    state = TargetAutomaton(vocabulary, sentence.words).create_initial_state()
    for token, step_logits in zip(target, logits, strict=True):
        yield (
            state.parser_state,
            step_logits[state.allowed_token_ids]
            .softmax(0)[state.allowed_token_ids.index(token)]
            .item(),
        )
        state = state.consume_token(token)


@pytest.mark.parametrize(
    "model_type, family, num_beams",
    [("t5", "made-wordpiece", 1), ("gpt2", "qwen", 1), ("gpt2", "qwen", 3), ("mamba", "qwen", 2)],
)
def test_generative_score_matches_teacher_forced_probability(sample, model_type, family, num_beams):
    model, transform = create_model_and_transform(
        model_type,
        family,
        sample,
        **HIGH_VARIANCE_INIT_BY_MODEL_TYPE.get(model_type, HIGH_VARIANCE_INIT),
    )
    tagger = Tagger(model.eval(), transform)
    sentences = [words[:7] for words in SENTENCES[:5]]
    predictions = list(tagger.predict(sentences, num_beams=num_beams))
    assert any(predictions)
    for words, entities in zip(sentences, predictions, strict=True):
        sentence = Sentence(words, get_spans(entities), tagger.resolve_prompt(None, None).text)
        states, probabilities = zip(
            *iter_teacher_forced_probabilities(model, transform, sentence), strict=True
        )
        expected = []
        for start, end, _ in sentence.spans:
            # From the first step at which a tag could open two words earlier, to the closing tag.
            first_index = next(
                index
                for index, state in enumerate(states)
                if state.next_word_index > start - 2
                or (state.next_word_index == start - 2 and not state.innermost_open_span)
            )
            last_index = next(
                index
                for index, state in enumerate(states)
                if state.next_word_index == end and not state.innermost_open_span
            )
            expected.append(math.prod(probabilities[first_index:last_index]))
        assert [entity["score"] for entity in entities] == pytest.approx(expected, rel=1e-3)


def test_merged_span_score_is_bounded_by_window_scores():
    same_type_spans = merge_window_spans(
        [(0, 8, {Span(3, 8, "X"): 0.9}), (4, 8, {Span(0, 6, "X"): 0.7})]
    )
    assert same_type_spans == {Span(3, 10, "X"): 0.7}
    conflicting_spans = merge_window_spans(
        [(0, 8, {Span(3, 8, "X"): 0.9}), (4, 8, {Span(0, 6, "Y"): 0.7})]
    )
    assert conflicting_spans == pytest.approx({Span(3, 6, "X"): 0.1, Span(6, 10, "Y"): 0.3})


def build_lookup_classifier(labels, tags):
    """Build a context-independent classifier that predicts `tags[word]`, or else `O`."""
    tokenizer = create_tokenizer("made-word-level")
    tokenizer.add_tokens(list(tags))
    model = create_tiny_model("bert", tokenizer, id2label=dict(enumerate(labels)))
    embeddings = model.bert.embeddings
    with torch.no_grad():
        for weight in [*model.bert.encoder.parameters(), *embeddings.parameters()]:
            weight.zero_()
        for module in model.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.weight.fill_(1)
        embedding_matrix = embeddings.word_embeddings.weight
        embedding_matrix[:, labels.index("O")] = 1
        for word, tag in tags.items():
            row = embedding_matrix[tokenizer.convert_tokens_to_ids(word)].zero_()
            row[labels.index(tag)] = 1
        model.classifier.weight.copy_(2 * torch.eye(len(labels), 32))
    return model, tokenizer


@pytest.mark.parametrize("first_role", ["B", "I"])
def test_external_classifier_scheme_is_inferred_from_predictions(tmp_path, first_role):
    tags = {"Maria": f"{first_role}-PER", "Lindqvist": "I-PER", "Bo": "B-PER"}
    for component in build_lookup_classifier(["O", "B-PER", "I-PER"], tags):
        component.save_pretrained(tmp_path)
    tagger = pickle.loads(pickle.dumps(Tagger.from_pretrained(tmp_path)))
    well_formed, dangling = tagger.predict(
        [["to", "Maria", "Lindqvist", "Bo"], ["to", "Lindqvist"]]
    )
    assert (
        get_spans(well_formed) == [(1, 3, "PER"), (3, 4, "PER")] and well_formed[0]["score"] > 0.99
    )
    is_dangling_accepted = get_spans(dangling) == [(1, 2, "PER")] and dangling[0]["score"] > 0.99
    assert is_dangling_accepted == (first_role == "I")


def test_windowed_decoding_matches_whole_sentence_decoding(sample):
    labels = ["O", *(f"{role}-{type_}" for type_ in ("LOC", "MISC", "ORG", "PER") for role in "BI")]
    model, tokenizer = build_lookup_classifier(labels, {"Maria": "B-PER", "Lindqvist": "I-PER"})
    words = ["to", "Maria", *["Lindqvist"] * 30, "to", "to", "Maria", *["to"] * 9]
    predictions = []
    for limit in (10, 100):
        options = {"task": "token-classification", "max_source_length": limit}
        predictions += Tagger(model, SeqTagTransform(tokenizer, sample, **options)).predict([words])
    assert get_spans(predictions[0]) == [(1, 32, "PER"), (34, 35, "PER")]
    assert predictions[0] == [pytest.approx(entity) for entity in predictions[1]]
