"""The steps of a decoder's forward pass, on the model's own modules, for every architecture in the table.

Activations are [rows, copies × columns, ...]: several differently edited copies of the same columns stand
side by side in a row. A copy attends to the row's shared prefix and to itself, never to another copy.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from circutils.engine.batching import Tokens
from circutils.models.architectures import Block, device_of
from circutils.models.kernels import attention_dtype, is_plain, linear, weights
from circutils.models.model import Model

Edit = Callable[[Tensor], Tensor]
KeysValues = tuple[Tensor, Tensor]  # each [rows, columns, K/V heads, head width]


class Frame:
    """The attention masks and rotary angles for up to `copies` copies of `tokens` after `prefix`."""

    def __init__(self, model: Model, prefix: Tokens, tokens: Tokens, copies: int = 1) -> None:
        self.model, self.prefix, self.tokens, self.copies = model, prefix, tokens, copies
        self._masks: dict[object, Tensor] = {}
        self._angles: dict[object, tuple[Tensor, Tensor]] = {}

    def mask(self, block: Block, x: Tensor) -> Tensor:
        """What is added to the attention scores: [rows, 1, columns of x, prefix + columns of x]."""
        key = (block.window, x.device)
        if key not in self._masks:
            copies, copy = self.copies, torch.arange(self.copies).repeat_interleave(self.tokens.width)
            shared = self.tokens.sees(self.prefix, block.window).repeat(1, copies, 1)
            own = self.tokens.sees(self.tokens, block.window).repeat(1, copies, copies) & (
                copy == copy[:, None]
            )
            visible = torch.cat([shared, own], dim=2)[:, None].to(x.device)
            self._masks[key] = torch.where(visible, 0.0, -torch.inf).to(x.dtype)
        return self._masks[key][..., : x.shape[1], : self.prefix.width + x.shape[1]]

    def rotate(self, block: Block, x: Tensor) -> Tensor:
        """Queries or keys [rows, columns, heads, head width], turned by their positions."""
        key = (block.rotary_type, x.device)
        if key not in self._angles:
            if (rotary := self.model.part("rotary")) is None:
                return x
            angles = rotary(x, self.tokens.positions.to(x.device), *block.rotary_type)
            cos, sin = (part.to(x.device).repeat(1, self.copies, 1)[:, :, None] for part in angles)
            sin[..., : sin.shape[-1] // 2] *= -1
            self._angles[key] = cos, sin
        cos, sin = (part[:, : x.shape[1]] for part in self._angles[key])
        width = cos.shape[-1]
        turned = torch.addcmul(x[..., :width] * cos, x[..., :width].roll(width // 2, -1), sin)
        return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], dim=-1)


def embed(model: Model, tokens: Tokens) -> Tensor:
    embedding, by_position = model.part("embedding"), model.part("position_embedding")
    x = embedding(tokens.ids.to(device_of(embedding)))
    if by_position is None:
        return x
    return x + by_position(tokens.positions.to(device_of(by_position))).to(x.device)


def project(block: Block, x: Tensor) -> list[Tensor]:
    """Queries, keys and values, each [rows, columns, heads, head width], before any norm or rotation."""
    normed = block.attention_norm(x)
    return block.split_qkv([linear(projection, normed) for projection in block.qkv])


def attend(
    block: Block, qkv: list[Tensor], frame: Frame, past: KeysValues | None, edit: Edit | None = None
) -> tuple[Tensor, KeysValues]:
    """Each head's output z, [rows, columns, heads, head width], and the keys and values that it read.

    `edit` gets the masked float32 scores, [rows, heads, columns, key columns], and returns those to use.
    """
    q, k, v = qkv
    if block.q_norm is not None:
        q, k = block.q_norm(q), block.k_norm(k)
    q, k = frame.rotate(block, q), frame.rotate(block, k)
    if past is not None:
        k, v = torch.cat([past[0], k], dim=1), torch.cat([past[1], v], dim=1)
    return _attention(block, q, k, v, frame.mask(block, q), edit), (k, v)


def _attention(block: Block, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, edit: Edit | None) -> Tensor:
    dtype, working = v.dtype, attention_dtype(v)
    q, k, v = (part.transpose(1, 2).to(working) for part in (q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        if block.softcap is None and edit is None:
            z = F.scaled_dot_product_attention(
                q, k, v, mask.to(working), scale=block.scaling, enable_gqa=True
            )
        else:
            k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
            scores = q @ k.mT * block.scaling
            scores = (scores if block.softcap is None else cap(scores, block.softcap)).float() + mask
            z = (scores if edit is None else edit(scores)).softmax(-1).to(v.dtype) @ v
    return z.transpose(1, 2).to(dtype)


def feed_forward(block: Block, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """The residual stream with the heads' outputs added, and what the MLP will add to it."""
    middle = x + write_heads(block, z)
    return middle, run_mlp(block, x if block.parallel else middle)


def write_heads(block: Block, z: Tensor) -> Tensor:
    written = linear(block.out, z.flatten(-2))
    return written if block.attention_post_norm is None else block.attention_post_norm(written)


def run_mlp(block: Block, x: Tensor) -> Tensor:
    normed = block.mlp_norm(x)
    if not is_plain(block.mlp):
        out = block.mlp(normed)
    elif block.gate is None:
        out = linear(block.down, linear(block.up, normed, block.activation))
    else:
        out = linear(block.down, linear(block.gate, normed, block.activation) * linear(block.up, normed))
    return out if block.mlp_post_norm is None else block.mlp_post_norm(out)


def unembed(model: Model, x: Tensor, ids: Tensor | None = None) -> Tensor:
    """float32 logits from the last residual stream, for the whole vocabulary or for `ids` alone."""
    norm, head = model.part("final_norm"), model.module.get_output_embeddings()
    x = norm(x.to(device_of(norm))).to(device_of(head), head.weight.dtype)
    with torch.autocast(x.device.type, enabled=False):  # logits are large, and only their differences count
        if ids is not None and (parameters := weights(head)):
            weight, bias = parameters
            logits = F.linear(x, weight[ids], None if bias is None else bias[ids])
        else:
            logits = linear(head, x)[..., slice(None) if ids is None else ids]
    # The multimodal Gemma 3 class ignores its text tower's cap, so the outer config decides.
    limit = getattr(model.module.config, "final_logit_softcapping", None)
    return (logits if limit is None else cap(logits, limit)).float()


def cap(x: Tensor, limit: float) -> Tensor:
    return torch.tanh(x / limit) * limit
