"""Minibatches for a circuit of edges."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from circutils.engine.metrics import Readout
from circutils.methods.circuits.minibatches import Minibatches
from circutils.methods.edges.runs import run_circuit
from circutils.methods.edges.states import State
from circutils.methods.edges.tasks import Paired, Task
from circutils.results.graph import INPUT


class EdgeBatches(Minibatches[Paired]):
    task: Task

    def __init__(self, task: Task, batch_size: int) -> None:
        super().__init__(task, batch_size)
        self.most_tokens = min(self.most_tokens, task.source_tokens)

    @cached_property
    def places(self) -> Tensor:
        """Of the edges in a flattened mask. Made during a run, since the caller may be in inference mode."""
        return torch.from_numpy(np.flatnonzero(self.task.graph.edges))

    def record(self, rows: list[int]) -> tuple[Paired, Readout, Iterable[Tensor]]:
        paired = self.task.pair(rows)
        # A run from the absent one reads nothing else of the clean one.
        paired.clean, absent = State({INPUT: paired.clean.written[INPUT]}, {}), paired.absent
        groups = [*paired.past.values(), *absent.base.values(), *absent.qkv.values()]
        tensors = [
            *absent.written.values(),
            *absent.streams.values(),
            *(part for own in groups for part in own),
        ]
        return paired, paired.readout, tensors

    def run(self, recorded: Paired, is_in: np.ndarray, soft: Tensor | None) -> Tensor:
        mask = self.task.graph.matrix(is_in)
        if soft is not None:
            soft = (
                soft.new_zeros(len(soft), mask.size).index_copy_(1, self.places, soft).view(-1, *mask.shape)
            )
        return run_circuit(self.task, recorded, mask, soft)
