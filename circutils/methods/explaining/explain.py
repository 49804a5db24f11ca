"""Explain a circuit.

1. Split the pairs. On one half, measure each node's effect, what it reads and what it writes.
2. Group the nodes that act alike, and describe each group in those terms.
3. On the other half, test each description in the full model, and measure faithfulness by size.
"""

from typing import Any, cast

import numpy as np
import pandas as pd

from circutils.engine.checking import reading
from circutils.engine.metrics import MetricLike
from circutils.engine.spans import texts_of
from circutils.errors import InputError
from circutils.io.splits import split_pairs
from circutils.io.tables import Table
from circutils.methods.circuits.runs import run_circuits
from circutils.methods.edges.tasks import Task
from circutils.methods.explaining import groups, members
from circutils.methods.explaining.links import links_of
from circutils.methods.explaining.reading import chief_sources, sources_of
from circutils.methods.explaining.writing import writes_of
from circutils.methods.paired import FoundSpans, Pairs, Spans
from circutils.models.model import Model
from circutils.results.circuit_files import read_circuit
from circutils.results.circuits import Circuit
from circutils.results.graph import SpanGraph
from circutils.results.links import Node
from circutils.results.mechanisms import Mechanism, Shown
from circutils.sites import parse
from circutils.stats import bootstrap

_FEWEST_PROMPTS, _DESCRIBED_ON, _TESTED_ON = 8, 24, 48
_SIZES, _EXAMPLES = 6, 4
_COLUMNS = [
    "component",
    "span",
    "attends_to",
    "attention",
    "through",
    "effect",
    "in_circuit",
    "writes",
    "promotes",
    "suppresses",
    "group",
]


def explain(
    model: Model,
    pairs: Table,
    circuit: Any,
    *,
    spans: Spans = "auto",
    metric: MetricLike = "logit_diff",
    unequal: str = "refuse",
    seed: int = 0,
) -> Mechanism:
    """Each node's role in a circuit of edges or neurons, and groups of like nodes with tested descriptions.

    Give pairs that the circuit was not found on. Up to 24 distinct prompts describe it, and up to 48 others test that.
    `spans` is for a circuit that has none of its own. Cost: a patched run for each node, and four for each group.
    """
    spans = "auto" if spans is None else spans
    given = read_circuit(model, circuit, graph=lambda: Task(model, pairs, metric, unequal, spans=spans).graph)
    kind = Task if isinstance(given, Circuit) else Pairs
    if isinstance(given, Circuit) and isinstance(given.graph, SpanGraph):
        spans = given.graph
    whole = kind(model, pairs, metric, unequal, spans=spans)
    describing, testing = _halves(whole, seed)
    if isinstance(given, Circuit):
        own = members.of_edges(cast(Task, describing), given)
    else:
        own = members.of_neurons(describing, given)

    heads = [node for node in own.nodes if parse(node.component).kind == "z"]
    roles, sources, gap = _described(describing, own, heads)

    sizes = np.unique(np.linspace(0, len(own.circuit), _SIZES + 1)[1:].round().astype(int).clip(1)).tolist()
    (runs,) = run_circuits(model, testing.table, list(map(own.first, sizes)), [metric])
    runs.expect_gap()
    curve = pd.DataFrame(
        [runs.share(values - runs.empty) for values in runs.values], pd.Index(sizes, name="budget")
    )
    tests, table = groups.trials(testing, roles, sources, abs(runs.gap)), groups.described(roles)
    table["effect"] = table.sign * tests.effect.xs("acts there", level="test")
    return Mechanism(
        circuit=own.circuit,
        spans=whole.spans,
        roles=roles,
        groups=table,
        tests=tests,
        sources=sources,
        effects=own.effects.rename("effect") / gap,
        curve=curve.assign(error=runs.errors, pairs=len(testing.table)),
        gap=bootstrap(runs.full - runs.empty),
        n_given=len(given),
        examples=[_shown(testing, row, heads) for row in range(min(_EXAMPLES, len(testing.table)))],
    )


def _described(
    task: Pairs, own: members.Members, heads: list[Node]
) -> tuple[pd.DataFrame, pd.DataFrame, float]:
    """The roles, the heads' sources, and the size of the gap. Dividing by its sign too would turn every role around."""
    (runs,) = run_circuits(task.model, task.table, [own.first(0)], [task.metric])
    runs.expect_gap()
    gap = abs(runs.gap)
    sources = sources_of(task, heads, gap)
    roles = writes_of(task, own.nodes, gap).merge(chief_sources(sources), how="left")
    roles = roles.fillna({"attends_to": "", "through": ""})
    roles["effect"] = groups.effects_of(task, own.nodes) / gap
    roles["in_circuit"] = members.inside(task, own) / gap
    roles["group"] = groups.numbers_of(roles)
    return groups.in_order(roles)[_COLUMNS], sources, gap


def _halves[T: Pairs](whole: T, seed: int) -> tuple[T, T]:
    if whole.metric.needs_clean:
        raise InputError(
            "KL has no gradient on the clean run, and no sign: explain by a metric of the answers."
        )
    table = whole.table[whole.table.clean != whole.table.corrupt].reset_index(drop=True)
    if (n := table.clean.nunique()) < _FEWEST_PROMPTS:
        raise InputError(
            f"There are {n} distinct clean prompts to describe and test on: give {_FEWEST_PROMPTS} or more."
        )
    first, second = split_pairs(table, fraction=min(0.5, _DESCRIBED_ON / n), seed=seed)
    found = FoundSpans(whole.rule, whole.spans)
    describing, testing = (
        type(whole)(whole.model, rows.drop_duplicates("clean")[:most], whole.metric, "refuse", spans=found)
        for rows, most in ((first, _DESCRIBED_ON), (second, _TESTED_ON))
    )
    return describing, testing


def _shown(task: Pairs, row: int, heads: list[Node]) -> Shown:
    e, names = task.examples[row], [task.spans[at] for at in task.token_spans[row]]
    attention = dict[Node, list[float]]()
    with reading(task.model, task.examples):
        for head, effects, spans in (
            links_of(task, [row], sorted({parse(node.component) for node in heads})) if heads else ()
        ):
            for node in (node for node in heads if node.component == head.name() and node.span in names):
                queries = spans[0, : len(names), task.spans.index(node.span)] > 0
                attention[node] = effects[0, 0, : len(names), : len(names)][queries].mean(0).tolist()
    tokens = [task.model.tokenizer.decode([i]) for i in e.clean]
    return Shown(tokens, names, dict(reversed(texts_of(task.model, e, tuple(names)))), attention)
