"""Read a circuit that a user names, or gives as a file."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from circutils.errors import InputError
from circutils.io.formats import check_format
from circutils.io.tables import MAX_BYTES, opening
from circutils.io.workbooks import read_sheets
from circutils.models.components import component_sets
from circutils.models.model import Model
from circutils.results.circuits import FORMAT, Circuit
from circutils.results.graph import Graph

_LIKE_A_NAME = re.compile(r"->|\d\.\w|\dh\d|^m\d", re.IGNORECASE)
_OF_NAMES = re.compile(r"(edge|head|mlp|component|node|name)s?", re.IGNORECASE)


def read_circuit(model: Model, source: Any) -> Circuit:
    """A circuit of this model from a `Circuit`, edge scores, a list of names, or a file.

    The names are edges, or else heads and MLPs. Nodes stand for every edge among them, `input` and
    `logits`; if no MLP is named, all are included. A file is one from `Circuit.save`, a JSON list, or text
    or xlsx with nothing but names, or with a column `edge` or `component`. Heads may be written `9.6` or `L9H6`.
    """
    graph, made_for = Graph.of(model), getattr(source, "graph", None)
    if isinstance(source, str | PathLike):
        source, made_for = _read_file(Path(source).expanduser())
    if made_for not in (None, graph):
        raise InputError(
            f"This circuit is for a model of another shape ({made_for}) than {model.name}: use one like it."
        )
    if isinstance(source, Circuit):
        return replace(source, model=model.name)
    names = [_standard(name) for name in source]
    if not names or any("->" in name for name in names):
        return Circuit(graph.mask(names), graph, model.name)
    wanted = {
        "input",
        *component_sets(model, {"": [name for name in names if name not in ("input", "logits")]})[""],
    }
    every_mlp = not any(name[0] == "m" for name in wanted)
    nodes = np.array([name in wanted or (every_mlp and name[0] == "m") for name in graph.sources])
    return Circuit(graph.edges & nodes & graph.inputs_of(nodes)[:, None], graph, model.name)


def _standard(name: Any) -> str:
    if not isinstance(name, str):
        raise InputError(f"{name!r} is not a name: give heads as text, since 10.1 and 10.10 are one number.")
    return re.sub(r"^(?:l(\d+)\.?h|(\d+)\.)(\d+)$", r"a\1\2.h\3", "".join(name.lower().split()))


def _read_file(path: Path) -> tuple[Iterable[Any], Graph | None]:
    with opening(path):
        if path.suffix.lower() == ".xlsx":
            sheets = [rows for rows in read_sheets(path, MAX_BYTES) if any(map(_has_name, rows))]
            if len(sheets) > 1:
                raise InputError(f"{path.name} has names on several sheets: keep one.")
            return _names_in(sheets[0] if sheets else [], path.name), None
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() != ".json":
            rows = [[cell.strip(" \"'[]") for cell in re.split(r"[,;\t|]", x)] for x in text.split("\n")]
            return _names_in(rows, path.name), None
        stored = json.loads(text, parse_float=str)
    if isinstance(stored, list):
        return stored, None
    try:
        check_format(path, stored["format"], FORMAT)
        return stored["edges"], Graph(**stored["graph"])
    except KeyError, TypeError:
        raise InputError(f"{path.name} is not a saved circuit or a list of names: save it as one.") from None


def _has_name(row: list[Any]) -> bool:
    return any(_LIKE_A_NAME.search(str(cell)) for cell in row)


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
        body = [[row[at] for at in columns if at < len(row)] for row in body]
    elif len(body) > 1:
        numbers = [{bool(re.fullmatch(r"-?[\d.]+", str(x))) for x in row if x != ""} for row in body]
        if {True, False} in numbers or (is_table and {True} in numbers):
            raise InputError(
                f"{origin} may hold scores beside its names: head the names `edge` or `component`."
            )
    return [cell for row in body for cell in row if cell != ""]
