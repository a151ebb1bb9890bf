"""The interface that speculative decoding requires of a generative model's runtime."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np


class LogitQuery(NamedTuple):
    """The logits that a forward pass must return. The first three fields are aligned."""

    row_indices: np.ndarray
    positions: np.ndarray
    """Indices into the rows' inputs of this pass."""
    own_token_ids: np.ndarray
    """One token for each position, which is usually the next word's."""
    shared_token_ids: np.ndarray
    """The tokens whose logits are returned for all positions, which are usually the tags."""


EMPTY_LOGIT_QUERY = LogitQuery(*[np.zeros(0, np.int64)] * 4)


class DecoderSession(Protocol):
    """The KV cache of one batch that is being decoded."""

    def run_forward_pass(self, input_ids: Sequence[Sequence[int]], query: LogitQuery) -> np.ndarray:
        """Feed each row's next tokens. Rows may differ in length.

        Returns float32 logits with a row for each position: its own token's, then the shared ones.
        """

    def truncate_cache(
        self, kept_row_indices: list[int], accepted_token_counts: list[int]
    ) -> list[int]:
        """Keep `kept_row_indices`, and the last pass's first `accepted_token_counts` tokens.

        Returns how many of those tokens stay cached in each row, which may be fewer.
        """

    def fork(self, row_count: int) -> "DecoderSession":
        """Copy this single-row session into a batch, leaving this one unchanged."""


class DecoderBackend(Protocol):
    pads_rows: bool
    """Whether each row of a forward pass costs as much as the longest."""

    @property
    def forward_overhead_tokens(self) -> int:
        """The fixed cost of a forward pass, as an equivalent number of tokens."""

    def create_session(self, source_ids: Sequence[Sequence[int]] | None) -> DecoderSession:
        """Start a row for each encoder input, or with `None` one empty row of a causal model."""

    def get_decoder_start_token_id(self, stop_ids: list[int]) -> int:
        """Return an encoder-decoder's first decoder input, for targets that end in `stop_ids`."""


def pad_id_rows(rows: Sequence[Sequence[int]], pad_id: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows padded on the right, and a mask that is false for the padding."""
    row_lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    is_token = np.arange(row_lengths.max()) < row_lengths[:, None]
    padded_ids = np.full(is_token.shape, pad_id, np.int64)
    padded_ids[is_token] = np.fromiter(chain.from_iterable(rows), np.int64)
    return padded_ids, is_token
