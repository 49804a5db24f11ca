"""Is a circuit sufficient, and is it necessary?"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import pandas as pd

from circutils.engine.metrics import MetricLike
from circutils.io.tables import Table
from circutils.methods.circuits.runs import run_circuits
from circutils.methods.edges.tasks import Task
from circutils.methods.paired import Spans
from circutils.models.model import Model
from circutils.results.circuit_files import read_circuit
from circutils.results.circuits import Circuit, Neurons


class Faithfulness(NamedTuple):
    """Shares of the gap between the full model's mean metric and the empty circuit's."""

    value: float
    low: float  # of a 95% bootstrap interval over distinct clean prompts
    high: float
    error: float  # mean over pairs of |M(circuit) − M(full model)|, as a share of the gap
    kl: float  # KL(full model ‖ circuit) at the next token, in nats
    metric: float  # the circuit's mean metric, in its own units
    size: int  # edges or neurons
    pairs: int


def evaluate_circuits(
    model: Model,
    pairs: Table,
    circuits: Mapping[Any, Any],
    *,
    metric: MetricLike = "logit_diff",
    ablation: str = "corrupt",
    knockout: bool = False,
    spans: Spans = None,
    unequal: str = "refuse",
    batch_size: int | None = None,
) -> pd.DataFrame:
    """A row of `Faithfulness` for each labelled circuit. They share the recorded runs.

    `value` is (M(circuit) − M(empty)) / (M(full) − M(empty)) on means, unclipped. With `knockout`, the
    circuit is removed from the full model instead, and `value` is the share of the gap that is lost.

    An absent edge carries its source's output on the `"corrupt"` prompt; its `"mean"` at that position over
    the corrupt prompts of that length; or `"zero"`. An absent neuron carries its corrupt value.

    A circuit with spans knows how to find them. `spans` is for bare names, such as `a9.h9->logits@end`.
    """
    graph = cache(lambda: Task(model, pairs, metric, unequal, spans=spans).graph)
    given = [read_circuit(model, circuit, graph=graph) for circuit in circuits.values()]
    run = list(map(_complement, given)) if knockout else given
    runs, divergences = run_circuits(model, pairs, run, [metric, "kl"], ablation, unequal, batch_size)
    runs.expect_gap()
    rows = [
        Faithfulness(
            *runs.share(runs.full - values if knockout else values - runs.empty),
            error=float(error),
            kl=max(0.0, -float(kl.mean())),
            metric=float(values.mean()),
            size=len(circuit),
            pairs=len(values),
        )
        for circuit, values, error, kl in zip(
            given, runs.values, runs.errors, divergences.values, strict=True
        )
    ]
    return pd.DataFrame(rows, pd.Index(list(circuits)), Faithfulness._fields)


def _complement(circuit: Circuit | Neurons) -> Circuit | Neurons:
    others = ~circuit.mask & circuit.graph.edges if isinstance(circuit, Circuit) else ~circuit.mask
    return replace(circuit, mask=others)


def faithfulness(model: Model, pairs: Table, circuit: Any, **options: Any) -> Faithfulness:
    """How much of the behaviour the circuit alone keeps: 1 is all. Options as in `evaluate_circuits`."""
    return Faithfulness(**evaluate_circuits(model, pairs, {"": circuit}, **options).to_dict("records")[0])


def knockout(model: Model, pairs: Table, circuit: Any, **options: Any) -> Faithfulness:
    """How much of the behaviour goes when just the circuit is removed: 1 is all."""
    return faithfulness(model, pairs, circuit, knockout=True, **options)
