"""Show what will be scored, before anything runs."""

from collections.abc import Iterable, Sequence
from itertools import compress

import pandas as pd

from circutils.engine.spans import as_rule, name_tokens, texts_of
from circutils.engine.tokens import tokenize
from circutils.errors import listing
from circutils.io.pairs import Prompts, read_pairs
from circutils.models.model import Model


def preflight(model: Model, pairs: Prompts, spans: str | Sequence[str] | None = None) -> pd.DataFrame:
    """What will be scored in each pair: its lengths, whether they align, where it differs, and its answers.

    Tokens are separated by `|`. Position-wise methods and edges need `aligned` pairs. With `spans`, a
    column shows those of each aligned pair.
    """
    table = read_pairs(pairs)

    def shown(*alternatives: Iterable[int]) -> str:
        return listing((repr("|".join(model.tokenizer.decode([i]) for i in ids)) for ids in alternatives), 3)

    scored: tuple[str, ...] = ()
    if "answer" in table:
        scored = ("answer", "distractor") if "distractor" in table else ("answer",)
    rows, examples = [], tokenize(model, table, scored)
    for e in examples:
        aligned = len(e.clean) == len(e.corrupt)
        differing = zip(*((a, b) for a, b in zip(e.clean, e.corrupt, strict=False) if a != b), strict=True)
        change = " → ".join(map(shown, differing if aligned else (e.clean, e.corrupt)))
        rows.append(
            (
                len(e.clean),
                len(e.corrupt),
                aligned,
                change,
                shown(e.clean[-3:]),
                shown(*e.answers),
                shown(*e.distractors),
            )
        )
    columns = ["clean_tokens", "corrupt_tokens", "aligned", "change", "ends", "answer", "distractor"]
    found = pd.DataFrame(rows, table.index, columns).assign(group=table.get("group", "all"))
    if rule := as_rule(spans):
        kept = list(compress(examples, found.aligned))
        names = name_tokens(model, table[found.aligned], kept, rule)
        texts = (texts_of(model, e, own) for e, own in zip(kept, names, strict=True))
        found["spans"] = ""
        found.loc[found.aligned, "spans"] = [
            " ".join(f"{text!r} [{name}]" for name, text in own) for own in texts
        ]
    return found
