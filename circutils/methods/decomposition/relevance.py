"""Contextual decomposition (CD-T): how much of each logit and later head comes from one head, with no counterfactual.

1. A source head's output splits into its mean, the background γ, and the rest, the relevant part β.
2. Each later operation has a rule that gives β after it from β before it and the true run (`streams`).
3. All sources go through a layer together, each joining at its own. With the source at the last token, only that
   token has a β, so a source costs one token's work.
4. A circuit grows backwards from the heads most relevant to the output, through those most relevant to them.

Hsu et al. (arXiv 2407.00886), with the means and directional score of Nur'aini et al. (arXiv 2601.08146).
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.batching import Batch, Tokens, group
from circutils.engine.checking import finite, reading
from circutils.engine.edits import constants
from circutils.engine.forward import Plan
from circutils.engine.frames import Frame
from circutils.engine.recording import Wanted, record_run
from circutils.engine.sweeps import copies_per_pass
from circutils.engine.tokens import Example, tokenize
from circutils.errors import InputError, choose, listing
from circutils.io.pairs import Prompts, read_prompts
from circutils.methods.activations import mean_activations
from circutils.methods.decomposition import streams
from circutils.models import memory
from circutils.models.components import list_components, list_sites
from circutils.models.hooks import has_users_hooks
from circutils.models.model import Model, expect_decoder
from circutils.models.wiring import Wiring
from circutils.progress import progress
from circutils.results.scores import Scores

SCORES = ("directional", "magnitude")


@dataclass(frozen=True, repr=False, eq=False)
class Decomposition:
    """Each head's relevance to the output, and in `onto[score]` to each later head: sources by targets."""

    directional: Scores
    magnitude: Scores
    onto: dict[str, pd.DataFrame]

    def circuit(
        self, share: float = 0.02, depth: int = 2, *, prune: float = 0.0, score: str = "directional"
    ) -> pd.DataFrame:
        """The heads of a circuit, as an index, with the `depth` at which each joined and its `score` there.

        Depth 0 is the `share` of all heads most relevant to the output; each further depth is as many again, most
        relevant on average to the depth before. Scores of 0 or less are dropped, and then the lowest `prune` share.
        """
        choose("score", score, SCORES)
        if not (0 < share <= 1 and 0 <= prune < 1 and depth >= 0):
            raise InputError(
                "Give a share above 0 and up to 1, a prune from 0 to under 1, and a depth of 0 or more."
            )
        relevance, rows = getattr(self, score).to_series(), dict[str, tuple[int, float]]()
        count = max(1, int(share * len(relevance) + 1e-9))
        for level in range(depth + 1):
            best = relevance[relevance > 0].drop(list(rows), errors="ignore").nlargest(count)
            best = best.iloc[: max(1, len(best) - int(prune * count + 1e-9))]
            rows |= {head: (level, value) for head, value in best.items()}
            relevance = self.onto[score][best.index].mean(axis=1)  # 0 for a head with no later target
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="component"), ["depth", "score"])

    def __repr__(self) -> str:
        return repr(self.directional)

    def _repr_html_(self) -> str:
        return self.directional._repr_html_()


def label_means(model: Model, prompts: Prompts, positions: str = "last") -> dict[str, Tensor]:
    """Each head's mean output, with every answer weighted equally however many prompts have it.

    `positions` is `"last"`, `"between"` (all but the first and last token) or `"after_first"`.
    """
    table = read_prompts(prompts)
    answers = pd.factorize(pd.Series([e.answers for e in tokenize(model, table, ("answer",))]))[0]
    means = [mean_activations(model, rows, "heads", positions) for _, rows in table.groupby(answers)]
    return {head: torch.stack([mean[head] for mean in means]).mean(0) for head in means[0]}


