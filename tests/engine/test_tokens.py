import copy

import pytest
import slow
import tiny
import tokenizers

import circutils as cu
from circutils.engine.tokens import tokenize
from circutils.io.pairs import read_prompts


def example(model, prompt, answer="x", **options):
    pairs = cu.read_pairs([{"clean": prompt, "corrupt": prompt, "answer": answer}], **options)
    return tokenize(model, pairs, ("answer",))[0]


@pytest.mark.parametrize("name", ["gpt2", "smollm"])
@pytest.mark.parametrize(
    ("prompt", "answer", "read_as"),
    [
        ("The capital is", "Paris", " Paris"),
        ("The capital is", " Paris", " Paris"),
        ("The capital is ", "Paris", " Paris"),
        ("Answer:", "Paris", " Paris"),
        ("The capital is\n", "Paris", "Paris"),
        ('He said "', "Paris", "Paris"),
        ("from 1732 to 17", "33", "33"),
        ("in the year 19", "99", "99"),
        ("pi is 3.", "14", "14"),
        ("The total is", "42", " 42"),
        ("2 + 2 =", "4", " 4"),
        ("2+2=", "4", "4"),
        ("中国的首都是", "北京", "北京"),
        ("Столица —  это", "Москва", " Москва"),
        ("It ends", ".", "."),
    ],
)
def test_answers_resolve_in_context(request, name, prompt, answer, read_as):
    model = request.getfixturevalue(name)
    found = example(model, prompt, answer)
    assert model.tokenizer.decode(found.answers[0]) == read_as
    assert model.tokenizer.decode(found.clean) == prompt.rstrip(" ")


def test_literal_answers_get_no_space(gpt2):
    assert (
        gpt2.tokenizer.decode(example(gpt2, "It was un", "believable", literal=True).answers[0])
        == "believable"
    )


def test_bos_is_neither_doubled_nor_dropped(model):
    adding = copy.deepcopy(model.tokenizer)
    adding.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    plain = tuple(model.tokenizer.encode("cat dog"))
    for tokenizer, default in [(model.tokenizer, plain), (adding, (0, *plain))]:
        for bos, expected in [(None, default), (True, (0, *plain)), (False, plain)]:
            assert example(cu.load_model(model, tokenizer=tokenizer, bos=bos), "cat dog").clean == expected
        chat = example(cu.load_model(model, tokenizer=tokenizer, chat=True), "cat dog").clean
        assert tokenizer.decode(chat) == "<s>2025 [cat dog]"


def test_chat_prompts_get_the_templates_own_ids(smollm):
    expected = smollm.tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True
    )
    assert list(example(cu.load_model(smollm, chat=True), "Hi").clean) == expected["input_ids"]


def test_a_leading_bos_that_is_also_padding_stays_visible(any_model):
    rows = tiny.pairs(4)
    expected = [slow.logit_difference(any_model, row | {"clean": "<s>" + row["clean"]}) for row in rows]
    assert list(cu.measure(cu.load_model(any_model, bos=True), rows)) == pytest.approx(expected, abs=1e-4)


def test_token_ids_are_whole_words(model):
    assert sorted(model.tokenizer.decode([i]) for i in cu.token_ids(model, ["def", "lambda"])) == [
        " def",
        "def",
    ]


def test_long_prompts_are_refused_not_cut(model):
    with pytest.raises(cu.InputError, match="Rows 1 are over the limit of 512"):
        cu.record(model, ["cat", " cat" * 513])


def test_messages_with_a_system_prompt_and_a_prefill(smollm, tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Capital of Italy?"}]
    messages.append({"role": "assistant", "content": "It is"})
    expected = smollm.tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    cu.read_pairs([{"clean": messages, "corrupt": messages}]).to_csv(tmp_path / "p.csv")
    for prompt in (messages, cu.read_pairs(tmp_path / "p.csv").clean[0]):
        found = example(smollm, prompt, "Rome")
        assert list(found.clean) == expected and smollm.tokenizer.decode(found.answers[0]) == " Rome"


def test_preflight_shows_what_is_scored_and_what_does_not_align(model):
    rows = [
        {"clean": "cat sees dog", "corrupt": c, "answer": "New York", "distractor": "Rome"}
        for c in ("cat eats dog", "cat")
    ]
    table = cu.preflight(model, rows)
    assert list(table.aligned) == [True, False]
    assert (table.change[0], table.answer[0]) == ("' sees' → ' eats'", "' New| York'")


def test_signs_and_currencies_get_their_space(distilgpt2):
    minus = [{"clean": "Two minus five is", "answer": "-3", "distractor": "3"}]
    assert cu.measure(distilgpt2, minus)[0] == pytest.approx(-3.450, abs=1e-3)
    price = [{"clean": "The bus ticket costs", "answer": "$5"}]
    assert cu.measure(distilgpt2, price, "log_prob")[0] == pytest.approx(-4.698, abs=1e-3)


@pytest.mark.parametrize(
    ("prompt", "answer", "whole"),
    [
        *(("It is", a, f"It is {a}") for a in ("(A)", '"no"', "'no'", "€", "+", ".5", "−3", "#1", "¿qué")),
        *(("It is", a, f"It is{a}") for a in (".", ",", "'s", "-like", "(", ")", "?", "%", "...", "\n")),
        ("In 1990", "-91", "In 1990-91"),
        ("It is ", " red ", "It is red"),
        ("if x:\n   ", " return", "if x:\n    return"),
    ],
)
def test_an_answer_gets_a_space_only_if_it_opens_a_word(prompt, answer, whole, model):
    (example,) = tokenize(model, read_prompts([{"clean": prompt, "answer": answer}]), ("answer",))
    assert (
        model.tokenizer.decode(example.clean + example.answers[0], clean_up_tokenization_spaces=False)
        == whole
    )


def test_a_token_beyond_the_embedding_is_named(model):
    with pytest.raises(cu.InputError, match="has embeddings for"):
        cu.measure(model, [{"clean": "cat", "answer": "token_id:99999"}], "log_prob")
