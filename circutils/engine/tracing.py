"""Plans that keep activations for a backward pass: with plain gradients, or by RelP's rules."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from circutils.engine.forward import Past, Plan, run_blocks
from circutils.engine.frames import Frame
from circutils.engine.recording import Recording
from circutils.models import kernels
from circutils.models.blocks import Block
from circutils.models.wiring import centred, gain, inverse_scale
from circutils.sites import Point


class Trace(Plan):
    """After `run`, a gradient can be taken at each of `values`."""

    def __init__(self, frame: Frame, past: Past, points: Collection[Point]) -> None:
        super().__init__(frame, past)
        self.points, self.values = set(points), dict[Point, Tensor]()

    @torch.enable_grad()
    def run(self, x: Tensor) -> Tensor:
        return run_blocks(self.frame.model.blocks(), x.detach().requires_grad_(), self)

    def at(self, point: Point, value: Tensor) -> Tensor:
        self.values[point] = value
        return value


class Between(Trace):
    """Copies that start these `shares` of the way from one recorded run to another.

    A projection is linear, so the same mixture of its recorded inputs and outputs is a run to measure from. In half
    precision, only the small departure from that is multiplied.
    """

    def __init__(
        self, frame: Frame, ends: tuple[Recording, Recording], shares: Tensor, points: Collection[Point]
    ) -> None:
        super().__init__(frame, ends[0].keys_values, points)
        self.ends, self.shares = ends, shares.view(1, -1, 1, 1)

    def mix(self, start: Tensor, end: Tensor) -> Tensor:
        return torch.addcmul(start, end - start, self.shares.to(start))

    def linear(self, module: Any, x: Tensor, activation: Any = None) -> Tensor:
        if module not in self.ends[0].base:
            return super().linear(module, x, activation)
        mixed_x, mixed_y = map(self.mix, *(end.base[module] for end in self.ends), strict=True)
        return kernels.activate(activation, kernels.linear_from(module, x - mixed_x, mixed_y))


class Detached(Trace):
    """No gradient passes through attention."""

    def heads(self, block: Block, x: Tensor) -> Tensor:
        with torch.no_grad():
            z = super().heads(block, x)
        return z.requires_grad_()


class RelP(Trace):
    """The same forward pass, with the backward one of relevance patching (arXiv 2508.21258).

    A norm's scale is a constant, an activation's slope is f(x) / x, and each side of gate × up gets half.
    """

    def norm(self, module: Any, x: Tensor) -> Tensor:
        if module is None:
            return x
        shifted = centred(module, x)
        with torch.no_grad():
            value = super().norm(module, x)
            factor = gain(self.frame.model, module) * inverse_scale(module, shifted)
        return _Sloped.apply(shifted, value, factor)

    def activated(self, block: Block, module: Any, x: Tensor) -> Tensor:
        return self.activate(block, self.linear(module, x))

    def activate(self, block: Block, x: Tensor) -> Tensor:
        value = super().activate(block, x.detach())
        return _Sloped.apply(x, value, (value / x.detach()).nan_to_num_(0.5))

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        product = gate * up
        return _Sloped.apply(product, product.detach(), product.new_tensor(0.5))


class _Sloped(torch.autograd.Function):
    """`value`, with the gradient of `slope * x`."""

    @staticmethod
    def forward(context: Any, x: Tensor, value: Tensor, slope: Tensor) -> Tensor:
        context.save_for_backward(slope)
        return value.view_as(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.saved_tensors[0], None, None
