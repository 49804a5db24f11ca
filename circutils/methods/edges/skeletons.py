"""The skeleton of a circuit at spans: the heads that matter most in the full model, each with its strongest edge in and out."""

import numpy as np

from circutils.methods.edges.attribution import node_scores
from circutils.results.scores import Scores


def skeleton(scores: Scores, most_edges: int) -> np.ndarray:
    """A flag for each edge. Heads join from the strongest down, each with a path from `input` to `logits`."""
    graph, strength = scores.edge_graph(), scores.unsigned().to_series().to_numpy()
    edges = np.zeros(graph.edges.shape)
    edges[graph.edges] = strength
    nodes, mask, joined = np.zeros(edges.sum(-2).shape), graph.empty(), set[tuple[int, int]]()
    nodes[:, 1:] = node_scores(scores).unsigned().to_series().to_numpy().reshape(-1, len(nodes)).T
    heads = nodes * [name[0] == "a" for name in graph.sources]

    def join(span: int, source: int) -> None:
        if not source or (span, source) in joined:
            return
        joined.add((span, source))
        own = np.zeros(nodes.shape, dtype=bool)
        own[span, source] = True
        inputs = graph.inputs_of(own) & ~graph.outputs
        into = _largest(edges * inputs[..., None])
        out = span, int(edges[span, :, source].argmax()), source
        mask[into] = mask[out] = True
        join(into[0], into[-1])
        alone = graph.empty()
        alone[out] = True
        join(*_largest(nodes * graph.reached_by(alone)))

    kept = mask.copy()
    for at in np.argsort(-heads, axis=None, kind="stable")[: min(most_edges, np.count_nonzero(heads))]:
        join(*divmod(int(at), nodes.shape[1]))
        if mask.sum() > most_edges:
            break
        kept = mask.copy()
    return graph.prune(kept)[graph.edges]


def _largest(values: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(values.argmax(), values.shape)))
