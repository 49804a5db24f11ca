"""Random circuits that are fair to compare with: connected, and as large and as deep as the real one.

Edges drawn uniformly almost never join the input to the logits, so any circuit would beat them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from circutils.errors import choose
from circutils.results.circuits import Circuit, Neurons
from circutils.results.graph import Graph, Stage


def control_circuits[C: (Circuit, Neurons)](
    circuit: C, n: int, kind: str = "matched", *, seed: int = 0
) -> list[C]:
    """Up to `n` different random circuits with exactly the pruned circuit's size, all of them pruned.

    `"matched"` keeps the wiring and puts it on other heads of the same layers: are these heads special?
    `"rewired"` keeps the nodes and their numbers of edges, and swaps who feeds whom: is this wiring special?
    Edges stay at their spans. Neurons have matched controls only, with as many in each layer.
    Fewer come back if fewer are found; a circuit without heads has no matched control.
    """
    rng = np.random.default_rng(seed)
    if isinstance(circuit, Neurons):
        choose("kind of control for neurons", kind, ["matched"])
        masks = _different(
            circuit.mask, n, lambda: np.concatenate(list(map(rng.permutation, circuit.by_layer)))
        )
        return [replace(circuit, mask=mask) for mask in masks]
    draws = {"matched": _on_other_heads, "rewired": _rewired}
    choose("kind of control", kind, draws)
    own = circuit.graph.prune(circuit.mask)
    return [
        replace(circuit, mask=mask)
        for mask in _different(own, n, lambda: draws[kind](circuit.graph, own, rng))
    ]


def _different(own: np.ndarray, n: int, draw: Callable[[], np.ndarray]) -> list[np.ndarray]:
    found = {np.flatnonzero(own).tobytes(): own}
    for _ in range(10 * n * own.any()):
        if len(found) > n:
            break
        mask = draw()
        found.setdefault(np.flatnonzero(mask).tobytes(), mask)
    return list(found.values())[1:]


def _on_other_heads(graph: Graph, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    rows, columns = (np.arange(size) for size in mask.shape[-2:])
    for stage in (Stage(layer, "heads") for layer in range(graph.n_layers)):
        groups = rng.permutation(graph.n_kv_heads)  # a head moves with its keys and values
        heads = rng.permuted(np.arange(graph.n_heads).reshape(graph.n_kv_heads, -1), axis=1)[groups].ravel()
        inputs = np.concatenate([heads, graph.n_heads + groups, graph.n_heads + graph.n_kv_heads + groups])
        rows[graph.reads(stage)] = rows[graph.reads(stage)][inputs]
        columns[graph.writes(stage)] = columns[graph.writes(stage)][heads]
    return mask[..., rows[:, None], columns]


def _rewired(graph: Graph, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if mask.ndim == 3:
        return np.stack([_rewired(graph.plain, own, rng) if own.any() else own for own in mask])
    mask = mask.copy()
    v, u = (ends.tolist() for ends in np.nonzero(mask))
    for i, j in rng.integers(len(v), size=(10 * len(v), 2)).tolist():
        a, b, c, d = v[i], u[j], v[j], u[i]
        if not (mask[a, b] or mask[c, d]) and graph.edges[a, b] and graph.edges[c, d]:
            mask[a, d] = mask[c, b] = False
            mask[a, b] = mask[c, d] = True
            u[i], u[j] = b, d
    return mask
