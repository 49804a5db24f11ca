"""Keep the finished steps of a notebook until the whole of it finishes, so that an interrupted one resumes."""

import functools
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from circutils.io.files import PACKAGE, cache, replacing
from circutils.io.tables import read_csv, write_csv
from circutils.running import provenance, sources
lazy from circutils.methods.tuning.updates import load_update


class Steps:
    """The stored steps of one run. `history` is the live list of the cells that the kernel has executed."""

    def __init__(self, run: Mapping[str, Any], history: Sequence[str]) -> None:
        self.folder, self.history = cache() / "unfinished" / provenance.checksum(run)[:16], history

    def resumable(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def resumed(*arguments: Any) -> Any:
            # Running a cell again changes nothing, but going back to an earlier version of one does.
            cells = [*dict.fromkeys(c for c in reversed(self.history) if not c.startswith("# Parameters\n"))]
            given = [
                x.to_json() if isinstance(x, pd.DataFrame | pd.Series) else x for x in (*inputs, *arguments)
            ]
            helpers = [
                sources.code_digest(path.read_bytes())
                for path in sources.loaded()
                if not path.is_relative_to(PACKAGE)
            ]
            key = provenance.checksum([sources.package_digest(), helpers, cells, function.__name__, given])
            if not (found := list(self.folder.glob(f"{key}.*"))):
                found = [self._store(key, function(*arguments))]
            if found[0].suffix == ".csv":
                return read_csv(found[0])
            return load_update(found[0])

        return resumed

    def _store(self, key: str, result: Any) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not isinstance(result, pd.DataFrame):
            result.save(path := self.folder / f"{key}.safetensors")
            return path
        with replacing(path := self.folder / f"{key}.csv") as partial:
            write_csv(result.reset_index(drop=not any(result.index.names)), partial, float_format=None)
        return path

    def forget(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
