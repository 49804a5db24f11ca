"""Edges at spans: how tokens are named, and every fast path against hooks on one prompt at a time."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import slow_edges
import tiny
import torch
from numpy.testing import assert_allclose
from planted import plant

import circutils as cu
from circutils.methods.edges.minibatches import EdgeBatches
from circutils.methods.edges.selection import Ranking
from circutils.methods.edges.skeletons import skeleton
from circutils.methods.edges.tasks import Task

ROWS = tiny.pairs(5, long_answers=True)
NAMES = [
    {
        "clean": "When Mary and John went to the store, John gave a drink to",
        "corrupt": "When Anna and Tom went to the store, Paul gave a drink to",
        "answer": "Mary",
        "distractor": "John",
        "Place ": "store",
    },
    {
        "clean": "Then, Tom and Anna left. Tom gave it to",
        "corrupt": "Then, Paul and Mary left. John gave it to",
        "answer": "Anna",
        "distractor": "Tom",
        "Place ": None,
    },
]


def shown(model, rows, spans):
    return list(cu.preflight(model, rows, spans).spans)


def test_both_word_orders_get_the_same_names(gpt2):
    assert shown(gpt2, NAMES, "auto") == [
        "'When' [start] ' Mary' [answer] ' and' [answer+1] ' John' [distractor] ' went' [distractor+1] "
        "' to the store,' [before distractor 2] ' John' [distractor 2] ' gave' [distractor 2+1] ' a drink' [before end] ' to' [end]",
        "'Then,' [start] ' Tom' [distractor] ' and' [distractor+1] ' Anna' [answer] ' left' [answer+1] "
        "'.' [before distractor 2] ' Tom' [distractor 2] ' gave' [distractor 2+1] ' it' [before end] ' to' [end]",
    ]


def test_columns_and_templates_mark_spans(gpt2):
    by_column = shown(gpt2, NAMES, ["place"])
    assert "' store' [place] ',' [place+1]" in by_column[0] and by_column[1].count("[") == 2
    templates = [
        "When {a} and {b} went to the store, {c} gave {} to",
        "Then, {a} and {b} left. {c} gave it to",
    ]
    assert all(
        f"' {name}' [c]" in text
        for name, text in zip(("John", "Tom"), shown(gpt2, NAMES, templates), strict=True)
    )
    for spans, message in [
        ("plaec", "place"),
        (templates[:1], "Row 1 fits no template"),
        ("When {a and", "braces"),
        (["answer", "Answer"], "overlap"),
        ({"x": "last"}, "names of columns"),
    ]:
        with pytest.raises(cu.InputError, match=message):
            shown(gpt2, NAMES, spans)


def slow_metric(model, task, at, mask):
    """Each missing edge carries its corrupt value on its span's tokens only."""
    graph, total = task.graph, 0.0
    for sign, answer, clean, corrupt in slow_edges.sequences(model, ROWS[at]):
        other = slow_edges.outputs(model, corrupt)
        spans = np.pad(task.token_spans[at], (0, len(answer) - 1), "edge")

        def edit(name, x, written, other=other, spans=spans):
            v = graph.destinations.index(name)
            for source, z in written.items():
                u = graph.sources.index(source)
                x = (
                    x
                    + (other[source] - z)
                    * torch.from_numpy(graph.plain.edges[v, u] & ~mask[spans, v, u])[:, None]
                )
            return x

        with torch.no_grad():
            total += sign * float(slow_edges.score(slow_edges.Run(model, edit)(clean), answer))
    return total


@pytest.mark.parametrize("share", [0.3, 0.9])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gpt_neox", "gemma2"])
def test_a_circuit_at_spans_runs_as_hooks_do(architecture, share, tokenizer):
    model = cu.load_model(tiny.module(architecture, len(tokenizer)), tokenizer=tokenizer)
    task = Task(model, ROWS, "logit_diff", "refuse", spans="auto")
    mask = task.graph.edges & (np.random.default_rng(0).random(task.graph.edges.shape) < share)
    expected = np.mean([slow_metric(model, task, at, mask) for at in range(len(ROWS))])
    circuit = cu.Circuit(mask, task.graph, "")
    assert len(task.spans) > 3
    assert cu.faithfulness(model, ROWS, circuit).metric == pytest.approx(expected, abs=1e-4)
    assert cu.faithfulness(model, ROWS, list(circuit), spans="auto").metric == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("per", [None, "pair"])
