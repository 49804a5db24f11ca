"""What a Dask worker does with a run: unpack it in a scratch folder, execute it, and send back what it wrote."""

import platform
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from distributed import Reschedule, get_worker

from circutils.errors import InputError
from circutils.models import checkpoints
from circutils.running import sources
from circutils.running.gpus import own_gpu
from circutils.running.jobs import Ending
lazy from circutils.running.kernel import execute

OTHER_PACKAGE = (
    "A worker has another circutils, or none: install this one on every machine, and restart the workers."
)


@dataclass
class Parcel:
    package: str  # the digest of the sender's circutils
    notebook: bytes
    parameters: dict[str, Any]
    revisions: dict[str, str]
    files: dict[
        str, bytes
    ]  # the modules beside the notebook, starter data under data/, and the kernel's working folder under work/


@dataclass
class Reply:
    ending: Ending
    results: dict[str, bytes]
    executed: bytes
    log: bytes


def check_package(expected: str) -> None:
    if sources.package_digest() != expected:
        raise InputError(f"{platform.node()}: {OTHER_PACKAGE}")


def check_models(parcel: Parcel) -> None:
    for key, expected in parcel.revisions.items():
        name = parcel.parameters[key]
        try:
            problem = "" if checkpoints.revision(name) == expected else "It has another version."
        except InputError as error:
            problem = str(error)
        if problem:
            raise InputError(
                f"Models are not sent to workers, and {platform.node()} cannot use {name!r}. {problem} "
                "Put a checkpoint at the same path on every machine, or give a hub id as NAME@COMMIT."
            )


def run(parcel: Parcel) -> Reply:
    check_package(parcel.package)
    check_models(parcel)
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    def wanted() -> bool:
        """Dask does not interrupt a task when its client has gone, or when its worker is told to stop."""
        return task.state != "cancelled" and worker.status.name not in ("closing", "closed")

    with tempfile.TemporaryDirectory(dir=worker.local_directory, ignore_cleanup_errors=True) as scratch:
        root = Path(scratch)
        notebook, executed, log, results = (
            root / name for name in ("in.ipynb", "out.ipynb", "log", "results")
        )
        for folder in ("work", "results", "data", "notebooks/grids"):  # the last two make this `home()`
            (root / folder).mkdir(parents=True)
        write_files(root, parcel.files | {notebook.name: parcel.notebook, executed.name: parcel.notebook})
        given = parcel.parameters | ({"out": str(results)} if "out" in parcel.parameters else {})
        with own_gpu(wanted, needed=given.get("device") != "cpu") as environment:
            write_files(root, {log.name: f"On {platform.node()}, with {environment or 'no GPU'}\n".encode()})
            ending = execute(
                notebook, executed, log, given, folder=root / "work", environment=environment, wanted=wanted
            )
        if not wanted():
            raise Reschedule  # the run was stopped, and has not failed
        written = [] if ending.error else [path for path in results.rglob("*") if path.is_file()]
        sent = {
            name: digest
            for name, digest in ending.code.items()
            if sources.is_ours(name) or name in parcel.files
        }
        return Reply(
            ending._replace(code=sent),
            {path.relative_to(results).as_posix(): path.read_bytes() for path in written},
            executed.read_bytes(),
            log.read_bytes(),
        )


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
