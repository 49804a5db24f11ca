import json

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import tiny

import circutils as cu
from circutils.results.graph import Graph
from circutils.results.layouts import circuit_diagram

ROWS = tiny.pairs(4)


def scored(model, values):
    return cu.Scores(pd.DataFrame({0: values}), "", "", model.name, graph=Graph.of(model))


def test_top_threshold_greedy_and_pruning(model):
    values = {
        "input->m0": 9,
        "input->a1.kv0<v>": -5,
        "m1->m2": 4,
        "a1.h1->logits": 3,
        "m0->logits": 2,
        "a1.h2->logits": 1,
    }
    scores = scored(model, values)
    assert set(cu.select_circuit(scores, 4)) == {"input->a1.kv0<v>", "a1.h1->logits"}
    assert set(cu.select_circuit(scores, threshold=4, prune=False)) == set(list(values)[:3])
    assert set(cu.select_circuit(scores, 4, by="value")) == {"input->m0", "m0->logits"}
    assert set(cu.select_circuit(scores, 3, method="greedy", prune=False)) == {
        "a1.h1->logits",
        "input->a1.kv0<v>",
        "m0->logits",
    }
    assert "a1.h2->logits" not in set(cu.select_circuit(scores, 6))  # its group has no input


def test_pruning_does_not_change_what_a_circuit_computes(model):
    whole = cu.read_circuit(model, list(cu.attribute_edges(model, ROWS))[::5])
    found = cu.evaluate_circuits(model, ROWS, {"whole": whole, "pruned": whole.prune()})
    assert found["size"].is_unique and found.metric["whole"] == pytest.approx(
        found.metric["pruned"], abs=1e-5
    )


@pytest.mark.parametrize("kind", ["matched", "rewired"])
def test_controls_are_connected_distinct_and_as_large_and_deep(edge_model, kind):
    circuit = cu.select_circuit(cu.attribute_edges(edge_model, ROWS), 50, method="greedy")
    controls = cu.control_circuits(circuit, 20, kind)

    def layers(c):
        return sorted(node.split(".")[0] for node in c.nodes)

    assert len({tuple(c) for c in [circuit, *controls]}) == 21
    for control in controls:
        assert len(control.prune()) == len(circuit) and not (control.mask & ~circuit.graph.edges).any()
        assert layers(control) == layers(circuit) and (kind == "matched" or control.nodes == circuit.nodes)
    assert cu.control_circuits(cu.read_circuit(edge_model, ["input->m0", "m0->logits"]), 5, kind) == []


def test_a_list_of_heads_keeps_those_heads_and_every_mlp(model):
    circuit, kept = cu.read_circuit(model, ["a0.h1", "L2H3", "1.0"]), ["a0.h1", "a1.h0", "a2.h3"]
    others = [name for name in cu.list_components(model, "heads") if name not in kept]
    expected = cu.patch(model, ROWS, [others], direction="noise").edited.mean(axis=None)
    assert cu.faithfulness(model, ROWS, circuit).metric == pytest.approx(expected, abs=1e-4)
    assert cu.read_circuit(model, ["a0.h1", "m2"]).nodes == ["a0.h1", "m2"]


def test_claimed_circuits_as_people_write_them(model, tmp_path):
    files = {
        "a.txt": "\ufeffMy circuit\r\n\r\nA0.H1\r\n2.3\r\n",
        "b.csv": 'head\n"a0.h1";L2H3;\n',
        "c.json": "[0.1, 2.3]",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        assert cu.read_circuit(model, tmp_path / name).nodes == ["a0.h1", "m0", "m1", "a2.h3", "m2"]
    for claimed, message in [
        (["m2->m0"], "no edge 'm2->m0'"),
        (["a0.h0->a1.h0<k>"], "a2.kv1<v>"),
        ([1.1], "as text"),
        (["a7.h0"], "no a7.h0"),
    ]:
        with pytest.raises(cu.InputError, match=message):
            cu.read_circuit(model, claimed)


def test_circuits_and_scores_survive_a_round_trip(model, tokenizer, tmp_path):
    pairs = cu.read_pairs(ROWS).assign(group=list("abba"))
    for scores in (
        cu.patch_positions(model, pairs),
        cu.ablate(model, pairs),
        cu.attribute_edges(model, pairs, per="group"),
    ):
        scores.save(tmp_path / "scores")
        back = cu.load_scores(tmp_path / "scores")
        assert (
            back.to_frame().equals(scores.to_frame())
            and repr(back) == repr(scores)
            and back.graph == scores.graph
        )
    (circuit := cu.select_circuit(back, 40)).save(tmp_path / "c.json")
    assert list(cu.read_circuit(model, tmp_path / "c.json")) == list(circuit)
    stored = json.loads((tmp_path / "c.json").read_text())
    assert (stored["format"], stored["model"]) == (1, model.name)
    with pytest.raises(cu.InputError, match="another shape"):
        cu.read_circuit(
            cu.load_model(tiny.module("gpt2", len(tokenizer)), tokenizer=tokenizer), tmp_path / "c.json"
        )
    with pytest.raises(cu.InputError, match="not a file of scores"):
        cu.load_scores(tmp_path / "c.json")


def test_curve_areas(model):
    curve = cu.faithfulness_curve(model, ROWS, cu.attribute_edges(model, ROWS))
    assert curve.value.iloc[-1] == pytest.approx(1) and curve.share.iloc[-1] == 1
    made_up = pd.DataFrame({"share": [0, 0.5, 1], "value": [0, 2, 1]})
    assert cu.curve_areas(made_up) == {"CPR": 1.25, "CMD": 0.75}


def test_the_diagram_shows_every_node(edge_model):
    scores = cu.attribute_edges(edge_model, ROWS)
    for circuit in (cu.select_circuit(scores, 40, method="greedy"), cu.select_circuit(scores, 0)):
        ax = circuit.plot(scores=scores)
        labels = {name.removeprefix("a").replace(".h", ".") for name in circuit.nodes}
        assert {text.get_text() for text in ax.texts} == {"input", "logits", *labels}
        assert len({text.get_position() for text in ax.texts}) == len(ax.texts)
        drawn = circuit_diagram(circuit.graph, circuit.mask, scores).arrows  # one for each two nodes
        assert set(drawn.edges.explode()) == set(circuit) and len(ax.patches) == len(drawn) + len(ax.texts)
    plt.close("all")


@pytest.mark.parametrize("name", list(cu.datasets.TASKS))
@pytest.mark.parametrize("fixture", ["gpt2", "smollm"])
def test_real_models_can_do_the_starter_tasks(request, fixture, name):
    model = request.getfixturevalue(fixture)
    pairs = cu.datasets.task(name, model, 16)
    assert cu.preflight(model, pairs).aligned.all() and pairs.clean.is_unique
    assert np.mean(cu.measure(model, pairs) > cu.measure(model, pairs, side="corrupt")) > 0.7
