"""The manual's examples run, on a tiny model in place of the one they name, and its links lead somewhere."""

import os
import re
import subprocess
import sys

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
    pd.DataFrame(tiny.pairs(8)).to_csv("pairs.csv")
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


def test_the_readmes_first_example_runs_as_pasted(gpt2, tmp_path):
    code = re.search(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)[1]
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"MPLBACKEND": "Agg"}
    )
    assert result.stdout.startswith("Faithfulness(value=0."), result.stderr
