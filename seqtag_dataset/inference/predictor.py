"""The `Predictor` protocol: from sentences to scored spans, whatever runs the model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ..core.sentence import Sentence
from ..core.spans import Span
from .prompts import ResolvedPrompt

ScoreBySpan = dict[Span, float]
"""One sentence's spans in sorted order, each with its uncalibrated probability."""

ProgressCallback = Callable[[int], object]
"""Takes the number of sentences that were finished since the previous call."""


class ScoredSpans(ScoreBySpan):
    """A result from a predictor that also knows the log probability of the sentence's tags."""

    def __init__(self, score_by_span: ScoreBySpan, log_probability: float) -> None:
        super().__init__(score_by_span)
        self.log_probability = log_probability


class EncodedWindow(NamedTuple):
    """Consecutive words that fit the model, with their token ids serialized as bytes."""

    first_word_index: int
    """The index of its first word among the words of its group."""
    sentence: Sentence
    """Its words and the prompt."""
    input_id_bytes: bytes
    token_id_bytes_by_word: list[bytes]
    """Each word's ids, as it is tokenized in the middle of a sentence."""


class EncodedSentenceGroup(NamedTuple):
    """Sentences that the model reads together: one, unless the transform has `context_words`."""

    sentences: list[Sentence]
    windows: list[EncodedWindow]
    """They cover the words of all the sentences, and overlap if there are several."""


class PredictionRequest(NamedTuple):
    resolved_prompt: ResolvedPrompt
    batch_size: int | None = None
    """The number of windows in a batch. With `None`, the predictor chooses."""
    num_beams: int = 1


class Predictor(Protocol):
    """Runs a model for a `Tagger`, which splits, buffers, encodes, calibrates and filters.

    `TokenClassificationPredictor` takes whole buffers instead, as it works on flat arrays.
    """

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that the model accepts, in tokens, if it has a limit."""

    def resolve_prompt(self, prompt: str | None, types: Sequence[str] | None) -> ResolvedPrompt:
        """Map the user's `prompt` and `types` to the model's prompt and the types it may output."""

    def validate_request(self, request: PredictionRequest) -> None:
        """Raise an `OptionError` for an unsupported option, before any input is read."""

    def predict(
        self,
        encoded_groups: Sequence[EncodedSentenceGroup],
        request: PredictionRequest,
        on_progress: ProgressCallback,
    ) -> list[ScoreBySpan]:
        """Return one result for each sentence of each group, in order. No sentence is empty."""
