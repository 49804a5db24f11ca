"""Group nodes that act alike, describe each group by what was measured, and test that description on other pairs."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import pandas as pd

from circutils.engine.changes import Force, swap
from circutils.engine.edits import Edit
from circutils.engine.positions import Place, Selection
from circutils.engine.spans import END, START
from circutils.methods.paired import Pairs
from circutils.results.claims import judge
from circutils.results.links import Node
from circutils.sites import parse
from circutils.stats import Estimate, bootstrap

_KINDS = {"z": "heads", "mlp": "MLPs", "neuron": "neurons"}
_DIRECT = 0.5  # of an effect
_BLOCKED = Force(1e-6)


def effects_of(task: Pairs, nodes: Sequence[Node]) -> np.ndarray:
    """The mean fall in the metric when each node alone is corrupted, at its span, in the full model."""
    places = {span: Place(_tokens(task, [span])) for span in task.spans}
    edits = [Edit(frozenset([parse(node.component)]), swap, places[node.span]) for node in nodes]
    before, after = task.experiment.run(edits, None, donors=task.experiment.prompts("corrupt"))
    return (before - after).mean(1)


def _tokens(task: Pairs, spans: Collection[str]) -> list[Selection]:
    """As for edges, the end takes in the tokens of an answer."""
    if list(spans) == [END]:
        return [slice(len(own) - 1, None) for own in task.token_spans]
    numbers = [task.spans.index(span) for span in spans]
    return [tuple(np.flatnonzero(np.isin(own, numbers)).tolist()) for own in task.token_spans]


def _chief_effects(table: pd.DataFrame) -> pd.Series:
    """What is written, where that is much of the effect. Backups can hide a head's total effect, and even reverse it."""
    return table.writes.where(table.writes.abs() > _DIRECT * table.effect.abs(), table.effect)


def numbers_of(roles: pd.DataFrame) -> pd.Series:
    """Each node's group, from 1 for the strongest. A group's nodes share their kind, span, source and sign."""
    kinds, effects = pd.Series([parse(name).kind for name in roles.component]), _chief_effects(roles)
    keys = roles.groupby([kinds, roles.span, roles.attends_to, effects >= 0]).ngroup()
    totals = effects.groupby(keys).sum().abs()
    return keys.map(totals.rank(method="first", ascending=False).astype(int))


def in_order(roles: pd.DataFrame) -> pd.DataFrame:
    """By group, and within it from the strongest."""
    strongest_first = roles.loc[_chief_effects(roles).abs().sort_values(ascending=False).index]
    return strongest_first.sort_values("group", kind="stable", ignore_index=True)


def described(roles: pd.DataFrame) -> pd.DataFrame:
    rows = {}
    for number, own in roles.groupby("group"):
        kind, (span, source) = _KINDS[parse(own.component.iloc[0]).kind], own[["span", "attends_to"]].iloc[0]
        total = _chief_effects(own).sum()
        if abs(own.writes.sum()) > _DIRECT * abs(total):
            does = "promote the answer" if total >= 0 else "suppress the answer"
        else:
            does = f"{'help' if total >= 0 else 'hurt'} through later layers"
        reads = f"read ‘{source}’ and " if source else ""
        description = f"At ‘{span}’, these {kind} {reads}{does}"
        rows[number] = kind, " ".join(own.component), span, source, 1 if total >= 0 else -1, description
    columns = ["kind", "members", "span", "attends_to", "sign", "description"]
    return pd.DataFrame(rows.values(), pd.Index(rows, name="group"), columns)


def trials(task: Pairs, roles: pd.DataFrame, sources: pd.DataFrame, gap: float) -> pd.DataFrame:
    """Two tests of each group in the full model, as shares of the gap in the direction of the group's effect.

    - "acts there": it is corrupted at its span, and as the `control` wherever else the circuit does not have it.
    - "reads that": its attention to its source is blocked, and as the control that to the span that it attends to next most.

    The description holds if the `value`, which is the `effect` less the control's size, is above 0.
    """

    tokens, signs = partial(_tokens, task), described(roles).sign
    edits = dict[tuple[int, str], tuple[Edit, Edit]]()
    for number, own in roles.groupby("group"):
        sites, (span, source) = frozenset(map(parse, own.component)), own[["span", "attends_to"]].iloc[0]
        elsewhere = set(task.spans) - set(roles.span[roles.component.isin(own.component)])
        edits[number, "acts there"] = (
            Edit(sites, swap, Place(tokens([span]))),
            Edit(sites, swap, Place(tokens(elsewhere))),
        )
        if source:
            # Heads rest on the start, and do not work without it.
            others = sources.merge(own[["component", "span"]])
            others = others[~others.source.isin([source, START])]
            second = others.groupby("source").attention.mean().nlargest(1).index
            scores = frozenset(site._replace(kind="scores") for site in sites)
            blocked, control = (
                Edit(scores, _BLOCKED, Place(tokens([span]), keys=tokens(keys)))
                for keys in ([source], second)
            )
            edits[number, "reads that"] = blocked, control
    rows = {}
    for test in ("acts there", "reads that"):
        keys = [key for key in edits if key[1] == test]
        donors = task.experiment.prompts("corrupt") if test == "acts there" else None
        before, after = task.experiment.run(
            [edit for key in keys for edit in edits[key]], None, donors=donors
        )
        for key, (effect, control) in zip(
            keys, (before - after).reshape(len(keys), 2, len(before)) / gap, strict=True
        ):
            sign = signs[key[0]]
            margin = bootstrap(sign * effect - np.sign(control.mean()) * control)
            rows[key] = sign * effect.mean(), abs(control.mean()), *margin, judge(*margin, 0, np.inf)
    index = pd.MultiIndex.from_tuples(rows, names=["group", "test"])
    return pd.DataFrame(
        rows.values(), index, ["effect", "control", *Estimate._fields, "verdict"]
    ).sort_index()
