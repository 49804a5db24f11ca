"""Merge a LoRA folder into its base model, so that the result computes what the live adapter does."""

import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError, safe_open

from circutils.errors import InputError
from circutils.models.precision import rounded


def merge_adapter(module: Any, folder: str) -> Any:
    shapes = _stored_shapes(folder)
    _grow_vocabulary(module, shapes)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # peft's, of what is handled here
        try:
            adapted = PeftModel.from_pretrained(module, folder)
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"The adapter {folder!r} does not fit the base model that it names: {error}"
            ) from error
        expected = get_peft_model_state_dict(adapted, save_embedding_layers=False)
        if stray := {name for name in expected.keys() ^ shapes.keys() if name in expected or "lora_" in name}:
            raise InputError(
                f"The adapter {folder!r} and its base model disagree on weights such as {min(stray)}, so it would "
                "not be applied in full: save it from the model that its adapter_config.json names."
            )
        _untie(module)
        for layer in adapted.modules():
            if isinstance(layer, BaseTunerLayer):
                _merge(layer)
        return adapted.merge_and_unload().eval()


def _stored_shapes(folder: str) -> dict[str, list[int]]:
    try:
        with safe_open(Path(folder, "adapter_model.safetensors"), "pt") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(
            f"The weights of the adapter {folder!r} are cut short or damaged: copy them again."
        ) from error


def _grow_vocabulary(module: Any, shapes: dict[str, list[int]]) -> None:
    """An adapter that was trained with added tokens brings whole embeddings, of the new size."""
    embedding = module.get_input_embeddings()
    path = next(name for name, part in module.named_modules() if part is embedding)
    for name, shape in shapes.items():
        if (
            name.endswith((f"{path}.weight", f"{path}.base_layer.weight"))
            and shape[0] != embedding.num_embeddings
        ):
            module.resize_token_embeddings(shape[0], mean_resizing=False)


def _untie(module: Any) -> None:
    """An adapter on the unembedding does not change the embedding, but merging it into a shared weight would."""
    ends = [module.get_input_embeddings(), module.get_output_embeddings()]
    if all(type(end).__module__.partition(".")[0] != "peft" for end in ends):
        return
    for part in ends[1].modules():
        if "weight" in part._parameters:
            part.weight = torch.nn.Parameter(part.weight.detach().clone(), part.weight.requires_grad)
    module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False


def _merge(layer: Any) -> None:
    """In float32, since rounding the sum to the nearest bfloat16 would drop most of a small change."""
    weight = layer.get_base_layer().weight
    dtype = weight.dtype
    weight.data = weight.data.float()
    layer.merge()
    weight.data = rounded(weight.data, dtype)
