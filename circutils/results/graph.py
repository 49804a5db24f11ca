"""A model as a graph: sources write to the residual stream, and later destinations read it.

Sources are `input`, each head and each MLP. Destinations are each head's `<q>`, `<k>` and `<v>` input,
each MLP, and `logits`. A set of edges is a boolean matrix [destinations, sources].
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from circutils.errors import InputError, listing
lazy from circutils.models.model import Model, expect_decoder


class Stage(NamedTuple):
    """A step of the model that reads the residual stream, writes to it, or both."""

    layer: int
    kind: str  # input, heads, mlp or logits


INPUT = Stage(0, "input")


@dataclass(frozen=True)
class Graph:
    """The model runs in stages. Each has its destinations at `reads(stage)` and its sources at `writes(stage)`."""

    n_layers: int
    n_heads: int
    n_kv_heads: int
    parallel: bool  # an MLP does not read its own layer's heads

    @classmethod
    def of(cls, model: Model) -> Graph:
        expect_decoder(model)
        if model.architecture.norms_across_heads:
            raise InputError(
                f"Edges are not defined for {model.config.model_type} models, which normalise the queries of all heads "
                "together, so that no head has an input of its own: use patch and attribute on its components."
            )
        return cls(model.n_layers, model.n_heads, model.n_kv_heads, model.architecture.parallel(model.config))

    @cached_property
    def stages(self) -> list[Stage]:
        """Those between the input and the logits, in order."""
        return [Stage(layer, kind) for layer in range(self.n_layers) for kind in ("heads", "mlp")]

    @property
    def logits(self) -> Stage:
        return Stage(self.n_layers, "logits")

    @property
    def head_inputs(self) -> int:
        """The q, k and v inputs of one layer."""
        return self.n_heads + 2 * self.n_kv_heads

    def reads(self, stage: Stage) -> slice:
        first = stage.layer * (self.head_inputs + 1)
        if stage.kind == "heads":
            return slice(first, first + self.head_inputs)
        only = first + self.head_inputs if stage.kind == "mlp" else first
        return slice(only, only + 1)

    def writes(self, stage: Stage) -> slice:
        if stage == INPUT:
            return slice(0, 1)
        first = 1 + stage.layer * (self.n_heads + 1)
        if stage.kind == "mlp":
            return slice(first + self.n_heads, first + self.n_heads + 1)
        return slice(first, first + self.n_heads)

    def upstream(self, stage: Stage) -> slice:
        """The sources that a stage reads."""
        first_unseen = stage._replace(kind="heads") if self.parallel else stage
        return slice(0, self.writes(first_unseen).start)

    @cached_property
    def sources(self) -> list[str]:
        layers = ([*(f"a{i}.h{h}" for h in range(self.n_heads)), f"m{i}"] for i in range(self.n_layers))
        return ["input", *(name for layer in layers for name in layer)]

    @cached_property
    def destinations(self) -> list[str]:
        names, unit = [], "h" if self.n_kv_heads == self.n_heads else "kv"
        for i in range(self.n_layers):
            names += [f"a{i}.h{h}<q>" for h in range(self.n_heads)]
            names += [f"a{i}.{unit}{g}<{kind}>" for kind in "kv" for g in range(self.n_kv_heads)]
            names.append(f"m{i}")
        return [*names, "logits"]

    @cached_property
    def edges(self) -> np.ndarray:
        """Every edge that exists."""
        edges = self.empty()
        for stage in (*self.stages, self.logits):
            edges[self.reads(stage), self.upstream(stage)] = True
        return edges

    @cached_property
    def feeds(self) -> np.ndarray:
        """[destinations, sources]: the nodes that each destination is an input of. `logits` has none."""
        feeds, heads = self.empty(), np.eye(self.n_heads, dtype=bool)
        groups = np.eye(self.n_kv_heads, dtype=bool).repeat(self.n_heads // self.n_kv_heads, axis=1)
        for stage in self.stages:
            feeds[self.reads(stage), self.writes(stage)] = (
                True if stage.kind == "mlp" else np.vstack([heads, groups, groups])
            )
        return feeds

    def empty(self) -> np.ndarray:
        return np.zeros((len(self.destinations), len(self.sources)), dtype=bool)

    def matrix(self, flags: np.ndarray) -> np.ndarray:
        """From a flag for each edge, in the order of `index`."""
        mask = self.empty()
        mask[self.edges] = flags
        return mask

    def names(self, mask: np.ndarray) -> list[str]:
        return [f"{self.sources[u]}->{self.destinations[v]}" for v, u in np.argwhere(mask).tolist()]

    @property
    def index(self) -> pd.Index:
        """The names of all edges, in the order of `edges`."""
        return _all_names(self).rename("edge")

    @cached_property
    def _numbers(self) -> tuple[dict[str, int], dict[str, int]]:
        sources, destinations = (
            {name: i for i, name in enumerate(names)} for names in (self.sources, self.destinations)
        )
        return sources, destinations

    def locate(self, names: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each named edge's destination and source, as an index into a matrix of edges."""
        if isinstance(names, pd.Index) and len(names) == self.edges.sum() and names.equals(self.index):
            v, u = self.edges.nonzero()
            return v, u
        (sources, destinations), names = self._numbers, list(names)
        ends = (str(name).partition("->") for name in names)
        v, u = (
            np.array([(destinations.get(b, -1), sources.get(a, -1)) for a, _, b in ends], dtype=int)
            .reshape(-1, 2)
            .T
        )
        if len(bad := np.flatnonzero((v < 0) | (u < 0) | ~self.edges[v, u])):
            raise InputError(
                f"This model has no edge {listing((repr(names[i]) for i in bad), 3)}: an edge leads to a later "
                f"node, and is named like 'a0.h0->{self.destinations[-3]}' or 'input->m0'."
            )
        return v, u

    def mask(self, names: Iterable[str]) -> np.ndarray:
        mask = self.empty()
        mask[self.locate(names)] = True
        return mask

    def inputs_of(self, nodes: np.ndarray) -> np.ndarray:
        """The destinations of these sources, and `logits`."""
        inputs = self.feeds[:, nodes].sum(1) > 0
        inputs[-1] = True
        return inputs

    def among(self, nodes: np.ndarray) -> np.ndarray:
        """Every edge among these sources and `logits`."""
        return self.edges & nodes & self.inputs_of(nodes)[:, None]

    def reached_by(self, mask: np.ndarray) -> np.ndarray:
        """The sources that one of these edges leads into, and `input`."""
        nodes = self.feeds[mask.any(1)].sum(0) > 0
        nodes[0] = True
        return nodes

    def prune(self, mask: np.ndarray) -> np.ndarray:
        """The edges that lie on a path from `input` to `logits`."""
        while True:
            alive = self.reached_by(mask) & mask.any(0)
            kept = mask & alive & self.inputs_of(alive)[:, None]
            if kept.sum() == mask.sum():
                return kept
            mask = kept


@lru_cache(maxsize=1)
def _all_names(graph: Graph) -> pd.Index:
    return pd.Index(graph.names(graph.edges))
