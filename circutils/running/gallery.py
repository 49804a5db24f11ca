"""One page with every figure and claims table of a grid."""

import csv
from pathlib import Path
from typing import Any

from jinja2 import Environment

from circutils.provenance import read_record

_TEMPLATE = Path(__file__).with_name("gallery.html")


def write_gallery(folder: Path) -> Path:
    """Write `index.html` for the finished runs under `folder`, summaries first."""
    runs: list[dict[str, Any]] = []
    for run in sorted(folder.glob("*/[!.]*")):
        if record := read_record(run):
            claims, rows = run / "claims.csv", []
            if claims.is_file():
                with claims.open(encoding="utf-8", newline="") as file:
                    rows = list(csv.DictReader(file))
            runs.append(record | {"path": run.relative_to(folder).as_posix(), "claims": rows})
    for record in runs:
        siblings = [other["parameters"] for other in runs if other["notebook"] == record["notebook"]]
        varied = [
            v for k, v in record["parameters"].items() if any(s.get(k) != v for s in siblings) and k != "runs"
        ]
        record["summary"] = record["notebook"].endswith("_summary")
        record["title"] = " · ".join(map(str, varied)) or record["path"].split("/")[-1]
    runs.sort(key=lambda record: (record["notebook"].removesuffix("_summary"), not record["summary"]))
    template = Environment(autoescape=True, trim_blocks=True).from_string(
        _TEMPLATE.read_text(encoding="utf-8")
    )
    page = folder / "index.html"
    page.write_text(template.render(grid=folder.name, runs=runs), encoding="utf-8")
    return page
