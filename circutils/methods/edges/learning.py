"""Learn a ranking of edges whose best few reproduce the model's metric on every pair.

1. Start each edge's score at −log of its rank under EAP-IG.
2. Each step, draw a size k, and run the circuit of the k best edges on a few pairs.
3. Estimate what switching each edge would do to each pair's Huber distance from the full model's metric. The slope of
   that distance is taken half-way through the switch, or a strong edge would be dropped to mend a slight overshoot.
4. Move the scores near the k-th by that, with Adam. Its ε is large, so edges with tiny gradients stay where they are.
5. Average the late scores.

Related work: Edge Pruning (arXiv 2406.16778) and MAttr (arXiv 2609.25518).
"""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.checking import reading
from circutils.engine.metrics import MetricLike
from circutils.engine.progress import progress
from circutils.errors import InputError
from circutils.io.tables import Table
from circutils.methods.activations import measure
from circutils.methods.edges.attribution import attribute_edges
from circutils.methods.edges.balancing import balanced
from circutils.methods.edges.minibatches import BATCH_SIZE, Minibatches
from circutils.methods.edges.polishing import polished
from circutils.methods.edges.selection import Ranking
from circutils.methods.edges.tasks import Task
from circutils.models.model import Model
from circutils.results.circuits import Circuit, expect_shape
from circutils.results.scores import MAX_SCORES, Scores

_STEPS = 400
_START_PAIRS, _CHECKED_PAIRS = 96, 192  # for the first ranking, and for balancing
_TEMPERATURE, _LEARNING_RATE, _HUBER = 0.5, 0.25, 0.25
_MOBILE = 3  # times the typical size: how many edges move at half of Adam's speed or more


