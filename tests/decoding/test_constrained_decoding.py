"""Speculative decoding and best-first search, compared with constrained `generate`."""

import itertools
import random

import pytest
import torch
from helpers import build_corpus, tag_strings_to_spans
from inference_helpers import (
    HIGH_VARIANCE_INIT,
    SENTENCES,
    create_decoders,
    encode_windows,
    is_valid_tag_sequence,
)
from tiny_models import create_model_and_transform, create_tiny_model

from collator import SeqTagCollator
from seqtag_dataset import Tagger, TagLogitsProcessor
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.core.spans import Span
from seqtag_dataset.decoding.automaton import TargetAutomaton, TargetVocabulary
from seqtag_dataset.decoding.best_first_search import SearchBranch
from seqtag_dataset.decoding.torch_backend import TorchBackend
from seqtag_dataset.errors import DataError, OptionError
from seqtag_dataset.tokenization.text_encoder import bytes_to_ids

pytestmark = pytest.mark.downloads

PROMPT = "Label the entities:"


def approximate_scores(scores_by_window):
    return [pytest.approx(span_scores, rel=5e-3) for span_scores in scores_by_window]


def get_log_probabilities(scores_by_window):
    return [span_scores.log_probability for span_scores in scores_by_window]


@pytest.mark.parametrize(
    "model_type, tokenizer_family, adds_tag_tokens, config_options, has_linear_head",
    [
        ("t5", "t5", True, {"initializer_factor": 2.0}, True),
        ("t5", "byt5", False, {"initializer_factor": 2.0}, True),
        ("bart", "bart", True, {"init_std": 0.4}, True),
        ("bart", "bart", False, {"init_std": 0.4}, True),
        ("gpt2", "gpt2", True, HIGH_VARIANCE_INIT, True),
        ("gpt2", "gpt2", False, HIGH_VARIANCE_INIT, True),
        ("llama", "smollm2", True, HIGH_VARIANCE_INIT, True),
        ("llama", "llama2-metaspace", False, HIGH_VARIANCE_INIT, True),
        ("mistral", "llama2-prepend-chat", True, {**HIGH_VARIANCE_INIT, "sliding_window": 8}, True),
        (
            "gemma2",
            "gemma",
            True,
            {**HIGH_VARIANCE_INIT, "final_logit_softcapping": 5.0, "sliding_window": 8},
            False,
        ),
        ("bloom", "qwen", True, HIGH_VARIANCE_INIT, True),
    ],
)
def test_speculative_decoding_matches_generate(
    sample, model_type, tokenizer_family, adds_tag_tokens, config_options, has_linear_head
):
    model, transform = create_model_and_transform(
        model_type, tokenizer_family, sample, adds_tag_tokens=adds_tag_tokens, **config_options
    )
    windows = encode_windows(transform, SENTENCES, PROMPT)
    types = transform.tag_vocabulary.types
    with torch.inference_mode():
        backend = TorchBackend(model.eval())
        assert (
            backend.supports_cache_rollback
            and (backend.linear_lm_head is not None) == has_linear_head
        )
        decode_with_generate, decoder = create_decoders(model, transform)
        expected_scores = decode_with_generate(windows, types, 1)
        batched_scores = decoder.decode_greedy(windows, types)
        assert batched_scores == approximate_scores(expected_scores)
        assert get_log_probabilities(batched_scores) == pytest.approx(
            get_log_probabilities(expected_scores), rel=5e-3, abs=1e-3
        )
        unbatched_scores = [decoder.decode_greedy([window], types)[0] for window in windows]
        assert unbatched_scores == approximate_scores(expected_scores)
    tagged_word_count = sum(end - start for spans in expected_scores for start, end, _ in spans)
    assert 0 < tagged_word_count < sum(map(len, SENTENCES))


@pytest.mark.parametrize(
    "model_type, tokenizer_family, adds_tag_tokens, config_options",
    [
        ("t5", "t5", True, {}),
        ("bart", "bart", False, {"init_std": 0.1}),
        ("llama", "qwen", True, {"initializer_range": 0.1}),
        ("llama", "qwen", False, {"initializer_range": 0.1}),
        ("gemma2", "gemma", True, {"initializer_range": 0.2, "final_logit_softcapping": 5.0}),
    ],
)
def test_best_first_search_matches_exhaustive_beam_search(
    sample, model_type, tokenizer_family, adds_tag_tokens, config_options
):
    model, transform = create_model_and_transform(
        model_type, tokenizer_family, sample, adds_tag_tokens=adds_tag_tokens, **config_options
    )
    windows = encode_windows(transform, [words[:2] for words in SENTENCES], PROMPT)
    types = transform.tag_vocabulary.types[:2]
    with torch.inference_mode():
        decode_with_generate, decoder = create_decoders(model, transform)
        # Two words and two types have 11 taggings, so 11 beams are exhaustive.
        expected_scores = decode_with_generate(windows, types, 11)
        best_first_scores = decoder.decode_best_first(windows, types, 11)
        assert best_first_scores == approximate_scores(expected_scores)
        assert get_log_probabilities(best_first_scores) == pytest.approx(
            get_log_probabilities(expected_scores), rel=5e-3, abs=1e-3
        )
        greedy_scores = decoder.decode_greedy(windows, types)
    assert list(map(list, greedy_scores)) != list(map(list, expected_scores))


