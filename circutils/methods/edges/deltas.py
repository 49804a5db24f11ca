"""Each source's departure from the absent run, in one buffer, from which destinations take weighted sums.

Autograd cannot follow writes into a shared buffer, and a new concatenation for each layer would be kept for the backward
pass, at a cost that grows with the square of the depth. So gradients collect in a second buffer, and a token that
threads through every write and read makes the backward pass visit them in order.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from circutils.models.kernels import contract
from circutils.models.memory import buffer


@dataclass
class _Store:
    """Apart from `Deltas`, whose token the graph would otherwise hold in a circle."""

    values: Tensor
    by_token: bool

    def weighted(self, weights: Tensor) -> Tensor:
        rows = self.values[: weights.shape[2]]
        if not self.by_token:
            return contract(weights[0], rows.T)
        return (weights @ _in_parts(rows, len(weights))).transpose(0, 1).flatten(1)

    @cached_property
    def gradient(self) -> Tensor:
        return buffer(self.values, *self.values.shape).zero_()


class Deltas:
    """Space for `n_sources` rows, each as large as `like`."""

    def __init__(self, like: Tensor, n_sources: int, differentiable: bool, by_token: bool) -> None:
        self.store, self.n_written = _Store(buffer(like, n_sources, like.numel()), by_token), 0
        self.token = like.new_zeros((), requires_grad=True) if differentiable else None

    def append(self, rows: Tensor) -> None:
        own = slice(self.n_written, self.n_written + len(rows))
        self.store.values[own] = rows.detach()
        self.n_written = own.stop
        if self.token is not None:
            self.token = _Append.apply(self.token, rows, self.store, own)

    def weighted(self, weights: Tensor) -> Tensor:
        """`weights`, [pairs or 1, destinations, sources so far], times the rows.

        The pairs' weights are all equal: their axis only keeps their gradients apart. If `by_token`, the first axis is
        the tokens, and each has weights of its own.
        """
        if self.token is not None:
            return _Weighted.apply(self.token, weights, self.store)
        return self.store.weighted(weights)


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, token: Tensor, rows: Tensor, store: _Store, own: slice) -> Tensor:
        context.store, context.own = store, own
        return token.clone()

    @staticmethod
    def backward(context: Any, of_token: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return of_token, context.store.gradient[context.own], None, None


class _Weighted(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, token: Tensor, weights: Tensor, store: _Store) -> Tensor:
        context.store = store
        context.save_for_backward(weights)
        return store.weighted(weights.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (weights,), store = context.saved_tensors, context.store
        n_parts, _, n_sources = weights.shape
        by_part, values = _in_parts(gradient, n_parts), _in_parts(store.values[:n_sources], n_parts)
        if store.by_token:
            _in_parts(store.gradient[:n_sources], n_parts).add_(weights.mT @ by_part)
        else:
            store.gradient[:n_sources].addmm_(weights[0].T, gradient)
        return gradient.new_zeros(()), by_part @ values.mT, None


def _in_parts(rows: Tensor, n: int) -> Tensor:
    """A view with the pairs or tokens first."""
    return rows.unflatten(1, (n, -1)).transpose(0, 1)
