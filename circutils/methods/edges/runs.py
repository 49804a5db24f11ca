"""Run a circuit: each edge carries either this run's output of its source, or the absent run's.

With Δ = source output − absent source output, a destination reads

    absent stream + mask @ Δ,   which is also   this run's stream − (1 − mask) @ Δ.

The first form computes only the nodes that a sparse circuit touches. The second runs the model as usual
and corrects the few destinations that lose an edge. The first is differentiable in the mask.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from circutils.engine.forward import attend, project, run_mlp, write_heads
from circutils.methods.edges.paired import Paired, Task
from circutils.models.kernels import buffer, cached_tokens, contract


def run_circuit(task: Task, paired: Paired, mask: np.ndarray, soft: Tensor | None = None) -> Tensor:
    """What `logits` reads, [rows, columns, width], with just the edges of `mask`.

    `soft` equals `mask` in value, and receives the gradient of every edge that could change the result.
    """
    graph, missing = task.graph, task.graph.edges & ~mask
    if soft is not None:
        # An edge between untouched nodes has no gradient, unless a norm of the heads' sum ties them together.
        nodes = graph.reached_by(mask) | mask.any(0) | bool(task.model.architecture.attention_post_norm)
        return _Run(task, paired, soft, graph.inputs_of(nodes), nodes).from_absent()
    if missing.sum() < mask.sum():
        return _Run(
            task, paired, -torch.from_numpy(missing).float(), missing.any(1), missing.any(0)
        ).from_clean()
    return _Run(task, paired, torch.from_numpy(mask).float(), mask.any(1), mask.any(0)).from_absent()


class _Run:
    """Destinations in `rows` read their stream plus `weights @ Δ`, over the sources in `columns`."""

    def __init__(self, task: Task, paired: Paired, weights: Tensor, rows: Any, columns: Any) -> None:
        self.task, self.graph, self.paired, self.rows, self.columns = task, task.graph, paired, rows, columns
        x = paired.clean.written[-1]
        self.weights, self.sources = weights.to(x), list[int]()
        self.step = cached_tokens(x, self.graph.reads(0).stop) * x.shape[-1]
        room = 0 if weights.requires_grad else int(columns.sum())
        self.deltas = [buffer(x, room, len(part)) for part in x.flatten().split(self.step)]
        self.write(-1, x)

    def from_absent(self) -> Tensor:
        absent = self.paired.absent
        for stage in range(2 * self.graph.n_layers):
            # A node with no edge into it repeats the corrupt run, but not an ablated one.
            changes = self.rows[self.graph.reads(stage)].any() or self.task.ablation != "corrupt"
            if changes and self.columns[self.graph.writes(stage)].any():
                x, wiring = absent.streams[stage], self.task.wirings[stage // 2]
                if stage % 2:
                    self.mlp(stage, x)
                else:
                    self.heads(stage, x, absent.projected(wiring, stage))
        return self.read_one(2 * self.graph.n_layers, absent.last)

    def from_clean(self) -> Tensor:
        clean, last = self.paired.clean, 2 * self.graph.n_layers
        start = next((s for s in range(last) if self.rows[self.graph.reads(s)].any()), last) // 2 * 2
        for stage in range(start):
            self.write(stage, clean.written[stage])
        x = clean.streams[start]
        for stage in range(start, last, 2):
            block = self.task.wirings[stage // 2].block
            x = x.to(block.device)
            middle = x + write_heads(block, self.heads(stage, x, project(block, x)))
            x = middle + self.mlp(stage + 1, x if block.parallel else middle)
        return self.read_one(last, x)

    def heads(self, stage: int, x: Tensor, qkv: list[Tensor]) -> Tensor:
        wiring, qkv = self.task.wirings[stage // 2], list(qkv)
        if len(chosen := np.flatnonzero(self.rows[self.graph.reads(stage)])):
            kinds, start = [], 0
            for kind, (matrices, biases) in enumerate(wiring.reads):
                among = slice(*np.searchsorted(chosen, [start, start + len(matrices)]))
                if len(heads := torch.from_numpy(chosen[among] - start).to(x.device)):
                    own = matrices if len(heads) == len(matrices) else matrices.mT.index_select(0, heads).mT
                    kinds.append((kind, among, heads, own, biases[heads, None]))
                start += len(matrices)
            parts = [
                [torch.baddbmm(biases, normed[among], own) for _, among, _, own, biases in kinds]
                for normed in map(wiring.block.attention_norm, self.read(stage, chosen, x))
            ]
            for (kind, _, heads, *_), new in zip(kinds, zip(*parts, strict=True), strict=True):
                qkv[kind] = qkv[kind].index_copy(
                    2, heads, torch.cat(new, 1).transpose(0, 1).unflatten(0, x.shape[:2])
                )
        z, _ = attend(wiring.block, qkv, self.paired.frame, self.paired.past[stage // 2])
        self.write(stage, wiring.features(z))
        return z

    def mlp(self, stage: int, x: Tensor) -> Tensor:
        out = run_mlp(self.task.wirings[stage // 2].block, self.read_one(stage, x))
        self.write(stage, out)
        return out

    def read(self, stage: int, chosen: np.ndarray, x: Tensor) -> Iterator[Tensor]:
        """The inputs of a stage's `chosen` destinations, [chosen, tokens, width], for one run of tokens after another."""
        weights = self.weights[self.graph.reads(stage).start + chosen][:, self.sources]
        for room, part in zip(self.deltas, x.flatten().split(self.step), strict=True):
            offsets = contract(weights, room[: len(self.sources)].T)
            yield offsets.to(x.device).add_(part).unflatten(1, (-1, x.shape[-1]))

    def read_one(self, stage: int, x: Tensor) -> Tensor:
        if not self.rows[self.graph.reads(stage)][0]:
            return x
        return torch.cat(list(self.read(stage, np.arange(1), x)), 1).view_as(x)

    def write(self, stage: int, value: Tensor) -> None:
        if not len(units := np.flatnonzero(self.columns[self.graph.writes(stage)])):
            return
        delta = value - self.paired.absent.written[stage]
        if stage % 2 == 0:
            heads = slice(None) if len(units) == self.graph.n_heads else torch.from_numpy(units)
            delta = self.task.wirings[stage // 2].outputs(delta, heads)
        for at, part in enumerate(delta.reshape(len(units), -1).to(self.weights.device).split(self.step, 1)):
            if self.weights.requires_grad:  # autograd cannot follow writes into a shared buffer
                self.deltas[at] = torch.cat([self.deltas[at], part])
            else:
                self.deltas[at][len(self.sources) :][: len(units)] = part
        self.sources += (self.graph.writes(stage).start + units).tolist()
