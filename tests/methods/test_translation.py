"""Items, their words' tokens, loading, translating and BLEU."""

import json

import pandas as pd
import pytest
import sacrebleu
import tiny_translators as slow
import torch

import circutils as cu

ITEM = {
    "source_context": "The children found the lamp.",
    "target_context": "Die Kinder fanden die Lampe.",
    "source": "It was huge.",
    "reference": "Sie war riesig.",
    "contrastive": ["Er war riesig.", "Es war riesig."],
    "pronoun": "sie",
    "antecedent": "Lampe",
    "source_pronoun": "it",
    "source_antecedent": "lamp",
    "distance": 1,
}


@pytest.fixture(scope="module", params=["t5", "marian", "m2m_100", "nllb"])
def translator(request, tmp_path_factory):
    return cu.load_model(
        slow.checkpoint(request.param, tmp_path_factory.mktemp("models") / request.param), device="cpu"
    )


def text(translator, ids, positions):
    return "".join(translator.tokenizer.convert_ids_to_tokens([ids[i] for i in positions])).strip("▁").lower()


def test_ids_are_those_of_the_tokenizer_with_its_prefix_or_tags(translator):
    (item,), tokenizer = cu.align(translator, [ITEM], "german").itertuples(), translator.tokenizer
    codes = {"NllbTokenizer": ("eng_Latn", "deu_Latn"), "M2M100Tokenizer": ("en", "de")}.get(
        type(tokenizer).__name__
    )
    if codes:
        tokenizer.src_lang, tokenizer.tgt_lang = codes
    opening = "translate English to German: " * (translator.config.model_type == "t5")
    wanted = tokenizer(
        f"{opening}The children found the lamp. It was huge.",
        text_target="Die Kinder fanden die Lampe. Sie war riesig.",
    )
    assert (list(item.source_ids), list(item.target_ids[0])) == (wanted.input_ids, wanted.labels)
    assert item.target_ids[0][: item.T_P[0][0]] == item.given_ids


@pytest.mark.parametrize("language", ["German", "French"])
def test_positions_spell_their_words_and_controls_avoid_them(translator, language):
    items = cu.align(translator, cu.datasets.pronoun_templates(language)[::13], language)
    relation = cu.RELATIONS["T_P->T_C+1"]
    assert all(r.covers(items).all() for r in cu.RELATIONS.values())
    controls = [relation.control(items, onto).places(items)[1] for onto in ("tokens", "noun")]
    for item, (tokens, *_), (noun, *_) in zip(items.itertuples(), *controls, strict=True):
        assert [text(translator, item.source_ids, p) for p in (item.S_P, item.S_C)] == [
            "it",
            item.source_antecedent,
        ]
        assert {text(translator, ids, p) for ids, p in zip(item.target_ids, item.T_C, strict=True)} == {
            item.antecedent.lower()
        }
        pronouns = [text(translator, ids, p) for ids, p in zip(item.target_ids, item.T_P, strict=True)]
        assert pronouns[0] == item.pronoun and set(pronouns) == set(
            cu.datasets.PRONOUNS[language][: len(pronouns)]
        )
        assert text(translator, item.target_ids[0], [i - 1 for i in noun]) == item.noun.lower()
        assert len(set(tokens)) == len(item.T_C[0]) and max(tokens) <= item.T_P[0][0]
        assert not {i - 1 for i in tokens} & set(item.T_C[0])


def test_words_that_cannot_be_located_are_counted(translator):
    changes = [
        {},
        {"antecedent": "Lamp", "source_antecedent": "child"},  # parts of words
        {"distance": 2},
        {"pronoun": "er"},
        {"antecedent": "riesig", "source_antecedent": "huge", "distance": 0},  # after the pronoun
    ]
    items = cu.align(translator, [ITEM | change for change in changes], "German")
    assert cu.RELATIONS["T_P->T_C"].covers(items).tolist() == [True, False, False, False, False]
    assert cu.RELATIONS["S_P->S_C"].covers(items).tolist() == [True, False, False, True, True]
    assert not cu.RELATIONS["T_P->S_C"].covers(cu.align(translator, items[:1], "German", 0)).any()


def test_the_pronoun_is_the_one_that_is_replaced(translator):
    change = {
        "reference": "Sie war da, wo sie war.",
        "contrastive": ["Er war da, wo sie war.", "Es war nun da, wo sie war."],
    }
    (item,) = cu.align(translator, [ITEM | change], "German").itertuples()
    assert [text(translator, ids, p) for ids, p in zip(item.target_ids, item.T_P, strict=True)] == [
        "sie",
        "er",
        "es",
    ]


def test_candidates_with_the_same_tokens_tie_and_are_wrong(translator):
    items = cu.align(
        translator, [ITEM | {"reference": "Sie war 猫.", "contrastive": "Sie war 犬."}, ITEM], "German"
    )
    assert cu.contrast(translator, items).loc[0, ["margin", "correct"]].tolist() == [0, False]


