"""Where each architecture keeps its parts. Every method is written against this table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from circutils.errors import InputError
from circutils.models.translators import LAYOUTS


@dataclass(frozen=True)
class Architecture:
    """Module paths, with Llama's as defaults. A path that a model lacks means it has no such part."""

    # Under the decoder.
    embedding: str = "embed_tokens"
    position_embedding: str = "wpe"
    rotary: str = "rotary_emb"
    blocks: str = "layers"
    final_norm: str = "norm"
    # Under a block.
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    attention_post_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp_post_norm: str | None = None
    # Under the attention module.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    qk_norms: tuple[str, str] = ("q_norm", "k_norm")
    out: str = "o_proj"
    # Under the MLP.
    up: str = "up_proj"
    gate: str = "gate_proj"
    activation: str = "act_fn"
    down: str = "down_proj"

    interleaved: bool = False  # a fused projection holds q, k, v head by head, not all q first
    rotary_by_layer_type: bool = False
    caps_attention: bool = False
    gain_offset: float = 0.0  # a norm multiplies by its weight plus this
    parallel: Callable[[Any], bool] = lambda config: False  # the MLP reads the block's input
    window: Callable[[Any], int | None] = lambda attention: getattr(attention, "sliding_window", None)


_GEMMA = Architecture(
    attention_post_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
    gain_offset=1.0,
)

ARCHITECTURES = {
    "gpt2": Architecture(
        embedding="wte", blocks="h", final_norm="ln_f", attention_norm="ln_1", mlp_norm="ln_2",
        attention="attn", qkv=("c_attn",), out="c_proj", up="c_fc", activation="act", down="c_proj",
    ),
    "llama": Architecture(),
    "mistral": Architecture(window=lambda attention: attention.config.sliding_window),
    "qwen2": Architecture(),
    "qwen3": Architecture(),
    "gemma2": replace(_GEMMA, caps_attention=True),
    "gemma3_text": replace(_GEMMA, rotary_by_layer_type=True),
    "phi": Architecture(
        final_norm="final_layernorm", mlp_norm="input_layernorm", qk_norms=("q_layernorm", "k_layernorm"),
        out="dense", up="fc1", activation="activation_fn", down="fc2", parallel=lambda config: True,
    ),
    "gpt_neox": Architecture(
        embedding="embed_in", final_norm="final_layer_norm", attention="attention",
        qkv=("query_key_value",), interleaved=True, out="dense",
        up="dense_h_to_4h", activation="act", down="dense_4h_to_h",
        parallel=lambda config: config.use_parallel_residual,
    ),
}  # fmt: skip


def architecture_of(config: Any) -> Architecture:
    """The table's row for a transformers config; for a multimodal model, that of its text tower."""
    refuse_quantised(config)
    text_type = config.get_text_config().model_type
    if text_type not in ARCHITECTURES or config.model_type not in (text_type, "gemma3"):
        raise unsupported(config.model_type)
    return ARCHITECTURES[text_type]


def refuse_quantised(config: Any) -> None:
    if quantised := getattr(config, "quantization_config", None):
        method = dict(quantised).get("quant_method", "unknown method")
        raise InputError(
            f"Quantised weights ({getattr(method, 'value', method)}) are not supported: load the unquantised checkpoint."
        )


def unsupported(model_type: object) -> InputError:
    return InputError(
        f"The {model_type!r} architecture is not supported: use a model of type {', '.join([*ARCHITECTURES, *LAYOUTS])}."
    )


class Block:
    """One transformer block's modules and settings under the same names for every architecture."""

    def __init__(self, module: Any, layer: int, table: Architecture, config: Any) -> None:
        def part(owner: nn.Module, name: str | None) -> Any:
            return owner._modules.get(name or "")

        attention = part(module, table.attention)
        self.attention_norm = part(module, table.attention_norm)
        self.qkv = [part(attention, name) for name in table.qkv]
        self.q_norm, self.k_norm = (part(attention, name) for name in table.qk_norms)
        self.out = part(attention, table.out)
        self.attention_post_norm = part(module, table.attention_post_norm)
        self.mlp_norm = part(module, table.mlp_norm)
        self.mlp = module.mlp
        self.up, self.gate = part(self.mlp, table.up), part(self.mlp, table.gate)
        self.activation, self.down = part(self.mlp, table.activation), part(self.mlp, table.down)
        self.mlp_post_norm = part(module, table.mlp_post_norm)

        self.head_width = head_width(config)
        self.interleaved = table.interleaved
        self.parallel = table.parallel(config)
        self.scaling: float = attention.scaling
        self.softcap: float | None = attention.attn_logit_softcapping if table.caps_attention else None
        self.window = table.window(attention)
        self.rotary_type = (config.layer_types[layer],) if table.rotary_by_layer_type else ()
        self.device = device_of(self.attention_norm)

    def split_qkv(self, projected: list[Tensor]) -> list[Tensor]:
        """The outputs of `qkv` as queries, keys and values, each [..., heads, head width]."""
        if len(projected) == 3:
            return [part.unflatten(-1, (-1, self.head_width)) for part in projected]
        if self.interleaved:
            return list(projected[0].unflatten(-1, (-1, 3, self.head_width)).unbind(-2))
        return list(projected[0].unflatten(-1, (3, -1, self.head_width)).unbind(-3))


def head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def device_of(module: Any) -> Any:
    """Where a module computes, which under a `device_map` need not be where its weights rest."""
    placed = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    return module.weight.device if placed is None else placed
