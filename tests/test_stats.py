import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import circutils as cu
from circutils import stats

POPULATION = [f"a{layer}.h{head}" for layer in range(12) for head in range(4)] + [f"m{i}" for i in range(12)]


def test_bootstrap_covers_the_mean_about_as_often_as_it_says():
    samples = np.random.default_rng(0).normal(size=(200, 60))
    estimates = [stats.bootstrap(sample, resamples=300) for sample in samples]
    assert 0.89 < np.mean([e.low < 0 < e.high for e in estimates]) < 0.99


def test_bootstrap_pairs_its_samples_and_skips_gaps():
    x = np.arange(1.0, 21)
    assert stats.bootstrap(2 * x, x, statistic=lambda a, b: a.mean() / b.mean()) == (2, 2, 2)
    lone = stats.bootstrap([3, np.nan])
    assert lone.value == 3 and math.isnan(lone.low)
    assert stats.proportion([True] * 20) == pytest.approx((1, 20 / (20 + 1.96**2), 1), abs=1e-4)


@pytest.mark.parametrize("disjoint", [False, True])
def test_controls_are_matched_distinct_and_seeded(disjoint):
    circuit = ["m1", "m2", "a3.h0"]
    controls = stats.random_controls(circuit, POPULATION, 299, disjoint=disjoint)
    assert len({frozenset(c) for c in [*controls, circuit]}) == 300
    assert all(sorted(name[0] for name in set(c)) == ["a", "m", "m"] for c in controls)
    assert any(set(c) & set(circuit) for c in controls) != disjoint
    assert controls == stats.random_controls(set(circuit), POPULATION, 299, disjoint=disjoint)


def test_controls_run_out_rather_than_repeat():
    assert len(stats.random_controls(["m1"], POPULATION, 299)) == 11
    assert len(stats.random_controls(["m1"], POPULATION, 299, match_kinds=False)) == 59
    assert len(stats.random_controls([f"m{i}" for i in range(11)], POPULATION, 299, disjoint=True)) == 11
    with pytest.raises(cu.InputError, match="m99"):
        stats.random_controls(["m99"], POPULATION, 3)


def test_only_overlapping_controls_keep_random_circuits_at_five_percent():
    rng, mlps, alarms = np.random.default_rng(0), POPULATION[-12:], {False: [], True: []}
    for seed in range(300):
        effect = dict(zip(mlps, rng.normal(size=12), strict=True))
        circuit = list(rng.choice(mlps, 5, replace=False))
        for disjoint, found in alarms.items():
            controls = stats.random_controls(circuit, mlps, 19, disjoint=disjoint, seed=seed)
            totals = [sum(map(effect.get, names)) for names in [circuit, *controls]]
            found.append(stats.empirical_p(totals[0], totals[1:]) <= 0.05)
    assert np.mean(alarms[False]) < 0.09 and np.mean(alarms[True]) > 0.15


def test_p_values_follow_their_formulas():
    assert stats.empirical_p(2, [0, 1, 2, 3]) == 3 / 5
    x, y = np.array([1, 2, 4.0]), np.array([0, 0.5, 0.1, 0.2])
    a, b = x.var(ddof=1) / 3, y.var(ddof=1) / 4
    t, df = (x.mean() - y.mean()) / math.sqrt(a + b), (a + b) ** 2 / (a**2 / 2 + b**2 / 3)
    assert stats.welch_p(x, y) == pytest.approx(2 * scipy.stats.t.sf(t, df))
    assert math.isnan(stats.welch_p([1, 1], [0, 0]))
    np.testing.assert_allclose(
        stats.benjamini_hochberg([0.01, 0.04, np.nan, 0.03]), [0.04, 0.16 / 3, np.nan, 0.16 / 3]
    )


def test_correlation_is_pearsons_and_survives_samples_that_do_not_vary():
    a, b = np.random.default_rng(0).normal(size=(2, 50))
    found = stats.correlation(a, a + b)
    assert found.low < found.value == pytest.approx(np.corrcoef(a, a + b)[0, 1]) and found.value < found.high
    assert stats.correlation([0] * 5 + [1], [0] * 5 + [2]).value == pytest.approx(1)
    assert stats.correlation([0] * 5 + [1], [0] * 5 + [2]).low <= 0


