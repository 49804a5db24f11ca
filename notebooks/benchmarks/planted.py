"""Tiny Llamas whose weights are set directly, so that the true circuit is known edge by edge.

A prompt is a start token, a word for each of five slots, and a last word. A slot's word switches that slot's feature on
in the clean prompt and off in the corrupt one. Branches of heads and neurons carry features to the logits.

Each planted node owns one dimension of the residual stream, and reads only its parents'. A large constant dimension makes
the norms all but linear. The other heads and neurons are decoys: they read everything, and write loudly to dimensions of
their own. A little of those leaks into every branch, so that no edge's effect is exactly zero.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, product
from typing import NamedTuple

import numpy as np
import pandas as pd
import tokenizers
import torch
import transformers

import circutils as cu
from circutils.results.graph import Graph

LAYERS, HEADS, HEAD_WIDTH, WIDTH, NEURONS = 4, 8, 8, 64, 32
SLOTS, WORDS = 5, 8
# Dimensions of the residual stream. A token marks its own position, so no head needs the rotation.
CONSTANT, SIGNED, POSITIONS, FEATURES, NODES, JUNK = 0, 1, 2, 10, 16, 44
LAST = SLOTS + 1
_LARGE, _SHARP = 100.0, 20.0
_STILL = HEAD_WIDTH // 2 - 1  # the dimension of a query or key that turns least with position

type Reading = dict[int, float]  # a weighted sum of dimensions


class Node(NamedTuple):
    name: str
    dimension: int


@dataclass
class Truth:
    edges: set[str] = field(default_factory=set)
    heads: set[str] = field(default_factory=set)
    neurons: set[str] = field(default_factory=set)


class Planted(NamedTuple):
    model: cu.Model
    pairs: pd.DataFrame
    truth: Truth


def feature(slot: int) -> Node:
    return Node("input", FEATURES + slot)


class Builder:
    """Fills a model with decoys, and then replaces some of them by planted nodes."""

    def __init__(self, rng: np.random.Generator, vocabulary: int, leak: float) -> None:
        config = transformers.LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=WIDTH,
            intermediate_size=NEURONS,
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
            rope_parameters={"rope_type": "default", "rope_theta": 1e12},
        )
        self.module, self.rng, self.leak = transformers.LlamaForCausalLM(config).eval(), rng, leak
        self.truth, self.dimensions = Truth(), count(NODES)
        self.free_heads = [rng.permutation(HEADS).tolist() for _ in range(LAYERS)]
        self.free_neurons = [rng.permutation(NEURONS).tolist() for _ in range(LAYERS)]
        self.logit_difference = self.row({}, leaky=True)
        for name, weight in self.module.named_parameters():
            if "norm" in name:
                weight.fill_(_LARGE / math.sqrt(WIDTH))
            elif "o_proj" in name or "down_proj" in name:
                weight.zero_()[JUNK:] = self.noise(0.1, WIDTH - JUNK, weight.shape[1])
            else:
                weight.copy_(self.noise(0.15, *weight.shape))[:, CONSTANT] = 0

    def noise(self, scale: float, *shape: int) -> torch.Tensor:
        return torch.from_numpy(self.rng.normal(0, scale, shape)).float()

    def row(self, reading: Reading, leaky: bool = False) -> torch.Tensor:
        row = torch.zeros(WIDTH)
        row[JUNK:] = self.noise(self.leak * leaky, WIDTH - JUNK)
        for dimension, weight in reading.items():
            row[dimension] = weight / (_LARGE if dimension == CONSTANT else 1)
        return row

    def head(
        self, layer: int, scores: list[tuple[Reading, Reading]], value: Reading, **parents: Node
    ) -> Node:
        """A head whose attention score sums one or two products of a query and a key, and which writes one value."""
        attention, number = self.module.model.layers[layer].self_attn, self.free_heads[layer].pop()
        node = Node(f"a{layer}.h{number}", next(self.dimensions))
        q, k, v, out = (
            weight.view(HEADS, HEAD_WIDTH, WIDTH)[number].zero_()
            for weight in (
                attention.q_proj.weight,
                attention.k_proj.weight,
                attention.v_proj.weight,
                attention.o_proj.weight.T,
            )
        )
        for at, (query, key) in enumerate(scores):
            q[_STILL - at], k[_STILL - at] = self.row(query) * math.sqrt(HEAD_WIDTH), self.row(key) * _SHARP
        v[0], out[0, node.dimension] = self.row(value, leaky=True), 1
        self.truth.heads.add(node.name)
        self.truth.edges |= {f"{parent.name}->{node.name}<{kind}>" for kind, parent in parents.items()}
        return node

    def mover(self, layer: int, parent: Node, position: int) -> Node:
        """A head that copies its parent's value from one position."""
        return self.head(layer, [({CONSTANT: 1}, {POSITIONS + position: 1})], {parent.dimension: 1}, v=parent)

    def mlp(self, layer: int, neurons: list[tuple[Reading, Reading]], *parents: Node) -> Node:
        """Writes the sum over its neurons of relu(gate) × up."""
        mlp, node = self.module.model.layers[layer].mlp, Node(f"m{layer}", next(self.dimensions))
        for gate, up in neurons:
            number = self.free_neurons[layer].pop()
            mlp.gate_proj.weight[number] = self.row(gate, leaky=True) * _SHARP
            mlp.up_proj.weight[number] = self.row(up)
            mlp.down_proj.weight[:, number] = self.row({node.dimension: 1 / _SHARP})
            self.truth.neurons.add(f"{node.name}.n{number}")
        self.truth.edges |= {f"{parent.name}->{node.name}" for parent in parents}
        return node

    def relay(self, layer: int, parent: Node) -> Node:
        """A neuron that passes its parent's value on."""
        return self.mlp(layer, [({CONSTANT: 1}, {parent.dimension: 1})], parent)

    def layers(self, n: int) -> list[int]:
        return sorted(self.rng.choice(LAYERS, n, replace=False).tolist())

    def output(self, node: Node, weight: float) -> None:
        self.logit_difference[node.dimension] = weight
        self.truth.edges.add(f"{node.name}->logits")


