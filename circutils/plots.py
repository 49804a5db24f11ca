"""A few kinds of figure in one theme. Each draws on `ax`, or on a new figure, and returns the axes.

Data is a table with a column `value`, and optionally `low` and `high`; a Series of values; or a dict of
either, one for each line. Named index levels count as columns.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy
from scipy.cluster import hierarchy

type Data = pd.DataFrame | pd.Series | Mapping[str, pd.DataFrame | pd.Series]
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito
CONTROL = "#7f7f7f"
_FONTS: dict[Any, Any] = {"pdf.fonttype": 42, "ps.fonttype": 42}  # publishers refuse the default Type 3 fonts
THEME: dict[Any, Any] = {
    "axes.prop_cycle": plt.cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "figure.dpi": 90,
    "font.size": 9,
    "legend.frameon": False,
    **_FONTS,
}
_MARKERS = "osD^vPX<>"


class _Figure(Figure):
    def savefig(self, *arguments: Any, **options: Any) -> None:
        """The kind of font is read only on saving, when the theme no longer applies."""
        with mpl.rc_context(_FONTS):
            super().savefig(*arguments, **options)


def _themed() -> AbstractContextManager[None]:
    # This loads the backend. If Jupyter's loaded inside the context, leaving it would switch off the showing of figures.
    plt.draw_if_interactive()
    return mpl.rc_context(THEME)


def panels(n: int, title: str, *, height: float = 3.5, width: float = 3.4, **options: Any) -> Any:
    """`n` axes side by side under one title."""
    with _themed():
        figure, axes = plt.subplots(
            1, n, figsize=(max(7.5, width * n), height), squeeze=False, FigureClass=_Figure, **options
        )
        figure.suptitle(plain(title), x=0.01, ha="left", fontsize=11)
    return axes[0]


@contextmanager
def drawing(
    ax: Axes | None, size: tuple[float, float], title: str, xlabel: str, ylabel: str
) -> Iterator[Axes]:
    with _themed():
        ax = ax or plt.subplots(figsize=size, FigureClass=_Figure)[1]
        yield ax
        ax.set_title(plain(title), wrap=True)
        ax.set(xlabel=plain(xlabel), ylabel=plain(ylabel))


def plain(text: object) -> str:
    """Text that matplotlib will not read as a formula: a prompt's $ is a dollar sign."""
    escaped = str(text).replace("$", r"\$")
    return " " * escaped.startswith("_") + escaped  # a legend leaves out what starts with _


def legend_below(ax: Axes, entries: int, gap: float = 30) -> None:
    """Under the axes, where it hides no data."""
    below = offset_copy(ax.transAxes, ax.get_figure(root=True), y=-gap, units="points")
    longest = max(map(len, ax.get_legend_handles_labels()[1]), default=0)
    ax.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=below,
        ncols=min(entries, 4 if len(ax.figure.axes) == 1 and longest < 18 else 2),
        fontsize=8,
        columnspacing=1,
        handletextpad=0.4,
    )


def _tidy(data: Data, hue: str | None) -> tuple[pd.DataFrame, str | None]:
    """The data as one table, with named index levels as columns."""
    if isinstance(data, Mapping):
        return pd.concat([_tidy(part, None)[0].assign(series=name) for name, part in data.items()]), "series"
    table = data.to_frame("value") if isinstance(data, pd.Series) else data
    return table.reset_index(drop=not any(table.index.names)), hue


def _series(table: pd.DataFrame, hue: str | None) -> Iterator[tuple[int, pd.DataFrame, dict[str, Any]]]:
    """Each value of `hue` with its rows and style. A series named `random…` is a control, drawn in grey.

    A categorical `hue` keeps each category's style, whichever others are present.
    """
    groups = dict(iter(table.groupby(hue, sort=False, observed=True))) if hue else {"": table}
    names = list(table[hue].cat.categories if hue and table[hue].dtype == "category" else groups)
    colours = cycle(COLOURS)
    styles = {
        name: {"color": CONTROL if str(name).startswith("random") else next(colours), "marker": marker}
        for name, marker in zip(names, cycle(_MARKERS))
    }
    for at, (name, rows) in enumerate(groups.items()):
        yield at, rows, styles[name] | {"label": plain(name), "markersize": 4.5}


def heatmap(
    table: pd.DataFrame,
    ax: Axes | None = None,
    *,
    title: str = "",
    label: str = "",
    limit: float | None = None,
    **options: Any,
) -> Axes:
    """Signed values on a scale centred on zero, blue for positive. Missing cells are grey.

    `options` go to seaborn's heatmap, as in `annot=True`, or `vmin=0, cmap="Blues"` for values without a sign.
    """
    size = (min(12, 3.2 + 0.28 * table.shape[1]), min(10, 1.8 + 0.14 * table.shape[0]))
    limit = limit or float(np.nanmax(np.abs(table.to_numpy(float)))) or 1.0
    with drawing(ax, size, title, str(table.columns.name or ""), str(table.index.name or "")) as ax:
        ax.set_facecolor("0.85")
        scale = {"cmap": "RdBu", "vmin": -limit, "vmax": limit, "cbar_kws": {"label": plain(label)}}
        sns.heatmap(table.rename(index=plain, columns=plain), ax=ax, **scale | options)
        ax.tick_params(length=0)
        ax.tick_params(axis="y", rotation=0)
    return ax


