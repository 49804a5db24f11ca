"""No line of a diagram runs behind a box, and the explorer works in a browser."""

from itertools import combinations

import numpy as np
import pytest
import tiny
from planted import plant

import circutils as cu
from circutils.results.layouts import circuit_diagram

HOSTILE = "</script><img src=x onerror=alert(1)> $x_1$ 'a'"


@pytest.mark.parametrize("spans", [None, "auto"])
@pytest.mark.parametrize("size", [0, 30, 90, 400])
def test_boxes_are_apart_and_no_line_enters_one(model, spans, size):
    scores = cu.attribute_edges(model, tiny.pairs(4), spans=spans)
    circuit = cu.select_circuit(scores, size, prune=False)
    diagram = circuit_diagram(circuit.graph, circuit.mask, scores)
    centres = np.array([(box.x, box.y) for box in diagram.boxes])
    halves = np.array([(box.width, box.height) for box in diagram.boxes]) / 2
    assert all(
        (abs(centres[a] - centres[b]) > halves[a] + halves[b]).any()
        for a, b in combinations(range(len(centres)), 2)
    )
    assert len(diagram.paths) >= size / 8
    for arrow, path in zip(diagram.arrows.itertuples(), diagram.paths, strict=True):
        points = np.concatenate([curve(np.linspace(0, 1, 200)) for curve, _ in path.iter_bezier()])
        assert not (abs(points[:, None] - centres) < halves - 0.01).all(-1).any()
        assert (
            abs(points[[0, -1]] - centres[[arrow.source, arrow.target]])
            <= halves[[arrow.source, arrow.target]] + 0.01
        ).all()
    assert circuit.plot(scores=scores).patches


@pytest.fixture(scope="module")
def story():
    model, pairs, truth = plant("negative head", 0, n_pairs=24)
    slots = {f"{HOSTILE} {at}": pairs.clean.str.split().str[at] for at in range(1, 5)}
    return cu.explain(model, pairs.assign(**slots), sorted(truth.edges), spans=list(slots))


def test_the_figure_keeps_users_text(story):
    figure = story.plot().figure
    figure.draw_without_rendering()
    assert any("script" in text.get_text() for text in figure.axes[0].texts)


@pytest.mark.parametrize(("width", "theme"), [(390, "dark"), (1366, "light")])
def test_the_explorer_answers_clicks_and_keeps_users_text(story, browse, tmp_path, width, theme):
    story.save(tmp_path / "circuit.html")
    with browse(tmp_path / "circuit.html", width, theme) as page:
        boxes, status = page.locator(".box[role=button]"), page.locator("output")
        assert boxes.count() == len(story.groups) and not page.locator("img").count()
        shown = set()
        for box in boxes.all():
            box.click()
            shown.add(page.locator(".details h4").first.inner_text())
        assert shown == set(story.groups.description)
        assert (
            f"faithfulness {story.curve.value.iloc[-1]:.2f}" in status.inner_text()
            and not page.locator(".box.off").count()
        )
        page.locator("input").fill("0")
        assert (
            f"faithfulness {story.curve.value.iloc[0]:.2f}" in status.inner_text()
            and page.locator(".box.off").count()
        )
