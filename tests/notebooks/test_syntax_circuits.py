"""The syntax study at a small size."""

import os

import pandas as pd
import pytest
import tiny
from executed import assert_complete, in_process, run_grid
from papermill.cli import papermill

import circutils as cu
from circutils.io.files import BUNDLED

SMALL = {
    "n_pairs": 8,
    "budgets": [2, 12],
    "n_controls": 5,
    "alphas": [0, 4],
    "new_tokens": 3,
    "n_tried": 1,
    "n_written": 2,
    "context_tokens": 24,
}


def test_syntax_circuits_and_its_summary(checkpoint, tmp_path):
    common = SMALL | {"model": str(checkpoint)}
    programs = "public" if os.environ.get("CIRCUTILS_DATA") else "starter"
    figures = run_grid(
        tmp_path,
        {"notebook": "syntax_circuits", "parameters": common | {"language": "C#"}},
        {
            "notebook": "syntax_circuits",
            "parameters": common | {"language": "PHP", "probe": "keyword", "programs": programs},
        },
    )
    for run in figures.glob("syntax_circuits/*"):
        verdicts = assert_complete(run)  # a random model has no preference, and the notebook must say so
        assert verdicts.iloc[0] == "not supported" and set(verdicts.filter(like="beats depth")) == {
            "not testable"
        }
    (summary,) = figures.glob("syntax_circuits_summary/*")
    assert_complete(summary)
    tests = pd.read_csv(summary / "significance.csv")
    assert len(tests) == 4 and not tests.specific.any()
    assert (figures / "index.html").read_text(encoding="utf-8").count("<figure>") == len(
        list(figures.rglob("*.png"))
    )


def test_plain_papermill_with_text_parameters_and_own_tasks(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "mine.csv").write_text("Task;Note\n" + "".join(f"print {i} $;x\n" for i in range(6)))
    given = SMALL | {"model": checkpoint, "budgets": "[3, 5]", "language": "rust", "tasks": "mine.csv"}
    options = [text for name, value in given.items() for text in ("-p", name, str(value))]
    notebook = BUNDLED / "notebooks" / "studies" / "syntax_circuits.ipynb"
    monkeypatch.chdir(tmp_path)
    with in_process():
        papermill.main([str(notebook), "out.ipynb", *options], standalone_mode=False)
    (run,) = tmp_path.glob("results/syntax_circuits/*")
    assert_complete(run)
    assert list(pd.read_csv(run / "circuits.csv").budget) == [3, 5]


def obedient(folder, n_copies):
    """A tiny model whose last layer reads the language's name and writes its keyword, in one head or shared among several."""
    tokenizer = tiny.tokenizer(folder)
    tokenizer.add_tokens(["rust", "Rust", "python", "Python"])
    options = {
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e12},
    }
    module = tiny.module("llama", len(tokenizer), **options).requires_grad_(False)
    for name, weight in module.named_parameters():
        weight.fill_("norm" in name)
    attention, embedding = module.model.layers[-1].self_attn, module.model.embed_tokens.weight
    embedding[:, 0] = 1
    for dimension, (name, keyword) in enumerate([("rust", "fn"), ("python", "def")], 1):
        embedding[tokenizer.convert_tokens_to_ids([name, name.title()]), dimension] = 1
        module.lm_head.weight[
            cu.token_ids(cu.load_model(module, tokenizer=tokenizer), [keyword]), dimension + 2
        ] = 2
        for first in range(0, 8 * n_copies, 8):  # the fourth dimension of a head turns least with position
            attention.q_proj.weight[first + 3, 0] = attention.k_proj.weight[first + 3, dimension] = 2
            attention.v_proj.weight[first + dimension, dimension] = 1
            attention.o_proj.weight[dimension + 2, first + dimension] = 1 / n_copies
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("n_copies", "verdict"), [(1, "supported"), (4, "not supported")])
def test_one_head_carries_the_choice_only_where_it_was_planted_so(tmp_path, n_copies, verdict):
    (tmp_path / "model").mkdir()
    given = SMALL | {"model": obedient(tmp_path / "model", n_copies)}
    (run,) = run_grid(tmp_path, {"notebook": "syntax_circuits", "parameters": given}).glob(
        "syntax_circuits/*"
    )
    verdicts = assert_complete(run)
    assert verdicts.iloc[0] == "supported" and list(verdicts.filter(like="of the choice")) == [verdict] * 2
    assert list(verdicts.filter(like="It reads")) == [verdict]
    # It writes one keyword for ever, which passes the paper's test and is no code.
    assert list(verdicts.filter(like="switches the first token")) == ["supported"]
    assert not pd.read_csv(run / "generations.csv").parses.any()
