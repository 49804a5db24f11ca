"""Read a grid file, however it was saved.

YAML would turn `007` into 7 and `no` into false, so unquoted values stay text until their parameter's type is known.
"""

import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from circutils.errors import InputError
from circutils.io.text import decode


class _Unquoted(str):
    """A value that YAML would not have read as text."""


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for at, (key, _) in enumerate(node.value):
            if key.value in names[:at]:  # YAML would keep the last without a word
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


for _kind in ("bool", "float", "int", "null", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: _Unquoted(node.value))


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        """Headings in any case, and headings with nothing under them."""
        if not isinstance(given, dict):
            raise ValueError("expected `name: value` lines")
        tidied = {str(key).lower(): value for key, value in given.items()}
        if len(tidied) < len(given):
            raise ValueError("a heading is given twice")
        return {key: value for key, value in tidied.items() if value not in ("", "null", "~")}


class Entry(_Section):
    notebook: str
    parameters: dict[str, Any] = {}
    vary: dict[str, list[Any]] = {}


class _Grid(_Section):
    runs: list[Entry] = Field(min_length=1)


def read_grid(path: Path) -> list[Entry]:
    text = _text(path)
    try:
        return _Grid.model_validate(yaml.load(text, _Loader)).runs
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "this is not text")
        tabs = re.search(r"^ *\t", text, re.MULTILINE)
        advice = "Indent with spaces, not tabs." if tabs else "Put text with {, : or \\ in single quotes."
        where = f", line {mark.line + 1}" if mark else ""
        raise InputError(
            f"{path.name}{where} is not valid YAML: {problem}. {advice * ('twice' not in problem)}"
        ) from None
    except ValidationError as error:
        last = error.errors()[-1]
        problem = last["msg"].lower().removeprefix("value error, ")
        raise InputError(
            f"{path.name}, at {'.'.join(map(str, last['loc'])) or 'the top'}: {problem}. A grid has a "
            "list `runs`, whose entries have a `notebook`, and may have `parameters` and lists under `vary`."
        ) from None


def _text(path: Path) -> str:
    try:
        text = decode(path.read_bytes(), path.name)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    # Text pasted from a web page can be indented with no-break spaces.
    return re.sub(r"^[- \xa0]+", lambda indent: indent[0].replace("\xa0", " "), text, flags=re.MULTILINE)


def settle(value: Any, default: Any) -> Any:
    """A value of the file as text, where `default` gives it a type to be converted to, or else as YAML reads it."""
    example = default[0] if isinstance(default, list) and default else default
    if isinstance(value, list):
        return [settle(item, example) for item in value]
    if isinstance(value, dict):
        return {settle(key, None): settle(item, None) for key, item in value.items()}
    if not isinstance(value, _Unquoted):
        return value
    if isinstance(example, str | int | float):
        return str(value)
    try:
        typed = yaml.safe_load(str(value))
    except ValueError, yaml.YAMLError:
        return str(value)
    return typed if isinstance(typed, int | float | None) else str(value)  # a date stays text
