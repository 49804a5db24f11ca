"""A progress bar for loops that take a while. In a notebook it is a line of text: a widget would not reopen once saved."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
lazy from IPython.core.getipython import get_ipython
lazy from IPython.display import DisplayHandle, display
lazy from transformers.utils import logging


class _Line:
    """A file for tqdm, which keeps one output of the cell up to date, and leaves it empty."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.output: DisplayHandle | None = None

    def write(self, text: str) -> None:
        shown = {"text/plain": text.strip()} if text.strip() else {}
        if self.output:
            self.output.update(shown, raw=True)
        elif shown:
            self.output = display(shown, raw=True, display_id=True)

    def flush(self) -> None:
        pass


class Bar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options |= {"delay": 3, "leave": False, "disable": bool(os.environ.get("TQDM_DISABLE"))}
        if "ipykernel" in sys.modules and hasattr(get_ipython(), "kernel"):
            options |= {"file": _Line(), "position": 0, "ncols": 90, "mininterval": 0.5}
        super().__init__(*arguments, **options)


def progress[T](steps: Iterable[T], unit: str = "batch") -> Iterable[T]:
    return Bar(steps, unit=unit)


@contextmanager
def in_transformers() -> Iterator[None]:
    """While it is open, transformers shows these bars too."""
    before = logging.set_tqdm_hook(lambda _, arguments, options: Bar(*arguments, **options))
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)
