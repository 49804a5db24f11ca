"""To and from TransformerLens, for exploring a model there."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
import transformers
lazy from transformer_lens.model_bridge import TransformerBridge

from circutils import progress
from circutils.errors import InputError
from circutils.models.architectures import architecture_of
from circutils.sites import parse, standard
lazy from circutils.models.model import Model


@progress.in_transformers()
def to_bridge(model: Model) -> Any:
    """A `TransformerBridge` over a copy of the model, since wrapping rewires a model for good.

    A bridge puts BOS before any string: give it token ids to get the runs that circutils makes.
    """
    if model.translates:
        raise InputError(
            "TransformerLens cannot edit an encoder-decoder's attention: use read_attention and set_attention."
        )
    if model.module.config is not model.config and find_spec("torchvision") is None:
        # TransformerLens would run pip to get it, which can replace torch.
        raise InputError(
            "A bridge over a multimodal model needs torchvision: install the one for your torch."
        )
    module = copy.deepcopy(model.module)
    module.config.architectures = [type(module).__name__]
    try:
        return TransformerBridge.boot_transformers(
            model.name, hf_model=module, tokenizer=copy.deepcopy(model.tokenizer)
        )
    except ValueError as error:
        raise InputError(
            f"TransformerLens cannot wrap this {model.config.model_type} model: use cu.record."
        ) from error


def from_bridge(bridge: Any, tokenizer: Any) -> tuple[Any, Any]:
    """A plain transformers model with the bridge's weights, and the tokenizer before the bridge added BOS."""
    wrapped = bridge.original_model
    architecture_of(wrapped.config)
    with torch.device("meta"):
        expected = type(wrapped)(copy.deepcopy(wrapped.config)).state_dict()
    stored = {name.replace("._original_component", ""): w for name, w in wrapped.state_dict().items()}
    state = {name: stored[name] for name in expected if name in stored}
    module = type(wrapped).from_pretrained(
        None,
        config=copy.deepcopy(wrapped.config),
        state_dict=state,
        dtype=wrapped.dtype,
        device_map={"": wrapped.device},
    )
    module.name_or_path = bridge.cfg.model_name
    ids = torch.arange(1, 7, device=module.device)[None]
    with torch.no_grad():
        ours, theirs = (logits.float().log_softmax(-1) for logits in (module(ids).logits, bridge(ids)))
    if not torch.allclose(ours, theirs, atol=max(2e-3, 64 * torch.finfo(module.dtype).eps)):
        raise InputError(
            "The bridge's logits differ from those of its own weights, as they do with hooks attached or in "
            "compatibility mode: pass a freshly booted bridge, or the model's name."
        )
    if tokenizer is None and getattr(bridge.tokenizer, "name_or_path", None):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            bridge.tokenizer.name_or_path, trust_remote_code=False
        )
    return module, tokenizer


def hook_name(component: str) -> tuple[str, int | None]:
    """A component's TransformerLens hook, and its index among that hook's heads or neurons (None if it has neither)."""
    site = parse(standard(component))
    if site.stack != "a":
        raise InputError(f"{component} is part of a translation model, which has no bridge.")
    if site.kind == "resid":  # the last layer's output enters no block
        return f"blocks.{site.layer - 1}.hook_resid_post" if site.layer else "blocks.0.hook_resid_pre", None
    if site.kind == "mlp":
        return f"blocks.{site.layer}.hook_mlp_out", None
    hook = "mlp.hook_post" if site.kind == "neuron" else f"attn.hook_{site.kind}"
    return f"blocks.{site.layer}.{hook}", site.unit
