"""The rules of contextual decomposition: how each operation passes on the relevant stream β.

The background is never stored: γ is the true activation minus β. A rule is made from an operation's true input
x, [rows, 1, ...], and comes with its true output. It then maps β of many sources, [rows, sources, ...].
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from circutils.engine.attention import cap
from circutils.engine.batching import Batch
from circutils.engine.forward import Plan
from circutils.models.blocks import device_of
from circutils.models.hooks import call
from circutils.models.kernels import activate, linear, matmul
from circutils.models.model import Model
from circutils.models.wiring import Wiring, centred, gain, inverse_scale, matrix_of

type Rule = Callable[[Tensor], Tensor]


class Rules(NamedTuple):
    """Where the original's rules are followed. `decompose` explains each."""

    separate: bool
    sign_step: bool
    split_biases: bool


def _share(relevant: Tensor, total: Tensor) -> Tensor:
    """The part of a bias that goes with the relevant stream."""
    size = relevant.abs()
    return size / (total - relevant).abs_().add_(size).add_(1e-8)


def magnitude(relevant: Tensor, total: Tensor) -> Tensor:
    return relevant.abs().sum(-1) / ((total - relevant).abs().sum(-1) + 1e-8)


def _linear(module: nn.Module, x: Tensor, split: bool) -> tuple[Tensor, Rule]:
    y, bias = linear(module, x), linear(module, x.new_zeros(1, 1, 1, x.shape[-1]))
    unbiased = y - bias

    def rule(beta: Tensor) -> Tensor:
        product = linear(module, beta) - bias
        return product.addcmul_(bias, _share(product, unbiased)) if split else product

    return y, rule if bias.any() else partial(linear, module)


def _norm(model: Model, split: bool, norm: Any, x: Tensor) -> tuple[Tensor, Rule]:
    """Both streams are divided by the true run's σ."""
    if norm is None:
        return x, lambda beta: beta
    factor = gain(model, norm).to(x.device) * inverse_scale(norm, centred(norm, x))
    bias = call(norm, torch.zeros_like(x))

    def rule(beta: Tensor) -> Tensor:
        scaled = factor * centred(norm, beta)
        return scaled + bias * _share(beta, x) if split else scaled

    return call(norm, x), rule


def _same_sign(beta: Tensor, total: Tensor) -> Tensor:
    """Where the streams have opposite signs, the larger takes the total."""
    return beta.clamp(total.clamp(max=0), total.clamp(min=0))


