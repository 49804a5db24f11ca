"""The benchmarks at a small size. Nothing here is timed."""

import pandas as pd
import pytest
import simulation
import tiny
import tiny_translators
import torch
from executed import assert_complete, run_grid

import circutils as cu


def test_patching_benchmark_agrees_with_its_peers(checkpoint, tmp_path):
    pd.DataFrame(tiny.pairs(40)).to_csv(tmp_path / "pairs.csv")
    given = {
        "model": str(checkpoint),
        "deep_model": str(checkpoint),
        "pairs": str(tmp_path / "pairs.csv"),
        "repeats": 1,
        "peer_heads": 3,
        "new_tokens": 3,
    }
    (run,) = run_grid(tmp_path, {"notebook": "patching", "parameters": given}).glob("patching/*")
    assert_complete(run)
    errors = pd.read_csv(run / "speed.csv").error.dropna()
    assert len(errors) == 7 and errors.max() < 1e-4


def test_edge_benchmarks(checkpoint, tmp_path):
    pd.DataFrame(tiny.pairs(8)).to_csv(tmp_path / "pairs.csv")
    given = {"model": str(checkpoint), "n_pairs": 8}
    figures = run_grid(
        tmp_path,
        {
            "notebook": "edges",
            "parameters": given
            | {"deep_model": str(checkpoint), "pairs": str(tmp_path / "pairs.csv"), "peer": ""},
        },
        {"notebook": "circuit_quality", "parameters": given | {"task": "ioi", "size": 20, "steps": 4}},
    )
    (speed,), (quality,) = figures.glob("edges/*"), figures.glob("circuit_quality/*")
    assert set(assert_complete(speed).filter(like="auto-circuit")) == {"not testable"}
    assert_complete(quality)
    assert pd.read_csv(quality / "curve.csv").groupby("ranking").value.last().tolist() == pytest.approx(
        [1, 1]
    )


def test_similarity_benchmark_agrees_with_scipy(tmp_path):
    given = {"circuits": 4, "edges": 1000}
    (run,) = run_grid(tmp_path, {"notebook": "similarity_speed", "parameters": given}).glob(
        "similarity_speed/*"
    )
    assert assert_complete(run).iloc[-1] == "supported"


def test_tuning_benchmark_agrees_with_gradient_masks_in_a_real_kernel(checkpoint, tmp_path):
    pd.DataFrame(tiny.labelled(16)).to_csv(tmp_path / "texts.csv")
    given = {"model": str(checkpoint), "texts": str(tmp_path / "texts.csv"), "n_texts": 16}
    figures = run_grid(tmp_path, {"notebook": "tuning_speed", "parameters": given}, kernel=True)
    (run,) = figures.glob("tuning_speed/*")
    assert assert_complete(run).iloc[-1] == "supported"


def test_the_survey_agrees_with_its_plain_scripts(checkpoint, tmp_path):
    given = {
        "model": str(checkpoint),
        "n_many": 6,
        "n_pairs": 3,
        "long_tokens": 30,
        "n_heads": 2,
        "repeats": 1,
    }
    (run,) = run_grid(tmp_path, {"notebook": "survey", "parameters": given}).glob("survey/*")
    assert assert_complete(run).iloc[-1] == "supported"
    speed = pd.read_csv(run / "speed.csv")
    assert (speed.rate > 0).all() and speed.dropna().job.nunique() == 22 and speed.error.max() < 1e-4


def test_the_translation_survey_agrees_with_its_plain_scripts(tmp_path):
    translator = tiny_translators.checkpoint("t5", tmp_path / "tiny-t5")
    given = {"model": str(translator), "n_many": 5, "n_items": 3, "long_tokens": 30}
    (run,) = run_grid(tmp_path, {"notebook": "translation_survey", "parameters": given}).glob(
        "translation_survey/*"
    )
    assert assert_complete(run).iloc[-1] == "supported"
    assert pd.read_csv(run / "speed.csv").dropna().job.nunique() == 4


def test_the_benchmarks_of_sites_and_precision_agree_with_transformer_lens(tokenizer, tmp_path):
    tiny.module("gpt2", len(tokenizer)).save_pretrained(tmp_path / "gpt2")
    tokenizer.save_pretrained(tmp_path / "gpt2")
    pd.DataFrame(tiny.pairs(40)).to_csv(tmp_path / "pairs.csv")
    given = {
        "model": str(tmp_path / "gpt2"),
        "pairs": str(tmp_path / "pairs.csv"),
        "n_pairs": 4,
        "repeats": 1,
    }
    figures = run_grid(
        tmp_path,
        {"notebook": "sites", "parameters": given},
        {"notebook": "precision", "parameters": given | {"more_models": [], "task": "ioi"}},
    )
    (sites,), (precision,) = figures.glob("sites/*"), figures.glob("precision/*")
    assert_complete(sites)
    assert_complete(precision)
    assert pd.read_csv(sites / "speed.csv").error.count() == 3
    assert pd.read_csv(precision / "errors.csv").query("tool == 'circutils'")["head error"].max() < 0.03


def test_the_memory_benchmark_counts_what_is_alive(checkpoint, tmp_path):
    with simulation.on_a_card_of(1) as meter:
        for _ in range(3):
            torch.empty(1000, device="meta").view(10, 100) + 1
    assert (meter.peak, meter.held) == (8000, 0)
    given = {
        "model": str(checkpoint),
        "layers": 2,
        "width": 2048,
        "tokens": [8, 8],
        "cards": [40, 1],
        "batch_tokens": 16,
    }
    (run,) = run_grid(tmp_path, {"notebook": "memory", "parameters": given}).glob("memory/*")
    assert list(assert_complete(run)) == ["supported", "not supported"]


def test_the_error_rates_on_one_planted_model(tmp_path):
    given = {"n_seeds": 1, "n_cases": 1, "kinds": ["neurons"], "steps": 10, "seed": 0}
    (run,) = run_grid(tmp_path, {"notebook": "error_rates", "parameters": given}).glob("error_rates/*")
    assert assert_complete(run).iloc[0] == "supported"
    assert list(pd.read_csv(run / "error_rates.csv").value) == [1, 0, 0, 0]
    assert pd.read_csv(run / "searches.csv", index_col="method").recall["learned"] == 1


def test_the_benchmarks_on_pairs_like_mibs(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "circutils.datasets.mib_ioi", lambda split, n, seed: pd.DataFrame(tiny.pairs(n, seed))
    )
    given = {"model": str(checkpoint), "n_train": 8, "n_test": 6, "steps": 4}
    figures = run_grid(
        tmp_path,
        {"notebook": "mib", "parameters": given | {"n_seeds": 2}},
        {"notebook": "pruning_baseline", "parameters": given | {"size": 30, "times": [1]}},
    )
    (mib,), (baseline,) = figures.glob("mib/*"), figures.glob("pruning_baseline/*")
    assert len(assert_complete(mib)) == 6 and len(assert_complete(baseline)) == 2
    model = cu.load_model(checkpoint, bos=True)
    expected = cu.mib_areas(model, tiny.pairs(6), cu.attribute_edges(model, tiny.pairs(8)))
    areas = pd.read_csv(mib / "areas.csv", index_col="ranking").loc["EAP-IG", list(expected)]
    assert areas.to_dict() == pytest.approx(expected, abs=0.02)
