"""What an audit is about: the pairs, split by prompt, and a circuit that was claimed or is found on one side."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from circutils.engine.metrics import MetricLike
from circutils.engine.preflight import preflight
from circutils.engine.spans import as_rule
from circutils.errors import InputError, choose
from circutils.io.pairs import read_pairs
from circutils.io.splits import split_pairs
from circutils.io.tables import Table
from circutils.methods.audit.ability import ability, is_able
from circutils.methods.audit.parts import KINDS, Edges, Parts, parts_of
from circutils.methods.audit.search import size_curve
from circutils.methods.edges.learning import learn_edges
from circutils.methods.edges.tasks import Task
from circutils.methods.paired import expect_same_spans
from circutils.models.model import Model
from circutils.results.circuit_files import read_circuit
from circutils.results.circuits import Circuit, Neurons
from circutils.results.graph import Graph, SpanGraph
from circutils.results.scores import Scores
from circutils.results.verdicts import Finding
from circutils.stats import balanced

_FEWEST_PROMPTS = 10
_RANKED_ON, _SIZED_ON = 96, 64  # prompts
_LEARNED_SIZES = 16, 300


@dataclass(repr=False, eq=False)
class Case:
    model: Model
    pairs: Table
    claimed: Any = None  # anything that `read_circuit` takes
    _: KW_ONLY
    kind: str = "edges"  # of the circuit to find: edges, heads or neurons
    size: int = 0  # of the circuit to find; 0 chooses it
    spans: str | Sequence[str] = ()  # "auto", columns or templates, for edges at spans
    budgets: Sequence[int] = ()  # other sizes to show
    metric: MetricLike = "logit_diff"
    n_pairs: int = 320
    n_exact: int = 24
    n_controls: int = 29
    learn_steps: int = 300
    by_group: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        choose("kind of circuit", self.kind, KINDS)
        if min(self.size, self.learn_steps) < 0 or min(self.n_pairs, self.n_exact, self.n_controls) < 1:
            raise InputError(
                "size and learn_steps must be 0 or more, and the numbers of pairs and controls 1 or more."
            )
        table, self.spans = read_pairs(self.pairs), as_rule(self.spans)
        self.tokens = preflight(self.model, table, self.spans).rename_axis("row")
        if self.by_group and self.tokens.group.nunique() < 2:
            raise InputError("Holding out whole groups needs a `group` column with two or more: add one.")
        self.usable = self._usable(table.assign(group=self.tokens.group.fillna("none")))
        self.discovery, self.held_out = split_pairs(
            self.usable, fraction=0.8, by_group=self.by_group, seed=self.seed
        )
        self.parts, self._claimed = self._parts()
        self.size = min(self.size, len(self.parts.names))

    def _parts(self) -> tuple[Parts, np.ndarray | None]:
        """What the circuit is made of, and any claimed one."""
        model, metric = self.model, self.metric
        graph = Task(model, self.usable, metric, "refuse", spans=self.spans).graph if self.spans else None
        claimed: np.ndarray | None = None
        if self.claimed is not None:
            parts, claimed = parts_of(
                model, metric, read_circuit(model, self.claimed, graph=lambda: graph or Graph.of(model))
            )
        else:
            parts = Edges(model, metric, graph) if self.kind == "edges" else KINDS[self.kind](model, metric)
        if graph and not (isinstance(parts, Edges) and isinstance(parts.graph, SpanGraph)):
            raise InputError("Only edges can be at spans, as in a9.h9->logits@end: leave out `spans`.")
        if isinstance(parts, Edges):
            expect_same_spans(parts.graph, self.spans)
        return parts, claimed

    def _usable(self, table: pd.DataFrame) -> pd.DataFrame:
        """Up to `n_pairs` different pairs of equal length, with as many clean prompts as possible."""
        scored = table.columns.intersection(["clean", "corrupt", "answer", "distractor"])
        rows = table[self.tokens.aligned & (table.clean != table.corrupt)].drop_duplicates(scored)
        rows = balanced(rows, "clean", self.n_pairs, seed=self.seed)
        if rows.clean.nunique() < _FEWEST_PROMPTS:
            raise InputError(
                f"Only {rows.clean.nunique()} distinct clean prompts have a different corrupt one of equal length: "
                f"an audit needs {_FEWEST_PROMPTS} to run, and 100 for a verdict."
            )
        return rows

    @cached_property
    def ability(self) -> dict[str, Finding]:
        return ability(self.model, self.usable, self.metric)

    @cached_property
    def distinct(self) -> pd.DataFrame:
        """One discovery pair for each clean prompt."""
        return self.discovery.drop_duplicates("clean")

    def attribute(self, pairs: pd.DataFrame) -> Scores:
        return self.parts.attribute(pairs.drop_duplicates("clean")[:_RANKED_ON])

    @cached_property
    def attribution(self) -> Scores:
        """Each part's estimated effect on each of some discovery pairs."""
        return self.attribute(self.discovery)

    @cached_property
    def strength(self) -> np.ndarray:
        return self.attribution.unsigned().to_series().to_numpy()

    @property
    def origin(self) -> str:
        if self._claimed is not None:
            return "claimed"
        learns = self.kind == "edges" and self.learn_steps and is_able(self.ability)
        return "learned" if learns else self.attribution.method

    def learn(self, pairs: pd.DataFrame, start: Scores, seed: int) -> Scores:
        sizes = (max(1, self.size // 2), 2 * self.size) if self.size else _LEARNED_SIZES
        options: dict[str, Any] = {"steps": self.learn_steps, "metric": self.metric, "seed": seed}
        return learn_edges(self.model, pairs, sizes, start=start, balance=False, **options)

    @cached_property
    def rankings(self) -> dict[str, Scores]:
        found = {self.attribution.method: self.attribution.unsigned()}
        if self.origin == "learned":
            found["learned"] = self.learn(self.discovery, self.attribution, self.seed)
        return found

    @cached_property
    def sizes(self) -> pd.DataFrame:
        """The curve from which the size is chosen."""
        return size_curve(self.parts, self.parts.best(self.rankings[self.origin]), self.distinct[:_SIZED_ON])

    @cached_property
    def budget(self) -> int:
        if self._claimed is not None:
            return int(self._claimed.sum())
        if self.size or not is_able(self.ability):
            return self.size or min(100, len(self.parts.names) // 2)
        return int(self.sizes.chosen.idxmax())

    @cached_property
    def entrants(self) -> dict[tuple[str, int], np.ndarray]:
        """Every circuit that is shown, by its ranking and budget."""
        budgets = sorted({self.budget, *(n for n in self.budgets if n < len(self.parts.names))})
        found = dict[tuple[str, int], np.ndarray]()
        for name, scores in self.rankings.items():
            best = self.parts.best(scores)
            found |= {(name, n): best(n) for n in budgets}
        return found if self._claimed is None else found | {("claimed", self.budget): self._claimed}

    @property
    def mask(self) -> np.ndarray:
        return self.entrants[self.origin, self.budget]

    @property
    def circuit(self) -> Circuit | Neurons:
        """The one that is audited."""
        return self.parts.circuit(self.mask)
