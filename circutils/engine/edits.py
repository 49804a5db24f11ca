"""One form for every intervention: at chosen components and tokens, a ← keep · a + gain · value."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from circutils.errors import InputError, listing
from circutils.models.components import component_sets
from circutils.models.model import Model
from circutils.sites import parse


class Activations(NamedTuple):
    """For each layer, heads' outputs z and the MLP's output, as [rows, columns, units, unit width].

    An MLP is one unit. Rows and columns may have size 1, for a value that is the same everywhere.
    """

    heads: list[Tensor]
    mlps: list[Tensor]

    @classmethod
    def from_vectors(
        cls, model: Model, vectors: Mapping[str, Tensor], needed: Iterable[Iterable[str]] = ()
    ) -> Activations:
        """Vectors by component name, with zeros for the rest. The sets in `needed` must all have one."""
        if missing := sorted({name for names in needed for name in names} - set(vectors)):
            raise InputError(
                f"There is no vector for {listing(missing)}: compute one for every component used."
            )
        heads = torch.zeros(model.n_layers, 1, 1, model.n_heads, model.head_width)
        mlps = torch.zeros(model.n_layers, 1, 1, 1, model.width)
        constant = cls(list(heads), list(mlps))
        for name in component_sets(model, list(vectors)) if vectors else ():
            slot, vector = constant.of(name)[0, 0], torch.as_tensor(vectors[name])
            if vector.shape != slot.shape:
                raise InputError(
                    f"The vector for {name} has shape {tuple(vector.shape)}, not {tuple(slot.shape)}: "
                    "make it with this model."
                )
            slot.copy_(vector.detach())
        return constant

    def of(self, name: str) -> Tensor:
        """One component's activation, [rows, columns, width]."""
        layer, head = parse(name)
        return self.mlps[layer][:, :, 0] if head is None else self.heads[layer][:, :, head]


@dataclass(frozen=True)
class Edits:
    """The edits of several copies of one run. Columns are counted back from the last."""

    members: Tensor  # [copies, layers, heads + 1], the MLP last
    where: Tensor  # [rows, columns]
    values: Activations
    keep: float
    gain: Tensor  # [rows or 1, copies]

    def __getitem__(self, copies: slice) -> Edits:
        return replace(self, members=self.members[copies], gain=self.gain[:, copies])

    def heads(self, z: Tensor, layer: int, columns: int) -> Tensor:
        return self._apply(z, self.members[:, layer, :-1], self.values.heads[layer], columns)

    def mlp(self, out: Tensor, layer: int, columns: int) -> Tensor:
        return self._apply(out[:, :, None], self.members[:, layer, -1:], self.values.mlps[layer], columns)[
            :, :, 0
        ]

    def _apply(self, activation: Tensor, members: Tensor, value: Tensor, columns: int) -> Tensor:
        """Edit in place. Only the chosen (copy, unit) slots are touched."""
        copy, unit = members.nonzero(as_tuple=True)
        if not len(copy):
            return activation
        slots = activation.unflatten(1, (-1, columns)).transpose(
            2, 3
        )  # [rows, copies, units, columns, width]
        old = slots[:, copy, unit]
        value = value[:, -columns:].transpose(1, 2)[:, unit].to(old.device)
        new = self.keep * old + self.gain[:, copy, None, None].to(old.device) * value
        slots[:, copy, unit] = torch.where(
            self.where[:, None, -columns:, None].to(old.device), new.to(old.dtype), old
        )
        return activation


def membership(model: Model, sets: Sequence[Iterable[str]]) -> Tensor:
    """Sets of component names as `Edits.members`."""
    members = torch.zeros(len(sets), model.n_layers, model.n_heads + 1, dtype=torch.bool)
    cells = members.numpy()
    for at, names in enumerate(sets):
        for layer, head in map(parse, names):
            cells[at, layer, -1 if head is None else head] = True
    return members


def first_layers(members: Tensor) -> Tensor:
    """The first layer that each copy edits; the last layer for a copy that edits nothing."""
    edited = members.any(-1)
    edited[:, -1] = True
    return edited.byte().argmax(-1)
