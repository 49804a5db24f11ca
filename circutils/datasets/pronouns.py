"""Contrastive items on the pronouns of German and French, as `read_contrastive` gives them, and news in context."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby, pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from circutils.datasets.sources import public, starter
from circutils.errors import choose
from circutils.methods.translation.items import read_contrastive, read_sentences

PRONOUNS = {"German": ("er", "sie", "es"), "French": ("il", "elle", "ils", "elles")}
_MARKUP = r"</?p>|<hon>|<hoff>"
_ARTICLES = {"German": {"m": "den ", "f": "die ", "n": "das "}, "French": {"m": "le ", "f": "la "}}


def _language(name: str) -> str:
    choose("language", name.title(), PRONOUNS)
    return name.title()


def _lines(*names: str) -> list[tuple[str, ...]]:
    """Line-aligned files, side by side. Only a line feed ends a line: subtitles hold other breaks."""
    texts = (public(name).read_bytes().decode().removesuffix("\n").split("\n") for name in names)
    return [tuple(line.strip() for line in row) for row in zip(*texts, strict=True)]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _key(*texts: str) -> tuple[str, ...]:
    return tuple("".join(_words(text)) for text in texts)


def _item(lines: list[tuple[str, ...]], language: str) -> dict[str, Any]:
    """From a line of source, target and the two contexts for each candidate, the reference first."""
    source, reference, before, given = lines[0]
    pairs = zip(_words(reference), _words(lines[1][1]), strict=False)
    pronoun = next((a for a, b in pairs if a != b and a in PRONOUNS[language]), "")
    context = {"source_context": [before], "target_context": [given]} if before and given else {}
    texts = {"source": source, "reference": reference, "contrastive": [line[1] for line in lines[1:]]}
    return (
        texts
        | context
        | {"pronoun": pronoun, "source_pronoun": "they" if pronoun in ("ils", "elles") else "it"}
    )


def _table(items: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Without the few items that no model could get right."""
    return read_contrastive(item for item in items if item["reference"] not in item["contrastive"])


def pronoun_templates(language: str) -> pd.DataFrame:
    """The starter set: 8 templates over 60 nouns, balanced by gender. An item's `document` is its noun."""
    language = _language(language)
    column, articles, items = language.lower(), _ARTICLES[language], []
    pronouns = dict(zip(articles, PRONOUNS[language], strict=False))
    templates = pd.read_csv(starter("pronouns/templates.csv")).to_dict("records")
    for noun in pd.read_csv(starter("pronouns/nouns.csv")).to_dict("records"):
        gender, word = noun[f"{column}_gender"], noun[column]
        phrase = ("l'" if language == "French" and word[0] in "aeiouyé" else articles[gender]) + word
        for template in templates:
            before, source = template["english"].format(noun=f"the {noun['english']}").split("|")
            given, pattern = template[column].replace("{noun}", phrase).split("|")
            texts = {
                g: pattern.format(pronoun=p.title() if pattern.startswith("{") else p)
                for g, p in pronouns.items()
            }
            items.append(
                {"source": source, "reference": texts.pop(gender), "contrastive": list(texts.values())}
                | {"source_context": before, "target_context": given, "document": noun["english"]}
                | {"pronoun": pronouns[gender], "antecedent": word, "noun": template[f"{column}_noun"]}
                | {
                    "source_pronoun": "it",
                    "source_antecedent": noun["english"],
                    "source_noun": template["english_noun"],
                }
                | {"distance": int(phrase in given)}
            )
    return read_contrastive(items)


def contrapro(annotations: str | PathLike[str] | None = None) -> pd.DataFrame:
    """ContraPro (Müller et al. 2018): German subtitles with one sentence of context.

    By default a third of the items, none of them neuter, have antecedents, distances and documents. `annotations`
    names the official `contrapro.json`, which has them for all.
    """
    files = (
        f"contrapro/ctx1/contrapro.{part}" for part in ("text.en", "text.de", "context.en", "context.de")
    )
    groups = []
    for _, same_source in groupby(_lines(*files), lambda line: (line[0], *line[2:])):
        # An item has three lines or, rarely, four. Two items on one sentence follow each other.
        lines = list(same_source)
        starts = [
            at for at, line in enumerate(lines) if (line == lines[0] if len(lines) % 3 else at % 3 == 0)
        ]
        groups += [lines[a:b] for a, b in pairwise([*starts, len(lines)])]
    items, waiting = [_item(lines, "German") for lines in groups], defaultdict(list)
    for item in items:
        waiting[_key(item["source"], item["reference"])].append(item)
    path = (
        Path(annotations).expanduser() if annotations else public("contrapro/modified_contrapro_subset.json")
    )
    for record in json.loads(path.read_bytes()):
        antecedent, wrong = (
            record["ref ante head"] or "",
            {_key(error["contrastive"]) for error in record["errors"]},
        )
        # A short sentence recurs after different contexts, and a long one with each of its pronouns.
        options = waiting[_key(record["src segment"], record["ref segment"])]
        options.sort(
            key=lambda item: (
                antecedent not in " ".join([*item.get("target_context", []), item["reference"]]),
                wrong != set(map(_key, item["contrastive"])),
            )
        )
        if options:
            options.pop(0).update(
                pronoun=record["ref pronoun"].lower(),
                antecedent=antecedent,
                source_antecedent=record["src ante head"],
                distance=record["ante distance"],
                document=record["document id"],
            )
    return _table(items)


