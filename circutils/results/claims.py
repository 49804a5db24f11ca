"""The table that ends a notebook: each claim, what was measured, and a verdict by one fixed rule."""

import math
from html import escape

import pandas as pd

from circutils.errors import InputError

COLUMNS = ["claim", "paper", "value", "low", "high", "verdict"]
_LEFT = "text-align: left"
VERDICT_COLOURS = {
    "supported": "#0072B2",
    "not supported": "#D55E00",
    "inconclusive": "#767676",
    "not testable": "#767676",
}


def judge(value: float, low: float, high: float, above: float, below: float) -> str:
    if math.isnan(value):
        return "not testable"
    if above < low and high < below:
        return "supported"
    return "not supported" if high <= above or low >= below else "inconclusive"


def _measured(value: float, low: float, high: float) -> str:
    if math.isnan(value):
        return ""
    interval = f" ({low:.3g} to {high:.3g})" if low < high else ""
    return f" Measured: {value:.3g}{interval}."


class Claims:
    """A claim says that a quantity lies above or below a bound, or between two.

    It is `supported` if the whole interval lies there, `not supported` if none of it does, and
    `inconclusive` otherwise. It is `not testable` where the model cannot do the task or there is no value.
    With `show`, each outcome is printed as a sentence when it is added, so that it stands beside its figure.
    """

    def __init__(self, *, show: bool = False) -> None:
        self._show = show
        self._rows: dict[str, tuple[str, str, float, float, float, str]] = {}

    def add(
        self,
        claim: str,
        paper: str,
        estimate: float | tuple[float, float, float] | pd.Series,
        *,
        above: float = -math.inf,
        below: float = math.inf,
        testable: bool = True,
    ) -> None:
        """`estimate` is (value, low, high) or an exact number. Adding a claim again replaces it."""
        if (above, below) == (-math.inf, math.inf):
            raise InputError("A claim needs a bound: give above=, below= or both.")
        value, low, high = estimate if isinstance(estimate, tuple | pd.Series) else (estimate,) * 3
        verdict = judge(value, low, high, above, below) if testable else "not testable"
        self._rows[claim] = (claim, paper, float(value), float(low), float(high), verdict)
        if self._show:
            print(f"{claim}: {verdict}.{_measured(value, low, high)}")

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(list(self._rows.values()), columns=COLUMNS)

    def __repr__(self) -> str:
        return self.to_frame().to_string(index=False)

    def _repr_html_(self) -> str:
        """Styles are inline, since an untrusted notebook loses style sheets."""
        rows = ["".join(f'<th style="{_LEFT}">{name}</th>' for name in COLUMNS)]
        for claim, paper, *numbers, verdict in self._rows.values():
            cells = [f'<td style="{_LEFT}">{escape(str(text))}</td>' for text in (claim, paper)]
            cells += [f"<td>{'' if math.isnan(x) else f'{x:.3g}'}</td>" for x in numbers]
            style = f"{_LEFT}; white-space: nowrap; color: {VERDICT_COLOURS[verdict]}"
            rows.append("".join([*cells, f'<td style="{style}"><b>{verdict}</b></td>']))
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f'<table class="tex2jax_ignore mathjax_ignore" style="table-layout: auto">{body}</table>'
