"""Run what is not current, and publish each result whole or not at all."""

import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from circutils import checkpoints, parameters, provenance
from circutils.errors import InputError
from circutils.files import digest, home
from circutils.running.grids import Run


@dataclass(frozen=True)
class Outcome:
    run: Run
    status: str  # "current", "done", "failed", "kept", or in a dry run "to run"
    detail: str = ""


class Runner:
    """Runs of one grid, under `out/runs/GRID` (notebooks, logs) and `out/figures/GRID` (results)."""

    def __init__(self, out: Path, grid: str, *, force: bool = False, dry_run: bool = False) -> None:
        self.logs, self.figures = out / "runs" / grid, out / "figures" / grid
        self.force, self.dry_run = force, dry_run
        self._revision = cache(checkpoints.revision)

    def run_all(self, runs: list[Run]) -> Iterator[Outcome]:
        """Each notebook's runs, and then its summary."""
        for notebook in dict.fromkeys(run.notebook for run in runs):
            outcomes = []
            for run in (run for run in runs if run.notebook == notebook):
                outcomes.append(self._run(run))
                yield outcomes[-1]
            good = [self.figures / str(o.run) for o in outcomes if o.status != "failed"]
            if not good or not (summary := notebook.summary()):
                continue
            folders = {"runs": [Path(os.path.relpath(folder)).as_posix() for folder in good]}
            name = provenance.run_name(
                {"": "all"}, {"runs": sorted(outcome.run.name for outcome in outcomes)}
            )
            run = Run(summary, name, parameters.resolve(summary.parameters_cell, folders))
            if any(outcome.status == "to run" for outcome in outcomes):
                yield Outcome(run, "to run")
            elif len(good) < len(outcomes) and provenance.read_record(self.figures / str(run)):
                yield Outcome(run, "kept", "the earlier summary stands until every run succeeds")
            else:
                yield self._run(run, combines=good)

    def _run(self, run: Run, combines: list[Path] | None = None) -> Outcome:
        results, logs = self.figures / str(run), self.logs / str(run)
        try:
            revisions = {
                key: self._revision(name) for key, name in provenance.models_in(run.parameters).items()
            }
            fingerprint = _fingerprint(run, revisions, combines)
            if self._is_current(results, fingerprint):
                return Outcome(run, "current")
            if self.dry_run:
                return Outcome(run, "to run")
            logs.mkdir(parents=True, exist_ok=True)
            with FileLock(logs / ".lock"):  # a second runner waits here, then finds the run done
                _recover(results)
                if self._is_current(results, fingerprint):
                    return Outcome(run, "current")
                return _attempt(run, results, logs, revisions, fingerprint)
        except (InputError, OSError) as error:
            return Outcome(run, "to run" if self.dry_run else "failed", str(error))

    def _is_current(self, results: Path, fingerprint: str) -> bool:
        record = provenance.read_record(results) or {}
        same = not self.force and record.get("fingerprint") == fingerprint
        return same and all((results / name).is_file() for name in record["files"])


def _fingerprint(run: Run, revisions: dict[str, str], combines: list[Path] | None) -> str:
    """Changes with the notebook's text, its parameters, the data that they name, the package and the models."""
    values: list[Any] = [x for v in run.parameters.values() for x in (v if isinstance(v, list) else [v])]
    data = {
        value: digest(Path(value).expanduser())
        for value in values
        if isinstance(value, str) and os.path.isfile(os.path.expanduser(value))
    }
    text, starters = "\n".join([*run.notebook.sources, *map(str, values)]), home() / "data"
    for path in starters.rglob("*.*"):
        if path.is_file() and (name := path.relative_to(starters).as_posix()) in text:
            data[name] = digest(path)
    # A summary depends on what its runs hold, not on where they lie.
    settings = (
        [[digest(path) for path in sorted(f.glob("*.csv"))] for f in combines] if combines else run.parameters
    )
    return provenance.checksum([run.notebook.sources, settings, data, provenance.package_digest(), revisions])


def _attempt(run: Run, results: Path, logs: Path, revisions: dict[str, str], fingerprint: str) -> Outcome:
    from circutils.running.kernel import execute  # a rerun with nothing to do never loads papermill

    staging, executed, log = _beside(results, "new"), logs / "unfinished.ipynb", logs / "unfinished.log"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    log.unlink(missing_ok=True)
    given = run.parameters | ({"out": str(staging)} if "out" in run.parameters else {})
    started = time.monotonic()
    try:
        if error := execute(run.notebook.path, executed, log, given):
            return Outcome(run, "failed", f"{error} (log: {log})")
        seconds, figures = (
            time.monotonic() - started,
            (provenance.read_record(staging) or {}).get("figures", {}),
        )
        files = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
        more = {"figures": figures, "files": files, "fingerprint": fingerprint}
        provenance.write_record(staging, run.notebook.name, run.parameters, revisions, seconds, **more)
        if results.exists():
            results.rename(_beside(results, "old"))
        staging.rename(results)
    finally:
        _recover(results)
        shutil.rmtree(staging, ignore_errors=True)
    executed.replace(logs / run.notebook.path.name)
    log.replace(logs / "run.log")
    return Outcome(run, "done", f"{seconds:.0f} s")


def _recover(results: Path) -> None:
    """Finish a swap of old results for new, or undo one that was cut off half-way."""
    old = _beside(results, "old")
    if old.exists() and not results.exists():
        old.rename(results)
    shutil.rmtree(old, ignore_errors=True)


def _beside(results: Path, suffix: str) -> Path:
    return results.with_name(f".{results.name}.{suffix}")
