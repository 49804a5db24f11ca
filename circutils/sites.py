"""Sites: the places in a model that can be read and edited, and their names. All numbers start at zero.

    r5              the residual stream entering layer 5        m3        what layer 3's MLP adds to it
    a9.h9           head 9 of layer 9: its output z             m3.n120   a neuron, before the down projection
    a9.h9.q         its query, and likewise .k and .v           a5.kv1.k  a key that a group of heads shares
    a9.h9.pattern   its attention weights

A translation model's heads start with `e`, `d` or `c` (encoder, decoder, cross-attention), and its other sites have
`e` or `d` in front, as in `er2` and `dm3.n7`.
"""

import re
from typing import NamedTuple

from circutils.errors import InputError

# A tensor of the forward pass, as (stack, layer, kind). Its units are sites.
type Point = tuple[str, int, str]

HEAD_KINDS = ("q", "k", "v", "pattern", "z")
_AFTER_ATTENTION = ("z", "neuron", "mlp")
_N = r"(0|[1-9]\d*)"
_OF_HEAD = re.compile(rf"([aedc]){_N}\.(?:h{_N}(?:\.(q|k|v|pattern))?|kv{_N}\.(k|v))")
_OF_MLP = re.compile(rf"([ed]?)m{_N}(?:\.n{_N})?")
_OF_STREAM = re.compile(rf"([ed]?)r{_N}")
_HEAD = re.compile(r"(?:layer|[la])?[ _]?(\d+)(?:[ ._,]*(?:head|h)[ _]?|\.)(\d+)")


class Start(NamedTuple):
    """Where an edited copy can join a pass: before a block's attention, or after it."""

    stack: str
    layer: int
    after_attention: bool

    def order(self) -> tuple[bool, int, bool, bool]:
        """A key that sorts starts as the model reaches them."""
        return self.stack != "e", self.layer, self.stack == "c", self.after_attention


class Site(NamedTuple):
    stack: str  # "a" in a decoder-only model. A translation decoder's MLP follows its cross-attention, "c"
    layer: int
    kind: str  # resid, q, k, v, pattern, z, neuron or mlp; the engine also has scores, before the softmax
    unit: int = 0  # the head, group of heads, or neuron

    @property
    def point(self) -> Point:
        return self.stack, self.layer, self.kind

    @property
    def start(self) -> Start:
        return Start(self.stack, self.layer, self.kind in _AFTER_ATTENTION)

    def name(self, grouped: bool = False) -> str:
        """`grouped` says that heads share their keys and values."""
        side = {"a": "", "e": "e"}.get(self.stack, "d")
        match self.kind:
            case "resid":
                return f"{side}r{self.layer}"
            case "mlp":
                return f"{side}m{self.layer}"
            case "neuron":
                return f"{side}m{self.layer}.n{self.unit}"
            case "z":
                return f"{self.stack}{self.layer}.h{self.unit}"
            case "k" | "v" if grouped:
                return f"{self.stack}{self.layer}.kv{self.unit}.{self.kind}"
        return f"{self.stack}{self.layer}.h{self.unit}.{self.kind}"


def in_source(point: Point) -> bool:
    """Whether a translation model computes this at the source's tokens, and not at the target's."""
    stack, _, kind = point
    return stack == "e" or (stack == "c" and kind in ("k", "v"))


def is_site(name: object) -> bool:
    return isinstance(name, str) and any(form.fullmatch(name) for form in (_OF_HEAD, _OF_MLP, _OF_STREAM))


def parse(name: str) -> Site:
    if found := _OF_HEAD.fullmatch(name):
        stack, layer, head, kind, group, shared_kind = found.groups()
        return Site(stack, int(layer), kind or shared_kind or "z", int(head or group))
    if found := _OF_MLP.fullmatch(name):
        side, layer, neuron = found.groups()
        stack = {"": "a", "e": "e", "d": "c"}[side]
        return Site(stack, int(layer), "neuron" if neuron else "mlp", int(neuron or 0))
    if found := _OF_STREAM.fullmatch(name):
        return Site(found[1] or "a", int(found[2]), "resid")
    raise InputError(
        f"{name!r} is not a component: use names like a9.h9, m3, r5, m3.n120, a9.h9.q and a9.h9.pattern."
    )


def standard(name: object) -> str:
    """A name in our spelling: `9.6`, `L9H6` and `layer 9, head 6` are `a9.h6`, and `MLP 3` is `m3`."""
    if not isinstance(name, str):
        raise InputError(f"{name!r} is not a name: give heads as text, since 10.1 and 10.10 are one number.")
    if "@" in name:  # a span's name is the user's own
        edge, _, span = name.partition("@")
        return f"{standard(edge)}@{span.strip()}"
    text = name.strip().lower()
    if head := _HEAD.match(text):
        return f"a{int(head[1])}.h{int(head[2])}{text[head.end() :].replace(' ', '')}"
    return re.sub(r"^mlp[._]?(?=\d)", "m", "".join(text.split()))
