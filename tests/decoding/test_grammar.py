from dataclasses import replace

import pytest
from tiny_models import get_shared_tokenizer

from seqtag_dataset import SeqTagTransform
from seqtag_dataset.data.schema import get_settings
from seqtag_dataset.decoding.automaton import TargetAutomaton, TargetVocabulary
from seqtag_dataset.decoding.grammar import (
    GrammarBuilder,
    format_string_terminal,
    format_token_terminals,
)


def create_example_encoder(sample, depth):
    nested_span_labels = ("|".join(["B-PER"] * depth),) if depth > 1 else ()
    settings = replace(get_settings(sample), nested_span_labels=nested_span_labels)
    assert settings.nesting_depth == depth
    return SeqTagTransform(get_shared_tokenizer("qwen"), settings, task="causal").example_encoder


def list_automaton_targets(automaton, state):
    """Return each valid sequence of token ids, without the stop token."""
    targets = set()
    for symbol in automaton.list_next_symbols(state):
        next_state = automaton.apply_symbol(state, symbol)
        if next_state.next_word_index > len(automaton.words):
            targets.add(())
        else:
            suffixes = list_automaton_targets(automaton, next_state)
            targets |= {(*symbol.token_ids, *suffix) for suffix in suffixes}
    return targets


def expand_rule(rule_by_name, name):
    if name not in rule_by_name:
        return {() if name == '""' else (int(name[2:-2]),)}
    sequences = set()
    for alternative in rule_by_name[name].split(" | "):
        prefixes = {()}
        for item in alternative.split():
            suffixes = expand_rule(rule_by_name, item)
            prefixes = {prefix + suffix for prefix in prefixes for suffix in suffixes}
        sequences |= prefixes
    return sequences


@pytest.mark.parametrize(("depth", "word_count"), [(1, 4), (2, 3), (3, 2)])
def test_grammar_and_automaton_accept_same_targets(sample, depth, word_count):
    example_encoder, types = create_example_encoder(sample, depth), ["LOC", "PER"]
    words = ["Ana", '"', "<Person>", "x"][:word_count]
    grammar = GrammarBuilder(example_encoder, format_token_terminals).build_grammar(words, types)
    rule_by_name = dict(line.split(" ::= ") for line in grammar.splitlines())
    automaton = TargetAutomaton(TargetVocabulary(example_encoder, types), words)
    expected = list_automaton_targets(automaton, automaton.create_initial_state().parser_state)
    assert len(expected) > 30
    assert expand_rule(rule_by_name, "root") == expected


def test_oversized_grammar_is_omitted(sample, monkeypatch):
    monkeypatch.setattr("seqtag_dataset.decoding.grammar._MAX_RULE_COUNT", 50)
    builder = GrammarBuilder(create_example_encoder(sample, 1), format_token_terminals)
    assert builder.build_grammar(["a"] * 3, ["PER"])
    assert builder.build_grammar(["a"] * 30, ["PER"]) is None


def test_string_terminal_escapes_grammar_syntax():
    assert format_string_terminal('é" | \\\n\b') == r'"é\" | \\\u000a\u0008"'
