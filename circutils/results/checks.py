"""What an audit asks of a circuit. The bounds are conventions, fixed before the benchmark that measures their error rates."""

import math
from enum import Enum, auto
from typing import NamedTuple

QUESTIONS = {
    1: "Can the model do the task?",
    2: "Do the estimates hold?",
    3: "Is it sufficient and necessary?",
    4: "Does it beat random circuits?",
    5: "Is it stable?",
    6: "Does it survive a change?",
}


class Weight(Enum):
    """What it means for the circuit if a check does not hold."""

    ESSENTIAL = auto()  # it fails
    WIRING = auto()  # it passes for its nodes only
    RESERVATION = auto()  # it passes with reservations
    CONTEXT = auto()  # nothing: the check is about the search


class Check(NamedTuple):
    question: int
    weight: Weight
    claim: str
    denial: str
    quantity: str  # that must lie within the bounds
    advice: str  # if it does not
    above: float = -math.inf
    below: float = math.inf

    @property
    def bound(self) -> str:
        if self.below == math.inf:
            return f"above {self.above:g}"
        return (
            f"under {self.below:g}" if self.above == -math.inf else f"from {self.above:g} to {self.below:g}"
        )


_OTHER_PAIRS = "Check the answers in the pre-flight table, or try a larger model."
_LARGER = (
    "Add parts, or search at a larger size. A faithfulness above 1 means that opposing parts are missing."
)
_EXACT = "Trust exact patching over the estimates, or let the audit learn its circuit."
_EACH_GROUP = "Audit each group by itself: they may be solved differently."
CHECKS = {
    "accuracy": Check(
        1,
        Weight.ESSENTIAL,
        "The model favours the answer",
        "The model does not favour the answer",
        "share of prompts",
        _OTHER_PAIRS,
        above=0.5,
    ),
    "gap": Check(
        1,
        Weight.ESSENTIAL,
        "Clean prompts score above corrupt ones",
        "Clean prompts do not score above corrupt ones",
        "gap",
        _OTHER_PAIRS,
        above=0,
    ),
    **{
        f"estimates of {kind}": Check(
            2,
            Weight.CONTEXT,
            f"Estimates agree with exact patching of {kind}",
            "Estimates and exact patching disagree",
            "correlation",
            _EXACT,
            above=0.5,
        )
        for kind in ("heads", "edges", "neurons")
    },
    "sufficient": Check(
        3,
        Weight.ESSENTIAL,
        "It is sufficient",
        "It is not sufficient",
        "faithfulness",
        _LARGER,
        above=0.8,
        below=1.2,
    ),
    "error": Check(
        3,
        Weight.ESSENTIAL,
        "It tracks single pairs",
        "It does not track single pairs",
        "error",
        _LARGER,
        below=0.5,
    ),
    "necessary": Check(
        3,
        Weight.ESSENTIAL,
        "It is necessary",
        "It is not necessary",
        "share lost beyond the controls' knockouts",
        "Look for the parts that carry the gap without it: random ones in its place matter as much.",
        above=0.25,
    ),
    "minimal": Check(
        3,
        Weight.RESERVATION,
        "It is minimal",
        "It is padded",
        "share of parts that can go",
        "Drop the parts that can go, and audit the rest.",
        below=0.05,
    ),
    "complete": Check(
        3,
        Weight.RESERVATION,
        "It is complete",
        "It is incomplete",
        "share of its error, taken as at least 0.06, that a few more parts remove",
        "Add the missing parts, and audit again.",
        below=0.5,
    ),
    "matched": Check(
        4,
        Weight.ESSENTIAL,
        "It beats matched random circuits",
        "Other parts of the same layers do as well",
        "share that do as well",
        "Search again, with more pairs or a larger size.",
        below=0.05,
    ),
    "rewired": Check(
        4,
        Weight.WIRING,
        "It beats rewired random circuits",
        "Other wirings of its nodes do as well",
        "share that do as well",
        "Report its nodes, and not its edges.",
        below=0.05,
    ),
    "halves": Check(
        5,
        Weight.RESERVATION,
        "Its parts matter alike on disjoint halves",
        "Its parts matter differently on disjoint halves",
        "overlap",
        "Add pairs, or make them more alike.",
        above=0.5,
    ),
    "groups": Check(
        5,
        Weight.RESERVATION,
        "Its parts matter alike in each group",
        "Its parts matter differently from group to group",
        "share of the ceiling",
        _EACH_GROUP,
        above=0.8,
    ),
    "worst group": Check(
        5,
        Weight.RESERVATION,
        "It works in its worst group",
        "It does not work in every group",
        "faithfulness",
        _EACH_GROUP,
        above=0.5,
    ),
    "small groups": Check(
        5,
        Weight.RESERVATION,
        "It works in the smallest groups",
        "It does not work in every group",
        "faithfulness",
        _EACH_GROUP,
        above=0.5,
    ),
    "found again": Check(
        5,
        Weight.RESERVATION,
        "A search on other pairs finds it again",
        "A search on other pairs finds another circuit",
        "overlap",
        "Report it as one of several circuits, or only the parts that recur.",
        above=0.5,
    ),
    "other measure": Check(
        6,
        Weight.RESERVATION,
        "It holds on a measure that it was not chosen by",
        "It does not hold on another measure",
        "faithfulness",
        "Claim it for this metric only, or search by the other measure.",
        above=0.5,
    ),
    "reversed": Check(
        6,
        Weight.RESERVATION,
        "It holds with clean and corrupt swapped",
        "It does not hold with clean and corrupt swapped",
        "faithfulness",
        "Look for backup parts, which do its work when it is removed.",
        above=0.5,
    ),
    "mean ablation": Check(
        6,
        Weight.RESERVATION,
        "It survives mean ablation",
        "It does not survive mean ablation",
        "faithfulness",
        "Claim it for this corruption only, or corrupt more of the prompt.",
        above=0.5,
    ),
    "other model": Check(
        6,
        Weight.RESERVATION,
        "It carries over to the other model",
        "It does not carry over to the other model",
        "faithfulness",
        "Audit the other model by itself.",
        above=0.5,
    ),
}
