"""Resolve a `positions` argument to token indices, row by row."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from circutils.engine.tokens import Example
from circutils.errors import InputError, choose, listing
from circutils.models.model import Model
from circutils.sites import Site, in_source

_FIXED: dict[str, Selection] = {"all": slice(0, None), "last": (-1,), "after_first": slice(1, None)}
_NAMED = (*_FIXED, "between", "unchanged")
Positions = Any  # one of those, indices, or for each row indices, a mask, a text or a Span
# Indices into one prompt, negative from its end; or a slice, for every token from one on, the answers' too.
Selection = tuple[int, ...] | slice


@dataclass(frozen=True)
class Span:
    """The tokens of `text` in a clean prompt. `occurrence` picks one of several: 0 first, -1 last."""

    text: str
    occurrence: int | None = None


@dataclass(frozen=True, eq=False)
class Place:
    """The tokens where an edit applies: a selection for each row."""

    target: Sequence[Selection]  # in the decoder
    source: Sequence[Selection] | None = None  # in a translation model's encoder
    keys: Sequence[Selection] | None = None  # for an edit of attention: what the target's tokens attend to

    def of_rows(self, rows: Sequence[int]) -> Place:
        target, source, keys = (
            side and [side[i] for i in rows] for side in (self.target, self.source, self.keys)
        )
        return Place(target or [], source, keys)

    def is_empty(self) -> list[bool]:
        """For each row."""
        return [not (a or b) for a, b in zip(self.target, self.source or self.target, strict=True)]


def locate(model: Model, examples: list[Example], positions: Positions, sites: Collection[Site]) -> Place:
    """In a translation model, positions count in the source or in the decoder's opening, whichever a site lies in."""
    if not model.translates:
        return Place(select(model, examples, positions))
    sides, nothing = {in_source(site.point) for site in sites}, [()] * len(examples)
    source = select(model, examples, positions) if True in sides else nothing
    target = select(model, in_decoder(examples), positions) if False in sides else nothing
    return Place(target, source)


def in_decoder(examples: list[Example]) -> list[Example]:
    """A translation model's examples, with the decoder's opening as both prompts."""
    return [replace(e, text="", clean=e.opening, corrupt=e.opening) for e in examples]


def select(model: Model, examples: list[Example], positions: Positions) -> list[Selection]:
    """One selection for each example."""
    if isinstance(positions, str):
        choose("positions", positions, _NAMED)
        if positions == "unchanged":
            return [tuple(i for i, a in enumerate(e.clean) if e.corrupt[i : i + 1] == (a,)) for e in examples]
        if positions == "between":
            return [tuple(range(1, len(e.clean) - 1)) for e in examples]
        return [_FIXED[positions]] * len(examples)
    if isinstance(positions, pd.Series):
        if not {e.row for e in examples} <= set(positions.index):
            raise InputError(
                "The positions are indexed differently from the pairs: pass one of their columns."
            )
        rows = positions.loc[[e.row for e in examples]].tolist()
    else:
        rows = _by_row(positions, len(examples))
    if len(rows) != len(examples):
        raise InputError(
            f"There are positions for {len(rows)} rows but {len(examples)} pairs: give one each."
        )
    return [_select_row(model, example, row) for example, row in zip(examples, rows, strict=True)]


def _by_row(positions: Any, n_rows: int) -> list[Any]:
    """A flat list of numbers holds for every row."""
    is_array = hasattr(positions, "tolist")
    given = positions.tolist() if is_array else positions
    given = list(given) if isinstance(given, Iterable) else [given]
    if not given:
        raise InputError("No positions were given: pass 'all', 'last' or some indices.")
    if isinstance(positions, Span):
        return given * n_rows
    if not all(isinstance(item, Real | np.bool_) for item in given):
        return given
    could_be_each = len(given) == n_rows > 1 and not isinstance(given[0], bool | np.bool_)
    if could_be_each and (is_array or len(set(given)) < n_rows):
        raise InputError(
            f"These {n_rows} positions could be one for each row, or all for every row: "
            "pass a list of lists, one for each row."
        )
    return [given] * n_rows


