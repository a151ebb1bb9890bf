"""Greedy constrained decoding, made faster by speculative decoding without a draft model.

Most of a target is a copy of the source, so a heuristic can draft each row's next tokens. One
forward pass verifies the drafts, which are accepted up to the first token that the model would not
have chosen. Drafts affect only the speed, never the result.
"""

from collections.abc import Sequence

import numpy as np

from .automaton import AutomatonState
from .backend import DecoderSession, LogitQuery, pad_id_rows
from .drafting import DraftedChoices, Drafter, DraftStep, ModelChoices
from .span_scores import ChoiceRun, DecodedTarget, compute_log_softmax

# A draft ends where its estimated acceptance probability falls below a fraction of these.
_MIN_ACCEPTANCE_PROBABILITY_PADDED = 0.1
_MIN_ACCEPTANCE_PROBABILITY_UNPADDED = 0.5


class SpeculativeDecodingRow:
    """The decoding state of one target.

    `prefill_ids` are the decoder inputs before the target that are not yet in the KV cache.
    `forced_token_ids` are taken at the first choices, regardless of the model's logits.
    """

    def __init__(
        self, prefill_ids: Sequence[int], state: AutomatonState, forced_token_ids: Sequence[int]
    ) -> None:
        self.uncached_accepted_ids = list(prefill_ids)
        """Accepted tokens that are not in the KV cache. `automaton_state` follows them."""
        state = state.consume_forced_tokens(self.uncached_accepted_ids)
        for token_id in forced_token_ids:
            state = state.consume_until_choice(token_id, self.uncached_accepted_ids)
        if not state.allowed_token_ids:
            # No choice remains, and the complete target may exceed the model's max positions.
            self.uncached_accepted_ids = list(prefill_ids)
        self.automaton_state = state
        self.input_ids: list[int] = []
        """The input of the next forward pass: `uncached_accepted_ids`, then the draft."""
        self.log_probability = 0.0
        self._drafter = Drafter(state.automaton.words)
        self._draft_steps: list[DraftStep] = []
        self._accepted_runs: list[ChoiceRun] = []

    def build_draft(self, min_acceptance_probability: float, choices: DraftedChoices) -> None:
        self.input_ids = self.uncached_accepted_ids.copy()
        if self.automaton_state.allowed_token_ids:
            self._draft_steps = self._drafter.build_draft(
                self.automaton_state, self.input_ids, min_acceptance_probability, choices
            )

    def accept_choices(
        self,
        choice_indices: range,
        last_accepted_index: int,
        choices: DraftedChoices,
        model_choices: ModelChoices,
        log_probabilities: np.ndarray,
    ) -> int:
        """Take the model's choices through `last_accepted_index`, of this row's `choice_indices`.

        Returns how many of `input_ids` may stay in the KV cache.
        """
        token_ids, end = model_choices.token_ids, choice_indices.start
        cached_token_count = choices.positions[last_accepted_index] + 1
        for state, choice_count in self._draft_steps:
            start, end = end, end + choice_count
            if end <= last_accepted_index:
                run = ChoiceRun(state, token_ids[start], log_probabilities[start:end])
                self._accepted_runs.append(run)
                continue
            accepted_count = max(0, last_accepted_index + 1 - start)
            if accepted_count:
                # `decode_speculatively` removes the ids that `truncate_cache` keeps in the cache.
                self.uncached_accepted_ids = self.input_ids[:cached_token_count]
                self._accept_last_step(
                    state,
                    token_ids[start],
                    token_ids[last_accepted_index],
                    log_probabilities[start : last_accepted_index + 1],
                )
            if rejected_indices := range(start + accepted_count, min(end, choice_indices.stop)):
                self._drafter.record_rejected_choices(
                    state, accepted_count, rejected_indices, choices, model_choices
                )
        return cached_token_count

    def _accept_last_step(
        self,
        state: AutomatonState,
        first_token_id: int,
        last_token_id: int,
        log_probabilities: np.ndarray,
    ) -> None:
        """All choices but the last copy a word, as drafted."""
        if copied_word_count := len(log_probabilities) - 1:
            self._accepted_runs.append(ChoiceRun(state, first_token_id, log_probabilities[:-1]))
            state = state.skip_words(copied_word_count)
        self._accepted_runs.append(ChoiceRun(state, last_token_id, log_probabilities[-1:]))
        self.automaton_state = state.consume_until_choice(last_token_id, self.uncached_accepted_ids)

    def get_decoded_target(self) -> DecodedTarget:
        spans = self.automaton_state.get_spans()
        assert spans is not None, "decoding ended before the target was complete"
        return DecodedTarget(spans, self._accepted_runs, self.log_probability)


def decode_speculatively(
    session: DecoderSession,
    rows: list[SpeculativeDecodingRow],
    forward_overhead_tokens: int,
    pads_rows: bool,
) -> list[DecodedTarget]:
    """Draft, verify and roll back the KV cache until every row's target is complete."""
    active_rows = rows
    while any(row.automaton_state.allowed_token_ids for row in active_rows):
        choices, choice_offsets = _build_drafts(active_rows, forward_overhead_tokens, pads_rows)
        accepted_token_counts = _verify_drafts(session, active_rows, choices, choice_offsets)
        unfinished_row_indices = [
            row_index
            for row_index, row in enumerate(active_rows)
            if row.automaton_state.allowed_token_ids
        ]
        if not unfinished_row_indices:
            break
        active_rows = [active_rows[row_index] for row_index in unfinished_row_indices]
        newly_cached_counts = session.truncate_cache(
            unfinished_row_indices,
            [accepted_token_counts[row_index] for row_index in unfinished_row_indices],
        )
        for row, newly_cached_count in zip(active_rows, newly_cached_counts, strict=True):
            del row.uncached_accepted_ids[:newly_cached_count]
    return [row.get_decoded_target() for row in rows]


