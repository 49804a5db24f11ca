"""An encoder-decoder's forward pass on its own modules, and the replay of what an attention edit can change.

1. A source is encoded once, and its candidates form a tree, so what they have in common is computed once.
2. A replay starts at the edited sublayer, and covers only the tokens that can see an edited query.
3. Copies with different edits share that sublayer's queries, keys and values, and then go on side by side.

Activations are [rows, copies, columns, width]; per head, [rows, heads, copies, columns, head width].
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from circutils.engine.forward import KeysValues
from circutils.engine.replay import check_logits, reading
from circutils.methods.attention.patterns import PatternEdits
from circutils.methods.translation.trees import NO_TARGET, Trees
from circutils.models.kernels import linear
from circutils.models.model import Translator
from circutils.models.translators import Sublayer

_MOST_LOGITS = 7_500_000  # at once: more would be mapped afresh from the system for every product


class Step(NamedTuple):
    """What one sublayer saw in a run without edits."""

    sublayer: Sublayer
    x: Tensor
    asks: Tensor  # the inputs of its query projection
    holds: Tensor  # and of its key projection
    scores: Tensor  # [rows, heads, queries, keys]


class Pass:
    """One batch. `steps` runs it, and keeps what `replay` needs."""

    def __init__(self, model: Translator, trees: Trees) -> None:
        self.model, self.trees, self.sublayers = model, trees.to(model.module.device), model.sublayers()
        self.encoder, self.decoder = model.module.get_encoder(), model.module.get_decoder()
        trees, self.kept = self.trees, list[tuple[Tensor, KeysValues]]()
        self.places = torch.arange(trees.source.shape[1], device=trees.source.device).expand_as(trees.source)
        self.bias = {
            "e": self._bias(self.encoder, self.places, trees.real[:, None]),
            "d": self._bias(self.decoder, trees.positions, trees.sees),
            "c": torch.where(trees.real, 0.0, -torch.inf)[:, None, None],
        }

    def _bias(self, stack: torch.nn.Module, positions: Tensor, visible: Tensor) -> Tensor:
        table = self.model.layout.bias(stack, int(positions.max()) + 1)
        bias = (
            0.0
            if table is None
            else table[:, positions[:, :, None], positions[:, None]].transpose(0, 1).float()
        )
        return torch.where(visible[:, None], bias, -torch.inf)

    def _embed(self, stack: torch.nn.Module, ids: Tensor, positions: Tensor) -> Tensor:
        x = stack.get_submodule("embed_tokens")(ids) * getattr(stack, "embed_scale", 1.0)
        table = self.model.layout.positions(stack, int(positions.max()) + 1)
        return (x if table is None else x + table[positions].to(x.dtype))[:, None]

    def _normed(self, stack: torch.nn.Module, x: Tensor) -> Tensor:
        norm = getattr(stack, self.model.layout.final_norm, None)
        return x if norm is None else norm(x)

    def steps(self) -> Iterator[Step]:
        x = memory = self._embed(self.encoder, self.trees.source, self.places)
        for sublayer in self.sublayers:
            if (sublayer.kind, sublayer.layer) == ("d", 0):
                memory = self._normed(self.encoder, x)
                x = self._embed(self.decoder, self.trees.ids, self.trees.positions)
            asks = _input(sublayer, x)
            holds = memory if sublayer.kind == "c" else asks
            keys_values = _keys_values(sublayer, holds)
            scores = _scores(sublayer, asks, [keys_values], self.bias[sublayer.kind])
            self.kept.append((x, keys_values))
            yield Step(sublayer, x, asks[:, 0], holds[:, 0], scores[:, :, 0])
            x = _finish(sublayer, x, scores, [keys_values])
        self.last = x

    def run(self, read: Tensor) -> Tensor:
        """Each column's log-probability of each candidate's next token where `read`: [rows, columns, candidates]."""
        for _ in self.steps():
            pass
        return self._log_probs(self.last, self.trees.targets, read)[:, 0]

    def reached(self, queries: Tensor, kind: str, layer: int) -> Tensor:
        """The target columns that can change when these `queries` are edited from this layer on."""
        if kind == "e":
            return self.trees.real_target
        last = layer == self.sublayers[-1].layer
        return queries if last else (self.trees.sees & queries[:, None]).any(-1)

    def replay(self, edits: PatternEdits, changed: Tensor, read: Tensor) -> Tensor:
        """Each copy's sums of log-probabilities over the columns both `changed` and `read`: [rows, copies, candidates]."""
        kind, layer = edits.runs[0].start
        start = [(s.kind, s.layer) for s in self.sublayers].index((kind, layer))
        # Rows with fewer changed columns are filled up with unchanged ones, which come out as they were.
        columns = changed.byte().argsort(dim=1, descending=True, stable=True)[:, : int(changed.sum(1).max())]
        at = partial(_take, columns)
        bias, memory = self.bias, None
        if kind != "e":
            rows, stale = at(bias["d"], 2), torch.zeros_like(changed).scatter(1, columns, True)
            bias = bias | {
                "d": torch.cat([rows.masked_fill(stale[:, None, None], -torch.inf), at(rows, 3)], 3)
            }
            keys = torch.cat([edits.keys, at(edits.keys, 2)], 2) if kind == "d" else edits.keys
            edits = PatternEdits(edits.runs, at(edits.queries, 2), keys)
        x = self.kept[start][0] if kind == "e" else at(self.kept[start][0], 2)
        for sublayer, (recorded, past) in zip(self.sublayers[start:], self.kept[start:], strict=True):
            if kind == "e" and (sublayer.kind, sublayer.layer) == ("d", 0):
                memory, x = self._normed(self.encoder, x), recorded
            asks = _input(sublayer, x)
            if sublayer.kind == "c":
                parts = [past if memory is None else _keys_values(sublayer, memory)]
            else:
                parts = [past] * (kind != "e") + [_keys_values(sublayer, asks)]
            scores = _scores(sublayer, asks, parts, bias[sublayer.kind])
            x = _finish(
                sublayer, x, edits.apply(scores, sublayer.layer) if sublayer.kind == kind else scores, parts
            )
        x = at(x, 2) if kind == "e" else x
        return self._log_probs(x, at(self.trees.targets, 1), at(changed & read, 1)).sum(2)

    def logits(self, x: Tensor) -> Tensor:
        module, x = self.model.module, self._normed(self.decoder, x)
        if getattr(module.config, "scale_decoder_outputs", False):
            x = x * self.model.width**-0.5
        logits = linear(module.lm_head, x.to(module.lm_head.weight.dtype))
        return (
            logits.add_(module.final_logits_bias) if hasattr(module, "final_logits_bias") else logits
        ).float()

    def _log_probs(self, x: Tensor, targets: Tensor, read: Tensor) -> Tensor:
        """[rows, copies, columns, candidates], and 0 where a column is not read or a candidate does not pass."""
        read, targets = read[:, None].expand(x.shape[:3]), targets[:, None].expand(*x.shape[:3], -1)
        step, parts = max(64, _MOST_LOGITS // self.model.module.lm_head.out_features), []
        for states, wanted in zip(x[read].split(step), targets[read].split(step), strict=True):
            logits = self.logits(states)
            found, top = logits.gather(1, wanted.clamp(min=0)), logits.amax(1, keepdim=True)
            parts.append(
                (found - top - logits.sub_(top).exp_().sum(1, keepdim=True).log()) * (wanted != NO_TARGET)
            )
        return torch.zeros(targets.shape, device=x.device).index_put_((read,), torch.cat(parts))


def _take(columns: Tensor, x: Tensor, axis: int) -> Tensor:
    """Each row's own `columns` of `x`, along `axis`."""
    return x.take_along_dim(columns.view([len(x)] + [-1 if i == axis else 1 for i in range(1, x.ndim)]), axis)


def _input(sublayer: Sublayer, x: Tensor) -> Tensor:
    return x if sublayer.post_norm else sublayer.norm(x)


def _heads(sublayer: Sublayer, x: Tensor) -> Tensor:
    return x.unflatten(-1, (sublayer.n_heads, -1)).permute(0, 3, 1, 2, 4).contiguous()


def _keys_values(sublayer: Sublayer, x: Tensor) -> KeysValues:
    return _heads(sublayer, linear(sublayer.k, x)), _heads(sublayer, linear(sublayer.v, x))


def _times(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, without repeating a `b` that all copies share."""
    return a @ b if b.shape[2] > 1 else (a.flatten(2, 3) @ b[:, :, 0]).unflatten(2, a.shape[2:4])


def _scores(sublayer: Sublayer, asks: Tensor, parts: Sequence[KeysValues], bias: Tensor) -> Tensor:
    q = _heads(sublayer, linear(sublayer.q, asks))
    products = torch.cat([_times(q, k.mT) for k, _ in parts], -1)
    return torch.add(bias[:, :, None], products, alpha=sublayer.scaling)


def _finish(sublayer: Sublayer, x: Tensor, scores: Tensor, parts: Sequence[KeysValues]) -> Tensor:
    def add(norm: Callable[[Tensor], Tensor], x: Tensor, written: Tensor) -> Tensor:
        return norm(x + written) if sublayer.post_norm else x + written

    patterns = scores.softmax(-1).to(parts[0][1].dtype).split([v.shape[3] for _, v in parts], -1)
    z, *more = (_times(pattern, v) for pattern, (_, v) in zip(patterns, parts, strict=True))
    x = add(sublayer.norm, x, linear(sublayer.out, sum(more, z).permute(0, 2, 3, 1, 4).flatten(-2)))
    if (mlp := sublayer.mlp) is None:
        return x
    normed = x if sublayer.post_norm else mlp.norm(x)
    hidden = linear(mlp.gate or mlp.up, normed, mlp.activation)
    hidden = hidden if mlp.gate is None else hidden * linear(mlp.up, normed)
    return add(mlp.norm, x, linear(mlp.down, hidden.to(mlp.down.weight.dtype)))


def translating(model: Translator) -> AbstractContextManager[None]:
    """`reading`, for a translation model."""

    def verify() -> None:
        ids = tuple(range(len(model.tokenizer) // 3, len(model.tokenizer) // 3 + 5))
        run = Pass(model, Trees.grow(model.start_id, [ids], [[ids[::-1]]], [0], []))
        run.run(run.trees.real_target)
        theirs = model.module(run.trees.source, decoder_input_ids=run.trees.ids, use_cache=False).logits
        check_logits(model, run.logits(run.last[0, 0]), theirs[0])

    return reading(model, verify)
