"""The gradient at each head's own input, from that at its q, k and v: through its weights and the norm's Jacobian."""

from typing import NamedTuple

import torch
from torch import Tensor

from circutils.models.wiring import Wiring, centred, gain, inverse_scale, like


class HeadGradients(NamedTuple):
    """With x̂ = x / σ and q = W (gain ⊙ x̂) + q₀, the gradient at q's input is gain ⊙ Wᵀ dq / σ − x̂ · along."""

    dqkv: Tensor  # [inputs, tokens, head width]: dq / σ, summed over steps
    along: Tensor  # [tokens, inputs, steps]: dq · (q − q₀) / (σ · width)
    normed: Tensor  # [tokens, steps, width]: x̂

    @classmethod
    def of(cls, wiring: Wiring, x: Tensor, qkv: Tensor, dqkv: Tensor) -> HeadGradients:
        """From tensors [tokens, steps, ...]."""
        norm = wiring.block.attention_norm
        x = centred(norm, x)
        scale = inverse_scale(norm, x)
        dqkv = dqkv * scale[..., None]
        along = (dqkv * (qkv - wiring.at_zero)).sum(-1).mT / x.shape[-1]
        return cls(dqkv.sum(1).transpose(0, 1), along, x * scale)

    def plus(self, other: HeadGradients) -> HeadGradients:
        along, normed = torch.cat([self.along, other.along], 2), torch.cat([self.normed, other.normed], 1)
        return HeadGradients(self.dqkv + other.dqkv, along, normed)

    def at(self, tokens: slice) -> HeadGradients:
        return HeadGradients(self.dqkv[:, tokens], self.along[tokens], self.normed[tokens])

    def write(self, wiring: Wiring, out: Tensor) -> None:
        """Put the gradient at each q, k and v input in `out`, [inputs, tokens, width]."""
        g = out.to(self.dqkv.device)
        sizes = [len(matrices) for matrices, _ in wiring.reads]
        for (matrices, _), part, own in zip(
            wiring.reads, self.dqkv.to(g).split(sizes), g.split(sizes), strict=True
        ):
            torch.bmm(part, like(matrices, g).mT, out=own)
        g *= gain(wiring.model, wiring.block.attention_norm).to(g)
        for along, normed in zip(self.along.to(g).unbind(2), self.normed.to(g).unbind(1), strict=True):
            g.addcmul_(along.T[..., None], normed, value=-1)
        out.copy_(g)
