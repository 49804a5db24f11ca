"""The paper grid holds the papers' settings. With `-m paper`, its studies run on tiny models of its architectures."""

import copy
import json
import re
from collections import Counter

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import tiny
import tiny_translators
import yaml
from toy import execute_in_process
from typer.testing import CliRunner

from circutils import datasets
from circutils.io.files import BUNDLED
from circutils.models import checkpoints
from circutils.running import grids, provenance
from circutils.running.cli import app

RUNS = grids.expand(BUNDLED / "notebooks" / "grids" / "paper.yaml", [], {})
FAMILIES = {
    "deepseek-coder|CodeLlama|Llama-3": "llama",
    "Qwen2.5": "qwen2",
    "gemma-2": "gemma2",
    "gemma-3-4b": "gemma3",
    "phi-1_5": "phi",
}
TRANSLATORS = {"opus-mt": "marian", "nllb": "nllb"}
KINDS = {
    "syntax_circuits": ["probe"],
    "circuit_stability": ["task"],
    "circuit_tuning": ["task"],
    "pronoun_heads": ["language", "context"],
}
# Only sizes change: whatever chooses a code path stays as the grid has it.
SMALL = {
    "syntax_circuits": {
        "n_pairs": 8, "budgets": [2, 12], "n_controls": 3, "alphas": [0, 4], "new_tokens": 2, "n_tried": 1, "n_written": 2, "context_tokens": 24,
    },
    "circuit_stability": {"n_pairs": 12, "digits": 2, "top": 60, "reply_tokens": 3, "steps": 1},
    "knowledge_conflict": {"top": 4, "new_tokens": 1, "n_controls": 2, "n_coherent": 4},
    "circuit_tuning": {
        "n_discovery": 6, "n_controls": 1, "share": 0.1, "depth": 1, "sizes": [3], "n_seeds": 1, "epochs": 1,
        "n_valid": 6, "n_test": 8, "n_prose": 2, "n_everywhere": 1, "n_retention": 8, "n_perturbed": 4, "max_tokens": 40,
    },
    "pronoun_heads": {
        "n_tuning": 3, "n_selection": 3, "n_test": 8, "top": 2, "masses": [0.01, 0.99], "n_draws": 1, "n_seeds": 1,
        "n_translated": 1, "beams": 2,
    },
}  # fmt: skip
WORDS = "True False sentence plausible following negative neutral positive entail contradiction"
WORDS += " anger fear happy love sadness science travel politics sports health entertainment geography"
FACTS = "English French Spanish tennis golf"  # the answers of a few dozen of ParaConflict's facts


def architecture(model):
    (found,) = (name for pattern, name in (FAMILIES | TRANSLATORS).items() if re.search(pattern, model))
    return found


def cases():
    """Each kind of run on each architecture that the grid gives it, in its own dtype, float32 and bfloat16; and each
    study of decoders on the grid's other decoders in bfloat16."""
    found = {}
    for run in RUNS:
        kind = "-".join(str(run.parameters[key]) for key in KINDS.get(run.notebook.name, ()))
        for dtype in dict.fromkeys([run.parameters["dtype"], "float32", "bfloat16"]):
            found.setdefault((run.notebook.name, kind, architecture(run.parameters["model"]), dtype), run)
    for (study, kind, _, _), run in list(found.items()):
        for other in FAMILIES.values() if study != "pronoun_heads" else ():
            if not any((key[0], key[2]) == (study, other) for key in found):
                found[study, kind, other, "bfloat16"] = run
    return [pytest.param(run, *key[2:], id="-".join(filter(None, key))) for key, run in found.items()]


def settings(study):
    return [run.parameters for run in RUNS if run.notebook.name == study]


def test_the_grid_holds_the_papers_settings():
    code = [
        (p["model"], p["language"], p["probe"], budget)
        for p in settings("syntax_circuits")
        for budget in {12, 40} & set(p["budgets"])
        if budget == 12 or (p["probe"] == "aligned" and "instruct" not in p["model"].lower())
    ]
    assert len(set(code)) == 55 and len({model for model, *_ in code}) == 10
    stability = settings("circuit_stability")
    assert Counter(p["task"] for p in stability) == {"arithmetic": 1, "boolean": 2, "sports": 2}
    assert (stability[0]["digits"] ** 2, stability[0]["n_pairs"]) == (64, 1000)
    pairs = [
        (architecture(p["model"]), architecture(p["tuned_model"])) for p in settings("knowledge_conflict")
    ]
    assert pairs == [(name, name) for name in ("llama", "qwen2", "gemma3")]
    assert Counter(p["task"] for p in settings("circuit_tuning")) == {"sentiment": 12, "nli": 8}
    assert Counter(p["context"] for p in settings("pronoun_heads")) == {0: 3, 1: 3, 3: 3}


