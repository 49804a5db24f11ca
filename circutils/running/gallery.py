"""One page for a grid: each notebook's question and how its claims came out, and then its runs, folded."""

import csv
import json
import re
from collections import Counter
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import Environment

from circutils.io.files import home, short_name, write_whole
from circutils.io.formulas import unguarded
from circutils.running.provenance import models_in, read_record

_TEMPLATE = Path(__file__).with_name("gallery.html")
_VERDICTS = ("supported", "not supported", "inconclusive", "not testable")
_AUTHORS = re.compile(r"[A-Z][\w'’]+(?: et al\.|(?=, \*))")
_ARXIV = re.compile(r"\[(arXiv [\d.]+)\]\((https://arxiv\.org/abs/[\d.]+)\)")

type Record = dict[str, Any]


def write_gallery(folder: Path) -> Path:
    """Write `index.html` for the finished runs under `folder`."""
    runs = [_described(run, record) for run in sorted(folder.glob("*/[!.]*")) if (record := read_record(run))]
    notebooks = {path.stem: path for path in (home() / "notebooks").rglob("*.ipynb")}
    runs.sort(key=lambda run: run["study"])
    studies = [
        _study(name, list(own), notebooks.get(name)) for name, own in groupby(runs, lambda run: run["study"])
    ]
    studies.sort(key=lambda study: not study["summaries"])
    template = Environment(autoescape=True, trim_blocks=True).from_string(
        _TEMPLATE.read_text(encoding="utf-8")
    )
    page = folder / "index.html"
    write_whole(page, template.render(grid=folder.name, studies=studies).encode())
    return page


def _described(run: Path, record: Record) -> Record:
    claims = _rows(run / "claims.csv")
    overall = [row.get("answer") for row in _rows(run / "verdict.csv") if row.get("question") == "Overall"]
    return record | {
        "path": f"{run.parent.name}/{run.name}",
        "study": record["notebook"].removesuffix("_summary"),
        "claims": claims,
        "headline": _rows(run / "headline.csv"),
        "answer": f"The circuit {overall[0]}." if overall else _tally(claims),
    }


def _tally(claims: list[dict[str, str]]) -> str:
    counts = Counter(row.get("verdict") for row in claims)
    parts = [f"{counts[verdict]} {verdict}" for verdict in _VERDICTS if counts[verdict]]
    return f"Claims: {', '.join(parts)}." if parts else ""


def _study(name: str, records: list[Record], notebook: Path | None) -> Record:
    summaries = [run for run in records if run["notebook"] != name]
    runs = [run for run in records if run["notebook"] == name]
    telling = _telling([run["parameters"] for run in runs])
    for run in runs:
        run["title"] = _title(run, telling)
    leading = summaries or runs
    answer = (
        leading[0]["answer"]
        if len(leading) == 1
        else _tally([row for run in leading for row in run["claims"]])
    )
    opening = _opening(notebook)
    question = re.match(r"# (.*)", opening)
    authors = _AUTHORS.search(opening) if summaries else None  # a notebook with a summary tests one paper
    return {
        "question": question[1] if question else name,
        "notebook": name,
        "authors": authors and authors[0],
        "link": authors and _ARXIV.search(opening),
        "answer": answer,
        "lead": next((run for run in summaries if run["headline"]), None),
        "summaries": summaries,
        "runs": runs,
    }


def _telling(settings: list[Record]) -> list[str]:
    """The model, and as few other parameters as tell the runs apart. Texts are tried before numbers."""
    every, chosen = {name: value for own in settings for name, value in own.items()}, ["model"]

    def count(names: list[str]) -> int:
        return len({repr([own.get(name) for name in names]) for own in settings})

    for name in sorted(every, key=lambda name: not isinstance(every[name], str)):
        if count([*chosen, name]) > count(chosen):
            chosen.append(name)
    return chosen


def _title(run: Record, names: list[str]) -> str:
    given = run["parameters"] | {
        name: short_name(model) for name, model in models_in(run["parameters"]).items()
    }
    words = [
        given[name] if isinstance(given[name], str) else f"{name} {given[name]}"
        for name in names
        if name in given
    ]
    return " · ".join(filter(None, words)) or run["path"].split("/")[-1]


def _opening(notebook: Path | None) -> str:
    """The text of its first cell, if that is prose."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if notebook and (cell := json.loads(notebook.read_bytes())["cells"][0])["cell_type"] == "markdown":
            return "".join(cell["source"])
    return ""


def _rows(table: Path) -> list[dict[str, str]]:
    try:
        with table.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            rows = list(csv.DictReader(file, restval=""))
    except FileNotFoundError:
        return []
    return [{name: unguarded(cell) for name, cell in row.items() if name} for row in rows]
