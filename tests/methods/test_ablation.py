import pytest
import slow
import tiny
import torch
from numpy.testing import assert_allclose

import circutils as cu

SETS = [["a0.h1"], ["m1"], ["a0.h2", "a2.h3", "m2"]]
NAMES = [name for names in SETS for name in names]


def changes(model, rows, positions, new, start=0):
    return torch.tensor(
        [[slow.change(model, row, names, positions, new, start) for row in rows] for names in SETS]
    )


def test_zero_ablation_and_scaling(any_model):
    rows = tiny.pairs(3, long_answers=True)
    zeroed = cu.ablate(any_model, rows, SETS, by="zero").per_pair
    assert_allclose(zeroed, -changes(any_model, rows, "all", lambda _, a: 0 * a), atol=1e-4)
    assert_allclose(cu.scale(any_model, rows, SETS, factor=0).per_pair, zeroed, atol=1e-6)
    doubled = cu.scale(any_model, rows, SETS, [1], factor=2).per_pair
    assert_allclose(doubled, changes(any_model, rows, [1], lambda _, a: 2 * a), atol=1e-4)


@pytest.mark.parametrize(("positions", "tokens"), [("last", slice(-1, None)), ("all", slice(1, None))])
def test_mean_ablation(model, positions, tokens):
    rows = tiny.pairs(4, unequal=True)
    runs = [
        slow.activations(model, slow.ids(model, row[side]), NAMES)
        for row in rows
        for side in ("clean", "corrupt")
    ]
    means = {name: torch.cat([run[name][tokens] for run in runs]).mean(0) for name in NAMES}
    expected = -changes(model, rows, positions, lambda name, _: means[name], start=1)
    assert_allclose(cu.ablate(model, rows, SETS, positions, batch_size=3).per_pair, expected, atol=1e-4)


def test_ablating_at_a_prompts_own_activation_costs_nothing(model):
    row = tiny.pairs(1)
    assert_allclose(
        cu.ablate(model, row, "all", "last", cu.mean_activations(model, row)).per_pair, 0, atol=1e-5
    )
    with pytest.raises(cu.InputError, match="no vector for m1"):
        cu.ablate(model, row, ["m0", "m1"], "last", cu.mean_activations(model, row, ["m0"]))


@pytest.mark.parametrize("seed", range(3))
def test_resampling_uses_another_prompt_of_the_same_length(model, seed):
    rows = [row for length, row in {len(row["clean"].split()): row for row in tiny.pairs(6)}.items()]
    resampled = cu.ablate(model, rows, SETS, by="resample", seed=seed)
    assert_allclose(resampled.per_pair, cu.patch(model, rows, SETS, direction="noise").per_pair, atol=1e-5)
    with pytest.raises(cu.InputError, match="no other prompt of their length"):
        cu.ablate(model, [row | {"corrupt": None} for row in rows], by="resample")


def test_a_mean_of_one_is_refused(model):
    rows = tiny.pairs(1)
    with pytest.raises(cu.InputError, match="no mean to take"):
        cu.faithfulness(model, rows * 3, ["a0.h0"], ablation="mean")
    with pytest.raises(cu.InputError, match="mean of one token"):
        cu.ablate(model, [{"clean": "cat dog", "answer": "red", "distractor": "blue"}], positions="last")
    with pytest.raises(cu.InputError, match="its own mean"):
        cu.decompose(model, [{"clean": "cat dog", "answer": "red", "distractor": "blue"}])
