import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import circutils as cu

WORDS = {"a": "New York", "b": "New Delhi", "c": "Rome"}


def whole_word(model, prompt, word):
    start, ids = len(model.tokenizer.encode(prompt)), torch.tensor(model.tokenizer.encode(f"{prompt} {word}"))
    table = model.module(ids[None]).logits[0].log_softmax(-1).detach()
    return sum(table[i - 1, ids[i]].item() for i in range(start, len(ids)))


def test_labels_are_scored_by_whole_words(any_model):
    rows, classifier = tiny.labelled(6, labels=tuple(WORDS)), cu.Classifier("{text} near", WORDS)
    scores = np.array(
        [[whole_word(any_model, f"{row['text']} near", w) for w in WORDS.values()] for row in rows]
    )
    found, prompts = classifier.predict(any_model, rows), classifier.prompts(any_model, rows)
    np.testing.assert_allclose(found.filter(like="p("), torch.tensor(scores).softmax(1), atol=1e-4)
    assert list(found.predicted) == [list(WORDS)[i] for i in scores.argmax(1)]
    assert list(cu.measure(any_model, prompts, "correct")) == list(found.predicted == prompts.label)
    own = scores[np.arange(6), np.arange(6) % 3]
    np.testing.assert_allclose(
        cu.measure(any_model, prompts, "margin"), own - (scores.sum(1) - own) / 2, atol=1e-4
    )


def test_mixed_precision_is_close_and_ends_with_its_context(model):
    prompts = cu.Classifier("{text} near", WORDS).prompts(model, tiny.labelled(6, labels=tuple(WORDS)))
    with cu.mixed_precision(model, "bfloat16"):
        rough = cu.ablate(model, prompts, "heads", metric="margin").edited
    exact = cu.ablate(model, prompts, "heads", metric="margin").edited
    assert 1e-4 < (rough - exact).abs().max(axis=None) < 0.3


def test_long_texts_lose_their_ends_and_never_the_cue(model):
    classifier = cu.Classifier("{premise} and {hypothesis} near", ["cat", "dog"], max_tokens=12)
    rows = [("red " * 5000, "{big} blue"), ("red " * 30, "blue " * 30), ("red", "blue"), ("é中" * 40, "big")]
    table = pd.DataFrame(rows, columns=["premise", "hypothesis"]).assign(label="cat")
    prompts = classifier.prompts(model, table)
    assert list(prompts.shortened) == [True, True, False, True]
    assert all(text.endswith(" near") and len(model.tokenizer.encode(text)) <= 12 for text in prompts.clean)
    assert min(prompts.clean[1].count(word) for word in ("red", "blue")) >= 3
    assert "3 texts shortened" in repr(cu.tune(model, prompts, [], epochs=1))
    with pytest.raises(cu.InputError, match="no room"):
        cu.Classifier("{text} the cat sees the dog", ["cat", "dog"], 3).predict(model, ["red bird"])


def test_files_as_people_save_them(tmp_path):
    text = "\ufeffMy reviews;\r\nText; Label \r\n007;Good \r\n;\r\nNA;good\r\n=1+1;good\r\nété;None\r\n"
    (tmp_path / "a.csv").write_bytes(text.encode())
    table = cu.read_labelled(tmp_path / "a.csv")
    assert table.to_dict("list") == {"text": ["007", "NA", "=1+1", "été"], "label": ["good"] * 3 + ["None"]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: cu.read_labelled([{"text": "a", "label": " "}]), "label is empty in rows 0"),
        (lambda m: cu.Classifier("no field", ["a", "b"]), "must name columns"),
        (lambda m: cu.Classifier("{text.__class__}", ["a", "b"]), "must name columns"),
        (lambda m: cu.Classifier("{text}", ["a"]), "2 to 100 labels"),
        (lambda m: cu.Classifier("{text}", {"a": "cat", "b": "cat"}), "share a word"),
        (
            lambda m: cu.Classifier("{text}", ["a", "b"]).prompts(m, [{"text": "x", "label": "c"}]),
            "c are not among",
        ),
        (lambda m: cu.Classifier("{text}", ["a", "b"]).predict(m, ["x", " "]), "empty in rows 1"),
    ],
)
def test_bad_input_names_the_cause(model, call, message):
    with pytest.raises(cu.InputError, match=message):
        call(model)


def test_public_sets_are_parallel_and_split_apart(public_data):
    for load, other, sizes in [
        (cu.datasets.nusax, "Javanese", [400, 100, 100, 400]),
        (cu.datasets.xnli, "Thai", [402, 102, 102, 402]),
    ]:
        english, translated = load("English"), load(other)
        assert english[["label", "split"]].equals(translated[["label", "split"]]) and english.index.is_unique
        assert list(english.groupby("split", sort=False).size()) == sizes
    assert english.groupby("premise").split.nunique().max() == 1
    assert cu.datasets.sib200("Indonesian").query("split == 'test'").shape[0] == 204
    assert cu.datasets.emot().label.nunique() == 5 and cu.datasets.indonesian_wikipedia().is_unique
