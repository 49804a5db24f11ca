"""Every notebook runs through papermill at a small size, and is committed clean."""

import json
import os
import re
import subprocess
import sys

import nbformat
import pandas as pd
import pytest
import tiny
import yaml
from typer.testing import CliRunner

from circutils.files import BUNDLED
from circutils.running import grids
from circutils.running.cli import app

NOTEBOOKS = sorted(p for p in (BUNDLED / "notebooks").rglob("*.ipynb") if not p.parent.name.startswith("."))
TESTED = {"syntax_circuits", "syntax_circuits_summary", "patching"}
SMALL = {
    "n_pairs": 8,
    "budgets": [2, 12],
    "n_controls": 5,
    "alphas": [0, 4],
    "new_tokens": 3,
    "context_tokens": 24,
}


def run_grid(folder, *entries):
    (folder / "grid.yaml").write_text(yaml.safe_dump({"runs": list(entries)}))
    result = CliRunner().invoke(app, ["run", str(folder / "grid.yaml"), "--out", str(folder)])
    assert result.exit_code == 0, result.output
    return folder / "figures" / "grid"


def assert_complete(run):
    figures = json.loads((run / "run.json").read_text(encoding="utf-8"))["figures"]
    assert figures and all(
        (run / f"{name}.{kind}").stat().st_size for name in figures for kind in ("png", "pdf", "csv")
    )
    claims = pd.read_csv(run / "claims.csv")
    assert list(claims) == ["claim", "paper", "value", "low", "high", "verdict"]
    return claims.set_index("claim").verdict


def test_syntax_circuits_and_its_summary(checkpoint, tmp_path):
    common = SMALL | {"model": str(checkpoint)}
    programs = "public" if os.environ.get("CIRCUTILS_DATA") else "starter"
    figures = run_grid(
        tmp_path,
        {"notebook": "syntax_circuits", "parameters": common | {"language": "C#"}},
        {
            "notebook": "syntax_circuits",
            "parameters": common | {"language": "PHP", "probe": "keyword", "programs": programs},
        },
    )
    for run in figures.glob("syntax_circuits/*"):
        verdicts = assert_complete(run)  # a random model has no preference, and the notebook must say so
        assert verdicts.iloc[0] == "not supported" and set(verdicts.filter(like="beats matched")) == {
            "not testable"
        }
    (summary,) = figures.glob("syntax_circuits_summary/*")
    assert_complete(summary)
    tests = pd.read_csv(summary / "significance.csv")
    assert len(tests) == 4 and not tests.specific.any()
    assert (figures / "index.html").read_text(encoding="utf-8").count("<img") == len(
        list(figures.rglob("*.png"))
    )


def test_plain_papermill_with_text_parameters_and_own_tasks(checkpoint, tmp_path):
    (tmp_path / "mine.csv").write_text("Task;Note\n" + "".join(f"print {i} $;x\n" for i in range(6)))
    given = SMALL | {"model": checkpoint, "budgets": "[3, 5]", "language": "rust", "tasks": "mine.csv"}
    options = [text for name, value in given.items() for text in ("-p", name, str(value))]
    notebook = BUNDLED / "notebooks" / "studies" / "syntax_circuits.ipynb"
    subprocess.run(
        [sys.executable, "-m", "papermill", notebook, "out.ipynb", *options], cwd=tmp_path, check=True
    )
    (run,) = tmp_path.glob("results/syntax_circuits/*")
    assert_complete(run)
    assert list(pd.read_csv(run / "circuits.csv").budget) == [3, 5]


def test_patching_benchmark_agrees_with_its_peers(checkpoint, tmp_path):
    pd.DataFrame(tiny.pairs(40)).to_csv(tmp_path / "pairs.csv")
    given = {
        "model": str(checkpoint),
        "deep_model": str(checkpoint),
        "pairs": str(tmp_path / "pairs.csv"),
        "repeats": 1,
        "new_tokens": 3,
    }
    (run,) = run_grid(tmp_path, {"notebook": "patching", "parameters": given}).glob("patching/*")
    assert_complete(run)
    errors = pd.read_csv(run / "speed.csv").error.dropna()
    assert len(errors) == 7 and errors.max() < 1e-4


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_committed_notebooks_are_executed_clean_and_tested(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert path.stem in TESTED
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert {"model", "seed"} <= set(grids.parameters.assignments(grids.Notebook.read(path).parameters_cell))
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert not re.search(r"widget-view|site-packages", json.dumps(outputs))


@pytest.mark.parametrize(
    "path", sorted((BUNDLED / "notebooks" / "grids").glob("*.yaml")), ids=lambda path: path.stem
)
def test_bundled_grids_are_valid(path):
    runs = grids.expand(path, [], {})
    assert runs and len({str(run) for run in runs}) == len(runs)
