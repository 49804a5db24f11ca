"""The model is as it was, wrong numbers are errors, and memory follows the batch."""

import gc
from contextlib import suppress

import pytest
import slow
import tiny
import torch
from conftest import download
from numpy.testing import assert_allclose

import circutils as cu
from circutils.engine import recording, sweeps
from circutils.engine.ends import embed
from circutils.models import memory

ROWS = tiny.pairs()


def state(module):
    return (
        [
            (m.training, list(m._forward_hooks), list(m._forward_pre_hooks), "forward" in vars(m))
            for m in module.modules()
        ],
        [(p.requires_grad, p.grad, p.data_ptr(), float(p.detach().sum())) for p in module.parameters()],
        module.config._attn_implementation,
        module.config.get_text_config()._attn_implementation,
        torch.is_grad_enabled(),
    )


def test_an_interrupted_call_leaves_the_model_as_it_was(any_model):
    module = any_model.module
    module.train()
    module.get_input_embeddings().requires_grad_(False)
    for hooked in (any_model.part("blocks")[0], any_model.part("blocks")[1].mlp):
        hooked.register_forward_hook(lambda *_: None)
    before = state(module)

    def interrupt(logits):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), cu.steered(any_model, {"m0": torch.ones(32)}):
        cu.patch(any_model, ROWS, metric=interrupt)
    assert state(module) == before
    assert cu.measure(any_model, ROWS).equals(cu.measure(any_model, ROWS))  # no dropout


def test_a_users_hook_is_obeyed_or_refused_but_never_ignored(model):
    block = model.part("blocks")[1]
    with block.self_attn.v_proj.register_forward_hook(lambda _, args, out: 2 * out):
        assert_allclose(
            cu.measure(model, ROWS), [slow.logit_difference(model, row) for row in ROWS], atol=1e-4
        )

    def at_last_token(_, args, out):
        out[:, -1] = 0

    for module, hook in [(block, lambda _, args, out: out + 1), (block.mlp, at_last_token)]:
        with module.register_forward_hook(hook), pytest.raises(cu.InputError, match="cannot replay"):
            cu.measure(model, ROWS)


def test_overflow_is_an_error_that_suggests_a_dtype(model):
    model.module.half()
    model.part("blocks")[
        0
    ].mlp.down_proj.weight.data *= 3e4  # the model's own pass overflows, and so cannot confirm ours
    for call in (cu.patch, cu.record, cu.generate, cu.measure):
        with pytest.raises(cu.InputError, match="bfloat16"):
            call(model, ROWS)


def test_a_bfloat16_model_is_neither_copied_nor_upcast(any_model):
    exact = cu.patch(any_model, ROWS, "all").to_series()
    module = any_model.module.bfloat16()
    before = state(module)
    rough = cu.load_model(module, tokenizer=any_model.tokenizer)
    assert cu.patch(rough, ROWS, "all").to_series().corr(exact) > 0.9
    assert rough.module is module and state(module) == before


def live_bytes():
    gc.collect()
    return sum(o.untyped_storage().nbytes() for o in gc.get_objects() if type(o) is torch.Tensor)


def test_repeated_calls_keep_no_tensors(model):
    cu.patch(model, ROWS)
    before = live_bytes()
    for _ in range(20):
        cu.patch(model, ROWS)
    assert live_bytes() <= before


def test_ten_times_the_prompts_hold_no_more_tensors(model, monkeypatch):
    peaks, replay = [], sweeps.replay

    def watched(*arguments):
        peaks.append(live_bytes())
        return replay(*arguments)

    monkeypatch.setattr(sweeps, "replay", watched)
    before = live_bytes()
    cu.patch(model, ROWS[:1] * 64, ["m0"])
    few = max(peaks) - before
    cu.patch(model, ROWS[:1] * 640, ["m0"])
    assert max(peaks) - before < 1.2 * few


def test_an_opening_that_all_rows_share_is_computed_once(any_model, monkeypatch):
    opening, seen = " ".join(tiny.WORDS) + " ", []
    rows = [
        row | {side: opening + row[side] for side in ("clean", "corrupt")}
        for row in tiny.pairs(8, long_answers=True)
    ]
    expected = [slow.logit_difference(any_model, row) for row in rows]
    cu.measure(any_model, rows[:1])  # which checks the model
    monkeypatch.setattr(
        recording, "embed", lambda model, ids, *rest: seen.append(ids.numel()) or embed(model, ids, *rest)
    )
    assert list(cu.measure(any_model, rows)) == pytest.approx(expected, abs=1e-4)
    assert sum(seen) < 0.7 * sum(len(slow.ids(any_model, row["clean"])) for row in rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(0, 5), (3,), (2, 7, 9)])
