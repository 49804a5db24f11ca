"""Learn a ranking of edges whose best few reproduce the model's metric on every pair.

1. Start each edge's score at −log of its rank under EAP-IG.
2. Each step, draw a size k, and run the circuit of the k best edges on a few pairs.
3. Pass the gradient straight through that choice, by a sigmoid around the k-th score, less the part that
   would move all scores together.
4. Minimise the Huber distance to the full model's metric pair by pair, so that overshooting earns nothing.

Related work: Edge Pruning (arXiv 2406.16778) and MAttr (arXiv 2609.25518).
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import batched

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from circutils.engine.batching import read_columns, row_limit
from circutils.engine.checking import reading
from circutils.engine.metrics import MetricLike, evaluate
from circutils.engine.progress import progress
from circutils.errors import InputError
from circutils.io.tables import Table
from circutils.methods.activations import measure
from circutils.methods.edges.attribution import attribute_task
from circutils.methods.edges.evaluation import evaluate_circuits
from circutils.methods.edges.runs import run_circuit
from circutils.methods.edges.selection import Ranking
from circutils.methods.edges.states import State
from circutils.methods.edges.tasks import Paired, Task
from circutils.models import memory
from circutils.models.model import Model
from circutils.results.circuits import Circuit
from circutils.results.graph import INPUT
from circutils.results.scores import Scores

_STEPS, _BATCH_SIZE = 600, 6
_START_PAIRS = 96  # for the first ranking
_CANDIDATES, _CHOICE_PAIRS = 12, 192  # circuits that `learn_circuit` chooses among, and on how many pairs
_TEMPERATURE, _LEARNING_RATE, _HUBER = 0.5, 0.25, 0.25


def learn_edges(
    model: Model,
    pairs: Table,
    sizes: tuple[int, int] = (20, 2000),
    *,
    steps: int = _STEPS,
    metric: MetricLike = "logit_diff",
    unequal: str = "refuse",
    batch_size: int = _BATCH_SIZE,
    seed: int = 0,
) -> Scores:
    """Edge scores trained for circuits between the two `sizes`. They are positive, and only their order counts.

    Cost: EAP-IG on up to 96 pairs, and for each step a forward and a backward pass on `batch_size` pairs.
    """
    return next(_rankings(Task(model, pairs, metric, unequal), sizes, steps, batch_size, seed))


def _rankings(task: Task, sizes: tuple[int, int], steps: int, batch_size: int, seed: int) -> Iterator[Scores]:
    """The ranking at several steps of the second half of learning, from the last backwards, each built on demand."""
    rng, late = np.random.default_rng(seed), set(np.linspace(steps // 2, steps, _CANDIDATES, dtype=int))
    edges = torch.from_numpy(task.graph.edges)
    if not 1 <= sizes[0] <= sizes[1] or steps < 0:
        raise InputError(
            f"Cannot learn sizes {sizes} in {steps} steps: give a rising pair of sizes from 1, and 0 or more steps."
        )
    few = Task(task.model, _sample(task, _START_PAIRS, seed), task.metric, "refuse")
    with reading(task.model, task.examples):
        start = attribute_task(few, [0.1, 0.3, 0.5, 0.7, 0.9], None, None)
        scores = (
            -torch.tensor(start.to_series().abs().rank(method="first", ascending=False).to_numpy())
            .float()
            .log()
        )
        optimiser = torch.optim.Adam([scores], lr=_LEARNING_RATE)
        recordings, gap = _Recordings(task, batch_size), _gap(few)
        found = []
        for step in progress(range(steps), "step"):
            found += [scores.clone()] if step in late else []
            parts = recordings.draw(rng)
            k = min(round(math.exp(rng.uniform(*np.log(sizes)))), len(scores) - 1)
            best, mask = scores.topk(k + 1), torch.zeros_like(edges)
            mask[edges] = torch.zeros(len(scores), dtype=torch.bool).index_fill(0, best.indices[:k], True)
            gradient = _gradient(task, recordings, parts, mask, gap)[edges]
            gate = torch.sigmoid((scores - best.values[-2:].mean()) / _TEMPERATURE)
            slope = gate * (1 - gate)
            scores.grad = slope * (gradient - (slope * gradient).sum() / slope.sum())
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
            optimiser.step()
    counts = pd.Series({"all": len(task.table)})
    learned = replace(start, method="Learned ranking", counts=counts, dropped=tuple(task.experiment.dropped))
    for values in [scores, *reversed(found)]:
        yield replace(
            learned, per_pair=pd.DataFrame({"all": values.double().exp().numpy()}, start.per_pair.index)
        )


def _sample(task: Task, n: int, seed: int) -> pd.DataFrame:
    return task.table.sample(min(n, len(task.table)), random_state=seed)


def _gap(task: Task) -> float:
    """The typical distance between the clean and the corrupt run's metric, which scales the loss."""
    corrupt = measure(task.model, task.table, task.metric, side="corrupt")
    clean = 0 if task.metric.needs_clean else measure(task.model, task.table, task.metric)
    return max(float((clean - corrupt).abs().mean()), 1e-9)


