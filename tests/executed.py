"""Run notebooks through the command line, and check what they leave."""

import json

import pandas as pd
import yaml
from typer.testing import CliRunner

from circutils.running.cli import app


def run_grid(folder, *entries):
    (folder / "grid.yaml").write_text(yaml.safe_dump({"runs": list(entries)}))
    result = CliRunner().invoke(app, ["run", str(folder / "grid.yaml"), "--out", str(folder)])
    assert result.exit_code == 0, result.output
    return folder / "figures" / "grid"


def assert_complete(run):
    figures = json.loads((run / "run.json").read_text(encoding="utf-8"))["figures"]
    assert figures and all(
        (run / f"{name}.{kind}").stat().st_size for name in figures for kind in ("png", "pdf", "csv")
    )
    claims = pd.read_csv(run / "claims.csv")
    assert list(claims) == ["claim", "paper", "value", "low", "high", "verdict"]
    return claims.set_index("claim").verdict
