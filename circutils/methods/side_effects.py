"""What else does an edit change? Compare two models' predictions at every token of plain text."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.batching import PADDING, Tokens, batches
from circutils.engine.checking import finite, reading
from circutils.engine.ends import unembed
from circutils.engine.recording import Wanted, record_run
from circutils.engine.tokens import Example, tokenize
from circutils.errors import InputError, listing
from circutils.io.pairs import Prompts, read_prompts
from circutils.methods.tuning.updates import Update
from circutils.models.edited import Edited, is_edited
from circutils.models.model import Model, expect_decoder, shallow_copy
from circutils.progress import progress

_MOST_LOGITS = 1 << 22


def side_effects(
    model: Model, edited: Model | Update | Edited, texts: Prompts, *, batch_size: int | None = None
) -> pd.DataFrame:
    """For each text, means over its tokens in nats: `kl` from `model` to the edited one, its `loss`, and `loss_change`.

    `edited` is an update, `steered(...)` before it is entered, or another model with the same tokens. A positive
    change means that the edited model predicts the text worse. Cost: a forward pass of each, with all its logits.
    """
    expect_decoder(model)
    if is_edited(model):
        raise InputError("Inside the `with` block the model is edited already: call side_effects outside it.")
    table = read_prompts(texts)
    examples = tokenize(model, table)
    if short := [e.row for e in examples if len(e.clean) < 2]:
        raise InputError(
            f"Rows {listing(short)} have one token, so nothing in them is predicted: give longer texts."
        )
    other = _as_model(model, edited, table, examples)
    found, lengths = np.empty((len(examples), 3)), [len(e.clean) for e in examples]
    with reading(model, examples), reading(other, examples):
        for rows in progress(batches(model, lengths, batch_size)):
            tokens = Tokens.of([examples[i].clean for i in rows])
            predicts = tokens.branches[:, :-1] != PADDING
            streams = [
                record_run(m, tokens, Wanted(tokens.width)).last[:, 0, :-1][predicts] for m in (model, other)
            ]
            values = torch.cat(list(_by_token(model, other, streams, tokens.ids[:, 1:][predicts])))
            found[rows] = [part.mean(0).tolist() for part in values.split(predicts.sum(1).tolist())]
    return pd.DataFrame(found, table.index, ["kl", "loss", "loss_change"]).assign(
        tokens=np.array(lengths) - 1
    )


def _as_model(
    model: Model, edited: Model | Update | Edited, table: pd.DataFrame, examples: list[Example]
) -> Model:
    if isinstance(edited, Update):
        return edited.merged(model)
    if isinstance(edited, Edited):
        with edited as changed:
            edited = shallow_copy(changed)  # which keeps the hooks
    expect_decoder(edited)
    same_ids = [e.clean for e in tokenize(edited, table)] == [e.clean for e in examples]
    if not same_ids or edited.config.vocab_size != model.config.vocab_size:
        raise InputError(
            f"{model.name} and {edited.name} have different tokens: compare a model with an edit of it."
        )
    return edited


def _by_token(model: Model, other: Model, streams: list[Tensor], targets: Tensor) -> Iterator[Tensor]:
    """KL, the loss and its change, [tokens, 3], for a few tokens at a time because logits are large."""
    step = max(64, _MOST_LOGITS // model.config.vocab_size)
    for ours, theirs, target in zip(*(part.split(step) for part in (*streams, targets)), strict=True):
        before = unembed(model, ours[None])[0].log_softmax(-1)
        change = unembed(other, theirs[None])[0].log_softmax(-1).to(before.device) - before
        kl = -(before.exp() * change).sum(-1)
        at = torch.arange(len(target))
        yield finite(model, torch.stack([kl.clamp(min=0), -before[at, target], -change[at, target]], 1)).cpu()
