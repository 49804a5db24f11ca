import ast

import pytest
import slow
import torch

import circutils as cu
from circutils import datasets
from circutils.engine.forward import Plan
from circutils.engine.tokens import tokenize


@pytest.mark.parametrize("same_examples", [True, False])
@pytest.mark.parametrize(
    "problems",
    [
        datasets.addition(1, 1),
        datasets.addition(3, 2),
        datasets.boolean(["not"], False).replace({"True": "cat", "False": "dog"}, regex=True),
        datasets.boolean(["and"], True),
    ],
)
def test_a_prompt_is_never_its_own_partner_or_example(model, problems, same_examples):
    pairs = datasets.few_shot_pairs(
        model, problems, 100, header="Solve.", parts=6, same_examples=same_examples
    )
    answers = problems.set_index("query").answer
    assert len(pairs) == 100 and cu.preflight(model, pairs).aligned.all()
    for row in pairs.itertuples():
        assert answers[row.partner] != answers[row.query] == row.answer
        for prompt, query in ((row.clean, row.query), (row.corrupt, row.partner)):
            header, *examples, last = prompt.split("\n\n")
            assert (header, len(set(examples)), last) == ("Solve.", 3, query)
            assert not {row.query + row.answer, row.partner + answers[row.partner]} & set(examples)
    assert pairs.melt("part", ["query", "partner"]).groupby("value").part.nunique().max() == 1
    same = pairs.clean.str.rpartition("\n")[0] == pairs.corrupt.str.rpartition("\n")[0]
    assert same.all() if same_examples else same.mean() < 0.1


def test_a_constant_reply_scores_one_half(model):
    problems = datasets.boolean(["and"], False).replace({"True": "cat", "False": "dog"}, regex=True)
    pairs = datasets.few_shot_pairs(model, problems, 24, parts=6)
    assert (problems.answer == " cat").mean() < 0.3 and (pairs.answer == " cat").mean() == 0.5


def test_too_few_problems_are_refused(model):
    with pytest.raises(cu.InputError, match="give more problems"):
        datasets.few_shot_pairs(model, datasets.addition(1, 1, 8), 20, parts=6)


def test_sums_are_right_and_have_their_digits():
    for digits in ((1, 1), (2, 4), (9, 9)):
        problems = datasets.addition(*digits, 200)
        operands = problems["query"].str.extract(r"(\d+) \+ (\d+) = $")
        assert len(set(problems["query"])) == (100 if digits == (1, 1) else 200)
        assert (operands.map(len) == list(digits)).all(axis=None)
        assert list(operands.map(int).sum(axis=1).astype(str)) == list(problems.answer)


def test_boolean_labels_follow_pythons_own_parser():
    def value(node):
        if isinstance(node, ast.BoolOp):
            return (all if isinstance(node.op, ast.And) else any)(map(value, node.values))
        return not value(node.operand) if isinstance(node, ast.UnaryOp) else node.value

    def of(text):
        return value(ast.parse(text.strip().removesuffix(" is")).body[0].value)

    assert len(datasets.boolean(["not"], False)) == 12
    assert not datasets.boolean(["not"], True).brackets_matter.any()
    problems = datasets.boolean(["not", "and", "or"], True)
    assert problems.brackets_matter.any()
    for query, answer, matter in problems.to_numpy():
        assert answer == f" {of(query)}" and "(" in query
        assert matter == (of(query) != of(query.replace("(", "").replace(")", "")))


def test_starter_sports_are_balanced_and_agree_with_their_reasoning():
    items = datasets.sports(datasets.starter("stability/sports.csv"))
    named = items.reasoning.str.extract(r"plays (.*)\. The action belongs to (.*)\.")
    assert list(named[0] == named[1]) == list(items.answer == " yes")
    assert len(items) > 150 and 0.45 < (items.answer == " yes").mean() < 0.55


def test_public_sports_start_with_the_worked_examples(public_data):
    items = datasets.sports()
    assert list(items.reasoning.notna()[:4]) == [True, True, True, False] and len(items) > 245
    assert set(items.answer) == {" yes", " no"}


@pytest.mark.parametrize(("name", "tokens"), [("smollm", 4), ("gpt2", 2)])
def test_kl_covers_the_answers_positions_whether_digits_split_or_merge(request, name, tokens):
    lm = request.getfixturevalue(name)
    rows = cu.read_pairs(
        [
            {
                "clean": "12 + 34 = 46\n\n4821 + 3056 = ",
                "corrupt": "12 + 34 = 46\n\n4821 + 3057 = ",
                "answer": "7877",
            }
        ]
    )
    (e,) = tokenize(lm, rows, ("answer",))
    assert len(e.answers[0]) == tokens and list(e.clean + e.answers[0]) == slow.ids(
        lm, rows.clean[0] + "7877"
    )
    p, q = (
        slow.log_probabilities(lm, list(ids + e.answers[0][:-1]))[-tokens:] for ids in (e.clean, e.corrupt)
    )
    expected = float(torch.sum(p.exp() * (p - q)))
    assert cu.measure(lm, rows, "answer_kl", side="corrupt")[0] == pytest.approx(-expected, abs=1e-3)


def test_the_few_shot_prefix_is_computed_once_not_at_each_step(model, monkeypatch):
    pairs, seen = datasets.few_shot_pairs(model, datasets.addition(1, 1), 1, shots=20), []
    cu.measure(model, pairs, "answer_kl")  # a first use also runs the model to check it
    mlp = Plan.mlp

    def counting(plan, block, x):
        if block.layer == 1:
            seen.append(x[..., 0].numel())
        return mlp(plan, block, x)

    monkeypatch.setattr(Plan, "mlp", counting)
    cu.attribute_edges(model, pairs, steps=5, metric="answer_kl")
    assert 1 <= sum(seen) / len(slow.ids(model, pairs.clean[0])) < 1.5
