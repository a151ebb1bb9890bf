"""Predictors that parse a model's answer as text, as nothing guarantees that it is valid."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import accumulate, islice
from typing import Any, NamedTuple

import torch
from rapidfuzz.distance import Levenshtein

from collator import SeqTagCollator

from ..core.answer_parser import parse_answer
from ..core.sentence import Offsets
from ..core.spans import Span, find_crossing_spans, limit_nesting_depth, sort_spans
from ..decoding.logits_processor import TagLogitsProcessor
from ..errors import OptionError, format_option
from ..models.architectures import get_max_positions
from ..models.inference_mode import (
    disable_cudnn_attention,
    get_input_device,
    reject_nan_or_positive_inf_logits,
    temporarily_set_eval_mode,
)
from ..tokenization.generative import GenerativeExampleEncoder
from ..tokenization.text_encoder import bytes_to_ids
from ..tokenization.transform import SeqTagTransform
from .predictor import (
    EncodedSentenceGroup,
    EncodedWindow,
    PredictionRequest,
    ProgressCallback,
    ScoreBySpan,
    ScoredSpans,
)
from .prompts import ResolvedPrompt, resolve_generative_prompt
from .window_merging import merge_window_spans

DEFAULT_BATCH_SIZE = 16
# An unconstrained answer may be longer than any valid target, as with a preamble.
_EXTRA_ANSWER_TOKENS = 32


class Answer(NamedTuple):
    text: str
    is_truncated: bool
    token_texts: Sequence[str] = ()
    log_probabilities: Sequence[float] = ()

    def compute_probabilities(self, ranges: Sequence[Offsets]) -> list[float]:
        """Multiply the probabilities of the tokens in each range of `text`; 1 if there are none."""
        # The tokens may start with reasoning that the server removed from `text`.
        joined_tokens = "".join(self.token_texts)
        reasoning_end = 0 if "</think>" in self.text else joined_tokens.rfind("</think>")
        text_start = max(joined_tokens.rfind(self.text), reasoning_end, 0)
        # Token texts omit or replace partial characters, so they need not add up to `text`.
        blocks = Levenshtein.opcodes(self.text, joined_tokens[text_start:])
        block_starts = [block.src_start for block in blocks]
        token_ends = [end - text_start for end in accumulate(map(len, self.token_texts))]

        def find_token_index(offset: int) -> int:
            block = blocks[bisect_right(block_starts, offset) - 1]
            return bisect_left(token_ends, block.dest_start + offset - block.src_start + 1)

        token_slices = [
            slice(find_token_index(start), find_token_index(end - 1) + 1) for start, end in ranges
        ]
        return [math.exp(sum(self.log_probabilities[tokens])) for tokens in token_slices]


class WindowResult(NamedTuple):
    span_scores: ScoreBySpan
    is_malformed: bool
    is_incomplete: bool
    """The answer is cut off, or lacks much of the text, as a refusal does."""
    log_probability: float | None


def _merge_results(windows: Sequence[EncodedWindow], results: list[WindowResult]) -> ScoreBySpan:
    span_scores = merge_window_spans(
        [
            (window.first_word_index, len(window.sentence.words), result.span_scores)
            for window, result in zip(windows, results, strict=True)
        ]
    )
    if any(result.log_probability is None for result in results):
        return span_scores
    return ScoredSpans(span_scores, sum(result.log_probability or 0 for result in results))


class FreeFormPredictor(ABC):
    """Counts its answers, one for each window, and those that are not valid targets."""

    def __init__(
        self, transform: SeqTagTransform, max_positions: int | None, is_constrained: bool
    ) -> None:
        assert isinstance(transform.example_encoder, GenerativeExampleEncoder)
        self.transform, self._example_encoder = transform, transform.example_encoder
        self._decode_cached = lru_cache(maxsize=1 << 16)(self._decode_continuation)
        self.max_positions, self.is_constrained = max_positions, is_constrained
        self._answer_count = self._malformed_answer_count = 0

    def resolve_prompt(self, prompt: str | None, types: Sequence[str] | None) -> ResolvedPrompt:
        return resolve_generative_prompt(self.transform.settings, prompt, types)

    def validate_request(self, request: PredictionRequest) -> None:
        if request.num_beams > 1:
            raise OptionError(
                f"{format_option('num_beams')} needs constrained decoding with a local model"
            )

    def predict(
        self,
        encoded_groups: Sequence[EncodedSentenceGroup],
        request: PredictionRequest,
        on_progress: ProgressCallback,
    ) -> list[ScoreBySpan]:
        # A generative transform has no `context_words`, so each group is one sentence.
        windows = [window for group in encoded_groups for window in group.windows]
        span_scores_by_sentence = []
        # After an interrupt, closing the generator cancels the requests that are not sent yet.
        with closing(self._predict_windows(windows, request)) as result_generator:
            for group in encoded_groups:
                results = list(islice(result_generator, len(group.windows)))
                self._answer_count += len(results)
                self._malformed_answer_count += sum(result.is_malformed for result in results)
                span_scores_by_sentence.append(_merge_results(group.windows, results))
                on_progress(1)
        return span_scores_by_sentence

    def pop_malformed_fraction(self) -> float:
        """Return the fraction of malformed answers since the previous call."""
        malformed_fraction = self._malformed_answer_count / max(self._answer_count, 1)
        self._answer_count = self._malformed_answer_count = 0
        return malformed_fraction

    @abstractmethod
    def _predict_windows(
        self, windows: Sequence[EncodedWindow], request: PredictionRequest
    ) -> Generator[WindowResult, None, None]: ...

    def _decode_continuation(self, token_ids: tuple[int, ...]) -> str:
        """Decode after a word, as some tokenizers strip the space that starts a text."""
        context_ids = bytes_to_ids(self._example_encoder.word_encoder.mid_sentence_cache["a"])
        # A backend is much faster, and never removes the space before punctuation.
        tokenizer = getattr(self.transform.tokenizer, "backend_tokenizer", self.transform.tokenizer)
        context_text, text = (
            tokenizer.decode(ids, skip_special_tokens=False)
            for ids in (context_ids, [*context_ids, *token_ids])
        )
        return text[len(context_text) :]

    def _decode_words(self, window: EncodedWindow) -> list[str]:
        """Return the words as the model can copy them: normalized, and with any unknown tokens."""
        return [
            self._decode_cached(tuple(bytes_to_ids(token_ids))).strip()
            for token_ids in window.token_id_bytes_by_word
        ]

    def _parse_answer(self, answer: Answer, words: list[str], types: Sequence[str]) -> WindowResult:
        settings = self.transform.settings
        tag_name_by_type = {type_: settings.tag_name_by_type[type_] for type_ in types}
        parsed_answer = parse_answer(answer.text, " ".join(words), tag_name_by_type)
        word_starts = list(accumulate((len(word) + 1 for word in words), initial=0))
        # An entity that starts or ends inside a word, as in "Oslo-based", is extended to the word.
        answer_offsets_by_span = {
            Span(
                bisect_right(word_starts, start) - 1, bisect_left(word_starts, end), type_
            ): offsets
            for (start, end, type_), offsets in parsed_answer.answer_offsets_by_span.items()
        }
        for crossing_span, _ in find_crossing_spans(sort_spans(answer_offsets_by_span)):
            del answer_offsets_by_span[crossing_span]
        spans = limit_nesting_depth(sort_spans(answer_offsets_by_span), settings.nesting_depth)
        scores = answer.compute_probabilities([answer_offsets_by_span[span] for span in spans])
        has_unchanged_spans = parsed_answer.answer_offsets_by_span.keys() == {
            (word_starts[start], word_starts[end] - 1, type_) for start, end, type_ in spans
        }
        is_valid = parsed_answer.is_well_formed and has_unchanged_spans
        return WindowResult(
            dict(zip(spans, scores, strict=True)),
            is_malformed=answer.is_truncated or not is_valid,
            is_incomplete=answer.is_truncated or not parsed_answer.is_complete,
            log_probability=sum(answer.log_probabilities) if answer.log_probabilities else None,
        )


class UnconstrainedPredictor(FreeFormPredictor):
    """Decodes a local model greedily over its whole vocabulary, to measure what constraints add."""

    def __init__(self, model: Any, transform: SeqTagTransform) -> None:
        super().__init__(transform, get_max_positions(model), is_constrained=False)
        self._model = model

    def _predict_windows(
        self, windows: Sequence[EncodedWindow], request: PredictionRequest
    ) -> Generator[WindowResult, None, None]:
        batch_size = request.batch_size or DEFAULT_BATCH_SIZE
        for batch_start in range(0, len(windows), batch_size):
            batch_windows = windows[batch_start : batch_start + batch_size]
            for window, answer in zip(
                batch_windows, self._generate_answers(batch_windows), strict=True
            ):
                words = self._decode_words(window)
                yield self._parse_answer(answer, words, request.resolved_prompt.types)

    def _generate_answers(self, windows: Sequence[EncodedWindow]) -> list[Answer]:
        model, example_encoder = self._model, self._example_encoder
        source_ids = [bytes_to_ids(window.input_id_bytes) for window in windows]
        token_limits = [
            example_encoder.compute_max_target_length(window.sentence.words) + _EXTRA_ANSWER_TOKENS
            for window in windows
        ]
        if self.max_positions:
            max_total_length = example_encoder.get_max_total_length(self.max_positions)
            token_limits = [
                min(token_limit, self.max_positions, max_total_length - len(token_ids))
                for token_limit, token_ids in zip(token_limits, source_ids, strict=True)
            ]
            # Every row is extended until the last one ends, which may exceed its positions.
            if max(map(len, source_ids)) + max(token_limits) > max_total_length:
                return [answer for window in windows for answer in self._generate_answers([window])]
        step_log_probabilities = []

        def record_max_log_probability(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            reject_nan_or_positive_inf_logits(logits, model.dtype)
            step_log_probabilities.append(logits.log_softmax(-1).amax(-1))
            return logits

        word_lists = [window.sentence.words for window in windows]
        options = TagLogitsProcessor(self.transform, word_lists, model=model).generate_options | {
            "logits_processor": [record_max_log_probability],
            "max_new_tokens": max(token_limits),
            "num_beams": 1,
            "num_return_sequences": 1,
            "return_dict_in_generate": False,
        }
        collator = SeqTagCollator(self.transform.tokenizer, model)
        batch = collator([{"input_ids": token_ids} for token_ids in source_ids]).to(
            get_input_device(model)
        )
        with temporarily_set_eval_mode(model), disable_cudnn_attention(), torch.inference_mode():
            generated_ids = model.generate(**batch, **options)[:, -len(step_log_probabilities) :]
        log_probabilities = torch.stack(step_log_probabilities, dim=1)
        return [
            self._decode_answer(token_ids[:token_limit].tolist(), row_log_probabilities.tolist())
            for token_ids, row_log_probabilities, token_limit in zip(
                generated_ids, log_probabilities, token_limits, strict=True
            )
        ]

    def _decode_answer(self, token_ids: list[int], log_probabilities: list[float]) -> Answer:
        stop_ids = bytes_to_ids(self._example_encoder.target_stop_ids)
        prefix_ids = bytes_to_ids(self._example_encoder.target_prefix_ids)
        start = len(prefix_ids) if token_ids[: len(prefix_ids)] == prefix_ids else 0
        end = token_ids.index(stop_ids[0], start) if stop_ids[0] in token_ids[start:] else None
        return Answer(
            self._decode_continuation(tuple(token_ids[start:end])),
            is_truncated=end is None,
            token_texts=[self._decode_cached((token_id,)) for token_id in token_ids[start:end]],
            log_probabilities=log_probabilities[start:end],
        )
