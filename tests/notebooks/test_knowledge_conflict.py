"""The knowledge-conflict study at a small size, and the rules that its notebook fixes."""

import json
import os
import random
import runpy
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import tiny
import torch
from executed import assert_complete, run_grid

from circutils import similarity
from circutils.io.files import BUNDLED


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    cells = nbformat.read(BUNDLED / "notebooks/studies/knowledge_conflict.ipynb", 4).cells
    (cell,) = (cell for cell in cells if "rules" in cell.metadata.get("tags", ()))
    (path := tmp_path_factory.mktemp("rules") / "rules.py").write_text(cell.source, encoding="utf-8")
    return runpy.run_path(str(path), {"similarity": similarity})


@pytest.mark.parametrize(
    ("given", "verdict"),
    [
        ((-0.14, 0.1, 0.1), "no behavioural change"),
        ((0.15, 0.29, 0.9), "rewiring"),
        ((-0.4, 0.3, 0.9), "inconclusive"),
        ((-0.4, 0.6, 0.9), "inconclusive"),
        ((-0.4, 0.61, 0.61), "strict gating"),
        ((-0.4, 0.61, 0.29), "gating, rewired edges"),
        ((-0.4, 0.61, 0.6), "gating, ambiguous edges"),
    ],
)
def test_each_row_of_the_decision_table_is_reached(rules, given, verdict):
    assert rules["decide"](*given) == verdict


def test_published_heads_give_the_published_overlaps_verdicts_and_roles(rules, public_data):
    if not (path := Path(os.environ["CIRCUTILS_DATA"], "published/knowledge_conflict.json")).is_file():
        pytest.skip("needs the head lists of Pandere et al. 2026")
    published = json.loads(path.read_bytes())
    for pair in (published[name] for name in ("llama", "qwen", "gemma")):
        base, tuned = (
            [pair["top10_substitution"][f"{name}_{kind}"] for kind in ("context", "memory")]
            for name in ("base", "instruct")
        )
        nodes, crr = rules["overlap"](base, tuned), pair["crr"]["substitution"]
        assert nodes == pytest.approx(pair["node_jaccard"], abs=0.005)
        assert (
            rules["decide"](crr["instruct"] - crr["base"], nodes, pair["edge_jaccard_at_50"])
            == pair["verdict"]
        )
    for head in published["role_index_examples"]:
        index = rules["role_index"](head["ctx_pull"], head["mem_pull"])
        assert (index, rules["role"](index)) == (pytest.approx(head["index"], abs=1e-5), head["role"])


def test_a_model_overlaps_with_itself_and_not_with_its_heads_renumbered(tokenizer, tmp_path):
    module = tiny.module("llama", len(tokenizer), num_attention_heads=16, num_key_value_heads=16, head_dim=4)
    for name in ("base", "renumbered"):
        module.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        for attention in (block.self_attn for block in module.model.layers):
            for projection, axis in [
                (attention.q_proj, 0),
                (attention.k_proj, 0),
                (attention.v_proj, 0),
                (attention.o_proj, 1),
            ]:
                projection.weight.data = torch.roll(projection.weight.data, 5 * 4, axis)
    rng, rows = random.Random(0), []
    for i in range(24):
        true, false, *words = rng.sample(tiny.WORDS, 5)
        prompt = " ".join(words)
        rows.append(
            {
                "Prompt": prompt,
                "Answer": true,
                "Distractor": false,
                "Domain": "$<b>"[i % 2 :],
                "Coherent": f"the {false} and {false} {prompt}",
            }
        )
    table = pd.DataFrame([*rows, rows[0] | {"Answer": "New York"}])
    table.to_csv(tmp_path / "base.csv", sep=";", index=False)
    table.drop(columns=["Domain", "Coherent"]).to_csv(tmp_path / "renumbered.csv", index=False)
    small = {"model": str(tmp_path / "base"), "top": 4, "new_tokens": 2, "n_controls": 2, "n_coherent": 8}
    figures = run_grid(
        tmp_path,
        *(
            {
                "notebook": "knowledge_conflict",
                "parameters": small | {"facts": str(tmp_path / f"{name}.csv")},
                "vary": {"tuned_model": [str(tmp_path / name)]},
            }
            for name in ("base", "renumbered")
        ),
    )
    itself, renumbered = sorted(figures.glob("knowledge_conflict/*"))
    for run in (itself, renumbered):
        assert set(assert_complete(run)) == {"not testable"}  # a random model answers nothing
        assert pd.read_csv(run / "rows.csv", index_col=0).sum(axis=1).to_dict() == {
            "kept": 24,
            "no true answer is one token": 1,
        }
    same, other = (
        pd.read_csv(run / "decisions.csv", index_col=0).drop("chat template") for run in (itself, renumbered)
    )
    assert (
        len(same) > 4
        and (same[["nodes", "edges"]] == 1).all(axis=None)
        and set(same.circuits) == {"strict gating"}
    )
    assert set(other.circuits) == {"rewiring"} and (other["change in CRR"] == 0).all()
    (summary,) = figures.glob("knowledge_conflict_summary/*")
    assert set(assert_complete(summary)) == {"not testable"}


