"""How much goes in one batch or pass, from the memory of the model's device."""

import math

import numpy as np
import psutil
import torch
from torch import Tensor

from circutils.models.model import Model
from circutils.models.precision import half

_CACHED_NUMBERS = 2_000_000


def device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def budget(model: Model) -> int:
    """The bytes that one batch may hold: a share of what the weights leave. A laptop has other things to do."""
    device = model.module.device
    share = 20 if device.type == "cpu" else 4
    return max(1 << 28, (device_bytes(device) - model.weight_bytes) // share)


def stream_bytes(model: Model) -> int:
    """Of one token's residual stream at every layer: the unit in which runs are measured."""
    return 4 * model.n_layers * model.width


def pass_tokens(model: Model) -> int:
    """Tokens in one pass: enough to fill the processor, and on a CPU few enough to stay in its cache."""
    return 1024 if model.module.device.type == "cpu" else 8192


def batch_tokens(model: Model) -> int:
    """Tokens in one batch of prompts, so that its two recorded runs fit. In half precision they hold more."""
    streams = 20 if half() else 10
    return max(1, min(2 * pass_tokens(model), budget(model) // (streams * stream_bytes(model))))


def backward_tokens(model: Model) -> int:
    """Tokens in one pass whose activations are kept for a backward one."""
    return max(1, budget(model) // (36 * stream_bytes(model)))


def cached_tokens(x: Tensor, copies: int) -> int:
    """How many tokens of `x` to work on at once, so that this many copies of them stay in a CPU's cache."""
    return max(1, _CACHED_NUMBERS // (copies * x.shape[-1])) if x.is_cpu else x[..., 0].numel()


def buffer(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`, for a large one. numpy asks Linux for large pages, which are far quicker to fill at first."""
    if not like.is_cpu:
        return like.new_empty(shape)
    size = math.prod(shape) * like.itemsize
    raw = np.empty(size + 64, np.uint8)
    return torch.from_numpy(raw[-raw.ctypes.data % 64 :])[:size].view(like.dtype).view(shape)
