"""Turn prompts and answers into the token ids that a model sees."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, takewhile
from typing import Any

import pandas as pd

from circutils.errors import InputError, listing
from circutils.io.answers import as_meant, ends_in_one_space
from circutils.io.pairs import TOKEN_ID, as_messages
from circutils.io.tables import refuse_empty
from circutils.models.model import Model, expect_model

Ids = tuple[int, ...]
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
    opening: Ids = ()  # of a translation model: what its decoder has read before an answer


def tokenize(model: Model, pairs: pd.DataFrame, score: tuple[str, ...] = ()) -> list[Example]:
    """Tokenise each row, with those of `answer` and `distractor` that `score` names."""
    expect_model(model)
    for name in score:
        if name not in pairs:
            raise InputError(f"The pairs have no {name!r} column: add one, or use a metric that needs none.")
        refuse_empty(pairs[name].isna())
    rows = zip(pairs.index, pairs.to_dict("records"), strict=True)
    make = _translation_example if model.translates else _example
    examples = [make(model, label, row, score) for label, row in rows]
    known = model.config.vocab_size
    if beyond := [
        e.row for e in examples if max(chain(e.clean, e.corrupt, *e.answers, *e.distractors)) >= known
    ]:
        raise InputError(
            f"Rows {listing(beyond)} have a token beyond the {known:,} that {model.name} has embeddings for: "
            "use its own tokenizer's tokens, or resize its embeddings."
        )

    def length(e: Example) -> int:
        prompt = max(len(e.clean), len(e.corrupt))
        return max(
            prompt, (len(e.opening) or prompt) + max(map(len, e.answers + e.distractors), default=1) - 1
        )

    if long := [e.row for e in examples if length(e) > model.max_tokens]:
        raise InputError(
            f"Rows {listing(long)} are over the limit of {model.max_tokens:,} tokens: shorten them."
        )
    if torn := [e.row for e in examples if _straddles(e, model.long_above)]:
        raise InputError(
            f"In rows {listing(torn)} only some answers take the text past {model.long_above:,} tokens, where "
            f"{model.name} changes its rotary angles: make those prompts a little longer or shorter."
        )
    if same := [e.row for e in examples if set(e.answers) & set(e.distractors)]:
        raise InputError(f"The answer is also the distractor in rows {listing(same)}: change one of them.")
    return examples


def _straddles(e: Example, limit: int | None) -> bool:
    stems = [len(ids) - 1 for ids in e.answers + e.distractors] or [0]
    return limit is not None and any(
        len(p) + min(stems) <= limit < len(p) + max(stems) for p in (e.clean, e.corrupt)
    )


def shared_length(texts: Sequence[Ids]) -> int:
    """How many tokens all of `texts` start with."""
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*texts, strict=False)))


def _translation_example(model: Model, label: Any, row: dict[str, Any], score: tuple[str, ...]) -> Example:
    """Prompts are sources, and answers are targets from their start. What those share is the decoder's opening."""
    tokenizer = model.tokenizer

    def source(text: str | None) -> Ids:
        return tuple(tokenizer(text, verbose=False)["input_ids"]) if text else ()

    def target(text: str) -> Ids:
        ids = tokenizer(text_target=text.strip(), verbose=False)["input_ids"]
        return tuple(ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids)

    if model.config.model_type == "m2m_100" and not tokenizer.tgt_lang:
        raise InputError(
            "This model needs its languages: set model.tokenizer.src_lang and model.tokenizer.tgt_lang."
        )
    texts = [[row[name]] if isinstance(row[name], str) else row[name] for name in score]
    sides = [list(dict.fromkeys(map(target, side))) for side in texts]
    every, given = [ids for side in sides for ids in side], target("")  # any language tag
    if any(ids == given for ids in every):
        raise InputError(f"A prompt or answer in row {label} has no tokens: give it some text.")
    if len(sides) == 2:
        given = every[0][: shared_length([ids[:-1] for ids in every])]
    scored = [tuple(ids[len(given) :] for ids in side) for side in sides]
    answers, distractors = [*scored, (), ()][:2]
    opening = (model.start_id, *given)
    return Example(
        label, row["clean"], source(row["clean"]), source(row.get("corrupt")), answers, distractors, opening
    )


def _example(model: Model, label: Any, row: dict[str, Any], score: tuple[str, ...]) -> Example:
    (clean, chat), (corrupt, corrupt_chat) = (
        _render(model, row.get(side) or "") for side in ("clean", "corrupt")
    )
    sides = [[row[name]] if isinstance(row[name], str) else list(row[name]) for name in score]
    literal = str(row.get("literal")).lower() == "true"
    if not literal:
        sides = [[as_meant(clean, text) for text in side] for side in sides]
    texts = [text for side in sides for text in side if not TOKEN_ID.fullmatch(text)]
    prompt = _encode(model, clean, chat)
    # Most tokenizers join a space to the word after it, so a prompt's last space belongs to its answer.
    if clean.endswith(" ") and any(_encode(model, clean + t, chat)[: len(prompt)] != prompt for t in texts):
        clean, corrupt = clean[:-1], corrupt.removesuffix(" ")
        prompt = _encode(model, clean, chat)
        sides = [[" " * (text in texts) + text for text in side] for side in sides]
    elif not literal and ends_in_one_space(corrupt) and any(text.startswith(" ") for text in texts):
        corrupt = corrupt[:-1]
    scored = [
        tuple(dict.fromkeys(_continuation(model, clean, prompt, t, chat) for t in side)) for side in sides
    ]
    if not prompt or not all(ids for side in scored for ids in side):
        raise InputError(f"A prompt or answer in row {label} has no tokens: give it some text.")
    answers, distractors = [*scored, (), ()][:2]
    return Example(
        label, clean, prompt, _encode(model, corrupt, corrupt_chat) if corrupt else (), answers, distractors
    )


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


def _continuation(model: Model, text: str, prompt: Ids, answer: str, chat: bool) -> Ids:
    """The answer's tokens after this prompt or, where the two would merge, after a line break."""
    if given := TOKEN_ID.fullmatch(answer):
        return (int(given[1]),)
    for before, ids in ((text, prompt), ("\n", _encode(model, "\n", chat))):
        joined = _encode(model, before + answer, chat)
        if joined[: len(ids)] == ids:
            return joined[len(ids) :]
    return tuple(model.tokenizer.encode(answer, add_special_tokens=False))


def token_ids(model: Model, words: Iterable[str]) -> list[int]:
    """Every id whose text is one of `words`, with or without a leading space. Fragments never count."""
    wanted = {words} if isinstance(words, str) else set(words)
    texts = model.tokenizer.backend_tokenizer.decode_batch([[i] for i in range(len(model.tokenizer))])
    return [i for i, text in enumerate(texts) if text.removeprefix(" ") in wanted]
