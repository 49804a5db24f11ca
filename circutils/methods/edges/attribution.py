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
from itertools import batched

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.checking import finite, reading
from circutils.engine.ends import embed
from circutils.engine.frames import Frame
from circutils.engine.metrics import MetricLike, Readout
from circutils.engine.recording import Recording, Wanted, record_run
from circutils.engine.tracing import Between, Trace
from circutils.errors import InputError, choose, unknown
from circutils.io.tables import Table
from circutils.methods.edges.head_gradients import HeadGradients
from circutils.methods.edges.states import State, read_point, state_of
from circutils.methods.edges.tasks import Task
from circutils.methods.paired import Spans
from circutils.models import memory
from circutils.models.kernels import contract
from circutils.models.model import Model
from circutils.models.precision import half
from circutils.models.wiring import centred
from circutils.progress import progress
from circutils.results.graph import INPUT, SpanGraph, Stage
from circutils.results.scores import MAX_SCORES, Scores

_STEPS_KEPT = (
    10  # whose gradients are summed before they meet the sources; each keeps a stream for each layer
)


def attribute_edges(
    model: Model,
    pairs: Table,
    method: str = "eap-ig",
    steps: int = 5,
    *,
    metric: MetricLike = "logit_diff",
    per: str | None = None,
    spans: Spans = None,
    unequal: str = "refuse",
    batch_size: int | None = None,
) -> Scores:
    """For every edge, an estimate of M(clean) − M(clean with that edge carrying its corrupt value).

    `"eap-ig"` integrates at the midpoints of `steps` equal parts. `per="pair"` or `"group"` keeps those
    scores apart in `per_pair`. Cost: two forward passes and a backward one for EAP; two, and one of each
    for every step, for EAP-IG. All but the first cover just the tokens from where a pair's prompts diverge.

    With `spans` (`"auto"`, columns or templates), each edge has a score for each span, and these add up to its own.
    """
    choose("method", method, ("eap", "eap-ig"))
    if steps < 1:
        raise InputError(f"steps is {steps}: make it 1 or more.")
    task = Task(model, pairs, metric, unequal, spans=spans)
    if method == "eap" and task.metric.needs_clean:
        raise InputError(
            "KL has no gradient on the clean run, so EAP would score every edge 0: use 'eap-ig'."
        )
    alphas = [1.0] if method == "eap" else [(k + 0.5) / steps for k in range(steps)]
    with reading(model, task.examples):
        return attribute_task(task, alphas, per, batch_size)


