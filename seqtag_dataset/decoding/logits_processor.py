"""Constrained decoding with transformers' `generate`: beam search, n-best lists and any model."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import LogitsProcessor, PreTrainedModel

from ..core.schemes import spans_to_tag_strings
from ..errors import DataError, OptionError, require_subset
from ..models.inference_mode import get_decoder_start_token_id, reject_nan_or_positive_inf_logits
from ..tokenization.generative import GenerativeExampleEncoder
from ..tokenization.text_encoder import bytes_to_ids
from ..tokenization.transform import SeqTagTransform
from . import MIN_LOGIT
from .automaton import AutomatonState, TargetAutomaton, TargetVocabulary, parse_target_spans
from .span_scores import ChoiceRun, DecodedTarget, compute_log_softmax


class TagLogitsProcessor(LogitsProcessor):
    """Constrains transformers' `generate` to valid targets, for example to get an n-best list.

    Pass `**processor.generate_options` to `generate`, and read its output with `tags`.

    Args:
        transform: The `SeqTagTransform` of a generative task.
        sentences: Lists of words, one for each row of the batch. Each must fit the model.
        types: The types that the model may generate. The default is all of the transform's.
        model: The model. If given, decoding uses the decoder start token that it was trained with.

    Attributes:
        generate_options: Keyword arguments for `generate`. They add this processor, set a
            sufficient `max_new_tokens`, and disable sampling and repetition penalties.

    Raises:
        SeqTagError: The transform is for token classification. During `generate`, also if the batch
            size does not match `sentences` or the model's logits are NaN.
    """

    def __init__(
        self,
        transform: SeqTagTransform,
        sentences: Sequence[Sequence[str]],
        types: Sequence[str] | None = None,
        model: PreTrainedModel | None = None,
    ) -> None:
        example_encoder = transform.example_encoder
        if not isinstance(example_encoder, GenerativeExampleEncoder):
            raise OptionError(
                f"transform has task={transform.task!r}, but TagLogitsProcessor requires a "
                "generative task; use Tagger"
            )
        known_types = list(transform.tag_vocabulary.types)
        types = known_types if types is None else types
        require_subset("types", types, known_types)
        vocabulary = TargetVocabulary(example_encoder, types)
        self._initial_automaton_states = [
            TargetAutomaton(vocabulary, words).create_initial_state() for words in sentences
        ]
        self._max_target_length = max(
            map(example_encoder.compute_max_target_length, sentences), default=1
        )
        stop_ids = bytes_to_ids(example_encoder.target_stop_ids)
        self._eos_token_id = stop_ids[-1]
        self._model_dtype = None if model is None else model.dtype
        self._decoder_start_kwargs = {}
        if model is not None and model.config.is_encoder_decoder:
            self._decoder_start_kwargs["decoder_start_token_id"] = get_decoder_start_token_id(
                model, stop_ids
            )
        self._prompt_length = 0
        # Keyed by sentence index and generated ids, as beam search reorders the rows.
        self._state_by_generated_prefix: dict[tuple[int, bytes], AutomatonState] = {}
        self._allowed_logits_by_state: dict[AutomatonState, list[float]] = {}

    @property
    def generate_options(self) -> dict[str, object]:
        """Override every default of a `generation_config` that interferes with copying words."""
        return {
            **self._decoder_start_kwargs,
            "logits_processor": [self],
            "max_new_tokens": self._max_target_length,
            "max_length": None,
            "eos_token_id": self._eos_token_id,
            "pad_token_id": self._eos_token_id,
            "do_sample": False,
            "min_length": 0,
            "min_new_tokens": None,
            "no_repeat_ngram_size": 0,
            "encoder_no_repeat_ngram_size": 0,
            "repetition_penalty": 1.0,
            "forced_bos_token_id": None,
            "forced_eos_token_id": None,
            "suppress_tokens": None,
            "begin_suppress_tokens": None,
            "bad_words_ids": None,
            "sequence_bias": None,
        }

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        sentence_count = len(self._initial_automaton_states)
        rows_per_sentence, extra_row_count = divmod(len(input_ids), sentence_count)
        if extra_row_count:
            raise DataError(
                f"the batch size {len(input_ids)} is not a multiple of "
                f"len(sentences)={sentence_count}; pass one sentence for each row"
            )
        if not self._state_by_generated_prefix or input_ids.shape[1] <= self._prompt_length:
            self._prompt_length = input_ids.shape[1]
        state_by_generated_prefix = {}
        flat_row_indices: list[int] = []
        flat_allowed_ids: list[int] = []
        logit_offset_by_state: dict[AutomatonState, int] = {}
        generated_rows = input_ids[:, self._prompt_length :].cpu().numpy()
        for row_index, generated_ids in enumerate(generated_rows):
            sentence_index = row_index // rows_per_sentence
            previous_step_state = self._state_by_generated_prefix.get(
                (sentence_index, generated_ids[:-1].tobytes())
            )
            unparsed_ids = generated_ids[-1:] if previous_step_state else generated_ids
            automaton_state = previous_step_state or self._initial_automaton_states[sentence_index]
            for token_id in unparsed_ids.tolist():
                automaton_state = automaton_state.consume_token(token_id)
            state_by_generated_prefix[sentence_index, generated_ids.tobytes()] = automaton_state
            allowed_ids = automaton_state.allowed_token_ids or [self._eos_token_id]
            if len(allowed_ids) > 1:
                logit_offset_by_state.setdefault(automaton_state, len(flat_allowed_ids))
            flat_row_indices += [row_index] * len(allowed_ids)
            flat_allowed_ids += allowed_ids
        self._state_by_generated_prefix = state_by_generated_prefix
        allowed_scores = scores[flat_row_indices, flat_allowed_ids]
        reject_nan_or_positive_inf_logits(allowed_scores, self._model_dtype)
        # An allowed token stays possible even if another processor has set it to -inf.
        allowed_scores = allowed_scores.clamp(min=MIN_LOGIT)
        flat_allowed_logits = allowed_scores.tolist()
        for automaton_state, logit_offset in logit_offset_by_state.items():
            self._allowed_logits_by_state[automaton_state] = flat_allowed_logits[
                logit_offset : logit_offset + len(automaton_state.allowed_token_ids)
            ]
        masked_scores = torch.full_like(scores, -torch.inf)
        masked_scores[flat_row_indices, flat_allowed_ids] = allowed_scores
        return masked_scores

    def parse_targets(self, sequences: torch.Tensor) -> list[DecodedTarget | None]:
        """Parse one sequence for each sentence into its spans and token choices."""
        decoded_targets = []
        generated_rows = sequences[:, self._prompt_length :].tolist()
        for automaton_state, generated_ids in zip(
            self._initial_automaton_states, generated_rows, strict=True
        ):
            choices, log_probability = [], 0.0
            for token_id in generated_ids:
                logits = self._allowed_logits_by_state.get(automaton_state)
                # A row that `generate` stopped early continues with padding.
                if logits and token_id in automaton_state.allowed_token_ids:
                    log_probabilities = compute_log_softmax(np.array([logits]))
                    choices.append(ChoiceRun(automaton_state, token_id, log_probabilities))
                    chosen_column = automaton_state.allowed_token_ids.index(token_id)
                    log_probability += float(log_probabilities[0, chosen_column])
                automaton_state = (
                    automaton_state.consume_token(token_id)
                    if automaton_state.allowed_token_ids
                    else automaton_state
                )
            spans = automaton_state.get_spans()
            decoded_targets.append(
                None if spans is None else DecodedTarget(spans, choices, log_probability)
            )
        return decoded_targets

    def tags(self, sequences: torch.Tensor) -> list[list[str] | None]:
        """Convert the output of `generate` to tags.

        Args:
            sequences: The token ids that `generate` returned.

        Returns:
            IOB2 tags for each returned row, or `None` where there were more beams than taggings.
        """
        rows_per_sentence = len(sequences) // len(self._initial_automaton_states)
        tag_lists = []
        for row_index, generated_ids in enumerate(sequences[:, self._prompt_length :].tolist()):
            initial_state = self._initial_automaton_states[row_index // rows_per_sentence]
            spans = parse_target_spans(initial_state, generated_ids)
            word_count = len(initial_state.automaton.words)
            tag_lists.append(None if spans is None else spans_to_tag_strings(spans, word_count))
        return tag_lists
