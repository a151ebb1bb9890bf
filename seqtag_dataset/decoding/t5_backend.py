"""A padding-free T5 implementation for bfloat16 and int8 inference on a CPU.

The tokens of all rows are concatenated, so linear layers compute nothing for padding. Each row has
its own length in the KV cache, so a rejected draft token is simply overwritten.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from ..models.dtypes import has_native_bf16
from ..models.quantization import (
    KERNEL_ROW_COUNT_MULTIPLE,
    Int8Linear,
    apply_rms_norm,
    fuse_gated_projection,
    fuse_linear_layers,
)
from .backend import LogitQuery
from .torch_backend import TorchBackend


class _UnpaddedBatch:
    """Concatenated rows, with the indices to and from the padded layout that attention needs.

    A slot is a row's index in the KV cache and in the padded layout.
    """

    def __init__(
        self, input_ids: Sequence[Sequence[int]], cache_slot_by_row: Sequence[int]
    ) -> None:
        flat_token_ids = [*chain.from_iterable(input_ids)]
        row_lengths = torch.tensor([len(row_token_ids) for row_token_ids in input_ids])
        self.token_count, self.max_row_length = len(flat_token_ids), max(map(len, input_ids))
        padding_token_count = -self.token_count % KERNEL_ROW_COUNT_MULTIPLE
        self.input_ids = torch.tensor(flat_token_ids + [0] * padding_token_count)
        self.row_start_indices = row_lengths.cumsum(0) - row_lengths
        self.cache_slot_by_token = torch.tensor(cache_slot_by_row).repeat_interleave(row_lengths)
        flat_indices = torch.arange(self.token_count)
        self.token_positions_in_row = flat_indices - self.row_start_indices.repeat_interleave(
            row_lengths
        )
        padded_indices = (
            self.cache_slot_by_token * self.max_row_length + self.token_positions_in_row
        )
        self._padded_index_by_flat_index = pad(padded_indices, (0, padding_token_count))
        self._flat_index_by_padded_index = torch.zeros(
            len(input_ids) * self.max_row_length, dtype=torch.long
        )
        self._flat_index_by_padded_index[padded_indices] = flat_indices

    def get_flat_indices(self, query: LogitQuery) -> torch.Tensor:
        """Return the indices of the query's tokens, padded to a row count that kernels take."""
        flat_indices = self.row_start_indices.numpy()[query.row_indices] + query.positions
        padding_count = -len(flat_indices) % KERNEL_ROW_COUNT_MULTIPLE
        return pad(torch.from_numpy(flat_indices), (0, padding_count))

    def pad_and_split_heads(
        self, flat_states: torch.Tensor, head_dim: int, dtype: torch.dtype
    ) -> torch.Tensor:
        """Reshape (tokens, heads * head_dim) to (slots, heads, max_length, head_dim)."""
        padded_states = flat_states.index_select(0, self._flat_index_by_padded_index).to(dtype)
        head_count = flat_states.shape[1] // head_dim
        return padded_states.view(-1, self.max_row_length, head_count, head_dim).transpose(1, 2)

    def compute_attention(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        attention_bias: torch.Tensor,
    ) -> torch.Tensor:
        padded_queries = self.pad_and_split_heads(queries, keys.shape[-1], keys.dtype)
        if keys.dtype == torch.float32:
            outputs = scaled_dot_product_attention(
                padded_queries, keys, values, attention_bias, scale=1.0
            )
        else:
            # At these lengths, plain bfloat16 matrix products are faster than the fused kernel.
            scores = (padded_queries @ keys.transpose(2, 3)).add_(attention_bias)
            outputs = scores.softmax(-1) @ values
        padded_outputs = outputs.transpose(1, 2).reshape(-1, queries.shape[1])
        return padded_outputs.index_select(0, self._padded_index_by_flat_index)


class _FusedT5Block:
    """A T5 block whose projections of one input are fused with each other and with their norm."""

    def __init__(self, block: Any) -> None:
        self_attention_layer, *cross_attention_layers, feed_forward_layer = block.layer
        attention = self_attention_layer.SelfAttention
        self.qkv_projection = fuse_linear_layers(
            attention.q, attention.k, attention.v, rms_norm=self_attention_layer.layer_norm
        )
        self.output_projection = fuse_linear_layers(attention.o)
        for sublayer in cross_attention_layers:
            cross_attention = sublayer.EncDecAttention
            self.cross_query_projection = fuse_linear_layers(
                cross_attention.q, rms_norm=sublayer.layer_norm
            )
            self.cross_kv_projection = fuse_linear_layers(cross_attention.k, cross_attention.v)
            self.cross_output_projection = fuse_linear_layers(cross_attention.o)
        mlp = feed_forward_layer.DenseReluDense
        up_projection_layer, *gate_layers = (
            sublayer
            for sublayer_name, sublayer in mlp.named_children()
            if sublayer_name.startswith("wi")
        )
        self._up_projection = fuse_gated_projection(
            feed_forward_layer.layer_norm, up_projection_layer, mlp.act, gate_layers
        )
        self._down_projection = fuse_linear_layers(mlp.wo)

    def apply_feed_forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self._down_projection(self._up_projection(hidden_states))


