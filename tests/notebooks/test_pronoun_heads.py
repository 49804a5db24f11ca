"""The pronoun study at a small size."""

import json
import re
import zlib

import numpy as np
import pandas as pd
import pytest
import tiny_translators
from executed import assert_complete, run_grid

import circutils as cu
from circutils.io.files import BUNDLED
from circutils.methods.tuning.updates import updates_in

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
    assert list(assert_complete(summary) == "not testable") == [False] * 2 + [True] * 4
    assert pd.read_csv(summary / "languages.csv").case.nunique() == 5


def scripted(tuned_evidence, tuned_bias):
    """A model that favours "es" by 2 nats, and has more or less evidence for each item's reference, until it is tuned."""

    def contrast(model, items):
        more, bias = (tuned_evidence, tuned_bias) if updates_in(model) else (0, 2)

        def score(text):
            return bias * bool(re.search(r"\bes\b", text, re.IGNORECASE))

        margins = []
        for item in items.itertuples():
            evidence = [3, 3, 1.5, 0.5, -3][zlib.crc32(f"{item.source}{item.source_context}".encode()) % 5]
            margins.append(evidence + more + score(item.reference) - max(map(score, item.contrastive)))
        return pd.DataFrame({"margin": margins}, items.index).eval("correct = margin > 0")

    return contrast


@pytest.mark.parametrize(("script", "verdict"), [((6, 2), "supported"), ((0, 1), "not supported")])
def test_tuning_beats_the_penalty_only_if_it_does_more_than_shun_a_pronoun(
    translator, tmp_path, monkeypatch, script, verdict
):
    monkeypatch.setattr(cu, "contrast", scripted(*script))
    given = SMALL | {"model": translator, "n_selection": 24, "n_test": 90, "masses": [0.99], "top": 1}
    (run,) = run_grid(tmp_path, {"notebook": "pronoun_heads", "parameters": given}).glob("pronoun_heads/*")
    verdicts = assert_complete(run)
    assert verdicts.iloc[0] == verdicts["Tuning the best head raises accuracy"] == "supported"
    assert verdicts["Tuning the best head beats a penalty"] == verdict


def test_a_pronoun_that_the_marked_items_lack_is_added_from_the_unmarked(translator, tmp_path, monkeypatch):
    items = cu.datasets.pronoun_templates("German")
    items.loc[items.pronoun == "es", ["antecedent", "source_antecedent", "distance"]] = ["", "", np.nan]
    items.loc[::2, "pronoun"] = items.pronoun[::2].str.title()  # as it stands in a sentence
    monkeypatch.setattr(cu.datasets, "pronoun_templates", lambda language: items)
    monkeypatch.setattr(cu, "contrast", scripted(0, -9))  # tuning only gives up on "es"
    given = SMALL | {"model": translator, "n_selection": 8, "n_test": 40, "masses": [0.99], "top": 1}
    (run,) = run_grid(tmp_path, {"notebook": "pronoun_heads", "parameters": given}).glob("pronoun_heads/*")
    assert pd.read_csv(run / "items.csv").es.sum() == 20
    gains = pd.read_csv(run / "tuning.csv").query("tuning == 'best head'").set_index("items").value
    assert gains["pronoun es"] < -0.5 and gains["all"] == pytest.approx(gains.filter(like="pronoun").mean())


def test_items_that_name_no_pronoun_get_it_from_the_contrastive(translator, tmp_path, monkeypatch):
    monkeypatch.setattr(cu, "contrast", scripted(6, 2))
    items = cu.datasets.pronoun_templates("German").drop(columns="pronoun")
    items.to_json(tmp_path / "items.jsonl", orient="records", lines=True)
    given = SMALL | {"model": translator, "items": str(tmp_path / "items.jsonl"), "n_test": 90, "top": 1}
    (run,) = run_grid(tmp_path, {"notebook": "pronoun_heads", "parameters": given}).glob("pronoun_heads/*")
    assert list(pd.read_csv(run / "items.csv"))[1:] == ["er", "es", "sie"]
    assert assert_complete(run).iloc[0] == "supported"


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
