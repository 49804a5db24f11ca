"""A block: one attention, and the MLP after it, under the same names for every architecture."""

from typing import Any

from torch import Tensor

from circutils.models.architectures import Architecture, find


class Block:
    """`stack` is as in `Site`. A translation decoder's layer is two blocks: `d`, which has no MLP, and `c`."""

    def __init__(self, module: Any, stack: str, layer: int, table: Architecture, config: Any) -> None:
        self.stack, self.layer, self.table = stack, layer, table
        attention = find(module, table.cross_attention if stack == "c" else table.attention)
        self.qkv = [find(attention, path) for path in table.qkv]
        self.q_norm, self.k_norm = (find(attention, path) for path in table.qk_norms)
        self.out = find(attention, table.out)

        self.has_mlp = stack != "d"
        self.mlp = find(module, table.mlp)
        owner = module if self.mlp is None else self.mlp
        self.up, self.gate, self.down = (find(owner, path) for path in (table.up, table.gate, table.down))
        self.activation = find(owner, table.activation)

        self.attention_norm = find(
            module, table.cross_attention_norm if stack == "c" else table.attention_norm
        )
        self.mlp_norm = find(module, table.mlp_norm)
        self.attention_post_norm = find(module, table.attention_post_norm)
        self.mlp_post_norm = find(module, table.mlp_post_norm)
        self.attention_sum_norm = self.mlp_sum_norm = None
        if table.norms_after_sum:
            self.attention_sum_norm, self.attention_norm = self.attention_norm, None
            self.mlp_sum_norm, self.mlp_norm = self.mlp_norm, None

        own = vars(attention)
        self.head_width: int = own.get("head_dim") or own.get("head_size") or own["key_value_proj_dim"]
        self.scaling: float = attention.scaling
        self.softcap: float | None = attention.attn_logit_softcapping if table.caps_attention else None
        self.window = table.window(attention)
        self.rotates = bool(own.get("use_rope", True))
        self.rotary_type = (config.layer_types[layer],) if table.rotary_by_layer_type else ()
        self.parallel = table.parallel(config)
        self.multiplier: float = vars(module).get("residual_multiplier", 1.0)  # of all that the block writes
        self.device = device_of(self.out)

    @property
    def n_heads(self) -> int:
        return shape_of(self.out)[1] // self.head_width

    @property
    def n_kv_heads(self) -> int:
        return (sum(shape_of(module)[0] for module in self.qkv) // self.head_width - self.n_heads) // 2

    @property
    def n_neurons(self) -> int:
        """0 for a mixture of experts, and where there is no MLP."""
        return shape_of(self.down)[1] if self.has_mlp and self.down is not None else 0

    def split_qkv(self, projected: list[Tensor]) -> list[Tensor]:
        """The outputs of `qkv` as queries, keys and values, each [..., heads, head width]."""
        if len(projected) == 3:
            return [part.unflatten(-1, (-1, self.head_width)) for part in projected]
        if self.table.interleaved:
            return list(projected[0].unflatten(-1, (-1, 3, self.head_width)).unbind(-2))
        fused = projected[0].unflatten(-1, (-1, self.head_width))
        n_heads = self.n_heads
        n_kv_heads = (fused.shape[-2] - n_heads) // 2
        return list(fused.split([n_heads, n_kv_heads, n_kv_heads], -2))


def shape_of(projection: Any) -> tuple[int, int]:
    """A projection's numbers of outputs and inputs. GPT-2 keeps its matrices transposed."""
    if hasattr(projection, "nf"):
        return projection.nf, projection.nx
    return projection.out_features, projection.in_features


def device_of(module: Any) -> Any:
    """Where a module computes, which under a `device_map` need not be where its weights rest."""
    placed = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    return module.weight.device if placed is None else placed
