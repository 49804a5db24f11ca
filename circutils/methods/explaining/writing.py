"""What each node writes: the difference between its clean and its corrupt output, read through the unembedding."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circutils.engine.checking import reading
from circutils.engine.metrics import Readout, evaluate
from circutils.engine.recording import Recording, Wanted, record_run
from circutils.engine.tokens import Example
from circutils.methods.lenses import Writers
from circutils.methods.paired import Pairs
from circutils.models import memory
from circutils.progress import progress
from circutils.results.links import Node
from circutils.sites import Site, parse

_READ_ROWS, _TOP = 12, 3  # for the tokens, which take the whole vocabulary
_SIGNS = {"promotes": 1, "suppresses": -1}


def writes_of(task: Pairs, nodes: Sequence[Node], gap: float) -> pd.DataFrame:
    """`writes` is the exact effect of a node's direct path to the logits, as a share of the gap. `promotes` has the tokens
    that it most often raises most, and `suppresses` those that it lowers. A row's own answer and distractor are counted under those names.
    """
    model, writers = task.model, Writers(task.model, sorted({node.component for node in nodes}))
    direct, counts = np.zeros(len(nodes)), {name: [Counter[str]() for _ in nodes] for name in _SIGNS}
    with reading(model, task.examples):
        for rows in progress(task.groups(None, memory.pass_tokens(model) // 2)):
            batch, tokens, corrupt_tokens, width = task.lay_out(rows)
            corrupt = record_run(model, corrupt_tokens, Wanted(width, writers.points))
            clean = record_run(model, tokens, Wanted(width, writers.points), like=corrupt)
            readout = Readout.of(model, batch, task.table.iloc[rows], clean.last)
            full, spans = evaluate(task.metric, readout), task.span_columns(rows, batch.reads, width)
            is_read, totals, at_end = torch.tensor(rows) < _READ_ROWS, [], []
            for node in nodes:
                site, is_own = parse(node.component), spans == task.spans.index(node.span)
                change = (_output(writers, clean, site) - _output(writers, corrupt, site)).to(
                    clean.last.device
                )
                change = change * is_own[..., None].to(change)
                at_end.append(change[:, -batch.reads :].clone())
                totals.append(change[is_read, : width - batch.reads + 1].sum(1))
            without = readout.with_residual(readout.residual - torch.stack(at_end, 1))
            direct += (full - evaluate(task.metric, without)).sum(0)
            read = [task.examples[row] for row in rows if row < _READ_ROWS]
            for e, written in zip(read, torch.stack(totals, 1), strict=True):
                logits, is_changed = writers.logits(written), written.any(1).tolist()
                for name, sign in _SIGNS.items():
                    best = (sign * logits).topk(_TOP).indices.tolist()
                    for count, ids in compress(zip(counts[name], best, strict=True), is_changed):
                        count.update(list(dict.fromkeys(_shown(task, e, i) for i in ids)))
    tokens_of = {
        name: [", ".join(token for token, _ in count.most_common(_TOP)) for count in own]
        for name, own in counts.items()
    }
    table = pd.DataFrame(nodes, columns=Node._fields)
    return table.assign(writes=direct / len(task.table) / gap, **tokens_of)


def _output(writers: Writers, run: Recording, site: Site) -> Tensor:
    """[rows, columns, width]."""
    value, writer = run.values[site.point][:, 0], writers.writer(site.point)
    if writer is None:
        return value[:, :, 0]
    return writer.features(value)[:, :, site.unit] @ writer.weights[0][site.unit].float()


def _shown(task: Pairs, e: Example, token: int) -> str:
    for name, texts in {"the answer": e.answers, "the distractor": e.distractors}.items():
        if any(ids[0] == token for ids in texts):
            return name
    return repr(task.model.tokenizer.decode([token]))
