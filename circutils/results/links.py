"""A circuit's edges as links between its nodes, which is how diagrams show them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from circutils.results.graph import Graph, SpanGraph

_INPUTS = {"<q>": "query", "<k>": "key"}


class Node(NamedTuple):
    component: str  # or `input`, or `logits`
    span: str  # empty in a circuit without spans


def nodes_of(graph: Graph, mask: np.ndarray) -> list[Node]:
    """The heads and MLPs that send an edge, from the first layer up."""
    spans = graph.spans if isinstance(graph, SpanGraph) else ("",)
    sends = np.atleast_2d(mask.any(-2))
    return [Node(graph.sources[u], spans[at]) for u, at in np.argwhere(sends.T).tolist() if u]


def links_in(graph: Graph, effects: pd.Series, sources: pd.DataFrame | None = None) -> pd.DataFrame:
    """For each named edge, a row for each node that it feeds: `edge`, `source`, `target`, `kind` and a share of its `effect`.

    A key or a value feeds a head at each span where that acts or, given its `sources`, where it gains most from it.
    """
    nodes, rows = nodes_of(graph, graph.mask(effects.index)), []
    gains = {}
    if sources is not None:
        gains = (
            (sources.value + sources.key).set_axis(pd.MultiIndex.from_frame(sources.iloc[:, :3])).to_dict()
        )
    for name, effect, v in zip(effects.index, effects, graph.locate(effects.index)[-2], strict=True):
        edge, _, span = name.partition("@")
        source, _, destination = edge.partition("->")
        fed = [graph.sources[u] for u in np.flatnonzero(graph.feeds[v])] or ["logits"]
        targets = []
        for component in fed:
            own = [node for node in nodes if node.component == component]
            if not destination.endswith(("<k>", "<v>")):
                own = [node for node in own if node.span == span]
            elif own and gains:
                own = [max(own, key=lambda node: gains[*node, span])]
            targets += own
        targets = targets or [Node(component, span) for component in fed]
        kind = _INPUTS.get(destination[-3:], "value")
        rows += [(name, Node(source, span), target, kind, effect / len(targets)) for target in targets]
    return pd.DataFrame(rows, columns=["edge", "source", "target", "kind", "effect"]).astype(
        {"effect": float}
    )