def intervals(
    data: Data,
    y: str,
    ax: Axes | None = None,
    *,
    hue: str | None = None,
    title: str = "",
    xlabel: str = "",
    reference: float | None = 0.0,
) -> Axes:
    """A dot and its interval for each value of `y`, top to bottom, beside a line at `reference`."""
    table, hue = _tidy(data, hue)
    labels = {label: at for at, label in enumerate(table[y].unique())}
    count = table[hue].nunique() if hue else 1
    with drawing(ax, (6.5, min(14, 1.3 + len(labels) * (0.16 + 0.08 * count))), title, xlabel, "") as ax:
        for at, rows, style in _series(table, hue):
            heights = rows[y].map(labels).to_numpy(float) + 0.6 * (at - (count - 1) / 2) / count
            ax.plot(rows["value"], heights, linestyle="", **style)
            if "low" in rows:
                ax.hlines(heights, rows["low"], rows["high"], color=style["color"])
        if reference is not None:
            ax.axvline(reference, color="0.75", linewidth=0.8, zorder=0)
        ax.locator_params(axis="x", nbins=5)
        ax.set_yticks(
            range(len(labels)), [plain(str(label)[:60] + "…" * (len(str(label)) > 60)) for label in labels]
        )
        ax.set_ylim(max(len(labels), 1) - 0.5, -0.5)
        if hue and len(table):
            legend_below(ax, count)
    return ax


def curves(
    data: Data,
    x: str,
    ax: Axes | None = None,
    *,
    hue: str | None = None,
    title: str = "",
    xlabel: str | None = None,
    ylabel: str = "",
    reference: float | None = None,
    joined: bool = True,
    log: bool = False,
) -> Axes:
    """`value` against `x` with its interval as a band; with `joined=False`, as separate points."""
    table, hue = _tidy(data, hue)
    with drawing(ax, (6.5, 3.7), title, x if xlabel is None else xlabel, ylabel) as ax:
        for _, unsorted, style in _series(table, hue):
            rows = unsorted.sort_values(x)
            ax.plot(rows[x], rows["value"], linestyle="-" if joined else "", **style)
            if "low" in rows and joined:
                ax.fill_between(
                    rows[x], rows["low"], rows["high"], color=style["color"], alpha=0.18, linewidth=0
                )
            elif "low" in rows:
                ax.vlines(rows[x], rows["low"], rows["high"], color=style["color"], linewidth=1)
        if reference is not None:
            ax.axhline(reference, color="0.6", linewidth=0.8, linestyle="--", zorder=0)
        if log:
            ax.set_xscale("log")
            ax.xaxis.set_major_formatter("{x:,g}")
            ax.xaxis.set_minor_formatter("")
        if pd.api.types.is_integer_dtype(table["value"]):
            ax.yaxis.set_major_locator(MaxNLocator(integer=True))
        if 0 < table[x].nunique() <= 8 and (joined or pd.api.types.is_integer_dtype(table[x])):
            ax.set_xticks(sorted(table[x].unique()))
        if hue and len(table):
            legend_below(ax, table[hue].nunique())
    return ax


def dendrogram(tree: np.ndarray, labels: Iterable[Any], ax: Axes | None = None, *, title: str = "") -> Axes:
    """A `similarity.family_tree`, on an axis of the similarity α at which branches join."""
    with drawing(ax, (6.5, 4.5), title, "similarity α", "") as ax:
        names, style = [plain(label) for label in labels], {"link_color_func": lambda _: COLOURS[0]}
        hierarchy.dendrogram(tree, ax=ax, labels=names, orientation="left", leaf_font_size=8, **style)
        ax.xaxis.set_major_formatter(lambda distance, _: f"{1 - distance:.2g}")
        ax.spines.left.set_visible(False)
    return ax


def points(places: np.ndarray, kinds: pd.Series, ax: Axes | None = None, *, title: str = "") -> Axes:
    """Places [n, 2] on axes without units, each with its label in `kinds` and a marker for its kind."""
    with drawing(ax, (5, 4), title, "", "") as ax:
        for _, rows, style in _series(pd.DataFrame(places, kinds.index).assign(kind=kinds), "kind"):
            ax.plot(rows[0], rows[1], linestyle="", **style)
        ax.set(xticks=[], yticks=[])
        ax.margins(0.18)
        ax.autoscale_view()
        line = {"arrowstyle": "-", "color": "0.6", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 3}
        spots = _label_spots(ax.transLimits.transform(places), [len(str(name)) for name in kinds.index])
        for name, place, spot in zip(kinds.index, places, spots, strict=True):
            style = {"ha": "center", "va": "center", "fontsize": 7, "arrowprops": line}
            ax.annotate(plain(name), place, spot, textcoords="axes fraction", **style)
    return ax


def _label_spots(places: np.ndarray, lengths: list[int]) -> np.ndarray:
    """For each label in turn, the nearest spot that is clear of the points and of earlier labels. All in axes fractions."""
    grid = np.mgrid[0:1:81j, 0:1:81j].reshape(2, -1).T
    centres, halves = [*places], [np.array([0.02, 0.02])] * len(places)
    for place, length in zip(places, lengths, strict=True):
        half = np.array([min(0.5, 0.01 * length), 0.025])
        clashes = (np.abs(grid[:, None] - centres) < half + halves).all(-1).sum(1)
        outside = (np.abs(grid - 0.5) > 0.5 - half).any(1)
        centres.append(grid[(clashes + 2 * outside + np.linalg.norm(grid - place, axis=1)).argmin()])
        halves.append(half)
    return np.array(centres[len(places) :])
