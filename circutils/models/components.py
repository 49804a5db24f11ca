"""The sites that a model has, and the sets of them that a caller names."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import pandas as pd

from circutils.errors import InputError, choose
from circutils.models.model import Model, expect_model
from circutils.sites import Site, is_site, parse, standard

type Components = str | Iterable[str | Iterable[str]] | Mapping[Any, Iterable[str]]
type Sets = dict[Any, list[Site]]

GROUPS = {
    "heads": ("z",),
    "mlps": ("mlp",),
    "all": ("z", "mlp"),
    "resid": ("resid",),
    "neurons": ("neuron",),
    "q": ("q",),
    "k": ("k",),
    "v": ("v",),
    "patterns": ("pattern",),
}


def list_sites(model: Model, group: str) -> list[Site]:
    choose("kind of component", group, GROUPS)
    expect_model(model)
    units = {point: n for point, (n, _) in model.shapes.items() if point[2] in GROUPS[group]}
    if not units:
        raise _no_neurons(model)
    by_stack = sorted(units, key=lambda point: "aedc".index(point[0]))
    return [Site(*point, unit) for point in by_stack for unit in range(units[point])]


def name_of(model: Model, site: Site) -> str:
    return site.name(grouped=model.n_kv_heads < model.n_heads)


def list_components(model: Model, kind: str = "all") -> list[str]:
    """The model's `"heads"`, `"mlps"` or `"all"` of both, by layer; or its `"resid"`, `"neurons"`, `"q"`, `"k"`, `"v"`
    or `"patterns"`.
    """
    return [name_of(model, site) for site in list_sites(model, kind)]


def describe_components(model: Model) -> pd.DataFrame:
    """Each head's and MLP's `layer`, `kind` and `depth` (0 in the first layer, 1 in the last)."""
    sites = list_sites(model, "all")
    rows = [
        (
            site.layer,
            "head" if site.kind == "z" else "mlp",
            site.layer / max(model.attention[site.stack][0] - 1, 1),
        )
        for site in sites
    ]
    return pd.DataFrame(
        rows, pd.Index([site.name() for site in sites], name="component"), ["layer", "kind", "depth"]
    )


def site_sets(model: Model, components: Components, kinds: Collection[str] | None = None) -> Sets:
    """A `components` argument as labelled sets, each of which is edited together. They must be of these `kinds`."""
    expect_model(model)
    sets: Sets
    if isinstance(components, str) and not is_site(standard(components)) and components != "input":
        sets = {name_of(model, site): [site] for site in list_sites(model, components)}
    elif isinstance(components, Mapping):
        sets = {label: _sites(model, members) for label, members in components.items()}
    else:
        sets = _unlabelled(model, components)
    if not sets:
        raise InputError("No components were given: pass 'heads', 'mlps', 'all' or a list of names.")
    if kinds and (wrong := [site for site in every_site(sets) if site.kind not in kinds]):
        groups = [group for group, own in GROUPS.items() if len(own) == 1 and own[0] in kinds]
        raise InputError(
            f"This method is not defined for {name_of(model, wrong[0])}: it takes {', '.join(groups)}."
        )
    return sets


def every_site(sets: Sets) -> list[Site]:
    return list(dict.fromkeys(site for sites in sets.values() for site in sites))


def _unlabelled(model: Model, components: Any) -> Sets:
    if isinstance(components, str):
        components = [components]
    items = sorted(components) if isinstance(components, set | frozenset) else list(components)
    sets, typed = dict[str, list[Site]](), set()
    for item in items:
        sites = _sites(model, item)
        label = "+".join(name_of(model, site) for site in sites)
        sets[label] = sites
        typed.add(item if isinstance(item, str) else label)
    if len(typed) < len(items):
        raise InputError("Some components are listed twice: list each once, or label them in a dict.")
    return sets


def _sites(model: Model, members: Any) -> list[Site]:
    if isinstance(members, str) or not isinstance(members, Iterable):
        members = [members]
    names = sorted(members) if isinstance(members, set | frozenset) else members
    return list(dict.fromkeys(_site(model, standard(name)) for name in names))


def _site(model: Model, name: str) -> Site:
    site = parse("r0" if name == "input" else name)
    if site.kind in ("k", "v") and ".kv" not in name:  # a head's key is its group's
        site = site._replace(unit=site.unit // (model.n_heads // model.n_kv_heads))
    if site.stack not in model.attention:
        examples = ", ".join(f"{stack}0.h0" for stack in model.attention)
        raise InputError(f"{model.name} has no {name}: its heads have names such as {examples}.")
    n_layers, n_heads = model.attention[site.stack]
    if site.kind == "neuron" and site.layer < n_layers and site.point not in model.shapes:
        raise _no_neurons(model)
    n_units = model.shapes.get(site.point, (0, 0))[0]
    if site.unit >= n_units:
        units = (
            f"neurons 0 to {n_units - 1}"
            if site.kind == "neuron" and n_units
            else f"heads 0 to {n_heads - 1}"
        )
        raise InputError(f"{model.name} has no {name}: its layers are 0 to {n_layers - 1} and its {units}.")
    return site


def _no_neurons(model: Model) -> InputError:
    return InputError(
        f"The MLPs of {model.name} ({model.config.model_type}) are mixtures of experts, which have no fixed neurons: "
        "use whole MLPs, such as m3."
    )
