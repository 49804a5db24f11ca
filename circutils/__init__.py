"""Find a circuit in a language model, test whether it is real, and act on it."""

from importlib import import_module
from typing import Any

# Names load on first use, so that the command line does not wait for torch.
_EXPORTS = {
    "ablation": ["ablate", "scale"],
    "activations": ["mean_activations", "measure", "measure_all", "record"],
    "attention.methods": ["disable_heads", "read_attention", "set_attention"],
    "attention.relations": ["RELATIONS", "Relation"],
    "bridge": ["hook_name", "to_bridge"],
    "claims": ["Claims"],
    "components": ["describe_components", "list_components"],
    "decomposition": ["decompose", "label_means"],
    "edges.attribution": ["attribute_edges", "node_scores"],
    "edges.circuits": ["Circuit", "read_circuit", "select_circuit"],
    "edges.controls": ["control_circuits"],
    "edges.evaluation": [
        "curve_areas",
        "evaluate_circuits",
        "faithfulness",
        "faithfulness_curve",
        "knockout",
    ],
    "edges.learning": ["learn_circuit", "learn_edges"],
    "edges.patching": ["patch_edges", "patch_paths"],
    "errors": ["InputError"],
    "files": ["short_name"],
    "labels": ["Classifier", "read_labelled"],
    "metrics": ["token_mass", "top_token_in"],
    "models": ["Model", "load_model"],
    "pairs": ["read_pairs", "split_pairs"],
    "patching": ["patch", "patch_positions"],
    "positions": ["Span"],
    "precision": ["mixed_precision"],
    "reports": ["Report", "read_runs"],
    "saliency": ["direct_logits", "head_saliency"],
    "scores": ["Scores"],
    "siblings": ["in_turn"],
    "steering": ["generate", "steer", "steered", "steering_vectors"],
    "storage": ["load_scores"],
    "tables": ["read_table"],
    "tokens": ["preflight", "token_ids"],
    "translation.alignment": ["align"],
    "translation.generation": ["bleu", "translate"],
    "translation.items": ["read_contrastive"],
    "translation.scoring": ["contrast"],
    "tuning.training": ["tune"],
    "tuning.translators": ["tune_attention", "tune_translation"],
    "tuning.updates": ["Update", "load_update"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
_SUBMODULES = ["datasets", "plots", "similarity", "stats"]
__all__ = sorted([*_MODULES, *_SUBMODULES])
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"circutils.{name}")
    if name in _MODULES:
        return getattr(import_module(f"circutils.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'circutils' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
