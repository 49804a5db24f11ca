"""Generators of standard tasks. Their templates and word lists are model-written."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from circutils.errors import InputError, choose
from circutils.io.pairs import read_pairs
from circutils.models.model import Model

_NAMES = """Adam Alice Amy Andrew Anna Ben Brian Carl Charles Daniel David Edward Emily Emma Eric Frank George Grace Harry
Helen Henry Jack James Jane Jason John Joseph Kate Kevin Laura Linda Lisa Lucy Mark Martin Mary Michael Paul Peter Rachel
Richard Robert Ruth Sam Sarah Simon Susan Thomas Tom William"""
_PLACES = "beach library market museum office park school station"
_THINGS = "book coin flower key letter map pencil ticket"
_IOI = [
    "When {0} and {1} arrived at the {place}, {2} handed a {thing} to",
    "After {0} and {1} left the {place}, {2} passed the {thing} to",
    "While {0} and {1} were waiting at the {place}, {2} offered a {thing} to",
]
_EVENTS = (
    "alliance blockade dispute drought dynasty expedition famine feud rebellion reign siege truce voyage war"
)
_WORDS = """apple bridge candle castle cloud copper desert engine forest garden glass hammer horse island jacket kitchen lemon
machine mirror mountain needle ocean orange paper planet rabbit river salt shadow silver stone sugar table tiger tower
valley violin wheel window winter"""
_PEOPLE = """actor artist author banker boy captain dancer doctor driver farmer friend girl guard judge lawyer manager nurse
officer painter parent pilot poet senator singer soldier student teacher writer"""
_LINKS = ["near", "behind", "beside", "with", "next to", "in front of"]
_VERBS = [("is", "are"), ("was", "were"), ("has", "have")]

Row = dict[str, Any]
Encode = Callable[[str], list[int]]


def _ioi(rng: random.Random, encode: Encode, every_name: bool = False) -> Row | None:
    """Wang et al. 2023: name the person who is not the subject. A third name corrupts the subject's second mention.

    That hides all that happens before it. With `every_name`, three new names stand in for all three mentions.
    """
    other, subject, *new = names = rng.sample(_NAMES.split(), 5 if every_name else 3)
    if len({len(encode(f" {name}")) for name in names}) > 1:
        return None
    template, group = rng.choice(_IOI), rng.choice(["ABB", "BAB"])
    fill = {"place": rng.choice(_PLACES.split()), "thing": rng.choice(_THINGS.split())}
    opening = (other, subject) if group == "ABB" else (subject, other)
    return {
        "clean": template.format(*opening, subject, **fill),
        "corrupt": template.format(*(new if every_name else (*opening, *new)), **fill),
        "answer": f" {other}",
        "distractor": f" {subject}",
        "group": group,
    }


def _agreement(rng: random.Random, encode: Encode) -> Row | None:
    """Linzen et al. 2016: a verb agrees with its subject, past a noun of either number. The subject's number flips."""
    subject, noun = rng.sample(_PEOPLE.split(), 2)
    number, link, verbs = rng.randrange(2), rng.choice(_LINKS), rng.choice(_VERBS)
    forms, noun = (subject, f"{subject}s"), noun + rng.choice(["", "s"])
    return {
        "clean": f"The {forms[number]} {link} the {noun}",
        "corrupt": f"The {forms[1 - number]} {link} the {noun}",
        "answer": f" {verbs[number]}",
        "distractor": f" {verbs[1 - number]}",
        "group": ("singular", "plural")[number],
        "subject": forms[number],
    }


def _greater_than(rng: random.Random, encode: Encode) -> Row | None:
    """Hanna et al. 2023: an end year must come after the start. The corrupt start is the century's year 01."""
    century, year, event = rng.randint(11, 17), rng.randint(2, 98), rng.choice(_EVENTS.split())
    start = encode(f" {century}")
    if any(encode(f" {century}{y:02}")[: len(start)] != start for y in (1, year)):
        return None  # a year that is a token of its own could not follow the century
    clean, corrupt = (
        f"The {event} went on from the year {century}{y:02} until the year {century}" for y in (year, 1)
    )
    ends = [f"{y:02}" for y in range(100)]
    group = "early" if year < 50 else "late"
    return {
        "clean": clean,
        "corrupt": corrupt,
        "answer": ends[year + 1 :],
        "distractor": ends[: year + 1],
        "group": group,
    }


def _induction(rng: random.Random, encode: Encode) -> Row | None:
    """Olsson et al. 2022: a list begins to repeat. In the corrupt prompt another of its words is repeated."""
    words = rng.sample(_WORDS.split(), 9)
    cue, other = rng.sample(range(0, 8, 2), 2)
    clean, corrupt = (f"Words: {' '.join(words)}. Again: {words[at]}" for at in (cue, other))
    answer, distractor = (f" {words[at + 1]}" for at in (cue, other))
    return {
        "clean": clean,
        "corrupt": corrupt,
        "answer": answer,
        "distractor": distractor,
        "group": "far" if cue < 4 else "near",
    }


TASKS: dict[str, Callable[[random.Random, Encode], Row | None]] = {
    "ioi": _ioi,
    "ioi-abc": partial(_ioi, every_name=True),
    "greater-than": _greater_than,
    "induction": _induction,
    "agreement": _agreement,
}


def task(name: str, model: Model, n: int = 400, *, seed: int = 0) -> pd.DataFrame:
    """`n` different pairs of one of `TASKS`, each aligned under the model's tokenizer."""
    choose("task", name, TASKS)

    def encode(text: str) -> list[int]:
        return model.tokenizer.encode(text, add_special_tokens=False)

    rng, rows = random.Random(seed), dict[str, Row]()
    for _ in range(100 * n):
        if (row := TASKS[name](rng, encode)) and len(encode(row["clean"])) == len(encode(row["corrupt"])):
            rows[row["clean"]] = row
        if len(rows) == n:
            return read_pairs(rows.values())
    raise InputError(
        f"Only {len(rows):,} different {name} pairs were found that suit this tokenizer: ask for fewer."
    )
