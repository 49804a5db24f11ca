"""Where the notebooks, starter data and cache live, and digests of files."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from platformdirs import user_cache_path

PACKAGE = Path(__file__).parent
BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
_REMEMBER_ABOVE = 50_000_000  # bytes


def home() -> Path:
    """The folder with `notebooks` and `data`: the user's copy if they work inside one, or else ours."""
    here = Path.cwd()
    copies = (
        f for f in (here, *here.parents) if (f / "notebooks" / "grids").is_dir() and (f / "data").is_dir()
    )
    return next(copies, BUNDLED)


def cache() -> Path:
    return user_cache_path("circutils", ensure_exists=True)


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the writing succeeds."""
    target = Path(path).expanduser()
    partial = target.with_name(f".{target.name}.partial")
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
    note = cache() / f"{hashlib.sha256(repr(state).encode()).hexdigest()}.sha256"
    if not note.is_file() or not note.stat().st_size:
        with path.open("rb") as file:
            note.write_text(hashlib.file_digest(file, "sha256").hexdigest())
    return note.read_text()
