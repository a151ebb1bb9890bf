"""The predictors for text-to-text models: constrained decoding of inline tags."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from inspect import signature
from typing import Any

import torch

from collator import SeqTagCollator

from ..core.garbage_collection import disable_garbage_collection
from ..decoding.automaton import TargetAutomaton, TargetVocabulary
from ..decoding.backend import EMPTY_LOGIT_QUERY, DecoderBackend, DecoderSession
from ..decoding.best_first_search import SearchBranch, search_best_targets
from ..decoding.logits_processor import TagLogitsProcessor
from ..decoding.span_scores import DecodedTarget
from ..decoding.speculative import SpeculativeDecodingRow, decode_speculatively
from ..decoding.t5_backend import T5Backend
from ..decoding.torch_backend import TorchBackend
from ..errors import ModelError
from ..models.architectures import get_max_positions, unwrap_peft_model
from ..models.inference_mode import (
    disable_cudnn_attention,
    get_input_device,
    temporarily_set_eval_mode,
)
from ..tokenization.batch_fields import byte_fields_to_arrays
from ..tokenization.generative import GenerativeExampleEncoder
from ..tokenization.text_encoder import bytes_to_ids
from ..tokenization.transform import SeqTagTransform
from .batching import GPU_MAX_BATCH_TOKENS, BatchFunction, run_in_batches
from .predictor import (
    EncodedSentenceGroup,
    EncodedWindow,
    PredictionRequest,
    ProgressCallback,
    ScoreBySpan,
    ScoredSpans,
)
from .prompts import ResolvedPrompt, resolve_generative_prompt
from .serialization import InferenceConfig
from .window_merging import merge_window_spans

# Larger than a classifier's, as a decoder step feeds only a few tokens for each row.
_CPU_MAX_BATCH_TOKENS = 2048

DecoderSessionFactory = Callable[[Sequence[EncodedWindow]], tuple[DecoderSession, list[list[int]]]]
"""Starts decoding a batch. Also returns the ids that each row must be fed before its target."""


def _score_spans(decoded_target: DecodedTarget) -> ScoredSpans:
    return ScoredSpans(decoded_target.compute_span_scores(), decoded_target.log_probability)


class SpeculativeDecoder:
    """Decodes with drafts copied from the source. Greedy results equal those of `generate`."""

    def __init__(
        self,
        backend: DecoderBackend,
        example_encoder: GenerativeExampleEncoder,
        start_session: DecoderSessionFactory,
    ) -> None:
        self._backend, self._example_encoder, self._start_session = (
            backend,
            example_encoder,
            start_session,
        )

    @disable_garbage_collection()
    def decode_greedy(
        self, windows: Sequence[EncodedWindow], types: Sequence[str]
    ) -> list[ScoredSpans]:
        # Greedy decoding completes each window's root branch, which has no forced tokens.
        branches = [SearchBranch(0.0, window_index, []) for window_index in range(len(windows))]
        return [
            _score_spans(decoded_target)
            for decoded_target in self.decode_branches(windows, types, branches)
        ]

    @disable_garbage_collection()
    def decode_best_first(
        self, windows: Sequence[EncodedWindow], types: Sequence[str], num_beams: int
    ) -> list[ScoredSpans | None]:
        """Return the most probable spans, or `None` where the search exceeds its budget."""
        decode_branches = partial(self.decode_branches, windows, types)
        decoded_targets = search_best_targets(len(windows), num_beams, decode_branches)
        return [
            _score_spans(decoded_target) if decoded_target else None
            for decoded_target in decoded_targets
        ]

    def decode_branches(
        self,
        windows: Sequence[EncodedWindow],
        types: Sequence[str],
        branches: Sequence[SearchBranch],
    ) -> list[DecodedTarget]:
        if not types:
            return [DecodedTarget([], [], 0.0) for _ in branches]
        branch_windows = [windows[branch.window_index] for branch in branches]
        session, prefill_ids = self._start_session(branch_windows)
        vocabulary = TargetVocabulary(self._example_encoder, types)
        vocabulary.cache_word_ids([window.sentence.words for window in branch_windows])
        decoding_rows = [
            SpeculativeDecodingRow(
                row_prefill_ids,
                TargetAutomaton(vocabulary, window.sentence.words).create_initial_state(),
                branch.forced_token_ids,
            )
            for row_prefill_ids, window, branch in zip(
                prefill_ids, branch_windows, branches, strict=True
            )
        ]
        return decode_speculatively(
            session, decoding_rows, self._backend.forward_overhead_tokens, self._backend.pads_rows
        )


class GenerativePredictor(ABC):
    """Uses speculative decoding if the model's KV cache can be rolled back, else `generate`."""

    def __init__(
        self, model: Any, transform: SeqTagTransform, inference_config: InferenceConfig
    ) -> None:
        assert isinstance(transform.example_encoder, GenerativeExampleEncoder)
        self._model, self._transform, self._example_encoder = (
            model,
            transform,
            transform.example_encoder,
        )
        self.max_positions = get_max_positions(model)
        self._allows_prepacked_weights = inference_config.allows_prepacked_weights
        self._backend: TorchBackend | None = None

    def resolve_prompt(self, prompt: str | None, types: Sequence[str] | None) -> ResolvedPrompt:
        return resolve_generative_prompt(self._transform.settings, prompt, types)

    def validate_request(self, request: PredictionRequest) -> None:  # noqa: B027
        """Every option is supported."""

    def predict(
        self,
        encoded_groups: Sequence[EncodedSentenceGroup],
        request: PredictionRequest,
        on_progress: ProgressCallback,
    ) -> list[ScoreBySpan]:
        is_cpu = get_input_device(self._model).type == "cpu"
        max_batch_tokens = (
            _CPU_MAX_BATCH_TOKENS if is_cpu else GPU_MAX_BATCH_TOKENS
        ) // request.num_beams
        with (
            temporarily_set_eval_mode(self._model),
            disable_cudnn_attention(),
            torch.inference_mode(),
        ):
            window_span_scores_by_group = run_in_batches(
                encoded_groups,
                self._build_decoding_fallback_chain(
                    request.resolved_prompt.types, request.num_beams
                ),
                request.batch_size,
                max_batch_tokens,
                on_progress,
            )
        # A generative transform has no `context_words`, so each group is one sentence.
        return [
            ScoredSpans(
                merge_window_spans(
                    [
                        (window.first_word_index, len(window.sentence.words), span_scores)
                        for window, span_scores in zip(
                            group.windows, span_scores_by_window, strict=True
                        )
                    ]
                ),
                sum(span_scores.log_probability for span_scores in span_scores_by_window),
            )
            for group, span_scores_by_window in zip(
                encoded_groups, window_span_scores_by_group, strict=True
            )
        ]

    def select_backend(self) -> TorchBackend:
        """Select `T5Backend` for a T5 from `from_pretrained` on a CPU, in bfloat16 or int8.

        The selection is repeated on each call, as the user may have moved or cast the model.
        """
        uses_t5_backend = self._allows_prepacked_weights and T5Backend.supports_model(self._model)
        backend_class = T5Backend if uses_t5_backend else TorchBackend
        if self._backend is None or type(self._backend) is not backend_class:
            self._backend = backend_class(self._model)
        return self._backend

    def create_speculative_decoder(self, backend: DecoderBackend) -> SpeculativeDecoder:
        """A decoder may cache the model's activations, so it must not outlive one buffer."""
        return SpeculativeDecoder(
            backend, self._example_encoder, self._create_session_factory(backend)
        )

    def decode_with_generate(
        self, windows: Sequence[EncodedWindow], types: Sequence[str], num_beams: int
    ) -> list[ScoredSpans]:
        """Run transformers' `generate` with a logits processor, which suits any model."""
        input_id_rows = byte_fields_to_arrays(
            {"input_ids": [window.input_id_bytes for window in windows]}
        )["input_ids"]
        collator = SeqTagCollator(self._transform.tokenizer, self._model)
        batch = collator([{"input_ids": input_ids} for input_ids in input_id_rows]).to(
            get_input_device(self._model)
        )
        word_lists = [window.sentence.words for window in windows]
        logits_processor = TagLogitsProcessor(self._transform, word_lists, types, self._model)
        beam_options = (
            {"length_penalty": 0.0, "early_stopping": False, "renormalize_logits": True}
            if num_beams > 1
            else {}
        )
        # Older releases of transformers do not reorder Mamba's state when beams are reordered.
        is_recurrent_model = (
            "cache_params" in signature(unwrap_peft_model(self._model).forward).parameters
        )
        generated_sequences = self._model.generate(
            **batch,
            **logits_processor.generate_options,
            **beam_options,
            num_beams=num_beams,
            num_return_sequences=1,
            return_dict_in_generate=False,
            use_cache=num_beams == 1 or not is_recurrent_model,
        )
        span_scores_by_window = [
            _score_spans(decoded_target)
            for decoded_target in logits_processor.parse_targets(generated_sequences)
            if decoded_target
        ]
        if len(span_scores_by_window) < len(windows):
            raise ModelError(
                "generate stopped before the end of a sentence; remove any limit such as max_time "
                "or stop_strings from the model's generation_config"
            )
        return span_scores_by_window

    def _build_decoding_fallback_chain(
        self, types: Sequence[str], num_beams: int
    ) -> list[BatchFunction[ScoredSpans]]:
        """Each function decodes the windows for which those before it returned `None`."""
        decode_batch_with_generate = partial(
            self.decode_with_generate, types=types, num_beams=num_beams
        )
        # `T5Backend` for a loaded bfloat16 or int8 T5 on a CPU, otherwise `TorchBackend`.
        backend = self.select_backend()
        if not backend.supports_cache_rollback:
            return [decode_batch_with_generate]
        speculative_decoder = self.create_speculative_decoder(backend)
        if num_beams == 1:
            return [partial(speculative_decoder.decode_greedy, types=types)]
        return [
            partial(speculative_decoder.decode_best_first, types=types, num_beams=num_beams),
            decode_batch_with_generate,
        ]

    @abstractmethod
    def _create_session_factory(self, backend: DecoderBackend) -> DecoderSessionFactory: ...


