from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import slow_streams
import tiny
import torch

import circutils as cu
from circutils.sites import parse

CLASSIFIER = cu.Classifier("{text} near", ["cat", "dog", "bird"])


def prompts_for(model, n=5):
    return CLASSIFIER.prompts(model, tiny.labelled(n))


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("positions", ["last", "all"])
@pytest.mark.parametrize(
    ("attention", "signs"), [("difference", False), ("difference", True), ("separate", True)]
)
def test_scores_match_a_plain_two_stream_pass(tokenizer, architecture, positions, attention, signs):
    model = cu.load_model(tiny.module(architecture, len(tokenizer)), tokenizer=tokenizer)
    prompts, names = prompts_for(model, 4), cu.list_components(model, "heads")
    means = {where: cu.label_means(model, prompts, where) for where in ("last", "between")}
    found = cu.decompose(model, prompts, positions, attention=attention, sign_step=signs, split_biases=signs)
    output, onto = np.zeros((2, len(names), len(prompts))), np.zeros((2, len(names), len(names)))
    for row, prompt in enumerate(prompts.itertuples()):
        ids = torch.tensor(tokenizer.encode(prompt.clean))
        words = [tokenizer.encode(f" {word}")[0] for word in (prompt.answer, *prompt.distractor)]
        direction = model.module.lm_head.weight.detach()[words].T @ torch.tensor([1, -0.5, -0.5])
        for at, name in enumerate(names):

            def centre(z, name=name):
                rest = z[1:-1] if positions == "last" else means["between"][name].expand_as(z[1:-1])
                return torch.cat([z[:1], rest, means["last"][name][None]])

            (beta, gamma), heads = slow_streams.decompose(
                model,
                ids,
                (parse(name).layer, parse(name).unit),
                centre,
                attention == "separate",
                signs,
                signs,
            )
            torch.testing.assert_close(beta + gamma, model.module(ids[None]).logits[0, -1], atol=1e-4, rtol=0)
            beta, gamma = beta[words], gamma[words]
            output[:, at, row] = beta[0] - beta[1:].mean(), beta.abs().sum() / gamma.abs().sum()
            for to, (_, layer, _, head) in enumerate(map(parse, names)):
                if layer > parse(name).layer:
                    beta, gamma, matrix = heads[layer]
                    written = beta[head] @ matrix.detach().unflatten(0, (model.n_heads, -1))[head]
                    scores = (
                        written @ direction / direction.norm(),
                        beta[head].abs().sum() / gamma[head].abs().sum(),
                    )
                    onto[:, at, to] += np.array(scores) / len(prompts)
    for at, score in enumerate(["directional", "magnitude"]):
        np.testing.assert_allclose(getattr(found, score).per_pair, output[at], atol=3e-4, rtol=1e-3)
        np.testing.assert_allclose(found.onto[score], onto[at], atol=3e-4, rtol=1e-3)


def test_a_head_at_its_mean_is_irrelevant_and_batches_change_nothing(decomposable, monkeypatch):
    prompts = prompts_for(decomposable)
    own = {"last": cu.label_means(decomposable, prompts[:1])}
    assert cu.decompose(decomposable, prompts[:1], means=own).directional.per_pair.abs().max(axis=None) < 1e-4
    together = [cu.decompose(decomposable, prompts, where) for where in ("last", "all")]
    monkeypatch.setattr("circutils.models.memory.pass_tokens", lambda model: 1)
    monkeypatch.setattr("circutils.models.memory.budget", lambda model: 1)
    for where, expected in zip(("last", "all"), together, strict=True):
        alone = cu.decompose(decomposable, prompts, where)
        assert expected.directional.per_pair.abs().max(axis=None) > 1e-3
        np.testing.assert_allclose(alone.directional.per_pair, expected.directional.per_pair, atol=2e-4)
        np.testing.assert_allclose(alone.onto["directional"], expected.onto["directional"], atol=2e-4)


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_without_mlps_the_last_layer_gives_direct_logit_attribution(tokenizer, architecture):
    model = cu.load_model(tiny.module(architecture, len(tokenizer)), tokenizer=tokenizer)
    for block in model.blocks():
        block.down.weight.data.zero_()
    prompts = cu.Classifier("{text} near", ["cat", "dog"]).prompts(
        model, tiny.labelled(4, labels=("cat", "dog"))
    )
    zeros = {head: torch.zeros(model.head_width) for head in cu.list_components(model, "heads")}
    direct = cu.direct_logits(model, prompts)
    found = cu.decompose(model, prompts, means={"last": zeros}).directional.per_pair
    np.testing.assert_allclose(
        found[-4:], (direct["answer"].per_pair - direct["distractor"].per_pair)[-4:], atol=1e-4
    )


