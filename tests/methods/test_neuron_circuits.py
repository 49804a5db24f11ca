import random

import pandas as pd
import pytest
import slow
import tiny
from planted import plant

import circutils as cu

ROWS = tiny.pairs(4)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gpt_neox", "gemma2", "olmo2", "qwen3_moe"])
def test_a_circuit_of_neurons_is_the_others_patched_by_hooks(architecture, tokenizer):
    model = cu.load_model(tiny.module(architecture, len(tokenizer)), tokenizer=tokenizer)
    every = cu.list_components(model, "neurons")
    circuits = {n: random.Random(n).sample(every, n) for n in (1, 20)}

    def without(names):
        clean = [slow.logit_difference(model, row) for row in ROWS]
        return (sum(clean) - sum(slow.patch(model, row, names, "all", "noise") for row in ROWS)) / len(ROWS)

    full, empty = without([]), without(every)
    kept, lost = (
        cu.evaluate_circuits(model, ROWS, circuits, knockout=knockout).value for knockout in (False, True)
    )
    for n, names in circuits.items():
        others = [name for name in every if name not in names]
        assert kept[n] == pytest.approx((without(others) - empty) / (full - empty), abs=2e-3)
        assert lost[n] == pytest.approx((full - without(names)) / (full - empty), abs=2e-3)


def test_neurons_are_saved_and_read_from_lists(model, tokenizer, tmp_path):
    circuit = cu.read_circuit(model, ["m2.n47", "M0.N3"])
    circuit.save(tmp_path / "saved.json")
    pd.DataFrame({"neuron": list(circuit), "score": [0.5, 1.1]}).to_csv(tmp_path / "table.csv", index=False)
    for name in ("saved.json", "table.csv"):
        assert list(cu.read_circuit(model, tmp_path / name)) == ["m0.n3", "m2.n47"]
    wider = cu.load_model(tiny.module("llama", len(tokenizer), intermediate_size=64), tokenizer=tokenizer)
    with pytest.raises(cu.InputError, match="another shape"):
        cu.read_circuit(wider, tmp_path / "saved.json")


def test_what_makes_no_sense_for_neurons_is_refused(model):
    with pytest.raises(cu.InputError, match="one kind of part"):
        cu.read_circuit(model, ["m0.n1", "a0.h0"])
    with pytest.raises(cu.InputError, match="evaluate them apart"):
        cu.evaluate_circuits(model, ROWS, {0: ["m0.n1"], 1: ["a0.h0"]})
    with pytest.raises(cu.InputError, match="use `ablate`"):
        cu.faithfulness(model, ROWS, ["m0.n1"], ablation="zero")


def test_repeating_rows_does_not_narrow_an_interval(model):
    once, often = (cu.faithfulness(model, rows, ["a0.h1", "a1.h2"]) for rows in (ROWS, ROWS * 20))
    assert often[:3] == pytest.approx(once[:3], rel=1e-2)


def test_learning_finds_planted_neurons_and_controls_match_their_layers():
    model, pairs, truth = plant("either head", 0, n_pairs=48)
    circuit = cu.learn_neurons(model, pairs, len(truth.neurons), steps=30)
    assert set(circuit) == truth.neurons
    controls = cu.control_circuits(circuit, 5)
    assert len({tuple(own) for own in (circuit, *controls)}) == 6
    assert all(list(map(sum, own.by_layer)) == list(map(sum, circuit.by_layer)) for own in controls)


def test_learning_lowers_the_error_of_attributions_choice(model):
    rows = tiny.pairs(24)
    before, after = (cu.learn_neurons(model, rows, 20, steps=steps) for steps in (0, 80))
    assert cu.faithfulness(model, rows, after).error < 0.9 * cu.faithfulness(model, rows, before).error