def _compute_position_bias(t5_stack: Any, sequence_length: int) -> torch.Tensor:
    """Return the relative position bias, of shape (heads, queries, keys)."""
    return (
        t5_stack.block[0].layer[0].SelfAttention.compute_bias(sequence_length, sequence_length)[0]
    )


class T5Backend(TorchBackend):
    """Holds a copy of the weights, prepacked for the CPU's matrix kernels."""

    pads_rows = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.encoder_blocks = [_FusedT5Block(block) for block in model.encoder.block]
        self.decoder_blocks = [_FusedT5Block(block) for block in model.decoder.block]

    @staticmethod
    def supports_model(model: Any) -> bool:
        """float32 is excluded, so that its results equal those of transformers exactly."""
        if model.config.model_type not in ("t5", "mt5") or model.device.type != "cpu":
            return False
        if model.dtype == torch.bfloat16:
            return has_native_bf16("cpu")
        return any(isinstance(layer, Int8Linear) for layer in model.modules())

    def create_session(self, source_ids: Sequence[Sequence[int]] | None) -> Any:
        assert source_ids is not None
        return T5Session(self, source_ids)


class T5Session:
    """A `DecoderSession` without `fork`, which only causal models need."""

    def __init__(self, backend: T5Backend, source_ids: Sequence[Sequence[int]]) -> None:
        self._backend, self._head_dim = backend, backend.model.config.d_kv
        self._cache_slot_by_row = list(range(len(source_ids)))
        self._cached_lengths = torch.zeros(len(source_ids), dtype=torch.long)
        # oneDNN compiles a bfloat16 kernel for each new shape, which only a batch amortizes.
        uses_bfloat16_attention = len(source_ids) > 2 and has_native_bf16("cpu")
        self._attention_dtype = torch.bfloat16 if uses_bfloat16_attention else torch.float32
        batch = _UnpaddedBatch(source_ids, self._cache_slot_by_row)
        source_lengths = torch.tensor([[len(row_token_ids)] for row_token_ids in source_ids])
        is_padding = torch.arange(batch.max_row_length) >= source_lengths
        additive_mask = torch.where(is_padding, -torch.inf, 0.0).to(self._attention_dtype)
        self._additive_source_mask = additive_mask[:, None, None]
        encoder_states = self._run_encoder(batch)
        # Each layer's keys and values, of shape (2, slots, heads, positions, head_dim).
        self._cross_attention_cache = [
            self._split_keys_and_values(batch, block.cross_kv_projection(encoder_states))
            for block in backend.decoder_blocks
        ]
        self._self_attention_cache = [
            layer_cache[..., :0, :] for layer_cache in self._cross_attention_cache
        ]

    def _split_keys_and_values(
        self, batch: _UnpaddedBatch, kv_states: torch.Tensor
    ) -> torch.Tensor:
        padded_states = batch.pad_and_split_heads(kv_states, self._head_dim, self._attention_dtype)
        return torch.stack(padded_states.chunk(2, 1))

    def _run_encoder(self, batch: _UnpaddedBatch) -> torch.Tensor:
        encoder = self._backend.model.encoder
        hidden_states = encoder.embed_tokens(batch.input_ids).float()
        position_bias = _compute_position_bias(encoder, batch.max_row_length).to(
            self._attention_dtype
        )
        attention_bias = position_bias.contiguous() + self._additive_source_mask
        for block in self._backend.encoder_blocks:
            qkv_states = block.qkv_projection(hidden_states)
            inner_dim = qkv_states.shape[1] // 3
            keys, values = self._split_keys_and_values(batch, qkv_states[:, inner_dim:])
            hidden_states += block.output_projection(
                batch.compute_attention(qkv_states[:, :inner_dim], keys, values, attention_bias)
            )
            hidden_states += block.apply_feed_forward(hidden_states)
        return apply_rms_norm(hidden_states, encoder.final_layer_norm)

    def _ensure_cache_capacity(self, min_capacity: int) -> None:
        old_capacity = self._self_attention_cache[0].shape[3]
        if min_capacity <= old_capacity:
            return
        # A target is as long as its source plus a few tags, so one allocation usually suffices.
        new_capacity = (
            max(min_capacity, self._additive_source_mask.shape[-1]) + 8 + old_capacity // 4
        )
        self._self_attention_cache = [
            pad(layer_cache, (0, 0, 0, new_capacity - old_capacity))
            for layer_cache in self._self_attention_cache
        ]
        future_position_mask = torch.ones(new_capacity, new_capacity, dtype=torch.bool).triu(1)
        position_bias = _compute_position_bias(self._backend.decoder, new_capacity)
        self._causal_position_bias = position_bias.to(self._attention_dtype).masked_fill(
            future_position_mask, -torch.inf
        )

    def run_forward_pass(self, input_ids: Sequence[Sequence[int]], query: LogitQuery) -> np.ndarray:
        backend = self._backend
        batch = _UnpaddedBatch(input_ids, self._cache_slot_by_row)
        cache_positions = (
            self._cached_lengths[batch.cache_slot_by_token] + batch.token_positions_in_row
        )
        key_length = int(cache_positions.max()) + 1
        self._ensure_cache_capacity(key_length)
        query_positions = self._cached_lengths[:, None] + torch.arange(batch.max_row_length)
        query_positions = query_positions.clamp(max=key_length - 1)
        attention_bias = (
            self._causal_position_bias[:, query_positions, :key_length].transpose(0, 1).contiguous()
        )
        hidden_states = backend.decoder.embed_tokens(batch.input_ids).float()
        for block, self_attention_cache, cross_attention_cache in zip(
            backend.decoder_blocks,
            self._self_attention_cache,
            self._cross_attention_cache,
            strict=True,
        ):
            qkv_states = block.qkv_projection(hidden_states)
            inner_dim = qkv_states.shape[1] // 3
            new_kv_states = qkv_states[: batch.token_count, inner_dim:].to(self._attention_dtype)
            self_attention_cache[:, batch.cache_slot_by_token, :, cache_positions] = (
                new_kv_states.view(batch.token_count, 2, -1, self._head_dim)
            )
            keys, values = self_attention_cache[..., :key_length, :]
            hidden_states += block.output_projection(
                batch.compute_attention(qkv_states[:, :inner_dim], keys, values, attention_bias)
            )
            cross_queries = block.cross_query_projection(hidden_states)
            keys, values = cross_attention_cache
            hidden_states += block.cross_output_projection(
                batch.compute_attention(cross_queries, keys, values, self._additive_source_mask)
            )
            if block is backend.decoder_blocks[-1]:
                # No key or value depends on the last layer's output.
                hidden_states = hidden_states[batch.get_flat_indices(query)]
            hidden_states += block.apply_feed_forward(hidden_states)
        logits = backend.apply_lm_head(
            backend.model.lm_head,
            apply_rms_norm(hidden_states[: len(query.positions)], backend.decoder.final_layer_norm),
            torch.from_numpy(query.own_token_ids),
            torch.from_numpy(query.shared_token_ids),
        )
        return backend.copy_logits_to_host(logits)

    def truncate_cache(
        self, kept_row_indices: list[int], accepted_token_counts: list[int]
    ) -> list[int]:
        kept_row_count = len(kept_row_indices)
        active_slots = [self._cache_slot_by_row[row_index] for row_index in kept_row_indices]
        self._cached_lengths[active_slots] += torch.tensor(accepted_token_counts)
        # Only the rows beyond the new batch size move, into the slots of finished rows.
        free_slots = sorted(set(range(kept_row_count)) - set(active_slots))
        moved_slots = [slot for slot in active_slots if slot >= kept_row_count]
        new_slot_by_old = dict(zip(moved_slots, free_slots, strict=True))

        def compact_slots(tensor: torch.Tensor) -> torch.Tensor:
            if moved_slots:
                tensor[free_slots] = tensor[moved_slots]
            return tensor[:kept_row_count]

        self._cache_slot_by_row = [new_slot_by_old.get(slot, slot) for slot in active_slots]
        self._cached_lengths = compact_slots(self._cached_lengths)
        self._additive_source_mask = compact_slots(self._additive_source_mask)
        for layer_caches in (self._self_attention_cache, self._cross_attention_cache):
            layer_caches[:] = [
                compact_slots(layer_cache.transpose(0, 1)).transpose(0, 1)
                for layer_cache in layer_caches
            ]
        return accepted_token_counts
