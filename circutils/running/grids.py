"""Expand a grid into runs."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from circutils.errors import InputError, unknown
from circutils.io.files import home, source_files
from circutils.running import parameters
from circutils.running.gridfile import read_grid, settle
from circutils.running.provenance import checksum, run_name

MAX_RUNS = 10_000


@dataclass(frozen=True)
class Notebook:
    path: Path
    sources: tuple[str, ...]  # of its code cells
    parameters_cell: str

    @classmethod
    def read(cls, path: Path) -> Notebook:
        try:
            cells = json.loads(path.read_bytes())["cells"]
            code = tuple("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
            tagged = ["".join(c["source"]) for c in cells if "parameters" in c["metadata"].get("tags", ())]
            parameters.assignments("\n".join(tagged))
        except SyntaxError as error:
            raise InputError(
                f"Line {error.lineno} of the parameters cell of {path.name} is not plain Python: move it to another cell."
            ) from None
        except OSError, ValueError, KeyError, TypeError:
            raise InputError(f"{str(path)!r} is not a notebook that can be read: check the path.") from None
        return cls(path, code, "\n".join(tagged))

    @property
    def name(self) -> str:
        return self.path.stem

    def summary(self) -> Notebook | None:
        """The notebook beside this one that combines its runs, if there is one."""
        path = self.path.with_stem(f"{self.name}_summary")
        return Notebook.read(path) if path.is_file() else None


@dataclass(frozen=True)
class Run:
    notebook: Notebook
    name: str
    parameters: dict[str, Any]  # all of them, with defaults filled in

    def __str__(self) -> str:
        return f"{self.notebook.name}/{self.name}"


def find_grid(grid: str) -> Path:
    bundled = {path.stem: path for path in sorted((home() / "notebooks" / "grids").glob("*.yaml"))}
    if Path(grid).is_file():
        return Path(grid)
    if grid not in bundled:
        raise unknown("grid file or name", grid, bundled)
    return bundled[grid]


def expand(path: Path, only: list[str], overrides: Mapping[str, Any]) -> list[Run]:
    """The grid's runs, checked against their notebooks. An override applies to each notebook that has it."""
    written = read_grid(path)
    notebooks = {name: _notebook(name, path.parent) for name in dict.fromkeys(e.notebook for e in written)}
    entries = [(entry, notebooks[entry.notebook]) for entry in written]
    names = list(dict.fromkeys(notebook.name for _, notebook in entries))
    if len({notebook.path.resolve() for _, notebook in entries}) > len(names):
        raise InputError(f"Two notebooks in {path.name} have the same name: rename one.")
    for name in set(only) - set(names):
        raise unknown("notebook in this grid", name, names)
    entries = [(entry, notebook) for entry, notebook in entries if not only or notebook.name in only]
    known = {
        name: None for _, notebook in entries for name in parameters.assignments(notebook.parameters_cell)
    }
    for name in overrides.keys() - known:
        raise unknown("parameter", name, known)
    if sum(math.prod(map(len, entry.vary.values())) for entry, _ in entries) > MAX_RUNS:
        raise InputError(f"{path.name} has more than {MAX_RUNS:,} runs: split it into several grids.")

    runs: dict[tuple[str, str], Run] = {}
    for entry, notebook in entries:
        defaults = parameters.assignments(notebook.parameters_cell)
        forced = {name: value for name, value in overrides.items() if name in defaults}
        for name in [name for name, values in entry.vary.items() if not values or name in entry.parameters]:
            raise InputError(
                f"{name} under `vary` in {path.name} is empty or also under `parameters`: fix one."
            )
        if "out" in entry.parameters | entry.vary | forced:
            raise InputError("The runner sets `out` for each run: choose the folder with --out instead.")
        for values in product(*entry.vary.values()):
            varied = dict(zip(entry.vary, values, strict=True))
            given = {k: settle(v, defaults.get(k)) for k, v in (entry.parameters | varied).items()}
            resolved = parameters.resolve(notebook.parameters_cell, given | forced)
            run = Run(notebook, run_name({name: resolved[name] for name in varied}, resolved), resolved)
            runs.setdefault((notebook.name, checksum(resolved)), run)
    # Values that leave nothing in a name, such as Chinese text, can give two runs the same short digest.
    uses = Counter(map(str, runs.values()))
    return [
        run if uses[str(run)] == 1 else replace(run, name=run.name + digest[6:16])
        for (_, digest), run in runs.items()
    ]


def _notebook(name: str, beside: Path) -> Notebook:
    if name.endswith(".ipynb"):
        return Notebook.read(beside / name)
    bundled = {path.stem: path for path in source_files(home() / "notebooks") if path.suffix == ".ipynb"}
    if name not in bundled:
        raise unknown("notebook", name, bundled)
    return Notebook.read(bundled[name])
