"""Run circuits of one kind on the same pairs, and put their metric on the scale from no part to all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pandas as pd

from circutils.engine.checking import reading
from circutils.engine.metrics import MetricLike, as_metric
from circutils.errors import InputError
from circutils.io.tables import Table
from circutils.methods.circuits.neurons import measure_neurons
from circutils.methods.edges.runs import measure_masks
from circutils.methods.edges.tasks import Task
from circutils.methods.paired import Pairs
from circutils.models.model import Model
from circutils.results.circuits import Circuit, Neurons
from circutils.results.graph import Graph, SpanGraph
from circutils.stats import Estimate, bootstrap, ratio


@dataclass(frozen=True)
class Runs:
    """One metric, pair by pair. The gap is the full model's mean less the empty circuit's."""

    full: np.ndarray  # [rows]
    empty: np.ndarray
    values: np.ndarray  # [circuits, rows]
    prompts: np.ndarray  # the number of each row's clean prompt

    @property
    def gap(self) -> float:
        """NaN where it is only rounding."""
        gap = float((self.full - self.empty).mean())
        return gap if abs(gap) > 1e-5 * np.abs([self.full, self.empty]).mean() else np.nan

    def expect_gap(self) -> None:
        if np.isnan(self.gap):
            raise InputError(
                "The metric is the same with all parts as with none, so there is nothing to explain: check the pairs."
            )

    @property
    def faithfulness(self) -> np.ndarray:
        return (self.values - self.empty).mean(1) / self.gap

    @property
    def errors(self) -> np.ndarray:
        """Each circuit's mean distance from the full model, as a share of the gap."""
        return np.abs(self.values - self.full).mean(1) / abs(self.gap)

    def share(self, amounts: np.ndarray) -> Estimate:
        """The mean of an amount for each row, as a share of the gap. Rows with one clean prompt are resampled together."""
        if np.isnan(self.gap):
            return Estimate(np.nan, np.nan, np.nan)
        totals, gaps = (np.bincount(self.prompts, own) for own in (amounts, self.full - self.empty))
        return bootstrap(totals, gaps, statistic=ratio)

    def only(self, rows: np.ndarray) -> Runs:
        return Runs(
            self.full[rows], self.empty[rows], self.values[:, rows], pd.factorize(self.prompts[rows])[0]
        )


def run_circuits(
    model: Model,
    pairs: Table,
    circuits: Sequence[Circuit | Neurons],
    metrics: Sequence[MetricLike],
    ablation: str = "corrupt",
    unequal: str = "refuse",
    batch_size: int | None = None,
) -> list[Runs]:
    """The runs by each metric. Only the first may read answers that the others do not."""
    if len(set(map(type, circuits))) > 1:
        raise InputError("Circuits of edges and of neurons cannot share their runs: evaluate them apart.")
    resolved = list(map(as_metric, metrics))
    task: Pairs
    batches: Iterator[tuple[list[int], np.ndarray]]
    if circuits and isinstance(first := circuits[0], Neurons):
        if ablation != "corrupt":
            raise InputError(
                "A circuit of neurons runs only under ablation='corrupt': for another, use `ablate`."
            )
        task = Pairs(model, pairs, metrics[0], unequal)
        ends = [replace(first, mask=np.full_like(first.mask, kept)) for kept in (True, False)]
        batches = measure_neurons(task, [*ends, *cast(list[Neurons], circuits)], resolved, batch_size)
    else:
        graph, masks = _on_one_graph(Graph.of(model), cast(list[Circuit], circuits))
        task = edges = Task(model, pairs, metrics[0], unequal, ablation, graph)
        masks = [graph.plain.edges, graph.plain.empty(), *masks]
        batches = edges.each_batch(batch_size, lambda paired: measure_masks(edges, paired, masks, resolved))
    found = np.empty((len(metrics), 2 + len(circuits), len(task.table)))
    with reading(model, task.examples):
        for rows, values in batches:
            found[..., rows] = values
    prompts = pd.factorize(task.table.clean)[0]
    return [Runs(full=own[0], empty=own[1], values=own[2:], prompts=prompts) for own in found]


def _on_one_graph(graph: Graph, circuits: Sequence[Circuit]) -> tuple[Graph, list[np.ndarray]]:
    """The first graph with spans, if any, and each mask with its spans in that order. A plain one holds at every span."""
    masks = []
    for circuit in circuits:
        own = circuit.graph
        if not isinstance(own, SpanGraph):
            masks.append(circuit.mask)
            continue
        graph = graph if isinstance(graph, SpanGraph) else own
        if (own.rule, set(own.spans)) != (graph.rule, set(graph.spans)):
            raise InputError("Circuits with different spans cannot share their runs: evaluate them apart.")
        masks.append(circuit.mask[list(map(own.spans.index, graph.spans))])
    return graph, masks
