"""A shallow copy of a model for training: it shares the frozen weights, and owns only what trains."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from peft import LoraConfig, inject_adapter_in_model

from circutils.errors import InputError
from circutils.methods.tuning.updates import Delta
from circutils.models.blocks import Block, shape_of
from circutils.models.model import Model, shallow_copy
from circutils.models.precision import rounded
from circutils.sites import Site


class Trainee:
    """`model` computes with the changes in `parameters`. Nothing is attached to the original, or written to it."""

    def __init__(self, original: Model, dtype: torch.dtype) -> None:
        if any("lora_" in n for n, _ in original.module.named_parameters()):
            raise InputError(
                "This model has an adapter inside it: call merge_and_unload() on it before tuning."
            )
        if original.dtype == torch.float16:
            raise InputError(
                "Gradients underflow in float16: load the model with dtype='bfloat16' or 'float32'."
            )
        self.model = shallow_copy(original)
        self.model.module.eval()
        self.dtype, self.parameters = dtype, list[Tensor]()
        self._names = {id(p): name for name, p in self.model.module.named_parameters()}
        self._deltas: dict[str, Callable[[], Delta]] = {}

    def deltas(self) -> dict[str, Delta]:
        """What training changed. They take the trained parameters' memory, so this comes last."""
        with torch.no_grad():
            found = {name: compute() for name, compute in self._deltas.items()}
        return {name: Delta(*(t if t is None else t.detach().cpu() for t in d)) for name, d in found.items()}  # type: ignore[arg-type]

    def cast_frozen(self) -> None:
        """Keep the blocks' frozen matrices in the dtype of the matmuls, so that no step converts them."""
        if self.dtype == torch.float32:
            return
        for module in self.model.part("blocks").modules():
            if type(module).__name__ in ("Linear", "Conv1D") and not module.weight.requires_grad:
                module.weight.data = rounded(module.weight.data, self.dtype)

    def free(self, modules: Iterable[nn.Module]) -> None:
        """Train float32 copies of these modules' parameters."""
        for parameter in {id(p): p for module in modules for p in module.parameters()}.values():
            base = parameter.data
            parameter.data = base.to(torch.float32, copy=True)
            self.parameters.append(parameter.requires_grad_())
            self._deltas[self._names[id(parameter)]] = partial(
                lambda new, old: Delta(new.data.sub_(old)), parameter, base
            )

    def free_matrices(self, modules: Iterable[nn.Module]) -> None:
        """`free`, for modules with projections: only in training mode do those give their weights a gradient."""
        modules = list(modules)
        for part in (part for module in modules for part in module.modules()):
            part.training = type(part).__name__ in ("Linear", "Conv1D")  # dropout stays off
        self.free(modules)

    def free_norms(self) -> None:
        parts = [*self.model.part("blocks").modules(), self.model.part("final_norm")]
        self.free(part for part in parts if type(part).__name__.endswith("Norm"))

    def free_all(self) -> None:
        parts = [
            self.model.part(name) for name in ("embedding", "position_embedding", "blocks", "final_norm")
        ]
        self.free_matrices(
            part for part in (*parts, self.model.module.get_output_embeddings()) if part is not None
        )

    def free_mlps(self, layers: Iterable[int]) -> None:
        blocks = self.model.blocks()
        self.free_matrices(blocks[layer].mlp for layer in layers)

    def free_units(self, sites: Iterable[Site], projections: str) -> None:
        """Train the rows of q, k and v, and the columns of o, that belong to these heads; and likewise for neurons."""
        blocks = {(block.stack, block.layer): block for block in self.model.every_block()}
        slices = defaultdict[tuple[Any, bool], set[int]](set)
        for site in sites:
            block = blocks[site.stack, site.layer]
            own = (
                _of_neuron(block, site.unit)
                if site.kind == "neuron"
                else _of_head(block, site.unit, projections)
            )
            for module, of_input, features in own:
                slices[module, of_input].update(features)
        for (module, of_input), chosen in slices.items():
            self._add_slice(module, torch.tensor(sorted(chosen), device=module.weight.device), of_input)

    def _add_slice(self, module: Any, index: Tensor, of_input: bool) -> None:
        n_out, n_in = shape_of(module)
        weight = self._new((n_out, len(index)) if of_input else (len(index), n_in), index.device)
        bias = None if of_input or module.bias is None else self._new((len(index),), index.device)

        def hook(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            if of_input:
                return output + F.linear(inputs[0].index_select(-1, index), weight)
            x = inputs[0]
            return output.index_add(
                -1, index, F.linear(x, weight.to(x), bias if bias is None else bias.to(x))
            )

        module.register_forward_hook(hook)
        transposed = not isinstance(module, nn.Linear)
        where = {"columns" if of_input != transposed else "rows": index}
        self._deltas[self._names[id(module.weight)]] = lambda: Delta(
            weight.T if transposed else weight, **where
        )
        if bias is not None:
            self._deltas[self._names[id(module.bias)]] = lambda: Delta(bias, rows=index)

    def _new(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        self.parameters.append(torch.zeros(shape, device=device, requires_grad=True))
        return self.parameters[-1]

    def add_lora(self, rank: int, seed: int) -> None:
        """peft's adapters on every attention projection, with α twice the rank."""
        self.cast_frozen()
        modules = [module for block in self.model.blocks() for module in (*block.qkv, block.out)]
        paths = [self._names[id(module.weight)].removesuffix(".weight") for module in modules]
        transposed = not isinstance(modules[0], nn.Linear)
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=paths, fan_in_fan_out=transposed)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            inject_adapter_in_model(config, self.model.module)
        for path in paths:
            adapted = self.model.module.get_submodule(path)
            a, b = (part["default"].float().weight for part in (adapted.lora_A, adapted.lora_B))
            self.parameters += [a, b]
            self._deltas[f"{path}.weight"] = partial(
                lambda a, b: Delta(a.T, right=2 * b.T) if transposed else Delta(2 * b, right=a), a, b
            )


type _Slice = tuple[
    Any, bool, list[int]
]  # a projection, whether of its input or its output, and those features


def _of_head(block: Block, head: int, projections: str) -> list[_Slice]:
    q, k, v = block.split_qkv([torch.arange(shape_of(module)[0]) for module in block.qkv])
    group = head // (len(q) // len(k))
    of_q, of_k, of_v = block.qkv if len(block.qkv) == 3 else block.qkv * 3
    slices = {
        "q": (of_q, False, q[head].tolist()),
        "k": (of_k, False, k[group].tolist()),
        "v": (of_v, False, v[group].tolist()),
        "o": (block.out, True, list(range(head * block.head_width, (head + 1) * block.head_width))),
    }
    return [own for kind, own in slices.items() if kind in projections]


def _of_neuron(block: Block, neuron: int) -> list[_Slice]:
    rows = [neuron, block.n_neurons + neuron] if block.table.gate_in_up else [neuron]
    inputs = [(module, False, rows) for module in (block.gate, block.up) if module is not None]
    return [*inputs, (block.down, True, [neuron])]
