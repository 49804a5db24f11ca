"""Tokenise items for one model and language, and find the tokens of each pronoun and antecedent."""

import re
from collections.abc import Sequence, Set
from difflib import SequenceMatcher
from typing import Any

import pandas as pd

from circutils.engine.tokens import Ids, shared_length
from circutils.errors import InputError, choose, listing
from circutils.io.tables import Table
from circutils.methods.translation.items import read_sentences
from circutils.models.model import Model, expect_translator

_CODES = {"German": ("de", "deu_Latn"), "French": ("fr", "fra_Latn")}
_WORD = re.compile(r"\w+")


def align(
    model: Model,
    items: Table,
    language: str,
    context: int | Sequence[int] = 1,
    *,
    until: str = "end",
    separator: str = "",
    skip_first: bool = False,
) -> pd.DataFrame:
    """The items with their token ids from English into `language`, and the positions of their words.

    Up to `context` sentences come before each side's own, each followed by `separator` and a space. Candidates are
    scored to their `"end"`, or only until their `"pronoun"`, and without their first token if `skip_first`.

    The columns `S_P`, `S_C`, `T_P` and `T_C` hold the positions of the pronoun and antecedent in the source and in
    each candidate. The pronoun is the last occurrence that every contrastive replaces; the antecedent is the first
    in its sentence, and in the target it must come before the pronoun. A word that is absent, or does not consist
    of whole tokens, has no positions.
    """
    expect_translator(model)
    choose("language", language.title(), _CODES)
    choose("value of until", until, ("end", "pronoun"))
    table, (source, target) = read_sentences(items), _sides(model, language.title(), f"{separator} ")
    sizes = pd.Series(context, table.index)
    if (sizes < 0).any():
        raise InputError("context counts the sentences before: make it 0 or more.")
    uneven = table.source_context.map(len).clip(upper=sizes) != table.target_context.map(len).clip(
        upper=sizes
    )
    if uneven.any():
        raise InputError(
            f"Rows {listing(table.index[uneven])} have more sentences of context in one language than in the other: "
            "give source_context and target_context the same number of lines."
        )
    source.nouns = {word.lower() for word in (*table.source_antecedent, *table.source_noun)}
    target.nouns = {word.lower() for word in (*table.antecedent, *table.noun)}
    rows = [
        _row(source, target, item, size, until, skip_first)
        for item, size in zip(table.itertuples(), sizes, strict=True)
    ]
    found = pd.DataFrame(rows, table.index)
    lengths = [max(map(len, (a, *b))) for a, b in zip(found.source_ids, found.target_ids, strict=True)]
    if long := [label for label, n in zip(table.index, lengths, strict=True) if n > model.max_tokens]:
        raise InputError(
            f"Rows {listing(long)} are over the limit of {model.max_tokens:,} tokens: shorten them."
        )
    # Reading an aligned table again puts its column names in lower case.
    return table.drop(columns=found.columns.str.lower(), errors="ignore").join(found)


class _Side:
    """How one language's text becomes tokens: `tags`, then `opening` and the sentences, then the end token."""

    def __init__(self, tokenizer: Any, argument: str, tags: Sequence[str], opening: str, joint: str) -> None:
        self.tokenizer, self.argument, self.opening, self.joint = tokenizer, argument, opening, joint
        self.tags: Ids = tuple(tokenizer.convert_tokens_to_ids(list(tags)))
        self.nouns: Set[str] = set()

    def encode(self, text: str) -> Ids:
        options = {self.argument: text, "add_special_tokens": False, "verbose": False}
        return self.tags + tuple(self.tokenizer(**options)["input_ids"])


def _sides(model: Model, language: str, joint: str) -> tuple[_Side, _Side]:
    tokenizer, kind, (short, long) = model.tokenizer, model.config.model_type, _CODES[language]

    def tag(*spellings: str) -> list[str]:
        return [t for t in spellings if tokenizer.convert_tokens_to_ids(t) != tokenizer.unk_token_id][:1]

    opening, source, target, able = f"translate English to {language}: " * (kind == "t5"), [], [], True
    if kind == "m2m_100":
        source, target = tag("__en__", "eng_Latn"), tag(f"__{short}__", long)
        able = bool(source and target)
    elif kind == "marian":  # only a model with several target languages has tags
        source = tag(f">>{short}<<", f">>{long[:3]}<<")
        able = bool(source) or getattr(tokenizer, "target_lang", None) in (None, short, long[:3])
    if not able:
        raise InputError(
            f"{model.name} does not translate English into {language}: choose a model that does."
        )
    argument = "text_target" if kind == "marian" else "text"  # the others have one vocabulary
    return _Side(tokenizer, "text", source, opening, joint), _Side(tokenizer, argument, target, "", joint)


