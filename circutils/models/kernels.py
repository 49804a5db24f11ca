"""Matmuls, by the fastest route that gives the same numbers.

On x86 CPUs with AVX-512, float32 matmuls go through oneDNN, with the activation fused in, instead of torch's default.
Without it, oneDNN is faster only on few rows, and its fused activations are slow.
`torch.backends.mkldnn.enabled = False` turns oneDNN off.
"""

import math
import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from circutils.models.hooks import call, is_plain
from circutils.models.precision import half, rounded

_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEW_ROWS, _FEW_IF_TRANSPOSED = 200, 64
_TANH_GELU = ("NewGELUActivation", "FastGELUActivation", "GELUTanh")
_FUSED: dict[str, Any] = dict.fromkeys(_TANH_GELU, ("gelu", [], "tanh")) | {
    "SiLUActivation": ("swish", [], ""),
    "ReLU": ("relu", [], ""),
}
_GELU = 2 * math.sqrt(2 / math.pi)
_WIDENED = 1 << 22  # weights at a time, so that the float32 copy needs no fresh memory


def weights(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """A plain linear module's weight, as [out, in], and bias. None for one that has to be called."""
    if type(module).__name__ not in ("Linear", "Conv1D") or module._modules or not is_plain(module):
        return None
    weight = module.weight.detach()
    bias = None if module.bias is None else module.bias.detach()
    return weight if isinstance(module, nn.Linear) else weight.T, bias


def lay_out(module: nn.Module) -> None:
    """Store a freshly loaded model's weights as oneDNN reads them fastest. No value changes.

    Weights mapped from a file can be misaligned, and GPT-2 keeps its matrices transposed.
    """
    for part in module.modules():
        for parameter in part.parameters(recurse=False):
            if not (_ONEDNN and parameter.is_cpu and parameter.is_floating_point()):
                continue
            if type(part).__name__ == "Conv1D" and parameter.ndim == 2:
                parameter.data = parameter.data.T.contiguous().T
            elif parameter.data_ptr() % 64:
                parameter.data = parameter.data.clone()


def linear(module: Any, x: Tensor, activation: Any = None) -> Tensor:
    """`activation(module(x))`. Weights get a gradient only if the module is in training mode."""
    if not (parameters := weights(module)):
        return activate(activation, call(module, x.contiguous()))
    if module.training and module.weight.requires_grad:
        weight = module.weight if isinstance(module, nn.Linear) else module.weight.T
        return activate(activation, _Matmul.apply(x, weight, module.bias))
    if x.requires_grad:
        return activate(activation, _Matmul.apply(x, *parameters))
    fused = _FUSED.get(type(activation).__name__)
    if fused and is_plain(activation) and _AVX512 and _uses_onednn(x, parameters[0]):
        return torch.ops.mkldnn._linear_pointwise(x, *_widened(*parameters), *fused)
    return activate(activation, matmul(x, *parameters))


def linear_from(module: Any, difference: Tensor, recorded_y: Tensor) -> Tensor:
    """A plain module's recorded output, plus a half-precision matmul of how its input differs from the recorded one."""
    precision, parameters = half(), weights(module)
    assert precision and parameters
    difference, weight = difference.to(precision.dtype), precision.weight(parameters[0])
    change = (
        _Matmul.apply(difference, weight, None) if difference.requires_grad else F.linear(difference, weight)
    )
    return change.float().add_(recorded_y)


def reroute(module: nn.Module) -> Any:
    """Make the forward pass of a model's shallow copy use these matmuls."""
    for part in module.modules():
        if isinstance(part, nn.Linear) and weights(part):
            vars(part)["forward"] = lambda x, w=part.weight, b=part.bias: _Matmul.apply(x, w, b)
    return module


def contract(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` for two matrices of activations."""
    is_simple = a.numel() and not (a.requires_grad or b.requires_grad)
    return matmul(a, b) if is_simple and _uses_onednn(a, b) else a @ b.T


def activate(activation: Any, x: Tensor) -> Tensor:
    if activation is None:
        return x
    if type(activation).__name__ not in _TANH_GELU or not is_plain(activation):
        return call(activation, x)
    if not x.is_cpu or x.requires_grad or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    # The same function through a sigmoid, which on a CPU takes half as long as torch's tanh.
    inner = torch.addcmul(x.new_tensor(_GELU), x, x, value=0.044715 * _GELU)
    return inner.mul_(x).sigmoid_().mul_(x)


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` in the precision of `x`, or in that of training's autocast."""
    if _autocasts(x):
        return F.linear(*_for_training(x, weight), bias)
    if x.dtype != torch.float32:
        return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    step = max(1, _WIDENED // weight.shape[1])
    if weight.dtype != torch.float32 and x.is_cpu and len(weight) > step:
        starts = range(0, len(weight), step)
        parts = [
            matmul(x, weight[i : i + step], None if bias is None else bias[i : i + step]) for i in starts
        ]
        return torch.cat(parts, -1)
    if _uses_onednn(x, weight):
        return torch.ops.mkldnn._linear_pointwise(x, *_widened(weight, bias), "none", [], "")
    return F.linear(x, *_widened(weight, bias))


def _widened(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return weight.float(), None if bias is None else bias.float()


def _autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _uses_onednn(x: Tensor, weight: Tensor) -> bool:
    few = _FEW_ROWS if weight.is_contiguous() else _FEW_IF_TRANSPOSED
    return (
        _ONEDNN
        and (_AVX512 or x.numel() < few * x.shape[-1])
        and x.is_cpu
        and x.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not _autocasts(x)
    )


def _for_training(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.get_autocast_dtype(x.device.type)
    return x.to(dtype), rounded(weight, dtype)


class _Matmul(torch.autograd.Function):
    """A matmul that keeps its input only if the weight needs a gradient, and never a widened weight."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if _autocasts(x):
            x, weight = _for_training(x, weight)
        context.half = half()
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        return matmul(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        of_x, of_weight, of_bias = context.needs_input_grad
        flat = gradient.flatten(0, -2)
        if context.half:
            gradient, weight = gradient.to(context.half.dtype), context.half.weight(weight)
        return (
            matmul(gradient, weight.T).to(flat.dtype) if of_x else None,
            matmul(flat.T, x.flatten(0, -2).T) if of_weight else None,
            flat.sum(0) if of_bias else None,
        )
