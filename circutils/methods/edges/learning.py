"""Learn a ranking of edges, or one circuit, starting from EAP-IG."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.metrics import MetricLike
from circutils.io.tables import Table
from circutils.methods.circuits.minibatches import BATCH_SIZE
from circutils.methods.circuits.training import (
    START_PAIRS,
    STEPS,
    Rules,
    expect_plan,
    sample,
    sizes_around,
    train,
)
from circutils.methods.edges.attribution import attribute_edges
from circutils.methods.edges.balancing import balanced
from circutils.methods.edges.minibatches import EdgeBatches
from circutils.methods.edges.polishing import polished
from circutils.methods.edges.selection import Ranking
from circutils.methods.edges.skeletons import skeleton
from circutils.methods.edges.tasks import Task
from circutils.methods.paired import Spans, expect_same_spans
from circutils.models.model import Model
from circutils.results.circuits import Circuit, expect_shape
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
    and no `steps`, that is all it does.

    With `spans`, `size` counts an edge once for each span at which it is kept. A third of the edges then join the heads
    with the largest attributions to the input and the logits, the rest are learned, and none is swapped.
    """
    task = Task(model, pairs, metric, unequal, spans=_spans_for(start, spans))
    sizes = (max(1, 4 * size // 5), max(1, 5 * size // 4)) if task.spans else sizes_around(size)
    start = _start(task, sizes, steps, start, seed)
    learned = _learned(task, start, sizes, steps, batch_size, seed)
    circuit = _ranking(start, learned).connected().circuit(size)
    return circuit if task.spans else polished(task, circuit, seed)


def _learned(
    task: Task, start: Scores, sizes: tuple[int, int], steps: int, batch_size: int, seed: int
) -> Tensor:
    """Spans let a search do the model's work for it. Left free, it keeps just the path from the span that holds the answer,
    drops the heads that choose it, and turns an opposing head into a helpful one by feeding it the other span.

    So a skeleton of the strongest heads stays in the circuit, and no other edge into the logits gains by reversing its sign.
    """
    minibatches = EdgeBatches(task, batch_size)
    if not (task.spans and steps):
        return train(minibatches, start, sizes, steps, seed)
    mean, size = start.to_series().to_numpy(), start.unsigned().to_series().to_numpy()
    is_direct = np.broadcast_to(task.graph.outputs[..., None], task.graph.edges.shape)[task.graph.edges]
    is_clear = (np.abs(mean) > size / 2) & (mean < 0).any()  # a learned ranking has no signs
    signs = torch.from_numpy(np.sign(mean) * is_direct * is_clear)
    pinned = skeleton(start, min(round(math.sqrt(sizes[0] * sizes[1]) / 3), sizes[0]))
    return train(minibatches, start, sizes, steps, seed, Rules(torch.from_numpy(pinned), signs))


def _spans_for(start: Scores | None, spans: Spans) -> Spans:
    if start is None:
        return spans
    expect_same_spans(start.edge_graph(), spans)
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
