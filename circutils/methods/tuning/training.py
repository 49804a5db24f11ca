"""Train part of a model to continue prompts with their answers.

A step's examples are packed end to end, each seeing only itself, so that almost nothing is padding. Logits are
computed only where an answer's token is predicted, and no gradient is taken below the first thing that trains.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from circutils.engine.batching import PADDING, Tokens
from circutils.engine.checking import reading
from circutils.engine.ends import embed, unembed
from circutils.engine.forward import Plan, run_blocks
from circutils.engine.frames import Frame
from circutils.engine.recording import is_last
from circutils.engine.tokens import Example, tokenize
from circutils.errors import InputError, listing
from circutils.io.pairs import Prompts, read_prompts
from circutils.methods.tuning.optimising import Schedule, optimise
from circutils.methods.tuning.trainees import Trainee
from circutils.methods.tuning.updates import Update, probe, updates_in
from circutils.models import memory
from circutils.models.blocks import Block
from circutils.models.components import every_site, site_sets
from circutils.models.model import Model, expect_decoder
from circutils.models.precision import autocast, compute_dtype
from circutils.results.circuits import Circuit

_FULL_RATE, _PARTIAL_RATE = 5e-5, 1e-3
_NO_TARGET = -1
_LEAST_COLUMNS = 96  # longer rows pack more evenly, but attention across them costs more


@torch.inference_mode(False)
def tune(
    model: Model,
    prompts: Prompts,
    what: str | Iterable[str],
    *,
    norms: bool = True,
    projections: str = "qkvo",
    rank: int = 8,
    epochs: int = 5,
    learning_rate: float | None = None,
    batch_size: int = 16,
    weight_decay: float = 0.0,
    precision: str = "auto",
    seed: int = 0,
) -> Update:
    """Fine-tune on each prompt's whole `answer`, and return what changed. The model itself does not change.

    `what` is a circuit, a list of heads, MLPs and neurons, `"lora"` (of this `rank`) or `"full"`. Heads train their
    slices of the `projections`, with every norm if `norms`; an empty list trains the norms alone. A key or value that
    several heads share trains for all of them, which `projections="qo"` avoids. Circuit-targeted tuning is from
    Nur'aini et al. (arXiv 2601.08146).

    The optimiser is AdamW at a rate that falls linearly to 0, with gradients clipped to norm 1 and no dropout.
    A step costs about two forward passes, or three for `"full"`.
    """
    expect_decoder(model)
    table = read_prompts(prompts)
    examples = tokenize(model, table, ("answer",))
    if several := [e.row for e in examples if len(e.answers) > 1]:
        raise InputError(f"Rows {listing(several)} have several answers: give each the one to learn.")
    if rank < 1:
        raise InputError("rank must be above 0.")
    default_rate = _FULL_RATE if isinstance(what, str) and what == "full" else _PARTIAL_RATE
    schedule = Schedule(
        epochs, default_rate if learning_rate is None else learning_rate, batch_size, weight_decay, seed
    )
    with reading(model, examples):
        base, trainee = probe(model), Trainee(model, compute_dtype(model, precision))
    method = _choose(trainee, what, norms, projections, rank, seed)
    trainee.cast_frozen()

    def parts(rows: np.ndarray) -> Iterator[Tensor]:
        for tokens, targets in _packed([examples[i] for i in rows], 2 * memory.pass_tokens(model)):
            yield _loss(trainee, tokens, targets) / len(rows)

    losses = optimise(trainee, len(examples), parts, schedule)
    notes = {"shortened": int(table.shortened.eq(True).sum())} if "shortened" in table else {}
    return Update(trainee.deltas(), base, model.name, method, losses, notes, updates_in(model))


def _choose(
    trainee: Trainee, what: str | Iterable[str], norms: bool, projections: str, rank: int, seed: int
) -> str:
    """Set what trains, and name it."""
    if isinstance(what, str) and what in ("full", "lora"):
        trainee.free_all() if what == "full" else trainee.add_lora(rank, seed)
        return what
    given = what.nodes if isinstance(what, Circuit) else what if isinstance(what, str) else list(what)
    sites = every_site(site_sets(trainee.model, given, ("z", "mlp", "neuron"))) if given else []
    mlps = {site.layer for site in sites if site.kind == "mlp"}
    units = [
        site
        for site in sorted(sites)
        if site.kind == "z" or (site.kind == "neuron" and site.layer not in mlps)
    ]
    if not projections or set(projections) - set("qkvo"):
        raise InputError(f"projections is {projections!r}: give some of the letters of 'qkvo'.")
    trainee.free_units(units, projections)
    trainee.free_mlps(sorted(mlps))
    if norms:
        trainee.free_norms()
    if not trainee.parameters:
        raise InputError("There is nothing to tune: give some heads, or leave norms=True.")
    counts = Counter({"z": "heads", "mlp": "MLPs", "neuron": "neurons"}[site.kind] for site in sites)
    return " and ".join([f"{n} {kind}" for kind, n in counts.items()] + ["norms"] * norms)


def _packed(examples: Sequence[Example], most_tokens: int) -> Iterator[tuple[Tokens, Tensor]]:
    """Rows that hold several examples each, with the token that each column should predict."""
    texts = sorted(((e.clean + e.answers[0], len(e.clean)) for e in examples), key=lambda text: -len(text[0]))
    total = sum(len(ids) - 1 for ids, _ in texts)
    count = max(1, min(len(texts), total // max(len(texts[0][0]) - 1, _LEAST_COLUMNS)))
    rows: list[list[tuple[int, ...]]] = [[] for _ in range(count)]
    for branch, (ids, start) in enumerate(texts, 1):
        row = min(rows, key=len)
        row += [
            (ids[i], i, branch, ids[i + 1] if i + 1 >= start else _NO_TARGET) for i in range(len(ids) - 1)
        ]
    width = max(map(len, rows))
    cells = torch.tensor([row + [(0, 0, PADDING, _NO_TARGET)] * (width - len(row)) for row in rows])
    for part in cells.split(max(1, most_tokens // width)):
        *tokens, targets = part.permute(2, 0, 1)
        yield Tokens(*tokens), targets


class _Training(Plan):
    """The last layer finishes only the tokens that predict an answer's."""

    def __init__(self, frame: Frame, read: Tensor) -> None:
        super().__init__(frame)
        self.read = read

    def join_after(self, block: Block, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        if is_last(self.frame.model, block):
            return x[:, 0][self.read][None, None], z[:, 0][self.read][None, None]
        return x, z


def _loss(trainee: Trainee, tokens: Tokens, targets: Tensor) -> Tensor:
    model, read = trainee.model, targets != _NO_TARGET
    with autocast(model, trainee.dtype):
        plan = _Training(Frame.of(model, tokens), read)
        last = run_blocks(model.blocks(), embed(model, tokens.ids, tokens.positions), plan)
    logits = unembed(model, last)[0, 0]
    return F.cross_entropy(logits, targets[read].to(logits.device), reduction="sum")
