"""Learn a ranking of parts, edges or neurons, whose best few reproduce the model's metric on every pair.

1. Start each part's score at −log of its rank under attribution.
2. Each step, draw a size k, and run the circuit of the k best parts on a few pairs.
3. Estimate what switching each part would do to each pair's Huber distance from the full model's metric. The slope of
   that distance is taken half-way through the switch, or a strong part would be dropped to mend a slight overshoot.
4. Move the scores near the k-th by that, with Adam. Its ε is large, so parts with tiny gradients stay where they are.
5. Average the late scores.

Related work: Edge Pruning (arXiv 2406.16778) and MAttr (arXiv 2609.25518).
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.checking import reading
from circutils.errors import InputError
from circutils.methods.activations import measure
from circutils.methods.circuits.minibatches import Minibatches, Rows
from circutils.methods.paired import Pairs
from circutils.progress import progress
from circutils.results.scores import Scores, ranked

STEPS = 400
START_PAIRS = 96  # for the first ranking
_TEMPERATURE, _LEARNING_RATE, _HUBER = 0.5, 0.25, 0.25
_OUT_OF_REACH, _PULL = 100.0, 0.03
_MOBILE = 3  # times the typical size: how many parts move at half of Adam's speed or more


class Rules(NamedTuple):
    """For a search at spans. It also pulls the circuit's mean to the model's, which swaps do for a plain circuit."""

    pinned: Tensor  # these parts stay in the circuit
    signs: Tensor  # a part counts as harmful while its effect in the circuit has the opposite one


def sizes_around(size: int) -> tuple[int, int]:
    return max(1, size // 3), max(1, 4 * size)


def expect_plan(sizes: tuple[int, int], steps: int) -> None:
    if not 1 <= sizes[0] <= sizes[1] or steps < 0:
        raise InputError(
            f"Cannot learn sizes {sizes} in {steps} steps: give a rising pair of sizes from 1, and 0 or more steps."
        )


@torch.inference_mode(False)  # or a caller in that mode would make scores that cannot be updated
def train(
    minibatches: Minibatches[Any],
    start: Scores,
    sizes: tuple[int, int],
    steps: int,
    seed: int,
    rules: Rules | None = None,
) -> Tensor:
    """The mean of the scores over the second half of learning."""
    task, rng = minibatches.task, np.random.default_rng(seed)
    ranks = np.argsort(ranked(start.unsigned(), "magnitude")[0])
    scores = -torch.from_numpy(1 + ranks).float().log()
    if rules:
        scores[rules.pinned] += _OUT_OF_REACH
    optimiser = torch.optim.Adam([scores], lr=_LEARNING_RATE)
    n_mobile = min(round(_MOBILE * math.sqrt(sizes[0] * sizes[1])), len(scores))
    late = torch.zeros_like(scores)
    with reading(task.model, task.examples):
        gap, shortfall = _gap(task, seed), 0.0
        for step in progress(range(steps), "step"):
            k = min(round(math.exp(rng.uniform(*np.log(sizes)))), len(scores) - 1)
            best = scores.topk(k + 1)
            is_in = torch.zeros(len(scores), dtype=torch.bool).index_fill(0, best.indices[:k], True)
            costs, effects, distance = _costs(minibatches, minibatches.draw(rng), is_in, gap)
            if rules:
                shortfall = float(np.clip(shortfall - _PULL * distance, -_HUBER, _HUBER))
                costs -= shortfall * effects
                costs = torch.where(effects * rules.signs < 0, costs.abs(), costs)
            gate = torch.sigmoid((scores - best.values[-2:].mean()) / _TEMPERATURE)
            nearness = gate * (1 - gate)
            common = (nearness * costs).sum() / nearness.sum()  # which would move all scores together
            scores.grad = nearness * (costs - common)
            optimiser.param_groups[0] |= {
                "lr": _LEARNING_RATE * (1 - step / steps),
                "eps": _typical_gradient(optimiser, scores, step, n_mobile),
            }
            optimiser.step()
            late += scores * (step >= steps // 2)
    return late / (steps - steps // 2) if steps else scores


def _costs(
    minibatches: Minibatches[Any], parts: list[Rows], is_in: Tensor, gap: float
) -> tuple[Tensor, Tensor, float]:
    """The batch's means of each part's loss with it less that without it, of its effect, and of the circuit's distance."""
    (costs, effects), total, n = torch.zeros(2, len(is_in)), 0.0, sum(map(len, parts))
    for rows in parts:
        distance, slopes = (x / gap for x in minibatches.linearised(rows, is_in.numpy()))
        half_way = distance + slopes * (0.5 - is_in.float())
        costs += (half_way.clamp(-_HUBER, _HUBER) * slopes).sum(0)
        effects += slopes.sum(0)
        total += float(distance.sum())
    return costs / n, effects / n, total / n


def _typical_gradient(optimiser: torch.optim.Adam, scores: Tensor, step: int, rank: int) -> float:
    """The size of the `rank`-th largest gradient, as Adam has it."""
    assert scores.grad is not None
    decay = optimiser.defaults["betas"][1]
    squares = optimiser.state[scores]["exp_avg_sq"] / (1 - decay**step) if step else scores.grad.square()
    return max(float(squares.topk(rank).values[-1].sqrt()), 1e-12)


def sample(task: Pairs, n: int, seed: int) -> pd.DataFrame:
    return task.table.sample(min(n, len(task.table)), random_state=seed)


def _gap(task: Pairs, seed: int) -> float:
    """The typical distance between the clean and the corrupt run's metric, which scales the loss."""
    pairs = sample(task, START_PAIRS // 3, seed)
    corrupt = measure(task.model, pairs, task.metric, side="corrupt")
    clean = 0 if task.metric.needs_clean else measure(task.model, pairs, task.metric)
    return max(float((clean - corrupt).abs().mean()), 1e-9)
