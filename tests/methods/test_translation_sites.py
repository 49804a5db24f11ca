"""Patching a translation model's sites, against plain hooks on its own forward pass."""

from contextlib import ExitStack

import pytest
import tiny_translators
import torch
from numpy.testing import assert_allclose

import circutils as cu
from circutils.sites import parse

ROWS = [
    {
        "clean": f"I saw the {a}. It was big.",
        "corrupt": f"I saw the {b}. It was big.",
        "answer": x,
        "distractor": y,
    }
    for a, b, x, y in [
        ("1", "2", "Ich sah sie. Er war", "Ich sah sie. Sie"),
        ("3 4", "5 6", "Es", "Er war alt"),
    ]
]
NAMES = ["er0", "er2", "e1.h1", "e0.h1.k", "e1.h0.pattern", "em0", "em1.n3", "dr1", "dr2", "d1.h1", "d1.h1.v"]
NAMES += ["c0.h1", "c1.h0.q", "c0.h1.v", "c1.h1.pattern", "dm0", "dm1.n3"]


@pytest.fixture(scope="module", params=tiny_translators.ARCHITECTURES)
def translator(request, tmp_path_factory):
    model = tiny_translators.model(request.param, tmp_path_factory.mktemp(request.param))
    if model.config.model_type == "m2m_100":
        languages = ("eng_Latn", "deu_Latn") if request.param == "nllb" else ("en", "de")
        model.tokenizer.src_lang, model.tokenizer.tgt_lang = languages
    return model


def hook(model, name, edit):
    """`edit` may write into the site's activation, [tokens, width]."""
    if name.endswith("pattern"):
        return tiny_translators.on_pattern(model, name, edit)
    stack, layer, kind, unit = parse(name)
    blocks = {(block.stack, block.layer): block for block in model.every_block()}
    if kind == "resid":
        modules = model.part("blocks", stack)
        module, is_input, part = modules[max(layer - 1, 0)], layer == 0, slice(None)
    else:
        block = blocks[stack, layer]
        module = {
            "z": block.out,
            "neuron": block.down,
            "mlp": block.down,
            **dict(zip("qkv", block.qkv, strict=True)),
        }[kind]
        width = 1 if kind == "neuron" else block.head_width
        is_input, part = (
            kind in ("z", "neuron"),
            slice(None) if kind == "mlp" else slice(unit * width, (unit + 1) * width),
        )

    def change(_, args, out=None):
        given = args if out is None else out
        value = (given[0] if isinstance(given, tuple) else given).clone()
        edit(value[0, :, part])
        return (value, *given[1:]) if isinstance(given, tuple) else value

    return module.register_forward_pre_hook(change) if is_input else module.register_forward_hook(change)


@torch.no_grad()
def log_probability(model, source, target, hooks=()):
    labels = torch.tensor([model.tokenizer(text_target=target).input_ids[:-1]])
    with ExitStack() as stack:
        for context in hooks:
            stack.enter_context(context)
        logits = model.module(
            torch.tensor([model.tokenizer(source).input_ids]), labels=labels, use_cache=False
        ).logits
    return logits.log_softmax(-1).gather(2, labels[..., None])[0, :, 0]


def patched(model, row, names):
    """The change in the log-odds of the two targets, from the token at which they diverge."""
    changes = []
    for target in (row["answer"], row["distractor"]):
        stored = {}
        log_probability(
            model,
            row["clean"],
            target,
            (hook(model, n, lambda a, n=n, s=stored: s.update({n: a.clone()})) for n in names),
        )
        hooks = (hook(model, n, lambda a, n=n, s=stored: a.copy_(s[n])) for n in names)
        changes.append(
            log_probability(model, row["corrupt"], target, hooks).sum()
            - log_probability(model, row["corrupt"], target).sum()
        )
    return float(changes[0] - changes[1])


def test_patching_equals_plain_hooks(translator):
    sets = [[name] for name in NAMES] + [["e1.h1", "c1.h0", "dm0"], ["c0.h1.k", "d1.h0"]]
    expected = [[patched(translator, row, names) for row in ROWS] for names in sets]
    assert_allclose(cu.patch(translator, ROWS, sets).per_pair, expected, atol=2e-4)
    assert abs(torch.tensor(expected)).max() > 1e-3


def test_positions_count_in_the_side_where_a_site_lies(translator):
    rows = ROWS[:1]
    gap = (cu.measure(translator, rows) - cu.measure(translator, rows, side="corrupt"))[0]
    by_token = cu.patch_positions(translator, rows, ["er0"]).to_series()
    assert by_token.abs().max() == pytest.approx(abs(gap), abs=1e-4) and (by_token.abs() > 1e-5).sum() == 1
    if translator.tokenizer.is_fast:
        assert cu.patch(translator, rows, ["er0"], ["1"])["er0"] == pytest.approx(gap, abs=1e-4)
    last = f"dr{translator.n_layers}"
    found = cu.record(translator, rows, ["er1", last], "all")
    assert len(found["er1"][0]) == len(translator.tokenizer(rows[0]["clean"]).input_ids) > len(found[last][0])
    for by in ("zero", "mean", "resample"):
        assert cu.ablate(translator, ROWS, "all", "last", by).per_pair.abs().max(axis=None) > 1e-3
    assert cu.logit_lens(translator, rows)[last] == pytest.approx(cu.measure(translator, rows)[0], abs=1e-5)
