"""Indirect object identification (Wang et al. 2023)."""

import random
import re
from itertools import permutations, product

import pandas as pd

from circutils.datasets.sources import public
from circutils.errors import InputError, choose
from circutils.io.pairs import read_pairs

_FIFTHS = {"train": (0, 1, 2), "validation": (3,), "test": (4,)}


def ioi() -> pd.DataFrame:
    """The 1,000 pairs of Hanna et al. 2024, with the answers as text so that any model can score them."""
    pairs = read_pairs(public("ioi/gpt2.csv"))[["clean", "corrupt"]]
    # After the opening word, the indirect object is named once and the subject twice.
    names = [re.findall(r"(?<=\s)[A-Z][a-z]+", text) for text in pairs.clean]
    return pairs.assign(
        answer=[" " + min(found, key=found.count) for found in names],
        distractor=[" " + max(found, key=found.count) for found in names],
    )


def mib_ioi(split: str = "train", n: int = 1000, *, seed: int = 0) -> pd.DataFrame:
    """`n` different pairs like those of the MIB benchmark (Mueller et al. 2025), from its templates and words.

    The corrupt prompt names the other person a second time, so the answer flips. `"train"`, `"validation"` and
    `"test"` share no template and no name. MIB loads its models with `bos=True`.
    """
    choose("split", split, _FIFTHS)
    # Each template has a twin with "an", which none of the objects takes.
    templates = [text for text in _mib_list("templates") if " an {object}" not in text]
    templates, names = (
        [item for at, item in enumerate(items) if at % 5 in _FIFTHS[split]]
        for items in (templates, _mib_list("names"))
    )
    frames = {
        template.replace("{place}", place).replace("{object}", thing): template
        for template, place, thing in product(templates, _mib_list("places"), _mib_list("objects"))
    }
    texts = {template: [text for text in frames if frames[text] == template] for template in templates}
    couples = list(permutations(names, 2))
    if not 0 < n <= len(frames) * len(couples) // 4:
        raise InputError(f"Cannot draw {n:,} pairs: ask for 1 to {len(frames) * len(couples) // 4:,}.")
    rng, rows = random.Random(seed), dict[tuple[str, str, str], dict[str, str]]()
    while len(rows) < n:
        text, (first, second) = rng.choice(texts[rng.choice(templates)]), rng.choice(couples)
        subject, other = rng.sample([first, second], 2)
        rows[text, first, second] = {
            "clean": text.format(name_A=first, name_B=second, name_C=subject),
            "corrupt": text.format(name_A=first, name_B=second, name_C=other),
            "answer": f" {other}",
            "distractor": f" {subject}",
            "group": "ABB" if subject == second else "BAB",
        }
    return read_pairs(rows.values())


def _mib_list(name: str) -> list[str]:
    """The strings of one of MIB's lists. That of templates ends in a comma, so it is not JSON."""
    text = public(f"mib/{name}.json").read_text(encoding="utf-8")
    return list(dict.fromkeys(re.findall(r'"([^"]+)"', text)))
