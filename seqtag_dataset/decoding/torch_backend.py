"""The speculative decoding back end for a transformers model whose KV cache can be rolled back."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, EncoderDecoderCache

from ..models.architectures import unwrap_peft_model
from ..models.inference_mode import (
    get_decoder_start_token_id,
    get_input_device,
    reject_nan_or_positive_inf_logits,
)
from . import MIN_LOGIT
from .backend import LogitQuery, pad_id_rows

_RELATIVE_POSITION_MODEL_TYPES = ("t5", "mt5", "umt5")
_CPU_FORWARD_OVERHEAD_TOKENS = 64
GPU_FORWARD_OVERHEAD_TOKENS = 2048
_KV_CACHE_LAYER_TYPES = {"full_attention", "sliding_attention"}


class TorchBackend:
    """Detects whether a model supports cache rollback, and logits for a subset of tokens."""

    pads_rows = True

    def __init__(self, model: Any) -> None:
        self.model = model
        self._unwrapped_model = unwrap_peft_model(model)
        self.decoder = self._unwrapped_model.get_decoder()
        forward_parameters = inspect.signature(self._unwrapped_model.forward).parameters
        self.cache_argument_name = next(
            (name for name in ("cache", "past_key_values") if name in forward_parameters), None
        )
        self.accepts_position_ids = (
            "position_ids" in forward_parameters and not model.config.is_encoder_decoder
        )
        self.supports_ragged_cache = (
            self.accepts_position_ids or model.config.model_type in _RELATIVE_POSITION_MODEL_TYPES
        )
        """Whether rows may have different numbers of cached tokens."""
        self.linear_lm_head: torch.nn.Linear | None = None
        """Set only if its outputs times `logit_scale` are the model's logits."""
        self.logit_scale = 1.0
        layer_types = set(getattr(model.config, "layer_types", None) or ())
        peft_config = getattr(model, "active_peft_config", None)
        self.supports_cache_rollback = (
            bool(self.cache_argument_name)
            and layer_types <= _KV_CACHE_LAYER_TYPES
            and not getattr(peft_config, "is_prompt_learning", False)
        )
        if self.supports_cache_rollback:
            self._detect_capabilities()

    @property
    def forward_overhead_tokens(self) -> int:
        is_cpu = get_input_device(self.model).type == "cpu"
        return _CPU_FORWARD_OVERHEAD_TOKENS if is_cpu else GPU_FORWARD_OVERHEAD_TOKENS

    def create_session(self, source_ids: Sequence[Sequence[int]] | None) -> "TorchSession":
        if source_ids is None:
            return TorchSession(self, 1, None)
        pad_id = getattr(self.model.config, "pad_token_id", 0) or 0
        input_ids, attention_mask = copy_to_device(
            get_input_device(self.model), *pad_id_rows(source_ids, pad_id)
        )
        encoder_inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        return TorchSession(self, len(source_ids), encoder_inputs)

    def get_decoder_start_token_id(self, stop_ids: list[int]) -> int:
        return get_decoder_start_token_id(self.model, stop_ids)

    def _detect_capabilities(self) -> None:
        """Run the model on two tokens, to inspect its cache and its LM head."""
        input_ids = torch.tensor([[1, 2]], device=get_input_device(self.model))
        model_inputs, cross_attention_inputs = {"input_ids": input_ids}, {}
        if self.model.config.is_encoder_decoder:
            encoder_outputs = self.model.get_encoder()(input_ids=input_ids)
            model_inputs = {"encoder_outputs": encoder_outputs, "decoder_input_ids": input_ids}
            cross_attention_inputs = {"encoder_hidden_states": encoder_outputs[0]}
        outputs = self.model(**model_inputs, use_cache=True)
        kv_cache = outputs.get(self.cache_argument_name)
        cache_layers = getattr(getattr(kv_cache, "self_attention_cache", kv_cache), "layers", ())
        # A recurrent state cannot be rolled back.
        self.supports_cache_rollback = bool(cache_layers) and all(
            hasattr(cache_layer, "keys") for cache_layer in cache_layers
        )
        lm_head = self._unwrapped_model.get_output_embeddings()
        if (
            not self.supports_cache_rollback
            or type(lm_head) is not torch.nn.Linear
            or self.decoder is self._unwrapped_model
            # An offloaded layer has its weights only during its own forward call.
            or lm_head.weight.is_meta
        ):
            return
        hidden_states = self.decoder(input_ids=input_ids, **cross_attention_inputs)[0][0]
        if hidden_states.shape[-1] != lm_head.in_features:
            return
        model_logits = outputs.logits[0].float().cpu()
        # Evenly spaced ranks include the extremes, where logit soft-capping would show.
        sampled_logit_ranks = torch.linspace(0, model_logits.shape[1] - 1, 256).long()
        sampled_token_ids = model_logits[-1].argsort()[sampled_logit_ranks]
        model_logits = model_logits[:, sampled_token_ids]
        weight, bias = self._select_lm_head_rows(lm_head, sampled_token_ids)
        lm_head_logits = torch.addmm(bias, hidden_states.to(weight), weight.T).cpu()
        # A least-squares fit, as T5 scales its hidden states before the head.
        logit_scale = (lm_head_logits * model_logits).sum() / (
            lm_head_logits * lm_head_logits
        ).sum()
        tolerance = max(1e-4, 4 * torch.finfo(hidden_states.dtype).eps) * model_logits.abs().max()
        if (
            logit_scale > 0
            and (lm_head_logits * logit_scale - model_logits).abs().max() <= tolerance
        ):
            self.linear_lm_head, self.logit_scale = lm_head, float(logit_scale)

    def apply_lm_head(
        self,
        lm_head: torch.nn.Linear,
        hidden_states: torch.Tensor,
        own_token_ids: torch.Tensor,
        shared_token_ids: torch.Tensor,
    ) -> torch.Tensor:
        """Compute only the logits of a `LogitQuery`, in float32 for precise span scores."""
        own_weight, own_bias = self._select_lm_head_rows(lm_head, own_token_ids)
        shared_weight, shared_bias = self._select_lm_head_rows(lm_head, shared_token_ids)
        hidden_states = hidden_states.to(own_weight)
        own_logits = own_weight.mul_(hidden_states).sum(1).add_(own_bias)
        shared_logits = torch.addmm(shared_bias, hidden_states, shared_weight.T)
        return torch.cat([own_logits[:, None], shared_logits], 1).mul_(self.logit_scale)

    def _select_lm_head_rows(
        self, lm_head: torch.nn.Linear, token_ids: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Not cached, as the user may cast or move the model between calls.
        token_ids = token_ids.to(lm_head.weight.device)
        weight = lm_head.weight.index_select(0, token_ids).float()
        bias = weight.new_zeros(()) if lm_head.bias is None else lm_head.bias[token_ids].float()
        if hasattr(self._unwrapped_model, "final_logits_bias"):
            bias = bias + self._unwrapped_model.final_logits_bias.to(weight)[0, token_ids]
        return weight, bias

    def copy_logits_to_host(self, logits: torch.Tensor) -> np.ndarray:
        """The only point of a decoding step at which the host waits for the model."""
        host_logits = logits.cpu()
        reject_nan_or_positive_inf_logits(host_logits, self.model.dtype)
        return host_logits.numpy().clip(min=MIN_LOGIT)


class TorchSession:
    """A `DecoderSession` with a left-padded KV cache: all rows end at its last position."""

    def __init__(
        self, backend: TorchBackend, row_count: int, encoder_inputs: dict[str, torch.Tensor] | None
    ) -> None:
        self._backend, self._device = backend, get_input_device(backend.model)
        self._cached_lengths = np.zeros(row_count, np.int64)
        self._max_cached_length = 0
        self._self_attention_cache = self._model_cache = DynamicCache()
        self._encoder_states_and_mask: tuple[torch.Tensor, torch.Tensor] | None = None
        if encoder_inputs is not None:
            encoder_outputs = backend.model.get_encoder()(**encoder_inputs)
            self._encoder_output_class, encoder_states = type(encoder_outputs), encoder_outputs[0]
            self._encoder_states_and_mask = (encoder_states, encoder_inputs["attention_mask"])
            self._model_cache = EncoderDecoderCache(self._self_attention_cache, DynamicCache())

    def fork(self, row_count: int) -> "TorchSession":
        forked_session = TorchSession(self._backend, row_count, None)
        forked_session._cached_lengths = self._cached_lengths.repeat(row_count)
        forked_session._max_cached_length = self._max_cached_length
        for layer_index, cache_layer in enumerate(self._self_attention_cache.layers):
            keys = cache_layer.keys.expand(row_count, -1, -1, -1)
            values = cache_layer.values.expand(row_count, -1, -1, -1)
            forked_session._self_attention_cache.update(keys, values, layer_index)
        return forked_session

    def run_forward_pass(self, input_ids: Sequence[Sequence[int]], query: LogitQuery) -> np.ndarray:
        backend = self._backend
        padded_ids, is_token = pad_id_rows(input_ids)
        self._last_input_length = input_length = padded_ids.shape[1]
        cached_lengths = self._cached_lengths[:, None]
        key_positions = np.arange(self._max_cached_length + input_length)
        *model_inputs, flat_indices, own_token_ids, shared_token_ids = copy_to_device(
            self._device,
            padded_ids,
            key_positions >= self._max_cached_length - cached_lengths,
            # Padding repeats the row's last position, so as not to exceed the model's limit.
            cached_lengths + is_token.cumsum(1) - 1,
            query.row_indices * input_length + query.positions,
            query.own_token_ids,
            query.shared_token_ids,
        )
        outputs = self._run_decoder(*model_inputs).flatten(0, 1)
        flat_indices = flat_indices.to(outputs.device)
        if backend.linear_lm_head:
            hidden_states = outputs.index_select(0, flat_indices)
            logits = backend.apply_lm_head(
                backend.linear_lm_head, hidden_states, own_token_ids, shared_token_ids
            )
        else:
            token_ids = torch.column_stack(
                [own_token_ids, shared_token_ids.expand(len(own_token_ids), -1)]
            )
            logits = outputs[flat_indices[:, None], token_ids.to(outputs.device)].float()
        return backend.copy_logits_to_host(logits)

    def _run_decoder(
        self, padded_ids: torch.Tensor, attention_mask: torch.Tensor, position_ids: torch.Tensor
    ) -> torch.Tensor:
        """Return hidden states if the LM head can be applied separately, otherwise all logits."""
        backend = self._backend
        forward_kwargs: dict[Any, Any] = {
            backend.cache_argument_name: self._model_cache,
            "use_cache": True,
        }
        if backend.accepts_position_ids:
            forward_kwargs["position_ids"] = position_ids
        if getattr(backend.model.config, "output_router_logits", False):
            # The auxiliary loss fails on a mask that also covers the cached tokens.
            forward_kwargs["output_router_logits"] = False
        if self._encoder_states_and_mask is None:
            forward_kwargs.update(input_ids=padded_ids, attention_mask=attention_mask)
        else:
            encoder_states, encoder_mask = self._encoder_states_and_mask
            if backend.linear_lm_head:
                forward_kwargs.update(input_ids=padded_ids, attention_mask=attention_mask)
                forward_kwargs["encoder_hidden_states"] = encoder_states
                forward_kwargs["encoder_attention_mask"] = encoder_mask
            else:
                forward_kwargs.update(
                    decoder_input_ids=padded_ids, decoder_attention_mask=attention_mask
                )
                forward_kwargs["encoder_outputs"] = self._encoder_output_class(
                    last_hidden_state=encoder_states
                )
                forward_kwargs["attention_mask"] = encoder_mask
        if backend.linear_lm_head:
            return backend.decoder(**forward_kwargs)[0]
        return backend.model(**forward_kwargs).logits

    def truncate_cache(
        self, kept_row_indices: list[int], accepted_token_counts: list[int]
    ) -> list[int]:
        if not self._backend.supports_ragged_cache:
            accepted_token_counts = [min(accepted_token_counts)] * len(accepted_token_counts)
        drops_rows = len(kept_row_indices) < len(self._cached_lengths)
        untruncated_length = self._max_cached_length + self._last_input_length
        end_positions = self._max_cached_length + np.array(accepted_token_counts)
        self._cached_lengths = self._cached_lengths[kept_row_indices] + accepted_token_counts
        self._max_cached_length = cache_length = int(self._cached_lengths.max())
        if not drops_rows and not np.ptp(end_positions):
            kept_positions = slice(end_positions[0] - cache_length, end_positions[0])
            for cache_layer in self._self_attention_cache.layers:
                cache_layer.keys = cache_layer.keys[:, :, kept_positions]
                cache_layer.values = cache_layer.values[:, :, kept_positions]
            return accepted_token_counts
        kept_rows, source_positions = copy_to_device(
            self._device,
            np.array(kept_row_indices),
            (end_positions[:, None] + np.arange(-cache_length, 0)).clip(min=0),
        )
        self._right_align_cache(kept_rows, source_positions, untruncated_length)
        if drops_rows and self._encoder_states_and_mask is not None:

            def select_rows(tensor: torch.Tensor) -> torch.Tensor:
                return tensor.index_select(0, kept_rows.to(tensor.device))

            for cache_layer in self._model_cache.cross_attention_cache.layers:
                cache_layer.keys = select_rows(cache_layer.keys)
                cache_layer.values = select_rows(cache_layer.values)
            encoder_states, encoder_mask = self._encoder_states_and_mask
            self._encoder_states_and_mask = (select_rows(encoder_states), select_rows(encoder_mask))
        return accepted_token_counts

    def _right_align_cache(
        self, kept_rows: torch.Tensor, source_positions: torch.Tensor, untruncated_length: int
    ) -> None:
        """Masking rejected tokens is not enough: T5's position bias would count the gap."""

        @cache
        def compute_flat_indices(head_count: int, device: torch.device) -> torch.Tensor:
            head_indices = torch.arange(head_count, device=kept_rows.device)
            row_offsets = (kept_rows[:, None] * head_count + head_indices) * untruncated_length
            return (row_offsets[:, :, None] + source_positions[:, None]).flatten().to(device)

        def gather_positions(keys_or_values: torch.Tensor) -> torch.Tensor:
            _, head_count, _, head_dim = keys_or_values.shape
            flat_indices = compute_flat_indices(head_count, keys_or_values.device)
            kept_states = keys_or_values.reshape(-1, head_dim).index_select(0, flat_indices)
            return kept_states.view(len(kept_rows), head_count, self._max_cached_length, head_dim)

        for cache_layer in self._self_attention_cache.layers:
            cache_layer.keys = gather_positions(cache_layer.keys)
            cache_layer.values = gather_positions(cache_layer.values)


def copy_to_device(device: torch.device, *arrays: np.ndarray) -> list[torch.Tensor]:
    """Copy integer or boolean arrays as int64 in one transfer, as each transfer synchronizes."""
    flat_values = np.concatenate([array.ravel() for array in arrays], dtype=np.int64)
    flat_tensors = torch.from_numpy(flat_values).to(device).split([array.size for array in arrays])
    return [tensor.view(array.shape) for tensor, array in zip(flat_tensors, arrays, strict=True)]
