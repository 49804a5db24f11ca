"""Read tables as people save them, and write tables that spreadsheets open safely."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from circutils.errors import InputError, listing
from circutils.io.formulas import guarded, unguarded
from circutils.io.text import MAX_BYTES, decode, opening
from circutils.io.workbooks import Altered, read_sheets

type Table = str | PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]
type Named = Callable[[Sequence[object]], float]  # the share of the required columns that a row names
MAX_ROWS = 1_000_000
_HEADER_WITHIN = 50  # rows
_NOT_SPACE = re.compile(r"\S")
# Text that would not be read back as text unless it is quoted.
_AMBIGUOUS = r"(?is)\s*[+-]?([\d.]+(e[+-]?\d+)?|inf|infinity|nan|true|false)\s*|\s+|.*\r.*"
_QUOTED = "\ufdd0,"  # marks such text on its way through pandas; Unicode reserves the character for this


class MissingColumn(InputError):
    """A table lacks a required column."""


def read_table(
    source: Table | Sequence[str],
    required: Sequence[str],
    aliases: Mapping[str, str] | None = None,
    *,
    optional: Sequence[str] = (),
    gaps: bool = False,
) -> pd.DataFrame:
    """A file, DataFrame or list of dicts as a new DataFrame with lower-case column names.

    Cells of files stay exactly as typed, and empty ones are None. Empty rows are dropped. The header is the first
    row that names the `required` columns, so a title may stand above it. Those must be filled in every row, unless
    `gaps` are allowed. In them and the `optional` ones, text that a spreadsheet has altered is refused.
    A list of texts will do for one required column.
    """

    def column(name: object) -> str:
        plain = "" if _is_empty(name) else str(name).strip().lower()
        return (aliases or {}).get(plain, plain)

    def named(row: Sequence[object]) -> float:
        return len(set(required) & set(map(column, row))) / len(set(required)) if required else any(row)

    if isinstance(source, str | PathLike):
        origin, table = Path(source).name, _read_file(Path(source).expanduser(), named)
    elif len(required) == 1 and _is_texts(source):
        origin, table = "The list", pd.DataFrame({required[0]: source}, dtype=object)
        refuse_empty(table[required[0]].map(_is_blank))  # here an empty row is a missing text, not layout
    else:
        origin, table = "The table", source if isinstance(source, pd.DataFrame) else _from_records(source)
    if len(table) > MAX_ROWS:
        raise InputError(f"{origin} has more than {MAX_ROWS:,} rows: pass a sample of them.")
    names = [column(name) for name in table.columns]
    if missing := [name for name in required if name not in names]:
        raise MissingColumn(
            f"{origin} has no {missing[0]!r} column (it has: {listing(filter(None, names)) or 'none'}): "
            f"name its columns {listing(required)}."
        )
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{origin} has two {twice[0]!r} columns: remove or rename one.")
    cells = [[None if _is_empty(cell) else cell for cell in row] for row in table.astype(object).to_numpy()]
    filled = [not all(map(_is_blank, row)) for row in cells]
    index = table.index if table.index.is_unique else None
    table = pd.DataFrame(cells, index=index, columns=names, dtype=object).loc[
        filled, [bool(n) for n in names]
    ]
    if table.empty:
        raise InputError(f"{origin} has no rows: add some under the header.")
    table = table if isinstance(source, pd.DataFrame | pd.Series) else table.reset_index(drop=True)
    for name in table.columns.intersection([*required, *optional]):
        if altered := next((cell for cell in table[name] if isinstance(cell, Altered)), None):
            raise altered.error(origin)
        if name in required and not gaps:
            refuse_empty(table[name].map(_is_blank))
    return table


def refuse_empty(empty: pd.Series) -> None:
    """`empty` is named after a column, and true in the rows where that lacks a value."""
    if empty.any():
        rows = listing(empty.index[empty])
        raise InputError(f"The column {empty.name} is empty in rows {rows} (from 0): fill it in.")


def _is_texts(source: object) -> bool:
    return isinstance(source, pd.Series | list | tuple) and all(isinstance(text, str) for text in source)


def _is_empty(cell: object) -> bool:
    return cell == "" if isinstance(cell, str) else pd.api.types.is_scalar(cell) and pd.isna(cell)


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _read_file(path: Path, named: Named) -> pd.DataFrame:
    with opening(path):
        suffix = path.suffix.lower()
        if suffix not in (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx"):
            raise InputError(f"{path.name} is not a CSV, TSV, JSON, JSONL or xlsx file: save it as one.")
        if suffix == ".xlsx":
            sheets = read_sheets(path, MAX_BYTES)
            shares = [max(map(named, rows[:_HEADER_WITHIN]), default=0) for rows in sheets]
            if shares.count(1) > 1:
                raise InputError(f"{path.name} has such a table on several sheets: keep one.")
            rows = sheets[shares.index(max(shares))]
            texts = [[cell if isinstance(cell, str) else str(cell) for cell in row] for row in rows]
            return _under_header(texts, named, path.name)
        text = decode(path.read_bytes(), path.name)
        if suffix in (".json", ".jsonl"):
            return _from_records(_json_rows(text, named), path.name)
        return _delimited(text, named, path.name)


def _json_rows(text: str, named: Named) -> list[Any]:
    """The rows of a list, of an object that wraps one list of rows, or of JSON lines."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    values, end = list[Any](), 0
    while len(values) <= MAX_ROWS and (start := _NOT_SPACE.search(text, end)):
        value, end = decoder.raw_decode(text, start.start())
        values.append(value)
    if len(values) != 1:
        return values
    (value,) = values
    if isinstance(value, dict) and named(list(value)) < 1:
        wrapped = [
            rows for rows in value.values() if isinstance(rows, list) and rows and isinstance(rows[0], dict)
        ]
        if len(wrapped) == 1:
            return wrapped[0]
    return value if isinstance(value, list) else values


