"""Metrics: one number for each run, higher meaning closer to the clean answer."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from circutils.engine.batching import Batch
from circutils.engine.checking import finite
from circutils.engine.ends import Norm, unembed
from circutils.errors import InputError, choose
from circutils.models.hooks import call
from circutils.models.model import Model

_MOST_LOGITS = 1 << 24


@dataclass
class Readout:
    """The end of several copies of a batch's run. Logits are computed only if a metric asks for them."""

    model: Model
    batch: Batch
    pairs: pd.DataFrame  # the batch's rows
    residual: Tensor  # [rows, copies, read columns, width]
    clean: Readout | None = None  # the unedited clean run
    norm: Norm = call

    @classmethod
    def of(cls, model: Model, batch: Batch, pairs: pd.DataFrame, last: Tensor) -> Readout:
        """From the last residual stream at any number of final columns."""
        return cls(model, batch, pairs, last[:, :, -batch.reads :])

    def with_residual(self, last: Tensor) -> Readout:
        return replace(self, residual=last[:, :, -self.batch.reads :])

    @cached_property
    def logits(self) -> Tensor:
        """[rows, copies, read columns, vocabulary]. The first column follows the prompt."""
        return self.unembed()

    def unembed(self, columns: slice = slice(None), ids: Tensor | None = None) -> Tensor:
        return unembed(self.model, self.residual[:, :, columns], ids, self.norm)

    @cached_property
    def log_probabilities(self) -> Tensor:
        return self.logits.log_softmax(-1)

    def candidates(self, normalised: bool) -> Tensor:
        """The log-probability of each whole answer and distractor: [rows, candidates, copies].

        Unless `normalised`, all may be off by one constant, which spares the rest of the vocabulary.
        """
        batch, rows = self.batch, torch.arange(len(self.residual))[:, None, None]
        ids, targets = batch.targets.unique(return_inverse=True)
        table, first = self.unembed(ids=ids), 0 if normalised else 1
        if first < batch.reads:
            table = table - F.pad(self.unembed(slice(first, None)).logsumexp(-1), (first, 0))[..., None]
        tokens = table[rows, :, batch.sources, targets]  # [rows, candidates, tokens, copies]
        return (tokens * batch.real[..., None].to(tokens)).sum(2)

    def sides(
        self, normalised: bool, combine: Callable[..., Tensor] = torch.logsumexp
    ) -> tuple[Tensor, Tensor]:
        """The log of the total probability of the answers, and of the distractors: [rows, copies]."""
        whole = self.candidates(normalised)
        sides = self.batch.sides[..., None].to(whole)
        answer, distractor = (combine(whole.masked_fill(sides != side, -torch.inf), 1) for side in (1, -1))
        return answer, distractor


@dataclass(frozen=True)
class Metric:
    """A named function from a readout to [rows, copies]."""

    name: str
    compute: Callable[[Readout], Tensor]
    score: tuple[str, ...] = ()  # the columns of the pairs that it reads
    needs_clean: bool = False


MetricLike = str | Metric | Callable[..., Tensor]


