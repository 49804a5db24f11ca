"""Weights in half precision give the answers of float32 arithmetic on those same weights."""

import copy

import pytest
import tiny
import torch
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

import circutils as cu
from circutils.models import kernels, precision

ROWS = tiny.pairs(6, long_answers=True)
JOBS = {
    "patch": lambda model: cu.patch(model, ROWS, "all").to_series(),
    "a tiny steer": lambda model: cu.steer(model, ROWS, {"m0": torch.arange(32.0)}, [1e-3, 2e-3]).to_series(),
    "set_attention": lambda model: cu.set_attention(model, ROWS, cu.Relation("last", [1])).to_series(),
    "attribute": lambda model: cu.attribute(model, ROWS).to_series(),
    "EAP": lambda model: cu.attribute_edges(model, ROWS, "eap").to_series(),
    "EAP-IG": lambda model: cu.attribute_edges(model, ROWS).to_series(),
    "patch_paths": lambda model: cu.patch_paths(model, ROWS, "all", ["m2", "a2.h0"]).to_series(),
    "circuits": lambda model: (
        cu.evaluate_circuits(model, ROWS, {0: ["a0.h1", "a1.h1"], 1: ["m0", "m1", "a2.h3"]}).metric
    ),
    "direct_logits": lambda model: cu.direct_logits(model, tiny.pairs(), "all")["answer"].to_series(),
}


@pytest.fixture(params=[True, False], ids=["bfloat16 matmuls", "no such hardware"])
def hardware(request, monkeypatch):
    monkeypatch.setattr(precision, "_has_bfloat16", lambda model: request.param)
    return request.param


def error(found, exact):
    return (found - exact).abs().max() / exact.abs().max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "gpt_neox", "granite"])
def test_half_weights_give_float32s_answers(architecture, dtype, hardware, tokenizer):
    module = tiny.module(architecture, len(tokenizer)).to(dtype)
    half, exact = (cu.load_model(m, tokenizer=tokenizer) for m in (module, copy.deepcopy(module).float()))
    assert error(cu.measure(half, ROWS), cu.measure(exact, ROWS)) < 1e-4
    for name, job in JOBS.items():
        assert error(job(half), job(exact)) < (0.04 if hardware else 2e-3), name


def test_mixed_precision_follows_the_same_rule(model):
    exact, unedited = {name: job(model) for name, job in JOBS.items()}, cu.measure(model, ROWS)
    with cu.mixed_precision(model, "bfloat16"):
        assert cu.measure(model, ROWS).equals(unedited)
        errors = {name: error(job(model), exact[name]) for name, job in JOBS.items()}
    assert max(errors.values()) < 0.04 and errors["patch"] > 1e-5


def test_a_callers_autocast_changes_nothing(model):
    exact = JOBS["patch"](model)
    with torch.autocast("cpu", torch.bfloat16):
        assert JOBS["patch"](model).equals(exact)


def test_the_learners_batch_is_the_same_however_little_fits_in_memory(model, monkeypatch):
    def learned():
        return cu.learn_edges(model, ROWS, (5, 30), steps=4, batch_size=6).top(20).to_series()

    whole = learned()
    monkeypatch.setattr("circutils.models.memory.budget", lambda model: 1)
    assert error(learned()[whole.index], whole) < 0.01


def test_a_long_pair_is_recomputed_in_the_backward_pass_to_the_same_gradient(model, monkeypatch):
    expected = cu.learn_edges(model, ROWS, (5, 30), steps=4).to_series()
    monkeypatch.setattr("circutils.methods.edges.runs.backward_tokens", lambda model: 1)
    assert cu.learn_edges(model, ROWS, (5, 30), steps=4).to_series().equals(expected)


@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("rows", [3, 100, 300])
@pytest.mark.parametrize("activation", ["gelu_new", "silu"])
def test_every_route_of_a_matmul_gives_the_modules_numbers(has_avx512, rows, activation, monkeypatch):
    monkeypatch.setattr(kernels, "_AVX512", has_avx512)
    x, function = torch.randn(rows, 16), ACT2FN[activation]
    for module in (torch.nn.Linear(16, 24).eval(), Conv1D(24, 16).eval()):
        torch.testing.assert_close(
            kernels.linear(module, x, function), function(module(x)), atol=1e-5, rtol=1e-5
        )
