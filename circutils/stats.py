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
    """A statistic with its bootstrap interval. Several samples are paired: rows are resampled together.

    A percentile interval is too narrow on few rows, so each arm is stretched as Student's t stretches a normal one.
    """
    arrays = _complete(*samples)
    n = len(arrays[0])
    value = float(statistic(*arrays)) if n else math.nan
    if n < 2:
        return Estimate(value, math.nan, math.nan)
    # A resample on which the statistic is undefined leaves NaN bounds, which say so.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = stats.bootstrap(
            arrays,
            statistic,
            paired=True,
            method="percentile",
            confidence_level=confidence,
            n_resamples=resamples,
            batch=max(1, 4_000_000 // n),
            rng=seed,
        ).confidence_interval
    if not math.isfinite(high - low):
        return Estimate(value, math.nan, math.nan)
    below, above = (_stretch(n, confidence) * max(arm, 0) for arm in (value - low, high - value))
    return Estimate(value, float(value - below), float(value + above))


def _stretch(n: int, confidence: float) -> float:
    """The ratio of a t interval's width to that of the bootstrap's for the mean of `n` normal values."""
    level = (1 + confidence) / 2
    return math.sqrt(n / (n - 1)) * stats.t.ppf(level, n - 1) / stats.norm.ppf(level)


def _complete(*samples: ArrayLike) -> list[np.ndarray]:
    """Paired samples as numbers, without the rows in which any is missing."""
    arrays = [np.asarray(sample) for sample in samples]
    present = ~np.any([pd.isna(array) for array in arrays], axis=0)
    return [array[present].astype(float) for array in arrays]


def _outcomes(*samples: ArrayLike) -> list[np.ndarray]:
    """Paired samples of yes or no, without the rows in which any is missing."""
    arrays = _complete(*samples)
    if not np.isin(arrays, (0, 1)).all():
        raise InputError(
            "These values are not all true or false: compare them with a bound first, as in x > 0."
        )
    return [array.astype(bool) for array in arrays]


def crossed_bootstrap(
    table: ArrayLike, groups: ArrayLike | None = None, *, resamples: int = 2000, seed: int = 0
) -> Estimate:
    """The mean of a table of seeds by items, or of one row, with a 95% interval that allows for both.

    Items are resampled; those with the same label in `groups`, such as a document, together. Seeds are too few for
    that, and add the margin of a t interval in quadrature (Banerjee 1961). A table of zeros has no interval: that
    nothing changed on these items does not show that nothing would on others.
    """
    values = np.atleast_2d(np.asarray(table, dtype=float))
    present = ~np.isnan(values).any(0)
    labels = np.arange(values.shape[1]) if groups is None else np.asarray(groups)
    values, codes = values[:, present], pd.factorize(labels[present], use_na_sentinel=False)[0]
    if not values.any():
        return Estimate(0.0 if values.size else math.nan, math.nan, math.nan)
    totals, sizes = np.bincount(codes, values.mean(0)), np.bincount(codes)
    value, low, high = bootstrap(totals, sizes, statistic=ratio, resamples=resamples, seed=seed)
    margin = 0.0 if len(values) == 1 else stats.t.ppf(0.975, len(values) - 1) * stats.sem(values.mean(1))
    return Estimate(value, value - math.hypot(value - low, margin), value + math.hypot(high - value, margin))


def ratio(a: np.ndarray, b: np.ndarray, axis: int = -1) -> np.ndarray:
    """The ratio of two means, as a statistic for `bootstrap`."""
    return a.mean(axis) / b.mean(axis)


def proportion(successes: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The share of true values with its Wilson interval, which has width even when all values agree."""
    (values,) = _outcomes(successes)
    if not values.size:
        return Estimate(math.nan, math.nan, math.nan)
    low, high = stats.binomtest(int(values.sum()), values.size).proportion_ci(confidence, "wilson")
    return Estimate(float(values.mean()), float(low), float(high))


def paired_change(before: ArrayLike, after: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The change in the share of true values, with Agresti and Min's interval, which has width even if none changes."""
    first, second = _outcomes(before, after)
    steps = second.astype(float) - first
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
    """`pearson` with a bootstrap interval on Fisher's scale. Fewer than six pairs have none."""

    def fisher(x: np.ndarray, y: np.ndarray, axis: int = -1) -> np.ndarray:
        return np.arctanh(np.clip(pearson(x, y, axis), -1 + 1e-12, 1 - 1e-12))

    value, low, high = np.tanh(bootstrap(a, b, statistic=fisher)).tolist()
    return Estimate(value, low, high) if len(_complete(a, b)[0]) >= 6 else Estimate(value, math.nan, math.nan)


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
    strata: Iterable[Any] | None = None,
    disjoint: bool = False,
    seed: int = 0,
) -> list[list[str]]:
    """Up to `n` different random sets of the circuit's size, with as many of each kind as it has.

    `strata` gives each of the population another label to match on, such as its layer.

    No set is drawn twice and none is the circuit, so a circuit of one MLP in 30 gets 29 controls:
    repeats would make its p-value look smaller than the evidence allows. Sets may overlap the circuit,
    which keeps `empirical_p` exact. `disjoint` avoids the circuit wherever enough components remain.
    """
    members, listed = set(circuit), list(population)
    everything = list(dict.fromkeys(listed))
    if not members or not members <= set(everything):
        stray = listing(sorted(members - set(everything)))
        raise InputError(f"The circuit must be a non-empty part of the population, which lacks: {stray}.")
    if strata is None:
        strata = (parse(name).kind if match_kinds else "any" for name in listed)
    kinds = dict(zip(listed, strata, strict=True))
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
    (a,), (b,) = _complete(a), _complete(b)
    if min(a.size, b.size) < 2 or np.ptp(a) == np.ptp(b) == 0:
        return math.nan
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # one constant sample is fine
        return float(stats.ttest_ind(a, b, equal_var=False).pvalue)


def sign_flip_p(differences: ArrayLike, *, seed: int = 0) -> float:
    """One-sided: is the mean of independent paired differences above 0? Exact up to 13 of them."""
    options = {"permutation_type": "samples", "alternative": "greater", "rng": seed}
    return float(stats.permutation_test(_complete(differences), np.mean, **options).pvalue)


def mcnemar_p(a: ArrayLike, b: ArrayLike) -> float:
    """Exact and two-sided: do paired yes/no outcomes differ in their share of yeses?"""
    first, second = _outcomes(a, b)
    changed = int((first != second).sum())
    return float(stats.binomtest(int((first & ~second).sum()), changed).pvalue) if changed else 1.0


def benjamini_hochberg(p_values: ArrayLike) -> np.ndarray:
    """q-values for one family of tests. A NaN stays NaN, and still counts towards the family's size."""
    p = np.asarray(p_values, dtype=float)
    return np.where(np.isnan(p), np.nan, stats.false_discovery_control(np.nan_to_num(p, nan=1.0)))
