"""Best-first search for the most probable target, by a few greedy decodings.

A target's log probability only decreases as it grows. So a branch, which deviates from a decoded
target at one choice, is decoded only while it scores above the best complete target.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .span_scores import ChoiceRun, DecodedTarget

# Near ties multiply the branches, so past this budget beam search is cheaper.
_MAX_DECODINGS_PER_BEAM = 3


class SearchBranch(NamedTuple):
    """A target prefix to complete greedily."""

    log_probability: float
    window_index: int
    forced_token_ids: list[int]
    """The token to take at each of the first choices."""
    forced_choices: Sequence[ChoiceRun] = ()
    """The same choices, with the model's log probabilities."""


class _BestFirstSearch:
    def __init__(self, window_index: int, num_beams: int) -> None:
        self.best_target: DecodedTarget | None = None
        self._best_log_probability = -np.inf
        self._frontier = [SearchBranch(0.0, window_index, [])]
        self._num_beams = num_beams
        self._remaining_decoding_count = _MAX_DECODINGS_PER_BEAM * num_beams

    def pop_branches(self) -> list[SearchBranch]:
        """Return the branches to decode next. Past the budget, discard the result and stop."""
        promising_branches = [
            branch
            for branch in self._frontier
            if branch.log_probability > self._best_log_probability
        ]
        promising_branches.sort(reverse=True)
        if len(promising_branches) > self._remaining_decoding_count:
            self.best_target, promising_branches = None, []
        branches, self._frontier = (
            promising_branches[: self._num_beams],
            promising_branches[self._num_beams :],
        )
        self._remaining_decoding_count -= len(branches)
        return branches

    def expand_branch(self, branch: SearchBranch, decoded_target: DecodedTarget) -> None:
        """Record the branch's greedy completion, and add its alternatives to the frontier."""
        log_probability, chosen_token_ids = branch.log_probability, list(branch.forced_token_ids)
        unchosen_token_entries = []
        new_choices = [
            choice for run in decoded_target.choice_runs for choice in run.split_into_steps()
        ]
        for automaton_state, chosen_token_id, [choice_log_probabilities] in new_choices:
            log_probabilities = log_probability + choice_log_probabilities
            log_probability_by_id = dict(
                zip(automaton_state.allowed_token_ids, log_probabilities.tolist(), strict=False)
            )
            log_probability = log_probability_by_id.pop(chosen_token_id)
            unchosen_token_entries += [
                (alternative_log_probability, len(chosen_token_ids), alternative_id)
                for alternative_id, alternative_log_probability in log_probability_by_id.items()
            ]
            chosen_token_ids.append(chosen_token_id)
        choices = [*branch.forced_choices, *new_choices]
        if log_probability > self._best_log_probability:
            self._best_log_probability = log_probability
            self.best_target = DecodedTarget(decoded_target.spans, choices, log_probability)
        self._frontier += [
            SearchBranch(
                alternative_log_probability,
                branch.window_index,
                [*chosen_token_ids[:choice_index], alternative_id],
                [*choices[:choice_index], choices[choice_index]._replace(token_id=alternative_id)],
            )
            for alternative_log_probability, choice_index, alternative_id in unchosen_token_entries
            if alternative_log_probability > self._best_log_probability
        ]


def search_best_targets(
    window_count: int,
    num_beams: int,
    decode_branches: Callable[[Sequence[SearchBranch]], list[DecodedTarget]],
) -> list[DecodedTarget | None]:
    """Return each window's most probable target, or `None` if its search exceeds the budget."""
    searches = [_BestFirstSearch(window_index, num_beams) for window_index in range(window_count)]
    while branches := [branch for search in searches for branch in search.pop_branches()]:
        for branch, decoded_target in zip(branches, decode_branches(branches), strict=True):
            searches[branch.window_index].expand_branch(branch, decoded_target)
    return [search.best_target for search in searches]
