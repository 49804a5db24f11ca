"""A check for each exercise of the workshop. It calls the learner's function, and says what is likely wrong with it.

The right answer comes from circutils, torch or scipy where they have it, and otherwise from a formula here.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from circutils import stats
from circutils.engine.tokens import prompt_ids, shared_length
from circutils.methods.ablation import ablate
from circutils.methods.attribution import head_saliency
from circutils.methods.edges.attribution import attribute_edges
from circutils.methods.edges.patching import patch_paths
from circutils.methods.patching import intervene, patch
from circutils.models.model import Model
from circutils.sites import parse
from circutils.workshop.judging import Answer, WrongAnswer, attempt, judge, same  # noqa: F401, the lessons call `check.same`

_AXES = "heads are on axis 2 of [batch, token, head, width]."


def _random(*shapes: tuple[int, ...], seed: int = 0) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _telling_heads(model: Model, pair: pd.Series) -> list[tuple[str]]:
    """Heads that help and hurt at the last token, and one that matters before it: most heads would hide any mistake."""
    last, before = (
        head_saliency(model, [dict(pair)], where)["eap"].to_series() for where in ("last", "between")
    )
    return [(name,) for name in dict.fromkeys([last.idxmax(), last.idxmin(), before.abs().idxmax()])]


def _layer_of(model: Model, name: str) -> dict[str, list[str]]:
    return {name: [f"a{parse(name).layer}.h{head}" for head in range(model.n_heads)]}


# Lesson 1


def stream(answer: Answer, cache: Any) -> None:
    start = cache["resid_pre", 0].clone()

    def guarded(layer: int) -> Any:
        found = answer(cache, layer)
        if not torch.equal(cache["resid_pre", 0], start):
            cache["resid_pre", 0].copy_(start)
            raise WrongAnswer("`+=` wrote into the cache, which has now been restored: use `x = x + ...`.")
        return found

    def without(kind: str, layer: int) -> Tensor:
        return cache["resid_post", layer] - sum(cache[kind, earlier] for earlier in range(layer + 1))

    mistakes: dict[str, Answer] = {
        "The embedding is missing: the sum starts from `resid_pre` of layer 0.": lambda n: (
            cache["resid_post", n] - start
        ),
        "The MLPs are missing: each layer adds `mlp_out` as well as `attn_out`.": partial(without, "mlp_out"),
        "Attention is missing: each layer adds `attn_out` as well as `mlp_out`.": partial(
            without, "attn_out"
        ),
        "You stop one layer early: `layer` itself counts too.": lambda n: cache["resid_pre", n],
    }
    advice = "Add what every layer up to this one wrote to the embedding."
    judge(guarded, [(1,), (0,), (2,)], lambda n: cache["resid_post", n], advice, mistakes)


def attention(answer: Answer) -> None:
    def pattern(q: Tensor, k: Tensor, is_causal: bool = True, scale: float | None = None) -> Tensor:
        return F.scaled_dot_product_attention(q, k, torch.eye(len(q)), is_causal=is_causal, scale=scale)

    mistakes: dict[str, Answer] = {
        "Tokens attend to later ones: set those scores to −inf first.": partial(pattern, is_causal=False),
        "The mask comes too late: apply it before the softmax.": lambda q, k: pattern(q, k, False).tril(),
        "The scores are not scaled: divide them by the root of the head's width.": partial(pattern, scale=1),
        "That scales by the number of tokens: use the head's width.": lambda q, k: pattern(
            q, k, scale=len(q) ** -0.5
        ),
        "Queries and keys are swapped: a row belongs to a query.": lambda q, k: pattern(k, q),
    }
    cases = [tuple(_random(shape, shape)) for shape in ((5, 8), (3, 16))]
    judge(answer, cases, pattern, "Each row must sum to 1, over the keys up to its own.", mistakes)


def hook(answer: Answer) -> None:
    def along(axis: int) -> Answer:
        return lambda z, _, head: z.index_fill(axis, torch.tensor([head]), 0)

    mistakes = {
        f"That silences a token: {_AXES}": along(1),
        f"That silences a prompt: {_AXES}": along(0),
        f"That silences one number of every head: {_AXES}": along(3),
        "That silences the whole layer: leave the other heads as they are.": lambda z, *_: 0 * z,
    }
    cases = [(*_random((3, 5, 4, 6)), None, head) for head in (1, 2)]
    judge(answer, cases, along(2), "Zero one head, at every token.", mistakes)


# Lesson 2


def logit_difference(answer: Answer) -> None:
    def of_last(reduce: Answer) -> Answer:
        return lambda logits, a, d: reduce(logits[0, -1], a, d)

    mistakes = {
        "That reads the first token: the prediction is at the last.": lambda x, a, d: x[0, 0, a] - x[0, 0, d],
        "Those are probabilities: subtract the logits.": of_last(
            lambda x, a, d: x.softmax(0)[a] - x.softmax(0)[d]
        ),
        "That takes the largest logit: the model may prefer a third token to `answer`.": of_last(
            lambda x, a, d: x.max() - x[d]
        ),
        "The distractor is missing: subtract its logit.": of_last(lambda x, a, d: x[a]),
    }
    cases = [(*_random((1, n, 7), seed=n), a, d) for n in (3, 4) for a, d in ((1, 2), (2, 1), (5, 0))]
    right = of_last(lambda x, a, d: x[a] - x[d])
    judge(answer, cases, right, "Return one number, from the last token's logits.", mistakes)


def ablation(answer: Answer, model: Model, pair: pd.Series, means: Mapping[str, Tensor]) -> None:
    rows = [dict(pair)]

    def ablated(name: str, where: str = "last", by: Any = means) -> Any:
        return ablate(model, rows, [name], where, by)

    def of_a_token(name: str) -> float:
        token = min(parse(name).unit, len(prompt_ids(model, pair.clean)) - 1)
        return intervene(model, rows, _layer_of(model, name), lambda z, _: means[name].expand_as(z), [token])[
            name
        ]

    mistakes: dict[str, Answer] = {
        "That replaces the head at every token: replace it at the last only.": lambda name: ablated(
            name, "all"
        )[name],
        "That is the metric after ablation: subtract it from the clean run's.": lambda name: (
            ablated(name).edited
        ),
        "That sets the head to zero: use `value`.": lambda name: ablated(name, by="zero")[name],
        f"That replaces a token: {_AXES}": of_a_token,
    }
    advice = f"Run the clean prompt with and without your hook, in which {_AXES}"
    cases = _telling_heads(model, pair)
    judge(
        lambda name: answer(pair, name, means[name]),
        cases,
        lambda name: ablated(name)[name],
        advice,
        mistakes,
    )


def patching(answer: Answer, model: Model, pair: pd.Series) -> None:
    rows, prompts = [dict(pair)], [prompt_ids(model, pair[side]) for side in ("clean", "corrupt")]

    def patched(name: str, **options: Any) -> Any:
        return patch(model, rows, [name], **options)[name]

    def of_a_token(name: str) -> float:
        return patch(model, rows, _layer_of(model, name), [min(parse(name).unit, len(prompts[0]) - 1)])[name]

    backwards = "That patches corrupt into clean: cache the clean prompt, and run the corrupt one."
    mistakes: dict[str, Answer] = {
        "That patches the last token only: patch them all.": partial(patched, positions="last"),
        "That is the patched metric: subtract the corrupt run's.": lambda name: (
            patch(model, rows, [name]).edited
        ),
        backwards: partial(patched, direction="noise"),
        f"{backwards} Then subtract the corrupt run's metric.": lambda name: (
            -patched(name, direction="noise")
        ),
        f"Nothing changed: the cache and the patched run must come from different prompts, and {_AXES}": lambda _: (
            0
        ),
        f"That patches a token: {_AXES}": of_a_token,
    }
    # Mistaken for a token, this head's number is that of the changed one, where patching shows.
    revealing = f"a0.h{min(shared_length(prompts), model.n_heads - 1)}"
    cases = [*_telling_heads(model, pair), (revealing,)]
    judge(partial(answer, pair), cases, patched, "Copy one head's z, not its layer's.", mistakes)


# Lesson 3


def direct_effect(answer: Answer, model: Model, pair: pd.Series) -> None:
    rows = [dict(pair)]
    mistakes: dict[str, Answer] = {
        "That is the total effect: no later head or MLP may see the change.": lambda name: patch(
            model, rows, [name], direction="noise"
        )[name]
    }
    advice = "Swap the head's clean output for its corrupt one in the final stream, before the final norm."
    judge(
        answer,
        _telling_heads(model, pair),
        lambda name: patch_paths(model, rows, [name])[name],
        advice,
        mistakes,
    )


def attribution(answer: Answer, model: Model, pair: pd.Series) -> None:
    mirror = {"clean": pair.corrupt, "corrupt": pair.clean}
    right, mirrored = (attribute_edges(model, [row], "eap") for row in (dict(pair), dict(pair) | mirror))
    mistakes = {
        "That is the corrupt run's gradient: take it on the clean run.": lambda name: (
            -mirrored[f"{name}->logits"]
        )
    }
    advice = "Multiply the gradient by the difference of the head's two outputs, and sum everything."
    judge(answer, _telling_heads(model, pair), lambda name: right[f"{name}->logits"], advice, mistakes)


def faithfulness(answer: Answer) -> None:
    def right(circuit: np.ndarray, full: np.ndarray, empty: np.ndarray) -> float:
        return (circuit - empty).sum() / (full - empty).sum()

    def of_ratios(circuit: np.ndarray, full: np.ndarray, empty: np.ndarray) -> float:
        return ((circuit - empty) / (full - empty)).mean()

    def from_zero(circuit: np.ndarray, full: np.ndarray, empty: np.ndarray) -> float:
        return circuit.sum() / full.sum()

    def clipped(*case: np.ndarray) -> float:
        return min(max(right(*case), 0), 1)

    mistakes: dict[str, Answer] = {
        "That averages each pair's ratio, which a small gap blows up: take the means first.": of_ratios,
        "The empty circuit is missing: subtract it above and below the line.": from_zero,
        "Do not clip: a value above 1 says that the circuit left out parts that oppose the answer.": clipped,
    }
    full, empty = np.array([[2.0, 7.0, 4.0], [1.0, 0.0, -2.0]])
    cases = [
        (np.array(circuit), full, empty) for circuit in ([3.0, 8.0, 9.0], [1.5, 1.0, 3.0], [-4.0, 1.0, -2.0])
    ]
    judge(answer, cases, right, "Return one number, a ratio of two means.", mistakes)


# Lesson 4


def discovery(answer: Answer) -> None:
    values = [[1, 1, 1], [-9, -7, -8], [4, 2, 3], [9, -8, 0], [3, 1, 2], [0, 12, 0]]
    effects = pd.DataFrame(values, [f"a0.h{head}" for head in range(len(values))])

    def flags(table: pd.DataFrame, budget: int) -> np.ndarray:
        found = answer(table, budget)
        if found is None or len(found) != budget or not set(found) <= set(table.index):
            raise WrongAnswer("Return a list of `budget` names, from the table's index.")
        return table.index.isin(list(found))

    def by(score: Answer) -> Answer:
        return lambda table, budget: score(table).rank(ascending=False, method="first") <= budget

    mistakes = {
        "That ranks by magnitude, and takes a head that opposes the answer.": by(
            lambda t: t.mean(axis=1).abs()
        ),
        "Those are the lowest: take the largest means.": by(lambda t: -t.mean(axis=1)),
        "That ranks by one pair: average over the columns first.": by(lambda t: t[0]),
        "That ranks by each head's best pair: take the mean.": by(lambda t: t.max(axis=1)),
    }
    judge(
        flags, [(effects, 2), (effects, 3)], by(lambda t: t.mean(axis=1)), "1 marks a chosen head.", mistakes
    )


def p_value(answer: Answer) -> None:
    never_zero = "Count the circuit itself, above and below the line: no finite sample shows that p is 0."
    mistakes: dict[str, Answer] = {
        never_zero: lambda x, controls: np.mean(controls >= x),
        f"{never_zero} Count ties too.": lambda x, controls: np.mean(controls > x),
        "A control that ties with the circuit counts against it.": lambda x, controls: stats.empirical_p(
            x + 0.01, controls
        ),
        "That counts the controls that do worse: count those that do at least as well.": lambda x, controls: (
            stats.empirical_p(-x, -controls)
        ),
        "A control that does the opposite is no rival: take no absolute value.": lambda x, controls: (
            stats.empirical_p(abs(x), abs(controls))
        ),
    }
    cases = [(9.0, np.arange(4.0)), (2.0, np.arange(4.0)), (1.0, np.array([-5.0, -3.0, 0.0, 0.5, 1.0, 4.0]))]
    judge(answer, cases, stats.empirical_p, "Compare with the formula.", mistakes)


def false_discoveries(answer: Answer) -> None:
    def meets(p: np.ndarray, rate: float) -> np.ndarray:
        return p <= rate * np.arange(1, len(p) + 1) / len(p)

    mistakes: dict[str, Answer] = {
        "That is no correction: the bound depends on a p-value's rank.": lambda p, rate: (p <= rate).sum(),
        "Too strict: the bound grows with a p-value's rank.": lambda p, rate: (p <= rate / len(p)).sum(),
        "Too strict. Take the last rank that meets its bound, even if an earlier one does not.": lambda p, rate: (
            meets(np.sort(p), rate).cumprod().sum()
        ),
        "That counts the ranks that meet their bounds: all before the last of them count too.": lambda p, rate: (
            meets(np.sort(p), rate).sum()
        ),
    }
    p = np.array([0.028, 0.9, 0.001, 0.045, 0.025])
    cases = [(p, 0.05), (p, 0.1), (np.array([0.04, 0.5, 0.3]), 0.05)]
    advice = "Sort the p-values, count ranks from 1, and return a count."
    judge(answer, cases, lambda p, rate: (stats.benjamini_hochberg(p) <= rate).sum(), advice, mistakes)


def overlap(answer: Answer) -> None:
    def over(size: Answer) -> Answer:
        return lambda a, b: len(set(a) & set(b)) / size(a, b)

    mistakes = {
        "That divides by the first circuit: divide by the union.": over(lambda a, b: len(a)),
        "That divides by the second circuit: divide by the union.": over(lambda a, b: len(b)),
        "That counts the shared heads twice in the union.": over(lambda a, b: len(a + b)),
    }
    heads = [f"a{layer}.h0" for layer in range(6)]
    cases = [(heads[:3], heads[1:5]), (heads, heads[:1:-1]), (heads[:2], heads[2:])]
    judge(answer, cases, over(lambda a, b: len({*a, *b})), "Use Python's sets.", mistakes)


# Lesson 5


def linear_rule(answer: Answer) -> None:
    def sharing(share: Answer) -> Answer:
        def rule(beta: Tensor, gamma: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            parts = torch.stack([beta, gamma]) @ weight
            return parts + bias * share(parts)

        return rule

    mistakes = {
        "Each stream has the whole bias, so their sum has it twice: share it.": sharing(lambda _: 1),
        "The bias is missing: the streams must add up to the layer's output.": sharing(lambda _: 0),
        "The bias is halved: share it by the streams' magnitudes.": sharing(lambda _: 0.5),
        "The shares have signs: use absolute values.": sharing(lambda parts: parts / parts.sum(0)),
    }
    cases = [tuple(_random((n,), (n,), (n, 4), (4,), seed=n)) for n in (4, 3)]
    right = sharing(lambda parts: parts.abs() / parts.abs().sum(0))
    judge(answer, cases, right, "Share the bias feature by feature, after the matmul.", mistakes)


def activation_rule(answer: Answer) -> None:
    mistakes: dict[str, Answer] = {
        "f(β) + f(γ) is not f(β + γ): give β what f(γ) leaves over.": lambda b, g, f: (f(b), f(g)),
        "The roles are swapped: γ passes through f, and β gets the rest.": lambda b, g, f: (
            f(b),
            f(b + g) - f(b),
        ),
        "The order is swapped: return β first.": lambda b, g, f: (f(g), f(b + g) - f(g)),
    }
    cases = [(*_random((4,), (4,)), f) for f in (torch.square, torch.tanh)]
    judge(answer, cases, lambda b, g, f: (f(b + g) - f(g), f(g)), "Return β and then γ.", mistakes)


def source(answer: Answer) -> None:
    def split(parts: Answer) -> Answer:
        """`parts` gets z, a flag for the head's row, and the mean."""
        return lambda z, head, mean: [
            part.flatten() for part in parts(z, torch.eye(len(z))[head, :, None], mean)
        ]

    mistakes = {
        "β holds the head's whole output: its mean belongs in γ.": split(
            lambda z, own, _: (own * z, z - own * z)
        ),
        "γ lacks the other heads: β + γ must equal z.": split(
            lambda z, own, mean: (own * (z - mean), own * mean)
        ),
        "γ still holds the head's departure from its mean: β + γ must equal z.": split(
            lambda z, own, mean: (own * (z - mean), z)
        ),
    }
    z, mean = _random((3, 2), (2,))
    right = split(lambda z, own, mean: (own * (z - mean), z - own * (z - mean)))
    judge(
        answer,
        [(z, 1, mean), (z, 2, mean)],
        right,
        "Return β and γ, each with the heads end to end.",
        mistakes,
    )


