"""Edge attribution patching: every edge's effect, estimated from a few backward passes.

1. Record each source's output z on the clean prompt and z′ on the corrupt one.
2. Take the gradient g of the metric at each destination's input: on the clean run (EAP, Syed et al. 2023),
   or averaged along a line from the corrupt embedding to the clean one (EAP-IG, Hanna et al. 2024).
3. Score the edge u → v as (z_u − z′_u) · g_v, summed over tokens.

No head gets its own copy of the residual stream. Its gradient is taken at its q, k or v, and mapped back
through its weights and the norm's Jacobian.
"""

import math
from dataclasses import replace
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from circutils.engine.forward import Frame
from circutils.engine.metrics import MetricLike
from circutils.engine.replay import finite, reading
from circutils.errors import InputError, choose, unknown
from circutils.io.tables import Table
from circutils.methods.edges.paired import Paired, Task
from circutils.methods.edges.states import traced
from circutils.methods.edges.wiring import Wiring, inverse_scale
from circutils.models.kernels import buffer, contract
from circutils.models.model import Model
from circutils.results.scores import Scores

MAX_SCORES = 500_000_000
_STEPS_KEPT = (
    10  # steps whose gradients are summed before they meet the sources; each keeps a stream for each layer
)


def attribute_edges(
    model: Model,
    pairs: Table,
    method: str = "eap-ig",
    steps: int = 5,
    *,
    metric: MetricLike = "logit_diff",
    per: str | None = None,
    unequal: str = "refuse",
    batch_size: int | None = None,
) -> Scores:
    """For every edge, an estimate of M(clean) − M(clean with that edge carrying its corrupt value).

    `"eap-ig"` integrates at the midpoints of `steps` equal parts. `per="pair"` or `"group"` keeps those
    scores apart in `per_pair`. Cost: two forward passes and a backward one for EAP; two, and one of each
    for every step, for EAP-IG. All but the first cover just the tokens from where a pair's prompts part.
    """
    choose("method", method, ("eap", "eap-ig"))
    if steps < 1:
        raise InputError(f"steps is {steps}: make it 1 or more.")
    task = Task(model, pairs, metric, unequal)
    if method == "eap" and task.metric.needs_clean:
        raise InputError(
            "KL has no gradient on the clean run, so EAP would score every edge 0: use 'eap-ig'."
        )
    with reading(model):
        return attribute(
            task, [1.0] if method == "eap" else [(k + 0.5) / steps for k in range(steps)], per, batch_size
        )


