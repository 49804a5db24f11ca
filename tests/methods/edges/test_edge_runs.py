import random

import pandas as pd
import peft
import pytest
import slow
import slow_edges
import tiny
import torch
from numpy.testing import assert_allclose

import circutils as cu
from circutils.methods.edges.minibatches import EdgeBatches
from circutils.methods.edges.runs import run_circuit
from circutils.methods.edges.tasks import Task
from circutils.results.graph import Graph

ROWS = tiny.pairs(3, long_answers=True)


def all_edges(model):
    return Graph.of(model).names(Graph.of(model).edges)


def slow_mean(model, rows, missing, **options):
    return sum(slow_edges.metric(model, row, set(missing), **options) for row in rows) / len(rows)


@pytest.mark.parametrize("ablation", ["corrupt", "zero"])
def test_circuits_of_any_density_match_the_slow_run(edge_model, ablation):
    edges, rng = all_edges(edge_model), random.Random(0)
    circuits = {share: rng.sample(edges, round(share * len(edges))) for share in (0, 0.1, 0.45, 0.6, 0.99, 1)}
    options = {"absent": lambda corrupt: {u: 0 * z for u, z in corrupt.items()}} if ablation == "zero" else {}
    expected = [
        slow_mean(edge_model, ROWS, set(edges) - set(circuit), **options) for circuit in circuits.values()
    ]
    found = cu.evaluate_circuits(edge_model, ROWS, circuits, ablation=ablation)
    # Under zero ablation the slow run's streams cancel only to rounding error, which the norms then magnify.
    assert_allclose(found.metric, expected, atol=1e-3 if ablation == "zero" else 2e-4)
    assert_allclose(found.loc[1, ["value", "error", "kl"]], [1, 0, 0], atol=1e-4)
    assert found.metric[1] == pytest.approx(cu.measure(edge_model, ROWS).mean(), abs=1e-4)
    if ablation == "corrupt":
        assert found.metric[0] == pytest.approx(cu.measure(edge_model, ROWS, side="corrupt").mean(), abs=1e-4)


