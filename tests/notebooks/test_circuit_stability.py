"""The three case studies at a small size."""

import copy
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
from executed import assert_complete, run_grid

import circutils as cu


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


def operands(prompt):
    return re.findall(r"\d+", prompt.rpartition("\n")[2])


def script(monkeypatch, circuit_of):
    """A model that adds rightly, and whose scores are a planted circuit for each subtask, under very unequal noise."""
    attribute_edges, rng = cu.attribute_edges, np.random.default_rng(0)

    def add(model, prompts, **options):
        return pd.DataFrame({"text": [str(sum(map(int, operands(prompt)))) for prompt in prompts]})

    def planted(model, rows, **options):
        scores = attribute_edges(model, rows, **options)
        if "query" not in rows:
            return scores
        a, b = map(len, operands(rows.clean[0]))
        n_edges, n_parts = scores.per_pair.shape
        shared = [np.random.default_rng(part).normal(size=(n_edges, 1)) for part in circuit_of(a, b)]
        values = np.sum(shared, 0) / len(shared) ** 0.5 + rng.normal(0, 0.5 * a, (n_edges, n_parts))
        return replace(scores, per_pair=scores.per_pair * 0 + values)

    monkeypatch.setattr(cu, "generate", add)
    monkeypatch.setattr(cu, "attribute_edges", planted)


def by_family(a, b):
    return [5 if a == b == 1 else 0 if a == b else 1 if abs(a - b) == 1 else 2 + (a > b)]


def by_length(a, b):
    return [*range(a, a + 4), *range(10 + b, 14 + b)]


@pytest.mark.parametrize(("circuit_of", "verdict"), [(by_family, "supported"), (by_length, "not supported")])
def test_the_papers_families_are_found_only_where_planted(
    tokenizer, tmp_path, monkeypatch, circuit_of, verdict
):
    tiny.module("llama", len(tokenizer), num_hidden_layers=4).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    script(monkeypatch, circuit_of)
    given = {"model": str(tmp_path / "model"), "n_pairs": 12, "digits": 4, "top": 60, "steps": 1, "shots": 0}
    (run,) = run_grid(tmp_path, {"notebook": "circuit_stability", "parameters": given}).glob(
        "circuit_stability/*"
    )
    verdicts = assert_complete(run)
    assert verdicts.iloc[0] == "supported"
    assert list(verdicts.filter(regex="group by the paper's|tree recovers")) == [verdict] * 2
