"""Fill the tables of README.md from the committed runs: `python figures/tables.py`.

A table follows a comment that names its kind and its runs, as in `<!-- claims: laptop/knowledge_conflict/* -->`.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from circutils.io.formulas import unguarded

HERE = Path(__file__).parent
TABLE = re.compile(r"(<!-- (\w+): (\S+) -->\n\n)(?:\|.*\n)*")
type Rows = Iterator[dict[str, Any]]


def number(value: float) -> str:
    return f"{round(value, 3 if abs(value) < 0.1 else 2) + 0.0:g}".replace("-", "−")


def estimate(row: pd.Series) -> str:
    interval = f" ({number(row.low)} to {number(row.high)})" if row.low < row.high else ""
    return number(row.value) + interval


def parameters(run: Path) -> dict[str, Any]:
    return json.loads((run / "run.json").read_bytes())["parameters"]


def read(run: Path, name: str) -> pd.DataFrame:
    return pd.read_csv(run / f"{name}.csv", index_col=0, dtype={"paper": str})


def outcome(claim: pd.Series) -> str:
    if claim.verdict == "not testable":
        return "not testable"
    return f"**{claim.verdict}**: {estimate(claim)}"


def claims(runs: list[Path]) -> Rows:
    """A study's claims, with a column for each run."""
    tables = {Path(parameters(run)["model"]).name or "Here": read(run, "claims") for run in runs}
    columns = {heading: table.apply(outcome, axis=1) for heading, table in tables.items()}
    paper = pd.concat(tables.values()).paper.groupby("claim", sort=False).first()
    cells = pd.concat({"The paper": paper.map(unguarded, na_action="ignore")} | columns, axis=1)
    for claim, row in cells.fillna("").iterrows():
        yield {"Claim": claim, **row}


def mechanisms(runs: list[Path]) -> Rows:
    """Runs of `explain`, each linked to its explorer."""
    for run in sorted(runs, key=lambda run: parameters(run)["pairs"] != "ioi-abc"):
        given, found = parameters(run), read(run, "claims")
        gap = found.filter(like="It keeps the gap", axis=0).iloc[0]
        confirmed = read(run, "tests").verdict.eq("supported").groupby(level=0).all()
        yield {
            "Task": f"[{given['pairs']}]({run.relative_to(HERE).as_posix()}/explorer.html)",
            "Model": Path(given["model"]).name,
            "Seed": given["seed"],
            "Circuit": f"{read(run, 'controls')['size']['the circuit']} {given['kind']}",
            "Held-out pairs": re.findall(r"\d+", str(gap.name))[0],
            "Faithfulness": estimate(gap),
            "Per-pair error": number(found.value.filter(like="It tracks single pairs").item()),
            "Descriptions confirmed": f"{confirmed.sum()} of {len(read(run, 'groups'))}",
        }


def over_seeds(values: pd.Series, digits: int) -> str:
    mean, low, high = (f"{value:.{digits}f}" for value in values.agg(["mean", "min", "max"]))
    return mean if low == high else f"{mean} ({low} to {high})"


def rankings(runs: list[Path]) -> Rows:
    """The `mib` benchmark."""
    (run,) = runs
    for name, seeds in read(run, "areas").groupby(lambda name: name.split(",")[0], sort=False):
        yield {
            "Ranking": name,
            "CMD": over_seeds(seeds.CMD, 4),
            "CPR": over_seeds(seeds.CPR, 2),
            "Faithfulness at 64 edges": over_seeds(seeds["faithfulness at 0.2%"], 2),
            "Per-pair error at 64 edges": over_seeds(seeds["error at 0.2%"], 2),
        }


def fit(circuit: pd.Series) -> dict[str, str]:
    return {
        "Faithfulness": estimate(circuit),
        "Per-pair error": number(circuit.error),
        "KL": number(circuit.kl),
    }


def baselines(runs: list[Path]) -> Rows:
    """The `pruning_baseline` benchmark."""
    (run,) = runs
    for method, circuit in read(run, "baseline").iterrows():
        yield {"Method": method} | fit(circuit)


def circuits(runs: list[Path]) -> Rows:
    """The `circuit_quality` benchmark."""
    for run in runs:
        given, distances = parameters(run), read(run, "areas").CMD.map(number)
        for name, circuit in read(run, "at_size").iterrows():
            yield {
                "Task": f"{given['task']}, {Path(given['model']).name}",
                "Circuit": name,
                "Edges": int(circuit["size"]),
                "Held-out pairs": int(circuit.pairs),
                **fit(circuit),
                "CMD of the ranking": distances.get(name, ""),
            }


KINDS = {kind.__name__: kind for kind in (claims, mechanisms, rankings, baselines, circuits)}


def table(kind: str, pattern: str) -> str:
    finished = [run for run in HERE.glob(pattern) if not run.name.startswith(".")]
    rows = list(KINDS[kind](sorted(finished)))
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |\n" for line in lines
    )


def filled(page: str) -> str:
    return TABLE.sub(lambda found: found[1] + table(found[2], found[3]), page)


if __name__ == "__main__":
    readme = HERE / "README.md"
    readme.write_text(filled(readme.read_text(encoding="utf-8")), encoding="utf-8")
