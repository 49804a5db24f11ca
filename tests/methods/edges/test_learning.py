import numpy as np
import pandas as pd
import pytest
import tiny
from planted import plant

import circutils as cu
from circutils.methods.edges.selection import Ranking
from circutils.results.graph import Graph


@pytest.mark.parametrize("seed", range(3))
def test_a_connected_ranking_takes_edges_as_pruning_first_keeps_them(edge_model, seed):
    graph = Graph.of(edge_model)
    values = pd.DataFrame(np.random.default_rng(seed).random(len(graph.index)), graph.index)
    ranking = Ranking(cu.Scores(values, "", "", "", graph=graph))
    connected = ranking.connected()
    for n in range(0, len(values) + 1, 7):
        pruned = ranking.circuit(n)
        assert list(connected.circuit(len(pruned), prune=False)) == list(pruned)


@pytest.mark.parametrize("case", ["negative head", "cancels over pairs"])
def test_the_learner_finds_a_planted_circuit_from_a_misleading_start(case):
    model, pairs, truth = plant(case, 0, n_pairs=48)
    start = cu.attribute_edges(model, pairs, per="pair")
    hidden = min(edge for edge in truth.edges if edge.endswith("logits"))
    start.per_pair.loc[hidden] = start.unsigned().top(40).to_series().min()
    assert hidden not in set(
        cu.learn_edges(model, pairs, (8, 32), steps=0, start=start).top(len(truth.edges))
    )
    learned = cu.learn_edges(model, pairs, (8, 32), steps=60, start=start)
    assert set(learned.top(len(truth.edges))) == truth.edges


def test_balancing_brings_large_circuits_nearer_to_the_full_mean(model):
    rows = tiny.pairs(24)
    rankings = [cu.learn_edges(model, rows, (5, 40), steps=0, balance=balance) for balance in (False, True)]
    assert list(rankings[0].top(40)) == list(rankings[1].top(40))
    sizes = list(range(50, len(rankings[0]), 5))
    plain, balanced = (
        (cu.faithfulness_curve(model, rows, own, sizes).value - 1).abs().mean() for own in rankings
    )
    assert balanced < plain
