"""Labelled text: read it, turn it into prompts, and let a model choose among the labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any

import numpy as np
import pandas as pd
import torch

from circutils.engine.checking import finite, reading
from circutils.engine.tokens import prompt_ids, tokenize
from circutils.errors import InputError, listing
from circutils.io.pairs import as_text
from circutils.io.tables import Table, read_table
from circutils.methods.activations import readouts
from circutils.models.model import Model, expect_decoder

MAX_LABELS = 100


def read_labelled(source: Table | Sequence[str], columns: Sequence[str] = ("text", "label")) -> pd.DataFrame:
    """A table in which every row has these `columns`, as text without surrounding spaces. Others are kept.

    Labels that differ only in letter case are one label, in its commonest spelling.
    """
    table = read_table(source, columns)
    for name in columns:
        table[name] = [as_text(cell).strip() for cell in table[name]]
    if "label" in columns:
        spellings = table.label.groupby(table.label.str.casefold())
        table["label"] = spellings.transform(lambda labels: labels.mode().iloc[-1])
    return table


@dataclass(frozen=True, init=False)
class Classifier:
    """How a language model labels text: a prompt, and the word that should follow it for each label.

    `template` names columns in braces, as in `"{text} | sentiment:"`. `labels` is a list of words, or a dict from
    each label to its word. A prompt over `max_tokens` loses the end of its longest text, never any of the template.
    """

    template: str
    labels: dict[str, str]
    max_tokens: int

    def __init__(
        self, template: str, labels: Iterable[Any] | Mapping[Any, str], max_tokens: int = 128
    ) -> None:
        words = labels if isinstance(labels, Mapping) else {label: label for label in labels}
        words = {as_text(label).strip(): as_text(word).strip() for label, word in words.items()}
        vars(self).update(template=template, labels=words, max_tokens=max_tokens)
        if isinstance(labels, str) or not 2 <= len(words) <= MAX_LABELS:
            raise InputError(f"Give a list of 2 to {MAX_LABELS} labels, not {listing(words) or 'none'}.")
        if min(len({text.casefold() for text in side if text}) for side in (words, words.values())) < len(
            words
        ):
            raise InputError(f"Two labels are alike or share a word, in {words}: make each one different.")
        if not self.fields or not all(name.isidentifier() and name == name.lower() for name in self.fields):
            raise InputError(
                f"The template {template!r} must name columns in lower case, like {{text}}: double any other brace."
            )

    @property
    def fields(self) -> list[str]:
        try:
            return list(dict.fromkeys(p[1] for p in Formatter().parse(self.template) if p[1] is not None))
        except ValueError:
            return []

    def prompts(self, model: Model, texts: Table) -> pd.DataFrame:
        """Labelled rows as prompts for any method: `clean`, the `answer`, and the other words as `distractor`.

        `label` is kept, and `shortened` says which texts were cut.
        """
        table = read_labelled(texts, [*self.fields, "label"])
        known = {label.casefold(): label for label in self.labels}
        labels = table.label.str.casefold().map(known)
        if labels.isna().any():
            raise InputError(
                f"The labels {listing(table.label[labels.isna()].unique())} are not among "
                f"{listing(self.labels)}: correct them, or add them to the classifier."
            )
        others = {a: tuple(word for b, word in self.labels.items() if a != b) for a in self.labels}
        return self._render(model, table).assign(
            answer=labels.map(self.labels), distractor=[others[label] for label in labels], label=labels
        )

    def predict(
        self, model: Model, texts: Table | Sequence[str], *, batch_size: int | None = None
    ) -> pd.DataFrame:
        """The `predicted` label of each row, by the probability of each whole word. One forward pass.

        `p(LABEL)` is a label's share of the labels' total probability. `unforced` says whether the top token of the
        whole vocabulary starts the predicted word, and `shortened` whether the text was cut.
        """
        expect_decoder(model)
        table = self._render(model, read_labelled(texts, self.fields))
        words = tuple(self.labels.values())
        examples = tokenize(model, table.assign(answer=[words] * len(table)), ("answer",))
        if len(examples[0].answers) < len(words):
            raise InputError(f"Some of the words {listing(words)} have the same tokens: change one.")
        scores, unforced = np.empty((len(table), len(words))), np.empty(len(table), bool)
        with reading(model, examples):
            for rows, readout in readouts(model, table, examples, batch_size):
                whole = finite(model, readout.candidates(normalised=False))[..., 0].cpu()
                top = readout.unembed(slice(1))[:, 0, 0].argmax(-1).cpu()
                scores[rows] = whole.softmax(-1).numpy()
                first = readout.batch.targets[torch.arange(len(rows)), whole.argmax(-1), 0]
                unforced[rows] = (first == top).numpy()
        found = {"predicted": np.array(list(self.labels), object)[scores.argmax(1)]}
        found |= {f"p({label})": column for label, column in zip(self.labels, scores.T, strict=True)}
        return pd.DataFrame(found, table.index).assign(unforced=unforced, shortened=table.shortened)

    def _render(self, model: Model, table: pd.DataFrame) -> pd.DataFrame:
        fitted = [self._fit(model, texts) for texts in table[self.fields].to_dict("records")]
        return pd.DataFrame(fitted, table.index, ["clean", "shortened"])

    def _fit(self, model: Model, texts: dict[str, str]) -> tuple[str, bool]:
        shortened = False
        while (
            excess := len(prompt_ids(model, prompt := self.template.format(**texts))) - self.max_tokens
        ) > 0:
            encoded = model.tokenizer(
                list(texts.values()), add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            name, offsets = max(
                zip(texts, encoded["offset_mapping"], strict=True), key=lambda item: len(item[1])
            )
            if len(offsets) < 2:
                raise InputError(
                    f"The template leaves no room for text in {self.max_tokens} tokens: raise max_tokens."
                )
            # At most half at a time, so that two long texts share the loss.
            texts[name] = texts[name][: offsets[max(len(offsets) - excess, len(offsets) // 2)][0]].rstrip()
            shortened = True
        return prompt, shortened
