"""Notebooks are committed executed and clean, and each has a test. Only the students' copies of lessons are not run."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from typer.testing import CliRunner

from circutils.io.files import BUNDLED
from circutils.running import grids
from circutils.running.cli import app

NOTEBOOKS = sorted(p for p in (BUNDLED / "notebooks").rglob("*.ipynb") if not p.parent.name.startswith("."))
START = BUNDLED / "notebooks" / "start_here.ipynb"  # it has no code
STUDENTS = [path for path in NOTEBOOKS if path.parent.name == "workshop"]
TESTS = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("test_*.py"))


@pytest.mark.parametrize("path", sorted({*NOTEBOOKS} - {*STUDENTS, START}), ids=lambda path: path.stem)
def test_committed_notebooks_are_executed_clean_and_tested(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert f'"{path.stem}/*"' in TESTS or path.parent.name == "solved"  # test_workshop runs that whole folder
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert {"model", "seed"} <= set(grids.parameters.assignments(grids.Notebook.read(path).parameters_cell))
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    drawn = sum(cell.source.count("report.figure(") for cell in cells)
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= min(drawn, 2)
    assert not re.search(r"widget-view|site-packages", json.dumps(outputs))


@pytest.mark.parametrize("path", STUDENTS, ids=lambda path: path.stem)
def test_students_copies_are_unexecuted(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert cells and not [cell for cell in cells if cell.outputs or cell.execution_count]


def test_no_two_notebooks_share_a_name():
    assert len({path.stem for path in NOTEBOOKS}) == len(NOTEBOOKS)  # grids find them by it


@pytest.mark.parametrize(
    "path", sorted((BUNDLED / "notebooks" / "grids").glob("*.yaml")), ids=lambda path: path.stem
)
def test_bundled_grids_are_valid(path):
    runs = grids.expand(path, [], {})
    assert runs and len({str(run) for run in runs}) == len(runs)


def test_every_link_in_a_users_copy_leads_somewhere(tmp_path):
    assert "start_here.ipynb" in CliRunner().invoke(app, ["init", str(tmp_path)]).output
    pages = {path: path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.md")}
    for path in tmp_path.rglob("*.ipynb"):
        pages[path] = "".join(
            cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown"
        )
    links = [
        path.parent / link
        for path, text in pages.items()
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", text)
    ]
    assert len(links) > 9 and [link for link in links if not link.exists()] == []