def learn_edges(
    model: Model,
    pairs: Table,
    sizes: tuple[int, int] = (20, 500),
    *,
    steps: int = _STEPS,
    start: Scores | None = None,
    balance: bool = True,
    metric: MetricLike = "logit_diff",
    unequal: str = "refuse",
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
) -> Scores:
    """Edge scores trained for circuits between the two `sizes`. They are positive, and only their order counts.

    Later edges keep the order of the attribution `start`, by default EAP-IG on up to 96 pairs. With `balance`, the
    helpful and the harmful ones among them are interleaved so that larger circuits have the full model's mean.
    Cost: for each step a forward and a backward pass on `batch_size` pairs, and for `balance` six on up to 192.
    """
    task = Task(model, pairs, metric, unequal)
    start = _start(task, sizes, steps, start, seed)
    learned = _train(task, start, sizes, steps, batch_size, seed)
    head = _ranking(start, learned).connected().order[: sizes[1]]
    tail = Ranking(start.unsigned()).order
    order = np.concatenate([head, tail[~np.isin(tail, head)]])
    if balance:
        order = balanced(
            task, _sample(task, _CHECKED_PAIRS, seed), order, start.to_series().to_numpy(), len(head)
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
    steps: int = _STEPS,
    start: Scores | None = None,
    metric: MetricLike = "logit_diff",
    unequal: str = "refuse",
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
) -> Circuit:
    """A pruned circuit of at most `size` edges, learned on these pairs as in `learn_edges`.

    One edge at the cut can move a small circuit's faithfulness by a tenth. So single edges are then swapped for others,
    where that lowers the per-pair and the mean error on some of these same pairs. With a learned ranking as `start`
    and no `steps`, that is all it does.
    """
    task, sizes = Task(model, pairs, metric, unequal), (max(1, size // 3), max(1, 4 * size))
    start = _start(task, sizes, steps, start, seed)
    circuit = _ranking(start, _train(task, start, sizes, steps, batch_size, seed)).connected().circuit(size)
    return polished(task, circuit, seed)


def _start(task: Task, sizes: tuple[int, int], steps: int, start: Scores | None, seed: int) -> Scores:
    if not 1 <= sizes[0] <= sizes[1] or steps < 0:
        raise InputError(
            f"Cannot learn sizes {sizes} in {steps} steps: give a rising pair of sizes from 1, and 0 or more steps."
        )
    if start is None:
        few = _sample(task, min(_START_PAIRS, MAX_SCORES // len(task.graph.index)), seed)
        return attribute_edges(task.model, few, metric=task.metric, per="pair")
    expect_shape(task.model, start.edge_graph(), task.graph)
    return replace(start, per_pair=start.per_pair.reindex(task.graph.index, fill_value=0.0))


def _ranking(start: Scores, scores: Tensor) -> Ranking:
    return Ranking(
        replace(start, per_pair=pd.DataFrame(scores.numpy(), start.per_pair.index), counts=None), "value"
    )


def _train(
    task: Task, start: Scores, sizes: tuple[int, int], steps: int, batch_size: int, seed: int
) -> Tensor:
    """The mean of the scores over the second half of learning."""
    rng, ranks = np.random.default_rng(seed), np.argsort(Ranking(start.unsigned()).order)
    scores = -torch.from_numpy(1 + ranks).float().log()
    optimiser = torch.optim.Adam([scores], lr=_LEARNING_RATE)
    n_mobile = min(round(_MOBILE * math.sqrt(sizes[0] * sizes[1])), len(scores))
    late = torch.zeros_like(scores)
    with reading(task.model, task.examples):
        minibatches, gap = Minibatches(task, batch_size), _gap(task, seed)
        for step in progress(range(steps), "step"):
            k = min(round(math.exp(rng.uniform(*np.log(sizes)))), len(scores) - 1)
            best = scores.topk(k + 1)
            is_in = torch.zeros(len(scores), dtype=torch.bool).index_fill(0, best.indices[:k], True)
            costs = _costs(minibatches, minibatches.draw(rng), is_in, gap)
            gate = torch.sigmoid((scores - best.values[-2:].mean()) / _TEMPERATURE)
            nearness = gate * (1 - gate)
            common = (nearness * costs).sum() / nearness.sum()  # which would move all scores together
            scores.grad = nearness * (costs - common)
            optimiser.param_groups[0] |= {
                "lr": _LEARNING_RATE * (1 - step / steps),
                "eps": _typical_gradient(optimiser, scores, step, n_mobile),
            }
            optimiser.step()
            late += scores * (step >= steps // 2)
    return late / (steps - steps // 2) if steps else scores


def _costs(minibatches: Minibatches, parts: list[tuple[int, ...]], is_in: Tensor, gap: float) -> Tensor:
    """For each edge, the batch's mean loss with it, less that without it."""
    mask, total = minibatches.task.graph.matrix(is_in.numpy()), torch.zeros(len(is_in))
    for rows in parts:
        distance, slopes = (x / gap for x in minibatches.linearised(rows, mask))
        half_way = distance + slopes * (0.5 - is_in.float())
        total += (half_way.clamp(-_HUBER, _HUBER) * slopes).sum(0)
    return total / sum(map(len, parts))


def _typical_gradient(optimiser: torch.optim.Adam, scores: Tensor, step: int, rank: int) -> float:
    """The size of the `rank`-th largest gradient, as Adam has it."""
    assert scores.grad is not None
    decay = optimiser.defaults["betas"][1]
    squares = optimiser.state[scores]["exp_avg_sq"] / (1 - decay**step) if step else scores.grad.square()
    return max(float(squares.topk(rank).values[-1].sqrt()), 1e-12)


def _sample(task: Task, n: int, seed: int) -> pd.DataFrame:
    return task.table.sample(min(n, len(task.table)), random_state=seed)


def _gap(task: Task, seed: int) -> float:
    """The typical distance between the clean and the corrupt run's metric, which scales the loss."""
    pairs = _sample(task, _START_PAIRS // 3, seed)
    corrupt = measure(task.model, pairs, task.metric, side="corrupt")
    clean = 0 if task.metric.needs_clean else measure(task.model, pairs, task.metric)
    return max(float((clean - corrupt).abs().mean()), 1e-9)
