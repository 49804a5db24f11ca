"""Intervals, random controls and tests."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from circutils.errors import InputError, listing
from circutils.sites import parse


class Estimate(NamedTuple):
    """A value and its interval. The bounds are NaN where there is too little data for one."""

    value: float
    low: float
    high: float


def bootstrap(
    *samples: ArrayLike,
    statistic: Callable[..., Any] = np.mean,
    confidence: float = 0.95,
    resamples: int = 2000,
    seed: int = 0,
) -> Estimate:
    """A statistic with its percentile interval. Several samples are paired: rows are resampled together."""
    arrays = [np.asarray(sample, dtype=float) for sample in samples]
    complete = ~np.isnan(np.stack(arrays)).any(0)
    arrays = [array[complete] for array in arrays]
    if complete.sum() < 2:
        return Estimate(float(statistic(*arrays)) if complete.any() else math.nan, math.nan, math.nan)
    low, high = stats.bootstrap(
        arrays,
        statistic,
        paired=True,
        method="percentile",
        confidence_level=confidence,
        n_resamples=resamples,
        batch=max(1, 4_000_000 // len(arrays[0])),
        rng=seed,
    ).confidence_interval
    return Estimate(float(statistic(*arrays)), float(low), float(high))


def crossed_bootstrap(
    table: ArrayLike, groups: ArrayLike | None = None, *, resamples: int = 2000, seed: int = 0
) -> Estimate:
    """The mean of a table of seeds by items, or of one row, with a 95% interval from resampling both.

    Items with the same label in `groups`, such as a document, are resampled together. A table of zeros has no interval:
    that nothing changed on these items does not show that nothing would on others.
    """
    values, rng = np.atleast_2d(np.asarray(table, dtype=float)), np.random.default_rng(seed)
    if not values.any():
        return Estimate(0.0 if values.size else math.nan, math.nan, math.nan)
    codes = np.arange(values.shape[1]) if groups is None else pd.factorize(np.asarray(groups))[0]
    sums = np.array([np.bincount(codes, row) for row in values])
    rows, columns = (rng.multinomial(n, np.full(n, 1 / n), resamples) / n for n in sums.shape)
    low, high = np.quantile((rows @ sums * columns).sum(1) / (columns @ np.bincount(codes)), [0.025, 0.975])
    return Estimate(float(values.mean()), float(low), float(high))


def proportion(successes: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The share of true values with its Wilson interval, which has width even when all values agree."""
    values = np.asarray(successes, dtype=bool)
    if not values.size:
        return Estimate(math.nan, math.nan, math.nan)
    low, high = stats.binomtest(int(values.sum()), values.size).proportion_ci(confidence, "wilson")
    return Estimate(float(values.mean()), float(low), float(high))


