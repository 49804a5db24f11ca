"""A progress bar for loops that take a while."""

import os
from collections.abc import Iterable

from tqdm.auto import tqdm


def progress[T](steps: Iterable[T], unit: str = "batch") -> Iterable[T]:
    """tqdm's own switch does not reach its notebook bars."""
    return tqdm(steps, unit=unit, delay=3, leave=False, disable=bool(os.environ.get("TQDM_DISABLE")))
