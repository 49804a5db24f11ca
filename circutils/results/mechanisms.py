"""What `explain` returns: a circuit's roles and groups, as tables, sentences, a figure and an explorer."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from circutils.errors import listing
from circutils.io.files import short_name, write_whole
from circutils.results.circuits import Circuit, Neurons
from circutils.results.links import Node, links_in
from circutils.stats import Estimate
lazy from circutils.results import explorer, layouts
lazy from circutils.results.diagrams import Box, Diagram

_FIGURE_GROUPS, _FIGURE_ARROWS = 14, 26
_CLEAR = 0.05  # of the gap
_SAID = 8  # groups in the summary


class Shown(NamedTuple):
    """One clean prompt."""

    tokens: list[str]
    spans: list[str]  # of each token
    texts: dict[str, str]  # of each span
    attention: dict[Node, list[float]]  # on each token


@dataclass(frozen=True, repr=False, eq=False)
class Mechanism:
    """In a notebook it shows itself as the explorer. Effects are shares of the gap, and positive ones support the answer."""

    circuit: Circuit | Neurons
    spans: tuple[str, ...]
    roles: pd.DataFrame  # a row for each node at each span
    groups: pd.DataFrame
    tests: pd.DataFrame  # of each group's description
    sources: pd.DataFrame  # for each head at its span, every span that it might read
    effects: pd.Series  # the attribution of each edge or neuron, in the order of `curve`
    curve: pd.DataFrame  # the faithfulness of the first so many
    gap: Estimate  # in the metric's units, on the pairs of `curve` and `tests`
    n_given: int  # parts, before any were placed at spans or pruned
    examples: list[Shown]

    @property
    def title(self) -> str:
        parts = "neurons" if isinstance(self.circuit, Neurons) else "edges at spans"
        name = f"{short_name(self.circuit.model)}: {len(self.circuit):,} {parts}"
        doubt = "" if self.gap.low > 0 else " (of no clear gap in the answer's favour)"
        return f"{name}, faithfulness {self.curve.value.iloc[-1]:.2f}{doubt}"

    @cached_property
    def holds(self) -> pd.Series:
        """For each group, whether every test supports its description."""
        return (self.tests.verdict == "supported").groupby("group").all()

    @property
    def reversed(self) -> pd.DataFrame:
        """The roles that the circuit uses with the opposite sign to the model's, and so in another way."""
        sign = self.roles.group.map(self.groups.sign)
        is_clear = self.roles[["effect", "writes"]].abs().max(axis=1) > _CLEAR
        return self.roles[is_clear & (sign * self.roles.in_circuit < -_CLEAR)]

    @cached_property
    def links(self) -> pd.DataFrame:
        if isinstance(self.circuit, Circuit):
            return links_in(self.circuit.graph, self.effects, self.sources)
        # Neurons have no edges, and only their direct paths are known.
        direct = self.roles[self.roles.writes != 0]
        nodes, logits = (
            list(map(Node, direct.component, direct.span, strict=True)),
            Node("logits", self.spans[-1]),
        )
        table = {
            "edge": direct.component,
            "source": nodes,
            "target": [logits] * len(nodes),
            "effect": direct.writes,
        }
        return pd.DataFrame(table).assign(kind="value")

    def diagram(self, groups: Iterable[int], n_arrows: int) -> Diagram:
        """Of these groups and their strongest arrows. Each box keeps its strongest arrow in and out."""
        boxes = list(map(self._box, groups))
        nodes = {node for box in boxes for node in box.nodes}
        is_shown = [
            (source in nodes or source.component == "input")
            and (target in nodes or target.component == "logits")
            for source, target in zip(self.links.source, self.links.target, strict=True)
        ]
        diagram = layouts.by_span(boxes, self.links.loc[is_shown], self.spans, self.examples[0].texts)
        arrows = diagram.arrows
        is_chief = ~arrows.duplicated("source") | ~arrows.duplicated("target")
        heights = np.array([box.y for box in diagram.boxes])
        # Groups' layers can overlap, so an arrow can lead down.
        goes_up = heights[arrows.source.to_numpy(int)] < heights[arrows.target.to_numpy(int)]
        diagram.arrows = arrows[is_chief | (goes_up & (arrows.index < n_arrows))]
        return diagram

    def _box(self, number: int) -> Box:
        group, own = self.groups.loc[number], self.roles[self.roles.group == number]
        names = layouts.wrapped(" ".join(map(layouts.short, own.component)))
        notes = layouts.wrapped(f"← {group.attends_to}", 2) if group.attends_to else []
        if group.kind == "neurons":
            layers = sorted({int(layouts.depth(name)) for name in own.component})
            names = [f"{len(own)} neuron{'s' * (len(own) > 1)}"]
            notes = [f"layer {layers[0]}" if len(layers) == 1 else f"layers {layers[0]} to {layers[-1]}"]
        notes.append(f"{group.effect:+z.2f}".replace("-", "−"))
        nodes = list(map(Node, own.component, own.span, strict=True))
        return Box(nodes, names, notes, 1 if group.effect >= 0 else -1, not self.holds[number])

    def plot(
        self, ax: Axes | None = None, *, title: str | None = None, groups: int | None = _FIGURE_GROUPS
    ) -> Axes:
        """Spans go across and layers up. A box has a group's members, the span that they read, and their effect.

        Its outline is dashed unless its tests hold. Up to so many `groups` are drawn, without those whose effect is under
        a twentieth of the gap, and only the strongest arrows.
        """
        size = self.groups.effect.abs()
        shown = size.index[size >= min(_CLEAR, size.max())][:groups]
        left_out = f"\n{len(shown)} of its {len(size)} groups" if len(shown) < len(size) else ""
        return self.diagram(shown, _FIGURE_ARROWS).draw(ax, (title or self.title) + left_out)

    @property
    def summary(self) -> str:
        """A few sentences: the circuit, its strongest groups from the first layer up, and how their tests went."""
        whole = self.curve.iloc[-1]
        sentences = [
            f"{self.title} ({whole.low:.2f} to {whole.high:.2f}) and per-pair error {whole.error:.2f} on {whole.pairs:.0f} prompts."
        ]
        if self.n_given != len(self.circuit):
            sentences.append(
                f"The given circuit had {self.n_given:,}: each is placed where it acts, and those on no path are left out."
            )
        depths = self.roles.component.map(layouts.depth).groupby(self.roles.group).mean()
        for number in depths.iloc[:_SAID].sort_values().index:
            group, doubt = self.groups.loc[number], "" if self.holds[number] else "; not confirmed"
            sentences.append(
                f"{group.description}: {listing(group.members.split(), 5)} (effect {group.effect:+.2f}{doubt})."
            )
        sentences.append(f"The tests confirm {self.holds.sum()} of {len(self.holds)} descriptions.")
        if len(self.reversed):
            sentences.append(
                f"The circuit gives {listing(self.reversed.component.unique(), 5)} the opposite sign to the model's."
            )
        return "\n".join(sentences)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the explorer as one HTML file, which needs no network and no kernel."""
        write_whole(path, explorer.render(self, page=True).encode())

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str:
        return explorer.render(self, page=False)