def test_mean_ablation_averages_corrupt_prompts_of_one_length(edge_model):
    rows, edges = tiny.pairs(4), all_edges(edge_model)
    rows += [row | {"clean": row["corrupt"], "corrupt": row["clean"]} for row in rows]  # two of each length
    circuit, expected = random.Random(1).sample(edges, len(edges) // 3), 0
    for row in rows:
        alike = [
            slow.ids(edge_model, r["corrupt"])
            for r in rows
            if len(r["clean"].split()) == len(row["clean"].split())
        ]
        runs = [slow_edges.outputs(edge_model, ids) for ids in alike]
        means = {u: sum(run[u] for run in runs) / len(runs) for u in runs[0]}
        expected += slow_edges.metric(
            edge_model, row, set(edges) - set(circuit), lambda _, means=means: means
        ) / len(rows)
    assert cu.faithfulness(edge_model, rows, circuit, ablation="mean", batch_size=3).metric == pytest.approx(
        expected, abs=2e-4
    )


def test_exact_edges_and_knockout(edge_model):
    edges = random.Random(2).sample(all_edges(edge_model), 5)
    clean, corrupt = (cu.measure(edge_model, ROWS, side=side).mean() for side in ("clean", "corrupt"))
    assert_allclose(
        cu.patch_edges(edge_model, ROWS, edges).to_series(),
        [clean - slow_mean(edge_model, ROWS, [e]) for e in edges],
        atol=1e-4,
    )
    mirrored = [row | {"clean": row["corrupt"], "corrupt": row["clean"]} for row in ROWS]
    restored = cu.patch_edges(edge_model, ROWS, {"set": edges}, "denoise")["set"]
    assert restored == pytest.approx(slow_mean(edge_model, mirrored, edges) - corrupt, abs=1e-4)
    lost = (clean - slow_mean(edge_model, ROWS, edges)) / (clean - corrupt)
    assert cu.knockout(edge_model, ROWS, edges).value == pytest.approx(lost, abs=1e-3 / abs(clean - corrupt))


def test_paths_to_every_receiver_are_node_patching_and_late_senders_score_nothing(model):
    everywhere = cu.patch_paths(model, ROWS, "all", Graph.of(model).destinations)
    assert_allclose(everywhere.per_pair, cu.patch(model, ROWS, "all", direction="noise").per_pair, atol=1e-4)
    into_key = cu.patch_paths(model, ROWS, "heads", "a1.h3<k>").to_series()
    assert into_key["a0.h2"] == pytest.approx(
        cu.patch_edges(model, ROWS, ["a0.h2->a1.kv1<k>"]).to_series().item(), abs=1e-5
    )
    assert (into_key["a1.h0":] == 0).all()
    with pytest.raises(cu.InputError, match="Unknown receiver"):
        cu.patch_paths(model, ROWS, "heads", "a1.h9<k>")


def test_the_gradient_of_a_sparse_mask_leaves_out_no_edge(edge_model):
    task = Task(edge_model, ROWS, "logit_diff", "refuse")
    edges, paired, gradients = all_edges(edge_model), task.pair([0, 1, 2]), []
    mask = task.graph.mask(random.Random(3).sample(edges, len(edges) // 8) + ["input->m0", "m0->logits"])  # noqa: RUF005
    for touched in (mask, task.graph.edges):
        soft = torch.from_numpy(mask[None]).float().requires_grad_()
        end = run_circuit(task, paired, touched, soft * torch.from_numpy(task.graph.edges))
        gradients += torch.autograd.grad(task.metric.compute(paired.readout.with_residual(end)).sum(), soft)
    assert gradients[1].abs().max() > 0.01
    assert_allclose(*gradients, atol=1e-4)


@pytest.mark.parametrize("cached", [10**6, 2000], ids=["one chunk", "several"])
def test_each_pairs_slopes_are_those_of_that_pair_alone(model, cached, monkeypatch):
    monkeypatch.setattr("circutils.models.memory._CACHED_NUMBERS", cached)
    task = Task(model, ROWS, "logit_diff", "refuse")
    minibatches, mask = EdgeBatches(task, 3), task.graph.index.isin(all_edges(model)[::2])
    together = minibatches.linearised((0, 1, 2), mask)
    alone = [minibatches.linearised((row,), mask) for row in range(3)]
    for found, expected in zip(together, zip(*alone, strict=True), strict=True):
        assert found.abs().max() > 0.01
        assert_allclose(found, torch.cat(expected), atol=1e-4)


def test_working_on_a_few_tokens_at_a_time_changes_no_result(model, monkeypatch):
    edges = all_edges(model)
    circuits = {share: random.Random(0).sample(edges, round(share * len(edges))) for share in (0.3, 0.8)}

    def found():
        learned = cu.learn_edges(model, ROWS, (20, 40), steps=2).to_series()
        return [*cu.evaluate_circuits(model, ROWS, circuits).metric, *learned]

    whole = found()
    monkeypatch.setattr("circutils.models.memory._CACHED_NUMBERS", 2 * 3 * model.n_heads * model.width)
    assert_allclose(found(), whole, atol=1e-3)


def test_edge_methods_work_in_mixed_precision(model):
    exact = cu.attribute_edges(model, ROWS)
    with cu.mixed_precision(model, "bfloat16"):
        rough = cu.attribute_edges(model, ROWS)
        kept = cu.faithfulness(model, ROWS, exact.top(len(exact) * 3 // 4))
    assert rough.to_series().corr(exact.to_series()) > 0.99
    assert kept.value == pytest.approx(
        cu.faithfulness(model, ROWS, exact.top(len(exact) * 3 // 4)).value, abs=0.1
    )


def test_learning_beats_its_starting_point_and_is_seeded(model):
    rows = tiny.pairs(12)
    start, learned, again = (cu.learn_circuit(model, rows, 40, steps=steps) for steps in (0, 150, 150))
    assert 30 < len(learned) <= 40 and list(learned) == list(again) == list(learned.prune())
    assert cu.faithfulness(model, rows, learned).error < cu.faithfulness(model, rows, start).error


def results(model):
    edges = cu.attribute_edges(model, ROWS)
    circuits = {n: all_edges(model)[::n] for n in (1, 3)}
    return pd.concat(
        [
            edges.to_series(),
            cu.patch(model, ROWS).to_series(),
            cu.evaluate_circuits(model, ROWS, circuits).metric,
        ]
    )


def test_a_lora_folder_and_a_peft_model_match_the_merged_model(checkpoint, tmp_path):
    base = cu.load_model(checkpoint, device="cpu")
    plain = results(base)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    adapted = peft.get_peft_model(base.module, config)
    adapted.save_pretrained(tmp_path)
    unmerged = results(cu.load_model(adapted, tokenizer=base.tokenizer))
    merged = results(cu.load_model(adapted.merge_and_unload(), tokenizer=base.tokenizer))
    assert (merged - plain).abs().max() > 0.01
    assert_allclose(unmerged, merged, atol=2e-4)
    assert_allclose(results(cu.load_model(tmp_path)), merged, atol=2e-4)


def test_offloaded_and_bfloat16_models(checkpoint):
    exact = results(cu.load_model(checkpoint, device="cpu"))
    placed = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.2"], "cpu"
    )
    placed |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
    assert_allclose(results(cu.load_model(checkpoint, device_map=placed)), exact, atol=2e-4)
    assert results(cu.load_model(checkpoint, dtype="bfloat16")).corr(exact) > 0.95


def test_quantised_weights_are_refused(model):
    model.module.config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(cu.InputError, match=r"Quantised weights \(gptq\)"):
        cu.load_model(model.module, tokenizer=model.tokenizer)


def test_the_published_ioi_values(public_data, gpt2):
    """Every 20th pair, from code that gave the published 3.8065 and 0.0319 on all. circuit_quality checks those."""
    model, pairs = cu.load_model(gpt2, bos=True), cu.datasets.ioi()
    means = [cu.measure(model, pairs[::20], side=side).mean() for side in ("clean", "corrupt")]
    assert len(pairs) == 1000 and means == pytest.approx([3.9930, 0.2350], abs=1e-3)
