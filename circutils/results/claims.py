"""The table that ends a notebook: each claim, what was measured, and a verdict by one fixed rule."""

import math

import pandas as pd

from circutils.errors import InputError

COLUMNS = ["claim", "paper", "value", "low", "high", "verdict"]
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


class Claims:
    """A claim says that a quantity lies above or below a bound, or between two.

    It is `supported` if the whole interval lies there, `not supported` if none of it does, and
    `inconclusive` otherwise. It is `not testable` where the model cannot do the task or there is no value.
    """

    def __init__(self) -> None:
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

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(list(self._rows.values()), columns=COLUMNS)

    def __repr__(self) -> str:
        return self.to_frame().to_string(index=False)

    def _repr_html_(self) -> str:
        style = self.to_frame().style.hide().format(escape="html").format("{:.3g}", COLUMNS[2:5], na_rep="")
        style = style.map(lambda verdict: f"color: {VERDICT_COLOURS[verdict]}; font-weight: bold", "verdict")
        style = style.set_properties(["claim", "paper"], **{"text-align": "left"})
        return (
            style.set_uuid("claims").set_table_attributes('class="tex2jax_ignore mathjax_ignore"').to_html()
        )
