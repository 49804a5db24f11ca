"""The measurements of an audit. Each is a table, made when it is first read."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from circutils.engine.metrics import as_metric
from circutils.methods.activations import measure
from circutils.methods.audit import stability, trimming
from circutils.methods.audit.agreement import agreement
from circutils.methods.audit.case import Case
from circutils.methods.circuits.runs import Runs, run_circuits
from circutils.results.circuits import Neurons
from circutils.stats import Estimate, balanced

_PROBED_ON, _RACED_ON = 32, 32  # prompts for removing each part, and for the controls
_FEWEST_CONTROLS, _KNOCKED_OUT = 25, 6
_FEWEST_FOR_A_MEAN = 5  # corrupt prompts of one length


class Measurements(Case):
    @cached_property
    def agreement(self) -> dict[str, pd.DataFrame]:
        """For each kind of part, exact effects (`value`) beside their `estimate`."""
        return agreement(self.parts, self.distinct[: self.n_exact], self.seed)

    @cached_property
    def curve(self) -> pd.DataFrame:
        """Held-out faithfulness and per-pair error of every circuit that is shown."""
        runs = self.parts.run(self.held_out, self.entrants.values())
        index = pd.MultiIndex.from_tuples(self.entrants, names=["ranking", "budget"])
        table = pd.DataFrame([runs.share(values - runs.empty) for values in runs.values], index)
        return table.assign(error=runs.errors, size=[int(mask.sum()) for mask in self.entrants.values()])

    @cached_property
    def random_circuits(self) -> dict[tuple[int, str], list[np.ndarray]]:
        """By budget and kind of control."""
        found = dict[tuple[int, str], list[np.ndarray]]()
        for (ranking, budget), mask in self.entrants.items():
            if ranking != self.origin:
                continue
            count = max(self.n_controls, _FEWEST_CONTROLS) if budget == self.budget else self.n_controls
            drawn = {"circuit": [mask]} | self.parts.controls(mask, count, self.seed)
            found |= {(budget, kind): own for kind, own in drawn.items()}
        return found

    @cached_property
    def controls(self) -> pd.DataFrame:
        """Faithfulness and error of the circuit and of each random one."""
        masks = {(*key, at): mask for key, own in self.random_circuits.items() for at, mask in enumerate(own)}
        runs = self.parts.run(self.held_out.drop_duplicates("clean")[:_RACED_ON], masks.values())
        index = pd.MultiIndex.from_tuples(masks, names=["budget", "kind", "draw"])
        return pd.DataFrame({"value": runs.faithfulness, "error": runs.errors}, index)

    @cached_property
    def necessity(self) -> pd.DataFrame:
        """The share of the gap that the full model loses, without what the circuit and a matched control do not share."""
        controls = self.random_circuits[self.budget, "matched"][:_KNOCKED_OUT]
        if not controls:
            return pd.DataFrame(index=pd.Index([], name="without"), columns=Estimate._fields, dtype=float)
        own, theirs = [self.mask & ~other for other in controls], [other & ~self.mask for other in controls]
        runs = self.parts.run(self.held_out, [~mask for mask in (*own, *theirs)])
        # Shares are of the gap between the prompts, of which all neurons together may carry little.
        runs = replace(runs, empty=measure(self.model, self.held_out, self.metric, side="corrupt").to_numpy())
        lost, by_chance = (runs.full - values.mean(0) for values in np.split(runs.values, 2))
        amounts = {
            "its own parts": lost,
            "a control's own parts": by_chance,
            "the difference": lost - by_chance,
        }
        return pd.DataFrame(map(runs.share, amounts.values()), pd.Index(amounts, name="without"))

    @cached_property
    def probe(self) -> pd.DataFrame:
        return balanced(self.distinct, "group", _PROBED_ON, seed=self.seed)

    @cached_property
    def removals(self) -> trimming.Removals:
        return trimming.remove_each(self.parts, self.mask, self.strength, self.probe)

    @cached_property
    def droppable(self) -> trimming.Change:
        return trimming.droppable(self.parts, self.mask, self.removals, self.probe, self.held_out)

    @cached_property
    def missing(self) -> trimming.Change:
        return trimming.missing(self.parts, self.mask, self.strength, self.probe, self.held_out)

    @cached_property
    def members(self) -> pd.DataFrame:
        """Each part's `effect` inside the circuit, as a share of the gap, and whether it `can_go`.

        Above 48 parts, several of like strength are removed together, and share their effect equally.
        """
        units = self.removals.units
        counts, numbers = np.array(list(map(len, units))), np.concatenate(units)
        effects = np.repeat(self.removals.effects.mean(1) / np.maximum(counts, 1), counts)
        table = {"effect": effects, "can_go": np.isin(numbers, self.droppable.parts)}
        return pd.DataFrame(table, self.parts.names[numbers].rename("part"))

    @cached_property
    def overlaps(self) -> pd.DataFrame:
        """How alike the effects of the circuit's own parts are, between samples of the discovery pairs."""
        return stability.overlaps(self.removals.effects, self.probe.group, self.seed)

    @cached_property
    def found_again(self) -> float:
        """The Jaccard overlap with what the same search finds on the held-out pairs. NaN for a claimed circuit."""
        if self.origin == "claimed":
            return np.nan
        scores = self.attribute(self.held_out)
        if self.origin == "learned":
            scores = self.learn(self.held_out, scores, self.seed + 1)
        again = self.parts.best(scores.unsigned())(self.budget)
        return float((again & self.mask).sum() / max(1, (again | self.mask).sum()))

    @cached_property
    def groups(self) -> pd.DataFrame:
        """Held-out faithfulness in each group of four or more prompts."""
        runs = self.parts.run(self.held_out, [self.mask])
        counts = self.held_out.groupby("group").clean.nunique()
        names = counts.index[counts >= stability.SMALLEST_GROUP]
        rows = [_faithfulness(runs.only((self.held_out.group == name).to_numpy())) for name in names]
        return pd.DataFrame(rows, names, Estimate._fields, dtype=float)

    @property
    def other_measure(self) -> str | None:
        """A metric that had no say in the circuit."""
        if not as_metric(self.metric).needs_clean:
            return "kl"
        if "distractor" in self.held_out:
            return "logit_diff"
        return "log_prob" if "answer" in self.held_out else None

    @cached_property
    def robustness(self) -> pd.DataFrame:
        """Held-out faithfulness under each change that can be made."""
        pairs = self.held_out
        runs = {"no change": self.parts.run(pairs, [self.mask])}
        if self.other_measure:
            (runs["other measure"],) = run_circuits(self.model, pairs, [self.circuit], [self.other_measure])
        backward = self.parts.run(self.parts.swapped(pairs), [self.mask])
        runs["reversed"] = replace(
            backward, prompts=runs["no change"].prompts
        )  # corrupt prompts may be shared
        if not isinstance(self.circuit, Neurons):
            lengths = self.tokens.clean_tokens[pairs.index]
            alike = pairs[pairs.corrupt.groupby(lengths).transform("nunique") >= _FEWEST_FOR_A_MEAN]
            if alike.clean.nunique() >= 2 * _FEWEST_FOR_A_MEAN:
                runs["mean ablation"] = self.parts.run(alike, [self.mask], "mean")
            runs["zero ablation"] = self.parts.run(pairs, [self.mask], "zero")
        return pd.DataFrame(map(_faithfulness, runs.values()), pd.Index(runs, name="under"))


def _faithfulness(runs: Runs) -> Estimate:
    return runs.share(runs.values[0] - runs.empty)
