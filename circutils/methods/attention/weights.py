"""How much heads attend along a relation, from their scores."""

import torch
from torch import Tensor


def weight(scores: Tensor, queries: Tensor, keys: Tensor, how: str) -> Tensor:
    """From scores [rows, 1, columns, heads, keys] and masks [rows, columns]: [heads, rows], NaN where no query sees a key."""
    row, column = queries[:, -scores.shape[2] :].to(scores.device).nonzero().T
    own = scores[row, 0, column]  # [queries of all rows, heads, keys]
    chosen = keys.to(scores.device)[row, None] & (own > -torch.inf)
    weights = own.softmax(-1) * chosen
    counts = own.new_zeros(len(scores), own.shape[1]).index_add_(0, row, chosen.any(-1).float())
    if how == "max":
        value = torch.zeros_like(counts).scatter_reduce_(
            0, row[:, None].expand(own.shape[:2]), weights.amax(-1), "amax"
        )
    else:
        value = torch.zeros_like(counts).index_add_(0, row, weights.sum(-1)) / counts
    return value.masked_fill(counts == 0, torch.nan).T.cpu()
