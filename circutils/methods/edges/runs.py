"""Run a circuit: each edge carries either this run's output of its source, or the absent run's.

With Δ = source output − absent source output, a destination reads

    absent stream + mask @ Δ,   which is also   this run's stream − (1 − mask) @ Δ.

The first form computes only the nodes that a sparse circuit touches. The second runs the model as usual
and corrects the few destinations that lose an edge. The first is differentiable in the mask.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from circutils.engine.forward import Plan, run_blocks
from circutils.engine.metrics import Metric, evaluate
from circutils.methods.edges.deltas import Deltas
from circutils.methods.edges.tasks import Paired, Task
from circutils.models.blocks import Block
from circutils.models.hooks import call
from circutils.models.memory import backward_tokens, cached_tokens
from circutils.models.precision import half
from circutils.models.wiring import like
from circutils.progress import progress
from circutils.results.graph import INPUT, Stage


def measure_masks(
    task: Task, paired: Paired, masks: Iterable[np.ndarray], metrics: Sequence[Metric]
) -> np.ndarray:
    """Each metric on one batch, with each mask's edges: [metrics, masks, rows]."""
    reads, found = paired.readout.batch.reads, []
    ends: Iterator[Tensor] = (
        run_circuit(task, paired, mask)[:, :, -reads:].clone() for mask in progress(masks, "circuit")
    )
    while some := list(islice(ends, 16)):  # logits are cheaper for several runs at once
        readout = paired.readout.with_residual(torch.cat([end.to(some[0].device) for end in some], dim=1))
        found.append([evaluate(metric, readout).T for metric in metrics])
    return np.concatenate(found, axis=1)


def run_circuit(task: Task, paired: Paired, mask: np.ndarray, soft: Tensor | None = None) -> Tensor:
    """What `logits` reads, [rows, 1, columns, width], with just the edges of `mask`.

    `soft`, with the mask's axes after one for the rows or of length 1, weighs those edges, alike in every row. It
    receives the gradient of every edge that could change the result.
    """
    graph, missing = task.graph.plain, task.graph.plain.edges & ~mask
    if soft is not None:
        anywhere = _at_any_span(mask)
        # An edge between untouched nodes has no gradient, unless a norm of the heads' sum ties them together.
        nodes = (
            graph.reached_by(anywhere) | anywhere.any(0) | bool(task.model.architecture.attention_post_norm)
        )
        return _from_absent(_Edges(task, paired, soft, graph.inputs_of(nodes), nodes))
    if missing.sum() < mask.sum() and paired.clean.streams:  # the learner does not keep the clean run
        return _from_clean(_weighted(task, paired, missing, -1))
    return _from_absent(_weighted(task, paired, mask, 1))


def _at_any_span(mask: np.ndarray) -> np.ndarray:
    return mask.any(0) if mask.ndim == 3 else mask


def _weighted(task: Task, paired: Paired, mask: np.ndarray, weight: float) -> _Edges:
    anywhere = _at_any_span(mask)
    return _Edges(
        task, paired, weight * torch.from_numpy(mask[None]).float(), anywhere.any(1), anywhere.any(0)
    )


def _from_absent(edges: _Edges) -> Tensor:
    task, absent = edges.task, edges.paired.absent
    plan = edges.paired.plan(absent)
    for stage in task.graph.stages:
        # A node with no edge into it repeats the corrupt run, but not an ablated one.
        changes = edges.lead_into(stage) or task.ablation != "corrupt"
        if not (changes and edges.lead_from(stage)):
            continue
        block, x = task.wirings[stage.layer].block, absent.streams[stage]
        if stage.kind == "mlp":
            edges.write(stage, plan.mlp(block, edges.read_one(stage, x)))
            continue
        if stage not in absent.qkv:
            absent.qkv[stage] = plan.project(block, x)
        z = plan.attend(block, edges.read_heads(stage, x, absent.qkv[stage]))
        edges.write_heads(stage, z, plan)
    return edges.read_one(task.graph.logits, absent.last)


