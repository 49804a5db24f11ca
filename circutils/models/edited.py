"""A change to a model that lasts for a `with` block."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from circutils.models.model import Model

_depths = Counter[int]()  # by the id of a transformers model: how many blocks are changing it now


class Edited:
    """What `steered` and `Update.applied` return. It can be entered any number of times."""

    def __init__(self, model: Model, change: Callable[[], AbstractContextManager[object]]) -> None:
        self.model, self._change = model, change
        self._open: list[ExitStack] = []

    def __enter__(self) -> Model:
        stack = ExitStack()
        stack.enter_context(self._change())
        self._open.append(stack)
        _depths[id(self.model.module)] += 1
        stack.callback(_depths.subtract, [id(self.model.module)])
        return self.model

    def __exit__(self, *_: object) -> None:
        self._open.pop().close()


def is_edited(model: Model) -> bool:
    return _depths[id(model.module)] > 0
