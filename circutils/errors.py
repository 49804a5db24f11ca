"""The one exception that circutils raises for input it cannot use."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from linecache import getline
from traceback import walk_tb


class InputError(ValueError):
    """A model, file or argument that cannot be used. The message says what to do."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback. `%debug` still has the frames."""
        return [*users_line(self), f"InputError: {self}"]


def users_line(error: BaseException) -> list[str]:
    """The innermost line of a notebook that led to an error, if any did."""
    frames = [
        (frame, n)
        for frame, n in walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == "__main__"
    ]
    return [f"Line {n}: {getline(frame.f_code.co_filename, n).strip()}" for frame, n in frames[-1:]]


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not one of `known`, suggesting the nearest."""
    known = list(known)
    by_lower_case = {str(option).lower(): option for option in known}
    near = get_close_matches(str(name).lower(), by_lower_case, n=1)
    advice = f"did you mean {by_lower_case[near[0]]!r}?" if near else f"use one of: {listing(known, 30)}."
    return InputError(f"Unknown {kind} {name!r}: {advice}")


def choose(kind: str, name: object, known: Collection[str]) -> None:
    """Refuse a name that is not one of `known`."""
    if name not in known:
        raise unknown(kind, name, known)
