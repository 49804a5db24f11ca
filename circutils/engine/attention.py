"""Attention, by torch's fused kernel, or step by step where its scores are needed."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from circutils.engine.frames import Frame
from circutils.models.blocks import Block

type KeysValues = tuple[Tensor, Tensor]  # each [rows, copies or 1, columns, key/value heads, head width]
type Tap = Callable[
    [str, Tensor], Tensor
]  # gets "scores" or "pattern" as [rows, copies, columns, heads, keys]


def attend(block: Block, frame: Frame, q: Tensor, parts: list[KeysValues], tap: Tap | None = None) -> Tensor:
    """Each head's output z, [rows, copies, columns, heads, head width]. `parts` are any past keys, and the own ones."""
    if not q.is_cpu or q.dtype == torch.float32:
        return _attend(block, frame, q, parts, tap)
    with torch.autocast("cpu", enabled=False):  # in training: a CPU attends several times faster in float32
        return _attend(block, frame, q.float(), [(k.float(), v.float()) for k, v in parts], tap).to(q.dtype)


def _attend(block: Block, frame: Frame, q: Tensor, parts: list[KeysValues], tap: Tap | None) -> Tensor:
    if tap is None and block.softcap is None and block.stack == "a":
        return _fused(block, frame, q, parts)
    return _in_steps(block, frame, q, parts, tap)


def _fused(block: Block, frame: Frame, q: Tensor, parts: list[KeysValues]) -> Tensor:
    """Copies stand side by side in a row, so that they share one read of the past."""
    *past, (k, v) = parts
    copies = max(part.shape[1] for part in (q, k, v))
    q, k, v = (part.expand(-1, copies, -1, -1, -1).flatten(1, 2) for part in (q, k, v))
    for past_k, past_v in past:
        k, v = torch.cat([past_k[:, 0], k], 1), torch.cat([past_v[:, 0], v], 1)
    q, k, v = (part.transpose(1, 2).to(q.dtype) for part in (q, k, v))
    is_causal = copies == 1 and not block.window and frame.is_causal  # then the kernel skips what is hidden
    bias = None if is_causal else frame.bias_side_by_side(block, copies).to(q.dtype)
    z = F.scaled_dot_product_attention(
        q, k, v, bias, is_causal=is_causal, scale=block.scaling, enable_gqa=True
    )
    return z.transpose(1, 2).unflatten(1, (copies, -1))


def _in_steps(block: Block, frame: Frame, q: Tensor, parts: list[KeysValues], tap: Tap | None) -> Tensor:
    """Here tensors are [rows, heads, copies, columns, ...]."""
    n_heads = q.shape[3]

    def by_head(x: Tensor) -> Tensor:
        x = x.permute(0, 3, 1, 2, 4)
        return x if x.shape[1] == n_heads else x.repeat_interleave(n_heads // x.shape[1], 1)

    def tapped(kind: str, x: Tensor) -> Tensor:
        return x if tap is None else tap(kind, x.permute(0, 2, 3, 1, 4)).permute(0, 3, 1, 2, 4)

    q, bias = by_head(q).contiguous(), frame.bias(block)[:, :, None]
    products = [_times(q, by_head(k).mT) for k, _ in parts]
    copies = max(part.shape[2] for part in products)
    scores = torch.cat([part.expand(-1, -1, copies, -1, -1) for part in products], -1)
    if block.softcap is None:
        scores = torch.add(bias, scores, alpha=block.scaling)
    else:
        scores = cap(scores * block.scaling, block.softcap) + bias
    pattern = tapped("scores", scores).softmax(-1)
    if tap is not None:
        pattern = tapped("pattern", pattern) * (bias > -torch.inf)  # no edit shows a token its future
    weights = pattern.split([v.shape[2] for _, v in parts], -1)
    z, *more = (_times(own.to(v.dtype), by_head(v)) for own, (_, v) in zip(weights, parts, strict=True))
    return sum(more, z).permute(0, 2, 3, 1, 4)


def _times(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, without repeating a `b` that all copies share."""
    return a @ b if b.shape[2] > 1 else (a.flatten(2, 3) @ b[:, :, 0]).unflatten(2, a.shape[2:4])


def cap(x: Tensor, limit: float) -> Tensor:
    return torch.tanh(x / limit) * limit
