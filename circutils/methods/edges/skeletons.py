"""The skeleton of a circuit at spans: the heads that matter most in the full model, each joined by its strongest edges."""

import numpy as np

from circutils.methods.edges.attribution import node_scores
from circutils.results.scores import Scores


def skeleton(scores: Scores, most_edges: int) -> np.ndarray:
    """A flag for each edge. Heads join from the strongest down, each with a path from `input` to `logits`."""
    graph = scores.edge_graph()
    edges, mask = np.zeros(graph.edges.shape), graph.empty()
    edges[graph.edges] = scores.unsigned().to_series().to_numpy()
    nodes = np.zeros_like(edges[:, 0])  # [spans, sources]
    nodes[:, 1:] = node_scores(scores).unsigned().to_series().to_numpy().reshape(-1, len(nodes)).T
    heads = nodes * [name[0] == "a" for name in graph.sources]
    # Each span's later heads count for less, or the many that act at the end would take every place.
    heads /= np.sqrt(1 + np.argsort(np.argsort(-heads)))

    def from_input(span: int, source: int) -> None:
        if not graph.reached_by(mask)[span, source]:
            own = np.zeros(nodes.shape, dtype=bool)
            own[span, source] = True
            into = _largest(edges * (graph.inputs_of(own) & ~graph.outputs)[..., None])
            mask[into] = True
            if edges[into]:
                from_input(into[0], into[-1])

    def to_logits(span: int, source: int) -> None:
        if source and not mask[span, :, source].any():
            alone = graph.empty()
            alone[span, edges[span, :, source].argmax(), source] = True
            mask[alone] = True
            to_logits(*_largest(nodes * graph.reached_by(alone)))

    kept = mask.copy()
    for at in np.argsort(-heads, axis=None, kind="stable")[: min(most_edges, np.count_nonzero(heads))]:
        head = divmod(int(at), nodes.shape[1])
        from_input(*head)
        to_logits(*head)
        if mask.sum() > most_edges:
            break
        kept = mask.copy()
    return graph.prune(kept)[graph.edges]


def _largest(values: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(values.argmax(), values.shape)))
