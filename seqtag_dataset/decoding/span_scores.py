"""Confidence scores for a generative model's spans, from the probabilities of its token choices."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from ..core.spans import Span, split_nesting_levels
from .automaton import AutomatonState

# A competing span may open earlier. A longer lookback would count unrelated choices.
_LOOKBACK_WORD_COUNT = 2


class ChoiceRun(NamedTuple):
    """A decoding step at which the automaton allowed several tokens, or consecutive such steps.

    Each step of a longer run copies one of the words that `state` can skip.
    """

    state: AutomatonState
    token_id: int
    """The token that the first step took."""
    log_probabilities: np.ndarray
    """A row for each step, and a column for each allowed token. Further columns are padding."""

    def split_into_steps(self) -> Iterator["ChoiceRun"]:
        for step_index in range(len(self.log_probabilities)):
            state = self.state.skip_words(step_index)
            token_id = state.allowed_token_ids[0] if step_index else self.token_id
            yield ChoiceRun(state, token_id, self.log_probabilities[step_index : step_index + 1])

    def get_boundary_decision_index(self) -> int:
        """Before word `w`, decision `2w` is whether to close a span and `2w + 1` to open one."""
        parser_state, _, symbol = self.state.find_matching_symbols(self.token_id)[0]
        word_index, open_span = parser_state.next_word_index, parser_state.innermost_open_span
        if symbol.depth_change:
            closes_span = parser_state.depth + symbol.depth_change < self.state.parser_state.depth
            return 2 * word_index + (not closes_span)
        return 2 * word_index + (open_span is None or open_span.start == word_index)

    def compute_probability_for_span(
        self, span: Span, span_depth: int, decision_index: int, first_step_index: int
    ) -> float:
        """At each step, sum the probabilities of the tokens that affect `span` as the chosen does.

        `decision_index` is `get_boundary_decision_index()`, and the steps before
        `first_step_index` precede the span's lookback.
        """
        current_depth, allowed_ids = self.state.parser_state.depth, self.state.allowed_token_ids
        chosen_column = allowed_ids.index(self.token_id)
        # Decision `2 * span.start + 1` opens spans at `span.start`. Earlier decisions need the
        # exact token, as does that one until `span` is open, which the last term tests.
        if decision_index < 2 * span.start + 1 + (current_depth < span_depth):
            return math.exp(sum(self.log_probabilities[first_step_index:, chosen_column].tolist()))
        if current_depth != span_depth:
            return 1.0
        # Inside the span only whether it closes matters, so nested tags are marginalized out.
        closes_span_mask = [*map(self._closes_span, allowed_ids)]
        has_same_effect_mask = [
            closes_span == closes_span_mask[chosen_column] for closes_span in closes_span_mask
        ]
        return math.prod(
            min(1.0, sum(map(math.exp, compress(step_log_probabilities, has_same_effect_mask))))
            for step_log_probabilities in self.log_probabilities.tolist()
        )

    def _closes_span(self, token_id: int) -> bool:
        parser_state, _, symbol = self.state.find_matching_symbols(token_id)[0]
        return parser_state.depth + symbol.depth_change < self.state.parser_state.depth


class DecodedTarget(NamedTuple):
    spans: list[Span]
    choice_runs: Sequence[ChoiceRun]
    log_probability: float
    """The sum over all choices, each of which is normalized over the allowed tokens."""

    def compute_span_scores(self) -> dict[Span, float]:
        """Multiply the probabilities of each span's choices, from the lookback to its end."""
        if not self.spans:
            return {}
        span_scores, runs = {}, self.choice_runs
        depth_by_span = {
            span: depth
            for depth, level_spans in enumerate(split_nesting_levels(self.spans), 1)
            for span in level_spans
        }
        decision_indices = [run.get_boundary_decision_index() for run in runs]
        for span in self.spans:
            first_decision_index = 2 * (span.start - _LOOKBACK_WORD_COUNT) + 1
            # The lookback may start inside the preceding run, whose steps are 2 decisions apart.
            first_run_index = max(0, bisect_left(decision_indices, first_decision_index) - 1)
            span_scores[span] = 1.0
            for run_index in range(first_run_index, bisect_right(decision_indices, 2 * span.end)):
                decision_index = decision_indices[run_index]
                first_step_index = max(0, (first_decision_index - decision_index + 1) // 2)
                span_scores[span] *= runs[run_index].compute_probability_for_span(
                    span, depth_by_span[span], decision_index, first_step_index
                )
        return span_scores


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    """Normalize each row in float64."""
    shifted_logits = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted_logits - np.log(np.exp(shifted_logits).sum(1, keepdims=True))
