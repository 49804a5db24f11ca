"""Choose a circuit from the scores of edges."""

import heapq
from copy import copy
from typing import Any

import numpy as np

from circutils.errors import InputError, choose
from circutils.results.circuits import Circuit
from circutils.results.scores import Scores, ranked


def select_circuit(
    scores: Scores,
    size: int | None = None,
    *,
    threshold: float | None = None,
    method: str = "top",
    by: str = "magnitude",
    prune: bool = True,
) -> Circuit:
    """The `size` best edges, or those scoring `threshold` or more, by `"magnitude"` or signed `"value"`.

    `method="greedy"` starts at `logits` and keeps taking the best edge into a node that it already has.
    Pruning then removes edges that join up with nothing, so the circuit can be smaller than `size`.
    """
    if (size is None) == (threshold is None):
        raise InputError("Give either a size or a threshold.")
    ranking = Ranking(scores, by)
    return ranking.circuit(int((ranking.values >= threshold).sum()) if size is None else size, method, prune)


class Ranking:
    """Edges from best to worst, for cutting at many sizes. Ties keep the order of the scores."""

    def __init__(self, scores: Scores, by: str = "magnitude") -> None:
        self.graph, self.model = scores.edge_graph(), scores.model
        self.order, self.values = ranked(scores, by)
        self.places = tuple(axis[self.order] for axis in self.graph.locate(scores.per_pair.index))

    def circuit(self, size: int, method: str = "top", prune: bool = True) -> Circuit:
        choose("method", method, ("top", "greedy"))
        if size < 0:
            raise InputError(f"A circuit cannot have {size} edges: ask for 0 or more.")
        ranks, mask = slice(size) if method == "top" else self._greedy(size), self.graph.empty()
        mask[tuple(axis[ranks] for axis in self.places)] = True
        return Circuit(self.graph.prune(mask) if prune else mask, self.graph, self.model)

    def connected(self) -> Ranking:
        """With each edge put off until it lies on a path from `input` to `logits`, so that pruning wastes no place.

        An edge joins when the worst edge of its best path does.
        """
        graph, n = self.graph, len(self.values)
        ranks = np.full(graph.edges.shape, n)
        ranks[self.places] = np.arange(n)
        from_input, to_logits = np.zeros_like(ranks[..., 0, :]), np.where(graph.outputs, 0, n)
        for stage in graph.stages:
            reads, writes = graph.reads(stage), graph.writes(stage)
            at_inputs = np.maximum(ranks[..., reads, :], from_input[..., None, :]).min(-1)
            at_inputs = graph.across_spans(at_inputs, np.min, reads)
            from_input[..., writes] = np.where(graph.feeds[reads, writes], at_inputs[..., None], n).min(-2)
        for stage in reversed(graph.stages):
            reads, writes = graph.reads(stage), graph.writes(stage)
            at_outputs = np.maximum(ranks[..., writes], to_logits[..., None]).min(-2)
            at_inputs = np.where(graph.feeds[reads, writes], at_outputs[..., None, :], n).min(-1)
            to_logits[..., reads] = graph.across_spans(at_inputs, np.min, reads)
        *span, destination, source = self.places
        joins = np.max([np.arange(n), from_input[*span, source], to_logits[*span, destination]], axis=0)
        order, ranking = np.argsort(joins, kind="stable"), copy(self)
        ranking.order, ranking.places = self.order[order], tuple(axis[order] for axis in self.places)
        return ranking

    def _greedy(self, size: int) -> Any:
        graph, (*span, _, sources) = self.graph, self.places
        destinations = np.ravel_multi_index(self.places[:-1], graph.outputs.shape)
        order = np.argsort(destinations, kind="stable")
        into = np.split(order, np.searchsorted(destinations[order], range(1, graph.outputs.size)))
        nodes, is_open = np.zeros_like(graph.edges[..., 0, :]), graph.outputs
        frontier, chosen = into[-1].tolist(), list[int]()
        while frontier and len(chosen) < size:
            chosen.append(heapq.heappop(frontier))
            node = tuple(axis[chosen[-1]] for axis in (*span, sources))
            if nodes[node]:
                continue
            nodes[node] = True
            was_open, is_open = is_open, graph.inputs_of(nodes)
            for destination in np.flatnonzero(is_open & ~was_open):
                for rank in into[destination].tolist():
                    heapq.heappush(frontier, rank)
        return chosen
