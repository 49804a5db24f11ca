"""Difference-in-means steering: add α times a direction to components' activations."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from circutils.engine.batching import PROMPT, Tokens, batches
from circutils.engine.changes import Add
from circutils.engine.checking import finite, reading
from circutils.engine.edits import Copies, Edit, Masks, constants
from circutils.engine.ends import embedding_multiplier, unembed
from circutils.engine.metrics import MetricLike
from circutils.engine.positions import Positions, locate
from circutils.engine.recording import Wanted, record_run
from circutils.engine.tokens import Ids, tokenize
from circutils.errors import InputError
from circutils.io.pairs import Prompts, read_prompts
from circutils.methods.activations import mean_activations
from circutils.methods.experiments import Experiment, levels, sets_to_sweep
from circutils.models.blocks import shape_of
from circutils.models.components import Components, every_site, site_sets
from circutils.models.edited import Edited
from circutils.models.model import Model, expect_decoder
from circutils.progress import progress
from circutils.results.scores import Scores
from circutils.sites import Point

type Vectors = Mapping[str, Tensor]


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
    alphas = levels("alpha", alpha)
    sets = sets_to_sweep(model, {"all": list(vectors)} if components is None else components, len(alphas))
    sites, experiment = every_site(sets), Experiment.of(model, read_prompts(prompts), metric)
    place = locate(model, experiment.examples, positions, sites)
    edits = {(label, a): Edit(frozenset(sets[label]), Add(float(a)), place) for label in sets for a in alphas}
    runs = experiment.run(list(edits.values()), batch_size, constants=constants(model, vectors, sites))
    return experiment.scores(
        pd.MultiIndex.from_tuples(edits, names=["component", "alpha"]), runs, 1, "Steering"
    )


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
    expect_decoder(model)
    table = read_prompts(prompts)
    examples = tokenize(model, table)
    runs = [(e, a) for e in examples for a in levels("alpha", alpha)]
    lengths = [len(e.clean) + max_new_tokens for e, _ in runs]
    if max_new_tokens < 1 or max(lengths) - 1 > model.max_tokens:
        most = model.max_tokens + 1 - max(lengths) + max_new_tokens
        raise InputError(f"max_new_tokens is {max_new_tokens}: these prompts leave room for 1 to {most}.")
    directions = constants(model, vectors or {})
    edit = Edit(frozenset(site_sets(model, {"": list(vectors or ())})[""]), Add(1))
    ids: dict[int, list[int]] = {}
    with reading(model, examples):
        # Only keys and values are kept, so a batch holds several times the usual tokens.
        for rows in progress(batches(model, [n // 8 + 1 for n in lengths], batch_size)):
            alphas = torch.tensor([float(runs[i][1]) for i in rows]).view(-1, 1, 1, 1, 1)
            scaled = {point: alphas * direction for point, direction in directions.items()}
            written = _greedy(model, [runs[i][0].clean for i in rows], edit, scaled, max_new_tokens)
            ids.update(zip(rows, written, strict=True))
    rows_out = [
        (table.clean[e.row], a, model.tokenizer.decode(ids[i]), ids[i]) for i, (e, a) in enumerate(runs)
    ]
    return pd.DataFrame(rows_out, columns=["prompt", "alpha", "text", "ids"])


def _greedy(
    model: Model, prompts: list[Ids], edit: Edit, vectors: dict[Point, Tensor], steps: int
) -> list[list[int]]:
    configured = model.module.generation_config.eos_token_id
    ends = {model.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
    tokens, run = Tokens.of(prompts), None
    start = tokens.width - 1
    found: list[list[int]] = [[] for _ in prompts]
    going = set(range(len(prompts)))
    for _ in range(steps):
        from_start = (torch.arange(tokens.width) >= start).expand(len(prompts), -1)
        steering = Copies([edit], Masks(from_start), vectors.get) if edit.sites else None
        run = record_run(model, tokens, Wanted(1), like=run, edits=steering)
        new = finite(model, unembed(model, run.last[:, 0])).argmax(-1).cpu()
        going -= {row for row in going if int(new[row]) in ends}
        if not going:
            break
        for row in going:
            found[row].append(int(new[row]))
        tokens += Tokens(new, tokens.positions[:, -1:] + 1, torch.full_like(new, PROMPT))
    return found


def steered(model: Model, vectors: Vectors, alpha: float = 1.0) -> Edited:
    """Steer every token of every run inside a `with` block, through torch hooks that are removed after it.

    This reaches your own calls, such as sampling with `model.module.generate`, and circutils' too. A vector for
    the residual stream is added to what the MLP before it writes, or to the embedding.
    """
    expect_decoder(model)
    scaled = {point: alpha * vector[0, 0, 0] for point, vector in constants(model, vectors).items()}
    return Edited(model, partial(_hooked, model, scaled))


@contextmanager
def _hooked(model: Model, vectors: dict[Point, Tensor]) -> Iterator[None]:
    def before(module: Any, vector: Tensor) -> Any:
        return module.register_forward_pre_hook(lambda _, args: args[0] + vector.flatten().to(args[0]))

    def after(module: Any, vector: Tensor) -> Any:
        return module.register_forward_hook(lambda _, args, out: out + vector.flatten().to(out))

    blocks = model.blocks()
    with ExitStack() as hooks:
        for (_, layer, kind), vector in vectors.items():
            if (layer, kind) == (0, "resid"):
                hooks.enter_context(
                    after(model.part("embedding"), vector / embedding_multiplier(model.stack()))
                )
                continue
            block = blocks[layer - 1 if kind == "resid" else layer]
            if kind in ("resid", "mlp"):
                hooks.enter_context(after(block.mlp_post_norm or block.mlp, vector / block.multiplier))
            elif kind in ("z", "neuron"):
                hooks.enter_context(before(block.out if kind == "z" else block.down, vector))
            else:
                outputs = [torch.zeros(shape_of(module)[0]) for module in block.qkv]
                block.split_qkv(outputs)["qkv".index(kind)].copy_(vector)
                for module, shift in zip(block.qkv, outputs, strict=True):
                    hooks.enter_context(after(module, shift))
        yield
