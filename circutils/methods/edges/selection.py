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
        self.destinations, self.sources = (
            ends[self.order] for ends in self.graph.locate(scores.per_pair.index)
        )

    def circuit(self, size: int, method: str = "top", prune: bool = True) -> Circuit:
        choose("method", method, ("top", "greedy"))
        if size < 0:
            raise InputError(f"A circuit cannot have {size} edges: ask for 0 or more.")
        ranks, mask = slice(size) if method == "top" else self._greedy(size), self.graph.empty()
        mask[self.destinations[ranks], self.sources[ranks]] = True
        return Circuit(self.graph.prune(mask) if prune else mask, self.graph, self.model)

    def connected(self) -> Ranking:
        """With each edge put off until it lies on a path from `input` to `logits`, so that pruning wastes no place.

        An edge joins when the worst edge of its best path does.
        """
        graph, n = self.graph, len(self.values)
        ranks = np.full(graph.edges.shape, n)
        ranks[self.destinations, self.sources] = np.arange(n)
        from_input, to_logits = np.zeros(len(graph.sources), int), np.zeros(len(graph.destinations), int)
        for stage in graph.stages:
            reads, writes = graph.reads(stage), graph.writes(stage)
            at_inputs = np.maximum(ranks[reads], from_input).min(1)
            from_input[writes] = np.where(graph.feeds[reads, writes], at_inputs[:, None], n).min(0)
        for stage in reversed(graph.stages):
            reads, writes = graph.reads(stage), graph.writes(stage)
            at_outputs = np.maximum(ranks[:, writes], to_logits[:, None]).min(0)
            to_logits[reads] = np.where(graph.feeds[reads, writes], at_outputs, n).min(1)
        joins = np.max([np.arange(n), from_input[self.sources], to_logits[self.destinations]], axis=0)
        order, ranking = np.argsort(joins, kind="stable"), copy(self)
        ranking.order = self.order[order]
        ranking.destinations, ranking.sources = self.destinations[order], self.sources[order]
        return ranking

    def _greedy(self, size: int) -> Any:
        order = np.argsort(self.destinations, kind="stable")
        into = np.split(
            order, np.searchsorted(self.destinations[order], range(1, len(self.graph.destinations)))
        )
        frontier, closed, chosen = into[-1].tolist(), np.ones(len(into), dtype=bool), list[int]()
        while frontier and len(chosen) < size:
            chosen.append(heapq.heappop(frontier))
            for destination in np.flatnonzero(self.graph.feeds[:, self.sources[chosen[-1]]] & closed):
                closed[destination] = False
                for rank in into[destination].tolist():
                    heapq.heappush(frontier, rank)
        return chosen
