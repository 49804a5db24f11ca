import copy

import pytest
import tiny
import torch
import transformers

import circutils as cu
from circutils.models import kernels, precision

HEADS = ["a1.h0", "a1.h1", "a2.h3"]


def prompts_for(model, n=6):
    words = {"cat": "New York", "dog": "Rome", "bird": "Paris"}
    return cu.Classifier("{text} near", words).prompts(model, tiny.labelled(n))


def state(model):
    return {name: value.clone() for name, value in model.module.state_dict().items()}


def tuned_state(model, update):
    with update.applied(model):
        return state(model)


def plain_loss(module, tokenizer, prompts):
    total = 0
    for row in prompts.itertuples():
        ids = torch.tensor([tokenizer.encode(f"{row.clean} {row.answer}")])
        start = len(tokenizer.encode(row.clean))
        logits = module(ids).logits[0, start - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="sum")
    return total / len(prompts)


@pytest.mark.parametrize("what", [HEADS, "full"], ids=["heads", "full"])
def test_steps_match_a_full_backward_pass_with_gradient_masks(any_model, what, monkeypatch):
    monkeypatch.setattr("circutils.models.memory.pass_tokens", lambda model: 8)
    prompts, before = prompts_for(any_model, 9), state(any_model)
    update = cu.tune(
        any_model, prompts, what, epochs=3, batch_size=9, learning_rate=2e-3, precision="float32"
    )
    after, plain = tuned_state(any_model, update), copy.deepcopy(any_model.module)
    optimiser, losses = torch.optim.AdamW(plain.parameters(), 2e-3, weight_decay=0), []
    for step in range(4):
        optimiser.param_groups[0]["lr"] = 2e-3 * (1 - step / 3)
        losses.append(plain_loss(plain, any_model.tokenizer, prompts))
        losses[-1].backward()
        for name, parameter in plain.named_parameters():
            if parameter.grad is not None and what != "full":
                parameter.grad *= after[name] != before[name]
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
    with update.applied(any_model):
        ours = [*update.losses, plain_loss(any_model.module, any_model.tokenizer, prompts).item()]
    assert ours == pytest.approx([loss.item() for loss in losses], abs=1e-3) and ours[-1] < ours[0]


@pytest.mark.parametrize("architecture", ["gpt2", "qwen2", "gpt_neox"])
def test_only_the_heads_slices_change(tokenizer, architecture):
    model = cu.load_model(tiny.module(architecture, len(tokenizer)), tokenizer=tokenizer)
    before = state(model)
    update = cu.tune(model, prompts_for(model), ["a1.h3"], norms=False, epochs=20, weight_decay=0.1)
    allowed = {name: torch.zeros_like(value, dtype=torch.bool) for name, value in before.items()}
    own, group = list(range(24, 32)), list(range(8, 16))
    if architecture == "gpt2":
        columns = [offset + i for offset in (0, 32, 64) for i in own]
        stem = "transformer.h.1.attn."
        allowed[stem + "c_attn.weight"][:, columns] = allowed[stem + "c_attn.bias"][columns] = True
        allowed[stem + "c_proj.weight"][own] = True
    elif architecture == "qwen2":
        stem = "model.layers.1.self_attn."
        for name, rows in {"q": own, "k": group, "v": group}.items():
            allowed[f"{stem}{name}_proj.weight"][rows] = allowed[f"{stem}{name}_proj.bias"][rows] = True
        allowed[stem + "o_proj.weight"][:, own] = True
    else:
        stem = "gpt_neox.layers.1.attention."
        allowed[stem + "query_key_value.weight"][72:] = allowed[stem + "query_key_value.bias"][72:] = True
        allowed[stem + "dense.weight"][:, own] = True
    for name, value in tuned_state(model, update).items():
        assert torch.equal(value[~allowed[name]], before[name][~allowed[name]])
        assert name.endswith("bias") or (value != before[name])[allowed[name]].all()
    assert update.n_parameters == sum(int(mask.sum()) for mask in allowed.values())


def test_shared_keys_count_once_and_qo_leaves_them_alone(model):
    both = cu.tune(model, prompts_for(model), ["a1.h0", "a1.h1"], norms=False, epochs=1)
    assert both.n_parameters == (2 + 1 + 1 + 2) * 8 * 32
    own = cu.tune(model, prompts_for(model), ["a1.h0"], norms=False, projections="qo", epochs=1)
    assert sorted(name.split(".")[-2] for name in own.deltas) == ["o_proj", "q_proj"]


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("what", [HEADS, [], "lora", "full"], ids=["heads", "norms", "lora", "full"])
def test_saved_updates_and_models_give_the_same_logits(tokenizer, architecture, what, tmp_path):
    model = cu.load_model(
        tiny.module(architecture, len(tokenizer), tie_word_embeddings=True), tokenizer=tokenizer
    )
    prompts, before, ids = prompts_for(model), state(model), torch.arange(40, 50)[None]
    options = {"learning_rate": 5e-3, "precision": "float32"}
    update, longer = (cu.tune(model, prompts, what, epochs=n, **options) for n in (1, 2))
    update.notes["labels"] = ["é", "b"]
    update.save(tmp_path / "update.safetensors")
    update.save_pretrained(model, tmp_path / "tuned")
    loaded, plain = (
        cu.load_update(tmp_path / "update.safetensors"),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned"),
    )
    with loaded.applied(model):
        torch.testing.assert_close(model.module(ids).logits, plain(ids).logits, atol=1e-5, rtol=0)
        assert -cu.measure(model, prompts, "log_prob").mean() == pytest.approx(longer.losses[-1], abs=1e-4)
    assert longer.losses[-1] < longer.losses[0] and loaded.notes == update.notes
    assert plain.lm_head.weight is plain.get_input_embeddings().weight
    torch.testing.assert_close(state(model), before, atol=0, rtol=0)
    with pytest.raises(cu.InputError, match="not an empty folder"):
        update.save_pretrained(model, tmp_path / "tuned")


