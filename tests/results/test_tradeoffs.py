"""Choosing rates, and pooling fine-tunes."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from circutils.results.tradeoffs import UNTUNED, Tradeoff

COLUMNS = ["method", "rate", "seed", "target", "measure", "item", "value"]


def validated(accuracies):
    rows = [(*setting, 0, "Thai", "validation", 0, value) for setting, value in accuracies.items()]
    return Tradeoff(pd.DataFrame(rows, columns=COLUMNS))


def test_each_method_gets_its_lowest_rate_that_reaches_the_shared_level():
    circuit = {("circuit", 1): 0.4, ("circuit", 2): 0.6, ("circuit", 3): 0.6}
    found = validated({UNTUNED: 0.4} | circuit | {("full", 1): 0.5, ("full", 2): 0.7, ("full", 3): 0.9})
    assert found.matched("circuit", "full") == (("circuit", 2), ("full", 2))
    assert (found.best("circuit"), found.best("full")) == (("circuit", 2), ("full", 3))


@pytest.mark.parametrize("full", [{("full", 1): 0.4}, {}])
def test_nothing_is_matched_with_a_method_that_does_not_transfer_or_did_not_run(full):
    found = validated({UNTUNED: 0.4, ("circuit", 1): 0.9} | full)
    assert np.isnan(found.estimate("validation", *found.matched("circuit", "full")).value)


def test_a_lead_is_the_plain_difference_of_means_over_targets_and_tasks():
    levels = [
        ["circuit", "full"],
        [0.1, 0.2],
        range(3),
        ["Thai", "Chinese"],
        ["loss: a", "loss: b", "lost"],
        range(9),
    ]
    rows = pd.DataFrame(product(*levels), columns=COLUMNS[:-1])
    rows["value"] = np.random.default_rng(0).random(len(rows))
    means = rows[rows.measure != "lost"].groupby(["method", "rate"]).value.mean()
    lead = Tradeoff(rows).estimate("loss", ("circuit", None), ("full", 0.2))
    assert lead.value == pytest.approx(means["circuit"].mean() - means["full", 0.2])
    assert lead.low < lead.value < lead.high


def test_translations_of_a_sentence_do_not_narrow_the_interval():
    thai = pd.DataFrame([("full", 1, 0, "Thai", "source", i, i % 2) for i in range(20)], columns=COLUMNS)
    both = pd.concat([thai, thai.assign(target="Chinese")])
    assert Tradeoff(both).estimate("source", ("full", 1)) == Tradeoff(thai).estimate("source", ("full", 1))
