"""The audit finds a planted circuit, and refuses what is not one."""

import random
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from executed import assert_complete, run_grid
from planted import plant

import circutils as cu


@pytest.fixture(scope="module")
def copier(tmp_path_factory, tokenizer):
    """A folder with a tiny model that repeats a prompt's first word through three heads, and pairs for that."""
    folder, module = (
        tmp_path_factory.mktemp("copier"),
        tiny.module("llama", len(tokenizer), num_attention_heads=8, num_key_value_heads=8, head_dim=8),
    )
    words = torch.tensor([tokenizer.encode(f" {word}")[0] for word in tiny.WORDS])
    optimiser = torch.optim.AdamW(module.parameters(), 1e-2, weight_decay=0.5)
    for _ in range(300):
        ids = words[torch.randint(len(words), (64, 4))]
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(ids).logits[:, -1], ids[:, 0]).backward()
        optimiser.step()
        for layer, block in enumerate(module.model.layers):
            block.self_attn.o_proj.weight.data[:, torch.arange(64) // 8 != layer] = 0
    module.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    rng, rows = random.Random(0), []
    for i in range(150):
        a, b, *rest = (f" {word}" for word in rng.sample(tiny.WORDS, 5))
        rows.append(
            {
                "clean": a + "".join(rest),
                "corrupt": b + "".join(rest),
                "answer": a,
                "distractor": b,
                "group": "$<b>"[i % 2 :],
            }
        )
    rows.append(rows[0] | {"corrupt": " cat"})
    pd.DataFrame(rows).to_csv(folder / "pairs.csv", sep=";")
    pd.DataFrame(rows).assign(answer=lambda t: t.answer.sample(frac=1, random_state=0).values).assign(
        distractor=lambda t: t.distractor.sample(frac=1, random_state=1).values
    ).query("answer != distractor").to_csv(folder / "shuffled.csv")
    return folder


@pytest.mark.parametrize(
    "case", ["real", "random circuit", "shuffled answers", "random weights", "random weights, KL"]
)
def test_the_audit_can_say_yes_and_no(copier, checkpoint, tmp_path, case):
    given = {
        "model": str(copier / "model"),
        "pairs": str(copier / "pairs.csv"),
        "size": 30,
        "budgets": [],
        "learn_steps": 60,
        "n_exact": 8,
    }
    if case == "real":
        given["other_model"] = given["model"]
    elif case == "random circuit":
        model = cu.load_model(given["model"])
        scores = cu.attribute_edges(model, given["pairs"], unequal="drop")
        noise = replace(
            scores, per_pair=scores.per_pair * 0 + np.random.default_rng(0).random(scores.per_pair.shape)
        )
        cu.select_circuit(noise, 30).save(tmp_path / "claimed.json")
        given["circuit"] = str(tmp_path / "claimed.json")
    else:
        given |= (
            {"pairs": str(copier / "shuffled.csv")}
            if case == "shuffled answers"
            else {"model": str(checkpoint)}
        )
    if "KL" in case:  # a gap in KL is positive for any model
        pd.read_csv(given["pairs"], sep=";").drop(columns="distractor").to_csv(tmp_path / "answers.csv")
        given |= {"pairs": str(tmp_path / "answers.csv"), "metric": "kl", "split_by_group": True}
    (run,) = run_grid(tmp_path, {"notebook": "audit", "parameters": given}).glob("audit/*")
    verdicts, answers = assert_complete(run), list(pd.read_csv(run / "verdict.csv").answer)
    assert answers[-1].startswith("passes" if case == "real" else "fails")
    assert (answers[0] == "yes") == (case in ("real", "random circuit"))
    if case == "real":
        assert verdicts.iloc[-1] == "supported" and pd.read_csv(run / "losses.csv").lost.sum() == 1


def test_a_claimed_circuit_may_be_a_workbook(checkpoint, tmp_path):
    pd.DataFrame(tiny.pairs(20)).to_csv(tmp_path / "pairs.csv")
    pd.DataFrame({"head": ["a0.h1", "a2.h3"]}).to_excel(tmp_path / "heads.xlsx", index=False)
    files = {"model": checkpoint, "pairs": tmp_path / "pairs.csv", "circuit": tmp_path / "heads.xlsx"}
    given = {name: str(path) for name, path in files.items()} | {
        "n_exact": 2,
        "n_controls": 2,
        "budgets": [20],
        "size": 20,
    }
    (run,) = run_grid(tmp_path, {"notebook": "audit", "parameters": given}).glob("audit/*")
    nodes = cu.read_circuit(cu.load_model(checkpoint), run / "circuit.json").nodes
    assert [name for name in nodes if name[0] == "a"] == ["a0.h1", "a2.h3"]


@pytest.mark.parametrize("kind", ["heads", "neurons"])
def test_it_finds_heads_or_neurons_and_saves_its_card(checkpoint, tmp_path, kind):
    model, pairs, truth = plant("plain", 0, n_pairs=110)
    model.module.save_pretrained(tmp_path / "planted")
    model.tokenizer.save_pretrained(tmp_path / "planted")
    pairs.to_csv(tmp_path / "pairs.csv")
    files = {"model": tmp_path / "planted", "pairs": tmp_path / "pairs.csv", "other_model": checkpoint}
    given = {name: str(path) for name, path in files.items()} | {"kind": kind, "n_exact": 2, "n_controls": 2}
    (run,) = run_grid(tmp_path, {"notebook": "audit", "parameters": given}).glob("audit/*")
    assert_complete(run)
    assert getattr(truth, kind) <= set(pd.read_csv(run / "members.csv").part)
    assert list(pd.read_csv(run / "verdict.csv").answer[-2:]) == ["unclear", "passes with reservations"]
    assert "another shape" in (run / "verdict.html").read_text(encoding="utf-8")