@pytest.mark.parametrize("what", [HEADS, "lora", "full"], ids=["heads", "lora", "full"])
def test_bfloat16_follows_float32(any_model, what):
    prompts, options = prompts_for(any_model), {"epochs": 3, "learning_rate": 2e-3}
    exact, mixed = (
        cu.tune(any_model, prompts, what, precision=p, **options) for p in ("float32", "bfloat16")
    )
    any_model.module.bfloat16()
    half = cu.tune(any_model, prompts, what, **options)
    assert mixed.losses == pytest.approx(exact.losses, rel=0.03) == half.losses
    with half.applied(any_model):
        assert {parameter.dtype for parameter in any_model.module.parameters()} == {torch.bfloat16}


def test_rounding_to_bfloat16_keeps_changes_smaller_than_its_steps(model):
    weight = (0.2 * torch.randn(200, 300, generator=torch.Generator().manual_seed(1))).bfloat16().float().T
    assert torch.equal(precision.rounded(weight, torch.bfloat16).float(), weight)
    assert (precision.rounded(weight + 1e-4, torch.bfloat16) - weight).mean() == pytest.approx(1e-4, rel=0.05)


def test_updates_nest_survive_interruption_and_know_their_base(model):
    prompts, before = prompts_for(model), state(model)
    first = cu.tune(model, prompts, "full", learning_rate=1e-2)
    with pytest.raises(KeyboardInterrupt), first.applied(model):
        second = cu.tune(model, prompts, HEADS)
        with second.applied(model):
            raise KeyboardInterrupt
    torch.testing.assert_close(state(model), before, atol=0, rtol=0)
    assert all(p.requires_grad and p.grad is None for p in model.module.parameters())
    assert all(kernels.is_plain(module) and not module.training for module in model.module.modules())
    with pytest.raises(cu.InputError, match="trained on other weights"), second.applied(model):
        pass


def test_the_seed_decides_everything(model):
    runs = [
        cu.tune(model, prompts_for(model), "lora", batch_size=2, epochs=1, seed=s).losses for s in (0, 0, 1)
    ]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    ("what", "options", "message"),
    [
        (["r1"], {}, "not defined for r1"),
        (["a9.h0"], {}, "has no a9.h0"),
        ([], {"norms": False}, "nothing to tune"),
        (HEADS, {"projections": "x"}, "letters"),
        (HEADS, {"learning_rate": 0}, "above 0"),
        ("full", {"learning_rate": 1e30}, "diverged"),
    ],
)
def test_bad_choices_name_the_cause(model, what, options, message):
    with pytest.raises(cu.InputError, match=message):
        cu.tune(model, prompts_for(model), what, **options)


def test_an_update_fits_only_the_weights_that_it_was_trained_on(model, tmp_path):
    rows = tiny.pairs()
    first = cu.tune(model, rows, ["a1.h1"], norms=False, epochs=1)
    first.save_pretrained(model, tmp_path / "tuned")
    for tuned in (first.merged(model), cu.load_model(tmp_path / "tuned")):
        with pytest.raises(cu.InputError, match="already in"):
            first.merged(tuned)
    cu.tune(tuned, rows, ["a2.h1"], norms=False, epochs=1).save(tmp_path / "second")
    second = cu.load_update(tmp_path / "second")
    with pytest.raises(cu.InputError, match="other weights"):
        second.merged(model)
    assert cu.measure(second.merged(first.merged(model)), rows).mean() != cu.measure(tuned, rows).mean()


def test_tuning_an_mlp_or_a_neuron_changes_only_that(any_model):
    dense = any_model.config.model_type != "mixtral"
    prompts = prompts_for(any_model)
    update = cu.tune(
        any_model, prompts, ["m1"] + ["m0.n5"] * dense, norms=False, epochs=3, precision="float32"
    )
    assert {name.split(".mlp.")[0][-1] for name in update.deltas} == {"1", "0" if dense else "1"}
    for name, delta in update.deltas.items():
        index = delta.rows if delta.columns is None else delta.columns
        assert delta.values.any() and (index is None) == (".1.mlp." in name)
        assert index is None or set(index.tolist()) <= {5, 48 + 5}
    longer = cu.tune(
        any_model, prompts, ["m1"] + ["m0.n5"] * dense, norms=False, epochs=1, precision="float32"
    )
    assert -cu.measure(update.merged(any_model), prompts, "log_prob").mean() < longer.losses[0]


def test_a_circuit_is_tuned_by_its_nodes(model):
    circuit = cu.read_circuit(model, ["input->a0.h1<q>", "a0.h1->m1", "m1->logits"])
    assert cu.tune(model, prompts_for(model), circuit, epochs=1).method == "1 heads and 1 MLPs and norms"
