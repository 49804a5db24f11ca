import copy
import weakref

import pandas as pd
import pytest
import tiny

import circutils as cu
from circutils import datasets

FACT = {"prompt": "the cat sees", "answer": ["New York", "Rome", "Paris"], "distractor": "red"}


def test_a_twin_swaps_whole_words_for_the_first_alias_of_one_token(model):
    facts = datasets.read_facts([FACT | {"coherent": "the red and reddish red, the cat sees"}])
    kept, causes = datasets.single_token_conflicts(model, facts)
    assert causes.empty and kept.memory[0] == "Rome"
    assert kept.terse_twin[0] == "the cat sees Rome. the cat sees"
    assert kept.coherent_twin[0] == "the Rome and reddish Rome, the cat sees"


def test_dropped_facts_are_counted_by_cause(model):
    changes = {
        "the distractor is a true answer": {"distractor": "rome"},
        "no true answer is one token": {"answer": "New Delhi"},
        "the distractor is not one token": {"distractor": "big dog"},
        "a conflict does not name the distractor": {"terse": "the cat sees"},
        "swapping the answer changes the length": {"terse": "the cat\nred", "answer": "x"},
    }
    kept, causes = datasets.single_token_conflicts(
        model, datasets.read_facts([FACT | c for c in changes.values()] + [FACT])
    )
    assert list(kept.index) == [5] and list(causes)[:4] == list(changes)[:4] and len(causes) == 5


def test_files_of_facts_keep_their_text_and_name_what_is_missing(tmp_path):
    (path := tmp_path / "facts.csv").write_text(
        'My facts\nClean Prompt;ANSWER;Distracted Token\nBond is ;"[""007"", ""NA""]"; None\n;;\n'
    )
    (fact,) = datasets.read_facts(path).to_dict("records")
    assert (fact["answer"], fact["terse"], fact["domain"]) == (("007", "NA"), "Bond is None. Bond is", "all")
    with pytest.raises(cu.InputError, match="answer is empty in rows 1"):
        datasets.read_facts([FACT, FACT | {"answer": ""}])


def test_the_starter_facts_suit_a_real_tokenizer(smollm):
    kept, _ = datasets.single_token_conflicts(
        smollm, datasets.read_facts(datasets.starter("conflict/facts.csv"))
    )
    assert kept.domain.value_counts().ge(16).sum() == 4
    for form in ("terse", "coherent"):
        assert cu.preflight(
            smollm, pd.DataFrame({"clean": kept[form], "corrupt": kept[f"{form}_twin"]})
        ).aligned.all()


def test_paraconflict(public_data, smollm):
    kept, causes = datasets.single_token_conflicts(smollm, datasets.paraconflict())
    assert len(kept) + len(causes) == 2146 and 700 < len(kept) <= 747


def test_models_in_turn_are_freed_and_must_correspond(checkpoint, tokenizer, tmp_path):
    held = []
    for _, lm in cu.in_turn({"a": checkpoint, "b": checkpoint}):
        assert all(earlier() is None for earlier in held)
        held.append(weakref.ref(lm.module))
    tiny.module("llama", len(tokenizer), num_hidden_layers=2).save_pretrained(tmp_path / "shallow")
    tiny.module("llama", len(tokenizer)).save_pretrained(tmp_path / "renamed")
    for name in ("shallow", "renamed"):
        copy.deepcopy(tokenizer).save_pretrained(tmp_path / name)
    words = tmp_path / "renamed" / "tokenizer.json"
    words.write_text(words.read_text(encoding="utf-8").replace('"~":', '"☃":'), encoding="utf-8")
    for name, reason in {
        "shallow": r"number of layers \(3 and 2\)",
        "renamed": "the tokens of their vocabulary",
    }.items():
        with pytest.raises(cu.InputError, match=f"differ in {reason}"):
            list(cu.in_turn({"base": checkpoint, "tuned": tmp_path / name}))
