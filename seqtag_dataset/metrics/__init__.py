"""Span-level metrics, significance tests and error analysis."""
