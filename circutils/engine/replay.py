"""Replay only what an edit can change.

1. Columns before the first edited one are a shared prefix: their keys and values come from the recording.
2. A copy joins the pass where its first edit is, from the recorded residual stream.
3. Many copies go through in one pass.
4. The last layer finishes only the columns whose logits are read.

Every step is exact, and the model is only ever read.
"""

from collections import Counter

import torch
from torch import Tensor

from circutils.engine.edits import Copies
from circutils.engine.ends import final_norm
from circutils.engine.forward import Plan, run_blocks
from circutils.engine.frames import Frame
from circutils.engine.recording import Recording, is_last
from circutils.models.blocks import Block
from circutils.sites import Point, Start


def replay(run: Recording, frame: Frame, copies: Copies, reads: int) -> Tensor:
    """The last residual stream of each copy, [rows, copies, reads, width], recomputing the frame's columns.

    If one copy starts in an encoder, all must, and the frame must hold every column.
    """
    model, starts, memory = frame.model, copies.starts, None
    if starts[0].stack == "e":
        assert frame.source is not None
        encoded = _Replay(run, Frame.of_source(model, frame.source), copies, starts).run_stack()
        memory = final_norm(model, encoded, "e")
        starts = [Start("d", 0, after_attention=False)] * len(starts)
    return _Replay(run, frame, copies, starts, memory, reads).run_stack()[:, :, -reads:]


class _Replay(Plan):
    def __init__(
        self,
        run: Recording,
        frame: Frame,
        copies: Copies,
        starts: list[Start],
        memory: Tensor | None = None,
        reads: int = 0,
    ) -> None:
        super().__init__(frame, run.keys_values, run.base, memory)
        self.run, self.copies, self.points, self.reads = run, copies, copies.slots, reads
        self.first, self.joining = starts[0], Counter(starts)
        self.n_copies = 0  # that have joined

    def run_stack(self) -> Tensor:
        first = self.first._replace(after_attention=False).order()
        blocks = self.frame.model.blocks(self.frame.stack)
        later = [block for block in blocks if Start(block.stack, block.layer, False).order() >= first]
        return run_blocks(later, torch.empty(0), self)

    def at(self, point: Point, value: Tensor) -> Tensor:
        return self.copies.apply(point, value, self.n_copies)

    def join_before(self, stack: str, layer: int, x: Tensor) -> Tensor:
        if n := self.joining[Start(stack, layer, after_attention=False)]:
            x = self._joined(x, self.run.values[stack, layer, "resid"][..., 0, :], n)
            self.n_copies += n
        return x

    def heads(self, block: Block, x: Tensor) -> Tensor:
        return super().heads(block, x) if self.n_copies else x

    def project(self, block: Block, x: Tensor) -> list[Tensor]:
        if block.stack != "c" or self.memory is not None:
            return super().project(block, x)
        q = self.linear(block.qkv[0], self.norm(block.attention_norm, x))  # the source is as it was recorded
        return [q.unflatten(-1, (-1, block.head_width)), *self.past[block.stack, block.layer]]

    def join_after(self, block: Block, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        if n := self.joining[Start(block.stack, block.layer, after_attention=True)]:
            x = self._joined(x, self.run.values[block.stack, block.layer, "resid"][..., 0, :], n)
            z = self._joined(z, self.run.values[block.stack, block.layer, "z"], n)
            self.n_copies += n
        if is_last(self.frame.model, block):
            return x[:, :, -self.reads :], z[:, :, -self.reads :]
        return x, z

    def _joined(self, ongoing: Tensor, recorded: Tensor, n: int) -> Tensor:
        """The copies so far, and `n` more of the recording. The first to join stay one until an edit makes them differ."""
        recorded = recorded[:, :, -self.frame.width :]
        if not self.n_copies:
            return recorded
        ongoing, recorded = ongoing.to(recorded.device), recorded[:, :, -ongoing.shape[2] :]
        return torch.cat([_repeated(ongoing, self.n_copies), _repeated(recorded, n)], 1)


def _repeated(x: Tensor, copies: int) -> Tensor:
    return x.expand(len(x), copies, *x.shape[2:])
