"""Read the inside of a model through its unembedding: the stream at each layer, and what each part writes to it."""

from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.batching import Batch, batches, columns
from circutils.engine.checking import finite, reading
from circutils.engine.metrics import MetricLike, Readout, evaluate
from circutils.engine.recording import Recording, Wanted, record_run
from circutils.engine.tokens import Example, tokenize
from circutils.errors import InputError, listing
from circutils.io.pairs import Prompts, read_prompts
from circutils.methods.experiments import Experiment
from circutils.models.components import Components, Sets, every_site, list_sites, site_sets
from circutils.models.kernels import matmul
from circutils.models.model import Model, expect_decoder
from circutils.models.wiring import Wiring, Writer, centred, gain, inverse_scale, matrix_of
from circutils.progress import progress
from circutils.results.scores import Scores
from circutils.sites import Point, Site

_MOST_LOGITS = 1 << 24


def logit_lens(
    model: Model, pairs: Prompts, metric: MetricLike = "logit_diff", *, batch_size: int | None = None
) -> Scores:
    """The metric on each clean prompt if the model stopped at `r0`, `r1` and so on. The last is the model's own.

    Each stream goes through the final norm and the unembedding. Cost: one forward pass.
    """
    experiment = Experiment.of(model, read_prompts(pairs), metric)
    sites = [site for site in list_sites(model, "resid") if site.stack == model.decoder]
    found = np.empty((len(sites), len(experiment.table)))
    with reading(model, experiment.examples):
        for rows, batch, run in _runs(model, experiment.examples, [site.point for site in sites], batch_size):
            readout = Readout.of(model, batch, experiment.table.iloc[rows], run.last)
            readout.clean = readout.with_residual(run.last)
            streams = torch.cat([run.values[site.point][..., 0, :].to(run.last) for site in sites], 1)
            found[:, rows] = evaluate(experiment.metric, readout.with_residual(streams)).T
    labels = pd.Index([site.name() for site in sites], name="component")
    return Scores(
        pd.DataFrame(found, labels, experiment.table.index), "Logit lens", experiment.metric.name, model.name
    )


def direct_logits(
    model: Model, prompts: Prompts, components: Components = "heads", *, batch_size: int | None = None
) -> dict[str, Scores]:
    """What each part adds at the last token to the logit of the `"answer"`, the `"distractor"` and the `"average"` token.

    Parts are heads, MLPs, neurons, and the embedding `r0`. `"all"` is that with every head and MLP, and adds up to the
    logit less the biases. The final norm divides by what it does on that prompt, and any soft cap is left out. Subtract
    the average for centred logits. Answers and distractors must be single tokens. Cost: one forward pass.
    """
    table, parts = read_prompts(prompts), Writers(model, components)
    examples = tokenize(model, table, ("answer", "distractor"))
    if long := [e.row for e in examples if sum(map(len, e.answers + e.distractors)) > 2]:
        raise InputError(
            f"Rows {listing(long)} need one answer and one distractor of one token each: drop them."
        )
    found = {point: [np.empty(0)] * len(table) for point in parts.points}
    with reading(model, examples):
        unembedding = matrix_of(model.module.get_output_embeddings())[0].T
        average = sum(part.float().sum(0) for part in unembedding.split(4096)) / torch.tensor(
            len(unembedding)
        )
        for rows, batch, run in _runs(model, examples, parts.points, batch_size):
            vectors = torch.stack(
                [*unembedding[batch.targets[:, :, 0].T].float(), average.expand(len(rows), -1)], 1
            )
            directions = parts.through_norm(vectors.to(run.last.device))  # [rows, 3, width]
            for point in parts.points:
                features, writer = parts.features(run, point), parts.writer(point)
                pulls = directions.to(features.device)
                if writer is not None:
                    pulls = matmul(pulls, writer.weights[0].flatten(0, 1))
                logits = (pulls.unflatten(-1, features.shape[1:]) * features[:, None]).sum(
                    -1
                )  # [rows, 3, units]
                for row, own in zip(rows, finite(model, logits).cpu().numpy(), strict=True):
                    found[point][row] = own
    stacked = {point: np.stack(values, -1) for point, values in found.items()}
    totals = np.array(
        [
            sum((stacked[s.point][:, s.unit] for s in sites), np.zeros((3, len(table))))
            for sites in parts.sets.values()
        ]
    )
    labels = pd.Index(list(parts.sets), name="component", tupleize_cols=False)
    return {
        name: Scores(
            pd.DataFrame(totals[:, at], labels, table.index),
            "Direct effect",
            f"logit of the {name}",
            model.name,
        )
        for at, name in enumerate(("answer", "distractor", "average"))
    }


