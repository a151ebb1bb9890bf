"""Block-sparse attention for a packed row on a CPU, where sdpa computes masked scores too."""

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import torch
from torch.nn.functional import scaled_dot_product_attention


class BlockAttentionMask(torch.Tensor):
    """A boolean mask of shape `(1, 1, length, length)`, with which sdpa runs once for each block.

    A block is the queries of one or more input rows, with every key that one of them attends to.
    Any other operation returns a plain tensor, so a copied or edited mask gives the same result
    densely. Attention with dropout is always dense, so that recomputation draws the same values.
    """

    is_used_by_sdpa = False
    _original_values: torch.Tensor
    _query_indices: torch.Tensor
    _key_indices: torch.Tensor
    _block_masks: list[torch.Tensor]

    @classmethod
    def from_dense(cls, dense_mask: torch.Tensor) -> "BlockAttentionMask":
        can_attend = dense_mask[0, 0]
        # The grouping affects only the speed. Every later query attends to the shared prefix, and
        # the first other key of a query is the first token of its input row.
        is_shared_key = ~(~can_attend).tril().any(dim=0)
        has_other_key, first_other_keys = (can_attend & ~is_shared_key).max(dim=1)
        _, row_indices, row_lengths = first_other_keys.where(has_other_key, -1).unique(
            return_inverse=True, return_counts=True
        )
        # Each block has a copy of the prefix's keys and values. Joining short rows bounds the
        # copies to about twice the packed length.
        block_length = max(int(is_shared_key.cumprod(dim=0).sum()) // 2, 1)
        block_ids = ((row_lengths.cumsum(dim=0) - row_lengths) // block_length)[row_indices]
        query_blocks = [(block_ids == block_id).nonzero()[:, 0] for block_id in block_ids.unique()]
        key_blocks = [can_attend[queries].any(dim=0).nonzero()[:, 0] for queries in query_blocks]
        mask = dense_mask.as_subclass(cls)
        mask._original_values = dense_mask.clone()
        mask._query_indices, mask._key_indices = torch.cat(query_blocks), torch.cat(key_blocks)
        mask._block_masks = [
            can_attend[queries[:, None], keys]
            for queries, keys in zip(query_blocks, key_blocks, strict=True)
        ]
        return mask

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            mask = kwargs.get("attn_mask")
            if (
                function is scaled_dot_product_attention
                and isinstance(mask, cls)
                and len(args) == 3
                and all(states.shape[2:-1] == mask.shape[-1:] for states in args)
                and not kwargs.get("is_causal")
                and not kwargs.get("dropout_p")
                and mask.equal(mask._original_values)
            ):
                del kwargs["attn_mask"]
                return mask._attend_by_block(*args, **kwargs)
            return function(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def _attend_by_block(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **sdpa_kwargs: Any
    ) -> torch.Tensor:
        self.is_used_by_sdpa = True
        query_counts, key_counts = zip(*(mask.shape for mask in self._block_masks), strict=True)
        block_outputs = [
            scaled_dot_product_attention(*block_arguments, **sdpa_kwargs)
            for block_arguments in zip(
                query.index_select(2, self._query_indices).split(query_counts, dim=2),
                key.index_select(2, self._key_indices).split(key_counts, dim=2),
                value.index_select(2, self._key_indices).split(key_counts, dim=2),
                self._block_masks,
                strict=True,
            )
        ]
        return torch.cat(block_outputs, dim=2).index_select(2, self._query_indices.argsort())
