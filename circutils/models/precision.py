"""Half-precision matmuls that give float32's answers.

`dtype` says how weights are stored. Activations are float32, and a recording widens one weight at a time. An edited run
multiplies only its difference from the recording, y = y₀ + W (x − x₀), and that in half precision: its rounding is
then a share of the effect, not of the activation. The same holds for gradients.

Training multiplies whole activations in bfloat16. Most checkpoints are stored in it, and a short fine-tune moves a weight
by less than half the gap to the next such number, so rounding to the nearest would undo it. Trained weights are rounded
up or down in proportion, by a fixed dither: right on average, and exact for what is a bfloat16 number already.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

import torch
from torch import Tensor

from circutils.errors import choose
from circutils.models.model import Model


class Half:
    """The dtype in which differences are multiplied, with the weights that had to be converted for that."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._converted: dict[object, tuple[Tensor, Tensor]] = {}

    def weight(self, weight: Tensor) -> Tensor:
        if weight.dtype == self.dtype:
            return weight
        key = (weight.data_ptr(), weight.shape, weight.stride())
        if key not in self._converted:
            self._converted[key] = (
                weight,
                weight.to(self.dtype),
            )  # holding the weight keeps its address its own
        return self._converted[key][1]


_half: ContextVar[Half | None] = ContextVar("half precision", default=None)
_asked: ContextVar[torch.dtype | None] = ContextVar("mixed precision", default=None)


def half() -> Half | None:
    """How differences are multiplied now; None for float32."""
    return _half.get()


@contextmanager
def differences(model: Model) -> Iterator[None]:
    """Choose the fastest right way to multiply this model's differences, for the length of one method."""
    dtype = _asked.get() if model.dtype == torch.float32 else _native_half(model)
    use_half = dtype in (torch.bfloat16, torch.float16) and not model.translates
    with _half.set(Half(dtype) if dtype and use_half else None), autocast(model, torch.float32):
        yield


def _native_half(model: Model) -> torch.dtype | None:
    """Without hardware for it, half precision is slower than widening."""
    if model.module.device.type != "cpu":
        return model.dtype
    return torch.bfloat16 if _has_bfloat16(model) else None


def _has_bfloat16(model: Model) -> bool:
    kind = model.module.device.type
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return kind == "cpu" and torch.cpu._is_avx512_bf16_supported()


def compute_dtype(model: Model, precision: str) -> torch.dtype:
    """What `precision` means for this model: `"auto"` is bfloat16 where the hardware has it."""
    choose("precision", precision, ("auto", "float32", "bfloat16"))
    if precision != "auto":
        return getattr(torch, precision)
    return torch.bfloat16 if _has_bfloat16(model) else torch.float32


@contextmanager
def mixed_precision(model: Model, precision: str = "auto") -> Iterator[None]:
    """A context in which a float32 model multiplies the differences that edits make, and gradients, in bfloat16.

    Sweeps get faster, and effects keep two to three digits however small they are. Unedited runs stay exact.
    `"auto"` does so only where the hardware has bfloat16.
    """
    with _asked.set(compute_dtype(model, precision)):
        yield


def autocast(model: Model, dtype: torch.dtype) -> torch.autocast:
    """For training. With float32, it turns off any autocast that the caller is in."""
    enabled = dtype != torch.float32
    kind = model.module.device.type
    return torch.autocast(
        "cpu" if kind == "meta" else kind, dtype if enabled else None, enabled, cache_enabled=False
    )


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if (weight.dtype, dtype) != (torch.float32, torch.bfloat16):
        return weight.to(dtype)
    bits = weight.detach().view(torch.int32) + _dither(weight.shape, weight.device)
    return bits.bitwise_right_shift_(16).to(torch.int16).view(dtype)


@lru_cache(maxsize=8)
def _dither(shape: torch.Size, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 16, shape, dtype=torch.int32, generator=generator).to(device)
