"""Tune a translation model: some heads' attention towards a relation, or all of it on sentences in context."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circutils.engine.changes import Force
from circutils.engine.frames import Frame
from circutils.errors import InputError
from circutils.methods.attention.methods import head_sets
from circutils.methods.attention.relations import Relation, as_relation
from circutils.methods.translation.alignment import aligned_rows
from circutils.methods.translation.passes import translating
from circutils.methods.translation.scoring import passes
from circutils.methods.translation.trees import pad
from circutils.methods.tuning.optimising import Schedule, optimise
from circutils.methods.tuning.trainees import Trainee
from circutils.methods.tuning.updates import Update, probe, updates_in
from circutils.models.blocks import Block
from circutils.models.hooks import call
from circutils.models.kernels import reroute
from circutils.models.model import Model
from circutils.models.precision import autocast
from circutils.sites import parse, standard


class _Rows(NamedTuple):
    """One head's query rows in one item."""

    asks: Tensor  # [queries, width]
    holds: Tensor  # [keys, width]
    bias: Tensor  # [queries, keys]
    scores: Tensor
    keys: Tensor


@torch.inference_mode(False)
def tune_attention(
    model: Model,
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

    A head's inputs do not depend on what trains, so the cost is one forward pass for each block with a head.
    """
    if not isinstance(heads, Mapping) or not heads or not 0 < mass < 1:
        raise InputError(
            "Give a relation for each head, as in {'d4.h7': 'T_P->T_C+1'}, and a mass between 0 and 1."
        )
    aligned_rows(model, items)
    relations = {standard(head): as_relation(relation) for head, relation in heads.items()}
    for head, relation in relations.items():
        head_sets(model, [head], relation.kind)
        if not relation.covers(items).any():
            raise InputError(f"No item has the relation for {head}: give items whose words can be located.")
    schedule, trainee = (
        Schedule(epochs, learning_rate, batch_size, weight_decay, seed),
        Trainee(model, model.dtype),
    )
    trainee.free_units(map(parse, relations), "qk")
    tuned = trainee.model
    blocks = {(block.stack, block.layer): block for block in tuned.every_block()}
    order = sorted(relations, key=lambda head: list(blocks).index(_place(head)))
    frozen, losses = _rows(model, items, relations), list[float]()
    for place, found in groupby(order, _place):
        together = {head: relations[head] for head in found}
        inputs = _rows(tuned, items, together) if losses else frozen

        rows = np.array(sorted({row for head in together for row in frozen[head]}))
        seen = {head: (inputs[head], frozen[head]) for head in together}
        losses += optimise(
            trainee, len(rows), partial(_losses, model, blocks[place], seen, mass, rows), schedule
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
    model: Model, items: pd.DataFrame, relations: Mapping[str, Relation]
) -> dict[str, dict[int, _Rows]]:
    found: dict[str, dict[int, _Rows]] = {head: {} for head in relations}
    blocks = {(block.stack, block.layer): block for block in model.every_block()}
    points = [(*_place(head), kind) for head in relations for kind in ("resid", "scores")]
    layers = max(0 if stack == "e" else layer + 1 for stack, layer, _ in points)
    with translating(model, items):
        for rows, batch, masks in passes(model, items, list(relations.values()), None, reference_only=True):
            run = batch.record(points=points, layers=layers)
            for head, (queries, keys) in zip(relations, masks, strict=True):
                block, at = blocks[_place(head)], parse(head).unit
                x, scores = (run.values[*_place(head), kind][:, 0] for kind in ("resid", "scores"))
                asks = x[:, :, 0] if block.attention_norm is None else call(block.attention_norm, x[:, :, 0])
                holds = run.memory[:, 0] if run.memory is not None and block.stack == "c" else asks
                frame = Frame.of_source(model, batch.trees.source) if block.stack == "e" else batch.frame
                bias, scores = frame.bias(block).expand_as(scores.transpose(1, 2))[:, at], scores[:, :, at]
                for i in (queries.any(1) & keys.any(1)).nonzero()[:, 0].tolist():
                    seen = (scores[i, queries[i]] > -torch.inf).any(0)
                    own_bias, own_scores = (table[i, queries[i]][:, seen] for table in (bias, scores))
                    own_keys = keys[i].to(seen.device)[seen]
                    found[head][rows[i]] = _Rows(
                        asks[i, queries[i]], holds[i, seen], own_bias, own_scores, own_keys
                    )
    return found


def _losses(
    model: Model,
    block: Block,
    seen: Mapping[str, Any],
    mass: float,
    rows: np.ndarray,
    chosen: np.ndarray,
) -> Iterator[Tensor]:
    for head, (inputs, frozen) in seen.items():
        if usable := [row for row in rows[chosen] if row in frozen]:
            with autocast(model, model.dtype):
                loss = _distance(block, head, [inputs[i] for i in usable], [frozen[i] for i in usable], mass)
            yield loss


def _distance(block: Block, head: str, inputs: list[_Rows], frozen: list[_Rows], mass: float) -> Tensor:
    def own(projection: torch.nn.Module, parts: list[Tensor]) -> Tensor:
        projected = projection(torch.cat(parts)).unflatten(1, (block.n_heads, -1))[:, parse(head).unit]
        return pad_sequence(list(projected.float().split([len(part) for part in parts])), batch_first=True)

    products = own(block.qkv[0], [r.asks for r in inputs]) @ own(block.qkv[1], [r.holds for r in inputs]).mT
    wanted = torch.full(products.shape, torch.nan, device=products.device)
    for target, rows in zip(wanted, frozen, strict=True):
        # A masked key gives −∞ + ∞, and so stays NaN like the padding.
        target[: len(rows.asks), : len(rows.holds)] = Force(mass)(rows.scores, rows.keys) - rows.bias
    visible = ~wanted.isnan()
    return (products.float()[visible] * block.scaling - wanted[visible]).square().mean()


@torch.inference_mode(False)
def tune_translation(
    model: Model,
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