def test_a_dry_run_lists_runs_and_models_without_the_network(tmp_path, monkeypatch):
    download = checkpoints.hf_hub_download

    def offline(*arguments, local_files_only, **options):
        assert local_files_only
        return download(*arguments, local_files_only=True, cache_dir=tmp_path, **options)

    monkeypatch.setattr(checkpoints, "hf_hub_download", offline)
    result = CliRunner().invoke(app, ["run", "paper", "--dry-run", "--out", str(tmp_path / "out")])
    assert result.exit_code == 0 and all(f"to run  {run}\n" in result.output for run in RUNS)
    listed = re.findall(r"Model (\S+) .*: not downloaded yet", result.output)
    assert set(listed) == {model for run in RUNS for model in provenance.models_in(run.parameters).values()}
    assert not (tmp_path / "out").exists()


def save_model(name, tokenizer, folder, seed):
    if name in TRANSLATORS.values():
        return str(tiny_translators.checkpoint(name, folder))
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens([f" {word}" for word in f"{WORDS} {FACTS}".split()] + [" Let's think step by step."])
    tiny.module(name, len(tokenizer), seed, max_position_embeddings=2048).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def thinned(public_data):
    """The public sets that a study reads whole, cut to a few rows."""
    facts = datasets.paraconflict().loc[lambda rows: rows.distractor.isin(FACTS.split())]
    facts = facts[facts.answer.map(set(FACTS.split()).intersection).map(bool)].groupby("domain").head(8)

    def thin(load):
        return lambda language: load(language).groupby(["split", "label"]).head(4)

    def thin_items(load):
        items = load().loc[lambda rows: rows.source.str.len() < 50]
        return (
            items.sample(frac=1, random_state=0)
            .groupby([items.antecedent == "", items.distance > 0])
            .head(16)
            .copy
        )

    news = datasets.ntrex
    return {
        "paraconflict": facts.copy,
        **{name: thin(getattr(datasets, name)) for name in ("nusax", "xnli")},
        **{name: thin_items(getattr(datasets, name)) for name in ("contrapro", "lcpt")},
        "ntrex": lambda *arguments: news(*arguments).groupby("document").head(2),
    }


@pytest.fixture
def run_small(tokenizer, tmp_path, monkeypatch, thinned):
    """Runs a study and its summary in this process. Figures are built but not rendered, which is most of the cost."""
    monkeypatch.setattr("circutils.running.runner.execute", execute_in_process)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: plt.close(figure))
    for name, load in thinned.items():
        monkeypatch.setattr(datasets, name, load)

    def run_small(run, name, **changes):
        study = run.notebook.name
        given = {key: value for key, value in run.parameters.items() if key != "out"} | SMALL[study] | changes
        for seed, key in enumerate(provenance.models_in(given)):
            given[key] = save_model(name, tokenizer, tmp_path / key, seed)
        given |= {key: 6 for key in ("n_competence", "n_context_tuning") if given.get(key)}
        (tmp_path / "grid.yaml").write_text(
            yaml.safe_dump({"runs": [{"notebook": study, "parameters": given}]})
        )
        command = ["run", str(tmp_path / "grid.yaml"), "--out", str(tmp_path)]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 0 and "2 done" in result.output, result.output
        (folder,) = tmp_path.glob(f"figures/grid/{study}/*")
        assert json.loads((folder / "run.json").read_bytes())["figures"]
        return folder

    return run_small


@pytest.mark.paper
@pytest.mark.parametrize(("run", "name", "dtype"), cases())
def test_a_study_runs_from_end_to_end(run, name, dtype, run_small):
    claims = pd.read_csv(run_small(run, name, dtype=dtype) / "claims.csv")
    assert claims.value.notna().any() and "not testable" in set(claims.verdict)  # the model is random


@pytest.mark.paper
def test_all_64_arithmetic_subtasks_are_compared(run_small):
    (run,) = (run for run in RUNS if run.parameters.get("task") == "arithmetic")
    folder = run_small(run, "gemma2", digits=run.parameters["digits"])
    assert pd.read_csv(folder / "similarity.csv", index_col=0).notna().sum().tolist() == [64 + 2] * 66
