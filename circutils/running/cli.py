"""`circutils run` and `circutils init`."""

import shutil
from collections import Counter
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from circutils.errors import InputError
from circutils.files import BUNDLED

app = typer.Typer(
    help="Run circuit studies across models and languages.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def run(
    grid: Annotated[str, typer.Argument(help="A YAML file, or the name of a bundled grid.")] = "quick",
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run just this notebook.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a parameter.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where runs/ and figures/ go.")] = Path(),
    force: Annotated[bool, typer.Option("--force", help="Redo runs that are current.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the grid and list its runs.")] = False,
) -> None:
    """Run a grid's notebooks, skipping runs that are current, and write its gallery."""
    # Imported here so that --help answers at once.
    from circutils.running.gallery import write_gallery
    from circutils.running.grids import expand, find_grid
    from circutils.running.runner import Runner

    for setting in settings or []:
        if "=" not in setting:
            _stop(f"--set {setting} has no value: write it as KEY=VALUE.")
    try:
        path = find_grid(grid)
        runs = expand(path, only or [], dict(setting.split("=", 1) for setting in settings or []))
    except InputError as error:
        _stop(str(error))
    runner, counts = Runner(out, path.stem, force=force, dry_run=dry_run), Counter[str]()
    total = len(runs) + sum(notebook.summary() is not None for notebook in {run.notebook for run in runs})
    typer.echo(
        f"Grid {path.stem}: {total} runs. A model that is not in the cache is downloaded on first use."
    )
    try:
        for outcome in runner.run_all(runs):
            counts[outcome.status] += 1
            detail = f": {outcome.detail}" if outcome.detail else ""
            typer.echo(f"[{counts.total()}/{total}] {outcome.status:<7} {outcome.run}{detail}")
    except KeyboardInterrupt:
        _stop("Interrupted. Finished runs are kept: the same command goes on from here.", 130)
    finally:
        if not dry_run and any(runner.figures.glob("*/[!.]*/run.json")):
            typer.echo(f"Gallery: {write_gallery(runner.figures)}")
    typer.echo(", ".join(f"{count} {status}" for status, count in counts.items()))
    raise typer.Exit(1 if counts["failed"] else 0)


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put the copy.")]) -> None:
    """Copy the notebooks, grids and starter data to DIR. Files that are already there are left alone."""
    counts = Counter[str]()
    for source in (path for part in ("notebooks", "data") for path in (BUNDLED / part).rglob("*")):
        name = source.relative_to(BUNDLED)
        if source.is_dir() or any(part.startswith((".", "__")) or part == "results" for part in name.parts):
            continue
        exists = (folder / name).exists()
        counts["kept" if exists else "copied"] += 1
        try:
            if not exists:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, folder / name)
        except OSError as error:
            _stop(f"Cannot write to {folder} ({error.strerror}): choose another folder.")
    typer.echo(f"{counts['copied']} files copied to {folder}, {counts['kept']} already there.")


def _stop(message: str, code: int = 2) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(code)
