"""A frame: the columns that a pass computes, what each can see, and how its position enters attention."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from circutils.engine.batching import PADDING, Tokens
from circutils.models.blocks import Block
from circutils.models.model import Model


@dataclass
class Frame:
    """The keys are the past columns, which come from a recording, and then the frame's own."""

    model: Model
    stack: str  # "e" for an encoder
    positions: Tensor  # [rows, columns]
    key_positions: Tensor  # [rows, keys]
    visible: Tensor  # [rows, columns, keys]
    source: Tokens | None = None  # what cross-attention sees
    _biases: dict[object, Tensor] = field(default_factory=dict)
    _angles: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, tokens: Tokens, shared: int = 0) -> Frame:
        """A decoder's columns after the first `shared`."""
        own = tokens[shared:]
        return cls(model, model.decoder, own.positions, tokens.positions, own.sees(tokens), tokens.source)

    @classmethod
    def of_source(cls, model: Model, source: Tokens) -> Frame:
        visible = (source.branches != PADDING)[:, None].expand(-1, source.width, -1)
        return cls(model, "e", source.positions, source.positions, visible)

    @property
    def width(self) -> int:
        return self.positions.shape[1]

    @property
    def n_past(self) -> int:
        return self.key_positions.shape[1] - self.width

    @cached_property
    def is_causal(self) -> bool:
        """Whether each column sees just itself and those before it: no past, padding or branches."""
        return not self.n_past and bool((self.visible == torch.ones_like(self.visible[0]).tril()).all())

    def bias(self, block: Block) -> Tensor:
        """What is added to one copy's attention scores, −∞ where a key is hidden: [rows, 1 or heads, columns, keys]."""
        key = (block.stack, block.window, block.device)
        if key not in self._biases:
            self._biases[key] = self._bias(block).to(block.device)
        return self._biases[key]

    def _bias(self, block: Block) -> Tensor:
        if block.stack == "c":
            assert self.source is not None
            return torch.where(self.source.branches != PADDING, 0.0, -torch.inf)[:, None, None]
        queries, keys = self.positions[:, :, None], self.key_positions[:, None]
        visible = self.visible & (queries - keys < block.window) if block.window else self.visible
        if (by_position := self.model.architecture.position_bias) is None:
            return torch.where(visible, 0.0, -torch.inf)[:, None]
        table = by_position(self.model.stack(self.stack), int(keys.max()) + 1).float()
        return (
            table[:, queries, keys]
            .transpose(0, 1)
            .masked_fill(~visible[:, None].to(table.device), -torch.inf)
        )

    def bias_side_by_side(self, block: Block, copies: int) -> Tensor:
        """`bias` for copies in one row: each sees the past and itself, never another copy."""
        key, bias = ("side by side", block.window, block.device), self.bias(block)
        if copies == 1:
            return bias
        columns = copies * self.width
        if key not in self._biases or self._biases[key].shape[2] < columns:
            past, own = bias.split([self.n_past, self.width], -1)
            copy = torch.arange(columns, device=bias.device) // self.width
            own = own.repeat(1, 1, copies, copies).masked_fill(copy != copy[:, None], -torch.inf)
            self._biases[key] = torch.cat([past.repeat(1, 1, copies, 1), own], -1)
        return self._biases[key][..., :columns, : self.n_past + columns]

    def rotate(self, block: Block, x: Tensor) -> Tensor:
        """Queries or keys [rows, copies, columns, heads, head width], turned by their positions."""
        key = (block.rotary_type, x.device)
        if key not in self._angles:
            if self.model.part("rotary") is None:
                return x
            cos, sin = self._cos_sin(block).to(x.device)[:, :, None, :, None]
            sin[..., : sin.shape[-1] // 2] *= -1
            self._angles[key] = cos, sin
        cos, sin = (part.to(x.dtype) for part in self._angles[key])
        width = cos.shape[-1]
        turned = torch.addcmul(x[..., :width] * cos, x[..., :width].roll(width // 2, -1), sin)
        return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], dim=-1)

    def _cos_sin(self, block: Block) -> Tensor:
        """[2, rows, columns, width]. Where angles depend on a text's length, each text gets its own."""

        def angles(positions: Tensor) -> Tensor:
            like = torch.empty(0, device=block.device)
            return torch.stack(
                self.model.part("rotary")(like, positions.to(block.device), *block.rotary_type)
            )

        if (limit := self.model.long_above) is None:
            return angles(self.positions)
        short = angles(self.positions.clamp(max=limit - 1))
        long = angles(torch.nn.functional.pad(self.positions, (0, 1), value=limit))[:, :, :-1]
        last_to_see = (self.visible[..., self.n_past :] * self.positions[..., None]).amax(1)
        return torch.where((last_to_see >= limit)[..., None].to(long.device), long, short)
