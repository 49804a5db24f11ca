import pytest
import slow
import tiny
import torch
from numpy.testing import assert_allclose

import circutils as cu

ROWS = tiny.pairs(3, long_answers=True)
CLEAN, CORRUPT = ([row[side] for row in ROWS] for side in ("clean", "corrupt"))


def vectors_for(model):
    return cu.steering_vectors(model, CLEAN, ["cat dog", "the big red bird"], ["a0.h1", "m1", "a2.h2"])


def test_vectors_are_differences_of_means(model):
    last = [slow.activations(model, slow.ids(model, text), ["m1"])["m1"][-1] for text in CLEAN + CORRUPT]
    vector = cu.steering_vectors(model, CLEAN, CORRUPT, ["m1"])["m1"]
    assert_allclose(vector, sum(last[:3]) / 3 - sum(last[3:]) / 3, atol=1e-4)


def test_steering_matches_hooks(any_model):
    vectors = vectors_for(any_model)
    sets = {"late": ["a2.h2"], "every": list(vectors)}
    scores = cu.steer(any_model, ROWS, vectors, [0, 1, -2.5], components=sets)
    for (label, alpha), values in scores.per_pair.iterrows():
        expected = [
            slow.change(any_model, row, sets[label], "last", lambda n, a, k=alpha: a + k * vectors[n])
            for row in ROWS
        ]
        assert_allclose(values, expected, atol=1e-4)
    assert_allclose(scores.per_pair.xs(0, level="alpha"), 0, atol=1e-5)


def test_padded_generation_matches_one_prompt_at_a_time(any_model):
    vectors, prompts = vectors_for(any_model), ["cat dog bird fish", " ".join(tiny.WORDS[:12])]
    found = cu.generate(any_model, prompts, vectors, [0, 4], max_new_tokens=6)
    assert list(found.ids) == [slow.generate(any_model, p, vectors, a, 6) for p in prompts for a in (0, 4)]


def test_generation_stops_each_row_at_its_end_token(model):
    free = cu.generate(model, CLEAN, max_new_tokens=5).ids
    model.module.generation_config.eos_token_id = [end := free[0][2]]
    stopped = cu.generate(model, CLEAN, max_new_tokens=5).ids
    assert list(stopped) == [ids[: ids.index(end)] if end in ids else ids for ids in free]
    with pytest.raises(cu.InputError, match="leave room"):
        cu.generate(model, CLEAN, max_new_tokens=600)


def test_contexts_nest_and_reach_both_kinds_of_run(any_model):
    vectors = vectors_for(any_model)
    plain, expected = (
        cu.measure(any_model, ROWS),
        cu.steer(any_model, ROWS, vectors, 3, positions="all").edited.iloc[0],
    )
    with cu.steered(any_model, vectors, 1), cu.steered(any_model, vectors, 2):
        assert_allclose([slow.logit_difference(any_model, row) for row in ROWS], expected, atol=1e-4)
        assert_allclose(cu.measure(any_model, ROWS), expected, atol=1e-4)
        inside = [slow.patch(any_model, row, ["a0.h0"], "all", "denoise") for row in ROWS]
        assert_allclose(cu.patch(any_model, ROWS, ["a0.h0"]).per_pair.iloc[0], inside, atol=1e-4)
    assert_allclose(cu.measure(any_model, ROWS), plain)


def test_a_vector_of_the_wrong_size_is_refused(model):
    with pytest.raises(cu.InputError, match=r"shape \(1,\)"):
        cu.steer(model, ROWS, {"m0": torch.ones(1)})
