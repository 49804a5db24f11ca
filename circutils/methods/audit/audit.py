"""From an audit's measurements to one finding for each check."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from circutils.engine.metrics import as_metric
from circutils.engine.tokens import preflight
from circutils.errors import InputError, listing
from circutils.io.files import short_name
from circutils.methods.audit.ability import ability, is_able
from circutils.methods.audit.measurements import Measurements
from circutils.methods.audit.trimming import SMALL_ERROR
from circutils.methods.circuits.evaluation import faithfulness
from circutils.models.loading import load_model
from circutils.models.model import Model
from circutils.results.checks import CHECKS
from circutils.results.circuit_files import read_circuit
from circutils.results.verdicts import Finding, Verdict
from circutils.stats import Estimate, correlation

_FEWEST_HELD_OUT = 20  # distinct clean prompts
_NO_CONTROL = Finding(note="No other circuit of its shape exists.")
_ONE_GROUP = Finding(note="That needs two groups of four or more prompts.")


class Audit(Measurements):
    """Is a circuit real? Give a `claimed` one, or the audit finds one of this `kind`. Then read its `verdict`.

    Four fifths of the distinct clean prompts choose the circuit and its size, and the rest judge it.
    """

    @cached_property
    def verdict(self) -> Verdict:
        found = (
            self._estimates() | self._sufficiency() | self._controls() | self._stability() | self._changes()
        )
        n_held_out = self.held_out.clean.nunique()
        if not is_able(self.ability):
            found = dict.fromkeys(found, Finding(note="The task is not established."))
        elif n_held_out < _FEWEST_HELD_OUT:
            too_few = Finding(
                note=f"That needs {_FEWEST_HELD_OUT} distinct held-out prompts: give 100 or more in all."
            )
            found |= {key: too_few for key in found if CHECKS[key].question > 2}
        model, size = short_name(self.model.name), int(self.mask.sum())
        subject = f"The {self.origin} circuit of {size:,} {self.parts.kind} in {model}"
        method = (
            f"It is judged by {as_metric(self.metric).name} on {n_held_out} held-out prompts, with 95% intervals; "
            f"{len(self.distinct)} others served for every choice that the audit made."
        )
        if self.origin == "claimed":
            method += " If the circuit was itself chosen on these prompts, none is held out from it."
        return Verdict(self.ability | found, subject, method, self.circuit, self.held_out, self.metric)

    def _estimates(self) -> dict[str, Finding]:
        return {
            f"estimates of {kind}": Finding(correlation(rows.value, rows.estimate))
            for kind, rows in self.agreement.items()
        }

    def _sufficiency(self) -> dict[str, Finding]:
        own, names = self.curve.loc[self.origin, self.budget], self.parts.names
        spare, missing = self.droppable.parts, self.missing
        gain = (missing.before - missing.after) / max(missing.before, SMALL_ERROR)
        return {
            "sufficient": _finding(own),
            "error": Finding.exactly(own.error),
            "necessary": _finding(self.necessity.iloc[-1]) if len(self.necessity) else _NO_CONTROL,
            "minimal": Finding.exactly(
                len(spare) / max(1, self.mask.sum()), f"These can go: {listing(names[spare], 5)}."
            ),
            "complete": Finding.exactly(gain, f"It lacks {listing(names[missing.parts], 5)}."),
        }

    def _controls(self) -> dict[str, Finding]:
        """Of 25 or more controls, or of all that exist, the share whose error is as small."""
        errors, found = self.controls.error[self.budget], {}
        for (budget, kind), masks in self.random_circuits.items():
            if budget == self.budget and kind != "circuit":
                found[kind] = (
                    Finding.exactly((errors[kind] <= errors["circuit", 0] + 1e-6).mean())
                    if masks
                    else _NO_CONTROL
                )
        return found

    def _stability(self) -> dict[str, Finding]:
        overlaps = self.overlaps
        found = {
            "halves": _finding(overlaps.loc["disjoint halves"]),
            "groups": _ONE_GROUP,
            "worst group": _ONE_GROUP,
        }
        if "groups" in overlaps.index:
            shares = overlaps.value["groups"] / overlaps.loc["ceiling for groups", ["value", "high", "low"]]
            found["groups"] = Finding(
                Estimate(*shares), "" if shares.notna().all() else "Its effects are too noisy."
            )
        if len(self.groups) > 1:
            found["worst group"] = _finding(
                self.groups.min(), f"That group is {self.groups.value.idxmin()!r}."
            )
        if not np.isnan(self.found_again):
            found["found again"] = Finding.exactly(self.found_again)
        return found

    def _changes(self) -> dict[str, Finding]:
        found = {
            "other measure": Finding(note="The pairs have no answers."),
            "mean ablation": Finding(
                note="That needs edges or heads, and five corrupt prompts of one length."
            ),
            "other model": Finding(note="None was given."),
        }
        found |= {name: _finding(row) for name, row in self.robustness.iterrows() if name in CHECKS}
        if self.other_measure:
            note = f"That measure is {as_metric(self.other_measure).name}."
            found["other measure"] = found["other measure"]._replace(note=note)
        return found


def _finding(row: pd.Series, note: str = "") -> Finding:
    return Finding(Estimate(float(row.value), float(row.low), float(row.high)), note)


def carry_over(verdict: Verdict, other: Model | str, **loading: Any) -> Verdict:
    """The verdict with its circuit tried in another model, such as a fine-tuned one. A name is loaded by `load_model`.

    If the trial cannot be made, the verdict gives the reason as a reservation.
    """
    try:
        model = other if isinstance(other, Model) else load_model(other, **loading)
        circuit = read_circuit(model, verdict.circuit)
        pairs = verdict.held_out[preflight(model, verdict.held_out).aligned]
        if pairs.clean.nunique() < _FEWEST_HELD_OUT:
            raise InputError(f"Fewer than {_FEWEST_HELD_OUT} held-out prompts align under its tokenizer.")
        if not is_able(ability(model, pairs, verdict.metric)):
            raise InputError("It cannot do the task.")
        finding = Finding(Estimate(*faithfulness(model, pairs, circuit, metric=verdict.metric)[:3]))
    except InputError as reason:
        finding = Finding(note=str(reason), owed=True)
    return replace(verdict, findings=verdict.findings | {"other model": finding})
