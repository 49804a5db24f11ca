"""Check the parameters given to a notebook against the defaults in its parameters cell.

A parameter has the type of its default. The end of its comment can limit its values: `one of: a, b`,
`a file, or one of: a, b`, `an existing file` or `at least 1`.
"""

import ast
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from circutils.errors import InputError, unknown
from circutils.io.files import short_name

FIRST_LINE = "# Defaults"  # how a running notebook recognises its parameters cell
_DEVICE = r"(auto|cpu|cuda|mps|xpu|npu|hpu|xla|mtia)?(:\d+)?"
_NUMBERS_AS_TEXT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


def assignments(source: str) -> dict[str, Any]:
    """The names that a cell assigns, with their values; None for one that is not a literal."""
    found: dict[str, Any] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name):
                found[target.id] = None
                with suppress(ValueError):
                    found[target.id] = ast.literal_eval(node.value)
    return found


def resolve(cell: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every parameter of the cell, with `given` values converted to their types."""
    values = assignments(cell)
    for name, value in given.items():
        if name not in values:
            raise unknown("parameter", name, values)
        values[name] = _convert(name, value, values[name])
        values[name] = _checked(name, values[name], _comment(cell, name))
    return values


def _comment(cell: str, name: str) -> str:
    found = re.search(rf"^{name}\b(?: = \(\n)?.*?#(.*)$", cell, re.MULTILINE)
    return found[1].strip() if found else ""


def _checked(name: str, value: Any, comment: str) -> Any:
    """The value as the notebook should get it, unless its comment rules it out."""
    if isinstance(value, list):
        return [_checked(name, item, comment) for item in value]
    if name == "device" and isinstance(value, str) and not re.fullmatch(_DEVICE, value):
        raise unknown("device", value, ("auto", "cpu", "cuda", "cuda:1", "mps"))
    if (
        (least := re.search(r"at least (\d+)$", comment))
        and isinstance(value, int | float)
        and value < int(least[1])
    ):
        raise InputError(f"The parameter {name} cannot be {value}: give {least[1]} or more.")
    if "a file, or one of: " in comment or comment.endswith("an existing file"):
        path = Path(os.path.expanduser(str(value)))
        if os.path.isfile(path):
            return value
        if re.fullmatch(r"\.[a-z]+", path.suffix.lower()):
            raise InputError(
                f"There is no file {str(path.absolute())!r}, which {name} names: check the path."
            )
    if options := re.search(r"one of: (.*)$", comment):
        return _choose(name, value, options[1].split(", "))
    return value


def _choose(name: str, value: Any, choices: list[str]) -> Any:
    """The choice that `value` stands for, whatever its case and punctuation."""
    if str(value) in choices:
        return value
    alike = [choice for choice in choices if slug(choice) == slug(value) != ""]
    if len(alike) != 1 or not isinstance(value, str):
        raise unknown(name, value, choices)
    return alike[0]


def _convert(name: str, value: Any, default: Any) -> Any:
    if default is None:
        return value
    kind: Any = type(default)
    try:
        if kind is list:
            value = (
                yaml.load(f"[{value.strip().strip('[]')}]", yaml.BaseLoader)
                if isinstance(value, str)
                else value
            )
            value = value if isinstance(value, list | tuple) else [value]
            item: Any = float if float in map(type, default) else type(default[0]) if default else Any
            kind = list[item]
        return TypeAdapter(kind, config=_NUMBERS_AS_TEXT).validate_python(value)
    except ValidationError, yaml.YAMLError:
        advice = (
            " (in a grid, put it under `vary` for one run each)"
            if isinstance(value, list) and kind is type(default)
            else ""
        )
        raise InputError(
            f"The parameter {name} cannot be {value!r}: give a value like {default!r}{advice}."
        ) from None


def slug(value: object) -> str:
    """A value as part of a folder name, on any system."""
    text = short_name(value).lower().replace("#", "sharp")
    return re.sub(r"[^a-z0-9]+", "-", text).strip("-")[:40]
