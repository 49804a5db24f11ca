"""The runner, on a small notebook that needs no model."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from toy import (
    BODY,
    DEFAULTS,
    execute_in_process,
    has_gone,
    results,
    run,
    started,
    wait_for,
    write_grid,
    write_notebook,
)
from typer.testing import CliRunner

import circutils as cu
from circutils.io.files import PACKAGE
from circutils.running import grids, parameters, publishing, runner, sources
from circutils.running.cli import app


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_notebook("study.ipynb")
    write_grid()


@pytest.fixture
def no_kernel(monkeypatch):
    monkeypatch.setattr("circutils.running.runner.execute", execute_in_process)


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
        ({}, ["--shard", "0/4"], "from 1 to N"),
        ({}, ["--shard", "3"], "I/N"),
        ({}, ["--scheduler", ""], "no address"),
        ({"params": {}}, [], "runs.0.params"),
        ({"vary": {"seed": list(range(101)), "lr": list(range(100))}}, [], "more than 10,000 runs"),
    ],
)
def test_a_bad_grid_fails_before_anything_runs(entry, arguments, message):
    write_grid(**entry)
    result = run(*arguments)
    assert result.exit_code == 2 and message in result.output and not started()


GRID = """runs:
  - notebook: study.ipynb
    parameters: {lr: 1e-4, chat: no}
    vary:
      data: [007, NA, None, True, no, 1.10, 12:30, 2024-13-45, =, é数, " a "]
