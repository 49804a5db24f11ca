import numpy as np
import pytest
import slow_edges
import tiny
from numpy.testing import assert_allclose

import circutils as cu
from circutils.methods.edges.tasks import Task
from circutils.results.graph import Graph

ROWS = tiny.pairs(3, long_answers=True)


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((12, 12, 12, False), 32_491),
        ((12, 12, 12, True), 32_347),
        ((26, 8, 4, False), 50_610),
        ((28, 24, 8, False), 389_971),
    ],
)
def test_edge_counts(shape, count):
    assert Graph(*shape).edges.sum() == count


@pytest.mark.parametrize(("method", "alphas"), [("eap", [1.0]), ("eap-ig", [0.25, 0.75])])
def test_scores_match_a_private_input_for_every_destination(edge_model, method, alphas):
    scores = cu.attribute_edges(edge_model, ROWS, method, 2, per="pair")
    expected = [slow_edges.attribution(edge_model, row, list(scores), alphas) for row in ROWS]
    assert_allclose(scores.per_pair.T, expected, atol=2e-4, rtol=1e-3)
    assert all(parameter.grad is None for parameter in edge_model.module.parameters())


@pytest.mark.parametrize(
    "metric", ["logit_diff", "prob_diff", "log_prob", "kl", "answer_kl", lambda logits: logits[:, 7]]
)
def test_fine_steps_out_of_the_input_add_up_to_the_gap(model, metric):
    scores = cu.attribute_edges(model, ROWS, steps=200, metric=metric).to_series()
    gap = (cu.measure(model, ROWS, metric) - cu.measure(model, ROWS, metric, side="corrupt")).mean()
    assert scores.filter(like="input->").sum() == pytest.approx(gap, rel=0.02)


def test_batching_and_grouping_change_nothing(model, monkeypatch):
    pairs = cu.read_pairs(tiny.pairs(7, long_answers=True)).assign(group=list("aabaaba"))
    each, grouped = (cu.attribute_edges(model, pairs, per=per) for per in ("pair", "group"))
    assert_allclose(grouped.per_pair["b"], each.per_pair[[2, 5]].mean(axis=1), atol=1e-5)
    monkeypatch.setattr("circutils.models.memory.backward_tokens", lambda model: 1)
    for scores in (grouped, cu.attribute_edges(model, pairs, batch_size=2)):
        assert_allclose(scores.to_series(), each.to_series(), atol=1e-4)


def test_node_scores_sum_outgoing_edges_and_equal_prompts_score_nothing(model):
    nodes = cu.node_scores(cu.attribute_edges(model, ROWS[:1], "eap")).to_series()
    row = [ROWS[0] | {"corrupt": ROWS[0]["clean"]}]
    assert list(nodes.index) == cu.list_components(model)
    assert nodes["m2"] == pytest.approx(cu.attribute_edges(model, ROWS[:1], "eap")["m2->logits"])
    assert np.all(cu.attribute_edges(model, row).to_series() == 0)


def test_requests_without_an_answer_are_refused(model):
    for options, message in [
        ({"method": "eap", "metric": "kl"}, "use 'eap-ig'"),
        ({"metric": cu.top_token_in([1])}, "no gradient"),
        ({"per": "group"}, "needs a `group`"),
    ]:
        with pytest.raises(cu.InputError, match=message):
            cu.attribute_edges(model, ROWS, **options)
    uneven = [*ROWS, *tiny.pairs(1, unequal=True)]
    with pytest.raises(cu.InputError, match="rows 3:"):
        cu.attribute_edges(model, uneven)
    assert cu.attribute_edges(model, uneven, unequal="drop").dropped == (3,)


def test_a_few_pairs_that_diverge_at_different_tokens_share_a_batch(model):
    words = tiny.pairs(1)[0] | {"clean": "a b c d e f g h"}
    rows = [words | {"corrupt": words["clean"].replace(letter, "x")} for letter in "aceh"]
    task = Task(model, rows, "logit_diff", "refuse")
    assert len(task.groups(None, 512)) == 1
    together, apart = (cu.attribute_edges(model, rows, per="pair", batch_size=n).per_pair for n in (None, 1))
    assert_allclose(together, apart, atol=1e-4)
