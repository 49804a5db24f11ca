"""One page with every figure and claims table of a grid."""

import csv
from pathlib import Path
from typing import Any

from jinja2 import Environment

from circutils.io.files import write_whole
from circutils.io.formulas import unguarded
from circutils.running.provenance import read_record

_TEMPLATE = Path(__file__).with_name("gallery.html")


def write_gallery(folder: Path) -> Path:
    """Write `index.html` for the finished runs under `folder`, summaries first."""
    runs: list[dict[str, Any]] = []
    for run in sorted(folder.glob("*/[!.]*")):
        if record := read_record(run):
            runs.append(record | {"path": run.relative_to(folder).as_posix(), "claims": _claims(run)})
    first = {record["notebook"]: record["parameters"] for record in runs}
    varies = {
        (record["notebook"], name)
        for record in runs
        for name, value in record["parameters"].items()
        if name != "runs" and first[record["notebook"]].get(name) != value
    }
    for record in runs:
        varied = [
            value if isinstance(value, str) else f"{name} {value}"
            for name, value in record["parameters"].items()
            if (record["notebook"], name) in varies
        ]
        record["summary"] = record["notebook"].endswith("_summary")
        record["title"] = " · ".join(filter(None, varied)) or record["path"].split("/")[-1]
    runs.sort(key=lambda record: (record["notebook"].removesuffix("_summary"), not record["summary"]))
    template = Environment(autoescape=True, trim_blocks=True).from_string(
        _TEMPLATE.read_text(encoding="utf-8")
    )
    page = folder / "index.html"
    write_whole(page, template.render(grid=folder.name, runs=runs).encode())
    return page


def _claims(run: Path) -> list[dict[str, str]]:
    try:
        with (run / "claims.csv").open(encoding="utf-8-sig", errors="replace", newline="") as file:
            rows = list(csv.DictReader(file, restval=""))
    except FileNotFoundError:
        return []
    return [{name: unguarded(cell) for name, cell in row.items() if name} for row in rows]
