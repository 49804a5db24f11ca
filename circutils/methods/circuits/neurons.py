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
from circutils.engine.progress import progress
from circutils.engine.recording import Recording, Wanted, record_run
from circutils.engine.sweeps import copies_per_pass
from circutils.methods.paired import Pairs
from circutils.models import memory
from circutils.results.circuits import Neurons
from circutils.sites import Point


def measure_neurons(
    task: Pairs, circuits: Sequence[Neurons], metrics: Sequence[Metric], batch_size: int | None
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Each batch's rows, and each metric with each circuit's neurons: [metrics, circuits, rows]."""
    model = task.model
    points = [("a", layer, "neuron") for layer, width in enumerate(model.mlp_widths) if width]
    for rows in progress(task.groups(batch_size, memory.pass_tokens(model) // 2)):
        batch, tokens, corrupt_tokens, width = task.lay_out(rows)
        corrupt = record_run(model, corrupt_tokens, Wanted(width, points, replayed=True))
        clean = record_run(model, tokens, Wanted(width), like=corrupt)
        readout = Readout.of(model, batch, task.table.iloc[rows], clean.last)
        readout.clean = readout.with_residual(clean.last)
        frame = Frame.of(model, tokens, tokens.width - width)
        x = embed(model, tokens.ids[:, -width:], frame.positions)
        found = []
        for some in batched(circuits, copies_per_pass(model, len(rows), width), strict=False):
            last = run_blocks(model.blocks(), x, _Masked(frame, corrupt, points, some))
            found.append([evaluate(metric, readout.with_residual(last)).T for metric in metrics])
        yield rows, np.concatenate(found, axis=1)


class _Masked(Plan):
    """One copy for each circuit."""

    def __init__(
        self, frame: Frame, corrupt: Recording, points: list[Point], circuits: Sequence[Neurons]
    ) -> None:
        super().__init__(frame, corrupt.keys_values, corrupt.base)
        self.corrupt, self.points = corrupt, points
        self.masks = [circuit.by_layer for circuit in circuits]

    def at(self, point: Point, value: Tensor) -> Tensor:
        kept = torch.from_numpy(np.stack([mask[point[1]] for mask in self.masks])).to(value.device)
        return torch.where(kept[:, None, :, None], value, self.corrupt.values[point])