def test_a_buffer_is_an_aligned_tensor_like_any_other(dtype, shape):
    values = torch.rand(shape, dtype=dtype)
    room = memory.buffer(values, *shape)
    assert room.is_contiguous() and room.data_ptr() % 64 == 0 and room.dtype == dtype
    assert torch.equal(room.copy_(values), values)


@pytest.mark.parametrize("column", [1, 9, 11, 20])
@pytest.mark.parametrize("part", ["mlp", "mlp.down_proj", "post_attention_layernorm", ""])
def test_a_hook_at_any_one_token_gives_what_plain_hooks_give_or_is_refused(model, part, column):
    clean = " ".join(tiny.WORDS[:12])
    rows = [{"clean": clean, "corrupt": clean.replace("dog", "cat"), "answer": " red", "distractor": " blue"}]
    cu.measure(model, rows)  # a model that has passed its first check

    def silence(_, args, out):
        out[:, column : column + 1] = 0

    with model.part("blocks")[0].get_submodule(part).register_forward_hook(silence):
        for call in (
            cu.patch,
            cu.attribute_edges,
            cu.attribute,
            lambda *given: cu.patch_edges(*given, ["m0->m1"]),
        ):
            with pytest.raises(cu.InputError, match="hook") if column < 12 else suppress(cu.InputError):
                found = call(model, rows)
                if call is cu.patch:
                    assert found["a2.h1"] == pytest.approx(
                        slow.patch(model, rows[0], ["a2.h1"], "all", "denoise"), abs=1e-4
                    )


def test_methods_that_take_weights_apart_refuse_hooks_that_they_would_miss(model):
    block = model.part("blocks")[1]
    for module, call in [
        (block.self_attn.v_proj, cu.attribute_edges),
        (block.input_layernorm, cu.attribute_edges),
        (block.self_attn.o_proj, cu.direct_logits),
        (model.part("final_norm"), cu.direct_logits),
        (block.mlp, cu.decompose),
    ]:
        with (
            module.register_forward_hook(lambda _, args, out: out.relu()),
            pytest.raises(cu.InputError, match="hook"),
        ):
            call(model, ROWS)


def test_angles_that_depend_on_length_follow_each_text(tokenizer):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e2,
        "original_max_position_embeddings": 16,
        "factor": 32.0,
    }
    rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    model = cu.load_model(tiny.module("llama", len(tokenizer), rope_parameters=rope), tokenizer=tokenizer)
    texts = [" ".join((tiny.WORDS * 2)[:n]) for n in (10, 15, 16, 17, 40)] * 3
    rows = [
        {"clean": text, "corrupt": text.replace("red", "big"), "answer": " red", "distractor": " blue"}
        for text in texts
    ]
    assert_allclose(cu.measure(model, rows), [slow.logit_difference(model, row) for row in rows], atol=1e-4)
    expected = [slow.patch(model, row, ["a1.h1"], "all", "denoise") for row in rows]
    assert_allclose(cu.patch(model, rows, ["a1.h1"]).per_pair.iloc[0], expected, atol=1e-4)
    vectors = {"m0": torch.ones(32)}
    assert list(cu.generate(model, texts[:2], vectors, max_new_tokens=5).ids) == [
        slow.generate(model, text, vectors, 1, 5) for text in texts[:2]
    ]
    loss = cu.tune(model, rows[:5], [], epochs=1, precision="float32").losses[0]
    assert loss == pytest.approx(-cu.measure(model, rows[:5], "log_prob").mean(), abs=1e-4)
    with pytest.raises(cu.InputError, match="only some answers"):
        cu.measure(model, [rows[2] | {"answer": " red cat"}])


def test_methods_with_gradients_work_in_inference_mode(checkpoint):
    calls = [
        lambda model: cu.attribute_edges(model, ROWS).to_series(),
        lambda model: cu.attribute(model, ROWS, "neurons").to_series(),
        lambda model: cu.head_saliency(model, ROWS)["eap"].to_series(),
        lambda model: cu.learn_edges(model, ROWS, (5, 20), steps=3).to_series(),
        lambda model: cu.attribute(cu.tune(model, ROWS, ["a1.h1"], epochs=1).merged(model), ROWS).to_series(),
    ]
    expected = [call(cu.load_model(checkpoint)) for call in calls]
    with torch.inference_mode():
        model = cu.load_model(checkpoint)
        assert all(call(model).equals(wanted) for call, wanted in zip(calls, expected, strict=True))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_pythias_large_logits_are_not_rounded(dtype):
    model = download("EleutherAI/pythia-70m", dtype=dtype)
    rows = [{"clean": "She said that", "answer": " she", "distractor": " he"}]
    found = cu.measure(model, rows)[0]
    model.module.float()
    assert found == pytest.approx(slow.logit_difference(model, rows[0]), abs=0.01)
    assert dtype != "float16" or found == pytest.approx(0.75, abs=0.05)
