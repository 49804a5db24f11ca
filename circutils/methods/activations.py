"""Read a model without editing it: metrics, activations and their means."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.batching import PROMPT, Batch, Tokens, batches, columns
from circutils.engine.checking import finite, reading
from circutils.engine.edits import Masks, no_fixed_pattern
from circutils.engine.metrics import MetricLike, Readout, as_metric, evaluate
from circutils.engine.positions import Place, Positions, locate
from circutils.engine.recording import Recording, Wanted, record_run
from circutils.engine.sweeps import masks_of
from circutils.engine.tokens import Example, tokenize
from circutils.errors import InputError, choose
from circutils.io.pairs import Prompts, read_pairs, read_prompts
from circutils.models.components import Components, every_site, name_of, site_sets
from circutils.models.edited import is_edited
from circutils.models.model import Model
from circutils.progress import progress
from circutils.sites import Point, Site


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
    metrics: Mapping[str, MetricLike] | Sequence[MetricLike],
    *,
    side: str = "clean",
    batch_size: int | None = None,
) -> pd.DataFrame:
    """A column for each metric of a list, or of a dict that names them. Those that score the same answers share a pass."""
    choose("side", side, ("clean", "corrupt"))
    table = read_prompts(pairs) if side == "clean" else read_pairs(pairs)
    resolved = {name: as_metric(metric) for name, metric in _named(metrics).items()}
    values = {name: np.empty(len(table)) for name in resolved}
    for score in {metric.score for metric in resolved.values()}:
        examples = tokenize(model, table, score)
        wanted = {name: metric for name, metric in resolved.items() if metric.score == score}
        needs_clean = any(metric.needs_clean for metric in wanted.values())
        if needs_clean and side == "clean" and is_edited(model):
            raise InputError(
                "Here KL would compare the edited model with itself. For its KL from the unedited one, leave the "
                "`with` block and call side_effects(model, steered(...), texts), or pass it an update."
            )
        with reading(model, examples):
            for rows, readout in readouts(model, table, examples, batch_size, side, needs_clean):
                for name, metric in wanted.items():
                    values[name][rows] = evaluate(metric, readout)[:, 0]
    return pd.DataFrame(values, index=table.index)


def _named(metrics: Mapping[str, MetricLike] | Sequence[MetricLike]) -> Mapping[str, MetricLike]:
    if isinstance(metrics, Mapping):
        return metrics
    listed = [metrics] if isinstance(metrics, str) else metrics
    named = {metric if isinstance(metric, str) else as_metric(metric).name: metric for metric in listed}
    if len(named) < len(listed):
        raise InputError("Two of the metrics have the same name: name them in a dict.")
    return named


def readouts(
    model: Model,
    table: pd.DataFrame,
    examples: list[Example],
    batch_size: int | None,
    side: str = "clean",
    needs_clean: bool = False,
) -> Iterator[tuple[list[int], Readout]]:
    """Each batch's row numbers, and the readout of its prompts on one side. Use it inside `reading`."""
    for rows in progress(batches(model, list(map(columns, examples)), batch_size)):
        batch = Batch([examples[i] for i in rows])
        wanted = Wanted(batch.reads)
        run = record_run(model, batch.tokens([getattr(e, side) for e in batch.examples]), wanted)
        readout = Readout.of(model, batch, table.iloc[rows], run.last)
        if needs_clean and side != "clean":
            clean = record_run(model, batch.tokens([e.clean for e in batch.examples]), wanted, like=run)
            readout.clean = readout.with_residual(clean.last)
        yield rows, readout


def record(
    model: Model,
    prompts: Prompts,
    components: Components = "all",
    positions: Positions = "last",
    *,
    batch_size: int | None = None,
) -> dict[str, list[Tensor]]:
    """For each component, one float32 CPU tensor [selected tokens, width] for each prompt. One forward pass.

    A head's activation is its output z before the output matrix; an MLP's is what it adds to the residual stream. A
    neuron has width 1, and a pattern a weight for each of the prompt's tokens. Tokens are in the order of the text.
    """
    sites, examples = every_site(site_sets(model, components)), tokenize(model, read_prompts(prompts))
    place, by_point = locate(model, examples, positions, sites), defaultdict(list)
    for site in sites:
        by_point[site.point].append(site)
    found = {site: [torch.empty(0)] * len(examples) for site in sites}
    with reading(model, examples):
        for rows, tokens, masks, run in _recordings(model, examples, place, by_point, batch_size):
            for point, own in by_point.items():
                chosen = finite(model, _chosen(run, masks, point)[:, [site.unit for site in own]]).cpu()
                parts = chosen.split(masks.of(point).sum(1).tolist())
                keys = tokens.source if tokens.source and point[0] in "ec" else tokens
                for row, part, real in zip(rows, parts, keys.branches == PROMPT, strict=True):
                    units = (part[..., real] if point[2] == "pattern" else part).unbind(1)
                    for site, activation in zip(own, units, strict=True):
                        found[site][row] = activation
    return {name_of(model, site): found[site] for site in sites}


def mean_activations(
    model: Model,
    prompts: Prompts,
    components: Components = "all",
    positions: Positions = "last",
    *,
    batch_size: int | None = None,
) -> dict[str, Tensor]:
    """Each component's float32 mean over the selected tokens of all prompts. Memory follows the batch."""
    sites, examples = every_site(site_sets(model, components)), tokenize(model, read_prompts(prompts))
    means = mean_over(model, examples, locate(model, examples, positions, sites), sites, batch_size)
    return {name_of(model, site): means[site.point][0, 0, 0, site.unit] for site in sites}


def mean_over(
    model: Model, examples: list[Example], place: Place, sites: Collection[Site], batch_size: int | None
) -> dict[Point, Tensor]:
    """The mean at each site's point, as a constant for an edit: [1, 1, 1, units, width]."""
    if any(site.kind == "pattern" for site in sites):
        raise no_fixed_pattern()
    points = {site.point for site in sites}
    totals, counts = dict.fromkeys(points, torch.zeros(())), dict.fromkeys(points, 0)
    with reading(model, examples):
        for _, _, masks, run in _recordings(model, examples, place, points, batch_size):
            for point in points:
                chosen = _chosen(run, masks, point)
                totals[point] = totals[point] + finite(model, chosen.sum(0)).cpu()
                counts[point] += len(chosen)
    if not all(counts.values()):
        raise InputError("The positions select no token: there is nothing to average.")
    return {point: (totals[point] / counts[point])[None, None, None] for point in points}


def _recordings(
    model: Model, examples: list[Example], place: Place, points: Collection[Point], batch_size: int | None
) -> Iterator[tuple[list[int], Tokens, Masks, Recording]]:
    """Of the clean prompts, without their answers."""
    bare = [replace(e, corrupt=(), answers=(), distractors=()) for e in examples]
    for rows in progress(batches(model, list(map(columns, bare)), batch_size)):
        batch = Batch([bare[i] for i in rows])
        tokens = batch.tokens([e.clean for e in batch.examples])
        masks = masks_of(place, rows, tokens, batch.reads)
        yield (
            rows,
            tokens,
            masks,
            record_run(model, tokens, Wanted(batch.columns_from_first(masks.target), points)),
        )


def _chosen(run: Recording, masks: Masks, point: Point) -> Tensor:
    """[selected tokens of all rows, units, width]."""
    value = run.values[point][:, 0]
    return value[masks.of(point)[:, -value.shape[1] :]]