def top_tokens(
    model: Model,
    prompts: Prompts,
    components: Components = "heads",
    n: int = 5,
    *,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """The `n` tokens that each part promotes most at the last token, and the `n` that it suppresses most.

    Rows are labelled by component and `rank`, from 1 and from −1. `logit` is the part's direct effect, as in
    `direct_logits`, less that on the average token, and averaged over the prompts. Cost: one forward pass.
    """
    parts, examples = Writers(model, components), tokenize(model, read_prompts(prompts))
    if not 1 <= n <= model.config.vocab_size:
        raise InputError(f"Cannot list {n} tokens: ask for 1 or more, and no more than the vocabulary has.")
    means, rows = dict.fromkeys(parts.points, torch.zeros(())), list[tuple[Any, int, str, float]]()
    with reading(model, examples):
        for _, _, run in _runs(model, examples, parts.points, batch_size):
            means = {
                point: mean + parts.features(run, point).sum(0) / len(examples)
                for point, mean in means.items()
            }
        for some in batched(parts.sets.items(), max(1, _MOST_LOGITS // len(model.tokenizer)), strict=False):
            logits = parts.logits(torch.stack([parts.written(means, sites) for _, sites in some]))
            for (label, _), own in zip(some, logits, strict=True):
                ids = torch.cat([own.topk(n).indices, own.topk(n, largest=False).indices]).tolist()
                ranks = [*range(1, n + 1), *range(-1, -n - 1, -1)]
                rows += [
                    (label, rank, model.tokenizer.decode([i]), float(own[i]))
                    for rank, i in zip(ranks, ids, strict=True)
                ]
    return pd.DataFrame(rows, columns=["component", "rank", "token", "logit"]).set_index(
        ["component", "rank"]
    )


class Writers:
    """Parts that write to the residual stream, as the final norm passes them on."""

    def __init__(self, model: Model, components: Components) -> None:
        expect_decoder(model)
        self.model, self.norm = model, model.part("final_norm")
        self.sets: Sets = site_sets(model, components, ("z", "mlp", "neuron", "resid"))
        if isinstance(components, str) and components == "all":
            self.sets = site_sets(model, "r0") | self.sets
        self.points = {site.point for site in every_site(self.sets)}
        self.wirings = [Wiring(model, block) for block in model.blocks()]
        self.gain = gain(model, self.norm) / getattr(model.config, "logits_scaling", 1.0)

    def writer(self, point: Point) -> Writer | None:
        """None for a part that is a vector in the stream already."""
        _, layer, kind = point
        if kind in ("resid", "mlp"):
            return None
        return self.wirings[layer].heads if kind == "z" else self.wirings[layer].neurons

    def features(self, run: Recording, point: Point) -> Tensor:
        """[rows, units, unit width] at the last token, divided by the final norm's scale there."""
        value, writer = run.values[point][:, 0, -1], self.writer(point)
        scale = inverse_scale(self.norm, centred(self.norm, run.last[:, 0, -1:]))
        return (value if writer is None else writer.features(value)) * scale.to(value.device)

    def through_norm(self, vectors: Tensor) -> Tensor:
        """Rows of the unembedding as they act on the stream, but for the norm's scale."""
        return centred(self.norm, vectors * self.gain.to(vectors))

    @cached_property
    def _unembedding(self) -> Tensor:
        return matrix_of(self.model.module.get_output_embeddings())[0].T[: len(self.model.tokenizer)]

    def logits(self, written: Tensor) -> Tensor:
        """What vectors of the stream add to each token's logit beyond the average, but for the norm's scale."""
        written = written.to(self._unembedding.device)
        logits = finite(
            self.model, matmul(centred(self.norm, written) * self.gain.to(written), self._unembedding)
        )
        return logits - logits.mean(-1, keepdim=True)

    def written(self, features: dict[Point, Tensor], sites: list[Site]) -> Tensor:
        total = torch.zeros(self.model.width)
        for site in sites:
            own, writer = features[site.point][site.unit], self.writer(site.point)
            total += (own if writer is None else own @ writer.weights[0][site.unit].float()).cpu()
        return total


def _runs(
    model: Model, examples: list[Example], points: Collection[Point], batch_size: int | None
) -> Iterator[tuple[list[int], Batch, Recording]]:
    for rows in progress(batches(model, list(map(columns, examples)), batch_size)):
        batch = Batch([examples[i] for i in rows])
        yield (
            rows,
            batch,
            record_run(model, batch.tokens([e.clean for e in batch.examples]), Wanted(batch.reads, points)),
        )
