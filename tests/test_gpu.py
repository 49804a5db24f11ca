"""On a CUDA device, every method gives what it gives on the CPU. Without one, these tests are skipped."""

import copy
from functools import partial

import numpy as np
import pytest
import tiny
import tiny_translators
import torch
from planted import plant

import circutils as cu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICE = "cuda"
ROWS, SHORT = tiny.pairs(6, long_answers=True), tiny.pairs(6)
TWICE = [*SHORT, *(row | {"corrupt": row["clean"], "clean": row["corrupt"]} for row in SHORT)]
CIRCUITS = {0: ["a0.h1", "a1.h1"], 1: ["m0", "m1", "a2.h3"]}


def tuned(model, what):
    prompts = cu.Classifier("{text} near", {"cat": "Rome", "dog": "Paris", "bird": "Delhi"}).prompts(
        model, tiny.labelled(9)
    )
    update = cu.tune(model, prompts, what, epochs=2, batch_size=3, precision="float32")
    with update.applied(model):
        return [*update.losses, *cu.measure(model, SHORT)]


JOBS = {
    "measure": lambda model: cu.measure(model, ROWS),
    "patch": lambda model: cu.patch(model, ROWS, "all"),
    "patch, KL": lambda model: cu.patch(model, ROWS, ["r1", "a1.h1.q", "a1.h0.pattern"], metric="kl"),
    "patch_positions": lambda model: cu.patch_positions(model, SHORT[:1], "resid"),
    "intervene": lambda model: cu.intervene(
        model, ROWS, ["r1"], lambda clean, corrupt: (clean + corrupt) / 2
    ),
    "ablate": lambda model: cu.ablate(model, ROWS, "all"),
    "scale": lambda model: cu.scale(model, ROWS, "heads", factor=0.5),
    "steer": lambda model: cu.steer(model, ROWS, {"m0": torch.arange(32.0)}, [0.01, 0.02]),
    "set_attention": lambda model: cu.set_attention(model, ROWS, cu.Relation("last", [1])),
    "disable_heads": lambda model: cu.disable_heads(model, ROWS),
    "read_attention": lambda model: cu.read_attention(model, ROWS, cu.Relation("last", [1])),
    "attribute": lambda model: cu.attribute(model, ROWS),
    "head_saliency": lambda model: cu.head_saliency(model, ROWS)["gradact"],
    "logit_lens": lambda model: cu.logit_lens(model, SHORT),
}
EDGE_JOBS = {
    "EAP": lambda model: cu.attribute_edges(model, ROWS, "eap"),
    "EAP-IG": lambda model: cu.attribute_edges(model, ROWS, per="pair"),
    "EAP-IG at spans": lambda model: cu.attribute_edges(model, ROWS, per="pair", spans="auto"),
    "patch_paths": lambda model: cu.patch_paths(model, ROWS, "all", ["m2", "a2.h0"]),
    "circuits": lambda model: cu.evaluate_circuits(model, ROWS, CIRCUITS).metric,
    "knockouts by means": lambda model: (
        cu.evaluate_circuits(model, TWICE, CIRCUITS, ablation="mean", knockout=True).metric
    ),
    "direct_logits": lambda model: cu.direct_logits(model, SHORT, "all")["answer"],
}
DENSE_JOBS = {
    "neurons": lambda model: cu.attribute(model, ROWS, "neurons"),
    "a circuit of neurons": lambda model: cu.faithfulness(model, ROWS, ["m0.n1", "m2.n7"]).metric,
    "tune heads": lambda model: tuned(model, ["a1.h0", "a2.h3"]),
    "tune all": lambda model: tuned(model, "full"),
}


def error(job, model, exact):
    found, expected = (job(own) for own in (model, exact))
    if isinstance(found, cu.Scores):
        found, expected = found.to_series(), expected.to_series()
    return np.nanmax(np.abs(np.asarray(found, float) - np.asarray(expected, float))) / np.nanmax(
        np.abs(expected)
    )


def on_both(module, tokenizer):
    moved, exact = copy.deepcopy(module).to(DEVICE), module.float()
    return cu.load_model(moved, tokenizer=tokenizer), cu.load_model(exact, tokenizer=tokenizer)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_float32(architecture, tokenizer):
    models = on_both(tiny.module(architecture, len(tokenizer)), tokenizer)
    jobs = JOBS | ({} if architecture in tiny.WITHOUT_EDGES else EDGE_JOBS)
    jobs |= {} if architecture in tiny.EXPERTS else DENSE_JOBS
    assert {name: found for name, job in jobs.items() if not (found := error(job, *models)) < 2e-3} == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "gpt_neox", "granite"])
def test_half_weights_give_float32s_answers(architecture, dtype, tokenizer):
    models = on_both(tiny.module(architecture, len(tokenizer)).to(dtype), tokenizer)
    jobs = JOBS | EDGE_JOBS
    assert {name: found for name, job in jobs.items() if not (found := error(job, *models)) < 0.04} == {}


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_generation_decomposition_and_lora(architecture, tokenizer):
    models = on_both(tiny.module(architecture, len(tokenizer)), tokenizer)
    texts = [row["clean"] for row in SHORT]
    assert list(cu.generate(models[0], texts, max_new_tokens=4).text) == list(
        cu.generate(models[1], texts, max_new_tokens=4).text
    )
    assert error(lambda model: cu.decompose(model, SHORT).directional, *models) < 2e-3
    losses = tuned(models[0], "lora")
    assert np.isfinite(losses).all() and losses[-1] != cu.measure(models[0], SHORT).iloc[-1]


@pytest.mark.parametrize("name", ["t5", "marian", "m2m_100"])
def test_translation(name, tmp_path):
    folder = tiny_translators.checkpoint(name, tmp_path / name)
    models = [cu.load_model(folder, device=device) for device in (DEVICE, "cpu")]
    items = cu.align(models[1], cu.datasets.pronoun_templates("German")[::40], "German")
    assert error(lambda model: cu.contrast(model, items).margin, *models) < 2e-3
    assert error(lambda model: cu.set_attention(model, items, cu.RELATIONS["T_P->T_C"]), *models) < 2e-3
    assert list(cu.translate(models[0], items[:2])) == list(cu.translate(models[1], items[:2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_audit_learns_a_planted_circuit(dtype):
    model, pairs, truth = plant("both heads", 0)
    moved = cu.load_model(model.module.to(DEVICE, dtype), tokenizer=model.tokenizer)
    audit = cu.Audit(moved, pairs, learn_steps=40)
    assert truth.edges <= set(audit.circuit) and audit.verdict.overall.startswith("passes")


@pytest.mark.parametrize("kind", ["edges", "neurons"])
def test_a_planted_circuit_is_learned_and_explained(kind):
    model, pairs, truth = plant("both heads", 0, n_pairs=40)
    moved = cu.load_model(copy.deepcopy(model.module).to(DEVICE), tokenizer=model.tokenizer)
    pairs = pairs.assign(**{f"slot {at}": pairs.clean.str.split().str[at] for at in range(1, 6)})
    expected = cu.explain(model, pairs, sorted(getattr(truth, kind)))
    learn = partial(cu.learn_circuit, spans="auto") if kind == "edges" else cu.learn_neurons
    found = cu.explain(moved, pairs, learn(moved, pairs, len(expected.circuit), steps=20))
    assert set(found.circuit) == set(expected.circuit)
    assert list(found.groups.effect) == pytest.approx(list(expected.groups.effect), abs=1e-3)
