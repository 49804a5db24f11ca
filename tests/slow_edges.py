"""The slow, obvious edge run: every destination gets a private input, and each is pushed through the whole
of the model's own module by hooks. One unpadded prompt at a time.
"""

import re
from contextlib import ExitStack
from functools import lru_cache

import slow
import torch


class Run:
    """`edit(destination, stream, outputs)` returns that destination's input. `outputs` fills as sources write."""

    def __init__(self, model, edit=lambda name, x, outputs: x, embedding=None):
        self.model, self.edit, self.embedding, self.outputs, self.inputs = model, edit, embedding, {}, {}

    def private(self, name, x):
        self.inputs[name] = self.edit(name, x, self.outputs).clone()
        return self.inputs[name]

    def __call__(self, ids):
        model = self.model
        with ExitStack() as stack:

            def before(module, function):
                def hook(_, args):
                    return args if (new := function(args[0])) is None else (new, *args[1:])

                stack.enter_context(module.register_forward_pre_hook(hook))

            def after(module, function):
                stack.enter_context(
                    module.register_forward_hook(lambda m, args, out: function(m, args[0], out))
                )

            for layer, block in enumerate(model.part("blocks")):
                self.hook_block(layer, block, before, after)
            before(model.part("blocks")[0], self.start)
            before(model.part("final_norm"), lambda x: self.private("logits", x))
            return model.module(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)

    def start(self, x):
        self.outputs["input"] = (x if self.embedding is None else self.embedding).detach().requires_grad_()
        return self.outputs["input"]

    def hook_block(self, layer, block, before, after):
        model, modules, streams = self.model, dict(block.named_modules()), {}
        heads, width = model.n_heads, model.head_width
        groups = getattr(model.config, "num_key_value_heads", heads)

        scale = getattr(model.config, "residual_multiplier", 1)

        def find(*names):
            return next((modules[name] for name in names if name in modules), None)

        norm = find("ln_1", "input_layernorm")
        mlp_norm = find("ln_2", "pre_feedforward_layernorm", "post_attention_layernorm") or norm
        post_norm = find("post_attention_layernorm") if find("pre_feedforward_layernorm") else None
        before(norm, lambda x: streams.update(attention=x))
        before(mlp_norm, lambda x: streams.update(mlp=x))
        before(block.mlp, lambda _: mlp_norm.forward(self.private(f"m{layer}", streams["mlp"])))
        after(
            slow.site(model, f"m{layer}")[0],
            lambda m, x, out: self.outputs.update({f"m{layer}": scale * out}),
        )

        def project(name):
            def hook(module, x, out):
                slots = []
                for at in range(out.shape[-1] // width):
                    if name.endswith(("c_attn", "qkv_proj")):
                        kind, head = (
                            ("q", at) if at < heads else ("kv"[(at - heads) // groups], (at - heads) % groups)
                        )
                    else:
                        kind, head = ("qkv"[at % 3], at // 3) if name.endswith("value") else (name[-6], at)
                    unit = "h" if kind == "q" or groups == heads else "kv"
                    private = self.private(f"a{layer}.{unit}{head}<{kind}>", streams["attention"])
                    slots.append(module.forward(norm.forward(private))[..., at * width : (at + 1) * width])
                return torch.cat(slots, -1)

            return hook

        for name, module in modules.items():
            if re.search(r"(c_attn|[qkv]_proj|query_key_value)$", name):
                after(module, project(name))

        def split(module, z, out):
            for head in range(heads):
                alone = z * (torch.arange(z.shape[-1]) // width == head)
                written = module.forward(alone) - module.forward(0 * z)
                if post_norm:
                    written = (
                        written
                        * (1 + post_norm.weight)
                        / (out.square().mean(-1, keepdim=True) + post_norm.eps).sqrt()
                    )
                self.outputs[f"a{layer}.h{head}"] = scale * written

        after(slow.site(model, f"a{layer}.h0")[0], split)


def outputs(model, ids):
    return _outputs(model, tuple(ids))


@lru_cache
@torch.no_grad()
def _outputs(model, ids):
    run = Run(model)
    run(ids)
    return run.outputs


def sequences(model, row):
    """For the answer and the distractor: its sign, its tokens, and both prompts followed by all but its last."""
    for sign, text in ((1, row["answer"]), (-1, row["distractor"])):
        answer = slow.ids(model, text)
        yield sign, answer, *(slow.ids(model, row[side]) + answer[:-1] for side in ("clean", "corrupt"))


def score(table, answer):
    return table[range(-len(answer), 0), answer].sum()


@torch.no_grad()
def metric(model, row, missing, absent=lambda corrupt: corrupt):
    """The logit difference with the edges in `missing` carrying `absent(corrupt outputs)`."""
    total = 0.0
    for sign, answer, clean, corrupt in sequences(model, row):
        other = absent(outputs(model, corrupt))

        def edit(name, x, written, other=other):
            return x + sum(other[u] - z for u, z in written.items() if f"{u}->{name}" in missing)

        total += sign * float(score(Run(model, edit)(clean), answer))
    return total


def attribution(model, row, edges, alphas):
    scores = dict.fromkeys(edges, 0.0)
    for sign, answer, clean, corrupt in sequences(model, row):
        z, other = outputs(model, clean), outputs(model, corrupt)
        for alpha in alphas:
            run = Run(model, embedding=other["input"] + alpha * (z["input"] - other["input"]))
            value = sign * score(run(clean), answer)
            gradients = dict(
                zip(run.inputs, torch.autograd.grad(value, list(run.inputs.values())), strict=True)
            )
            for edge in edges:
                u, v = edge.split("->")
                scores[edge] += float(((z[u] - other[u]).detach() * gradients[v]).sum()) / len(alphas)
    return list(scores.values())
