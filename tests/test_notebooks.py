"""Every notebook runs through papermill at a small size, and is committed clean."""

import json
import os
import random
import re
import subprocess
import sys
from dataclasses import replace

import nbformat
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import yaml
from typer.testing import CliRunner

import circutils as cu
from circutils.files import BUNDLED
from circutils.running import grids
from circutils.running.cli import app

NOTEBOOKS = sorted(p for p in (BUNDLED / "notebooks").rglob("*.ipynb") if not p.parent.name.startswith("."))
TESTED = {"syntax_circuits", "syntax_circuits_summary", "patching", "audit", "edges", "circuit_quality"}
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


def test_edge_benchmarks(checkpoint, tmp_path):
    pd.DataFrame(tiny.pairs(8)).to_csv(tmp_path / "pairs.csv")
    given = {"model": str(checkpoint), "n_pairs": 8}
    figures = run_grid(
        tmp_path,
        {
            "notebook": "edges",
            "parameters": given
            | {"deep_model": str(checkpoint), "pairs": str(tmp_path / "pairs.csv"), "peer": ""},
        },
        {"notebook": "circuit_quality", "parameters": given | {"task": "ioi", "size": 20, "steps": 4}},
    )
    (speed,), (quality,) = figures.glob("edges/*"), figures.glob("circuit_quality/*")
    assert set(assert_complete(speed).filter(like="auto-circuit")) == {"not testable"}
    assert_complete(quality)
    assert pd.read_csv(quality / "curve.csv").groupby("ranking").value.last().tolist() == pytest.approx(
        [1, 1]
    )


@pytest.fixture(scope="module")
def copier(tmp_path_factory, tokenizer):
    """A folder with a tiny model that repeats a prompt's first word through three heads, and pairs for that."""
    folder, module = (
        tmp_path_factory.mktemp("copier"),
        tiny.module("llama", len(tokenizer), num_attention_heads=8, num_key_value_heads=8, head_dim=8),
    )
    words = torch.tensor([tokenizer.encode(f" {word}")[0] for word in tiny.WORDS])
    optimiser = torch.optim.AdamW(module.parameters(), 1e-2, weight_decay=0.5)
    for _ in range(300):
        ids = words[torch.randint(len(words), (64, 4))]
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(ids).logits[:, -1], ids[:, 0]).backward()
        optimiser.step()
        for layer, block in enumerate(module.model.layers):
            block.self_attn.o_proj.weight.data[:, torch.arange(64) // 8 != layer] = 0
    module.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    rng, rows = random.Random(0), []
    for i in range(150):
        a, b, *rest = (f" {word}" for word in rng.sample(tiny.WORDS, 5))
        rows.append(
            {
                "clean": a + "".join(rest),
                "corrupt": b + "".join(rest),
                "answer": a,
                "distractor": b,
                "group": "$<b>"[i % 2 :],
            }
        )
    rows.append(rows[0] | {"corrupt": " cat"})
    pd.DataFrame(rows).to_csv(folder / "pairs.csv", sep=";")
    pd.DataFrame(rows).assign(answer=lambda t: t.answer.sample(frac=1, random_state=0).values).assign(
        distractor=lambda t: t.distractor.sample(frac=1, random_state=1).values
    ).query("answer != distractor").to_csv(folder / "shuffled.csv")
    return folder


@pytest.mark.parametrize("case", ["real", "random circuit", "shuffled answers", "random weights"])
def test_the_audit_can_say_yes_and_no(copier, checkpoint, tmp_path, case):
    given = {
        "model": str(copier / "model"),
        "pairs": str(copier / "pairs.csv"),
        "size": 30,
        "budgets": [],
        "learn_steps": 60,
        "n_exact": 8,
    }
    if case == "real":
        given["other_model"] = given["model"]
    elif case == "random circuit":
        model = cu.load_model(given["model"])
        scores = cu.attribute_edges(model, given["pairs"], unequal="drop")
        noise = replace(
            scores, per_pair=scores.per_pair * 0 + np.random.default_rng(0).random(scores.per_pair.shape)
        )
        cu.select_circuit(noise, 30).save(tmp_path / "claimed.json")
        given["circuit"] = str(tmp_path / "claimed.json")
    else:
        given |= (
            {"pairs": str(copier / "shuffled.csv")}
            if case == "shuffled answers"
            else {"model": str(checkpoint)}
        )
    (run,) = run_grid(tmp_path, {"notebook": "audit", "parameters": given}).glob("audit/*")
    verdicts, answers = assert_complete(run), list(pd.read_csv(run / "verdict.csv").answer)
    assert answers[-1].startswith("passes" if case == "real" else "fails")
    assert (answers[0] == "yes") == (case in ("real", "random circuit"))
    if case == "real":
        assert verdicts.iloc[-1] == "supported" and pd.read_csv(run / "losses.csv").lost.sum() == 1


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
