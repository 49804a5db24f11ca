"""Do attribution's estimates agree with exact patching?"""

import numpy as np
import pandas as pd

from circutils.methods.audit.parts import NeuronParts, Parts
from circutils.methods.edges.attribution import attribute_edges, node_scores
from circutils.methods.edges.patching import patch_edges
from circutils.methods.patching import patch
from circutils.results.scores import Scores

_STRONGEST, _OTHERS = 25, 15


def agreement(parts: Parts, pairs: pd.DataFrame, seed: int) -> dict[str, pd.DataFrame]:
    """For every head, and for the strongest edges or neurons with some others at random."""
    model, metric = parts.model, parts.metric

    def some(scores: Scores) -> list[str]:
        return list(
            dict.fromkeys(
                [*scores.top(_STRONGEST), *np.random.default_rng(seed).choice(list(scores), _OTHERS)]
            )
        )

    def beside(exact: Scores, estimates: Scores) -> pd.DataFrame:
        return exact.to_frame().assign(estimate=estimates.to_series())

    if isinstance(parts, NeuronParts):
        neurons = parts.attribute(pairs)
        return {
            "neurons": beside(patch(model, pairs, some(neurons), direction="noise", metric=metric), neurons)
        }
    edges = attribute_edges(model, pairs, metric=metric)
    return {
        "heads": beside(patch(model, pairs, "heads", direction="noise", metric=metric), node_scores(edges)),
        "edges": beside(patch_edges(model, pairs, some(edges), metric=metric), edges),
    }
