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
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from circutils.engine.metrics import MetricLike
from circutils.engine.replay import reading
from circutils.engine.sweeps import evaluate, progress
from circutils.errors import InputError
from circutils.io.tables import Table
from circutils.methods.edges.attribution import attribute
from circutils.methods.edges.evaluation import evaluate_circuits
from circutils.methods.edges.paired import Paired, Task
from circutils.methods.edges.runs import run_circuit
from circutils.methods.edges.selection import Ranking
from circutils.models.model import Model
from circutils.results.circuits import Circuit
from circutils.results.scores import Scores

_STEPS, _BATCH_SIZE = 600, 6
_START_PAIRS = 96  # for the first ranking
_CANDIDATES, _CHOICE_PAIRS = 12, 192  # circuits that `learn_circuit` chooses among, and on how many pairs
_KEPT_BYTES = 1 << 30  # of recorded batches; the rest are recorded again when they come up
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
    with reading(task.model):
        start = attribute(few, [0.1, 0.3, 0.5, 0.7, 0.9], None, None)
        scores = (
            -torch.tensor(start.to_series().abs().rank(method="first", ascending=False).to_numpy())
            .float()
            .log()
        )
        optimiser = torch.optim.Adam([scores], lr=_LEARNING_RATE)
        groups = task.groups(batch_size, pad=False)  # a step is one batch, so padding would save no pass
        kept, gaps = dict[int, tuple[Paired, Any]](), list[float]()
        weights = np.array([len(rows) for rows in groups]) / len(task.table)
        found = []
        for step in progress(range(steps), "step"):
            found += [scores.clone()] if step in late else []
            at = rng.choice(len(groups), p=weights)
            paired, full = kept.get(at) or _recorded(task, groups[at], gaps)
            if (len(kept) + 1) * _size(paired) < _KEPT_BYTES:
                kept[at] = paired, full
            k = min(round(math.exp(rng.uniform(*np.log(sizes)))), len(scores) - 1)
            best, mask = scores.topk(k + 1), torch.zeros_like(edges)
            mask[edges] = torch.zeros(len(scores), dtype=torch.bool).index_fill(0, best.indices[:k], True)
            with torch.enable_grad():
                soft = mask.float().requires_grad_()
                value = task.metric.compute(
                    paired.read(run_circuit(task, paired, mask.numpy(), soft * edges)[:, None])
                )
                gap = max(sum(gaps) / len(gaps), 1e-9)
                loss = F.huber_loss(value / gap, full.to(value) / gap, delta=_HUBER)
                gradient = task.gradient_of(loss, [soft])[0][edges]
            gate = torch.sigmoid((scores - best.values[-2:].mean()) / _TEMPERATURE)
            slope = gate * (1 - gate)
            scores.grad = slope * (gradient - (slope * gradient).sum() / slope.sum())
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
            optimiser.step()
    counts = pd.Series({"all": len(task.table)})
    learned = replace(start, method="Learned ranking", counts=counts, dropped=tuple(task.dropped))
    for values in [scores, *reversed(found)]:
        yield replace(
            learned, per_pair=pd.DataFrame({"all": values.double().exp().numpy()}, start.per_pair.index)
        )


def _sample(task: Task, n: int, seed: int) -> pd.DataFrame:
    return task.table.sample(min(n, len(task.table)), random_state=seed)


def _recorded(task: Task, rows: list[int], gaps: list[float]) -> tuple[Paired, torch.Tensor]:
    """A batch and its full model's metric. Its gaps between clean and corrupt join `gaps`, to scale the loss."""
    paired = task.pair(rows)
    full = evaluate(task.metric, paired.readout)
    corrupt = evaluate(task.metric, paired.read(paired.absent.last[:, None]))
    gaps.append(float(np.abs(full - corrupt).mean()))
    return paired, torch.from_numpy(full)


def _size(paired: Paired) -> int:
    """Roughly the bytes that a recorded batch holds."""
    past = sum(part.untyped_storage().nbytes() for layer in paired.past for part in layer or ())
    return past + 6 * sum(value.nbytes for value in paired.clean.written.values())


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
