"""The manual's examples run, on a tiny model in place of the one they name, and its links lead somewhere."""

import ast
import inspect
import os
import re
import runpy
import subprocess
import sys
from urllib.parse import unquote

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import tiny
import tiny_translators

import circutils as cu
from circutils.io.files import BUNDLED

PAGES = [BUNDLED / "README.md", *sorted(BUNDLED.glob("docs/*.md")), *BUNDLED.glob("[df]*/README.md")]
# The tiny tokenizer spells most words out, so the examples get words of one token each.
STAND_INS = {
    "France": "cat",
    "Italy": "dog",
    "Spain": "red",
    "Japan": "blue",
    "Madrid": "big",
    "Tokyo": "small",
    'datasets.task("ioi-abc", model, 800)': 'read_pairs("pairs.csv")',  # and less work
    "steps=300": "steps=2",
}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text(encoding="utf-8")], ids=lambda p: p.stem
)
def test_examples_run(page, tokenizer, tmp_path, monkeypatch):
    module = tiny.module("gpt2", len(tokenizer), n_layer=12)
    load = cu.load_model

    def load_tiny(source, **options):
        if not isinstance(source, str):
            return load(source, **options)
        return tiny_translators.model("t5", tmp_path) if "t5" in source else load(module, tokenizer=tokenizer)

    monkeypatch.setattr(cu, "load_model", load_tiny, raising=False)
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(tiny.pairs(16)).to_csv("pairs.csv")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
    for word, stand_in in STAND_INS.items():
        code = code.replace(word, stand_in)
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    exec(compile(code, "example.py", "exec"), names := {})
    assert "model" in names or "pairs" in names
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda p: f"{p.parent.name}/{p.stem}")
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_tutorial_runs_as_pasted(gpt2, tmp_path):
    page = (BUNDLED / "docs" / "tutorial.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"MPLBACKEND": "Agg"}
    )
    assert result.stdout.startswith("Faithfulness(value=0."), result.stderr


def test_the_table_of_defaults_is_true():
    rows = re.findall(
        r"^\| `(\w+)` \|.*\|(.*)\|$",
        (BUNDLED / "docs" / "signs.md").read_text(encoding="utf-8"),
        re.MULTILINE,
    )
    stated = {
        (function, *setting) for function, cell in rows for setting in re.findall(r"`(\w+)=(.*?)`", cell)
    }
    assert len(stated) > 25
    for function, name, value in stated:
        assert inspect.signature(getattr(cu, function)).parameters[name].default == ast.literal_eval(value), (
            function
        )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site") / "html"
    command = [
        sys.executable,
        "-m",
        "sphinx",
        "--quiet",
        "--fail-on-warning",
        "--conf-dir",
        "docs",
        ".",
        folder,
    ]
    result = subprocess.run(command, cwd=BUNDLED, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder


def test_the_site_has_every_public_name_and_no_dead_link(site):
    anchors = set(
        re.findall(r' id="([\w.-]+)"', (site / "docs" / "reference.html").read_text(encoding="utf-8"))
    )
    names = [f"circutils.{name}" for name in cu.__all__] + [
        f"circutils.datasets.{name}" for name in cu.datasets.__all__
    ]
    for module in (cu.stats, cu.similarity, cu.plots):
        own = inspect.getmembers(module, inspect.isfunction)
        names += [
            f"{module.__name__}.{name}"
            for name, function in own
            if name[0] != "_" and function.__module__ == module.__name__
        ]
    assert [name for name in names if not {name, f"module-{name}"} & anchors] == []
    for page in site.rglob("*.html"):
        links = re.findall(r'(?:href|src)="(?!https?:|data:|#)([^"#?]+)', page.read_text(encoding="utf-8"))
        assert [link for link in set(links) if not (page.parent / unquote(link)).exists()] == [], page


def test_the_results_tables_are_those_of_the_committed_runs():
    filled = runpy.run_path(str(BUNDLED / "figures" / "tables.py"))["filled"]
    page = (BUNDLED / "figures" / "README.md").read_text(encoding="utf-8")
    assert filled(page) == page and filled(page.replace("**supported**", "**inconclusive**")) == page
    assert "**supported**" in page
    assert not re.search(
        r"^\|.*\n[^|\n]", page, re.MULTILINE
    )  # text right under a table becomes its last row
