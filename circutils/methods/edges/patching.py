"""Exact patching of edges, and of the direct paths from senders to receivers."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from circutils.engine.checking import reading
from circutils.engine.metrics import MetricLike
from circutils.errors import InputError, choose, unknown
from circutils.io.tables import Table
from circutils.methods.edges.runs import measure_masks
from circutils.methods.edges.tasks import Paired, Task
from circutils.methods.paired import Spans
from circutils.models.components import Components, site_sets
from circutils.models.model import Model
from circutils.results.graph import Graph
from circutils.results.scores import Scores
from circutils.sites import standard


def patch_edges(
    model: Model,
    pairs: Table,
    edges: Iterable[str] | Mapping[Any, Iterable[str]],
    direction: str = "noise",
    *,
    metric: MetricLike = "logit_diff",
    spans: Spans = None,
    unequal: str = "refuse",
    batch_size: int | None = None,
) -> Scores:
    """The exact effect of each edge, or of each labelled set of edges; positive supports the clean answer.

    `"noise"` gives the edge its corrupt value in the clean run, which is what `attribute_edges` estimates.
    `"denoise"` gives it its clean value in the corrupt run. Everything after it is recomputed. Cost: two
    forward passes, and for each edge the layers from its destination on.
    """
    choose("direction", direction, ("denoise", "noise"))
    task = Task(model, pairs, metric, unequal, spans=getattr(edges, "graph", None) or spans)
    sets: Mapping[Any, Iterable[str]] = (
        edges
        if isinstance(edges, Mapping)
        else {name: [name] for name in ([edges] if isinstance(edges, str) else edges)}
    )
    if not sets:
        raise InputError("No edges were given: pass a list of names.")
    places = [task.graph.locate(names) for names in [[], *sets.values()]]

    def without(place: Any) -> np.ndarray:
        mask = task.graph.edges.copy()
        mask[place] = False
        return mask

    def measure(paired: Paired) -> np.ndarray:
        if direction == "denoise":
            paired = replace(paired, clean=paired.absent, absent=paired.clean)
        return measure_masks(task, paired, map(without, places), [task.metric])[0]

    values = np.empty((len(places), len(task.table)))
    with reading(model, task.examples):
        for rows, found in task.each_batch(batch_size, measure):
            values[:, rows] = found
    sign, method = 1 if direction == "denoise" else -1, f"Edge patching ({direction})"
    scores = task.experiment.scores(list(sets), (values[0], values[1:]), sign, method)
    return (
        scores
        if isinstance(edges, Mapping)
        else replace(scores, per_pair=scores.per_pair.rename_axis("edge"), graph=task.graph)
    )


def patch_paths(
    model: Model,
    pairs: Table,
    senders: Components = "heads",
    receivers: str | Iterable[str] = "logits",
    direction: str = "noise",
    **options: Any,
) -> Scores:
    """Path patching (Wang et al. 2023): each sender's effect through its direct paths to the receivers.

    A receiver is `logits`, an MLP, a head's `<q>`, `<k>` or `<v>` input, or a head, for all three. With
    grouped K/V, a head's key or value input is its group's. No head or MLP in between sees the change, and
    a sender that comes after every receiver scores 0. Options as in `patch_edges`.
    """
    if options.get("spans"):
        raise InputError("Paths are patched at every token: for spans, name the edges to `patch_edges`.")
    graph = Graph.of(model)
    into = np.zeros(len(graph.destinations), dtype=bool)
    for name in map(standard, [receivers] if isinstance(receivers, str) else receivers):
        name = re.sub(r"\.([qkv])$", r"<\1>", name)
        head, _, kind = name.partition("<")
        if name in graph.destinations:
            into[graph.destinations.index(name)] = True
        elif head[:1] == "a" and head in graph.sources and kind in ("", "k>", "v>"):
            into |= graph.feeds[:, graph.sources.index(head)] & np.char.endswith(graph.destinations, kind)
        else:
            raise unknown("receiver", name, graph.destinations)
    sets = {}
    for label, sites in site_sets(model, senders, ("z", "mlp", "resid")).items():
        names = [site.name().replace("r0", "input") for site in sites]
        if stray := [name for name in names if name not in graph.sources]:
            raise unknown("sender", stray[0], graph.sources)
        sets["input" if label == "r0" else label] = graph.names(
            graph.edges & into[:, None] & np.isin(graph.sources, names)
        )
    return replace(
        patch_edges(model, pairs, sets, direction, **options), method=f"Path patching ({direction})"
    )
