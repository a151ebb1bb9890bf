"""Corpus file formats: detecting them, and reading them as sentences."""
