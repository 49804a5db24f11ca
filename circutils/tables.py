"""Read tables as people save them, and write tables that spreadsheets open safely."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias
from zipfile import BadZipFile

import pandas as pd

from circutils.errors import InputError, listing

Table: TypeAlias = str | PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]
MAX_BYTES = 200_000_000
MAX_ROWS = 1_000_000
_HEADER_WITHIN = 50  # rows
_FORMULA = r"'*(?:[=@\t\r]|[+-](?![\d.]+$))"


def read_table(
    source: Table, required: Sequence[str], aliases: Mapping[str, str] | None = None
) -> pd.DataFrame:
    """A file, DataFrame or list of dicts as a new DataFrame with lower-case column names.

    Cells of files stay exactly as typed, and empty ones are None. Empty rows are dropped. The header
    is the first row that names a required column, so a title may stand above it.
    """

    def column(name: object) -> str:
        plain = "" if _is_empty(name) else str(name).strip().lower()
        return (aliases or {}).get(plain, plain)

    def is_header(row: Sequence[object]) -> bool:
        return set(required) <= {column(cell) for cell in row}

    if isinstance(source, str | PathLike):
        origin, table = Path(source).name, _read_file(Path(source).expanduser(), is_header)
    else:
        origin = "The table"
        table = source if isinstance(source, pd.DataFrame) else _from_records(list(source), origin)
    if len(table) > MAX_ROWS:
        raise InputError(f"{origin} has more than {MAX_ROWS:,} rows: pass a sample of them.")
    names = [column(name) for name in table.columns]
    if missing := [name for name in required if name not in names]:
        raise InputError(
            f"{origin} has no {missing[0]!r} column (it has: {listing(filter(None, names)) or 'none'}): "
            f"name its columns {listing(required)}."
        )
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{origin} has two {twice[0]!r} columns: remove or rename one.")
    cells = [[None if _is_empty(cell) else cell for cell in row] for row in table.astype(object).to_numpy()]
    filled = [any(str(cell).strip() for cell in row if cell is not None) for row in cells]
    index = table.index if table.index.is_unique else None
    table = pd.DataFrame(cells, index=index, columns=names, dtype=object).loc[
        filled, [bool(n) for n in names]
    ]
    if table.empty:
        raise InputError(f"{origin} has no rows: add some under the header.")
    return table if isinstance(source, pd.DataFrame) else table.reset_index(drop=True)


def _is_empty(cell: object) -> bool:
    return cell == "" if isinstance(cell, str) else pd.api.types.is_scalar(cell) and pd.isna(cell)


def _read_file(path: Path, is_header: Any) -> pd.DataFrame:
    if not path.is_file():
        raise InputError(f"There is no file {str(path)!r}: check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path.name} is larger than {MAX_BYTES // 10**6} MB: pass a sample of its rows.")
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx"):
        raise InputError(f"{path.name} is not a CSV, TSV, JSON, JSONL or xlsx file: save it as one.")
    try:
        if suffix == ".xlsx":
            sheets = pd.read_excel(
                path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
            )
            candidates = [sheet.to_numpy().tolist() for sheet in sheets.values()]
            if sum(any(map(is_header, rows[:_HEADER_WITHIN])) for rows in candidates) > 1:
                raise InputError(f"{path.name} has such a table on several sheets: keep one.")
            return _under_header(candidates, is_header, path.name)
        text = path.read_text(encoding="utf-8-sig")
        if suffix == ".json":
            return _from_records(json.loads(text, parse_int=str, parse_float=str), path.name)
        if suffix == ".jsonl":
            lines = filter(str.strip, text.split("\n"))
            return _from_records([json.loads(x, parse_int=str, parse_float=str) for x in lines], path.name)
        return _under_header([_split(text, is_header)], is_header, path.name)
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8 text: save it as 'CSV UTF-8'.") from None
    except (json.JSONDecodeError, BadZipFile, csv.Error) as error:
        raise InputError(
            f"{path.name} is not valid {suffix[1:].upper()} ({error}): check its quotes, or save it again."
        ) from None


def _split(text: str, is_header: Any) -> list[list[str]]:
    """The rows of delimited text, by the separator that its header uses."""
    lines = text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    options = [
        (line, mark, next(csv.reader([line], delimiter=mark), [])) for line in lines for mark in ",;\t|"
    ]
    headers = [option for option in options if is_header(option[2])] or options[:4]
    line, mark, _ = max((h for h in headers if h[0] == headers[0][0]), key=lambda h: len(h[2]))
    padded = f"{mark} " in line  # "clean, corrupt": the space after a separator is layout
    csv.field_size_limit(MAX_BYTES)
    try:
        return list(csv.reader(io.StringIO(text), delimiter=mark, strict=True, skipinitialspace=padded))
    except csv.Error:
        if mark != "\t":
            raise
        return [row.split("\t") for row in text.split("\n")]  # tab-separated text often has no quoting


def _under_header(candidates: list[list[list[Any]]], is_header: Any, origin: str) -> pd.DataFrame:
    for rows in candidates:
        for at, header in enumerate(rows[:_HEADER_WITHIN]):
            if not is_header(header):
                continue
            width = max(i for i, name in enumerate(header) if name != "") + 1
            for number, row in enumerate(rows[at + 1 :], at + 2):
                if any(str(cell).strip() for cell in row[width:]):
                    raise InputError(
                        f"Row {number} of {origin} has more cells than the header: "
                        "put quotes around text that contains the separator."
                    )
            body = [(row + [""] * width)[:width] for row in rows[at + 1 :] if row != header]
            return pd.DataFrame(body, columns=header[:width], dtype=object)
    return pd.DataFrame(columns=next((row for row in candidates[0] if any(row)), []))


def _from_records(records: Any, origin: str) -> pd.DataFrame:
    if not isinstance(records, list) or not all(isinstance(record, Mapping) for record in records):
        raise InputError(f"{origin} is not a list of rows: give one object for each row.")
    return pd.DataFrame(records, dtype=object)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write a table. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def guard(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA, cell) else cell

    table.map(guard).rename(columns=guard).to_csv(path, index=False, float_format="%.8g", lineterminator="\n")


def read_csv(path: Path) -> pd.DataFrame:
    """Read back what `write_csv` wrote."""

    def unguard(cell: Any) -> Any:
        return cell[1:] if isinstance(cell, str) and re.match(f"'{_FORMULA}", cell) else cell

    return pd.read_csv(path, keep_default_na=False, na_values=[""]).map(unguard).rename(columns=unguard)
