"""Roles against brute force and against planted circuits, and tests of descriptions that can fail."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from planted import plant

import circutils as cu
from circutils.engine.checking import reading
from circutils.methods.explaining import groups, links
from circutils.methods.explaining.writing import writes_of
from circutils.methods.paired import Pairs
from circutils.results.links import Node
from circutils.sites import parse

SLOTS = [f"slot {at}" for at in range(1, 6)]


@cache
def planted(case):
    model, pairs, truth = plant(case, 0, n_pairs=40)
    return (
        model,
        pairs.assign(**{slot: pairs.clean.str.split().str[at] for at, slot in enumerate(SLOTS, 1)}),
        truth,
    )


@cache
def story(case):
    model, pairs, truth = planted(case)
    return cu.explain(model, pairs, sorted(truth.edges), spans=SLOTS)


def attended(model, pairs, head):
    """The span that the model's own attention from the last token rests on."""
    site, ids = parse(head), model.tokenizer(pairs.clean[0], return_tensors="pt").input_ids
    model.module.set_attn_implementation("eager")
    pattern = model.module(ids, output_attentions=True).attentions[site.layer][0, site.unit, -1]
    return ["start", *SLOTS, "end"][pattern.argmax()]


@pytest.mark.parametrize("case", ["plain", "both heads", "negative head", "saturated key", "saturated query"])
def test_planted_heads_are_found_at_the_end_reading_their_own_slots(case):
    (model, pairs, truth), found = planted(case), story(case)
    heads = found.roles[found.roles.attends_to != ""]
    assert set(heads.component) == truth.heads and set(heads.span) == {"end"}
    assert list(heads.attends_to) == [attended(model, pairs, head) for head in heads.component]
    assert (heads.attention > 0.99).all() and found.curve.value.iloc[-1] == pytest.approx(1, abs=0.05)
    assert (heads.effect < 0).any() == (case == "negative head")
    assert (found.tests.xs("acts there", level="test").verdict == "supported").all()


def test_learning_at_spans_puts_each_planted_input_at_its_slot():
    model, pairs, _ = planted("both heads")
    circuit = cu.learn_circuit(model, pairs, len(story("both heads").circuit), steps=20, spans=SLOTS)
    assert set(circuit) == set(story("both heads").circuit)
    assert {name.partition("@")[2] for name in circuit if name.startswith("input")} == set(SLOTS)


def test_a_wrong_description_is_not_supported():
    (model, pairs, _), found = planted("plain"), story("plain")
    task, roles = (
        Pairs(model, pairs, "logit_diff", "refuse", SLOTS),
        found.roles[found.roles.attends_to.isin(SLOTS)],
    )
    true, elsewhere, misread = (
        groups.trials(task, own, found.sources, 1.0).verdict.unstack()
        for own in (roles, roles.assign(span="start"), roles.assign(attends_to="slot 5"))
    )
    assert (true == "supported").all(axis=None)
    assert (elsewhere["acts there"] != "supported").all() and (misread["reads that"] != "supported").all()


@pytest.mark.parametrize("sharpness", [1, 30])
def test_a_links_effects_are_those_of_recomputing_the_softmax(sharpness):
    u, other_u, scores, other = torch.randn(4, 1, 5, 5, generator=torch.Generator().manual_seed(0))
    scores, other = (sharpness * own + torch.full((5, 5), -torch.inf).triu(1) for own in (scores, other))
    found = links._effects(u, other_u, scores, other, scores)[0]
    for t, j in np.ndindex(5, 5):
        edited = scores[0, t].double().clone()
        edited[j] = other[0, t, j]
        lost = (
            (scores[0, t].double().softmax(0) - edited.softmax(0))
            @ u[0, t].double()
            * (other[0, t, j] < scores[0, t, j])
        )
        assert abs(found[2, t, j] - lost) < 1e-4 and abs(found[3, t, j]) < 1e-4


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gpt_neox", "gemma2", "qwen3"])
def test_links_have_the_models_attention_and_add_up_to_the_values_attribution(architecture, tokenizer):
    model, rows = (
        cu.load_model(tiny.module(architecture, len(tokenizer)), tokenizer=tokenizer),
        tiny.pairs(3, long_answers=True),
    )
    task, heads = (
        Pairs(model, rows, "logit_diff", "refuse", "auto"),
        [parse(f"a1.h{at}") for at in range(model.n_heads)],
    )
    with reading(model, task.examples):
        found = torch.stack([own.effects for own in links.links_of(task, [0, 1, 2], heads)]).nan_to_num()
    values = [name for name in cu.list_components(model, "v") if name.startswith("a1.")]
    assert_allclose(
        found[:, :, 1].sum((0, 2, 3)), cu.attribute(model, rows, values).per_pair.sum(), atol=1e-4
    )
    assert found[:, :, 2:].abs().max() > 1e-3


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_what_a_node_writes_is_its_edge_to_the_logits(architecture, tokenizer):
    model, rows = (
        cu.load_model(tiny.module(architecture, len(tokenizer)), tokenizer=tokenizer),
        tiny.pairs(4, long_answers=True),
    )
    nodes = [Node("a1.h2", "end"), Node("m1", "end"), Node("m0", "change")]
    found = writes_of(Pairs(model, rows, "logit_diff", "refuse", "auto"), nodes, 1.0)
    exact = cu.patch_edges(model, rows, ["a1.h2->logits", "m1->logits"]).to_series()
    assert_allclose(found.writes, [*exact, 0], atol=1e-4)


def test_neurons_get_spans_and_the_tokens_that_they_promote():
    model, pairs, truth = planted("both heads")
    found = cu.explain(model, pairs, sorted(truth.neurons), spans=SLOTS)
    assert set(found.roles.component) == truth.neurons and set(found.roles.span) - {"end"}
    direct = found.roles[found.roles.writes > 0.05]
    assert len(direct) and direct.promotes.str.startswith("the answer").all()
    assert found.curve.value.iloc[-1] == pytest.approx(1, abs=0.05) and found.plot().patches


def test_what_cannot_be_explained_is_refused():
    model, pairs, truth = planted("plain")
    for rows, circuit, options, message in [
        (pd.concat([pairs[:3]] * 9, ignore_index=True), truth.edges, {}, "3 distinct"),
        (pairs, truth.edges, {"metric": "kl"}, "no gradient"),
        (pairs, ["a0.h0->m3"], {}, "0 nodes"),
    ]:
        with pytest.raises(cu.InputError, match=message):
            cu.explain(model, rows, sorted(circuit), **options)


def test_swapped_answers_turn_every_role_around_and_the_title_says_so():
    model, pairs, _ = planted("plain")
    swapped = cu.explain(
        model, pairs.assign(answer="no", distractor="yes"), list(story("plain").circuit), spans=SLOTS
    )
    assert_allclose(swapped.groups.effect, -story("plain").groups.effect, atol=1e-3)
    assert "no clear gap" in swapped.title and "no clear gap" not in story("plain").title


def test_learning_and_explaining_work_in_inference_mode():
    model, pairs, _ = planted("plain")
    with torch.inference_mode():
        for circuit in (
            cu.learn_circuit(model, pairs, 20, steps=2, spans=SLOTS),
            cu.learn_neurons(model, pairs, 4, steps=2),
        ):
            assert cu.explain(model, pairs, circuit, spans=SLOTS).groups.effect.max() > 0.1
