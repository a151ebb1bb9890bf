"""Training batches: their order, their distribution over processes, and their micro-batches."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np
import torch

from collator.verification import (
    build_verified_packer,
    get_attention_mask_dtype,
    get_attention_settings,
)

from ..tokenization.batch_fields import IGNORE_INDEX
from .block_attention import BlockAttentionMask

Batch = Mapping[str, torch.Tensor]
_SOURCE_FIELDS = {"input_ids", "attention_mask", "token_type_ids"}
_TARGET_FIELDS = {"labels", "decoder_input_ids"}
# A micro-batch reads all weights and gradients once, whatever its size. On a CPU that takes as
# long as about 250 tokens do, which is this fraction of the token budget.
_MICRO_BATCH_OVERHEAD_FRACTION = 1 / 8
_MAX_PACKED_LENGTH = 2048


def get_default_micro_batch_tokens(device: torch.device) -> int:
    """A few hundred tokens saturate a CPU, and a GPU needs many more."""
    return 2048 if device.type == "cpu" else 16384


def count_non_ignored_labels(batch: Batch) -> torch.Tensor:
    return (batch["labels"] != IGNORE_INDEX).sum()


def ignore_first_labels(batch: Batch) -> Batch:
    """A loss that shifts the labels never reads a row's first one, so no count may include it."""
    if "labels" not in batch:
        return batch
    labels = batch["labels"].clone()
    labels[..., :1] = IGNORE_INDEX
    return {**batch, "labels": labels}


def split_into_micro_batches(
    batch: Batch, max_micro_batch_tokens: int, is_encoder_decoder: bool
) -> list[Batch]:
    """Partition the rows into groups that fit the token limit with padding, or of one row."""
    if not _is_splittable_batch(batch):
        return [batch]
    source_lengths = _get_unpadded_lengths(batch["attention_mask"] != 0)
    target_lengths = _get_unpadded_lengths(batch["labels"] != IGNORE_INDEX)
    # The mean loss of a micro-batch without labels is undefined.
    if not target_lengths.all():
        return [batch]
    row_lengths = source_lengths + target_lengths * is_encoder_decoder
    sorted_lengths, sorted_row_indices = row_lengths.sort(descending=True, stable=True)
    micro_batch_row_counts = _compute_micro_batch_sizes(
        sorted_lengths.tolist(), max_micro_batch_tokens
    )
    if len(micro_batch_row_counts) == 1:
        return [batch]

    def slice_field(field_name: str, row_indices: torch.Tensor) -> torch.Tensor:
        is_target_field = is_encoder_decoder and field_name in _TARGET_FIELDS
        unpadded_lengths = target_lengths if is_target_field else source_lengths
        return batch[field_name][row_indices, : int(unpadded_lengths[row_indices].max())]

    return [
        {field_name: slice_field(field_name, row_indices) for field_name in batch}
        for row_indices in sorted_row_indices.split(micro_batch_row_counts)
    ]


