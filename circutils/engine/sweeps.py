"""Run many edits on many prompts: the loop under patching, ablation, steering and attention editing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import pandas as pd
from torch import Tensor

from circutils.engine.batching import Batch, Tokens, batches, columns, read_columns
from circutils.engine.changes import swap
from circutils.engine.checking import reading
from circutils.engine.edits import Copies, Edit, Masks, Others
from circutils.engine.frames import Frame
from circutils.engine.metrics import Metric, Readout, evaluate
from circutils.engine.positions import Place, Selection
from circutils.engine.recording import Wanted, record_run
from circutils.engine.replay import replay
from circutils.engine.tokens import Example, Ids, shared_length
from circutils.models import memory
from circutils.models.model import Model
from circutils.models.precision import half
from circutils.progress import progress
from circutils.sites import Point, in_source

_MOST_COLUMNS = 192  # of copies side by side: attention is computed across them, then masked


@dataclass(frozen=True)
class Sweep:
    """Edits of each row's prompt. Their changes read the run on the row's `donor`, or else the `constants`."""

    model: Model
    table: pd.DataFrame
    examples: list[Example]
    metric: Metric
    prompts: Sequence[Ids]
    donors: Sequence[Ids] | None = None
    constants: Mapping[Point, Tensor] | None = None

    def run(self, edits: Sequence[Edit], batch_size: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The metric on the prompts as they are, [rows], and after each edit, [edits, rows]."""
        numbers = {edit: at for at, edit in enumerate(dict.fromkeys(edits))}
        groups = [(self._trimmed(group), group) for group in grouped(numbers)]
        before, after = np.empty(len(self.examples)), np.empty((len(numbers), len(self.examples)))
        with reading(self.model, self.examples):
            lengths = list(map(columns, self.examples))
            for rows in progress(batches(self.model, lengths, batch_size, self._costs(lengths, groups))):
                found = self._run_batch(rows, groups)
                after[:, rows] = before[rows] = next(found)[1][0]
                for some, values in found:
                    after[np.ix_([numbers[edit] for edit in some], rows)] = values
        return before, after[[numbers[edit] for edit in edits]]

    def _run_batch(
        self, rows: list[int], groups: list[tuple[Place, list[Edit]]]
    ) -> Iterator[tuple[Sequence[Edit], np.ndarray]]:
        """The metric with no edit, and then each pass's edits with theirs, [edits, rows]."""
        model, batch = self.model, Batch([self.examples[i] for i in rows])
        tokens = batch.tokens([self.prompts[i] for i in rows])
        masks = [masks_of(place, rows, tokens, batch.reads) for place, _ in groups]
        widths = [
            tokens.width if _edits_source(group[0]) else batch.columns_from_first(mask.target)
            for mask, (_, group) in zip(masks, groups, strict=True)
        ]
        width = max(widths, default=batch.reads)
        run = record_run(model, tokens, Wanted(width, replayed=True))
        others: Others = (self.constants or {}).get
        clean = run
        if self.donors is not None:
            points = {site.point for _, group in groups for edit in group for site in edit.sites}
            donor = record_run(
                model, batch.tokens([self.donors[i] for i in rows]), Wanted(width, points), like=run
            )
            others = donor.values.get
            if any(self.prompts[i] != self.examples[i].clean for i in rows):
                clean = donor
        readout = Readout.of(model, batch, self.table.iloc[rows], run.last)
        readout.clean = readout.with_residual(clean.last)
        yield (), evaluate(self.metric, readout).T

        for (place, group), mask, width in zip(groups, masks, widths, strict=True):
            if not any(part is not None and part.any() for part in mask):
                continue
            frame = Frame.of(model, tokens, tokens.width - width)
            if place.keys is not None:
                others = constant_keys(tokens.mask([place.keys[i] for i in rows], batch.reads))
            in_encoder = tokens.source.width if tokens.source and group[0].start.stack == "e" else 0
            step = copies_per_pass(model, len(rows), width + in_encoder)
            for some in progress(list(batched(group, step, strict=False)), "pass"):
                last = replay(run, frame, Copies(some, mask, others), batch.reads)
                yield some, evaluate(self.metric, readout.with_residual(last)).T

    def _trimmed(self, group: list[Edit]) -> Place:
        """The group's place. In a decoder, a swap changes nothing before the two prompts diverge."""
        place: Place = group[0].place
        if self.donors is None or self.model.translates or any(edit.change is not swap for edit in group):
            return place
        return replace(
            place, target=list(map(_from_divergence, place.target, self.prompts, self.donors, strict=True))
        )

    def _costs(self, lengths: list[int], groups: list[tuple[Place, list[Edit]]]) -> list[float]:
        """For each row, the tokens that go through the whole model, or as many through part of it."""
        costs = np.array(lengths, float)
        answers = np.array([read_columns(e) - 1 for e in self.examples])
        own = [len(e.opening or prompt) for e, prompt in zip(self.examples, self.prompts, strict=True)]
        for place, group in groups:
            passes = sum(max(0, 1 - edit.start.layer / self.model.n_layers) for edit in group)
            reach = lengths if _edits_source(group[0]) else list(map(_reach, place.target, own, strict=True))
            costs += passes * (reach + answers)
        return costs.tolist()


def grouped(edits: Iterable[Edit]) -> list[list[Edit]]:
    """Edits that can share a pass, each group in the order in which they join it. An edit of nothing needs none."""
    groups = defaultdict(list)
    for edit in edits:
        if edit.sites:
            groups[edit.place, edit.start.stack == "e", _edits_source(edit)].append(edit)
    return [sorted(group, key=lambda edit: edit.start.order()) for group in groups.values()]


def masks_of(place: Place, rows: list[int], tokens: Tokens, reads: int) -> Masks:
    target = tokens.mask([place.target[i] for i in rows], reads)
    if tokens.source is None or place.source is None:
        return Masks(target)
    return Masks(target, tokens.source.mask([place.source[i] for i in rows]))


def constant_keys(keys: Tensor) -> Others:
    """A mask of keys, [rows, keys], for every head and query."""
    return lambda _: keys[:, None, None, None]


def copies_per_pass(model: Model, rows: int, width: int) -> int:
    tokens = memory.pass_tokens(model) // (2 if half() else 1)  # differences take twice the temporary tensors
    return max(1, min(tokens // (rows * width), _MOST_COLUMNS // width))


def _edits_source(edit: Edit) -> bool:
    return any(in_source(site.point) for site in edit.sites)


def _from_divergence(selection: Selection, prompt: Ids, donor: Ids) -> Selection:
    if len(prompt) != len(donor) or not selection:
        return selection
    first = shared_length([prompt, donor])
    if isinstance(selection, slice):
        return slice(max(first, selection.start), None) if first < len(prompt) else ()
    return tuple(i for i in selection if i % len(prompt) >= first)


def _reach(selection: Selection, length: int) -> int:
    """How many of a prompt's tokens an edit makes it necessary to recompute."""
    if isinstance(selection, slice):
        return length - selection.start
    return max((length - i % length for i in selection), default=0)
