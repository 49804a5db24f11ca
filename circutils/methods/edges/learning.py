"""Learn a ranking of edges, or one circuit, starting from EAP-IG."""

from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from circutils.engine.metrics import MetricLike
from circutils.errors import InputError
from circutils.io.tables import Table
from circutils.methods.circuits.minibatches import BATCH_SIZE
from circutils.methods.circuits.training import START_PAIRS, STEPS, expect_plan, sample, sizes_around, train
from circutils.methods.edges.attribution import attribute_edges
from circutils.methods.edges.balancing import balanced
from circutils.methods.edges.minibatches import EdgeBatches
from circutils.methods.edges.polishing import polished
from circutils.methods.edges.selection import Ranking
from circutils.methods.edges.tasks import Task
from circutils.methods.paired import Spans
from circutils.models.model import Model
from circutils.results.circuits import Circuit, expect_shape
from circutils.results.graph import SpanGraph
from circutils.results.scores import MAX_SCORES, Scores

_CHECKED_PAIRS = 192  # for balancing


def learn_edges(
    model: Model,
    pairs: Table,
    sizes: tuple[int, int] = (20, 500),
    *,
    steps: int = STEPS,
    start: Scores | None = None,
    balance: bool = True,
    metric: MetricLike = "logit_diff",
    spans: Spans = None,
    unequal: str = "refuse",
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
) -> Scores:
    """Edge scores trained for circuits between the two `sizes`. They are positive, and only their order counts.

    Later edges keep the order of the attribution `start`, by default EAP-IG on up to 96 pairs. With `balance`, the
    helpful and the harmful ones among them are interleaved so that larger circuits have the full model's mean.
    Cost: for each step a forward and a backward pass on `batch_size` pairs, and for `balance` six on up to 192.
    """
    task = Task(model, pairs, metric, unequal, spans=_spans_for(start, spans))
    start = _start(task, sizes, steps, start, seed)
    learned = _learned(task, start, sizes, steps, batch_size, seed)
    head = _ranking(start, learned).connected().order[: sizes[1]]
    tail = Ranking(start.unsigned()).order
    order = np.concatenate([head, tail[~np.isin(tail, head)]])
    if balance:
        order = balanced(
            task, sample(task, _CHECKED_PAIRS, seed), order, start.to_series().to_numpy(), len(head)
        )
    table = pd.DataFrame({"all": 1 / (1 + np.argsort(order))}, task.graph.index)
    dropped, counts = task.experiment.dropped, pd.Series({"all": len(task.table)})
    return Scores(
        table, "Learned ranking", task.metric.name, model.name, dropped, counts=counts, graph=task.graph
    )


def learn_circuit(
    model: Model,
    pairs: Table,
    size: int = 100,
    *,
    steps: int = STEPS,
    start: Scores | None = None,
    metric: MetricLike = "logit_diff",
    spans: Spans = None,
    unequal: str = "refuse",
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
) -> Circuit:
    """A pruned circuit of at most `size` edges, learned on these pairs as in `learn_edges`.

    One edge at the cut can move a small circuit's faithfulness by a tenth. So single edges are then swapped for others,
    where that lowers the per-pair and the mean error on some of these same pairs. With a learned ranking as `start`
    and no `steps`, that is all it does. With `spans`, `size` counts an edge once for each span at which it is kept.
    """
    task = Task(model, pairs, metric, unequal, spans=_spans_for(start, spans))
    sizes = (max(1, size // 2), max(1, 5 * size // 2)) if task.spans else sizes_around(size)
    start = _start(task, sizes, steps, start, seed)
    learned = _learned(task, start, sizes, steps, batch_size, seed)
    return polished(task, _ranking(start, learned).connected().circuit(size), seed)


def _learned(
    task: Task, start: Scores, sizes: tuple[int, int], steps: int, batch_size: int, seed: int
) -> Tensor:
    """With spans, half the steps learn which edges, and the rest learn where.

    Given both choices at once, a search lets the spans do the model's work: it keeps just the path from the span that
    holds the answer, and needs none of the heads that decide between the candidates.
    """
    minibatches = EdgeBatches(task, batch_size)
    if not (task.spans and steps):
        return train(minibatches, start, sizes, steps, seed)
    plain, by_span = (
        task.graph.plain,
        start.per_pair.to_numpy().reshape(len(task.spans), -1, start.per_pair.shape[1]),
    )
    anywhere = replace(
        start, per_pair=pd.DataFrame(by_span.sum(0), plain.index, start.per_pair.columns), graph=plain
    )
    learned = train(minibatches.over(plain), anywhere, sizes, steps // 2, seed)
    ranks = np.argsort(_ranking(anywhere, learned).connected().order)
    strength = np.abs(by_span).mean(2)
    shares = strength / strength.sum(0).clip(1e-30)
    placed = replace(
        start, per_pair=pd.DataFrame((shares / (1 + ranks)).ravel(), task.graph.index), counts=None
    )
    allowed = np.tile(ranks < sizes[1], len(task.spans))
    return train(minibatches, placed, sizes, steps - steps // 2, seed, allowed)


def _spans_for(start: Scores | None, spans: Spans) -> Spans:
    if start is None:
        return spans
    if spans and not isinstance(start.graph, SpanGraph):
        raise InputError(
            "The scores to start from have no spans: make them with the same `spans`, or leave them out."
        )
    return start.edge_graph()


def _start(task: Task, sizes: tuple[int, int], steps: int, start: Scores | None, seed: int) -> Scores:
    expect_plan(sizes, steps)
    if start is None:
        few = sample(task, min(START_PAIRS, MAX_SCORES // len(task.graph.index)), seed)
        return attribute_edges(task.model, few, metric=task.metric, per="pair", spans=task.graph)
    expect_shape(task.model, start.edge_graph().plain, task.graph.plain)
    return replace(start, per_pair=start.per_pair.reindex(task.graph.index, fill_value=0.0))


def _ranking(start: Scores, scores: Tensor) -> Ranking:
    return Ranking(
        replace(start, per_pair=pd.DataFrame(scores.numpy(), start.per_pair.index), counts=None), "value"
    )
