"""The solved lessons run on a tiny GPT-2, and each check tells its solution from the mistakes that learners make."""

import re
from html.parser import HTMLParser
from types import SimpleNamespace

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest
import tiny
import tokenizers
import torch
import transformers as hf
from IPython.core.inputtransformer2 import TransformerManager

import circutils as cu
from circutils.io.files import BUNDLED, PACKAGE
from circutils.running import grids
from circutils.workshop import check, copies
from circutils.workshop.view import MOST_TOKENS, head_view

FOLDER = BUNDLED / "notebooks" / "workshop"
SOLVED = sorted(FOLDER.glob("solved/*.ipynb"))
each_lesson = pytest.mark.parametrize("path", SOLVED, ids=lambda path: path.stem)

# For each exercise: text in its solution, what a learner might write there, and what the check must then say.
MISTAKES = {
    "rebuild": [
        ("layer + 1", "layer", "one layer early"),
        (' + cache["mlp_out", earlier]', "", "MLPs are missing"),
        ('x = cache["resid_pre", 0]', "x = 0", "embedding is missing"),
        ("x = x +", "x +=", "wrote into the cache"),
    ],
    "attention_pattern": [
        (" / q.shape[-1] ** 0.5", "", "not scaled"),
        (".masked_fill(future, -torch.inf)", "", "later ones"),
        ("-torch.inf).softmax(-1)", "-torch.inf).softmax(0)", "row must sum to 1"),
        ("q @ k.T", "k @ q.T", "swapped"),
    ],
    "silence": [("z[:, :, head]", "z[:, head]", "silences a token"), ("return z", "pass", "returned None")],
    "logit_difference": [
        ("0, -1,", "0, 0,", "first token"),
        ("0, -1,", "0, :,", "shape"),
        (
            "return logits[0, -1, answer] - logits[0, -1, distractor]",
            "return abs(logits[0, -1, answer] - logits[0, -1, distractor])",
            "sign is lost",
        ),
        ("logits[0, -1, answer]", "logits[0, -1].max()", "largest logit"),
        ("0, -1, answer", "-1, answer, 0, 0", "IndexError"),
    ],
    "ablation_effect": [
        ("z[:, -1, head]", "z[:, :, head]", "every token"),
        ('run(pair, "clean") - ', "", "after ablation"),
        ("= value", "= 0", "to zero"),
        ("z[:, -1, head]", "z[:, head]", "replaces a token"),
    ],
    "patching_effect": [
        ("[:, :, head]", "[:, -1, head]", "last token only"),
        (' - run(pair, "corrupt")', "", "patched metric"),
        ('record(pair, "clean")', 'record(pair, "corrupt")', "Nothing changed"),
        ("[:, :, head]", "[:]", "not its layer's"),
        ("[:, :, head]", "[:, head]", "heads are on axis 2"),
    ],
    "direct_effect": [
        ("metric(final) - metric(patched)", "metric(patched) - metric(final)", "sign is reversed"),
        (" + written(corrupt, name)", "", "for its corrupt one"),
        (
            "metric(final) - metric(patched)",
            'cu.patch(lm, train[:1], name, direction="noise")[name]',
            "total effect",
        ),
    ],
    "estimated_effect": [
        ("final.clone()", 'corrupt["resid_post", lm.n_layers - 1].clone()', "corrupt run's gradient"),
        (" - written(corrupt, name)", "", "difference of the head's two outputs"),
    ],
    "faithfulness": [
        (" - empty.mean()", "", "empty circuit is missing"),
        ("return ", "return ((circuit - empty) / (full - empty)).mean()  # ", "each pair's ratio"),
    ],
    "discover": [(".nlargest", ".abs().nlargest", "magnitude"), (".index", "", "list of `budget` names")],
    "p_value": [("1 + ", "", "Count the circuit itself"), (">=", ">", "ties"), (">=", "<=", "do worse")],
    "count_discoveries": [
        ("k / len(p) * rate", "rate", "no correction"),
        ("k / len(p)", "1 / len(p)", "Too strict"),
    ],
    "overlap": [("len(set(a) | set(b))", "len(a + b)", "twice"), (" | set(b)", "", "first circuit")],
    "split_source": [("z[head] - mean", "z[head]", "whole output"), ("(z - beta)", "z", "still holds")],
    "split_linear": [
        ("share * bias, gamma + (1 - share) * bias", "bias, gamma + bias", "twice"),
        (".abs()", "", "absolute values"),
    ],
    "split_activation": [("f(beta + gamma) - f(gamma)", "f(beta)", "leaves over")],
    "steered": [("+=", "=", "replaces"), ("z[:, -1]", "z", "every token"), ("+=", "-=", "wrong way")],
    "with_mass": [
        ("* (1 - mass) / (1 - row[key])", "* 1", "no longer sums"),
        ("row * (1 - mass) / (1 - row[key])", "torch.full_like(row, (1 - mass) / 3)", "proportions"),
    ],
    "masked_step": [
        ("before = weight.detach().clone()", "weight.grad *= mask; before = weight.data", "Weight decay"),
        (".clone()", "", "Every entry moved"),
        ("(mask, ", "(~mask, ", "reversed"),
    ],
    "by_span": [("+=", "=", "overwrites"), ("return totals", "return list(totals)", "a dict")],
    "value_effects": [
        ("attention * (", "(", "Attention is missing"),
        (" - other_values", "", "corrupt values"),
    ],
    "blocked": [("-torch.inf", "0", "still gets attention"), (".softmax(-1)", "", "after the softmax")],
}


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


