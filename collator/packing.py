"""Rearranges a right-padded batch into packed rows, with their position ids and attention mask."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

IGNORE_INDEX = -100
_LABEL_FIELD_NAMES = ("labels", "loss_weight_mask")
# The source row index of a packed token that is padding, or part of the prefix shared by all rows.
_PADDING_SENTINEL_ROW_INDEX = -1
_PREFIX_SENTINEL_ROW_INDEX = -2
_ROW_CAPACITY_CANDIDATE_COUNT = 48
# In a row of this many times the hidden size, attention costs as much as the linear layers.
_BREAK_EVEN_LENGTH_PER_HIDDEN_SIZE = 4


@dataclass(frozen=True)
class RowPacker:
    """Packs padded batches for one model. `verification.build_verified_packer` creates it.

    Rows keep their order. With an attention mask, a language model's packed row holds the shared
    prefix, the rest of each prompt, padding, and then each target. `logits_to_keep` applies to all
    packed rows alike, so their targets must occupy the same columns.
    """

    is_language_model: bool
    has_causal_attention: bool
    supports_logits_to_keep: bool
    uses_flash_attention: bool
    hidden_size: int
    max_input_row_length: int
    """A batch that is padded to a greater length cannot be packed."""
    max_packed_length: int
    position_padding_index: int | None
    """RoBERTa's position ids start after this index, and skip the token that has it as its id."""

    def can_pack(self, batch: Mapping[str, np.ndarray]) -> bool:
        """Return whether packing `batch` preserves its loss."""
        is_non_padding = batch["attention_mask"] != 0
        return bool(
            is_non_padding.shape[1] <= self.max_input_row_length
            and "position_ids" not in batch
            # In some language models, these mark the tokens that have bidirectional attention.
            and not (self.is_language_model and np.any(batch.get("token_type_ids", 0)))
            and is_non_padding.any(axis=1).all()
            and (is_non_padding[:, :-1] >= is_non_padding[:, 1:]).all()
            and (batch["labels"][~is_non_padding] == IGNORE_INDEX).all()
        )

    def pack_rows(
        self,
        batch: Mapping[str, np.ndarray],
        pad_value_by_field: Mapping[str, float],
        mask_dtype: torch.dtype = torch.bool,
        length_multiple: int = 1,
    ) -> dict[str, Any]:
        """Return the model's arguments for the per-token fields that `pad_value_by_field` names."""
        padded_fields = {field_name: batch[field_name].copy() for field_name in pad_value_by_field}
        row_lengths = np.count_nonzero(batch["attention_mask"], axis=1)
        # A language model's target starts at the token whose logits predict the first label.
        is_target_token = np.zeros(padded_fields["labels"].shape, dtype=bool)
        shared_prefix_length = 0
        if self.is_language_model:
            # The loss ignores a row's first label, which the previous row must not predict.
            for field_name in padded_fields.keys() & _LABEL_FIELD_NAMES:
                padded_fields[field_name][:, 0] = pad_value_by_field[field_name]
            is_target_token[:, :-1] = padded_fields["labels"][:, 1:] != IGNORE_INDEX
            is_target_token = np.logical_or.accumulate(is_target_token, axis=1)
            if not self.uses_flash_attention:
                is_same_in_all_rows = np.all(
                    [field_array == field_array[0] for field_array in padded_fields.values()],
                    axis=(0, 1),
                )
                is_same_in_all_rows &= ~is_target_token.any(axis=0)
                shared_prefix_length = min(
                    int(is_same_in_all_rows.cumprod().sum()), row_lengths.min() - 1
                )
        source_row_indices, source_columns = self._compute_token_source_indices(
            row_lengths, shared_prefix_length, is_target_token, length_multiple
        )

        def gather_tokens(field_array: np.ndarray, pad_value: float) -> torch.Tensor:
            packed_values = field_array[source_row_indices.clip(min=0), source_columns]
            packed_values[source_row_indices == _PADDING_SENTINEL_ROW_INDEX] = pad_value
            return torch.from_numpy(packed_values)

        packed_fields: dict[str, Any] = {
            field_name: gather_tokens(field_array, pad_value_by_field[field_name])
            for field_name, field_array in padded_fields.items()
        }
        packed_fields["position_ids"] = gather_tokens(
            self._build_position_ids(batch["input_ids"]), 0
        )
        if self.uses_flash_attention:
            packed_fields |= _build_flash_attention_arguments(source_row_indices)
        else:
            packed_fields["attention_mask"] = self._build_attention_mask(
                source_row_indices, mask_dtype
            )
        if self.is_language_model:
            packed_fields["use_cache"] = False
        if self.supports_logits_to_keep:
            packed_fields |= self._select_target_columns(
                packed_fields, gather_tokens(is_target_token, False)
            )
        return packed_fields

    def _compute_token_source_indices(
        self,
        row_lengths: np.ndarray,
        shared_prefix_length: int,
        is_target_token: np.ndarray,
        length_multiple: int,
    ) -> np.ndarray:
        """Return each packed token's row index and column in the padded batch."""
        suffix_lengths = row_lengths - shared_prefix_length
        row_groups, packed_length = self._find_cheapest_row_grouping(
            suffix_lengths.tolist(), shared_prefix_length, length_multiple
        )
        source_indices = np.zeros((2, len(row_groups), packed_length), dtype=np.int64)
        for group_index, row_group in enumerate(row_groups):
            source_row_indices, source_columns = source_indices[:, group_index]
            token_count = shared_prefix_length + suffix_lengths[row_group].sum()
            source_row_indices[:shared_prefix_length] = _PREFIX_SENTINEL_ROW_INDEX
            source_row_indices[shared_prefix_length:token_count] = np.repeat(
                row_group, suffix_lengths[row_group]
            )
            source_row_indices[token_count:] = _PADDING_SENTINEL_ROW_INDEX
            source_columns[:token_count] = np.concatenate(
                [
                    np.arange(shared_prefix_length),
                    *(
                        np.arange(shared_prefix_length, row_length)
                        for row_length in row_lengths[row_group]
                    ),
                ]
            )
            if self.supports_logits_to_keep and not self.uses_flash_attention:
                is_packed_target = (source_row_indices >= 0) & is_target_token[
                    source_row_indices.clip(min=0), source_columns
                ]
                source_indices[:, group_index] = source_indices[
                    :, group_index, is_packed_target.argsort(kind="stable")
                ]
        return source_indices

    def _find_cheapest_row_grouping(
        self, suffix_lengths: list[int], shared_prefix_length: int, length_multiple: int
    ) -> tuple[list[list[int]], int]:
        """Return the cheapest grouping of consecutive rows, and its packed length.

        Longer packed rows repeat the prefix less often, but masked attention is quadratic in them.
        """
        max_token_capacity = (
            self.max_packed_length // length_multiple * length_multiple - shared_prefix_length
        )
        token_capacities = np.geomspace(
            min(sum(suffix_lengths), max_token_capacity),
            max(suffix_lengths),
            _ROW_CAPACITY_CANDIDATE_COUNT,
        )
        candidate_groupings = []
        for token_capacity in dict.fromkeys(token_capacities.round().tolist()):
            row_groups: list[list[int]] = [[]]
            group_token_counts = [0]
            for row_index, suffix_length in enumerate(suffix_lengths):
                if group_token_counts[-1] + suffix_length > token_capacity:
                    row_groups.append([])
                    group_token_counts.append(0)
                row_groups[-1].append(row_index)
                group_token_counts[-1] += suffix_length
            packed_length = shared_prefix_length + max(group_token_counts)
            candidate_groupings.append(
                (row_groups, packed_length + -packed_length % length_multiple)
            )
        return min(
            candidate_groupings,
            key=lambda grouping: len(grouping[0]) * self._estimate_row_compute_cost(grouping[1]),
        )

    def _estimate_row_compute_cost(self, packed_length: int) -> float:
        if self.uses_flash_attention:
            return packed_length
        return packed_length + packed_length**2 / (
            _BREAK_EVEN_LENGTH_PER_HIDDEN_SIZE * self.hidden_size
        )

    def _build_position_ids(self, input_ids: np.ndarray) -> np.ndarray:
        if self.position_padding_index is None:
            return np.indices(input_ids.shape, dtype=np.int64)[1]
        is_non_padding = input_ids != self.position_padding_index
        return is_non_padding.cumsum(axis=1) * is_non_padding + self.position_padding_index

    def _build_attention_mask(
        self, source_row_indices: np.ndarray, mask_dtype: torch.dtype
    ) -> torch.Tensor:
        """Return a 4D mask: boolean for sdpa, or additive for eager attention."""
        query_source_rows, key_source_rows = (
            source_row_indices[:, None, :, None],
            source_row_indices[:, None, None, :],
        )
        can_attend = torch.from_numpy(
            (query_source_rows == key_source_rows) | (key_source_rows == _PREFIX_SENTINEL_ROW_INDEX)
        )
        if self.has_causal_attention:
            can_attend.tril_()
        if mask_dtype == torch.bool:
            return can_attend
        additive_mask = torch.full(can_attend.shape, torch.finfo(mask_dtype).min, dtype=mask_dtype)
        return additive_mask.masked_fill_(can_attend, 0)

    def _select_target_columns(
        self, packed_fields: Mapping[str, torch.Tensor], is_target_token: torch.Tensor
    ) -> dict[str, Any]:
        """Return `logits_to_keep`, and the label fields at those columns.

        Labels stay aligned with logits, so every loss that shifts them by one column still applies.
        """
        is_kept_column = is_target_token.any(dim=0)
        # A batch without labels keeps one column, as `logits_to_keep=0` would keep all.
        is_kept_column[-1] = True
        return {
            "logits_to_keep": is_kept_column.nonzero()[:, 0]
            if self.uses_flash_attention
            else int(is_kept_column.sum()),
            **{
                field_name: packed_fields[field_name][:, is_kept_column]
                for field_name in _LABEL_FIELD_NAMES
                if field_name in packed_fields
            },
        }


def _build_flash_attention_arguments(source_row_indices: np.ndarray) -> dict[str, Any]:
    """Return the sequence boundaries in the flattened batch, where padding is a sequence too."""
    is_sequence_start = np.diff(source_row_indices, axis=1, prepend=_PREFIX_SENTINEL_ROW_INDEX) != 0
    sequence_boundaries = torch.from_numpy(
        np.append(np.flatnonzero(is_sequence_start), source_row_indices.size)
    ).int()
    max_sequence_length = int(sequence_boundaries.diff().max())
    return {
        "cu_seq_lens_q": sequence_boundaries,
        "cu_seq_lens_k": sequence_boundaries,
        "max_length_q": max_sequence_length,
        "max_length_k": max_sequence_length,
    }
