"""Fill the tables of claims in README.md from the committed runs: `python figures/tables.py`.

A table follows a comment that names its runs, as in `<!-- claims: laptop/knowledge_conflict/* -->`.
"""

import json
import re
from pathlib import Path

import pandas as pd

from circutils.io.formulas import unguarded

HERE = Path(__file__).parent
TABLE = re.compile(r"(<!-- claims: (\S+) -->\n\n)(?:\|.*\n)*")


def number(value: float) -> str:
    return f"{round(value, 3 if abs(value) < 0.1 else 2) + 0.0:g}".replace("-", "−")


def outcome(claim: pd.Series) -> str:
    if claim.verdict == "not testable":
        return "not testable"
    interval = f" ({number(claim.low)} to {number(claim.high)})" if claim.low < claim.high else ""
    return f"**{claim.verdict}**: {number(claim.value)}{interval}"


def heading(run: Path) -> str:
    given = json.loads((run / "run.json").read_bytes())["parameters"]
    return Path(given["model"]).name or "Here"


def table(pattern: str) -> str:
    paths = sorted(HERE.glob(pattern))
    runs = {run: pd.read_csv(run / "claims.csv", index_col="claim", dtype={"paper": str}) for run in paths}
    columns = {heading(run): claims.apply(outcome, axis=1) for run, claims in runs.items()}
    paper = (
        pd.concat(runs.values()).paper.groupby("claim", sort=False).first().map(unguarded, na_action="ignore")
    )
    cells = pd.concat({"The paper": paper} | columns, axis=1).fillna("")
    rows = [["Claim", *cells], ["---"] * (cells.shape[1] + 1), *cells.itertuples()]
    return "".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |\n" for row in rows)


def filled(page: str) -> str:
    return TABLE.sub(lambda found: found[1] + table(found[2]), page)


if __name__ == "__main__":
    readme = HERE / "README.md"
    readme.write_text(filled(readme.read_text(encoding="utf-8")), encoding="utf-8")
