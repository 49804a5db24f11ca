"""Lay examples out as rectangles of tokens, grouped so that little is padding.

A row holds its prompt, padded on the left, and then each answer of several tokens as a branch that sees
the prompt but no other branch. So every prompt ends in the same column and is computed once, however
many answers are scored after it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from circutils.engine.positions import Selection
from circutils.engine.tokens import Example, Ids
from circutils.errors import InputError

PADDING, PROMPT = -1, 0


@dataclass(frozen=True)
class Tokens:
    """Token `ids`, their `positions` in the text and their `branches`, each [rows, columns]."""

    ids: Tensor
    positions: Tensor
    branches: Tensor

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    def __getitem__(self, columns: slice) -> Tokens:
        return Tokens(self.ids[:, columns], self.positions[:, columns], self.branches[:, columns])

    def stack(self) -> Tensor:
        return torch.stack([self.ids, self.positions, self.branches])

    def __add__(self, other: Tokens) -> Tokens:
        return Tokens(*torch.cat([self.stack(), other.stack()], dim=2))

    def sees(self, keys: Tokens, window: int | None) -> Tensor:
        """Which of `keys` each of these tokens may attend to: [rows, columns, key columns]."""
        branch, back = keys.branches[:, None], self.positions[:, :, None] - keys.positions[:, None]
        visible = ((branch == PROMPT) | (branch == self.branches[:, :, None])) & (back >= 0)
        return visible & (back < window) if window else visible


class Batch:
    """Examples laid out together. The last `reads` columns are those whose logits may be read.

    `targets`, `sources` and `real` are [rows, candidates, tokens]: each token of each answer and
    distractor, the read column that predicts it, and whether it exists. `sides` is [rows, candidates]:
    1 for an answer, -1 for a distractor.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples
        every = [e.answers + e.distractors for e in examples]
        self.reads = max(read_columns(e) for e in examples)
        shape = (len(examples), max(map(len, every)))
        longest = max((len(ids) for row in every for ids in row), default=0)
        targets, sources, real = table = torch.zeros(3, *shape, longest, dtype=torch.long).numpy()
        sides = torch.zeros(shape, dtype=torch.long).numpy()
        for row, candidates in enumerate(every):
            stems = _stems(examples[row])
            starts = dict(zip(stems, accumulate(map(len, stems), initial=1), strict=False))
            for at, ids in enumerate(candidates):
                targets[row, at, : len(ids)], real[row, at, : len(ids)] = ids, 1
                sources[row, at, 1 : len(ids)] = range(starts[ids[:-1]], starts[ids[:-1]] + len(ids) - 1)
                sides[row, at] = 1 if at < len(examples[row].answers) else -1
        self.targets, self.sources, self.real = torch.from_numpy(table)
        self.sides = torch.from_numpy(sides)

    def tokens(self, prompts: Sequence[Ids]) -> Tokens:
        """One prompt for each row, followed by that row's answers."""
        width, padding, rows = max(map(len, prompts)), [(0, 0, PADDING)], []
        for prompt, example in zip(prompts, self.examples, strict=True):
            row = padding * (width - len(prompt)) + [(token, i, PROMPT) for i, token in enumerate(prompt)]
            for branch, stem in enumerate(_stems(example), 1):
                row += [(token, i, branch) for i, token in enumerate(stem, len(prompt))]
            rows.append(row + padding * (width + self.reads - 1 - len(row)))
        return Tokens(*torch.tensor(rows).permute(2, 0, 1))

    def mask(self, tokens: Tokens, selections: Sequence[Selection]) -> Tensor:
        """The selected columns of `tokens`, [rows, columns]."""
        mask, end = tokens.branches != PADDING, tokens.width - self.reads + 1
        lengths = (tokens.branches == PROMPT).sum(1).tolist()
        for row, (selection, length) in enumerate(zip(selections, lengths, strict=True)):
            if isinstance(selection, slice):
                mask[row, : end - length + selection.start] = False
            else:
                mask[row] = False
                mask[row, [end + i if i < 0 else end - length + i for i in selection]] = True
        return mask

    def columns_from_first(self, mask: Tensor) -> int:
        """How many columns there are from the first that is selected or read to the last."""
        return max(self.reads, int(mask.any(0).cumsum(0).count_nonzero()))


def read_columns(example: Example) -> int:
    return 1 + sum(map(len, _stems(example)))


def _stems(example: Example) -> list[Ids]:
    """The answers without their last tokens, which nothing reads. Answers with one stem share a branch."""
    return list(dict.fromkeys(ids[:-1] for ids in example.answers + example.distractors))


def row_limit(batch_size: int | None, default: int) -> int:
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size is {batch_size}: make it 1 or more.")
    return batch_size or default


def group(
    lengths: Sequence[int], costs: Sequence[float], most_tokens: int, most_rows: int
) -> Iterator[list[int]]:
    """Indices in batches of similar cost. A batch costs what its dearest row costs, for every row."""
    rows: list[int] = []
    width, needed = 0, 0.0
    for i in sorted(range(len(costs)), key=costs.__getitem__):
        width = max(width, lengths[i])
        full = len(rows) >= most_rows or (len(rows) + 1) * width > most_tokens
        # Padding the rows so far to this one's cost is worth it only below the overhead of another batch.
        if rows and (full or len(rows) * costs[i] - needed > 0.05 * needed + 64):
            yield rows
            rows, width, needed = [], lengths[i], 0.0
        rows.append(i)
        needed += costs[i]
    yield rows
