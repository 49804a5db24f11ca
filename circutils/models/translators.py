"""Where each encoder-decoder architecture keeps its parts, as a chain of attention sublayers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Mlp(NamedTuple):
    norm: Any
    up: Any
    gate: Any
    activation: Any
    down: Any


def _t5_mlp(block: Any) -> Mlp:
    norm, dense = block.layer[-1].layer_norm, block.layer[-1].DenseReluDense
    up, gate = (dense.wi, None) if hasattr(dense, "wi") else (dense.wi_1, dense.wi_0)
    return Mlp(norm, up, gate, dense.act, dense.wo)


@dataclass(frozen=True)
class Layout:
    """Module paths under a stack, a block and an attention module, with M2M100's as defaults."""

    blocks: str = "layers"
    final_norm: str = "layer_norm"
    own: tuple[str, str] = ("self_attn", "self_attn_layer_norm")
    cross: tuple[str, str] = ("encoder_attn", "encoder_attn_layer_norm")
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "out_proj")
    mlp: Callable[[Any], Mlp] = lambda b: Mlp(b.final_layer_norm, b.fc1, None, b.activation_fn, b.fc2)
    post_norm: bool = False  # norms follow the sum with the residual stream
    # For a stack's first n positions: what is added to the embeddings, and to the attention scores.
    positions: Callable[[Any, int], Tensor | None] = lambda stack, n: stack.embed_positions(
        inputs_embeds=torch.empty(1, n, 0, device=stack.device)
    )[0]
    bias: Callable[[Any, int], Tensor | None] = lambda stack, n: None


LAYOUTS = {
    "m2m_100": Layout(),
    "marian": replace(Layout(), post_norm=True, positions=lambda stack, n: stack.embed_positions((1, n))),
    "t5": Layout(
        blocks="block",
        final_norm="final_layer_norm",
        own=("layer.0.SelfAttention", "layer.0.layer_norm"),
        cross=("layer.1.EncDecAttention", "layer.1.layer_norm"),
        projections=("q", "k", "v", "o"),
        mlp=_t5_mlp,
        positions=lambda stack, n: None,
        bias=lambda stack, n: stack.block[0].layer[0].SelfAttention.compute_bias(n, n)[0],
    ),
}


class Sublayer:
    """One attention of `kind` e, d or c (encoder, decoder, cross), with the MLP that follows it, if one does."""

    def __init__(self, block: Any, layout: Layout, kind: str, layer: int) -> None:
        attention, self.norm = map(block.get_submodule, layout.cross if kind == "c" else layout.own)
        self.q, self.k, self.v, self.out = map(attention.get_submodule, layout.projections)
        self.kind, self.layer, self.post_norm = kind, layer, layout.post_norm
        self.n_heads: int = getattr(attention, "n_heads", None) or attention.num_heads
        self.scaling: float = attention.scaling
        self.mlp = None if kind == "d" else layout.mlp(block)


def sublayers(module: Any) -> list[Sublayer]:
    """The encoder's sublayers and then the decoder's, in the order in which they run."""
    layout = LAYOUTS[module.config.model_type]
    return [
        Sublayer(block, layout, kind, layer)
        for stack, kinds in ((module.get_encoder(), "e"), (module.get_decoder(), "dc"))
        for layer, block in enumerate(getattr(stack, layout.blocks))
        for kind in kinds
    ]
