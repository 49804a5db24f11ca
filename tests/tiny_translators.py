"""Tiny random translation models with their real tokenizer classes, and slow references on plain transformers."""

import io
import json
import warnings
from contextlib import contextmanager

import sentencepiece
import torch
import transformers as hf
from transformers.masking_utils import AttentionMaskInterface, eager_mask

import circutils as cu

_SIZE = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "scale_embedding": True,
    "max_position_embeddings": 512,
}
_T5 = {"d_model": 32, "d_kv": 12, "d_ff": 48, "num_layers": 3, "num_heads": 4}
_CONFIGS = {
    "t5": (hf.T5Config, _T5),
    "t5_gated": (
        hf.T5Config,
        _T5
        | {
            "num_layers": 2,
            "num_decoder_layers": 3,
            "feed_forward_proj": "gated-gelu",
            "tie_word_embeddings": False,
        },
    ),
    "marian": (hf.MarianConfig, _SIZE | {"activation_function": "swish"}),
    "m2m_100": (hf.M2M100Config, _SIZE),
    "nllb": (hf.M2M100Config, _SIZE),
}
ARCHITECTURES = list(_CONFIGS)


def tokenizer(name, folder, target_lang=None):
    """A SentencePiece vocabulary in which common words are whole and rare ones have several tokens."""
    tables = [cu.datasets.pronoun_templates(language) for language in ("German", "French")]
    text = [
        " ".join([r.source, r.reference, *r.source_context, *r.target_context])
        for t in tables
        for r in t.itertuples()
    ]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*text, "translate English to German: French 0123456789?!"]),
        model_writer=(proto := io.BytesIO()),
        vocab_size=300,
        model_type="bpe",
        character_coverage=1.0,
        minloglevel=2,
    )
    (spm := folder / "pieces.model").write_bytes(proto.getvalue())
    trained = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    pieces = [trained.id_to_piece(i) for i in range(3, len(trained))]
    if name.startswith("t5"):
        return hf.T5Tokenizer([(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", *pieces)], extra_ids=0)
    vocabulary = {piece: i for i, piece in enumerate(("<s>", "<pad>", "</s>", "<unk>", *pieces))}
    if name == "nllb":
        merges = [(p[:i], p[i:]) for p in pieces for i in range(1, len(p)) if {p[:i], p[i:]} <= set(pieces)]
        return hf.NllbTokenizer(vocabulary, merges, extra_special_tokens=["eng_Latn", "deu_Latn", "fra_Latn"])
    (path := folder / "vocab.json").write_text(json.dumps(vocabulary), encoding="utf-8")
    if name == "m2m_100":
        return hf.M2M100Tokenizer(str(path), str(spm))
    with warnings.catch_warnings(action="ignore"):  # it recommends a package that its encoding does not use
        return hf.MarianTokenizer(str(spm), str(spm), str(path), source_lang="en", target_lang=target_lang)


def model(name, folder, **options):
    """Every weight is random, norms and biases too."""
    (kind, sizes), tokens = _CONFIGS[name], tokenizer(name, folder, **options)
    ids = {"pad_token_id": tokens.pad_token_id, "eos_token_id": tokens.eos_token_id}
    start = tokens.eos_token_id if kind is hf.M2M100Config else tokens.pad_token_id
    torch.manual_seed(0)
    config = kind(vocab_size=420, decoder_start_token_id=start, **ids, **sizes)
    module = hf.AutoModelForSeq2SeqLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
        if name == "marian":
            module.final_logits_bias.normal_()
    return cu.load_model(module, tokenizer=tokens)


def checkpoint(name, folder):
    folder.mkdir(parents=True)
    made = model(name, folder)
    made.module.save_pretrained(folder)
    made.tokenizer.save_pretrained(folder)
    return folder


def _attention(
    module, query, key, value, attention_mask, scaling=None, position_bias=None, softcap=None, **_
):
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = query @ key.mT * scaling + (0 if position_bias is None else position_bias)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    visible = torch.ones_like(scores, dtype=torch.bool)
    visible = visible if attention_mask is None else visible & (attention_mask == 0)
    pattern = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    module.seen = scores[0]
    for head, queries, keys, mass in getattr(module, "edits", ()):
        for i in range(pattern.shape[2]) if queries is None else queries:
            row, seen = pattern[0, head, i], visible[0, head, i]
            chosen = [j for j in keys if j < len(row) and seen[j]]
            if mass is None:
                row[:] = seen / seen.sum()
            elif 0 < len(chosen) < seen.sum():
                rest = seen.clone().index_fill_(0, torch.tensor(chosen), False)
                row[rest], row[chosen] = (1 - mass) * scores[0, head, i, rest].softmax(-1), mass / len(chosen)
    for head, change in getattr(module, "changes", ()):
        pattern = pattern.clone()
        change(pattern[0, head])
    module.pattern = pattern[0]
    return (pattern @ value).transpose(1, 2).contiguous(), pattern


hf.AttentionInterface.register("edited", _attention)
AttentionMaskInterface.register("edited", eager_mask)


def attention_module(lm, head):
    layer = int(head[1:].split(".")[0])
    projection = next(
        block.out for block in lm.every_block() if (block.stack, block.layer) == (head[0], layer)
    )
    return next(module for module in lm.module.modules() if projection in module.children())


@contextmanager
def edited(lm, heads=(), queries=(), keys=(), mass=None):
    """Edit probabilities row by row, in the model's own forward pass of one text."""
    configs = {id(m.config): m.config for m in lm.module.modules() if hasattr(m, "config")}.values()
    before = [config._attn_implementation for config in configs]
    for config in configs:
        config._attn_implementation = "edited"
    for head in heads:
        module = attention_module(lm, head)
        module.edits = [*getattr(module, "edits", ()), (int(head.split("h")[1]), queries, keys, mass)]
    with torch.no_grad():
        yield
    for head in heads:
        attention_module(lm, head).edits = ()
    for config, name in zip(configs, before, strict=True):
        config._attn_implementation = name


@contextmanager
def on_pattern(lm, name, change):
    """`change` gets one head's pattern, [queries, keys], in the model's own forward pass, and may write into it."""
    module = attention_module(lm, name)
    before = getattr(module, "changes", [])
    module.changes = [*before, (int(name.split(".")[1][1:]), change)]
    with edited(lm):
        yield
    module.changes = before


def score(lm, item, candidate):
    labels = torch.tensor([item.target_ids[candidate]])
    log_probs = lm.module(input_ids=torch.tensor([item.source_ids]), labels=labels).logits.log_softmax(-1)
    return log_probs.gather(2, labels[..., None])[0, item.unscored :].sum().item()


def ends(item, relation, candidate):
    """The method's table of relations, written out again."""
    t_p, t_c = item.T_P[candidate], item.T_C[candidate]
    return {
        "S_P->S_C": (item.S_P, item.S_C),
        "T_P->S_C": (t_p, item.S_C),
        "T_P->S_P": (t_p, item.S_P),
        "T_P->T_C": (t_p, t_c),
        "T_P->T_C+1": (t_p, [i + 1 for i in t_c]),
        None: (None, ()),
    }[relation]


def margin(lm, item, heads=(), relation=None, mass=None):
    scores = []
    for candidate in range(len(item.target_ids)):
        with edited(lm, heads, *ends(item, relation, candidate), mass):
            scores.append(score(lm, item, candidate))
    return scores[0] - max(scores[1:])
