"""Read a circuit that a user names, or gives as a file."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from circutils.errors import InputError, listing
from circutils.io.formats import check_format
from circutils.io.text import MAX_BYTES, decode, opening
from circutils.io.workbooks import read_sheets
from circutils.models.components import site_sets
from circutils.models.model import Model
from circutils.results.circuits import FORMAT, Circuit, Neurons, expect_shape
from circutils.results.graph import Graph, SpanGraph, stored_graph
from circutils.results.mib import circuit_of_mib
from circutils.results.scores import Scores
from circutils.sites import standard

_LIKE_A_NAME = re.compile(r"->|\d\.\w|\dh\d|^m\d", re.IGNORECASE)
# A line of small numbers and words for their kinds is meant as a name, even in a spelling that we cannot read.
_LIKE_A_PLACE = re.compile(
    r"(?=.*\d)(?:layer|head|block|attn|mlp|[lham\W_]|(?<!\d)\d{1,3}(?!\d))+", re.IGNORECASE
)
_OF_NAMES = re.compile(r"(edge|head|mlp|neuron|component|node|name)s?", re.IGNORECASE)
_OF_FLAGS = re.compile(r"in.?(graph|circuit)|included?|keep|kept|selected|mask", re.IGNORECASE)
_FLAGS = {
    "true": True,
    "yes": True,
    "1": True,
    "1.0": True,
    "false": False,
    "no": False,
    "0": False,
    "0.0": False,
}


def read_circuit(model: Model, source: Any, *, graph: Callable[[], Graph] | None = None) -> Circuit | Neurons:
    """A circuit of this model from a circuit, scores, a list of names, or a file.

    The names are edges, or neurons, or else heads and MLPs. Those stand for every edge among them, `input` and
    `logits`; if no MLP is named, all are included. A file is one from `save`, a graph of EAP-IG or MIB,
    a JSON list, or text or xlsx with nothing but names, or with a column `edge` or `component`. Where names
    come with flags, such as `in_graph`, only the flagged ones count. Heads may be written `9.6` or `L9H6`.
    Bare names of edges at spans need a `graph` that has those spans, which is made only then.
    """
    if isinstance(source, str | PathLike):
        source = _read_file(model, Path(source).expanduser())
    if isinstance(source, Neurons):
        expect_shape(model, source.widths, model.mlp_widths)
        return replace(source, model=model.name)
    if isinstance(source, Circuit | Scores) and source.graph:
        expect_shape(model, source.graph.plain, Graph.of(model))
        graph = source.edge_graph if isinstance(source, Scores) else None
    if isinstance(source, Circuit):
        return replace(source, model=model.name)
    names = [standard(name) for name in _listed(source)]
    if graph and any("@" in name for name in names):
        return Circuit((own := graph()).mask(names), own, model.name)
    if any(".n" in name.partition("@")[0] for name in names):
        return _of_neurons(model, names)
    return _of_edges_or_nodes(model, names)


def _of_edges_or_nodes(model: Model, names: list[str]) -> Circuit:
    graph = Graph.of(model)
    if not names or any("->" in name for name in names):
        return Circuit(graph.mask(names), graph, model.name)
    nodes_named = [name for name in names if name not in ("input", "logits")]
    wanted = {"input", *(site.name() for site in site_sets(model, {"": nodes_named}, ("z", "mlp"))[""])}
    every_mlp = not any(name[0] == "m" for name in wanted)
    nodes = np.array([name in wanted or (every_mlp and name[0] == "m") for name in graph.sources])
    return Circuit(graph.among(nodes), graph, model.name)


def _of_neurons(model: Model, names: list[str]) -> Neurons:
    if others := [name for name in names if ".n" not in name]:
        raise InputError(f"A circuit of neurons cannot also hold {listing(others)}: give one kind of part.")
    starts = np.cumsum([0, *model.mlp_widths])
    mask = np.zeros(starts[-1], dtype=bool)
    for site in site_sets(model, {"": names})[""]:
        mask[starts[site.layer] + site.unit] = True
    return Neurons(mask, model.mlp_widths, model.name)


def _listed(source: Any) -> Iterable[Any]:
    """The names in a list, a table, or a mapping from names to flags or to records with one."""
    if isinstance(source, pd.DataFrame):
        table = source.reset_index(drop=not any(source.index.names))
        return _names_in([list(table.columns), *table.to_numpy(object).tolist()], "The table")
    if isinstance(source, pd.Series) and not pd.api.types.is_string_dtype(source):
        source = source.to_dict()
    if isinstance(source, Mapping) and isinstance(source.get("edges"), Mapping):
        source = source["edges"]
    if not isinstance(source, Mapping):
        return source
    flags = {
        name: value.get("in_graph") if isinstance(value, Mapping) else value for name, value in source.items()
    }
    return [name for name, flag in flags.items() if _is_set(flag, name)]


def _is_set(flag: Any, name: object) -> bool:
    if (text := str(flag).strip().lower()) not in _FLAGS:
        raise InputError(
            f"{name} is marked {flag!r}, which is neither true nor false: pass flags, or just the names."
        )
    return _FLAGS[text]


def _read_file(model: Model, path: Path) -> Any:
    """The file's names, unless it says that they belong to a model of another shape."""
    with opening(path):
        if path.suffix.lower() == ".xlsx":
            sheets = [rows for rows in read_sheets(path, MAX_BYTES) if any(map(_has_name, rows))]
            if len(sheets) > 1:
                raise InputError(f"{path.name} has names on several sheets: keep one.")
            return _names_in(sheets[0] if sheets else [], path.name)
        text = decode(path.read_bytes(), path.name)
        if path.suffix.lower() != ".json":
            rows = [[cell.strip(" \"'[]") for cell in re.split(r"[,;\t|]", x)] for x in text.split("\n")]
            return _names_in(rows, path.name)
        stored = json.loads(text, parse_float=str)
    match stored:
        case {"format": int(version)} if version > FORMAT:
            check_format(path, version, FORMAT)
        case {"format": int(), "graph": dict(shape), "edges": list(edges)}:
            if set(shape) in [{field.name for field in fields(kind)} for kind in (Graph, SpanGraph)]:
                graph = stored_graph(shape)
                expect_shape(model, graph.plain, Graph.of(model))
                return Circuit(graph.mask(map(standard, edges)), graph, model.name)
        case {"format": int(), "widths": list(widths), "neurons": list(neurons)}:
            expect_shape(model, tuple(widths), model.mlp_widths)
            return _of_neurons(model, neurons)
        case {"cfg": {"n_layers": int(), "n_heads": int()}, "edges": dict(edges)}:
            return circuit_of_mib(model, stored["cfg"], map(standard, _listed(edges)))
        case {"edges": list() | dict() as edges}:
            return edges
        case {"edges": _}:
            raise InputError(f"The `edges` of {path.name} are not a list of names: save the circuit again.")
        case list():
            return stored
        case dict() if stored and all(_has_name([name]) for name in stored):
            return stored
    raise InputError(f"{path.name} is not a saved circuit or a list of names: save it as one.")


