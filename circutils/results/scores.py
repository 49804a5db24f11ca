"""The labelled scores that every method returns."""

import json
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from html import escape
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import save
lazy from matplotlib.axes import Axes

from circutils.errors import InputError, choose
from circutils.io.files import short_name, write_whole
from circutils.io.formats import read_tensors
from circutils.sites import HEAD_KINDS, is_site, parse, standard
from circutils.stats import estimates
lazy from circutils import plots
lazy from circutils.results.graph import Graph, SpanGraph, stored_graph

FORMAT = 2  # with spans; all else is written as format 1
MAX_SCORES = 500_000_000  # that a method may keep


@dataclass(frozen=True, repr=False, eq=False)
class Scores:
    """One score for each component or set: a mean over pairs, in the metric's units.

    Positive means that the part supports the clean answer. Iterating gives the labels, so
    `scores.top(10)` can be passed wherever components are expected.
    """

    per_pair: pd.DataFrame  # the scores before averaging: labels by pairs, or by groups of pairs
    method: str
    metric: str
    model: str
    dropped: tuple[Any, ...] = ()  # rows left out because their prompts do not line up
    baseline: pd.Series | None = None  # of an intervention: each pair's metric before the edit
    sign: int = 1  # of an intervention: score = sign · (edited − baseline)
    counts: pd.Series | None = None  # where the columns are groups: the pairs in each
    graph: Graph | None = None  # where the labels are edges: the graph that they belong to

    @classmethod
    def from_runs(
        cls,
        labels: Any,
        rows: pd.Index,
        before: np.ndarray,
        after: np.ndarray,
        sign: int,
        method: str,
        metric: str,
        model: str,
        dropped: Sequence[Any] = (),
    ) -> Scores:
        index = pd.Index(labels) if isinstance(labels, list) else labels
        index = index.rename("component") if index.nlevels == 1 else index
        changes = sign * (after.reshape(len(index), len(rows)) - before) + 0.0  # turns −0.0 into 0.0
        return cls(
            pd.DataFrame(changes, index, rows),
            method,
            metric,
            model,
            tuple(dropped),
            pd.Series(before, rows),
            sign,
        )

    @property
    def edited(self) -> pd.DataFrame:
        """The metric after each edit: labels by pairs."""
        if self.baseline is None:
            raise InputError(f"{self.method} edits no run: read its scores with to_series().")
        return self.sign * self.per_pair + self.baseline

    def edge_graph(self) -> Graph:
        """The graph of scores that must be of edges."""
        if self.graph is None:
            raise InputError("These are not scores of edges: make some with attribute_edges.")
        return self.graph

    def to_series(self) -> pd.Series:
        if self.counts is None:
            return self.per_pair.mean(axis=1).rename("score")
        return (self.per_pair @ (self.counts / self.counts.sum())).rename("score")

    def unsigned(self) -> Scores:
        """With each pair's score made absolute, so that effects of opposite signs do not cancel in the mean."""
        return replace(self, per_pair=self.per_pair.abs(), baseline=None)

    def to_frame(self) -> pd.DataFrame:
        """Each score as `value`, with the `low` and `high` of its 95% bootstrap interval over pairs.

        Scores that were not kept for each pair have no interval.
        """
        if self.counts is None:
            return estimates(self.per_pair.T)
        return self.to_series().to_frame("value").assign(low=np.nan, high=np.nan)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a safetensors file that `circutils.load_scores` reads."""
        table = self.per_pair
        header = {name: getattr(self, name) for name in ("method", "metric", "model", "dropped", "sign")}
        header |= {"format": 1, "graph": self.graph and asdict(self.graph)}
        axes = {"rows": table.index, "columns": table.columns}
        if self.graph and isinstance(self.graph, SpanGraph):
            header["format"] = FORMAT
            if table.index.equals(self.graph.index):  # millions of names would not fit the header
                del axes["rows"]
        header |= {name: [list(axis.names), axis.tolist()] for name, axis in axes.items()}
        parts = {"per_pair": table, "baseline": self.baseline, "counts": self.counts}
        arrays = {name: np.ascontiguousarray(part) for name, part in parts.items() if part is not None}
        write_whole(path, save(arrays, {"circutils.scores": json.dumps(header, default=_plain)}))

    def top(self, n: int = 10, by: str = "magnitude") -> Scores:
        """The `n` largest scores by `"magnitude"` or signed `"value"`. Ties keep their order."""
        if n < 0:
            raise InputError(f"Cannot take the top {n}: ask for 0 or more.")
        return replace(self, per_pair=self.per_pair.iloc[ranked(self, by)[0][:n]])

    def plot(self, ax: Axes | None = None, *, title: str | None = None) -> Axes:
        """A heatmap for whole layers or two-level labels; otherwise bars with intervals."""
        title = title or f"{self.method}, {short_name(self.model)}"
        unit = f"effect on {self.metric}"
        if (grid := _as_grid(self.to_series())) is not None:
            return plots.heatmap(grid, ax, title=title, label=unit)
        if len(self) > 50:
            return self.top(50).plot(ax, title=f"{title} (the 50 largest of {len(self):,})")
        table = self.to_frame().rename_axis("component")
        return plots.intervals(
            table, "component", ax, title=title, xlabel=unit + " (95% interval)" * (self.counts is None)
        )

    def __getitem__(self, label: Any) -> Any:
        series = self.to_series()
        return series.loc[standard(label) if isinstance(label, str) and label not in series else label]

    def __add__(self, other: Scores) -> Scores:
        return self._combined(other, "+", operator.add)

    def __sub__(self, other: Scores) -> Scores:
        return self._combined(other, "−", operator.sub)

    def _combined(self, other: Scores, symbol: str, operation: Callable[[Any, Any], Any]) -> Scores:
        """Pair by pair where both have the same rows, and otherwise mean by mean, with no interval."""
        if not isinstance(other, Scores):
            return NotImplemented
        if set(self) != set(other):
            raise InputError("These scores have different labels: combine like with like.")
        labels = self.per_pair.index
        method, metric = (
            a if a == b else f"{a} {symbol} {b}"
            for a, b in ((self.method, other.method), (self.metric, other.metric))
        )
        combined = replace(self, method=method, metric=metric, baseline=None, sign=1)
        if (
            self.counts is None
            and other.counts is None
            and self.per_pair.columns.equals(other.per_pair.columns)
        ):
            return replace(combined, per_pair=operation(self.per_pair, other.per_pair.loc[labels]))
        means = operation(self.to_series(), other.to_series().loc[labels])
        return replace(combined, per_pair=means.to_frame("all"), counts=pd.Series({"all": self._n_pairs()}))

    def _n_pairs(self) -> int:
        return self.per_pair.shape[1] if self.counts is None else int(self.counts.sum())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.per_pair.index)

    def __len__(self) -> int:
        return len(self.per_pair)

    def _caption(self) -> str:
        dropped = f" ({len(self.dropped)} of unequal length dropped)" if self.dropped else ""
        shown = f" The 10 largest of {len(self):,}." if len(self) > 10 else ""
        if self.counts is not None and self.method.startswith("EAP"):
            shown += " For intervals, keep each pair's scores with per='pair'."
        return f"{self.method} on {self.model}: {self.metric}, mean of {self._n_pairs():,} pairs{dropped}.{shown}"

    def _shown(self) -> pd.DataFrame:
        return (self.top(10) if len(self) > 10 else self).to_frame().dropna(axis=1, how="all")

    def __repr__(self) -> str:
        return f"{self._caption()}\n{self._shown().to_string(float_format='{:.3g}'.format)}"

    def _repr_html_(self) -> str:
        table = self._shown().to_html(float_format="{:.3g}".format)
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self._caption())}</p>{table}</div>'


def _as_grid(series: pd.Series) -> pd.DataFrame | None:
    """Two-level labels as rows by columns, or whole layers as layers by heads. None for any other scores."""
    if series.index.nlevels == 2:
        return series.unstack().reindex(index=series.index.unique(0), columns=series.index.unique(1))
    names = series.index.tolist()
    if len(names) < 2 or not all(map(is_site, names)):
        return None
    sites = list(map(parse, names))
    of_heads = {(site.stack, site.kind) for site in sites if site.kind != "mlp"}
    if len(of_heads) != 1 or not all(site.kind in (*HEAD_KINDS, "mlp") for site in sites):
        return None
    cells = pd.MultiIndex.from_tuples(
        [(s.layer, -1 if s.kind == "mlp" else s.unit) for s in sites], names=["layer", "head"]
    )
    if not cells.is_unique or (grid := series.set_axis(cells).unstack()).isna().any(axis=None):
        return None
    return grid[sorted(grid.columns, key=lambda head: head < 0)].rename(columns={-1: "MLP"})


def ranked(scores: Scores, by: str) -> tuple[np.ndarray, np.ndarray]:
    """The scores' positions from best to worst, and the values that they were ranked by."""
    choose("ranking", by, ("magnitude", "value"))
    values = (scores.to_series().abs() if by == "magnitude" else scores.to_series()).to_numpy()
    order = np.argsort(-values, kind="stable")
    return order, values[order]


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else str(value)


def _axis(names: list[Any], labels: list[Any]) -> pd.Index:
    if len(names) > 1:
        return pd.MultiIndex.from_tuples(map(tuple, labels), names=names)
    return pd.Index(labels, name=names[0])


def load_scores(path: str | PathLike[str]) -> Scores:
    """Scores written by `Scores.save`."""
    expected = "a file of scores: give one written by Scores.save"
    header, arrays = read_tensors(path, "numpy", "circutils.scores", FORMAT, expected)
    graph, columns = header["graph"] and stored_graph(header["graph"]), _axis(*header["columns"])
    rows = _axis(*header["rows"]) if "rows" in header else graph.index
    return Scores(
        pd.DataFrame(arrays.pop("per_pair"), rows, columns),
        header["method"],
        header["metric"],
        header["model"],
        tuple(header["dropped"]),
        sign=header["sign"],
        graph=graph,
        **{name: pd.Series(values, columns) for name, values in arrays.items()},
    )