@pytest.mark.parametrize("beams", [1, 2])
def test_contexts_of_different_lengths_translate_as_they_do_alone(translator, beams, monkeypatch):
    special = translator.tokenizer.all_special_ids  # a random model writes ids that have no text
    monkeypatch.setattr(
        translator.tokenizer, "decode", lambda ids, **_: str([i for i in ids if i not in special])
    )
    rows = cu.datasets.pronoun_templates("German")[:3].assign(source="It was huge.")
    items = cu.align(translator, rows, "German", [0, 1, 1])
    items["source_ids"] = [items.source_ids.iloc[0]] * 3  # one limit of length for all
    assert items.given_ids.map(len).nunique() > 1
    together, alone = (cu.translate(translator, items, beams=beams, batch_size=n) for n in (3, 1))
    assert together.tolist() == alone.tolist()


def test_translations_follow_the_context_whatever_the_batch(translator):
    items = cu.align(translator, cu.datasets.pronoun_templates("German")[:2], "German")
    for item, found in zip(items.itertuples(), cu.translate(translator, items, beams=1), strict=True):
        ids = [translator.start_id, *item.given_ids]
        with torch.no_grad():
            for _ in range(3):
                ids.append(
                    int(
                        translator.module(
                            torch.tensor([item.source_ids]), decoder_input_ids=torch.tensor([ids])
                        )
                        .logits[0, -1]
                        .argmax()
                    )
                )
        assert found.startswith(translator.tokenizer.decode(ids[-3:], skip_special_tokens=True).strip())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fine_tuning_raises_the_references_probability(translator, dtype):
    loaded = cu.load_model(translator.name, dtype=dtype, device="cpu")
    items = cu.align(loaded, cu.datasets.pronoun_templates("German")[:3], "German", [0, 1, 1])
    tuned = cu.tune_translation(loaded, items, epochs=3, learning_rate=0.01).merged(loaded)
    assert (cu.contrast(tuned, items).reference > cu.contrast(loaded, items).reference).all()
    assert len(cu.tune_attention(loaded, items, {"d0.h0": "T_P->T_C"}, epochs=2).losses) == 2


def test_a_model_for_another_language_is_refused(tmp_path):
    with pytest.raises(cu.InputError, match="does not translate English into French"):
        cu.align(slow.model("marian", tmp_path, target_lang="de"), [ITEM], "French")


def test_bad_items_are_refused(translator):
    for change, message in [
        ({"target_context": None}, "more sentences of context in one language"),
        ({"source": "huge " * 2000}, "over the limit"),
        ({"context": "I saw it."}, "name it source_context"),
        ({"distance": "far"}, "not a count"),
        ({"contrastive": "Sie war riesig."}, "same as the reference"),
        ({"contrastive": " "}, "contrastive is empty"),
    ]:
        with pytest.raises(cu.InputError, match=message):
            cu.align(translator, cu.read_contrastive([ITEM | change]), "German")


def test_files_as_people_save_them(tmp_path):
    wide = {k: v for k, v in ITEM.items() if k != "contrastive"} | {
        "contrastive_1": "Er war riesig.",
        "contrastive_2": "Es war riesig.",
    }
    table = pd.DataFrame([wide]).rename(columns=lambda name: name.replace("_", " ").title())
    (tmp_path / "a.csv").write_bytes(
        (
            "\ufeffMy items\r\n\r\n" + table.to_csv(sep=";", index=False, lineterminator="\r\n") + ";;\r\n"
        ).encode()
    )
    table.to_excel(tmp_path / "a.xlsx", index=False)
    (tmp_path / "a.json").write_text(json.dumps([ITEM]))
    for name in ("a.csv", "a.xlsx", "a.json"):
        pd.testing.assert_frame_equal(
            cu.read_contrastive(tmp_path / name), cu.read_contrastive([ITEM]), check_like=True
        )


def test_bleu_is_sacrebleus():
    references = cu.datasets.pronoun_templates("German").reference[:16].tolist()
    worse = [text.replace("war", "ist") for text in references]
    wanted = sacrebleu.corpus_bleu(worse, [references]).score
    assert cu.bleu(worse, references).value == pytest.approx(wanted)
    value, low, high = cu.bleu(worse, references, minus=references, documents=list(range(8)) * 2)
    assert value == pytest.approx(wanted - 100) and low < value < high < low + 30


def test_the_starter_set_is_balanced():
    for language, count in (("German", 160), ("French", 240)):
        assert set(cu.datasets.pronoun_templates(language).pronoun.value_counts()) == {count}


def test_public_sets(public_data):
    german, french = cu.datasets.contrapro(), cu.datasets.lcpt()
    assert (
        len(german) > 11_950
        and german.distance.count() > 3_800
        and set(german.contrastive.map(len)) == {2, 3}
    )
    assert len(french) > 13_950 and french.distance.count() > 700
    assert cu.datasets.contracat().pronoun.value_counts().to_dict() == {"er": 923, "sie": 622, "es": 512}
    news = cu.datasets.ntrex("French", 1)
    assert len(news) == 1997 and (news.source_context.map(len) == 0).sum() == news.document.nunique()
