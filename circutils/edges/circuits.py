"""Circuits: sets of edges, chosen from scores, named by the user, or read from a file."""

import heapq
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from circutils.components import component_sets
from circutils.edges.graph import Graph
from circutils.errors import InputError, listing, unknown
from circutils.files import write_whole
from circutils.models import Model
from circutils.scores import Scores
from circutils.tables import MAX_BYTES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMAT = 1


@dataclass(frozen=True, repr=False, eq=False)
class Circuit:
    """A set of edges of a model's graph. Iterating gives their names."""

    mask: np.ndarray
    graph: Graph
    model: str

    @property
    def nodes(self) -> list[str]:
        """The heads and MLPs that send an edge."""
        return [self.graph.sources[u] for u in np.flatnonzero(self.mask.any(0)) if u]

    def prune(self) -> "Circuit":
        """Without the edges that lie on no path from `input` to `logits`."""
        return replace(self, mask=self.graph.prune(self.mask))

    def plot(
        self, ax: "Axes | None" = None, *, scores: Scores | None = None, title: str | None = None
    ) -> "Axes":
        """A diagram with the input at the bottom. With `scores`, stronger edges are thicker."""
        from circutils.diagrams import draw_circuit  # matplotlib loads only when something is drawn

        return draw_circuit(self, ax, scores, title or f"{len(self):,} edges of {self.model.split('/')[-1]}")

    def save(self, path: str | PathLike[str]) -> None:
        """Write a JSON file that `read_circuit` reads."""
        stored = {"format": FORMAT, "model": self.model, "graph": asdict(self.graph), "edges": list(self)}
        write_whole(path, json.dumps(stored, indent=1).encode())

    def __iter__(self) -> Iterator[str]:
        return iter(self.graph.names(self.mask))

    def __len__(self) -> int:
        return int(self.mask.sum())

    def __repr__(self) -> str:
        return f"Circuit of {len(self):,} edges in {self.model}, through {listing(self.nodes, 40) or 'no component'}"


def read_circuit(model: Model, source: Any) -> Circuit:
    """A circuit of this model from a `Circuit`, edge scores, a list of names, or a file.

    The names are edges, or else heads and MLPs. Nodes stand for every edge among them, `input` and
    `logits`; if no MLP is named, all are included. A file is one from `Circuit.save`, a JSON list, or text
    with names between commas or on lines. Heads may be written `9.6` or `L9H6`.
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


def _read_file(path: Path) -> tuple[Iterable[str], Graph | None]:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"There is no circuit file {str(path)!r} under {MAX_BYTES // 10**6} MB: give a path or a list of names."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            stored = json.loads(text, parse_float=str)
            if isinstance(stored, list):
                return stored, None
            if stored["format"] > FORMAT:
                raise InputError(f"{path.name} was written by a newer circutils: upgrade to read it.")
            return stored["edges"], Graph(**stored["graph"])
    except (UnicodeDecodeError, json.JSONDecodeError, KeyError, TypeError):
        raise InputError(
            f"{path.name} is not a saved circuit or a UTF-8 list of names: save it as one."
        ) from None
    cells = [cell for raw in re.split(r"[,;\t\n]", text) if (cell := raw.strip(" \"'"))]
    start = next(
        (i for i, cell in enumerate(cells) if re.search(r"->|\d\.\w|\dh\d|^m\d", cell.lower())), None
    )
    if start is None:
        raise InputError(f"{path.name} names no head or edge: write them like a9.h9 or a0.h1->m2.")
    return cells[start:], None  # what stands before is a title or a header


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
        if scores.graph is None:
            raise InputError("These are not scores of edges: make some with attribute_edges.")
        best = scores.top(len(scores), by).to_series()
        self.graph, self.model = scores.graph, scores.model
        self.values = (best.abs() if by == "magnitude" else best).to_numpy()
        self.destinations, self.sources = self.graph.locate(best.index)

    def circuit(self, size: int, method: str = "top", prune: bool = True) -> Circuit:
        if method not in ("top", "greedy"):
            raise unknown("method", method, ("top", "greedy"))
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
