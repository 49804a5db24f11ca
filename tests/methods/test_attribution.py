"""Attribution of nodes and neurons, the lenses, and side effects, each against a slow and obvious version."""

from contextlib import ExitStack

import pytest
import slow
import tiny
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from torch import nn

import circutils as cu

ROWS = tiny.pairs(3, seed=2)


def estimates(model, row, names):
    """(a − a′) · g by autograd: the slope of the metric as each site moves from its corrupt value to its clean one."""
    corrupt = slow.activations(model, slow.ids(model, row["corrupt"]), names)
    shares = {name: torch.zeros((), requires_grad=True) for name in names}
    with slow.hooked(model, names, lambda name, a: a.add_(shares[name] * (a.detach() - corrupt[name]))):
        logits = model.module(torch.tensor([slow.ids(model, row["clean"])])).logits[0, -1]
    value = logits[slow.ids(model, row["answer"])[0]] - logits[slow.ids(model, row["distractor"])[0]]
    return [float(g) for g in torch.autograd.grad(value, list(shares.values()))]


def test_the_gradient_method_equals_autograd(any_model):
    names = ["r1", "m1", "a1.h2", "a0.h1.q", cu.list_components(any_model, "v")[1]]
    names += [] if any_model.config.model_type == "mixtral" else ["m0.n7"]
    found = cu.attribute(any_model, ROWS, names, method="gradient").per_pair
    assert_allclose(found.T, [estimates(any_model, row, names) for row in ROWS], atol=2e-4)


def relp_rules(model):
    """Hooks that keep each value, and change its gradient."""

    def norm(module, args, out):
        x = args[0] - args[0].mean(-1, keepdim=True) if isinstance(module, nn.LayerNorm) else args[0]
        linear = (
            module.weight * x * (x.square().mean(-1, keepdim=True) + model_epsilon(module)).rsqrt().detach()
        )
        return out.detach() + linear - linear.detach()

    for name, module in model.module.named_modules():
        if type(module).__name__.endswith("Norm"):
            yield module.register_forward_hook(norm)
        elif name.endswith(("act", "act_fn")):
            yield module.register_forward_hook(lambda _, args, out: args[0] * (out / args[0]).detach())


def model_epsilon(norm):
    return getattr(norm, "eps", None) or norm.variance_epsilon


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3"])
def test_relp_follows_its_three_rules(architecture, tokenizer):
    model = cu.load_model(tiny.module(architecture, len(tokenizer)), tokenizer=tokenizer)
    names = ["m0", "m1", "m0.n7", "m1.n3", "m2.n0"]
    found, plain = (cu.attribute(model, ROWS, names, method=m).per_pair for m in ("auto", "gradient"))
    with ExitStack() as hooks:
        for hook in relp_rules(model):
            hooks.enter_context(hook)
        for block in model.blocks():
            if block.gate is not None:
                hooks.enter_context(
                    block.down.register_forward_pre_hook(lambda _, args: (args[0] + args[0].detach()) / 2)
                )
        expected = [estimates(model, row, names) for row in ROWS]
    assert_allclose(found.T, expected, atol=2e-4)
    assert (found - plain).abs().max(axis=None) > 0.01


def test_neurons_add_up_to_their_mlp_and_tokens_to_the_whole(model):
    neurons, mlps = cu.attribute(model, ROWS, "neurons"), cu.attribute(model, ROWS, "mlps")
    assert_allclose(neurons.to_series().to_numpy().reshape(3, -1).sum(1), mlps.to_series(), atol=1e-4)
    parts = [cu.attribute(model, ROWS, "mlps", where) for where in ([0], "between", "last")]
    assert_allclose((parts[0] + parts[1] + parts[2]).per_pair, mlps.per_pair, atol=1e-4)


def test_the_logit_lens_reads_each_stream_as_if_it_were_the_last(any_model):
    row, found = ROWS[0], cu.logit_lens(any_model, ROWS[:1])
    last = f"r{any_model.n_layers}"
    streams = slow.activations(any_model, slow.ids(any_model, row["clean"]), list(found))
    for name, stream in streams.items():
        expected = slow.logit_difference(
            any_model, row, "clean", [last], lambda _, a, *__, x=stream: a.copy_(x)
        )
        assert found[name] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "granite", "olmo2", "gemma3", "phi3"])
def test_direct_logits_add_up_to_the_logit(architecture, tokenizer):
    model = cu.load_model(tiny.module(architecture, len(tokenizer)), tokenizer=tokenizer)
    parts = cu.direct_logits(model, ROWS, "all")
    assert_allclose(
        (parts["answer"] - parts["distractor"]).per_pair.sum(), cu.measure(model, ROWS), atol=2e-4
    )
    neurons = cu.direct_logits(model, ROWS, {"m1": [f"m1.n{i}" for i in range(48)]})["answer"]
    assert neurons["m1"] == pytest.approx(parts["answer"]["m1"], abs=1e-4)


def test_top_tokens_are_those_with_the_largest_direct_logits(any_model):
    names = ["r0", "a1.h2", "m2"] + ["m0.n7"] * (any_model.config.model_type != "mixtral")
    prompts = [row["clean"] for row in ROWS]
    listed = cu.top_tokens(any_model, prompts, names, n=len(any_model.tokenizer))
    direct = cu.direct_logits(
        any_model, [{"clean": p, "answer": " cat", "distractor": " dog"} for p in prompts], names
    )
    for name in names:
        promoted = listed.loc[name].query("rank > 0")
        assert promoted.logit.is_monotonic_decreasing and listed.logit[name, -1] == promoted.logit.iloc[-1]
        cat = promoted.logit[promoted.token == " cat"].item()
        assert cat == pytest.approx(direct["answer"][name] - direct["average"][name], abs=1e-4)


def test_side_effects_compare_with_the_unedited_model(model):
    texts, vectors = [row["clean"] for row in ROWS], {"r1": torch.ones(32)}
    update = cu.tune(model, ROWS, ["m1"], epochs=2)
    for edited, context in [
        (cu.steered(model, vectors),) * 2,
        (update, update.applied(model)),
        (update.merged(model), update.applied(model)),
    ]:
        expected = []
        for ids in (slow.ids(model, text) for text in texts):
            before = slow.log_probabilities(model, ids)[:-1]
            with context:
                after = slow.log_probabilities(model, ids)[:-1]
                with pytest.raises(cu.InputError, match="side_effects"):
                    cu.measure(model, texts, "kl")
            loss, new_loss = (F.nll_loss(table, torch.tensor(ids[1:])) for table in (before, after))
            expected.append(
                [(before.exp() * (before - after)).sum(-1).mean(), loss, new_loss - loss, len(ids) - 1]
            )
        found = cu.side_effects(model, edited, texts)
        assert_allclose(found, expected, atol=1e-4)
        assert found.kl.min() > 1e-5


def test_measure_all_takes_a_list(model):
    assert cu.measure_all(model, ROWS, ["logit_diff", "correct"]).equals(
        cu.measure_all(model, ROWS, {"logit_diff": "logit_diff", "correct": "correct"})
    )
