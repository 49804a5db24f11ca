"""Place a diagram's boxes: layers go up, and any spans go across."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

import numpy as np
import pandas as pd

from circutils.results.diagrams import Box, Diagram, arrows_between
from circutils.results.graph import Graph, SpanGraph
from circutils.results.links import Node, links_in
from circutils.results.scores import Scores
from circutils.sites import parse

MOST_EDGES = 150
_GAP, _ROW_GAP, _WIDTH = 15.0, 17.0, 380.0  # points. Lines need twice their margin between two boxes
LETTERS = 14  # in a line of a box


def short(component: str) -> str:
    """A head as `9.6`."""
    return component[1:].replace(".h", ".") if component[0] == "a" else component


def depth(component: str) -> float:
    if component in ("input", "logits"):
        return -1 if component == "input" else np.inf
    return parse(component).layer + 0.5 * (component[0] == "m")


def wrapped(text: str, most_lines: int = 3) -> list[str]:
    return textwrap.wrap(text, LETTERS, max_lines=most_lines, placeholder=" …")


def circuit_diagram(graph: Graph, mask: np.ndarray, scores: Scores | None) -> Diagram:
    """Of the strongest edges or, without scores, of a sample from every depth."""
    names = graph.names(mask)
    effects = pd.Series(0.0, names) if scores is None else scores.to_series().reindex(names).fillna(0)
    shown = effects.sample(frac=1, random_state=0).abs().nlargest(MOST_EDGES).index
    links = links_in(graph, effects[shown])
    if not isinstance(graph, SpanGraph):
        ends = {Node("input", ""), Node("logits", ""), *links.source, *links.target}
        return _by_layer([Box([node], [short(node.component)]) for node in sorted(ends)], links)
    nodes = sorted(
        {node for node in (*links.source, *links.target) if 0 <= depth(node.component) < np.inf}, key=_place
    )
    together = [list(own) for _, own in groupby(nodes, _place)]
    boxes = [Box(own, wrapped(" ".join(short(node.component) for node in own))) for own in together]
    return by_span(boxes, links, graph.spans, {})


def _place(node: Node) -> tuple[float, str]:
    return depth(node.component), node.span


def _by_layer(boxes: list[Box], links: pd.DataFrame) -> Diagram:
    """MLPs form a spine on the left. Heads stand to its right, each near the mean of its neighbours."""
    boxes.sort(key=lambda box: depth(box.nodes[0].component))
    arrows = arrows_between(boxes, links)
    rows = [
        list(row) for _, row in groupby(range(len(boxes)), lambda at: depth(boxes[at].nodes[0].component))
    ]
    pitch, spine = max(box.width for box in boxes) + _GAP, 30.0
    room = max(_WIDTH - spine - pitch, pitch * max(map(len, rows)))
    pairs = list(zip(arrows.source, arrows.target, strict=True))
    for box in boxes:
        box.x = spine + pitch / 2 + room / 2 if box.names == ["logits"] else spine
    for row in 4 * [row for row in rows if boxes[row[0]].nodes[0].component[0] == "a"]:
        row.sort(key=lambda at: np.mean([boxes[a + b - at].x for a, b in pairs if at in (a, b)] or [0]))
        for place, at in enumerate(row):
            boxes[at].x = spine + pitch / 2 + room * (place + 0.5) / len(row)
    _stack([[boxes[at] for at in row] for row in rows])
    return Diagram(boxes, arrows)


def by_span(boxes: list[Box], links: pd.DataFrame, spans: Sequence[str], texts: Mapping[str, str]) -> Diagram:
    """Each box stands over its span, which shows any example in `texts`. A span that nothing uses is left out."""
    used = (
        {node.span for box in boxes for node in box.nodes}
        | {node.span for node in links.source}
        | {spans[-1]}
    )
    inputs = [
        Box(
            [Node("input", span)],
            wrapped(span, 2),
            wrapped(f"“{texts[span].strip()}”", 1) if span in texts else [],
        )
        for span in spans
        if span in used
    ]
    middle = sorted(boxes, key=lambda box: np.mean([depth(node.component) for node in box.nodes]))
    boxes = [*inputs, *middle, Box([Node("logits", spans[-1])], ["logits"])]
    arrows, rows = arrows_between(boxes, links), [inputs]
    for at in range(len(inputs), len(boxes)):
        parents = [boxes[source] for source in arrows.source[arrows.target == at]]
        is_free = len(rows) > 1 and at < len(boxes) - 1
        if not is_free or any(
            box in parents or box.nodes[0].span == boxes[at].nodes[0].span for box in rows[-1]
        ):
            rows.append([])
        rows[-1].append(boxes[at])
    _stack(rows)
    bands, left = [], 0.0
    for word in inputs:
        column = [box for box in boxes if box.nodes[0].span == word.nodes[0].span]
        right = left + max(box.width for box in column) + _GAP
        for box in column:
            box.x = (left + right) / 2
        bands.append((left, right))
        left = right
    return Diagram(boxes, arrows, bands)


def _stack(rows: Iterable[list[Box]]) -> None:
    bottom = 2.0
    for row in rows:
        height = max(box.height for box in row)
        for box in row:
            box.y = bottom + height / 2
        bottom += height + _ROW_GAP
