"""Attention in a decoder-only model: read it, and replay a run with it edited."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.batching import Batch, Tokens, read_columns
from circutils.engine.forward import Frame, attend, embed, feed_forward, project
from circutils.engine.metrics import Metric, Readout
from circutils.engine.positions import select
from circutils.engine.replay import Recording, finite, reading, record_run
from circutils.engine.sweeps import batches, copies_per_pass, evaluate, progress, read
from circutils.engine.tokens import Example, tokenize
from circutils.methods.attention.patterns import PatternEdits, Run, by_start, weight
from circutils.methods.attention.relations import Relation
from circutils.models.model import Model


def weights(
    model: Model, prompts: pd.DataFrame, relations: Sequence[Relation], how: str, batch_size: int | None
) -> list[np.ndarray]:
    """For each relation, its attention in each head: [layers, heads, prompts]."""
    found = np.empty((len(relations), model.n_layers, model.n_heads, len(prompts)))

    def note(layer: int, rows: list[int], queries: Tensor, keys: Tensor, scores: Tensor) -> Tensor:
        for at, values in enumerate(found):
            values[layer][:, rows] = weight(scores, queries[:, at], keys[:, at], how).T
        return scores

    with reading(model):
        for rows, _, tokens, queries, keys in _batches(
            model, tokenize(model, prompts), relations, batch_size
        ):
            frame, x = Frame(model, tokens[:0], tokens), embed(model, tokens)
            for layer, block in enumerate(model.blocks()):
                x = finite(model, x.to(block.device))
                z = attend(block, project(block, x), frame, None, partial(note, layer, rows, queries, keys))[
                    0
                ]
                x = torch.add(*feed_forward(block, x, z))
    return list(found)


def sweep(
    model: Model,
    pairs: pd.DataFrame,
    metric: Metric,
    relations: Sequence[Relation],
    runs: Sequence[Run],
    batch_size: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The metric on the clean prompts as they are, [pairs], and in each run, [runs, pairs]."""
    examples = tokenize(model, pairs, metric.score)
    before, after = np.empty(len(pairs)), np.empty((len(runs), len(pairs)))
    with reading(model):
        for rows, batch, tokens, queries, keys in _batches(model, examples, relations, batch_size):
            width, table = batch.columns_from_first(queries.any(1)), pairs.iloc[rows]
            run = record_run(model, tokens, width)
            clean = read(model, batch, table, run) if metric.needs_clean else None
            before[rows] = evaluate(metric, read(model, batch, table, run, clean))[:, 0]
            step = copies_per_pass(model, len(rows), width)
            parts = [
                copies[i : i + step]
                for copies in by_start(runs).values()
                for i in range(0, len(copies), step)
            ]
            for part in progress(parts, "pass"):
                own = keys[..., -width:].repeat(1, 1, len(part))
                edits = PatternEdits(
                    [runs[i] for i in part], queries[..., -width:], torch.cat([keys[..., :-width], own], 2)
                )
                readout = Readout(
                    model, batch, table, _replay(model, run, edits)[:, :, -batch.reads :], clean
                )
                after[np.ix_(part, rows)] = evaluate(metric, readout).T
    return before, after


def _batches(
    model: Model, examples: list[Example], relations: Sequence[Relation], batch_size: int | None
) -> Iterator[tuple[list[int], Batch, Tokens, Tensor, Tensor]]:
    """Batches with their masks of queries and of keys, each [rows, relations, columns]."""
    ends = [[select(model, examples, getattr(r, end)) for r in relations] for end in ("queries", "keys")]
    for rows in progress(batches(model, [len(e.clean) + read_columns(e) for e in examples], batch_size)):
        batch = Batch([examples[i] for i in rows])
        tokens = batch.tokens([e.clean for e in batch.examples])
        queries, keys = (
            torch.stack([batch.mask(tokens, [s[i] for i in rows]) for s in end], 1) for end in ends
        )
        yield rows, batch, tokens, queries, keys


def _replay(model: Model, run: Recording, edits: PatternEdits) -> Tensor:
    """The last residual stream of the edited columns, [rows, copies, columns, width]."""
    start, copies, width = edits.runs[0].start[1], len(edits.runs), edits.queries.shape[2]
    shared = run.tokens.width - width
    frame, x = (
        Frame(model, run.tokens[:shared], run.tokens[shared:], copies),
        run.residuals[start].repeat(1, copies, 1),
    )

    def edit(layer: int, scores: Tensor) -> Tensor:
        return edits.apply(scores.unflatten(2, (copies, width)), layer).flatten(2, 3)

    for layer, block in list(enumerate(model.blocks()))[start:]:
        x = x.to(block.device)
        change = partial(edit, layer) if layer in edits.slots else None
        z = attend(block, project(block, x), frame, run.past(layer, shared), change)[0]
        x = torch.add(*feed_forward(block, x, z))
    return x.unflatten(1, (copies, width))