class Seq2SeqPredictor(GenerativePredictor):
    def _create_session_factory(self, backend: DecoderBackend) -> DecoderSessionFactory:
        start_token_id = backend.get_decoder_start_token_id(
            bytes_to_ids(self._example_encoder.target_stop_ids)
        )

        def start_session(
            windows: Sequence[EncodedWindow],
        ) -> tuple[DecoderSession, list[list[int]]]:
            # Creating the session runs the encoder on the sources.
            session = backend.create_session(
                [bytes_to_ids(window.input_id_bytes) for window in windows]
            )
            return session, [[start_token_id]] * len(windows)

        return start_session


class CausalPredictor(GenerativePredictor):
    def _create_session_factory(self, backend: DecoderBackend) -> DecoderSessionFactory:
        @cache
        def prefill_prefix(prompt: str) -> tuple[DecoderSession, int]:
            """Run the chat template and the prompt once, for all batches to fork."""
            session, prefix_ids = (
                backend.create_session(None),
                bytes_to_ids(self._example_encoder.get_source_prefix_ids(prompt)),
            )
            if prefix_ids:
                session.run_forward_pass([prefix_ids], EMPTY_LOGIT_QUERY)
                session.truncate_cache([0], [len(prefix_ids)])
            return session, len(prefix_ids)

        def start_session(
            windows: Sequence[EncodedWindow],
        ) -> tuple[DecoderSession, list[list[int]]]:
            prefix_session, prefix_length = prefill_prefix(windows[0].sentence.prompt)
            input_ids_after_prefix = [
                bytes_to_ids(window.input_id_bytes)[prefix_length:] for window in windows
            ]
            return prefix_session.fork(len(windows)), input_ids_after_prefix

        return start_session
