"""Score candidate translations, as they are and with attention edited."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.batching import group, row_limit
from circutils.engine.replay import finite
from circutils.engine.sweeps import progress
from circutils.errors import InputError, listing
from circutils.methods.attention.patterns import PatternEdits, Run, by_start, weight
from circutils.methods.attention.relations import Places, Relation
from circutils.methods.translation.alignment import aligned_rows
from circutils.methods.translation.passes import Pass, translating
from circutils.methods.translation.trees import Trees, shared_length
from circutils.models import kernels
from circutils.models.model import Translator

_MOST_ROWS = 48
Masks = list[tuple[Tensor, Tensor]]  # each relation's queries and keys, [rows, columns]


def contrast(model: Translator, items: pd.DataFrame, *, batch_size: int | None = None) -> pd.DataFrame:
    """The summed log-probabilities of each item's `reference` and best `contrastive`, context included.

    `margin` is the first minus the second, and an item is `correct` if that is above 0: a tie is wrong. There is no
    length normalisation. Cost: one pass of the source, and one of what the candidates do not have in common.
    """
    found = np.empty((len(_contrastive(model, items)), 3))
    with translating(model):
        for rows, run, _ in passes(model, items, [], batch_size):
            log_probs = finite(model, run.run(run.trees.real_target))
            margin = _margin(run.trees, (log_probs * run.trees.decisive()[..., None]).sum(1)[:, None])[:, 0]
            reference = log_probs[..., 0].sum(1)
            found[rows] = torch.stack([reference, reference - margin, margin], 1).cpu()
    table = pd.DataFrame(found, items.index, ["reference", "contrastive", "margin"])
    return table.assign(correct=table.margin > 0)


def sweep(
    model: Translator,
    items: pd.DataFrame,
    relations: Sequence[Relation],
    runs: Sequence[Run],
    batch_size: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each item's margin as it is, [items], and in each run, [runs, items]."""
    before, after = np.empty(len(_contrastive(model, items))), np.empty((len(runs), len(items)))
    with translating(model):
        for rows, run, masks in passes(model, items, relations, batch_size, len(runs)):
            read = run.trees.decisive()
            log_probs = finite(model, run.run(read))
            margins = _margin(run.trees, log_probs.sum(1)[:, None])
            after[:, rows] = before[rows] = margins[:, 0].cpu().numpy()
            for (kind, layer), copies in by_start(runs).items():
                used = sorted({runs[i].relation for i in copies})
                queries, keys = (torch.stack([masks[r][end] for r in used], 1) for end in (0, 1))
                active = queries.any(2) & keys.any(2)
                changed = run.reached((queries & active[..., None]).any(1), kind, layer)
                if not (changed & read).any():
                    continue
                rest = (log_probs * ~changed[..., None]).sum(1)[:, None]
                width = int(changed.sum(1).max()) + (kind == "e") * queries.shape[2]
                for part in np.array_split(
                    copies,
                    min(len(copies), -(-len(copies) * len(rows) * width // kernels.pass_tokens(model))),
                ):
                    chosen = [runs[i]._replace(relation=used.index(runs[i].relation)) for i in part]
                    totals = rest + run.replay(PatternEdits(chosen, queries, keys), changed, read)
                    edited = torch.where(
                        active[:, [r.relation for r in chosen]], _margin(run.trees, totals), margins
                    )
                    after[part[:, None], rows] = finite(model, edited).T.cpu()
    return before, after


def weights(
    model: Translator, items: pd.DataFrame, relations: Sequence[Relation], how: str, batch_size: int | None
) -> list[np.ndarray]:
    """For each relation, its attention on the reference in each head: [layers, heads, items]."""
    found = [np.empty((*model.attention[r.kind], len(aligned_rows(model, items)))) for r in relations]
    with translating(model):
        for rows, run, masks in passes(model, items, relations, batch_size, reference_only=True):
            for step in run.steps():
                finite(model, step.x)
                for relation, (queries, keys), values in zip(relations, masks, found, strict=True):
                    if relation.kind == step.sublayer.kind:
                        values[step.sublayer.layer][:, rows] = weight(step.scores, queries, keys, how).T
    return found


def passes(
    model: Translator,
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
    parted = [
        1 + sum(max(0, len(ids) - n - 1) for ids in texts) for texts, n in zip(targets, shared, strict=True)
    ]
    lengths = [len(source) + a + b for source, a, b in zip(sources, shared, parted, strict=True)]
    encoder = any(relation.kind == "e" for relation in relations)
    costs = [n + n_runs * (n if encoder else own) for n, own in zip(lengths, parted, strict=True)]
    for rows in progress(list(group(lengths, costs, 2 * kernels.pass_tokens(model), most_rows))):
        trees = Trees.grow(
            model.start_id,
            [sources[i] for i in rows],
            [targets[i] for i in rows],
            [unscored[i] for i in rows],
            [[places[i] for i in rows] for places in marks],
        )
        run = Pass(model, trees)
        marked, masks = iter(run.trees.marks.unbind(1)), []
        for places, in_source in ends:
            masks.append(torch.zeros_like(run.trees.real) if in_source else next(marked))
            for at, row in enumerate(rows if in_source else ()):
                masks[-1][at, list(places[row][0])] = True
        yield rows, run, list(zip(masks[::2], masks[1::2], strict=True))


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


def _contrastive(model: Translator, items: pd.DataFrame) -> pd.DataFrame:
    if len(alone := aligned_rows(model, items).index[items.target_ids.map(len) < 2]):
        raise InputError(f"Rows {listing(alone)} have no contrastive translation: give each a wrong one.")
    return items