def contracat() -> pd.DataFrame:
    """ContraCAT's gender templates (Stojanovski et al. 2020): German, with all three genders."""
    lines, items = _lines(*(f"contracat/gender/{name}.txt" for name in ("en", "de", "genders"))), []
    for at in range(0, len(lines), 3):
        (before, source), given = lines[at][0].split(" <SEP> "), lines[at][1].split(" <SEP> ")[0]
        texts, right = [line[1].split(" <SEP> ")[1] for line in lines[at : at + 3]], "mfn".index(lines[at][2])
        nouns = [text.split()[-1].rstrip(".") for text in (before, given)]
        items.append(
            {
                "source": source,
                "reference": texts.pop(right),
                "contrastive": texts,
                "distance": 1,
                "document": nouns[0],
            }
            | {
                "source_context": before,
                "target_context": given,
                "source_antecedent": nouns[0],
                "antecedent": nouns[1],
            }
            | {"source_pronoun": "it", "pronoun": PRONOUNS["German"][right]}
        )
    return _table(items)


def lcpt() -> pd.DataFrame:
    """LCPT (Lopes et al. 2020): French subtitles with one sentence of context.

    Where SCAT (Yin et al. 2021) marks the French words that translators used to choose the pronoun, the last one before
    it stands in for the antecedent. It need not be a noun, and there is no source antecedent. A `distance` of 2 means
    that it lies before the context.
    """
    lines = _lines(
        *(
            f"lcpt/OpenSubs.{part}"
            for part in ("current.src", "current.trg", "c1.context.src", "c1.context.trg")
        )
    )
    items = [_item(lines[at : at + 2], "French") for at in range(0, len(lines), 2)]
    by_text = defaultdict(list)
    for item in items:
        by_text[_key(item["source"], item["reference"])].append(item)
    for split in ("test", "valid"):
        for marked in _lines(
            *(f"scat/highlighted.{split}.{part}" for part in ("en", "fr", "context.en", "context.fr"))
        ):
            plain = _key(*(re.sub(_MARKUP, "", text) for text in marked))
            for item in by_text[plain[:2]]:
                if "source_context" in item and plain[2].endswith(_key(*item["source_context"])[0]):
                    _add_cue(item, marked[3], marked[1])
    return _table(items)


def _add_cue(item: dict[str, Any], before: str, sentence: str) -> None:
    text = f"{before} {sentence.rpartition('<p>')[0]}"
    cues = [cue for cue in re.finditer(r"(\w+)\W*<hoff>", text) if cue[1].lower() not in PRONOUNS["French"]]
    if cues:
        after, context = _key(
            re.sub(_MARKUP, "", text[cues[-1].start() : len(before)]), *item["target_context"]
        )
        item.update(
            antecedent=cues[-1][1], distance=0 if not after else 1 if len(after) <= len(context) else 2
        )


def ntrex(language: str, context: int = 3) -> pd.DataFrame:
    """NTREX-128 (Federmann et al. 2022): news sentences, each with up to `context` before it in its `document`."""
    code = {"German": "deu", "French": "fra"}[_language(language)]
    lines = _lines(
        "ntrex/newstest2019-src.eng.txt", f"ntrex/newstest2019-ref.{code}.txt", "ntrex/DOCUMENT_IDS.tsv"
    )
    rows = []
    for at, (source, reference, document) in enumerate(lines):
        before = [line for line in lines[max(0, at - context) : at] if line[2] == document]
        texts = {
            "source_context": [line[0] for line in before],
            "target_context": [line[1] for line in before],
        }
        rows.append({"source": source, "reference": reference, "document": document} | texts)
    return read_sentences(rows)
