"""Nested spans, from file to score."""

import itertools
import json
import random

import pytest
import torch
from helpers import FIXTURES_DIRECTORY, reconstruct_documents
from inference_helpers import HIGH_VARIANCE_INIT_BY_MODEL_TYPE, create_decoders, encode_windows
from tiny_models import (
    HUB_TOKENIZER_IDS,
    TOKENIZER_FACTORIES,
    create_model_and_transform,
    create_tokenizer,
    create_training_arguments,
)

from seqtag_dataset import (
    SeqTagError,
    SeqTagTrainer,
    SeqTagTransform,
    Tagger,
    add_tag_tokens,
    export,
    from_dataset,
    load_dataset,
    write_conll,
)
from seqtag_dataset.checks.tokenization import decode_gold_spans
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.core.spans import Span, sort_spans, split_nesting_levels
from seqtag_dataset.decoding.automaton import TargetAutomaton, TargetVocabulary
from seqtag_dataset.inference.window_merging import merge_window_spans
from seqtag_dataset.tokenization.lazy_dataset import get_serialized_windows
from seqtag_dataset.tokenization.row_serialization import deserialize_sentences, deserialize_window

WORDS = ["Ana", "of", "Oslo", "<", "</Person>", "é", ".", "1998"]
BANK_SPANS = [(0, 3, "ORG"), (2, 3, "LOC")]


def build_dataset(sentences, **config):
    rows = [
        {"tokens": words, "spans": [Span(*span)._asdict() for span in spans]}
        for words, spans in sentences
    ]
    return from_dataset(rows, **config)


def generate_nested_spans(rng, length, depth=3, max_span_length=6):
    spans = []
    for _ in range(rng.randrange(length + 2)):
        start = rng.randrange(length)
        span = Span(
            start, min(length, start + rng.randint(1, max_span_length)), rng.choice(["PER", "LOC"])
        )
        try:
            if len(split_nesting_levels(candidate_spans := sort_spans({*spans, span}))) <= depth:
                spans = candidate_spans
        except SeqTagError:
            continue
    return spans


def generate_corpus(seed, count=60, max_length=9, **span_options):
    rng = random.Random(seed)
    lengths = [rng.randint(1, max_length) for _ in range(count)]
    return [
        (rng.choices(WORDS, k=length), generate_nested_spans(rng, length, **span_options))
        for length in lengths
    ]


@pytest.mark.parametrize(
    "spacing, target",
    [
        ("both", "<Organization> Bank of <Location> China </Location> </Organization> won"),
        ("after", "<Organization>Bank of<Location> China</Location></Organization> won"),
        ("together", "<Organization>Bank of<Location>China</Location></Organization>won"),
    ],
)
def test_nested_spans_render_to_tag_columns_and_target(spacing, target):
    [row] = build_dataset([(["Bank", "of", "China", "won"], BANK_SPANS)], spacing=spacing)
    assert (row["ner_tags"], row["inner_tags"]) == ([3, 4, 4, 0], [[0, 0, 1, 0]])
    assert row["target"] == target


def assert_round_trip(transform, rows, sentences):
    window_rows = get_serialized_windows(transform.apply(rows))[:]
    restored_sentences = deserialize_sentences(window_rows["input_ids"], transform.tag_vocabulary)
    assert [(sentence.words, sentence.spans) for sentence in restored_sentences] == sentences
    windows = [
        deserialize_window(serialized, transform.tag_vocabulary)
        for serialized in window_rows["input_ids"]
    ]
    for window, labels in zip(windows, transform(window_rows)["labels"], strict=True):
        assert decode_gold_spans(transform, window, labels[labels != -100].tolist()) == window.spans
    assert sum(len(window.spans) for window in windows) == sum(len(spans) for _, spans in sentences)
    return windows


@pytest.mark.downloads
@pytest.mark.parametrize("family", [*HUB_TOKENIZER_IDS, *TOKENIZER_FACTORIES])
def test_nested_spans_round_trip_through_token_ids(family):
    sentences, tokenizer = generate_corpus(family), create_tokenizer(family)
    rows = build_dataset(sentences)
    assert_round_trip(
        SeqTagTransform(tokenizer, rows, task="token-classification"), rows, sentences
    )
    task = "causal" if tokenizer.chat_template or family == "gpt2" else "seq2seq"
    if family in ("gpt2", "byt5", "qwen", "llama2-metaspace"):
        assert_round_trip(SeqTagTransform(tokenizer, rows, task=task), rows, sentences)
    add_tag_tokens(tokenizer, rows)
    for spacing in ("together", "after", "both"):
        spaced_rows = from_dataset(rows, spacing=spacing)
        assert_round_trip(
            SeqTagTransform(tokenizer, spaced_rows, task=task), spaced_rows, sentences
        )