def attribute_task(task: Task, alphas: list[float], per: str | None, batch_size: int | None) -> Scores:
    """With gradients at these shares of the way from the corrupt embedding to the clean one."""
    model, graph = task.model, task.graph
    codes, labels = _columns(task.table, per)
    n_edges = int(graph.edges.sum())
    if len(labels) * n_edges > MAX_SCORES:
        raise InputError(f"That is more than {MAX_SCORES:,} scores: use per='group', or fewer pairs.")
    totals, scratch = torch.zeros(len(labels), n_edges), _Scratch()
    most_tokens = min(max(memory.backward_tokens(model) // len(alphas), 64), task.source_tokens)
    for rows in progress(task.groups(batch_size, most_tokens)):
        columns = torch.from_numpy(codes[rows])
        together = bool((columns == columns[0]).all())
        found = _Batch(task, rows, alphas).scores(together, scratch)
        totals.index_add_(0, columns[:1] if together else columns, finite(model, found))
    counts = pd.Series(np.bincount(codes), labels)
    totals /= torch.tensor(counts.to_numpy())[:, None] * len(alphas)
    return Scores(
        pd.DataFrame(totals.numpy().T, graph.index, labels, copy=False),
        "EAP" if alphas == [1.0] else "EAP-IG",
        task.metric.name,
        model.name,
        task.experiment.dropped,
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


class _Scratch:
    """Memory that is kept from batch to batch, since mapping it afresh costs as much as filling it."""

    def __init__(self) -> None:
        self.space = torch.empty(0)

    def take(self, device: torch.device, *shape: int) -> Tensor:
        if len(self.space) < math.prod(shape):
            dtype = precision.dtype if (precision := half()) else torch.float32
            self.space = memory.buffer(torch.empty(0, dtype=dtype, device=device), math.prod(shape))
        return self.space[: math.prod(shape)].view(shape)


type _Gradients = tuple[dict[Stage, HeadGradients], dict[Stage, Tensor]]  # the others' are [tokens, width]


class _Batch:
    """Some pairs, with their corrupt run recorded."""

    def __init__(self, task: Task, rows: list[int], alphas: list[float]) -> None:
        self.task, self.graph, self.alphas = task, task.graph, alphas
        batch, self.tokens, corrupt_tokens, width = task.lay_out(rows)
        self.wanted = Wanted(width, task.points, replayed=alphas != [1.0])
        self.corrupt_run = record_run(task.model, corrupt_tokens, self.wanted)
        self.corrupt = task.state(self.corrupt_run)
        self.frame = Frame.of(task.model, self.tokens, self.tokens.width - width)
        self.readout = Readout.of(task.model, batch, task.table.iloc[rows], self.corrupt_run.last)
        self.spans = task.span_columns(rows, batch.reads, width).flatten() if task.spans else None

    def scores(self, together: bool, scratch: _Scratch) -> Tensor:
        """The edges' scores summed over steps, [rows, edges], or if `together` over the rows too."""
        model = self.task.model
        if self.alphas == [1.0]:
            trace = Trace(self.frame, self.corrupt_run.keys_values, self.task.points)
            last = trace.run(embed(model, self.tokens.ids[:, -self.frame.width :], self.frame.positions))
            clean = state_of(self.graph, self.task.wirings, trace.values, {})
            return self._scores(clean, self._gradients(trace, last), together, scratch)
        run = record_run(model, self.tokens, self.wanted, like=self.corrupt_run)
        clean, self.readout.clean = self.task.state(run), self.readout.with_residual(run.last)
        parts = [
            self._scores(clean, self._along_path(run, clean, some), together, scratch)
            for some in batched(self.alphas, _STEPS_KEPT, strict=False)
        ]
        return torch.stack(parts).sum(0)

    def _along_path(self, run: Recording, clean: State, alphas: tuple[float, ...]) -> _Gradients:
        """Summed over these steps, as many at once as a backward pass holds."""
        at_once = max(1, memory.backward_tokens(self.task.model) // self.frame.positions.numel())
        heads, others = dict[Stage, HeadGradients](), dict[Stage, Tensor]()
        for some in batched(alphas, at_once, strict=False):
            trace = Between(self.frame, (self.corrupt_run, run), torch.tensor(some), self.task.points)
            last = trace.run(trace.mix(self.corrupt.written[INPUT], clean.written[INPUT]))
            more_heads, more_others = self._gradients(trace, last)
            heads = {stage: heads[stage].plus(new) if heads else new for stage, new in more_heads.items()}
            others = {stage: others.get(stage, 0) + new for stage, new in more_others.items()}
        return heads, others

    def _gradients(self, trace: Trace, last: Tensor) -> _Gradients:
        """At every destination, summed over the trace's copies."""
        stages = [*self.graph.stages, self.graph.logits]
        taps = {
            stage: [("a", stage.layer, kind) for kind in "qkv"]
            if stage.kind == "heads"
            else [read_point(stage)]
            for stage in stages
        }
        points = [point for own in taps.values() for point in own]
        gradients = self.task.gradients(self.readout, last, [trace.values[point] for point in points])
        at = dict(zip(points, gradients, strict=True))

        def by_token(parts: list[Tensor]) -> Tensor:
            """[rows, steps, columns, units, width] side by side, as [tokens, steps, units, width]."""
            return torch.cat([part.detach().transpose(1, 2) for part in parts], 3).flatten(0, 1)

        heads, others = {}, {}
        for stage, own in taps.items():
            gradient = by_token([at.pop(point) for point in own])
            if stage.kind == "heads":
                x = by_token([trace.values[read_point(stage)]])[:, :, 0]
                qkv = by_token([trace.values[point] for point in own])
                heads[stage] = HeadGradients.of(self.task.wirings[stage.layer], x, qkv, gradient)
            else:
                others[stage] = gradient.sum(1)[:, 0]
        return heads, others

    def _scores(self, clean: State, gradients: _Gradients, together: bool, scratch: _Scratch) -> Tensor:
        """A few tokens at a time, since every source's output is laid out for them."""
        n_rows, n_columns = self.frame.positions.shape
        step = max(1, self.task.source_tokens // 2)
        if not together:
            step = max(1, step // n_columns) * n_columns
        pieces = [slice(start, start + step) for start in range(0, n_rows * n_columns, step)]
        found = torch.cat([self._scores_at(tokens, clean, gradients, together, scratch) for tokens in pieces])
        return found.sum(0, keepdim=True) if together else found

    def _scores_at(
        self, tokens: slice, clean: State, gradients: _Gradients, together: bool, scratch: _Scratch
    ) -> Tensor:
        graph, wirings, (heads, others) = self.graph, self.task.wirings, gradients
        embedding = clean.written[INPUT].flatten(0, 2)[tokens]
        n_rows, shape = 1 if together else len(embedding) // self.frame.width, embedding.shape
        space = scratch.take(embedding.device, len(graph.sources) + 1 + graph.head_inputs, *shape)
        deltas, into_mlp, into_next = space.split([len(graph.sources), 1, graph.head_inputs])
        for stage, value in clean.written.items():
            delta = value.flatten(0, 2)[tokens] - self.corrupt.written[stage].flatten(0, 2)[tokens]
            if stage.kind == "heads":
                delta = wirings[stage.layer].heads.outputs(delta.to(space.dtype))
            # Under LayerNorm, every destination ignores the mean.
            deltas[graph.writes(stage)] = centred(wirings[0].block.attention_norm, delta).reshape(-1, *shape)

        # An MLP goes with the heads or logits after it, so that the sources are read once for each layer.
        scores = []
        for stage in (*heads, graph.logits):
            reads = graph.reads(stage)
            inputs = space[len(deltas) + 1 :][: reads.stop - reads.start]
            if stage.kind == "heads":
                heads[stage].at(tokens).write(wirings[stage.layer], into_next)
            else:
                into_next[0] = others[stage][tokens]
            if stage.layer:
                into_mlp[0] = others[Stage(stage.layer - 1, "mlp")][tokens]
                reads, inputs = slice(reads.start - 1, reads.stop), space[len(deltas) :][: 1 + len(inputs)]
            upstream = deltas[graph.upstream(stage)]
            exists = torch.from_numpy(graph.plain.edges[reads, : len(upstream)])
            scores.append(self._products(inputs, upstream, tokens, n_rows).flatten(2)[..., exists.flatten()])
        return torch.cat(scores, dim=2).flatten(1)

    def _products(self, gradients: Tensor, deltas: Tensor, tokens: slice, n_rows: int) -> Tensor:
        """Of each gradient with each source, summed over a row's or a span's tokens: [rows, spans, destinations, sources]."""
        if self.spans is None and n_rows == 1:
            return contract(deltas.flatten(1), gradients.flatten(1)).T.float().cpu()[None, None]
        n_tokens = deltas.shape[1]
        n_parts = n_rows if self.spans is None else n_tokens
        gradients, deltas = (x.view(len(x), n_parts, -1).transpose(0, 1) for x in (gradients, deltas))
        products = (gradients @ deltas.mT).float().cpu()
        if self.spans is None:
            return products[:, None]
        n_spans, row = len(self.task.spans), torch.arange(n_tokens) * n_rows // n_tokens
        totals = products.new_zeros(n_rows * n_spans, *products.shape[1:])
        return totals.index_add_(0, row * n_spans + self.spans[tokens], products).unflatten(
            0, (n_rows, n_spans)
        )


def node_scores(edges: Scores) -> Scores:
    """Each head's and MLP's attribution: the sum over the edges that leave it. With spans, one for each."""
    graph = edges.edge_graph()
    *span, _, source = graph.locate(edges.per_pair.index)
    keys, labels = [np.array(graph.sources)[source]], pd.Index(graph.sources[1:], name="component")
    if isinstance(graph, SpanGraph):
        keys.append(np.array(graph.spans)[span[0]])
        labels = pd.MultiIndex.from_product([labels, graph.spans], names=["component", "span"])
    summed = edges.per_pair.groupby(keys).sum().reindex(labels, fill_value=0.0)
    return replace(edges, per_pair=summed, graph=None)
