"""A check for each exercise of the workshop. It calls the learner's function, and says what is likely wrong with it.

The right answer comes from circutils, torch or scipy where they have it, and otherwise from a case worked out here.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from circutils import stats
from circutils.methods.ablation import ablate
from circutils.methods.attribution import head_saliency
from circutils.methods.edges.attribution import attribute_edges
from circutils.methods.edges.patching import patch_paths
from circutils.methods.patching import patch
from circutils.models.model import Model

Answer = Callable[..., Any]
_TOLERANCE = 1e-3  # GPT-2's logits are near −100, where float32 leaves about four decimals


class WrongAnswer(AssertionError):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through the check."""
        return [f"Not yet. {self}"]


def same(by_hand: Any, by_circutils: Any) -> None:
    """Confirm that two ways of computing something agree."""
    a, b = _numbers(by_hand), _numbers(by_circutils)
    if not _close(a, b):
        raise WrongAnswer(f"The results differ: {_shown(a)} against {_shown(b)}. Do the checks above pass?")
    print(f"Same answer. The largest difference is {np.abs(a - b).max():.1g}.")


def _numbers(value: Any) -> np.ndarray:
    if value is None:
        raise WrongAnswer("Your function returned None: end it with `return`.")
    if isinstance(value, list | tuple):
        parts = [_numbers(item) for item in value]
        if len({part.shape for part in parts}) > 1:
            raise WrongAnswer(f"The parts of your result differ in shape: {[p.shape for p in parts]}.")
        return np.array(parts).squeeze()
    return np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value, dtype=float).squeeze()


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=_TOLERANCE, atol=_TOLERANCE)


def _shown(values: np.ndarray) -> str:
    return np.array2string(values.ravel(), precision=3, threshold=6, edgeitems=2, suppress_small=True)


def _judge(found: Any, right: Any, advice: str, mistakes: Mapping[str, Any]) -> None:
    """Accept `right`. Otherwise give the message of the mistake that `found` matches, or else `advice`."""
    found, right = _numbers(found), _numbers(right)
    if _close(found, right):
        print("Correct.")
        return
    for message, value in {
        **mistakes,
        "The sign is reversed: see the order of the subtraction.": -right,
    }.items():
        if _close(found, _numbers(value)):
            raise WrongAnswer(message)
    if found.shape != right.shape:
        raise WrongAnswer(
            f"Your results have the shape {found.shape}, where {right.shape} is expected. {advice}"
        )
    raise WrongAnswer(f"You have {_shown(found)}, where {_shown(right)} is expected. {advice}")


