"""Drafting a target's next tokens without a model, from capitalization and rejected drafts."""

from collections.abc import Sequence
from typing import NamedTuple

from .automaton import AutomatonState

# Rough probabilities that a word is copied, for cased text where entities are capitalized.
_COPY_PRIOR_LOWERCASE = 0.98
_COPY_PRIOR_CAPITALIZED = 0.4
_COPY_PRIOR_FIRST_WORD = 0.7
_COPY_PRIOR_IN_SPAN = 0.85
_COPY_PRIOR_IN_SPAN_AFTER_NAME = 0.15
# The weight of the model's probability in a rejected draft, against the earlier estimate.
_REJECTED_DRAFT_WEIGHT = 0.9

_TargetPosition = tuple[int, int, int]
"""The word index, the nesting depth and the token offset within the current symbol."""


DraftStep = tuple[AutomatonState, int]
"""A state and its number of choices: one, or one before each word of a run that it can skip."""


class ModelChoices(NamedTuple):
    """What the model chose, aligned with `DraftedChoices`."""

    token_ids: list[int]
    probabilities: list[float]


class DraftedChoices:
    """The choices of all rows' drafts for one forward pass, in aligned lists."""

    def __init__(self) -> None:
        self.positions: list[int] = []
        """The index of the row's input whose logits decide the choice."""
        self.drafted_token_ids: list[int] = []
        self.first_allowed_ids: list[int] = []
        self.other_ids_indices: list[int] = []
        """The values of `index_by_other_ids` for the remaining allowed tokens."""
        self.reach_probabilities: list[float] = []
        """The estimated probability that the row's draft is accepted up to the choice."""
        self.index_by_other_ids: dict[tuple[int, ...], int] = {}


