"""A run together with all that its results depend on."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from circutils.io.files import digest, home, source_files
from circutils.running import provenance
from circutils.running.grids import Run


@dataclass(frozen=True)
class Job:
    run: Run
    revisions: dict[str, str]  # of its models, by parameter
    fingerprint: str

    @classmethod
    def of(cls, run: Run, revisions: dict[str, str], combines: list[Path] | None = None) -> Job:
        """The fingerprint follows the notebook's text, its parameters, the data they name, the package and the models."""
        data = {name: digest(path) for name, path in (named_files(run) | named_starters(run)).items()}
        settings: Any = run.parameters
        if combines:  # a summary depends on what its runs hold, not on where they lie
            settings = [[digest(path) for path in sorted(folder.glob("*.csv"))] for folder in combines]
        parts = [run.notebook.sources, settings, data, provenance.package_digest(), revisions]
        return cls(run, revisions, provenance.checksum(parts))


class Ending(NamedTuple):
    """How the execution of a notebook went, here or on a worker."""

    error: str | None
    seconds: float
    versions: dict[str, str]


def texts(run: Run) -> list[str]:
    """The parameters that are text, in lists too."""
    values = (x for v in run.parameters.values() for x in (v if isinstance(v, list) else [v]))
    return [value for value in values if isinstance(value, str)]


def named_files(run: Run) -> dict[str, Path]:
    paths = {text: os.path.expanduser(text) for text in texts(run)}
    return {text: Path(path) for text, path in paths.items() if os.path.isfile(path)}


def named_starters(run: Run) -> dict[str, Path]:
    folder, text = home() / "data", "\n".join([*run.notebook.sources, *texts(run)])
    files = {path.relative_to(folder).as_posix(): path for path in source_files(folder) if path.suffix}
    return {name: path for name, path in files.items() if name in text}
