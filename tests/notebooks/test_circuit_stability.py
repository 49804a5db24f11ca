"""The three case studies at a small size."""

import copy

import numpy as np
import pandas as pd
import pytest
import tiny
from executed import assert_complete, run_grid


def test_all_three_tasks_and_their_summary(tokenizer, tmp_path):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(
        [
            " True",
            " False",
            "True",
            "False",
            " sentence",
            " plausible",
            " following",
            " Let's think step by step.",
        ]
    )
    tiny.module("llama", len(tokenizer), max_position_embeddings=1024).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    given = {
        "model": str(tmp_path / "model"),
        "n_pairs": 12,
        "digits": 2,
        "top": 60,
        "reply_tokens": 4,
        "steps": 2,
    }
    figures = run_grid(
        tmp_path,
        {
            "notebook": "circuit_stability",
            "parameters": given,
            "vary": {"task": ["arithmetic", "boolean", "sports"]},
        },
    )
    runs = sorted(figures.glob("circuit_stability/*"))
    for run, subtasks, contrasts in zip(runs, (4, 6, 5), (5, 3, 4), strict=True):
        verdicts = assert_complete(run)  # a random model solves nothing, and the notebook must say so
        assert verdicts.iloc[0] != "supported" and set(verdicts.iloc[1:]) == {"not testable"}
        assert len(pd.read_csv(run / "contrasts.csv").p.dropna()) == contrasts
        halves, levels = (pd.read_csv(run / f"{name}.csv", index_col=0) for name in ("similarity", "levels"))
        own = halves.to_numpy()[:subtasks, :subtasks]
        assert list(halves.index[subtasks:]) == ["unrelated task", "random weights"]
        assert levels.value["ceiling"] == pytest.approx(own.diagonal().mean(), abs=1e-6) and own.max() < 1
        assert levels.value["between subtasks"] == pytest.approx(
            own[np.triu_indices(subtasks, 1)].mean(), abs=1e-6
        )
    (summary,) = figures.glob("circuit_stability_summary/*")
    assert set(assert_complete(summary)) == {"not testable"}
    assert len(pd.read_csv(summary / "significance.csv")) == 12
