"""Tune a translation model: some heads' attention towards a relation, or all of it on sentences in context."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circutils.errors import InputError
from circutils.methods.attention.methods import head_sets
from circutils.methods.attention.patterns import force
from circutils.methods.attention.relations import Relation, as_relation
from circutils.methods.translation.alignment import aligned_rows
from circutils.methods.translation.passes import translating
from circutils.methods.translation.scoring import passes
from circutils.methods.translation.trees import pad
from circutils.methods.tuning.optimising import Schedule, optimise
from circutils.methods.tuning.trainees import Trainee
from circutils.methods.tuning.updates import Update, probe, updates_in
from circutils.models.kernels import reroute
from circutils.models.model import Translator
from circutils.models.precision import autocast
from circutils.models.translators import Sublayer
from circutils.sites import parse


class _Rows(NamedTuple):
    """One head's query rows in one item."""

    asks: Tensor  # [queries, width]
    holds: Tensor  # [keys, width]
    bias: Tensor  # [queries, keys]
    scores: Tensor
    keys: Tensor


def tune_attention(
    model: Translator,
    items: pd.DataFrame,
    heads: Mapping[str, Relation | str],
    *,
    mass: float = 0.99,
    epochs: int = 10,
    learning_rate: float = 1e-3,
    batch_size: int = 12,
    weight_decay: float = 0.01,
    seed: int = 0,
) -> Update:
    """Train each head's slices of the query and key projections to give its relation this `mass` unaided.

    The loss is the mean squared distance of the head's scores, over the visible keys of the relation's query rows,
    from those that `set_attention` gives the untuned model (Mąka et al., arXiv 2412.11187). Earlier heads train first,
    and later ones on what those then give them. Items without a head's relation are left out of its loss.

    A head's inputs do not depend on what trains, so the cost is one forward pass for each sublayer with a head.
    """
    if not isinstance(heads, Mapping) or not heads or not 0 < mass < 1:
        raise InputError(
            "Give a relation for each head, as in {'d4.h7': 'T_P->T_C+1'}, and a mass between 0 and 1."
        )
    aligned_rows(model, items)
    relations = {head: as_relation(relation) for head, relation in heads.items()}
    for head, relation in relations.items():
        head_sets(model, [head], relation.kind)
        if not relation.covers(items).any():
            raise InputError(f"No item has the relation for {head}: give items whose words can be located.")
    schedule, trainee = (
        Schedule(epochs, learning_rate, batch_size, weight_decay, seed),
        Trainee(model, model.dtype),
    )
    trainee.free_heads(relations, "qk")
    tuned = cast(Translator, trainee.model)
    sublayers = {(s.kind, s.layer): s for s in tuned.sublayers()}
    order = sorted(relations, key=lambda head: list(sublayers).index(_place(head)))
    frozen, losses = _rows(model, items, relations), list[float]()
    for place, found in groupby(order, _place):
        together = {head: relations[head] for head in found}
        inputs = _rows(tuned, items, together) if losses else frozen

        rows = np.array(sorted({row for head in together for row in frozen[head]}))
        seen = {head: (inputs[head], frozen[head]) for head in together}
        losses += optimise(
            trainee, len(rows), partial(_losses, model, sublayers[place], seen, mass, rows), schedule
        )
    return Update(
        trainee.deltas(),
        probe(model),
        model.name,
        f"attention of {len(heads)} heads",
        losses,
        after=updates_in(model),
    )


def _place(head: str) -> tuple[str, int]:
    return head[0], parse(head).layer


