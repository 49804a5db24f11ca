"""Which tokens attend to which: relations, the five of the pronoun study, and their controls."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from circutils.errors import InputError, choose, unknown

Places = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Relation:
    """Attention from the tokens `queries` to the tokens `keys`.

    For a decoder-only model both are positions, as in `patch`. For a translation model each is the name of a column of
    aligned items or a Series of positions, and `kind` is `"e"`, `"d"` or `"c"`: encoder, decoder or cross-attention.
    `shift` moves the keys on, from the position that predicts a target token to the one that reads it.
    """

    queries: Any
    keys: Any
    kind: str = "a"
    shift: int = 0

    def covers(self, items: pd.DataFrame) -> pd.Series:
        """Which aligned items have both ends. The others run unedited."""
        ends = zip(*self.places(items), strict=True)
        return pd.Series([all(queries) and all(keys) for queries, keys in ends], items.index)

    def places(self, items: pd.DataFrame) -> tuple[list[list[Places]], list[list[Places]]]:
        """The queries and the keys of each candidate of each aligned item."""

        def resolve(given: Any, shift: int) -> list[list[Places]]:
            if isinstance(given, str) and given not in items:
                raise unknown("column of positions", given, ("S_P", "S_C", "T_P", "T_C"))
            if not isinstance(given, str | pd.Series) or not (
                isinstance(given, str) or items.index.isin(given.index).all()
            ):
                raise InputError(
                    "Name a column of the aligned items, or give a Series with positions for each of them."
                )
            cells = items[given] if isinstance(given, str) else given.loc[items.index]
            nested = (
                cell if len(cell) and not np.isscalar(cell[0]) else [cell] * len(targets)
                for cell, targets in zip(cells, items.target_ids, strict=True)
            )
            return [[tuple(i + shift for i in places) for places in cell] for cell in nested]

        return resolve(self.queries, 0), resolve(self.keys, self.shift)

    def control(self, items: pd.DataFrame, onto: str, seed: int = 0) -> Relation:
        """The same queries, with each item's keys moved onto as many random visible `"tokens"`, or another `"noun"`.

        Neither is the antecedent, the pronoun or a special token. A noun is a word that some item names as its
        antecedent or `noun`. An item without the relation, or without room for the control, gets no keys.
        """
        choose("control", onto, ("tokens", "noun"))
        rng, side, moved = np.random.default_rng(seed), "T" if self.kind == "d" else "S", []
        for (keys, *_), free, nouns in zip(
            self.places(items)[1], items[f"{side}_others"], items[f"{side}_nouns"], strict=True
        ):
            if onto == "noun":
                moved.append(nouns[rng.integers(len(nouns))] if keys and nouns else ())
            else:
                moved.append(tuple(rng.permutation(free)[: len(keys) * (len(free) >= len(keys))].tolist()))
        return replace(self, keys=pd.Series(moved, items.index, object))


RELATIONS = {
    "S_P->S_C": Relation("S_P", "S_C", "e"),
    "T_P->S_C": Relation("T_P", "S_C", "c"),
    "T_P->S_P": Relation("T_P", "S_P", "c"),
    "T_P->T_C": Relation("T_P", "T_C", "d"),
    "T_P->T_C+1": Relation("T_P", "T_C", "d", shift=1),
}


def as_relation(given: Relation | str) -> Relation:
    if isinstance(given, Relation):
        return given
    if not isinstance(given, str) or given.replace("→", "->") not in RELATIONS:
        raise unknown("relation", given, RELATIONS)
    return RELATIONS[given.replace("→", "->")]
