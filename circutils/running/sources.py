"""The code that a run depends on: the modules that it loaded, less their comments and docstrings.

A module is named `circutils:PATH` if it is ours, and otherwise by its path from the notebook's folder.
"""

import ast
import hashlib
import json
import os
import site
import sys
import sysconfig
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from circutils.io.files import PACKAGE

# The environment variables that tell a kernel where to list its modules, and where its notebook lies.
LISTING = "CIRCUTILS_LOADED"
BESIDE = "CIRCUTILS_NOTEBOOK_FOLDER"
_OURS = "circutils:"


@lru_cache(maxsize=1024)
def code_digest(source: str | bytes) -> str:
    """The same for code that differs only in comments, docstrings and layout."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a cell with a magic, or a file that is being edited
        return hashlib.sha256(repr(source).encode()).hexdigest()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()


def package_digest() -> str:
    """Of all of circutils' code, wherever it is installed."""
    paths = sorted(path for path in PACKAGE.rglob("*.py") if "bundled" not in path.relative_to(PACKAGE).parts)
    digests = {_name(path, PACKAGE): code_digest(path.read_bytes()) for path in paths}
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def loaded() -> list[Path]:
    """The files of this process's modules that are ours or the user's, and not an installed library's."""
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    installed = tuple(os.path.join(folder, "") for folder in libraries)
    ours = os.path.join(PACKAGE, "")
    # Asking a module for an attribute that it lacks can make it import others.
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    scripts = [file for file in files if isinstance(file, str) and file.endswith(".py")]
    own = [Path(file) for file in scripts if file.startswith(ours) or not file.startswith(installed)]
    return sorted(path.absolute() for path in own if path.is_file() and path != Path(__file__))


def load_ipython_extension(shell: Any) -> None:
    """In the runner's kernel: after each cell, list the modules with their code as it was when they loaded."""
    listing, digests = Path(os.environ.pop(LISTING)), dict[str, str]()
    sys.path.append(os.environ.pop(BESIDE))

    def note(_: Any) -> None:
        cell_started = listing.stat().st_mtime
        for path in loaded():
            if str(path) in digests:
                continue
            # A file saved during this cell may not be what was imported. Clocks of file servers can run ahead.
            just_saved = cell_started < path.stat().st_mtime <= time.time()
            digests[str(path)] = "edited while running" if just_saved else code_digest(path.read_bytes())
        listing.write_text(json.dumps(digests), encoding="utf-8")

    shell.events.register("post_run_cell", note)


def read_listing(listing: Path, notebook: Path) -> dict[str, str]:
    """The digest of each module that a kernel listed, by name."""
    digests = json.loads(listing.read_bytes() or b"{}")
    return {_name(Path(path), notebook.resolve().parent): digest for path, digest in sorted(digests.items())}


def digests_now(names: Iterable[str], notebook: Path) -> dict[str, str]:
    """The digests of those of these modules that still exist."""
    folder = notebook.resolve().parent
    paths = {name: PACKAGE / name.removeprefix(_OURS) if is_ours(name) else folder / name for name in names}
    return {name: code_digest(path.read_bytes()) for name, path in paths.items() if path.is_file()}


def is_ours(name: str) -> bool:
    return name.startswith(_OURS)


def _name(path: Path, folder: Path) -> str:
    if path.is_relative_to(PACKAGE):
        return _OURS + path.relative_to(PACKAGE).as_posix()
    if path.anchor != folder.anchor:  # on another Windows drive
        return path.as_posix()
    return path.resolve().relative_to(folder, walk_up=True).as_posix()
