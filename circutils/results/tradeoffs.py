"""What fine-tunes gain on a target task against what they forget, over learning rates."""

from collections.abc import Mapping
from string import ascii_lowercase
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from circutils import plots, stats

type Setting = tuple[str, float | None]  # a method, and its learning rate or None for the mean over its rates

UNTUNED: Setting = ("none", 0.0)
CALIBRATED: Setting = ("calibrated", 0.0)
_STYLES = {
    "circuit": (plots.COLOURS[0], "o"),
    "random heads": (plots.CONTROL, "s"),
    "LoRA": (plots.COLOURS[2], "^"),
    "full": (plots.COLOURS[1], "D"),
}
_RING: dict[str, Any] = {
    "markersize": 11,
    "markerfacecolor": "none",
    "color": "black",
    "markeredgewidth": 0.7,
}
CURVES = list(_STYLES)  # the methods that are tuned at every rate


class Tradeoff:
    """`results` has a `value` for each `method`, `rate`, `seed`, `target`, `measure` and `item`.

    The measure `validation` chooses rates, and `transfer` is reported. A measure such as `loss` pools those named
    like `loss: English`. Rows that differ only in another column, such as the number of examples, are averaged.
    """

    def __init__(self, results: pd.DataFrame) -> None:
        self.results = results.assign(
            item=results["item"].astype(str), family=results.measure.str.partition(":")[0]
        )

    def values(self, measure: str, setting: Setting) -> pd.DataFrame:
        """Seeds by items, for the seeds that every target has."""
        method, rate = setting
        rows = self.results[self.results.method == method]
        rows = rows[(rows.measure == measure) | (rows.family == measure)]
        if rate is not None:
            rows = rows[rows.rate == rate]
        return rows.pivot_table("value", "seed", ["target", "measure", "item"]).dropna()

    def estimate(self, measure: str, setting: Setting, less: Setting | None = None) -> stats.Estimate:
        """The mean, or the paired lead over `less`. The interval allows for seeds and items, and NaN means not run."""
        table = self.values(measure, setting)
        if less is not None:
            table, other = table.align(self.values(measure, less), join="inner")
            table = table - other
        if table.empty:
            return stats.Estimate(np.nan, np.nan, np.nan)
        # A sentence and its translations are resampled together.
        sentences = [f"{name} {item}" for _, name, item in table.columns]
        return stats.crossed_bootstrap(table, sentences)

    def validation(self, method: str) -> pd.Series:
        """Accuracy on the target's validation items, by rising rate."""
        rows = self.results[(self.results.method == method) & (self.results.measure == "validation")]
        return rows.groupby("rate").value.mean().round(9)

    def best(self, method: str) -> Setting:
        """The method at its best rate on validation. A tie goes to the lower rate."""
        accuracy = self.validation(method)
        return method, float(accuracy.idxmax()) if len(accuracy) else np.nan

    def matched(self, first: str, second: str) -> tuple[Setting, Setting]:
        """Each method at its lowest rate that reaches the highest validation accuracy that both reach.

        If that is no better than no tuning, there is no transfer to match, and both rates are NaN.
        """
        one, other = self.validation(first), self.validation(second)
        level = np.minimum(one.max(), other.max())
        if not level > self.validation("none").max():
            return (first, np.nan), (second, np.nan)
        return (first, float((one >= level).idxmax())), (second, float((other >= level).idxmax()))

    def table(self) -> pd.DataFrame:
        """`estimate` for every method, rate and measure."""
        settings = self.results[["method", "rate"]].drop_duplicates().itertuples(index=False)
        measures = dict.fromkeys([*self.results.family, *self.results.measure])
        rows = {
            (method, rate, measure): self.estimate(measure, (method, rate))
            for method, rate in settings
            for measure in measures
        }
        index = pd.MultiIndex.from_tuples(rows, names=["method", "rate", "measure"])
        return pd.DataFrame(rows.values(), index).dropna(subset="value")

    def plot(self, labels: Mapping[str, str], marked_rate: float, title: str) -> Axes:
        """The change in each measure of `labels` against the gain in transfer, as a curve over each method's rates."""
        present = {name: label for name, label in labels.items() if name in set(self.results.family)}
        axes = plots.panels(len(present), title, height=4.4, sharex=True)
        calibrated = self.estimate("transfer", CALIBRATED, UNTUNED).value
        for ax, letter, (measure, label) in zip(axes, ascii_lowercase, present.items(), strict=False):
            heading = f"({letter}) {measure.capitalize()}"
            with plots.drawing(ax, (0, 0), heading, "gain in target accuracy", label):
                for method in CURVES:
                    self._draw(ax, measure, method, marked_rate)
                ax.plot(0, 0, "*", color="black", markersize=9, label="no tuning", zorder=2.5)
                ax.plot([], [], "o", **_RING, label=f"rate {marked_rate:g}")
                ax.axvline(calibrated, color="0.4", linewidth=0.8, linestyle="--", label="calibration alone")
                ax.margins(0.2, 0.12)
                ax.locator_params(axis="x", nbins=5)
        handles, names = axes[0].get_legend_handles_labels()
        axes[0].figure.legend(handles, names, loc="outside lower center", ncols=len(names), frameon=False)
        return axes[0]

    def _draw(self, ax: Axes, measure: str, method: str, marked_rate: float) -> None:
        """From no tuning through the rising rates, with markers that grow."""
        rates = self.validation(method).index.to_numpy()
        if not len(rates):
            return
        x, y = (
            pd.DataFrame([self.estimate(name, (method, rate), UNTUNED) for rate in rates])
            for name in ("transfer", measure)
        )
        colour, marker = _STYLES[method]
        ax.plot([0, *x.value], [0, *y.value], color=colour, linewidth=1.2)
        sizes = np.linspace(14, 55, len(rates))
        ax.scatter(x.value, y.value, sizes, color=colour, marker=marker, label=method, zorder=3)
        ax.plot(x.value[rates == marked_rate], y.value[rates == marked_rate], "o", **_RING)
        # Intervals may run off the panel: with few seeds, they would squeeze the curves into a dot.
        across = np.array([[x.low, y.value], [x.high, y.value]]).transpose(2, 0, 1)
        upright = np.array([[x.value, y.low], [x.value, y.high]]).transpose(2, 0, 1)
        bars = LineCollection([*across, *upright], color=colour, alpha=0.25, linewidth=0.8)
        ax.add_collection(bars, autolim=False)
