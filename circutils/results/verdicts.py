"""From an audit's findings to its verdict."""

import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from circutils.engine.metrics import MetricLike
from circutils.io.files import write_whole
from circutils.io.tables import write_csv
from circutils.results import cards
from circutils.results.checks import CHECKS, QUESTIONS, Weight
from circutils.results.circuits import Circuit, Neurons
from circutils.results.claims import Claims, judge
from circutils.stats import Estimate

_NO_VALUE = Estimate(math.nan, math.nan, math.nan)
# The first of these that a question's checks have decides its answer.
_ANSWERS = {"not supported": "no", "inconclusive": "unclear", "supported": "yes"}


class Finding(NamedTuple):
    """What one check measured. Without a value, the `note` says why."""

    estimate: Estimate = _NO_VALUE
    note: str = ""
    owed: bool = False  # it was asked for, so without a value the matter stays open

    @classmethod
    def exactly(cls, value: float, note: str = "") -> Finding:
        return cls(Estimate(float(value), float(value), float(value)), note)


@dataclass(frozen=True, repr=False, eq=False)
class Verdict:
    """An audit's answer, which shows itself as a card. `findings` has the keys of `CHECKS`."""

    findings: dict[str, Finding]
    subject: str  # as in "The learned circuit of 64 edges in gpt2"
    method: str  # a sentence on the pairs and the metric
    circuit: Circuit | Neurons
    held_out: pd.DataFrame
    metric: MetricLike

    @property
    def outcomes(self) -> dict[str, str]:
        """Each check's verdict, by the rule of `Claims`."""
        return {key: _outcome(key, self.findings[key]) for key in CHECKS if key in self.findings}

    @property
    def overall(self) -> str:
        outcomes = self.outcomes

        def among(weight: Weight, *questions: int) -> set[str]:
            keys = [key for key in outcomes if CHECKS[key].weight == weight]
            return {outcomes[key] for key in keys if CHECKS[key].question in (questions or QUESTIONS)}

        if "not supported" in among(Weight.ESSENTIAL) or "inconclusive" in among(Weight.ESSENTIAL, 1):
            return "fails"
        # For KL, only one of the first question's two checks means anything.
        if "supported" not in among(Weight.ESSENTIAL, 1) or among(Weight.ESSENTIAL, 3, 4) != {"supported"}:
            return "is not settled"
        if "not supported" in among(Weight.WIRING):
            return "passes for its nodes only"
        if among(Weight.RESERVATION) & {"not supported", "inconclusive"}:
            return "passes with reservations"
        return "passes"

    @property
    def answers(self) -> pd.DataFrame:
        """An answer to each of the six questions, and then the overall one."""
        rows = {}
        for number, question in QUESTIONS.items():
            own = {outcome for key, outcome in self.outcomes.items() if CHECKS[key].question == number}
            answer = next((word for outcome, word in _ANSWERS.items() if outcome in own), "not tested")
            rows[str(number)] = question, answer
        rows[""] = "Overall", self.overall
        return pd.DataFrame(rows.values(), list(rows), ["question", "answer"])

    @property
    def claims(self) -> Claims:
        claims = Claims()
        for key in self.outcomes:
            check = CHECKS[key]
            text = f"{check.question}. {check.claim} ({check.quantity} {check.bound})"
            claims.add(text, "", self.findings[key].estimate, above=check.above, below=check.below)
        return claims

    @property
    def card(self) -> cards.Card:
        lines = [
            cards.Line(CHECKS[key], self.findings[key].estimate, outcome, self.findings[key].note)
            for key, outcome in self.outcomes.items()
        ]
        return cards.Card(f"{self.subject} {self.overall}.", self.method, lines)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write `verdict.csv`, the card as `verdict.html`, a paragraph as `verdict.txt` and a table as `verdict.tex`."""
        path, card = Path(folder).expanduser() / "verdict", self.card
        for suffix, text in {".html": card.page(), ".txt": card.paragraph(), ".tex": card.latex()}.items():
            write_whole(path.with_suffix(suffix), f"{text}\n".encode())
        write_csv(self.answers, path.with_suffix(".csv"))

    def __repr__(self) -> str:
        return self.card.text()

    def _repr_html_(self) -> str:
        return self.card.html()


def _outcome(key: str, finding: Finding) -> str:
    outcome = judge(*finding.estimate, CHECKS[key].above, CHECKS[key].below)
    return "inconclusive" if finding.owed and outcome == "not testable" else outcome