class _Text:
    def __init__(self, side: _Side, sentences: Sequence[str]) -> None:
        self.side, self.sentences, self.text = side, sentences, side.opening + side.joint.join(sentences)
        self.starts = [
            len(side.opening + side.joint.join([*sentences[:i], ""])) for i in range(len(sentences))
        ]
        self.ids = (*side.encode(self.text), side.tokenizer.eos_token_id)

    def before(self, end: int) -> int | None:
        """How many tokens lie before a character, or None if one runs across it. Not every tokenizer has offsets."""
        ids = self.side.encode(self.text[:end].rstrip())
        return len(ids) if self.ids[: len(ids)] == ids else None

    def tokens(self, match: re.Match[str] | None, back: int = 0) -> Ids:
        """The positions of a word that was matched in the sentence `back` before the last."""
        if match is None:
            return ()
        first, end = (self.before(self.starts[-1 - back] + at) for at in match.span())
        return () if first is None or end is None else tuple(range(first, end))

    def matches(self, word: str, back: int = 0) -> list[re.Match[str]]:
        return (
            list(re.finditer(rf"(?<!\w){re.escape(word)}(?!\w)", self.sentences[-1 - back], re.I))
            if word
            else []
        )

    def antecedent(self, word: str, distance: float) -> Ids:
        for back in range(len(self.sentences)):
            if (pd.isna(distance) or back == distance) and (found := self.matches(word, back)):
                return self.tokens(found[0], back)
        return ()

    def others(self, antecedent: str, taken: Set[int], end: int) -> tuple[Ids, list[Ids]]:
        """Before `end` and outside `taken`: the positions of all the sentences' tokens, and of each other noun."""
        free = tuple(i for i in range(self.before(self.starts[0]) or 0, end) if i not in taken)
        nouns = [
            self.tokens(match, back)
            for back, sentence in enumerate(reversed(self.sentences))
            for match in _WORD.finditer(sentence)
            if antecedent and match[0].lower() in self.side.nouns and match[0].lower() != antecedent.lower()
        ]
        return free, [noun for noun in nouns if noun and set(noun) <= set(free)]


def _row(source: _Side, target: _Side, item: Any, size: int, until: str, skip_first: bool) -> dict[str, Any]:
    size = min(size, len(item.source_context))
    before, given = (lines[len(lines) - size :] for lines in (item.source_context, item.target_context))
    english, sentences = _Text(source, [*before, item.source]), [item.reference, *item.contrastive]
    texts = [_Text(target, [*given, sentence]) for sentence in sentences]
    s_p = english.tokens(next(reversed(english.matches(item.source_pronoun)), None))
    s_c = english.antecedent(item.source_antecedent, item.distance)
    t_p = [text.tokens(match) for text, match in zip(texts, _replaced(sentences, item.pronoun), strict=True)]
    t_p = t_p if all(t_p) else [()] * len(texts)
    t_c = [text.antecedent(item.antecedent, item.distance) for text in texts]
    t_c = t_c if all(c and p and c[-1] < p[0] for c, p in zip(t_c, t_p, strict=True)) else [()] * len(texts)
    shared = min(shared_length([text.ids for text in texts]), *(p[0] if p else 0 for p in t_p))
    s_others = english.others(item.source_antecedent, {*s_p, *s_c}, len(english.ids) - 1)
    t_others = texts[0].others(item.antecedent, set(t_c[0]), shared)
    ends = [p[-1] + 1 if p and until == "pronoun" else None for p in t_p]
    return {
        "context": size,
        "source_ids": english.ids,
        "target_ids": tuple(text.ids[:end] for text, end in zip(texts, ends, strict=True)),
        "given_ids": target.encode(texts[0].text[: texts[0].starts[-1]].rstrip()),
        "unscored": max(len(target.tags), skip_first),
        **{"S_P": s_p, "S_C": s_c, "T_P": tuple(t_p), "T_C": tuple(t_c)},
        **dict(zip(("S_others", "S_nouns", "T_others", "T_nouns"), (*s_others, *t_others), strict=True)),
    }


def _replaced(sentences: Sequence[str], pronoun: str) -> Sequence[re.Match[str] | None]:
    """The pronoun in the reference, and the word that stands for it in each contrastive."""
    matches = [list(_WORD.finditer(sentence)) for sentence in sentences]
    reference, *others = ([match[0].lower() for match in found] for found in matches)
    swaps = []
    for words in others:
        blocks: Any = [("replace", 0, len(words), 0, len(words))]
        if len(words) != len(reference):
            blocks = SequenceMatcher(None, reference, words, autojunk=False).get_opcodes()
        pairs = [(a + i, c + i) for _, a, b, c, d in blocks if b - a == d - c for i in range(b - a)]
        swaps.append({i: j for i, j in pairs if reference[i] != words[j]})
    slots = [i for i in range(len(reference)) if others and all(i in swap for swap in swaps)]
    # Without a named pronoun, only a single replaced word is certain to be it.
    slots = [i for i in slots if reference[i] == pronoun.lower()] if pronoun else slots * (len(slots) == 1)
    if not slots:
        return [None] * len(sentences)
    return [found[at] for found, at in zip(matches, [slots[-1], *(s[slots[-1]] for s in swaps)], strict=True)]


def aligned_rows(model: Model, items: pd.DataFrame) -> pd.DataFrame:
    """`items`, if they came from `align`."""
    expect_translator(model)
    if not isinstance(items, pd.DataFrame) or "target_ids" not in items:
        raise InputError(
            "A translation model takes aligned items: call circutils.align(model, items, language) first."
        )
    if items.empty or not items.index.is_unique:
        raise InputError(
            "The items are empty or repeat an index: pass some rows, each with a label of its own."
        )
    return items