def _from_clean(edges: _Edges) -> Tensor:
    graph, clean = edges.task.graph, edges.paired.clean
    first = next((stage for stage in graph.stages if edges.lead_into(stage)), graph.logits).layer
    for stage in graph.stages:
        if stage.layer < first:
            edges.write(stage, clean.written[stage])
    x = clean.streams.get(Stage(first, "heads"), clean.last)
    blocks = [wiring.block for wiring in edges.task.wirings[first:]]
    return edges.read_one(graph.logits, run_blocks(blocks, x, _Corrected(edges)))


class _Corrected(Plan):
    """The model's usual pass, in which destinations read through the edges."""

    def __init__(self, edges: _Edges) -> None:
        super().__init__(edges.paired.frame, edges.paired.past, edges.paired.clean.base)
        self.edges = edges

    def heads(self, block: Block, x: Tensor) -> Tensor:
        stage = Stage(block.layer, "heads")
        z = self.attend(block, self.edges.read_heads(stage, x, self.project(block, x)))
        self.edges.write_heads(stage, z, self)
        return z

    def mlp(self, block: Block, x: Tensor) -> Tensor:
        stage = Stage(block.layer, "mlp")
        out = super().mlp(block, self.edges.read_one(stage, x))
        self.edges.write(stage, out)
        return out