def test_scores_at_spans_add_up_to_the_edges_and_neurons_own(model, per):
    plain, spanned = (cu.attribute_edges(model, ROWS, per=per, spans=spans) for spans in (None, "auto"))
    by_span = spanned.per_pair.to_numpy().reshape(-1, *plain.per_pair.shape)
    assert_allclose(by_span.sum(0), plain.per_pair, atol=1e-5)
    assert (np.abs(by_span).max((1, 2)) > 1e-3).sum() > 2
    assert_allclose(
        cu.node_scores(spanned).to_series().groupby("component", sort=False).sum(),
        cu.node_scores(plain).to_series(),
        atol=1e-4,
    )
    neurons = cu.attribute(model, ROWS, "neurons", spans="auto").per_pair
    assert_allclose(
        neurons.xs("end", level="span"),
        cu.attribute(model, ROWS, "neurons").per_pair
        - neurons.drop("end", level="span").groupby("component", sort=False).sum(),
        atol=1e-5,
    )


@pytest.mark.parametrize("cached", [10**6, 2000], ids=["one chunk", "several"])
def test_slopes_in_the_full_circuit_are_eaps_scores(model, cached, monkeypatch):
    monkeypatch.setattr("circutils.models.memory._CACHED_NUMBERS", cached)
    task = Task(model, ROWS, "logit_diff", "refuse", spans="auto")
    _, slopes = EdgeBatches(task, 5).linearised(tuple(range(5)), np.ones(len(task.graph.index), bool))
    assert_allclose(
        slopes.T, cu.attribute_edges(model, ROWS, "eap", per="pair", spans="auto").per_pair, atol=1e-4
    )


@pytest.mark.parametrize("seed", range(3))
def test_pruning_changes_nothing_and_controls_keep_size_and_spans(model, seed):
    scores = cu.attribute_edges(model, ROWS, spans="auto")
    size = random.Random(seed).randrange(40, 200)
    raw, pruned = (cu.select_circuit(scores, size, prune=prune) for prune in (False, True))
    assert 0 < len(pruned) < len(raw)
    assert_allclose(*cu.evaluate_circuits(model, ROWS, {0: raw, 1: pruned}).metric, atol=1e-5)
    assert len(Ranking(scores).connected().circuit(size)) > size - 6
    greedy = cu.select_circuit(scores, size, method="greedy", prune=False)
    assert len(greedy) == size and not (greedy.mask & ~greedy.graph.among(greedy.mask.any(1))).any()
    for kind in ("matched", "rewired"):
        (control,) = cu.control_circuits(pruned, 1, kind, seed=seed)
        assert list(control.prune().mask.sum((1, 2))) == list(pruned.mask.sum((1, 2)))


def test_circuits_and_scores_with_spans_are_stored_as_format_2(model, tmp_path):
    scores = cu.attribute_edges(model, ROWS, spans="auto")
    circuit = cu.select_circuit(scores, 80)
    circuit.save(tmp_path / "circuit.json")
    read = cu.read_circuit(model, tmp_path / "circuit.json")
    assert json.loads((tmp_path / "circuit.json").read_text())["format"] == 2
    assert read.graph == circuit.graph and list(read) == list(circuit)
    for own in (scores, scores.top(7)):
        own.save(tmp_path / "scores")
        loaded = cu.load_scores(tmp_path / "scores")
        assert loaded.graph == scores.graph and loaded.per_pair.equals(own.per_pair)
    assert list(cu.patch_edges(model, ROWS, scores.top(2))) == list(scores.top(2))
    with pytest.raises(cu.InputError, match="spans='auto'"):
        cu.faithfulness(model, ROWS, list(circuit))
    with pytest.raises(cu.InputError, match="MIB has no"):
        cu.save_mib(model, circuit, tmp_path / "mib.json")


def test_pairs_with_other_spans_are_refused(gpt2):
    circuit = cu.select_circuit(cu.attribute_edges(gpt2, NAMES, "eap", spans="auto"), 300)
    with pytest.raises(cu.InputError, match="other spans"):
        cu.faithfulness(gpt2, cu.datasets.task("agreement", gpt2, 4), circuit)


