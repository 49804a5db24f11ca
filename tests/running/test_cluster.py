"""A real Dask scheduler and two worker processes on loopback, on a machine that seems to have two GPUs."""

import json
import os
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from distributed import LocalCluster
from toy import execute_in_process, has_gone, run, wait_for, write_grid, write_notebook

import circutils as cu
from circutils.running import cluster, gpus, grids, worker
from circutils.running.jobs import Job

TORCH = """import os, types
names = {"0": "b", "1": "a", "GPU-b": "b", "GPU-a": "a"}
cards = [names[n] for n in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",") if n in names]
cuda = types.SimpleNamespace(
    device_count=lambda: len(cards), get_device_properties=lambda i: types.SimpleNamespace(uuid=cards[i])
)
"""
pytestmark = pytest.mark.skipif(os.name == "nt", reason="a shell script stands in for nvidia-smi")

DEFAULTS = '# Defaults\nmodel = ""\nseed = 0\ndata = ["pairs.csv"]\nout = ""'
BODY = """import json, os, pathlib, time
from circutils.io.files import home
control = pathlib.Path(os.environ["CONTROL"])
paths = [*map(pathlib.Path, data), home() / "data" / "mine/words.txt"]
note = {"seed": seed, "kernel": os.getpid(), "worker": os.getppid(), "gpu": os.environ.get("CUDA_VISIBLE_DEVICES")}
with open(control / "started", "a") as file:
    print(json.dumps(note | {"paths": [str(path.resolve()) for path in [*paths, pathlib.Path(out)]]}), file=file)
print("hello from the kernel")
while (control / "wait").exists():
    time.sleep(0.1)
assert seed != 2, "no good"
pathlib.Path(out, "value.txt").write_text(repr((seed, [path.read_text() for path in paths])))
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    for name in (
        "pairs.csv",
        "elsewhere/pairs.csv",
        "data/mine/words.txt",
        "notebooks/grids/x",
        "model/config.json",
    ):
        (tmp_path / "user" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "user" / name).write_text(name)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-a'\necho '1, GPU-b'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    # A torch on which CUDA numbers the two cards the other way round. The notebook here never imports it.
    (tmp_path / "torch.py").write_text(TORCH)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CONTROL", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.chdir(tmp_path / "user")
    write_notebook("study.ipynb", DEFAULTS, BODY)
    write_grid()


@pytest.fixture
def address(tmp_path):
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as local:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address]
        command += ["--no-nanny", "--nthreads=1", "--host=127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address=127.0.0.1:0", f"--local-directory={tmp_path / 'scratch'}"]
        workers = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
        try:
            wait_for(lambda: len(local.scheduler.workers) == 2)
            yield local.scheduler_address
        finally:
            for process in workers:
                process.kill()
                process.wait()


def started(count):
    path = Path(os.environ["CONTROL"], "started")
    wait_for(lambda: path.exists() and path.read_text().count("\n") >= count)
    return [json.loads(line) for line in path.read_text().splitlines()]


def job():
    return Job(grids.expand(Path("grid.yaml"), [], {})[0], {}, {}, "")


def test_a_cluster_gives_the_local_results_and_survives_its_faults(address, tmp_path, monkeypatch):
    data = ["pairs.csv", str(Path("elsewhere/pairs.csv").resolve())]
    write_grid(parameters={"data": data, "model": "model"}, vary={"seed": [0, 1, 2]})

    def kill_a_worker():
        try:
            os.kill(started(2)[0]["worker"], 9)
            wait_for(lambda: has_gone(started(2)[0]["kernel"]))
        finally:
            (tmp_path / "wait").unlink()

    (tmp_path / "wait").touch()
    (killer := threading.Thread(target=kill_a_worker)).start()
    result = run("--scheduler", address, "--out", "remote")
    killer.join()
    assert result.exit_code == 1 and "2 done" in result.output and "no good" in result.output
    kernels = started(4)
    assert sorted(note["seed"] for note in kernels) == sorted([0, 1, 2, kernels[0]["seed"]])
    assert {note["gpu"] for note in kernels[:2]} == {"GPU-a", "GPU-b"}
    assert all(has_gone(note["kernel"]) for note in kernels)
    assert all(Path(path).is_relative_to(tmp_path / "scratch") for note in kernels for path in note["paths"])
    logs = {log.name: log.read_text() for log in Path("remote/runs").rglob("*.log")}
    assert "hello from the kernel" in logs["run.log"] and "no good" in logs["unfinished.log"]
    assert all(
        "hello from the kernel" in p.read_text().split('"text"')[1] for p in Path("remote").rglob("*.ipynb")
    )

    with closing(cluster.Cluster(address)) as other:  # closing is what Ctrl-C does
        (tmp_path / "wait").touch()
        other.submit(job())
        kernel = started(5)[-1]["kernel"]
    wait_for(lambda: has_gone(kernel))
    (tmp_path / "wait").unlink()

    with monkeypatch.context() as patched:
        patched.setattr("circutils.running.sources.package_digest", lambda: "other")
        refused = run("--scheduler", address)
    assert refused.exit_code == 2 and "another circutils" in refused.output

    monkeypatch.setattr("circutils.running.runner.execute", execute_in_process)
    for seed in (0, 1):
        assert "1 current" in run("--out", "remote", "--set", f"seed={seed}").output
        assert "1 done" in run("--out", "local", "--set", f"seed={seed}").output
    remote, local = (
        {path.parent.name: path.read_text() for path in Path(out).rglob("value.txt")}
        for out in ("remote", "local")
    )
    assert remote == local and len(local) == 2


def test_what_cannot_travel_is_refused(monkeypatch):
    parcel = cluster.pack(job())
    with pytest.raises(cu.InputError, match="another circutils"):
        worker.run(replace(parcel, package="other"))
    for model, cause in {"model": "another version", str(Path("absent").resolve()): "no model"}.items():
        with pytest.raises(cu.InputError, match=f"Models are not sent.*{cause}"):
            worker.run(replace(parcel, parameters={"model": model}, revisions={"model": "abc"}))
    monkeypatch.setattr(cluster, "MAX_BYTES", 10)
    with pytest.raises(cu.InputError, match="can be sent to a worker"):
        cluster.pack(job())
    write_grid(parameters={"data": ["./elsewhere"]})
    with pytest.raises(cu.InputError, match=r"The folder './elsewhere' cannot be sent"):
        cluster.pack(job())


def test_a_bad_address_or_no_dask_is_explained(monkeypatch):
    result = run("--scheduler", "smoke-signal://127.0.0.1:1")
    assert result.exit_code == 2 and "No Dask scheduler answers" in result.output
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "needs Dask" in run("--scheduler", "tcp://127.0.0.1:1").output


@pytest.mark.parametrize(
    ("allowed", "given"), [("1", ["GPU-a"]), ("0,1", ["GPU-b", "GPU-a"]), ("", []), ("-1", [])]
)
def test_a_run_takes_a_free_gpu_of_those_allowed(allowed, given, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    assert list(gpus.visible_gpus()) == given
    with gpus.own_gpu(lambda: True) as environment:
        assert list(environment.values()) == given[:1]


def test_a_run_waits_while_every_gpu_is_taken(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with gpus.own_gpu(lambda: True):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b")  # the same one, by its other name
        with gpus.own_gpu([False, True].pop) as environment:  # it is cancelled after one try
            assert environment == {"CUDA_VISIBLE_DEVICES": ""}
    with gpus.own_gpu(lambda: True) as environment:
        assert environment == {"CUDA_VISIBLE_DEVICES": "GPU-b"}