def always_its_first(function):
    results = []

    def repeat(*arguments):
        results.append(results[0] if results else function(*arguments))
        return results[0]

    return repeat


def execute(source, names):
    """Run a cell here, since a kernel for each lesson would cost more than the lessons. Magics are not run."""
    names["get_ipython"] = lambda: SimpleNamespace(run_line_magic=lambda *call: None)
    exec(TransformerManager().transform_cell(source), names)


@pytest.fixture(scope="module")
def small_gpt2(tmp_path_factory):
    """As in GPT-2, each name and label is one token."""
    files = [PACKAGE / "datasets" / "tasks.py", cu.datasets.starter("tuning/topics.csv")]
    words = re.findall(r"\w+", "".join(path.read_text(encoding="utf-8") for path in files))
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(
        [f"{word} {word}" for word in words], min_frequency=1, special_tokens=["<s>"], show_progress=False
    )
    folder = tmp_path_factory.mktemp("small-gpt2")
    hf.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, bos_token="<s>", eos_token="<s>"
    ).save_pretrained(folder)
    tiny.module("gpt2", trained.get_vocab_size(), scale_attn_by_inverse_layer_idx=False).save_pretrained(
        folder
    )
    return str(folder)


@each_lesson
def test_a_lesson_runs_and_its_checks_name_each_mistake(path, small_gpt2, capsys):
    notebook, names = nbformat.read(path, 4), {"always_its_first": always_its_first}
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        if cell in tagged(notebook, "exercise"):
            with pytest.raises(check.WrongAnswer, match=r"^Write your answer"):
                execute(copies.without_solution(cell.source), names)
            with pytest.raises(check.WrongAnswer):  # no one result is right in every case
                execute(f"@always_its_first\n{cell.source}", names)
            for right, wrong, message in MISTAKES[re.match(r"def (\w+)", cell.source)[1]]:
                with pytest.raises(check.WrongAnswer, match=message):
                    execute(cell.source.replace(right, wrong), names)
        execute(cell.source, names)
        if cell in tagged(notebook, "parameters"):
            names["model"] = small_gpt2
    printed, figures = capsys.readouterr().out, len(plt.get_fignums())
    plt.close("all")
    assert printed.count("Correct.") == len(tagged(notebook, "exercise")) >= 3
    assert "Same answer" in printed
    saved = [
        o for cell in notebook.cells for o in cell.get("outputs", []) if "image/png" in o.get("data", {})
    ]
    assert len(saved) == figures >= 2  # the committed copy shows every figure that the lesson draws


