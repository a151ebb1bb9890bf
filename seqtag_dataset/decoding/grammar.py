"""A sentence's `TargetAutomaton` as a GBNF grammar, which model servers use as a constraint."""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

from ..core.markup import START_ELEMENT_KIND, TAG_ELEMENT_KIND, WORD_ELEMENT_KIND
from ..tokenization.generative import GenerativeExampleEncoder
from ..tokenization.text_encoder import bytes_to_ids
from .automaton import GrammarSymbol, ParserState, TargetAutomaton, TargetVocabulary

# The states multiply with the number of types at each nesting level.
_MAX_RULE_COUNT = 20_000
_UNPRINTABLE_PATTERN = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029]")


def format_string_terminal(text: str) -> str:
    escaped_text = text.replace("\\", "\\\\").replace('"', '\\"')
    escaped_text = _UNPRINTABLE_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", escaped_text)
    return f'"{escaped_text}"'


def format_token_terminals(token_ids: Sequence[int]) -> str:
    return " ".join(f"<[{token_id}]>" for token_id in token_ids)


class GrammarBuilder:
    """Writes a rule for each parser state, and `format_terminal(token_ids)` for each symbol.

    The grammar omits the automaton's span budget, which only bounds the target's length.
    """

    def __init__(
        self,
        example_encoder: GenerativeExampleEncoder,
        format_terminal: Callable[[tuple[int, ...]], str],
    ) -> None:
        self._example_encoder = example_encoder
        self._format_terminal = lru_cache(maxsize=1 << 16)(format_terminal)
        self._build_state_rules_cached = lru_cache(maxsize=128)(self._build_state_rules)

    def build_grammar(self, words: Sequence[str], types: Sequence[str]) -> str | None:
        """Return `None` if the grammar is too large, or has a NUL, which llama.cpp cannot match."""
        state_rules = self._build_state_rules_cached(len(words), tuple(types))
        if state_rules is None or any("\0" in word for word in words):
            return None
        target_encoder, rules = self._example_encoder.target_encoder, [state_rules]
        for word_cache in target_encoder.non_first_word_caches.values():
            word_cache.encode_words(words)  # One tokenizer call, not one for each word.
        for index, word in enumerate(words):
            for kind in (WORD_ELEMENT_KIND if index else START_ELEMENT_KIND, TAG_ELEMENT_KIND):
                token_ids = tuple(bytes_to_ids(target_encoder.encode_word(word, index, kind)))
                rules.append(f"word-{index}-{kind} ::= {self._format_terminal(token_ids)}\n")
        return "".join(rules)

    def _build_state_rules(self, word_count: int, types: Sequence[str]) -> str | None:
        """The rules name each word by its index, so all sentences of one length share them."""
        automaton = TargetAutomaton(
            TargetVocabulary(self._example_encoder, types), ["a"] * word_count
        )
        # A negative budget never reaches zero.
        initial_state = automaton.create_initial_state().parser_state
        state_queue = [initial_state._replace(remaining_span_budget=-1)]
        index_by_state_key: dict[Hashable, int] = {}

        def format_alternative(state: ParserState, symbol: GrammarSymbol) -> str:
            if symbol.depth_change:
                terminal = self._format_terminal(tuple(symbol.token_ids))
            elif state.next_word_index < word_count:
                terminal = f"word-{state.next_word_index}-{state.previous_symbol_kind}"
            else:
                return '""'  # The server adds the stop token.
            next_state = automaton.apply_symbol(state, symbol)
            next_index = index_by_state_key.setdefault(_get_state_key(next_state), len(state_queue))
            if next_index == len(state_queue):
                state_queue.append(next_state)
            return f"{terminal} state-{next_index}"

        rules = ["root ::= state-0\n"]
        for state_index, state in enumerate(state_queue):
            if len(state_queue) > _MAX_RULE_COUNT:
                return None
            symbols = automaton.list_next_symbols(state)
            alternatives = [format_alternative(state, symbol) for symbol in symbols]
            rules.append(f"state-{state_index} ::= {' | '.join(alternatives)}\n")
        return "".join(rules)


def _get_state_key(state: ParserState) -> Hashable:
    """States with one key accept the same suffixes: a span's start matters only if it is shared."""
    word_index, previous_kind, span, _, closed_spans = state
    key: list[Hashable] = [word_index, previous_kind]
    if span and closed_spans and closed_spans[0][:2] == (span.start, word_index):
        key.append(closed_spans[0].type)
    inner_start = word_index
    while span:
        key.append((span.type, span.max_end_word_index, span.start == inner_start))
        inner_start, span = span.start, span.parent
    return tuple(key)
