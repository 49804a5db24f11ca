"""The runner, on a small notebook that needs no model."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import psutil
import pytest
import yaml
from typer.testing import CliRunner

import circutils as cu
from circutils import parameters
from circutils.running import grids, runner
from circutils.running.cli import app

DEFAULTS = """# Defaults
model = ""
seed = 0
budgets = [12]
lr = 0.1
chat = True
language = "Rust"  # one of: Rust, C#
data = ""
out = ""
"""
BODY = """import os, pathlib, sys, time
with open("started", "a") as file:
    print(seed, os.getpid(), sys.executable, file=file)
print("hello from the kernel")
pathlib.Path(out, "value.txt").write_text(repr((seed, budgets, lr, chat)))
if os.path.exists(f"die{seed}"):
    os._exit(1)
if os.path.exists(f"fail{seed}"):
    raise ValueError("no good")
while os.path.exists(f"wait{seed}"):
    time.sleep(0.1)
"""


def write_notebook(path, defaults=DEFAULTS, body=BODY):
    cells = [
        nbformat.v4.new_code_cell(defaults, metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(body),
    ]
    kernel = {"name": "my-laptop", "display_name": "Mine", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


def write_grid(**entry):
    Path("grid.yaml").write_text(yaml.safe_dump({"runs": [{"notebook": "study.ipynb", **entry}]}))


def run(*arguments):
    return CliRunner().invoke(app, ["run", "grid.yaml", *arguments], catch_exceptions=False)


def started():
    lines = Path("started").read_text().splitlines() if Path("started").exists() else []
    Path("started").unlink(missing_ok=True)
    return [line.split(maxsplit=2) for line in lines]


def results():
    return {path: path.read_bytes() for path in Path("figures").glob("grid/study/[!.]*/*")}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_notebook("study.ipynb")
    write_grid()


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("budgets", "[12, 40]", [12, 40]),
        ("budgets", "12,40", [12, 40]),
        ("budgets", 40, [40]),
        ("chat", "false", False),
        ("lr", "1e-4", 1e-4),
        ("language", "csharp", "C#"),
        ("data", 7, "7"),
    ],
)
def test_parameters_get_the_type_of_their_default(name, given, expected):
    assert repr(parameters.resolve(DEFAULTS, {name: given})[name]) == repr(expected)


@pytest.mark.parametrize(
    ("entry", "arguments", "message"),
    [
        ({"parameters": {"budgts": 40}}, [], "did you mean 'budgets'"),
        ({}, ["--set", "sed=1"], "did you mean 'seed'"),
        ({}, ["--set", "seed=1.5"], "seed cannot be '1.5'"),
        ({}, ["--set", "language=Go"], "Rust, C#"),
        ({}, ["--set", "seed"], "KEY=VALUE"),
        ({}, ["--only", "stduy"], "did you mean 'study'"),
        ({"parameters": {"seed": [0, 1]}}, [], "under `vary`"),
        ({"vary": {"seed": 3}}, [], "runs.0.vary.seed"),
        ({"vary": {"seed": []}}, [], "empty"),
        ({"params": {}}, [], "runs.0.params"),
        ({"vary": {"seed": list(range(101)), "lr": list(range(100))}}, [], "more than 10,000 runs"),
    ],
)
def test_a_bad_grid_fails_before_anything_runs(entry, arguments, message):
    write_grid(**entry)
    result = run(*arguments)
    assert result.exit_code == 2 and message in result.output and not started()


def test_a_list_is_not_a_grid():
    write_grid(parameters={"budgets": [12, 40]}, vary={"data": ["a/x", "../../x"], "seed": [0, 1]})
    runs = grids.expand(Path("grid.yaml"), [], {})
    assert [r.parameters["budgets"] for r in runs] == [[12, 40]] * 4
    assert len({r.name for r in runs}) == 4 and not any(set(r.name) & set("./\\") for r in runs)
    assert len(grids.expand(Path("grid.yaml"), [], {"seed": "5"})) == 2
    assert "4 to run" in run("--dry-run").output and sorted(os.listdir()) == ["grid.yaml", "study.ipynb"]


def test_a_dead_kernel_stops_only_its_own_run():
    write_grid(vary={"seed": [0, 1, 2]})
    Path("die1").touch()
    result, kernels = run(), started()
    assert result.exit_code == 1 and "kernel died" in result.output
    assert [(seed, python) for seed, _, python in kernels] == [(seed, sys.executable) for seed in "012"]
    assert not any(psutil.pid_exists(int(pid)) for _, pid, _ in kernels)
    assert all("hello from the kernel" in log.read_text() for log in Path("runs").rglob("run.log"))
    Path("die1").unlink()
    assert run().exit_code == 0 and [seed for seed, *_ in started()] == ["1"]


def test_a_run_is_redone_when_and_only_when_an_input_changes(monkeypatch):
    for file in (
        "model/config.json",
        "model/model.safetensors",
        "pairs.csv",
        "data/a/used.csv",
        "data/a/other.csv",
        "notebooks/grids/x",
    ):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text("1")
    body = BODY + "# reads a/used.csv"
    write_notebook("study.ipynb", body=body)
    write_grid(parameters={"model": "model", "data": "pairs.csv"})
    assert run().exit_code == 0 and started()
    record = json.loads(next(Path("figures").rglob("run.json")).read_text())
    assert (
        record["model_revisions"]["model"]
        and record["versions"]["torch"]
        and record["parameters"]["seed"] == 0
    )

    def is_current(*arguments):
        return "1 current" in run("--dry-run", *arguments).output

    write_notebook("study.ipynb", body=body)  # saved again, with new cell ids
    Path("data/a/other.csv").write_text("2")
    assert "1 current" in run().output and not started() and is_current("--set", "seed=0")
    for path in (Path("pairs.csv"), Path("model/model.safetensors"), Path("data/a/used.csv")):
        path.write_text("2")
        assert not is_current()
        path.write_text("1")
        assert is_current()
    assert not is_current("--set", "seed=1") and not is_current("--force")
    with monkeypatch.context() as patched:
        patched.setattr("circutils.provenance.package_digest", lambda: "other")
        assert not is_current()
    write_notebook("study.ipynb", body=body + "\nx = 1")
    assert not is_current()
    write_notebook("study.ipynb", body=body)
    next(Path("figures").rglob("value.txt")).unlink()
    assert not is_current()


def test_a_failure_keeps_earlier_results():
    run()
    good = results()
    Path("fail0").touch()
    result = run("--force")
    assert result.exit_code == 1 and "ValueError: no good" in result.output and results() == good
    (folder,) = Path("runs/grid/study").iterdir()
    assert {"study.ipynb", "run.log", "unfinished.ipynb", "unfinished.log"} <= set(os.listdir(folder))
    # A swap that was cut off between its two renames.
    published = next(iter(good)).parent
    published.rename(runner._beside(published, "old"))
    assert "1 current" in run().output and results() == good


@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_a_stopped_runner_keeps_results_and_leaves_no_kernel(how):
    write_grid(vary={"seed": [0, 1]})
    run("--set", "seed=0")
    good, _ = results(), started()
    Path("wait0").touch()
    process = subprocess.Popen(
        [sys.executable, "-m", "circutils", "run", "grid.yaml", "--force"],
        env=os.environ | {"PATH": os.defpath},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while not (Path("started").exists() and Path("started").read_text()):
        assert process.poll() is None
        time.sleep(0.1)
    kernel = psutil.Process(int(started()[0][1]))
    process.send_signal(getattr(signal, how))
    assert process.wait(120) != 0
    psutil.wait_procs([kernel], timeout=20)
    assert not kernel.is_running() or kernel.status() == psutil.STATUS_ZOMBIE
    assert results() == good and not started()


def test_the_summary_follows_its_runs_and_the_gallery_escapes_text():
    body = "import pathlib\npathlib.Path(out, 'claims.csv').write_text(f'claim,value\\n<script>,{len(runs)}')"
    write_notebook("study_summary.ipynb", '# Defaults\nruns = [""]\nout = ""', body)
    write_grid(vary={"data": ["<script>", "b"]})
    assert "3 done" in run("--out", "o {x}").output and "3 current" in run("--out", "o {x}").output
    page = Path("o {x}/figures/grid/index.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;<td><td>2" in page


def test_plain_papermill_catches_a_misspelt_parameter():
    write_notebook("study.ipynb", body="import circutils as cu\ncu.Report('study', globals())")
    command = [
        sys.executable,
        "-m",
        "papermill",
        "study.ipynb",
        "out.ipynb",
        "-k",
        "python3",
        "-p",
        "budgts",
        "40",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode and "did you mean 'budgets'" in result.stderr


def test_init_never_overwrites_and_its_copy_is_the_one_that_runs(monkeypatch):
    CliRunner().invoke(app, ["init", "mine"])
    Path("mine/data/syntax/tasks.csv").write_text("edited")
    assert "0 files copied" in CliRunner().invoke(app, ["init", "mine"]).output
    monkeypatch.chdir("mine/notebooks")
    assert cu.datasets.starter("syntax/tasks.csv").read_text() == "edited"
    assert grids.expand(grids.find_grid("quick"), [], {})[0].notebook.path.is_relative_to(Path.cwd())