def chain(build: Builder, slot: int) -> Node:
    """One or two heads, and a neuron before or after the first."""
    first, second, third = build.layers(3)
    if build.rng.random() < 0.5:
        node = build.mover(second, build.relay(first, feature(slot)), slot)
    else:
        node = build.relay(second, build.mover(first, feature(slot), slot))
    return build.mover(third, node, LAST) if build.rng.random() < 0.5 else node


def either(build: Builder, slot: int) -> Node:
    """Two heads whose sum is clipped at a level that each reaches alone."""
    first, second, third = build.layers(3)
    a, b = (build.mover(layer, feature(slot), slot) for layer in (first, second))
    total = {a.dimension: 1.5, b.dimension: 1.5}
    return build.mlp(third, [(total, {CONSTANT: 1}), (total | {CONSTANT: -1}, {CONSTANT: -1})], a, b)


def both(build: Builder, slot: int) -> Node:
    """The product of two heads."""
    first, second, third = build.layers(3)
    a, b = build.mover(first, feature(slot), slot), build.mover(second, feature(slot + 1), slot + 1)
    return build.mlp(third, [({a.dimension: 1}, {b.dimension: 1})], a, b)


def saturated_key(build: Builder, slot: int) -> Node:
    """A head that attends wholly to the slot if its feature is on, and else to the start. Neither end has a gradient."""
    first, second = build.layers(2)
    key: Reading = {feature(slot).dimension: 2, POSITIONS: 1}
    return build.relay(
        second, build.head(first, [({CONSTANT: 1}, key)], {POSITIONS + slot: 1}, k=feature(slot))
    )


def saturated_query(build: Builder, slot: int) -> Node:
    """The same, decided by an earlier head through the query."""
    first, second, third = build.layers(3)
    cue = build.mover(first, feature(slot), slot)
    scores: list[tuple[Reading, Reading]] = [
        ({cue.dimension: 2}, {POSITIONS + slot: 1}),
        ({CONSTANT: 1}, {POSITIONS: 1}),
    ]
    return build.relay(third, build.head(second, scores, {POSITIONS + slot: 1}, q=cue))


def across_positions(build: Builder, slot: int) -> Node:
    """A head that averages two slots, whose effects are large and mostly cancel."""
    first, second = build.layers(2)
    keys = {POSITIONS + slot: 1.0, POSITIONS + slot + 1: 1.0}
    value = {feature(slot).dimension: 6.0, feature(slot + 1).dimension: -4.0}
    return build.relay(second, build.head(first, [({CONSTANT: 1}, keys)], value, v=feature(slot)))


def across_pairs(build: Builder, slot: int) -> Node:
    """A branch that helps on half of the pairs and hurts on the others."""
    first, second = build.layers(2)
    return build.relay(second, build.mover(first, Node("input", SIGNED), slot))