def _has_name(row: list[Any]) -> bool:
    return any(_LIKE_A_NAME.search(str(cell)) or _is_place(str(cell)) for cell in row)


def _is_place(text: str) -> bool:
    return len(text) < 30 and not text.isdigit() and _LIKE_A_PLACE.fullmatch(text) is not None


def _flagged(header: list[str], body: list[list[Any]], origin: str) -> list[list[Any]]:
    """The rows of a table that its columns of flags leave in."""
    for at, name in enumerate(header):
        cells = [row[at] if at < len(row) else "" for row in body]
        if _OF_FLAGS.fullmatch(name):
            body = [row for row, cell in zip(body, cells, strict=True) if _is_set(cell, f"A row of {origin}")]
        elif {str(cell).lower() for cell in cells} & {"false", "no"}:
            raise InputError(
                f"The column {name!r} of {origin} may say which rows are in the circuit: name it in_graph, or remove it."
            )
    return body


def _names_in(rows: list[list[Any]], origin: str) -> list[Any]:
    """The cells under any title and header. Of a table, only the columns of names: a score of 0.5 is no head."""
    rows = [row for row in rows if any(cell != "" for cell in row)]
    start = next((at for at, row in enumerate(rows) if _has_name(row)), None)
    if start is None:
        raise InputError(f"{origin} names no head or edge: write them like a9.h9 or a0.h1->m2.")
    header, body = [str(cell).strip() for cell in rows[start - 1]] if start else [], rows[start:]
    columns = [at for at, name in enumerate(header) if _OF_NAMES.fullmatch(name)]
    width = max(at + 1 for row in body for at, cell in enumerate(row) if cell != "")
    is_table = sum(map(bool, header)) > 1 and 1 < width <= len(header)
    if is_table and columns:
        body = [[row[at] for at in columns if at < len(row)] for row in _flagged(header, body, origin)]
    elif len(body) > 1:
        numbers = [{bool(re.fullmatch(r"-?[\d.]+", str(x))) for x in row if x != ""} for row in body]
        if {True, False} in numbers or (is_table and {True} in numbers):
            raise InputError(
                f"{origin} may hold scores beside its names: head the names `edge` or `component`."
            )
    return [cell for row in body for cell in row if cell != ""]
