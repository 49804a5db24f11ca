"""What each head reads: its links, summed by span."""

from collections import defaultdict
from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from circutils.engine.checking import reading
from circutils.methods.explaining.links import KINDS, links_of
from circutils.methods.paired import Pairs
from circutils.models import memory
from circutils.progress import progress
from circutils.results.links import Node
from circutils.sites import parse


def sources_of(task: Pairs, nodes: Sequence[Node], gap: float) -> pd.DataFrame:
    """For each head at its span and each `source` span: the share of its attention, and the effects of those links.

    Effects are mean absolute shares of the gap, since a link may help on some pairs and hurt on others.
    """
    found = defaultdict[Node, list[Tensor]](list)
    heads = sorted({parse(node.component) for node in nodes})
    longest = max(len(e.clean) for e in task.examples)
    with reading(task.model, task.examples):
        batches = task.groups(
            max(1, memory.backward_tokens(task.model) // longest), memory.backward_tokens(task.model)
        )
        for rows in progress(batches if heads else []):
            for head, effects, spans in links_of(task, rows, heads):
                by_span = (
                    spans.mT[:, None] @ effects @ spans[:, None]
                )  # [rows, kinds, query spans, key spans]
                by_span[:, 0] /= spans.sum(1)[..., None]  # NaN in a row without that span
                by_span[:, 1:] /= gap
                for node in (node for node in nodes if node.component == head.name()):
                    found[node].append(by_span[:, :, task.spans.index(node.span)].abs())
    means = {node: torch.cat(parts).nanmean(0).T.tolist() for node, parts in found.items()}
    records = [
        (*node, span, *own) for node in nodes for span, own in zip(task.spans, means[node], strict=True)
    ]
    return pd.DataFrame(records, columns=["component", "span", "source", *KINDS]).astype(
        dict.fromkeys(KINDS, float)
    )


def chief_sources(sources: pd.DataFrame) -> pd.DataFrame:
    """By node, the span that most of its effect comes from, and whether `through` values, keys or queries."""
    effects = sources[list(KINDS[1:])]
    # Behind a saturated softmax no link has a gradient, and attention decides.
    table = sources.assign(
        through=effects.idxmax(axis=1), weight=effects.sum(axis=1) + 1e-4 * sources.attention
    )
    chief = (
        table.dropna(subset="weight")
        .sort_values("weight", ascending=False)
        .drop_duplicates(["component", "span"])
    )
    return chief.rename(columns={"source": "attends_to"})[
        ["component", "span", "attends_to", "attention", "through"]
    ]
