"""A batch of trees on the engine: record it once, then replay what an edit of attention can change.

A source is encoded once, and its candidates form a tree, so what they have in common is computed once. A replay covers
only the columns that can see an edited query, which differ from row to row.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from circutils.engine.checking import reading
from circutils.engine.edits import Copies, Edit, Masks
from circutils.engine.ends import unembed
from circutils.engine.frames import Frame
from circutils.engine.recording import Recording, Wanted, record_frame
from circutils.engine.replay import replay
from circutils.engine.sweeps import constant_keys
from circutils.engine.tokens import Example
from circutils.methods.translation.trees import NO_TARGET, Trees
from circutils.models.model import Model
from circutils.sites import Start

_MOST_LOGITS = 7_500_000  # at once: more would be mapped afresh from the system for every matmul


class Pass:
    def __init__(self, model: Model, trees: Trees) -> None:
        self.model, self.trees = model, trees
        self.frame = Frame(model, "d", trees.positions, trees.positions, trees.sees, trees.source)

    def record(self, **wanted: Any) -> Recording:
        """Every column, with the options of `Wanted`."""
        return record_frame(self.frame, self.trees.ids, Wanted(self.frame.width, **wanted))

    def reached(self, queries: Tensor, start: Start) -> Tensor:
        """The target columns that can change when these `queries` are edited from `start` on."""
        if start.stack == "e":
            return self.trees.real_target
        if start.layer == self.model.n_layers - 1:
            return queries
        return (self.trees.sees & queries[:, None]).any(-1)

    def replay(
        self,
        run: Recording,
        edits: Sequence[Edit],
        queries: Tensor,
        keys: Tensor,
        changed: Tensor,
        read: Tensor,
    ) -> Tensor:
        """Each copy's sums of log-probabilities over the columns both `changed` and `read`: [rows, copies, candidates]."""
        if edits[0].start.stack == "e":
            copies = Copies(edits, Masks(changed, queries), constant_keys(keys))
            last = replay(run, self.frame, copies, self.frame.width)
            return self.log_probs(last, self.trees.targets, read).sum(2)

        # Rows with fewer changed columns are filled up with unchanged ones, which come out as they were.
        columns = changed.byte().argsort(dim=1, descending=True, stable=True)[:, : int(changed.sum(1).max())]

        def take(x: Tensor, axis: int = 1) -> Tensor:
            shape = [len(x)] + [-1 if i == axis else 1 for i in range(1, x.ndim)]
            return x.take_along_dim(columns.view(shape).to(x.device), axis)

        # Every recorded column is a key, but those that are recomputed are hidden, and come again at the end.
        sees, stale = take(self.trees.sees), torch.zeros_like(changed).scatter(1, columns, True)
        visible = torch.cat([sees & ~stale[:, None], take(sees, 2)], 2)
        positions = take(self.trees.positions)
        frame = Frame(
            self.model,
            "d",
            positions,
            torch.cat([self.trees.positions, positions], 1),
            visible,
            self.trees.source,
        )
        if edits[0].start.stack == "d":
            keys = torch.cat([keys, take(keys)], 1)
        joins = {(edit.start.stack, edit.start.layer, "resid") for edit in edits}
        taken = replace(run, values={point: take(run.values[point], 2) for point in joins})
        last = replay(taken, frame, Copies(edits, Masks(take(queries)), constant_keys(keys)), frame.width)
        return self.log_probs(last, take(self.trees.targets), take(changed & read)).sum(2)

    def log_probs(self, last: Tensor, targets: Tensor, read: Tensor) -> Tensor:
        """Of each candidate's next token: [rows, copies, columns, candidates].

        It is 0 where a column is not `read`, or a candidate does not pass through it.
        """
        read = read[:, None].expand(last.shape[:3])
        targets = targets[:, None].expand(*last.shape[:3], -1)
        step, parts = max(64, _MOST_LOGITS // self.model.module.lm_head.out_features), []
        for states, wanted in zip(last[read].split(step), targets[read].split(step), strict=True):
            logits = unembed(self.model, states[None])[0]
            found, top = logits.gather(1, wanted.clamp(min=0).to(logits.device)), logits.amax(1, keepdim=True)
            normaliser = top + logits.sub_(top).exp_().sum(1, keepdim=True).log()
            parts.append((found - normaliser).cpu() * (wanted != NO_TARGET))
        return torch.zeros(targets.shape).index_put_((read,), torch.cat(parts))


def translating(model: Model, items: pd.DataFrame) -> AbstractContextManager[None]:
    """`reading`, checked on aligned items."""
    rows = zip(items.index, items.source_ids, items.target_ids, strict=True)
    opening = (model.start_id,)
    return reading(
        model, [Example(row, "", source, (), opening=opening + texts[0][:-1]) for row, source, texts in rows]
    )
