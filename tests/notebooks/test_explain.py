"""The notebook explains a planted circuit, and claims nothing of a model that cannot do the task."""

import pandas as pd
import pytest
import tiny
from executed import assert_complete, run_grid
from planted import plant

import circutils as cu


def explained(folder, **given):
    figures = run_grid(folder, {"notebook": "explain", "parameters": {"learn_steps": 20} | given})
    (run,) = figures.glob("explain/*")
    assert "circutils-explorer" in (run / "explorer.html").read_text(encoding="utf-8")
    return run, assert_complete(run)


@pytest.mark.parametrize("kind", ["edges", "neurons"])
def test_it_finds_the_planted_nodes_at_their_positions(tmp_path, kind):
    model, pairs, truth = plant("both heads", 0, n_pairs=48)
    model.module.save_pretrained(tmp_path / "model")
    model.tokenizer.save_pretrained(tmp_path / "model")
    slots = {f"slot {at}": pairs.clean.str.split().str[at] for at in range(1, 6)}
    pairs.assign(**slots).to_csv(tmp_path / "pairs.csv", index=False)
    true = cu.explain(model, pairs.assign(**slots), sorted(getattr(truth, kind)))
    run, claims = explained(
        tmp_path,
        model=str(tmp_path / "model"),
        pairs=str(tmp_path / "pairs.csv"),
        kind=kind,
        size=len(true.circuit),
    )
    roles = pd.read_csv(run / "roles.csv")
    assert set(zip(roles.component, roles.span, strict=True)) == set(
        zip(true.roles.component, true.roles.span, strict=True)
    )
    assert (claims[:4] == "supported").all() and (claims.filter(like="acts there") == "supported").all()


def test_random_weights_support_nothing(tmp_path, checkpoint):
    pd.DataFrame(tiny.pairs(40)).to_csv(tmp_path / "pairs.csv", index=False)
    _, claims = explained(tmp_path, model=str(checkpoint), pairs=str(tmp_path / "pairs.csv"), size=30)
    assert claims.iloc[0] != "supported" and set(claims[1:]) == {"not testable"}