@pytest.mark.parametrize("model_type", ["t5", "bert"])
def test_training_windows_do_not_split_spans(model_type):
    sentences = generate_corpus(0, count=10, max_length=150, max_span_length=2)
    rows = build_dataset(sentences)
    limits = {"max_source_length": 64, "max_target_length": 100}
    _, transform = create_model_and_transform(
        model_type, "made-wordpiece", rows, transform_options=limits
    )
    assert len(assert_round_trip(transform, rows, sentences)) > 2 * len(sentences)


def test_automaton_accepts_each_valid_span_set_once_without_dead_ends():
    _, transform = create_model_and_transform(
        "t5", "made-wordpiece", build_dataset(generate_corpus(0))
    )
    accepted_span_sets = []
    vocabulary = TargetVocabulary(transform.example_encoder, ["LOC", "PER"])
    states = [TargetAutomaton(vocabulary, ["a", "b", "c"]).create_initial_state()]
    while states:
        state = states.pop()
        states += map(state.consume_token, state.allowed_token_ids)
        accepted_span_sets += [] if state.allowed_token_ids else [state.get_spans()]
    all_spans = [
        Span(start, end, type_)
        for start, end in itertools.combinations(range(4), 2)
        for type_ in ("LOC", "PER")
    ]
    valid_span_sets = []
    for size in range(len(all_spans) + 1):
        for spans in map(sort_spans, itertools.combinations(all_spans, size)):
            has_crossing = {(0, 2), (1, 3)} <= {span[:2] for span in spans}
            valid_span_sets += (
                [spans] if not has_crossing and len(split_nesting_levels(spans)) <= 3 else []
            )
    assert sorted(accepted_span_sets) == sorted(valid_span_sets)


@pytest.mark.parametrize("model_type, family", [("t5", "made-wordpiece"), ("gpt2", "qwen")])
def test_speculative_decoding_matches_generate(model_type, family):
    sentences = generate_corpus(1, count=12)
    model, transform = create_model_and_transform(
        model_type, family, build_dataset(sentences), **HIGH_VARIANCE_INIT_BY_MODEL_TYPE[model_type]
    )
    windows, types = encode_windows(transform, [words for words, _ in sentences]), ["LOC", "PER"]
    with torch.inference_mode():
        decode_with_generate, speculative_decoder = create_decoders(model, transform)
        reference = decode_with_generate(windows, types, 1)
        speculative = speculative_decoder.decode_greedy(windows, types)
    assert list(map(list, speculative)) == list(map(list, reference))
    assert speculative == [pytest.approx(scores, abs=1e-3) for scores in reference]
    assert max(len(split_nesting_levels(list(scores))) for scores in speculative) > 1


@pytest.mark.parametrize(
    "model_type, family", [("t5", "made-wordpiece"), ("bert", "made-wordpiece")]
)
def test_random_model_predicts_valid_nesting_across_windows(model_type, family):
    limits = {"max_source_length": 48, "max_target_length": 160}
    model, transform = create_model_and_transform(
        model_type,
        family,
        build_dataset(generate_corpus(2)),
        transform_options=limits,
        **HIGH_VARIANCE_INIT_BY_MODEL_TYPE[model_type],
    )
    words = random.Random(0).choices(WORDS, k=120)
    tagger = Tagger(model, transform)
    [entities] = tagger.predict([words])
    spans = [Span(entity["start"], entity["end"], entity["type"]) for entity in entities]
    assert spans == sort_spans(set(spans)) and len(split_nesting_levels(spans)) > 1
    assert all(0 <= entity["score"] <= 1 for entity in entities)
    assert tagger.tag([words]) == [Sentence(words, split_nesting_levels(spans)[0]).to_tags()]


def test_consistent_windows_merge_to_original_nested_spans():
    rng = random.Random(0)
    for _ in range(200):
        spans = generate_nested_spans(rng, 60, max_span_length=2)
        windows = [
            (
                offset,
                24,
                {
                    span.shift_by(-offset): 0.5
                    for span in spans
                    if offset <= span.start and span.end <= offset + 24
                },
            )
            for offset in (0, 12, 24, 36)
        ]
        assert list(merge_window_spans(windows)) == spans


