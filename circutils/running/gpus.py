"""Give each of a machine's runs a GPU of its own, whichever process or job the run belongs to."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from circutils.io.files import cache
from circutils.running import provenance

_ASK_CUDA = [
    sys.executable,
    "-c",
    "from torch import cuda\nfor i in range(cuda.device_count()): print(f'GPU-{cuda.get_device_properties(i).uuid}')",
]


def visible_gpus() -> list[str]:
    """The UUIDs of the NVIDIA GPUs that this process may use.

    CUDA is asked, since it numbers mixed cards differently from nvidia-smi. That takes a process of its own, so that
    this one holds no GPU memory.
    """
    if not shutil.which("nvidia-smi"):
        return []
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    if all(name.startswith("MIG-") for name in named):  # CUDA shows a process only one of these
        return named
    return subprocess.run(_ASK_CUDA, capture_output=True, encoding="utf-8", check=True).stdout.split()


@contextmanager
def own_gpu(wanted: Callable[[], bool], needed: bool = True) -> Iterator[dict[str, str]]:
    """The environment in which a kernel sees just one GPU that no other run holds. Waits while all are taken.

    Locks go by UUID, since SLURM can show every job its own GPU as number 0. A killed holder's lock is freed.
    """
    if not (needed and (gpus := visible_gpus())):
        yield {}
        return
    while wanted():
        for uuid in gpus:
            try:
                held = FileLock(cache() / f"gpu-{provenance.checksum(uuid)[:16]}.lock").acquire(timeout=0)
            except Timeout:
                continue
            with held:
                yield {"CUDA_VISIBLE_DEVICES": uuid}
            return
        time.sleep(1)
    yield {"CUDA_VISIBLE_DEVICES": ""}  # for a run that is about to be stopped
