"""Claims over several runs."""

import pandas as pd

import circutils as cu
from circutils.results.summaries import add_least_favourable, headline


def test_a_claim_holds_only_if_it_does_in_every_testable_run_and_a_missing_one_is_shown():
    runs = []
    for first, second, testable in [(3, 3, True), (2, -1, True), (-5, -5, False)]:
        own = cu.Claims()
        own.add("It helps (gain > 0)", "yes", first, above=0, testable=testable)
        own.add("It helps a lot", "yes", second, above=0, testable=testable)
        runs.append(own.to_frame())
    claims = cu.Claims()
    add_least_favourable(claims, pd.concat(runs), {"It helps": 0, "It helps a lot": 0, "It was reworded": 0})
    assert list(claims.to_frame().verdict) == ["supported", "not supported", "not testable"]
    assert list(claims.to_frame().value[:2]) == [2, -1]
    assert headline(claims, ["It helps"], "gains").to_numpy().tolist() == [
        ["It helps (gain > 0)", "supported", "gains"]
    ]
