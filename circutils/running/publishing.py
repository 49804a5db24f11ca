"""Put a run's new results in the place of its old ones, whole or not at all. Files that it did not write are kept."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from circutils.errors import InputError
from circutils.running.provenance import read_record


@contextmanager
def staging(results: Path) -> Iterator[Path]:
    """An empty folder for the new results."""
    staged = _beside(results, "new")
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        yield staged
    finally:
        recover(results)
        shutil.rmtree(staged, ignore_errors=True)


def swap(staged: Path, results: Path, spare: Path) -> None:
    """Where the old results cannot be moved, as on Windows while one is open, the new ones go to `spare`."""
    try:
        if results.exists():
            results.rename(_beside(results, "old"))
        staged.rename(results)
    except OSError as error:
        kept = shutil.move(staged, _unused(spare))
        raise InputError(
            f"{results} could not be replaced ({error.strerror}), so the new results are in {kept}. "
            "Close any of its files that are open, and move them there."
        ) from None


def recover(results: Path) -> None:
    """Finish a swap, or undo one that was cut off half-way."""
    old = _beside(results, "old")
    if not old.exists():
        return
    if not results.exists():
        old.rename(results)
        return
    record = read_record(old)
    written = {"run.json", *record.get("files", ())} if record else set()
    for name in files_in(old):
        if name not in written:
            (results / name).parent.mkdir(parents=True, exist_ok=True)
            (old / name).rename(_unused(results / name))
        elif name != "run.json":  # which goes last, since it says which files are the run's
            (old / name).unlink()
    shutil.rmtree(old)


def files_in(folder: Path) -> list[str]:
    """Links count as files, whatever they lead to."""
    paths = [parent / name for parent, _, names in folder.walk() for name in names]
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _unused(path: Path) -> Path:
    while path.exists():
        path = path.with_stem(f"{path.stem} (kept)")
    return path


def _beside(results: Path, suffix: str) -> Path:
    return results.with_name(f".{results.name}.{suffix}")
