"""Lay out sources, and each one's candidate translations as a tree of decoder inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from circutils.engine.batching import Tokens
from circutils.engine.tokens import Ids

NO_TARGET = -1
Marks = Sequence[Sequence[Sequence[int]]]  # for each row and candidate, some positions in its target


class Trees(NamedTuple):
    """Candidates share a column as long as their tokens, and their marks, have been the same."""

    source: Tokens
    ids: Tensor  # [rows, columns]
    positions: Tensor
    real_target: Tensor
    sees: Tensor  # [rows, columns, columns]
    targets: Tensor  # [rows, columns, candidates]: the token that the column is scored on
    marks: Tensor  # [rows, kinds of mark, columns]
    exists: Tensor  # [rows, candidates]

    @classmethod
    def grow(
        cls,
        start_id: int,
        sources: Sequence[Ids],
        candidates: Sequence[Sequence[Ids]],
        unscored: Sequence[int],
        marks: Sequence[Marks],
    ) -> Trees:
        """`unscored` counts each row's leading tokens that are given. Position i predicts token i."""
        paths, flags = list[list[list[int]]](), list[list[np.ndarray]]()
        for row, texts in enumerate(candidates):
            nodes = dict[tuple[int, int, bytes], int]()
            paths.append([])
            flags.append([np.zeros((len(ids), len(marks)), bool) for ids in texts])
            for at, (ids, marked) in enumerate(zip(texts, flags[row], strict=True)):
                for kind, positions in enumerate(marks):
                    marked[[i for i in positions[row][at] if i < len(ids)], kind] = True
                path = [-1]
                for token, flag in zip((start_id, *ids), marked, strict=False):
                    path.append(nodes.setdefault((path[-1], token, flag.tobytes()), len(nodes)))
                paths[row].append(path[1:])
        shape = (len(sources), 1 + max(max(path) for row in paths for path in row))
        inputs, places, filled = torch.zeros(3, *shape, dtype=torch.long).numpy()
        sees = np.tile(np.eye(shape[1], dtype=bool), (shape[0], 1, 1))
        targets = np.full((*shape, max(map(len, candidates))), NO_TARGET)
        masks = np.zeros((*shape, len(marks)), bool)
        for row, (texts, given) in enumerate(zip(candidates, unscored, strict=True)):
            for at, (ids, path) in enumerate(zip(texts, paths[row], strict=True)):
                inputs[row, path], places[row, path], filled[row, path] = (
                    (start_id, *ids[:-1]),
                    range(len(ids)),
                    1,
                )
                sees[row][np.ix_(path, path)] = np.tri(len(path), dtype=bool)
                targets[row, path[given:], at], masks[row, path] = ids[given:], flags[row][at]
        exists = np.arange(targets.shape[2]) < np.array([[len(texts)] for texts in candidates])
        rest = (inputs, places, filled > 0, sees, targets, masks.transpose(0, 2, 1), exists)
        return cls(Tokens.of(sources), *map(torch.from_numpy, rest))

    def decisive(self) -> Tensor:
        """The columns on which a row's candidates are not all scored alike. No others count towards a margin."""
        return ((self.targets != self.targets[..., :1]) & self.exists[:, None]).any(-1)


def pad(rows: Sequence[Sequence[int]], value: int = 0) -> tuple[Tensor, Tensor]:
    """Rows padded on the right, and which cells are real."""
    width = max(map(len, rows))
    real = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
    return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows]), real
