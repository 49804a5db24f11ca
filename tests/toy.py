"""A small notebook that needs no model, and the means to run grids of it in the working folder."""

import os
import runpy
import tempfile
import time
from pathlib import Path

import nbformat
import psutil
import yaml
from typer.testing import CliRunner

from circutils.running import provenance
from circutils.running.cli import app
from circutils.running.jobs import Ending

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


def wait_for(condition):
    for _ in range(3000):
        if found := condition():
            return found
        time.sleep(0.1)
    raise TimeoutError


def has_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def execute_in_process(notebook, executed, log, parameters):
    """Stands in for `kernel.execute`, where the second that a kernel takes to start would show nothing more."""
    sources = []
    for cell in (cell for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code"):
        sources.append(cell.source)
        if "parameters" in cell.metadata.get("tags", ()):
            sources.append("# Parameters\n" + "".join(f"{k} = {v!r}\n" for k, v in parameters.items()))
    executed.touch()
    log.touch()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cells.py").write_text("\n".join(sources), encoding="utf-8")
        runpy.run_path(os.path.join(folder, "cells.py"), {"In": sources, "display": print})
    return Ending(None, 0.0, provenance.versions(), {})