class Layer:
    """One block's rules, for its true input `x` and its heads' true output `z`."""

    def __init__(self, wiring: Wiring, x: Tensor, z: Tensor, rules: Rules) -> None:
        self.wiring, self.z, self.separate = wiring, z, rules.separate
        self.signed = _same_sign if rules.sign_step else lambda beta, total: beta
        block, norm = wiring.block, partial(_norm, wiring.model, rules.split_biases)
        affine = partial(_linear, split=rules.split_biases)

        normed, self.attention_norm = norm(block.attention_norm, x)
        projected, self.projections = zip(*(affine(module, normed) for module in block.qkv), strict=True)
        parts = zip((block.q_norm, block.k_norm, None), block.split_qkv(list(projected)), strict=True)
        self.qkv, self.qkv_norms = zip(*(norm(*part) for part in parts), strict=True)
        self.bare = copy(block)  # for `attend`, after the rules have done the norms
        self.bare.q_norm = self.bare.k_norm = None

        self.written, self.out = affine(block.out, z.flatten(-2))
        written, self.attention_post_norm = norm(block.attention_post_norm, self.written)
        normed, self.mlp_norm = norm(block.mlp_norm, x if block.parallel else x + block.multiplier * written)
        self.projected, self.projections_in = zip(
            *(affine(m, normed) for m in (block.gate, block.up) if m is not None), strict=True
        )
        self.opened, *self.raised = self._halves(list(self.projected))
        self.active = activate(block.activation, self.opened)
        hidden = self.active * self.raised[0] if self.raised else self.active
        self.lowered, self.down = affine(block.down, hidden)
        mlp, self.mlp_post_norm = norm(block.mlp_post_norm, self.lowered)
        self.output = x + block.multiplier * (written + mlp)

    def _halves(self, projected: list[Tensor]) -> list[Tensor]:
        """What goes into the activation and, in a gated MLP, what that is multiplied by."""
        return list(projected[0].chunk(2, -1)) if self.wiring.block.table.gate_in_up else projected

    def heads(self, beta: Tensor, plan: Plan) -> Tensor:
        """β of the heads' output, [rows, sources, columns, heads, head width], from β of the block's input."""
        normed = self.attention_norm(beta)
        parts = self.bare.split_qkv([rule(normed) for rule in self.projections])
        parts = [rule(part) for rule, part in zip(self.qkv_norms, parts, strict=True)]
        if not self.separate:  # β is what the background's own attention leaves over
            parts = [total - part for total, part in zip(self.qkv, parts, strict=True)]
        z = plan.attend(self.bare, parts)
        return z if self.separate else self.z - z

    def finish(self, beta: Tensor, heads: Tensor) -> Tensor:
        """β of the block's output, from β of its input and of its heads."""
        block = self.wiring.block
        middle = torch.add(
            beta, self.attention_post_norm(self.out(heads.flatten(-2))), alpha=block.multiplier
        )
        normed = self.mlp_norm(beta.expand_as(middle) if block.parallel else middle)
        opened, *raised = self._halves([rule(normed) for rule in self.projections_in])
        hidden = self.active - activate(block.activation, self.opened - self.signed(opened, self.opened))
        if raised:  # each stream gets its own product and half of the two mixed ones
            up = self.signed(raised[0], self.raised[0])
            hidden = hidden.mul_(self.raised[0] / 2).addcmul_(up, self.active, value=0.5)
        mlp = self.mlp_post_norm(self.signed(self.down(hidden), self.lowered))
        return self.signed(torch.add(middle, mlp, alpha=block.multiplier), self.output)

    def head_directions(self, direction: Tensor) -> Tensor:
        """For each head, what z must be multiplied by to give its output along `direction`: [rows, heads, head width]."""
        block, matrix = self.wiring.block, self.wiring.heads.weights[0]
        found = matmul(direction.to(self.z.device), matrix.flatten(0, 1)).unflatten(1, matrix.shape[:2])
        norm = block.attention_post_norm
        return found * (block.multiplier if norm is None else inverse_scale(norm, self.written[:, :, -1]))


class Labels:
    """The readout, for the first tokens of a batch's answers and distractors."""

    def __init__(self, model: Model, batch: Batch, split: bool) -> None:
        self.split = split
        self.model, self.norm = model, model.part("final_norm")
        matrix, bias = matrix_of(model.module.get_output_embeddings())
        ids, sides = batch.targets[:, :, 0].to(matrix.device), batch.sides.to(matrix.device)
        self.rows, self.bias = matrix.T[ids].float(), bias[ids][:, None].float()
        self.rows /= getattr(model.config, "logits_scaling", 1.0)
        self.real = sides[:, None] != 0
        self.weights = sum(side * (sides == side) / (sides == side).sum(1, keepdim=True) for side in (1, -1))
        self.direction = nn.functional.normalize(torch.einsum("rc,rcw->rw", self.weights, self.rows), dim=-1)

    def scores(self, x: Tensor, beta: Tensor) -> Tensor:
        """The directional and magnitude scores, [2, sources, rows], from the last residual stream."""
        x, rule = _norm(self.model, self.split, self.norm, x.to(device_of(self.norm)))
        total, relevant = (part.to(self.rows.device) @ self.rows.mT for part in (x, rule(beta.to(x.device))))
        total, relevant = total + self.bias, relevant + self.split * self.bias * _share(relevant, total)
        if limit := getattr(self.model.module.config, "final_logit_softcapping", None):
            total, relevant = cap(total, limit), cap(total, limit) - cap(total - relevant, limit)
        directional = torch.einsum("rsc,rc->rs", relevant, self.weights)
        return torch.stack([directional, magnitude(relevant * self.real, total * self.real)]).mT
