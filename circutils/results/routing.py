"""Lead lines between boxes so that none runs behind a third: each is a shortest path around the boxes' corners."""

from collections.abc import Sequence

import numpy as np
from matplotlib.path import Path
from scipy.sparse.csgraph import dijkstra

MARGINS = 2.5, 4.5, 6.5  # points. Lines take turns at these, so that those around one corner stay apart
_CORNERS = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
_STRAIGHT = 2.0  # so much of a corner's margin may be rounded off


def route(
    centres: np.ndarray, halves: np.ndarray, ends: Sequence[tuple[np.ndarray, np.ndarray]]
) -> list[Path]:
    """For boxes with these centres and half sizes, a line from each start on a box's top to each stop on a box's bottom."""
    paths = dict[int, Path]()
    for lane, margin in enumerate(MARGINS):
        own = range(lane, len(ends), len(MARGINS))
        lift = np.array([0, margin])
        terminals = np.reshape([(ends[at][0] + lift, ends[at][1] - lift) for at in own], (-1, 2))
        corners = (centres[:, None] + _CORNERS * (halves[:, None] + margin)).reshape(-1, 2)
        points = np.concatenate([terminals, corners])
        lengths = _lengths(points, centres, halves + margin - 0.01)
        lengths[1 : len(terminals) : 2] = lengths[:, : len(terminals) : 2] = (
            0  # no line passes through another's ends
        )
        _, before = dijkstra(lengths, indices=range(0, len(terminals), 2), return_predecessors=True)
        for number, at in enumerate(own):
            way = [2 * number + 1]
            while before[number, way[-1]] >= 0:
                way.append(before[number, way[-1]])
            paths[at] = _rounded(np.array([ends[at][0], *points[way[::-1]], ends[at][1]]), _STRAIGHT * margin)
    return [paths[at] for at in range(len(ends))]


def _lengths(points: np.ndarray, centres: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """Between all points, and 0 where a box is in the way."""
    middles, reaches = (points[:, None] + points) / 2, (points - points[:, None]) / 2
    (x, y), (dx, dy) = np.moveaxis(middles, -1, 0), np.moveaxis(reaches, -1, 0)
    lengths = 2 * np.hypot(dx, dy) + 1  # a bend costs a little
    for (cx, cy), (hx, hy) in zip(centres, halves, strict=True):
        overlaps = (abs(x - cx) < hx + abs(dx)) & (abs(y - cy) < hy + abs(dy))
        lengths[overlaps & (abs((x - cx) * dy - (y - cy) * dx) <= hx * abs(dy) + hy * abs(dx))] = 0
    return lengths


def _rounded(points: np.ndarray, radius: float) -> Path:
    vertices, codes = [points[0]], [Path.MOVETO]
    for before, corner, after in zip(points, points[1:], points[2:], strict=False):
        arms = [
            corner + (end - corner) * min(0.5, radius / (np.linalg.norm(end - corner) + 1e-9))
            for end in (before, after)
        ]
        vertices += [arms[0], corner, arms[1]]
        codes += [Path.LINETO, Path.CURVE3, Path.CURVE3]
    return Path(np.array([*vertices, points[-1]]), [*codes, Path.LINETO])
