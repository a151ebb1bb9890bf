"""The automaton for constrained decoding: which tokens may come next in a valid target.

A target is a sequence of symbols, each of one or more tokens. The grammar allows the next source
word; an opening tag, up to the corpus's nesting depth; the closing tag of the innermost span, once
that has a word; and the stop sequence, once all words are copied and all spans are closed. Of two
spans over the same words, the type that sorts first is the outer one, so each set of spans has
exactly one target.

Symbols may share a token prefix (the word `<` and the tag `<Person>`), so a state tracks every
symbol that still matches.

After a word, the same tags are allowed before each later word, until one of them is generated. So
the automaton can skip a whole run of copied words without building the states in between.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, chain
from typing import NamedTuple

from ..core.markup import START_ELEMENT_KIND, TAG_ELEMENT_KIND, WORD_ELEMENT_KIND
from ..core.spans import Span, sort_spans
from ..tokenization.generative import GenerativeExampleEncoder
from ..tokenization.text_encoder import TOKEN_ID_DTYPE, bytes_to_ids

SpanLinkedList = tuple[Span, "SpanLinkedList"] | None
"""`(last_span, earlier_spans)`, so that parser states share their history without copying it."""


class OpenSpan(NamedTuple):
    """A span whose closing tag has not been generated yet."""

    type: str
    start: int
    max_end_word_index: int
    """Reserves a word for each enclosing span that has the same start and must end later."""
    depth: int
    parent: "OpenSpan | None"


class ParserState(NamedTuple):
    """The state of the grammar between two symbols."""

    next_word_index: int
    """The index of the next word to copy."""
    previous_symbol_kind: int
    """The kind of element (start, word or tag), which sets the space before the next symbol."""
    innermost_open_span: OpenSpan | None
    """The innermost open span."""
    remaining_span_budget: int
    closed_spans: SpanLinkedList

    @property
    def depth(self) -> int:
        return self.innermost_open_span.depth if self.innermost_open_span else 0


class GrammarSymbol(NamedTuple):
    """A terminal of the grammar: a word, a tag, or the target's prefix or stop sequence."""

    token_ids: list[int]
    word_index_increment: int = 0
    """1 for a word. Also 1 for the stop sequence, as an index above `len(words)` is final."""
    depth_change: int = 0
    """1 for an opening tag and -1 for a closing tag."""
    span_type: str = ""


PartialSymbolMatch = tuple[ParserState, int, list[GrammarSymbol]]
"""A parser state, how many tokens were generated after it, and the symbols that start with them."""


class TargetVocabulary:
    """The symbols that do not depend on the sentence, which a batch's automata share."""

    def __init__(self, example_encoder: GenerativeExampleEncoder, types: Sequence[str]) -> None:
        self.example_encoder = example_encoder
        target_encoder = example_encoder.target_encoder
        self.prefix = GrammarSymbol(bytes_to_ids(example_encoder.target_prefix_ids))
        # The stop sequence copies no word; the increment marks the next state as final.
        self.stop_sequence = GrammarSymbol(
            bytes_to_ids(example_encoder.target_stop_ids), word_index_increment=1
        )
        self.opening_tags_by_previous_kind = {
            previous_symbol_kind: [
                GrammarSymbol(bytes_to_ids(ids_by_type[type_]), depth_change=1, span_type=type_)
                for type_ in types
            ]
            for previous_symbol_kind, ids_by_type in (
                target_encoder.opening_ids_by_previous_kind.items()
            )
        }
        self.get_closing_tag = cache(
            lambda type_, previous_symbol_kind: GrammarSymbol(
                bytes_to_ids(target_encoder.encode_closing_tag(type_, previous_symbol_kind)),
                depth_change=-1,
            )
        )

    def cache_word_ids(self, sentences: Sequence[Sequence[str]]) -> None:
        """One tokenizer call for a batch is far faster than one for each word after a tag."""
        target_encoder = self.example_encoder.target_encoder
        for word_cache in target_encoder.first_word_caches.values():
            word_cache.encode_words([words[0] for words in sentences])
        for word_cache in target_encoder.non_first_word_caches.values():
            word_cache.encode_words([*chain.from_iterable(sentences)])


class EncodedWords(NamedTuple):
    """A sentence's words, each as it is encoded after another word."""

    token_ids: list[int]
    token_offsets: list[int]
    """The index in `token_ids` of each word's start, and then of the last word's end."""
    first_token_ids: list[int]


