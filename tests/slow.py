"""The slow, obvious versions: one unpadded prompt at a time through the model's own forward, with hooks."""

import re
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial

import tiny_translators
import torch


@lru_cache
def site(model, name):
    """The module whose input or output holds a component, whether it is the input, and the component's features."""
    layer = int(re.search(r"\d+", name)[0])
    modules = {k: m for k, m in model.module.named_modules() if "vision" not in k}

    def find(*endings):
        return next(m for ending in endings for k, m in modules.items() if k.endswith(f".{layer}{ending}"))

    if name[0] == "r":
        return (
            model.part("final_norm") if layer == model.n_layers else model.part("blocks")[layer],
            True,
            slice(None),
        )
    if neuron := re.search(r"\.n(\d+)", name):
        down = find(".mlp.c_proj", ".mlp.down_proj", ".mlp.fc2", ".mlp.dense_4h_to_h")
        return down, True, slice(int(neuron[1]), int(neuron[1]) + 1)
    if name[0] == "m":
        return find(".post_feedforward_layernorm", ".mlp"), False, slice(None)
    out = find(".attn.c_proj", ".self_attn.o_proj", ".self_attn.dense", ".attention.dense")
    unit, width = (
        int(re.search(r"\.(?:h|kv)(\d+)", name)[1]),
        getattr(out, "in_features", model.width) // model.n_heads,
    )
    if name[-1].isdigit():
        return out, True, slice(unit * width, (unit + 1) * width)
    kind, groups = "qkv".index(name[-1]), getattr(model.config, "num_key_value_heads", model.n_heads)
    if model.config.model_type == "gpt_neox":
        module, unit = find(".query_key_value", ".attention.query_key_value"), 3 * unit + kind
    elif model.config.model_type in ("gpt2", "phi3"):
        module = find(".attn.c_attn", ".self_attn.qkv_proj")
        unit += [0, model.n_heads, model.n_heads + groups][kind]
    else:
        module = find(f".self_attn.{name[-1]}_proj")
    return module, False, slice(unit * width, (unit + 1) * width)


@contextmanager
def hooked(model, names, edit):
    """`edit(name, activation)` may change each [tokens, width] activation in place."""
    with ExitStack() as stack:
        for name in names:
            if name.endswith("pattern"):
                stack.enter_context(tiny_translators.on_pattern(model, name, partial(edit, name)))
                continue
            module, is_input, part = site(model, name)
            scale = getattr(model.config, "residual_multiplier", 1) if name[0] == "m" and not is_input else 1

            def hook(_, args, out=None, name=name, part=part, scale=scale):
                value = (args[0] if out is None else out) * scale
                edit(name, value[0, :, part])
                return (value, *args[1:]) if out is None else value / scale

            stack.enter_context(
                module.register_forward_pre_hook(hook) if is_input else module.register_forward_hook(hook)
            )
        yield


@torch.no_grad()
def log_probabilities(model, ids):
    return model.module(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)


def ids(model, text):
    return model.tokenizer.encode(text)


def activations(model, tokens, names):
    found = {}
    with hooked(model, names, lambda name, a: found.update({name: a.clone()})):
        log_probabilities(model, tokens)
    return found


def logit_difference(model, row, side="clean", names=(), edit=None):
    """`edit(name, activation, prompt length, answer tokens that follow the prompt)`."""
    prompt, totals = ids(model, row[side]), []
    for text in (row["answer"], row["distractor"]):
        answer = ids(model, text)
        with hooked(model, names, lambda name, a, answer=answer: edit(name, a, len(prompt), answer[:-1])):
            table = log_probabilities(model, prompt + answer[:-1])
        totals.append(sum(float(table[len(prompt) - 1 + i, token]) for i, token in enumerate(answer)))
    return totals[0] - totals[1]


def where(positions, length, start=0):
    return (
        slice(start, None)
        if positions == "all"
        else [i % length for i in ([-1] if positions == "last" else positions)]
    )


@lru_cache
def unedited(model, prompt, other, answer, distractor, more):
    """The metric on `prompt`, and every activation on `other` before each answer's end: once for all edits."""
    names = [*more, *(f"m{i}" for i in range(model.n_layers))]
    names += [f"a{i}.h{h}" for i in range(model.n_layers) for h in range(model.n_heads)]
    tails = {tuple(ids(model, text)[:-1]) for text in (answer, distractor)}
    stored = {tail: activations(model, [*ids(model, other), *tail], names) for tail in tails}
    return logit_difference(model, {"clean": prompt, "answer": answer, "distractor": distractor}), stored


def patch(model, row, names, positions, direction):
    side, other = ("corrupt", "clean") if direction == "denoise" else ("clean", "corrupt")
    donor = ids(model, row[other])
    more = tuple(name for name in names if not re.fullmatch(r"a\d+\.h\d+|m\d+", name))
    before, stored = unedited(model, row[side], row[other], row["answer"], row["distractor"], more)

    def edit(name, activation, length, tail):
        activation[where(positions, length)] = stored[tuple(tail)][name][where(positions, len(donor))]

    change = logit_difference(model, row, side, names, edit) - before
    return change if direction == "denoise" else -change


def change(model, row, names, positions, new, start=0):
    """M(edited) - M(clean), where `new(name, activation)` gives the edited activation."""

    def edit(name, activation, length, _):
        at = where(positions, length, start)
        activation[at] = new(name, activation[at])

    return logit_difference(model, row, "clean", names, edit) - logit_difference(model, row)


def generate(model, prompt, vectors, alpha, steps):
    tokens, start = ids(model, prompt), len(ids(model, prompt))
    with hooked(model, vectors, lambda name, a: a[start - 1 :].add_(alpha * vectors[name])):
        for _ in range(steps):
            if (token := int(log_probabilities(model, tokens)[-1].argmax())) == model.tokenizer.eos_token_id:
                break
            tokens.append(token)
    return tokens[start:]