def paired_change(before: ArrayLike, after: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The change in the share of true values, with Agresti and Min's interval, which has width even if none changes."""
    steps = np.asarray(after, dtype=bool).astype(float) - np.asarray(before, dtype=bool)
    if not steps.size:
        return Estimate(math.nan, math.nan, math.nan)
    n, net = steps.size + 2, steps.sum()
    margin = stats.norm.ppf((1 + confidence) / 2) * math.sqrt(np.abs(steps).sum() + 1 - net**2 / n)
    return Estimate(
        float(steps.mean()), max(-1.0, float(net - margin) / n), min(1.0, float(net + margin) / n)
    )


def pearson(a: ArrayLike, b: ArrayLike, axis: int = -1) -> Any:
    """Pearson's r over the pairs without a NaN. A sample that does not vary counts as uncorrelated."""
    x, y = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    complete = ~np.isnan(x + y)
    count = np.maximum(complete.sum(axis, keepdims=True), 1)
    x, y = (np.where(complete, v - v.sum(axis, keepdims=True, where=complete) / count, 0) for v in (x, y))
    spread = np.sqrt((x * x).sum(axis) * (y * y).sum(axis))
    return (x * y).sum(axis) / np.where(spread > 0, spread, np.inf)


def correlation(a: ArrayLike, b: ArrayLike) -> Estimate:
    """`pearson` with a bootstrap interval."""
    return bootstrap(a, b, statistic=pearson)


def jackknife(statistic: Callable[[list[int]], float], parts: int, confidence: float = 0.95) -> Estimate:
    """A statistic of `parts` independent parts of the data, with a t interval from leaving out each in turn.

    `statistic` takes the numbers of the parts to use. Unlike a bootstrap, this never compares a part with itself.
    """
    value = float(statistic(list(range(parts))))
    without = np.array([statistic([j for j in range(parts) if j != i]) for i in range(parts)])
    margin = float(stats.t.ppf((1 + confidence) / 2, parts - 1) * without.std() * math.sqrt(parts - 1))
    return Estimate(value, value - margin, value + margin)


def estimates(
    samples: pd.DataFrame | Mapping[Any, ArrayLike], estimate: Callable[..., Estimate] = bootstrap
) -> pd.DataFrame:
    """A row of `value`, `low` and `high` for each column of `samples`."""
    table = pd.DataFrame(samples)
    return pd.DataFrame([estimate(column) for column in table.to_numpy().T], table.columns, Estimate._fields)


def balanced(rows: pd.DataFrame, by: str, n: int, *, seed: int = 0) -> pd.DataFrame:
    """Up to `n` rows in a random order that takes from each value of the column `by` in turn."""
    shuffled = rows.sample(frac=1, random_state=seed)
    return shuffled.iloc[np.argsort(shuffled.groupby(by).cumcount(), kind="stable")[:n]]


def random_controls(
    circuit: Iterable[str],
    population: Iterable[str],
    n: int,
    *,
    match_kinds: bool = True,
    disjoint: bool = False,
    seed: int = 0,
) -> list[list[str]]:
    """Up to `n` different random sets of the circuit's size, with as many heads and MLPs as it has.

    No set is drawn twice and none is the circuit, so a circuit of one MLP in 30 gets 29 controls:
    repeats would make its p-value look smaller than the evidence allows. Sets may overlap the circuit,
    which keeps `empirical_p` exact. `disjoint` avoids the circuit wherever enough components remain.
    """
    members, everything = set(circuit), list(dict.fromkeys(population))
    if not members or not members <= set(everything):
        stray = listing(sorted(members - set(everything)))
        raise InputError(f"The circuit must be a non-empty part of the population, which lacks: {stray}.")
    kinds = {name: parse(name).kind if match_kinds else "any" for name in everything}
    draws = []
    for kind, count in sorted(Counter(kinds[name] for name in members).items()):
        pool = [name for name in everything if kinds[name] == kind]
        outside = [name for name in pool if name not in members]
        draws.append((outside if disjoint and len(outside) >= count else pool, count))
    possible = math.prod(math.comb(len(pool), count) for pool, count in draws)
    possible -= members <= {name for pool, _ in draws for name in pool}
    rng, found = np.random.default_rng(seed), dict[frozenset[str], list[str]]()
    while len(found) < min(n, possible):
        control = [
            pool[i] for pool, count in draws for i in sorted(rng.choice(len(pool), count, replace=False))
        ]
        if set(control) != members:
            found[frozenset(control)] = control
    return list(found.values())


def empirical_p(observed: float, controls: ArrayLike) -> float:
    """One-sided: (1 + controls at least as large) / (1 + controls). Its floor is 1 / (1 + controls)."""
    values = np.asarray(controls, dtype=float)
    if np.isnan(observed) or np.isnan(values).any():
        return math.nan
    return (1 + int((values >= observed).sum())) / (1 + values.size)


def welch_p(a: ArrayLike, b: ArrayLike) -> float:
    """The two-sided p-value of Welch's t-test; NaN where neither sample varies."""
    a, b = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    if min(a.size, b.size) < 2 or np.ptp(a) == np.ptp(b) == 0:
        return math.nan
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # one constant sample is fine
        return float(stats.ttest_ind(a, b, equal_var=False).pvalue)


def sign_flip_p(differences: ArrayLike, *, seed: int = 0) -> float:
    """One-sided: is the mean of independent paired differences above 0? Exact up to 13 of them."""
    options = {"permutation_type": "samples", "alternative": "greater", "rng": seed}
    return float(stats.permutation_test([np.asarray(differences, dtype=float)], np.mean, **options).pvalue)


def mcnemar_p(a: ArrayLike, b: ArrayLike) -> float:
    """Exact and two-sided: do paired yes/no outcomes differ in their share of yeses?"""
    a, b = np.asarray(a, dtype=bool), np.asarray(b, dtype=bool)
    return (
        float(stats.binomtest(int((a & ~b).sum()), changed).pvalue)
        if (changed := int((a != b).sum()))
        else 1.0
    )


def benjamini_hochberg(p_values: ArrayLike) -> np.ndarray:
    """q-values for one family of tests. A NaN stays NaN, and still counts towards the family's size."""
    p = np.asarray(p_values, dtype=float)
    return np.where(np.isnan(p), np.nan, stats.false_discovery_control(np.nan_to_num(p, nan=1.0)))
