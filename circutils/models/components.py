"""The components that a model has, and the sets of them that a caller names."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import pandas as pd

from circutils.errors import InputError, choose
from circutils.sites import is_component, parse, standard
lazy from circutils.models.model import Model

Components = str | Iterable[str | Iterable[str]] | Mapping[Any, Iterable[str]]


def list_components(model: Model, kind: str = "all") -> list[str]:
    """The model's `"heads"`, `"mlps"` or `"all"`, by layer, heads before the MLP."""
    choose("kind of component", kind, ("heads", "mlps", "all"))
    if "a" not in model.attention:
        return [name for letter in model.attention for name in heads_of(model, letter) if kind != "mlps"]
    names = []
    for layer in range(model.n_layers):
        names += [f"a{layer}.h{head}" for head in range(model.n_heads) if kind != "mlps"]
        names += [f"m{layer}"] if kind != "heads" else []
    return names


def heads_of(model: Model, letter: str) -> list[str]:
    layers, heads = model.attention[letter]
    return [f"{letter}{layer}.h{head}" for layer in range(layers) for head in range(heads)]


def describe_components(model: Model) -> pd.DataFrame:
    """Each component's `layer`, `kind` and `depth` (0 in the first layer, 1 in the last)."""
    names = list_components(model)
    parts = [parse(name) for name in names]
    table = pd.DataFrame({"layer": [p.layer for p in parts], "kind": [p.kind for p in parts]}, index=names)
    last = [max(model.attention[name[0].replace("m", "a")][0] - 1, 1) for name in names]
    return table.assign(depth=table.layer / last).rename_axis("component")


def component_sets(model: Model, components: Components, also: Collection[str] = ()) -> dict[Any, list[str]]:
    """A `components` argument as labelled sets, each of which is edited together. `also` are further names to allow."""
    if isinstance(components, str):
        components = (
            [components]
            if is_component(standard(components)) or components in also
            else list_components(model, components)
        )
    if isinstance(components, Mapping):
        sets = {label: _names(members) for label, members in components.items()}
    elif isinstance(components, set | frozenset):
        sets = {name: [name] for name in _names(components)}
    else:
        items = [
            item if isinstance(item, str) or not isinstance(item, Iterable) else _names(item)
            for item in components
        ]
        sets = {"+".join(names): names for names in map(_names, items)}
        if len(set(map(str, items))) < len(items):
            raise InputError("Some components are listed twice: list each once, or label them in a dict.")
    if not sets:
        raise InputError("No components were given: pass 'heads', 'mlps', 'all' or a list of names.")
    for name in {name for names in sets.values() for name in names} - set(also):
        layer, head = parse(name)
        if (shape := model.attention.get(name[0].replace("m", "a"))) is None:
            examples = ", ".join(f"{letter}0.h0" for letter in model.attention)
            raise InputError(f"{model.name} has no {name}: its heads have names such as {examples}.")
        if layer >= shape[0] or (head or 0) >= shape[1]:
            raise InputError(
                f"{model.name} has no {name}: its layers are 0 to {shape[0] - 1} and its heads 0 to {shape[1] - 1}."
            )
    return sets


def _names(members: str | Iterable[str]) -> list[str]:
    if isinstance(members, str) or not isinstance(members, Iterable):
        return [standard(members)]
    names = list(dict.fromkeys(map(standard, members)))
    return sorted(names) if isinstance(members, set | frozenset) else names
