"""Small batches of recorded pairs, and each pair's gradient with respect to a circuit's parts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from circutils.engine.batching import read_columns, row_limit
from circutils.engine.metrics import Readout, evaluate
from circutils.methods.paired import Pairs
from circutils.models import memory

BATCH_SIZE = 6
type Rows = tuple[int, ...]


class Minibatches[Recorded](ABC):
    """The batches of `batch_size` pairs, each in parts that fit one backward pass. As many are kept as memory allows."""

    def __init__(self, task: Pairs, batch_size: int) -> None:
        self.task, self.kept = task, dict[Rows, tuple[Recorded, Readout, Tensor]]()
        self.room, self.most_tokens = memory.budget(task.model), memory.backward_tokens(task.model)
        # Pairs that recompute alike go together, since a batch costs what its longest does.
        order = sorted(
            range(len(task.table)), key=lambda row: (task.recomputed[row], len(task.examples[row].clean))
        )
        self.batches = np.array_split(order, math.ceil(len(order) / row_limit(batch_size, BATCH_SIZE)))

    @abstractmethod
    def record(self, rows: list[int]) -> tuple[Recorded, Readout, Iterable[Tensor]]:
        """What a run of these rows needs, the full model's readout, and the tensors that the first holds."""

    @abstractmethod
    def run(self, recorded: Recorded, is_in: np.ndarray, soft: Tensor | None) -> Tensor:
        """The last stream with the parts that `is_in` flags. `soft`, [rows or 1, parts], equals that and takes the gradient."""

    def draw(self, rng: np.random.Generator, n_batches: int = 1) -> list[Rows]:
        """The parts of so many different batches, or of all."""
        chosen = rng.permutation(len(self.batches))[:n_batches]
        return [part for at in chosen for part in self._parts(self.batches[at].tolist())]

    def _parts(self, rows: list[int]) -> list[Rows]:
        return list(batched(rows, max(1, self.most_tokens // self._longest(rows)), strict=False))

    def _longest(self, rows: Iterable[int]) -> int:
        return max(self.task.recomputed[row] + read_columns(self.task.examples[row]) for row in rows)

    @torch.no_grad()
    def get(self, rows: Rows) -> tuple[Recorded, Readout, Tensor]:
        """With the full model's metric."""
        if rows in self.kept:
            return self.kept[rows]
        recorded, readout, tensors = self.record(list(rows))
        found = recorded, readout, torch.from_numpy(evaluate(self.task.metric, readout))
        # A pair that is longer than a backward pass should be needs the room itself.
        is_short = len(rows) * self._longest(rows) <= memory.backward_tokens(self.task.model)
        size = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())
        if is_short and size < self.room:
            self.kept[rows], self.room = found, self.room - size
        return found

    def distances(self, rows: Rows, is_in: np.ndarray, soft: Tensor | None = None) -> Tensor:
        """The circuit's metric less the full model's: [rows, 1]."""
        recorded, readout, full = self.get(rows)
        return self.task.metric.compute(readout.with_residual(self.run(recorded, is_in, soft))).cpu() - full

    @torch.enable_grad()
    def linearised(self, rows: Rows, is_in: np.ndarray) -> tuple[Tensor, Tensor]:
        """The `distances`, and their slopes in each part: [rows, parts]."""
        soft = torch.from_numpy(is_in).float().repeat(len(rows), 1).requires_grad_()
        distances = self.distances(rows, is_in, soft)
        (slopes,) = self.task.gradient_of(distances.sum(), [soft])
        return distances.detach(), slopes
