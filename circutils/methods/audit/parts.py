"""The parts that a circuit is made of: edges, heads or neurons. Here a circuit is a mask over their `names`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from circutils.engine.metrics import MetricLike, as_metric
from circutils.engine.spans import NAMED
from circutils.methods.attribution import attribute
from circutils.methods.circuits.runs import Runs, run_circuits
from circutils.methods.edges.attribution import attribute_edges, node_scores
from circutils.methods.edges.controls import control_circuits
from circutils.methods.edges.selection import Ranking
from circutils.methods.paired import Pairs
from circutils.models.components import list_components
from circutils.models.model import Model
from circutils.results.circuits import Circuit, Neurons
from circutils.results.graph import Graph, SpanGraph
from circutils.results.scores import Scores, ranked
from circutils.sites import parse
from circutils.stats import random_controls


class _Divergences(Runs):
    """KL grows with the square of a change in the logits, and so would hide a missing fifth of a circuit."""

    @property
    def errors(self) -> np.ndarray:
        """On the scale of its root."""
        return np.sqrt(np.abs(self.values)).mean(1) / np.sqrt(np.abs(self.empty)).mean()


class Parts(ABC):
    kind: str
    names: pd.Index

    def __init__(self, model: Model, metric: MetricLike) -> None:
        self.model, self.metric = model, metric

    @abstractmethod
    def circuit(self, mask: np.ndarray) -> Circuit | Neurons: ...

    @abstractmethod
    def attribute(self, pairs: pd.DataFrame) -> Scores:
        """An estimate of each part's effect on each pair, in the order of `names`."""

    def run(self, pairs: pd.DataFrame, masks: Iterable[np.ndarray], ablation: str = "corrupt") -> Runs:
        (runs,) = run_circuits(self.model, pairs, list(map(self.circuit, masks)), [self.metric], ablation)
        return _Divergences(**vars(runs)) if as_metric(self.metric).needs_clean else runs

    def swapped(self, pairs: pd.DataFrame) -> pd.DataFrame:
        """The same pairs and answers, with the corrupt prompt as the one to reproduce."""
        return pairs.assign(clean=pairs.corrupt, corrupt=pairs.clean)

    def pruned(self, mask: np.ndarray) -> np.ndarray:
        """Without the parts that join up with nothing."""
        return mask

    def best(self, scores: Scores) -> Callable[[int], np.ndarray]:
        """For a size, the circuit of the highest scores."""
        ranks = np.argsort(ranked(scores, "magnitude")[0])
        return lambda size: ranks < size

    def controls(self, mask: np.ndarray, n: int, seed: int) -> dict[str, list[np.ndarray]]:
        """Up to `n` random circuits of each kind. Matched ones have as many parts in each layer."""
        points = [parse(name).point for name in self.names]
        found = (
            random_controls(self.names[mask], self.names, n, strata=points, seed=seed) if mask.any() else []
        )
        return {"matched": [self.names.isin(names) for names in found]}


class Edges(Parts):
    kind = "edges"

    def __init__(self, model: Model, metric: MetricLike, graph: Graph | None = None) -> None:
        super().__init__(model, metric)
        self.graph = graph or Graph.of(model)
        self.names = self.graph.index

    def circuit(self, mask: np.ndarray) -> Circuit:
        return Circuit(self.graph.matrix(mask), self.graph, self.model.name)

    def attribute(self, pairs: pd.DataFrame) -> Scores:
        return attribute_edges(self.model, pairs, metric=self.metric, per="pair", spans=self.graph)

    def swapped(self, pairs: pd.DataFrame) -> pd.DataFrame:
        """Spans are found in the clean prompt, so they are named first."""
        if isinstance(self.graph, SpanGraph):
            names = Pairs(self.model, pairs, self.metric, "refuse", self.graph).token_names
            pairs = pairs.assign(**{NAMED: pd.Series(names, pairs.index, object)})
        return super().swapped(pairs)

    def pruned(self, mask: np.ndarray) -> np.ndarray:
        return self.circuit(mask).prune().mask[self.graph.edges]

    def best(self, scores: Scores) -> Callable[[int], np.ndarray]:
        ranking = Ranking(scores).connected()
        return lambda size: ranking.circuit(size).mask[self.graph.edges]

    def controls(self, mask: np.ndarray, n: int, seed: int) -> dict[str, list[np.ndarray]]:
        drawn = {
            kind: control_circuits(self.circuit(mask), n, kind, seed=seed) for kind in ("matched", "rewired")
        }
        return {kind: [control.mask[self.graph.edges] for control in own] for kind, own in drawn.items()}


class Nodes(Parts):
    """A circuit is every edge among its nodes. Unless the MLPs are parts too, all of them are in it."""

    def __init__(self, model: Model, metric: MetricLike, with_mlps: bool = False) -> None:
        super().__init__(model, metric)
        self.graph, self.kind = Graph.of(model), "heads and MLPs" if with_mlps else "heads"
        self.names = pd.Index(list_components(model, "all" if with_mlps else "heads"), name="component")

    def circuit(self, mask: np.ndarray) -> Circuit:
        absent = np.isin(self.graph.sources, self.names[~mask])
        return Circuit(self.graph.among(~absent), self.graph, self.model.name)

    def attribute(self, pairs: pd.DataFrame) -> Scores:
        scores = node_scores(attribute_edges(self.model, pairs, metric=self.metric, per="pair"))
        return replace(scores, per_pair=scores.per_pair.loc[self.names])


class NeuronParts(Parts):
    kind = "neurons"

    def __init__(self, model: Model, metric: MetricLike) -> None:
        super().__init__(model, metric)
        self.names = pd.Index(list_components(model, "neurons"), name="component")

    def circuit(self, mask: np.ndarray) -> Neurons:
        return Neurons(mask, self.model.mlp_widths, self.model.name)

    def attribute(self, pairs: pd.DataFrame) -> Scores:
        return attribute(self.model, pairs, "neurons", metric=self.metric)


KINDS: dict[str, Callable[[Model, MetricLike], Parts]] = {
    "edges": Edges,
    "heads": Nodes,
    "neurons": NeuronParts,
}


def parts_of(model: Model, metric: MetricLike, circuit: Circuit | Neurons) -> tuple[Parts, np.ndarray]:
    """The kind of a claimed circuit, and its mask. One with every edge among its nodes is a claim about them."""
    if isinstance(circuit, Neurons):
        return NeuronParts(model, metric), circuit.mask
    if (
        len(circuit)
        and not isinstance(circuit.graph, SpanGraph)
        and np.array_equal(circuit.mask, circuit.graph.among(circuit.mask.any(0)))
        and circuit.mask[-1, 0]
    ):
        n_mlps = sum(name[0] == "m" for name in circuit.nodes)
        nodes = Nodes(model, metric, with_mlps=n_mlps < model.n_layers or n_mlps == len(circuit.nodes))
        return nodes, nodes.names.isin(circuit.nodes)
    return Edges(model, metric, circuit.graph), circuit.mask[circuit.graph.edges]
