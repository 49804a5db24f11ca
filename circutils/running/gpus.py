"""Give each of a machine's runs a GPU of its own, whichever process or job the run belongs to."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from circutils.io.files import cache
from circutils.running import provenance


def visible_gpus() -> dict[str, str]:
    """The NVIDIA GPUs that this process may use: what to call each in `CUDA_VISIBLE_DEVICES`, and its UUID."""
    try:
        command = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
        listed = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=60).stdout
    except OSError, subprocess.SubprocessError:
        return {}
    uuids = dict(line.split(", ", 1) for line in listed.splitlines() if ", " in line)
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(uuids.values())).replace(" ", "").split(",")
    return {name: uuids.get(name, name) for name in allowed if name in uuids or name[:4] in ("GPU-", "MIG-")}


@contextmanager
def own_gpu(wanted: Callable[[], bool], needed: bool = True) -> Iterator[dict[str, str]]:
    """The environment in which a kernel sees just one GPU that no other run holds. Waits while all are taken.

    Locks go by UUID, since SLURM can show every job its own GPU as number 0. A killed holder's lock is freed.
    """
    if not (needed and (gpus := visible_gpus())):
        yield {}
        return
    while wanted():
        for name, uuid in gpus.items():
            try:
                held = FileLock(cache() / f"gpu-{provenance.checksum(uuid)[:16]}.lock").acquire(timeout=0)
            except Timeout:
                continue
            with held:
                yield {"CUDA_VISIBLE_DEVICES": name}
            return
        time.sleep(1)
    yield {"CUDA_VISIBLE_DEVICES": ""}  # for a run that is about to be stopped
