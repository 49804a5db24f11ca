"""How alike are circuits? Overlap of sets, similarity of score vectors, and the families that it defines.

A soft circuit (Sun 2025, arXiv 2505.24731) is a column of scores over all edges or nodes.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy import stats
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from circutils.errors import InputError, choose, listing

MEASURES = ("spearman", "pearson", "jaccard")
_CHUNK = 1 << 14  # scores summed in float32 before they join a float64 total


class PerPair(Protocol):
    """What `Scores` offers: a column of scores for each pair or group."""

    @property
    def per_pair(self) -> pd.DataFrame: ...


def jaccard(a: Iterable[Any], b: Iterable[Any]) -> float:
    """The share of the members of either circuit that both have, from 0 to 1. NaN if both are empty."""
    a, b = set(a), set(b)
    return len(a & b) / len(a | b) if a | b else np.nan


def containment(a: Iterable[Any], b: Iterable[Any]) -> float:
    """The share of `a` that is also in `b`. NaN if `a` is empty."""
    a = set(a)
    return len(a & set(b)) / len(a) if a else np.nan


def shuffle_heads(scores: pd.Series, n: int, *, seed: int = 0) -> Iterator[pd.Series]:
    """`n` copies of the scores of heads or edges, each shuffled among those of the same layers and kind: a floor."""
    strata, rng = (
        pd.factorize(scores.index.str.replace(r"\.(h|kv)\d+", "", regex=True))[0],
        np.random.default_rng(seed),
    )
    places = np.argsort(np.argsort(strata, kind="stable"))
    for _ in range(n):
        yield pd.Series(scores.to_numpy()[np.argsort(strata + rng.random(len(strata)))][places], scores.index)


def similarities(
    circuits: pd.DataFrame | PerPair, measure: str = "spearman", *, top: int = 200
) -> pd.DataFrame:
    """The similarity of every two columns: `"spearman"` or `"pearson"` of the signed scores, ties averaged, or
    the `"jaccard"` overlap of the `top` largest in magnitude. Memory: one more float32 copy of the scores.
    """
    choose("measure", measure, MEASURES)
    table = circuits if isinstance(circuits, pd.DataFrame) else circuits.per_pair
    vectors = np.zeros(table.shape[::-1], dtype=np.float32)
    for vector, (label, column) in zip(vectors, table.items(), strict=True):
        values = column.to_numpy(np.float32 if column.dtype == np.float32 else float)
        if not 0 < np.ptp(values) < np.inf:
            raise InputError(
                f"The scores of {label!r} are all equal, or incomplete: there is nothing to compare."
            )
        if measure == "jaccard":
            vector[np.argsort(-np.abs(values), kind="stable")[:top]] = 1
        else:
            vector[:] = _ranks(values) if measure == "spearman" else stats.zscore(values.astype(float))
    parts = np.array_split(vectors, len(table) // _CHUNK + 1, axis=1)
    products = np.sum([part @ part.T for part in parts], axis=0, dtype=float)
    own = products.diagonal()
    scale = own + own[:, None] - products if measure == "jaccard" else np.sqrt(own * own[:, None])
    return pd.DataFrame((products / scale).clip(-1, 1), table.columns, table.columns)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ranks from −½ to ½. Ties get their mean rank, which needs no stable sort."""
    order, ranks = values.argsort(), np.empty(len(values), np.float32)
    bounds = np.flatnonzero(np.diff(values[order], prepend=np.float32(-np.inf), append=np.float32(np.inf)))
    ranks[order] = np.repeat((bounds[:-1] + bounds[1:]) / (2 * len(values)) - 0.5, np.diff(bounds))
    return ranks


def stability(matrix: pd.DataFrame, rows: Any = slice(None), columns: Any = None) -> float:
    """The mean similarity of distinct circuits: all, those labelled `rows`, or `rows` against `columns`.

    No circuit is ever compared with itself. A model is ε-stable on subtasks whose stability exceeds ε.
    """
    others = matrix.mask(np.eye(len(matrix), dtype=bool)).loc[rows, rows if columns is None else columns]
    return float(np.nanmean(others))


def family_tree(matrix: pd.DataFrame, linkage: str = "single") -> np.ndarray:
    """A scipy linkage of the circuits, at distance 1 − similarity."""
    choose("linkage", linkage, ("single", "average", "complete"))
    return hierarchy.linkage(squareform(1 - matrix.to_numpy(), checks=False), linkage)


def families(matrix: pd.DataFrame, alpha: float, linkage: str = "single") -> pd.Series:
    """Each circuit's family, numbered from 1 in order of appearance.

    Two circuits are α-equivalent if their similarity is `alpha` or more. Under single linkage, a family is
    everything joined by a chain of such pairs.
    """
    found = hierarchy.fcluster(family_tree(matrix, linkage), 1 - alpha, "distance")
    return pd.Series(pd.factorize(found)[0] + 1, matrix.index, name="family")


def relabelling_p(matrix: pd.DataFrame, a: Any, b: Any, *, seed: int = 0) -> float:
    """Are circuits more alike within the groups labelled `a` and `b` than across them? One-sided.

    Whole circuits are relabelled, so they must come from disjoint data. Exact up to 9,999 relabellings.
    """
    place = pd.Series(range(len(matrix)), matrix.index)
    groups, values = [np.atleast_1d(place.loc[labels]) for labels in (a, b)], matrix.to_numpy()
    if min(map(len, groups)) < 2 or set(groups[0]) & set(groups[1]):
        raise InputError(f"The groups {listing([a, b])} need two circuits each, and none in common.")

    def gap(x: np.ndarray, y: np.ndarray) -> float:
        # One circuit measured with unequal noise gives the geometric mean across, not the arithmetic one.
        within = [max(0, squareform(values[np.ix_(i, i)], checks=False).mean()) for i in (x, y)]
        return np.sqrt(np.prod(within)) - values[np.ix_(x, y)].mean()

    return float(stats.permutation_test(groups, gap, alternative="greater", rng=seed).pvalue)


def mantel(a: pd.DataFrame, b: pd.DataFrame, control: pd.DataFrame, *, seed: int = 0) -> tuple[float, float]:
    """The rank correlation of two matrices off their diagonals, given a third, and its one-sided p-value.

    Pairs that share a member are not independent, so whole members are permuted (Mantel 1967).
    """
    x, y, z = (stats.rankdata(squareform(m.to_numpy(float), checks=False)) for m in (a, b, control))
    design = np.column_stack([np.ones_like(z), z])
    x, y = (ranks - design @ np.linalg.lstsq(design, ranks)[0] for ranks in (x, y))
    if min(x.std(), y.std()) < 1e-9:
        return np.nan, np.nan
    square = squareform(x / (np.linalg.norm(x) * np.linalg.norm(y)))

    rows, columns = np.triu_indices(len(a), 1)

    def r(order: np.ndarray, axis: int) -> np.ndarray:
        return square[order[..., rows], order[..., columns]] @ y

    test = stats.permutation_test(
        [np.arange(len(a))], r, batch=500, permutation_type="pairings", alternative="greater", rng=seed
    )
    return float(test.statistic), float(test.pvalue)
