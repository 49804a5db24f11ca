from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import timing


@pytest.mark.parametrize("so_far", [False, True])
def test_a_row_has_the_median_time_and_the_memory_that_the_job_held(monkeypatch, so_far):
    clock = iter([0, 1, 10, 19, 20, 22])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    timings = timing.Timings(so_far=so_far)
    held = timings.run("case", "tool", lambda: np.ones(5_000_000), repeats=3)
    (row,) = timings.to_frame().to_dict("records")
    assert (row["case"], row["tool"], row["seconds"], len(held)) == ("case", "tool", 2, 5_000_000)
    assert 0.9 * psutil.Process().memory_info().rss < 1e9 * row["gigabytes"] < psutil.virtual_memory().total
