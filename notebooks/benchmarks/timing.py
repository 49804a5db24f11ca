"""Seconds, peak memory and arithmetic, for the benchmarks."""

import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import torch
from matplotlib.axes import Axes

from circutils import plots
from circutils.models import kernels
from circutils.results.claims import Claims
from circutils.results.scores import Scores


class Timings:
    """A row of `case`, `tool`, `seconds` and `gigabytes` for each job that is run.

    Memory is the process's peak resident size during the job, sampled every 20 ms. With `so_far`, it is the
    peak since the process started, which the system keeps exactly.
    """

    def __init__(self, *, so_far: bool = False) -> None:
        self.rows: list[dict[str, Any]] = []
        self.so_far = so_far

    def run[T](self, case: str, tool: str, job: Callable[[], T], repeats: int = 1) -> T:
        """The job's result. Its row has the median time of the repeats, and their highest memory."""
        process, done = psutil.Process(), threading.Event()
        gc.collect()
        sizes, seconds = [process.memory_info().rss], []

        def watch() -> None:
            while not self.so_far and not done.wait(0.02):
                sizes.append(process.memory_info().rss)

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            for _ in range(repeats):
                started = time.perf_counter()
                result = job()
                seconds.append(time.perf_counter() - started)
        finally:
            done.set()
            watcher.join()
        peak = _peak_so_far() if self.so_far else max(*sizes, process.memory_info().rss)
        self.rows.append({"case": case, "tool": tool, "seconds": median(seconds), "gigabytes": peak / 1e9})
        return result

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows)


class Survey:
    """circutils beside a plain script, job by job. `peak` is this CPU's operations per second on one large product."""

    def __init__(self) -> None:
        gc.freeze()  # or each collection before a timing walks all that torch and transformers have made
        self._timings, self._rows, x = Timings(so_far=True), list[dict[str, Any]](), torch.ones(2048, 2048)
        self.peak = 2 * 2048**3 / min(self._timed(lambda: kernels.contract(x, x))[1] for _ in range(7))

    def run(
        self,
        job: str,
        case: str,
        ours: Callable[[pd.DataFrame], Any],
        theirs: Callable[[pd.DataFrame], Any] | None,
        rows: pd.DataFrame,
        *,
        most: int | None = None,
        repeats: int = 1,
        target: float = 1,
    ) -> None:
        """`theirs` gets the first `most` rows, and its time is scaled up. If it gets all and returns numbers, they are compared.

        `target` is how many times as fast circutils should be.
        """
        operations, seconds, plain = [0], list[float](), list[float]()
        for _ in range(repeats):  # in turn, so that a busy minute slows both
            with _counting(operations):
                mine, took = self._timed(lambda: ours(rows))
            seconds.append(took)
            if theirs:
                other, took = self._timed(lambda: theirs(rows[:most]))
                plain.append(took * len(rows) / len(rows[:most]))
        row = {
            "job": job,
            "input": case,
            "seconds": median(seconds),
            "rate": operations[0] / sum(seconds) / self.peak,
        }
        if theirs:
            ratios = np.divide(plain, seconds)
            row |= {"plain seconds": median(plain), "target": target}
            row |= {"value": median(ratios), "low": min(ratios), "high": max(ratios)}
            if other is not None and len(rows) == len(rows[:most]):
                row["error"] = np.abs(
                    np.asarray(mine.to_series() if isinstance(mine, Scores) else mine) - other
                ).max()
        self._rows.append(row)

    def to_frame(self) -> pd.DataFrame:
        """`value` is how many times as fast circutils is, from `low` to `high` over the repeats, and `rate` its products' share of the peak."""
        return pd.DataFrame(self._rows)

    def plot(self, title: str) -> Axes:
        results, title = self.to_frame(), f"{title}, on a CPU that reaches {self.peak / 1e9:.0f} GFLOP/s"
        xlabel = "times as fast as the plain script (log scale; range of repeats; bar: the target)"
        ax = plots.intervals(results, "job", hue="input", reference=None, xlabel=xlabel, title=title)
        targets = results.groupby("job", sort=False).target.first()
        heights = np.arange(len(targets))
        ax.vlines(targets, heights - 0.5, heights + 0.5, color="0.6", zorder=0)
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}")
        return ax

    def claims(self) -> Claims:
        """Whether each job meets its target on its worst input, and whether all results agree."""
        results, claims = self.to_frame(), Claims()
        for (job, target), rows in results.groupby(["job", "target"], sort=False):
            claims.add(
                f"{job}: over {target} times as fast on every input", "", rows.value.min(), above=target
            )
        claims.add("The results agree", "", results.error.max(), below=2e-3)
        return claims

    def _timed[T](self, job: Callable[[], T]) -> tuple[T, float]:
        return self._timings.run("", "", job), self._timings.rows[-1]["seconds"]


@contextmanager
def _counting(operations: list[int]) -> Iterator[None]:
    def counted(product: Callable[..., Any]) -> Callable[..., Any]:
        def count(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
            operations[0] += 2 * x.numel() * len(weight)
            return product(x, weight, *rest)

        return count

    with ExitStack() as stack:
        for owner, name in ((torch.ops.mkldnn, "_linear_pointwise"), (torch.nn.functional, "linear")):
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, counted(getattr(owner, name))))
        yield


def _peak_so_far() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
