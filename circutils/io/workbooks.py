"""The cells of an xlsx file, as near as can be to what was typed into them."""

import re
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

lazy from openpyxl import load_workbook

from circutils.errors import InputError


class Altered(str):
    """A cell whose typed text is lost, such as `1/2` stored as a date. `cause` says which cell, and how."""

    cause: str

    def error(self, origin: str) -> InputError:
        return InputError(f"In {origin}, {self.cause}: format the cells as text, and type them again.")


def read_sheets(path: Path, most_bytes: int) -> list[list[list[Any]]]:
    """Each sheet's rows. A cell is text, a number that is shown plainly, a boolean, or `""`."""
    try:
        with ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > most_bytes:
                raise InputError(
                    f"{path.name} is larger than {most_bytes // 10**6} MB unpacked: pass a sample of its rows."
                )
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),  # of styles that openpyxl lacks
            closing(load_workbook(path, read_only=True, data_only=True)) as values,
            closing(load_workbook(path, read_only=True)) as formulas,
        ):
            return [_rows(*sheets) for sheets in zip(values.worksheets, formulas.worksheets, strict=True)]
    except BadZipFile, KeyError, ParseError:
        raise InputError(
            f"{path.name} is not a valid xlsx file: save it again, without a password."
        ) from None


def _rows(values: Any, formulas: Any) -> list[list[Any]]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs state too few rows
    return [list(map(_cell, *rows, strict=True)) for rows in zip(values.rows, formulas.rows, strict=True)]


def _cell(cell: Any, formula: Any) -> Any:
    value, kind, form = cell.value, cell.data_type, cell.number_format
    if value is None:
        uncomputed = formula.data_type == "f" and kind == "n"
        return _altered(formula, "a formula without a result") if uncomputed else ""
    if kind in ("d", "e"):
        return _altered(cell, "a date or time" if kind == "d" else "an error")
    if kind != "n" or form.lower() in ("general", "@"):
        return value
    if not (digits := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", form)):
        return _altered(cell, f"a number in the format {form}")
    # These formats show what was typed: 007, 2.50, 50%.
    places = len(digits[2] or "")
    width = len(digits[1]) + places + bool(places) + (value < 0)
    return f"{value * (100 if digits[3] else 1):0{width}.{places}f}{digits[3]}"


def _altered(cell: Any, kind: str) -> Altered:
    text = Altered(cell.value)
    text.cause = f"cell {cell.coordinate} is {kind} ({text})"
    return text
