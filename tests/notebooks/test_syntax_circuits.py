"""The syntax study at a small size."""

import os

import pandas as pd
from executed import assert_complete, in_process, run_grid
from papermill.cli import papermill

from circutils.io.files import BUNDLED

SMALL = {
    "n_pairs": 8,
    "budgets": [2, 12],
    "n_controls": 5,
    "alphas": [0, 4],
    "new_tokens": 3,
    "context_tokens": 24,
}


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


def test_plain_papermill_with_text_parameters_and_own_tasks(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "mine.csv").write_text("Task;Note\n" + "".join(f"print {i} $;x\n" for i in range(6)))
    given = SMALL | {"model": checkpoint, "budgets": "[3, 5]", "language": "rust", "tasks": "mine.csv"}
    options = [text for name, value in given.items() for text in ("-p", name, str(value))]
    notebook = BUNDLED / "notebooks" / "studies" / "syntax_circuits.ipynb"
    monkeypatch.chdir(tmp_path)
    with in_process():
        papermill.main([str(notebook), "out.ipynb", *options], standalone_mode=False)
    (run,) = tmp_path.glob("results/syntax_circuits/*")
    assert_complete(run)
    assert list(pd.read_csv(run / "circuits.csv").budget) == [3, 5]
