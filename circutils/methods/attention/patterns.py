"""Edits of attention scores before the softmax, for every kind of model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from circutils.sites import parse


def force(scores: Tensor, keys: Tensor, mass: Tensor) -> Tensor:
    """Scores [..., keys] whose softmax shares `mass` equally among `keys`, and keeps the others' proportions.

    A masked key, at −∞, stays masked. A row in which none or all of the visible keys are chosen stays as it is.
    """
    chosen = keys & (scores > -torch.inf)
    rest = scores.masked_fill(chosen, -torch.inf).logsumexp(-1, keepdim=True)
    level = mass.logit() - chosen.sum(-1, keepdim=True).log() + rest
    return torch.where(chosen & (rest > -torch.inf), level, scores)


class Run(NamedTuple):
    """Heads of one kind that are edited together, on one of a sweep's relations. No `mass` means uniform attention."""

    relation: int
    heads: Sequence[str]
    mass: float | None

    @property
    def start(self) -> tuple[str, int]:
        """The kind of attention, and its first edited layer."""
        return self.heads[0][0], min(parse(name).layer for name in self.heads)


@dataclass(frozen=True)
class PatternEdits:
    """A copy of the model's run for each of `runs`. `queries` and `keys` are masks, [rows, relations, columns]."""

    runs: Sequence[Run]
    queries: Tensor
    keys: Tensor

    @cached_property
    def slots(self) -> dict[int, list[tuple[Any, ...]]]:
        """For each edited layer: the copy, head, relation and mass of each of its edits."""
        found = defaultdict(list)
        for copy, (relation, heads, mass) in enumerate(self.runs):
            for layer, head in map(parse, heads):
                found[layer].append((copy, head, relation, torch.nan if mass is None else mass))
        return dict(found)

    def apply(self, scores: Tensor, layer: int) -> Tensor:
        """Edit float32 scores [rows, heads, copies or 1, queries, keys]."""
        if not (found := self.slots.get(layer)):
            return scores
        copy, head, relation, mass = (torch.tensor(c, device=scores.device) for c in zip(*found, strict=True))
        queries, keys = (part.to(scores.device)[:, relation] for part in (self.queries, self.keys))
        scores = scores.expand(-1, -1, len(self.runs), -1, -1).contiguous()
        old, mass = scores[:, head, copy], mass[:, None, None]
        new = torch.where(
            mass.isnan() & (old > -torch.inf), 0.0, force(old, keys[:, :, None], mass.nan_to_num(0.5))
        )
        scores[:, head, copy] = torch.where(queries[..., None], new, old)
        return scores


def by_start(runs: Sequence[Run]) -> dict[tuple[str, int], list[int]]:
    """The numbers of the runs that can be resumed at the same place."""
    found = defaultdict(list)
    for at, run in enumerate(runs):
        found[run.start].append(at)
    return found


def weight(scores: Tensor, queries: Tensor, keys: Tensor, how: str) -> Tensor:
    """From scores [rows, heads, queries, keys] and masks [rows, columns]: [rows, heads], NaN where no query sees a key."""
    pairs = (queries[:, :, None] & keys[:, None])[:, None].to(scores.device) & (scores > -torch.inf)
    rows, weights = pairs.any(-1).sum(-1), scores.softmax(-1) * pairs
    value = weights.amax((-2, -1)) if how == "max" else weights.sum((-2, -1)) / rows
    return value.masked_fill(rows == 0, torch.nan).cpu()
