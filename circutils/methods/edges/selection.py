"""Choose a circuit from the scores of edges."""

import heapq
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
        order, self.values = ranked(scores, by)
        self.destinations, self.sources = (ends[order] for ends in self.graph.locate(scores.per_pair.index))

    def circuit(self, size: int, method: str = "top", prune: bool = True) -> Circuit:
        choose("method", method, ("top", "greedy"))
        if size < 0:
            raise InputError(f"A circuit cannot have {size} edges: ask for 0 or more.")
        ranks, mask = slice(size) if method == "top" else self._greedy(size), self.graph.empty()
        mask[self.destinations[ranks], self.sources[ranks]] = True
        return Circuit(self.graph.prune(mask) if prune else mask, self.graph, self.model)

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
