"""Run a batch once, and keep what later passes will need."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from circutils.engine.attention import KeysValues
from circutils.engine.batching import PADDING, Tokens
from circutils.engine.edits import Copies
from circutils.engine.ends import embed, final_norm
from circutils.engine.forward import Past, Plan, run_blocks
from circutils.engine.frames import Frame
from circutils.models import kernels
from circutils.models.blocks import Block
from circutils.models.model import Model
from circutils.models.precision import half
from circutils.sites import Point, in_source

_WORTH_A_PASS = 96  # tokens saved


@dataclass(frozen=True)
class Wanted:
    """What to keep of a run, beside the keys and values of every column."""

    columns: int  # the last so many
    points: Collection[Point] = ()
    replayed: bool = False  # also what copies need to join, and to multiply only their differences
    reduce: Callable[[Point, Tensor], Tensor] | None = None  # kept in place of each point's activation
    layers: int | None = None  # stop the decoder after so many


@dataclass
class Recording:
    values: dict[Point, Tensor] = field(default_factory=dict)  # each [rows, 1, columns, units, width]
    keys_values: dict[tuple[str, int], KeysValues] = field(default_factory=dict)
    base: dict[Any, tuple[Tensor, Tensor]] = field(default_factory=dict)
    last: Tensor = field(
        default_factory=lambda: torch.empty(0)
    )  # what the final norm reads: [rows, 1, columns, width]
    memory: Tensor | None = None  # the encoder's output
    tokens: Tokens | None = None  # if they are rows of prompts, which a later run can share


def record_run(
    model: Model,
    tokens: Tokens,
    wanted: Wanted,
    *,
    like: Recording | None = None,
    edits: Copies | None = None,
) -> Recording:
    """Leading columns that are the same in the recording `like` are not computed again.

    Without one, an opening that all rows have in common, such as a system prompt, is computed for one of them.
    """
    shared = 0
    if not model.translates:
        like = like or _common_opening(model, tokens, tokens.width - wanted.columns)
        shared = min(_shared_columns(model, tokens, like), tokens.width - wanted.columns)
    frame = Frame.of(model, tokens, shared)
    run = record_frame(frame, tokens.ids[:, shared:], wanted, like.keys_values if like else None, edits)
    run.tokens = tokens
    return run


def record_frame(
    frame: Frame, ids: Tensor, wanted: Wanted, past: Past | None = None, edits: Copies | None = None
) -> Recording:
    model, run = frame.model, Recording()
    if (source := frame.source) is not None:
        plan = _Record(Frame.of_source(model, source), run, wanted, None, edits)
        x = run_blocks(model.blocks("e"), embed(model, source.ids, source.positions, "e"), plan)
        run.memory = final_norm(model, x, "e")
    plan = _Record(frame, run, wanted, past, edits)
    blocks = [block for block in model.blocks() if wanted.layers is None or block.layer < wanted.layers]
    run.last = run_blocks(blocks, embed(model, ids, frame.positions), plan)
    return run


class _Record(Plan):
    def __init__(
        self, frame: Frame, run: Recording, wanted: Wanted, past: Past | None, edits: Copies | None
    ) -> None:
        super().__init__(frame, past, memory=run.memory)
        self.run, self.wanted, self.edits = run, wanted, edits
        self.kept = set(wanted.points)
        if wanted.replayed:
            for stack, (n_layers, _) in frame.model.attention.items():
                self.kept |= {
                    (stack, layer, kind) for layer in range(n_layers + 1) for kind in ("resid", "z")
                }
        self.points = self.kept | set(edits.slots if edits else ())
        self._input: tuple[Tensor, Tensor] | None = None

    def last_columns(self, value: Tensor) -> Tensor:
        """A copy, so that the other columns can be freed."""
        n = self.wanted.columns
        return value if value.shape[2] <= n else value[:, :, -n:].clone()

    def at(self, point: Point, value: Tensor) -> Tensor:
        if self.edits and point in self.edits.slots:
            value = self.edits.apply(point, value, 1)
        if point in self.kept:
            kept = value if in_source(point) else self.last_columns(value)
            self.run.values[point] = self.wanted.reduce(point, kept) if self.wanted.reduce else kept
        return value

    def join_after(self, block: Block, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        if is_last(self.frame.model, block):
            return x[:, :, -self.wanted.columns :], z[:, :, -self.wanted.columns :]
        return x, z

    def keys_values(self, block: Block, k: Tensor, v: Tensor) -> list[KeysValues]:
        keys, values = (torch.cat(parts, 2) for parts in zip(*super().keys_values(block, k, v), strict=True))
        self.run.keys_values[block.stack, block.layer] = keys, values
        return [(keys, values)]

    def linear(self, module: Any, x: Tensor, activation: Any = None) -> Tensor:
        if not (self.wanted.replayed and half() and kernels.weights(module)):
            return super().linear(module, x, activation)
        if self._input is None or self._input[0] is not x:  # q, k and v share theirs
            self._input = x, self.last_columns(x)
        y = kernels.linear(module, x)
        self.run.base[module] = self._input[1], self.last_columns(y)
        return kernels.activate(activation, y)


def is_last(model: Model, block: Block) -> bool:
    """After this block's attention, no column affects another."""
    return block.layer == model.n_layers - 1 and block.stack in "ac"


def _is_long(model: Model, tokens: Tokens) -> Tensor:
    return tokens.positions.amax(1) >= (model.long_above or torch.inf)


def _shared_columns(model: Model, tokens: Tokens, like: Recording | None) -> int:
    if like is None or like.tokens is None or not _is_long(model, tokens).equal(_is_long(model, like.tokens)):
        return 0
    most = min(tokens.width, like.tokens.width)
    same = (tokens[:most].stack() == like.tokens[:most].stack()).all(0).all(0)
    return int(same.cumprod(0).sum())


def _common_opening(model: Model, tokens: Tokens, most: int) -> Recording | None:
    """Keys and values of the leading columns in which every row has padding or the longest row's text."""
    before = tokens[:most]
    longest = before.ids[int((before.branches != PADDING).sum(1).argmax())]
    agrees = (before.ids == longest[before.positions]) | (before.branches == PADDING)
    opening = before[: int(agrees.all(0).cumprod(0).sum())]
    if opening.ids.numel() - opening.width < _WORTH_A_PASS or _is_long(model, tokens).any():
        return None
    alone = record_run(model, Tokens.of([tuple(longest[: opening.width].tolist())]), Wanted(1))
    spread = {
        block: (k[0, 0, opening.positions][:, None], v[0, 0, opening.positions][:, None])
        for block, (k, v) in alone.keys_values.items()
    }
    return Recording(keys_values=spread, tokens=opening)
