"""Patching as a user of TransformerLens would write it, for the benchmarks that share it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

import circutils as cu
from circutils.engine.tokens import shared_length


def commonest_shape(model: cu.Model, pairs: pd.DataFrame) -> pd.DataFrame:
    """The largest set of pairs that have one length, and diverge at one token."""
    ids = pairs[["clean", "corrupt"]].map(lambda text: tuple(model.tokenizer.encode(text)))
    shapes = ids.apply(lambda row: (len(row.clean), len(row.corrupt), shared_length(list(row))), axis=1)
    return pairs[shapes == shapes.value_counts().index[0]]


@torch.no_grad()
def patch_with_bridge(
    bridge: Any, model: cu.Model, pairs: pd.DataFrame, cells: Sequence[tuple[str, Any]]
) -> np.ndarray:
    """The mean effect of denoising each (site, positions), on pairs of one length with answers of one token."""
    clean, corrupt = (
        torch.tensor([model.tokenizer.encode(text) for text in pairs[side]]) for side in ("clean", "corrupt")
    )
    words = pairs[["answer", "distractor"]].map(
        lambda text: model.tokenizer.encode(text, add_special_tokens=False)[0]
    )
    targets = torch.tensor(words.to_numpy())

    def difference(logits: torch.Tensor) -> float:
        return -float(logits[:, -1].gather(1, targets).float().diff().mean())

    hooks = [cu.hook_name(site) for site, _ in cells]
    _, cache = bridge.run_with_cache(clean, names_filter=[name for name, _ in hooks])
    before, effects = difference(bridge(corrupt)), []
    for (name, head), (_, positions) in zip(hooks, cells, strict=True):
        at: tuple[Any, ...] = (slice(None), positions)
        if head is not None:  # only a pattern has its heads before its tokens
            at = (slice(None), head, positions) if name.endswith("pattern") else (*at, head)

        def swap(
            value: torch.Tensor, hook: Any, at: Any = at, source: torch.Tensor = cache[name]
        ) -> torch.Tensor:
            value[at] = source[at]
            return value

        effects.append(difference(bridge.run_with_hooks(corrupt, fwd_hooks=[(name, swap)])) - before)
    return np.array(effects)
