"""A block's weights unit by unit, so that each head or neuron can read and write on its own."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from circutils.errors import InputError
from circutils.models.blocks import Block, device_of, shape_of
from circutils.models.hooks import call, has_users_hooks
from circutils.models.kernels import linear, weights
from circutils.models.model import Model
from circutils.models.precision import half


class Wiring:
    """Views of the model's own weights. Only adapted or offloaded projections are copied."""

    def __init__(self, model: Model, block: Block) -> None:
        self.model, self.block = model, block
        self.heads = Writer(model, block, block.out, block.attention_post_norm, block.head_width)
        self.neurons = Writer(model, block, block.down, block.mlp_post_norm, 1)

    @cached_property
    def reads(self) -> list[tuple[Tensor, Tensor]]:
        """For q, k and v: matrices [heads, width, head width] and biases [heads, head width]."""
        matrices, biases = zip(*map(matrix_of, self.block.qkv), strict=True)
        parts = zip(self.block.split_qkv(list(matrices)), self.block.split_qkv(list(biases)), strict=True)
        return [(matrix.transpose(0, 1), bias) for matrix, bias in parts]

    @cached_property
    def at_zero(self) -> Tensor:
        """Every q, k and v when the block's input is zero: [inputs, head width]."""
        normed = call(
            self.block.attention_norm, torch.zeros(1, 1, self.model.width, device=self.block.device)
        )
        return torch.cat(self.block.split_qkv([linear(module, normed) for module in self.block.qkv]), 2)[0, 0]


class Writer:
    """A projection into the residual stream, whose input is made of units: heads, or neurons."""

    def __init__(self, model: Model, block: Block, projection: Any, post_norm: Any, unit_width: int) -> None:
        self.model, self.block, self.projection = model, block, projection
        self.post_norm, self.unit_width = post_norm, unit_width

    @cached_property
    def weights(self) -> tuple[Tensor, Tensor]:
        """The matrix, [units, unit width, width], and the bias that the units share."""
        matrix, bias = matrix_of(self.projection)
        if self.post_norm is not None:
            if bias.any():
                raise InputError(
                    "What one unit writes is undefined where a bias precedes a norm of the sum: remove it."
                )
            matrix = (matrix * gain(self.model, self.post_norm)).to(matrix.dtype if half() else torch.float32)
        return matrix.unflatten(0, (-1, self.unit_width)), bias.float() * self.block.multiplier

    def features(self, units: Tensor, project: Callable[[Any, Tensor], Tensor] = linear) -> Tensor:
        """The units, [..., units, unit width], scaled so that what they write is that times the matrix.

        Gemma and OLMo normalise the sum. Dividing each unit by this run's norm makes them add up to what is written.
        """
        if self.post_norm is not None:
            return (
                units * inverse_scale(self.post_norm, project(self.projection, units.flatten(-2)))[..., None]
            )
        return units if self.block.multiplier == 1 else units * self.block.multiplier

    def outputs(self, features: Tensor, units: Tensor | slice = slice(None)) -> Tensor:
        """What these units write, [units, tokens, width], in the precision of `features`."""
        return features.flatten(0, -3).transpose(0, 1)[units] @ like(self.weights[0], features)[units]


def like(weight: Tensor, x: Tensor) -> Tensor:
    """A weight in the precision of `x`."""
    precision = half()
    return precision.weight(weight) if precision and x.dtype == precision.dtype else weight.to(x.dtype)


@torch.no_grad()
def matrix_of(projection: nn.Module) -> tuple[Tensor, Tensor]:
    """A projection's matrix, [in, out], and bias. One with an adapter or a hook is read off its outputs."""
    if parameters := weights(projection):
        weight, bias = parameters
        return weight.T, weight.new_zeros(len(weight)) if bias is None else bias
    width, device = shape_of(projection)[1], device_of(projection)
    outputs = call(projection, torch.eye(width + 1, width, device=device)[None])[0]
    matrix, bias = outputs[:-1] - outputs[-1], outputs[-1]
    if has_users_hooks(projection):
        probe = 3 * torch.randn(1, 8, width, generator=torch.Generator().manual_seed(0)).to(device)
        found = call(projection, probe)
        if (found - (probe @ matrix + bias)).norm() > 1e-3 * found.norm():
            raise InputError(
                "A hook makes a projection nonlinear, so its heads cannot be taken apart: remove it."
            )
    return matrix, bias


def gain(model: Model, norm: Any) -> Tensor:
    """What a norm multiplies by, in float32."""
    if has_users_hooks(norm):
        raise InputError(
            "This method works from the formula of each norm, and would miss a hook on one: remove it."
        )
    weight = (
        norm._hf_hook.weights_map["weight"]
        if norm.weight.is_meta and "_hf_hook" in vars(norm)
        else norm.weight
    )
    return weight.detach().float().to(device_of(norm)) + model.architecture.gain_offset


def centred(norm: Any, x: Tensor) -> Tensor:
    """Without its mean, if the norm takes that away."""
    return x - x.mean(-1, keepdim=True) if isinstance(norm, nn.LayerNorm) else x


def inverse_scale(norm: Any, centred: Tensor) -> Tensor:
    """1 / σ of a norm, [..., 1], for an input that it would not shift."""
    epsilon = getattr(norm, "eps", None) or norm.variance_epsilon
    return (centred.square().mean(-1, keepdim=True) + epsilon).rsqrt()
