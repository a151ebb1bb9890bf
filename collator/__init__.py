"""Pads or packs token ids into a batch. This package does not depend on `seqtag_dataset`."""

from .data_collator import CollatorError, SeqTagCollator

__all__ = ["CollatorError", "SeqTagCollator"]
