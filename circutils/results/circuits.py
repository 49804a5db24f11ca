"""A circuit: a set of edges, or of neurons."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from os import PathLike

import numpy as np
lazy from matplotlib.axes import Axes

from circutils.errors import InputError, listing
from circutils.io.files import short_name, write_whole
from circutils.results.graph import Graph, SpanGraph
from circutils.results.scores import Scores
lazy from circutils.models.model import Model
lazy from circutils.results import layouts

FORMAT = 2  # with spans; all else is written as format 1


@dataclass(frozen=True, repr=False, eq=False)
class Circuit:
    """A set of edges of a model's graph. Iterating gives their names."""

    mask: np.ndarray
    graph: Graph
    model: str

    @property
    def nodes(self) -> list[str]:
        """The heads and MLPs that send an edge."""
        return [self.graph.sources[u] for u in np.unique(self.mask.nonzero()[-1]) if u]

    def prune(self) -> Circuit:
        """Without the edges that lie on no path from `input` to `logits`."""
        return replace(self, mask=self.graph.prune(self.mask))

    def plot(self, ax: Axes | None = None, *, scores: Scores | None = None, title: str | None = None) -> Axes:
        """A diagram with the input at the bottom. With `scores`, edges show their sign and strength."""
        title = title or f"{len(self):,} edges of {short_name(self.model)}"
        if len(self) > layouts.MOST_EDGES:
            title += f" ({'a sample of' if scores is None else 'the strongest'} {layouts.MOST_EDGES})"
        return layouts.circuit_diagram(self.graph, self.mask, scores).draw(ax, title)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a JSON file that `read_circuit` reads."""
        version = FORMAT if isinstance(self.graph, SpanGraph) else 1
        stored = {"format": version, "model": self.model, "graph": asdict(self.graph), "edges": list(self)}
        write_whole(path, json.dumps(stored, indent=1).encode())

    def __iter__(self) -> Iterator[str]:
        return iter(self.graph.names(self.mask))

    def __len__(self) -> int:
        return int(self.mask.sum())

    def __repr__(self) -> str:
        kind = "edges at spans" if isinstance(self.graph, SpanGraph) else "edges"
        return f"Circuit of {len(self):,} {kind} in {self.model}, through {listing(self.nodes, 40) or 'no component'}"


@dataclass(frozen=True, repr=False, eq=False)
class Neurons:
    """A set of a model's neurons. Attention is no part of it, and always runs. Iterating gives their names."""

    mask: np.ndarray  # over the neurons of every layer, end to end
    widths: tuple[int, ...]  # the neurons in each layer
    model: str

    @property
    def by_layer(self) -> list[np.ndarray]:
        return np.split(self.mask, np.cumsum(self.widths)[:-1])

    def save(self, path: str | PathLike[str]) -> None:
        """Write a JSON file that `read_circuit` reads."""
        stored = {"format": 1, "model": self.model, "widths": self.widths, "neurons": list(self)}
        write_whole(path, json.dumps(stored, indent=1).encode())

    def __iter__(self) -> Iterator[str]:
        for layer, own in enumerate(self.by_layer):
            yield from (f"m{layer}.n{neuron}" for neuron in np.flatnonzero(own))

    def __len__(self) -> int:
        return int(self.mask.sum())

    def __repr__(self) -> str:
        return f"Circuit of {len(self):,} neurons in {self.model}: {listing(self) or 'none'}"


def expect_shape(model: Model, made_for: object, own: object) -> None:
    if made_for != own:
        raise InputError(
            f"This circuit is for a model of another shape ({made_for}) than {model.name}: use one like it."
        )
