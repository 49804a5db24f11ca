"""Edge Pruning (Bhaskar et al., arXiv 2406.16778) on circutils' engine, as a baseline. Its own code needs CUDA.

Each edge and each node has a hard-concrete gate. The loss is KL from the full model, plus a Lagrangian that holds the
gates' sparsity to a target, which rises during training. The schedule follows the processor time that it is given.

Three changes help it in a short run, where its gates would otherwise not close. They start at log α = 4 in place of 10.
The sparsity is that expected of the gates (Louizos et al. 2018), not that of one draw. And the multipliers move as far
as they would in the paper's 3,000 steps.
"""

import math
import time
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import circutils as cu
from circutils.engine.checking import reading
from circutils.methods.edges.minibatches import EdgeBatches
from circutils.methods.edges.runs import run_circuit
from circutils.methods.edges.selection import Ranking
from circutils.methods.edges.tasks import Task

_LEARNING_RATE, _OPEN = 0.8, 4.0  # the paper's rate; the first log α
_STEPS = 3000  # the paper's
_WARM_UP, _RAMP = 200 / _STEPS, 2500 / _STEPS  # here shares of the time


class Pruned(NamedTuple):
    circuit: cu.Circuit
    steps: int
    open_gates: int  # at the last step


def gates(log_alpha: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.rand(log_alpha.shape, generator=generator).logit(1e-6)
    return (1.2 * torch.sigmoid((noise + log_alpha) / (2 / 3)) - 0.1).clamp(0, 1)


def chance_open(log_alpha: Tensor) -> Tensor:
    return torch.sigmoid(log_alpha + 2 / 3 * math.log(11))


def prune_edges(
    model: cu.Model, pairs: pd.DataFrame, size: int, seconds: float, batch_size: int = 6, seed: int = 0
) -> Pruned:
    """The `size` edges whose gates are most open, kept connected as circutils keeps its own."""
    task = Task(model, pairs, "kl", "refuse")
    graph, edges = task.graph, torch.from_numpy(task.graph.edges)
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    of_edges, of_nodes = (
        torch.full(shape, _OPEN, requires_grad=True) for shape in (edges.shape, edges.shape[1:])
    )
    multipliers = torch.zeros(2, requires_grad=True)
    optimiser = torch.optim.Adam([of_edges, of_nodes])
    optimiser.add_param_group({"params": [multipliers], "maximize": True})
    steps, n_open, started = 0, int(edges.sum()), time.process_time()
    with reading(model, task.examples), torch.enable_grad():
        minibatches = EdgeBatches(task, batch_size)
        while (done := (time.process_time() - started) / seconds) < 1:
            soft = gates(of_edges, generator) * gates(of_nodes, generator) * edges
            expected = (chance_open(of_edges) * chance_open(of_nodes))[edges].sum()
            excess = (expected - size) / edges.sum() - (1 - size / edges.sum()) * max(0, 1 - done / _RAMP)
            loss = multipliers[0] * excess + multipliers[1] * excess**2
            parts, mask = minibatches.draw(rng), (soft > 0).numpy()
            for rows in parts:
                paired, _, _ = minibatches.get(rows)
                readout = paired.readout.with_residual(run_circuit(task, paired, mask, soft[None]))
                loss = loss - task.metric.compute(readout).sum().cpu() / sum(map(len, parts))
            optimiser.zero_grad()
            loss.backward()
            rate = _LEARNING_RATE * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
            optimiser.param_groups[0]["lr"] = rate
            optimiser.param_groups[1]["lr"] = rate * _STEPS * done / max(1, steps)
            optimiser.step()
            steps, n_open = steps + 1, int(mask.sum())
    openness = (torch.nn.functional.logsigmoid(of_edges) + torch.nn.functional.logsigmoid(of_nodes))[edges]
    scores = cu.Scores(
        pd.DataFrame(openness.detach().numpy(), graph.index), "Edge Pruning", "", model.name, graph=graph
    )
    return Pruned(Ranking(scores, "value").connected().circuit(size), steps, n_open)
