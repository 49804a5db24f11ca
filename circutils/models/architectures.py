"""Where each architecture keeps its parts. Every method is written against this table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from circutils.errors import InputError


@dataclass(frozen=True)
class Architecture:
    """Module paths, with Llama's as defaults. `a|b` is the first that exists; if none does, there is no such part."""

    # Under the decoder, or an encoder.
    embedding: str = "embed_tokens"
    position_embedding: str = "wpe"
    rotary: str = "rotary_emb"
    blocks: str = "layers"
    final_norm: str = "norm"
    # Under a block. A norm comes before its sublayer, after it (post), or after the sum with the stream.
    attention: str = "self_attn"
    attention_norm: str | None = "input_layernorm"
    attention_post_norm: str | None = None
    cross_attention: str | None = None
    cross_attention_norm: str | None = None
    mlp: str | None = "mlp"  # None: its parts lie right under the block
    mlp_norm: str | None = "post_attention_layernorm"
    mlp_post_norm: str | None = None
    norms_after_sum: bool = False
    # Under the attention module.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    qk_norms: tuple[str, str] = ("q_norm", "k_norm")
    out: str = "o_proj"
    # Under the MLP. A mixture of experts has none of these, and is called whole.
    up: str = "up_proj"
    gate: str = "gate_proj"
    activation: str = "act_fn"
    down: str = "down_proj"

    interleaved: bool = False  # a fused projection holds q, k, v head by head, not all q first
    gate_in_up: bool = False  # the first half of the up projection is the gate
    norms_across_heads: bool = False  # the norms of q and k take all heads as one vector
    rotary_by_layer_type: bool = False
    caps_attention: bool = False
    gain_offset: float = 0.0  # a norm multiplies by its weight plus this
    parallel: Callable[[Any], bool] = lambda config: False  # the MLP reads the block's input
    window: Callable[[Any], int | None] = lambda attention: getattr(attention, "sliding_window", None)
    # For the first n positions of a translation model's stack: what is added to the embeddings, and to the scores.
    positions: Callable[[Any, int], Tensor] | None = None
    position_bias: Callable[[Any, int], Tensor] | None = None

    @property
    def translates(self) -> bool:
        return self.cross_attention is not None


_MISTRAL = Architecture(window=lambda attention: attention.config.sliding_window)
_POST_NORMS = Architecture(
    attention_post_norm="post_attention_layernorm", mlp_post_norm="post_feedforward_layernorm",
)  # fmt: skip
_GEMMA = replace(_POST_NORMS, mlp_norm="pre_feedforward_layernorm", gain_offset=1.0)
_OLMO = replace(_POST_NORMS, attention_norm=None, mlp_norm=None, norms_across_heads=True)
_M2M = Architecture(
    final_norm="layer_norm", attention_norm="self_attn_layer_norm", out="out_proj",
    cross_attention="encoder_attn", cross_attention_norm="encoder_attn_layer_norm",
    mlp=None, mlp_norm="final_layer_norm", up="fc1", activation="activation_fn", down="fc2",
    positions=lambda stack, n: stack.embed_positions(inputs_embeds=torch.empty(1, n, 0, device=stack.device))[0],
)  # fmt: skip

ARCHITECTURES = {
    "gemma": Architecture(gain_offset=1.0),
    "gemma2": replace(_GEMMA, caps_attention=True),
    "gemma3_text": replace(_GEMMA, rotary_by_layer_type=True),
    "gpt2": Architecture(
        embedding="wte", blocks="h", final_norm="ln_f", attention_norm="ln_1", mlp_norm="ln_2",
        attention="attn", qkv=("c_attn",), out="c_proj", up="c_fc", activation="act", down="c_proj",
    ),
    "gpt_neox": Architecture(
        embedding="embed_in", final_norm="final_layer_norm", attention="attention",
        qkv=("query_key_value",), interleaved=True, out="dense",
        up="dense_h_to_4h", activation="act", down="dense_4h_to_h",
        parallel=lambda config: config.use_parallel_residual,
    ),
    "granite": Architecture(),
    "llama": Architecture(),
    "ministral": Architecture(),
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL,
    "olmo2": _OLMO,
    "olmo3": replace(_OLMO, rotary_by_layer_type=True),
    "phi": Architecture(
        final_norm="final_layernorm", mlp_norm="input_layernorm", qk_norms=("q_layernorm", "k_layernorm"),
        out="dense", up="fc1", activation="activation_fn", down="fc2", parallel=lambda config: True,
    ),
    "phi3": replace(_MISTRAL, qkv=("qkv_proj",), up="gate_up_proj", gate_in_up=True, activation="activation_fn"),
    "qwen2": Architecture(),
    "qwen3": Architecture(),
    "qwen3_moe": Architecture(),
    "smollm3": Architecture(),
    "stablelm": Architecture(
        mlp_norm="post_attention_layernorm|input_layernorm", qk_norms=("q_layernorm", "k_layernorm"),
        parallel=lambda config: config.use_parallel_residual,
    ),
    "starcoder2": replace(_MISTRAL, up="c_fc", activation="act", down="c_proj"),
    "m2m_100": _M2M,
    "marian": replace(_M2M, norms_after_sum=True, positions=lambda stack, n: stack.embed_positions((1, n))),
    "t5": Architecture(
        blocks="block", final_norm="final_layer_norm", qkv=("q", "k", "v"), out="o",
        attention="layer.0.SelfAttention", attention_norm="layer.0.layer_norm",
        cross_attention="layer.1.EncDecAttention", cross_attention_norm="layer.1.layer_norm",
        mlp="layer.2.DenseReluDense|layer.1.DenseReluDense", mlp_norm="layer.2.layer_norm|layer.1.layer_norm",
        up="wi|wi_1", gate="wi_0", activation="act", down="wo",
        position_bias=lambda stack, n: stack.block[0].layer[0].SelfAttention.compute_bias(n, n)[0],
    ),
}  # fmt: skip
MULTIMODAL = ("gemma3",)  # supported through their text towers


def architecture_of(config: Any) -> Architecture:
    """The table's row for a transformers config."""
    if quantised := getattr(config, "quantization_config", None):
        method = dict(quantised).get("quant_method", "unknown method")
        raise InputError(
            f"Quantised weights ({getattr(method, 'value', method)}) are not supported: load the unquantised checkpoint."
        )
    model_type = config.get_text_config().model_type if config.model_type in MULTIMODAL else config.model_type
    if model_type not in ARCHITECTURES:
        raise unsupported(config.model_type)
    return ARCHITECTURES[model_type]


def unsupported(model_type: object) -> InputError:
    return InputError(
        f"The {model_type!r} architecture is not supported: use a model of type {', '.join(ARCHITECTURES)}. "
        "TransformerLens runs many others, more slowly: start from TransformerBridge.boot_transformers(name)."
    )


def find(owner: Any, path: str | None) -> Any:
    """The part at one of the table's paths, or None."""
    for option in path.split("|") if path else ():
        part = owner
        for name in option.split("."):
            part = None if part is None else part._modules.get(name, vars(part).get(name))
        if part is not None:
            return part
    return None
