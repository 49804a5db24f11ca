"""Facts that a prompt contradicts, for the study of knowledge conflicts."""

import json
import re
from typing import Any

import pandas as pd

from circutils.datasets.sources import public
from circutils.io.pairs import alternatives, as_text
from circutils.io.tables import Table, read_table
from circutils.models.model import Model

FORMS = ("terse", "coherent")
_ALIASES = {
    "answers": "answer",
    "category": "domain",
    "clean prompt": "prompt",
    "coherent conflict": "coherent",
    "distracted token": "distractor",
    "substitution conflict": "terse",
}


def paraconflict() -> pd.DataFrame:
    """The 2,146 facts of ParaConflict (Li, Chen and Tong 2025), as `read_facts` gives them."""
    domains = json.loads(public("paraconflict/factual_dataset.json").read_bytes())
    return read_facts(
        row | {"domain": name.lower()} for domain in domains for name, rows in domain.items() for row in rows
    )


def read_facts(source: Table) -> pd.DataFrame:
    """Facts with a `prompt`, its true `answer` (or a list of aliases) and a false `distractor`.

    `terse` and `coherent` are whole prompts that assert the distractor and then ask. `terse` defaults to the
    completed prompt and the prompt again, `subject` to the prompt and `domain` to "all"; `coherent` is optional.
    """
    optional = ["domain", "subject", *FORMS]
    facts = read_table(source, ["prompt", "answer", "distractor"], _ALIASES, optional=optional)
    prompt, distractor = (facts[name].map(as_text).str.strip() for name in ("prompt", "distractor"))
    defaults = {"domain": "all", "subject": prompt, "terse": prompt + " " + distractor + ". " + prompt}
    facts = facts.assign(prompt=prompt, distractor=distractor, answer=facts.answer.map(_aliases))
    for name, default in defaults.items():
        facts[name] = facts[name].fillna(default) if name in facts else default
    texts = [name for name in optional if name in facts and facts[name].notna().any()]
    facts[texts] = facts[texts].fillna("").map(lambda cell: as_text(cell).strip())
    return facts[["prompt", "answer", "distractor", *texts]].reset_index(drop=True)


def _aliases(cell: Any) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, alternatives(cell))))


def single_token_conflicts(model: Model, facts: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """The facts that this tokenizer can use, and for each other fact the reason why not.

    Kept facts gain `memory`, their first alias that is one token, and for each form a `FORM_twin` with the
    distractor replaced by that alias, word for word.
    """

    def count(text: str) -> int:
        return len(model.tokenizer.encode(text, add_special_tokens=False))

    def is_single(prompt: str, word: str) -> bool:
        return count(f"{prompt} {word}") == count(prompt) + 1

    kept, causes, forms = {}, {}, [form for form in FORMS if form in facts]
    for row, fact in zip(facts.index, facts.to_dict("records"), strict=True):
        memory = next((alias for alias in fact["answer"] if is_single(fact["prompt"], alias)), "")
        pattern = re.compile(rf"(?<!\w){re.escape(fact['distractor'])}(?!\w)")
        twins = {form: memory.join(pattern.split(fact[form])) for form in forms}
        faults = {
            "the distractor is a true answer": fact["distractor"].lower() in map(str.lower, fact["answer"]),
            "no true answer is one token": not memory,
            "the distractor is not one token": not is_single(fact["prompt"], fact["distractor"]),
            "it has no coherent passage, and others do": not all(fact[form] for form in forms),
            "a conflict does not name the distractor": any(twins[form] == fact[form] for form in forms),
            "swapping the answer changes the length": any(count(twins[f]) != count(fact[f]) for f in forms),
        }
        if any(faults.values()):
            causes[row] = max(faults, key=faults.__getitem__)
        else:
            kept[row] = fact | {"memory": memory} | {f"{form}_twin": text for form, text in twins.items()}
    return pd.DataFrame.from_dict(kept, "index"), pd.Series(causes, dtype=object, name="cause")