def _random(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _telling_heads(model: Model, pair: pd.Series) -> list[str]:
    """A head that matters at the last token and one that matters before it: most heads would hide any mistake."""
    found = [head_saliency(model, [dict(pair)], where)["eap"].top(1) for where in ("last", "between")]
    return list(dict.fromkeys(name for scores in found for name in scores))


# Lesson 1


def stream(answer: Answer, cache: Any) -> None:
    right, mlps = cache["resid_post", 1], cache["mlp_out", 0] + cache["mlp_out", 1]
    mistakes = {
        "The embedding is missing: the sum starts from `resid_pre` of layer 0.": right
        - cache["resid_pre", 0],
        "The MLPs are missing: each layer adds `mlp_out` as well as `attn_out`.": right - mlps,
        "You stop one layer early: `layer` itself counts too.": cache["resid_pre", 1],
    }
    start = cache["resid_pre", 0].clone()
    found = answer(cache, 1)
    if not torch.equal(cache["resid_pre", 0], start):
        cache["resid_pre", 0].copy_(start)
        raise WrongAnswer("`+=` wrote into the cache, which has now been restored: use `x = x + ...`.")
    _judge(found, right, "Add what every layer up to this one wrote to the embedding.", mistakes)


def attention(answer: Answer) -> None:
    q, k = _random((5, 8), (5, 8))

    def pattern(q: Tensor, k: Tensor, is_causal: bool = True, scale: float | None = None) -> Tensor:
        return F.scaled_dot_product_attention(q, k, torch.eye(5), is_causal=is_causal, scale=scale)

    mistakes = {
        "Tokens attend to later ones: set those scores to −inf first.": pattern(q, k, is_causal=False),
        "The mask comes too late: apply it before the softmax.": pattern(q, k, is_causal=False).tril(),
        "The scores are not scaled: divide them by the root of the head's width.": pattern(q, k, scale=1),
        "Queries and keys are swapped: a row belongs to a query.": pattern(k, q),
    }
    _judge(answer(q, k), pattern(q, k), "Each row must sum to 1, over the keys up to its own.", mistakes)


def hook(answer: Answer) -> None:
    (z,), at = _random((2, 5, 4, 3)), torch.tensor([1])
    mistakes = {
        "That silences a token: heads are on axis 2 of [batch, token, head, width].": z.index_fill(1, at, 0),
        "That silences a prompt: heads are on axis 2 of [batch, token, head, width].": z.index_fill(0, at, 0),
        "That silences the whole layer: leave the other heads as they are.": 0 * z,
    }
    _judge(answer(z.clone(), None, 1), z.index_fill(2, at, 0), "Zero one head, at every token.", mistakes)


# Lesson 2


def logit_difference(answer: Answer) -> None:
    logits = torch.tensor([[[0.0, 4.0, 3.0], [2.0, 1.0, 7.0], [1.0, 5.0, 2.0]]])
    mistakes = {
        "That reads the first token: the prediction is at the last.": 1.0,
        "Those are probabilities: subtract the logits.": -logits[0, -1].softmax(0)[1:].diff(),
    }
    _judge(answer(logits, 1, 2), 3.0, "Return one number, from the last token's logits.", mistakes)


def ablation(answer: Answer, model: Model, pair: pd.Series, means: Mapping[str, Tensor]) -> None:
    rows, heads = [dict(pair)], _telling_heads(model, pair)
    right, everywhere = (ablate(model, rows, heads, where, means) for where in ("last", "all"))
    mistakes = {
        "That replaces the head at every token: replace it at the last only.": everywhere.to_series(),
        "That is the metric after ablation: subtract it from the clean run's.": right.edited,
        "That sets the head to zero: use `value`.": ablate(model, rows, heads, "last", "zero").to_series(),
    }
    found = [answer(pair, head, means[head]) for head in heads]
    _judge(found, right.to_series(), "Run the clean prompt with and without your hook.", mistakes)


def patching(answer: Answer, model: Model, pair: pd.Series) -> None:
    rows, heads = [dict(pair)], _telling_heads(model, pair)
    right, noised = (patch(model, rows, heads, direction=way).to_series() for way in ("denoise", "noise"))
    backwards = "That patches corrupt into clean: cache the clean prompt, and run the corrupt one."
    mistakes = {
        "That patches the last token only: patch them all.": patch(model, rows, heads, "last").to_series(),
        "That is the patched metric: subtract the corrupt run's.": patch(model, rows, heads).edited,
        backwards: noised,
        f"{backwards} Then subtract the corrupt run's metric.": -noised,
        "Nothing changed: the cache and the patched run must come from different prompts.": 0 * right,
    }
    _judge([answer(pair, head) for head in heads], right, "Copy one head's z, not its layer's.", mistakes)


# Lesson 3


def direct_effect(answer: Answer, model: Model, pair: pd.Series) -> None:
    rows, heads = [dict(pair)], _telling_heads(model, pair)
    total = patch(model, rows, heads, direction="noise").to_series()
    mistakes = {"That is the total effect: no later head or MLP may see the change.": total}
    advice = "Swap the head's clean output for its corrupt one in the final stream, before the final norm."
    _judge([answer(head) for head in heads], patch_paths(model, rows, heads).to_series(), advice, mistakes)


def attribution(answer: Answer, model: Model, pair: pd.Series) -> None:
    heads, mirror = _telling_heads(model, pair), {"clean": pair.corrupt, "corrupt": pair.clean}
    right, mirrored = (
        attribute_edges(model, [row], "eap")[[f"{head}->logits" for head in heads]]
        for row in (dict(pair), dict(pair) | mirror)
    )
    mistakes = {"That is the corrupt run's gradient: take it on the clean run.": -mirrored}
    advice = "Multiply the gradient by the difference of the head's two outputs, and sum everything."
    _judge([answer(head) for head in heads], right, advice, mistakes)


def faithfulness(answer: Answer) -> None:
    circuit, full, empty = np.array([[3.0, 8.0], [2.0, 7.0], [1.0, 0.0]])
    mistakes = {
        "That averages each pair's ratio, which a small gap blows up: take the means first.": (2 + 8 / 7) / 2,
        "The empty circuit is missing: subtract it above and below the line.": 11 / 9,
        "Do not clip: a value above 1 says that the circuit left out parts that oppose the answer.": 1.0,
    }
    _judge(answer(circuit, full, empty), 10 / 8, "Return one number, a ratio of two means.", mistakes)


# Lesson 4


def discovery(answer: Answer) -> None:
    effects = pd.DataFrame([[1, 1], [-9, -7], [4, 2], [9, -8], [3, 1]], [f"a0.h{head}" for head in range(5)])
    found = answer(effects, 2)
    if found is None or len(found) != 2 or not set(found) <= set(effects.index):
        raise WrongAnswer("Return a list of `budget` names, from the table's index.")
    mistakes = {
        "That ranks by magnitude, and takes a head that opposes the answer.": [0, 1, 1, 0, 0],
        "Those are the lowest: take the largest means.": [0, 1, 0, 1, 0],
        "That ranks by one pair: average over the columns first.": [0, 0, 1, 1, 0],
    }
    _judge(effects.index.isin(list(found)), [0, 0, 1, 0, 1], "1 marks a chosen head.", mistakes)


def p_value(answer: Answer) -> None:
    controls, observed = np.array([0.0, 1.0, 2.0, 3.0]), (9.0, 2.0)
    never_zero = "Count the circuit itself, above and below the line: no finite sample shows that p is 0."
    mistakes = {
        never_zero: [0, 2 / 4],
        f"{never_zero} Count ties too.": [0, 1 / 4],
        "A control that ties with the circuit counts against it.": [1 / 5, 2 / 5],
        "That counts the controls that do worse: count those that do at least as well.": [1, 4 / 5],
    }
    right = [stats.empirical_p(value, controls) for value in observed]
    _judge([answer(value, controls) for value in observed], right, "Compare with the formula.", mistakes)


def false_discoveries(answer: Answer) -> None:
    p = np.array([0.028, 0.9, 0.001, 0.045, 0.025])
    mistakes = {
        "That is no correction: the bound depends on a p-value's rank.": 4,
        "Too strict. Take the last rank that meets its bound, even if an earlier one does not.": 1,
        "That counts the ranks that meet their bounds: all before the last of them count too.": 2,
    }
    found = answer(p.copy(), 0.05)
    if np.ndim(found) == 0 and found == 0:
        raise WrongAnswer("Sort the p-values, and count ranks from 1.")
    _judge(found, (stats.benjamini_hochberg(p) <= 0.05).sum(), "Return a count.", mistakes)


def overlap(answer: Answer) -> None:
    mistakes = {
        "That divides by the first circuit: divide by the union.": 2 / 3,
        "That divides by the second circuit: divide by the union.": 2 / 4,
        "That counts the shared heads twice in the union.": 2 / 7,
    }
    a, b = ["a0.h0", "a1.h0", "a2.h0"], ["a1.h0", "a2.h0", "a3.h0", "a4.h0"]
    _judge(answer(a, b), 2 / 5, "Use Python's sets.", mistakes)


# Lesson 5


def linear_rule(answer: Answer) -> None:
    beta, gamma, bias = torch.tensor([[1.0, 0.0], [0.0, 1.0], [8.0, 4.0]])
    weight = torch.tensor([[1.0, -3.0], [3.0, 1.0]])
    parts = torch.stack([beta, gamma]) @ weight
    mistakes = {
        "Each stream has the whole bias, so their sum has it twice: share it.": parts + bias,
        "The bias is missing: the streams must add up to the layer's output.": parts,
        "The bias is halved: share it by the streams' magnitudes.": parts + bias / 2,
        "The shares have signs: use absolute values.": parts + bias * parts / parts.sum(0),
    }
    right = [[3.0, 0.0], [9.0, 2.0]]
    _judge(answer(beta, gamma, weight, bias), right, "Share the bias feature by feature.", mistakes)


def activation_rule(answer: Answer) -> None:
    beta, gamma = torch.tensor([[1.0, 2.0], [3.0, -1.0]])
    mistakes = {
        "f(β) + f(γ) is not f(β + γ): give β what f(γ) leaves over.": [[1, 4], [9, 1]],
        "The roles are swapped: γ passes through f, and β gets the rest.": [[1, 4], [15, -3]],
        "The order is swapped: return β first.": [[9, 1], [7, 0]],
    }
    _judge(answer(beta, gamma, torch.square), [[7, 0], [9, 1]], "Return β and then γ.", mistakes)


def source(answer: Answer) -> None:
    z, mean = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]), torch.tensor([1.0, 5.0])
    right = torch.tensor([[0.0, 0.0, 2.0, -1.0, 0.0, 0.0], [1.0, 2.0, 1.0, 5.0, 5.0, 6.0]])
    mistakes = {
        "β holds the head's whole output: its mean belongs in γ.": [[0, 0, 3, 4, 0, 0], [1, 2, 0, 0, 5, 6]],
        "γ lacks the other heads: β + γ must equal z.": [right[0], [0, 0, 1, 5, 0, 0]],
        "γ still holds the head's departure from its mean: β + γ must equal z.": [right[0], z.flatten()],
    }
    _judge(answer(z.clone(), 1, mean), right, "Return β and γ, each with the heads end to end.", mistakes)


