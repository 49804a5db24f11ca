"""Batches of pairs with both runs recorded: what every edge method starts from."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from circutils.engine.batching import Batch, Tokens, batches
from circutils.engine.forward import Past, Plan
from circutils.engine.frames import Frame
from circutils.engine.metrics import MetricLike, Readout
from circutils.engine.recording import Recording, Wanted, record_run
from circutils.errors import InputError, choose, listing
from circutils.io.tables import Table
from circutils.methods.edges.states import State, added_up, points_of, state_of
from circutils.methods.paired import Pairs, Spans
from circutils.models import memory
from circutils.models.model import Model
from circutils.models.wiring import Wiring
from circutils.progress import progress
from circutils.results.graph import Graph, SpanGraph, Stage

ABLATIONS = ("corrupt", "mean", "zero")


@dataclass
class Paired:
    """One batch. Edges of a circuit carry the `clean` run on; the others carry the `absent` one."""

    rows: list[int]
    frame: Frame
    past: Past
    clean: State
    absent: State
    readout: Readout  # of the clean prompts
    spans: Tensor | None  # [rows, columns]

    def plan(self, state: State) -> Plan:
        """For a run that is measured from this one."""
        return Plan(self.frame, self.past, state.base)


class Task(Pairs):
    """A model, pairs of equal length and a metric, ready for edge methods. Use it inside `reading`."""

    def __init__(
        self,
        model: Model,
        pairs: Table,
        metric: MetricLike,
        unequal: str,
        ablation: str = "corrupt",
        spans: Spans = None,
    ) -> None:
        choose("ablation", ablation, ABLATIONS)
        self.graph, self.ablation = Graph.of(model), ablation
        super().__init__(model, pairs, metric, unequal, spans)
        if self.spans:
            self.graph = SpanGraph(**asdict(self.graph), rule=self.rule, spans=self.spans)
        self.wirings = [Wiring(model, block) for block in model.blocks()]
        self.points = points_of(self.graph)
        self._means: dict[int, dict[Stage, Tensor]] = {}
        if ablation != "corrupt":  # which changes every token
            self.recomputed = [len(e.clean) for e in self.examples]
        if ablation == "mean":
            self._refuse_means_of_one()

    def _refuse_means_of_one(self) -> None:
        lengths = Counter(map(len, {e.corrupt for e in self.examples}))
        if alone := [e.row for e in self.examples if lengths[len(e.corrupt)] < 2]:
            raise InputError(
                f"Rows {listing(alone)} have the only corrupt prompt of their length, so there is no mean to take: "
                "add others of that length, or leave these out."
            )

    @cached_property
    def source_tokens(self) -> int:
        """How many tokens a batch may recompute, when every source's output is kept at each."""
        return memory.budget(self.model) // (4 * 4 * len(self.graph.sources) * self.model.width)

    def each_batch[T](
        self, batch_size: int | None, job: Callable[[Paired], T]
    ) -> Iterator[tuple[list[int], T]]:
        """Each batch's rows and result. Its recordings are freed before the next ones are made."""
        most_tokens = min(memory.pass_tokens(self.model) // 2, self.source_tokens)
        for rows in progress(self.groups(batch_size, most_tokens)):
            yield rows, job(self.pair(rows))

    def state(self, run: Recording) -> State:
        return state_of(self.graph, self.wirings, run.values, run.base)

    @torch.no_grad()
    def pair(self, rows: list[int]) -> Paired:
        """Both runs of these rows."""
        batch, tokens, corrupt_tokens, width = self.lay_out(rows)
        wanted = Wanted(width, self.points, replayed=True)
        corrupt = record_run(self.model, corrupt_tokens, wanted)
        clean = record_run(self.model, tokens, wanted, like=corrupt)
        absent = (
            self.state(corrupt) if self.ablation == "corrupt" else self._ablated(self.state(corrupt), batch)
        )
        readout = Readout.of(self.model, batch, self.table.iloc[rows], clean.last)
        readout.clean = readout.with_residual(clean.last)
        frame = Frame.of(self.model, tokens, tokens.width - width)
        spans = self.span_columns(rows, batch.reads, width) if self.spans else None
        return Paired(rows, frame, corrupt.keys_values, self.state(clean), absent, readout, spans)

    def _ablated(self, corrupt: State, batch: Batch) -> State:
        """Sources set to zero or, over the prompt, to their means."""
        if self.ablation == "zero":
            return added_up(
                self.graph, self.wirings, {s: torch.zeros_like(v) for s, v in corrupt.written.items()}
            )
        written = {stage: value.clone() for stage, value in corrupt.written.items()}
        for row, e in enumerate(batch.examples):
            for stage, mean in self._mean(len(e.clean)).items():
                end = written[stage].shape[2] - batch.reads + 1
                written[stage][row, :, end - len(e.clean) : end] = mean
        return added_up(self.graph, self.wirings, written)

    def _mean(self, length: int) -> dict[Stage, Tensor]:
        """Each source at each position, averaged over the corrupt prompts of this length."""
        if length not in self._means:
            alike = [e.corrupt for e in self.examples if len(e.corrupt) == length]
            means: dict[Stage, Any] = {}
            for rows in batches(self.model, [length] * len(alike), None):
                run = record_run(self.model, Tokens.of([alike[i] for i in rows]), Wanted(length, self.points))
                for stage, value in self.state(run).written.items():
                    means[stage] = means.get(stage, 0) + value.sum(0) / len(alike)
            self._means[length] = means
        return self._means[length]
