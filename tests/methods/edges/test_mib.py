"""MIB's files, areas and pairs."""

import json
import re

import numpy as np
import pytest
import tiny

import circutils as cu
from circutils.datasets.sources import public

ROWS = tiny.pairs(4)
SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)


def saved(model, found, path):
    cu.save_mib(model, found, path)
    return json.loads(path.read_text(encoding="utf-8"))


def test_scores_and_circuits_come_back_as_they_were_saved(edge_model, tmp_path):
    scores = cu.attribute_edges(edge_model, ROWS)
    stored = saved(edge_model, scores, tmp_path / "scores.json")
    assert stored["cfg"].keys() == {"n_layers", "n_heads", "parallel_attn_mlp", "d_model"}
    assert "a1.h3<k>" in "".join(stored["edges"]) and ".kv" not in "".join(stored["edges"])
    assert np.allclose(
        cu.read_mib_scores(edge_model, tmp_path / "scores.json").to_series(), scores.to_series()
    )
    circuit = cu.select_circuit(scores, 60)
    stored = saved(edge_model, circuit, tmp_path / "circuit.json")
    assert [name for name, node in stored["nodes"].items() if node["in_graph"]] == [
        "input",
        *circuit.nodes,
        "logits",
    ]
    assert list(cu.read_circuit(edge_model, tmp_path / "circuit.json")) == list(circuit)


def test_a_shared_key_is_written_for_each_head_that_is_used(model, tmp_path):
    circuit = cu.read_circuit(model, ["input->a1.kv1<k>", "a1.h2->logits", "a1.h3->logits"])
    stored = saved(model, circuit, path := tmp_path / "graph.json")
    assert [name for name, edge in stored["edges"].items() if edge["in_graph"]][:2] == [
        "input->a1.h2<k>",
        "input->a1.h3<k>",
    ]
    stored["edges"]["input->a1.h3<k>"]["in_graph"] = False
    path.write_text(json.dumps(stored))
    with pytest.raises(cu.InputError, match=r"add input->a1.h3<k>"):
        cu.read_circuit(model, path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda stored: stored["edges"].popitem(), "lacks the scores"),
        (lambda stored: stored["edges"]["input->m0"].update(score=float("nan")), "lacks the scores"),
        (lambda stored: stored["edges"]["input->m0"].pop("score"), "not a graph file"),
        (lambda stored: stored.pop("cfg"), "not a graph file"),
        (lambda stored: stored["cfg"].update(n_layers=5), "another shape"),
    ],
)
def test_a_spoilt_file_of_scores_is_refused(model, tmp_path, spoil, message):
    stored = saved(model, cu.attribute_edges(model, ROWS), path := tmp_path / "scores.json")
    spoil(stored)
    path.write_text(json.dumps(stored))
    with pytest.raises(cu.InputError, match=message):
        cu.read_mib_scores(model, path)


def test_areas_are_those_of_cutting_the_saved_file_as_mib_does(tokenizer, tmp_path):
    model = cu.load_model(tiny.module("gpt2", len(tokenizer)), tokenizer=tokenizer)
    scores = cu.attribute_edges(model, ROWS)
    edges = {name: edge["score"] for name, edge in saved(model, scores, tmp_path / "g.json")["edges"].items()}

    def area(key, height):
        order = sorted(edges, key=lambda name: -key(edges[name]))
        ys = [
            height(cu.faithfulness(model, ROWS, order[: int(share * len(order))]).value) for share in SHARES
        ]
        return sum((SHARES[i + 1] - SHARES[i]) * (ys[i] + ys[i + 1]) / 2 for i in range(9))

    expected = {"CPR": area(float, float), "CMD": area(abs, lambda value: abs(1 - value))}
    assert cu.mib_areas(model, ROWS, scores) == pytest.approx(expected, abs=1e-4)
    nine = list(cu.mib_circuits(scores).values())[:-1]
    assert cu.mib_areas(model, ROWS, nine)["CMD"] == pytest.approx(expected["CMD"], abs=1e-4)
    with pytest.raises(cu.InputError, match="give nine"):
        cu.mib_areas(model, ROWS, nine[1:])


def test_a_shared_key_counts_once_for_each_head(model, tmp_path):
    scores = cu.attribute_edges(model, ROWS)
    for share, circuit in cu.mib_circuits(scores).items():
        edges = saved(model, circuit, tmp_path / "g.json")["edges"]
        assert sum(edge["in_graph"] for edge in edges.values()) <= int(share * len(edges))
    assert len(circuit) == len(scores)


def test_mibs_own_file_is_read(gpt2, public_data):
    path = public("mib/ioi-eap-ig.json")
    scores = cu.read_mib_scores(gpt2, path)
    assert len(scores) == 32_491 and len(cu.read_circuit(gpt2, path)) == 756
    assert scores["a9.h9->logits"] == json.loads(path.read_bytes())["edges"]["a9.h9->logits"]["score"]


def test_splits_share_no_name_or_template_and_the_answer_flips(public_data):
    splits = [cu.datasets.mib_ioi(split, 500) for split in ("train", "validation", "test")]
    names = [set(rows.answer) | set(rows.distractor) for rows in splits]
    texts = [
        {re.sub(f"{row.answer[1:]}|{row.distractor[1:]}", "", row.clean) for row in rows.itertuples()}
        for rows in splits
    ]
    for sets in (names, texts):
        assert len(set.union(*sets)) == sum(map(len, sets))
    for row in splits[2].itertuples():
        assert row.corrupt == row.answer.join(row.clean.rsplit(row.distractor, 1))
    assert splits[2].clean.is_unique
