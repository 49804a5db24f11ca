import slow
import tiny
import torch
from torch.testing import assert_close

import circutils as cu


def test_recorded_activations_match_hooks(any_model):
    prompts, names = [row["clean"] for row in tiny.pairs(4)], cu.list_components(any_model)
    expected = [slow.activations(any_model, slow.ids(any_model, prompt), names) for prompt in prompts]
    recorded, means = cu.record(any_model, prompts, positions="all"), cu.mean_activations(any_model, prompts)
    for name in names:
        assert_close(recorded[name], [run[name] for run in expected], atol=1e-4, rtol=1e-4)
        assert_close(
            means[name], torch.stack([run[name][-1] for run in expected]).mean(0), atol=1e-4, rtol=1e-4
        )


def test_results_keep_the_rows_labels_and_order(model):
    pairs = cu.read_pairs(tiny.pairs(8)).sample(5, random_state=0)
    values = cu.measure(model, pairs, batch_size=2)
    assert list(values.index) == list(pairs.index)
    assert_close(
        list(values), [slow.logit_difference(model, row) for _, row in pairs.iterrows()], atol=1e-4, rtol=0
    )
