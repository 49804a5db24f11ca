"""Tiny random models of every architecture, a tokenizer for them, and random pairs."""

import random

import tokenizers
import torch
import transformers as hf

WORDS = [
    "cat",
    "dog",
    "bird",
    "fish",
    "red",
    "blue",
    "green",
    "big",
    "small",
    "runs",
    "sees",
    "eats",
    "the",
    "and",
    "near",
    "Paris",
    "Rome",
    "New",
    "York",
    "Delhi",
]
KEYWORDS = "def import from fn pub use public private static using void namespace function echo".split()  # noqa: SIM905
_SIZE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
_GROUPED = _SIZE | {"num_key_value_heads": 2}
_WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GEMMA = _GROUPED | _WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 7, "final_logit_softcapping": 1.0}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
_CONFIGS = {
    "gpt2": (
        hf.GPT2Config,
        {"n_embd": 32, "n_layer": 3, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    ),
    "llama": (
        hf.LlamaConfig,
        _GROUPED | {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e2}},
    ),
    "mistral": (hf.MistralConfig, _GROUPED | {"sliding_window": 3}),
    "qwen2": (hf.Qwen2Config, _GROUPED | _WINDOWS | {"use_sliding_window": True}),
    "qwen3": (hf.Qwen3Config, _GROUPED | {"head_dim": 16}),
    "gemma2": (hf.Gemma2Config, _GEMMA | {"attn_logit_softcapping": 1.0}),
    "gemma3_text": (hf.Gemma3TextConfig, _GEMMA | {"attn_logit_softcapping": 1.0}),
    "gemma3": (hf.Gemma3TextConfig, _GEMMA),
    "phi": (hf.PhiConfig, _SIZE),
    "phi_qk_norm": (hf.PhiConfig, _SIZE | {"qk_layernorm": True}),
    "gpt_neox": (hf.GPTNeoXConfig, _SIZE),
    "gpt_neox_serial": (hf.GPTNeoXConfig, _SIZE | {"use_parallel_residual": False}),
    "gemma": (hf.GemmaConfig, _GROUPED | {"head_dim": 16}),
    "ministral": (hf.MinistralConfig, _GROUPED | _WINDOWS | {"head_dim": 8}),
    "starcoder2": (hf.Starcoder2Config, _GROUPED | {"sliding_window": 3}),
    "stablelm": (hf.StableLmConfig, _GROUPED | {"use_qkv_bias": True}),
    "stablelm_parallel": (
        hf.StableLmConfig,
        _GROUPED | {"use_parallel_residual": True, "qk_layernorm": True},
    ),
    "smollm3": (hf.SmolLM3Config, _GROUPED | {"no_rope_layers": [1, 0, 1]}),
    "granite": (hf.GraniteConfig, _GROUPED | _GRANITE),
    "phi3": (hf.Phi3Config, _GROUPED | {"sliding_window": 5, "partial_rotary_factor": 0.5}),
    "olmo2": (hf.Olmo2Config, _GROUPED),
    "olmo3": (hf.Olmo3Config, _GROUPED | _WINDOWS),
    "qwen3_moe": (
        hf.Qwen3MoeConfig,
        _GROUPED
        | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    ),
    "mixtral": (hf.MixtralConfig, _GROUPED | {"num_local_experts": 3, "num_experts_per_tok": 2}),
}
ARCHITECTURES = list(_CONFIGS)
EXPERTS = ["qwen3_moe", "mixtral"]
WITHOUT_EDGES = ["olmo2", "olmo3"]
WITHOUT_DECOMPOSITION = [*EXPERTS, *WITHOUT_EDGES, "stablelm_parallel"]


def module(name, vocabulary, seed=0, **changes):
    """Every weight is random, norms and biases too, so that none can be skipped unnoticed."""
    kind, options = _CONFIGS[name]
    config = kind(
        vocab_size=vocabulary,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=None,
        **{"max_position_embeddings": 512} | options | changes,
    )
    if name == "gemma3":
        vision = _SIZE | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
        config = hf.Gemma3Config(text_config=config, vision_config=vision, mm_tokens_per_image=4)
    torch.manual_seed(seed)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def tokenizer(folder):
    """Byte-level BPE in which WORDS and KEYWORDS are single tokens. Padding is the BOS token, as in GPT-2."""
    trained = tokenizers.ByteLevelBPETokenizer()
    text = [form for word in WORDS + KEYWORDS for form in (word, f" {word}")] * 2
    trained.train_from_iterator(text, vocab_size=1000, special_tokens=["<s>"], show_progress=False)
    template = (
        "{{ bos_token }}{{ strftime_now('%Y') }} {% for m in messages %}[{{ m.content }}]{% endfor %}\n"
    )
    hf.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer,
        bos_token="<s>",
        eos_token="<s>",
        pad_token="<s>",
        chat_template=template,
    ).save_pretrained(folder)
    return hf.AutoTokenizer.from_pretrained(folder)


def pairs(n=5, seed=0, *, unequal=False, long_answers=False):
    """Pairs of 3 to 12 tokens that part at a random token."""
    rng, rows = random.Random(seed), []
    for _ in range(n):
        clean = rng.choices(WORDS, k=rng.randint(3, 12))
        at = rng.randrange(len(clean))
        corrupt = [*clean[:at], rng.choice([w for w in WORDS if w != clean[at]]), *clean[at + 1 :]]
        corrupt = rng.choice([corrupt[1:], [*corrupt, "the"]]) if unequal else corrupt
        words = rng.sample(WORDS, 6)
        answer, distractor = (
            " " + " ".join(words[i : i + (rng.randint(1, 3) if long_answers else 1)]) for i in (0, 3)
        )
        rows.append(
            {
                "clean": " ".join(clean),
                "corrupt": " ".join(corrupt),
                "answer": answer,
                "distractor": distractor,
            }
        )
    return rows


def labelled(n=9, seed=0, labels=("cat", "dog", "bird")):
    """Texts of 2 to 10 words, each of which starts with its label."""
    rng = random.Random(seed)
    return [
        {"text": " ".join([label, *rng.choices(WORDS[3:], k=rng.randint(1, 9))]), "label": label}
        for label in (labels * n)[:n]
    ]
