"""The labelled scores that every method returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from circutils.errors import InputError, unknown
from circutils.stats import estimates

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False, eq=False)
class Scores:
    """One score for each component or set: a mean over pairs, in the metric's units.

    Positive means that the part supports the clean answer. Iterating gives the labels, so
    `scores.top(10)` can be passed wherever components are expected.
    """

    edited: pd.DataFrame  # the metric after each edit: labels by pairs
    baseline: pd.Series  # the metric of each pair's run before any edit
    sign: int  # score = sign · (edited − baseline)
    method: str
    metric: str
    model: str
    dropped: tuple[Any, ...] = ()  # rows left out because their prompts do not line up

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
    ) -> "Scores":
        index = pd.Index(labels) if isinstance(labels, list) else labels
        index = index.rename("component") if index.nlevels == 1 else index
        edited = pd.DataFrame(after.reshape(len(index), len(rows)), index=index, columns=rows)
        return cls(edited, pd.Series(before, index=rows), sign, method, metric, model, tuple(dropped))

    @property
    def per_pair(self) -> pd.DataFrame:
        """The scores before averaging: labels by pairs."""
        return self.sign * (self.edited - self.baseline) + 0.0  # adding 0.0 turns −0.0 into 0.0

    def to_series(self) -> pd.Series:
        return self.per_pair.mean(axis=1).rename("score")

    def to_frame(self) -> pd.DataFrame:
        """Each score as `value`, with the `low` and `high` of its 95% bootstrap interval over pairs."""
        return estimates(self.per_pair.T)

    def top(self, n: int = 10, by: str = "magnitude") -> "Scores":
        """The `n` largest scores by `"magnitude"` or signed `"value"`. Ties keep their order."""
        if by not in ("magnitude", "value"):
            raise unknown("ranking", by, ("magnitude", "value"))
        if n < 0:
            raise InputError(f"Cannot take the top {n}: ask for 0 or more.")
        scores = self.to_series().to_numpy()
        order = np.argsort(-(np.abs(scores) if by == "magnitude" else scores), kind="stable")
        return replace(self, edited=self.edited.iloc[order[:n]])

    def plot(self, ax: "Axes | None" = None, *, title: str | None = None) -> "Axes":
        """A heatmap for whole layers or two-level labels; otherwise bars with intervals."""
        from circutils.plots import plot_scores  # matplotlib loads only when something is drawn

        return plot_scores(self, ax, title or f"{self.method}, {self.model.split('/')[-1]}")

    def __getitem__(self, label: Any) -> Any:
        return self.to_series().loc[label]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.edited.index)

    def __len__(self) -> int:
        return len(self.edited)

    def _caption(self) -> str:
        dropped = f" ({len(self.dropped)} of unequal length dropped)" if self.dropped else ""
        shown = f" The 10 largest of {len(self):,}." if len(self) > 10 else ""
        return f"{self.method} on {self.model}: {self.metric}, mean of {len(self.baseline):,} pairs{dropped}.{shown}"

    def _shown(self) -> pd.DataFrame:
        return (self.top(10) if len(self) > 10 else self).to_frame()

    def __repr__(self) -> str:
        return f"{self._caption()}\n{self._shown().to_string(float_format='{:.3g}'.format)}"

    def _repr_html_(self) -> str:
        table = self._shown().to_html(float_format="{:.3g}".format)
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self._caption())}</p>{table}</div>'
