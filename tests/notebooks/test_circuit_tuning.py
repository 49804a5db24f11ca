"""The tuning study and the labelling notebook, on a tiny model."""

import json
import zlib
from itertools import product

import numpy as np
import pandas as pd
import pytest
import tiny
from executed import assert_complete, run_grid

import circutils as cu
from circutils.io.tables import read_csv
from circutils.methods.tuning.updates import updates_in

SMALL = {
    "n_competence": 6,
    "n_discovery": 6,
    "n_controls": 2,
    "epochs": 1,
    "n_retention": 16,
    "n_perturbed": 4,
    "share": 0.1,
    "depth": 1,
    "n_everywhere": 1,
    "n_valid": 6,
    "n_test": 8,
    "n_prose": 2,
    "n_seeds": 1,
    "sizes": [3],
}
METHODS = ["circuit", "random heads", "LoRA", "full"]
METHODS += ["paper's rules", "least relevant", "near zero", "heads only", "norms only"]


def with_label_words(checkpoint, folder):
    """This tokenizer spells the labels out after a space token, so give each a token of its own."""
    model = cu.load_model(checkpoint)
    model.tokenizer.add_tokens([" negative", " neutral", " positive", " entail", " contradiction"])
    tiny.module("llama", len(model.tokenizer)).save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    return str(folder)


def test_the_study_compares_nine_methods_and_a_guessing_model_fails_its_gate(checkpoint, tmp_path):
    given = SMALL | {"model": with_label_words(checkpoint, tmp_path / "model"), "methods": METHODS}
    given |= {"rates": [0.001, 0.01], "full_rates": [0.001], "max_tokens": 48}
    figures = run_grid(tmp_path, {"notebook": "circuit_tuning", "parameters": given})
    (run,), (summary,) = figures.glob("circuit_tuning/*"), figures.glob("circuit_tuning_summary/*")
    verdicts = assert_complete(run)
    assert verdicts.iloc[0] != "supported"
    assert set(verdicts[1:]) == set(assert_complete(summary)) == {"not testable"}
    measured = pd.read_csv(run / "transfer_and_retention.csv")
    measured = measured.pivot(index=["method", "rate"], columns="measure", values="value")
    assert measured.loss["none", 0] == 0 and measured.loss.nunique() >= 12
    assert pd.read_csv(run / "texts.csv").shortened.sum() > 0
    trained = measured.parameters.groupby("method").first()
    assert trained["circuit"] == trained["heads only"] + trained["norms only"] < trained["full"]


def script(monkeypatch, accuracies):
    """`accuracies(method, rate)` gives the share that a fine-tune gets right, in Indonesian and in English.

    The untuned model knows the English labels. In Indonesian it knows them too, but leans so far to "neutral" that it never says another.
    """
    tune, settings = cu.tune, {}
    indonesian = set(cu.read_table(cu.datasets.starter("tuning/sentiment.csv"), ["indonesian"]).indonesian)

    def noted(model, prompts, what, **options):
        update = tune(model, prompts, what, **options)
        settings[update.key] = "full" if what == "full" else "circuit", options["learning_rate"]
        return update

    def predict(self, model, rows):
        labels, foreign = list(self.labels), rows.text.isin(indonesian)
        tuned = [settings[key] for key in updates_in(model)]
        accuracy = np.where(foreign, *(accuracies(*tuned[0]) if tuned else (1, 1)))
        luck = rows.text.map(lambda text: zlib.crc32(text.encode()) % 100 / 100)
        wrong = rows.label.map(dict(zip(labels, np.roll(labels, 1), strict=True)))
        believed = rows.label.where(luck < accuracy, wrong)
        chances = pd.DataFrame({label: 1.0 + (believed == label) for label in labels})
        if not tuned and "neutral" in labels:
            chances.loc[foreign, "neutral"] *= 10
        shares = chances.div(chances.sum(axis=1), axis=0).rename(columns="p({})".format)
        return shares.assign(predicted=chances.idxmax(axis=1), unforced=True)

    monkeypatch.setattr(cu, "tune", noted, raising=False)
    monkeypatch.setattr(cu.Classifier, "predict", predict)


@pytest.mark.parametrize(("circuit_keeps", "verdict"), [(1, "supported"), (0.1, "not supported")])
def test_forgetting_less_at_one_rate_is_not_forgetting_less_at_matched_transfer(
    checkpoint, tmp_path, monkeypatch, circuit_keeps, verdict
):
    table = {
        ("circuit", 0.00005): (0.3, 1),
        ("circuit", 0.01): (0.8, circuit_keeps),
        ("full", 0.00005): (0.8, 0.5),
    }
    script(monkeypatch, lambda *setting: table[setting])
    given = SMALL | {
        "model": with_label_words(checkpoint, tmp_path / "model"),
        "methods": ["circuit", "full"],
    }
    given |= {"n_competence": 0, "epochs": 5, "rates": [0.00005, 0.01], "full_rates": [0.00005]}
    given |= {"n_valid": 30, "n_test": 48, "n_retention": 48, "n_everywhere": 0}
    figures = run_grid(tmp_path, {"notebook": "circuit_tuning", "parameters": given})
    for run in (*figures.glob("circuit_tuning/*"), *figures.glob("circuit_tuning_summary/*")):
        verdicts = assert_complete(run)
        assert verdicts["In the paper's setting, it keeps the source better than full tuning"] == "supported"
        assert verdicts["At matched transfer, it keeps the source better than full tuning"] == verdict
        assert verdicts["Circuit tuning transfers (accuracy − no tuning's > 0)"] == "supported"
        assert (
            verdicts["It beats calibration"] == "not supported"
        )  # which undoes the leaning, and gets all right