ANSWERS, SUBJECTS = tiny.WORDS[:4], tiny.WORDS[4:16]


def plant(folder, tokenizer, gain, shift=0):
    """Each subject recalls its answer. In the last layer, two heads copy any answer in the context and two oppose it."""
    shape = {
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 4,
        "tie_word_embeddings": False,
    }
    module = tiny.module("llama", len(tokenizer), **shape).requires_grad_(False)
    for name, weight in module.named_parameters():
        weight.fill_(1) if "norm" in name else weight.mul_(0.001)
    attention, embedding = module.model.layers[-1].self_attn, module.model.embed_tokens.weight
    embedding[:, 0] = 1
    for at, answer in enumerate(ANSWERS):
        (token,), subjects = tokenizer.encode(f" {answer}", add_special_tokens=False), SUBJECTS[at::4]
        embedding[token, 1 + at], module.lm_head.weight[token, 5 + at] = 1, 2
        embedding[tokenizer.encode(" " + " ".join(subjects), add_special_tokens=False), 5 + at] = 1
        for head, strength in enumerate([2 * gain, 1.5 * gain, -0.2, -0.1], shift):
            attention.v_proj.weight[4 * head + at, 1 + at] = 1
            attention.o_proj.weight[5 + at, 4 * head + at] = strength
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("shift", "verdict"), [(0, "supported"), (8, "not supported")])
def test_gating_is_found_only_where_the_same_heads_were_turned_down(tokenizer, tmp_path, shift, verdict):
    facts = [(f"the {word}", ANSWERS[at % 4], ANSWERS[(at + 1) % 4]) for at, word in enumerate(SUBJECTS)]
    pd.DataFrame(facts, columns=["prompt", "answer", "distractor"]).to_csv(
        tmp_path / "facts.csv", index=False
    )
    given = {
        "model": plant(tmp_path / "base", tokenizer, 1),
        "tuned_model": plant(tmp_path / "tuned", tokenizer, 0.2, shift),
        "facts": str(tmp_path / "facts.csv"),
        "top": 2,
        "new_tokens": 1,
        "n_controls": 2,
    }
    (run,) = run_grid(tmp_path, {"notebook": "knowledge_conflict", "parameters": given}).glob(
        "knowledge_conflict/*"
    )
    verdicts = assert_complete(run)
    assert verdicts.iloc[0] == "supported" and list(verdicts.filter(like="as gating does")) == [verdict]
    controls = pd.read_csv(run / "controls.csv", index_col="checkpoint")
    assert controls.change["gated"] == controls.change["tuned"] == -1 and controls.value["gated"] == 1