def test_means_weigh_labels_equally(model):
    prompts = prompts_for(model, 3)
    lopsided = cu.label_means(model, prompts.iloc[[0, 0, 0, 0, 1, 2]])
    torch.testing.assert_close(lopsided, cu.mean_activations(model, prompts, "heads"), atol=1e-5, rtol=0)


def test_a_bfloat16_model_is_decomposed_in_float32_and_left_as_it_was(model):
    half = cu.load_model(tiny.module("llama", len(model.tokenizer)).bfloat16(), tokenizer=model.tokenizer)
    model.module.load_state_dict(half.module.state_dict())
    prompts = prompts_for(model)
    means = {"last": cu.label_means(model, prompts)}
    ours, exact = (cu.decompose(lm, prompts, means=means).directional.per_pair for lm in (half, model))
    np.testing.assert_allclose(ours, exact, atol=0.02)
    assert {parameter.dtype for parameter in half.module.parameters()} == {torch.bfloat16}


def test_circuits_grow_backwards_and_prune(model):
    found = cu.decompose(model, prompts_for(model))
    names = pd.Index(cu.list_components(model, "heads"))
    output = pd.Series({"a2.h1": 3.0, "a2.h0": 2.0, "a0.h0": 1.0, "a1.h3": -9.0}).reindex(names, fill_value=0)
    onto = pd.DataFrame(0.0, names, names)
    onto.loc[["a1.h2", "a1.h0", "a0.h3"], "a2.h1"] = 4.0
    onto.loc["a0.h3", "a2.h0"], onto.loc["a0.h1", "a1.h0"], onto.loc["a0.h2", "a1.h2"] = -4, 1, -1
    planted = replace(
        found, directional=replace(found.directional, per_pair=output.to_frame()), onto={"directional": onto}
    )
    assert planted.circuit(1 / 6).depth.to_dict() == {
        "a2.h1": 0,
        "a2.h0": 0,
        "a1.h0": 1,
        "a1.h2": 1,
        "a0.h1": 2,
    }
    assert list(planted.circuit(1 / 6, 9, prune=0.5).index) == ["a2.h1", "a0.h3"]
    assert list(planted.circuit(1, 0).index) == ["a2.h1", "a2.h0", "a0.h0"]


def test_words_that_start_alike_are_refused(model):
    prompts = [{"clean": "the cat", "answer": "New York", "distractor": "New Delhi"}]
    with pytest.raises(cu.InputError, match="start with the same token"):
        cu.decompose(model, prompts)


def test_on_gpt2_the_scores_follow_ablation(gpt2):
    texts = pd.read_csv(cu.datasets.starter("tuning/topics.csv")).groupby("label").head(2)
    prompts = cu.Classifier("{english}\nTopic:", texts.label.unique()).prompts(gpt2, texts)
    ablated = cu.ablate(gpt2, prompts, "heads", "last", cu.label_means(gpt2, prompts), metric="margin")
    assert cu.decompose(gpt2, prompts).directional.to_series().corr(ablated.to_series()) > 0.9
