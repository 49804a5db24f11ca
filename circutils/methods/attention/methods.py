"""Read how much heads attend along a relation, and set it. From Mąka et al. (arXiv 2412.11187).

Each function takes a translation model with aligned items, or a decoder-only model with prompts or pairs.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.batching import Batch, batches
from circutils.engine.changes import Force, uniform
from circutils.engine.checking import finite, reading
from circutils.engine.edits import Edit
from circutils.engine.metrics import MetricLike
from circutils.engine.positions import Place, select
from circutils.engine.recording import Wanted, record_run
from circutils.engine.tokens import Example, tokenize
from circutils.errors import InputError, choose, listing
from circutils.io.pairs import read_prompts
from circutils.methods.attention.relations import Relation, as_relation
from circutils.methods.attention.weights import weight
from circutils.methods.experiments import Experiment, levels, sets_to_sweep
from circutils.methods.translation import scoring
from circutils.methods.translation.alignment import aligned_rows
from circutils.models.components import Components, Sets, list_sites, name_of
from circutils.models.model import Model, expect_model
from circutils.progress import progress
from circutils.results.scores import Scores
from circutils.sites import Point, Site

type Relations = Relation | str | Mapping[Any, Relation | str]


def read_attention(
    model: Model, items: Any, relation: Relations, *, how: str = "max", batch_size: int | None = None
) -> Scores:
    """Each head's largest weight from a query to a key or, with `how="mass"`, a query's mean total on the keys.

    An item that lacks the relation has NaN, and does not count towards the mean. A dict of relations adds their
    labels as a first level. Cost: one forward pass.
    """
    choose("value of how", how, ("max", "mass"))
    relations = _relations(model, relation)
    if model.translates:
        values = scoring.weights(model, items, list(relations.values()), how, batch_size)
    else:
        items = read_prompts(items)
        values = _weights(model, items, list(relations.values()), how, batch_size)
    labels = [(label, head) for label, r in relations.items() for head in head_sets(model, "heads", r.kind)]
    table = pd.DataFrame(
        np.concatenate(values, axis=None).reshape(len(labels), -1),
        _index(labels, relation, ["component"]),
        items.index,
    )
    return Scores(table, "Attention", "largest weight" if how == "max" else "attention mass", model.name)


def set_attention(
    model: Model,
    items: Any,
    relation: Relations,
    mass: float | Sequence[float] = 0.99,
    components: Components = "heads",
    *,
    metric: MetricLike | None = None,
    batch_size: int | None = None,
) -> Scores:
    """M(edited) − M(unedited), when each head or set of heads gives the relation's keys this `mass`, in equal shares.

    The other keys keep their proportions, and a masked key stays masked. Labels are (component, mass), after the
    relation's label if there is a dict of them. M is the margin of `contrast`, or for a decoder-only model the
    `metric`. Cost: a forward pass, and for each edit the layers and tokens after it.
    """
    masses = levels("mass", mass)
    if not all(0 < m < 1 for m in masses):
        raise InputError(f"The mass is {mass}: give numbers between 0 and 1, such as 0.01 and 0.99.")
    edits = {
        (name, label, m): Edit(_scores_of(heads), Force(float(m)), own)
        for name, own in _relations(model, relation).items()
        for label, heads in head_sets(model, components, own.kind).items()
        for m in masses
    }
    labels = _index(list(edits), relation, ["component", "mass"])
    return _sweep(model, items, list(edits.values()), labels, "Attention editing", 1, metric, batch_size)


def disable_heads(
    model: Model,
    items: Any,
    components: Components = "heads",
    *,
    metric: MetricLike | None = None,
    batch_size: int | None = None,
) -> Scores:
    """M(unedited) − M(edited), when each head or set attends equally to all that it can see: positive helps the answer."""
    sets = sets_to_sweep(
        model, "heads" if isinstance(components, str) and components == "all" else components
    )
    relations = {"a": Relation("all", "all")}
    if model.translates:
        source = aligned_rows(model, items).source_ids.map(lambda ids: tuple(range(len(ids))))
        target = items.target_ids.map(lambda texts: tuple(range(max(map(len, texts)))))
        relations = {
            "e": Relation(source, source, "e"),
            "d": Relation(target, target, "d"),
            "c": Relation(target, source, "c"),
        }
    for heads in sets.values():
        _one_kind(model, heads, relations)
    edits = [Edit(_scores_of(heads), uniform, relations[heads[0].stack]) for heads in sets.values()]
    return _sweep(model, items, edits, list(sets), "Disabling heads", -1, metric, batch_size)


def head_sets(model: Model, components: Components, kind: str) -> Sets:
    """Labelled sets of heads, all of one kind of attention."""
    if isinstance(components, str) and components in ("heads", "all", "patterns"):
        return {site.name(): [site] for site in list_sites(model, "heads") if site.stack == kind}
    sets = sets_to_sweep(model, components)
    for heads in sets.values():
        _one_kind(model, heads, [kind])
    return sets


def _scores_of(heads: list[Site]) -> frozenset[Site]:
    return frozenset(head._replace(kind="scores") for head in heads)


def _one_kind(model: Model, heads: Sequence[Site], kinds: Collection[str]) -> None:
    if not heads:
        raise InputError("A set of heads is empty: name at least one in each.")
    kind = heads[0].stack if heads[0].stack in kinds else min(kinds)
    if wrong := [
        name_of(model, site) for site in heads if site.stack != kind or site.kind not in ("z", "pattern")
    ]:
        raise InputError(
            f"This edits heads such as {kind}0.h0, and not {listing(wrong)}: give heads of that kind."
        )


def _relations(model: Model, given: Relations) -> dict[Any, Relation]:
    expect_model(model)
    relations = {k: as_relation(v) for k, v in (given if isinstance(given, Mapping) else {"": given}).items()}
    if not relations or any(relation.kind not in model.attention for relation in relations.values()):
        raise InputError(
            f"{model.name} has attention of kind {listing(model.attention)}: give a Relation of such a kind."
        )
    return relations


def _index(labels: list[tuple[Any, ...]], given: Relations, names: list[str]) -> pd.Index:
    index = pd.MultiIndex.from_tuples(labels, names=["relation", *names])
    return index if isinstance(given, Mapping) else index.droplevel(0)


def _place(model: Model, examples: list[Example], relation: Relation) -> Place:
    return Place(select(model, examples, relation.queries), keys=select(model, examples, relation.keys))


def _sweep(
    model: Model,
    items: Any,
    edits: list[Edit],
    labels: Any,
    method: str,
    sign: int,
    metric: MetricLike | None,
    batch_size: int | None,
) -> Scores:
    """The place of each edit is still a relation."""
    if model.translates:
        if metric is not None:
            raise InputError("A translation model is scored by its margin: leave out the metric.")
        before, after = scoring.sweep(model, items, edits, batch_size)
        return Scores.from_runs(labels, items.index, before, after, sign, method, "margin", model.name)
    experiment = Experiment.of(model, read_prompts(items), "logit_diff" if metric is None else metric)
    places = {
        relation: _place(model, experiment.examples, relation) for relation in {edit.place for edit in edits}
    }
    placed = [replace(edit, place=places[edit.place]) for edit in edits]
    return experiment.scores(labels, experiment.run(placed, batch_size), sign, method)


def _weights(
    model: Model, prompts: pd.DataFrame, relations: Sequence[Relation], how: str, batch_size: int | None
) -> list[np.ndarray]:
    """For each relation, its attention in each head of a decoder-only model: [layers, heads, prompts]."""
    examples = tokenize(model, prompts)
    places = [_place(model, examples, relation) for relation in relations]
    points = [("a", layer, "scores") for layer in range(model.n_layers)]
    found = np.empty((len(relations), model.n_layers, model.n_heads, len(prompts)))

    def along(masks: list[tuple[Tensor, Tensor]], _: Point, scores: Tensor) -> Tensor:
        return torch.stack([weight(scores, queries, keys, how) for queries, keys in masks])

    with reading(model, examples):
        for rows in progress(batches(model, [len(e.clean) for e in examples], batch_size)):
            batch = Batch([examples[i] for i in rows])
            tokens = batch.tokens([e.clean for e in batch.examples])
            own = [place.of_rows(rows) for place in places]
            masks = [(tokens.mask(place.target), tokens.mask(place.keys or [])) for place in own]
            width = max(batch.columns_from_first(queries) for queries, _ in masks)
            run = record_run(model, tokens, Wanted(width, points, reduce=partial(along, masks)))
            finite(model, run.last)
            found[..., rows] = torch.stack([run.values[point] for point in points], 1)
    return list(found)
