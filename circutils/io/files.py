"""Where the notebooks, starter data and cache live, and digests of files."""

import hashlib
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from platformdirs import user_cache_path

from circutils.errors import InputError

PACKAGE = Path(__file__).parents[1]
BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
_REMEMBER_ABOVE = 50_000_000  # bytes
_OUTPUTS = ("results", "runs", "figures", "__pycache__")


def home() -> Path:
    """The folder with `notebooks` and `data`: the user's copy if they work inside one, or else ours."""
    here = Path.cwd()
    copies = (
        f for f in (here, *here.parents) if (f / "notebooks" / "grids").is_dir() and (f / "data").is_dir()
    )
    return next(copies, BUNDLED)


def source_files(folder: Path) -> Iterator[Path]:
    """The files under `folder`, less hidden ones and what running notebooks there has left."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in _OUTPUTS:
            continue
        if path.is_dir():
            yield from source_files(path)
        elif path.is_file():
            yield path


def short_name(model: object) -> str:
    """The last part of a hub id or a path, for a title."""
    return re.split(r"[/\\]", str(model).rstrip("/\\"))[-1]


def cache() -> Path:
    return user_cache_path("circutils", ensure_exists=True)


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the writing succeeds."""
    target = Path(path).expanduser()
    if not target.parent.is_dir():
        raise InputError(
            f"There is no folder {str(target.parent.absolute())!r} to save {target.name} in: make it first."
        )
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")  # each writer has its own
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: str | PathLike[str], content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def digest(path: Path) -> str:
    """The SHA-256 of a file. Weights are read again only after they have been touched."""
    status = path.stat()
    if status.st_size <= _REMEMBER_ABOVE:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    state = (str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = f"{hashlib.sha256(repr(state).encode()).hexdigest()}.sha256"
    with suppress(OSError):
        if remembered := (cache() / note).read_text(encoding="ascii"):
            return remembered
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):  # a full or read-only cache costs only time
        write_whole(cache() / note, found.encode())
    return found
