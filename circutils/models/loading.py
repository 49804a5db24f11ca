"""Load a transformers model and its tokenizer as one object."""

import json
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from circutils import progress
from circutils.errors import InputError, unknown
from circutils.models import checkpoints, kernels
from circutils.models.architectures import (
    ARCHITECTURES,
    MULTIMODAL,
    architecture_of,
    unsupported,
)
from circutils.models.bridge import from_bridge
from circutils.models.model import Model
lazy from circutils.models.adapters import merge_adapter

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    source: Any,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | dict[str, Any] | None = None,
    bos: bool | None = None,
    chat: bool = False,
) -> Model:
    """A model from a hub id (`name` or `name@revision`), a folder, a bridge or a loaded model.

    A checkpoint loads in float32, on a CUDA device if there is one. A loaded model is used as it is,
    never copied, moved or cast. `bos` forces a leading BOS token on or off; by default the tokenizer
    decides. `chat` renders each prompt as a user's turn in the model's chat template.
    """
    if isinstance(source, str | PathLike):
        name = str(source)
        module, tokenizer = _from_checkpoint(name, tokenizer, device, dtype or "float32", device_map)
        return Model(module, tokenizer, name, bos, chat)
    if (device, dtype, device_map) != (None, None, None):
        raise InputError("A loaded model is used as it is: move or cast it yourself with `.to(...)`.")
    if isinstance(source, Model):
        return Model(source.module, tokenizer or source.tokenizer, source.name, bos, chat)
    if type(source).__module__.startswith("transformer_lens"):
        source, tokenizer = from_bridge(source, tokenizer)
    if type(source).__module__.startswith("peft"):
        if source.active_peft_config.is_prompt_learning:
            raise InputError("Prompt-tuning adapters are not supported: use a LoRA adapter or a whole model.")
        source = source.get_base_model()  # the adapters are inside its projections
    if not isinstance(source, transformers.PreTrainedModel):
        raise InputError(f"Cannot load a {type(source).__name__}: give a hub id, a folder or a model.")
    if tokenizer is None:
        raise InputError("A loaded model needs its tokenizer: call load_model(model, tokenizer=...).")
    return Model(source, tokenizer, source.name_or_path or source.config.model_type, bos, chat)


@torch.inference_mode(False)  # weights made in that mode could never be used with gradients
@progress.in_transformers()
def _from_checkpoint(name: str, tokenizer: Any, device: Any, dtype: Any, device_map: Any) -> tuple[Any, Any]:
    if isinstance(dtype, str) and dtype not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)
    if device is not None and device_map is not None:
        raise InputError("Give either device or device_map, not both.")
    if device in (None, "auto"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    source, commit = checkpoints.locate(name)
    if base := checkpoints.adapter_base(source):
        return _from_adapter(source, base, tokenizer, None if device_map else device, dtype, device_map)
    where = {"revision": commit, "trust_remote_code": False}
    stored = Path(transformers.utils.cached_file(source, "config.json", revision=commit))
    model_type = json.loads(stored.read_bytes()).get("model_type")
    if model_type not in (*ARCHITECTURES, *MULTIMODAL):
        raise unsupported(model_type)
    config = transformers.AutoConfig.from_pretrained(source, **where)
    translates = architecture_of(config).translates  # refuses before the weights are downloaded
    loader = transformers.AutoModelForSeq2SeqLM if translates else transformers.AutoModelForCausalLM
    if tokenizer is None:
        with suppress(ValueError):
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **where)
        if tokenizer is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise InputError(f"{name!r} has no usable tokenizer files: save them there, or pass tokenizer=.")
    try:
        module, loading = loader.from_pretrained(
            source,
            revision=commit and checkpoints.weights_commit(source, commit),
            config=config,
            dtype=DTYPES.get(dtype, dtype),
            device_map=device_map or {"": device},
            use_safetensors=True,  # the older format is a pickle, which can run code
            use_kernels=False,  # which would be code from the hub
            trust_remote_code=False,
            output_loading_info=True,
        )
    except SafetensorError as error:
        raise InputError(
            f"The weights of {name!r} are cut short or damaged: copy them again, or use `circutils fetch` for a hub model."
        ) from error
    except OSError as error:
        raise InputError(
            f"No safetensors weights of {name!r} could be read: check the connection, or convert the "
            "checkpoint with `save_pretrained`."
        ) from error
    if loading["missing_keys"]:  # transformers fills these with random numbers
        missing = min(loading["missing_keys"])
        raise InputError(f"{name!r} lacks weights such as {missing}: give a whole language model.")
    kernels.lay_out(module)
    return module, tokenizer


def _from_adapter(
    folder: str, base: str, tokenizer: Any, device: Any, dtype: Any, device_map: Any
) -> tuple[Any, Any]:
    if not Path(folder, "adapter_model.safetensors").is_file():
        raise InputError(f"{folder!r} has no adapter_model.safetensors: save the adapter in that format.")
    if tokenizer is None and Path(folder, "tokenizer_config.json").is_file():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    module, tokenizer = _from_checkpoint(base, tokenizer, device, dtype, device_map)
    return merge_adapter(module, folder), tokenizer
