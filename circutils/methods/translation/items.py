"""Read sentences with their context, and contrastive items."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from circutils.errors import InputError, listing
from circutils.io.tables import Table, read_table, refuse_empty

_TEXTS = (
    "source",
    "reference",
    "pronoun",
    "antecedent",
    "noun",
    "source_pronoun",
    "source_antecedent",
    "source_noun",
)
_ALIASES = {
    name.replace("_", gap): name
    for name in (*_TEXTS, "source_context", "target_context", *(f"contrastive_{i}" for i in range(1, 10)))
    for gap in (" ", "")
} | {f"contrastive{gap}1": "contrastive" for gap in ("_", " ", "")}


def read_contrastive(source: Table) -> pd.DataFrame:
    """Items with a `source` sentence, its `reference` translation and one or more wrong ones, `contrastive`.

    Further wrong ones go in `contrastive_2` and so on, or in a list. `source_context` and `target_context` hold the
    sentences before, oldest first, as a list or one on a line. The words of a relation are `pronoun`, `antecedent`,
    `source_pronoun` and `source_antecedent`. `distance` counts the sentences back to the antecedent, and `document`
    says which items belong together.
    """
    table = read_sentences(source, ("source", "reference", "contrastive"))
    refuse_empty(table.contrastive.map(len) == 0)
    if same := [label for label, row in table.iterrows() if row.reference in row.contrastive]:
        raise InputError(f"A contrastive is the same as the reference in rows {listing(same)}: change it.")
    return table


def read_sentences(source: Table, required: Sequence[str] = ("source",)) -> pd.DataFrame:
    """The table of `read_contrastive`, with only the `required` columns needed."""
    table = read_table(source, required, _ALIASES, optional=[*_ALIASES.values()])
    if any(isinstance(cell, str) for cell in table.get("context", ())):  # `align` puts a count there
        raise InputError(
            "The column context does not say its language: name it source_context or target_context."
        )
    for name in _TEXTS:
        table[name] = [" ".join(_lines(cell)) for cell in table.get(name, [None] * len(table))]
    wrong = [name for name in table if re.fullmatch(r"contrastive(_\d+)?", name)]
    lists = {
        "contrastive": [[text for cell in row for text in _lines(cell)] for row in table[wrong].to_numpy()]
    }
    for name in ("source_context", "target_context"):
        lists[name] = [_lines(cell) for cell in table.get(name, [None] * len(table))]
    table = table.drop(columns=wrong).assign(
        **{k: pd.Series(v, table.index, object) for k, v in lists.items()}
    )
    typed = table.get("distance", pd.Series(None, table.index, object))
    table["distance"] = pd.to_numeric(typed, errors="coerce").astype(float)
    if len(wrong_rows := table.index[typed.notna() & ~((table.distance >= 0) & (table.distance % 1 == 0))]):
        raise InputError(
            f"The distance in rows {listing(wrong_rows)} is not a count of sentences: give 0, 1, 2…"
        )
    # Items without a document go together if they translate the same text.
    own = [" ".join([*before, text]) for before, text in zip(table.source_context, table.source, strict=True)]
    given = table.get("document", [None] * len(table))
    table["document"] = [text if name is None else str(name) for name, text in zip(given, own, strict=True)]
    return table


def _lines(cell: Any) -> list[str]:
    parts = cell if isinstance(cell, list | tuple) else [] if cell is None else str(cell).split("\n")
    return [text for part in parts if part is not None and (text := str(part).strip())]
