"""Converts dataset rows to the token ids of a task."""
