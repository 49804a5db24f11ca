"""Lay examples out as rectangles of tokens, grouped so that little is padding.

A row holds its prompt, padded on the left, and then each answer of several tokens as a branch that sees
the prompt but no other branch. So every prompt ends in the same column and is computed once, however
many answers are scored after it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from circutils.engine.positions import Selection
from circutils.engine.tokens import Example, Ids
from circutils.errors import InputError
from circutils.models import memory
from circutils.models.model import Model

PADDING, PROMPT = -1, 0
_MOST_ROWS = 64


@dataclass(frozen=True)
class Tokens:
    """Token `ids`, their `positions` in the text and their `branches`, each [rows, columns]."""

    ids: Tensor
    positions: Tensor
    branches: Tensor
    source: Tokens | None = None  # what a translation model's encoder reads

    @classmethod
    def of(cls, prompts: Sequence[Ids]) -> Tokens:
        """Prompts, padded on the left."""
        width = max(map(len, prompts))
        ids = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts])
        positions = torch.arange(width) - torch.tensor([[width - len(prompt)] for prompt in prompts])
        return cls(ids, positions.clamp(min=0), torch.where(positions < 0, PADDING, PROMPT))

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    def __getitem__(self, columns: slice) -> Tokens:
        return Tokens(
            self.ids[:, columns], self.positions[:, columns], self.branches[:, columns], self.source
        )

    def stack(self) -> Tensor:
        return torch.stack([self.ids, self.positions, self.branches])

    def __add__(self, other: Tokens) -> Tokens:
        ids, positions, branches = torch.cat([self.stack(), other.stack()], dim=2)
        return Tokens(ids, positions, branches, self.source)

    def sees(self, keys: Tokens) -> Tensor:
        """Which of `keys` each of these tokens may attend to in a decoder: [rows, columns, key columns]."""
        branch = keys.branches[:, None]
        on_path = (branch == PROMPT) | (branch == self.branches[:, :, None])
        return on_path & (keys.positions[:, None] <= self.positions[:, :, None])

    def mask(self, selections: Sequence[Selection], reads: int = 1) -> Tensor:
        """The selected columns, [rows, columns], where the prompts end `reads` from the right."""
        mask = (self.branches != PADDING).numpy()
        end, lengths = self.width - reads + 1, (self.branches == PROMPT).sum(1).tolist()
        for row, (selection, length) in enumerate(zip(selections, lengths, strict=True)):
            start = end - length
            if isinstance(selection, slice):
                mask[row, : start + selection.start] = False
            else:
                mask[row] = False
                mask[row, [end + i if i < 0 else start + i for i in selection]] = True
        return torch.from_numpy(mask)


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
        """One prompt for each row, followed by that row's answers.

        A translation model's prompts are its sources, and its answers follow the decoder's opening.
        """
        source = None
        if self.examples[0].opening:
            source, prompts = Tokens.of(prompts), [e.opening for e in self.examples]
        tokens = replace(Tokens.of(prompts), source=source)
        if self.reads == 1:
            return tokens
        rows = []
        for prompt, example in zip(prompts, self.examples, strict=True):
            row = [
                (token, position, branch)
                for branch, stem in enumerate(_stems(example), 1)
                for position, token in enumerate(stem, len(prompt))
            ]
            rows.append(row + [(0, 0, PADDING)] * (self.reads - 1 - len(row)))
        ids, positions, branches = torch.tensor(rows).permute(2, 0, 1)
        return tokens + Tokens(ids, positions, branches)

    def columns_from_first(self, mask: Tensor) -> int:
        """How many columns there are from the first that is selected or read to the last."""
        return max(self.reads, int(mask.any(0).cumsum(0).count_nonzero()))


def columns(example: Example) -> int:
    """How wide the example's row is, with its longer prompt."""
    return max(len(example.clean), len(example.corrupt)) + len(example.opening) + read_columns(example) - 1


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
    lengths: Sequence[float], costs: Sequence[float], most_tokens: int, most_rows: int
) -> Iterator[list[int]]:
    """Indices in batches of similar cost. A batch costs what its most expensive row costs, for every row."""
    rows: list[int] = []
    width, needed = 0.0, 0.0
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


def batches(
    model: Model, lengths: Sequence[float], batch_size: int | None, costs: Sequence[float] | None = None
) -> list[list[int]]:
    """Row numbers in batches that fit the memory budget."""
    return list(
        group(lengths, costs or lengths, memory.batch_tokens(model), row_limit(batch_size, _MOST_ROWS))
    )
