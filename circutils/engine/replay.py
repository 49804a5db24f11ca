"""Record a run once, then replay only what an edit can change.

1. Columns before the first edited one are a shared prefix: their keys and values come from the recording.
2. A copy joins the pass at its first edited layer, from the recorded residual stream.
3. Many copies go through in one pass, side by side.
4. The last layer finishes only the columns whose logits are read.

Every step is exact, and the model is only ever read.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from circutils.engine.batching import PADDING, PROMPT, Batch, Tokens
from circutils.engine.edits import Activations, Edits, first_layers, membership
from circutils.engine.forward import Frame, KeysValues, attend, embed, feed_forward, project, unembed
from circutils.engine.tokens import Example
from circutils.errors import InputError
from circutils.models.architectures import device_of
from circutils.models.kernels import is_plain
from circutils.models.model import Model
from circutils.models.precision import autocast

_WORTH_A_PASS = 96  # tokens saved


@dataclass
class Recording:
    """A run's keys and values at every column, and its activations at the last few."""

    tokens: Tokens
    keys_values: list[KeysValues] = field(default_factory=list)
    residuals: list[Tensor] = field(default_factory=list)  # before each layer, and after the last
    activations: Activations = field(default_factory=lambda: Activations([], []))

    def past(self, layer: int, columns: int) -> KeysValues | None:
        keys, values = self.keys_values[layer]
        return (keys[:, :columns], values[:, :columns]) if columns else None


def record_run(
    model: Model, tokens: Tokens, keep: int, *, like: Recording | None = None, edits: Edits | None = None
) -> Recording:
    """Run `tokens`, keeping the activations of the last `keep` columns.

    Leading columns that are the same in the recording `like` are not computed again. Without one, an opening
    that all rows have in common, such as a system prompt, is computed for one of them.
    """
    shared, like = 0, like or _common_opening(model, tokens[: tokens.width - keep])
    if like is not None:
        most = min(tokens.width - keep, like.tokens.width)
        shared = int((tokens[:most].stack() == like.tokens[:most].stack()).all(0).all(0).cumprod(0).sum())
    frame, run = Frame(model, tokens[:shared], tokens[shared:]), Recording(tokens)
    x = embed(model, frame.tokens)
    for layer, block in enumerate(model.blocks()):
        x = x.to(block.device)
        run.residuals.append(x[:, -keep:].clone())
        z, keys_values = attend(block, project(block, x), frame, like.past(layer, shared) if like else None)
        if layer == model.n_layers - 1:
            x, z = x[:, -keep:], z[:, -keep:]
        x, mlp = feed_forward(block, x, edits.heads(z, layer, z.shape[1]) if edits else z)
        x = x + (edits.mlp(mlp, layer, mlp.shape[1]) if edits else mlp)
        run.keys_values.append((keys_values[0].contiguous(), keys_values[1].contiguous()))
        run.activations.heads.append(z[:, -keep:].clone())
        run.activations.mlps.append(mlp[:, -keep:, None].clone())
    run.residuals.append(x)
    return run


def _common_opening(model: Model, tokens: Tokens) -> Recording | None:
    """Keys and values of the leading columns in which every row has padding or the longest row's text."""
    longest = tokens.ids[int((tokens.branches != PADDING).sum(1).argmax())]
    agrees = (tokens.ids == longest[tokens.positions]) | (tokens.branches == PADDING)
    opening = tokens[: int(agrees.all(0).cumprod(0).sum())]
    if opening.ids.numel() - opening.width < _WORTH_A_PASS:
        return None
    ids = longest[None, : opening.width]
    alone = record_run(model, Tokens(ids, torch.arange(opening.width)[None], torch.full_like(ids, PROMPT)), 1)
    return Recording(
        opening, [(k[0, opening.positions], v[0, opening.positions]) for k, v in alone.keys_values]
    )


def replay(model: Model, run: Recording, edits: Edits, reads: int) -> Tensor:
    """The last residual stream of each edited copy, [rows, copies, reads, width].

    The columns of `edits.where` are the ones recomputed. Copies must be in order of first edited layer.
    """
    columns, starts = edits.where.shape[1], first_layers(edits.members).tolist()
    shared = run.tokens.width - columns
    frame = Frame(model, run.tokens[:shared], run.tokens[shared:], len(starts))
    x = None
    for layer, block in list(enumerate(model.blocks()))[starts[0] :]:
        streams = [run.residuals[layer][:, -columns:]] * starts.count(layer)
        heads = [run.activations.heads[layer][:, -columns:]] * starts.count(layer)
        if x is not None:
            streams.insert(0, x.to(block.device))
            heads.insert(0, attend(block, project(block, streams[0]), frame, run.past(layer, shared))[0])
        x, z = (
            (streams[0], heads[0])
            if x is not None and len(heads) == 1
            else (torch.cat(streams, 1), torch.cat(heads, 1))
        )
        if layer == model.n_layers - 1:
            x, z = (part.unflatten(1, (-1, columns))[:, :, -reads:].flatten(1, 2) for part in (x, z))
            columns = reads
        x, mlp = feed_forward(block, x, edits.heads(z, layer, columns))
        x = x + edits.mlp(mlp, layer, columns)
    assert x is not None
    return x.unflatten(1, (-1, reads))


@contextmanager
def reading(model: Model, verify: Callable[[], None] | None = None) -> Iterator[None]:
    """Evaluation mode without gradients, after checking that a replay computes what the model does."""
    modules = list(model.module.modules())
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            if not model.verified or not all(map(is_plain, modules)):
                with autocast(model, torch.float32):
                    verify() if verify else _verify(model)
            yield
    finally:
        for module in training:
            module.training = True


def _verify(model: Model) -> None:
    ids = tuple(range(len(model.tokenizer) // 2, len(model.tokenizer)))[: min(6, model.max_tokens)]
    tokens = Batch([Example(0, "", ids, ())]).tokens([ids])
    everywhere, nothing = torch.ones(1, 2, dtype=torch.bool), Activations.from_vectors(model, {})
    unchanged = Edits(membership(model, [["m0"]] * 2), everywhere, nothing, 1.0, torch.zeros(1, 2))
    ours = unembed(model, replay(model, record_run(model, tokens, 2), unchanged, 1)[:, :, 0])
    inputs = tokens.ids.to(device_of(model.part("embedding")))
    check_logits(model, ours, model.module(input_ids=inputs, use_cache=False).logits[:, -1:])


def check_logits(model: Model, ours: Tensor, theirs: Tensor) -> None:
    theirs = theirs.to(finite(model, ours))
    tolerance = max(1e-3, 16 * torch.finfo(model.dtype).eps)
    if (ours - theirs).norm(dim=-1).max() > tolerance * theirs.norm():
        raise InputError(
            f"{model.name} computes something that circutils cannot replay, most often a hook that edits a "
            "whole block, an attention module or a fixed position: remove it, or use `steered` in its place."
        )
    model.verified = True


def finite(model: Model, values: Tensor) -> Tensor:
    """`values`, unless something overflowed on the way to them."""
    if not values.isfinite().all():
        advice = {torch.float16: "load it with dtype='bfloat16' or 'float32'"}.get(model.dtype)
        raise InputError(
            f"{model.name} gave NaN or infinite values in {str(model.dtype).removeprefix('torch.')}: "
            f"{advice or 'check its weights, the metric and the size of the edit'}."
        )
    return values
