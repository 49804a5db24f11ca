"""Where does a head's effect come from? Attention alone does not say.

A link joins a query token t to a key token j, with attention A. Let u_j = g · v_j, where g is the metric's gradient at the
head's output at t. Corrupting just that link's value loses A (u_j − u′_j). Corrupting its key or query turns A into A′,
with the softmax recomputed exactly, and loses (A − A′)(u_j − ū), where ū is the attention's mean of u over the other keys.
That counts only if A′ is the smaller: a token that only the corrupt run attends to is not one that the head reads.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from circutils.engine.ends import embed
from circutils.engine.forward import Plan
from circutils.engine.frames import Frame
from circutils.engine.metrics import Readout
from circutils.engine.recording import Wanted, record_run
from circutils.engine.tracing import Trace
from circutils.methods.paired import Pairs
from circutils.models.blocks import Block
from circutils.sites import Site

KINDS = ("attention", "value", "key", "query")


class Links(NamedTuple):
    head: Site
    effects: Tensor  # [rows, KINDS, query columns, key columns]
    spans: Tensor  # [rows, columns, spans]: 1 at each token's span, and 0 in padding


def links_of(task: Pairs, rows: list[int], heads: Sequence[Site]) -> Iterator[Links]:
    """For each head in turn. Cost: two forward passes and a backward one."""
    model, layers = task.model, sorted({head.layer for head in heads})
    batch, tokens, corrupt_tokens, _ = task.lay_out(rows)
    points = [("a", layer, kind) for layer in layers for kind in ("q", "k", "v", "z")]
    corrupt = record_run(model, corrupt_tokens, Wanted(tokens.width, points))
    frame = Frame.of(model, tokens)
    trace = Trace(frame, {}, points)
    last = trace.run(embed(model, tokens.ids, frame.positions))
    readout = Readout.of(model, batch, task.table.iloc[rows], last)
    gradients = task.gradients(readout, last, [trace.values["a", layer, "z"] for layer in layers])
    spans = torch.nn.functional.one_hot(task.span_columns(rows, batch.reads, tokens.width), len(task.spans))
    spans = spans * tokens.mask([slice(0, None)] * len(rows), batch.reads)[..., None]
    for layer, gradient in zip(layers, gradients, strict=True):
        (q, k, v), (other_q, other_k, other_v) = (
            [run.values["a", layer, kind].detach() for kind in "qkv"] for run in (trace, corrupt)
        )
        block = model.blocks()[layer]
        scores = [_scores(frame, block, qkv) for qkv in ([q, k, v], [q, other_k, v], [other_q, k, v])]
        for head in (head for head in heads if head.layer == layer):
            group = head.unit * v.shape[3] // q.shape[3]
            u, other_u = (gradient[:, 0, :, head.unit] @ own[:, 0, :, group].mT for own in (v, other_v))
            effects = _effects(u, other_u, *(own[:, 0, :, head.unit] for own in scores))
            yield Links(head, effects.cpu(), spans.float())


def _effects(
    u: Tensor, other_u: Tensor, scores: Tensor, with_other_key: Tensor, with_other_query: Tensor
) -> Tensor:
    """From tensors [rows, queries, keys]."""
    attention = scores.softmax(-1).nan_to_num()
    # Subtracting a weight near 1 from 1 would lose every digit, so the largest is masked out instead.
    is_largest = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.argmax(-1, keepdim=True), True)
    rest = scores.masked_fill(is_largest, -torch.inf)
    log_others = torch.where(
        is_largest,
        rest.logsumexp(-1, keepdim=True),
        scores.logsumexp(-1, keepdim=True) + (-attention).log1p(),
    )
    mean_of_others = torch.where(
        is_largest,
        (rest.softmax(-1) * u).sum(-1, keepdim=True),
        ((attention * u).sum(-1, keepdim=True) - attention * u) / (1 - attention),
    )
    taken = [
        (attention - (other - log_others).sigmoid()).clamp(min=0)
        for other in (with_other_key, with_other_query)
    ]
    by_score = [(own * (u - mean_of_others)).nan_to_num() for own in taken]  # a lone key has no effect
    return torch.stack([attention, attention * (u - other_u), *by_score], 1)


class _Watched(Plan):
    def __init__(self, frame: Frame, block: Block) -> None:
        super().__init__(frame)
        self.points = {(block.stack, block.layer, "scores")}

    def at(self, point: object, value: Tensor) -> Tensor:
        self.scores = value
        return value


def _scores(frame: Frame, block: Block, qkv: list[Tensor]) -> Tensor:
    plan = _Watched(frame, block)
    plan.attend(block, qkv)
    return plan.scores
