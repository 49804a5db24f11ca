"""Which of a circuit's parts can go, and which are missing?

Both are chosen on the discovery pairs and confirmed on the held-out ones, in both directions. Where either of two
heads suffices, one of them seems idle on the clean prompts, and is needed only once clean and corrupt are swapped.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from circutils.methods.audit.parts import Parts
from circutils.methods.circuits.runs import Runs
from circutils.results.checks import CHECKS

FREE = 0.05  # k of n parts can go if the error rises by less than this, times k / n
SMALL_ERROR = 0.06  # below which missing parts are not worth naming
_MOST_UNITS, _MOST_TRIES = 48, 8


class Removals(NamedTuple):
    """The circuit, and then the circuit without each unit: a part, or in a large circuit several of like strength."""

    units: list[np.ndarray]
    forward: Runs
    backward: Runs

    @property
    def effects(self) -> np.ndarray:
        """What each unit adds to the metric, as a share of the gap: [units, pairs]."""
        return (self.forward.values[0] - self.forward.values[1:]) / self.forward.gap

    @property
    def changes(self) -> np.ndarray:
        """How far each unit moves a pair's metric, on average over the pairs and both directions."""
        both = self.forward, self.backward
        return np.mean([np.abs(runs.values[1:] - runs.values[0]).mean(1) / abs(runs.gap) for runs in both], 0)


class Change(NamedTuple):
    """Some parts, and the held-out error in both directions before and after they are dropped or added."""

    parts: np.ndarray
    before: float
    after: float


def remove_each(parts: Parts, mask: np.ndarray, strength: np.ndarray, pairs: pd.DataFrame) -> Removals:
    members, strength = np.flatnonzero(mask), strength * parts.pruned(mask)
    units = np.array_split(members[np.argsort(-strength[members])], max(1, min(len(members), _MOST_UNITS)))
    masks = [mask, *(_with(mask, unit, False) for unit in units)]
    return Removals(units, parts.run(pairs, masks), parts.run(parts.swapped(pairs), masks))


def droppable(
    parts: Parts, mask: np.ndarray, removals: Removals, discovery: pd.DataFrame, held_out: pd.DataFrame
) -> Change:
    """The most parts, taken from the idlest up, that cost next to nothing on both sets of pairs."""
    changes = removals.changes
    idlest = [removals.units[at] for at in np.argsort(changes) if changes[at] < FREE]
    enough = np.cumsum(list(map(len, idlest))) >= CHECKS["minimal"].below * mask.sum()
    counts = sorted(
        {*_tries(len(idlest)), *(np.flatnonzero(enough)[:1] + 1)}
    )  # with the fewest that count as padding
    sets = [np.concatenate(idlest[:n]) for n in counts]
    errors = dict[int, float]()
    for pairs in (discovery, held_out):
        before, *after = _errors(parts, pairs, [mask, *(_with(mask, own, False) for own in sets)])
        errors = {len(own): error for own, error in zip(sets, after, strict=True)}
        sets = [own for own in sets if errors[len(own)] - before < FREE * len(own) / max(1, mask.sum())]
    return (
        Change(sets[-1], before, errors[len(sets[-1])]) if sets else Change(np.zeros(0, int), before, before)
    )


def missing(
    parts: Parts, mask: np.ndarray, strength: np.ndarray, discovery: pd.DataFrame, held_out: pd.DataFrame
) -> Change:
    """The few strongest parts outside the circuit that lower its error most: up to 8, or a quarter of its size."""
    outside = np.flatnonzero(~mask)
    strongest = outside[np.argsort(-strength[outside], kind="stable")][: max(8, mask.sum() // 4)]
    sets = [strongest[:n] for n in [0, *_tries(len(strongest))]]
    errors = _errors(parts, discovery, [_with(mask, own, True) for own in sets])
    best = sets[
        int((errors <= errors.min() + 0.1 * np.ptp(errors)).argmax())
    ]  # the fewest that gain nearly all
    return Change(best, *_errors(parts, held_out, [mask, _with(mask, best, True)]))


def _errors(parts: Parts, pairs: pd.DataFrame, masks: list[np.ndarray]) -> np.ndarray:
    return (parts.run(pairs, masks).errors + parts.run(parts.swapped(pairs), masks).errors) / 2


def _tries(most: int) -> list[int]:
    """Sizes from 1 to `most`, evenly spread."""
    return sorted(set(np.linspace(1, most, min(most, _MOST_TRIES)).round().astype(int).tolist()))


def _with(mask: np.ndarray, chosen: np.ndarray, kept: bool) -> np.ndarray:
    changed = mask.copy()
    changed[chosen] = kept
    return changed
