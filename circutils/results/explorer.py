"""A mechanism as a page in which to choose a node and slide the size. Its script writes users' text only as text."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, FileSystemLoader
from matplotlib.path import Path as Curve

from circutils.results.diagrams import DASHES, Diagram
from circutils.results.layouts import short

_COMMANDS = {Curve.MOVETO: "M", Curve.LINETO: "L", Curve.CURVE3: "Q"}
_MOST_ARROWS = 300


def render(story: Any, page: bool) -> str:
    """Of a `Mechanism`: a whole `page`, or a piece for a notebook."""
    data = {
        **_drawing(story.diagram(story.groups.index, _MOST_ARROWS)),
        "roles": _records(story.roles.assign(label=story.roles.component.map(short))),
        "groups": _records(story.groups.reset_index()),
        "tests": _records(story.tests.reset_index()),
        "curve": _records(story.curve.reset_index()),
        "parts": list(story.effects.index),
        "effects": story.effects.round(4).tolist(),
        "links": _records(story.links[["edge", "source", "target"]]),
        "examples": [
            {
                "tokens": shown.tokens,
                "spans": shown.spans,
                "attention": {
                    "@".join(node): [round(x, 2) for x in own] for node, own in shown.attention.items()
                },
            }
            for shown in story.examples
        ],
    }
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)
    return templates.get_template("explorer.html").render(story=story, data=data, page=page)


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return json.loads(table.to_json(orient="records", double_precision=4))


def _drawing(diagram: Diagram) -> dict[str, Any]:
    """In SVG's terms, where y goes down."""
    width, height = diagram.size

    def outline(path: Curve) -> str:
        steps = (
            (_COMMANDS[code], points.reshape(-1, 2)) for points, code in path.iter_segments(simplify=False)
        )
        return "".join(
            command + " ".join(f"{x:.1f} {height - y:.1f}" for x, y in points) for command, points in steps
        )

    boxes = [
        vars(box) | {"y": height - box.y, "width": box.width, "height": box.height} for box in diagram.boxes
    ]
    arrows = diagram.arrows.assign(
        path=list(map(outline, diagram.paths)),
        width=diagram.widths,
        dashes=[DASHES[kind] for kind in diagram.arrows.kind],
    )
    return {"size": (width, height), "bands": diagram.bands[::2], "boxes": boxes, "arrows": _records(arrows)}
