"""A run stage by stage: what each source wrote, and what each destination read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from circutils.engine.forward import Base
from circutils.models.kernels import matmul
from circutils.models.wiring import Wiring
from circutils.results.graph import INPUT, Graph, Stage
from circutils.sites import Point

_READ = {"heads": "resid", "mlp": "mlp_in", "logits": "resid"}  # the point that each kind of stage reads


@dataclass
class State:
    """A run at the columns that edges can change: [rows, copies, columns, ...]."""

    written: dict[Stage, Tensor]  # the embedding, the heads' features, or an MLP's output
    streams: dict[Stage, Tensor]  # the residual stream that the stage reads
    qkv: dict[Stage, list[Tensor]] = field(default_factory=dict)  # of `streams`
    base: Base = field(default_factory=dict)

    @property
    def last(self) -> Tensor:
        """What `logits` reads."""
        return self.streams[max(self.streams)]


def read_point(stage: Stage) -> Point:
    return "a", stage.layer, _READ[stage.kind]


def points_of(graph: Graph) -> set[Point]:
    """What a run must keep to make a `State`."""
    kinds = ("resid", "q", "k", "v", "z", "mlp_in", "mlp")
    return {("a", layer, kind) for layer in range(graph.n_layers) for kind in kinds} | {
        read_point(graph.logits)
    }


def state_of(graph: Graph, wirings: list[Wiring], values: Mapping[Point, Tensor], base: Base) -> State:
    """From a run's activations at `points_of`."""
    streams = {
        stage: values[read_point(stage)].detach()[..., 0, :] for stage in (*graph.stages, graph.logits)
    }
    state = State({INPUT: streams[graph.stages[0]]}, streams, base=base)
    for layer, wiring in enumerate(wirings):
        q, k, v, z, mlp = (values["a", layer, kind].detach() for kind in ("q", "k", "v", "z", "mlp"))
        state.qkv[Stage(layer, "heads")] = [q, k, v]
        state.written[Stage(layer, "heads")] = wiring.heads.features(z)
        state.written[Stage(layer, "mlp")] = mlp[..., 0, :]
    return state


def added_up(graph: Graph, wirings: list[Wiring], written: dict[Stage, Tensor]) -> State:
    """The streams that these outputs of the sources make."""
    state, x = State(written, {}), written[INPUT]
    for stage in graph.stages:
        wiring = wirings[stage.layer]
        x = x.to(wiring.block.device)
        beside_heads = graph.parallel and stage.kind == "mlp"
        state.streams[stage] = state.streams[stage._replace(kind="heads")] if beside_heads else x
        if stage.kind == "heads":
            matrix, bias = wiring.heads.weights
            x = x + matmul(written[stage].flatten(-2), matrix.flatten(0, 1).T) + bias
        else:
            x = x + written[stage]
    state.streams[graph.logits] = x
    return state
