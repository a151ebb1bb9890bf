"""A limit of one thread, under which CPU time measures the work and not the waiting."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from threadpoolctl import threadpool_limits


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit torch, BLAS and tokenizers, in this process and in its subprocesses."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with (
            patch.dict(os.environ, OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false"),
            threadpool_limits(1),
        ):
            yield
    finally:
        torch.set_num_threads(thread_count)
