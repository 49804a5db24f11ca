"""What a person means by an answer that they typed without the space before it, or with a stray one after it."""

import re
import unicodedata

from circutils.io.pairs import TOKEN_ID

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


def ends_in_one_space(prompt: str) -> bool:
    return re.search(r"\S $", prompt[-2:]) is not None


def as_meant(prompt: str, answer: str) -> str:
    """The answer with one space before it if it opens a word, and no stray one after it."""
    if TOKEN_ID.fullmatch(answer) or not answer.strip():
        return answer
    answer = answer.rstrip(" \t\xa0")
    if ends_in_one_space(prompt) and re.match(r" \S", answer):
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
