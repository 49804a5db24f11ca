"""Score candidate translations, as they are and with attention edited."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.batching import group, row_limit
from circutils.engine.checking import finite
from circutils.engine.edits import Edit
from circutils.engine.sweeps import grouped
from circutils.engine.tokens import shared_length
from circutils.errors import InputError, listing
from circutils.methods.attention.relations import Places, Relation
from circutils.methods.attention.weights import weight
from circutils.methods.translation.alignment import aligned_rows
from circutils.methods.translation.passes import Pass, translating
from circutils.methods.translation.trees import Trees
from circutils.models import memory
from circutils.models.model import Model
from circutils.progress import progress
from circutils.sites import Point

_MOST_ROWS = 48
Masks = list[tuple[Tensor, Tensor]]  # each relation's queries and keys, [rows, columns]


def contrast(model: Model, items: pd.DataFrame, *, batch_size: int | None = None) -> pd.DataFrame:
    """The summed log-probabilities of each item's `reference` and best `contrastive`, context included.

    `margin` is the first minus the second, and an item is `correct` if that is above 0: a tie is wrong. There is no
    length normalisation. Cost: one pass of the source, and one of what the candidates do not have in common.
    """
    found = np.empty((len(_contrastive(model, items)), 3))
    with translating(model, items):
        for rows, run, _ in passes(model, items, [], batch_size):
            log_probs = finite(
                model, run.log_probs(run.record().last, run.trees.targets, run.trees.real_target)
            )[:, 0]
            margin = _margin(run.trees, (log_probs * run.trees.decisive()[..., None]).sum(1)[:, None])[:, 0]
            reference = log_probs[..., 0].sum(1)
            found[rows] = torch.stack([reference, reference - margin, margin], 1).cpu()
    table = pd.DataFrame(found, items.index, ["reference", "contrastive", "margin"])
    return table.assign(correct=table.margin > 0)


def sweep(
    model: Model, items: pd.DataFrame, edits: Sequence[Edit], batch_size: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each item's margin as it is, [items], and after each edit, whose place is a relation: [edits, items]."""
    numbers = {edit: at for at, edit in enumerate(dict.fromkeys(edits))}
    relations = list(dict.fromkeys(edit.place for edit in edits))
    # An edit of the last layer reaches fewer columns, so it gets passes of its own.
    in_last = {edit for edit in numbers if edit.start.stack != "e" and edit.start.layer == model.n_layers - 1}
    groups = grouped(edit for edit in numbers if edit not in in_last) + grouped(
        edit for edit in numbers if edit in in_last
    )
    before, after = np.empty(len(_contrastive(model, items))), np.empty((len(numbers), len(items)))
    with translating(model, items):
        for rows, batch, masks in passes(model, items, relations, batch_size, len(numbers)):
            run, read = batch.record(replayed=True), batch.trees.decisive()
            log_probs = finite(model, batch.log_probs(run.last, batch.trees.targets, read))[:, 0]
            margins = _margin(batch.trees, log_probs.sum(1)[:, None])
            after[:, rows] = before[rows] = margins[:, 0].numpy()
            for own in groups:
                start, (queries, keys) = own[0].start, masks[relations.index(own[0].place)]
                active = (queries.any(1) & keys.any(1))[:, None]
                changed = batch.reached(queries & active, start)
                if not (changed & read).any():
                    continue
                rest = (log_probs * ~changed[..., None]).sum(1)[:, None]
                width = int(changed.sum(1).max()) + (start.stack == "e") * queries.shape[1]
                for some in batched(
                    own, max(1, memory.pass_tokens(model) // (len(rows) * width)), strict=False
                ):
                    totals = rest + batch.replay(run, some, queries, keys, changed, read)
                    edited = torch.where(active, _margin(batch.trees, totals), margins)
                    after[np.ix_([numbers[edit] for edit in some], rows)] = finite(model, edited).T
    return before, after[[numbers[edit] for edit in edits]]


def weights(
    model: Model, items: pd.DataFrame, relations: Sequence[Relation], how: str, batch_size: int | None
) -> list[np.ndarray]:
    """For each relation, its attention on the reference in each head: [layers, heads, items]."""
    found = [np.empty((*model.attention[r.kind], len(aligned_rows(model, items)))) for r in relations]
    points = {(r.kind, layer, "scores") for r in relations for layer in range(model.attention[r.kind][0])}

    def note(rows: list[int], masks: Masks, point: Point, scores: Tensor) -> Tensor:
        stack, layer, _ = point
        for relation, (queries, keys), values in zip(relations, masks, found, strict=True):
            if relation.kind == stack:
                values[layer][:, rows] = weight(scores, queries, keys, how)
        return torch.empty(0)

    with translating(model, items):
        for rows, batch, masks in passes(model, items, relations, batch_size, reference_only=True):
            finite(model, batch.record(points=points, reduce=partial(note, rows, masks)).last)
    return found


def passes(
    model: Model,
    items: pd.DataFrame,
    relations: Sequence[Relation],
    batch_size: int | None,
    n_runs: int = 0,
    *,
    reference_only: bool = False,
) -> Iterator[tuple[list[int], Pass, Masks]]:
    """Batches of similar items: their row numbers, a pass that has not run yet, and the relations' masks."""
    most_rows = row_limit(batch_size, _MOST_ROWS)
    sources, targets, unscored = items.source_ids.tolist(), items.target_ids.tolist(), items.unscored.tolist()
    ends = _ends(items, relations)
    marks = [places for places, in_source in ends if not in_source]
    if reference_only:  # and only as far as it is marked
        reach = [
            1 + max((i for places in marks for i in places[row][0]), default=0) for row in range(len(items))
        ]
        targets = [[texts[0][:n]] for texts, n in zip(targets, reach, strict=True)]
    shared = [shared_length(texts) for texts in targets]
    own_columns = [
        1 + sum(max(0, len(ids) - n - 1) for ids in texts) for texts, n in zip(targets, shared, strict=True)
    ]
    lengths = [len(source) + a + b for source, a, b in zip(sources, shared, own_columns, strict=True)]
    encoder = any(relation.kind == "e" for relation in relations)
    costs = [n + n_runs * (n if encoder else own) for n, own in zip(lengths, own_columns, strict=True)]
    for rows in progress(list(group(lengths, costs, 2 * memory.pass_tokens(model), most_rows))):
        trees = Trees.grow(
            model.start_id,
            [sources[i] for i in rows],
            [targets[i] for i in rows],
            [unscored[i] for i in rows],
            [[places[i] for i in rows] for places in marks],
        )
        marked = iter(trees.marks.unbind(1))
        masks = [
            trees.source.mask([places[i][0] for i in rows]) if in_source else next(marked)
            for places, in_source in ends
        ]
        yield rows, Pass(model, trees), list(zip(masks[::2], masks[1::2], strict=True))


def _ends(items: pd.DataFrame, relations: Sequence[Relation]) -> list[tuple[list[list[Places]], bool]]:
    """The queries and then the keys of each relation, each with whether it lies in the source."""
    ends = [
        (places, relation.kind in kinds)
        for relation in relations
        for places, kinds in zip(relation.places(items), ("e", "ec"), strict=True)
    ]
    lengths = items.target_ids.map(lambda texts: max(map(len, texts))), items.source_ids.map(len)
    for places, in_source in ends:
        cells = zip(items.index, places, lengths[in_source], strict=True)
        if wrong := [row for row, cell, n in cells if any(not 0 <= i < n for p in cell for i in p)]:
            raise InputError(
                f"The relation has positions outside rows {listing(wrong)}: count from 0, on the side that its kind reads."
            )
    return ends


def _margin(trees: Trees, totals: Tensor) -> Tensor:
    """[rows, copies] from each candidate's total, [rows, copies, candidates]."""
    totals = totals.masked_fill(~trees.exists[:, None], -torch.inf)
    return totals[..., 0] - totals[..., 1:].amax(-1)


def _contrastive(model: Model, items: pd.DataFrame) -> pd.DataFrame:
    if len(alone := aligned_rows(model, items).index[items.target_ids.map(len) < 2]):
        raise InputError(f"Rows {listing(alone)} have no contrastive translation: give each a wrong one.")
    return items