"""


@pytest.mark.parametrize(
    "saved",
    [
        GRID.encode(),
        GRID.replace("\n", "\r\n").encode("utf-8-sig"),
        GRID.encode("utf-16"),
        GRID.replace("    ", "\xa0" * 4).encode(),
        GRID.replace("runs", "Runs").replace("notebook", "NOTEBOOK").replace("\n", "  \n\n").encode(),
        f"# My grid\n---\n{GRID}".replace("{lr: 1e-4,", "{<<: {lr: 1e-4, chat: yes},").encode(),
    ],
    ids=["plain", "BOM and CRLF", "UTF-16", "no-break spaces", "capitals and blank lines", "merge keys"],
)
def test_a_grid_means_the_same_however_it_is_saved(saved):
    Path("grid.yaml").write_bytes(saved)
    found = [run.parameters for run in grids.expand(Path("grid.yaml"), [], {})]
    assert "|".join(p["data"] for p in found) == "007|NA|None|True|no|1.10|12:30|2024-13-45|=|é数| a "
    assert {(p["lr"], p["chat"]) for p in found} == {(1e-4, False)}


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (GRID.replace("    ", "\t").encode(), "not tabs"),
        (GRID.encode() + b"\xe9", "save it as UTF-8"),
        (f"{GRID}      data: [b]".encode(), "line 6 is not valid YAML: data is given twice"),
        (f"My grid\n{GRID}".encode(), "line 2"),
        (b"- notebook: study.ipynb", "has a list `runs`"),
        (b"", "has a list `runs`"),
        (b"PK\x03\x04", "not text"),
        (b"runs: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_grid_that_cannot_be_read_names_the_cause(saved, cause):
    Path("grid.yaml").write_bytes(saved)
    result = run()
    assert result.exit_code == 2 and cause in result.output


def test_values_keep_their_yaml_type_where_the_default_has_none():
    write_notebook("study.ipynb", "# Defaults\nlayers = []\nlimit = None\nweights = {}")
    entry = "{notebook: study.ipynb, vary: , parameters: {layers: [1, a], limit: 2.5, weights: {a: true}}}"
    Path("grid.yaml").write_text(f"runs: [{entry}]")
    (found,) = grids.expand(Path("grid.yaml"), [], {})
    assert found.parameters == {"layers": [1, "a"], "limit": 2.5, "weights": {"a": True}}


def test_choices_that_differ_only_in_signs_or_script_stay_apart():
    cell = 'names = ["C"]  # one of: C, C++, 中文, 日本語'
    assert parameters.resolve(cell, {"names": "C,C++,中文"}) == {"names": ["C", "C++", "中文"]}
    with pytest.raises(cu.InputError, match="한국어"):
        parameters.resolve(cell, {"names": "한국어"})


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
    assert run_without_a_kernel().exit_code == 0 and [seed for seed, *_ in started()] == ["1"]


def test_a_run_is_redone_when_and_only_when_an_input_changes(no_kernel):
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
    write_notebook("study.ipynb", body=body + "\nx = 1")
    assert not is_current()
    write_notebook("study.ipynb", body=body)
    next(Path("figures").rglob("value.txt")).unlink()
    assert not is_current()


def run_without_a_kernel(*arguments):
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("circutils.running.runner.execute", execute_in_process)
        return run(*arguments)


def test_a_failure_keeps_earlier_results():
    run_without_a_kernel()
    good = results()
    Path("fail0").touch()
    result = run("--force")
    assert result.exit_code == 1 and "ValueError: no good" in result.output and results() == good
    (folder,) = Path("runs/grid/study").iterdir()
    assert {"study.ipynb", "run.log", "unfinished.ipynb", "unfinished.log"} <= set(os.listdir(folder))
    # A swap that was cut off between its two renames.
    published = next(iter(good)).parent
    published.rename(publishing._beside(published, "old"))
    assert "1 current" in run().output and results() == good


@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM"])
def test_a_stopped_runner_keeps_results_and_leaves_no_kernel(how):
    write_grid(vary={"seed": [0, 1]})
    run_without_a_kernel("--set", "seed=0")
    good, _ = results(), started()
    Path("wait0").touch()
    process = subprocess.Popen(
        [sys.executable, "-m", "circutils", "run", "grid.yaml", "--force", "--shard", "1/1"],
        env=os.environ | {"PATH": os.defpath},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    wait_for(lambda: process.poll() is not None or (Path("started").exists() and Path("started").read_text()))
    kernel = started()[0][1]
    process.send_signal(getattr(signal, how))
    assert process.wait(120) != 0
    wait_for(lambda: has_gone(kernel))
    assert results() == good and not started()
    Path("wait0").unlink()
    assert "1 current, 1 done" in run_without_a_kernel().output


def write_summary():
    claims = 'f"claim,paper,value\\n<script>,\'=1+1,{len(runs)}"'
    body = f"import pathlib\npathlib.Path(out, 'claims.csv').write_text({claims})"
    write_notebook("study_summary.ipynb", '# Defaults\nruns = [""]\nout = ""', body)


def test_the_summary_follows_its_runs_and_text_stays_text(no_kernel):
    write_summary()
    write_grid(vary={"data": ["<script>", "../../up", '"><img onerror=x>', "$x$ {{ 7 * 7 }}", "数据"]})
    assert "6 done" in run("--out", "o").output and "6 current" in run("--out", "o").output
    page = Path("o/figures/grid/index.html").read_text(encoding="utf-8")
    assert (
        "<script>" not in page
        and "<img" not in page
        and "<td>&lt;script&gt;<small>The paper's result: =1+1</small>" in page
        and "<td>5" in page
    )
    assert all(f"<b>{text}</b>" in page for text in ("../../up", "$x$ {{ 7 * 7 }}", "数据"))
    assert {len(path.parts) for path in Path().rglob("run.json")} == {6}


def test_text_reaches_the_kernel_as_it_is():
    text = "007 '\"\\n {x} $y$ ünï 数据\n"
    write_notebook("study.ipynb", body="open(out + '/text', 'wb').write(data.encode())\nprint(data)")
    assert run("--out", "o {x} é", "--set", f"data={text}").exit_code == 0
    assert next(Path().rglob("text")).read_bytes().decode() == text
    assert "数据" in next(Path().rglob("run.log")).read_text(encoding="utf-8")


def test_runs_whose_names_would_be_the_same_get_their_own_folders(monkeypatch):
    monkeypatch.setattr(grids, "run_name", lambda *_: "abcdef")
    write_grid(vary={"data": ["一", "二"]})
    assert len({run.name for run in grids.expand(Path("grid.yaml"), [], {})}) == 2


def test_shards_share_a_folder_and_a_plain_run_summarises(no_kernel):
    write_summary()
    write_grid(vary={"seed": [0, 1, 2, 3, 4]})
    for shard, seeds in {"2/2": "13", "1/2": "024", "1/3": "", "6/6": ""}.items():
        assert run("--shard", shard).exit_code == 0 and "".join(seed for seed, *_ in started()) == seeds
    assert os.listdir("figures/grid") == ["study"]
    assert "5 current, 1 done" in run().output and not started()
    assert "<td>5" in Path("figures/grid/index.html").read_text(encoding="utf-8")


def test_two_runners_on_one_folder_do_each_run_once(no_kernel):
    write_grid(vary={"seed": [0, 1, 2]})
    runs, statuses = grids.expand(Path("grid.yaml"), [], {}), []

    def work():
        statuses.extend([outcome.status for outcome in runner.Runner(Path(), "grid").run_all(runs)])

    Path("wait0").touch()
    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    wait_for(Path("started").exists)
    Path("wait0").unlink()
    for thread in threads:
        thread.join()
    assert sorted(statuses) == ["current"] * 3 + ["done"] * 3 and len(started()) == 3 and len(results()) == 6


@pytest.mark.parametrize("name", ["value.txt", "run.json", "index.html"])
def test_a_full_disk_keeps_results_and_gallery(name, no_kernel, monkeypatch):
    run()
    page, opened = Path("figures/grid/index.html"), Path.open
    good, shown = results(), page.read_bytes()

    def full(path, mode="r", *arguments, **options):
        file = opened(path, mode, *arguments, **options)
        if "w" in mode and name in path.name:
            file.close()
            raise OSError(errno.ENOSPC, "No space left on device")
        return file

    with monkeypatch.context() as patched:
        patched.setattr(Path, "open", full)
        result = run(*["--force"] * (name != page.name))
    assert result.exit_code == 1 and "No space left" in result.output
    assert (results(), page.read_bytes()) == (good, shown) and not list(Path("figures").rglob(".*"))


def test_help_and_a_cached_rerun_load_no_heavy_library(no_kernel):
    run()
    code = """import sys
