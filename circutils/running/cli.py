"""`circutils run`, `circutils fetch` and `circutils init`.

Imports are lazy, so that --help answers at once.
"""

import io
import os
import re
import sys
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from circutils.errors import InputError
from circutils.io.files import BUNDLED, source_files, write_whole
lazy from circutils.running.cluster import Cluster
lazy from circutils.running.gallery import write_gallery
lazy from circutils.running.grids import Run, expand, find_grid
lazy from circutils.running.provenance import models_in
lazy from circutils.running.runner import Runner

app = typer.Typer(
    help="Run circuit studies across models and languages.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Grid = Annotated[str, typer.Argument(help="A YAML file, or the name of a bundled grid.")]
Only = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Just this notebook.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a parameter.")
]
_RESUME = "Finished runs are kept: the same command goes on from here."


@app.callback()
def _print_anything() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, redirected output is not UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")


@app.command()
def run(
    grid: Grid = "quick",
    only: Only = None,
    settings: Settings = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where runs/ and figures/ go.")] = Path(),
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Send the runs to a Dask cluster that you trust.")
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do share I of N, from 1, and write no summaries.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Redo runs that are current.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the grid, offline, and list its runs and models.")
    ] = False,
) -> None:
    """Run a grid's notebooks, skipping runs that are current, and write its gallery."""
    name, runs = _expand(grid, only, settings)
    whole = shard is None
    runs = runs if shard is None else runs[_share(shard)]
    if scheduler is not None and not scheduler.strip():
        _stop("--scheduler has no address: give one such as tcp://HOST:8786.")
    runner, counts = Runner(out.expanduser(), name, force=force, dry_run=dry_run), Counter[str]()
    with ExitStack() as stack:
        try:
            total = len(runs) + sum(whole and bool(n.summary()) for n in {run.notebook for run in runs})
            cluster = stack.enter_context(closing(Cluster(scheduler))) if scheduler and not dry_run else None
        except InputError as error:
            _stop(str(error))
        typer.echo(f"Grid {name}: {total} runs. A model that is not in the cache is downloaded on first use.")
        if whole and not dry_run:
            stack.callback(_gallery, runner.figures)
        try:
            if cluster:
                typer.echo(f"The cluster has {cluster.slots()} slots; workers may join at any time.")
            for outcome in runner.run_all(runs, cluster, summaries=whole):
                counts[outcome.status] += 1
                detail = f": {outcome.detail}" if outcome.detail else ""
                typer.echo(f"[{counts.total()}/{total}] {outcome.status:<7} {outcome.run}{detail}")
        except KeyboardInterrupt:
            _stop(f"Interrupted. {_RESUME}", 130)
        except (InputError, OSError) as error:
            _stop(f"{error} {_RESUME}", 1)
    for model, uses in _models(runs).items() if dry_run else ():
        remark = f": {runner.unavailable[model]}" if model in runner.unavailable else ""
        typer.echo(f"Model {model} ({uses} run{'s' * (uses > 1)}){remark}")
    typer.echo(", ".join(f"{count} {status}" for status, count in counts.items()) or "Nothing to do.")
    if not whole:
        typer.echo("Once every shard is done, run again without --shard for the summaries and the gallery.")
    raise typer.Exit(1 if counts["failed"] else 0)


@app.command()
def fetch(
    grid: Grid = "quick",
    only: Only = None,
    settings: Settings = None,
    data: Annotated[bool, typer.Option(help="Get the public data sets too.")] = True,
) -> None:
    """Download a grid's models and the public data, and check the installation, so that it runs offline."""
    models, failures = list(_models(_expand(grid, only, settings)[1])), 0
    try:
        from circutils.running import fetching
    except (ImportError, OSError) as error:
        _stop(f"failed installation: {error}", 1)
    for name, ready, remark in fetching.fetch(models, data):
        failures += not ready
        typer.echo(f"{'ready' if ready else 'failed':<6} {name}: {remark}")
    if failures:
        _stop(f"{failures} failed. What is ready is kept: the same command gets the rest.", 1)
    typer.echo("All is ready. Without a network, set HF_HUB_OFFLINE=1 so that nothing waits for one.")


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put the copy.")]) -> None:
    """Copy the notebooks, grids and starter data to DIR. Files that are already there are left alone."""
    counts = Counter[str]()
    for source in [*source_files(BUNDLED / "notebooks"), *source_files(BUNDLED / "data")]:
        target = folder.expanduser() / source.relative_to(BUNDLED)
        exists = os.path.lexists(target)
        counts["kept" if exists else "copied"] += 1
        try:
            if not exists:
                target.parent.mkdir(parents=True, exist_ok=True)
                write_whole(target, source.read_bytes())  # half a file would be kept for ever
        except OSError as error:
            _stop(f"Cannot write to {folder} ({error.strerror}): choose another folder.")
    typer.echo(f"{counts['copied']} files copied to {folder}, {counts['kept']} already there.")
    typer.echo("Next, in that folder: jupyter lab notebooks/start_here.ipynb")


def _expand(grid: str, only: list[str] | None, settings: list[str] | None) -> tuple[str, list[Run]]:
    for setting in settings or []:
        if "=" not in setting:
            _stop(f"--set {setting} has no value: write it as KEY=VALUE.")
    try:
        path = find_grid(grid)
        return path.stem, expand(path, only or [], dict(setting.split("=", 1) for setting in settings or []))
    except InputError as error:
        _stop(str(error))


def _share(shard: str) -> slice:
    """Every Nth run, so that each shard gets some of every study."""
    found = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        _stop(f"--shard cannot be {shard!r}: give I/N with I from 1 to N, such as 1/8.")
    return slice(int(found[1]) - 1, None, int(found[2]))


def _models(runs: list[Run]) -> Counter[str]:
    return Counter(model for run in runs for model in dict.fromkeys(models_in(run.parameters).values()))


def _gallery(folder: Path) -> None:
    try:
        if any(folder.glob("*/[!.]*/run.json")):
            typer.echo(f"Gallery: {write_gallery(folder)}")
    except (InputError, OSError) as error:
        _stop(f"The gallery could not be written ({error}). {_RESUME}", 1)


def _stop(message: str, code: int = 2) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(code)