# Lesson 6


def steering(answer: Answer) -> None:
    last = torch.tensor([0.0, 0.0, 1.0])[:, None]

    def edit(change: Answer) -> Answer:
        return lambda z, towards, away_from, alpha: change(z, towards.mean(0) - away_from.mean(0), alpha)

    mistakes = {
        "That steers every token: steer the last only.": edit(lambda z, v, alpha: z + alpha * v),
        "That replaces the activation: add to it.": edit(
            lambda z, v, alpha: (1 - last) * z + alpha * last * v
        ),
        "That steers the wrong way: subtract `away_from` from `towards`.": edit(
            lambda z, v, alpha: z - alpha * last * v
        ),
        "`alpha` is not used.": edit(lambda z, v, _: z + last * v),
    }
    cases = [(*_random((batch, 3, 4), (5, 4), (6, 4)), alpha) for batch, alpha in ((1, 2.0), (2, -0.5))]
    right = edit(lambda z, v, alpha: z + alpha * last * v)
    judge(answer, cases, right, "Average over the prompts, and do not normalise.", mistakes)


def attention_mass(answer: Answer) -> None:
    def with_others(others: Answer) -> Answer:
        return lambda row, key, mass: torch.where(
            torch.arange(len(row)) == key, mass, others(row, row[key], mass)
        )

    overwritten = with_others(lambda row, *_: row)
    mistakes = {
        "The row no longer sums to 1: scale the other keys too.": overwritten,
        "Normalising afterwards changes the key's share: scale only the others.": lambda *case: F.normalize(
            overwritten(*case), 1, 0
        ),
        "The other keys lost their proportions: multiply them all by one factor.": with_others(
            lambda row, _, mass: (1 - mass) / (len(row) - 1)
        ),
    }
    cases = [(torch.tensor([0.6, 0.1, 0.2, 0.1]), key, mass) for key, mass in ((2, 0.7), (0, 0.1))]
    right = with_others(lambda row, old, mass: row * (1 - mass) / (1 - old))
    judge(answer, cases, right, "The other keys share 1 − mass.", mistakes)


