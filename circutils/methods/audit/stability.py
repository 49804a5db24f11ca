"""Do a circuit's own parts matter alike on other pairs?"""

from itertools import combinations

import numpy as np
import pandas as pd

from circutils.stats import Estimate

_DRAWS = 40
SMALLEST_GROUP = 4


def overlap(a: np.ndarray, b: np.ndarray) -> float:
    """Jaccard's index for signed effects: 1 if they are equal, and 0 if no part helps or hurts in both."""
    shared = np.minimum(abs(a), abs(b))[a * b > 0].sum()
    either = np.maximum(abs(a), abs(b)).sum()
    return float(shared / either) if either > 0 else np.nan


def overlaps(effects: np.ndarray, groups: pd.Series, seed: int) -> pd.DataFrame:
    """Of the parts' mean `effects`, [parts, pairs]: between disjoint halves of the pairs, and between their groups.

    The floor shuffles the parts. The ceiling is for random groups of the same sizes, which differ only by chance.
    """
    rng, counts = np.random.default_rng(seed), groups.value_counts()

    def between(labels: np.ndarray, names: list[object]) -> float:
        means = [effects[:, labels == name].mean(1) for name in names]
        return float(np.mean([overlap(a, b) for a, b in combinations(means, 2)]))

    halves, mean = np.arange(len(groups)) % 2, effects.mean(1)
    draws = {
        "disjoint halves": [
            between(rng.permutation(halves), [0, 1]) for _ in range(_DRAWS * (len(groups) > 1))
        ],
        "floor": [overlap(mean, rng.permutation(mean)) for _ in range(_DRAWS)],
    }
    if len(large := counts.index[counts >= SMALLEST_GROUP].tolist()) > 1:
        draws["groups"] = [between(groups.to_numpy(), large)]
        draws["ceiling for groups"] = [between(rng.permutation(groups), large) for _ in range(_DRAWS)]
    rows = [
        pd.Series(values, dtype=float).quantile([0.5, 0.025, 0.975]).tolist() for values in draws.values()
    ]
    return pd.DataFrame(rows, pd.Index(draws, name="between"), Estimate._fields)