class BatchPacker:
    """Packs padded batches for one model, in the training step.

    The data loader's batches stay padded, so that accelerate can split them by row.
    """

    def __init__(self, model: Any, pad_token_id: int) -> None:
        """Raises any exception if packing would change the output of `model`."""
        self._model, self._pad_token_id = model, pad_token_id
        self._verified_attention_settings = get_attention_settings(model)
        self._row_packer = build_verified_packer(model, _MAX_PACKED_LENGTH)
        self._uses_block_attention = self._supports_block_attention()

    def _supports_block_attention(self) -> bool:
        """Whether the model is on a CPU, and trains by passing its mask to sdpa without dropout."""
        if self._verified_attention_settings.attn_implementation != "sdpa" or not all(
            parameter.is_cpu for parameter in self._model.parameters()
        ):
            return False
        ones = np.ones((1, 2), dtype=np.int64)
        model_inputs = self._row_packer.pack_rows(
            dict.fromkeys(("input_ids", "attention_mask", "labels"), ones),
            {"input_ids": self._pad_token_id, "labels": IGNORE_INDEX},
        )
        del model_inputs["labels"]
        mask = BlockAttentionMask.from_dense(model_inputs.pop("attention_mask"))
        with torch.no_grad(), torch.random.fork_rng([]), ExitStack() as training_mode:
            for module in self._model.modules():
                training_mode.enter_context(patch.object(module, "training", True))
            self._model(**model_inputs, attention_mask=mask)
        return mask.is_used_by_sdpa

    def is_verified_for(self, model: Any) -> bool:
        return (
            model is self._model
            and get_attention_settings(model) == self._verified_attention_settings
        )

    def pack_micro_batches(self, batch: Batch, max_micro_batch_tokens: int | None) -> list[Batch]:
        """Micro-batches of at most `max_micro_batch_tokens` packed tokens, or of one row."""
        packed_batch = self._pack_batch(batch)
        if max_micro_batch_tokens is None:
            return [packed_batch or batch]
        if packed_batch is None:
            # One row that exceeds the attention window need not keep the others padded.
            micro_batches = split_into_micro_batches(batch, max_micro_batch_tokens, False)
            return [self._pack_batch(micro_batch) or micro_batch for micro_batch in micro_batches]
        row_has_labels = (batch["labels"] != IGNORE_INDEX).any(dim=1)
        chunk_count = min(
            math.ceil(packed_batch["input_ids"].numel() / max_micro_batch_tokens),
            len(row_has_labels),
        )
        if chunk_count == 1 or not row_has_labels.all():
            return [packed_batch]
        tensors_per_chunk = zip(
            *(field_tensor.tensor_split(chunk_count) for field_tensor in batch.values()),
            strict=True,
        )
        return [
            micro_batch
            for chunk_tensors in tensors_per_chunk
            for micro_batch in self.pack_micro_batches(
                dict(zip(batch, chunk_tensors, strict=True)), max_micro_batch_tokens
            )
        ]

    def _pack_batch(self, batch: Batch) -> Batch | None:
        """`None` for a batch that must stay padded."""
        if (
            not _is_splittable_batch(batch)
            or len({field_tensor.shape for field_tensor in batch.values()}) > 1
        ):
            return None
        array_by_field = {
            field_name: field_tensor.cpu().numpy() for field_name, field_tensor in batch.items()
        }
        if not self._row_packer.can_pack(array_by_field):
            return None
        pad_value_by_field = {
            "input_ids": self._pad_token_id,
            "token_type_ids": 0,
            "labels": IGNORE_INDEX,
        }
        pad_value_by_field = {
            field_name: pad_value
            for field_name, pad_value in pad_value_by_field.items()
            if field_name in array_by_field
        }
        if self._uses_block_attention:
            # Without a quadratic cost, one packed row is the cheapest if the batch fits into it.
            linear_cost_packer = replace(self._row_packer, hidden_size=sys.maxsize)
            packed_batch = linear_cost_packer.pack_rows(array_by_field, pad_value_by_field)
            if len(dense_mask := packed_batch["attention_mask"]) == 1:
                return packed_batch | {"attention_mask": BlockAttentionMask.from_dense(dense_mask)}
        return self._row_packer.pack_rows(
            array_by_field, pad_value_by_field, get_attention_mask_dtype(self._model)
        )


def _is_splittable_batch(batch: Batch) -> bool:
    """Whether `batch` has labels, a 2D mask, and no field that a custom collator added."""
    return {"attention_mask", "labels"} <= set(batch) <= _SOURCE_FIELDS | _TARGET_FIELDS and batch[
        "attention_mask"
    ].ndim == 2


def _get_unpadded_lengths(mask: torch.Tensor) -> torch.Tensor:
    """The index after the last true value in each row of `mask`."""
    return (mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1)


