"""Translate, and compare two systems' translations."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
lazy from sacrebleu import BLEU

from circutils.errors import InputError
from circutils.methods.translation.alignment import aligned_rows
from circutils.methods.translation.passes import translating
from circutils.methods.translation.trees import pad
from circutils.models.kernels import reroute
from circutils.models.model import Model, shallow_copy
from circutils.progress import progress
from circutils.stats import Estimate, bootstrap


def translate(model: Model, items: pd.DataFrame, *, beams: int = 5, batch_size: int = 16) -> pd.Series:
    """The model's translation of each aligned item's own sentence, written after its `target_context`.

    A translation is cut off at 16 tokens more than twice the length of its source.
    """
    if min(beams, batch_size) < 1:
        raise InputError("beams and batch_size must be 1 or more.")
    texts, device = pd.Series("", aligned_rows(model, items).index, name="translation"), model.module.device
    ordered = items.sort_values("source_ids", key=lambda ids: ids.map(len), kind="stable")
    # Padding moves a context's positions, which only a model with relative ones does not notice.
    relative = model.architecture.positions is None
    parts = [
        rows.iloc[i : i + batch_size]
        for _, rows in ordered.groupby(ordered.given_ids.map(len) * (not relative))
        for i in range(0, len(rows), batch_size)
    ]
    with translating(model, items):
        module = reroute(shallow_copy(model).module)
        for rows in progress(parts):
            source, real = pad(rows.source_ids.tolist(), model.tokenizer.pad_token_id)
            backwards = pad([(model.start_id, *ids)[::-1] for ids in rows.given_ids], model.start_id)
            given, seen = (part.flip(1) for part in backwards)
            limits = torch.minimum(2 * real.sum(1) + 16, model.max_tokens - seen.sum(1)).tolist()
            written = module.generate(
                source.to(device),
                attention_mask=real.long().to(device),
                decoder_input_ids=given.to(device),
                decoder_attention_mask=seen.long().to(device),
                max_length=given.shape[1] + max(limits),
                min_length=given.shape[1] + 1,  # a model of single sentences would stop after the context
                num_beams=beams,
                do_sample=False,
            )[:, given.shape[1] :]
            own = [ids[:limit] for ids, limit in zip(written.tolist(), limits, strict=True)]
            texts[rows.index] = [model.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in own]
    return texts


def bleu(
    translations: Iterable[str],
    references: Sequence[str] | pd.Series,
    *,
    minus: Iterable[str] | None = None,
    documents: Sequence[Any] | pd.Series | None = None,
) -> Estimate:
    """sacreBLEU's corpus score or, by a paired bootstrap, its lead over the translations `minus`.

    The interval resamples `documents`, or else sentences.
    """
    metric, groups = (
        BLEU(effective_order=True),
        np.arange(len(references)) if documents is None else np.asarray(documents),
    )

    def counts(texts: Iterable[str]) -> np.ndarray:
        scores = [
            metric.sentence_score(text, [reference])
            for text, reference in zip(texts, references, strict=True)
        ]
        return (
            pd.DataFrame([[*s.counts, *s.totals, s.sys_len, s.ref_len] for s in scores])
            .groupby(groups)
            .sum()
            .to_numpy()
        )

    systems = [counts(texts) for texts in (translations, minus) if texts is not None]

    def lead(chosen: np.ndarray) -> float:
        totals = (system[chosen.astype(int)].sum(0).tolist() for system in systems)
        first, *second = (BLEU.compute_bleu(t[:4], t[4:8], t[8], t[9], "exp").score for t in totals)
        return first - sum(second)

    return bootstrap(np.arange(len(systems[0])), statistic=lead, resamples=1000)