class Drafter:
    """Drafts one row, and learns from the model's choices after each rejected token."""

    def __init__(self, words: Sequence[str]) -> None:
        # The extra entry is for the stop sequence.
        is_capitalized = [word[:1].isupper() for word in words] + [False]
        outside_span_priors = [
            _COPY_PRIOR_CAPITALIZED if is_upper else _COPY_PRIOR_LOWERCASE
            for is_upper in is_capitalized
        ]
        outside_span_priors[0] = max(outside_span_priors[0], _COPY_PRIOR_FIRST_WORD)
        in_span_priors = [
            _COPY_PRIOR_IN_SPAN_AFTER_NAME if was_upper > is_upper else _COPY_PRIOR_IN_SPAN
            for was_upper, is_upper in zip([False, *is_capitalized], is_capitalized, strict=False)
        ]
        # Indexed by whether a span is open, and then by the word.
        self._copy_probabilities = (outside_span_priors, in_span_priors)
        self._tag_and_probability_by_position: dict[_TargetPosition, tuple[int, float]] = {}

    def build_draft(
        self,
        state: AutomatonState,
        input_ids: list[int],
        min_reach_probability: float,
        choices: DraftedChoices,
    ) -> list[DraftStep]:
        """Extend `input_ids`, which lead to `state`, and `choices` with at least one choice."""
        steps, reach_probability = [], 1.0
        index_by_other_ids = choices.index_by_other_ids
        while True:
            allowed_ids = state.allowed_token_ids
            token_id, token_probability = self._predict_token(state)
            skippable_word_count = (
                state.count_skippable_words() if token_id == allowed_ids[0] else 0
            )
            if skippable_word_count:
                choice_count, reach_probability = self._estimate_run(
                    state, skippable_word_count, reach_probability, min_reach_probability, choices
                )
                _append_run(state, choice_count, input_ids, choices)
            else:
                choices.positions.append(len(input_ids) - 1)
                choices.first_allowed_ids.append(allowed_ids[0])
                choices.drafted_token_ids.append(token_id)
                choices.reach_probabilities.append(reach_probability)
                choice_count, reach_probability = 1, reach_probability * token_probability
            other_ids = tuple(allowed_ids[1:])
            other_ids_index = index_by_other_ids.setdefault(other_ids, len(index_by_other_ids))
            choices.other_ids_indices += [other_ids_index] * choice_count
            steps.append((state, choice_count))
            if reach_probability < min_reach_probability:
                break
            if not skippable_word_count:
                state = state.consume_until_choice(token_id, input_ids)
            elif state.parser_state.next_word_index + choice_count < len(state.automaton.words):
                state = state.skip_words(choice_count).consume_forced_tokens(input_ids)
            else:
                break
            if not state.allowed_token_ids:
                break
        # No logits are needed after the last choice.
        del input_ids[choices.positions[-1] + 1 :]
        return steps

    def _estimate_run(
        self,
        state: AutomatonState,
        max_word_count: int,
        reach_probability: float,
        min_reach_probability: float,
        choices: DraftedChoices,
    ) -> tuple[int, float]:
        """Return how many words to copy, and the probability that all of them are accepted."""
        word_index, _, open_span, _, _ = state.parser_state
        copy_probabilities = self._copy_probabilities[open_span is not None]
        min_copy_probability, word_count = 1 / len(state.allowed_token_ids), 0
        append_reach_probability = choices.reach_probabilities.append
        for copy_probability in copy_probabilities[word_index : word_index + max_word_count]:
            if copy_probability < min_copy_probability and word_count:
                break
            append_reach_probability(reach_probability)
            word_count += 1
            reach_probability *= copy_probability
            if reach_probability < min_reach_probability:
                break
        return word_count, reach_probability

    def _predict_token(self, state: AutomatonState) -> tuple[int, float]:
        """Return the most probable allowed token id and its estimated probability."""
        allowed_ids = state.allowed_token_ids
        parser_state, matched_token_count, symbols = state.partial_matches[0]
        word_index, _, open_span, _, _ = parser_state
        if self._tag_and_probability_by_position:
            position = (word_index, parser_state.depth, matched_token_count)
            tag_and_probability = self._tag_and_probability_by_position.get(position)
            if tag_and_probability and tag_and_probability[0] in allowed_ids:
                return tag_and_probability
        if not symbols[0].word_index_increment:
            return allowed_ids[0], 1 / len(allowed_ids)
        copy_probability = self._copy_probabilities[open_span is not None][word_index]
        tag_probability = (1 - copy_probability) / (len(allowed_ids) - 1)
        if copy_probability >= tag_probability:
            return allowed_ids[0], copy_probability
        return allowed_ids[1], tag_probability

    def record_rejected_choices(
        self,
        state: AutomatonState,
        skipped_word_count: int,
        choice_indices: range,
        choices: DraftedChoices,
        model_choices: ModelChoices,
    ) -> None:
        """Remember choices that followed a rejected token: the model will probably repeat them.

        They are those of the step at `state`, except for its first `skipped_word_count`.
        """
        parser_state, matched_token_count, symbols = state.partial_matches[0]
        depth, allows_word = parser_state.depth, symbols[0].word_index_increment
        copy_probabilities = self._copy_probabilities[depth > 0]
        token_ids, probabilities = model_choices
        for word_index, choice_index in enumerate(
            choice_indices, parser_state.next_word_index + skipped_word_count
        ):
            token_id = token_ids[choice_index]
            probability = _REJECTED_DRAFT_WEIGHT * probabilities[choice_index]
            if allows_word and token_id == choices.first_allowed_ids[choice_index]:
                prior = (1 - _REJECTED_DRAFT_WEIGHT) * copy_probabilities[word_index]
                if not prior:
                    self._tag_and_probability_by_position.pop((word_index, depth, 0), None)
                copy_probabilities[word_index] = prior + probability
            else:
                position = (word_index, depth, matched_token_count)
                self._tag_and_probability_by_position[position] = (token_id, probability)
                if not matched_token_count:
                    copy_probabilities[word_index] = 0.0


def _append_run(
    state: AutomatonState, word_count: int, input_ids: list[int], choices: DraftedChoices
) -> None:
    """Append the next `word_count` words' tokens, and the choice before each word."""
    token_ids, token_offsets, first_token_ids = state.automaton.encoded_words
    start = state.parser_state.next_word_index
    end, position_shift = start + word_count, len(input_ids) - 1 - token_offsets[start]
    choices.positions += [offset + position_shift for offset in token_offsets[start:end]]
    choices.first_allowed_ids += first_token_ids[start:end]
    choices.drafted_token_ids += first_token_ids[start:end]
    input_ids += token_ids[token_offsets[start] : token_offsets[end]]
