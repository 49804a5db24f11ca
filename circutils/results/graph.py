"""A model as a graph: sources write to the residual stream, and later destinations read it.

Sources are `input`, each head and each MLP. Destinations are each head's `<q>`, `<k>` and `<v>` input,
each MLP, and `logits`. A set of edges is a boolean matrix [destinations, sources]. A graph with spans has one such
matrix for each, as a first axis.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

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

    @property
    def plain(self) -> Graph:
        """Without spans: the model's shape alone."""
        return self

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
            edges[..., self.reads(stage), self.upstream(stage)] = True
        return edges

    @cached_property
    def feeds(self) -> np.ndarray:
        """[destinations, sources]: the nodes that each destination is an input of. `logits` has none."""
        feeds, heads = self.plain.empty(), np.eye(self.n_heads, dtype=bool)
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

    def locate(self, names: Iterable[str]) -> tuple[np.ndarray, ...]:
        """Each named edge's destination and source, as an index into a matrix of edges."""
        if isinstance(names, pd.Index) and len(names) == self.edges.sum() and names.equals(self.index):
            return self.edges.nonzero()
        return self._parse(list(map(str, names)))

    def _parse(self, names: list[str]) -> tuple[np.ndarray, ...]:
        if at_span := next((name for name in names if "@" in name), None):
            raise InputError(
                f"{at_span!r} is an edge at a span: say how to find those, as with spans='auto'."
            )
        sources, destinations = self._numbers
        ends = (name.partition("->") for name in names)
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

    def across_spans(
        self, values: np.ndarray, reduce: Callable[..., np.ndarray], reads: slice = slice(None)
    ) -> np.ndarray:
        """A value for each of these destinations. Only keys and values join one span to another, and share theirs."""
        return values

    @cached_property
    def outputs(self) -> np.ndarray:
        """The one destination that the metric reads."""
        outputs = np.zeros(self.edges.shape[:-1], dtype=bool)
        outputs.flat[-1] = True
        return outputs

    def inputs_of(self, nodes: np.ndarray) -> np.ndarray:
        """The destinations of these sources, and `logits`."""
        destinations, sources = self._fed
        inputs = np.zeros((*nodes.shape[:-1], len(self.destinations)), dtype=bool)
        np.logical_or.at(inputs, (..., destinations), nodes[..., sources])
        return self.across_spans(inputs, np.max) | self.outputs

    def among(self, nodes: np.ndarray) -> np.ndarray:
        """Every edge among these sources and `logits`."""
        return self.edges & nodes[..., None, :] & self.inputs_of(nodes)[..., None]

    def reached_by(self, mask: np.ndarray) -> np.ndarray:
        """The sources that one of these edges leads into, and `input`."""
        destinations, sources = self._fed
        nodes = np.zeros((*mask.shape[:-2], len(self.sources)), dtype=bool)
        np.logical_or.at(nodes, (..., sources), self.across_spans(mask.any(-1), np.max)[..., destinations])
        nodes[..., 0] = True
        return nodes

    @cached_property
    def _fed(self) -> tuple[np.ndarray, ...]:
        return self.feeds.nonzero()

    def prune(self, mask: np.ndarray) -> np.ndarray:
        """The edges that lie on a path from `input` to `logits`."""
        while True:
            kept = mask & self.among(self.reached_by(mask) & mask.any(-2))
            if kept.sum() == mask.sum():
                return kept
            mask = kept


@dataclass(frozen=True)
class SpanGraph(Graph):
    """Every edge once for each span, named as in `a9.h9->logits@end`. It then covers that span's tokens only."""

    rule: tuple[str, ...]  # that finds the spans in a row
    spans: tuple[str, ...]  # in their usual order, with the end last

    @cached_property
    def plain(self) -> Graph:
        return Graph(self.n_layers, self.n_heads, self.n_kv_heads, self.parallel)

    def empty(self) -> np.ndarray:
        return np.zeros((len(self.spans), len(self.destinations), len(self.sources)), dtype=bool)

    def names(self, mask: np.ndarray) -> list[str]:
        return [
            f"{name}@{span}"
            for span, own in zip(self.spans, mask, strict=True)
            for name in self.plain.names(own)
        ]

    def _parse(self, names: list[str]) -> tuple[np.ndarray, ...]:
        parts = [name.partition("@") for name in names]
        at = pd.Index(self.spans).get_indexer([span for _, _, span in parts])
        if (at < 0).any():
            raise InputError(
                f"{names[at.argmin()]!r} is at no span: end it in @ and one of {listing(self.spans)}."
            )
        return at, *self.plain.locate([edge for edge, _, _ in parts])

    @cached_property
    def _is_key_or_value(self) -> np.ndarray:
        return np.array([name.endswith(("<k>", "<v>")) for name in self.destinations])

    def across_spans(
        self, values: np.ndarray, reduce: Callable[..., np.ndarray], reads: slice = slice(None)
    ) -> np.ndarray:
        return np.where(self._is_key_or_value[reads], reduce(values, axis=0), values)


def stored_graph(fields: dict[str, Any]) -> Graph:
    """From `asdict`, by way of JSON."""
    if "spans" not in fields:
        return Graph(**fields)
    graph = SpanGraph(**fields)
    return replace(graph, rule=tuple(graph.rule), spans=tuple(graph.spans))


@lru_cache(maxsize=2)
def _all_names(graph: Graph) -> pd.Index:
    if isinstance(graph, SpanGraph):
        first, *others = (_all_names(graph.plain) + f"@{span}" for span in graph.spans)
        return first.append(others)
    return pd.Index(graph.names(graph.edges))
