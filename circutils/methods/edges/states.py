"""A run stage by stage: what each source wrote, and what each destination read."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from circutils.engine.forward import Frame, KeysValues, attend, project, run_mlp, write_heads
from circutils.engine.replay import Recording
from circutils.methods.edges.wiring import Wiring


@dataclass
class State:
    """A run at the columns that edges can change."""

    written: dict[int, Tensor]  # the embedding, the heads' features, or an MLP's output
    streams: dict[int, Tensor]  # the residual stream that the stage reads
    heads: list[Tensor] = field(default_factory=list)  # each layer's z
    qkv: dict[int, list[Tensor]] = field(default_factory=dict)  # of `streams`, filled on demand

    @property
    def last(self) -> Tensor:
        """What `logits` reads."""
        return self.streams[max(self.streams)]

    def projected(self, wiring: Wiring, stage: int) -> list[Tensor]:
        if stage not in self.qkv:
            with torch.no_grad():
                self.qkv[stage] = project(wiring.block, self.streams[stage])
        return self.qkv[stage]


def recorded(wirings: list[Wiring], run: Recording) -> State:
    state = State({-1: run.residuals[0]}, {2 * len(wirings): run.residuals[-1]}, run.activations.heads)
    for layer, (wiring, z, mlp) in enumerate(zip(wirings, *run.activations, strict=True)):
        x, mlp = run.residuals[layer], mlp[:, :, 0]
        state.written |= {2 * layer: wiring.features(z), 2 * layer + 1: mlp}
        middle = x if wiring.block.parallel else run.residuals[layer + 1].to(x.device) - mlp
        state.streams |= {2 * layer: x, 2 * layer + 1: middle}
    return state


@torch.enable_grad()
def traced(
    wirings: list[Wiring], frame: Frame, past: list[KeysValues | None], x: Tensor, detach: bool = False
) -> State:
    """Run on from the embedding `x`, so that `heads`, `qkv` and the MLPs' and logits' streams have gradients.

    With `detach`, none passes through attention.
    """
    state, x = State({-1: x}, {}), x.detach().requires_grad_()
    for layer, wiring in enumerate(wirings):
        block, x = wiring.block, x.to(wiring.block.device)
        qkv = state.qkv[2 * layer] = project(block, x.detach() if detach else x)
        z = attend(block, qkv, frame, past[layer])[0]
        state.heads.append(z.detach().requires_grad_() if detach else z)
        middle = x + write_heads(block, state.heads[-1])
        into_mlp = (x if block.parallel else middle).view_as(x)  # a node of its own, for its own gradient
        mlp = run_mlp(block, into_mlp)
        state.written |= {2 * layer: wiring.features(z.detach()).detach(), 2 * layer + 1: mlp.detach()}
        state.streams |= {2 * layer: x, 2 * layer + 1: into_mlp}
        x = middle + mlp
    state.streams[2 * len(wirings)] = x
    return state


def added_up(wirings: list[Wiring], written: dict[int, Tensor]) -> State:
    """The streams that these outputs of the sources make."""
    state, x = State(written, {}), written[-1]
    for layer, wiring in enumerate(wirings):
        (matrix, bias), x = wiring.writes, x.to(wiring.block.device)
        middle = x + written[2 * layer].flatten(-2) @ matrix.flatten(0, 1) + bias
        state.streams |= {2 * layer: x, 2 * layer + 1: x if wiring.block.parallel else middle}
        x = middle + written[2 * layer + 1]
    state.streams[2 * len(wirings)] = x
    return state
