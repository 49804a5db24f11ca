"""The graph files of the MIB benchmark (Mueller et al. 2025) and of the EAP-IG library.

Their edges have our names, except that a key or value which several heads share is written once for each head.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from circutils.errors import InputError
from circutils.io.files import write_whole
from circutils.io.text import decode, opening
from circutils.models.model import Model
from circutils.results.circuits import Circuit, expect_shape
from circutils.results.graph import Graph, Stage
from circutils.results.scores import Scores


def ungrouped(graph: Graph) -> tuple[Graph, np.ndarray]:
    """MIB's graph of the same model, and for each of its destinations the number of ours."""
    if graph != graph.plain:
        raise InputError("MIB has no edges at spans: find these scores or this circuit without them.")
    groups = np.arange(graph.n_kv_heads).repeat(graph.n_heads // graph.n_kv_heads)
    keys, values = graph.n_heads + groups, graph.n_heads + graph.n_kv_heads + groups
    in_layer = np.concatenate([np.arange(graph.n_heads), keys, values, [graph.head_inputs]])
    layers = [graph.reads(Stage(layer, "heads")).start + in_layer for layer in range(graph.n_layers)]
    ours = np.concatenate([*layers, [graph.reads(graph.logits).start]])
    return replace(graph, n_kv_heads=graph.n_heads), ours


def save_mib(model: Model, found: Scores | Circuit, path: str | PathLike[str]) -> None:
    """Write edge scores, or a circuit, as a graph file. An entry to MIB is one file of scores, or nine of circuits."""
    graph = found.edge_graph() if isinstance(found, Scores) else found.graph
    expect_shape(model, graph.plain, Graph.of(model))
    theirs, ours = ungrouped(graph)
    if isinstance(found, Scores):
        scores = np.zeros(graph.edges.shape)
        scores[graph.locate(found.per_pair.index)] = found.to_series()
        scores, mask = scores[ours], theirs.edges
    else:
        is_unused = ~theirs.inputs_of(found.mask.any(0))
        is_shared = np.bincount(ours)[ours] > 1
        mask = found.mask[ours] & ~(is_shared & is_unused)[:, None]
        scores = mask.astype(float)
    nodes = dict(zip(theirs.sources, mask.any(0).tolist(), strict=True)) | {"logits": True}
    edges = zip(theirs.index, scores[theirs.edges].tolist(), mask[theirs.edges].tolist(), strict=True)
    stored = {
        "cfg": {
            "n_layers": graph.n_layers,
            "n_heads": graph.n_heads,
            "parallel_attn_mlp": graph.parallel,
            "d_model": model.width,
        },
        "nodes": {name: {"in_graph": flag} for name, flag in nodes.items()},
        "edges": {name: {"score": score, "in_graph": flag} for name, score, flag in edges},
    }
    write_whole(path, json.dumps(stored).encode())


def read_mib_scores(model: Model, path: str | PathLike[str]) -> Scores:
    """The edge scores of a graph file, with the file's own sign. A shared key or value gets the mean of its heads'."""
    path = Path(path).expanduser()
    with opening(path):
        stored = json.loads(decode(path.read_bytes(), path.name))
    try:
        theirs, ours = _graph_of(model, stored["cfg"])
        given = pd.Series({name: edge["score"] for name, edge in stored["edges"].items()}, dtype=float)
    except InputError:
        raise
    except KeyError, TypeError, AttributeError, ValueError:
        raise InputError(
            f"{path.name} is not a graph file with a `score` for each edge: save it as one."
        ) from None
    if len(given) != theirs.edges.sum() or not np.isfinite(given).all():
        raise InputError(f"{path.name} lacks the scores of some edges: give a number for each.")
    graph = Graph.of(model)
    destinations, sources = theirs.locate(given.index)
    scores = np.zeros(graph.edges.shape)
    np.add.at(scores, (ours[destinations], sources), given.to_numpy())
    scores /= np.bincount(ours)[:, None]
    table = pd.DataFrame({"all": scores[graph.edges]}, graph.index)
    return Scores(table, path.name, "its own metric", model.name, counts=pd.Series({"all": 1}), graph=graph)


def circuit_of_mib(model: Model, shape: dict[str, Any], names: Iterable[str]) -> Circuit:
    """From a graph file's `cfg` and the edges that it marks."""
    graph, (theirs, ours) = Graph.of(model), _graph_of(model, shape)
    given, mask = theirs.mask(names), graph.empty()
    np.logical_or.at(mask, ours, given)
    widened = mask[ours] & ~given & theirs.inputs_of(given.any(0))[:, None]
    if widened.any():
        raise InputError(
            f"Heads of {model.name} share their keys and values, and this circuit gives an edge to only some of those "
            f"that it uses: add {theirs.names(widened)[0]} and any like it."
        )
    return Circuit(mask, graph, model.name)


def _graph_of(model: Model, shape: dict[str, Any]) -> tuple[Graph, np.ndarray]:
    graph = Graph.of(model)
    expect_shape(model, replace(graph, n_layers=shape["n_layers"], n_heads=shape["n_heads"]), graph)
    return ungrouped(graph)