def test_a_crossed_bootstrap_feels_both_seeds_and_items():
    noise = np.random.default_rng(0).normal(size=400)
    for table in (noise[None].repeat(3, 0), noise[:, None].repeat(3, 1)):
        value, low, high = stats.crossed_bootstrap(table)
        assert low < value < high and high - low == pytest.approx(3.92 * noise.std() / 20, rel=0.1)


def test_items_of_one_group_are_resampled_together():
    values = np.random.default_rng(0).normal(size=20)
    repeated = stats.crossed_bootstrap(values.repeat(5), np.arange(20).repeat(5))
    assert repeated == pytest.approx(stats.crossed_bootstrap(values))


def test_pearson_leaves_out_missing_pairs():
    assert stats.pearson([1, 2, np.nan, 4], [1, 3, 9, 2]) == pytest.approx(
        np.corrcoef([1, 2, 4], [1, 3, 2])[0, 1]
    )
    assert stats.pearson([0.1] * 3, [1, 3, 2]) == 0


def test_no_change_on_any_item_is_inconclusive():
    claims = cu.Claims()
    claims.add("It gains", "", stats.crossed_bootstrap(np.zeros((2, 9))), above=0)
    claims.add("It loses little", "", stats.crossed_bootstrap(np.zeros(9)), above=-0.05)
    assert claims.to_frame()[["value", "verdict"]].to_numpy().tolist() == [[0, "inconclusive"]] * 2


def test_balanced_rows_take_from_each_value_in_turn():
    rows = pd.DataFrame({"kind": list("aaaaaaabbbc")})
    assert stats.balanced(rows, "kind", 7).kind.value_counts().to_dict() == {"a": 3, "b": 3, "c": 1}
    assert sorted(stats.balanced(rows, "kind", 99, seed=1).index) == list(rows.index)


def coverage(draw, truth):
    return np.mean([low <= truth <= high for _, low, high in (draw() for _ in range(1000))])


@pytest.mark.parametrize("n", [2, 4, 10])
def test_intervals_cover_the_truth_on_few_rows(n):
    rng = np.random.default_rng(0)

    def faithfulness():
        gap = 3 + rng.normal(size=n)
        return stats.bootstrap(0.7 * gap + rng.normal(size=n), gap, statistic=stats.ratio, resamples=500)

    assert 0.92 <= coverage(lambda: stats.bootstrap(rng.normal(size=n), resamples=500), 0) < 0.98
    assert 0.92 <= coverage(faithfulness, 0.7) < 0.98


@pytest.mark.parametrize("n_seeds", [2, 3, 4])
def test_intervals_cover_the_truth_on_few_seeds(n_seeds):
    rng = np.random.default_rng(0)

    def draw():
        table = rng.normal(size=(n_seeds, 1)) + rng.normal(size=20) + rng.normal(size=(n_seeds, 20))
        return stats.crossed_bootstrap(table, resamples=200)

    assert 0.92 <= coverage(draw, 0) < 0.99


def test_a_correlations_interval_covers_the_truth_or_is_absent():
    rng = np.random.default_rng(0)
    assert (
        coverage(lambda: stats.correlation(x := rng.normal(size=8), 0.6 * x + 0.8 * rng.normal(size=8)), 0.6)
        >= 0.92
    )
    assert np.isnan(stats.correlation([1, 2, 3, 4], [1, 3, 2, 4]).low)


@pytest.mark.parametrize("missing", [np.nan, None, pd.NA])
def test_missing_values_are_left_out(missing):
    assert stats.proportion([missing, missing, 0, 0]) == stats.proportion([0, 0])
    for test in (stats.paired_change, stats.mcnemar_p):
        assert test([missing, 0, 1, 0], [0, missing, 1, 1]) == test([1, 0], [1, 1])
    assert stats.sign_flip_p([missing, 1, -2, 3]) == stats.sign_flip_p([1, -2, 3])
    assert stats.welch_p([missing, 1, 2], [3, 5]) == stats.welch_p([1, 2], [3, 5])
    with pytest.raises(cu.InputError, match="true or false"):
        stats.proportion([0.3, -0.2])
