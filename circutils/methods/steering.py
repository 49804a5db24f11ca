"""Difference-in-means steering: add α times a direction to components' activations."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from circutils.engine.batching import PROMPT, Batch, Tokens
from circutils.engine.edits import Activations, Edits, membership
from circutils.engine.forward import unembed
from circutils.engine.metrics import MetricLike, as_metric
from circutils.engine.positions import Positions, select
from circutils.engine.replay import finite, reading, record_run
from circutils.engine.sweeps import Change, batches, levels, progress, sweep
from circutils.engine.tokens import Example, tokenize
from circutils.errors import InputError
from circutils.io.pairs import Prompts, read_prompts
from circutils.methods.activations import mean_activations
from circutils.models.components import Components, component_sets
from circutils.models.model import Model
from circutils.results.scores import Scores

Vectors = Mapping[str, Tensor]


def steering_vectors(
    model: Model,
    towards: Prompts,
    away_from: Prompts,
    components: Components = "all",
    positions: Positions = "last",
    *,
    batch_size: int | None = None,
) -> dict[str, Tensor]:
    """Each component's mean activation on `towards` minus that on `away_from`, not normalised."""
    plus, minus = (
        mean_activations(model, prompts, components, positions, batch_size=batch_size)
        for prompts in (towards, away_from)
    )
    return {name: plus[name] - minus[name] for name in plus}


def steer(
    model: Model,
    prompts: Prompts,
    vectors: Vectors,
    alpha: float | Sequence[float] = 1.0,
    *,
    components: Components | None = None,
    positions: Positions = "last",
    metric: MetricLike = "logit_diff",
    batch_size: int | None = None,
) -> Scores:
    """M(steered) − M(unsteered), labelled by (component, alpha).

    All of `vectors` are added together, unless `components` names sets of them to try one at a time.
    Cost: a forward pass, and for each set and α the layers after the set.
    """
    table, metric = read_prompts(prompts), as_metric(metric)
    examples = tokenize(model, table, metric.score)
    sets = component_sets(model, {"all": list(vectors)} if components is None else components)
    runs = [(label, a) for label in sets for a in levels("alpha", alpha)]
    change = Change(Activations.from_vectors(model, vectors, sets.values()), 1.0, [a for _, a in runs])
    clean, places = [e.clean for e in examples], [select(model, examples, positions)]
    before, after = sweep(
        model, table, examples, clean, metric, [sets[label] for label, _ in runs], places, change, batch_size
    )
    labels = pd.MultiIndex.from_tuples(runs, names=["component", "alpha"])
    return Scores.from_runs(labels, table.index, before, after, 1, "Steering", metric.name, model.name)


def generate(
    model: Model,
    prompts: Prompts,
    vectors: Vectors | None = None,
    alpha: float | Sequence[float] = 1.0,
    *,
    max_new_tokens: int = 32,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Greedy continuations, steered at the prompt's last token and at every new one.

    A row for each prompt and α, with `prompt`, `alpha`, `text` and `ids`. A continuation ends before
    the model's end-of-text token.
    """
    table = read_prompts(prompts)
    runs = [(e, a) for e in tokenize(model, table) for a in levels("alpha", alpha)]
    lengths = [len(e.clean) + max_new_tokens for e, _ in runs]
    if max_new_tokens < 1 or max(lengths) - 1 > model.max_tokens:
        most = model.max_tokens + 1 - max(lengths) + max_new_tokens
        raise InputError(f"max_new_tokens is {max_new_tokens}: these prompts leave room for 1 to {most}.")
    values, members = Activations.from_vectors(model, vectors or {}), membership(model, [vectors or ()])
    ids: dict[int, list[int]] = {}
    with reading(model):
        # Only keys and values are kept, so a batch holds several times the usual tokens.
        for rows in progress(batches(model, [n // 8 + 1 for n in lengths], batch_size)):
            gain = torch.tensor([[float(runs[i][1])] for i in rows])
            edits = partial(Edits, members, values=values, keep=1.0, gain=gain)
            ids.update(
                zip(rows, _greedy(model, [runs[i][0] for i in rows], edits, max_new_tokens), strict=True)
            )
    rows_out = [
        (table.clean[e.row], a, model.tokenizer.decode(ids[i]), ids[i]) for i, (e, a) in enumerate(runs)
    ]
    return pd.DataFrame(rows_out, columns=["prompt", "alpha", "text", "ids"])


def _greedy(model: Model, examples: list[Example], edits: Any, steps: int) -> list[list[int]]:
    configured = model.module.generation_config.eos_token_id
    ends = {model.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
    batch, run = Batch(examples), None
    tokens = batch.tokens([e.clean for e in examples])
    at_last = edits(batch.mask(tokens, [(-1,)] * len(examples)))
    found: list[list[int]] = [[] for _ in examples]
    going = set(range(len(examples)))
    for _ in range(steps):
        run = record_run(model, tokens, 1, like=run, edits=at_last)
        new = finite(model, unembed(model, run.residuals[-1])).argmax(-1).cpu()
        going -= {row for row in going if int(new[row]) in ends}
        if not going:
            break
        for row in going:
            found[row].append(int(new[row]))
        tokens += Tokens(new, tokens.positions[:, -1:] + 1, torch.full_like(new, PROMPT))
    return found


@contextmanager
def steered(model: Model, vectors: Vectors, alpha: float = 1.0) -> Iterator[None]:
    """Steer every token of every run inside the block, through torch hooks that are removed after it.

    This reaches your own calls, such as sampling with `model.module.generate`, and circutils' too.
    """
    values = Activations.from_vectors(model, vectors)

    def add(vector: Tensor, activation: Tensor) -> Tensor:
        return activation + alpha * vector.flatten().to(activation)

    with ExitStack() as hooks:
        for block, heads, mlp in zip(model.blocks(), *values, strict=True):
            if heads.any():
                hooks.enter_context(
                    block.out.register_forward_pre_hook(lambda _, args, v=heads: add(v, args[0]))
                )
            if mlp.any():
                writer = block.mlp_post_norm or block.mlp
                hooks.enter_context(writer.register_forward_hook(lambda _, args, out, v=mlp: add(v, out)))
        yield
