"""Every kind of site, read and edited, against plain hooks on the model's own forward pass."""

import random

import pytest
import slow
import tiny
import torch
from numpy.testing import assert_allclose

import circutils as cu

ROWS = tiny.pairs(3, seed=4, long_answers=True)
SHORT = tiny.pairs(4, seed=5)


def vector_sites(model):
    """One of each kind, with the first and the last residual stream."""
    names = ["r0", "r1", f"r{model.n_layers}", "m1", "a1.h2", "a0.h1.q", "a2.h3.q"]
    names += [cu.list_components(model, "k")[-1], cu.list_components(model, "v")[1]]
    return names + ([] if model.config.model_type == "mixtral" else ["m0.n7"])


def close(found, expected):
    assert_allclose(found, expected, atol=1e-4)
    assert abs(torch.tensor(expected)).max() > 1e-3


@pytest.mark.parametrize(("positions", "direction"), [("all", "denoise"), ([-2, -1], "noise")])
def test_patching(any_model, positions, direction):
    names = [*vector_sites(any_model), "a1.h0.pattern"]
    sets = [[name] for name in names] + [random.Random(0).sample(names[3:], 4)]
    expected = [[slow.patch(any_model, row, own, positions, direction) for row in ROWS] for own in sets]
    close(cu.patch(any_model, ROWS, sets, positions, direction).per_pair, expected)


def test_recording_and_means(any_model):
    names = [*vector_sites(any_model), "a1.h0.pattern"]
    found = cu.record(any_model, SHORT, names, "all")
    for at, row in enumerate(SHORT):
        for name, expected in slow.activations(any_model, slow.ids(any_model, row["clean"]), names).items():
            assert_allclose(found[name][at], expected, atol=1e-4, rtol=1e-4)
    for name, mean in cu.mean_activations(any_model, SHORT, names[:-1], "all").items():
        assert_allclose(mean, torch.cat(found[name]).mean(0), atol=1e-4)


def test_ablating_scaling_and_steering(any_model):
    names, row = vector_sites(any_model), ROWS[0]
    vectors = cu.mean_activations(any_model, SHORT, names)

    def expected(new, names=names):
        return [slow.change(any_model, row, [name], "last", new) for name in names]

    close(
        -cu.ablate(any_model, [row], names, "last", vectors).to_series(),
        expected(lambda name, a: vectors[name]),
    )
    close(
        cu.steer(any_model, [row], vectors, 2, components=names).to_series(),
        expected(lambda name, a: a + 2 * vectors[name]),
    )
    names = [*names, "a1.h0.pattern"]
    close(
        cu.scale(any_model, [row], names, "last", factor=3).to_series(),
        expected(lambda name, a: 3 * a, names),
    )


def test_steered_reaches_every_site_in_our_runs_and_in_the_models_own(any_model):
    vectors = cu.mean_activations(any_model, SHORT, vector_sites(any_model))
    expected = cu.steer(any_model, ROWS, vectors, 0.5, positions="all").edited.iloc[0].tolist()
    with cu.steered(any_model, vectors, 0.5):
        close(cu.measure(any_model, ROWS), expected)
        close([slow.logit_difference(any_model, row) for row in ROWS], expected)


def test_a_map_has_a_cell_for_each_layer_and_token(model):
    row = SHORT[0]
    scores = cu.patch_positions(model, [row], "resid")
    n = len(slow.ids(model, row["clean"]))
    close(
        scores.to_series(),
        [slow.patch(model, row, [f"r{i}"], [t], "denoise") for i in range(4) for t in range(n)],
    )
    assert scores.plot().collections[0].get_array().shape == (4, n)


def test_a_users_function_gets_both_runs_at_the_chosen_tokens(model):
    direction = torch.nn.functional.normalize(torch.arange(32.0), dim=0)

    def in_subspace(clean, corrupt):
        return clean + ((corrupt - clean) @ direction)[:, None] * direction

    expected = []
    for row in SHORT:
        other = slow.activations(model, slow.ids(model, row["corrupt"]), ["r2"])["r2"][-2:]
        expected.append(
            -slow.change(model, row, ["r2"], [-2, -1], lambda _, a, other=other: in_subspace(a, other))
        )
    close(cu.intervene(model, SHORT, ["r2"], in_subspace, [-2, -1]).per_pair.iloc[0], expected)
    names = [*vector_sites(model), "a1.h0.pattern"]
    swapped = cu.intervene(model, ROWS, names, lambda clean, corrupt: corrupt)
    assert_allclose(swapped.per_pair, cu.patch(model, ROWS, names, direction="noise").per_pair, atol=1e-4)


def test_a_users_function_needs_no_corrupt_prompt_and_cannot_show_the_future(model):
    prompts = [{key: row[key] for key in ("clean", "answer", "distractor")} for row in SHORT]
    halved = cu.intervene(
        model, prompts, "mlps", lambda clean, corrupt: clean / 2 if corrupt is None else None
    )
    assert_allclose(halved.per_pair, cu.scale(model, prompts, "mlps", factor=0.5).per_pair, atol=1e-4)
    peeking = cu.intervene(model, prompts, ["a0.h0.pattern"], lambda p, _: p.masked_fill(p == 0, 1.0))
    assert peeking.per_pair.abs().max(axis=None) < 1e-5
    with pytest.raises(cu.InputError, match="returned shape"):
        cu.intervene(model, prompts, ["r1"], lambda clean, _: clean.mean(0))


def test_what_makes_no_sense_or_would_take_hours_is_refused(model, tokenizer):
    wide = cu.load_model(tiny.module("llama", len(tokenizer), intermediate_size=7000), tokenizer=tokenizer)
    for call, message in [
        (lambda: cu.patch(wide, ROWS, "neurons"), "21,000 runs.*`attribute`"),
        (lambda: cu.ablate(model, ROWS, "patterns"), "no mean or vector"),
        (lambda: cu.patch(model, tiny.pairs(unequal=True), "patterns", "last"), "differ in token length"),
        (lambda: cu.patch(model, ROWS, ["r4"]), "has no r4"),
        (lambda: cu.patch(model, ROWS, ["m0.n48"]), "neurons 0 to 47"),
        (lambda: cu.direct_logits(model, SHORT, "q"), "not defined for a0.h0.q"),
    ]:
        with pytest.raises(cu.InputError, match=message):
            call()
    assert list(cu.patch(model, ROWS, ["a1.h3.k", "L1H3.q"])) == ["a1.kv1.k", "a1.h3.q"]


@pytest.mark.parametrize(
    ("architecture", "call"),
    [
        ("mixtral", lambda model: cu.patch(model, ROWS, "neurons")),
        ("qwen3_moe", lambda model: cu.patch(model, ROWS, ["m1.n0"])),
        *((name, lambda model: cu.attribute_edges(model, ROWS)) for name in tiny.WITHOUT_EDGES),
        *((name, lambda model: cu.decompose(model, SHORT)) for name in tiny.WITHOUT_DECOMPOSITION),
    ],
)
def test_an_undefined_method_is_refused_by_name(architecture, call, tokenizer):
    model = cu.load_model(tiny.module(architecture, len(tokenizer)), tokenizer=tokenizer)
    with pytest.raises(cu.InputError, match=model.config.model_type):
        call(model)
