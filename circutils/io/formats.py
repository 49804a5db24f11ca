"""What the stored formats share: a version, and for tensors a JSON header in a safetensors file."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from circutils.errors import InputError


def check_format(path: str | PathLike[str], found: int, newest: int) -> None:
    if found > newest:
        raise InputError(f"{str(path)!r} was written by a newer circutils: upgrade to read it.")


def read_tensors(
    path: str | PathLike[str], framework: str, key: str, newest: int, expected: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header under `key`, less its `format`, and the tensors. `expected` says what the file should be."""
    if not Path(path).expanduser().is_file():
        raise InputError(f"There is no file {str(Path(path).expanduser().absolute())!r}: check the path.")
    try:
        with safe_open(Path(path).expanduser(), framework) as file:
            header = json.loads((file.metadata() or {})[key])
            check_format(path, header.pop("format"), newest)
            return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError, SafetensorError, KeyError:
        raise InputError(f"{str(path)!r} is not {expected}.") from None