def _compute_micro_batch_sizes(
    descending_lengths: Sequence[int], max_micro_batch_tokens: int
) -> list[int]:
    """Start a micro-batch when one is full, or when that saves more padding than it costs."""
    micro_batch_row_counts, padded_length = [0], descending_lengths[0]
    for row_index, row_length in enumerate(descending_lengths):
        saved_padding_tokens = (padded_length - row_length) * (len(descending_lengths) - row_index)
        is_micro_batch_full = (
            micro_batch_row_counts[-1] + 1
        ) * padded_length > max_micro_batch_tokens
        if row_index and (
            is_micro_batch_full
            or saved_padding_tokens > max_micro_batch_tokens * _MICRO_BATCH_OVERHEAD_FRACTION
        ):
            micro_batch_row_counts.append(0)
            padded_length = row_length
        micro_batch_row_counts[-1] += 1
    return micro_batch_row_counts


_MAX_BATCHES_PER_SORT_BUFFER = 50


def sort_indices_by_descending_length(
    dataset: datasets.Dataset, row_indices: Sequence[int]
) -> list[int]:
    """Sort by token count. Byte counts are cheaper, but leave a quarter of each batch padding."""
    token_counts: list[int] = []
    for chunk_start in range(0, len(row_indices), 1000):
        rows = dataset[row_indices[chunk_start : chunk_start + 1000]]
        lengths_per_column = [
            map(len, rows[column_name])
            for column_name in ("input_ids", "labels")
            if column_name in rows
        ]
        token_counts += map(sum, zip(*lengths_per_column, strict=True))
    count_index_pairs = zip(token_counts, row_indices, strict=True)
    return [row_index for _, row_index in sorted(count_index_pairs, key=lambda pair: -pair[0])]


class LengthGroupedSampler(torch.utils.data.Sampler[int]):
    """Random batches of rows of similar length, in an order set by the seed and the epoch alone.

    Rows are tokenized lazily, one sort buffer at a time. The sampler of transformers tokenizes all
    rows first, and uses the global generator, which dropout desynchronizes between processes.
    """

    def __init__(self, dataset: datasets.Dataset, batch_size: int, seed: int) -> None:
        self._dataset, self._batch_size, self._seed, self._epoch = dataset, batch_size, seed, 0

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[int]:
        random_generator = torch.Generator().manual_seed(self._seed + self._epoch)
        self._epoch += 1
        batch_size = self._batch_size
        # A single buffer would give the same batches in every epoch.
        sort_buffer_row_count = batch_size * min(
            _MAX_BATCHES_PER_SORT_BUFFER, 1 + len(self) // (2 * batch_size)
        )
        for buffer_row_indices in torch.randperm(len(self), generator=random_generator).split(
            sort_buffer_row_count
        ):
            sorted_row_indices = sort_indices_by_descending_length(
                self._dataset, buffer_row_indices.tolist()
            )
            full_batch_count = len(sorted_row_indices) // batch_size
            # The longest batch comes first, so that an out-of-memory error occurs early.
            shuffled_batch_indices = (
                torch.randperm(max(full_batch_count - 1, 0), generator=random_generator) + 1
            )
            for batch_index in [0, *shuffled_batch_indices.tolist()][:full_batch_count]:
                yield from sorted_row_indices[
                    batch_index * batch_size : (batch_index + 1) * batch_size
                ]
            yield from sorted_row_indices[full_batch_count * batch_size :]

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch


class UnshardedIterableDataset(torch.utils.data.IterableDataset):
    """Hides a stream's shards, so that accelerate assigns batches to processes round-robin.

    It would otherwise assign whole files, and the other processes would block once the one with
    the fewest rows has finished.
    """

    def __init__(self, stream: datasets.IterableDataset) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[Any]:
        return iter(self._stream)

    def set_epoch(self, epoch: int) -> None:
        self._stream.set_epoch(epoch)