@pytest.mark.parametrize("adds_tag_tokens", [True, False])
@pytest.mark.parametrize("max_nesting_depth", [1, 3])
def test_skipping_words_equals_consuming_their_tokens(sample, adds_tag_tokens, max_nesting_depth):
    _, transform = create_model_and_transform(
        "gpt2", "qwen", sample, adds_tag_tokens=adds_tag_tokens
    )
    transform.example_encoder.max_nesting_depth = max_nesting_depth
    vocabulary = TargetVocabulary(transform.example_encoder, transform.tag_vocabulary.types)
    rng, skipped_word_count = random.Random(0), 0
    for _ in range(40):
        words = rng.choices(["Ana", "left", "<", "</", "<Person>", "Ouagadougou", "."], k=7)
        state = TargetAutomaton(vocabulary, words).create_initial_state()
        while state.allowed_token_ids:
            token_ids, token_offsets, _ = state.automaton.encoded_words
            start, stepped_state = state.parser_state.next_word_index, state
            for end in range(start + 1, start + 1 + state.count_skippable_words()):
                word_token_ids = token_ids[token_offsets[end - 1] : token_offsets[end]]
                expected_ids = [word_token_ids[0], *state.allowed_token_ids[1:]]
                assert stepped_state.allowed_token_ids == expected_ids
                for token_id in word_token_ids:
                    stepped_state = stepped_state.consume_token(token_id)
                skipped_state = state.skip_words(end - start)
                assert skipped_state.partial_matches == stepped_state.partial_matches
                skipped_word_count += 1
            state = state.consume_token(rng.choice(state.allowed_token_ids))
    assert skipped_word_count > 20


def test_fully_forced_longest_target_does_not_exceed_max_positions(sample):
    _, transform = create_model_and_transform("bart", "bart", sample)
    layout, words, types = (
        transform.example_encoder,
        list("abcdef"),
        transform.tag_vocabulary.types[:1],
    )
    max_positions = layout.compute_max_target_length(words)
    model = create_tiny_model("bart", transform.tokenizer, max_position_embeddings=max_positions)
    sentence = Sentence(words, [Span(index, index + 1, types[0]) for index in range(len(words))])
    state, forced_ids = (
        TargetAutomaton(TargetVocabulary(layout, types), words).create_initial_state(),
        [],
    )
    for token_id in bytes_to_ids(layout.encode_sentences([sentence])[2][0]):
        forced_ids += [token_id] if len(state.allowed_token_ids) > 1 else []
        state = state.consume_token(token_id)
    branches = [SearchBranch(0.0, 0, forced_ids), SearchBranch(0.0, 0, forced_ids[:-1])]
    with torch.inference_mode():
        _, decoder = create_decoders(model, transform)
        windows = encode_windows(transform, [words])
        forced_target, _ = decoder.decode_branches(windows, types, branches)
    assert forced_target.spans == sentence.spans


def test_best_first_search_falls_back_to_beam_search_over_budget(sample):
    model, transform = create_model_and_transform("t5", "t5", sample)
    windows = encode_windows(transform, SENTENCES, PROMPT)
    types = transform.tag_vocabulary.types
    with torch.inference_mode():
        decode_with_generate, decoder = create_decoders(model, transform)
        beam_results = decode_with_generate(windows, types, 3)
        best_first_results = decoder.decode_best_first(windows, types, 3)
    assert 0 < best_first_results.count(None) < len(best_first_results)
    predicted_tags = Tagger(model, transform).tag(SENTENCES, num_beams=3, batch_size=5)
    expected_spans = [
        list(beam_result if best_first_result is None else best_first_result)
        for best_first_result, beam_result in zip(best_first_results, beam_results, strict=True)
    ]
    assert list(map(tag_strings_to_spans, predicted_tags)) == expected_spans


def test_logits_processor_n_best_list_has_each_valid_tagging_once():
    dataset = build_corpus([(["Ana", "Roe"], ["B-PER", "I-PER"])])
    model, transform = create_model_and_transform(
        "t5", "t5", dataset, transform_options={"train": False}
    )
    batch = SeqTagCollator(transform.tokenizer, model)(
        [{"input_ids": transform.apply(dataset)[0]["input_ids"]}]
    )
    with pytest.raises(OptionError, match=r"\['PER'\]"):
        TagLogitsProcessor(transform, [["Ana"]], types=["XX"])
    with pytest.raises(DataError, match=r"len\(sentences\)=2"):
        model.generate(**batch, **TagLogitsProcessor(transform, [["a"], ["b"]]).generate_options)
    processor = TagLogitsProcessor(transform, [["Ana", "Roe"]])
    sequences = model.generate(
        **batch, **processor.generate_options, num_beams=5, num_return_sequences=5
    )
    valid_taggings = [
        list(tags)
        for tags in itertools.product(["O", "B-PER", "I-PER"], repeat=2)
        if is_valid_tag_sequence(list(tags), tags)
    ]
    assert sorted(processor.tags(sequences)) == sorted(valid_taggings)
