"""Find a circuit, and choose its size, on the discovery pairs alone."""

from collections.abc import Callable
from itertools import batched

import numpy as np
import pandas as pd

from circutils.methods.audit.parts import Parts
from circutils.methods.audit.trimming import SMALL_ERROR

_PER_DOUBLING = 3  # sizes tried
_CLOSE, _ERROR = 0.1, 0.3  # tighter than the audit's bounds, since the pairs have been fitted


def size_curve(parts: Parts, best: Callable[[int], np.ndarray], pairs: pd.DataFrame) -> pd.DataFrame:
    """Faithfulness (`value`) and `error` by size, from small circuits up to one that is `chosen`.

    That is the smallest with faithfulness within 0.1 of 1 and an error under 0.3, which twice its size does not halve.
    """
    total = len(parts.names)
    sizes = np.unique(np.geomspace(1, total, round(_PER_DOUBLING * np.log2(total)) + 1).round().astype(int))
    rows = dict[int, tuple[float, float]]()
    for some in batched(sizes.tolist(), 2 * _PER_DOUBLING, strict=False):
        runs = parts.run(pairs, map(best, some))
        rows |= zip(some, zip(runs.faithfulness, runs.errors, strict=True), strict=True)
        curve = pd.DataFrame(rows.values(), pd.Index(rows, name="budget"), ["value", "error"])
        doubled = curve.error.shift(-_PER_DOUBLING)
        is_level = (curve.error < SMALL_ERROR) | (doubled > curve.error / 2)
        is_good = is_level & (curve.error < _ERROR) & ((curve.value - 1).abs() < _CLOSE)
        if is_good.any():
            return curve.assign(chosen=curve.index == is_good.idxmax())
    return curve.assign(chosen=curve.index == total)
