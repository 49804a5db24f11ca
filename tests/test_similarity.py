import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import circutils as cu
from circutils import similarity, stats

PLANTED = [1, 2, 1, 3, 2, 1, 3, 3]


def planted(seed=0, noise=0.5):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(40_000, 4))[:, PLANTED] + noise * rng.normal(size=(40_000, 8)))


def test_measures_match_their_definitions_with_ties():
    table = planted().round(1)
    for measure in ("spearman", "pearson"):
        assert_allclose(similarity.similarities(table, measure), table.corr(measure), atol=1e-5)
    best = [set(table[i].abs().nlargest(300).index) for i in table]
    expected = [[len(a & b) / len(a | b) for a in best] for b in best]
    assert_allclose(similarity.similarities(table, "jaccard", top=300), expected)
    assert (similarity.jaccard("abc", "bcde"), similarity.containment("abcd", "bcde")) == (0.4, 0.75)
    with pytest.raises(cu.InputError, match="scores of 3 are all equal"):
        similarity.similarities(table.mul([1, 1, 1, 0, 1, 1, 1, 1]))


@pytest.mark.parametrize("linkage", ["single", "average"])
@pytest.mark.parametrize("measure", similarity.MEASURES)
def test_planted_families_are_recovered(measure, linkage):
    matrix = similarity.similarities(planted(noise=0.2), measure)
    assert list(similarity.families(matrix, 0.3, linkage)) == PLANTED
    counts = [similarity.families(matrix, alpha, linkage).max() for alpha in np.linspace(-0.1, 1, 20)]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (1, 8)


def test_families_are_chains_of_pairs_at_alpha_or_more():
    matrix = pd.DataFrame([[1, 0.6, 0], [0.6, 1, 0.7], [0, 0.7, 1]])
    assert [list(similarity.families(matrix, alpha)) for alpha in (0.6, 0.65)] == [[1, 1, 1], [1, 2, 2]]


def test_the_diagonal_never_enters_a_mean():
    labels = pd.MultiIndex.from_product([["a", "b"], range(3)])
    matrix = pd.DataFrame(np.kron([[0.4, 0.1], [0.1, 0.2]], np.ones((3, 3))), labels, labels)
    for diagonal in (1, 1e6):
        matrix = matrix.mask(np.eye(6, dtype=bool), diagonal)
        found = [similarity.stability(matrix, *which) for which in ((), ("a",), ("b", "b"), ("a", "b"))]
        assert found == pytest.approx([0.18, 0.4, 0.2, 0.1])


def test_relabelling_is_exact_and_finds_nothing_in_noise():
    rng, labels = np.random.default_rng(0), pd.MultiIndex.from_product([["a", "b"], range(5)])

    def p(signal):
        values = rng.normal(size=(200, 10)) + signal * rng.normal(size=(200, 2)).repeat(5, axis=1)
        return similarity.relabelling_p(
            similarity.similarities(pd.DataFrame(values, columns=labels)), "a", "b"
        )

    assert p(1) == pytest.approx(1 / 126)
    assert 0.35 < np.mean([p(0) for _ in range(30)]) < 0.65


def test_mantel_finds_a_link_unless_the_control_explains_it():
    def distances(x):
        return pd.DataFrame(np.abs(x - x[:, None]))

    x, other, jitter = np.random.default_rng(1).normal(size=(3, 12))
    r, p = similarity.mantel(distances(x), distances(x + 0.2 * jitter), distances(other))
    triangles = [distances(v).to_numpy()[np.triu_indices(12, 1)] for v in (x, x + 0.2 * jitter, other)]
    (_, ab, ac), (_, _, bc), _ = scipy.stats.spearmanr(triangles, axis=1).statistic
    assert r == pytest.approx((ab - ac * bc) / np.sqrt((1 - ac**2) * (1 - bc**2))) and p < 0.05
    draws = np.random.default_rng(0).normal(size=(12, 3, 12))  # linked only through the control
    nulls = [similarity.mantel(*map(distances, (c + 0.3 * a, c + 0.3 * b, c)))[1] for a, b, c in draws]
    assert 0.25 < np.mean(nulls) < 0.75
    assert np.isnan(similarity.mantel(distances(x), distances(0 * x), distances(other))).all()


def test_shuffled_heads_stay_in_their_layers_and_kinds():
    names = [
        f"a{i}.h{h}->a5.kv{g}<{kind}>" for h in range(4) for i in (0, 1) for g in (0, 1) for kind in "kv"
    ]
    scores = pd.Series(range(34), [*names, "m0->m1", "m0->m2"])
    (shuffled,) = similarity.shuffle_heads(scores, 1)
    origins = scores.index[shuffled]
    assert sorted(shuffled) == list(scores) and (shuffled != scores).sum() > 20
    assert [name[1] + name[-2:] for name in origins] == [name[1] + name[-2:] for name in scores.index]


def test_paired_tests_and_the_jackknife():
    x = np.array([0.3, 1.2, 0.7, 2.0, 0.1, 0.9])
    expected = scipy.stats.ttest_1samp(x, 0).confidence_interval()
    assert stats.jackknife(lambda parts: x[parts].mean(), 6) == pytest.approx((x.mean(), *expected))
    assert (stats.sign_flip_p(x), stats.sign_flip_p(-x)) == (1 / 64, 1)
    assert stats.mcnemar_p([1] * 6 + [0, 1] * 9, [0] * 6 + [0, 1] * 9) == pytest.approx(2 / 64)
    assert stats.mcnemar_p([1, 0], [1, 0]) == 1
    assert stats.paired_change([1] * 10, [1] * 10) == pytest.approx((0, -1.96 / 12, 1.96 / 12), abs=1e-4)
    before, after = np.random.default_rng(0).random((2, 2000)) < [[0.5], [0.7]]
    assert stats.paired_change(before, after) == pytest.approx(
        stats.bootstrap(1.0 * after - before), abs=0.003
    )
