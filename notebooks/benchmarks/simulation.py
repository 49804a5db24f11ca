"""Run circutils on tensors that have shapes but no values, and count the bytes that a GPU would hold."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import circutils as cu
from circutils.models import memory

aten = torch.ops.aten


def shape_only(config: Any, tokenizer: Any) -> cu.Model:
    """A model of this config in bfloat16, on torch's meta device."""
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = cu.load_model(module.eval(), tokenizer=tokenizer)
    model.verified = True  # it has no logits to compare
    return model


class Meter(TorchDispatchMode):
    """The `peak` bytes of the meta tensors that are made while it is on. Values that leave the device are random."""

    def __init__(self) -> None:
        super().__init__()
        self.held, self.peak, self.seen = 0, 0, set[int]()

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        inputs = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor) and x.is_meta]
        if inputs and operation in (aten._local_scalar_dense.default, aten.is_nonzero.default):
            return True if inputs[0].dtype == torch.bool else 1.0
        if inputs and operation is aten._to_copy.default and options.get("device") == torch.device("cpu"):
            return torch.rand(inputs[0].shape).to(options.get("dtype", inputs[0].dtype))
        result = operation(*arguments, **options)
        given = {x.untyped_storage()._cdata for x in inputs}
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor) and output.is_meta:
                self._count(output.untyped_storage(), given)
        return result

    def _count(self, storage: torch.UntypedStorage, given: set[int]) -> None:
        key = storage._cdata
        if key in given or key in self.seen:  # a view
            return
        self.seen.add(key)
        self.held += storage.nbytes()
        self.peak = max(self.peak, self.held)
        weakref.finalize(storage, self._free, key, storage.nbytes())

    def _free(self, key: int, size: int) -> None:
        self.seen.discard(key)
        self.held -= size


@contextmanager
def on_a_card_of(gigabytes: float) -> Iterator[Meter]:
    """circutils sizes its batches for a device of this size."""
    with mock.patch.object(memory, "device_bytes", lambda _: int(gigabytes * 1e9)), Meter() as meter:
        yield meter
