"""Split pairs so that nothing is reported on a prompt that was used to select."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csgraph

from circutils.errors import InputError
from circutils.io.pairs import read_pairs
from circutils.io.tables import Table


def split_pairs(
    pairs: Table, *, fraction: float = 0.5, by_group: bool = False, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A random split into pairs to select on (about `fraction` of them) and pairs to report on.

    No clean prompt of the second side appears in the first, as clean or as corrupt. With `by_group`, each group
    stays on one side. Where pairs link most prompts together, as all ordered pairs of some countries do, the prompts
    are split anyway, and the first side leaves out the rows that would show it one of the second's.
    """
    table = read_pairs(pairs)
    codes, prompts = pd.factorize(pd.concat([table.clean, table.corrupt]))
    clean, corrupt = np.split(codes, 2)
    by_prompt = clean
    if by_group:
        if "group" not in table or table.group.isna().any():
            raise InputError("Splitting by group needs a `group` in every row: add one.")
        by_prompt = _linked(clean, pd.factorize(table.group)[0] + len(prompts))[clean]
    # A corrupt prompt that is no row's clean one, such as a common baseline, links nothing.
    unit_of = np.full(len(prompts), -1)
    unit_of[clean] = by_prompt
    mirrored = np.where(unit_of[corrupt] < 0, by_prompt, unit_of[corrupt])
    units = _linked(by_prompt, mirrored)[by_prompt]
    if np.bincount(units).max() > len(table) / 2:
        units = by_prompt

    units, distinct = pd.factorize(units)
    sizes = pd.Series(clean).groupby(units).nunique().to_numpy()
    is_first = _chosen(sizes, fraction, seed)[units]
    first = table[is_first & ~np.isin(corrupt, clean[~is_first])]
    if first.empty or not 0 < fraction < 1:
        raise InputError(
            f"Taking {fraction:.0%} of {len(distinct)} distinct prompts or groups leaves a side empty."
        )
    return first, table[~is_first]


def _chosen(sizes: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Random units, but never all, whose sizes add up to about this fraction."""
    ranks, wanted = np.random.default_rng(seed).permutation(len(sizes)), round(fraction * sizes.sum())
    cuts = []
    for order in (ranks, len(ranks) - 1 - ranks):  # a large unit may only fit from the other end
        count = np.abs(sizes[np.argsort(order)].cumsum() - wanted).argmin() + 1
        cuts.append(order < min(count, len(sizes) - 1))
    return min(cuts, key=lambda cut: abs(sizes[cut].sum() - wanted))


def _linked(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each number, its connected component, where each of `a` is linked to its counterpart in `b`."""
    size = max(a.max(), b.max()) + 1
    links = coo_array((np.ones(len(a)), (a, b)), shape=(size, size))
    return csgraph.connected_components(links, directed=False)[1]
