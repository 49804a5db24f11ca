import pandas as pd
import pytest

import circutils as cu
from circutils.running import resuming

DEFAULTS = "# Defaults\nseed = 0\nout = ''"


def test_an_interrupted_run_redoes_only_what_is_unfinished_or_changed(tmp_path, monkeypatch, model):
    monkeypatch.setattr(resuming, "cache", lambda: tmp_path / "cache")
    calls = []

    def run(*cells, seed=0, data=(1, 2), stop=None):
        calls.clear()
        report = cu.Report("study", {"In": [DEFAULTS, *cells], "seed": seed, "out": str(tmp_path / "out")})

        @report.resumable(pd.Series(data))
        def step(size):
            if size == stop:
                raise KeyboardInterrupt
            calls.append(size)
            if size == 1:
                return cu.tune(model, [{"clean": "the cat", "answer": "runs"}], [], epochs=1)
            return pd.DataFrame({"value": [size / 4]})

        return report, [step(size) for size in (1, 2, 3)]

    with pytest.raises(KeyboardInterrupt):
        run("a", "b", stop=3)
    assert calls == [1, 2]
    _, (update, *tables) = run("a", "b", "b")
    assert calls == [3] and update.method == "norms" and [table.value[0] for table in tables] == [0.5, 0.75]
    for cells, changes in [("ac", {}), ("aba", {}), ("ab", {"seed": 1}), ("ab", {"data": (1, 3)})]:
        run(*cells, **changes)
        assert calls == [1, 2, 3]
    run("a", "b")[0].finish(cu.Claims())
    assert calls == []
    run("a", "b")
    assert calls == [1, 2, 3]
