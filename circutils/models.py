"""Load a transformers model and its tokenizer as one object."""

import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers

from circutils import checkpoints, kernels
from circutils.architectures import (
    ARCHITECTURES,
    Block,
    architecture_of,
    head_width,
    refuse_quantised,
    unsupported,
)
from circutils.bridge import from_bridge
from circutils.errors import InputError, unknown
from circutils.translation.layers import LAYOUTS, Sublayer, sublayers

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
MAX_TOKENS = 16_384


@dataclass(repr=False, eq=False)
class Model:
    """A plain transformers model (`module`), its `tokenizer`, and how text becomes tokens."""

    module: Any
    tokenizer: Any
    name: str
    bos: bool | None = None
    chat: bool = False
    verified: bool = field(default=False, init=False)  # the replay has been compared with `module`

    def __post_init__(self) -> None:
        self.architecture = architecture_of(self.module.config)
        self.config = self.module.config.get_text_config()
        self.n_layers: int = self.config.num_hidden_layers
        self.n_heads: int = self.config.num_attention_heads
        self.width: int = self.config.hidden_size
        self.head_width = head_width(self.config)
        self.attention = {"a": (self.n_layers, self.n_heads)}  # the layers and heads of each kind
        self.max_tokens: int = min(self.config.max_position_embeddings, MAX_TOKENS)
        if self.module.get_output_embeddings() is None:
            raise InputError("This model has no language-model head: load it with AutoModelForCausalLM.")
        if self.chat and not self.tokenizer.chat_template:
            raise InputError(f"{self.name} has no chat template: load it with chat=False.")
        if self.bos and self.tokenizer.bos_token_id is None:
            raise InputError(f"{self.name} has no BOS token: leave out bos=True.")

    @property
    def dtype(self) -> torch.dtype:
        return self.module.dtype

    def part(self, name: str) -> Any:
        """A module of the decoder by its name in the architecture table, or None."""
        expect_decoder(self)
        decoder = getattr(self.module.base_model, "language_model", self.module.base_model)
        return getattr(decoder, getattr(self.architecture, name), None)

    def blocks(self) -> list[Block]:
        modules = enumerate(self.part("blocks"))
        return [Block(module, layer, self.architecture, self.config) for layer, module in modules]

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"Model({self.name!r}, {self.n_layers} layers of {self.n_heads} heads, {dtype})"


class Translator(Model):
    """An encoder-decoder. Its heads are named `e0.h0`, `d0.h0` and `c0.h0`: encoder, decoder and cross-attention."""

    def __post_init__(self) -> None:
        self.config, self.layout = self.module.config, LAYOUTS[self.module.config.model_type]
        refuse_quantised(self.config)
        if not self.config.is_encoder_decoder or not hasattr(self.module, "lm_head"):
            raise InputError("This model cannot translate: load it with AutoModelForSeq2SeqLM.")
        if self.chat or self.bos is not None:
            raise InputError(
                "A translation model has its own prefix or language tags: leave out chat and bos."
            )
        if len({parameter.device for parameter in self.module.parameters()}) > 1:
            raise InputError("A translation model must lie on one device: load it without a device_map.")
        self.attention = {s.kind: (s.layer + 1, s.n_heads) for s in self.sublayers()}
        self.n_layers, self.n_heads = self.attention["d"]
        self.width, self.start_id = self.config.d_model, self.config.decoder_start_token_id
        self.max_tokens = getattr(self.config, "max_position_embeddings", None) or 1024

    def sublayers(self) -> list[Sublayer]:
        return sublayers(self.module)

    def __repr__(self) -> str:
        return super().__repr__().replace(", ", f", {self.attention['e'][0]} encoder and ", 1)


def expect_decoder(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"Expected a circutils model, not a {type(model).__name__}: call load_model first.")
    if isinstance(model, Translator):
        raise InputError(
            f"{model.name} is an encoder-decoder, and this needs a decoder-only model. With a translation model, "
            "use contrast, read_attention, set_attention, disable_heads and tune_attention."
        )


def expect_translator(model: object) -> None:
    if not isinstance(model, Translator):
        raise InputError(f"This needs a translation model from load_model, of type {', '.join(LAYOUTS)}.")


def stand_in(model: Model) -> Model:
    """New modules over the same weights, frozen."""
    shared: dict[int, Any] = {id(p): torch.nn.Parameter(p.detach(), False) for p in model.module.parameters()}
    shared |= {id(buffer): buffer for buffer in model.module.buffers()}
    return replace(model, module=deepcopy(model.module, shared))


def _wrap(module: Any, *arguments: Any) -> Model:
    return (Translator if module.config.model_type in LAYOUTS else Model)(module, *arguments)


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
        return _wrap(module, tokenizer, name, bos, chat)
    if (device, dtype, device_map) != (None, None, None):
        raise InputError("A loaded model is used as it is: move or cast it yourself with `.to(...)`.")
    if isinstance(source, Model):
        return _wrap(source.module, tokenizer or source.tokenizer, source.name, bos, chat)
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
    return _wrap(source, tokenizer, source.name_or_path or source.config.model_type, bos, chat)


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
    if model_type not in (*ARCHITECTURES, *LAYOUTS, "gemma3"):
        raise unsupported(model_type)
    config = transformers.AutoConfig.from_pretrained(source, **where)
    translates = model_type in LAYOUTS
    (refuse_quantised if translates else architecture_of)(config)  # before the weights are downloaded
    loader = transformers.AutoModelForSeq2SeqLM if translates else transformers.AutoModelForCausalLM
    if tokenizer is None:
        with suppress(ValueError):
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **where)
        if tokenizer is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise InputError(f"{name!r} has no usable tokenizer files: save them there, or pass tokenizer=.")
    try:
        module, loading = loader.from_pretrained(
            source,
            dtype=DTYPES.get(dtype, dtype),
            device_map=device_map or {"": device},
            use_safetensors=True,  # the older format is a pickle, which can run code
            output_loading_info=True,
            **where,
        )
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
    from peft import PeftModel  # slow to import

    if not Path(folder, "adapter_model.safetensors").is_file():
        raise InputError(f"{folder!r} has no adapter_model.safetensors: save the adapter in that format.")
    if tokenizer is None and Path(folder, "tokenizer_config.json").is_file():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    module, tokenizer = _from_checkpoint(base, tokenizer, device, dtype, device_map)
    return PeftModel.from_pretrained(module, folder).merge_and_unload().eval(), tokenizer