class TargetAutomaton:
    """The grammar of one sentence's valid targets. States are built lazily."""

    def __init__(self, vocabulary: TargetVocabulary, words: Sequence[str]) -> None:
        example_encoder = vocabulary.example_encoder
        self.words, self._vocabulary = words, vocabulary
        self._target_encoder = example_encoder.target_encoder
        self._max_nesting_depth = example_encoder.max_nesting_depth
        self._max_span_count = example_encoder.get_max_span_count(len(words))

    @cached_property
    def encoded_words(self) -> EncodedWords:
        word_cache = self._target_encoder.non_first_word_caches[WORD_ELEMENT_KIND]
        id_bytes_by_word = word_cache.encode_words(self.words)
        token_ids = bytes_to_ids(b"".join(id_bytes_by_word))
        id_size = TOKEN_ID_DTYPE.itemsize
        offsets = [
            offset // id_size for offset in accumulate(map(len, id_bytes_by_word), initial=0)
        ]
        return EncodedWords(token_ids, offsets, [token_ids[offset] for offset in offsets[:-1]])

    def create_initial_state(self) -> "AutomatonState":
        parser_state = ParserState(0, START_ELEMENT_KIND, None, self._max_span_count, None)
        if (prefix := self._vocabulary.prefix).token_ids:
            return AutomatonState(self, [(parser_state, 0, [prefix])], parser_state)
        return self.create_state(parser_state)

    def create_state(self, parser_state: ParserState) -> "AutomatonState":
        """Return the state between two symbols, when no other parse is pending."""
        symbols = self.list_next_symbols(parser_state)
        return AutomatonState(self, [(parser_state, 0, symbols)] if symbols else [], parser_state)

    def list_next_symbols(self, parser_state: ParserState) -> list[GrammarSymbol]:
        """If the next word is allowed, it is first in the list; drafting relies on that."""
        word_index, previous_symbol_kind, open_span, remaining_span_budget, closed_spans = (
            parser_state
        )
        vocabulary, word_count = self._vocabulary, len(self.words)
        can_copy_word = word_index < (open_span.max_end_word_index if open_span else word_count)
        symbols = []
        if can_copy_word:
            word_id_bytes = self._target_encoder.encode_word(
                self.words[word_index], word_index, previous_symbol_kind
            )
            symbols.append(GrammarSymbol(bytes_to_ids(word_id_bytes), 1))
        if open_span and word_index > open_span.start:
            breaks_type_order = (
                closed_spans
                and closed_spans[0][:2] == (open_span.start, word_index)
                and closed_spans[0].type <= open_span.type
            )
            if not breaks_type_order:
                symbols.append(vocabulary.get_closing_tag(open_span.type, previous_symbol_kind))
        if remaining_span_budget and can_copy_word and parser_state.depth < self._max_nesting_depth:
            opening_tags = vocabulary.opening_tags_by_previous_kind[previous_symbol_kind]
            if open_span:
                opening_tags = [
                    opening_tag
                    for opening_tag in opening_tags
                    if word_index < self._get_max_span_end(parser_state, opening_tag)
                ]
            symbols += opening_tags
        if word_index == word_count and not open_span:
            symbols.append(vocabulary.stop_sequence)
        return symbols

    def apply_symbol(self, parser_state: ParserState, symbol: GrammarSymbol) -> ParserState:
        word_index, _, open_span, remaining_span_budget, closed_spans = parser_state
        if symbol.word_index_increment:
            return ParserState(
                word_index + 1, WORD_ELEMENT_KIND, open_span, remaining_span_budget, closed_spans
            )
        if symbol.depth_change > 0:
            max_span_end, depth = (
                self._get_max_span_end(parser_state, symbol),
                parser_state.depth + 1,
            )
            new_span = OpenSpan(symbol.span_type, word_index, max_span_end, depth, open_span)
            return ParserState(
                word_index, TAG_ELEMENT_KIND, new_span, remaining_span_budget - 1, closed_spans
            )
        if open_span and symbol.depth_change < 0:
            closed_spans = (Span(open_span.start, word_index, open_span.type), closed_spans)
            return ParserState(
                word_index, TAG_ELEMENT_KIND, open_span.parent, remaining_span_budget, closed_spans
            )
        return parser_state

    def _get_max_span_end(self, parser_state: ParserState, opening_tag: GrammarSymbol) -> int:
        parent_span = parser_state.innermost_open_span
        if not parent_span:
            return len(self.words)
        must_end_before_parent = (
            parent_span.start == parser_state.next_word_index
            and opening_tag.span_type <= parent_span.type
        )
        return parent_span.max_end_word_index - must_end_before_parent


