"""The two ends of a forward pass: from tokens to the residual stream, and from the stream to logits."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from circutils.engine.attention import cap
from circutils.models import kernels
from circutils.models.blocks import device_of
from circutils.models.hooks import call, is_plain
from circutils.models.model import Model

type Norm = Callable[[Any, Tensor], Tensor]  # applies a norm module


def embed(model: Model, ids: Tensor, positions: Tensor, stack: str | None = None) -> Tensor:
    """The first residual stream, [rows, 1, columns, width]."""
    embedding, owner = model.part("embedding", stack), model.stack(stack)
    ids = ids.to(device_of(embedding))
    if hasattr(embedding, "scalar_embed_scale") and is_plain(
        embedding
    ):  # Gemma's own would round the scaled value
        x = F.embedding(ids, embedding.weight).float() * embedding.scalar_embed_scale
    else:
        x = call(embedding, ids).float() * embedding_multiplier(owner)
    if (by_position := model.part("position_embedding")) is not None:
        x = x + call(by_position, positions.to(device_of(by_position))).to(x)
    if model.architecture.positions:
        x = x + model.architecture.positions(owner, int(positions.max()) + 1)[positions].to(x)
    return x[:, None]


def embedding_multiplier(stack: Any) -> float:
    return getattr(stack, "embed_scale", None) or getattr(stack, "embedding_multiplier", 1.0)


def final_norm(model: Model, x: Tensor, stack: str | None = None, apply: Norm = call) -> Tensor:
    norm = model.part("final_norm", stack)
    return x if norm is None else apply(norm, x.to(device_of(norm)))


def unembed(model: Model, x: Tensor, ids: Tensor | None = None, norm: Norm = call) -> Tensor:
    """Logits from the last residual stream, for the whole vocabulary or for `ids` alone.

    They are float32 in any model: logits can be large, and only their differences count.
    """
    head, chosen = model.module.get_output_embeddings(), slice(None) if ids is None else ids
    x = final_norm(model, x, apply=norm).to(device_of(head))
    if getattr(model.config, "scale_decoder_outputs", False):
        x = x * model.width**-0.5
    if ids is not None and (parameters := kernels.weights(head)):
        weight, bias = parameters
        logits = F.linear(x, weight[ids].float(), None if bias is None else bias[ids].float())
    else:
        logits = kernels.linear(head, x)[..., chosen]
    if scale := getattr(model.config, "logits_scaling", None):
        logits = logits / scale
    if hasattr(model.module, "final_logits_bias"):
        logits = logits + model.module.final_logits_bias[0, chosen]
    # The multimodal Gemma 3 class ignores its text tower's cap, so the outer config decides.
    limit = getattr(model.module.config, "final_logit_softcapping", None)
    return logits if limit is None else cap(logits, limit)
