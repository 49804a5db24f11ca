"""Read a model without editing it: metrics, activations and their means."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.batching import Batch, read_columns
from circutils.engine.edits import Activations
from circutils.engine.metrics import MetricLike, Readout, as_metric
from circutils.engine.positions import Positions, Selection, select
from circutils.engine.replay import finite, reading, record_run
from circutils.engine.sweeps import batches, evaluate, progress, read
from circutils.engine.tokens import Example, Ids, tokenize
from circutils.errors import InputError, choose
from circutils.io.pairs import Prompts, read_pairs, read_prompts
from circutils.models.components import Components, component_sets
from circutils.models.model import Model


def measure(
    model: Model,
    pairs: Prompts,
    metric: MetricLike = "logit_diff",
    *,
    side: str = "clean",
    batch_size: int | None = None,
) -> pd.Series:
    """The metric on each row's `"clean"` or `"corrupt"` prompt. One forward pass."""
    name = as_metric(metric).name
    return measure_all(model, pairs, {name: metric}, side=side, batch_size=batch_size)[name]


def measure_all(
    model: Model,
    pairs: Prompts,
    metrics: Mapping[str, MetricLike],
    *,
    side: str = "clean",
    batch_size: int | None = None,
) -> pd.DataFrame:
    """A column for each named metric. Metrics that score the same answers share a forward pass."""
    choose("side", side, ("clean", "corrupt"))
    table = read_prompts(pairs) if side == "clean" else read_pairs(pairs)
    resolved = {name: as_metric(metric) for name, metric in metrics.items()}
    values = {name: np.empty(len(table)) for name in resolved}
    for score in {metric.score for metric in resolved.values()}:
        examples = tokenize(model, table, score)
        wanted = {name: metric for name, metric in resolved.items() if metric.score == score}
        beside_clean = side == "corrupt" and any(metric.needs_clean for metric in wanted.values())
        with reading(model):
            for rows, readout in readouts(model, table, examples, batch_size, side, beside_clean):
                for name, metric in wanted.items():
                    values[name][rows] = evaluate(metric, readout)[:, 0]
    return pd.DataFrame(values, index=table.index)


def readouts(
    model: Model,
    table: pd.DataFrame,
    examples: list[Example],
    batch_size: int | None,
    side: str = "clean",
    beside_clean: bool = False,
) -> Iterator[tuple[list[int], Readout]]:
    """Each batch's row numbers, and the readout of its prompts on one side. Use it inside `reading`."""
    for rows in progress(
        batches(model, [len(getattr(e, side)) + read_columns(e) for e in examples], batch_size)
    ):
        batch, clean = Batch([examples[i] for i in rows]), None
        run = record_run(model, batch.tokens([getattr(e, side) for e in batch.examples]), batch.reads)
        if beside_clean:
            tokens = batch.tokens([e.clean for e in batch.examples])
            clean = read(model, batch, table.iloc[rows], record_run(model, tokens, batch.reads, like=run))
        yield rows, read(model, batch, table.iloc[rows], run, clean)


def record(
    model: Model,
    prompts: Prompts,
    components: Components = "all",
    positions: Positions = "last",
    *,
    batch_size: int | None = None,
) -> dict[str, list[Tensor]]:
    """For each component, one CPU tensor [selected tokens, width] for each prompt. One forward pass.

    A head's activation is its output z before the output matrix; an MLP's is what it adds to the
    residual stream. Tokens are in the order of the text.
    """
    examples = tokenize(model, read_prompts(prompts))
    found = {name: [torch.empty(0)] * len(examples) for name in _names(model, components)}
    with reading(model):
        for rows, mask, activations in _runs(
            model, [e.clean for e in examples], select(model, examples, positions), batch_size
        ):
            for name, tensors in found.items():
                parts = finite(model, activations.of(name)[mask]).cpu().split(mask.sum(1).tolist())
                for row, part in zip(rows, parts, strict=True):
                    tensors[row] = part
    return found


def mean_activations(
    model: Model,
    prompts: Prompts,
    components: Components = "all",
    positions: Positions = "last",
    *,
    batch_size: int | None = None,
) -> dict[str, Tensor]:
    """Each component's float32 mean over the selected tokens of all prompts. Memory follows the batch."""
    examples = tokenize(model, read_prompts(prompts))
    names, selections = _names(model, components), select(model, examples, positions)
    means = mean_over(model, [e.clean for e in examples], selections, batch_size)
    return {name: means.of(name)[0, 0] for name in names}


def mean_over(
    model: Model, prompts: list[Ids], selections: list[Selection], batch_size: int | None
) -> Activations:
    totals, count = Activations.from_vectors(model, {}), 0
    with reading(model):
        for _, mask, activations in _runs(model, prompts, selections, batch_size):
            count += int(mask.sum())
            for total, found in zip(
                totals.heads + totals.mlps, activations.heads + activations.mlps, strict=True
            ):
                total += finite(model, found[mask].float().sum(0)).cpu()
    if not count:
        raise InputError("The positions select no token: there is nothing to average.")
    return Activations(*([total / count for total in kind] for kind in totals))


def _runs(
    model: Model, prompts: list[Ids], selections: list[Selection], batch_size: int | None
) -> Iterator[tuple[list[int], Tensor, Activations]]:
    for rows in progress(batches(model, [len(prompt) for prompt in prompts], batch_size)):
        batch = Batch([Example(i, "", prompts[i], ()) for i in rows])
        tokens = batch.tokens([prompts[i] for i in rows])
        mask = batch.mask(tokens, [selections[i] for i in rows])
        keep = batch.columns_from_first(mask)
        yield rows, mask[:, -keep:], record_run(model, tokens, keep).activations


def _names(model: Model, components: Components) -> list[str]:
    return list(dict.fromkeys(name for names in component_sets(model, components).values() for name in names))
