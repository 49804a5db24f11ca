import copy
import random

import numpy as np
import pandas as pd
import pytest
import slow
import tiny
import torch
from numpy.testing import assert_allclose

import circutils as cu

SETS = [["a0.h1"], ["m0"], ["a2.h3"], ["m2"], ["a1.h0", "a1.h2", "m1", "a2.h0"], ["a0.h3", "m2"]]


def expected(model, rows, sets, positions, direction="denoise"):
    return [[slow.patch(model, row, names, positions, direction) for row in rows] for names in sets]


@pytest.mark.parametrize(("positions", "direction"), [("all", "denoise"), ("last", "noise")])
def test_every_architecture_matches_its_own_forward(any_model, positions, direction):
    rows = tiny.pairs(4, long_answers=True, unequal=positions == "last")
    scores = cu.patch(any_model, rows, SETS, positions, direction)
    assert_allclose(scores.per_pair, expected(any_model, rows, SETS, positions, direction), atol=1e-4)
    assert scores.per_pair.abs().max(axis=1).min() > 1e-3


@pytest.mark.parametrize("seed", range(12))
def test_random_requests_match_the_slow_way(tokenizer, seed):
    rng = random.Random(seed)
    model = cu.load_model(
        tiny.module(rng.choice(tiny.ARCHITECTURES), len(tokenizer), seed), tokenizer=tokenizer
    )
    rows = tiny.pairs(rng.randint(1, 5), seed, long_answers=rng.random() < 0.5)
    sets = {i: rng.sample(cu.list_components(model), rng.randint(1, 5)) for i in range(4)}
    positions, direction = (
        rng.choice(["all", "last", [0], [1, -1], [-3, -2]]),
        rng.choice(["noise", "denoise"]),
    )
    scores = cu.patch(model, rows, sets, positions, direction, batch_size=rng.choice([None, 1, 2]))
    assert_allclose(scores.per_pair, expected(model, rows, sets.values(), positions, direction), atol=1e-4)


def test_batching_and_back_end_change_nothing(model, monkeypatch):
    rows = tiny.pairs(9, long_answers=True)
    together = cu.patch(model, rows, "all").per_pair
    assert_allclose(cu.patch(model, rows, "all", batch_size=1).per_pair, together, atol=1e-4)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr("circutils.engine.metrics._MOST_LOGITS", 1)
    monkeypatch.setattr("circutils.engine.sweeps._MOST_COLUMNS", 20)
    assert_allclose(cu.patch(model, rows, "all").per_pair, together, atol=1e-4)


def test_patching_everything_at_a_shared_last_token_gives_the_clean_run(model):
    rows = [
        row | {"clean": row["clean"] + " the", "corrupt": row["corrupt"] + " the"}
        for row in tiny.pairs(unequal=True)
    ]
    scores = cu.patch(model, rows, [cu.list_components(model)], "last")
    assert_allclose(scores.edited.iloc[0], cu.measure(model, rows), atol=1e-4)


def test_self_patching_changes_nothing(model):
    rows = [row | {"corrupt": row["clean"]} for row in tiny.pairs(long_answers=True)]
    assert (cu.patch(model, rows, "all").per_pair == 0).all(axis=None)


def test_unequal_pairs_are_refused_by_row_or_dropped_and_counted(model):
    five, seven = "cat dog bird fish red", "red blue green big small runs sees"
    rows = [
        {"clean": a, "corrupt": b, "answer": "cat", "distractor": "dog"}
        for a, b in [(five, seven), (seven, five)]
    ]
    rows += tiny.pairs(2)
    for call in (
        lambda: cu.patch(model, rows),
        lambda: cu.patch(model, rows, positions=[1]),
        lambda: cu.patch_positions(model, rows),
    ):
        with pytest.raises(cu.InputError, match="rows 0, 1:"):
            call()
    kept = cu.patch(model, rows, unequal="drop")
    assert kept.dropped == (0, 1) and "2 of unequal length dropped" in repr(kept)
    assert_allclose(kept.per_pair, cu.patch(model, rows[2:]).per_pair, atol=1e-5)


def test_position_map(any_model):
    rows = tiny.pairs(3, seed=2)
    found = cu.patch_positions(any_model, rows, ["a0.h1", "m1"]).per_pair
    for (name, position), values in found.iterrows():
        for row, value in zip(rows, values, strict=True):
            fits = -position <= len(row["clean"].split())
            assert_allclose(
                value,
                slow.patch(any_model, row, [name], [position], "denoise") if fits else np.nan,
                atol=1e-4,
            )


