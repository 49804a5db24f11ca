"""A model as a graph: sources write to the residual stream, and later destinations read it.

Sources are `input`, each head and each MLP. Destinations are each head's `<q>`, `<k>` and `<v>` input,
each MLP, and `logits`. A set of edges is a boolean matrix [destinations, sources].
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from circutils.errors import InputError, listing
lazy from circutils.models.model import Model


@dataclass(frozen=True)
class Graph:
    """The model runs in stages: 2l is layer l's attention, 2l + 1 its MLP, and the last is the logits.

    Stage -1 is the embedding. Each stage reads at `reads(stage)` and writes at `writes(stage)`.
    """

    n_layers: int
    n_heads: int
    n_kv_heads: int
    parallel: bool  # an MLP does not read its own layer's heads

    @classmethod
    def of(cls, model: Model) -> Graph:
        n_kv_heads = getattr(model.config, "num_key_value_heads", None) or model.n_heads
        return cls(model.n_layers, model.n_heads, n_kv_heads, model.architecture.parallel(model.config))

    def reads(self, stage: int) -> slice:
        inputs = self.n_heads + 2 * self.n_kv_heads
        start = stage // 2 * (inputs + 1) + stage % 2 * inputs
        return slice(start, start + (1 if stage % 2 or stage == 2 * self.n_layers else inputs))

    def writes(self, stage: int) -> slice:
        start = 1 + stage // 2 * (self.n_heads + 1) + stage % 2 * self.n_heads
        return slice(start, start + (1 if stage % 2 else self.n_heads))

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
        for stage in range(2 * self.n_layers + 1):
            edges[self.reads(stage), : self.writes(stage - (self.parallel and stage % 2)).start] = True
        return edges

    @cached_property
    def feeds(self) -> np.ndarray:
        """[destinations, sources]: the nodes that each destination is an input of. `logits` has none."""
        feeds, heads = self.empty(), np.eye(self.n_heads, dtype=bool)
        groups = np.eye(self.n_kv_heads, dtype=bool).repeat(self.n_heads // self.n_kv_heads, axis=1)
        for stage in range(2 * self.n_layers):
            feeds[self.reads(stage), self.writes(stage)] = stage % 2 or np.vstack([heads, groups, groups])
        return feeds

    def empty(self) -> np.ndarray:
        return np.zeros((len(self.destinations), len(self.sources)), dtype=bool)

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
