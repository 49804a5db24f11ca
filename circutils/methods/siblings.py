"""Checkpoints of one shape and vocabulary, such as a base model and its fine-tunes, one in memory at a time."""

import gc
from collections.abc import Iterator, Mapping
from typing import Any

from circutils.errors import InputError
from circutils.models.loading import load_model
from circutils.models.model import Model


def in_turn(checkpoints: Mapping[Any, str], **options: Any) -> Iterator[tuple[Any, Model]]:
    """Each label with its model, loaded with the `options` of `load_model`.

    A model is emptied before the next loads. One whose parts or tokens do not correspond to the first's is refused.
    """
    first: tuple[str, dict[str, Any], dict[str, int]] | None = None
    for label, name in checkpoints.items():
        model = load_model(str(name), **options)
        added = model.tokenizer.get_added_vocab()
        shape = {
            "architecture": model.config.model_type,
            "number of layers": model.n_layers,
            "number of heads": model.n_heads,
            "number of key/value heads": model.n_kv_heads,
            "width": model.width,
            "head width": model.head_width,
            "vocabulary size": model.config.vocab_size,
        }
        tokens = {token: i for token, i in model.tokenizer.get_vocab().items() if token not in added}
        first = first or (name, shape, tokens)
        reasons = [
            f"{key} ({first[1][key]} and {value})" for key, value in shape.items() if first[1][key] != value
        ]
        if reasons or tokens != first[2]:
            raise InputError(
                f"{first[0]} and {name} differ in {', '.join(reasons) or 'the tokens of their vocabulary'}: "
                "compare a model with a fine-tune of it."
            )
        yield label, model
        model.module = None  # the caller's loop variable still refers to this model
        gc.collect()