class _Edges:
    """The chosen `destinations` read their stream plus `weights @ Δ`, over the chosen `sources`."""

    def __init__(
        self, task: Task, paired: Paired, weights: Tensor, destinations: np.ndarray, sources: np.ndarray
    ) -> None:
        self.task, self.graph, self.paired = task, task.graph, paired
        self.destinations, self.sources = destinations, sources
        x, precision = paired.clean.written[INPUT], half()
        # Δ is a difference, so it can be narrow. From a mean or from zero it is as large as the activation.
        self.dtype = precision.dtype if precision and task.ablation == "corrupt" else torch.float32
        self.weights, self.written = weights.to(x.device, self.dtype), list[int]()
        # Split once, or the backward pass would fill a gradient of the whole for each stage.
        stages = [*self.graph.stages, self.graph.logits]
        starts = [self.graph.reads(stage).start for stage in stages[1:]]
        sizes = np.diff([0, *starts, len(destinations)]).tolist()
        self.by_stage = dict(zip(stages, self.weights.split(sizes, -2), strict=True))
        self.step = cached_tokens(x, self.graph.head_inputs)
        self.rows_in_chunk = max(1, self.step // x.shape[2])
        if len(weights) > 1:  # a row's gradient comes from one chunk
            self.step = self.rows_in_chunk * x.shape[2]
        chunks = self.chunks(x.to(self.dtype))
        # A backward pass would keep every input of every head. For a long pair, it computes them again instead.
        self.recomputes = weights.requires_grad and x[..., 0].numel() > backward_tokens(task.model)
        self.spans = paired.spans if weights.ndim == 4 else None
        self.deltas = [
            Deltas(chunk, int(sources.sum()), weights.requires_grad, self.spans is not None)
            for chunk in chunks
        ]
        self.write(INPUT, x)

    def lead_into(self, stage: Stage) -> bool:
        return bool(self.destinations[self.graph.reads(stage)].any())

    def lead_from(self, stage: Stage) -> bool:
        return bool(self.sources[self.graph.writes(stage)].any())

    def chunks(self, x: Tensor) -> tuple[Tensor, ...]:
        """Runs of tokens that are small enough to stay in a CPU's cache, each [tokens, width]."""
        return x.flatten(0, 2).split(self.step)

    def weights_into(self, stage: Stage, chosen: np.ndarray) -> Sequence[Tensor]:
        """For each chunk."""
        weights = self.by_stage[stage][..., chosen, :][..., self.written]
        if self.spans is not None:
            first_of_row = torch.arange(len(weights))[:, None] * weights.shape[1]
            of_tokens = (first_of_row + self.spans).flatten().to(weights.device)
            return weights.flatten(0, 1).index_select(0, of_tokens).split(self.step)
        return weights.split(self.rows_in_chunk) if len(weights) > 1 else [weights] * len(self.deltas)

    def read_one(self, stage: Stage, x: Tensor) -> Tensor:
        if not self.lead_into(stage):
            return x
        weights = self.weights_into(stage, np.arange(1))
        return torch.cat(list(map(_read, self.deltas, weights, self.chunks(x), strict=True)), 1).view_as(x)

    def read_heads(self, stage: Stage, x: Tensor, qkv: list[Tensor]) -> list[Tensor]:
        """The `qkv` of the stream `x`, plus for each chosen input the projection of what its edges change."""
        if not self.lead_into(stage):
            return qkv
        wiring, is_chosen = self.task.wirings[stage.layer], self.destinations[self.graph.reads(stage)]
        norm, chosen = wiring.block.attention_norm, np.flatnonzero(is_chosen)
        of_q, of_k, of_v = np.split(
            is_chosen, [self.graph.n_heads, self.graph.n_heads + self.graph.n_kv_heads]
        )
        heads = [np.flatnonzero(own) for own in (of_q, of_k, of_v)]
        matrices = [
            _of_heads(like(matrix, self.weights), own)
            for (matrix, _), own in zip(wiring.reads, heads, strict=True)
        ]
        usual = self.chunks(call(norm, x))

        def projected(deltas: Deltas, weights: Tensor, stream: Tensor, normed: Tensor) -> list[Tensor]:
            differences = call(norm, _read(deltas, weights, stream)).sub_(normed).to(self.dtype)
            return list(map(torch.bmm, differences.split(list(map(len, heads))), matrices, strict=True))

        run = partial(checkpoint, projected, use_reentrant=False) if self.recomputes else projected
        changes = zip(
            *map(run, self.deltas, self.weights_into(stage, chosen), self.chunks(x), usual, strict=True),
            strict=True,
        )
        edited = []
        for part, own, change in zip(qkv, heads, changes, strict=True):
            by_token = torch.cat(change, 1).transpose(0, 1).unflatten(0, x.shape[:3]).float()
            edited.append(
                part.index_add(3, torch.from_numpy(own).to(x.device), by_token) if len(own) else part
            )
        return edited

    def write_heads(self, stage: Stage, z: Tensor, plan: Plan) -> None:
        if self.lead_from(stage):
            self.write(stage, self.task.wirings[stage.layer].heads.features(z, plan.linear))

    def write(self, stage: Stage, value: Tensor) -> None:
        units = np.flatnonzero(self.sources[self.graph.writes(stage)])
        if not len(units):
            return
        delta = (value - self.paired.absent.written[stage]).to(self.dtype)
        if stage.kind == "heads":
            heads = slice(None) if len(units) == self.graph.n_heads else torch.from_numpy(units)
            delta = self.task.wirings[stage.layer].heads.outputs(delta, heads)
        chunks = (
            delta.reshape(len(units), -1, self.task.model.width).to(self.weights.device).split(self.step, 1)
        )
        for deltas, chunk in zip(self.deltas, chunks, strict=True):
            deltas.append(chunk.flatten(1))
        self.written += (self.graph.writes(stage).start + units).tolist()


def _read(deltas: Deltas, weights: Tensor, stream: Tensor) -> Tensor:
    """The inputs of some destinations, [destinations, tokens, width]."""
    offsets = deltas.weighted(weights).to(stream.device, torch.float32).unflatten(1, stream.shape)
    return offsets + stream if offsets.requires_grad else offsets.add_(stream)


def _of_heads(matrices: Tensor, heads: np.ndarray) -> Tensor:
    if len(heads) == len(matrices):
        return matrices
    return matrices.mT.index_select(0, torch.from_numpy(heads).to(matrices.device)).mT
