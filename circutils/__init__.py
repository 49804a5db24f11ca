"""Find a circuit in a language model, test whether it is real, and act on it."""

# Names load on first use, so that the command line does not wait for torch.
lazy from circutils import datasets, plots, similarity, stats
lazy from circutils.engine.metrics import token_mass, top_token_in
lazy from circutils.engine.positions import Span
lazy from circutils.engine.preflight import preflight
lazy from circutils.engine.tokens import token_ids
lazy from circutils.errors import InputError
lazy from circutils.io.files import short_name
lazy from circutils.io.pairs import read_pairs
lazy from circutils.io.splits import split_pairs
lazy from circutils.io.tables import read_table
lazy from circutils.methods.ablation import ablate, scale
lazy from circutils.methods.activations import mean_activations, measure, measure_all, record
lazy from circutils.methods.attention.methods import disable_heads, read_attention, set_attention
lazy from circutils.methods.attention.relations import RELATIONS, Relation
lazy from circutils.methods.attribution import attribute, head_saliency
lazy from circutils.methods.audit.audit import Audit, carry_over
lazy from circutils.methods.circuits.curves import curve_areas, faithfulness_curve, mib_areas, mib_circuits
lazy from circutils.methods.circuits.evaluation import evaluate_circuits, faithfulness, knockout
lazy from circutils.methods.circuits.neuron_learning import learn_neurons
lazy from circutils.methods.decomposition.relevance import decompose, label_means
lazy from circutils.methods.edges.attribution import attribute_edges, node_scores
lazy from circutils.methods.edges.controls import control_circuits
lazy from circutils.methods.edges.learning import learn_circuit, learn_edges
lazy from circutils.methods.edges.patching import patch_edges, patch_paths
lazy from circutils.methods.edges.selection import select_circuit
lazy from circutils.methods.explaining.explain import explain
lazy from circutils.methods.labels import Classifier, read_labelled
lazy from circutils.methods.lenses import direct_logits, logit_lens, top_tokens
lazy from circutils.methods.patching import intervene, patch, patch_positions
lazy from circutils.methods.positions import span_positions
lazy from circutils.methods.siblings import in_turn
lazy from circutils.methods.side_effects import side_effects
lazy from circutils.methods.steering import generate, steer, steered, steering_vectors
lazy from circutils.methods.translation.alignment import align
lazy from circutils.methods.translation.generation import bleu, translate
lazy from circutils.methods.translation.items import read_contrastive
lazy from circutils.methods.translation.scoring import contrast
lazy from circutils.methods.tuning.training import tune
lazy from circutils.methods.tuning.translators import tune_attention, tune_translation
lazy from circutils.methods.tuning.updates import Update, load_update
lazy from circutils.models.bridge import hook_name, to_bridge
lazy from circutils.models.components import describe_components, list_components
lazy from circutils.models.loading import load_model
lazy from circutils.models.model import Model
lazy from circutils.models.precision import mixed_precision
lazy from circutils.results.circuit_files import read_circuit
lazy from circutils.results.circuits import Circuit, Neurons
lazy from circutils.results.claims import Claims
lazy from circutils.results.mechanisms import Mechanism
lazy from circutils.results.mib import read_mib_scores, save_mib
lazy from circutils.results.scores import Scores, load_scores
lazy from circutils.results.verdicts import Verdict
lazy from circutils.running.reports import Report, read_runs

__version__ = "0.1.0"
__all__ = [
    "RELATIONS",
    "Audit",
    "Circuit",
    "Claims",
    "Classifier",
    "InputError",
    "Mechanism",
    "Model",
    "Neurons",
    "Relation",
    "Report",
    "Scores",
    "Span",
    "Update",
    "Verdict",
    "ablate",
    "align",
    "attribute",
    "attribute_edges",
    "bleu",
    "carry_over",
    "contrast",
    "control_circuits",
    "curve_areas",
    "datasets",
    "decompose",
    "describe_components",
    "direct_logits",
    "disable_heads",
    "evaluate_circuits",
    "explain",
    "faithfulness",
    "faithfulness_curve",
    "generate",
    "head_saliency",
    "hook_name",
    "in_turn",
    "intervene",
    "knockout",
    "label_means",
    "learn_circuit",
    "learn_edges",
    "learn_neurons",
    "list_components",
    "load_model",
    "load_scores",
    "load_update",
    "logit_lens",
    "mean_activations",
    "measure",
    "measure_all",
    "mib_areas",
    "mib_circuits",
    "mixed_precision",
    "node_scores",
    "patch",
    "patch_edges",
    "patch_paths",
    "patch_positions",
    "plots",
    "preflight",
    "read_attention",
    "read_circuit",
    "read_contrastive",
    "read_labelled",
    "read_mib_scores",
    "read_pairs",
    "read_runs",
    "read_table",
    "record",
    "save_mib",
    "scale",
    "select_circuit",
    "set_attention",
    "short_name",
    "side_effects",
    "similarity",
    "span_positions",
    "split_pairs",
    "stats",
    "steer",
    "steered",
    "steering_vectors",
    "to_bridge",
    "token_ids",
    "token_mass",
    "top_token_in",
    "top_tokens",
    "translate",
    "tune",
    "tune_attention",
    "tune_translation",
]
