"""Call a model's own modules in float32, under whatever hooks a user has put on them.

The engine lays tokens out in its own way, so it can follow only a hook that treats all tokens alike.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from circutils.errors import InputError

_KNOWN = ("circutils.", "transformers.")  # ours treat tokens alike, and those of transformers only read


def _hooks(module: nn.Module) -> list[Callable[..., Any]]:
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
    tables = (*own, every_module._global_forward_pre_hooks, every_module._global_forward_hooks)
    return [hook for table in tables for hook in table.values()] if any(tables) else []


def is_plain(module: nn.Module) -> bool:
    """Whether nothing is attached to a module, so that computing it another way changes nothing."""
    return "forward" not in vars(module) and not _hooks(module)


def is_replaced(module: nn.Module) -> bool:
    """Whether a user has given the module another `forward`. A `device_map` only wraps it."""
    return "forward" in vars(module) and "_hf_hook" not in vars(module)


def has_users_hooks(module: nn.Module) -> bool:
    """On the module or any of its parts."""
    attached = [part for part in module.modules() if not is_plain(part)]
    owners = [_owner(hook) for part in attached for hook in _hooks(part)]
    return any(map(is_replaced, attached)) or not all(owner.startswith(_KNOWN) for owner in owners)


def _owner(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def cannot_replay() -> InputError:
    return InputError(
        "This model computes something that circutils cannot replay, most often a hook that edits a whole block, "
        "an attention module or a fixed position: remove it, or use `intervene` or `steered` in its place."
    )


def call(module: Any, x: Tensor) -> Tensor:
    """`module(x)`. It gets [rows, tokens, ...], as in the model's own pass, however many copies `x` has."""
    if not isinstance(module, nn.Module):
        return module(x)
    if (
        not module._modules
        and is_plain(module)
        and all(p is None or p.dtype == x.dtype for p in module._parameters.values())
    ):
        return module(x)
    if x.ndim > 3:
        return _checked(module, x.flatten(1, 2)).unflatten(1, x.shape[1:3])
    return _checked(module, x)


def call_around(module: nn.Module, x: Tensor, forward: Callable[[Tensor], Tensor]) -> Tensor:
    """`forward(x)` in place of the module's own, with the module's hooks before and after it."""
    if not _hooks(module):
        return forward(x)
    if has_users_hooks(module):
        with torch.no_grad():
            call(module, x)  # for its check
    before = vars(module).get("forward")
    vars(module)["forward"] = lambda flat: forward(flat.unflatten(1, x.shape[1:3])).flatten(1, 2).clone()
    try:
        return module(x.flatten(1, 2)).unflatten(1, (-1, x.shape[2]))
    finally:
        del vars(module)["forward"]
        if before:
            vars(module)["forward"] = before


def _checked(module: nn.Module, x: Tensor) -> Tensor:
    if not has_users_hooks(module):
        return _in_float32(module, x)
    with torch.no_grad():
        moved = _in_float32(module, x.roll((1, 1), (0, 1))).roll((-1, -1), (0, 1))
    y = _in_float32(module, x.clone())  # a hook may write into its input
    if (y - moved).abs().max() > 8 * torch.finfo(y.dtype).eps ** 0.7 * y.abs().max():
        raise cannot_replay()
    return y


def _in_float32(module: nn.Module, x: Tensor) -> Tensor:
    if x.dtype != torch.float32:  # token ids, or training in bfloat16
        return module(x)
    narrow = {name: p for name, p in module.named_parameters() if p.dtype != torch.float32}
    if (
        narrow and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    ):  # training's matmuls stay narrow
        narrow = {name: p for name, p in narrow.items() if p.ndim == 1}
    if not narrow:
        return module(x)
    if any(getattr(vars(part).get("_hf_hook"), "offload", False) for part in module.modules()):
        return _loaded(module, x.device)(x)
    return torch.func.functional_call(module, {name: p.detach().float() for name, p in narrow.items()}, x)


def _loaded(module: Any, device: torch.device) -> Any:
    """A twin of an offloaded module, with its weights in float32. The module itself would load them as they are stored."""
    twin, stored = copy(module), getattr(vars(module).get("_hf_hook"), "weights_map", None)
    if "_hf_hook" in vars(twin):
        del twin.forward
    twin._modules = {name: _loaded(part, device) for name, part in module._modules.items()}
    twin._parameters = {
        name: None
        if p is None
        else (stored[name] if stored is not None and p.is_meta else p).to(device, torch.float32)
        for name, p in module._parameters.items()
    }
    return twin
