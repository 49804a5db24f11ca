"""The engine does not call the model's blocks. So before it runs, check that it computes what they do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from circutils.engine.batching import Batch
from circutils.engine.changes import Scale
from circutils.engine.edits import Copies, Edit, Masks
from circutils.engine.ends import unembed
from circutils.engine.frames import Frame
from circutils.engine.recording import Wanted, record_run
from circutils.engine.replay import replay
from circutils.engine.tokens import Example
from circutils.errors import InputError
from circutils.models.blocks import device_of
from circutils.models.hooks import cannot_replay, has_users_hooks
from circutils.models.model import Model
from circutils.models.precision import differences
from circutils.sites import Site

_FIRST_TOKENS = 32  # of one prompt, checked once for a model without hooks
_HOOKED_ROWS = 8  # checked whole, on every call, while a user's hooks are attached


@contextmanager
def reading(model: Model, examples: Sequence[Example]) -> Iterator[None]:
    """Evaluation mode without gradients, after a comparison with the model's own pass on the caller's rows."""
    training = [module for module in model.module.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.inference_mode(False), torch.no_grad(), differences(model):
            for example in _to_check(model, examples):
                _compare(model, example)
            model.verified = True
            yield
    finally:
        for module in training:
            module.training = True


def _to_check(model: Model, examples: Sequence[Example]) -> list[Example]:
    """Rows without answers, whose text runs on into an answer if they had one."""
    hooked = has_users_hooks(model.module)
    if model.verified and not hooked:
        return []
    texts = sorted(map(_as_one_text, examples), key=lambda e: len(e.clean) + len(e.opening), reverse=True)
    if not hooked:
        return [
            replace(texts[0], clean=texts[0].clean[:_FIRST_TOKENS], opening=texts[0].opening[:_FIRST_TOKENS])
        ]
    return [texts[i] for i in np.unique(np.linspace(0, len(texts) - 1, _HOOKED_ROWS, dtype=int))]


def _as_one_text(e: Example) -> Example:
    stem = max((*e.answers, *e.distractors), key=len, default=())[:-1]
    if e.opening:
        return Example(e.row, e.text, e.clean, (), opening=e.opening + stem)
    return Example(e.row, e.text, e.clean + stem, ())


def _compare(model: Model, example: Example) -> None:
    tokens = Batch([example]).tokens([example.clean])
    width = min(2, tokens.width)
    run = record_run(model, tokens, Wanted(width, replayed=True))
    unchanged = Edit(frozenset([Site(model.decoder, 0, "resid")]), Scale(1))
    copies = Copies([unchanged] * 2, Masks(torch.ones(1, width, dtype=torch.bool)), lambda _: None)
    last = replay(run, Frame.of(model, tokens, tokens.width - width), copies, 1)
    ours = finite(model, unembed(model, last)[0, :, 0])

    device = device_of(model.part("embedding"))
    inputs = {"input_ids": tokens.ids.to(device)}
    if tokens.source is not None:
        inputs = {"input_ids": tokens.source.ids.to(device), "decoder_input_ids": tokens.ids.to(device)}
    theirs = finite(model, model.module(**inputs, use_cache=False).logits[0, -1].to(ours))

    # A shift of all logits changes nothing, but the model's own pass rounds in proportion to it.
    rounding = 16 * torch.finfo(model.dtype).eps * theirs.norm()
    if (ours - theirs).norm(dim=-1).max() > 1e-3 * (theirs - theirs.mean()).norm() + rounding:
        raise cannot_replay()


def finite(model: Model, values: Tensor) -> Tensor:
    """`values`, unless something overflowed on the way to them."""
    if not values.isfinite().all():
        advice = {torch.float16: "load it with dtype='bfloat16' or 'float32'"}.get(model.dtype)
        raise InputError(
            f"{model.name} gave NaN or infinite values in {str(model.dtype).removeprefix('torch.')}: "
            f"{advice or 'check its weights, the metric and the size of the edit'}."
        )
    return values