from circutils.running.cli import app
for arguments, heavy in [(["--help"], "huggingface_hub pydantic"), (["run", "grid.yaml"], "")]:
    app(arguments, standalone_mode=False)
    assert not {*heavy.split(), "dask", "distributed", "torch", "pandas", "papermill"} & set(sys.modules)
"""
    assert (
        b"1 current" in subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    )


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
    Path("runs/quick/audit/abc").mkdir(parents=True)
    write_notebook("runs/quick/audit/abc/audit.ipynb")  # as a run from this folder leaves it
    assert cu.datasets.starter("syntax/tasks.csv").read_text() == "edited"
    assert grids.expand(grids.find_grid("quick"), [], {})[0].notebook.path == Path.cwd() / "audit.ipynb"


def test_a_run_depends_on_the_code_that_it_loaded(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "circutils")  # which `-m` and the kernel then find first
    Path("data").mkdir()
    Path("helper.py").write_text("FACTOR = 2")
    write_notebook("study.ipynb", body="import helper\nfrom circutils.sites import parse")

    def status(*arguments):
        command = [sys.executable, "-m", "circutils", "run", "grid.yaml", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "1 done" in status()
    record = json.loads(next(Path("figures").rglob("run.json")).read_text())
    assert {"helper.py", "circutils:sites.py"} <= set(record["code"])
    for name, addition, stays in [
        ("circutils/running/cli.py", "# a comment\nUNUSED = 1", True),
        ("circutils/sites.py", "# a comment", True),
        ("circutils/sites.py", "UNUSED = 1", False),
        ("helper.py", "FACTOR = 3", False),
    ]:
        before = Path(name).read_text(encoding="utf-8")
        Path(name).write_text(f"{before}\n{addition}\n", encoding="utf-8")
        assert ("1 current" in status("--dry-run")) == stays, name
        Path(name).write_text(before, encoding="utf-8")


def test_code_is_the_same_whatever_its_comments_and_docstrings():
    plain = sources.code_digest("def f(x):\n    return x + 1")
    assert sources.code_digest('"""Doc."""\r\ndef f( x ):  # why\r\n  """What."""\r\n  return (x+1)') == plain
    assert sources.code_digest("def f(x):\n    return x + 2") != plain


def test_a_run_depends_on_every_file_of_a_folder_that_it_names(no_kernel):
    Path("corpus/part").mkdir(parents=True)
    Path("corpus/part/a.txt").write_text("1")
    write_grid(parameters={"data": "corpus"})
    run()
    assert list(json.loads(next(Path("figures").rglob("run.json")).read_text())["inputs"]) == [
        "corpus/part/a.txt"
    ]
    assert "1 current" in run().output
    for name in ("corpus/part/a.txt", "corpus/new.txt"):
        Path(name).write_text("2")
        assert "1 done" in run().output


def test_a_rerun_replaces_only_what_the_run_wrote(no_kernel):
    write_notebook("study.ipynb", body=BODY + "pathlib.Path(out, 'old.csv').touch()")
    run()
    (folder,) = Path("figures/grid/study").iterdir()
    mine = {"my_notes.md": "notes", "drafts/.plan": "plan", "new.csv": "mine"}
    (folder / "drafts").mkdir()
    for name, text in mine.items():
        (folder / name).write_text(text)
    write_notebook("study.ipynb", body=BODY + "pathlib.Path(out, 'new.csv').write_text('theirs')")
    assert "1 done" in run().output and "1 done" in run("--force").output
    found = {name: (folder / name).read_text() for name in publishing.files_in(folder)}
    assert found.items() >= (mine | {"new.csv": "theirs", "new (kept).csv": "mine"}).items()
    assert "old.csv" not in found and len(found) == 6


def test_new_results_are_kept_where_the_old_cannot_be_moved(no_kernel, monkeypatch):
    run()
    good, rename = results(), Path.rename

    def locked(path, target):
        if target.name.endswith(".old"):
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", locked)
    result = run("--force")
    (kept,) = Path("runs").rglob("value.txt")
    assert result.exit_code == 1 and str(kept.parent) in result.output and results() == good


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("pairs=nope.csv", "There is no file"),
        ("pairs=iio", "did you mean 'ioi'"),
        ("circuit=nope.json", "There is no file"),
        ("facts=nope.xlsx", "There is no file"),
        ("size=-5", "give 0 or more"),
        ("budgets=[4, 0]", "give 1 or more"),
        ("n_pairs=0", "give 1 or more"),
        ("device=gpu", "Unknown device"),
        ("precision=half", "Unknown precision"),
    ],
)
def test_a_dry_run_refuses_what_could_not_run(setting, message):
    result = CliRunner().invoke(app, ["run", "--dry-run", "--set", setting])
    assert result.exit_code == 2 and message in result.output
