"""Activation patching: swap activations between the clean and the corrupt run of each pair, or mix them your way."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from circutils.engine.changes import Apply, swap
from circutils.engine.edits import Edit
from circutils.engine.metrics import MetricLike
from circutils.engine.positions import Place, Positions, Selection, locate
from circutils.errors import InputError, choose
from circutils.io.pairs import Prompts, read_pairs, read_prompts
from circutils.io.tables import Table, refuse_empty
from circutils.methods.experiments import Experiment, sets_to_sweep
from circutils.models.components import Components, Sets, every_site
from circutils.models.model import Model
from circutils.results.scores import Scores
from circutils.sites import Site, in_source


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
    at positions counted from the end, except for patterns; elsewhere they are refused, or left out with `unequal="drop"`.

    Cost: two forward passes, and for each set the layers after it on the tokens after the first change.
    """
    sets = sets_to_sweep(model, components)
    experiment = Experiment.of(model, read_pairs(pairs), metric)
    place = locate(model, experiment.examples, positions, every_site(sets))
    experiment, places = experiment.aligned([place], every_site(sets), unequal)
    return _swap(experiment, sets, places, list(sets), direction, batch_size)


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
    experiment = Experiment.of(model, read_pairs(pairs), metric)
    n_places = max(map(len, experiment.prompts("clean"))) if positions is None else len(positions)
    sets = sets_to_sweep(model, components, n_places)
    sites = every_site(sets)
    named: dict[Any, Place]
    if positions is None:
        named = _each_token(experiment, sites)
    else:
        named = {
            label: locate(model, experiment.examples, given, sites) for label, given in positions.items()
        }
    experiment, places = experiment.aligned(list(named.values()), sites, unequal)
    labels = pd.MultiIndex.from_tuples([(s, p) for s in sets for p in named], names=["component", "position"])
    scores = _swap(experiment, sets, places, labels, direction, batch_size)
    nowhere = [place.is_empty() for place in places]
    return replace(scores, per_pair=scores.per_pair.mask(np.tile(nowhere, (len(sets), 1))))


def _each_token(experiment: Experiment, sites: list[Site]) -> dict[int, Place]:
    sides = {in_source(site.point) for site in sites}
    if len(sides) > 1:
        raise InputError(
            "The source and the target have different tokens: map the encoder and the decoder apart."
        )
    (of_source,) = sides
    lengths = [len(e.clean if of_source else e.opening or e.clean) for e in experiment.examples]
    longest, places = max(lengths), {}
    nothing: list[Selection] = [()] * len(lengths)
    for back in range(longest, 0, -1):
        chosen: list[Selection] = [(n - back,) if n >= back else () for n in lengths]
        label = longest - back if min(lengths) == longest else -back
        if experiment.model.translates:
            places[label] = Place(nothing, chosen) if of_source else Place(chosen, nothing)
        else:
            places[label] = Place(chosen)
    return places


def _swap(
    experiment: Experiment,
    sets: Sets,
    places: list[Place],
    labels: Any,
    direction: str,
    batch_size: int | None,
) -> Scores:
    choose("direction", direction, ("denoise", "noise"))
    side, donor, sign = ("corrupt", "clean", 1) if direction == "denoise" else ("clean", "corrupt", -1)
    edits = [Edit(frozenset(sites), swap, place) for sites in sets.values() for place in places]
    runs = experiment.run(edits, batch_size, side=side, donors=experiment.prompts(donor))
    return experiment.scores(labels, runs, sign, f"Patching ({direction})")


def intervene(
    model: Model,
    pairs: Prompts,
    components: Components,
    change: Callable[[Tensor, Any], Tensor],
    positions: Positions = "all",
    *,
    metric: MetricLike = "logit_diff",
    unequal: str = "refuse",
    batch_size: int | None = None,
) -> Scores:
    """M(clean) − M(edited), when each component or set is replaced in the clean run by `change(clean, corrupt)`.

    Both arguments are the site's float32 activations at the chosen tokens, [tokens, width]; `corrupt` is None if the
    rows have no such prompt. The function is called for each site and batch, so it must treat each token on its own.
    For a pattern, the width is one prompt's keys. Cost: two forward passes, and for each set the layers after it.
    """
    sets = sets_to_sweep(model, components)
    sites, experiment = every_site(sets), Experiment.of(model, read_prompts(pairs), metric)
    place, donors = locate(model, experiment.examples, positions, sites), None
    if "corrupt" in experiment.table:
        refuse_empty(experiment.table.corrupt.isna())
        experiment, (place,) = experiment.aligned([place], sites, unequal)
        donors = experiment.prompts("corrupt")
    if any(site.kind == "pattern" for site in sites):
        batch_size = 1  # padding would move the keys
    edits = [Edit(frozenset(members), Apply(change), place) for members in sets.values()]
    return experiment.scores(list(sets), experiment.run(edits, batch_size, donors=donors), -1, "Intervention")
