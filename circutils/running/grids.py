"""Read a grid file and expand it into runs."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from circutils import parameters
from circutils.errors import InputError, unknown
from circutils.files import home
from circutils.provenance import run_name

MAX_RUNS = 10_000


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")
    notebook: str
    parameters: dict[str, Any] = {}
    vary: dict[str, list[Any]] = {}


class _Grid(BaseModel):
    model_config = ConfigDict(extra="forbid")
    runs: list[_Entry] = Field(min_length=1)


@dataclass(frozen=True)
class Notebook:
    path: Path
    sources: tuple[str, ...]
    parameters_cell: str

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        try:
            cells = json.loads(path.read_bytes())["cells"]
        except (OSError, ValueError, KeyError):
            raise InputError(f"{str(path)!r} is not a notebook that can be read: check the path.") from None
        tagged = ["".join(c["source"]) for c in cells if "parameters" in c["metadata"].get("tags", ())]
        return cls(path, tuple("".join(cell["source"]) for cell in cells), "\n".join(tagged))

    @property
    def name(self) -> str:
        return self.path.stem

    def summary(self) -> "Notebook | None":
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
    entries = [(entry, _notebook(entry.notebook, path.parent)) for entry in _read(path).runs]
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

    runs: dict[str, Run] = {}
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
            resolved = parameters.resolve(notebook.parameters_cell, entry.parameters | varied | forced)
            run = Run(notebook, run_name({name: resolved[name] for name in varied}, resolved), resolved)
            runs.setdefault(repr((notebook.name, resolved)), run)
    return list(runs.values())


def _read(path: Path) -> _Grid:
    try:
        return _Grid.model_validate(yaml.safe_load(path.read_bytes()))
    except yaml.YAMLError as error:
        raise InputError(f"{path.name} is not valid YAML: {' '.join(str(error).split())}") from None
    except ValidationError as error:
        first = error.errors()[-1]
        raise InputError(
            f"{path.name}, at {'.'.join(map(str, first['loc'])) or 'the top'}: {first['msg'].lower()}. A grid has a "
            "list `runs`, whose entries have a `notebook`, and may have `parameters` and lists under `vary`."
        ) from None


def _notebook(name: str, beside: Path) -> Notebook:
    if name.endswith(".ipynb"):
        return Notebook.read(beside / name)
    found = (home() / "notebooks").rglob("*.ipynb")
    bundled = {path.stem: path for path in sorted(found) if not path.parent.name.startswith(".")}
    if name not in bundled:
        raise unknown("notebook", name, bundled)
    return Notebook.read(bundled[name])
