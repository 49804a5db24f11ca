"""The training loop: AdamW at a rate that falls linearly to 0, with gradients clipped to norm 1."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from circutils.errors import InputError
from circutils.methods.tuning.trainees import Trainee
from circutils.models.memory import buffer
from circutils.models.precision import autocast
from circutils.progress import progress


@dataclass(frozen=True)
class Schedule:
    epochs: int
    learning_rate: float
    batch_size: int
    weight_decay: float
    seed: int

    def __post_init__(self) -> None:
        if min(self.epochs, self.batch_size) < 1 or not self.learning_rate > 0:
            raise InputError("epochs, batch_size and learning_rate must all be above 0.")


def optimise(
    trainee: Trainee, n_rows: int, parts: Callable[[np.ndarray], Iterable[Tensor]], schedule: Schedule
) -> list[float]:
    """Train on shuffled batches of row numbers, whose loss is the sum of their `parts`. Returns each step's loss."""
    rate, rng, losses = schedule.learning_rate, np.random.default_rng(schedule.seed), []
    optimiser = torch.optim.AdamW(trainee.parameters, rate, weight_decay=schedule.weight_decay, fused=True)
    optimiser.state.update(_first_state(trainee.parameters))
    # Batches of one size, give or take a row: Adam would give a small last batch a whole step.
    steps = [
        rows
        for _ in range(schedule.epochs)
        for rows in np.array_split(rng.permutation(n_rows), math.ceil(n_rows / schedule.batch_size))
    ]
    with torch.enable_grad(), autocast(trainee.model, torch.float32):  # whatever context the caller is in
        for rows in progress(steps, "step"):
            losses.append(0.0)
            for loss in parts(rows):
                loss.backward()
                losses[-1] += loss.item()
            if not torch.nn.utils.clip_grad_norm_(trainee.parameters, 1.0).isfinite():
                raise InputError(
                    f"Training diverged at step {len(losses)}: use a learning_rate below {rate:g}."
                )
            optimiser.param_groups[0]["lr"] = rate * (1 - (len(losses) - 1) / len(steps))
            optimiser.step()
            optimiser.zero_grad()
    return losses


def _first_state(parameters: list[Tensor]) -> dict[Tensor, dict[str, Tensor]]:
    """The zeros that AdamW starts from, in one buffer for each device. Its own take longer to make than a short tuning."""
    state = {}
    for device in {p.device for p in parameters}:
        own = [p for p in parameters if p.device == device]
        sizes = [p.numel() for p in own]
        for p, moments in zip(own, buffer(own[0], 2, sum(sizes)).zero_().split(sizes, 1), strict=True):
            first, second = (moment.as_strided(p.shape, p.stride()) for moment in moments)
            state[p] = {"step": p.new_zeros(()), "exp_avg": first, "exp_avg_sq": second}
    return state
