"""Make the students' copies of the lessons from the solved ones: `python -m circutils.workshop.copies`.

A cell tagged `exercise` starts with a function that has a docstring. Its copy keeps everything but that function's body.
"""

import ast
from copy import deepcopy
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from circutils.errors import InputError
from circutils.io.files import home, write_whole

BLANK = '    raise NotImplementedError("Replace this line with your answer.")'


def without_solution(source: str) -> str:
    function = next(iter(ast.parse(source).body), None)
    if not isinstance(function, ast.FunctionDef) or not ast.get_docstring(function):
        raise InputError(
            f"An exercise must start with a function that has a docstring, unlike {source!r:.60}."
        )
    lines = source.split("\n")
    return "\n".join([*lines[: function.body[0].end_lineno], BLANK, *lines[function.end_lineno :]])


def student_copy(solved: NotebookNode) -> NotebookNode:
    """The lesson without its solutions or outputs."""
    copy = deepcopy(solved)
    for cell in copy.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
        if "exercise" in cell.metadata.get("tags", []):
            cell.source = without_solution(cell.source)
    return copy


def write_copies(folder: Path) -> list[Path]:
    """Write `NAME.ipynb` in `folder` for each `solved/NAME_solved.ipynb`, in place of any that is there."""
    written = []
    for path in sorted(folder.glob("solved/*_solved.ipynb")):
        written.append(folder / path.name.replace("_solved.ipynb", ".ipynb"))
        write_whole(written[-1], f"{nbformat.writes(student_copy(nbformat.read(path, 4)))}\n".encode())
    return written


if __name__ == "__main__":
    print(*write_copies(home() / "notebooks" / "workshop"), sep="\n")
