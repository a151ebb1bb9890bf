"""Disabling the cyclic garbage collector during bulk work."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Sentences have no reference cycles, and scanning thousands of them can double the time."""
    # Only a thread that will enable it again may disable it, as another may enable it meanwhile.
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
