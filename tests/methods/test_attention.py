"""Reading and editing attention, against row-by-row edits inside plain transformers."""

import numpy as np
import pandas as pd
import pytest
import tiny
import tiny_translators as slow
import torch

import circutils as cu
from circutils.engine.changes import Force

# Candidates that part before the pronoun, a repeated pronoun, an absent antecedent, and a tie in tokens.
AWKWARD = [
    {
        "source": "I saw a lamp, and it was big, it was rare.",
        "reference": "Ich sah eine Lampe, und sie war riesig, sie war selten.",
        "contrastive": [
            "Ich sah einen Lampe, und sie war riesig, er war selten.",
            "Ich sah eine Lampe, und es war riesig, es war.",
        ],
        "pronoun": "sie",
        "antecedent": "Lampe",
        "source_pronoun": "it",
        "source_antecedent": "lamp",
    },
    {
        "source": "It was huge.",
        "reference": "Er war riesig.",
        "contrastive": "Es war riesig.",
        "antecedent": "Hut",
    },
]


@pytest.fixture(scope="module", params=slow.ARCHITECTURES)
def translator(request, tmp_path_factory):
    return slow.model(request.param, tmp_path_factory.mktemp("pieces"))


def some_items(translator, **options):
    rows = cu.datasets.pronoun_templates("German").iloc[[3, 167, 400]].to_dict("records")
    return cu.align(translator, rows + AWKWARD, "German", **options)


def test_the_forced_mass_is_exact_and_masked_keys_stay_masked():
    assert Force(0.5)(torch.zeros(4), torch.arange(4) == 0).softmax(-1).tolist() == pytest.approx(
        [1 / 2] + [1 / 6] * 3
    )
    torch.manual_seed(0)
    scores, keys, visible = 10 * torch.randn(400, 6), torch.rand(400, 6) < 0.4, torch.rand(400, 6) < 0.7
    visible[:, 0] = True
    scores = scores.masked_fill(~visible, -torch.inf)
    edited, others = (keys & visible).any(1) & (~keys & visible).any(1), ~keys & visible
    assert 0 < edited.sum() < len(edited)
    for mass in (0.01, 0.5, 0.99):
        new = Force(mass)(scores, keys)
        assert ((new.softmax(-1) * keys).sum(1)[edited] - mass).abs().max() < 1e-5
        assert not new.softmax(-1)[~visible].any()
        assert torch.equal(new[others], scores[others]) and torch.equal(new[~edited], scores[~edited])


@pytest.mark.parametrize("options", [{}, {"until": "pronoun", "skip_first": True, "context": 0}])
def test_contrastive_scores_match_plain_transformers(translator, options):
    items = some_items(translator, **options)
    found = cu.contrast(translator, items)
    with torch.no_grad():
        assert found.reference.tolist() == pytest.approx(
            [slow.score(translator, i, 0) for i in items.itertuples()], rel=1e-4
        )
    assert found.margin.tolist() == pytest.approx(
        [slow.margin(translator, i) for i in items.itertuples()], abs=2e-3
    )
    assert np.allclose(found.margin, cu.contrast(translator, items, batch_size=1).margin, atol=1e-3)


def test_every_relation_matches_the_slow_edit(translator):
    items = some_items(translator)
    for name, relation in cu.RELATIONS.items():
        k, last = relation.kind, translator.attention[relation.kind][0] - 1
        sets = [[f"{k}0.h1"], [f"{k}{last}.h0"], [f"{k}0.h0", f"{k}{last}.h1"]]
        found = cu.set_attention(translator, items, name, iter([0.01, 0.9]), sets)
        wanted = [
            [slow.margin(translator, i, heads, name, 0.9) for i in items.itertuples()] for heads in sets
        ]
        assert np.allclose(found.edited.xs(0.9, level="mass"), wanted, atol=2e-3)
        assert (found.per_pair.loc[:, relation.covers(items)].abs().max(axis=1) > 1e-5).any()
        assert not found.per_pair.loc[:, ~relation.covers(items)].any(axis=None)


def test_relations_and_controls_in_one_sweep_are_those_of_separate_sweeps(translator):
    items = some_items(translator, until="pronoun")
    relations = cu.RELATIONS | {
        onto: cu.RELATIONS["T_P->T_C+1"].control(items, onto) for onto in ("tokens", "noun")
    }
    together = cu.set_attention(translator, items, relations).per_pair
    for name, relation in relations.items():
        assert np.allclose(
            together.loc[name],
            cu.set_attention(translator, items, relation, batch_size=2).per_pair,
            atol=2e-3,
        )


def test_disabled_heads_attend_uniformly(translator):
    items, heads = some_items(translator), ["e0.h1", "d1.h2", "c0.h3", "c2.h0"]
    wanted = [[slow.margin(translator, item, [head]) for item in items.itertuples()] for head in heads]
    assert np.allclose(cu.disable_heads(translator, items, heads).edited, wanted, atol=2e-3)


def test_attention_is_read_from_the_reference(translator):
    items = some_items(translator)
    largest, mass = (
        cu.read_attention(translator, items, cu.RELATIONS, how=how).per_pair for how in ("max", "mass")
    )
    for item in items[:4].itertuples():
        with slow.edited(translator):
            slow.score(translator, item, 0)
        for name, relation in cu.RELATIONS.items():
            head, (queries, keys) = f"{relation.kind}1.h1", slow.ends(item, name, 0)
            block = slow.attention_module(translator, head).pattern[1][list(queries)][:, list(keys)]
            assert largest.loc[(name, head), item.Index] == pytest.approx(block.max().item(), abs=1e-4)
            assert mass.loc[(name, head), item.Index] == pytest.approx(block.sum(1).mean().item(), abs=1e-4)
    assert largest[4].isna().all()