def test_the_summary_pools_only_runs_that_are_alike(tmp_path):
    rng = np.random.default_rng(0)
    usual = {"model": "tiny", "task": "sentiment", "source": "English", "epochs": 5, "data": "public"}
    cases = {  # each with its own parameters, rate, number of examples and methods
        "Acehnese": ({}, 0.001, 25, ["circuit"]),
        "Buginese": ({"seed": 1}, 0.001, 25, ["circuit", "norms only"]),
        "Javanese": ({"data": "starter"}, 0.001, 25, ["circuit"]),
        "Minangkabau": ({}, 0.01, 25, ["circuit"]),
        "Indonesian": ({}, 0.001, 50, ["circuit"]),
    }
    for target, (own, rate, examples, methods) in cases.items():
        settings = [("none", 0), *((method, rate) for method in methods)]
        rows = [
            (*setting, examples, 0, measure, item, rng.integers(2))
            for setting, measure, item in product(settings, ["validation", "transfer", "source"], range(6))
        ]
        (run := tmp_path / "made" / target).mkdir(parents=True)
        columns = ["method", "rate", "examples", "seed", "measure", "item", "value"]
        pd.DataFrame(rows, columns=columns).to_csv(run / "results.csv", index=False)
        (run / "claims.csv").write_text("claim,verdict\ngate,supported\n")
        record = {"format": 1, "parameters": usual | {"target": target, "seed": 0} | own}
        (run / "run.json").write_text(json.dumps(record))
    entry = {"notebook": "circuit_tuning_summary", "parameters": {"runs": [str(tmp_path / "made")]}}
    (summary,) = run_grid(tmp_path, entry).glob("circuit_tuning_summary/*")
    ahead = pd.read_csv(summary / "differences.csv").query("target != 'pooled'")
    pools = sorted(map(sorted, ahead.groupby("pool").target.unique()))
    assert pools == [["Acehnese", "Buginese"], ["Indonesian"], ["Javanese"], ["Minangkabau"]]
    for table in summary.glob("transfer_and_retention_*.csv"):
        assert set(pd.read_csv(table).method) == {"none", "circuit"}


def test_the_study_runs_on_xnli_in_bfloat16(checkpoint, tmp_path, public_data):
    given = SMALL | {
        "model": with_label_words(checkpoint, tmp_path / "model"),
        "task": "nli",
        "target": "Thai",
        "dtype": "bfloat16",
    }
    given |= {
        "methods": ["circuit"],
        "rates": [0.001],
        "max_tokens": 64,
        "n_everywhere": 0,
    }
    (run,) = run_grid(tmp_path, {"notebook": "circuit_tuning", "parameters": given}).glob("circuit_tuning/*")
    assert_complete(run)
    assert list(pd.read_csv(run / "texts.csv").rows) == [402, 102, 102, 402] * 2


def test_a_spreadsheet_with_coded_labels_labels_a_new_file(checkpoint, tmp_path):
    rows = pd.DataFrame(tiny.labelled(36)).replace({"label": {"cat": "007", "dog": "NA", "bird": "1"}})
    rows.rename(columns=str.upper).to_csv(tmp_path / "labelled.csv", sep=";", index=False)
    pd.DataFrame({"id": ["01", "02"], "text": ["=1+1 cat", "dog dog"], "predicted": "x"}).to_csv(
        tmp_path / "new.csv", index=False
    )
    given = {
        "model": str(checkpoint),
        "labelled": str(tmp_path / "labelled.csv"),
        "unlabelled": str(tmp_path / "new.csv"),
    }
    given |= {"words": ["007=cat", "na=dog", "1=bird"], "folds": 3, "epochs": 1}
    (run,) = run_grid(tmp_path, {"notebook": "label_text", "parameters": given}).glob("label_text/*")
    assert assert_complete(run)["Circuit tuning beats character n-grams"] == "not supported"
    assert read_csv(run / "recommendation.csv").recommendation[0] == "Use character n-grams."
    labels = pd.read_csv(run / "labels.csv", dtype=str, keep_default_na=False)
    assert list(labels.id) == ["01", "02"] and labels.text[0] == "'=1+1 cat"
    assert list(labels["predicted by n-grams"]) == ["007", "NA"] and set(labels.predicted) <= {
        "007",
        "NA",
        "1",
    }
    assert cu.load_update(run / "update.safetensors").notes["classifier"]["labels"]["007"] == "cat"


def test_an_interrupted_study_does_not_repeat_a_finished_fine_tune(checkpoint, tmp_path, monkeypatch):
    tune, finished, interruptions = cu.tune, [], [RuntimeError("the power failed")]

    def counted(model, prompts, what, **options):
        if what == "lora" and interruptions:
            raise interruptions.pop()
        finished.append(what)
        return tune(model, prompts, what, **options)

    monkeypatch.setattr(cu, "tune", counted, raising=False)
    given = {
        "model": with_label_words(checkpoint, tmp_path / "model"),
        "methods": ["circuit", "LoRA"],
        "rates": [0.001],
    }
    entry = {"notebook": "circuit_tuning", "parameters": SMALL | given}
    with pytest.raises(AssertionError, match="the power failed"):
        run_grid(tmp_path, entry)
    assert finished[0] == "full" and len(finished) > 1
    finished.clear()
    assert_complete(next(run_grid(tmp_path, entry).glob("circuit_tuning/*")))
    assert finished and all(what == "lora" for what in finished)
