"""The audit passes planted circuits, and is not fooled in the ways that it could be."""

from functools import cache
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from planted import plant, wrong_circuits

import circutils as cu
from circutils.methods.audit.stability import overlaps

planted = cache(lambda case="plain": plant(case, 0, n_pairs=110))


def audit(circuit, case="plain", pairs=None, **options):
    model, own, _ = planted(case)
    return cu.Audit(model, own if pairs is None else pairs, circuit, n_exact=2, **options)


def doubts(verdict):
    failed = {
        key for key, outcome in verdict.outcomes.items() if outcome in ("not supported", "inconclusive")
    }
    return {key for key in failed if not key.startswith("estimates")}


@pytest.mark.parametrize("kind", ["edges", "heads", "neurons"])
def test_a_true_circuit_passes_and_a_padded_one_is_told_what_can_go(kind):
    true = getattr(planted("either head").truth, kind)
    assert audit(sorted(true), "either head").verdict.overall == "passes"
    padded = wrong_circuits(planted("either head"), kind, 0)["padded"]
    found = audit(padded, "either head")
    assert (found.verdict.overall, doubts(found.verdict)) == ("passes with reservations", {"minimal"})
    assert found.parts.kind == kind and set(found.members.query("can_go").index) <= set(padded) - true


@pytest.mark.parametrize("wrong", ["random", "wrong wiring"])
def test_other_parts_or_wiring_fail(wrong):
    assert audit(wrong_circuits(planted(), "edges", 0)[wrong]).verdict.overall == "fails"


def test_a_backup_head_is_missed_only_with_clean_and_corrupt_swapped():
    model, pairs, truth = planted("either head")
    backup = min(
        truth.heads, key=lambda head: cu.faithfulness(model, pairs, sorted(truth.heads - {head})).error
    )
    found = audit(sorted(truth.heads - {backup}), "either head")
    assert found.verdict.outcomes["sufficient"] == "supported" and "complete" in doubts(found.verdict)
    assert backup in found.parts.names[found.missing.parts] and backup in repr(found.verdict)


def test_inert_heads_are_not_necessary_though_their_knockout_loses_everything():
    model, pairs, truth = planted()
    inert = [head for head in cu.list_components(model, "heads") if head not in truth.heads][:2]
    found = audit(inert)
    assert found.verdict.outcomes["necessary"] == "not supported" and found.verdict.overall == "fails"
    assert abs(found.necessity.value["its own parts"]) < 0.05 < cu.knockout(model, pairs, inert).value


def test_stability_is_about_the_circuit_in_hand():
    model, pairs, truth = planted("cancels over pairs")
    helps = pairs.clean.str.split().str[4].str[-1].astype(int) % 2 == 0
    pairs = pairs.assign(group=helps.map({True: "helps", False: "hurts"}))
    effects = cu.patch(model, pairs, sorted(truth.heads), direction="noise").per_pair
    fickle = (effects.min(axis=1) < 0) & (effects.max(axis=1) > 0)
    steady, mixed = (
        audit(list(heads), "cancels over pairs", pairs)
        for heads in (fickle.index[~fickle], fickle.index[fickle])
    )
    assert steady.verdict.outcomes["halves"] == "supported" and "halves" in doubts(mixed.verdict)


@pytest.mark.parametrize("differ", [False, True])
def test_groups_fall_below_their_ceiling_only_if_other_parts_serve_them(differ):
    effects = np.random.default_rng(0).normal(1, 0.1, (6, 32))
    if differ:
        effects[:3, :16] = effects[3:, 16:] = 0
    found = overlaps(effects, pd.Series(["a"] * 16 + ["b"] * 16), 0).value
    assert (found["groups"] / found["ceiling for groups"] < 0.8) == differ


