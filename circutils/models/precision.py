"""Products in bfloat16, without losing a fine-tune to rounding.

Most checkpoints are stored in bfloat16, and a short fine-tune moves a weight by less than half the gap to the next such
number. Rounding to the nearest would undo it. So weights are rounded up or down in proportion, by a fixed dither: the
result is right on average, and a weight that is already a bfloat16 number stays exact.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

import torch
from torch import Tensor

from circutils.errors import choose
lazy from circutils.models.model import Model

_kept: ContextVar[dict[object, tuple[Tensor, Tensor]] | None] = ContextVar("rounded weights", default=None)


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if (weight.dtype, dtype) != (torch.float32, torch.bfloat16):
        return weight.to(dtype)
    bits = weight.detach().view(torch.int32) + _dither(weight.shape, weight.device)
    return bits.bitwise_right_shift_(16).to(torch.int16).view(dtype)


@lru_cache(maxsize=8)
def _dither(shape: torch.Size, device: torch.device) -> Tensor:
    return torch.randint(1 << 16, shape, dtype=torch.int32, generator=torch.Generator().manual_seed(0)).to(
        device
    )


def for_product(x: Tensor, weight: Tensor, changing: bool = False) -> tuple[Tensor, Tensor]:
    """The two factors as autocast would have them. Inside `mixed_precision`, a weight is rounded only once."""
    if not torch.is_autocast_enabled(x.device.type):
        return x, weight
    dtype, kept = torch.get_autocast_dtype(x.device.type), _kept.get()
    if kept is None or changing or weight.dtype == dtype:
        return x.to(dtype), rounded(weight, dtype)
    if (key := (weight.data_ptr(), weight.shape, weight.stride(), weight._version)) not in kept:
        kept[key] = weight, rounded(weight, dtype)  # holding the weight keeps its address from being reused
    return x.to(dtype), kept[key][1]


def compute_dtype(model: Model, precision: str) -> torch.dtype:
    """What `precision` means for this model: `"auto"` is bfloat16 where the hardware has it."""
    choose("precision", precision, ("auto", "float32", "bfloat16"))
    if model.dtype != torch.float32:
        return model.dtype
    if precision != "auto":
        return getattr(torch, precision)
    kind = model.module.device.type
    on_cpu = kind == "cpu" and torch.cpu._is_avx512_bf16_supported()
    on_gpu = kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if on_cpu or on_gpu else torch.float32


def autocast(model: Model, dtype: torch.dtype) -> torch.autocast:
    half = dtype != torch.float32
    return torch.autocast(
        model.module.device.type, dtype if half else None, enabled=half, cache_enabled=False
    )


@contextmanager
def mixed_precision(model: Model, precision: str = "auto") -> Iterator[None]:
    """A context in which a float32 model's blocks multiply in bfloat16: faster, to about two digits.

    `"auto"` does so only where the hardware has bfloat16. Use it for accuracies, not for small effects.
    """
    dtype, token = compute_dtype(model, precision), _kept.set({})
    try:
        with autocast(model, dtype if model.dtype == torch.float32 else torch.float32):
            yield
    finally:
        _kept.reset(token)
