"""A circuit's members as an explanation needs them: each at a span, with an effect, and in an order."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import torch

from circutils.engine.checking import reading
from circutils.errors import InputError
from circutils.methods.attribution import attribute
from circutils.methods.circuits.minibatches import BATCH_SIZE, Minibatches
from circutils.methods.circuits.neuron_learning import NeuronBatches
from circutils.methods.edges.attribution import attribute_edges
from circutils.methods.edges.minibatches import EdgeBatches
from circutils.methods.edges.selection import Ranking
from circutils.methods.edges.tasks import Task
from circutils.methods.paired import FoundSpans, Pairs
from circutils.results.circuits import Circuit, Neurons
from circutils.results.graph import SpanGraph
from circutils.results.links import Node, nodes_of

_SHARE = 0.1  # of a plain edge's effect, which places it at a span
_STEPS = 3  # of EAP-IG
MOST_NODES = 500


class Members(NamedTuple):
    circuit: Circuit | Neurons
    effects: pd.Series  # the attribution of each edge or neuron, in the order in which they join the circuit
    nodes: list[Node]

    def first(self, n: int) -> Circuit | Neurons:
        names = self.effects.index[:n]
        if isinstance(self.circuit, Circuit):
            return replace(self.circuit, mask=self.circuit.graph.mask(names)).prune()
        mask = self.circuit.mask.copy()
        mask[mask] = pd.Index(list(self.circuit)).isin(names)
        return replace(self.circuit, mask=mask)


def of_edges(task: Task, circuit: Circuit) -> Members:
    """An edge without a span is put at those that carry a tenth of its effect or more."""
    graph = task.graph
    scores = attribute_edges(
        task.model, task.table, steps=_STEPS, metric=task.metric, per="pair", spans=graph
    )
    strength = scores.unsigned()
    mask = circuit.mask
    if not isinstance(circuit.graph, SpanGraph):
        by_span = strength.to_series().to_numpy().reshape(len(task.spans), -1)
        mask = mask & graph.matrix((by_span > _SHARE * by_span.sum(0)).ravel())
    mask = graph.prune(mask)
    _expect_few(nodes := nodes_of(graph, mask))
    own = replace(strength, per_pair=strength.per_pair[mask[graph.edges]])
    names = own.per_pair.index[Ranking(own).connected().order]
    return Members(Circuit(mask, graph, circuit.model), scores.per_pair.loc[names].mean(axis=1), nodes)


def of_neurons(task: Pairs, circuit: Neurons) -> Members:
    """A neuron is put at the span where it has most of its effect."""
    _expect_few(names := list(circuit))
    scores = attribute(
        task.model, task.table, names, metric=task.metric, spans=FoundSpans(task.rule, task.spans)
    )
    strength = scores.unsigned().to_series().unstack().loc[names]
    nodes = [Node(name, span) for name, span in strength.idxmax(axis=1).items()]
    order = strength.index[np.argsort(-strength.sum(axis=1).to_numpy(), kind="stable")]
    return Members(circuit, scores.to_series().groupby("component").sum()[order], nodes)


def _expect_few(nodes: list[Node] | list[str]) -> None:
    if not 0 < len(nodes) <= MOST_NODES:
        raise InputError(
            f"This circuit has {len(nodes):,} nodes that join the input to the logits, and 1 to {MOST_NODES} can be "
            "explained. Choose another size; a change before the last token needs a head to carry it there."
        )


def inside(task: Pairs, members: Members) -> np.ndarray:
    """Each node's effect while only the circuit runs, estimated by the slopes of its parts there."""
    circuit = members.circuit
    if isinstance(circuit, Circuit):
        minibatches: Minibatches[Any] = EdgeBatches(cast(Task, task), BATCH_SIZE)
        is_in = circuit.mask[circuit.graph.edges]
        owners = [Node(name.partition("->")[0], name.partition("@")[2]) for name in circuit]
    else:
        minibatches, is_in, owners = NeuronBatches(task, BATCH_SIZE), circuit.mask, members.nodes
    with reading(task.model, task.examples):
        parts = minibatches.draw(np.random.default_rng(0), len(minibatches.batches))
        slopes = (
            torch.cat([minibatches.linearised(rows, is_in)[1][:, is_in] for rows in parts]).mean(0).numpy()
        )
    return np.array([slopes[[owner == node for owner in owners]].sum() for node in members.nodes])
