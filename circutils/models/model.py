"""A transformers model with its tokenizer."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from circutils.errors import InputError
from circutils.models.architectures import ARCHITECTURES, architecture_of, find
from circutils.models.blocks import Block
from circutils.sites import Point

MAX_TOKENS = 16_384


@dataclass(repr=False, eq=False)
class Model:
    """A plain transformers model (`module`), its `tokenizer`, and how text becomes tokens."""

    module: Any
    tokenizer: Any
    name: str
    bos: bool | None = None
    chat: bool = False
    verified: bool = field(default=False, init=False)  # the engine has been compared with `module`

    def __post_init__(self) -> None:
        self.architecture = architecture_of(self.module.config)
        self.translates = self.architecture.translates
        self.config = self.module.config if self.translates else self.module.config.get_text_config()
        self._refuse_what_cannot_run()
        self.decoder = "d" if self.translates else "a"  # the stack whose stream becomes logits
        blocks, device = self.every_block(), self.module.device
        self.attention = {
            block.stack: (block.layer + 1, block.n_heads) for block in blocks
        }  # layers and heads
        self.n_layers, self.n_heads = self.attention[self.decoder]
        self.n_kv_heads, self.head_width = blocks[-1].n_kv_heads, blocks[-1].head_width
        self.shapes = _shapes(blocks, self.config.hidden_size)
        self.mlp_widths = tuple(block.n_neurons for block in self.blocks())
        self.weight_bytes = sum(p.nbytes for p in self.module.parameters() if p.device == device)
        self.width: int = self.config.hidden_size
        self.max_tokens: int = min(getattr(self.config, "max_position_embeddings", None) or 1024, MAX_TOKENS)
        self.start_id: Any = getattr(self.config, "decoder_start_token_id", None)
        # Past this many tokens, LongRoPE turns every position of a text by other angles.
        rope = getattr(self.config, "rope_parameters", None) or {}
        is_long_rope = rope.get("rope_type") == "longrope"
        self.long_above: int | None = rope["original_max_position_embeddings"] if is_long_rope else None

    def _refuse_what_cannot_run(self) -> None:
        if not self.translates:
            if self.module.get_output_embeddings() is None:
                raise InputError("This model has no language-model head: load it with AutoModelForCausalLM.")
            if self.chat and not self.tokenizer.chat_template:
                raise InputError(f"{self.name} has no chat template: load it with chat=False.")
            if self.bos and self.tokenizer.bos_token_id is None:
                raise InputError(f"{self.name} has no BOS token: leave out bos=True.")
            return
        if not self.config.is_encoder_decoder or not hasattr(self.module, "lm_head"):
            raise InputError("This model cannot translate: load it with AutoModelForSeq2SeqLM.")
        if self.chat or self.bos is not None:
            raise InputError(
                "A translation model has its own prefix or language tags: leave out chat and bos."
            )
        if len({parameter.device for parameter in self.module.parameters()}) > 1:
            raise InputError("A translation model must lie on one device: load it without a device_map.")

    @property
    def dtype(self) -> torch.dtype:
        """How the weights are stored."""
        return self.module.dtype

    def stack(self, name: str | None = None) -> Any:
        """The module that holds the decoder's parts, or with `"e"` the encoder's."""
        if self.translates:
            return self.module.get_encoder() if name == "e" else self.module.get_decoder()
        return getattr(self.module.base_model, "language_model", self.module.base_model)

    def part(self, name: str, stack: str | None = None) -> Any:
        """A module of a stack by its name in the architecture table, or None."""
        return find(self.stack(stack), getattr(self.architecture, name))

    def blocks(self, stack: str | None = None) -> list[Block]:
        """The decoder's blocks, or with `"e"` the encoder's, in the order in which they run."""
        kinds = "e" if stack == "e" else "dc" if self.translates else "a"
        return [
            Block(module, kind, layer, self.architecture, self.config)
            for layer, module in enumerate(self.part("blocks", stack))
            for kind in kinds
        ]

    def every_block(self) -> list[Block]:
        return self.blocks("e") + self.blocks() if self.translates else self.blocks()

    def __repr__(self) -> str:
        encoder = f"{self.attention['e'][0]} encoder and " if self.translates else ""
        dtype = str(self.dtype).removeprefix("torch.")
        return f"Model({self.name!r}, {encoder}{self.n_layers} layers of {self.n_heads} heads, {dtype})"


def _shapes(blocks: list[Block], width: int) -> dict[Point, tuple[int, int]]:
    """The number of units at each of a model's points, and their width. A pattern's is 0: it has no fixed one."""
    found: dict[Point, tuple[int, int]] = {}
    for block in blocks:
        heads, groups = (block.n_heads, block.head_width), (block.n_kv_heads, block.head_width)
        own = {"q": heads, "k": groups, "v": groups, "pattern": (block.n_heads, 0), "z": heads}
        if block.n_neurons:
            own["neuron"] = (block.n_neurons, 1)
        if block.has_mlp:
            own["mlp"] = (1, width)
        found |= {(block.stack, block.layer, kind): shape for kind, shape in own.items()}
        if block.stack != "c":  # the streams before and after it
            found |= {(block.stack, block.layer + step, "resid"): (1, width) for step in (0, 1)}
    return found


def expect_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"Expected a circutils model, not a {type(model).__name__}: call load_model first.")


def expect_decoder(model: Model) -> None:
    expect_model(model)
    if model.translates:
        raise InputError(
            f"{model.name} is an encoder-decoder, and this needs a decoder-only model. With a translation model, "
            "use patch, ablate, contrast, read_attention, set_attention, disable_heads and tune_attention."
        )


def expect_translator(model: Model) -> None:
    if not isinstance(model, Model) or not model.translates:
        kinds = ", ".join(name for name, row in ARCHITECTURES.items() if row.translates)
        raise InputError(f"This needs a translation model from load_model, of type {kinds}.")


def shallow_copy(model: Model) -> Model:
    """New modules over the same weights, frozen."""
    with torch.inference_mode(False):
        shared: dict[int, Any] = {
            id(p): torch.nn.Parameter(p.detach(), False) for p in model.module.parameters()
        }
    shared |= {id(buffer): buffer for buffer in model.module.buffers()}
    return replace(model, module=deepcopy(model.module, shared))
