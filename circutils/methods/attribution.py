"""Attribution patching: the effect of every head, MLP or neuron, estimated from one backward pass.

1. Record each site's activation a′ on the corrupt prompt.
2. Trace its activation a on the clean prompt, and take the metric's gradient g there.
3. Score it as (a − a′) · g, summed over tokens.
"""

import math
from collections.abc import Collection, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.checking import finite, reading
from circutils.engine.ends import embed
from circutils.engine.frames import Frame
from circutils.engine.metrics import MetricLike, Readout
from circutils.engine.positions import Positions, select
from circutils.engine.recording import Wanted, record_run
from circutils.engine.tracing import Detached, RelP, Trace
from circutils.errors import InputError, choose
from circutils.io.tables import Table
from circutils.methods.paired import Pairs, Spans
from circutils.models import memory
from circutils.models.components import Components, every_site, list_components, site_sets
from circutils.models.model import Model
from circutils.progress import progress
from circutils.results.scores import MAX_SCORES, Scores
from circutils.sites import Point


class _Traced(NamedTuple):
    """One point in one batch, each [rows, recomputed columns, units, width]."""

    rows: list[int]
    point: Point
    clean: Tensor
    corrupt: Tensor
    gradient: Tensor
    chosen: Tensor  # [rows, spans or 1, recomputed columns]
    last: int  # the column of the prompt's last token

    def estimate(self) -> Tensor:
        """[rows, spans, units]."""
        products = ((self.clean - self.corrupt) * self.gradient).sum(-1)
        return self.chosen.to(products) @ products


def attribute(
    model: Model,
    pairs: Table,
    components: Components = "all",
    positions: Positions = "all",
    *,
    method: str = "auto",
    spans: Spans = None,
    metric: MetricLike = "logit_diff",
    unequal: str = "refuse",
    batch_size: int | None = None,
) -> Scores:
    """For each component or set, an estimate of `patch(direction="noise")`: positive supports the clean answer.

    `method="gradient"` uses the plain gradient, and `"relp"` the rules of relevance patching (arXiv 2508.21258).
    `"auto"` takes those for MLPs and neurons, which they help, and the gradient for the rest. With `spans`, labels are (component, span).
    Cost: two forward passes and a backward one for each method, however many components there are.
    """
    choose("method", method, ("auto", "relp", "gradient"))
    task, sets = Pairs(model, pairs, metric, unequal, spans), site_sets(model, components)
    sites, shape = every_site(sets), (len(task.spans) or 1, len(task.table))
    if len(sites) * math.prod(shape) > MAX_SCORES:
        raise InputError(f"That is more than {MAX_SCORES:,} scores: give fewer pairs or components.")
    points = {site.point for site in sites}
    by_relp = {p for p in points if method == "relp" or (method == "auto" and p[2] in ("mlp", "neuron"))}
    found: dict[Point, np.ndarray] = {}
    with reading(model, task.examples):
        plans = (RelP, by_relp), (Trace, points - by_relp)
        for traced in chain(*(_traces(task, plan, own, positions, batch_size) for plan, own in plans if own)):
            estimate = finite(model, traced.estimate()).cpu().numpy()
            if traced.point not in found:
                found[traced.point] = np.empty((estimate.shape[2], *shape), np.float32)
            found[traced.point][..., traced.rows] = estimate.T
    values = np.zeros((len(sets), *shape), np.float32)
    for total, members in zip(values, sets.values(), strict=True):
        for site in members:
            total += found[site.point][site.unit]
    name = "RelP" if by_relp == points else "Attribution patching"
    return _scores(task, list(sets), values, name)


def head_saliency(
    model: Model,
    pairs: Table,
    positions: Positions = "all",
    *,
    metric: MetricLike = "logit_diff",
    detach: bool = False,
    unequal: str = "refuse",
    batch_size: int | None = None,
) -> dict[str, Scores]:
    """Logit-derivative saliency (Pandere et al. 2026), from the gradient g at each head's output z on the clean run.

    `"eap"` is g · (z − z′) summed over `positions`, with z′ from the corrupt run: an estimate of noising that head.
    `"gradact"` is g · z and `"gradnorm"` is ‖g‖, both at the prompt's last token. With `detach`, no gradient passes
    through later attention, as in the authors' code. Cost: two forward passes and one backward.
    """
    task = Pairs(model, pairs, metric, unequal)
    found = np.empty((3, model.n_layers, model.n_heads, len(task.table)))
    points = [("a", layer, "z") for layer in range(model.n_layers)]
    with reading(model, task.examples):
        for traced in _traces(task, Detached if detach else Trace, points, positions, batch_size):
            z, gradient = traced.clean[:, traced.last], traced.gradient[:, traced.last]
            scores = torch.stack([traced.estimate()[:, 0], (gradient * z).sum(-1), gradient.norm(dim=-1)])
            found[:, traced.point[1]][..., traced.rows] = finite(model, scores).mT.cpu().numpy()
    heads = list_components(model, "heads")
    return {
        name: _scores(task, heads, values.reshape(len(heads), -1), f"Saliency ({name})")
        for name, values in zip(("eap", "gradact", "gradnorm"), found, strict=True)
    }


def _traces(
    task: Pairs, plan: type[Trace], points: Collection[Point], positions: Positions, batch_size: int | None
) -> Iterator[_Traced]:
    if task.metric.needs_clean:
        raise InputError(
            "KL has no gradient on the clean run, so everything would score 0: use another metric."
        )
    model, selections = task.model, select(task.model, task.examples, positions)
    for rows in progress(task.groups(batch_size, memory.backward_tokens(model))):
        batch, tokens, corrupt_tokens, width = task.lay_out(rows)
        corrupt = record_run(model, corrupt_tokens, Wanted(width, points))
        frame = Frame.of(model, tokens, tokens.width - width)
        trace = plan(frame, corrupt.keys_values, points)
        last = trace.run(embed(model, tokens.ids[:, -width:], frame.positions))
        readout = Readout.of(model, batch, task.table.iloc[rows], last)
        readout.norm = trace.norm
        gradients = task.gradients(readout, last, list(trace.values.values()))
        chosen = tokens.mask([selections[i] for i in rows], batch.reads)[:, None, -width:]
        if task.spans:
            spans = task.span_columns(rows, batch.reads, width)
            chosen = chosen & (spans[:, None] == torch.arange(len(task.spans))[:, None])
        for (point, clean), gradient in zip(trace.values.items(), gradients, strict=True):
            parts = clean.detach()[:, 0], corrupt.values[point][:, 0], gradient[:, 0]
            yield _Traced(rows, point, *parts, chosen, -batch.reads)


def _scores(task: Pairs, labels: list[str], values: np.ndarray, method: str) -> Scores:
    index = pd.Index(labels, name="component", tupleize_cols=False)
    if task.spans:
        index = pd.MultiIndex.from_product([index, task.spans], names=["component", "span"])
    table = pd.DataFrame(values.reshape(len(index), -1), index, task.table.index)
    return Scores(table, method, task.metric.name, task.model.name, task.experiment.dropped)
