"""Ablation and scaling: remove or amplify components in the clean run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from circutils.engine.changes import Change, Scale, swap
from circutils.engine.edits import Edit, constants
from circutils.engine.metrics import MetricLike
from circutils.engine.positions import Place, Positions, Selection, aligned, locate
from circutils.engine.tokens import Example, Ids
from circutils.errors import InputError, listing, unknown
from circutils.io.pairs import Prompts, read_prompts
from circutils.methods.activations import mean_over
from circutils.methods.experiments import Experiment, lines_up, needs_equal_lengths, sets_to_sweep
from circutils.models.components import Components, every_site
from circutils.models.model import Model
from circutils.results.scores import Scores
from circutils.sites import Point, Site


def ablate(
    model: Model,
    pairs: Prompts,
    components: Components = "heads",
    positions: Positions = "all",
    by: str | Mapping[str, Tensor] = "mean",
    *,
    metric: MetricLike = "logit_diff",
    seed: int = 0,
    batch_size: int | None = None,
) -> Scores:
    """M(clean) − M(ablated) for each component or set: positive supports the clean answer.

    `by` is what replaces the activation:

    - `"zero"`.
    - `"mean"`: its mean over the selected tokens of the clean and the corrupt prompts. With
      `positions="all"` the first token is left alone, since its outsized activations would swamp the mean.
    - `"resample"`: its value on another of these prompts, drawn by `seed`, whose positions line up.
    - Vectors by component name, such as `mean_activations` of other prompts.

    Cost: a forward pass (up to two more for the replacements), and for each set the layers after it.
    """
    sets = sets_to_sweep(model, components)
    sites, experiment = every_site(sets), Experiment.of(model, read_prompts(pairs), metric)
    place = locate(model, experiment.examples, positions, sites)
    change: Change = swap
    vectors, donors = None, None
    if not isinstance(by, str):
        vectors = constants(model, by, sites)
    elif by == "zero":
        change = Scale(0)
    elif by == "mean":
        place = Place(_without_first(place.target), place.source and _without_first(place.source))
        vectors = _means(experiment, place, sites, batch_size)
    elif by == "resample":
        donors = _partners(experiment.examples, place, needs_equal_lengths(sites), seed)
    else:
        raise unknown("ablation", by, ("zero", "mean", "resample"))
    edits = [Edit(frozenset(members), change, place) for members in sets.values()]
    runs = experiment.run(edits, batch_size, donors=donors, constants=vectors)
    return experiment.scores(
        list(sets), runs, -1, f"Ablation ({by if isinstance(by, str) else 'given vectors'})"
    )


def scale(
    model: Model,
    pairs: Prompts,
    components: Components = "heads",
    positions: Positions = "all",
    *,
    factor: float,
    metric: MetricLike = "logit_diff",
    batch_size: int | None = None,
) -> Scores:
    """Multiply each component, or set, by `factor` in the clean run.

    The score is M(scaled) − M(clean) for a factor above 1 and the reverse below, so that positive
    supports the clean answer. Cost: a forward pass, and for each set the layers after it.
    """
    sets, experiment = sets_to_sweep(model, components), Experiment.of(model, read_prompts(pairs), metric)
    place = locate(model, experiment.examples, positions, every_site(sets))
    edits = [Edit(frozenset(members), Scale(factor), place) for members in sets.values()]
    sign = 1 if factor > 1 else -1
    return experiment.scores(list(sets), experiment.run(edits, batch_size), sign, f"Scaling (× {factor:g})")


def _without_first(selections: Sequence[Selection]) -> list[Selection]:
    return [slice(1, None) if isinstance(selection, slice) else selection for selection in selections]


def _means(
    experiment: Experiment, place: Place, sites: list[Site], batch_size: int | None
) -> dict[Point, Tensor]:
    """Over the clean prompts, and the corrupt ones in which the place means the same tokens."""
    rows, examples = [], []
    for row, e in enumerate(experiment.examples):
        for prompt in (e.clean, e.corrupt):
            selection = (place.source or place.target)[row]
            if prompt and (isinstance(selection, slice) or aligned(selection, len(e.clean), len(prompt))):
                rows.append(row)
                examples.append(replace(e, clean=prompt))
    single_tokens = all(isinstance(s, tuple) and len(s) < 2 for s in (*place.target, *(place.source or ())))
    if single_tokens and len({e.clean for e in examples}) < 2:
        raise InputError("The mean of one token is that token: give more prompts, or vectors to ablate by.")
    return mean_over(experiment.model, examples, place.of_rows(rows), sites, batch_size)


def _partners(examples: list[Example], place: Place, whole: bool, seed: int) -> list[Ids]:
    """For each clean prompt, a different prompt in which the place means the same tokens."""
    by_length, rng = defaultdict(list), np.random.default_rng(seed)
    for prompt in dict.fromkeys(p for e in examples for p in (e.clean, e.corrupt) if p):
        by_length[len(prompt)].append(prompt)
    partners, alone = [], []
    for row, example in enumerate(examples):
        pools = [pool for n, pool in by_length.items() if lines_up(place, row, len(example.clean), n, whole)]
        sizes = np.array([len(pool) for pool in pools])
        if sizes.sum() < 2:
            alone.append(example.row)
            continue
        partner = example.clean
        while partner == example.clean:
            pool = pools[rng.choice(len(pools), p=sizes / sizes.sum())]
            partner = pool[rng.integers(len(pool))]
        partners.append(partner)
    if alone:
        raise InputError(
            f"Rows {listing(alone)} have no other prompt of their length to resample from: "
            "add some, or use positions='last'."
        )
    return partners