def test_spans_masks_and_indices_select_the_same_tokens(model):
    pairs = pd.DataFrame(
        {
            "clean": ["cat sees New York and dog", "big dog near the dog runs"],
            "corrupt": ["cat sees New Delhi and dog", "big cat near the cat runs"],
        },
        index=[7, 3],
    ).assign(answer="red", distractor="blue", span=["New York", cu.Span("dog", -1)])
    by_index = cu.patch(model, pairs, positions=[[2, 3], [4]]).per_pair
    mask = torch.tensor([[0, 0, 1, 1, 0, 0], [0, 0, 0, 0, 1, 0]], dtype=torch.bool)
    for positions in (pairs.span, pairs.span[::-1], list(pairs.span), mask):
        assert_allclose(cu.patch(model, pairs, positions=positions).per_pair, by_index, atol=1e-6)
    named = cu.patch_positions(model, pairs, "heads", {"span": pairs.span, "end": "last"}).per_pair
    assert_allclose(named.xs("span", level="position"), by_index, atol=1e-5)
    with pytest.raises(cu.InputError, match="occurs 2 times in row 3"):
        cu.patch(model, pairs, positions=["dog", "dog"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"components": ["a9.h0"]}, "has no a9.h0"),
        ({"components": ["a0.h4"]}, "heads 0 to 3"),
        ({"components": ["a0.x1"]}, "not a component"),
        ({"components": "head"}, "did you mean 'heads'"),
        ({"components": []}, "No components"),
        ({"components": ["m0", "m0"]}, "twice"),
        ({"positions": [40]}, "no positions"),
        ({"positions": ["cat"]}, "1 rows but 5 pairs"),
        ({"positions": cu.Span("zebra")}, "not in the clean prompt"),
        ({"direction": "denoize"}, "did you mean 'denoise'"),
        ({"metric": "logitdiff"}, "did you mean 'logit_diff'"),
        ({"batch_size": 0}, "1 or more"),
    ],
)
def test_bad_arguments_say_what_to_do(model, arguments, message):
    with pytest.raises(cu.InputError, match=message):
        cu.patch(model, tiny.pairs(), **arguments)


def test_arguments_are_not_changed(model):
    pairs, sets = pd.DataFrame(tiny.pairs()).rename(columns=str.upper), copy.deepcopy(SETS)
    before = pairs.copy()
    cu.patch(model, pairs, sets)
    assert pairs.equals(before) and sets == SETS


def test_a_mask_of_numbers_is_a_mask(model):
    rows = [{"clean": "cat dog red", "corrupt": "fish dog red", "answer": "big", "distractor": "small"}]
    expected = cu.patch(model, rows, positions="last").per_pair
    for mask in (
        torch.tensor([[0, 0, 1]]),
        [[0.0, 0.0, 1.0, 0.0]],
        np.array([0, 0, 1]),
        [[False, False, True]],
    ):
        assert cu.patch(model, rows, positions=mask).per_pair.equals(expected)
    with pytest.raises(cu.InputError, match="could be a mask or indices"):
        cu.patch(model, [rows[0] | {"clean": "cat dog", "corrupt": "fish dog"}], positions=[[0, 1]])
    with pytest.raises(cu.InputError, match="could be one for each row"):
        cu.patch(model, rows * 2, positions=torch.tensor([1, 2]))


def test_every_spelling_names_the_same_head(model):
    rows = tiny.pairs()
    scores = cu.patch(model, rows, ["1.2", "L1H2", "L2 H0", "MLP 1"])
    assert scores.per_pair.equals(cu.patch(model, rows, ["a1.h2", "a2.h0", "m1"]).per_pair)
    assert scores["L1H2"] == scores["a1.h2"]


def test_scores_subtract_pair_by_pair_or_mean_by_mean(model):
    rows = tiny.pairs()
    denoised, noised = (cu.patch(model, rows, direction=way) for way in ("denoise", "noise"))
    assert (denoised - noised.top(99)).per_pair.equals(denoised.per_pair - noised.per_pair)
    fewer = cu.patch(model, rows[:2])
    assert (denoised + fewer).to_series().equals(denoised.to_series() + fewer.to_series())
    with pytest.raises(cu.InputError, match="like with like"):
        denoised - noised.top(3)


def test_the_input_is_a_sender(model):
    rows = tiny.pairs()
    path = cu.patch_paths(model, rows, senders=["input"], receivers="m1")["input"]
    assert path == pytest.approx(cu.patch_edges(model, rows, ["input->m1"])["input->m1"]) and path != 0
