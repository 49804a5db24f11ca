"""Name every token of a prompt, so that rows of different lengths and word orders can share a circuit.

1. Find the marked runs of tokens: the user's columns or a template's slots or, with "auto", the words that the
   corruption changes and the mentions of the answer and the distractor. A second `subject` is `subject 2`.
2. The last token is `end`, and the token after a marked run is `subject+1`.
3. Each other stretch is named by what follows it, as `before subject`. That before the first run is `start`.

Spans follow Haklay et al. (arXiv 2502.04577).
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from string import Formatter
from typing import Any

import numpy as np
import pandas as pd

from circutils.engine.positions import select, tokens_at, whole_words
from circutils.engine.tokens import Example
from circutils.errors import InputError, listing, unknown
from circutils.models.model import Model

AUTO, START, END = ("auto",), "start", "end"
NAMED = "token_spans"  # a column of names that were found earlier, for pairs whose prompts have since been swapped
MOST_SPANS = 40
_MOST_MENTIONS = 3  # an answer that is mentioned more often is a common word
_SCORED, _NO_WORDS = ("answer", "distractor"), ("clean", "corrupt", "group", "literal")

type Rule = tuple[str, ...]  # "auto", or columns, or templates
type Names = tuple[str, ...]  # one for each token of a prompt
type _Run = tuple[str, tuple[int, ...]]  # a name and its tokens


def as_rule(spans: str | Sequence[str]) -> Rule:
    rule = (spans,) if isinstance(spans, str) else tuple(spans)
    if isinstance(spans, Mapping) or not rule or not all(isinstance(entry, str) for entry in rule):
        raise InputError(
            "Give spans as 'auto', as the names of columns of the pairs, or as templates with {slots}."
        )
    return rule


def name_tokens(model: Model, table: pd.DataFrame, examples: list[Example], rule: Rule) -> list[Names]:
    """For each row, the span of each token of its prompt."""
    if NAMED in table:
        return table[NAMED].tolist()
    rows = table.to_dict("records")
    if rule == AUTO:
        runs = [_automatic(model, e, row) for e, row in zip(examples, rows, strict=True)]
    elif all("{" in entry for entry in rule):
        runs = [_slots(model, e, rule) for e in examples]
    else:
        columns = {name: _column(table, name) for name in rule}
        runs = [
            [run for name, own in columns.items() for run in _cell(model, e, name, row[own])]
            for e, row in zip(examples, rows, strict=True)
        ]
    return [_completed(own, e) for own, e in zip(runs, examples, strict=True)]


def _column(table: pd.DataFrame, name: str) -> Any:
    by_spelling = {str(column).strip().lower(): column for column in table}
    if name.strip().lower() not in by_spelling:
        raise unknown("column of spans", name, [*AUTO, *by_spelling])
    return by_spelling[name.strip().lower()]


def _cell(model: Model, e: Example, name: str, cell: Any) -> list[_Run]:
    """Every mention of a text, or else positions as `patch` takes them. An empty cell marks nothing."""
    if cell is None or (isinstance(cell, float) and np.isnan(cell)):
        return []
    if isinstance(cell, str) and (mentions := _mentions(model, e, cell)):
        return [(name, tokens) for tokens in mentions]
    (chosen,) = select(model, [e], pd.Series([cell], [e.row], object))
    indices = range(len(e.clean))
    return [
        (name, tuple(indices[chosen] if isinstance(chosen, slice) else sorted({indices[i] for i in chosen})))
    ]


def _mentions(model: Model, e: Example, text: str) -> list[tuple[int, ...]]:
    starts = whole_words(e.text, text.strip())
    return tokens_at(model, e, [(start, start + len(text.strip())) for start in starts]) if starts else []


def _slots(model: Model, e: Example, templates: Rule) -> list[_Run]:
    for template in templates:
        try:
            pieces = [(text, slot) for text, slot, _, _ in Formatter().parse(template)]
        except ValueError:
            raise InputError(f"The braces of {template!r} do not pair up: write a plain one twice.") from None
        # An atomic group takes the text up to the next fixed piece, and never tries a later one.
        pattern = "".join(
            f"(?>(.+?){re.escape(after)})" if at < len(pieces) - 1 else f"(.+){re.escape(after)}"
            for at, (after, _) in enumerate(pieces[1:], 1)
        )
        opening, last_slot = re.escape(pieces[0][0]), "(.+)" if pieces[-1][1] is not None else ""
        if found := re.fullmatch(opening + pattern + last_slot, e.text, re.DOTALL):
            slots = [slot for _, slot in pieces if slot is not None]
            tokens = tokens_at(model, e, found.regs[1:])
            return [(slot, own) for slot, own in zip(slots, tokens, strict=True) if slot]
    raise InputError(f"Row {e.row} fits no template of the spans: add one for {e.text!r:.80}.")


def _automatic(model: Model, e: Example, row: dict[Any, Any]) -> list[_Run]:
    """Another column names only what is changed, since it may hold any word."""
    if len(e.clean) != len(e.corrupt):
        raise InputError(
            f"The prompts of row {e.row} differ in length, so its changes have no place: drop it."
        )
    changed = {i for i, (a, b) in enumerate(zip(e.clean, e.corrupt, strict=True)) if a != b}
    runs, taken = list[_Run](), set[int]()
    for name in sorted(row, key=lambda name: name in _SCORED):
        if name in _NO_WORDS or not isinstance(row[name], str) or not model.tokenizer.is_fast:
            continue
        mentions = _mentions(model, e, row[name])
        marks_all = name in _SCORED and len(mentions) <= _MOST_MENTIONS
        for tokens in mentions:
            if taken.isdisjoint(tokens) and (marks_all or changed.intersection(tokens)):
                runs.append((str(name), tokens))
                taken.update(tokens)
    rest = groupby(range(len(e.clean)), lambda i: i in changed and i not in taken)
    return runs + [("change", tuple(tokens)) for is_changed, tokens in rest if is_changed]


def _completed(runs: list[_Run], e: Example) -> Names:
    marked, seen = dict[int, str](), Counter[str]()
    for name, tokens in sorted(runs, key=lambda run: run[1]):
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
