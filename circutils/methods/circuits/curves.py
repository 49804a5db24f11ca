"""Faithfulness against size, and the two areas by which the MIB benchmark (Mueller et al. 2025) sums it up."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from circutils.errors import InputError
from circutils.io.tables import Table
from circutils.methods.circuits.evaluation import evaluate_circuits
from circutils.methods.edges.selection import Ranking
from circutils.models.model import Model
from circutils.results.circuits import Circuit
from circutils.results.mib import ungrouped
from circutils.results.scores import Scores

MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


def faithfulness_curve(
    model: Model,
    pairs: Table,
    scores: Scores,
    budgets: Sequence[int] | None = None,
    *,
    method: str = "top",
    by: str = "magnitude",
    **options: Any,
) -> pd.DataFrame:
    """`evaluate_circuits` on `select_circuit` at each budget, with its `share` of all edges.

    The default budgets are the MIB benchmark's ten, from 0.1% of the edges to all of them.
    """
    ranking = Ranking(scores, by)
    total = int(ranking.graph.edges.sum())
    budgets = [int(share * total) for share in MIB_SHARES] if budgets is None else budgets
    curve = evaluate_circuits(model, pairs, {n: ranking.circuit(n, method) for n in budgets}, **options)
    return curve.rename_axis("budget").assign(share=np.minimum(curve.index / total, 1))


def curve_areas(curve: pd.DataFrame) -> dict[str, float]:
    """Trapezoids over the curve's `share` of edges: CPR is the area under it, and CMD that between it and 1."""
    curve = curve.sort_values("share")
    under, between = (float(np.trapezoid(y, curve.share)) for y in (curve.value, (1 - curve.value).abs()))
    return {"CPR": under, "CMD": between}


def mib_circuits(scores: Scores, by: str = "magnitude") -> dict[float, Circuit]:
    """The circuit at each of MIB's ten shares: the best `int(share × edges)`, pruned.

    As in MIB, an edge into a shared key or value counts once for each head.
    """
    ranking = Ranking(scores, by)
    theirs, ours = ungrouped(ranking.graph)
    counted = np.bincount(ours)[ranking.places[0]].cumsum()
    total = int(theirs.edges.sum())
    return {share: ranking.circuit(int((counted <= int(share * total)).sum())) for share in MIB_SHARES}


def mib_areas(model: Model, pairs: Table, entry: Scores | Sequence[Any], **options: Any) -> dict[str, float]:
    """MIB's CPR, with edges ranked by signed score, and its CMD, with edges ranked by magnitude.

    The `entry` is edge scores, or nine circuits from the smallest up. Options are those of `evaluate_circuits`.
    """

    def areas(circuits: Sequence[Any]) -> dict[str, float]:
        values = evaluate_circuits(model, pairs, dict(enumerate(circuits)), **options).value
        return curve_areas(pd.DataFrame({"share": MIB_SHARES, "value": [*values, 1.0]}))

    if not isinstance(entry, Scores):
        if len(entry) != len(MIB_SHARES) - 1:
            raise InputError(f"An entry has a circuit for each share of {MIB_SHARES[:-1]}: give nine.")
        return areas(entry)
    by_magnitude = areas(list(mib_circuits(entry).values())[:-1])
    if (entry.to_series() >= 0).all():
        return by_magnitude
    return by_magnitude | {"CPR": areas(list(mib_circuits(entry, "value").values())[:-1])["CPR"]}
