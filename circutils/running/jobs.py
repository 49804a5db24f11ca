"""A run together with all that its results depend on."""

import os
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from circutils.errors import InputError
from circutils.io.files import digest, home, source_files
from circutils.running import provenance
from circutils.running.grids import Run
from circutils.running.sources import code_digest

MAX_FILES = 100_000  # in a folder that a parameter names


@dataclass(frozen=True)
class Job:
    run: Run
    revisions: dict[str, str]  # of its models, by parameter
    inputs: dict[str, str]  # the digest of each data file
    fingerprint: str  # of all but the modules, which are known only once it has run

    @classmethod
    def of(cls, run: Run, revisions: dict[str, str], combines: list[Path] | None = None) -> Job:
        if combines:  # a summary depends on what its runs hold, not on where they lie
            settings: Any = None
            files = {
                f"{folder.name}/{path.name}": path for folder in combines for path in folder.glob("*.csv")
            }
        else:
            settings = run.parameters
            files = named_files(run) | _in_named_folders(run)
        inputs = {name: digest(path) for name, path in sorted((files | named_starters(run)).items())}
        cells = [code_digest(source) for source in run.notebook.sources]
        return cls(run, revisions, inputs, provenance.checksum([cells, settings, inputs, revisions]))


class Ending(NamedTuple):
    """How the execution of a notebook went, here or on a worker."""

    error: str | None
    seconds: float
    versions: dict[str, str]
    code: dict[str, str]  # the digest of each module that it loaded


def texts(run: Run) -> list[str]:
    """The parameters that are text, in lists too."""
    values = (x for v in run.parameters.values() for x in (v if isinstance(v, list) else [v]))
    return [value for value in values if isinstance(value, str)]


def named_files(run: Run) -> dict[str, Path]:
    paths = {text: os.path.expanduser(text) for text in texts(run)}
    return {text: Path(path) for text, path in paths.items() if os.path.isfile(path)}


def _in_named_folders(run: Run) -> dict[str, Path]:
    """A model's folder is left to its revision. A parameter of "/" is a separator."""
    files: dict[str, Path] = {}
    for text in set(texts(run)) - set(provenance.models_in(run.parameters).values()):
        folder = Path(os.path.expanduser(text))
        if not text.strip("/\\") or not os.path.isdir(folder):
            continue
        found = list(islice(source_files(folder), MAX_FILES + 1))
        if len(found) > MAX_FILES:
            raise InputError(
                f"The folder {text!r} has over {MAX_FILES:,} files: name one that holds only the run's data."
            )
        files |= {Path(text, path.relative_to(folder)).as_posix(): path for path in found}
    return files


def named_starters(run: Run) -> dict[str, Path]:
    folder, text = home() / "data", "\n".join([*run.notebook.sources, *texts(run)])
    files = {path.relative_to(folder).as_posix(): path for path in source_files(folder) if path.suffix}
    return {name: path for name, path in files.items() if name in text}
