"""The pronoun study at a small size."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny_translators
from executed import assert_complete, run_grid

from circutils.io.files import BUNDLED

SMALL = {
    "n_tuning": 3,
    "n_selection": 3,
    "n_test": 8,
    "top": 2,
    "masses": [0.01, 0.99],
    "n_draws": 1,
    "n_seeds": 1,
    "n_translated": 1,
    "beams": 1,
}


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    return str(tiny_translators.checkpoint("marian", tmp_path_factory.mktemp("models") / "tiny-marian"))


def test_pronoun_heads_and_its_summary(translator, tmp_path):
    given = {"parameters": SMALL | {"model": translator}, "vary": {"language": ["German", "French"]}}
    figures = run_grid(tmp_path, {"notebook": "pronoun_heads"} | given)
    for run in figures.glob("pronoun_heads/*"):
        verdicts = assert_complete(run)
        assert verdicts.iloc[0] != "supported" and set(verdicts.filter(like="tuning")) == {"not testable"}
        heads = pd.read_csv(run / "heads.csv")
        assert len(heads) == 2 * 2 + 4 * 3 * 4 and heads.attention.between(0, 1).all()
    (summary,) = figures.glob("pronoun_heads_summary/*")
    assert "not testable" not in set(assert_complete(summary))
    assert pd.read_csv(summary / "languages.csv").case.nunique() == 5


def test_the_categories_are_symmetric():
    cells = json.loads((BUNDLED / "notebooks/studies/pronoun_heads.ipynb").read_bytes())["cells"]
    (rules,) = (cell for cell in cells if "rules" in cell["metadata"].get("tags", ()))
    exec("".join(rules["source"]), names := {"np": np})
    for arguments, wanted in [
        ((0.1, 0, 1, 0.02, 0.01), "attending, positively responsive"),
        ((0.0, -0.02, 0.01, 0.02, 0.01), "not attending, fully responsive"),
        ((0.5, -0.02, 0.01, 0.2, 0.06), "attending, negatively responsive"),
        ((0.5, -0.005, 0.01, 0.005, 0.01), "attending, non-responsive"),
        ((0.5, 0.02, 0.01, 0, 1), "attending, contrary"),
        ((0.5, -0.02, 0.01, -0.02, 0.01), "attending, contrary"),
    ]:
        assert names["category"](*arguments) == wanted


def test_the_benchmark_agrees_with_full_passes(translator, tmp_path):
    given = {"model": translator, "items": "starter", "n_items": 2}
    (run,) = run_grid(tmp_path, {"notebook": "attention_speed", "parameters": given}).glob(
        "attention_speed/*"
    )
    assert assert_complete(run).iloc[-1] == "supported"
