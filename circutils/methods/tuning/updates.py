"""What a fine-tune changed: apply it for a while, save it small, or save the whole tuned model."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from circutils.errors import InputError
from circutils.io.files import replacing
from circutils.io.formats import read_tensors
from circutils.models.edited import Edited
from circutils.models.model import Model, shallow_copy
from circutils.models.precision import rounded

FORMAT = 2
_APPLIED = "circutils_updates"  # in a model's config, which is copied and saved with its weights


class Delta(NamedTuple):
    """What is added to one parameter: `values`, to all of it or to some `rows` or `columns`, or `values @ right`."""

    values: Tensor
    rows: Tensor | None = None
    columns: Tensor | None = None
    right: Tensor | None = None

    def added_to(self, weight: Tensor) -> Tensor:
        values, total = self.values.to(weight.device), weight.to(torch.float32, copy=True)
        if self.rows is not None or self.columns is not None:
            axis, index = (0, self.rows) if self.columns is None else (1, self.columns)
            total.index_add_(axis, torch.as_tensor(index, device=weight.device), values)
        else:
            total += values if self.right is None else values @ self.right.to(weight.device)
        return rounded(total, weight.dtype)


@dataclass(frozen=True, repr=False, eq=False)
class Update:
    """Changes to the parameters of one model. `notes` is saved with them, and may hold anything that JSON can."""

    deltas: dict[str, Delta]
    probe: Tensor  # a few of the base model's weights, by which it is recognised
    model: str
    method: str
    losses: list[float]  # of each step
    notes: dict[str, Any] = field(default_factory=dict)
    after: list[str] | None = None  # the `key` of each update that the base model had; format 1 does not say

    @cached_property
    def key(self) -> str:
        """Tells this update from any other, in memory and on disk."""
        digest = hashlib.sha256()
        for name, delta in sorted(self.deltas.items()):
            digest.update(name.encode() + torch.atleast_2d(delta.values)[:8].contiguous().numpy().tobytes())
        digest.update(json.dumps(self.losses).encode())
        return digest.hexdigest()[:16]

    @property
    def n_parameters(self) -> int:
        """The numbers that were trained, each counted once even if several heads share it."""
        return sum(t.numel() for d in self.deltas.values() for t in (d.values, d.right) if t is not None)

    def applied(self, model: Model) -> Edited:
        """Inside the context, `model` is the tuned model, for circutils and for plain transformers alike.

        Changed parameters are swapped for copies, so the base weights are never written to.
        """
        return Edited(model, partial(self._swapped_in, model))

    @contextmanager
    def _swapped_in(self, model: Model) -> Iterator[None]:
        parameters, earlier = dict(model.module.named_parameters()), updates_in(model)
        if self.key in earlier:
            raise InputError(
                f"This update is already in {model.name}: apply it to the model that it was trained on."
            )
        found = probe(model)
        # Equal in bfloat16, so that the dtype in which a model is loaded does not matter.
        same = found.shape == self.probe.shape and (found != self.probe).float().mean() < 0.1
        if not same or self.after not in (None, earlier) or not self.deltas.keys() <= parameters.keys():
            raise InputError(
                f"This update was trained on other weights than {model.name} has now: load {self.model}, "
                "and first apply just the updates that it was trained on top of."
            )
        originals = {name: parameters[name].data for name in self.deltas}
        config = vars(model.module.config)
        try:
            config[_APPLIED] = [*earlier, self.key]
            with torch.inference_mode(False):
                for name, delta in self.deltas.items():
                    parameters[name].data = delta.added_to(originals[name])
            yield
        finally:
            config[_APPLIED] = earlier
            if not earlier:
                del config[_APPLIED]
            for name, original in originals.items():
                parameters[name].data = original

    def merged(self, model: Model) -> Model:
        """The tuned model as a new model, which shares the unchanged weights with `model`."""
        with self.applied(model):
            return shallow_copy(model)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a safetensors file, of the size of what was trained, that `circutils.load_update` reads."""
        tensors = {"probe": self.probe} | {
            f"{name}:{part}": tensor.clone(memory_format=torch.contiguous_format)
            if part != "values"
            else tensor.contiguous()
            for name, delta in self.deltas.items()
            for part, tensor in delta._asdict().items()
            if tensor is not None
        }
        header = {"format": FORMAT} | {
            k: getattr(self, k) for k in ("model", "method", "losses", "notes", "after")
        }
        with replacing(path) as unfinished:
            save_file(tensors, unfinished, {"circutils.update": json.dumps(header)})

    def save_pretrained(self, model: Model, folder: str | PathLike[str]) -> None:
        """Write the tuned model and its tokenizer as an ordinary checkpoint, to a new or empty folder."""
        target = Path(folder).expanduser().resolve()
        if target.exists() and (target.is_file() or any(target.iterdir())):
            raise InputError(f"{str(folder)!r} is not an empty folder: choose a new one.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.applied(model), tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
            model.module.save_pretrained(whole := Path(scratch, "whole"))
            model.tokenizer.save_pretrained(whole)
            if target.exists():
                target.rmdir()
            whole.rename(target)

    def __repr__(self) -> str:
        losses = f", loss {self.losses[0]:.3g} to {self.losses[-1]:.3g}" if self.losses else ""
        cut = f", {self.notes['shortened']} texts shortened" if self.notes.get("shortened") else ""
        return f"Update({self.method} of {self.model}: {self.n_parameters:,} parameters, {len(self.losses)} steps{losses}{cut})"


def updates_in(model: Model) -> list[str]:
    return list(getattr(model.module.config, _APPLIED, []))


def probe(model: Model) -> Tensor:
    parameters = list(model.module.parameters())
    if any(parameter.is_meta for parameter in parameters):
        raise InputError("Tuning needs every weight in memory: load the model without offloading.")
    firsts = [p.detach()[(0,) * (p.ndim - 1)][:16].cpu().bfloat16() for p in parameters if p.ndim]
    return torch.cat(firsts)


def load_update(path: str | PathLike[str]) -> Update:
    """An update written by `Update.save`."""
    expected = "a file of tuned weights: give one written by Update.save"
    header, mapped = read_tensors(path, "pt", "circutils.update", FORMAT, expected)
    tensors = {name: tensor.clone() for name, tensor in mapped.items()}  # so that the file can be replaced
    names = [key.removesuffix(":values") for key in tensors if key.endswith(":values")]
    deltas = {name: Delta(*(tensors.get(f"{name}:{part}") for part in Delta._fields)) for name in names}  # type: ignore[arg-type]
    return Update(deltas, tensors["probe"], **header)
