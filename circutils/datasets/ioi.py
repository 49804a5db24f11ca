"""Indirect object identification (Wang et al. 2023)."""

import re

import pandas as pd

from circutils.datasets.sources import public
from circutils.io.pairs import read_pairs


def ioi() -> pd.DataFrame:
    """The 1,000 pairs of Hanna et al. 2024, with the answers as text so that any model can score them."""
    pairs = read_pairs(public("ioi/gpt2.csv"))[["clean", "corrupt"]]
    # After the opening word, the indirect object is named once and the subject twice.
    names = [re.findall(r"(?<=\s)[A-Z][a-z]+", text) for text in pairs.clean]
    return pairs.assign(
        answer=[" " + min(found, key=found.count) for found in names],
        distractor=[" " + max(found, key=found.count) for found in names],
    )
