"""Small batches of recorded pairs, and each pair's gradient with respect to a circuit's edges."""

import math
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from circutils.engine.batching import read_columns, row_limit
from circutils.engine.metrics import evaluate
from circutils.methods.edges.runs import run_circuit
from circutils.methods.edges.states import State
from circutils.methods.edges.tasks import Paired, Task
from circutils.models import memory
from circutils.results.graph import INPUT

BATCH_SIZE = 6


class Minibatches:
    """The batches of `batch_size` pairs, each in parts that fit one backward pass. As many are kept as memory allows."""

    def __init__(self, task: Task, batch_size: int) -> None:
        self.task, self.kept = task, dict[tuple[int, ...], tuple[Paired, Tensor]]()
        self.room = memory.budget(task.model)
        # Pairs that recompute alike go together, since a batch costs what its longest does.
        order = sorted(
            range(len(task.table)), key=lambda row: (task.recomputed[row], len(task.examples[row].clean))
        )
        self.batches = np.array_split(order, math.ceil(len(order) / row_limit(batch_size, BATCH_SIZE)))

    def draw(self, rng: np.random.Generator, n_batches: int = 1) -> list[tuple[int, ...]]:
        """The parts of so many different batches, or of all."""
        chosen = rng.permutation(len(self.batches))[:n_batches]
        return [part for at in chosen for part in self._parts(self.batches[at].tolist())]

    def _parts(self, rows: list[int]) -> list[tuple[int, ...]]:
        longest = max(self.task.recomputed[row] + read_columns(self.task.examples[row]) for row in rows)
        most_tokens = min(memory.backward_tokens(self.task.model), self.task.source_tokens)
        return list(batched(rows, max(1, most_tokens // longest), strict=False))

    @torch.no_grad()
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

    def distances(self, rows: tuple[int, ...], mask: np.ndarray, soft: Tensor | None = None) -> Tensor:
        """The circuit's metric less the full model's: [rows, 1]."""
        paired, full = self.get(rows)
        last = run_circuit(self.task, paired, mask, soft)
        return self.task.metric.compute(paired.readout.with_residual(last)).cpu() - full

    @torch.enable_grad()
    def linearised(self, rows: tuple[int, ...], mask: np.ndarray) -> tuple[Tensor, Tensor]:
        """The `distances`, and their slopes in each edge: [rows, edges]."""
        soft = torch.from_numpy(mask).float().repeat(len(rows), 1, 1).requires_grad_()
        distances = self.distances(rows, mask, soft)
        (slopes,) = self.task.gradient_of(distances.sum(), [soft])
        return distances.detach(), slopes[:, torch.from_numpy(self.task.graph.edges)]


def _size(paired: Paired) -> int:
    """The bytes that a recorded batch holds."""
    absent = paired.absent
    groups = [*paired.past.values(), *absent.base.values(), *absent.qkv.values()]
    tensors = [*absent.written.values(), *absent.streams.values(), *(part for own in groups for part in own)]
    return sum({t.data_ptr(): t.nbytes for t in tensors}.values())
