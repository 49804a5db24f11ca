"""The model is as it was, wrong numbers are errors, and memory follows the batch."""

import gc

import pytest
import slow
import tiny
import torch
from numpy.testing import assert_allclose

import circutils as cu
from circutils.engine import sweeps
from circutils.models import kernels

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
    with pytest.raises(cu.InputError, match="bfloat16"):
        cu.scale(model, ROWS, ["m0"], factor=1e6)
    model.part("blocks")[0].mlp.down_proj.weight.data *= 3e4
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


def test_an_opening_that_all_rows_share_is_computed_once(any_model):
    opening, seen = " ".join(tiny.WORDS) + " ", []
    rows = [
        row | {side: opening + row[side] for side in ("clean", "corrupt")}
        for row in tiny.pairs(8, long_answers=True)
    ]
    expected = [slow.logit_difference(any_model, row) for row in rows]
    with any_model.part("embedding").register_forward_hook(lambda _, args, out: seen.append(args[0].numel())):
        assert list(cu.measure(any_model, rows)) == pytest.approx(expected, abs=1e-4)
    assert sum(seen) < 0.7 * sum(len(slow.ids(any_model, row["clean"])) for row in rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(0, 5), (3,), (2, 7, 9)])
def test_a_buffer_is_an_aligned_tensor_like_any_other(dtype, shape):
    values = torch.rand(shape, dtype=dtype)
    room = kernels.buffer(values, *shape)
    assert room.is_contiguous() and room.data_ptr() % 64 == 0 and room.dtype == dtype
    assert torch.equal(room.copy_(values), values)
