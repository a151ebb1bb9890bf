"""A progress bar that appears only on a terminal, after a delay of one second."""

import sys
from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def track_progress(items: Iterable[Item], description: str, unit: str) -> Iterable[Item]:
    if not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    return tqdm(items, description, unit=f" {unit}", delay=1, leave=False)
