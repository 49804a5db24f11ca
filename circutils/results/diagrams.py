"""A circuit as a diagram: the input at the bottom, the logits at the top, and a row for each stage in use."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from circutils.plots import COLOURS, CONTROL, drawing, legend_below
from circutils.results.graph import Graph
from circutils.results.scores import Scores

MOST_EDGES = 150
_KINDS = {"<q>": ("query", COLOURS[0]), "<k>": ("key", COLOURS[1]), "<v>": ("value", COLOURS[2])}
_OTHER = ("MLP or logits", CONTROL)


def draw_circuit(graph: Graph, mask: np.ndarray, ax: Axes | None, scores: Scores | None, title: str) -> Axes:
    names = graph.names(mask)
    strength = pd.Series(1.0, names) if scores is None else scores.to_series().reindex(names).fillna(0).abs()
    if len(names) > MOST_EDGES:
        if scores is None:  # a sample from every depth, where the first few would all be early
            strength = strength.sample(frac=1, random_state=0)
        strength = strength.nlargest(MOST_EDGES)
        title += f" ({'a sample of' if scores is None else 'the strongest'} {MOST_EDGES})"
    widths = 0.5 + (0.4 if scores is None else 3) * np.sqrt(strength / (strength.max() or 1))
    links, logits, used = [], len(graph.sources), mask.any(0)
    for v, u, width in zip(*graph.locate(strength.index), widths, strict=True):
        fed = (
            np.flatnonzero(graph.feeds[v] & used)
            if (graph.feeds[v] & used).any()
            else np.flatnonzero(graph.feeds[v])
        )
        links += [
            (int(u), int(node), _KINDS.get(graph.destinations[v][-3:], _OTHER), width)
            for node in (fed if len(fed) else [logits])
        ]
    places, labels = _layout([link[:2] for link in links], logits, graph.n_heads), [*graph.sources, "logits"]
    top = places[logits][1]

    with drawing(ax, (9, 1.6 + 0.42 * top), title, "", "") as ax:
        for u, node, (kind, colour), width in sorted(links, key=lambda link: link[3]):
            (x0, y0), (x1, y1) = places[u], places[node]
            x1 += {"query": -0.018, "value": 0.018}.get(kind, 0)
            bow = (
                0.012 * (y1 - y0 - 1) * np.sign(x0 + x1 - 1 or 1) * (abs(x1 - x0) < 0.1)
            )  # around nodes in between
            points = [(x0, y0), (x0 + bow, (y0 + y1) / 2), (x1 + bow, (y0 + y1) / 2), (x1, y1)]
            curve = Path(points, [Path.MOVETO, *[Path.CURVE4] * 3])
            ax.add_patch(PathPatch(curve, fill=False, edgecolor=colour, linewidth=width, alpha=0.6))
        for node, (x, y) in places.items():
            box = {
                "boxstyle": "round,pad=0.3",
                "facecolor": "white" if labels[node][0] == "a" else "0.9",
                "linewidth": 0.6,
            }
            ax.text(x, y, labels[node], ha="center", va="center", fontsize=8, bbox=box)
        for kind, colour in (*_KINDS.values(), _OTHER):
            ax.add_line(Line2D([], [], color=colour, label=f"into {kind}"))
        legend_below(ax, 4, gap=0)
        ax.set(xlim=(-0.08, 1.08), ylim=(-0.5, top + 0.5))
        ax.set_axis_off()
    return ax


def _layout(links: list[tuple[int, int]], logits: int, n_heads: int) -> dict[int, tuple[float, float]]:
    """MLPs form a spine on the left. Heads stand to its right, each near the mean of its neighbours."""
    nodes = sorted({0, logits, *(end for link in links for end in link)})
    stages = {node: (node - 1) // (n_heads + 1) * 2 + (node % (n_heads + 1) == 0) for node in nodes}
    rows = [[node for node in nodes if stages[node] == stage] for stage in sorted(set(stages.values()))]
    is_head = {node: 0 < node < logits and stages[node] % 2 == 0 for node in nodes}
    x = {node: 0.6 if node == logits else 0.1 for node in nodes}
    for _ in range(4):
        for at, row in enumerate(row for row in rows if is_head[row[0]]):
            row.sort(key=lambda node: np.mean([x[a + b - node] for a, b in links if node in (a, b)]))
            stagger = 0.25 * (at % 3 - 1)  # so that heads of neighbouring rows do not line up
            x |= {node: 0.25 + 0.75 * (i + 0.5 + stagger) / len(row) for i, node in enumerate(row)}
    return {node: (x[node], y) for y, row in enumerate(rows) for node in row}
