"""Edge Pruning (Bhaskar et al., arXiv 2406.16778) on circutils' engine, as a baseline. Its own code needs CUDA.

Each edge and each node has a hard-concrete gate. The loss is KL from the full model, plus a price on open gates that
holds their number to a target, which falls during training. The schedule follows the processor time that it is given.

The paper's multipliers act on the share of closed gates, and lag so far that its authors ask for sparsities above 1. With
them, thousands of gates stay open here, and the best 64 form no path. So we help it in four ways. The price follows the
logarithm of the number of open gates. That number is the expected one (Louizos et al. 2018), not that of one draw. Gates
start at log α = 4 in place of 10. And the learning rate is 0.25, since at the paper's 0.8 small batches shut needed gates.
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

_LEARNING_RATE, _OPEN = 0.25, 4.0  # the second is the first log α
_WARM_UP, _RAMP = 200 / 3000, 2500 / 3000  # the paper's steps, as shares of the time
_FIRST_PRICE, _PRICE_RATE = 1e-5, 40.0  # nats for a gate; how far its logarithm can move in the whole time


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
    optimiser, price, done = torch.optim.Adam([of_edges, of_nodes]), _FIRST_PRICE, 0.0
    steps, n_open, started = 0, int(edges.sum()), time.process_time()
    with reading(model, task.examples), torch.enable_grad():
        minibatches = EdgeBatches(task, batch_size)
        while (now := (time.process_time() - started) / seconds) < 1:
            soft = gates(of_edges, generator) * gates(of_nodes, generator) * edges
            expected = (chance_open(of_edges) * chance_open(of_nodes))[edges].sum()
            target = size * (edges.sum() / size) ** max(0, 1 - now / _RAMP) ** 2
            excess = float((expected.detach() / target).log().clamp(-1, 1))
            price *= math.exp(_PRICE_RATE * (now - done) * excess)
            loss, done = price * expected, now
            parts, mask = minibatches.draw(rng), (soft > 0).numpy()
            for rows in parts:
                paired, _, _ = minibatches.get(rows)
                readout = paired.readout.with_residual(run_circuit(task, paired, mask, soft[None]))
                loss = loss - task.metric.compute(readout).sum().cpu() / sum(map(len, parts))
            optimiser.zero_grad()
            loss.backward()
            rate = _LEARNING_RATE * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
            steps, n_open = steps + 1, int(mask.sum())
    openness = (torch.nn.functional.logsigmoid(of_edges) + torch.nn.functional.logsigmoid(of_nodes))[edges]
    scores = cu.Scores(
        pd.DataFrame(openness.detach().numpy(), graph.index), "Edge Pruning", "", model.name, graph=graph
    )
    return Pruned(Ranking(scores, "value").connected().circuit(size), steps, n_open)
