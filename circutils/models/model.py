"""A transformers model with its tokenizer."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from circutils.errors import InputError
from circutils.models.architectures import Block, architecture_of, head_width, refuse_quantised
from circutils.models.translators import LAYOUTS, Sublayer, sublayers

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
