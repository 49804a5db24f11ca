"""The forward pass: one loop over a model's blocks, and the plan that says what happens along the way.

Activations are [rows, copies, columns, ...]. Each copy is the same columns under another edit. A tensor that is the same
for all copies has one, and broadcasts.
"""

from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from circutils.engine.attention import KeysValues, attend
from circutils.engine.frames import Frame
from circutils.errors import InputError
from circutils.models import kernels
from circutils.models.blocks import Block
from circutils.models.hooks import call, call_around, is_replaced
from circutils.sites import Point

type Past = Mapping[tuple[str, int], KeysValues]  # by stack and layer
type Base = Mapping[
    Any, tuple[Tensor, Tensor]
]  # each projection's recorded input and output, in half precision


def run_blocks(blocks: Sequence[Block], x: Tensor, plan: Plan) -> Tensor:
    """The residual stream after the last block."""
    for block in blocks:
        x = plan.join_before(block.stack, block.layer, x).to(block.device)
        x = plan.tap((block.stack, block.layer, "resid"), x)
        z = plan.heads(block, x)
        x, z = plan.join_after(block, x, z)
        z = plan.tap((block.stack, block.layer, "z"), z)
        middle = plan.norm(block.attention_sum_norm, x + plan.write_heads(block, z))
        if block.has_mlp:
            mlp = plan.mlp(block, x if block.parallel else middle)
            middle = plan.norm(block.mlp_sum_norm, middle + mlp)
        x = middle
    stack = plan.frame.stack
    end = plan.frame.model.attention[stack][0]
    return plan.tap((stack, end, "resid"), plan.join_before(stack, end, x))


class Plan:
    """A plain pass over a frame. Recording, replaying, tracing and training each change a few of its steps.

    `at` is called with the activation at each of `points`, as [rows, copies, columns, units, width].
    """

    points: Container[Point] = ()

    def __init__(
        self, frame: Frame, past: Past | None = None, base: Base | None = None, memory: Tensor | None = None
    ) -> None:
        self.frame, self.past, self.base = frame, past or {}, base or {}
        self.memory = memory  # the encoder's output

    def at(self, point: Point, value: Tensor) -> Tensor:
        """The activation to go on with."""
        return value

    def join_before(self, stack: str, layer: int, x: Tensor) -> Tensor:
        """The stream that enters a block. Copies may join here."""
        return x

    def join_after(self, block: Block, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The stream and the heads' output after attention. Copies may join here, and columns may leave."""
        return x, z

    def tap(self, point: Point, value: Tensor) -> Tensor:
        if point not in self.points:
            return value
        if value.ndim == 5:
            return self.at(point, value)
        axis = -1 if point[2] == "neuron" else -2  # many units of width 1, or one wide unit
        return self.at(point, value.unsqueeze(axis)).squeeze(axis)

    def norm(self, module: Any, x: Tensor) -> Tensor:
        return x if module is None else call(module, x)

    def linear(self, module: Any, x: Tensor, activation: Any = None) -> Tensor:
        if module not in self.base:
            return kernels.linear(module, x, activation)
        recorded_x, recorded_y = self._recorded(module, x)
        return kernels.activate(activation, kernels.linear_from(module, x - recorded_x, recorded_y))

    def _recorded(self, module: Any, x: Tensor) -> list[Tensor]:
        return [part[:, :, -x.shape[2] :] for part in self.base[module]]

    def heads(self, block: Block, x: Tensor) -> Tensor:
        """Each head's output z, [rows, copies, columns, heads, head width]."""
        return self.attend(block, self.project(block, x))

    def project(self, block: Block, x: Tensor) -> list[Tensor]:
        """Queries, keys and values, before any norm or rotation."""
        normed = self.norm(block.attention_norm, x)
        inputs: list[Any] = (
            [normed, self.memory, self.memory] if block.stack == "c" else [normed] * len(block.qkv)
        )
        return block.split_qkv(list(map(self.linear, block.qkv, inputs, strict=True)))

    def attend(self, block: Block, qkv: list[Tensor]) -> Tensor:
        def tap(kind: str, value: Tensor) -> Tensor:
            return self.tap((block.stack, block.layer, kind), value)

        q, k, v = map(tap, "qkv", qkv, strict=True)
        if block.q_norm is not None:
            q, k = self._norm_heads(block, block.q_norm, q), self._norm_heads(block, block.k_norm, k)
        if block.rotates:
            q, k = self.frame.rotate(block, q), self.frame.rotate(block, k)
        watched = any((block.stack, block.layer, kind) in self.points for kind in ("scores", "pattern"))
        return attend(block, self.frame, q, self.keys_values(block, k, v), tap if watched else None)

    def _norm_heads(self, block: Block, module: Any, x: Tensor) -> Tensor:
        if block.table.norms_across_heads:
            return self.norm(module, x.flatten(-2)).view_as(x)
        if hasattr(module, "norms"):  # StableLM has one for each head
            return torch.stack(list(map(self.norm, module.norms, x.unbind(-2), strict=True)), -2)
        return self.norm(module, x)

    def keys_values(self, block: Block, k: Tensor, v: Tensor) -> list[KeysValues]:
        """All that the heads read: any past, and then these."""
        n_past = self.frame.n_past
        if block.stack == "c" or not n_past:
            return [(k, v)]
        past_k, past_v = self.past[block.stack, block.layer]
        return [(past_k[:, :, :n_past], past_v[:, :, :n_past]), (k, v)]

    def write_heads(self, block: Block, z: Tensor) -> Tensor:
        written = self.norm(block.attention_post_norm, self.linear(block.out, z.flatten(-2)))
        return written if block.multiplier == 1 else written * block.multiplier

    def mlp(self, block: Block, x: Tensor) -> Tensor:
        """What the MLP adds to the stream."""
        normed = self.norm(block.mlp_norm, self.tap((block.stack, block.layer, "mlp_in"), x))
        if block.mlp is None:
            out = self._dense(block, normed)
        elif block.n_neurons and not is_replaced(block.mlp):
            out = call_around(block.mlp, normed, partial(self._dense, block))
        elif (block.stack, block.layer, "neuron") in self.points:
            raise InputError(
                f"The MLP of layer {block.layer} has another `forward`, which hides its neurons: restore it."
            )
        else:
            out = call(block.mlp, normed)
        out = self.norm(block.mlp_post_norm, out)
        return self.tap(
            (block.stack, block.layer, "mlp"), out if block.multiplier == 1 else out * block.multiplier
        )

    def _dense(self, block: Block, normed: Tensor) -> Tensor:
        neurons = self.tap((block.stack, block.layer, "neuron"), self.neurons(block, normed))
        if block.down not in self.base or neurons.requires_grad:
            return self.linear(block.down, neurons)
        # The widest tensor of the pass is not read again, so its difference can take its place.
        recorded_x, recorded_y = self._recorded(block.down, neurons)
        return kernels.linear_from(block.down, neurons.sub_(recorded_x), recorded_y)

    def neurons(self, block: Block, normed: Tensor) -> Tensor:
        if block.table.gate_in_up:
            gate, up = self.linear(block.up, normed).chunk(2, -1)
            return self.gated(self.activate(block, gate), up)
        if block.gate is None:
            return self.activated(block, block.up, normed)
        return self.gated(self.activated(block, block.gate, normed), self.linear(block.up, normed))

    def activated(self, block: Block, module: Any, x: Tensor) -> Tensor:
        return self.linear(module, x, block.activation)

    def activate(self, block: Block, x: Tensor) -> Tensor:
        return kernels.activate(block.activation, x)

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return gate * up
