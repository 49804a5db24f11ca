"""Prompt pairs: a DataFrame with `clean`, `corrupt`, `answer`, `distractor` and `group`."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from circutils.errors import InputError
from circutils.io.tables import MissingColumn, Table, read_table

type Prompts = Table | Sequence[str] | pd.Series
TOKEN_ID = re.compile(r"token_id:(\d+)")  # an answer that is given as a token, not as text
_ALIASES = {
    "corrupted": "corrupt",
    "answers": "answer",
    "distractors": "distractor",
    "wrong_answers": "distractor",
}
_ID_COLUMNS = {"answer": "correct_idx", "distractor": "incorrect_idx"}  # as EAP-IG names them


def read_pairs(
    source: Table, *, literal: bool = False, columns: Mapping[str, str] | None = None
) -> pd.DataFrame:
    """Pairs from a CSV, TSV, JSON, JSONL or xlsx file, a DataFrame or a list of dicts.

    `clean` and `corrupt` are required. An `answer` or `distractor` is text, or a list of alternatives
    (`["a", "b"]` in a cell). Other columns are kept. `columns` maps a file's own names to these; one that
    ends in `_id`, `_ids` or `_idx` holds token ids. With `literal`, answers are scored exactly as typed;
    otherwise `Paris` after a word means ` Paris`.
    """
    renamed = {theirs.strip().lower(): ours for theirs, ours in (columns or {}).items()}
    try:
        pairs = _read(source, list(dict.fromkeys(["clean", "corrupt", *renamed.values()])), renamed)
    except MissingColumn as error:
        raise InputError(
            f"{error} Or map its names, as in read_pairs(file, columns={{'prompt': 'clean'}})."
        ) from None
    return pairs.assign(literal=True) if literal else pairs


def read_prompts(source: Any) -> pd.DataFrame:
    """Like `read_pairs`, for methods that need no corrupt prompt. A list of texts will do."""
    return _read(source, ["clean"], {})


def _read(source: Table, required: list[str], renamed: dict[str, str]) -> pd.DataFrame:
    readers: dict[str, Callable[[Any], Any]] = {
        "clean": _prompt,
        "corrupt": _prompt,
        "group": as_text,
        "answer": _answer,
        "distractor": _answer,
    }
    table = read_table(source, required, _ALIASES | renamed, optional=list(readers))
    as_ids = {
        ours for theirs, ours in renamed.items() if ours in _ID_COLUMNS and re.search(r"_id[sx]?$", theirs)
    }
    if "answer" not in table and "distractor" not in table and set(_ID_COLUMNS.values()) <= set(table):
        table = table.assign(**{ours: table[theirs] for ours, theirs in _ID_COLUMNS.items()})
        as_ids = set(_ID_COLUMNS)
    readers |= dict.fromkeys(as_ids, _token_ids)
    for name in table.columns.intersection(list(readers)):
        cells = [None if cell is None else readers[name](cell) for cell in table[name]]
        table[name] = pd.Series(cells, index=table.index, dtype=object)
    return table


def _token_ids(cell: Any) -> str | tuple[str, ...] | None:
    texts = alternatives(_spelled(cell) if isinstance(cell, str) else cell)
    if not all(text.isdecimal() for text in texts):
        raise InputError(f"{cell!r:.60} is not a token id: give whole numbers, or name the column `answer`.")
    marked = [f"token_id:{text}" for text in texts]
    return marked[0] if len(marked) == 1 else _answer(marked)


def _prompt(cell: Any) -> str:
    """Chat messages are kept as their JSON, which is also how a cell of a file gives them."""
    if isinstance(cell, list | tuple | np.ndarray) and as_messages(
        text := json.dumps(list(cell), ensure_ascii=False, default=str)
    ):
        return text
    return as_text(cell)


def as_messages(prompt: str) -> list[dict[str, str]] | None:
    """The chat messages that a prompt spells out, if it does."""
    messages = _spelled(prompt) if re.match(r"\s*\[\s*\{", prompt) else None
    if isinstance(messages, list) and all(
        isinstance(m, dict) and isinstance(m.get("content"), str) and "role" in m for m in messages
    ):
        return messages
    return None


def _spelled(text: str, **options: Any) -> Any:
    """The value that a cell spells in JSON, or in Python as pandas saves a list. Otherwise the text itself."""
    with suppress(json.JSONDecodeError):
        return json.loads(text, **options)
    with suppress(SyntaxError, ValueError, TypeError):
        return ast.literal_eval(text)
    return text


def as_text(cell: Any) -> str:
    if not pd.api.types.is_scalar(cell):
        raise InputError(f"{cell!r:.60} is not text: give each prompt and answer as a string.")
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def alternatives(cell: Any) -> list[str]:
    """The texts in a cell that holds one, a list of them, or such a list spelled out."""
    if isinstance(cell, str) and re.match(r"""\[\s*["']|\('""", cell):
        cell = (
            value
            if isinstance(value := _spelled(cell, parse_int=str, parse_float=str), list | tuple)
            else cell
        )
    items = cell if isinstance(cell, list | tuple | set | frozenset | np.ndarray) else [cell]
    return [text for text in map(as_text, items) if text]


def _answer(cell: Any) -> str | tuple[str, ...] | None:
    texts = alternatives(cell)
    return (
        texts[0]
        if pd.api.types.is_scalar(cell) and texts == [as_text(cell)]
        else tuple(sorted(set(texts))) or None
    )
