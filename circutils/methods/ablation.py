"""Ablation and scaling: remove or amplify components in the clean run."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from circutils.engine.edits import Activations
from circutils.engine.metrics import MetricLike, as_metric
from circutils.engine.positions import Positions, Selection, aligned, select
from circutils.engine.sweeps import Change, sweep
from circutils.engine.tokens import Example, Ids, tokenize
from circutils.errors import InputError, listing, unknown
from circutils.io.pairs import Prompts, read_prompts
from circutils.methods.activations import mean_over
from circutils.models.components import Components, component_sets
from circutils.models.model import Model
from circutils.results.scores import Scores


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
    table, metric = read_prompts(pairs), as_metric(metric)
    examples = tokenize(model, table, metric.score)
    sets, selections = component_sets(model, components), select(model, examples, positions)
    value: Activations | list[Ids]
    if not isinstance(by, str):
        value = Activations.from_vectors(model, by, sets.values())
    elif by == "zero":
        value = Activations.from_vectors(model, {})
    elif by == "mean":
        selections = [slice(1, None) if isinstance(s, slice) else s for s in selections]
        pool = [
            (prompt, s)
            for e, s in zip(examples, selections, strict=True)
            for prompt in (e.clean, e.corrupt)
            if prompt and (isinstance(s, slice) or aligned(s, len(e.clean), len(prompt)))
        ]
        if len({prompt for prompt, _ in pool}) < 2 and all(
            isinstance(s, tuple) and len(s) < 2 for s in selections
        ):
            raise InputError(
                "The mean of one token is that token: give more prompts, or vectors to ablate by."
            )
        value = mean_over(model, [prompt for prompt, _ in pool], [s for _, s in pool], batch_size)
    elif by == "resample":
        value = _partners(examples, selections, seed)
    else:
        raise unknown("ablation", by, ("zero", "mean", "resample"))
    clean = [e.clean for e in examples]
    before, after = sweep(
        model, table, examples, clean, metric, list(sets.values()), [selections], Change(value), batch_size
    )
    method = f"Ablation ({by if isinstance(by, str) else 'given vectors'})"
    return Scores.from_runs(list(sets), table.index, before, after, -1, method, metric.name, model.name)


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
    table, metric = read_prompts(pairs), as_metric(metric)
    examples = tokenize(model, table, metric.score)
    sets, places = component_sets(model, components), [select(model, examples, positions)]
    clean, change = [e.clean for e in examples], Change(Activations.from_vectors(model, {}), keep=factor)
    before, after = sweep(
        model, table, examples, clean, metric, list(sets.values()), places, change, batch_size
    )
    sign, method = 1 if factor > 1 else -1, f"Scaling (× {factor:g})"
    return Scores.from_runs(list(sets), table.index, before, after, sign, method, metric.name, model.name)


def _partners(examples: list[Example], selections: list[Selection], seed: int) -> list[Ids]:
    """For each clean prompt, a different prompt in which its selection means the same tokens."""
    by_length, rng = defaultdict(list), np.random.default_rng(seed)
    for prompt in dict.fromkeys(p for e in examples for p in (e.clean, e.corrupt) if p):
        by_length[len(prompt)].append(prompt)
    partners, alone = [], []
    for example, selection in zip(examples, selections, strict=True):
        pools = [pool for n, pool in by_length.items() if aligned(selection, len(example.clean), n)]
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
