import random
from itertools import permutations

import pytest
import tiny

import circutils as cu


@pytest.mark.parametrize("seed", range(20))
def test_no_held_out_prompt_is_seen_in_selection(seed):
    rng = random.Random(seed)
    couples = rng.choices(list(permutations(tiny.WORDS, 2)), k=rng.choice([8, 30, 300]))
    first, second = cu.split_pairs([{"clean": a, "corrupt": b} for a, b in couples], fraction=0.8, seed=seed)
    assert len(first) and len(second) and not set(second.clean) & {*first.clean, *first.corrupt}
    left_out = [pair for at, pair in enumerate(couples) if at not in first.index and at not in second.index]
    assert all(corrupt in set(second.clean) for _, corrupt in left_out)


def test_a_common_baseline_links_nothing():
    first, second = cu.split_pairs([{"clean": word, "corrupt": "nothing"} for word in tiny.WORDS * 2])
    assert len(first) == len(second) == 20 and not set(first.clean) & set(second.clean)


@pytest.mark.parametrize("seed", range(6))
def test_whole_groups_are_split_by_their_sizes(seed):
    rows = [
        {"clean": f"a {n}", "corrupt": f"b {n}", "group": "small" if n < 8 else "large"} for n in range(60)
    ]
    first, _ = cu.split_pairs(rows, fraction=0.8, by_group=True, seed=seed)
    assert set(first.group) == {"large"}