def attribute(task: Task, alphas: list[float], per: str | None, batch_size: int | None) -> Scores:
    model, graph, edges = task.model, task.graph, torch.from_numpy(task.graph.edges)
    codes, labels = _columns(task.table, per)
    if len(labels) * int(edges.sum()) > MAX_SCORES:
        raise InputError(f"That is more than {MAX_SCORES:,} scores: use per='group', or fewer pairs.")
    totals, room = torch.zeros(len(labels), int(edges.sum())), torch.empty(0)
    most_tokens = max(task.backward_tokens // len(alphas), 64)
    for paired in task.batches(batch_size, most_tokens, trace=alphas == [1.0]):
        columns = torch.from_numpy(codes[paired.rows])
        columns = columns[:1] if (columns == columns[0]).all() else columns
        x = paired.clean.written[-1].flatten(0, 1)
        shape = (len(graph.sources) + graph.reads(1).stop, *x.shape)
        if len(room) < math.prod(shape):  # kept, since mapping fresh memory costs as much as filling it
            room = buffer(room.new_empty(0, device=x.device), math.prod(shape))
        for start in range(0, len(alphas), _STEPS_KEPT):
            gradients = _gradients(task, paired, alphas[start : start + _STEPS_KEPT])
            found = _scores(task, paired, gradients, len(columns), room[: math.prod(shape)].view(shape))
            totals.index_add_(0, columns, finite(model, found))
        del paired, gradients  # before the next batch is recorded
    counts = pd.Series(np.bincount(codes), labels)
    totals /= torch.tensor(counts.to_numpy())[:, None] * len(alphas)
    table = pd.DataFrame(totals.numpy().T, graph.index, labels, copy=False)
    method = "EAP" if alphas == [1.0] else "EAP-IG"
    return Scores(
        table,
        method,
        task.metric.name,
        model.name,
        tuple(task.dropped),
        counts=None if per == "pair" else counts,
        graph=graph,
    )


def _columns(table: pd.DataFrame, per: str | None) -> tuple[np.ndarray, pd.Index]:
    if per not in (None, "pair", "group"):
        raise unknown("value of per", per, ("pair", "group"))
    if per == "group" and ("group" not in table or table.group.isna().any()):
        raise InputError("per='group' needs a `group` in every row: add one.")
    keys = {None: pd.Index(["all"] * len(table)), "pair": table.index, "group": table.get("group")}[per]
    return pd.factorize(keys)


class _HeadGradients(NamedTuple):
    """With x̂ = x / σ and q = W (gain ⊙ x̂) + q₀, the gradient at q's input is gain ⊙ Wᵀ dq / σ − x̂ · along."""

    dqkv: Tensor  # [inputs, tokens, head width]: dq / σ, summed over steps
    along: list[tuple[Tensor, Tensor]]  # for each step: dq · (q − q₀) / (σ · width), and x̂


def _gradients(task: Task, paired: Paired, alphas: list[float]) -> dict[int, Any]:
    """For each stage, summed over steps: `_HeadGradients`, or the gradient at its one input, [1, tokens, width]."""
    found: dict[int, Any] = {}
    corrupt, clean = paired.absent.written[-1], paired.clean.written[-1]
    at_once = max(1, task.backward_tokens // paired.frame.tokens.ids.numel())
    for some in (alphas[start : start + at_once] for start in range(0, len(alphas), at_once)):
        run = paired.clean
        if alphas != [1.0]:
            frame = Frame(task.model, paired.frame.prefix, paired.frame.tokens, len(some))
            run = traced(
                task.wirings, frame, paired.past, torch.cat([corrupt.lerp(clean, a) for a in some], 1)
            )

        def by_step(value: Tensor, steps: int = len(some)) -> Tensor:
            """[rows, steps × columns, ...] as [steps, tokens, ...]."""
            return value.detach().float().unflatten(1, (steps, -1)).transpose(0, 1).flatten(1, 2)

        taps = {stage: run.qkv.get(stage, [x]) for stage, x in run.streams.items()}
        gradients = iter(task.gradients(paired, run.last, [tap for parts in taps.values() for tap in parts]))
        for stage, parts in taps.items():
            g = by_step(torch.cat([next(gradients) for _ in parts], 2))
            if stage in run.qkv:
                x, qkv = by_step(run.streams[stage]), by_step(torch.cat(parts, 2))
                new = _at_heads(task.wirings[stage // 2], x, qkv, g)
                found[stage] = (
                    _HeadGradients(*map(add, found[stage], new, strict=True)) if stage in found else new
                )
            else:
                found[stage] = g.sum(0, keepdim=True) + found.get(stage, 0)
    return found


def _at_heads(wiring: Wiring, x: Tensor, qkv: Tensor, dqkv: Tensor) -> _HeadGradients:
    norm = wiring.block.attention_norm
    x = x - x.mean(-1, keepdim=True) if isinstance(norm, nn.LayerNorm) else x
    scale = inverse_scale(norm, x)
    dqkv = dqkv * scale[..., None]
    along = (dqkv * (qkv - wiring.at_zero)).sum(-1).mT[..., None] / x.shape[-1]
    return _HeadGradients(dqkv.sum(0).transpose(0, 1), list(zip(along, x * scale, strict=True)))


def _into_heads(wiring: Wiring, gradients: _HeadGradients, out: Tensor) -> None:
    """Write the gradient at each q, k and v input into `out`, [inputs, tokens, width]."""
    g, sizes = out.to(gradients.dqkv.device), [len(matrices) for matrices, _ in wiring.reads]
    gain = wiring.gain(wiring.block.attention_norm)
    for (matrices, _), part, own in zip(
        wiring.reads, gradients.dqkv.split(sizes), g.split(sizes), strict=True
    ):
        torch.bmm(part, matrices.mT.float(), out=own).mul_(gain)
    for along, normed in gradients.along:
        g.addcmul_(along, normed, value=-1)
    out.copy_(g)


def _scores(task: Task, paired: Paired, gradients: dict[int, Any], rows: int, room: Tensor) -> Tensor:
    """The edges' scores, [rows, edges]: for each row of the batch or, if `rows` is 1, their sum.

    `room` is scratch memory: [sources + one layer's destinations, tokens, width].
    """
    graph = task.graph
    deltas, g = room.tensor_split([len(graph.sources)])
    for stage, value in paired.clean.written.items():
        delta, out = value - paired.absent.written[stage], deltas[graph.writes(stage)]
        out.copy_(delta.flatten(0, 1) if stage % 2 else task.wirings[stage // 2].outputs(delta))
        if isinstance(task.wirings[0].block.attention_norm, nn.LayerNorm):
            out -= out.mean(-1, keepdim=True)  # every destination ignores the mean
    scores = []
    # An MLP goes with the heads after it, so that the sources are read once for each layer.
    for stage in range(0, 2 * graph.n_layers + 1, 2):
        reads = slice(max(0, graph.reads(stage).start - 1), graph.reads(stage).stop)
        if stage < 2 * graph.n_layers:
            _into_heads(task.wirings[stage // 2], gradients[stage], g[1:])
        else:
            g[1:2] = gradients[stage]
        if stage:
            g[:1] = gradients[stage - 1]
        upstream, own = deltas[: graph.writes(stage).start], g[not stage :][: reads.stop - reads.start]
        exists = torch.from_numpy(graph.edges[reads, : len(upstream)])
        upstream, own = (part.view(len(part), rows, -1).transpose(0, 1) for part in (upstream, own))
        products = contract(upstream[0], own[0]).T[None] if rows == 1 else own @ upstream.mT
        scores.append(products.cpu()[:, exists])
    return torch.cat(scores, dim=1).float()


def node_scores(edges: Scores) -> Scores:
    """Each head's and MLP's attribution: the sum over the edges that leave it."""
    graph = edges.edge_graph()
    senders = pd.Index(graph.sources, name="component")[graph.locate(edges.per_pair.index)[1]]
    summed = edges.per_pair.groupby(senders).sum().reindex(graph.sources[1:], fill_value=0.0)
    return replace(edges, per_pair=summed, graph=None)
