"""The choices that depend on the hardware: which matrix product runs, in what memory, and how much goes in one pass.

On x86 CPUs, float32 products go through oneDNN, with the activation fused in, instead of torch's default.
`torch.backends.mkldnn.enabled = False` turns that off.
"""

import math
import platform
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from circutils.models.precision import for_product
lazy from circutils.models.model import Model

RECORDING_BYTES = 1 << 30
_CACHED_NUMBERS = 2_000_000
_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
_TANH_GELU = ("NewGELUActivation", "FastGELUActivation", "GELUTanh")
_FUSED: dict[str, Any] = dict.fromkeys(_TANH_GELU, ("gelu", [], "tanh")) | {
    "SiLUActivation": ("swish", [], ""),
    "ReLU": ("relu", [], ""),
}


def is_plain(module: nn.Module) -> bool:
    """Whether nothing is attached to a module, so that computing it another way changes nothing."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def weights(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """A plain linear module's weight, as [out, in], and bias. None for one that has to be called."""
    if not is_plain(module) or type(module).__name__ not in ("Linear", "Conv1D") or module._modules:
        return None
    weight = module.weight.detach()
    return weight if isinstance(
        module, nn.Linear
    ) else weight.T, None if module.bias is None else module.bias.detach()


def lay_out(module: nn.Module) -> None:
    """Store a freshly loaded model's weights as oneDNN reads them fastest. No value changes.

    Weights mapped from a file can be misaligned, and GPT-2 keeps its matrices transposed.
    """
    for part in module.modules():
        for parameter in part.parameters(recurse=False):
            if not (_ONEDNN and parameter.is_cpu and parameter.dtype == torch.float32):
                continue
            if type(part).__name__ == "Conv1D" and parameter.ndim == 2:
                parameter.data = parameter.data.T.contiguous().T
            elif parameter.data_ptr() % 64:
                parameter.data = parameter.data.clone()


def linear(module: Any, x: Tensor, activation: nn.Module | None = None) -> Tensor:
    """`activation(module(x))`, by the fastest route that gives the same numbers.

    Weights get a gradient only if the module is in training mode.
    """
    kind = type(activation).__name__ if activation is not None and is_plain(activation) else ""
    if not (parameters := weights(module)):
        y = module(x.contiguous())
    elif module.training and module.weight.requires_grad:
        y = _Product.apply(
            x, module.weight if isinstance(module, nn.Linear) else module.weight.T, module.bias
        )
    elif x.requires_grad:
        y = _Product.apply(x, *parameters)
    elif kind in _FUSED and _uses_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, *parameters, *_FUSED[kind])
    else:
        y = _product(x, *parameters)
    return y if activation is None else activate(activation, y)


def reroute(module: nn.Module) -> Any:
    """Make a stand-in's own forward pass use these products."""
    for part in module.modules():
        if isinstance(part, nn.Linear) and weights(part):
            vars(part)["forward"] = lambda x, w=part.weight, b=part.bias: _Product.apply(x, w, b)
    return module


def contract(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` for two matrices of activations."""
    is_simple = a.numel() and not (a.requires_grad or b.requires_grad)
    return _product(a, b, None) if is_simple and _uses_onednn(a) else a @ b.T


def activate(activation: nn.Module, x: Tensor) -> Tensor:
    is_gelu = type(activation).__name__ in _TANH_GELU and is_plain(activation)
    return F.gelu(x, approximate="tanh") if is_gelu else activation(x)


def _uses_onednn(x: Tensor) -> bool:
    enabled = _ONEDNN and bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return enabled and x.is_cpu and x.dtype == torch.float32


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _uses_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(*for_product(x, weight), bias)


class _Product(torch.autograd.Function):
    """A product that keeps its input only if the weight needs a gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, weight = for_product(x, weight, changing=context.needs_input_grad[1])
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs, flat = context.saved_tensors, context.needs_input_grad, gradient.flatten(0, -2)
        return (
            _product(gradient, weight.T, None) if needs[0] else None,
            _product(flat.T, x.flatten(0, -2).T, None) if needs[1] else None,
            flat.sum(0) if needs[2] else None,
        )


def buffer(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`, for a large one. numpy asks Linux for large pages, which are far quicker to fill at first."""
    if not like.is_cpu:
        return like.new_empty(shape)
    size = math.prod(shape) * like.itemsize
    raw = np.empty(size + 64, np.uint8)
    return torch.from_numpy(raw[-raw.ctypes.data % 64 :])[:size].view(like.dtype).view(shape)


def attention_dtype(values: Tensor) -> torch.dtype:
    """On a CPU, torch's attention is several times slower in half precision than in float32."""
    return torch.float32 if values.is_cpu else values.dtype


def pass_tokens(model: Model) -> int:
    """Tokens in one pass: enough to fill the processor, and on a CPU few enough to stay in its cache."""
    return 1024 if model.module.device.type in ("cpu", "meta") else 8192


def cached_tokens(x: Tensor, copies: int) -> int:
    """How many tokens of `x` to work on at once, so that this many copies of them stay in a CPU's cache."""
    return max(1, _CACHED_NUMBERS // (copies * x.shape[-1])) if x.is_cpu else x[..., 0].numel()


def batch_tokens(model: Model) -> int:
    """Tokens in one batch of prompts, so that its two recorded runs fit in `RECORDING_BYTES`."""
    per_token = 2 * 5 * model.n_layers * model.width * model.dtype.itemsize
    return min(2 * pass_tokens(model), RECORDING_BYTES // per_token)
