import pytest
import slow
import tiny
import torch
from numpy.testing import assert_allclose

import circutils as cu

ROW = {"clean": "cat sees the", "corrupt": "dog sees the"}


def probability(model, prompt, answer):
    start, tokens = len(slow.ids(model, prompt)), slow.ids(model, prompt + answer)
    table = slow.log_probabilities(model, tokens)
    return torch.stack([table[i - 1, tokens[i]] for i in range(start, len(tokens))]).sum().exp()


def test_answers_that_share_a_first_token_are_scored_whole(model):
    row = ROW | {"answer": " New York", "distractor": " New Delhi"}
    value = cu.measure(model, [row])[0]
    assert abs(value) > 0.01 and value == pytest.approx(slow.logit_difference(model, row), abs=1e-4)


@pytest.mark.parametrize("alternatives", [[" Rome", " cat"], [" Rome", " New York", " big red fish"]])
def test_alternatives_add_their_probabilities(model, alternatives):
    answer = sum(probability(model, ROW["clean"], text) for text in alternatives)
    distractor = probability(model, ROW["clean"], " dog")
    rows = [ROW | {"answer": alternatives, "distractor": "dog"}, *tiny.pairs(2)]
    found = cu.measure_all(
        model, rows, {name: name for name in ("logit_diff", "prob_diff", "log_prob")}
    ).iloc[0]
    assert_allclose(found, [(answer / distractor).log(), answer - distractor, answer.log()], rtol=1e-3)


def test_token_sets(any_model):
    p = slow.log_probabilities(any_model, slow.ids(any_model, ROW["clean"]))[-1].exp()
    a, b = [3, 40, int(p.argmax())], [5, 300]
    metrics = [
        cu.token_mass(a, b),
        cu.token_mass(a, b, log=True),
        cu.token_mass(a),
        cu.top_token_in(a),
        cu.top_token_in(b),
    ]
    found = cu.measure_all(any_model, [ROW["clean"]], dict(zip("vwxyz", metrics, strict=True))).iloc[0]
    assert_allclose(
        found, [p[a].sum() - p[b].sum(), (p[a].sum() / p[b].sum()).log(), p[a].sum(), 1, 0], rtol=1e-3
    )


@pytest.mark.parametrize("metric", ["kl", "answer_kl"])
def test_kl_is_the_formula(model, metric):
    rows, expected = tiny.pairs(5, long_answers=True), []
    for row in rows:
        tail = slow.ids(model, row["answer"])[:-1] if metric == "answer_kl" else []
        p, q = (
            slow.log_probabilities(model, slow.ids(model, row[s]) + tail)[-1 - len(tail) :]
            for s in ("clean", "corrupt")
        )
        expected.append(-float((p.exp() * (p - q)).sum()))
    assert_allclose(cu.measure(model, rows, metric, side="corrupt"), expected, atol=1e-4)
    assert_allclose(cu.patch(model, rows, ["m0"], metric=metric).baseline, expected, atol=1e-4)
    noised = cu.patch(model, rows, "all", direction="noise", metric=metric)
    assert (
        (noised.baseline == 0).all()
        and noised.per_pair.min(axis=None) > -1e-5
        and noised.to_series().max() > 0
    )


def test_a_callable_sees_logits_and_matching_rows(model):
    pairs = cu.read_pairs(tiny.pairs(6))
    pairs = pairs.assign(
        **{f"{k}_id": [slow.ids(model, t)[0] for t in pairs[k]] for k in ("answer", "distractor")}
    )

    def difference(logits, rows):
        return (
            logits[range(len(rows)), list(rows.answer_id)]
            - logits[range(len(rows)), list(rows.distractor_id)]
        )

    assert_allclose(
        cu.patch(model, pairs, metric=difference).per_pair, cu.patch(model, pairs).per_pair, atol=1e-4
    )
    with pytest.raises(cu.InputError, match="one number for each row"):
        cu.patch(model, pairs, metric=lambda logits: logits.mean())


def test_a_missing_answer_is_named(model):
    with pytest.raises(cu.InputError, match="no 'answer' column"):
        cu.patch(model, [ROW])
    with pytest.raises(cu.InputError, match="distractor is empty in rows 1"):
        cu.patch(model, [*tiny.pairs(1), ROW | {"answer": "cat"}])