def masked_step(answer: Answer) -> None:
    start, gradient = _random((4, 3), (4, 3))

    def after(step: Answer, mask: Tensor) -> Tensor:
        weight = torch.nn.Parameter(start.clone())
        weight.grad = gradient.clone()
        attempt(step, weight, torch.optim.AdamW([weight], lr=0.1, weight_decay=0.5), mask)
        return weight.detach()

    free = after(lambda weight, optimiser, mask: optimiser.step(), start)
    mistakes: dict[str, Answer] = {
        "Weight decay moves entries whose gradient is 0: put the frozen ones back after the step.": lambda mask: (
            torch.where(mask, free, 0.95 * start)
        ),
        "Every entry moved: the mask is not used.": lambda _: free,
        "The mask is reversed: True marks what trains.": lambda mask: torch.where(mask, start, free),
        "Nothing moved: call `optimiser.step()`, and save a copy of the weight, not a view.": lambda _: start,
    }
    cases = [(torch.tensor([False, True, True, False])[:, None],), (torch.tensor([[True, False, False]]),)]
    judge(
        partial(after, answer),
        cases,
        lambda mask: torch.where(mask, free, start),
        "Change `weight` in place.",
        mistakes,
    )


# Lesson 7


def spans(answer: Answer) -> None:
    def by(reduce: str) -> Answer:
        def totals(values: Tensor, names: list[str]) -> list[float]:
            return list(pd.Series(values.numpy()).groupby(np.array(names)).agg(reduce))

        return totals

    def in_order(values: Tensor, names: list[str]) -> list[float]:
        found = answer(values, names)
        if not isinstance(found, Mapping) or set(found) != set(names):
            raise WrongAnswer("Return a dict with a key for each name.")
        return [float(found[name]) for name in sorted(found)]

    mistakes = {
        "That is a span's mean: its tokens' shares add up.": by("mean"),
        "A span's later token overwrites the earlier ones: add to the total.": by("last"),
    }
    cases = [(*_random((5,)), list(names)) for names in ("aabcc", "abbba")]
    judge(in_order, cases, by("sum"), "Sum the values of each span's tokens.", mistakes)


