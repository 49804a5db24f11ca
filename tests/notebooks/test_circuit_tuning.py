"""The tuning study and the labelling notebook, on a tiny model."""

import pandas as pd
import pytest
import tiny
from executed import assert_complete, run_grid

import circutils as cu
from circutils.io.tables import read_csv

SMALL = {
    "n_competence": 6,
    "n_discovery": 6,
    "n_controls": 2,
    "epochs": 1,
    "n_retention": 16,
    "n_perturbed": 4,
    "share": 0.1,
    "depth": 1,
}


def with_label_words(checkpoint, folder):
    """This tokenizer spells the labels out after a space token, so give each a token of its own."""
    model = cu.load_model(checkpoint)
    model.tokenizer.add_tokens([" negative", " neutral", " positive", " entail", " contradiction"])
    tiny.module("llama", len(model.tokenizer)).save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    return str(folder)


def test_the_study_compares_nine_methods_and_a_guessing_model_fails_its_gate(checkpoint, tmp_path):
    given = SMALL | {
        "model": with_label_words(checkpoint, tmp_path / "model"),
        "sizes": [3, 6],
        "max_tokens": 48,
    }
    figures = run_grid(tmp_path, {"notebook": "circuit_tuning", "parameters": given})
    (run,), (summary,) = figures.glob("circuit_tuning/*"), figures.glob("circuit_tuning_summary/*")
    verdicts = assert_complete(run)
    assert verdicts.iloc[0] != "supported" and set(verdicts[1:]) == set(assert_complete(summary)) == {
        "not testable"
    }
    measured = pd.read_csv(run / "transfer_and_retention.csv").pivot(
        index="method", columns="measure", values="value"
    )
    assert len(measured) == 9 and measured["English loss"].nunique() == 9
    assert pd.read_csv(run / "texts.csv").shortened.sum() > 0
    trained = pd.read_csv(run / "settings.csv", index_col=0).parameters
    assert trained["circuit"] == trained["heads only"] + trained["norms only"] < trained["full"]


def test_the_study_runs_on_xnli_in_bfloat16(checkpoint, tmp_path, public_data):
    given = SMALL | {
        "model": with_label_words(checkpoint, tmp_path / "model"),
        "task": "nli",
        "target": "Thai",
        "dtype": "bfloat16",
    }
    given |= {
        "methods": ["circuit"],
        "sizes": [3],
        "n_seeds": 1,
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
        "sizes": [3],
    }
    entry = {"notebook": "circuit_tuning", "parameters": SMALL | given}
    with pytest.raises(AssertionError, match="the power failed"):
        run_grid(tmp_path, entry)
    assert finished[0] == "full" and len(finished) > 1
    finished.clear()
    assert_complete(next(run_grid(tmp_path, entry).glob("circuit_tuning/*")))
    assert finished and all(what == "lora" for what in finished)