def _build_drafts(
    rows: list[SpeculativeDecodingRow], forward_overhead_tokens: int, pads_rows: bool
) -> tuple[DraftedChoices, np.ndarray]:
    """Set each row's `input_ids`. Also return the offsets of the rows' choices."""
    # The more rows share the overhead of a forward pass, the less a long draft saves.
    min_acceptance_probability = (
        _MIN_ACCEPTANCE_PROBABILITY_PADDED * min(1, 4 * len(rows) / forward_overhead_tokens)
        if pads_rows
        else _MIN_ACCEPTANCE_PROBABILITY_UNPADDED
        * len(rows)
        / (len(rows) + forward_overhead_tokens / 8)
    )
    choices, choice_offsets = DraftedChoices(), [0]
    for row in rows:
        row.build_draft(min_acceptance_probability, choices)
        choice_offsets.append(len(choices.positions))
    offset_array = np.array(choice_offsets)
    if pads_rows:
        input_length = _choose_padded_input_length(choices, offset_array, forward_overhead_tokens)
        for row in rows:
            del row.input_ids[input_length:]
    return choices, offset_array


def _choose_padded_input_length(
    choices: DraftedChoices, choice_offsets: np.ndarray, forward_overhead_tokens: int
) -> int:
    """Return the padded length that maximizes the expected accepted tokens per unit of cost."""
    reach_probabilities = np.array(choices.reach_probabilities)
    # The probability that a row's accepted inputs end at each of its choices.
    next_reach_probabilities = np.append(reach_probabilities[1:], 0.0)
    next_reach_probabilities[choice_offsets[1:] - 1] = 0.0
    end_probabilities = reach_probabilities - next_reach_probabilities
    expected_row_counts = np.bincount(choices.positions, end_probabilities)[::-1].cumsum()[::-1]
    input_lengths = np.arange(1, len(expected_row_counts) + 1)
    costs = forward_overhead_tokens + (len(choice_offsets) - 1) * input_lengths
    return int(input_lengths[(expected_row_counts.cumsum() / costs).argmax()])


def _verify_drafts(
    session: DecoderSession,
    rows: list[SpeculativeDecodingRow],
    choices: DraftedChoices,
    choice_offsets: np.ndarray,
) -> list[int]:
    """Run one forward pass, and return how many of each row's inputs may stay in the KV cache."""
    input_ids = [row.input_ids for row in rows]
    accepted_token_counts = [*map(len, input_ids)]
    positions = np.array(choices.positions)
    row_indices = np.arange(len(rows)).repeat(np.diff(choice_offsets))
    # The padded length may have cut off a row's last choices, or all of them.
    is_fed = positions < np.array(accepted_token_counts)[row_indices]
    allowed_ids, logits = _compute_allowed_logits(
        session, input_ids, choices, row_indices, positions, is_fed
    )
    # Ties go to the lowest id, as with argmax in `generate`.
    is_best = logits == logits.max(1, keepdims=True)
    best_ids = np.where(is_best, allowed_ids, np.iinfo(allowed_ids.dtype).max).min(1)
    log_probabilities = compute_log_softmax(logits)
    best_log_probabilities = log_probabilities.max(1)
    model_choices = ModelChoices(best_ids.tolist(), np.exp(best_log_probabilities).tolist())
    starts = choice_offsets[:-1]
    ends = starts + np.bincount(row_indices[is_fed], minlength=len(rows))
    # A row accepts the model's choices through the first that differs from its draft.
    mismatch_indices = np.flatnonzero(np.append(best_ids != choices.drafted_token_ids, True))
    last_indices = np.minimum(mismatch_indices[mismatch_indices.searchsorted(starts)], ends - 1)
    is_accepted = np.arange(len(positions)) <= last_indices[row_indices]
    accepted_log_probabilities = np.bincount(
        row_indices, best_log_probabilities * is_accepted, len(rows)
    )
    for row_index, (row, start, end, last_index, log_probability) in enumerate(
        zip(
            rows,
            starts.tolist(),
            ends.tolist(),
            last_indices.tolist(),
            accepted_log_probabilities.tolist(),
            strict=True,
        )
    ):
        if start < end:
            row.log_probability += log_probability
            accepted_token_counts[row_index] = row.accept_choices(
                range(start, end), last_index, choices, model_choices, log_probabilities
            )
    return accepted_token_counts


def _compute_allowed_logits(
    session: DecoderSession,
    input_ids: list[list[int]],
    choices: DraftedChoices,
    row_indices: np.ndarray,
    positions: np.ndarray,
    is_fed: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each choice's allowed ids and their logits, which are padded with `-inf`."""
    other_id_table, is_allowed_table = pad_id_rows([*choices.index_by_other_ids])
    shared_ids = np.unique(other_id_table[is_allowed_table])
    column_table = 1 + shared_ids.searchsorted(other_id_table)
    first_ids = np.array(choices.first_allowed_ids)
    other_ids_indices = np.array(choices.other_ids_indices)
    query_logits = np.zeros((len(positions), 1 + len(shared_ids)), np.float32)
    query_logits[is_fed] = session.run_forward_pass(
        input_ids, LogitQuery(row_indices[is_fed], positions[is_fed], first_ids[is_fed], shared_ids)
    )
    other_logits = np.take_along_axis(query_logits, column_table[other_ids_indices], 1)
    other_logits[~is_allowed_table[other_ids_indices]] = -np.inf
    return (
        np.column_stack([first_ids, other_id_table[other_ids_indices]]),
        np.column_stack([query_logits[:, 0], other_logits]),
    )