def value_links(answer: Answer) -> None:
    mistakes: dict[str, Answer] = {
        "Attention is missing: a value counts only as far as the head reads it.": lambda a, v, other, g: (
            (v - other) @ g
        ),
        "The corrupt values are missing: the effect is of the difference.": lambda a, v, other, g: (
            a * (v @ g)
        ),
    }
    cases = [(_random((n,))[0].softmax(0), *_random((n, 3), (n, 3), (3,), seed=n)) for n in (4, 6)]
    judge(
        answer,
        cases,
        lambda a, v, other, g: a * ((v - other) @ g),
        "Return one number for each key.",
        mistakes,
    )


def blocking(answer: Answer) -> None:
    def filled(scores: Tensor, keys: list[int], value: float) -> Tensor:
        return scores.index_fill(0, torch.tensor(keys), value)

    mistakes: dict[str, Answer] = {
        "The row no longer sums to 1: block before the softmax.": lambda scores, keys: filled(
            scores.softmax(0), keys, 0
        ),
        "A score of 0 still gets attention: use −inf.": lambda scores, keys: filled(scores, keys, 0).softmax(
            0
        ),
    }
    cases = [(*_random((5,)), keys) for keys in ([1], [0, 3])]
    advice = "Return the weights after the softmax."
    judge(answer, cases, lambda scores, keys: filled(scores, keys, -torch.inf).softmax(0), advice, mistakes)
