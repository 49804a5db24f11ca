"""The rules that turn findings into a verdict, and the files that it saves."""

import math

import pandas as pd
import pytest

import circutils as cu
from circutils.results.checks import CHECKS, QUESTIONS
from circutils.results.verdicts import Finding
from circutils.stats import Estimate

HOSTILE = r"<script>50% of $x_1$ & \input{a}"


def finding(key, outcome):
    check = CHECKS[key]
    bound, inwards = (check.above, 0.01) if math.isfinite(check.above) else (check.below, -0.01)
    return {
        "holds": Finding.exactly(bound + inwards),
        "fails": Finding.exactly(bound - inwards, HOSTILE),
        "straddles": Finding(Estimate(bound, bound - 0.1, bound + 0.1)),
        "untested": Finding(note="No reason."),
        "owed": Finding(note="Refused.", owed=True),
    }[outcome]


def verdict(**outcomes):
    findings = {key: finding(key, outcomes.get(key.replace(" ", "_"), "holds")) for key in CHECKS}
    return cu.Verdict(findings, f"The circuit in {HOSTILE}", "On some pairs.", None, None, "logit_diff")


@pytest.mark.parametrize(
    ("outcomes", "overall"),
    [
        ({}, "passes"),
        (
            {
                "estimates_of_edges": "fails",
                "gap": "untested",
                "rewired": "untested",
                "other_model": "untested",
            },
            "passes",
        ),
        *(
            ({key: "fails"}, "fails")
            for key in ("accuracy", "gap", "sufficient", "error", "necessary", "matched")
        ),
        ({"accuracy": "straddles"}, "fails"),
        ({"sufficient": "straddles", "necessary": "fails"}, "fails"),
        ({"sufficient": "straddles", "minimal": "fails"}, "is not settled"),
        ({"necessary": "untested"}, "is not settled"),
        ({"accuracy": "untested", "gap": "untested"}, "is not settled"),
        ({"rewired": "fails", "minimal": "fails"}, "passes for its nodes only"),
        *(
            ({key: "fails"}, "passes with reservations")
            for key in ("minimal", "complete", "halves", "other_measure")
        ),
        ({"reversed": "straddles"}, "passes with reservations"),
        ({"other_model": "owed"}, "passes with reservations"),
    ],
    ids=str,
)
def test_the_overall_answer(outcomes, overall):
    assert verdict(**outcomes).overall == overall


def test_the_wording_of_a_claim_has_no_say(monkeypatch):
    expected = verdict(matched="fails").answers
    for key, check in CHECKS.items():
        monkeypatch.setitem(CHECKS, key, check._replace(claim="5. rewired", quantity=""))
    assert verdict(matched="fails").answers.equals(expected)


def test_the_card_names_reservations_gaps_and_next_steps():
    sections = verdict(minimal="fails", groups="untested", reversed="straddles").card.sections()
    assert list(sections) == ["Why", "Reservations", "Also holds", "Not tested", "What to do next"]
    assert [text.split(":")[0] for text in sections["Reservations"]] == [
        "It is padded",
        "It is unclear whether it holds with clean and corrupt swapped",
    ]
    assert len(sections["Not tested"]) == 1 and sections["What to do next"][0] == CHECKS["minimal"].advice


def test_saved_files_keep_their_form_and_users_text_stays_text(tmp_path):
    verdict(minimal="fails").save(tmp_path)
    table = pd.read_csv(tmp_path / "verdict.csv")
    assert list(table) == ["question", "answer"] and list(table.question) == [*QUESTIONS.values(), "Overall"]
    assert list(table.answer) == ["yes", "yes", "no", "yes", "yes", "yes", "passes with reservations"]
    page, paragraph, latex = (
        (tmp_path / f"verdict.{kind}").read_text(encoding="utf-8") for kind in ("html", "txt", "tex")
    )
    assert "<script" not in page and page.count("&lt;script&gt;") == 2
    assert "do not support that it is minimal" in paragraph and paragraph.count("\n") == 1
    assert r"50\% of \$x\_1\$ \& \textbackslash{}input\{a\}" in latex and latex.isascii()


def test_a_card_that_is_not_settled_says_what_is_missing():
    sections = verdict(accuracy="untested", gap="untested", estimates_of_edges="fails").card.sections()
    assert sections["Why"] == ["Essential checks could not be made.", "No reason."]
    assert "disagree" in sections["About the search"][0]
