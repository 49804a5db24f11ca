"""Scores of every head from one pass: by gradients, and by what each head writes straight to the logits."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from circutils.engine.batching import Batch
from circutils.engine.metrics import MetricLike
from circutils.engine.positions import Positions, select
from circutils.engine.replay import finite, reading, record_run
from circutils.engine.sweeps import batches, progress
from circutils.engine.tokens import tokenize
from circutils.errors import InputError, listing
from circutils.io.pairs import Prompts, read_prompts
from circutils.io.tables import Table
from circutils.methods.edges.paired import Task
from circutils.methods.edges.wiring import Wiring, inverse_scale
from circutils.models.components import list_components
from circutils.models.model import Model
from circutils.results.scores import Scores


def head_saliency(
    model: Model,
    pairs: Table,
    positions: Positions = "all",
    *,
    metric: MetricLike = "logit_diff",
    detach: bool = False,
    unequal: str = "refuse",
    batch_size: int | None = None,
) -> dict[str, Scores]:
    """Logit-derivative saliency (Pandere et al. 2026), from the gradient g at each head's output z on the clean run.

    `"eap"` is g · (z − z′) summed over `positions`, with z′ from the corrupt run: an estimate of noising that head.
    `"gradact"` is g · z and `"gradnorm"` is ‖g‖, both at the prompt's last token. With `detach`, no gradient passes
    through later attention, as in the authors' code. Cost: two forward passes and one backward.
    """
    task = Task(model, pairs, metric, unequal)
    if task.metric.needs_clean:
        raise InputError(
            "KL has no gradient on the clean run, so every head would score 0: use another metric."
        )
    selections = select(model, task.examples, positions)
    found = np.empty((3, len(task.table), model.n_layers, model.n_heads))
    with reading(model):
        for paired in task.batches(batch_size, task.backward_tokens, trace=True, detach=detach):
            batch, tokens = paired.readout.batch, paired.frame.prefix + paired.frame.tokens
            chosen = batch.mask(tokens, [selections[i] for i in paired.rows])[:, paired.frame.prefix.width :]
            for layer, gradient in enumerate(task.gradients(paired, paired.clean.last, paired.clean.heads)):
                g, z, other = (
                    part.float().cpu()
                    for part in (gradient, paired.clean.heads[layer], paired.absent.heads[layer])
                )
                scores = [
                    ((g * (z - other)).sum(-1) * chosen[..., None]).sum(1),
                    (g * z)[:, -batch.reads].sum(-1),
                    g[:, -batch.reads].norm(dim=-1),
                ]
                found[:, :, layer][:, paired.rows] = finite(model, torch.stack(scores)).numpy()
    return {
        name: _scores(model, values, task.table, f"Saliency ({name})", task.metric.name, tuple(task.dropped))
        for name, values in zip(("eap", "gradact", "gradnorm"), found, strict=True)
    }


def direct_logits(model: Model, prompts: Prompts, *, batch_size: int | None = None) -> dict[str, Scores]:
    """What each head adds at the last token to the logit of the `"answer"`, the `"distractor"` and the `"average"` token.

    The final norm divides by what it does on that prompt, and any soft cap is left out. Subtract the average
    for centred logits. Answers and distractors must be single tokens. Cost: one forward pass.
    """
    table = read_prompts(prompts)
    examples = tokenize(model, table, ("answer", "distractor"))
    if long := [e.row for e in examples if sum(map(len, e.answers + e.distractors)) > 2]:
        raise InputError(
            f"Rows {listing(long)} need one answer and one distractor of one token each: drop them."
        )
    found = np.empty((3, len(table), model.n_layers, model.n_heads))
    with reading(model):
        wirings = [Wiring(model, block) for block in model.blocks()]
        unembedding = wirings[-1].matrix(model.module.get_output_embeddings(), model.width)[0].T
        average = unembedding.mean(0)
        for rows in progress(batches(model, [len(e.clean) for e in examples], batch_size)):
            batch = Batch([examples[i] for i in rows])
            run = record_run(model, batch.tokens([e.clean for e in batch.examples]), 1)
            vectors = [*unembedding[batch.targets[:, :, 0].T], average.expand(len(rows), -1)]
            directions = _directions(wirings[-1], run.residuals[-1][:, 0], torch.stack(vectors))
            for layer, (wiring, z) in enumerate(zip(wirings, run.activations.heads, strict=True)):
                written = wiring.outputs(wiring.features(z)).to(directions)
                pulls = torch.einsum("hrw,trw->trh", written, directions)
                found[:, :, layer][:, rows] = finite(model, pulls).cpu().numpy()
    return {
        name: _scores(model, values, table, "Direct effect", f"logit of the {name}")
        for name, values in zip(("answer", "distractor", "average"), found, strict=True)
    }


def _directions(wiring: Wiring, x: Tensor, vectors: Tensor) -> Tensor:
    """The unembedding's `vectors`, [3, rows, width], as they act on what is written to the last residual stream `x`."""
    norm = wiring.model.part("final_norm")
    directions, x = vectors.to(x.device).float() * wiring.gain(norm), x.float()
    if isinstance(norm, nn.LayerNorm):
        directions, x = (part - part.mean(-1, keepdim=True) for part in (directions, x))
    return directions * inverse_scale(norm, x)


def _scores(
    model: Model, values: np.ndarray, table: pd.DataFrame, method: str, metric: str, dropped: tuple = ()
) -> Scores:
    heads = pd.Index(list_components(model, "heads"), name="component")
    return Scores(
        pd.DataFrame(values.reshape(len(table), -1).T, heads, table.index),
        method,
        metric,
        model.name,
        dropped,
    )
