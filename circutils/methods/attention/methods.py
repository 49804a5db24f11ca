"""Read how much heads attend along a relation, and set it. From Mąka et al. (arXiv 2412.11187).

Each function takes a translation model with aligned items, or a decoder-only model with prompts or pairs.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from circutils.engine.metrics import MetricLike, as_metric
from circutils.engine.sweeps import levels
from circutils.errors import InputError, choose, listing
from circutils.io.pairs import read_prompts
from circutils.methods.attention import decoders
from circutils.methods.attention.patterns import Run
from circutils.methods.attention.relations import Relation, as_relation
from circutils.methods.translation import scoring
from circutils.methods.translation.alignment import aligned_rows
from circutils.models.components import Components, component_sets, heads_of
from circutils.models.model import Model, Translator, expect_decoder
from circutils.results.scores import Scores

Relations = Relation | str | Mapping[Any, Relation | str]


def read_attention(
    model: Model, items: Any, relation: Relations, *, how: str = "max", batch_size: int | None = None
) -> Scores:
    """Each head's largest weight from a query to a key or, with `how="mass"`, a query's mean total on the keys.

    An item that lacks the relation has NaN, and does not count towards the mean. A dict of relations adds their
    labels as a first level. Cost: one forward pass.
    """
    choose("value of how", how, ("max", "mass"))
    relations = _relations(model, relation)
    if isinstance(model, Translator):
        values = scoring.weights(model, items, list(relations.values()), how, batch_size)
    else:
        items = read_prompts(items)
        values = decoders.weights(model, items, list(relations.values()), how, batch_size)
    labels = [(label, head) for label, r in relations.items() for head in heads_of(model, r.kind)]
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
    relations, runs = _relations(model, relation), dict[tuple[Any, ...], Run]()
    for at, (name, r) in enumerate(relations.items()):
        for label, heads in head_sets(model, components, r.kind).items():
            runs |= {(name, label, m): Run(at, heads, float(m)) for m in masses}
    labels = _index(list(runs), relation, ["component", "mass"])
    return _edit(
        model,
        items,
        list(relations.values()),
        list(runs.values()),
        labels,
        "Attention editing",
        1,
        metric,
        batch_size,
    )


def disable_heads(
    model: Model,
    items: Any,
    components: Components = "heads",
    *,
    metric: MetricLike | None = None,
    batch_size: int | None = None,
) -> Scores:
    """M(unedited) − M(edited), when each head or set attends equally to all that it can see: positive helps the answer."""
    sets, relations = component_sets(model, components), {"a": Relation("all", "all")}
    if isinstance(model, Translator):
        source = aligned_rows(model, items).source_ids.map(lambda ids: tuple(range(len(ids))))
        target = items.target_ids.map(lambda texts: tuple(range(max(map(len, texts)))))
        relations = {
            "e": Relation(source, source, "e"),
            "d": Relation(target, target, "d"),
            "c": Relation(target, source, "c"),
        }
    for heads in sets.values():
        _one_kind(heads, relations)
    kinds = sorted({heads[0][0] for heads in sets.values()})
    runs = [Run(kinds.index(heads[0][0]), heads, None) for heads in sets.values()]
    return _edit(
        model,
        items,
        [relations[k] for k in kinds],
        runs,
        list(sets),
        "Disabling heads",
        -1,
        metric,
        batch_size,
    )


def head_sets(model: Model, components: Components, kind: str) -> dict[Any, list[str]]:
    """`component_sets`, of one kind of head."""
    everything = isinstance(components, str) and components in ("heads", "all")
    sets = component_sets(model, heads_of(model, kind) if everything else components)
    for heads in sets.values():
        _one_kind(heads, [kind])
    return sets


def _one_kind(heads: Sequence[str], kinds: Collection[str]) -> None:
    if not heads:
        raise InputError("A set of heads is empty: name at least one in each.")
    kind = heads[0][0] if heads[0][0] in kinds else min(kinds)
    if wrong := [name for name in heads if name[0] != kind]:
        raise InputError(
            f"This edits heads such as {kind}0.h0, and not {listing(wrong)}: give heads of that kind."
        )


def _relations(model: Model, given: Relations) -> dict[Any, Relation]:
    if not isinstance(model, Translator):
        expect_decoder(model)
    relations = {k: as_relation(v) for k, v in (given if isinstance(given, Mapping) else {"": given}).items()}
    if not relations or any(relation.kind not in model.attention for relation in relations.values()):
        raise InputError(
            f"{model.name} has attention of kind {listing(model.attention)}: give a Relation of such a kind."
        )
    return relations


def _index(labels: list[tuple[Any, ...]], given: Relations, names: list[str]) -> pd.Index:
    index = pd.MultiIndex.from_tuples(labels, names=["relation", *names])
    return index if isinstance(given, Mapping) else index.droplevel(0)


def _edit(
    model: Model,
    items: Any,
    relations: list[Relation],
    runs: list[Run],
    labels: Any,
    method: str,
    sign: int,
    metric: MetricLike | None,
    batch_size: int | None,
) -> Scores:
    if isinstance(model, Translator):
        if metric is not None:
            raise InputError("A translation model is scored by its margin: leave out the metric.")
        name, (before, after) = "margin", scoring.sweep(model, items, relations, runs, batch_size)
    else:
        items, resolved = read_prompts(items), as_metric("logit_diff" if metric is None else metric)
        name, (before, after) = (
            resolved.name,
            decoders.sweep(model, items, resolved, relations, runs, batch_size),
        )
    return Scores.from_runs(labels, items.index, before, after, sign, method, name, model.name)
