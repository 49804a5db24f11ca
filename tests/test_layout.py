"""Imports go down the layers, and never in a circle."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

from circutils.io.files import PACKAGE

LAYERS = [["io"], ["models"], ["engine"], ["results"], ["methods"], ["datasets"], ["running", "workshop"]]
PATHS = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if not path.stem.startswith("__")
}


def imports(path):
    """The package's modules that a file imports, lazily or inside a function too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return {name for name in PATHS if f"circutils.{name}" in found}


def level(module):
    folder, dot, _ = module.partition(".")
    return next(at for at, folders in enumerate(LAYERS) if folder in folders) if dot else -1


def test_no_module_imports_from_a_layer_above_it():
    links = [(name, other) for name, path in PATHS.items() for other in imports(path)]
    assert len(links) > 100
    assert [(name, other) for name, other in links if level(other) > level(name)] == []


def test_imports_form_no_circle():
    order = TopologicalSorter({name: imports(path) for name, path in PATHS.items()}).static_order()
    assert set(order) == set(PATHS)


def test_files_and_tables_need_no_torch():
    modules = ", ".join(f"circutils.{name}" for name in PATHS if level(name) <= 0)
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True
    )
