"""Choose a head, and see its attention beside its effect: one piece of HTML that needs no kernel and no network."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib as mpl
import numpy as np
import torch
from jinja2 import Environment
from matplotlib.colors import to_hex
from torch import Tensor

from circutils.errors import InputError, listing
from circutils.results.scores import Scores

MOST_TOKENS = 48  # the page holds every head's pattern, and grows with the square of this
_TEMPLATE = Path(__file__).with_name("view.html")


@dataclass(frozen=True, repr=False)
class HeadView:
    html: str
    summary: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return self.summary


def head_view(tokens: Sequence[str], patterns: Sequence[Tensor], effects: Scores) -> HeadView:
    """A map of `effects` in which a click on a head shows its attention over `tokens`.

    `patterns` has a tensor [heads, queries, keys] for each layer. The view opens on the head with the largest
    effect, which is also what it shows where a notebook is not trusted to run scripts.
    """
    if not 0 < len(tokens) <= MOST_TOKENS:
        raise InputError(f"The view shows 1 to {MOST_TOKENS} tokens, not {len(tokens)}: change the prompt.")
    if not len(patterns) or any(pattern.shape[1:] != (len(tokens),) * 2 for pattern in patterns):
        raise InputError(
            f"Give each layer's pattern as [heads, {len(tokens)}, {len(tokens)}], without a batch axis."
        )
    percent = (100 * torch.stack(list(patterns)).detach().float().cpu()).round().int().numpy()
    names = [f"a{layer}.h{head}" for layer, head in np.ndindex(percent.shape[:2])]
    scores = effects.to_series()
    if missing := [name for name in names if name not in list(scores.index)]:
        raise InputError(f"There is no effect for {listing(missing)}: give a score for every head.")
    values = scores[names].to_numpy()
    shades = values / (np.abs(values).max() or 1)
    queries, keys = np.tril_indices(len(tokens))
    heads = [
        {
            "label": f"{name}: effect {value:+.2f}",
            "colour": to_hex(mpl.colormaps["RdBu"]((shade + 1) / 2)),
            "pattern": pattern,
            "weights": ",".join(map(str, pattern[queries, keys])),
        }
        for name, value, shade, pattern in zip(names, values, shades, np.concatenate(percent), strict=True)
    ]
    first = heads[np.abs(values).argmax()]
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        _TEMPLATE.read_text(encoding="utf-8")
    )
    html = template.render(
        tokens=[token.replace("\n", "↵") for token in tokens],
        heads=heads,
        per_layer=percent.shape[1],
        first=first,
        effects=effects,
    )
    return HeadView(html, f"A view of {len(heads)} heads, open at {first['label']}")