def test_the_audit_finds_and_passes_a_planted_circuit_at_its_spans():
    model, pairs, truth = plant("plain", 0, n_pairs=110)
    slots = {f"slot {at}": pairs.clean.str.split().str[at] for at in range(1, 6)}
    audit = cu.Audit(model, pairs.assign(**slots), spans=list(slots), learn_steps=20, n_exact=2)
    assert {name.partition("@")[0] for name in audit.circuit} >= truth.edges
    assert audit.verdict.overall.startswith("passes") and audit.verdict.outcomes["reversed"] == "supported"
    with pytest.raises(cu.InputError, match="Only edges"):
        cu.Audit(model, pairs, kind="heads", spans="auto")


def test_a_skeleton_joins_the_strongest_head_and_survives_learning(model):
    scores = cu.attribute_edges(model, ROWS, per="pair", spans="auto")
    bones = cu.Circuit(scores.graph.matrix(skeleton(scores, 20)), scores.graph, "")
    head, span = cu.node_scores(scores).unsigned().to_series().drop(["m0", "m1", "m2"], level=0).idxmax()
    assert len(bones.prune()) == len(bones) <= 20
    assert any(name.startswith(f"{head}->") and name.endswith(f"@{span}") for name in bones)
    assert set(bones) <= set(cu.learn_circuit(model, ROWS, 62, steps=10, start=scores))


def test_other_columns_and_spellings_of_the_answer_change_nothing(gpt2):
    ids = [f"token_id:{gpt2.tokenizer.encode(' ' + row['answer'])[0]}" for row in NAMES]
    for extra in (
        [{"text": row["clean"], "id": at} for at, row in enumerate(NAMES)],
        [{"answer": [row["answer"], row["answer"].lower()]} for row in NAMES],
        [{"answer": own} for own in ids],
    ):
        rows = [row | own for row, own in zip(NAMES, extra, strict=True)]
        assert shown(gpt2, rows, "auto") == shown(gpt2, NAMES, "auto")


def test_a_number_is_text_and_a_list_is_positions_in_a_file_too(gpt2, tmp_path):
    table = pd.DataFrame(
        [
            {
                "clean": "Tom has 3 and buys 2 more",
                "corrupt": "Tom has 4 and buys 2 more",
                "a": 3,
                "at": [4],
                "b": 5,
            }
        ]
    )
    table.to_csv(tmp_path / "pairs.csv", index=False)
    for rows in (table, tmp_path / "pairs.csv"):
        (text,) = shown(gpt2, rows, table.columns[2:4])
        assert "' 3' [a]" in text and "' buys' [at]" in text
        with pytest.raises(cu.InputError, match=r"write \[5\]"):
            shown(gpt2, rows, "b")


def test_a_chat_templates_own_words_are_not_marked(smollm):
    chat = cu.load_model(smollm, chat=True)
    rows = [
        {
            "clean": "The assistant here",
            "corrupt": "The doctor here",
            "answer": "is",
            "distractor": "are",
            "who": "assistant",
        }
    ]
    for spans in ("auto", "who", "The {who} here"):
        (text,) = shown(chat, rows, spans)
        assert "The' [start] ' assistant' [who] ' here' [who+1]" in text and "distractor" not in text


def test_spans_that_differ_from_the_scores_are_refused(model):
    scores = cu.attribute_edges(model, ROWS, "eap", spans="auto")
    with pytest.raises(cu.InputError, match="not made with the spans answer"):
        cu.learn_circuit(model, ROWS, start=scores, spans="answer")


def test_what_was_stored_in_format_2_opens_with_its_numbers(distilgpt2):
    folder = Path(__file__).parents[2] / "samples" / "spans"
    circuit, scores = (
        cu.read_circuit(distilgpt2, folder / "circuit.json"),
        cu.load_scores(folder / "edges.safetensors"),
    )
    found = {
        "edges": len(circuit),
        "faithfulness": cu.faithfulness(distilgpt2, folder / "pairs.csv", circuit).value,
        "sum of absolute scores": scores.to_series().abs().sum(),
    }
    assert found == pytest.approx(json.loads((folder / "expected.json").read_bytes()), abs=1e-3)
    assert scores.graph == circuit.graph