@pytest.mark.parametrize(
    "model_type, family", [("t5", "qwen"), ("llama", "qwen"), ("bert", "made-wordpiece")]
)
def test_model_fits_nested_spans_and_reloads(model_type, family, tmp_path):
    sentences = [
        (["Bank", "of", "China", "won"], BANK_SPANS),
        (["Oslo", "slept"], [(0, 1, "LOC"), (0, 1, "ORG")]),
    ]
    rows = build_dataset(sentences)
    model, transform = create_model_and_transform(model_type, family, rows)
    args = create_training_arguments(tmp_path, max_steps=80, learning_rate=1e-2)
    trainer = SeqTagTrainer(model, args, train_dataset=transform.apply(rows))
    trainer.train()
    trainer.save_model()
    result = trainer.score(transform.apply(rows))
    assert (result.f1, result.support, result.inner.f1, result.outer.support) == (1, 4, 1, 2)
    predictions = Tagger.from_pretrained(tmp_path).predict(words for words, _ in sentences)
    assert [
        [(entity["start"], entity["end"], entity["type"]) for entity in entities]
        for entities in predictions
    ] == [spans for _, spans in sentences]
    assert json.loads((tmp_path / "seqtag.json").read_text())["seqtag_format"] == 2


def test_flat_transform_rejects_nested_rows():
    rows = build_dataset([(["Bank", "of", "China"], BANK_SPANS), (["Oslo"], [(0, 1, "LOC")])])
    flat = from_dataset(rows, depth=1)
    assert "inner_tags" not in flat.features and flat[0]["target"].count("</") == 1
    with pytest.raises(SeqTagError, match="depth=1"):
        create_model_and_transform("bert", "made-wordpiece", flat)[1].apply(rows)


def test_nesting_levels_are_written_as_columns_and_scored_separately(run_seqtag, tmp_path):
    rows = build_dataset(generate_corpus(3))
    write_conll(rows, tmp_path / "gold", "BILOU")
    assert (
        load_dataset(tmp_path / "gold", tag_column=[1, 2, 3], split="train")["target"]
        == rows["target"]
    )
    score_command = ["score", tmp_path / "gold", tmp_path / "gold", "--tag-column", "1,2,3"]
    result = json.loads(run_seqtag(*score_command, "--predicted-column", "1", "--json")[1])
    assert (
        result["precision"],
        result["outer"]["f1"],
        result["inner"]["recall"],
    ) == (1, 1, 0)
    assert result["support"] == result["outer"]["support"] + result["inner"]["support"]
    assert "inner spans" in run_seqtag(*score_command, "--predicted-column", "1,2,3", "--strict")[1]


def test_crossing_spans_in_columns_are_rejected_or_dropped(tmp_path):
    (tmp_path / "a.tsv").write_text("a\tB-X\tO\nb\tI-X\tB-Y\nc\tO\tI-Y\nd\tO\tI-Y\n")
    with pytest.raises(SeqTagError, match=r":1: .*crosses.*bad_spans"):
        load_dataset(tmp_path / "a.tsv", tag_column=[1, 2])
    with pytest.warns(UserWarning, match="dropped 1 bad span"):
        rows = load_dataset(tmp_path / "a.tsv", tag_column=[1, 2], bad_spans="drop")["train"]
    assert rows[0]["target"] == "a <Y> b c d </Y>"


def test_format_2_export_and_tagger_load(tmp_path):
    stored = load_dataset(FIXTURES_DIRECTORY / "export-format-2", split="train")
    assert reconstruct_documents(stored) == reconstruct_documents(
        load_dataset(FIXTURES_DIRECTORY / "span-cases" / "nested.jsonl")["train"]
    )
    [(text, spans)] = reconstruct_documents(stored)
    [entities] = Tagger.from_pretrained(FIXTURES_DIRECTORY / "tagger-format-2").predict([text])
    assert sorted((entity["start"], entity["end"], entity["type"]) for entity in entities) == spans
    flat = export(FIXTURES_DIRECTORY / "span-cases" / "doccano.jsonl", tmp_path / "flat")
    assert '"seqtag_format": 1' in (flat / "README.md").read_text()