def test_repeated_pairs_count_once():
    model, pairs, truth = planted()
    with pytest.raises(cu.InputError, match="Only 5 distinct"):
        cu.Audit(model, pairs[:5].sample(100, replace=True, random_state=0))
    verdict = audit(sorted(truth.heads), pairs=pairs[:30].sample(300, replace=True, random_state=0)).verdict
    assert verdict.overall == "is not settled" and "on 6 held-out prompts" in verdict.method


def test_all_ordered_pairs_of_a_few_prompts_hold_out_few():
    prompts = planted().pairs.clean[:11]
    rows = [
        {"clean": a, "corrupt": b, "answer": "yes", "distractor": "no"} for a, b in permutations(prompts, 2)
    ]
    found = audit(["a0.h0"], pairs=rows)
    assert found.held_out.clean.nunique() == 2
    assert not set(found.held_out.clean) & {*found.discovery.clean, *found.discovery.corrupt}


def test_a_circuit_that_keeps_the_metric_and_ruins_the_rest_has_a_reservation():
    model, pairs, truth = plant("plain", 0, n_pairs=110)
    layer, head = next((0, at) for at in range(8) if f"a0.h{at}" not in truth.heads)
    attention, rows = model.module.model.layers[layer].self_attn, slice(8 * head, 8 * head + 8)
    with torch.no_grad():  # a head that silences a third token once the features are on
        attention.q_proj.weight[rows] = attention.v_proj.weight[rows] = attention.o_proj.weight[:, rows] = 0
        attention.v_proj.weight[rows.start, 11:16], attention.o_proj.weight[43, rows.start] = 1, 1
        model.module.lm_head.weight[0, 0], model.module.lm_head.weight[0, 43] = 0.3, -60
    verdict = cu.Audit(model, pairs, sorted(truth.heads), n_exact=2).verdict
    assert (verdict.overall, doubts(verdict)) == ("passes with reservations", {"other measure"})


@pytest.mark.parametrize("kind", ["edges", "heads", "neurons"])
def test_it_finds_a_circuit_and_its_size(kind):
    found, true = (
        audit(None, "both heads", kind=kind, learn_steps=30),
        getattr(planted("both heads").truth, kind),
    )
    assert true <= set(found.parts.names[found.mask]) and found.budget <= 1.5 * len(true)
    assert found.verdict.overall.startswith("passes") and found.found_again > 0.6


def test_another_model_that_cannot_be_tried_leaves_the_question_open(model, tmp_path):
    verdict = audit(sorted(planted().truth.heads)).verdict
    assert cu.carry_over(verdict, planted().model).outcomes["other model"] == "supported"
    assert cu.carry_over(verdict, plant("plain", 1).model).outcomes["other model"] == "not supported"
    for other, reason in {model: "another shape", str(tmp_path): "config"}.items():
        refused = cu.carry_over(verdict, other)
        assert list(refused.answers.answer[-2:]) == [
            "unclear",
            "passes with reservations",
        ] and reason in repr(refused)
    assert verdict.overall == "passes"


def test_a_model_that_cannot_do_the_task_fails_and_nothing_else_is_claimed(model):
    verdict = cu.Audit(model, tiny.pairs(30), n_exact=2, size=20).verdict
    assert verdict.overall == "fails" and set(verdict.answers.answer[1:6]) == {"not tested"}


def test_kl_does_not_hide_a_missing_branch():
    model, pairs, truth = planted()
    mildest = min(
        truth.heads, key=lambda head: cu.faithfulness(model, pairs, sorted(truth.heads - {head})).kl
    )
    assert audit(sorted(truth.heads), metric="kl").verdict.overall == "passes"
    assert audit(sorted(truth.heads - {mildest}), metric="kl").verdict.overall != "passes"


def test_groups_that_are_too_small_to_test_are_named():
    pairs = planted().pairs.copy()
    pairs.loc[pairs.index[:3], "group"] = "rare"
    assert "held out of rare" in repr(audit(sorted(planted().truth.heads), pairs=pairs).verdict)
    with pytest.raises(cu.InputError, match="`group` column"):
        audit(["a0.h0"], pairs=pairs.drop(columns="group"), by_group=True)