# Each case's branch, and the sign of its weight.
CASES: dict[str, tuple[Callable[[Builder, int], Node], int]] = {
    "plain": (chain, 1),
    "either head": (either, 1),
    "both heads": (both, 1),
    "negative head": (chain, -1),
    "saturated key": (saturated_key, 1),
    "saturated query": (saturated_query, 1),
    "cancels over positions": (across_positions, 1),
    "cancels over pairs": (across_pairs, 1),
}


@torch.no_grad()
def plant(case: str, seed: int, n_pairs: int = 160, leak: float = 0.02) -> Planted:
    """A model with three plain branches and one of `CASES`. Each carries a tenth of the gap or more."""
    rng = np.random.default_rng([seed, list(CASES).index(case)])
    words = [
        f"{state}{slot}{word}"
        for state, slot, word in product(("on", "off"), range(1, LAST + 1), range(WORDS))
    ]
    vocabulary = {word: number for number, word in enumerate(["start", "yes", "no", *words])}
    build = Builder(rng, len(vocabulary), leak)
    branch, sign = CASES[case]
    for slot in (1, 2, 3):
        build.output(chain(build, slot), rng.uniform(1.5, 3))
    build.output(branch(build, 4), sign * rng.uniform(1.2, 2))

    embedding = build.module.model.embed_tokens.weight.zero_()
    embedding[:, CONSTANT], embedding[0, POSITIONS] = _LARGE, 1
    embedding[:, JUNK:] = build.noise(0.3, len(vocabulary), WIDTH - JUNK)
    for slot, word in product(range(1, LAST + 1), range(WORDS)):
        on, off = vocabulary[f"on{slot}{word}"], vocabulary[f"off{slot}{word}"]
        embedding[[on, off], POSITIONS + slot] = 1
        embedding[on, SIGNED] = (-1) ** word
        if slot < LAST:
            embedding[on, feature(slot).dimension] = rng.uniform(0.8, 1.2)
    unembedding = build.module.lm_head.weight.zero_()
    unembedding[vocabulary["yes"]] = build.logit_difference + build.row({CONSTANT: 5})
    unembedding[vocabulary["no"]] = build.row({CONSTANT: 6})
    model = cu.load_model(build.module, tokenizer=_tokenizer(vocabulary))
    return Planted(model, _pairs(rng, n_pairs), build.truth)


def _tokenizer(vocabulary: dict[str, int]) -> transformers.PreTrainedTokenizerFast:
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "start"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def _pairs(rng: np.random.Generator, n: int) -> pd.DataFrame:
    def prompt(state: str, words: np.ndarray) -> str:
        slots = [f"{state}{slot}{word}" for slot, word in enumerate(words[:-1], 1)]
        return " ".join(["start", *slots, f"off{LAST}{words[-1]}"])

    draws = rng.integers(WORDS, size=(n, LAST))
    prompts = {
        "clean": [prompt("on", words) for words in draws],
        "corrupt": [prompt("off", words) for words in draws],
    }
    return pd.DataFrame(prompts).assign(
        answer="yes", distractor="no", group=np.where(draws[:, -1] % 2, "odd", "even")
    )


def wrong_circuits(planted: Planted, kind: str, seed: int) -> dict[str, list[str]]:
    """The true `"edges"`, `"heads"` or `"neurons"`, spoilt in each way that applies."""
    model, rng = planted.model, np.random.default_rng(seed)
    true = sorted(getattr(planted.truth, kind))
    fewer = [str(name) for name in rng.permutation(true)[1:]]
    n_extra = int(rng.integers(1, len(true) + 1))
    if kind != "edges":
        others = rng.permutation(
            [name for name in cu.list_components(model, kind) if name not in true]
        ).tolist()
        return {"random": others[: len(true)], "padded": true + others[:n_extra], "missing a part": fewer}
    graph = Graph.of(model)
    circuit = cu.Circuit(graph.mask(true), graph, model.name)
    (matched,), (rewired,) = (
        cu.control_circuits(circuit, 1, how, seed=seed) for how in ("matched", "rewired")
    )
    decoys = rng.permutation(
        [name for name in cu.list_components(model, "heads") if name not in planted.truth.heads]
    )
    paths = [
        (f"input->{name}<{rng.choice(list('qkv'))}>", f"{name}->logits")
        for name in decoys[: (n_extra + 1) // 2]
    ]
    return {
        "random": list(matched),
        "padded": true + [edge for path in paths for edge in path],
        "missing a part": graph.names(graph.prune(graph.mask(fewer))),
        "wrong wiring": list(rewired),
    }
