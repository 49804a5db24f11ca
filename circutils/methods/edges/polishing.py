"""Improve a circuit by swapping single edges: each pair's slopes propose a swap, and an exact run decides."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from circutils.engine.checking import reading
from circutils.methods.edges.minibatches import EdgeBatches
from circutils.methods.edges.tasks import Task
from circutils.progress import progress
from circutils.results.circuits import Circuit

_ROUNDS, _TRIES = 5, 4
_BATCHES, _BATCH_SIZE = 16, 12  # drawn afresh for each round
_CANDIDATES = 256  # edges that may leave, and as many that may enter


def polished(task: Task, circuit: Circuit, seed: int) -> Circuit:
    graph, rng = task.graph, np.random.default_rng(seed)
    is_in = torch.from_numpy(circuit.mask[graph.edges])
    with reading(task.model, task.examples):
        minibatches = EdgeBatches(task, _BATCH_SIZE)

        def exact_loss(is_in: Tensor) -> Tensor:
            pruned = graph.prune(graph.matrix(is_in.numpy()))[graph.edges]
            return _loss(torch.cat([minibatches.distances(rows, pruned) for rows in parts]))

        for _ in progress(range(_ROUNDS), "round"):
            parts = minibatches.draw(rng, _BATCHES)
            found = [minibatches.linearised(rows, is_in.numpy()) for rows in parts]
            distances, slopes = map(torch.cat, zip(*found, strict=True))
            best = _loss(distances)
            for swap in _swaps(distances, slopes, is_in):
                other = is_in.clone()
                other[swap] = ~other[swap]
                if (loss := exact_loss(other)) < best:
                    is_in, best = other, loss
    return replace(circuit, mask=graph.matrix(is_in.numpy())).prune()


def _loss(distances: Tensor) -> Tensor:
    """The per-pair error plus the error of the mean, over the first axis."""
    return distances.abs().mean(0) + distances.mean(0).abs()


def _swaps(distances: Tensor, slopes: Tensor, is_in: Tensor) -> list[Tensor]:
    """The most promising few, each an edge that leaves and one that enters. No edge is in two."""
    by_strength = slopes.abs().mean(0).argsort()
    leaving, entering = (
        by_strength[is_in[by_strength]][:_CANDIDATES],
        by_strength[~is_in[by_strength]][-_CANDIDATES:],
    )
    losses = _loss(distances[..., None] - slopes[:, leaving, None] + slopes[:, None, entering])
    swaps = []
    for _ in range(min(_TRIES, *losses.shape)):
        row, column = torch.unravel_index(losses.argmin(), losses.shape)
        swaps.append(torch.stack([leaving[row], entering[column]]))
        losses[row] = losses[:, column] = torch.inf
    return swaps
