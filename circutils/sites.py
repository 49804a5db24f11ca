"""Names of heads and MLPs: `a9.h9` and `m3`, zero-based. A translation model has heads `e`, `d` and `c` for `a`."""

import re
from typing import NamedTuple

from circutils.errors import InputError

_NAME = re.compile(r"[aedc](0|[1-9]\d*)\.h(0|[1-9]\d*)|m(0|[1-9]\d*)")


class Component(NamedTuple):
    layer: int
    head: int | None  # None for the layer's MLP

    @property
    def kind(self) -> str:
        return "mlp" if self.head is None else "head"


def is_component(name: object) -> bool:
    return isinstance(name, str) and _NAME.fullmatch(name) is not None


def parse(name: str) -> Component:
    match = _NAME.fullmatch(str(name))
    if not match:
        raise InputError(f"{name!r} is not a component: name a head like 'a9.h9' and an MLP like 'm3'.")
    return Component(int(match[3]), None) if match[3] else Component(int(match[1]), int(match[2]))
