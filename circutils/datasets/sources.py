"""Where each data file comes from."""

import errno
import os
from pathlib import Path

import pooch

from circutils.errors import InputError, unknown
from circutils.io.files import cache, digest, home

_REGISTRY = Path(__file__).with_name("public.txt").read_text(encoding="utf-8")
PUBLIC = {name: (url, checksum) for name, url, checksum in map(str.split, _REGISTRY.splitlines())}


def starter(name: str) -> Path:
    """The path of a starter file, such as `syntax/tasks.csv`."""
    folder = home() / "data"
    if not (folder / name).is_file():
        raise unknown(
            "starter file", name, (path.relative_to(folder).as_posix() for path in folder.glob("*/*"))
        )
    return folder / name


def public(name: str) -> Path:
    """The path of a public file: under the folder `CIRCUTILS_DATA` if that is set, or else downloaded once."""
    url, checksum = PUBLIC[name]
    if folder := os.environ.get("CIRCUTILS_DATA"):
        path = Path(folder, name)
        if not path.is_file() or digest(path) != checksum:
            raise InputError(f"{path} is missing or altered: save {url} there, or unset CIRCUTILS_DATA.")
        return path
    try:
        return Path(pooch.retrieve(url, checksum, Path(name).name, cache() / Path(name).parent))
    except (OSError, ValueError) as error:
        if isinstance(error, PermissionError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EROFS):
            raise InputError(
                f"{name} cannot be saved in the cache ({error}): make it writable, with room to spare, or set CIRCUTILS_DATA."
            ) from None
        raise InputError(
            f"{url} could not be downloaded whole: check the connection, or save it as {name} in a folder "
            "and point CIRCUTILS_DATA there."
        ) from None