class _Recordings:
    """The batches of `batch_size` pairs, each in parts that fit one backward pass. As many are kept as memory allows."""

    def __init__(self, task: Task, batch_size: int) -> None:
        self.task, self.kept = task, dict[tuple[int, ...], tuple[Paired, Tensor]]()
        self.room = memory.budget(task.model)
        # Pairs that recompute alike go together, since a batch costs what its longest does.
        order = sorted(
            range(len(task.table)), key=lambda row: (task.recomputed[row], len(task.examples[row].clean))
        )
        self.batches = np.array_split(order, math.ceil(len(order) / row_limit(batch_size, _BATCH_SIZE)))

    def draw(self, rng: np.random.Generator) -> list[tuple[int, ...]]:
        rows = self.batches[rng.integers(len(self.batches))].tolist()
        longest = max(self.task.recomputed[row] + read_columns(self.task.examples[row]) for row in rows)
        most_tokens = min(memory.backward_tokens(self.task.model), self.task.source_tokens)
        return list(batched(rows, max(1, most_tokens // longest), strict=False))

    def get(self, rows: tuple[int, ...]) -> tuple[Paired, Tensor]:
        """The recorded runs, and the full model's metric."""
        if rows in self.kept:
            return self.kept[rows]
        paired = self.task.pair(list(rows))
        paired.clean = State(
            {INPUT: paired.clean.written[INPUT]}, {}
        )  # all that a run from the absent one reads
        full = evaluate(self.task.metric, paired.readout)
        # A pair that is longer than a backward pass should be needs the room itself.
        is_short = paired.frame.positions.numel() <= memory.backward_tokens(self.task.model)
        if is_short and (size := _size(paired)) < self.room:
            self.kept[rows], self.room = (paired, torch.from_numpy(full)), self.room - size
        return paired, torch.from_numpy(full)


def _gradient(
    task: Task, recordings: _Recordings, parts: list[tuple[int, ...]], mask: Tensor, gap: float
) -> Tensor:
    """Of one batch's loss with respect to the mask. Each part is freed before the next is recorded."""
    total = torch.zeros(mask.shape)
    for rows in parts:
        total += _gradient_of_part(task, *recordings.get(rows), mask, gap)
    return total / sum(map(len, parts))


@torch.enable_grad()
def _gradient_of_part(task: Task, paired: Paired, full: Tensor, mask: Tensor, gap: float) -> Tensor:
    soft = mask.float().requires_grad_()
    last = run_circuit(task, paired, mask.numpy(), soft * torch.from_numpy(task.graph.edges))
    value = task.metric.compute(paired.readout.with_residual(last))
    loss = F.huber_loss(value / gap, full.to(value) / gap, delta=_HUBER, reduction="sum")
    return task.gradient_of(loss, [soft])[0]


def _size(paired: Paired) -> int:
    """The bytes that a recorded batch holds."""
    absent = paired.absent
    groups = [*paired.past.values(), *absent.base.values(), *absent.qkv.values()]
    tensors = [*absent.written.values(), *absent.streams.values(), *(part for own in groups for part in own)]
    return sum({t.data_ptr(): t.nbytes for t in tensors}.values())


def learn_circuit(
    model: Model,
    pairs: Table,
    size: int = 100,
    *,
    steps: int = _STEPS,
    metric: MetricLike = "logit_diff",
    unequal: str = "refuse",
    batch_size: int = _BATCH_SIZE,
    seed: int = 0,
) -> Circuit:
    """A pruned circuit of at most `size` edges, learned on these pairs as in `learn_edges`.

    One edge at the cut can move a small circuit's faithfulness by a tenth. So the circuits of several late steps
    are run on some of these same pairs, and the one with the least per-pair and mean error is returned.
    """
    task = Task(model, pairs, metric, unequal)
    rankings = _rankings(task, (max(1, size // 2), max(1, 2 * size)), steps, batch_size, seed)
    circuits = [_of_size(Ranking(scores), size) for scores in rankings]
    found = evaluate_circuits(
        model, _sample(task, _CHOICE_PAIRS, seed), dict(enumerate(circuits)), metric=metric
    )
    return circuits[(found.error + 2 * (found.value - 1).abs()).fillna(np.inf).argmin()]


def _of_size(ranking: Ranking, size: int) -> Circuit:
    circuit = ranking.circuit(size)
    for n in range(size + 1, min(2 * size, len(ranking.values)) + 1):  # make up for what pruning took
        if len(circuit) == size or len(larger := ranking.circuit(n)) > size:
            break
        circuit = larger
    return circuit
