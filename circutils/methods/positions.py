"""The tokens of each span, for the methods that take positions."""

from collections.abc import Sequence

import pandas as pd

from circutils.engine.spans import AUTO, as_rule, in_order, name_tokens
from circutils.engine.tokens import tokenize
from circutils.io.pairs import read_pairs
from circutils.io.tables import Table
from circutils.models.model import Model


def span_positions(model: Model, pairs: Table, spans: str | Sequence[str] = "auto") -> dict[str, pd.Series]:
    """For each span in order, its tokens in each row. `patch_positions` takes the whole, and `patch` any one."""
    table = read_pairs(pairs)
    examples = tokenize(
        model, table, ("answer",) if "answer" in table else ()
    )  # which may take a prompt's last space
    rows = name_tokens(model, table, examples, as_rule(spans) or AUTO)
    return {
        span: pd.Series(
            [[at for at, name in enumerate(names) if name == span] for names in rows], table.index
        )
        for span in in_order(rows)
    }
