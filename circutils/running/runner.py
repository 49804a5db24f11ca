"""Run what is not current, and publish each result whole or not at all."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock

from circutils.errors import InputError
from circutils.models import checkpoints
from circutils.running import parameters, provenance, publishing, sources
from circutils.running.grids import Notebook, Run
from circutils.running.jobs import Ending, Job
lazy from circutils.running.cluster import Cluster
lazy from circutils.running.kernel import execute

# Fills a folder with results, and writes the executed notebook and the log.
Execution = Callable[[Path, Path, Path], Ending]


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
        self._revisions: dict[str, str] = {}
        self.unavailable: dict[str, str] = {}  # the models that were not found, and why

    def run_all(
        self, runs: list[Run], cluster: Cluster | None = None, *, summaries: bool = True
    ) -> Iterator[Outcome]:
        """Each notebook's runs, here or on the cluster, and then its summary, here."""
        groups: dict[Notebook, list[Run]] = {}
        for run in runs:
            groups.setdefault(run.notebook, []).append(run)
        ended: dict[Notebook, dict[str, Outcome]] = {notebook: {} for notebook in groups}
        for outcome in self._run([run for group in groups.values() for run in group], cluster):
            yield outcome
            notebook = outcome.run.notebook
            ended[notebook][outcome.run.name] = outcome
            if summaries and len(ended[notebook]) == len(groups[notebook]):
                yield from self._summarise(notebook, [ended[notebook][run.name] for run in groups[notebook]])

    def _summarise(self, notebook: Notebook, outcomes: list[Outcome]) -> Iterator[Outcome]:
        good = [self.figures / str(outcome.run) for outcome in outcomes if outcome.status != "failed"]
        if not good or not (summary := notebook.summary()):
            return
        name = provenance.run_name({"": "all"}, {"runs": sorted(outcome.run.name for outcome in outcomes)})
        folders = {"runs": [_from_here(folder) for folder in good]}
        run = Run(summary, name, parameters.resolve(summary.parameters_cell, folders))
        if any(outcome.status == "to run" for outcome in outcomes):
            yield Outcome(run, "to run")
        elif len(good) < len(outcomes) and provenance.read_record(self.figures / str(run)):
            yield Outcome(run, "kept", "the earlier summary stands until every run succeeds")
        else:
            yield from self._run([run], None, combines=good)

    def _run(
        self, runs: list[Run], cluster: Cluster | None, combines: list[Path] | None = None
    ) -> Iterator[Outcome]:
        for run in runs:
            try:
                if (revisions := self._revisions_of(run)) is None:
                    yield Outcome(run, "to run")
                elif self._is_current(job := Job.of(run, revisions, combines)):
                    yield Outcome(run, "current")
                elif self.dry_run:
                    yield Outcome(run, "to run")
                elif cluster:
                    cluster.submit(job)
                else:
                    yield self._finish(job, partial(_execute_here, run))
            except (InputError, OSError) as error:
                yield Outcome(run, "to run" if self.dry_run else "failed", str(error))
            if cluster:
                yield from (self._finish(*ended) for ended in cluster.collect(everything=run is runs[-1]))

    def _revisions_of(self, run: Run) -> dict[str, str] | None:
        """Each model is looked up once, even if that fails, since failing can be slow. None if a dry run lacks one."""
        models = provenance.models_in(run.parameters)
        for model in set(models.values()) - self._revisions.keys() - self.unavailable.keys():
            try:
                self._revisions[model] = checkpoints.revision(model, offline=self.dry_run)
            except (InputError, OSError) as error:
                self.unavailable[model] = str(error)
        problems = [self.unavailable[model] for model in models.values() if model in self.unavailable]
        if problems and not self.dry_run:
            raise InputError(problems[0])
        return None if problems else {key: self._revisions[model] for key, model in models.items()}

    def _is_current(self, job: Job) -> bool:
        results = self.figures / str(job.run)
        record = provenance.read_record(results) or {}
        if self.force or record.get("fingerprint") != job.fingerprint:
            return False
        same_code = record["code"] == sources.digests_now(record["code"], job.run.notebook.path)
        return same_code and all((results / name).is_file() for name in record["files"])

    def _finish(self, job: Job, execution: Execution) -> Outcome:
        results, logs = self.figures / str(job.run), self.logs / str(job.run)
        try:
            logs.mkdir(parents=True, exist_ok=True)
            with FileLock(logs / ".lock"):  # a second runner waits here, then finds the run done
                publishing.recover(results)
                return (
                    Outcome(job.run, "current")
                    if self._is_current(job)
                    else _publish(job, execution, results, logs)
                )
        except (InputError, OSError) as error:
            return Outcome(job.run, "failed", str(error))


def _execute_here(run: Run, results: Path, executed: Path, log: Path) -> Ending:
    out = {"out": str(results)} if "out" in run.parameters else {}
    return execute(run.notebook.path, executed, log, run.parameters | out)


def _publish(job: Job, execution: Execution, results: Path, logs: Path) -> Outcome:
    run, executed, log = job.run, logs / "unfinished.ipynb", logs / "unfinished.log"
    log.unlink(missing_ok=True)
    with publishing.staging(results) as staged:
        ending = execution(staged, executed, log)
        if ending.error:
            return Outcome(run, "failed", f"{ending.error} (log: {log})")
        provenance.write_record(
            staged,
            run.notebook.name,
            run.parameters,
            job.revisions,
            ending.seconds,
            versions=ending.versions,
            figures=(provenance.read_record(staged) or {}).get("figures", {}),
            files=publishing.files_in(staged),
            inputs=job.inputs,
            code=ending.code,
            fingerprint=job.fingerprint,
        )
        publishing.swap(staged, results, spare=logs / "unpublished")
    executed.replace(logs / run.notebook.path.name)
    log.replace(logs / "run.log")
    return Outcome(run, "done", f"{ending.seconds:.0f} s")


def _from_here(folder: Path) -> str:
    try:
        return Path(os.path.relpath(folder)).as_posix()
    except ValueError:  # on another Windows drive
        return folder.as_posix()
