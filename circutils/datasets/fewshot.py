"""Few-shot prompt pairs from a table of problems, in parts that share no problem."""

import random
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import pandas as pd

from circutils.errors import InputError
from circutils.io.tables import Table, read_table
from circutils.models.model import Model


def few_shot_pairs(
    model: Model,
    problems: Table,
    n: int,
    *,
    header: str = "",
    shots: int | Sequence[str] = 3,
    parts: int = 1,
    same_examples: bool = True,
    seed: int = 0,
) -> pd.DataFrame:
    """`n` pairs from `problems`, a table of `query` and `answer`. Each keeps its problem's columns.

    The corrupt prompt asks a `partner`: another problem, with another answer and as many tokens. `shots` solved
    problems, never either of those two, come first; a list gives fixed examples instead. Both prompts get the
    same ones, unless `same_examples` is off. A problem and its partner belong to one `part`. If there are too
    few, they also swap roles, and then come again with other examples.
    """
    rng = random.Random(seed)
    rows = read_table(problems, ["query", "answer"]).astype({"query": str, "answer": str})
    pool = rows.drop_duplicates("query").sample(frac=1, random_state=seed).to_dict("records")

    def length(text: str) -> int:
        return len(model.tokenizer.encode(text))

    couples = _couples(pool, [length(f"\n\n{problem['query']}") for problem in pool])[:n]
    if len(couples) < parts or (isinstance(shots, int) and len(pool) < shots + 2):
        raise InputError(
            f"{len(pool)} problems give only {len(couples)} pairs with different answers and equal token lengths, "
            f"for {parts} parts: give more problems, or ask for more pairs."
        )

    def prompt(problem: Any, examples: Sequence[str]) -> str:
        return "\n\n".join(filter(None, [header, *examples, problem["query"]]))

    def draw(couple: Any) -> Sequence[str]:
        if not isinstance(shots, int):
            return shots
        others = [other for other in rng.sample(pool, shots + 2) if other not in couple]
        return [other["query"] + other["answer"] for other in others[:shots]]

    pairs = []
    for i in range(n):
        own = couples[i % parts :: parts]
        turn, at = divmod(i // parts, len(own))
        couple = sorted(own[at], key=itemgetter("answer"), reverse=bool((i % parts + at + turn) % 2))
        problem, partner = (
            couple  # each answer is asked for in turn, so that a constant reply scores one half
        )
        clean = prompt(problem, examples := draw(couple))
        redrawn = (prompt(partner, draw(couple)) for _ in range(0 if same_examples else 200))
        corrupt = next((text for text in redrawn if length(text) == length(clean)), prompt(partner, examples))
        pairs.append(
            problem | {"clean": clean, "corrupt": corrupt, "partner": partner["query"], "part": i % parts}
        )
    return pd.DataFrame(pairs)


def _couples(pool: list[Any], lengths: list[int]) -> list[tuple[Any, Any]]:
    waiting, couples = defaultdict[int, list[Any]](list), []
    for problem, length in zip(pool, lengths, strict=True):
        queue = waiting[length]  # all in it have one answer, or two of them would have been coupled
        if queue and queue[-1]["answer"] != problem["answer"]:
            couples.append((problem, queue.pop()))
        else:
            queue.append(problem)
    return couples
