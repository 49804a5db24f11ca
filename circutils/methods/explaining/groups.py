"""Group nodes that act alike, describe each group by what was measured, and test that description on other pairs."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from circutils.engine.changes import Force, swap
from circutils.engine.edits import Edit
from circutils.engine.positions import Place
from circutils.methods.paired import Pairs
from circutils.results.claims import judge
from circutils.sites import parse
from circutils.stats import Estimate, bootstrap

_KINDS = {"z": "heads", "mlp": "MLPs", "neuron": "neurons"}
_BLOCKED = Force(1e-6)


def numbers_of(roles: pd.DataFrame) -> pd.Series:
    """Each node's group, from 1 for the largest total effect. A group's nodes share their kind, span, source and sign."""
    kinds = [parse(name).kind for name in roles.component]
    keys = roles.groupby([pd.Series(kinds), roles.span, roles.attends_to, roles.effect >= 0]).ngroup()
    totals = roles.effect.groupby(keys).sum().abs()
    return keys.map(totals.rank(method="first", ascending=False).astype(int))


def described(roles: pd.DataFrame) -> pd.DataFrame:
    table = roles.sort_values("effect", key=abs, ascending=False).groupby("group")
    groups = table.agg(
        kind=("component", lambda names: _KINDS[parse(names.iloc[0]).kind]),
        members=("component", " ".join),
        span=("span", "first"),
        attends_to=("attends_to", "first"),
        effect=("effect", "sum"),
        writes=("writes", "sum"),
    )
    return groups.assign(description=[_description(group) for _, group in groups.iterrows()])


def _description(group: pd.Series) -> str:
    reads = f"read ‘{group.attends_to}’ and " if group.attends_to else ""
    if group.writes * group.effect > 0.5 * group.effect**2:
        does = "promote the answer" if group.effect > 0 else "suppress the answer"
    else:
        does = f"{'help' if group.effect >= 0 else 'hurt'} through later layers"
    return f"At ‘{group.span}’, these {group.kind} {reads}{does}"


def trials(task: Pairs, roles: pd.DataFrame, sources: pd.DataFrame, gap: float) -> pd.DataFrame:
    """Two tests of each group in the full model, as shares of the gap in the direction of the group's effect.

    - "acts there": it is corrupted at its span, and as the `control` wherever else the circuit does not have it.
    - "reads that": its attention to its source is blocked, and as the control that to the span that it attends to next most.

    The description holds if the `value`, which is the `effect` less the control's size, is above 0.
    """

    def tokens(spans: Collection[str]) -> list[tuple[int, ...]]:
        numbers = [task.spans.index(span) for span in spans]
        return [tuple(np.flatnonzero(np.isin(own, numbers)).tolist()) for own in task.token_spans]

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
            others = sources.merge(own[["component", "span"]]).query("source not in (@source, @START)")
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
            sign = 1 if roles.effect[roles.group == key[0]].sum() >= 0 else -1
            margin = bootstrap(sign * effect - np.sign(control.mean()) * control)
            rows[key] = sign * effect.mean(), abs(control.mean()), *margin, judge(*margin, 0, np.inf)
    index = pd.MultiIndex.from_tuples(rows, names=["group", "test"])
    return pd.DataFrame(
        rows.values(), index, ["effect", "control", *Estimate._fields, "verdict"]
    ).sort_index()