@each_lesson
def test_every_exercise_has_a_time_and_a_folded_hint(path):
    cells = nbformat.read(path, 4).cells
    tasks = [cell.source for cell in cells if "### Exercise" in cell.source]
    assert len(tasks) == sum("exercise" in cell.metadata.get("tags", []) for cell in cells)
    assert "you will learn to" in cells[0].source
    for number, task in enumerate(tasks, 1):
        assert re.search(rf"### Exercise {path.name[0]}\.{number}: .* \(\d minutes\)\n", task)
        assert "<details><summary>Hint</summary>" in task


def test_the_students_copies_are_those_that_the_solved_lessons_give(tmp_path):
    (tmp_path / "solved").mkdir()
    for path in SOLVED:
        (tmp_path / "solved" / path.name).write_bytes(path.read_bytes())
    fresh, committed = copies.write_copies(tmp_path), sorted(FOLDER.glob("*.ipynb"))
    assert len(fresh) == 7 and [path.name for path in fresh] == [path.name for path in committed]
    for new, old in zip(fresh, committed, strict=True):
        assert nbformat.read(new, 4) == nbformat.read(old, 4), "run python -m circutils.workshop.copies"


def test_a_copy_loses_the_body_of_the_function_and_nothing_else():
    source = 'def f(x):\n    """Twice\n    x."""\n    # a giveaway\n    return 2 * x\n\n\ncheck.f(f)'
    assert (
        copies.without_solution(source)
        == f'def f(x):\n    """Twice\n    x."""\n{copies.BLANK}\n\n\ncheck.f(f)'
    )
    with pytest.raises(cu.InputError, match="docstring"):
        copies.without_solution("def f(x):\n    return 2 * x")


def test_the_grid_names_every_solved_lesson():
    assert [run.notebook.path for run in grids.expand(grids.find_grid("workshop"), [], {})] == SOLVED


def test_results_that_differ_are_not_called_the_same():
    for other in ([1.0, 2.1], [1.0], [1.0, float("nan")]):
        with pytest.raises(check.WrongAnswer, match="differ"):
            check.same(torch.tensor([1.0, 2.0]), other)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def two_heads(method="Patching"):
    patterns = torch.tensor([[[[1, 0], [0.25, 0.75]]], [[[1, 0], [0.6, 0.4]]]])
    return patterns, cu.Scores(pd.DataFrame([[-3.0], [1.0]], ["a1.h0", "a0.h0"]), method, "metric", "tiny")


def test_the_view_holds_each_head_and_opens_on_the_strongest():
    page = Page(head_view(["a", "b"], *two_heads())._repr_html_())
    assert [
        (a["title"], a["data-weights"], a["aria-pressed"]) for tag, a in page.tags if tag == "button"
    ] == [
        ("a0.h0: effect +1.00", "100,25,75", "false"),
        ("a1.h0: effect -3.00", "100,60,40", "true"),
    ]
    assert "a1.h0: effect -3.00" in page.text and "6040" in page.text  # drawn without any script


def test_the_view_escapes_text_and_loads_nothing():
    text = '"><img src=x>'
    page = Page(head_view([text, "b"], *two_heads(text))._repr_html_())
    assert page.text.count(text) == 3
    assert not [tag for tag, attributes in page.tags if {"src", "href"} & set(attributes)]


def test_the_view_refuses_parts_that_do_not_fit():
    patterns, effects = two_heads()
    for arguments, message in [
        ((["a"] * (MOST_TOKENS + 1), patterns, effects), "change the prompt"),
        ((["a", "b"], patterns[:, None], effects), "without a batch axis"),
        ((["a", "b"], patterns, effects.top(1)), "no effect for a0.h0"),
    ]:
        with pytest.raises(cu.InputError, match=message):
            head_view(*arguments)
