"""`run.json`: what a run was, and whether a run on disk is still current."""

import hashlib
import json
import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from circutils import __version__
from circutils.io.files import write_whole
from circutils.io.formats import check_format
from circutils.running.parameters import slug

FORMAT = 1
_LIBRARIES = ("torch", "transformers", "numpy", "pandas", "scipy", "papermill")


def models_in(parameters: Mapping[str, Any]) -> dict[str, str]:
    """The parameters that name a model: `model`, and any ending in `_model`."""
    return {
        k: v
        for k, v in parameters.items()
        if (k == "model" or k.endswith("_model")) and v and isinstance(v, str)
    }


def checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in _LIBRARIES}
    return {"circutils": __version__, "python": platform.python_version()} | libraries


def run_name(shown: Mapping[str, Any], parameters: Mapping[str, Any]) -> str:
    """A folder name made of the `shown` values, and different for different `parameters`."""
    words = [slug(v) if isinstance(v, str) else slug(f"{k} {v}") for k, v in shown.items()]
    return "_".join([*filter(None, words)])[:80] + "_" * any(words) + checksum(parameters)[:6]


def write_record(
    folder: Path,
    notebook: str,
    parameters: Mapping[str, Any],
    revisions: Mapping[str, str],
    seconds: float,
    **more: Any,
) -> None:
    record = {
        "format": FORMAT,
        "notebook": notebook,
        "parameters": {name: value for name, value in parameters.items() if name != "out"},
        "model_revisions": dict(revisions),
        "versions": versions(),
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(seconds, 1),
        **more,
    }
    text = json.dumps(record, indent=2, ensure_ascii=False, default=str) + "\n"
    write_whole(folder / "run.json", text.encode())


def read_record(folder: Path) -> dict[str, Any] | None:
    """A folder's `run.json`, or None if it has no whole one."""
    try:
        record = json.loads((folder / "run.json").read_bytes())
    except OSError, ValueError:
        return None
    if not isinstance(record, dict):
        return None
    check_format(folder, record.get("format", FORMAT), FORMAT)
    return record
