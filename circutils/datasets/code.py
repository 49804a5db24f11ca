"""The same programs in several languages. They are prompts, and are never executed."""

import re

import pandas as pd

from circutils.datasets.sources import public
from circutils.io.tables import read_table

_STRING = r"""("(?:(?!NEW_LINE)[^"])*"|'(?:(?!NEW_LINE)[^'])*')"""
_SPACING = [
    (r"\$ ", "$"),
    (r" ([,;:)\]]|\+\+|--)", r"\1"),
    (r"([(\[!]) ", r"\1"),
    (r" \. (?=[A-Za-z_])", "."),
    (r"\b(?!(?:if|elif|for|foreach|while|switch|return|in|and|or|not)\b)(\w+|(?<=\w)\]) ([(\[])", r"\1\2"),
    (r"\] \[", "]["),
]


def xlcost() -> pd.DataFrame:
    """128 programs of XLCoST (Zhu et al. 2022) in `python`, `csharp` and `php`, laid out as source code."""
    table = read_table(
        public("xlcost/all_languages_aligned.csv"), ["python", "csharp", "php"], {"c#": "csharp"}
    )
    return pd.DataFrame(
        {name: [detokenize(code, name) for code in table[name]] for name in ("python", "csharp", "php")}
    )


def humaneval() -> pd.DataFrame:
    """The 164 solved tasks of HumanEvalPack (Muennighoff et al. 2023) in `python` and `rust`."""
    columns = {}
    for language in ("python", "rust"):
        tasks = read_table(public(f"humanevalpack/{language}/humanevalpack.jsonl"), ["task_id", "prompt"])
        numbers = [int(task.split("/")[1]) for task in tasks.task_id]
        columns[language] = pd.Series(list(tasks.prompt + tasks.canonical_solution), numbers).str.strip()
    return pd.DataFrame(columns)


def humaneval_tasks() -> pd.Series:
    """The first sentence of each task of HumanEvalPack, unless it is a few words or names Python."""
    tasks = read_table(
        public("humanevalpack/python/humanevalpack.jsonl"), ["task_id"], optional=["docstring"]
    )
    first = (
        tasks.docstring.dropna().str.split(r"(?<=\.)\s|>>>|\n\s*\n|For example|Example", regex=True).str[0]
    )
    words = first.str.split()
    sentences = words[words.str.len().between(5, 40)].str.join(" ")
    return sentences[~sentences.str.contains("python", case=False)].drop_duplicates().rename("task")


def detokenize(code: str, language: str) -> str:
    """XLCoST's space-separated tokens as indented lines with the usual spacing."""
    code = re.sub(r"< \? php", "<?php NEW_LINE", code).replace("? >", "?>")
    lines, line, depth, brackets = [], list[str](), 0, 0
    opens, closes = ("INDENT", "DEDENT") if language == "python" else ("{", "}")
    for token in [*re.findall(rf"{_STRING[1:-1]}|\S+", code), "NEW_LINE"]:
        brackets = max(0, brackets + (token == "(") - (token == ")"))
        depth -= token == closes
        if token not in ("NEW_LINE", "INDENT", "DEDENT"):
            line.append(token.replace(" ", "").replace("▁", " "))
        ends = token == "NEW_LINE" or (language != "python" and token in (";", "{", "}") and not brackets)
        if ends and line:
            lines.append("    " * max(depth, 0) + _respace(" ".join(line)))
            line = []
        depth += token == opens
    return "\n".join(lines)


def _respace(line: str) -> str:
    strings = iter(re.findall(_STRING, line))
    line = re.sub(_STRING, "\0", line)
    for pattern, replacement in _SPACING:
        line = re.sub(pattern, replacement, line)
    return re.sub("\0", lambda _: next(strings), line)