# Lesson 6


def steering(answer: Answer) -> None:
    z, towards, away_from = _random((1, 3, 4), (5, 4), (6, 4))
    vector, last = towards.mean(0) - away_from.mean(0), torch.tensor([0.0, 0.0, 1.0])[:, None]
    mistakes = {
        "That steers every token: steer the last only.": z + 2 * vector,
        "That replaces the activation: add to it.": (1 - last) * z + 2 * last * vector,
        "That steers the wrong way: subtract `away_from` from `towards`.": z - 2 * last * vector,
        "`alpha` is not used.": z + last * vector,
    }
    found = answer(z.clone(), towards, away_from, 2.0)
    _judge(found, z + 2 * last * vector, "Average over the prompts, and do not normalise.", mistakes)


def attention_mass(answer: Answer) -> None:
    row = torch.tensor([0.6, 0.1, 0.2, 0.1])
    overwritten = torch.tensor([0.6, 0.1, 0.6, 0.1])
    mistakes = {
        "The row no longer sums to 1: scale the other keys too.": overwritten,
        "Normalising afterwards changes the key's share: scale only the others.": overwritten / 1.4,
        "The other keys lost their proportions: multiply them all by one factor.": [0.4 / 3] * 2
        + [0.6, 0.4 / 3],
    }
    _judge(answer(row, 2, 0.6), [0.3, 0.05, 0.6, 0.05], "The other keys share 1 − mass.", mistakes)


def masked_step(answer: Answer) -> None:
    (start, gradient), mask = _random((4, 3), (4, 3)), torch.tensor([False, True, True, False])[:, None]

    def after(step: Answer) -> Tensor:
        weight = torch.nn.Parameter(start.clone())
        weight.grad = gradient.clone()
        step(weight, torch.optim.AdamW([weight], lr=0.1, weight_decay=0.5), mask)
        return weight.detach()

    free = after(lambda weight, optimiser, mask: optimiser.step())
    mistakes = {
        "Weight decay moves entries whose gradient is 0: put the frozen ones back after the step.": (
            torch.where(mask, free, 0.95 * start)
        ),
        "Every entry moved: the mask is not used.": free,
        "The mask is reversed: True marks what trains.": torch.where(mask, start, free),
        "Nothing moved: call `optimiser.step()`, and save a copy of the weight, not a view.": start,
    }
    _judge(after(answer), torch.where(mask, free, start), "Change `weight` in place.", mistakes)
