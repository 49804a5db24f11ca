"""Problems of addition, Boolean logic and sports, as tables of `query` and `answer`."""

import json
import random
import re
from collections.abc import Sequence
from itertools import product

import pandas as pd

from circutils.datasets.sources import public
from circutils.errors import InputError
from circutils.io.tables import Table, read_table


def addition(first: int, second: int, n: int = 1000, *, seed: int = 0) -> pd.DataFrame:
    """Up to `n` different sums whose operands have exactly `first` and `second` digits."""
    if not 1 <= min(first, second) <= max(first, second) <= 9:
        raise InputError(f"Operands cannot have {first} and {second} digits: choose from 1 to 9.")
    a, b = (range(10 ** (digits - 1) * (digits > 1), 10**digits) for digits in (first, second))
    drawn = random.Random(seed).sample(range(len(a) * len(b)), min(n, len(a) * len(b)))
    operands = [(a[i // len(b)], b[i % len(b)]) for i in drawn]
    return pd.DataFrame([{"query": f"{x} + {y} = ", "answer": str(x + y)} for x, y in operands])


def boolean(operators: Sequence[str], brackets: bool, *, seed: int = 0) -> pd.DataFrame:
    """Every expression of 2 to 7 words in `not` and these other operators, optionally with 1 to 3 random brackets.

    `brackets_matter` marks those whose value would change without their brackets.
    """
    binary, rng = [name for name in ("and", "or") if name in operators], random.Random(seed)
    literals = [["not"] * n + [value] for n in range(7) for value in ("True", "False")]
    expressions = list(literals)
    for words in expressions:  # which grows as it is read
        expressions += [[*words, op, *more] for op in binary for more in literals if len(words + more) < 7]
    expressions = [words for words in expressions if len(words) > 1]
    if brackets:
        draws = product(expressions, (1, 2, 3), range(30))
        expressions = [_bracket(words, depth, rng) for words, depth, _ in draws]
    rows = [
        (" ".join(words) + " is", f" {value}", (value != truth([w for w in words if w not in "()"])))
        for words in dict.fromkeys(map(tuple, expressions))
        for value in [truth(words)]
    ]
    return pd.DataFrame(rows, columns=["query", "answer", "brackets_matter"])


def _bracket(words: list[str], depth: int, rng: random.Random) -> list[str]:
    for _ in range(depth):
        start = rng.choice([i for i, word in enumerate(words) if word in ("not", "True", "False")])
        stop = rng.choice(
            [i for i, word in enumerate([*words, ")"]) if i > start and word in ("and", "or", ")")]
        )
        words = [*words[:start], "(", *words[start:stop], ")", *words[stop:]]
    return words


def truth(words: Sequence[str]) -> bool:
    """The value of an expression, where `not` binds before `and`, and `and` before `or`."""
    text = " ".join(words)
    while inner := re.search(r"\(([^()]*)\)", text):
        text = f"{text[: inner.start()]}{truth(inner[1].split())}{text[inner.end() :]}"
    return any(
        all(("True" in literal) != literal.count("not") % 2 for literal in term.split(" and "))
        for term in text.split(" or ")
    )


def sports(roster: Table | None = None) -> pd.DataFrame:
    """Is a sentence about an athlete plausible? By default the items of BIG-Bench Hard (Suzgun et al. 2022).

    A `roster` of `sport`, `athlete` and `action` gives templated items instead. `reasoning` leads to the answer; the
    public set has it for its three worked examples, which come first.
    """
    rows: list[tuple[str, str, str | None]] = []
    if roster is None:
        worked = public("bbh/cot-prompts/sports_understanding.txt").read_text(encoding="utf-8")
        rows += [
            (question, answer, reasoning)
            for question, reasoning, answer in re.findall(
                r"Q: (.*)\nA: .*?step\. (.*) So the answer is (\w+)", worked
            )
        ]
        items = json.loads(public("bbh/sports_understanding.json").read_bytes())["examples"]
        rows += [(item["input"], item["target"], None) for item in items]
    else:
        table, rng = read_table(roster, ["sport", "athlete", "action"]), random.Random(0)
        for i, one in enumerate(table.sample(frac=1, random_state=0).to_dict("records") * 4):
            fits = (i + i // len(table)) % 2 == 0
            other = rng.choice(table[(table.sport == one["sport"]) == fits].to_dict("records"))
            question = f'Is the following sentence plausible? "{one["athlete"]} {other["action"]}."'
            reasoning = f"{one['athlete']} plays {one['sport']}. The action belongs to {other['sport']}."
            rows.append((question, "yes" if fits else "no", reasoning))
    return pd.DataFrame(
        [(f"Q: {question}\nA:", f" {answer}", reasoning) for question, answer, reasoning in rows],
        columns=["query", "answer", "reasoning"],
    ).drop_duplicates("query", ignore_index=True)
