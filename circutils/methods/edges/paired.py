"""Batches of pairs with both runs recorded: what every edge method starts from."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.batching import Batch, read_columns
from circutils.engine.forward import Frame, KeysValues, embed
from circutils.engine.metrics import MetricLike, Readout, as_metric
from circutils.engine.positions import dropped_rows
from circutils.engine.replay import finite, record_run
from circutils.engine.sweeps import batches, progress
from circutils.engine.tokens import Example, tokenize
from circutils.errors import InputError, choose, listing
from circutils.io.pairs import read_pairs
from circutils.io.tables import Table
from circutils.methods.edges.states import State, added_up, recorded, traced
from circutils.methods.edges.wiring import Wiring
from circutils.models import kernels
from circutils.models.model import Model
from circutils.results.graph import Graph

ABLATIONS = ("corrupt", "mean", "zero")
_BACKWARD_BYTES = 600_000_000  # of activations kept for one backward pass
_SOURCE_BYTES = 1 << 28  # for every source's output at each token of a batch


@dataclass
class Paired:
    """One batch. Edges of a circuit carry the `clean` run on; the others carry the `absent` one."""

    rows: list[int]
    frame: Frame
    past: list[KeysValues | None]
    clean: State
    absent: State
    readout: Readout  # of the clean prompts

    def read(self, residual: Tensor) -> Readout:
        """The readout of last residual streams [rows, copies, columns, width]."""
        return replace(self.readout, residual=residual[:, :, -self.readout.batch.reads :], clean=self.readout)


class Task:
    """A model, pairs of equal length and a metric, ready for edge methods. Use it inside `reading`."""

    def __init__(
        self, model: Model, pairs: Table, metric: MetricLike, unequal: str, ablation: str = "corrupt"
    ) -> None:
        choose("ablation", ablation, ABLATIONS)
        table, self.metric = read_pairs(pairs), as_metric(metric)
        examples = tokenize(model, table, self.metric.score)
        fits = [len(e.clean) == len(e.corrupt) for e in examples]
        self.dropped = dropped_rows(examples, fits, unequal)
        self.table: pd.DataFrame = table[fits]
        self.examples = list(compress(examples, fits))
        if ablation == "mean":
            _refuse_means_of_one(self.examples)
        self.model, self.graph, self.ablation = model, Graph.of(model), ablation
        self.wirings = [Wiring(model, block) for block in model.blocks()]
        self._means: dict[int, dict[int, Tensor]] = {}

    @property
    def backward_tokens(self) -> int:
        """How many tokens one backward pass may hold."""
        return max(
            1, _BACKWARD_BYTES // (20 * self.model.n_layers * self.model.width * self.model.dtype.itemsize)
        )

    def groups(
        self, batch_size: int | None, most_tokens: int | None = None, pad: bool = True
    ) -> list[list[int]]:
        """Row numbers in batches of at most `most_tokens` recomputed tokens, and within the memory budget.

        With `pad`, rows that differ in how much is recomputed share a batch wherever that is cheaper than another pass.
        """
        per_token = len(self.graph.sources) * self.model.width * 4
        most = max(1, min(most_tokens or kernels.pass_tokens(self.model) // 2, _SOURCE_BYTES // per_token))
        widths = np.array([len(e.clean) + read_columns(e) - 1 for e in self.examples])
        changed = np.array([self._changed(i) for i in range(len(widths))])
        weight = np.maximum(widths, changed * kernels.batch_tokens(self.model) / most)
        costs = widths / 4 + 2 * changed if pad else widths + 50 * changed
        return batches(self.model, weight.tolist(), batch_size, costs.tolist())

    def _changed(self, row: int) -> int:
        """The columns from the first that can differ between the two runs, or is read, to the last."""
        e = self.examples[row]
        differs = (a != b or self.ablation != "corrupt" for a, b in zip(e.clean, e.corrupt, strict=True))
        return (
            len(e.clean)
            - next((i for i, d in enumerate(differs) if d), len(e.clean) - 1)
            + read_columns(e)
            - 1
        )

    def batches(
        self, batch_size: int | None, most_tokens: int | None = None, **how: bool
    ) -> Iterator[Paired]:
        return (self.pair(rows, **how) for rows in progress(self.groups(batch_size, most_tokens)))

    @torch.no_grad()
    def pair(self, rows: list[int], *, trace: bool = False, detach: bool = False) -> Paired:
        """Both runs of these rows. With `trace`, the clean one is made by `traced`."""
        batch = Batch([self.examples[i] for i in rows])
        tokens = batch.tokens([e.clean for e in batch.examples])
        keep = batch.reads + max(self._changed(i) - read_columns(self.examples[i]) for i in rows)
        corrupt = record_run(self.model, batch.tokens([e.corrupt for e in batch.examples]), keep)
        frame = Frame(self.model, tokens[:-keep], tokens[-keep:])
        past = [corrupt.past(layer, frame.prefix.width) for layer in range(self.model.n_layers)]
        if trace:
            clean = traced(self.wirings, frame, past, embed(self.model, frame.tokens), detach)
        else:
            clean = recorded(self.wirings, record_run(self.model, tokens, keep, like=corrupt))
        absent = recorded(self.wirings, corrupt)
        if self.ablation != "corrupt":
            absent = self._ablated(absent, batch)
        readout = Readout(
            self.model, batch, self.table.iloc[rows], clean.last.detach()[:, None, -batch.reads :]
        )
        return Paired(rows, frame, past, clean, absent, readout)

    def gradients(self, paired: Paired, last: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Of the summed metric of a traced run's last stream, [rows, copies × columns, width]."""
        with torch.enable_grad():
            readout = paired.read(last.unflatten(1, (-1, paired.frame.tokens.width)))
            return self.gradient_of(self.metric.compute(readout).sum(), inputs)

    def gradient_of(self, value: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not value.requires_grad:
            raise InputError(
                f"The metric {self.metric.name!r} has no gradient: use one written in differentiable torch."
            )
        return torch.autograd.grad(finite(self.model, value), inputs, materialize_grads=True)

    def _ablated(self, corrupt: State, batch: Batch) -> State:
        """Sources set to zero or, over the prompt, to their means."""
        written = {stage: value * (self.ablation != "zero") for stage, value in corrupt.written.items()}
        for row, e in enumerate(batch.examples if self.ablation == "mean" else ()):
            for stage, mean in self._mean(len(e.clean)).items():
                written[stage][row, : written[stage].shape[1] - batch.reads + 1][-len(e.clean) :] = mean
        return added_up(self.wirings, written)

    def _mean(self, length: int) -> dict[int, Tensor]:
        """Each source at each position, averaged over the corrupt prompts of this length."""
        if length not in self._means:
            alike = [
                replace(e, answers=(), distractors=()) for e in self.examples if len(e.corrupt) == length
            ]
            means: dict[int, Any] = {}
            for rows in batches(self.model, [length] * len(alike), None):
                tokens = Batch([alike[i] for i in rows]).tokens([alike[i].corrupt for i in rows])
                for stage, value in recorded(
                    self.wirings, record_run(self.model, tokens, length)
                ).written.items():
                    means[stage] = means.get(stage, 0) + value.float().sum(0) / len(alike)
            self._means[length] = means
        return self._means[length]


def _refuse_means_of_one(examples: list[Example]) -> None:
    lengths = Counter(map(len, {e.corrupt for e in examples}))
    if alone := [e.row for e in examples if lengths[len(e.corrupt)] < 2]:
        raise InputError(
            f"Rows {listing(alone)} have the only corrupt prompt of their length, so there is no mean to take: "
            "add others of that length, or leave these out."
        )
