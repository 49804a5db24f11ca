"""Pairs of equal length, in batches that recompute only the columns from where the two prompts diverge.

Attribution and every edge method start from here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from circutils.engine.batching import Batch, Tokens, batches, columns, read_columns
from circutils.engine.checking import finite
from circutils.engine.metrics import MetricLike, Readout
from circutils.engine.spans import Rule, as_rule, in_order, name_tokens, numbered
from circutils.engine.tokens import shared_length
from circutils.errors import InputError, listing
from circutils.io.pairs import read_pairs
from circutils.io.tables import Table
from circutils.methods.experiments import Experiment
from circutils.models import memory
from circutils.models.model import Model, expect_decoder
from circutils.results.graph import Graph, SpanGraph


@dataclass(frozen=True)
class FoundSpans:
    """Those of a whole table, for working on some of its rows."""

    rule: Rule
    spans: tuple[str, ...]


type Spans = str | Sequence[str] | FoundSpans | Graph | None  # a rule, or what has one


class Pairs:
    """Use its methods inside `reading`."""

    def __init__(
        self, model: Model, pairs: Table, metric: MetricLike, unequal: str, spans: Spans = None
    ) -> None:
        expect_decoder(model)
        whole = Experiment.of(model, read_pairs(pairs), metric)
        self.experiment = kept = whole.only([len(e.clean) == len(e.corrupt) for e in whole.examples], unequal)
        self.model, self.table, self.examples, self.metric = model, kept.table, kept.examples, kept.metric
        self.rule: Rule = ()
        self.spans: tuple[str, ...] = ()
        if isinstance(spans, FoundSpans | SpanGraph):
            self.rule, self.spans = spans.rule, spans.spans
        elif not isinstance(spans, Graph):
            self.rule = as_rule(spans)
        if self.rule:
            self.token_names = name_tokens(model, self.table, self.examples, self.rule)
            self.spans = self.spans or in_order(self.token_names)
            self.token_spans = numbered(self.token_names, self.spans)

    def span_columns(self, rows: list[int], reads: int, width: int) -> Tensor:
        """The number of the span of each of a batch's last columns, [rows, width]. An answer's tokens are of the end."""
        found = np.zeros((len(rows), width), int)
        for columns_of_row, row in zip(found, rows, strict=True):
            own = np.pad(self.token_spans[row], (0, reads - 1), "edge")[-width:]
            columns_of_row[-len(own) :] = own
        return torch.from_numpy(found)

    @cached_property
    def recomputed(self) -> list[int]:
        """For each row, the prompt's tokens from the first that differs, or else just its last."""
        return [max(1, len(e.clean) - shared_length([e.clean, e.corrupt])) for e in self.examples]

    def groups(self, batch_size: int | None, most_tokens: int) -> list[list[int]]:
        """Row numbers in batches of at most `most_tokens` recomputed tokens, and within the memory budget.

        Rows that differ in how much is recomputed share a batch wherever that is cheaper than another pass.
        """
        widths = np.array([columns(e) for e in self.examples])
        changed = np.array(
            [n + read_columns(e) - 1 for n, e in zip(self.recomputed, self.examples, strict=True)]
        )
        weight = np.maximum(widths, changed * memory.batch_tokens(self.model) / max(1, most_tokens))
        costs = widths / 4 + 2 * changed
        return batches(self.model, weight.tolist(), batch_size, costs.tolist())

    def lay_out(self, rows: list[int]) -> tuple[Batch, Tokens, Tokens, int]:
        """The batch, its clean and corrupt tokens, and how many of their last columns are recomputed."""
        batch = Batch([self.examples[i] for i in rows])
        clean, corrupt = (
            batch.tokens([getattr(e, side) for e in batch.examples]) for side in ("clean", "corrupt")
        )
        return batch, clean, corrupt, max(self.recomputed[i] for i in rows) + batch.reads - 1

    @torch.enable_grad()
    def gradients(self, readout: Readout, last: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Of the metric, summed over the rows and copies of a traced run's last stream."""
        return self.gradient_of(self.metric.compute(readout.with_residual(last)).sum(), inputs)

    def gradient_of(self, value: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not value.requires_grad:
            raise InputError(
                f"The metric {self.metric.name!r} has no gradient: use one written in differentiable torch."
            )
        return torch.autograd.grad(finite(self.model, value), inputs, materialize_grads=True)


def expect_same_spans(own: Graph, asked: Spans) -> None:
    """Refuse `spans` that differ from those which some scores or a circuit already have."""
    rule = (
        asked.rule
        if isinstance(asked, FoundSpans | SpanGraph)
        else ()
        if isinstance(asked, Graph)
        else as_rule(asked)
    )
    if rule and rule != (own.rule if isinstance(own, SpanGraph) else ()):
        raise InputError(
            f"These scores or this circuit were not made with the spans {listing(rule)}: leave out `spans`."
        )