def _is_mask(values: np.ndarray, example: Example) -> bool:
    """0s and 1s are a mask where, as indices, they would repeat."""
    if values.dtype == bool:
        return True
    if len(values) < 2 or not np.isin(values, (0, 1)).all():
        return False
    if len(set(values.tolist())) < len(values):
        return True
    if len(example.clean) == 2:
        raise InputError(
            f"The positions of row {example.row} could be a mask or indices: pass booleans, or 'all'."
        )
    return False


def _select_row(model: Model, example: Example, given: Any) -> Selection:
    if isinstance(given, str | Span):
        return _span(model, example, given if isinstance(given, Span) else Span(given))
    indices, length = np.atleast_1d(given), len(example.clean)
    if _is_mask(indices, example):
        padded_left = len(indices) > length and model.tokenizer.padding_side == "left"
        if len(indices) < length or indices[length:].any() or padded_left:
            raise InputError(
                f"The mask of row {example.row} does not fit its {length} tokens: give it that length, "
                "or pad the mask and the tokenizer on the right."
            )
        indices = np.flatnonzero(indices)
    if indices.size and (
        indices.dtype.kind not in "iu" or indices.min() < -length or indices.max() >= length
    ):
        raise InputError(
            f"Row {example.row} has {length} tokens and no positions {given}: use ones within it."
        )
    return tuple(indices.tolist())


def _span(model: Model, example: Example, span: Span) -> Selection:
    sought = span.text.strip() or span.text
    starts = whole_words(example.text, sought) or _starts(example.text, sought)
    if len(starts) > 1 and span.occurrence is None:
        raise InputError(
            f"{span.text!r} occurs {len(starts)} times in row {example.row}: "
            "say which with Span(text, occurrence=0) or -1 for the last."
        )
    if not -len(starts) <= (span.occurrence or 0) < len(starts):
        raise InputError(f"{span} is not in the clean prompt of row {example.row}: check its spelling.")
    start = starts[span.occurrence or 0]
    return tokens_at(model, example, [(start, start + len(sought))])[0]


def _starts(text: str, sought: str) -> list[int]:
    return [i for i in range(len(text)) if sought and text.startswith(sought, i)]


def whole_words(text: str, sought: str) -> list[int]:
    """Where `sought` starts, other than inside a word."""
    return [
        i
        for i in _starts(text, sought)
        if not (text[i - 1 : i].isalnum() or text[i + len(sought) :][:1].isalnum())
    ]


def tokens_at(model: Model, example: Example, ranges: Iterable[tuple[int, int]]) -> list[tuple[int, ...]]:
    """The tokens that overlap each range of characters in the clean prompt."""
    tokenizer = model.tokenizer
    encoded = tokenizer(example.text, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast)
    if "offset_mapping" not in encoded:
        raise InputError(
            f"The tokenizer of {model.name} cannot say where words lie: give positions as indices."
        )
    offsets, plain = encoded["offset_mapping"], tuple(encoded["input_ids"])
    n_special = len(example.clean) - len(plain)  # they can come before the text, or after it
    shift = next((i for i in range(n_special) if example.clean[i : i + len(plain)] == plain), n_special)
    return [
        tuple(i + shift for i, (a, b) in enumerate(offsets) if a < stop and b > start)
        for start, stop in ranges
    ]


def aligned(selection: Selection, a: int, b: int) -> bool:
    """Whether a selection means the same tokens in prompts of lengths `a` and `b`."""
    return a == b or (isinstance(selection, tuple) and all(-min(a, b) <= i < 0 for i in selection))


def dropped_rows(examples: list[Example], fits: list[bool], unequal: str) -> list[Any]:
    """The rows that do not fit, if `unequal` allows leaving them out and some remain."""
    choose("value of unequal", unequal, ("refuse", "drop"))
    rows = [e.row for e, ok in zip(examples, fits, strict=True) if not ok]
    if rows and (unequal == "refuse" or not any(fits)):
        raise InputError(
            f"The clean and corrupt prompts differ in token length in rows {listing(rows)}: "
            "even them out (`preflight` shows their tokens), or pass unequal='drop'."
        )
    return rows
