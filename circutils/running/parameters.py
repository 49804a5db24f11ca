"""Check the parameters given to a notebook against the defaults in its parameters cell.

A parameter has the type of its default. A comment that ends in `one of: a, b` limits its values.
"""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from circutils.errors import InputError, unknown
from circutils.io.files import short_name

FIRST_LINE = "# Defaults"  # how a running notebook recognises its parameters cell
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
        if options := re.search(rf"^{name}\b.*#.*one of: (.*)$", cell, re.MULTILINE):
            values[name] = _choose(name, values[name], options[1].strip().split(", "))
    return values


def _choose(name: str, value: Any, choices: list[str]) -> Any:
    """The choice that `value` stands for, whatever its case and punctuation; for a list, those of its items."""
    if isinstance(value, list):
        return [_choose(name, item, choices) for item in value]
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
