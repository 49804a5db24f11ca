"""Find the marked runs of tokens in each prompt: by columns, by a template's slots, or by what the corruption changes."""

import re
from itertools import groupby
from string import Formatter
from typing import Any, NamedTuple

import pandas as pd

from circutils.engine.positions import Span, select, tokens_at, whole_words
from circutils.engine.tokens import Example
from circutils.errors import InputError, unknown
from circutils.io.pairs import TOKEN_ID, as_messages, as_text
from circutils.models.model import Model

_MOST_MENTIONS = 3  # an answer that is mentioned more often is a common word
_MOST_UNCHANGED = 3  # tokens of a word that the corruption changes
_SCORED, _NO_WORDS = ("answer", "distractor"), ("clean", "corrupt", "group", "literal")
_INDICES = re.compile(r"\[[-\d\s,]*\]")


class Mark(NamedTuple):
    name: str
    tokens: tuple[int, ...]


class Prompt:
    """A row's clean prompt. Only the user's own text is searched, and not what a chat template puts around it."""

    def __init__(self, model: Model, e: Example, row: dict[Any, Any]) -> None:
        self.model, self.e, self.row = model, e, row
        texts = [message["content"] for message in as_messages(row["clean"]) or []] or [row["clean"]]
        self.parts, end = list[tuple[int, str]](), len(e.text)  # each with where it starts
        for text in map(str.strip, reversed(texts)):
            if text and (start := e.text.rfind(text, 0, end)) >= 0:
                self.parts.insert(0, (start, text))
                end = start

    def mentions(self, sought: str) -> list[tuple[int, ...]]:
        if token := TOKEN_ID.fullmatch(sought):
            sought = self.model.tokenizer.decode([int(token[1])])
        sought = sought.strip()
        starts = [
            start + at for start, text in self.parts if sought in text for at in whole_words(text, sought)
        ]
        return tokens_at(self.model, self.e, [(at, at + len(sought)) for at in starts]) if starts else []

    @property
    def changed(self) -> set[int]:
        if len(self.e.clean) != len(self.e.corrupt):
            raise InputError(
                f"The prompts of row {self.e.row} differ in length, so its changes have no place: drop it."
            )
        return {i for i, (a, b) in enumerate(zip(self.e.clean, self.e.corrupt, strict=True)) if a != b}


def by_columns(prompt: Prompt, names: tuple[str, ...]) -> list[Mark]:
    spellings = {str(column).strip().lower(): column for column in prompt.row}
    if strays := [name for name in names if name.strip().lower() not in spellings]:
        raise unknown("column of spans", strays[0], ["auto", *spellings])
    return [
        Mark(name, own)
        for name in names
        for own in _of_cell(prompt, prompt.row[spellings[name.strip().lower()]])
    ]


def _of_cell(prompt: Prompt, cell: Any) -> list[tuple[int, ...]]:
    """A single value is text, even a number, as it is in a file. A list has positions."""
    if pd.api.types.is_scalar(cell):
        if pd.isna(cell) or not (cell := as_text(cell).strip()):
            return []
        if mentions := prompt.mentions(cell):
            return mentions
        if cell.lstrip("-").isdecimal():
            raise InputError(f"{cell} is not a word of row {prompt.e.row}: for a position, write [{cell}].")
        cell = list(map(int, re.findall(r"-?\d+", cell))) if _INDICES.fullmatch(cell) else Span(cell)
    elif not isinstance(cell, Span) and all(isinstance(text, str) for text in cell):
        return list(dict.fromkeys(tokens for text in cell for tokens in prompt.mentions(text)))
    (chosen,) = select(prompt.model, [prompt.e], pd.Series([cell], [prompt.e.row], object))
    indices = range(len(prompt.e.clean))
    return [tuple(indices[chosen] if isinstance(chosen, slice) else sorted({indices[i] for i in chosen}))]


def by_templates(prompt: Prompt, templates: tuple[str, ...]) -> list[Mark]:
    """The slots of the first that fits the prompt, or its last chat message."""
    start, text = prompt.parts[-1] if prompt.parts else (0, "")
    for template in templates:
        slots, pattern = _compiled(template.strip())
        if found := pattern.fullmatch(text):
            tokens = tokens_at(prompt.model, prompt.e, [(start + a, start + b) for a, b in found.regs[1:]])
            return [Mark(slot, own) for slot, own in zip(slots, tokens, strict=True) if slot]
    raise InputError(f"Row {prompt.e.row} fits no template of the spans: add one for {text!r:.80}.")


def _compiled(template: str) -> tuple[list[str], re.Pattern[str]]:
    try:
        pieces = list(Formatter().parse(template))
    except ValueError:
        raise InputError(f"The braces of {template!r} do not pair up: write a plain one twice.") from None
    slots, fixed = list[str](), [""]  # the fixed text before, between and after the slots
    for text, slot, _, _ in pieces:
        fixed[-1] += re.escape(text)
        if slot is not None:
            slots.append(slot)
            fixed.append("")
    # An atomic group takes the text up to the next fixed piece, and never tries a later one.
    middle = "".join(f"(?>(.+?){text})" for text in fixed[1:-1])
    return slots, re.compile(fixed[0] + middle + f"(.+){fixed[-1]}" * bool(slots), re.DOTALL)


def automatic(prompts: list[Prompt]) -> list[list[Mark]]:
    """Another column than the answers names only what is changed, and only if it does so in most rows, unlike an id."""
    columns = (
        [name for name in prompts[0].row if name not in _NO_WORDS]
        if prompts[0].model.tokenizer.is_fast
        else []
    )
    found = {
        name: [_telling(prompt, name) for prompt in prompts]
        for name in sorted(columns, key=_SCORED.__contains__)
    }
    found = {
        name: own for name, own in found.items() if name in _SCORED or sum(map(bool, own)) > len(prompts) / 2
    }
    return [
        _with_changes(prompt, [Mark(str(name), tokens) for name, own in found.items() for tokens in own[at]])
        for at, prompt in enumerate(prompts)
    ]


def _telling(prompt: Prompt, name: Any) -> list[tuple[int, ...]]:
    cell, changed = prompt.row[name], prompt.changed
    texts = cell if name in _SCORED and isinstance(cell, tuple | list) else [cell]
    texts = [as_text(text) for text in texts if pd.api.types.is_scalar(text) and pd.notna(text)]
    mentions = list(dict.fromkeys(tokens for text in texts for tokens in prompt.mentions(text)))
    if name in _SCORED and len(mentions) <= _MOST_MENTIONS:
        return mentions
    return [
        own for own in mentions if changed.intersection(own) and len(set(own) - changed) <= _MOST_UNCHANGED
    ]


def _with_changes(prompt: Prompt, candidates: list[Mark]) -> list[Mark]:
    """Those that overlap no earlier one, and each other run of changed tokens."""
    marks, taken, changed = list[Mark](), set[int](), prompt.changed
    for mark in candidates:
        if taken.isdisjoint(mark.tokens):
            marks.append(mark)
            taken.update(mark.tokens)
    runs = groupby(range(len(prompt.e.clean)), lambda i: i in changed and i not in taken)
    return marks + [Mark("change", tuple(tokens)) for is_changed, tokens in runs if is_changed]
