"""Users' files as text."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import chardet

from circutils.errors import InputError

MAX_BYTES = 200_000_000
# What spreadsheets and editors save in: Unicode, the code pages of Windows, and that of old Macs.
_ENCODINGS = [
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "macroman",
    "cp874",
    "cp932",
    "cp949",
    "gb18030",
    "big5",
]
_ENCODINGS += [f"cp{page}" for page in range(1250, 1258)]
_RIVAL = 0.85  # a guess with this share of the best one's confidence must give the same text


def decode(content: bytes, origin: str) -> str:
    """The text, unless its encoding is in doubt. Line ends become line feeds."""
    guesses = chardet.detect_all(
        content, ignore_threshold=True, max_bytes=len(content) + 1, include_encodings=_ENCODINGS
    )
    likely = [
        guess["encoding"] for guess in guesses if guess["confidence"] >= _RIVAL * guesses[0]["confidence"]
    ]
    texts = {content.decode(encoding or "utf-8", "replace") for encoding in likely}
    text = texts.pop()
    if texts or text.count("\ufffd") > content.count("\ufffd".encode()):
        raise InputError(
            f"{origin} is not UTF-8 text, and its encoding is unclear: save it as UTF-8 ('CSV UTF-8' in Excel)."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Refuse a user's file that is missing or too large, and explain what goes wrong in reading it."""
    if not path.is_file():
        raise InputError(f"There is no file {str(path.absolute())!r}: check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path.name} is larger than {MAX_BYTES // 10**6} MB: pass a sample of its rows.")
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path.name} cannot be read ({error.strerror}): close it in other programs, or use a copy."
        ) from None
    except (json.JSONDecodeError, csv.Error) as error:
        raise InputError(
            f"{path.name} is not valid {path.suffix[1:].upper()} ({error}): check its quotes, or save it again."
        ) from None
