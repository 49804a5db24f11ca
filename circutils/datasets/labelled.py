"""Labelled text in several languages, for the study of circuit tuning. Each table has a `label` and a `split`."""

import csv
import json

import numpy as np
import pandas as pd

from circutils.datasets.sources import PUBLIC, public
from circutils.errors import unknown

_CODES = {
    "xnli": {"english": "en", "spanish": "es", "thai": "th", "vietnamese": "vi", "chinese": "zh"},
    "sib200": {"english": "eng_Latn", "indonesian": "ind_Latn"},
    "nusax": {name.split("/")[1]: name.split("/")[1] for name in PUBLIC if name.startswith("nusax")},
}


def _code(collection: str, language: str) -> str:
    if language.lower() not in _CODES[collection]:
        raise unknown(f"language of {collection}", language, _CODES[collection])
    return _CODES[collection][language.lower()]


def nusax(language: str) -> pd.DataFrame:
    """NusaX sentiment (Winata et al. 2023): 400 `discovery`, 100 `tuning`, 100 `valid` and 400 `test` rows of `text`.

    A row's translations have the same index and split in every language.
    """
    folder = f"nusax_senti/{_code('nusax', language)}"
    train, valid, test = (
        pd.read_csv(public(f"{folder}/{name}.csv"), index_col="id") for name in ("train", "valid", "test")
    )
    parts = {"discovery": train[:400], "tuning": train[400:], "valid": valid, "test": test}
    return pd.concat(part.assign(split=split) for split, part in parts.items())


def xnli(language: str) -> pd.DataFrame:
    """`premise` and `hypothesis` from XNLI's dev set (Conneau et al. 2018), split like `nusax`.

    The three rows that share a premise stay together, so the splits have 402, 102, 102 and 402 rows.
    """
    path, names = public(f"xnli/dev-{_code('xnli', language)}.tsv"), ["premise", "hypothesis", "label"]
    table = pd.read_csv(path, sep="\t", names=names, quoting=csv.QUOTE_NONE, keep_default_na=False)
    triples = np.random.default_rng(0).permutation(len(table) // 3)[:336]
    splits = np.repeat(["discovery", "tuning", "valid", "test"], [402, 102, 102, 402])
    return table.iloc[(3 * triples[:, None] + np.arange(3)).ravel()].assign(split=splits)


def sib200(language: str) -> pd.DataFrame:
    """SIB-200 topics (Adelani et al. 2023) in English or Indonesian: 99 `valid` and 204 `test` rows of `text`."""
    parts = [
        pd.read_csv(public(f"sib200/{_code('sib200', language)}/{name}.tsv"), sep="\t", index_col=0).assign(
            split=split
        )
        for split, name in {"valid": "dev", "test": "test"}.items()
    ]
    return (
        pd.concat(parts)
        .rename(columns={"category": "label"})
        .replace({"label": {"science/technology": "science"}})
    )


def emot() -> pd.DataFrame:
    """The 440 `test` rows of EmoT (Saputri et al. 2018, in IndoNLU): Indonesian tweets, as `text`, with five emotions."""
    return (
        pd.read_csv(public("emot/test_preprocess.csv")).rename(columns={"tweet": "text"}).assign(split="test")
    )


def indonesian_wikipedia() -> pd.Series:
    """The distinct paragraphs of TyDi QA's Indonesian dev set (Clark et al. 2020)."""
    articles = json.loads(public("tydiqa/tydiqa.goldp.id.dev.json").read_bytes())["data"]
    return pd.Series(
        list({p["context"]: None for article in articles for p in article["paragraphs"]}), name="text"
    )