def test_decoder_only_models(any_model):
    pairs = tiny.pairs(3, long_answers=True)
    relation, sets = cu.Relation([-2, -1], [-3, -1]), [["a0.h1"], ["a1.h3", "a2.h0"]]
    found = cu.set_attention(any_model, pairs, relation, 0.8, sets).edited.to_numpy()
    scores = cu.disable_heads(any_model, pairs, sets)
    disabled = scores.edited.to_numpy()
    assert np.allclose(scores.per_pair, cu.measure(any_model, pairs).to_numpy() - disabled, atol=1e-4)
    read = cu.read_attention(any_model, pairs, relation, how="mass").per_pair
    encode = any_model.tokenizer.encode

    def metric(pair, *edit):
        totals, n = [], len(encode(pair["clean"]))
        for side in ("answer", "distractor"):
            ids = torch.tensor([encode(pair["clean"] + pair[side])])
            with slow.edited(any_model, *edit):
                log_probs = any_model.module(input_ids=ids).logits[0, n - 1 : -1].log_softmax(-1)
            totals.append(log_probs.gather(1, ids[0, n:, None]).sum().item())
        return totals[0] - totals[1]

    for row, pair in enumerate(pairs):
        n = len(encode(pair["clean"]))
        assert found[:, row] == pytest.approx(
            [metric(pair, s, [n - 2, n - 1], [n - 3, n - 1], 0.8) for s in sets], abs=1e-3
        )
        assert disabled[:, row] == pytest.approx([metric(pair, s, None) for s in sets], abs=1e-3)
        metric(pair)
        pattern = slow.attention_module(any_model, "a1.h2").pattern[2, n - 2 : n]
        assert read.loc["a1.h2", row] == pytest.approx(
            pattern[:, [n - 3, n - 1]].sum(1).mean().item(), abs=1e-4
        )


def test_tuning_changes_only_the_heads_query_and_key_slices(translator, tmp_path):
    items = cu.align(translator, cu.datasets.pronoun_templates("French")[::30], "French")
    heads, before = (
        {"d1.h2": "T_P->T_C+1", "c2.h1": "T_P->S_C", "e0.h0": "S_P->S_C"},
        {k: v.clone() for k, v in translator.module.state_dict().items()},
    )
    cu.tune_attention(translator, items, heads, epochs=30, learning_rate=0.005, weight_decay=0.1).save(
        tmp_path / "heads"
    )
    tuned, allowed = cu.load_update(tmp_path / "heads").merged(translator), {}
    for head in heads:
        block = next(s for s in tuned.every_block() if f"{s.stack}{s.layer}" == head[:2])
        rows = torch.arange(block.qkv[0].out_features).chunk(block.n_heads)[int(head[-1])].tolist()
        allowed |= {parameter: rows for module in block.qkv[:2] for parameter in module.parameters()}
    for name, parameter in tuned.module.named_parameters():
        moved = (parameter != before[name]).reshape(len(parameter), -1).any(1).nonzero()[:, 0].tolist()
        assert moved == allowed.get(parameter, []), name
    assert all(torch.equal(value, before[name]) for name, value in translator.module.state_dict().items())
    old, new = (cu.read_attention(m, items, cu.RELATIONS, how="mass") for m in (translator, tuned))
    assert all(new[name, head] > old[name, head] for head, name in heads.items())


def test_the_tuning_loss_is_the_distance_to_the_forced_scores(translator):
    items, errors = some_items(translator), []
    for item in items[:4].itertuples():
        with slow.edited(translator):
            slow.score(translator, item, 0)
        queries, keys = slow.ends(item, "T_P->T_C+1", 0)
        for i in queries:
            row = slow.attention_module(translator, "d1.h2").seen[2, i, : i + 1]
            rest = torch.stack([score for j, score in enumerate(row) if j not in keys]).logsumexp(0)
            errors += [float(np.log(99 / len(keys)) + rest - row[j]) * (j in keys) for j in range(i + 1)]
    update = cu.tune_attention(translator, items, {"d1.h2": "T_P->T_C+1"}, epochs=1)
    assert update.losses == pytest.approx([np.square(errors).mean()], rel=1e-3)


def test_bad_arguments_are_refused(translator, model):
    items = some_items(translator)
    outside = cu.Relation("T_P", pd.Series([(999,)] * len(items)), "c")
    for call, message in [
        (lambda: cu.set_attention(translator, items, "T_P->T_C", 1.0), "between 0 and 1"),
        (lambda: cu.set_attention(translator, items, "T_P->T_C", 0.5, ["c0.h0"]), "such as d0.h0"),
        (lambda: cu.set_attention(translator, items, "T_P->T_X"), "did you mean"),
        (lambda: cu.set_attention(translator, items, outside), "outside rows"),
        (lambda: cu.set_attention(translator, AWKWARD, "T_P->T_C"), "call circutils.align"),
        (lambda: cu.disable_heads(translator, items, [["d0.h0", "c0.h0"]]), "such as d0.h0"),
        (lambda: cu.disable_heads(translator, items, ["a0.h0"]), "has no a0.h0"),
        (lambda: cu.tune_attention(translator, items[4:], {"d0.h0": "T_P->T_C"}), "No item has"),
        (lambda: cu.attribute_edges(translator, tiny.pairs()), "encoder-decoder"),
        (lambda: cu.read_attention(model, tiny.pairs(), "T_P->T_C"), "attention of kind a"),
        (lambda: cu.disable_heads(model, tiny.pairs(), ["m0"]), "such as a0.h0"),
        (lambda: cu.align(model, AWKWARD, "German"), "needs a translation model"),
    ]:
        with pytest.raises(cu.InputError, match=message):
            call()