def _delimited(text: str, named: Named, origin: str) -> pd.DataFrame:
    """Delimited text, by the separator that its header uses."""
    csv.field_size_limit(MAX_BYTES)
    lines = text.split("\n", _HEADER_WITHIN)

    def fit(option: tuple[int, str]) -> tuple[float, int, int]:
        cells = next(csv.reader([lines[option[0]]], delimiter=option[1], skipinitialspace=True), [])
        return named(cells), -option[0], len(cells)

    at, mark = max(((at, mark) for at in range(len(lines[:_HEADER_WITHIN])) for mark in ",;\t|"), key=fit)
    padded = f"{mark} " in lines[at]  # "clean, corrupt": the space after a separator is layout
    text = "\n" * at + "\n".join(lines[at:])  # a title need not be valid CSV
    rows = csv.reader(io.StringIO(text), delimiter=mark, strict=True, skipinitialspace=padded)
    try:
        return _under_header(_none_swallowed(rows, origin) if mark == "\t" else rows, named, origin)
    except csv.Error as error:
        if mark != "\t":
            raise csv.Error(f"{error}, by line {rows.line_num}") from None
        # Tab-separated text often has no quoting.
        return _under_header((row.split("\t") for row in text.split("\n")), named, origin)


def _none_swallowed(rows: Any, origin: str) -> Iterator[list[str]]:
    """In a file that has no quoting, a text that opens with a quote would swallow the rows up to the next one."""
    for row in rows:
        lines = "\t".join(row).split("\n")
        if (
            len(lines) > 1
            and len(row) > 1
            and all(line.count("\t") == len(row) - 1 for line in lines if line.strip())
        ):
            raise InputError(
                f"The quote that opens in line {rows.line_num - len(lines) + 1} of {origin} closes only in line "
                f"{rows.line_num}, which would make those rows one: remove it, or save the table as xlsx or CSV."
            )
        yield row


def _under_header(rows: Iterable[list[str]], named: Named, origin: str) -> pd.DataFrame:
    """The rows under the header; or if a column is missing, just the likeliest header. Reading stops past the limit."""
    rows = iter(rows)
    top = list(islice(rows, _HEADER_WITHIN))
    header = max(filter(any, top), key=named, default=[])
    if named(header) < 1:
        return pd.DataFrame(columns=header)
    at, width, body = top.index(header), max(i for i, name in enumerate(header) if name) + 1, list[Any]()
    for number, row in enumerate(chain(top[at + 1 :], rows), at + 2):
        if "".join(row[width:]).strip():
            raise InputError(
                f"Row {number} of {origin} has more cells than the header: "
                "name every column, and put quotes around text that contains the separator."
            )
        if row != header and "".join(row).strip():
            body.append((row + [""] * width)[:width])
        if len(body) > MAX_ROWS:
            break
    return pd.DataFrame(body, columns=header[:width], dtype=object)


def _from_records(source: Any, origin: str = "The table") -> pd.DataFrame:
    records = list(islice(source, MAX_ROWS + 1)) if isinstance(source, Iterable) else [source]
    if not all(isinstance(record, Mapping) for record in records):
        raise InputError(f"{origin} is not a list of rows: give one object for each row.")
    return pd.DataFrame(records, dtype=object)


def write_csv(table: pd.DataFrame, path: Path, float_format: str | None = "%.8g") -> None:
    """Write a table. Text that looks like a number is quoted, and a formula gets a leading apostrophe."""

    def guard(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        cell = guarded(cell)
        return _QUOTED + cell if re.fullmatch(_AMBIGUOUS, cell) else cell

    table = table.apply(lambda cells: cells if pd.api.types.is_float_dtype(cells) else cells.map(guard))
    text = table.rename(columns=guard).to_csv(index=False, float_format=float_format, lineterminator="\n")
    path.write_bytes(text.replace(f'"{_QUOTED}', '"').encode())


def read_csv(path: Path) -> pd.DataFrame:
    """Read back what `write_csv` wrote: a quoted cell is text."""

    def unguard(cell: Any) -> Any:
        return unguarded(cell.removeprefix(_QUOTED)) if isinstance(cell, str) else cell

    def mark(quoted: re.Match[str]) -> str:
        return f'"{_QUOTED}{quoted[0][1:]}' if len(quoted[0]) > 2 else quoted[0]

    text = re.sub(r'(?:"[^"]*")+', mark, path.read_bytes().decode())
    table = pd.read_csv(io.StringIO(text), keep_default_na=False, na_values=[""], low_memory=False)
    return table.map(unguard).rename(columns=unguard)
