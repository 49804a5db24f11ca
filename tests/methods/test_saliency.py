import pytest
import slow
import slow_edges
import tiny
import torch
from numpy.testing import assert_allclose

import circutils as cu

ROWS = tiny.pairs(4)


def slow_saliency(model, row, detach):
    """Each score of every head, from the model's own forward on one prompt."""
    clean, corrupt, (answer,), (distractor,) = (slow.ids(model, text) for text in row.values())
    heads, zs = cu.list_components(model, "heads"), []
    other = slow.activations(model, corrupt, heads)

    def tap(_, args):
        zs.append(args[0].detach().requires_grad_() if detach else args[0])
        return zs[-1]

    hooks = [slow.site(model, f"a{i}.h0")[0].register_forward_pre_hook(tap) for i in range(model.n_layers)]
    logits = model.module(input_ids=torch.tensor([clean])).logits[0, -1]
    for hook in hooks:
        hook.remove()
    gradients, same = (
        torch.autograd.grad(logits[answer] - logits[distractor], zs),
        torch.tensor(clean) == torch.tensor(corrupt),
    )
    for name in heads:
        g, z = (values[int(name[1])][0, :, slow.site(model, name)[2]].detach() for values in (gradients, zs))
        yield [float((g * (z - other[name]))[same].sum()), float(g[-1] @ z[-1]), float(g[-1].norm())]


@pytest.mark.parametrize("detach", [False, True])
def test_saliency_matches_plain_gradients(any_model, detach):
    found = cu.head_saliency(any_model, ROWS, "unchanged", detach=detach)
    expected = torch.tensor([list(slow_saliency(any_model, row, detach)) for row in ROWS]).permute(2, 1, 0)
    assert list(found) == ["eap", "gradact", "gradnorm"]
    assert_allclose([scores.per_pair for scores in found.values()], expected, atol=2e-4, rtol=1e-3)


def test_eap_at_all_positions_is_the_sum_over_a_heads_edges(model):
    rows = tiny.pairs(4, long_answers=True)
    nodes = cu.node_scores(cu.attribute_edges(model, rows, "eap")).to_series().filter(like=".h")
    assert_allclose(cu.head_saliency(model, rows)["eap"].to_series(), nodes, atol=1e-4)


@torch.no_grad()
def test_direct_logits_push_each_heads_output_through_the_frozen_norm(edge_model):
    found = cu.direct_logits(edge_model, ROWS)
    norm, head = edge_model.part("final_norm"), edge_model.module.get_output_embeddings()

    def spread(x):
        return (x - x.mean() * isinstance(norm, torch.nn.LayerNorm)).square().mean().sqrt()

    for at, row in enumerate(ROWS):
        run = slow_edges.Run(edge_model)
        run(slow.ids(edge_model, row["clean"]))
        for name in cu.list_components(edge_model, "heads"):
            out = run.outputs[name][0, -1]
            logits = (
                (head(norm(out)) - head(norm(0 * out))) * spread(out) / spread(run.inputs["logits"][0, -1])
            )
            logits /= getattr(edge_model.config, "logits_scaling", 1)
            expected = [logits[slow.ids(edge_model, row[side])[0]] for side in ("answer", "distractor")] + [
                logits.mean()
            ]
            assert_allclose(
                [scores.per_pair[at][name] for scores in found.values()], expected, atol=1e-3, rtol=1e-3
            )


def test_requests_without_an_answer_are_refused(model):
    with pytest.raises(cu.InputError, match="Rows 1 need one answer"):
        cu.direct_logits(model, [ROWS[0], ROWS[1] | {"answer": " New York"}])
    with pytest.raises(cu.InputError, match="KL has no gradient"):
        cu.head_saliency(model, ROWS, metric="kl")
