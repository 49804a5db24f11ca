"""The labelled scores that every method returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from circutils.errors import InputError, choose
from circutils.files import short_name
from circutils.stats import estimates

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from circutils.edges.graph import Graph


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

    def to_frame(self) -> pd.DataFrame:
        """Each score as `value`, with the `low` and `high` of its 95% bootstrap interval over pairs.

        Scores that were not kept for each pair have no interval.
        """
        if self.counts is None:
            return estimates(self.per_pair.T)
        return self.to_series().to_frame("value").assign(low=np.nan, high=np.nan)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a safetensors file that `circutils.load_scores` reads."""
        from circutils.storage import save_scores  # which builds on this class

        save_scores(self, path)

    def top(self, n: int = 10, by: str = "magnitude") -> Scores:
        """The `n` largest scores by `"magnitude"` or signed `"value"`. Ties keep their order."""
        if n < 0:
            raise InputError(f"Cannot take the top {n}: ask for 0 or more.")
        return replace(self, per_pair=self.per_pair.iloc[ranked(self, by)[0][:n]])

    def plot(self, ax: Axes | None = None, *, title: str | None = None) -> Axes:
        """A heatmap for whole layers or two-level labels; otherwise bars with intervals."""
        from circutils.plots import plot_scores  # matplotlib loads only when something is drawn

        return plot_scores(self, ax, title or f"{self.method}, {short_name(self.model)}")

    def __getitem__(self, label: Any) -> Any:
        return self.to_series().loc[label]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.per_pair.index)

    def __len__(self) -> int:
        return len(self.per_pair)

    def _caption(self) -> str:
        dropped = f" ({len(self.dropped)} of unequal length dropped)" if self.dropped else ""
        pairs = self.per_pair.shape[1] if self.counts is None else self.counts.sum()
        shown = f" The 10 largest of {len(self):,}." if len(self) > 10 else ""
        return f"{self.method} on {self.model}: {self.metric}, mean of {pairs:,} pairs{dropped}.{shown}"

    def _shown(self) -> pd.DataFrame:
        return (self.top(10) if len(self) > 10 else self).to_frame().dropna(axis=1, how="all")

    def __repr__(self) -> str:
        return f"{self._caption()}\n{self._shown().to_string(float_format='{:.3g}'.format)}"

    def _repr_html_(self) -> str:
        table = self._shown().to_html(float_format="{:.3g}".format)
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self._caption())}</p>{table}</div>'


def ranked(scores: Scores, by: str) -> tuple[np.ndarray, np.ndarray]:
    """The scores' positions from best to worst, and the values that they were ranked by."""
    choose("ranking", by, ("magnitude", "value"))
    values = (scores.to_series().abs() if by == "magnitude" else scores.to_series()).to_numpy()
    order = np.argsort(-values, kind="stable")
    return order, values[order]
