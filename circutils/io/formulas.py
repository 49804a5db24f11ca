"""A leading apostrophe keeps a spreadsheet from running a cell of text."""

import re

_FORMULA = r"'*(?:[=@\t\r]|[+-](?![\d.]+$))"


def guarded(text: str) -> str:
    return f"'{text}" if re.match(_FORMULA, text) else text


def unguarded(text: str) -> str:
    return text[1:] if re.match(f"'{_FORMULA}", text) else text
