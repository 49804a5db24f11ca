"""A verdict in words: as a card, as a paragraph, and as a LaTeX table."""

import math
from dataclasses import dataclass
from html import escape
from itertools import chain
from typing import NamedTuple

import pandas as pd

from circutils.results.checks import Check, Weight
from circutils.stats import Estimate

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "−": "$-$"}
)


class Line(NamedTuple):
    check: Check
    estimate: Estimate
    outcome: str
    note: str

    @property
    def is_measured(self) -> bool:
        return not math.isnan(self.estimate.value)

    @property
    def is_in_doubt(self) -> bool:
        return self.outcome in ("not supported", "inconclusive")

    def measured(self, brackets: str = "()") -> str:
        value, low, high = (f"{x:z.2f}".replace("-", "−") for x in self.estimate)
        if not self.is_measured:
            return ""
        return (
            f"{value} {brackets[0]}{low} to {high}{brackets[1]}"
            if self.estimate.low < self.estimate.high
            else value
        )

    def sentence(self) -> str:
        check, note = self.check, f" {self.note}" if self.note else ""
        if not self.is_measured:
            return f"It could not be tested whether {_lowered(check.claim)}.{note}"
        if self.outcome == "supported":
            return f"{check.claim}: {check.quantity} {self.measured()}."
        opening = check.denial
        if self.outcome == "inconclusive":
            opening = f"It is unclear whether {_lowered(check.claim)}"
        return f"{opening}: the {check.quantity} is {self.measured()}, and should be {check.bound}.{note}"

    def advice(self) -> str:
        is_open = self.outcome == "inconclusive" and self.is_measured
        return "Add pairs, to narrow the intervals that cross a bound." if is_open else self.check.advice


@dataclass(frozen=True)
class Card:
    headline: str
    method: str
    lines: list[Line]

    def sections(self) -> dict[str, list[str]]:
        lines = [line for line in self.lines if line.check.weight != Weight.CONTEXT]
        essential = [line for line in lines if line.check.weight == Weight.ESSENTIAL]
        doubts = [line for line in lines if line.is_in_doubt]
        faults = [line for line in essential if line.is_in_doubt]
        # One of the first question's two checks is enough.
        is_able = any(line.is_measured for line in essential if line.check.question == 1)
        blocked = [
            line for line in essential if not line.is_measured and (line.check.question > 1 or not is_able)
        ]
        why = [line.sentence() for line in faults or essential if line.is_measured]
        advice = [line.advice() for line in faults or doubts]
        if blocked and not faults:
            why = ["Essential checks could not be made.", *dict.fromkeys(line.note for line in blocked)]
            advice.insert(0, "Make the essential checks possible, and audit again.")
        held = [line for line in lines if line.outcome == "supported" and line not in essential]
        sections = {
            "Why": why,
            "Reservations": [line.sentence() for line in doubts if line not in essential],
            "Also holds": [" ".join(f"{line.check.claim}." for line in held)] if held and not faults else [],
            "About the search": [
                line.sentence() for line in self.lines if line.is_in_doubt and line not in lines
            ],
            "Not tested": _untested([line for line in lines if not (line.is_measured or line.is_in_doubt)]),
            "What to do next": list(dict.fromkeys(advice))
            or ["Try another corruption: a pass is about these pairs."],
        }
        return {title: sentences for title, sentences in sections.items() if sentences}

    def text(self) -> str:
        parts = [[f"\n{title}", *(f"- {text}" for text in texts)] for title, texts in self.sections().items()]
        return "\n".join([self.headline, self.method, *chain(*parts)])

    def html(self) -> str:
        """Plain tags only, which an untrusted notebook keeps."""
        parts = [f"<h3>{escape(self.headline)}</h3>", f"<p>{escape(self.method)}</p>"]
        for title, texts in self.sections().items():
            items = "".join(f"<li>{escape(text)}</li>" for text in texts)
            parts.append(f"<h4>{title}</h4><ul>{items}</ul>")
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def page(self) -> str:
        style = "font: 15px/1.45 system-ui, sans-serif; max-width: 48em; margin: 2em auto; padding: 0 1em"
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>Verdict</title>'
        )
        return f'<!doctype html>\n<html lang="en">{head}<body style="{style}">{self.html()}</body></html>'

    def paragraph(self) -> str:
        """For a paper: what held, what did not, and what was not tested."""
        held, sentences = [], [f"{self.headline[:-1]}, in an audit with circutils.", self.method]
        openings = {
            "not supported": "The data do not support that",
            "inconclusive": "It remains unclear whether",
        }
        for line in (line for line in self.lines if line.is_measured and line.check.weight != Weight.CONTEXT):
            claim = f"{_lowered(line.check.claim)} ({line.check.quantity} {line.measured('[]')}"
            if line.outcome == "supported":
                held.append(f"{claim})")
            else:
                sentences.append(f"{openings[line.outcome]} {claim}; required: {line.check.bound}).")
        if held:
            sentences.insert(2, f"The data support that {'; '.join(held)}.")
        if untested := [_lowered(line.check.claim) for line in self.lines if not line.is_measured]:
            sentences.append(f"It was not tested whether {'; '.join(untested)}.")
        return " ".join(sentences)

    def latex(self) -> str:
        """It needs the booktabs package."""
        rows = [
            (line.check.claim, line.check.quantity, line.measured(), line.check.bound, line.outcome)
            for line in self.lines
        ]
        table = pd.DataFrame(rows, columns=["Claim", "Quantity", "Measured", "Required", "Verdict"])
        style = table.style.hide().format(lambda text: text.translate(_LATEX))
        caption = f"{self.headline} {self.method}".translate(_LATEX)
        columns = r"p{.27\linewidth}p{.19\linewidth}p{.14\linewidth}p{.11\linewidth}p{.11\linewidth}"
        latex = style.to_latex(column_format=columns, hrules=True, caption=caption, label="tab:audit")
        # At the normal size it is taller than a page.
        return latex.replace(r"\begin{tabular}", r"\footnotesize\begin{tabular}")


def _untested(lines: list[Line]) -> list[str]:
    """A sentence for each reason."""
    by_reason = dict[str, list[str]]()
    for line in lines:
        by_reason.setdefault(line.note, []).append(_lowered(line.check.claim))
    return [
        f"Whether {'; '.join(claims)}. {why}".strip() if len(claims) < 5 else f"{len(claims)} checks. {why}"
        for why, claims in by_reason.items()
    ]


def _lowered(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]
