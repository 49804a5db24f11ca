"""Run a circuit of neurons: every other neuron carries its value from the corrupt run."""

from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from circutils.engine.ends import embed
from circutils.engine.forward import Plan, run_blocks
from circutils.engine.frames import Frame
from circutils.engine.metrics import Metric, Readout, evaluate
from circutils.engine.recording import Recording, Wanted, record_run
from circutils.engine.sweeps import copies_per_pass
from circutils.methods.paired import Pairs
from circutils.models import memory
from circutils.progress import progress
from circutils.results.circuits import Neurons
from circutils.sites import Point


class NeuronRuns:
    """Some pairs with both runs recorded."""

    def __init__(self, task: Pairs, rows: list[int]) -> None:
        self.model = model = task.model
        points = [("a", layer, "neuron") for layer, width in enumerate(model.mlp_widths) if width]
        batch, tokens, corrupt_tokens, width = task.lay_out(rows)
        self.corrupt = record_run(model, corrupt_tokens, Wanted(width, points, replayed=True))
        clean = record_run(model, tokens, Wanted(width), like=self.corrupt)
        self.readout = Readout.of(model, batch, task.table.iloc[rows], clean.last)
        self.readout.clean = self.readout.with_residual(clean.last)
        self.frame = Frame.of(model, tokens, tokens.width - width)
        self.embedding = embed(model, tokens.ids[:, -width:], self.frame.positions)

    def run(self, masks: Tensor) -> Tensor:
        """The last stream, with a copy for each circuit of `masks`, [rows or 1, circuits, neurons]."""
        plan = _Masked(self.frame, self.corrupt, masks.float().split(self.model.mlp_widths, -1))
        return run_blocks(self.model.blocks(), self.embedding, plan)


def measure_neurons(
    task: Pairs, circuits: Sequence[Neurons], metrics: Sequence[Metric], batch_size: int | None
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Each batch's rows, and each metric with each circuit's neurons: [metrics, circuits, rows]."""
    for rows in progress(task.groups(batch_size, memory.pass_tokens(task.model) // 2)):
        runs, found = NeuronRuns(task, rows), []
        for some in batched(circuits, copies_per_pass(task.model, len(rows), runs.frame.width), strict=False):
            last = runs.run(torch.from_numpy(np.stack([circuit.mask for circuit in some]))[None])
            found.append([evaluate(metric, runs.readout.with_residual(last)).T for metric in metrics])
        yield rows, np.concatenate(found, axis=1)


class _Masked(Plan):
    def __init__(self, frame: Frame, corrupt: Recording, masks: Sequence[Tensor]) -> None:
        super().__init__(frame, corrupt.keys_values, corrupt.base)
        self.corrupt, self.masks = corrupt, masks
        self.points = {point for point in corrupt.values if point[2] == "neuron"}

    def at(self, point: Point, value: Tensor) -> Tensor:
        kept = self.masks[point[1]][:, :, None, :, None].to(value.device)
        return torch.lerp(self.corrupt.values[point], value, kept)
