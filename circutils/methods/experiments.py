"""What every intervention shares: tokenised rows and a metric go in, and labelled scores come out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from numbers import Real
from typing import Any, cast

import numpy as np
import pandas as pd
from torch import Tensor

from circutils.engine.edits import Edit
from circutils.engine.metrics import Metric, MetricLike, as_metric
from circutils.engine.positions import Place, aligned, dropped_rows
from circutils.engine.sweeps import Sweep
from circutils.engine.tokens import Example, Ids, tokenize
from circutils.errors import InputError
from circutils.models.components import Components, Sets, site_sets
from circutils.models.model import Model
from circutils.results.scores import Scores
from circutils.sites import Point, Site

MAX_SETS, MAX_RUNS = 20_000, 500_000


@dataclass(frozen=True)
class Experiment:
    model: Model
    table: pd.DataFrame
    examples: list[Example]
    metric: Metric
    dropped: tuple[Any, ...] = ()

    @classmethod
    def of(cls, model: Model, table: pd.DataFrame, metric: MetricLike) -> Experiment:
        resolved = as_metric(metric)
        return cls(model, table, tokenize(model, table, resolved.score), resolved)

    def prompts(self, side: str) -> list[Ids]:
        return [getattr(e, side) for e in self.examples]

    def only(self, fits: list[bool], unequal: str) -> Experiment:
        """With just the rows that fit, if `unequal` allows leaving out the others."""
        dropped = tuple(dropped_rows(self.examples, fits, unequal))
        return replace(
            self, table=self.table[fits], examples=list(compress(self.examples, fits)), dropped=dropped
        )

    def aligned(
        self, places: Sequence[Place], sites: Collection[Site], unequal: str
    ) -> tuple[Experiment, list[Place]]:
        """With just the pairs in which every place means the same tokens in both prompts."""
        whole = needs_equal_lengths(sites)
        fits = [
            all(lines_up(place, row, len(e.clean), len(e.corrupt), whole) for place in places)
            for row, e in enumerate(self.examples)
        ]
        rows = list(compress(range(len(fits)), fits))
        return self.only(fits, unequal), [place.of_rows(rows) for place in places]

    def run(
        self,
        edits: Sequence[Edit],
        batch_size: int | None,
        *,
        side: str = "clean",
        donors: Sequence[Ids] | None = None,
        constants: Mapping[Point, Tensor] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The metric on this side's prompts, [rows], and after each edit, [edits, rows]."""
        sweep = Sweep(
            self.model, self.table, self.examples, self.metric, self.prompts(side), donors, constants
        )
        return sweep.run(edits, batch_size)

    def scores(self, labels: Any, runs: tuple[np.ndarray, np.ndarray], sign: int, method: str) -> Scores:
        """`sign` times the change from the unedited metric."""
        return Scores.from_runs(
            labels, self.table.index, *runs, sign, method, self.metric.name, self.model.name, self.dropped
        )


def needs_equal_lengths(sites: Collection[Site]) -> bool:
    """A pattern has a weight for each of the prompt's tokens. A translation decoder's own does not."""
    return any(site.kind == "pattern" and site.stack != "d" for site in sites)


def lines_up(place: Place, row: int, a: int, b: int, whole: bool) -> bool:
    """Whether an activation at this place can move between prompts of lengths `a` and `b`."""
    in_prompt = place.target if place.source is None else place.source
    return a == b or (not whole and aligned(in_prompt[row], a, b))


def sets_to_sweep(model: Model, components: Components, times: int = 1) -> Sets:
    """The labelled sets, unless running each so many `times` would take hours."""
    sets = site_sets(model, components)
    if len(sets) > MAX_SETS or len(sets) * times > MAX_RUNS:
        raise InputError(
            f"That is {len(sets) * times:,} runs of the model for each pair, too many to do exactly: estimate them all "
            "at once with `attribute`, and pass its `top(100)` here."
        )
    return sets


def levels(name: str, given: Any) -> list[float]:
    """A number or several, each of which gets a run of its own."""
    if not (found := list(dict.fromkeys([given] if isinstance(given, Real) else given))):
        raise InputError(f"No {name} was given: pass a number or a list of numbers.")
    return cast(list[float], found)