def decompose(
    model: Model,
    prompts: Prompts,
    positions: str = "last",
    *,
    means: Mapping[str, Mapping[str, Tensor]] | None = None,
    attention: str = "difference",
    sign_step: bool = False,
    split_biases: bool = False,
) -> Decomposition:
    """Decompose every head on prompts with an `answer` and, as `distractor`, the other labels' words.

    The directional score is β of the answer's logit minus the mean over distractors: positive supports the answer.
    The magnitude score is ‖β‖₁ / ‖γ‖₁. Words count by their first tokens, which must differ.

    A source is the head at the `"last"` token, or at `"all"` tokens but the first. `means` has `label_means` under
    `"last"` and, for all tokens, `"between"`; by default they are these prompts'. `attention="separate"`,
    `sign_step=True` and `split_biases=True` give the original rules.
    Cost: about half as many tokens as there are heads, for each source token.
    """
    choose("positions", positions, ("last", "all"))
    choose("attention rule", attention, ("difference", "separate"))
    _refuse_what_has_no_rule(model)
    table, heads = read_prompts(prompts), list_components(model, "heads")
    examples = [_first_tokens(model, e) for e in tokenize(model, table, ("answer", "distractor"))]
    if means is None and len({e.clean for e in examples}) < 2:
        raise InputError("One prompt does not depart from its own mean: give more, or the `means` of others.")
    centres = []
    for where in ["last"] if positions == "last" else ["between", "last"]:
        mean = label_means(model, table, where) if means is None else means.get(where, {})
        by_point = constants(model, mean, list_sites(model, "heads"))
        centres.append([by_point["a", layer, "z"][0, 0, 0] for layer in range(model.n_layers)])
    found, onto = np.empty((2, len(heads), len(table))), torch.zeros(2, len(heads), len(heads))
    lengths = [len(e.clean) for e in examples]
    columns = max(1, memory.budget(model) // (16 * len(heads) * model.width))  # of β for every source
    most_tokens = memory.pass_tokens(model) if positions == "last" else min(columns, 256)
    with reading(model, examples):
        for rows in progress(list(group(lengths, lengths, most_tokens, min(columns, 32)))):
            batch = Batch([examples[i] for i in rows])
            output, between = _propagate(
                model, batch, centres, streams.Rules(attention == "separate", sign_step, split_biases)
            )
            found[:, :, rows] = finite(model, output).cpu().numpy()
            onto += finite(model, between) / len(table)
    index = pd.Index(heads, name="component")
    directional, magnitude = (
        Scores(pd.DataFrame(values, index, table.index), f"CD-T ({name})", unit, model.name)
        for values, name, unit in zip(found, SCORES, ("the answer's logit margin", "‖β‖ / ‖γ‖"), strict=True)
    )
    tables = [pd.DataFrame(part.numpy(), index, index.rename("target")) for part in onto]
    return Decomposition(directional, magnitude, dict(zip(SCORES, tables, strict=True)))


def _refuse_what_has_no_rule(model: Model) -> None:
    expect_decoder(model)
    for block in model.blocks():
        if not block.n_neurons or block.table.norms_across_heads or hasattr(block.q_norm, "norms"):
            part = "norms of queries and keys" if block.n_neurons else "mixtures of experts"
            raise InputError(
                f"Decomposition has no rule for the {part} of {model.config.model_type} models: use attribute."
            )
        if any(map(has_users_hooks, (block.mlp, block.out, *block.qkv))):
            raise InputError("Decomposition has no rule for a hook on an MLP or a projection: remove it.")


def _first_tokens(model: Model, example: Example) -> Example:
    words = example.answers + example.distractors
    if len({ids[0] for ids in words}) < len(words):
        raise InputError(
            f"Two of the words {listing(repr(model.tokenizer.decode(ids)) for ids in words)} start with the same "
            "token, so decomposition cannot tell them apart: choose other words."
        )
    answers, distractors = (tuple(ids[:1] for ids in side) for side in (example.answers, example.distractors))
    return replace(example, answers=answers, distractors=distractors)


def _propagate(
    model: Model, batch: Batch, centres: list[list[Tensor]], choices: streams.Rules
) -> tuple[Tensor, Tensor]:
    """Both scores at the output, [2, sources, rows], and summed over rows at each head, [2, sources, targets]."""
    tokens, n = batch.tokens([e.clean for e in batch.examples]), model.n_heads
    width = 1 if len(centres) == 1 else tokens.width
    shared, step = tokens.width - width, copies_per_pass(model, len(batch.examples), width)
    run = record_run(
        model,
        tokens,
        Wanted(width, [("a", i, kind) for i in range(model.n_layers) for kind in ("resid", "z")]),
    )
    past = run.keys_values
    if choices.separate:  # β attends on its own, and is zero before the source
        past = {block: (torch.zeros_like(k), torch.zeros_like(v)) for block, (k, v) in past.items()}
    plan, readout = (
        Plan(Frame.of(model, tokens, shared), past),
        streams.Labels(model, batch, choices.split_biases),
    )
    beta = run.last.new_zeros(len(run.last), 0, width, model.width)  # [rows, sources, columns, width]
    onto = torch.zeros(2, model.n_layers * n, model.n_layers, n)
    for layer, block in enumerate(model.blocks()):
        x, z = run.values["a", layer, "resid"][..., 0, :], run.values["a", layer, "z"]
        beta, rules = beta.to(block.device), streams.Layer(Wiring(model, block), x, z, choices)
        directions = rules.head_directions(readout.direction)
        results = []
        for start in range(0, beta.shape[1], step):
            part = beta[:, start : start + step]
            relevant = rules.heads(part, plan)
            last, true = relevant[:, :, -1], z[:, :, -1]
            scores = [(last * directions[:, None]).sum(-1), streams.magnitude(last, true)]
            onto[:, start : start + part.shape[1], layer] = torch.stack(scores).sum(1).cpu()
            results.append(rules.finish(part, relevant))
        sources = _sources(z[:, 0], [centre[layer].to(z.device) for centre in centres], tokens[shared:])
        results += [rules.finish(x.new_zeros(()), part) for part in sources.split(step, 1)]
        beta = torch.cat(results, 1)
    return readout.scores(run.last[:, :, -1], beta[:, :, -1]), onto.flatten(2)


def _sources(z: Tensor, centres: list[Tensor], tokens: Tokens) -> Tensor:
    """β of one layer's heads, each a source of its own: [rows, sources, columns, heads, head width]."""
    relevant = torch.cat([z[:, :-1] - centres[0], z[:, -1:] - centres[-1]], 1)
    relevant[:, :-1] *= (tokens.positions[:, :-1, None, None] > 0).to(z.device)  # neither padding nor first
    return relevant[:, None] * torch.eye(z.shape[2], device=z.device)[:, None, :, None]
