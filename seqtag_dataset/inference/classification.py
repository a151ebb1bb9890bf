"""The predictor for token classification: per-word logits, then Viterbi decoding.

A buffer of sentences is held in flat arrays throughout. Its batches are copied to the device
together, and only its words' logits are copied back, once.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.sentence import Sentence
from ..decoding.viterbi import LabelTransitions, ViterbiDecoder, WordLogits
from ..errors import ModelError, OptionError, format_option
from ..models.architectures import get_label_names, get_max_positions, parse_label_tags
from ..models.inference_mode import (
    disable_cudnn_attention,
    get_input_device,
    reject_nan_or_positive_inf_logits,
    temporarily_set_eval_mode,
)
from ..tokenization.classification import TokenClassificationExampleEncoder
from ..tokenization.transform import SeqTagTransform
from .batching import (
    GPU_MAX_BATCH_TOKENS,
    SentenceBuffer,
    SentenceGroupEncoder,
    slice_batches,
)
from .predictor import PredictionRequest, ProgressCallback
from .prompts import ResolvedPrompt, resolve_classifier_prompt
from .serialization import InferenceConfig
from .verification import SAMPLE_SENTENCES

# A CPU is fastest while a batch fits its caches, so a narrow model gets more tokens.
_CPU_MAX_BATCH_TOKENS_TIMES_HIDDEN_SIZE = 512 * 768
_CPU_MIN_BATCH_TOKEN_LIMIT = 512
_ONNX_MAX_BATCH_TOKENS = 256
# A default buffer has 32 batches of at most this many sentences. A larger one would leave a GPU
# idle for longer while the first is prepared and the last is decoded.
_MAX_DEFAULT_BATCH_SIZE = 128
_NOMINAL_TOKENS_PER_SENTENCE = 32
# Wider batches keep the 2D attention mask. They are rare, and slow enough to hide its cost.
_MAX_4D_MASK_WIDTH = 512
# A model that starts entities with `I-` this many times as often as with `B-` uses IOB1.
_IOB1_MIN_INSIDE_TO_BEGIN_RATIO = 3


class _BatchLayout(NamedTuple):
    token_slice: slice
    width: int
    has_padding: bool
    finished_sentence_count: int
    """A group's sentences count as finished with its last window."""


class _PaddedBatches(NamedTuple):
    """All the batches of a buffer, flattened and concatenated."""

    input_ids: np.ndarray
    attention_mask: np.ndarray
    first_token_indices: np.ndarray
    """For each word, the index of its first token in `input_ids`."""
    layouts: list[_BatchLayout]