@dataclass(slots=True, init=False, repr=False, eq=False)
class AutomatonState:
    """The state after a prefix of a target's tokens. A final state allows no token."""

    automaton: TargetAutomaton
    partial_matches: list[PartialSymbolMatch]
    parser_state: ParserState
    """The parser state after the last complete symbol."""
    allowed_token_ids: list[int]
    """If the next word is allowed, its token is first."""
    _next_state_by_token_id: dict[int, "AutomatonState"]

    def __init__(
        self,
        automaton: TargetAutomaton,
        partial_matches: list[PartialSymbolMatch],
        parser_state: ParserState,
    ) -> None:
        self.automaton, self.partial_matches = automaton, partial_matches
        self.parser_state = parser_state
        next_token_ids = {
            symbol.token_ids[matched_token_count]: None
            for _, matched_token_count, symbols in partial_matches
            for symbol in symbols
        }
        self.allowed_token_ids = [*next_token_ids]
        self._next_state_by_token_id = {}

    def consume_token(self, token_id: int) -> "AutomatonState":
        if token_id not in self._next_state_by_token_id:
            self._next_state_by_token_id[token_id] = self._compute_next_state(token_id)
        return self._next_state_by_token_id[token_id]

    def _compute_next_state(self, token_id: int) -> "AutomatonState":
        next_matches: list[PartialSymbolMatch] = []
        reached_state_by_merge_key: dict[tuple[object, ...], ParserState] = {}
        for parser_state, matched_token_count, symbols in self.partial_matches:
            incomplete_symbols = []
            for symbol in symbols:
                if symbol.token_ids[matched_token_count] != token_id:
                    continue
                if matched_token_count + 1 < len(symbol.token_ids):
                    incomplete_symbols.append(symbol)
                else:
                    reached_state = self.automaton.apply_symbol(parser_state, symbol)
                    # Parses that differ only in their closed spans are merged: the first is kept.
                    reached_state_by_merge_key.setdefault(reached_state[:3], reached_state)
            if incomplete_symbols:
                next_matches.append((parser_state, matched_token_count + 1, incomplete_symbols))
        parser_state = self.parser_state
        for parser_state in reached_state_by_merge_key.values():
            if parser_state.next_word_index > len(self.automaton.words):
                return AutomatonState(self.automaton, [], parser_state)
            if symbols := self.automaton.list_next_symbols(parser_state):
                next_matches.append((parser_state, 0, symbols))
        return AutomatonState(self.automaton, next_matches, parser_state)

    def find_matching_symbols(self, token_id: int) -> list[tuple[ParserState, int, GrammarSymbol]]:
        """Return each symbol that `token_id` continues, after its parser state and token offset."""
        return [
            (parser_state, matched_token_count, symbol)
            for parser_state, matched_token_count, symbols in self.partial_matches
            for symbol in symbols
            if symbol.token_ids[matched_token_count] == token_id
        ]

    def consume_until_choice(self, token_id: int, token_ids: list[int]) -> "AutomatonState":
        """Consume `token_id` and all tokens that it forces, and append them to `token_ids`."""
        state, automaton = self, self.automaton
        while True:
            matching_symbols = state.find_matching_symbols(token_id)
            if len(matching_symbols) == 1:
                [(parser_state, matched_token_count, symbol)] = matching_symbols
                token_ids += symbol.token_ids[matched_token_count:]
                state = automaton.create_state(automaton.apply_symbol(parser_state, symbol))
            else:
                token_ids.append(token_id)
                state = state.consume_token(token_id)
            if len(state.allowed_token_ids) != 1:
                return state
            [token_id] = state.allowed_token_ids

    def consume_forced_tokens(self, token_ids: list[int]) -> "AutomatonState":
        """Advance to the next choice or the final state, and append the tokens to `token_ids`."""
        if len(self.allowed_token_ids) != 1:
            return self
        return self.consume_until_choice(self.allowed_token_ids[0], token_ids)

    def count_skippable_words(self) -> int:
        """Count the next words before which the choice is the word or `allowed_token_ids[1:]`."""
        (_, matched_token_count, symbols), *other_matches = self.partial_matches
        word_index, previous_symbol_kind, open_span, _, _ = self.parser_state
        if matched_token_count or other_matches or previous_symbol_kind != WORD_ELEMENT_KIND:
            return 0
        end_word_index = open_span.max_end_word_index if open_span else None
        first_token_ids = self.automaton.encoded_words.first_token_ids[word_index:end_word_index]
        tag_token_ids = {tag.token_ids[0] for tag in symbols[1:]}
        if tag_token_ids.isdisjoint(first_token_ids):
            return len(first_token_ids)
        # A word that starts like a tag needs a state for each of its tokens.
        return min(map(first_token_ids.index, tag_token_ids.intersection(first_token_ids)))

    def skip_words(self, word_count: int) -> "AutomatonState":
        """Return the state after copying `word_count <= count_skippable_words()` words."""
        if not word_count:
            return self
        word_index = self.parser_state.next_word_index + word_count
        return self.automaton.create_state(ParserState(word_index, *self.parser_state[1:]))

    def get_spans(self) -> list[Span] | None:
        """Return the target's spans, or `None` if it is incomplete or invalid."""
        if self.parser_state.next_word_index <= len(self.automaton.words):
            return None
        spans, closed_spans = [], self.parser_state.closed_spans
        while closed_spans:
            span, closed_spans = closed_spans
            spans.append(span)
        return sort_spans(spans)


def parse_target_spans(
    automaton_state: AutomatonState, token_ids: Iterable[int]
) -> list[Span] | None:
    """Parse a target into sorted spans, ignoring any padding after the stop sequence."""
    for token_id in token_ids:
        if not automaton_state.allowed_token_ids:
            break
        automaton_state = automaton_state.consume_token(token_id)
    return automaton_state.get_spans()
