"""An edit: some sites, the tokens where it applies, and a change."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from circutils.engine.changes import Change
from circutils.errors import InputError, listing
from circutils.models.components import name_of, site_sets
from circutils.models.model import Model
from circutils.sites import Point, Site, Start, in_source

# For a point, what a change gets beside the old activation: [rows or 1, 1, columns or 1, units or 1, width].
type Others = Callable[[Point], Tensor | None]


@dataclass(frozen=True)
class Edit:
    sites: frozenset[Site]
    change: Change
    place: Any = None  # its tokens, which differ by row. Edits at one place can share a pass

    @cached_property
    def start(self) -> Start:
        return min((site.start for site in self.sites), key=Start.order)


class Masks(NamedTuple):
    """A place in one batch, as [rows, columns] of the decoder and of a translation model's source."""

    target: Tensor
    source: Tensor | None = None

    def of(self, point: Point) -> Tensor:
        return self.source if self.source is not None and in_source(point) else self.target


class Copies:
    """The edited copies of one pass, in the order in which they join it: one for each edit, all at one place."""

    def __init__(self, edits: Sequence[Edit], masks: Masks, others: Others) -> None:
        self.starts = [edit.start for edit in edits]
        self.masks, self.others = masks, others
        # Sparse, since a dense mask over a model's neurons would take gigabytes.
        self.slots = defaultdict[Point, dict[Change, list[tuple[int, int]]]](dict)
        for copy, edit in enumerate(edits):
            for site in edit.sites:
                self.slots[site.point].setdefault(edit.change, []).append((copy, site.unit))

    def apply(self, point: Point, value: Tensor, n_copies: int) -> Tensor:
        """`value`, [rows, copies or 1, columns, units, width], with this point's edits made in a new tensor."""
        value = value.expand(-1, n_copies, -1, -1, -1).clone()
        n_rows, _, n_columns, n_units, _ = value.shape
        row, column = self.masks.of(point)[:, -n_columns:].nonzero().T[..., None]
        if not len(row):
            return value
        column = column - n_columns  # from the right, where runs of different widths line up
        others = self.others(point)
        for change, slots in self.slots[point].items():
            copy, unit = torch.tensor(slots).T
            other = None
            if others is not None:
                own_column = column if others.shape[2] > 1 else 0
                other = others.expand(n_rows, -1, -1, n_units, -1)[row, 0, own_column, unit].to(value.device)
            value[row, copy, column, unit] = change(value[row, copy, column, unit], other).to(value.dtype)
        return value


def constants(model: Model, vectors: Mapping[str, Any], needed: Iterable[Site] = ()) -> dict[Point, Tensor]:
    """Vectors by name as `Others`, with zeros for a point's other units. The `needed` sites must all have one."""
    found = dict[Point, Tensor]()
    named = site_sets(model, {name: name for name in vectors}) if vectors else {}
    if missing := set(needed) - {site for (site,) in named.values()}:
        names = sorted(name_of(model, site) for site in missing)
        raise InputError(f"There is no vector for {listing(names)}: compute one for every component used.")
    for name, (site,) in named.items():
        n_units, width = model.shapes[site.point]
        if site.kind == "pattern":
            raise no_fixed_pattern()
        vector = torch.atleast_1d(torch.as_tensor(vectors[name]).detach())
        if vector.shape != (width,):
            raise InputError(
                f"The vector for {name} has shape {tuple(vector.shape)}, not {(width,)}: make it with this model."
            )
        if site.point not in found:
            found[site.point] = torch.zeros(1, 1, 1, n_units, width)
        found[site.point][0, 0, 0, site.unit] = vector
    return found


def no_fixed_pattern() -> InputError:
    return InputError(
        "A pattern is as wide as its prompt, so it has no mean or vector: patch or scale it, ablate it by 'zero' or "
        "'resample', or use set_attention or disable_heads."
    )
