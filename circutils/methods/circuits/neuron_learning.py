"""Learn a circuit of neurons, starting from RelP."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from circutils.engine.metrics import MetricLike, Readout
from circutils.io.tables import Table
from circutils.methods.attribution import attribute
from circutils.methods.circuits.minibatches import BATCH_SIZE, Minibatches
from circutils.methods.circuits.neurons import NeuronRuns
from circutils.methods.circuits.training import START_PAIRS, STEPS, expect_plan, sample, sizes_around, train
from circutils.methods.paired import Pairs
from circutils.models.model import Model
from circutils.results.circuits import Neurons


def learn_neurons(
    model: Model,
    pairs: Table,
    size: int = 200,
    *,
    steps: int = STEPS,
    metric: MetricLike = "logit_diff",
    unequal: str = "refuse",
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
) -> Neurons:
    """The `size` neurons that best reproduce the full model's metric on each pair, while the others are corrupt.

    They are learned as edges are by `learn_edges`. With no `steps`, they are the best by RelP on up to 96 pairs.
    Cost: for each step a forward and a backward pass on `batch_size` pairs.
    """
    expect_plan((size, size), steps)
    task = Pairs(model, pairs, metric, unequal)
    start = attribute(model, sample(task, START_PAIRS, seed), "neurons", metric=metric)
    scores = train(NeuronBatches(task, batch_size), start, sizes_around(size), steps, seed)
    return Neurons((scores.argsort(descending=True).argsort() < size).numpy(), model.mlp_widths, model.name)


class NeuronBatches(Minibatches[NeuronRuns]):
    def record(self, rows: list[int]) -> tuple[NeuronRuns, Readout, Iterable[Tensor]]:
        runs = NeuronRuns(self.task, rows)
        groups = [*runs.corrupt.keys_values.values(), *runs.corrupt.base.values()]
        return runs, runs.readout, [*runs.corrupt.values.values(), *(part for own in groups for part in own)]

    def run(self, recorded: NeuronRuns, is_in: np.ndarray, soft: Tensor | None) -> Tensor:
        return recorded.run((torch.from_numpy(is_in)[None] if soft is None else soft)[:, None])
