"""Names of heads and MLPs: `a9.h9` and `m3`, zero-based. A translation model has heads `e`, `d` and `c` for `a`."""

import re
from typing import NamedTuple

from circutils.errors import InputError

_NAME = re.compile(r"[aedc](0|[1-9]\d*)\.h(0|[1-9]\d*)|m(0|[1-9]\d*)")
_HEAD = re.compile(r"(?:layer|[la])?[ _]?(\d+)(?:[ ._,]*(?:head|h)[ _]?|\.)(\d+)")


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


def standard(name: object) -> str:
    """A name in our spelling: `9.6`, `L9H6` and `layer 9, head 6` are `a9.h6`, and `MLP 3` is `m3`."""
    if not isinstance(name, str):
        raise InputError(f"{name!r} is not a name: give heads as text, since 10.1 and 10.10 are one number.")
    text = name.strip().lower()
    if head := _HEAD.match(text):
        return f"a{int(head[1])}.h{int(head[2])}{text[head.end() :].replace(' ', '')}"
    return re.sub(r"^mlp[._]?(?=\d)", "m", "".join(text.split()))
