"""Send runs to a Dask cluster, one for each worker slot, and bring back what they write."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from circutils.errors import InputError
from circutils.io.files import BUNDLED, home, source_files
from circutils.running import provenance, sources, worker
from circutils.running.jobs import Ending, Job, named_files, named_starters, texts

MAX_BYTES = 100_000_000  # of the files that travel with one run


class Cluster:
    def __init__(self, address: str) -> None:
        try:
            import dask
            from distributed import Client
        except ImportError:
            raise InputError('--scheduler needs Dask: pip install "dask[distributed]".') from None
        dask.config.set({"distributed.admin.large-graph-warning-threshold": 2 * MAX_BYTES})
        try:
            self.client = Client(address, set_as_default=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"No Dask scheduler answers at {address!r}: {error}") from None
        self._running: dict[Any, Job] = {}
        try:  # workers that join later check for themselves
            self.client.run(worker.check_package, sources.package_digest())
        except (InputError, ImportError, AttributeError) as error:
            self.close()
            raise InputError(str(error) if isinstance(error, InputError) else worker.OTHER_PACKAGE) from None

    def close(self) -> None:
        """Runs in progress are cancelled, and their workers stop them."""
        if self.client.status != "running":  # Dask would log its attempt to reconnect as a crash
            logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        self.client.close()

    def slots(self) -> int:
        self._check_connection()
        return sum(self.client.nthreads().values())

    def _check_connection(self) -> None:
        if self.client.status != "running":
            raise ConnectionError("The connection to the scheduler is lost.")

    def submit(self, job: Job) -> None:
        self._check_connection()
        self._running[self.client.submit(worker.run, pack(job), pure=False)] = job

    def collect(self, everything: bool) -> Iterator[tuple[Job, Callable[[Path, Path, Path], Ending]]]:
        """Runs as they end, until a slot is free or `everything` has ended, each with the means to unpack it.

        Holding back the other runs keeps their files off the scheduler, and lets late workers take their share.
        """
        while self._running:
            for future in [future for future in self._running if future.done()]:
                yield self._running.pop(future), partial(_unpack, future)
            if len(self._running) < self.slots() and not everything:
                return
            time.sleep(0.2)


def pack(job: Job) -> worker.Parcel:
    """The run, with the files that it reads. A local checkpoint stays behind, and is named by its full path."""
    models = provenance.models_in(job.run.parameters).values()
    renamed: dict[str, str] = {}
    for text in texts(job.run):
        if os.path.isdir(folder := os.path.expanduser(text)):
            if text in models:
                renamed[text] = os.path.abspath(folder)
            elif "/" in text or os.sep in text:  # a bare word, such as `public`, may only look like a folder
                raise InputError(
                    f"The folder {text!r} cannot be sent to a worker: name files, or use --shard."
                )
    starters = [path.relative_to(BUNDLED).as_posix() for path in source_files(BUNDLED / "data")]
    files = {name: home() / name for name in starters if (home() / name).is_file()}
    files |= {f"data/{name}": path for name, path in named_starters(job.run).items()}
    files |= {path.name: path for path in job.run.notebook.path.parent.glob("*.py")}
    for at, (text, path) in enumerate(named_files(job.run).items()):
        inside = not path.anchor and ".." not in path.parts
        renamed[text] = path.as_posix() if inside else f"sent/{at}/{path.name}"
        files[f"work/{renamed[text]}"] = path
    if (size := sum(path.stat().st_size for path in files.values())) > MAX_BYTES:
        raise InputError(
            f"Its files come to {size / 1e6:,.0f} MB, and {MAX_BYTES / 1e6:,.0f} MB can be sent to a worker: use --shard."
        )

    def rename(value: Any) -> Any:
        if isinstance(value, list):
            return [rename(item) for item in value]
        return renamed.get(value, value) if isinstance(value, str) else value

    return worker.Parcel(
        package=sources.package_digest(),
        notebook=job.run.notebook.path.read_bytes(),
        parameters={name: rename(value) for name, value in job.run.parameters.items()},
        revisions=job.revisions,
        files={name: path.read_bytes() for name, path in files.items()},
    )


def _unpack(future: Any, results: Path, executed: Path, log: Path) -> Ending:
    from distributed import KilledWorker

    try:
        reply: worker.Reply = future.result()
    except InputError:
        raise
    except KilledWorker:
        raise InputError("Every worker that took this run died: see the workers' logs.") from None
    except Exception as error:  # whatever goes wrong there fails only this run
        raise InputError(f"The cluster could not run it ({type(error).__name__}: {error}).") from None
    finally:
        future.release()
    worker.write_files(results, reply.results)
    executed.write_bytes(reply.executed)
    log.write_bytes(reply.log)
    return reply.ending
