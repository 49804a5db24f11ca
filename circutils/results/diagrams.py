"""A diagram of boxes and signed arrows, with the input at the bottom. Lengths are in points."""

from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from circutils.plots import COLOURS, CONTROL, drawing, legend_below, plain
from circutils.results.links import Node
from circutils.results.routing import route

LINE, PAD = 8.5, 3.0
_BOLD, _NOTE = (
    FontProperties(family="DejaVu Sans", size=7, weight="bold"),
    FontProperties(family="DejaVu Sans", size=6.5),
)
_SIGNS = {1: COLOURS[0], -1: COLOURS[1], 0: CONTROL}
_FILLS = {1: "#e3f0f8", -1: "#fbe9dd", 0: "#f2f2f2"}
DASHES = {"value": (), "query": (3.5, 1.5), "key": (1, 1.3)}


@dataclass
class Box:
    nodes: list[Node]
    names: list[str]  # lines in bold
    notes: list[str] = field(default_factory=list)  # lines under them
    sign: int = 0
    is_doubted: bool = False
    x: float = 0  # of the centre
    y: float = 0

    @cached_property
    def width(self) -> float:
        fonts = [_BOLD] * len(self.names) + [_NOTE] * len(self.notes)
        measure = partial(text_to_path.get_text_width_height_descent, ismath=False)
        return 2 * PAD + max(
            measure(line, font)[0] for line, font in zip(self.names + self.notes, fonts, strict=True)
        )

    @property
    def height(self) -> float:
        return 2 * PAD + LINE * (len(self.names) + len(self.notes)) - 1


def arrows_between(boxes: list[Box], links: pd.DataFrame) -> pd.DataFrame:
    """The links summed from box to box, strongest first. Each arrow has the `kind` of its strongest link."""
    numbers = {node: at for at, box in enumerate(boxes) for node in box.nodes}
    table = links.assign(
        **{end: [numbers.get(node, -1) for node in links[end]] for end in ("source", "target")}
    )
    table = table[(table.source != table.target) & (table.source >= 0) & (table.target >= 0)]
    table = table.sort_values("effect", key=abs, ascending=False)
    arrows = table.groupby(["source", "target"]).agg(
        kind=("kind", "first"), effect=("effect", "sum"), edges=("edge", list)
    )
    return arrows.reset_index().sort_values(
        "effect", key=abs, ascending=False, kind="stable", ignore_index=True
    )


@dataclass
class Diagram:
    boxes: list[Box]
    arrows: pd.DataFrame
    bands: list[tuple[float, float]] = field(default_factory=list)  # the sides of each span's column

    @property
    def size(self) -> tuple[float, float]:
        right = max([box.x + box.width / 2 + 8 for box in self.boxes] + [side for _, side in self.bands])
        return right, max(box.y + box.height / 2 for box in self.boxes) + 4

    @cached_property
    def paths(self) -> list[Path]:
        centres = np.array([(box.x, box.y) for box in self.boxes])
        halves = np.array([(box.width, box.height) for box in self.boxes]) / 2

        def ports(own: str, other: str, side: int) -> np.ndarray:
            """Spread along a box's top or bottom, in the order of the other ends."""
            at = self.arrows[own].to_numpy(int)
            others = pd.Series(centres[self.arrows[other].to_numpy(int), 0]).groupby(at)
            share = (others.rank(method="first") / (others.transform("size") + 1)).to_numpy()
            return centres[at] + halves[at] * np.column_stack([2 * share - 1, np.full(len(at), side)])

        return route(
            centres,
            halves,
            list(zip(ports("source", "target", 1), ports("target", "source", -1), strict=True)),
        )

    @property
    def widths(self) -> np.ndarray:
        strength = self.arrows.effect.abs().to_numpy()
        return (
            0.45 + 2.2 * np.sqrt(strength / strength.max()) if strength.any() else np.full(len(strength), 0.7)
        )

    def draw(self, ax: Axes | None, title: str) -> Axes:
        width, height = self.size
        with drawing(ax, (max(width, 290) / 72 + 0.1, height / 72 + 0.9), title, "", "") as ax:
            for left, right in self.bands[::2]:
                ax.axvspan(left, right, color="0.96", linewidth=0, zorder=0)
            drawn = zip(self.arrows.itertuples(), self.paths, self.widths, strict=True)
            for arrow, path, thickness in reversed(list(drawn)):
                colour = _SIGNS[int(np.sign(arrow.effect))]
                style = {"linewidth": thickness, "linestyle": (0, DASHES[arrow.kind]), "alpha": 0.75}
                ax.add_patch(PathPatch(path, fill=False, edgecolor=colour, **style))
            for box in self.boxes:
                _draw_box(ax, box)
            signs = {"helps": 1, "hurts": -1} if self.arrows.effect.any() else {}
            for label, sign in signs.items():
                ax.add_line(Line2D([], [], color=_SIGNS[sign], label=label))
            for kind in ("query", "key"):
                ax.add_line(
                    Line2D([], [], color=CONTROL, linestyle=(0, DASHES[kind]), label=f"into a {kind}")
                )
            legend_below(ax, 4, gap=0)
            ax.set(xlim=(0, width), ylim=(0, height), aspect="equal")
            ax.set_axis_off()
        return ax


def _draw_box(ax: Axes, box: Box) -> None:
    left, top = box.x - box.width / 2, box.y + box.height / 2
    outline = FancyBboxPatch((left, top - box.height), box.width, box.height, "round,pad=0,rounding_size=2")
    outline.set(facecolor=_FILLS[box.sign], edgecolor=_SIGNS[box.sign], linewidth=0.7)
    outline.set_linestyle("--" if box.is_doubted else "-")
    ax.add_patch(outline)
    for at, line in enumerate(box.names + box.notes):
        y, font = top - PAD - LINE * (at + 0.5), _BOLD if at < len(box.names) else _NOTE
        ax.text(box.x, y, plain(line), ha="center", va="center", in_layout=False, fontproperties=font)