class TokenClassificationPredictor:
    def __init__(
        self, model: Any, transform: SeqTagTransform, inference_config: InferenceConfig
    ) -> None:
        assert isinstance(transform.example_encoder, TokenClassificationExampleEncoder)
        self._model, self._transform, self._example_encoder = (
            model,
            transform,
            transform.example_encoder,
        )
        self.max_positions = get_max_positions(model)
        self._pad_token_id = transform.tokenizer.pad_token_id or 0
        self._forward_override = inference_config.forward_override
        self._sentence_group_encoder = SentenceGroupEncoder(transform, self.max_positions)
        corpus_labels, model_labels = (
            self._example_encoder.label_vocabulary.names,
            get_label_names(model),
        )
        model_uses_corpus_labels = model_labels in (None, corpus_labels)
        if not model_uses_corpus_labels:
            tags_by_label_id = {
                label_id: [tag] for label_id, tag in parse_label_tags(model).items()
            }
        elif len(corpus_labels) == model.config.num_labels:
            tags_by_label_id = dict(
                enumerate(self._example_encoder.label_vocabulary.tags_by_label_id)
            )
        else:
            raise ModelError(
                f"the model has {model.config.num_labels} labels and the data "
                f"{len(corpus_labels)}; load it with id2label=transform.id2label and "
                "label2id=transform.label2id"
            )
        self._is_known_iob2 = model_uses_corpus_labels and not inference_config.is_external_model
        self.tag_logit_columns = list(tags_by_label_id)
        """The columns of the logits that are tags, without placeholder labels such as `PAD`."""
        self._nested_tags_by_label = list(tags_by_label_id.values())
        self._outer_tag_by_label = [nested_tags[0] for nested_tags in self._nested_tags_by_label]
        self._entity_types = sorted({tag.type for tag in self._outer_tag_by_label if tag})

    def resolve_prompt(self, prompt: str | None, types: Sequence[str] | None) -> ResolvedPrompt:
        return resolve_classifier_prompt(
            self._transform.settings, prompt, types, self._entity_types
        )

    def validate_request(self, request: PredictionRequest) -> None:
        if request.num_beams > 1:
            raise OptionError(
                f"{format_option('num_beams')} is for generative models; this is a token classifier"
            )

    def get_default_batch_size(self) -> int:
        """Return the number of sentences in a typical batch, which sets the size of a buffer."""
        max_batch_tokens = self._get_max_batch_tokens(self._get_input_device())
        return min(max_batch_tokens // _NOMINAL_TOKENS_PER_SENTENCE, _MAX_DEFAULT_BATCH_SIZE)

    def compute_word_logits(
        self,
        buffers: Iterable[SentenceBuffer],
        batch_size: int | None,
        on_progress: ProgressCallback,
    ) -> Iterator[tuple[SentenceBuffer, WordLogits]]:
        """Yield each buffer with its words' logits.

        An asynchronous device runs one buffer while the caller decodes the previous one, and while
        the next is read and encoded. The only synchronization is `_copy_to_host`.
        """
        running: tuple[SentenceBuffer, torch.Tensor] | None = None
        for buffer in buffers:
            device = self._get_input_device()
            batches = self._build_batches(buffer, batch_size, device)
            # Copied first, as the copy waits for all the work that is queued on the device.
            finished = running and self._copy_to_host(*running)
            running = buffer, self._run_batches(batches, device, on_progress)
            on_progress(len(buffer.sentences) - sum(map(len, buffer.groups)))
            if finished:
                yield finished
            if not _is_asynchronous(device):
                yield self._copy_to_host(*running)
                running = None
        if running:
            yield self._copy_to_host(*running)

    def compute_tag_probabilities(self, word_logits: WordLogits, tags: Sequence[str]) -> np.ndarray:
        """Sum each word's softmax over the labels whose outermost tag is its IOB2 tag in `tags`."""
        label_tags = [
            f"{'B' if tag.position_letter in 'BS' else 'I'}-{tag.type}" if tag else "O"
            for tag in self._outer_tag_by_label
        ]
        distinct_tags, tag_indices = np.unique(np.array(tags, str), return_inverse=True)
        is_matching_label = (distinct_tags[:, None] == np.array(label_tags))[tag_indices]
        probabilities = torch.from_numpy(word_logits.logits).softmax(1).numpy()
        return probabilities.sum(1, where=is_matching_label)

    @cached_property
    def label_transitions(self) -> LabelTransitions:
        """Unless the scheme is known to be IOB2, the first access may run the model for IOB1."""
        return LabelTransitions(
            self._nested_tags_by_label, not self._is_known_iob2 and self._detect_iob1()
        )

    @cached_property
    def decoder(self) -> ViterbiDecoder:
        return ViterbiDecoder(self.label_transitions)

    def _get_input_device(self) -> torch.device:
        return torch.device("cpu") if self._forward_override else get_input_device(self._model)

    def _get_max_batch_tokens(self, device: torch.device) -> int:
        return self._cpu_max_batch_tokens if device.type == "cpu" else GPU_MAX_BATCH_TOKENS

    @cached_property
    def _cpu_max_batch_tokens(self) -> int:
        if self._forward_override:
            return _ONNX_MAX_BATCH_TOKENS
        hidden_size = getattr(self._model.config, "hidden_size", None) or np.inf
        token_limit = _CPU_MAX_BATCH_TOKENS_TIMES_HIDDEN_SIZE / hidden_size
        return int(min(max(token_limit, _CPU_MIN_BATCH_TOKEN_LIMIT), GPU_MAX_BATCH_TOKENS))

    def _build_batches(
        self, buffer: SentenceBuffer, batch_size: int | None, device: torch.device
    ) -> _PaddedBatches:
        """Encode the buffer, and pad its windows into batches, longest first."""
        (token_ids, token_counts, first_token_indices), last_window_indices = (
            self._sentence_group_encoder.encode_group_arrays(buffer.groups)
        )
        sentence_counts = np.zeros(len(token_counts), int)
        sentence_counts[last_window_indices] = list(map(len, buffer.groups))
        longest_first_order = np.argsort(-token_counts, kind="stable")
        descending_counts = token_counts[longest_first_order].tolist()
        padded_window_starts = np.empty(len(token_counts), int)
        layouts, padded_token_count = [], 0
        # On a GPU, launching one more batch takes longer than computing the padding it would save.
        limits_padding = not _is_asynchronous(device)
        for batch in slice_batches(
            descending_counts, batch_size, self._get_max_batch_tokens(device), limits_padding
        ):
            window_indices, width = longest_first_order[batch], descending_counts[batch.start]
            batch_start = padded_token_count
            padded_token_count += len(window_indices) * width
            padded_window_starts[window_indices] = np.arange(batch_start, padded_token_count, width)
            layouts.append(
                _BatchLayout(
                    slice(batch_start, padded_token_count),
                    width,
                    token_counts[window_indices[-1]] < width,
                    int(sentence_counts[window_indices].sum()),
                )
            )
        window_shifts = padded_window_starts - (token_counts.cumsum() - token_counts)
        padded_indices = np.arange(len(token_ids)) + window_shifts.repeat(token_counts)
        input_ids = np.full(padded_token_count, self._pad_token_id, np.int64)
        attention_mask = np.zeros(padded_token_count, np.int64)
        input_ids[padded_indices], attention_mask[padded_indices] = token_ids, 1
        return _PaddedBatches(
            input_ids, attention_mask, padded_indices[first_token_indices], layouts
        )

    def _run_batches(
        self, batches: _PaddedBatches, device: torch.device, on_progress: ProgressCallback
    ) -> torch.Tensor:
        """Return the logits of each word's first token, without waiting for the device."""
        if not batches.layouts:
            return torch.zeros(0, self._model.config.num_labels)
        with self._enter_inference_mode():
            max_4d_mask_width = self._max_4d_mask_width if self._can_use_4d_mask(device) else 0
            input_ids, attention_mask, first_token_indices = (
                torch.from_numpy(array).to(device) for array in batches[:3]
            )
            token_logits = []
            for token_slice, width, has_padding, finished_sentence_count in batches.layouts:
                batch_mask: Any = attention_mask[token_slice].view(-1, width)
                if width <= max_4d_mask_width:
                    batch_mask = _expand_to_4d(batch_mask) if has_padding else None
                logits = self._run_model(input_ids[token_slice].view(-1, width), batch_mask)
                token_logits.append(logits.flatten(0, 1))
                on_progress(finished_sentence_count)
            return torch.cat(token_logits)[first_token_indices.to(logits.device)].float()

    def _can_use_4d_mask(self, device: torch.device) -> bool:
        """transformers tests whether a 2D mask has padding, which waits for the device."""
        return (
            _is_asynchronous(device)
            and not self._forward_override
            and self._model.config._attn_implementation == "sdpa"
        )

    @cached_property
    def _max_4d_mask_width(self) -> int:
        """The width up to which a 4D mask, or none without padding, gives identical logits.

        It is 0 for a model that adds to the mask, as causal or sliding-window attention does.
        """
        width = min(
            self._sentence_group_encoder.length_limits.max_source_length, _MAX_4D_MASK_WIDTH
        )
        sample_words = " ".join(SAMPLE_SENTENCES).split()
        windows, _ = self._sentence_group_encoder.encode_group_arrays([[Sentence(sample_words)]])
        input_ids = torch.tensor(
            np.resize(windows.token_ids, (2, width)), device=self._get_input_device()
        )
        full_mask, padded_mask = torch.ones_like(input_ids), torch.ones_like(input_ids)
        padded_mask[1, width // 2 :] = 0
        try:
            is_identical = all(
                self._run_model(input_ids, mask).equal(self._run_model(input_ids, replacement))
                for mask, replacement in [
                    (padded_mask, _expand_to_4d(padded_mask)),
                    (full_mask, None),
                ]
            )
        except Exception:  # A model that needs a 2D mask may fail in any way.
            return 0
        return width if is_identical else 0

    def _run_model(self, input_ids: torch.Tensor, attention_mask: Any) -> torch.Tensor:
        """Return the logits of one batch: (rows, tokens, labels)."""
        if self._forward_override:
            logits = self._forward_override(input_ids.numpy(), attention_mask.numpy())
            return torch.from_numpy(logits)
        logits = self._model(input_ids=input_ids, attention_mask=attention_mask).logits
        if logits.shape[1] != input_ids.shape[1]:
            raise ModelError(
                f"the model returned logits for {logits.shape[1]} tokens from an input of "
                f"{input_ids.shape[1]}; a token classifier that adds virtual tokens, as prompt "
                "tuning does, is not supported"
            )
        return logits

    def _copy_to_host(
        self, buffer: SentenceBuffer, device_logits: torch.Tensor
    ) -> tuple[SentenceBuffer, WordLogits]:
        logits = device_logits.cpu().numpy()
        if not logits.max(initial=0) < np.inf:
            reject_nan_or_positive_inf_logits(torch.from_numpy(logits), self._model.dtype)
        if len(self.tag_logit_columns) < logits.shape[1]:
            logits = logits.take(self.tag_logit_columns, 1)
        sentence_lengths = np.array([len(sentence.words) for sentence in buffer.sentences], int)
        return buffer, WordLogits(logits, sentence_lengths)

    @contextmanager
    def _enter_inference_mode(self) -> Iterator[None]:
        eval_mode_context = (
            nullcontext() if self._forward_override else temporarily_set_eval_mode(self._model)
        )
        with eval_mode_context, disable_cudnn_attention(), torch.inference_mode():
            yield

    def _detect_iob1(self) -> bool:
        """IOB1 can have the same labels as IOB2, so measure which label starts an entity.

        The sample sentences are fixed, so that a text's tags do not depend on other inputs.
        """
        tag_prefixes = np.array(
            [tag.position_letter if tag else "O" for tag in self._outer_tag_by_label]
        )
        if not {"B", "I", "O"} <= set(tag_prefixes) or "E" in tag_prefixes:
            return False
        sentences = [Sentence(text.split()) for text in SAMPLE_SENTENCES]
        buffer = SentenceBuffer(sentences, [[sentence] for sentence in sentences], [])
        [(_, word_logits)] = self.compute_word_logits([buffer], len(sentences), lambda _: None)
        expected_start_counts_by_label = np.zeros(len(tag_prefixes))
        for logits in np.split(word_logits.logits, word_logits.sentence_lengths.cumsum()[:-1]):
            probabilities = torch.from_numpy(logits).double().softmax(1).numpy()
            previous_outside_probabilities = probabilities[:-1, tag_prefixes == "O"].sum(1)
            expected_start_counts_by_label += (
                probabilities[0] + previous_outside_probabilities @ probabilities[1:]
            )
        inside_start_count, begin_start_count = (
            expected_start_counts_by_label[tag_prefixes == tag_prefix].sum() for tag_prefix in "IB"
        )
        return bool(inside_start_count > _IOB1_MIN_INSIDE_TO_BEGIN_RATIO * begin_start_count)


def _is_asynchronous(device: torch.device) -> bool:
    """Return whether the host goes on while `device` computes."""
    return device.type != "cpu"


def _expand_to_4d(attention_mask: torch.Tensor) -> torch.Tensor:
    """Return sdpa's boolean mask: (rows, 1, query tokens, key tokens)."""
    return attention_mask.bool()[:, None, None].expand(-1, 1, attention_mask.shape[1], -1)