def _rows(
    model: Translator, items: pd.DataFrame, relations: Mapping[str, Relation]
) -> dict[str, dict[int, _Rows]]:
    found: dict[str, dict[int, _Rows]] = {head: {} for head in relations}
    with translating(model):
        for rows, run, masks in passes(model, items, list(relations.values()), None, reference_only=True):
            waiting = dict(zip(relations, masks, strict=True))
            for step in run.steps():
                kind = step.sublayer.kind
                for head in [head for head in waiting if _place(head) == (kind, step.sublayer.layer)]:
                    (queries, keys), at = waiting.pop(head), parse(head).head
                    scores, bias = step.scores[:, at], run.bias[kind].expand_as(step.scores)[:, at]
                    for i in (queries.any(1) & keys.any(1)).nonzero()[:, 0].tolist():
                        seen = (scores[i, queries[i]] > -torch.inf).any(0)
                        cut = (table[i, queries[i]][:, seen] for table in (bias, scores))
                        found[head][rows[i]] = _Rows(
                            step.asks[i, queries[i]], step.holds[i, seen], *cut, keys[i, seen]
                        )  # type: ignore[call-arg]
                if not waiting:
                    break
    return found


def _losses(
    model: Translator,
    sublayer: Sublayer,
    seen: Mapping[str, Any],
    mass: float,
    rows: np.ndarray,
    chosen: np.ndarray,
) -> Iterator[Tensor]:
    for head, (inputs, frozen) in seen.items():
        if usable := [row for row in rows[chosen] if row in frozen]:
            with autocast(model, model.dtype):
                loss = _distance(
                    sublayer, head, [inputs[i] for i in usable], [frozen[i] for i in usable], mass
                )
            yield loss


def _distance(sublayer: Sublayer, head: str, inputs: list[_Rows], frozen: list[_Rows], mass: float) -> Tensor:
    def own(projection: torch.nn.Module, parts: list[Tensor]) -> Tensor:
        projected = projection(torch.cat(parts)).unflatten(1, (sublayer.n_heads, -1))[:, parse(head).head]
        return pad_sequence(list(projected.float().split([len(part) for part in parts])), batch_first=True)

    products = own(sublayer.q, [r.asks for r in inputs]) @ own(sublayer.k, [r.holds for r in inputs]).mT
    wanted = torch.full(products.shape, torch.nan, device=products.device)
    for target, rows in zip(wanted, frozen, strict=True):
        # A masked key gives −∞ + ∞, and so stays NaN like the padding.
        target[: len(rows.asks), : len(rows.holds)] = (
            force(rows.scores, rows.keys, torch.tensor(mass)) - rows.bias
        )
    visible = ~wanted.isnan()
    return (products.float()[visible] * sublayer.scaling - wanted[visible]).square().mean()


def tune_translation(
    model: Translator,
    items: pd.DataFrame,
    *,
    epochs: int = 1,
    learning_rate: float = 1e-5,
    batch_size: int = 8,
    weight_decay: float = 0.01,
    seed: int = 0,
) -> Update:
    """Fine-tune every weight on aligned sentences' references, context included. A step costs three forward passes."""
    sources, targets = (
        aligned_rows(model, items).source_ids.tolist(),
        [texts[0] for texts in items.target_ids],
    )
    if not items.reference.all():
        raise InputError("Some sentences have no reference: give each the translation to learn.")
    schedule, trainee = (
        Schedule(epochs, learning_rate, batch_size, weight_decay, seed),
        Trainee(model, model.dtype),
    )
    trainee.free([reroute(trainee.model.module)])

    def loss(rows: np.ndarray) -> Iterator[Tensor]:
        total = sum(len(targets[i]) for i in rows)
        for part in np.array_split(sorted(rows, key=lambda i: len(targets[i])), -(-len(rows) // 8)):
            (source, real), (labels, scored) = (
                pad([sources[i] for i in part]),
                pad([targets[i] for i in part], -100),
            )
            inputs = {"input_ids": source, "attention_mask": real.long(), "labels": labels}
            with autocast(model, model.dtype):
                mean = trainee.model.module(
                    **{k: v.to(model.module.device) for k, v in inputs.items()}, use_cache=False
                ).loss
            yield mean * int(scored.sum()) / total

    losses = optimise(trainee, len(items), loss, schedule)
    return Update(trainee.deltas(), probe(model), model.name, "full", losses, after=updates_in(model))
