"""What an edit does. A change gets the `old` activation and the `other`, each [tokens, sites, width].

The other is the same site in another run, a constant vector, or for attention scores the mask of chosen keys.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from circutils.errors import InputError

type Change = Callable[[Tensor, Any], Tensor]


def swap(old: Tensor, other: Tensor) -> Tensor:
    return other


def uniform(scores: Tensor, _: object) -> Tensor:
    """Scores that attend equally to every visible key."""
    return torch.where(scores > -torch.inf, 0.0, scores)


@dataclass(frozen=True)
class Add:
    alpha: float

    def __call__(self, old: Tensor, other: Tensor) -> Tensor:
        return old + self.alpha * other


@dataclass(frozen=True)
class Scale:
    factor: float

    def __call__(self, old: Tensor, _: object) -> Tensor:
        return old * self.factor


@dataclass(frozen=True)
class Force:
    """Scores whose softmax shares `mass` equally among the chosen keys, and keeps the others' proportions.

    A masked key, at −∞, stays masked. A row in which none or all of the visible keys are chosen stays as it is.
    """

    mass: float

    def __call__(self, scores: Tensor, keys: Tensor) -> Tensor:
        chosen = keys & (scores > -torch.inf)
        rest = scores.masked_fill(chosen, -torch.inf).logsumexp(-1, keepdim=True)
        level = math.log(self.mass / (1 - self.mass)) - chosen.sum(-1, keepdim=True).log() + rest
        return torch.where(chosen & (rest > -torch.inf), level, scores)


@dataclass(frozen=True, eq=False)
class Apply:
    """A user's function, which gets one site at a time."""

    function: Callable[[Tensor, Any], Tensor]

    def __call__(self, old: Tensor, other: Tensor | None) -> Tensor:
        new = torch.empty_like(old)
        for site in range(old.shape[1]):
            result = self.function(old[:, site], None if other is None else other[:, site])
            if not isinstance(result, Tensor) or result.shape != new[:, site].shape:
                found = (
                    f"shape {tuple(result.shape)}"
                    if isinstance(result, Tensor)
                    else f"a {type(result).__name__}"
                )
                raise InputError(
                    f"The change returned {found}: return a tensor of its input's shape, {tuple(new[:, site].shape)}."
                )
            new[:, site] = result
        return new
