"""From logits to scored spans: Viterbi for token classifiers, constrained decoding otherwise."""

MIN_LOGIT = -1e4
"""Logits are clamped to this, so that every valid output has a finite log probability."""