def evaluate(metric: Metric, readout: Readout) -> np.ndarray:
    """The metric as [rows, copies], a few copies at a time because logits are large."""
    model, residual = readout.model, finite(readout.model, readout.residual)
    step = max(1, _MOST_LOGITS // (len(residual) * readout.batch.reads * model.config.vocab_size))
    parts = (
        [readout] if residual.shape[1] <= step else map(readout.with_residual, residual.split(step, dim=1))
    )
    return finite(model, torch.cat([metric.compute(part) for part in parts], dim=1)).cpu().numpy()


def _logit_difference(readout: Readout) -> Tensor:
    return torch.sub(*readout.sides(normalised=False))


def _correct(readout: Readout) -> Tensor:
    return torch.gt(*readout.sides(normalised=False, combine=torch.amax)).float()


def _margin(readout: Readout) -> Tensor:
    return torch.sub(
        *readout.sides(False, lambda whole, axis: whole.masked_fill(whole.isinf(), torch.nan).nanmean(axis))
    )


def _probability_difference(readout: Readout) -> Tensor:
    answer, distractor = readout.sides(normalised=True)
    return answer.exp() - distractor.exp()


def _negative_kl(readout: Readout) -> Tensor:
    """Summed over the prompt's last token and any answer tokens after it."""
    clean, batch = (readout.clean or readout).log_probabilities.detach(), readout.batch
    divergence = torch.einsum("rkcv,rcv->rkc", readout.log_probabilities - clean, clean[:, 0].exp())
    used = torch.arange(batch.reads) <= (
        batch.sources.flatten(1).amax(1, keepdim=True) if batch.reads > 1 else 0
    )
    return (divergence * used.view(-1, 1, batch.reads).to(divergence)).sum(-1)


_BOTH = ("answer", "distractor")
METRICS = {
    "logit_diff": Metric("logit difference", _logit_difference, _BOTH),
    "prob_diff": Metric("probability difference", _probability_difference, _BOTH),
    "correct": Metric("accuracy", _correct, _BOTH),
    "margin": Metric("margin over the mean distractor", _margin, _BOTH),
    "log_prob": Metric("log-probability of the answer", lambda r: r.sides(normalised=True)[0], ("answer",)),
    "kl": Metric("−KL from the clean run", _negative_kl, needs_clean=True),
    "answer_kl": Metric(
        "−KL from the clean run, over the answer", _negative_kl, ("answer",), needs_clean=True
    ),
}


def token_mass(towards: Iterable[int], against: Iterable[int] = (), *, log: bool = False) -> Metric:
    """The next token's probability on the ids `towards`, minus that on `against`.

    With `log`, the difference of the two logarithms, which does not saturate. `token_ids` finds ids.
    """
    sets = [torch.tensor(sorted(set(ids)), dtype=torch.long) for ids in (towards, against)]
    if not len(sets[0]):
        raise InputError("The token set is empty: choose words that are single tokens for this model.")

    def compute(readout: Readout) -> Tensor:
        if log and len(sets[1]):  # the normaliser cancels
            masses = [readout.unembed(ids=ids)[:, :, 0].logsumexp(-1) for ids in sets]
            return masses[0] - masses[1]
        masses = [readout.log_probabilities[:, :, 0, ids].logsumexp(-1) for ids in sets]
        return masses[0] if log else masses[0].exp() - masses[1].exp()

    return Metric("log-odds" if log else "probability mass", compute)


def top_token_in(ids: Iterable[int]) -> Metric:
    """1 where the most likely next token is one of `ids`, and 0 elsewhere."""
    wanted = torch.tensor(list(ids))
    return Metric(
        "top token in set", lambda r: torch.isin(r.logits[:, :, 0].argmax(-1).cpu(), wanted).float()
    )


def as_metric(metric: MetricLike) -> Metric:
    """A metric from its name, or from `f(logits)` or `f(logits, pairs)`.

    `logits` is [n, vocabulary], for the token after each prompt, and `pairs` has the n matching rows.
    """
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, str):
        choose("metric", metric, METRICS)
        return METRICS[metric]
    takes_pairs = sum(p.default is p.empty for p in inspect.signature(metric).parameters.values()) > 1

    def compute(readout: Readout) -> Tensor:
        rows, copies = readout.residual.shape[:2]
        logits = readout.logits[:, :, 0].flatten(0, 1).clone()
        pairs = [readout.pairs.iloc[np.arange(rows).repeat(copies)]] if takes_pairs else []
        values = torch.as_tensor(metric(logits, *pairs))
        if values.shape != (rows * copies,):
            raise InputError(
                f"The metric returned shape {tuple(values.shape)} for {rows * copies} rows of logits: "
                "return one number for each row, without averaging."
            )
        return values.float().view(rows, copies)

    return Metric(getattr(metric, "__name__", "<lambda>").replace("<lambda>", "your metric"), compute)
