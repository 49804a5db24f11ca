"""Turn prompts and answers into the token ids that a model sees."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pandas as pd

from circutils.errors import InputError, listing
from circutils.models import Model

Ids = tuple[int, ...]
_UNSPACED = (
    "CJK",
    "IDEOGRAPHIC",
    "HIRAGANA",
    "KATAKANA",
    "FULLWIDTH",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
)
_CHAT_DATE = datetime(2025, 1, 1)  # some templates print today's date, which would change results daily


@dataclass(frozen=True)
class Example:
    """One row of pairs, tokenised. `corrupt` is empty where a row has no corrupt prompt."""

    row: Any
    text: str  # the clean prompt as given to the tokenizer
    clean: Ids
    corrupt: Ids
    answers: tuple[Ids, ...] = ()
    distractors: tuple[Ids, ...] = ()


def tokenize(model: Model, pairs: pd.DataFrame, score: tuple[str, ...] = ()) -> list[Example]:
    """Tokenise each row, with those of `answer` and `distractor` that `score` names."""
    if not isinstance(model, Model):
        raise InputError(f"Expected a circutils model, not a {type(model).__name__}: call load_model first.")
    for name in score:
        if name not in pairs:
            raise InputError(f"The pairs have no {name!r} column: add one, or use a metric that needs none.")
        if len(empty := pairs.index[pairs[name].isna()]):
            raise InputError(f"The {name} is empty in rows {listing(empty)} (from 0): fill it in.")
    rows = zip(pairs.index, pairs.to_dict("records"), strict=True)
    examples = [_example(model, label, row, score) for label, row in rows]

    def length(e: Example) -> int:
        return max(len(e.clean), len(e.corrupt)) + max(map(len, e.answers + e.distractors), default=1) - 1

    if long := [e.row for e in examples if length(e) > model.max_tokens]:
        raise InputError(
            f"Rows {listing(long)} are over the limit of {model.max_tokens:,} tokens: shorten them."
        )
    if same := [e.row for e in examples if set(e.answers) & set(e.distractors)]:
        raise InputError(f"The answer is also the distractor in rows {listing(same)}: change one of them.")
    return examples


def _example(model: Model, label: Any, row: dict[str, Any], score: tuple[str, ...]) -> Example:
    clean, corrupt = _render(model, row["clean"]), _render(model, row.get("corrupt") or "")
    sides = [[row[name]] if isinstance(row[name], str) else list(row[name]) for name in score]
    if str(row.get("literal")).lower() != "true":
        sides = [[" " * _needs_space(clean, text) + text for text in side] for side in sides]
    prompt = encode(model, clean)
    # Most tokenizers join a space to the word after it, so a prompt's last space belongs to its answer.
    if clean.endswith(" ") and any(
        encode(model, clean + t)[: len(prompt)] != prompt for side in sides for t in side
    ):
        clean, corrupt = clean[:-1], corrupt.removesuffix(" ")
        prompt, sides = encode(model, clean), [[" " + text for text in side] for side in sides]
    scored = [tuple(dict.fromkeys(_continuation(model, clean, prompt, t) for t in side)) for side in sides]
    if not prompt or not all(ids for side in scored for ids in side):
        raise InputError(f"A prompt or answer in row {label} has no tokens: give it some text.")
    return Example(label, clean, prompt, encode(model, corrupt) if corrupt else (), *scored)


def _render(model: Model, text: str) -> str:
    if not (model.chat and text):
        return text
    return model.tokenizer.apply_chat_template(
        [{"role": "user", "content": text}],
        tokenize=False,
        add_generation_prompt=True,
        strftime_now=_CHAT_DATE.strftime,
    )


def encode(model: Model, text: str) -> Ids:
    """The tokenizer's own ids for rendered text, with a leading BOS added or removed if the model says so."""
    bos = model.tokenizer.bos_token
    written = model.chat or bool(bos and text.startswith(bos))  # the text brings its own special tokens
    ids = tuple(model.tokenizer.encode(text, add_special_tokens=not written, verbose=False))
    if model.bos is None:
        return ids
    start = (model.tokenizer.bos_token_id,)
    return start * model.bos + (ids[1:] if ids[:1] == start else ids)


def _needs_space(prompt: str, answer: str) -> bool:
    """Whether a person who typed `answer` without a space meant one before it."""
    last, first = prompt[-1], answer[0]
    if last.isspace() or not first.isalnum() or (last.isdigit() and first.isdigit()):
        return False
    if any(unicodedata.name(character, "").startswith(_UNSPACED) for character in (last, first)):
        return False
    if first.isdigit() and re.search(r"\d[.,:]$", prompt):
        return False
    ends_word = unicodedata.category(last)[0] in "LMN" or last in ".,:;!?)]%"
    return ends_word or re.search(r"\s(=+|[-=]>|[-+*/<>|→])$|\S[\"”]$", prompt[-4:]) is not None


def _continuation(model: Model, text: str, prompt: Ids, answer: str) -> Ids:
    """The answer's tokens after this prompt or, where the two would merge, after a line break."""
    for before, ids in ((text, prompt), ("\n", encode(model, "\n"))):
        joined = encode(model, before + answer)
        if joined[: len(ids)] == ids:
            return joined[len(ids) :]
    return tuple(model.tokenizer.encode(answer, add_special_tokens=False))


def token_ids(model: Model, words: Iterable[str]) -> list[int]:
    """Every id whose text is one of `words`, with or without a leading space. Fragments never count."""
    wanted = {words} if isinstance(words, str) else set(words)
    texts = model.tokenizer.backend_tokenizer.decode_batch([[i] for i in range(len(model.tokenizer))])
    return [i for i, text in enumerate(texts) if text.removeprefix(" ") in wanted]
