"""Name every token of a prompt, so that rows of different lengths and word orders can share a circuit.

1. Find the marked runs of tokens: the user's columns or a template's slots or, with "auto", the words that the
   corruption changes and the mentions of the answer and the distractor. A second `subject` is `subject 2`.
2. The last token is `end`, and the token after a marked run is `subject+1`.
3. Each other stretch is named by what follows it, as `before subject`. That before the first run is `start`.

Spans follow Haklay et al. (arXiv 2502.04577).
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import pandas as pd

from circutils.engine.marks import Mark, Prompt, automatic, by_columns, by_templates
from circutils.engine.tokens import Example
from circutils.errors import InputError, listing
from circutils.models.model import Model

AUTO, START, END = ("auto",), "start", "end"
NAMED = "token_spans"  # a column of names that were found earlier, for pairs whose prompts have since been swapped
MOST_SPANS = 40

type Rule = tuple[str, ...]  # "auto", or columns, or templates
type Names = tuple[str, ...]  # one for each token of a prompt


def as_rule(spans: Any) -> Rule:
    """Empty for None or an empty list."""
    if spans is None or isinstance(spans, str):
        return (spans,) if spans else ()
    if (
        isinstance(spans, Mapping)
        or not isinstance(spans, Iterable)
        or not all(isinstance(x, str) for x in spans)
    ):
        raise InputError(
            "Give spans as 'auto', as the names of columns of the pairs, or as templates with {slots}."
        )
    return tuple(spans)


def name_tokens(model: Model, table: pd.DataFrame, examples: list[Example], rule: Rule) -> list[Names]:
    """For each row, the span of each token of its prompt."""
    if NAMED in table:
        return table[NAMED].tolist()
    prompts = [Prompt(model, e, row) for e, row in zip(examples, table.to_dict("records"), strict=True)]
    if rule == AUTO:
        marks = automatic(prompts) if prompts else []
    else:
        find = by_templates if all("{" in entry for entry in rule) else by_columns
        marks = [find(prompt, rule) for prompt in prompts]
    return [_completed(own, e) for own, e in zip(marks, examples, strict=True)]


def _completed(marks: list[Mark], e: Example) -> Names:
    marked, seen = dict[int, str](), Counter[str]()
    for name, tokens in sorted(marks, key=lambda mark: mark.tokens):
        if clash := marked.keys() & set(tokens):
            raise InputError(
                f"The spans {marked[min(clash)]!r} and {name!r} overlap in row {e.row}: drop one."
            )
        name = f"{name} word" if name in (START, END) else name
        seen[name] += 1
        marked |= dict.fromkeys(tokens, name if seen[name] == 1 else f"{name} {seen[name]}")
    marked[len(e.clean) - 1] = following = END
    names, first = [], min(marked)
    for i in reversed(range(len(e.clean))):
        if i in marked:
            following = marked[i]
            names.append(following)
        elif i - 1 in marked:
            names.append(f"{marked[i - 1]}+1")
        else:
            names.append(START if i < first else f"before {following}")
    return tuple(reversed(names))


def in_order(rows: list[Names]) -> tuple[str, ...]:
    """Every span, by its usual place. A marked run keeps its neighbours beside it, and `end` is last."""
    places = defaultdict[str, list[float]](list)
    for names in rows:
        for name in set(names):
            places[name].append(names.index(name) / len(names))
    if len(places) > MOST_SPANS:
        raise InputError(
            f"These pairs have {len(places)} spans, and the limit is {MOST_SPANS}: name a few columns as the spans."
        )

    def place(name: str) -> tuple[bool, float, str, int]:
        run = name.removeprefix("before ").removesuffix("+1")
        run = run if run in places else name
        side = 0 if run == name else 1 if name.endswith("+1") else -1
        return run == END, -1 if run == START else float(np.mean(places[run])), run, side

    return tuple(sorted(places, key=place))


def numbered(rows: list[Names], spans: Sequence[str]) -> list[np.ndarray]:
    """Each token's number among `spans`. A rare span that is not among them joins the one before it."""
    numbers = {name: at for at, name in enumerate(spans)}
    strangers = [set(names) - {START, *numbers} for names in rows]
    if sum(map(bool, strangers)) > len(rows) / 2:
        raise InputError(
            f"These pairs have other spans ({listing(sorted(set().union(*strangers)), 4)}) than the circuit "
            f"({listing(spans)}): give pairs like those that it was found on."
        )
    return [
        np.array(list(accumulate(names, lambda before, name: numbers.get(name, before), initial=0))[1:])
        for names in rows
    ]


def texts_of(model: Model, e: Example, names: Names) -> list[tuple[str, str]]:
    """Each run of the clean prompt, as its span and its text."""
    runs = groupby(zip(names, e.clean, strict=True), lambda token: token[0])
    return [(name, model.tokenizer.decode([i for _, i in tokens])) for name, tokens in runs]
