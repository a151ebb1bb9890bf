"""Sentences, spans, tags and settings, and the segmentation of raw text."""
