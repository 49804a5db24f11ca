"""A LoRA folder loads as the model that peft runs, or is refused."""

import json

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import circutils as cu

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.tensor([[5, 9, 200, 31, 7]])


@pytest.fixture
def adapter(tokenizer, tmp_path):
    """Saves an adapter with random weights, and returns the live model."""

    def save(tied, added=0, **options):
        tiny.module("llama", len(tokenizer), tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
        tokenizer.save_pretrained(tmp_path / "base")
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        if added:
            base.resize_token_embeddings(len(tokenizer) + added)
        live = peft.get_peft_model(base, peft.LoraConfig(r=2, **options)).eval()
        with torch.no_grad():
            for parameter in live.parameters():
                parameter += 0.2 * parameter.requires_grad * torch.randn_like(parameter)
        live.save_pretrained(tmp_path / "lora")
        return live

    return save


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"], "added": 3},
        {"target_modules": ["v_proj"], "added": 3},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"], "added": 3},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["up_proj"], "use_dora": True},
    ],
    ids=str,
)
def test_a_folder_gives_the_live_adapters_logits(adapter, tied, options, tmp_path):
    expected = adapter(tied, **options)(IDS).logits
    model = cu.load_model(tmp_path / "lora", device="cpu")
    torch.testing.assert_close(model.module(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    model.module.save_pretrained(tmp_path / "merged")
    again = cu.load_model(tmp_path / "merged", tokenizer=model.tokenizer, device="cpu")
    torch.testing.assert_close(again.module(IDS).logits, expected, atol=1e-4, rtol=1e-4)


def test_an_adapter_that_would_not_be_applied_is_refused(adapter, tmp_path):
    adapter(True, target_modules=["q_proj"])
    weights, config = (
        tmp_path / "lora" / "adapter_model.safetensors",
        tmp_path / "lora" / "adapter_config.json",
    )
    save_file(
        {name.replace("layers", "blocks"): w.clone() for name, w in load_file(weights).items()}, weights
    )
    with pytest.raises(cu.InputError, match="disagree on weights"):
        cu.load_model(tmp_path / "lora")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["c_attn"]}))
    with pytest.raises(cu.InputError, match="does not fit"):
        cu.load_model(tmp_path / "lora")
