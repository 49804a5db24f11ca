"""Activation patching: swap activations between the clean and the corrupt run of each pair."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from circutils.engine.metrics import Metric, MetricLike, as_metric
from circutils.engine.positions import Positions, Selection, aligned, dropped_rows, select
from circutils.engine.sweeps import Change, sweep
from circutils.engine.tokens import Example, tokenize
from circutils.errors import choose
from circutils.io.pairs import read_pairs
from circutils.io.tables import Table
from circutils.models.components import Components, component_sets
from circutils.models.model import Model
from circutils.results.scores import Scores


def patch(
    model: Model,
    pairs: Table,
    components: Components = "heads",
    positions: Positions = "all",
    direction: str = "denoise",
    *,
    metric: MetricLike = "logit_diff",
    unequal: str = "refuse",
    batch_size: int | None = None,
) -> Scores:
    """How much each component, or set of components, carries of the difference between the two runs.

    `"denoise"` puts clean activations into the corrupt run and scores M(patched) − M(corrupt).
    `"noise"` puts corrupt ones into the clean run and scores M(clean) − M(patched). Either way, positive
    supports the clean answer. The selected positions are patched together. Pairs of unequal length work
    at positions counted from the end; elsewhere they are refused, or left out with `unequal="drop"`.

    Cost: two forward passes, and for each set the layers after it on the tokens after the first change.
    """
    table, metric = read_pairs(pairs), as_metric(metric)
    examples = tokenize(model, table, metric.score)
    places = {None: select(model, examples, positions)}
    return _swap(model, table, examples, components, places, direction, metric, unequal, batch_size)


def patch_positions(
    model: Model,
    pairs: Table,
    components: Components = "mlps",
    positions: Mapping[str, Positions] | None = None,
    direction: str = "denoise",
    *,
    metric: MetricLike = "logit_diff",
    unequal: str = "refuse",
    batch_size: int | None = None,
) -> Scores:
    """A component-by-position map: `patch` at each position in turn.

    `positions` names the map's columns, as in `{"subject": pairs.subject, "end": "last"}`. By default
    they are the token indices, counted from the end if the pairs differ from each other in length; a
    pair that is too short for a column is left out of its mean.
    """
    table, metric = read_pairs(pairs), as_metric(metric)
    examples = tokenize(model, table, metric.score)
    places: dict[Any, list[Selection]]
    if positions is not None:
        places = {label: select(model, examples, given) for label, given in positions.items()}
    else:
        lengths = [len(e.clean) for e in examples]
        longest = max(lengths)
        places = {
            i + longest if min(lengths) == longest else i: [(n + i,) if n + i >= 0 else () for n in lengths]
            for i in range(-longest, 0)
        }
    return _swap(model, table, examples, components, places, direction, metric, unequal, batch_size)


def _swap(
    model: Model,
    table: pd.DataFrame,
    examples: list[Example],
    components: Components,
    places: Mapping[Any, list[Selection]],
    direction: str,
    metric: Metric,
    unequal: str,
    batch_size: int | None,
) -> Scores:
    choose("direction", direction, ("denoise", "noise"))
    sets = component_sets(model, components)
    fits = [
        all(aligned(place[i], len(e.clean), len(e.corrupt)) for place in places.values())
        for i, e in enumerate(examples)
    ]
    dropped = dropped_rows(examples, fits, unequal)
    table, examples = table[fits], list(compress(examples, fits))
    selections = [list(compress(place, fits)) for place in places.values()]

    clean, corrupt = [e.clean for e in examples], [e.corrupt for e in examples]
    prompts, donors, sign = (corrupt, clean, 1) if direction == "denoise" else (clean, corrupt, -1)
    before, after = sweep(
        model, table, examples, prompts, metric, list(sets.values()), selections, Change(donors), batch_size
    )
    labels: Any = list(sets)
    if None not in places:
        after[:, np.array([[selection == () for selection in place] for place in selections])] = np.nan
        labels = pd.MultiIndex.from_tuples(
            [(s, p) for s in sets for p in places], names=["component", "position"]
        )
    method = f"Patching ({direction})"
    return Scores.from_runs(
        labels, table.index, before, after, sign, method, metric.name, model.name, dropped
    )
