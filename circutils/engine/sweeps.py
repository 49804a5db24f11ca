"""Run many interventions on many prompts: the loop under patching, ablation, scaling and steering."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from circutils.engine.batching import Batch, group, read_columns, row_limit
from circutils.engine.edits import Activations, Edits, first_layers, membership
from circutils.engine.metrics import Metric, Readout
from circutils.engine.positions import Selection
from circutils.engine.replay import Recording, finite, reading, record_run, replay
from circutils.engine.tokens import Example, Ids
from circutils.errors import InputError
from circutils.models import kernels
from circutils.models.model import Model

_MOST_ROWS = 64
_MOST_COLUMNS = 192  # of copies side by side: attention is computed across them, then masked
_MOST_LOGITS = 1 << 24


@dataclass(frozen=True)
class Change:
    """What happens to an edited activation a: it becomes keep · a + gain · value.

    `value` is a constant, or for each example the prompt whose run supplies it. `gains` has one
    number for each set of components.
    """

    value: Activations | Sequence[Ids]
    keep: float = 0.0
    gains: Sequence[float] | None = None


def batches(
    model: Model, lengths: Sequence[int], batch_size: int | None, costs: Sequence[float] | None = None
) -> list[list[int]]:
    """Row numbers in batches that fit the memory budget."""
    return list(
        group(lengths, costs or lengths, kernels.batch_tokens(model), row_limit(batch_size, _MOST_ROWS))
    )


def copies_per_pass(model: Model, rows: int, width: int) -> int:
    return max(1, min(kernels.pass_tokens(model) // (rows * width), _MOST_COLUMNS // width))


def levels(name: str, given: Any) -> list[float]:
    """A number or several, each of which gets a run of its own."""
    if not (found := list(dict.fromkeys([given] if isinstance(given, Real) else given))):
        raise InputError(f"No {name} was given: pass a number or a list of numbers.")
    return cast(list[float], found)


def progress[T](steps: Iterable[T], unit: str = "batch") -> Iterable[T]:
    """`steps`, with a progress bar if they take a while. tqdm's own switch does not reach its notebook bars."""
    return tqdm(steps, unit=unit, delay=3, leave=False, disable=bool(os.environ.get("TQDM_DISABLE")))


def sweep(
    model: Model,
    pairs: pd.DataFrame,
    examples: list[Example],
    prompts: Sequence[Ids],
    metric: Metric,
    sets: Sequence[Sequence[str]],
    places: Sequence[Sequence[Selection]],
    change: Change,
    batch_size: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The metric on `prompts` as they are, [rows], and after each edit, [sets, places, rows].

    Each place selects tokens in every row. Each set is edited at each place in a run of its own.
    """
    runs = list(zip(map(frozenset, sets), change.gains or [1.0] * len(sets), strict=True))
    distinct = {run: at for at, run in enumerate(dict.fromkeys(runs))}
    members = membership(model, [names for names, _ in distinct])
    starts, order = first_layers(members).sort(stable=True)
    members, gains = members[order], torch.tensor([gain for _, gain in distinct])[None, order].float()
    donors = None if isinstance(change.value, Activations) else change.value
    if donors is not None:  # a swap changes nothing before the two prompts part
        places = [list(map(_after_parting, place, prompts, donors, strict=True)) for place in places]

    lengths = [max(len(e.clean), len(e.corrupt)) + read_columns(e) - 1 for e in examples]
    passes = float((1 - starts / model.n_layers).sum())
    costs = [
        lengths[i] + passes * sum(_reach(place[i], len(prompts[i])) + read_columns(e) - 1 for place in places)
        for i, e in enumerate(examples)
    ]
    before, after = np.empty(len(examples)), np.empty((len(distinct), len(places), len(examples)))
    with reading(model):
        for rows in progress(batches(model, lengths, batch_size, costs)):
            batch, table = Batch([examples[i] for i in rows]), pairs.iloc[rows]
            tokens = batch.tokens([prompts[i] for i in rows])
            masks = [batch.mask(tokens, [place[i] for i in rows]) for place in places]
            widths = [batch.columns_from_first(mask) for mask in masks]
            run = record_run(model, tokens, max(widths))
            values, clean = change.value, None
            if donors is not None:
                donor = record_run(model, batch.tokens([donors[i] for i in rows]), max(widths), like=run)
                values = donor.activations
            assert isinstance(values, Activations)
            if metric.needs_clean:
                is_clean = all(prompts[i] == examples[i].clean for i in rows)
                clean = read(model, batch, table, run if is_clean else donor)
            before[rows] = evaluate(metric, read(model, batch, table, run, clean))[:, 0]
            after[:, :, rows] = before[rows]
            for at, (mask, width) in enumerate(zip(masks, widths, strict=True)):
                if not mask.any():
                    continue
                edits = Edits(members, mask[:, -width:], values, change.keep, gains)
                step = copies_per_pass(model, len(rows), width)
                for copies in progress([slice(i, i + step) for i in range(0, len(distinct), step)], "pass"):
                    residual = replay(model, run, edits[copies], batch.reads)
                    found = evaluate(metric, Readout(model, batch, table, residual, clean))
                    after[order[copies].numpy()[:, None], at, rows] = found.T
    return before, after[[distinct[run] for run in runs]]


def read(
    model: Model, batch: Batch, pairs: pd.DataFrame, run: Recording, clean: Readout | None = None
) -> Readout:
    return Readout(model, batch, pairs, run.residuals[-1][:, None, -batch.reads :], clean)


def evaluate(metric: Metric, readout: Readout) -> np.ndarray:
    """The metric as [rows, copies], a few copies at a time because logits are large."""
    model, residual = readout.model, finite(readout.model, readout.residual)
    step = max(1, _MOST_LOGITS // (len(residual) * readout.batch.reads * model.config.vocab_size))
    parts: list[Tensor] = []
    for part in residual.split(step, dim=1):
        whole = part.shape == residual.shape
        parts.append(
            metric.compute(
                readout if whole else Readout(model, readout.batch, readout.pairs, part, readout.clean)
            )
        )
    return finite(model, torch.cat(parts, dim=1)).cpu().numpy()


def _after_parting(selection: Selection, prompt: Ids, donor: Ids) -> Selection:
    if len(prompt) != len(donor):
        return selection
    first = next((i for i, (a, b) in enumerate(zip(prompt, donor, strict=True)) if a != b), len(prompt))
    if isinstance(selection, slice):
        return slice(max(first, selection.start), None) if first < len(prompt) else ()
    return tuple(i for i in selection if i % len(prompt) >= first)


def _reach(selection: Selection, length: int) -> int:
    """How many of a prompt's tokens an edit makes it necessary to recompute."""
    if isinstance(selection, slice):
        return length - selection.start
    return max((length - i % length for i in selection), default=0)
