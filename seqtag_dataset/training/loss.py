"""Sampled softmax, which skips most of the output layer: a third of a small model's compute."""

from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional

from ..tokenization.batch_fields import IGNORE_INDEX
from .batching import Batch


def supports_sampled_softmax(model: Any) -> bool:
    """Whether the logits come from one `Linear` layer, and the model runs without `labels`."""
    return (
        type(model.get_output_embeddings()) is torch.nn.Linear
        and not hasattr(model, "final_logits_bias")
        and (
            not model.config.is_encoder_decoder
            or hasattr(model, "prepare_decoder_input_ids_from_labels")
        )
    )


def compute_sampled_softmax_loss(
    model: Any,
    unwrapped_model: Any,
    batch: Batch,
    required_token_ids: list[int],
    sampled_token_count: int,
) -> torch.Tensor:
    """Cross-entropy over the batch's labels, the required token ids and a random sample.

    That suffices for constrained decoding, which chooses among a sentence's tokens and the tags.
    """
    model_inputs: dict[str, Any] = dict(batch)
    labels = model_inputs.pop("labels")
    lm_head = unwrapped_model.get_output_embeddings()
    sampled_token_ids = torch.randint(
        lm_head.out_features, (sampled_token_count,), device=labels.device
    )
    candidate_token_ids = torch.cat(
        [labels[labels != IGNORE_INDEX], labels.new_tensor(required_token_ids), sampled_token_ids]
    ).unique()
    candidate_bias = None if lm_head.bias is None else lm_head.bias[candidate_token_ids]

    def compute_candidate_logits(hidden_states: torch.Tensor) -> torch.Tensor:
        return functional.linear(hidden_states, lm_head.weight[candidate_token_ids], candidate_bias)

    with patch.object(lm_head, "forward", compute_candidate_logits):
        candidate_logits = model(**model_inputs | {"use_cache": False}).logits
    target_candidate_indices = torch.searchsorted(candidate_token_ids, labels).masked_fill(
        labels == IGNORE_INDEX, IGNORE_INDEX
    )
    if not unwrapped_model.config.is_encoder_decoder:
        candidate_logits, target_candidate_indices = (
            candidate_logits[:, :-1],
            target_candidate_indices[:, 1:],
        )
    return functional.cross_entropy(
        candidate_logits.flatten(0, 1).float(), target_candidate_indices.flatten()
    )
