"""Is a circuit sufficient, and is it necessary?"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from circutils.engine.checking import reading
from circutils.engine.metrics import METRICS, Metric, MetricLike, evaluate
from circutils.engine.progress import progress
from circutils.errors import InputError
from circutils.io.tables import Table
from circutils.methods.edges.runs import run_circuit
from circutils.methods.edges.selection import Ranking
from circutils.methods.edges.tasks import Paired, Task
from circutils.models.model import Model
from circutils.results.circuit_files import read_circuit
from circutils.results.scores import Scores
from circutils.stats import bootstrap, ratio

MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


class Faithfulness(NamedTuple):
    """Shares of the gap between the full model's mean metric and the empty circuit's."""

    value: float
    low: float  # of a 95% bootstrap interval over pairs
    high: float
    error: float  # mean over pairs of |M(circuit) − M(full model)|, as a share of the gap
    kl: float  # KL(full model ‖ circuit) at the next token, in nats
    metric: float  # the circuit's mean metric, in its own units
    size: int  # edges
    pairs: int


def evaluate_circuits(
    model: Model,
    pairs: Table,
    circuits: Mapping[Any, Any],
    *,
    metric: MetricLike = "logit_diff",
    ablation: str = "corrupt",
    knockout: bool = False,
    unequal: str = "refuse",
    batch_size: int | None = None,
) -> pd.DataFrame:
    """A row of `Faithfulness` for each labelled circuit. They share the recorded runs.

    `value` is (M(circuit) − M(empty)) / (M(full) − M(empty)) on means, unclipped. With `knockout`, the
    circuit is removed from the full model instead, and `value` is the share of the gap that is lost.

    An absent edge carries its source's output on the `"corrupt"` prompt; its `"mean"` at that position over
    the corrupt prompts of that length; or `"zero"`.
    """
    task = Task(model, pairs, metric, unequal, ablation)
    masks = [read_circuit(model, circuit).mask for circuit in circuits.values()]
    run = [
        task.graph.edges,
        task.graph.empty(),
        *(task.graph.edges & ~mask if knockout else mask for mask in masks),
    ]
    values, kls = np.empty((2, len(run), len(task.table)))
    with reading(model, task.examples):
        for paired in task.batches(batch_size):
            values[:, paired.rows], kls[:, paired.rows] = measure_masks(
                task, paired, run, [task.metric, METRICS["kl"]]
            )
    full, empty = values[:2]
    if abs(gap := (full - empty).mean()) <= 1e-5 * np.abs(values[:2]).mean():
        raise InputError(
            "The metric is the same with all edges as with none, so there is nothing to explain: check the pairs."
        )
    rows = []
    for mask, value, kl in zip(masks, values[2:], kls[2:], strict=True):
        share = bootstrap(full - value if knockout else value - empty, full - empty, statistic=ratio)
        error = np.abs(value - full).mean() / abs(gap)
        rows.append(
            Faithfulness(
                *share,
                float(error),
                max(0.0, -float(kl.mean())),
                float(value.mean()),
                int(mask.sum()),
                len(value),
            )
        )
    return pd.DataFrame(rows, pd.Index(list(circuits)), Faithfulness._fields)


def measure_masks(task: Task, paired: Paired, masks: Any, metrics: Sequence[Metric]) -> np.ndarray:
    """Each metric on one batch, with each mask's edges: [metrics, masks, rows]."""
    reads, found = paired.readout.batch.reads, []
    ends: Iterator[torch.Tensor] = (
        run_circuit(task, paired, mask)[:, :, -reads:].clone() for mask in progress(masks, "circuit")
    )
    while some := list(islice(ends, 16)):  # logits are cheaper for several runs at once
        readout = paired.readout.with_residual(torch.cat([end.to(some[0].device) for end in some], dim=1))
        found.append([evaluate(metric, readout).T for metric in metrics])
    return np.concatenate(found, axis=1)


def faithfulness(model: Model, pairs: Table, circuit: Any, **options: Any) -> Faithfulness:
    """How much of the behaviour the circuit alone keeps: 1 is all. Options as in `evaluate_circuits`."""
    return Faithfulness(**evaluate_circuits(model, pairs, {"": circuit}, **options).to_dict("records")[0])


def knockout(model: Model, pairs: Table, circuit: Any, **options: Any) -> Faithfulness:
    """How much of the behaviour goes when just the circuit is removed: 1 is all."""
    return faithfulness(model, pairs, circuit, knockout=True, **options)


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
    """MIB's areas over the share of edges (Mueller et al. 2025): CPR under the curve, CMD between it and 1."""
    curve = curve.sort_values("share")
    return {
        name: float(np.trapezoid(y, curve.share))
        for name, y in (("CPR", curve.value), ("CMD", (1 - curve.value).abs()))
    }
