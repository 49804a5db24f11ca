from importlib.util import find_spec

import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from peers import patch_with_bridge

import circutils as cu

IOI = [
    {
        "clean": f"When {a} and {b} went to the {place}, {b} gave a drink to",
        "corrupt": f"When {a} and {b} went to the {place}, {c} gave a drink to",
        "answer": a,
        "distractor": b,
    }
    for a, b, c, place in [("Mary", "John", "Alice", "store"), ("Tom", "Anna", "Paul", "park")]
]


def test_a_round_trip_keeps_the_scores_and_spares_the_original(any_model, tmp_path):
    if getattr(any_model.config, "qk_layernorm", False):
        pytest.skip("TransformerLens has no adapter for Phi with q and k norms")
    if any_model.module.config.model_type == "gemma3" and find_spec("torchvision") is None:
        with pytest.raises(cu.InputError, match="needs torchvision"):
            cu.to_bridge(any_model)
        return
    if any_model.config.model_type == "ministral":
        with pytest.raises(cu.InputError, match="cannot wrap this ministral"):
            cu.to_bridge(any_model)
        return
    if (
        any_model.config.model_type == "gemma3_text"
    ):  # transformers ignores this cap, and TransformerLens does not
        any_model.config.attn_logit_softcapping = None
        for block in any_model.part("blocks"):
            block.self_attn.attn_logit_softcapping = None
    rows = tiny.pairs(3)
    expected = cu.patch(any_model, rows, "all").per_pair
    back = cu.load_model(cu.to_bridge(any_model))
    assert_allclose(cu.patch(back, rows, "all").per_pair, expected, atol=1e-4)
    any_model.module.save_pretrained(tmp_path)


def test_a_bridge_that_computes_something_else_is_refused(model):
    bridge = cu.to_bridge(model)
    bridge.add_hook(cu.hook_name("m0")[0], lambda value, hook: 0 * value)
    with pytest.raises(cu.InputError, match="logits differ"):
        cu.load_model(bridge)


@torch.no_grad()
def test_head_patching_equals_transformer_lens_on_gpt2(gpt2):
    bridge, encode = cu.to_bridge(gpt2), gpt2.tokenizer.encode
    clean, corrupt = (torch.tensor([encode(row[side]) for row in IOI]) for side in ("clean", "corrupt"))
    answers = torch.tensor([encode(f" {row['answer']} {row['distractor']}") for row in IOI])

    def difference(logits):
        return -logits[:, -1].gather(1, answers).diff()[:, 0]

    _, cache = bridge.run_with_cache(clean)
    names = [f"a{layer}.h{head}" for layer in range(12) for head in (layer, 9) if layer != 9 or head != 9] + [
        "a9.h9",
        "m0",
        "m5",
    ]
    expected, baseline = [], difference(bridge(corrupt))
    for hook_name, head in map(cu.hook_name, names):

        def swap(value, hook, at=(slice(None) if head is None else head)):
            value[:, :, at] = cache[hook.name][:, :, at]
            return value

        expected.append(difference(bridge.run_with_hooks(corrupt, fwd_hooks=[(hook_name, swap)])) - baseline)
    assert_allclose(cu.patch(gpt2, IOI, names).to_series(), torch.stack(expected).mean(1), atol=1e-4)
    assert_allclose(
        cu.measure(cu.load_model(bridge), IOI), cu.measure(gpt2, IOI), atol=1e-4
    )  # no BOS crept in


def test_every_kind_of_site_equals_transformer_lens_on_gpt2(gpt2):
    bridge, pairs = cu.to_bridge(gpt2), cu.read_pairs(IOI)
    pairs[["answer", "distractor"]] = " " + pairs[["answer", "distractor"]]
    names = ["r0", "r5", "r12", "m0", "m0.n120", "a9.h9", "a9.h9.q", "a8.h6.v", "a5.h5.k", "a9.h9.pattern"]
    theirs = patch_with_bridge(bridge, gpt2, pairs, [(name, slice(None)) for name in names])
    assert_allclose(cu.patch(gpt2, pairs, names).to_series(), theirs, atol=1e-4)
