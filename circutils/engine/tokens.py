"""Turn prompts and answers into the token ids that a model sees."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from typing import Any

import pandas as pd

from circutils.errors import InputError, listing
from circutils.io.pairs import TOKEN_ID, Prompts, as_messages, read_pairs
from circutils.io.tables import refuse_empty
from circutils.models.model import Model, expect_decoder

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
_OPENING = re.compile(
    r"""[-+−±~<>]\W?\d  # a signed number
      | \.\d
      | [(\[{<"“„«‘¿¡\#@]+[-+$]?\w  # a bracket, quote or tag, and then a word
      | '\S.*'$  # a quoted word, unlike 's
    """,
    re.VERBOSE,
)
# Some chat templates print today's date, which would change results daily.
_TODAY, _CHAT_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""), datetime(2025, 1, 1)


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
    expect_decoder(model)
    for name in score:
        if name not in pairs:
            raise InputError(f"The pairs have no {name!r} column: add one, or use a metric that needs none.")
        refuse_empty(pairs[name].isna())
    rows = zip(pairs.index, pairs.to_dict("records"), strict=True)
    examples = [_example(model, label, row, score) for label, row in rows]
    known = model.config.vocab_size
    if beyond := [
        e.row for e in examples if max(chain(e.clean, e.corrupt, *e.answers, *e.distractors)) >= known
    ]:
        raise InputError(
            f"Rows {listing(beyond)} have a token beyond the {known:,} that {model.name} has embeddings for: "
            "use its own tokenizer's tokens, or resize its embeddings."
        )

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
    (clean, chat), (corrupt, corrupt_chat) = (
        _render(model, row.get(side) or "") for side in ("clean", "corrupt")
    )
    sides = [[row[name]] if isinstance(row[name], str) else list(row[name]) for name in score]
    literal = str(row.get("literal")).lower() == "true"
    if not literal:
        sides = [[_as_meant(clean, text) for text in side] for side in sides]
    texts = [text for side in sides for text in side if not TOKEN_ID.fullmatch(text)]
    prompt = _encode(model, clean, chat)
    # Most tokenizers join a space to the word after it, so a prompt's last space belongs to its answer.
    if clean.endswith(" ") and any(_encode(model, clean + t, chat)[: len(prompt)] != prompt for t in texts):
        clean, corrupt = clean[:-1], corrupt.removesuffix(" ")
        prompt = _encode(model, clean, chat)
        sides = [[" " * (text in texts) + text for text in side] for side in sides]
    elif not literal and _ends_in_one_space(corrupt) and any(text.startswith(" ") for text in texts):
        corrupt = corrupt[:-1]
    scored = [
        tuple(dict.fromkeys(_continuation(model, clean, prompt, t, chat) for t in side)) for side in sides
    ]
    if not prompt or not all(ids for side in scored for ids in side):
        raise InputError(f"A prompt or answer in row {label} has no tokens: give it some text.")
    return Example(label, clean, prompt, _encode(model, corrupt, corrupt_chat) if corrupt else (), *scored)


def prompt_ids(model: Model, text: str) -> Ids:
    return _encode(model, *_render(model, text))


def _render(model: Model, text: str) -> tuple[str, bool]:
    """A prompt as the tokenizer gets it, and whether a chat template has written its special tokens."""
    messages = as_messages(text) or ([{"role": "user", "content": text}] if model.chat and text else None)
    if not messages:
        return text, False
    if not model.tokenizer.chat_template:
        raise InputError(f"{model.name} has no chat template for these messages: give plain text instead.")
    prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
    template = _TODAY.sub(
        lambda call: repr(_CHAT_DATE.strftime(call[2])), model.tokenizer.get_chat_template()
    )
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    return model.tokenizer.apply_chat_template(messages, **options) + prefill, True


def _encode(model: Model, text: str, chat: bool = False) -> Ids:
    """The tokenizer's own ids for rendered text, with a leading BOS added or removed if the model says so."""
    bos = model.tokenizer.bos_token
    written = chat or bool(bos and text.startswith(bos))  # the text brings its own special tokens
    ids = tuple(model.tokenizer.encode(text, add_special_tokens=not written, verbose=False))
    if model.bos is None:
        return ids
    start = (model.tokenizer.bos_token_id,)
    return start * model.bos + (ids[1:] if ids[:1] == start else ids)


def _ends_in_one_space(prompt: str) -> bool:
    return re.search(r"\S $", prompt[-2:]) is not None


def _as_meant(prompt: str, answer: str) -> str:
    """The answer with one space before it if it opens a word, and no stray one after it."""
    if TOKEN_ID.fullmatch(answer) or not answer.strip():
        return answer
    answer = answer.rstrip(" \t\xa0")
    if _ends_in_one_space(prompt) and re.match(r" \S", answer):
        return answer[1:]
    return " " * _needs_space(prompt, answer) + answer


def _opens_word(answer: str) -> bool:
    """True of `Paris`, `-3`, `$5`, `(A)` and `+`. False of `.`, `,`, `'s`, `-like` and `(`."""
    first = answer[0]
    if first.isalnum() or unicodedata.category(first) == "Sc":  # a currency
        return True
    if len(answer) == 1:
        return first == "-" or (unicodedata.category(first) in ("Sm", "So") and first not in "°™®")
    return _OPENING.match(answer) is not None


def _needs_space(prompt: str, answer: str) -> bool:
    """Whether a person who typed `answer` without a space meant one before it."""
    last, first = prompt[-1], answer[0]
    if last.isspace() or not _opens_word(answer):
        return False
    if last.isdigit() and re.match(r"[-.]?\d", answer):  # a number or a range goes on
        return False
    if any(unicodedata.name(character, "").startswith(_UNSPACED) for character in (last, first)):
        return False
    if first.isdigit() and re.search(r"\d[.,:]$", prompt):
        return False
    ends_word = unicodedata.category(last)[0] in "LMN" or last in ".,:;!?)]%"
    return ends_word or re.search(r"\s(=+|[-=]>|[-+*/<>|→])$|\S[\"”]$", prompt[-4:]) is not None


def _continuation(model: Model, text: str, prompt: Ids, answer: str, chat: bool) -> Ids:
    """The answer's tokens after this prompt or, where the two would merge, after a line break."""
    if given := TOKEN_ID.fullmatch(answer):
        return (int(given[1]),)
    for before, ids in ((text, prompt), ("\n", _encode(model, "\n", chat))):
        joined = _encode(model, before + answer, chat)
        if joined[: len(ids)] == ids:
            return joined[len(ids) :]
    return tuple(model.tokenizer.encode(answer, add_special_tokens=False))


def preflight(model: Model, pairs: Prompts) -> pd.DataFrame:
    """What will be scored in each pair: its lengths, whether they align, where it differs, and its answers.

    Tokens are separated by `|`. Position-wise methods and edges need `aligned` pairs.
    """
    table = read_pairs(pairs)

    def shown(*alternatives: Iterable[int]) -> str:
        return listing((repr("|".join(model.tokenizer.decode([i]) for i in ids)) for ids in alternatives), 3)

    scored: tuple[str, ...] = ()
    if "answer" in table:
        scored = ("answer", "distractor") if "distractor" in table else ("answer",)
    rows = []
    for e in tokenize(model, table, scored):
        aligned = len(e.clean) == len(e.corrupt)
        differing = zip(*((a, b) for a, b in zip(e.clean, e.corrupt, strict=False) if a != b), strict=True)
        change = " → ".join(map(shown, differing if aligned else (e.clean, e.corrupt)))
        rows.append(
            (
                len(e.clean),
                len(e.corrupt),
                aligned,
                change,
                shown(e.clean[-3:]),
                shown(*e.answers),
                shown(*e.distractors),
            )
        )
    columns = ["clean_tokens", "corrupt_tokens", "aligned", "change", "ends", "answer", "distractor"]
    return pd.DataFrame(rows, table.index, columns).assign(group=table.get("group", "all"))


def token_ids(model: Model, words: Iterable[str]) -> list[int]:
    """Every id whose text is one of `words`, with or without a leading space. Fragments never count."""
    wanted = {words} if isinstance(words, str) else set(words)
    texts = model.tokenizer.backend_tokenizer.decode_batch([[i] for i in range(len(model.tokenizer))])
    return [i for i, text in enumerate(texts) if text.removeprefix(" ") in wanted]
