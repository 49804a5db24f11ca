"""What the summaries of the studies share: claims over several runs, and the few that lead the gallery.

A claim is named by its words up to the first bracket, which holds its quantity and bound.
"""

from collections.abc import Iterable, Mapping

import pandas as pd

from circutils.results.claims import Claims


def add_least_favourable(claims: Claims, verdicts: pd.DataFrame, bounds: Mapping[str, float]) -> None:
    """Claim that a quantity is above its bound in every testable run. With no such run, that is `not testable`."""
    for name, bound in bounds.items():
        made = verdicts[_names(verdicts) == name]
        tested = made[made.verdict != "not testable"]
        text, paper = (made.claim.iloc[0], made.paper.iloc[0]) if len(made) else (name, "")
        claims.add(text, paper, tested[["value", "low", "high"]].min(), above=bound)


def headline(claims: Claims, names: Iterable[str], figure: str) -> pd.DataFrame:
    """The table that the gallery leads with, if it is saved as `headline`: these claims' verdicts, and one figure."""
    table = claims.to_frame()
    return table.loc[_names(table).isin(list(names)), ["claim", "verdict"]].assign(figure=figure)


def _names(table: pd.DataFrame) -> pd.Series:
    return table.claim.str.split(" (", regex=False).str[0]
