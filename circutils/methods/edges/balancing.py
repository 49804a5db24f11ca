"""Order a ranking's weak edges so that those left out of any large circuit have no net effect.

Thousands of weak edges mostly help a little, so a circuit without them falls short of the full model's mean. Here
helpful and harmful edges keep their own orders, and are merged so as to make up the shortfall measured at a few sizes.
This mends the mean; it does not lower the error on single pairs.
"""

from collections import deque

import numpy as np
import pandas as pd

from circutils.methods.circuits.runs import run_circuits
from circutils.methods.edges.tasks import Task
from circutils.results.circuits import Circuit

_MEASURED = 6  # sizes
_MOST_AHEAD = 3  # an edge does not pass one with under a third of its rank


def balanced(
    task: Task, pairs: pd.DataFrame, order: np.ndarray, effects: np.ndarray, n_fixed: int
) -> np.ndarray:
    """`order` numbers the edges from best to worst, and `effects` estimates each. The first `n_fixed` stay."""
    if n_fixed >= len(order):
        return order
    sizes = np.geomspace(n_fixed, len(order), _MEASURED + 1).round().astype(int)
    masks = [task.graph.prune(task.graph.matrix(np.argsort(order) < size)) for size in sizes[:-1]]
    (runs,) = run_circuits(
        task.model, pairs, [Circuit(mask, task.graph, "") for mask in masks], [task.metric]
    )
    shortfalls = [*(runs.full - runs.values).mean(1), 0]
    effects = effects[order]
    targets = effects.cumsum() + np.interp(np.log(np.arange(1, len(order) + 1)), np.log(sizes), shortfalls)

    ranks = np.arange(n_fixed, len(order))
    helpful, harmful = deque(ranks[effects[ranks] > 0].tolist()), deque(ranks[effects[ranks] <= 0].tolist())
    merged, total = list(range(n_fixed)), effects[:n_fixed].sum()
    for target in targets[n_fixed:]:
        wanted, other = (helpful, harmful) if total < target else (harmful, helpful)
        if not wanted or (other and wanted[0] > _MOST_AHEAD * other[0]):
            wanted = other
        merged.append(wanted.popleft())
        total += effects[merged[-1]]
    return order[merged]
