"""A block's attention weights, head by head, so that each head can read and write on its own."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from circutils.engine.forward import project
from circutils.errors import InputError
from circutils.models.architectures import Block
from circutils.models.kernels import linear, weights
from circutils.models.model import Model


class Wiring:
    """Views of the model's own weights. Only adapted or offloaded projections are copied."""

    def __init__(self, model: Model, block: Block) -> None:
        self.model, self.block = model, block

    def matrix(self, module: nn.Module, width: int) -> tuple[Tensor, Tensor]:
        """A projection's matrix, [in, out], and bias. One with an adapter or a hook is read off its outputs."""
        if parameters := weights(module):
            weight, bias = parameters
            return weight.T, weight.new_zeros(len(weight)) if bias is None else bias
        with torch.no_grad():
            dtype = next(module.parameters()).dtype
            outputs = module(torch.eye(width + 1, width, dtype=dtype, device=self.block.device)[None])[0]
        return outputs[:-1] - outputs[-1], outputs[-1]

    @cached_property
    def reads(self) -> list[tuple[Tensor, Tensor]]:
        """For q, k and v: matrices [heads, width, head width] and biases [heads, head width]."""
        matrices, biases = zip(
            *(self.matrix(module, self.model.width) for module in self.block.qkv), strict=True
        )
        parts = zip(self.block.split_qkv(list(matrices)), self.block.split_qkv(list(biases)), strict=True)
        return [(matrix.transpose(0, 1), bias) for matrix, bias in parts]

    @cached_property
    def at_zero(self) -> Tensor:
        """Every q, k and v when the block's input is zero: [inputs, head width]."""
        zero = torch.zeros(1, 1, self.model.width, dtype=self.model.dtype, device=self.block.device)
        return torch.cat(project(self.block, zero), dim=2)[0, 0]

    @cached_property
    def writes(self) -> tuple[Tensor, Tensor]:
        """The output matrix, [heads, head width, width], and the bias that the heads share."""
        matrix, bias = self.matrix(self.block.out, self.model.n_heads * self.model.head_width)
        if self.block.attention_post_norm is not None:
            if bias.any():
                raise InputError(
                    "Edges are undefined where a bias precedes the norm of the heads' output: remove it."
                )
            matrix = matrix * self.gain(self.block.attention_post_norm).to(matrix)
        return matrix.unflatten(0, (self.model.n_heads, -1)), bias

    def gain(self, norm: Any) -> Tensor:
        """What a norm multiplies by, in float32."""
        weight = norm._hf_hook.weights_map["weight"] if norm.weight.is_meta else norm.weight
        return weight.detach().float().to(self.block.device) + self.model.architecture.gain_offset

    def features(self, z: Tensor) -> Tensor:
        """The heads' z, scaled so that their outputs are linear in it.

        Gemma normalises the heads' sum. Dividing each by this run's norm makes them add up to what is written.
        """
        if (norm := self.block.attention_post_norm) is None:
            return z
        return z * inverse_scale(norm, linear(self.block.out, z.flatten(-2)).float())[..., None].to(z)

    def outputs(self, features: Tensor, heads: Tensor | slice = slice(None)) -> Tensor:
        """What these heads write, [heads, tokens, width], from features [rows, columns, all heads, head width]."""
        return features.flatten(0, 1).transpose(0, 1)[heads] @ self.writes[0][heads]


def inverse_scale(norm: Any, centred: Tensor) -> Tensor:
    """1 / σ of a norm, [..., 1], for an input that it would not shift."""
    return (
        centred.square().mean(-1, keepdim=True) + (getattr(norm, "eps", None) or norm.variance_epsilon)
    ).rsqrt()
