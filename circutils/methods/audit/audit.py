"""From an audit's measurements to one finding for each check."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from circutils.engine.metrics import as_metric
from circutils.engine.preflight import preflight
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
_ONE_GROUP = Finding(note="That needs two groups with four or more prompts on that side of the split.")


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
                note=f"That needs {_FEWEST_HELD_OUT} distinct held-out prompts, a fifth of all: "
                "give 100 or more, and allow as many in n_pairs."
            )
            found |= {key: too_few for key in found if CHECKS[key].question > 2}
        subject = f"The {self.origin} circuit of {self.mask.sum():,} {self.parts.kind} in {short_name(self.model.name)}"
        return Verdict(
            self.ability | found, subject, self._method(), self.circuit, self.held_out, self.metric
        )

    def _method(self) -> str:
        groups = f" from whole groups ({listing(self.held_out.group.unique(), 5)})" if self.by_group else ""
        n_controls = len(self.random_circuits[self.budget, "matched"])
        method = (
            f"It is judged by {as_metric(self.metric).name} on {self.held_out.clean.nunique()} held-out prompts{groups}, "
            f"with 95% intervals and {n_controls} matched random circuits; "
            f"{len(self.distinct)} other prompts served for every choice that the audit made."
        )
        if self.origin == "claimed":
            method += " If the circuit was itself chosen on these prompts, none is held out from it."
        return method

    def _estimates(self) -> dict[str, Finding]:
        return {
            f"estimates of {kind}": Finding(correlation(rows.value, rows.estimate))
            for kind, rows in self.agreement.items()
        }

    def _sufficiency(self) -> dict[str, Finding]:
        own, names = self.curve.loc[self.origin, self.budget], self.parts.names
        spare, missing = self.droppable.parts, self.missing
        gain = (missing.before - missing.after) / max(missing.before, SMALL_ERROR)
        found = {
            "sufficient": _finding(own),
            "error": Finding.exactly(own.error),
            "necessary": _finding(self.necessity.iloc[-1]) if len(self.necessity) else _NO_CONTROL,
            "minimal": Finding.exactly(
                len(spare) / max(1, self.mask.sum()), f"These can go: {listing(names[spare], 5)}."
            ),
            "complete": Finding.exactly(gain, f"It lacks {listing(names[missing.parts], 5)}."),
        }
        if own.error >= CHECKS["error"].below:  # then any part can go at no cost
            found["minimal"] = Finding(note="That needs a circuit that does the task.")
        return found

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
                Estimate(*shares), "" if shares.notna().all() else "Its parts have no steady effect."
            )
        if len(self.groups) > 1:
            found["worst group"] = _finding(
                self.groups.min(), f"That group is {self.groups.value.idxmin()!r}."
            )
            if small := sorted(set(self.usable.group) - set(self.groups.index), key=str):
                found["small groups"] = Finding(
                    note=f"Under four prompts are held out of {listing(small, 8)}."
                )
        if not np.isnan(self.found_again):
            found["found again"] = Finding.exactly(self.found_again)
        return found

    def _changes(self) -> dict[str, Finding]:
        found = {
            "other measure": Finding(note="The pairs have no answers."),
            "mean ablation": Finding(
                note="It does not apply to neurons."
                if self.parts.kind == "neurons"
                else "That needs ten held-out prompts, with five corrupt ones to each length."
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
            raise InputError(
                f"Only {pairs.clean.nunique()} of {verdict.held_out.clean.nunique()} held-out prompts align in it, and {_FEWEST_HELD_OUT} are needed."
            )
        if not is_able(ability(model, pairs, verdict.metric)):
            raise InputError("It cannot do the task.")
        finding = Finding(Estimate(*faithfulness(model, pairs, circuit, metric=verdict.metric)[:3]))
    except InputError as reason:
        finding = Finding(note=str(reason), owed=True)
    return replace(verdict, findings=verdict.findings | {"other model": finding})
