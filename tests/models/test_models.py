import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose

import circutils as cu
from circutils.models import checkpoints

ROWS = tiny.pairs(3)


def test_a_saved_checkpoint_loads_and_saves_again(any_model, tmp_path):
    expected = cu.patch(any_model, ROWS, "all").per_pair
    for folder in (tmp_path / "first", tmp_path / "second"):
        any_model.module.save_pretrained(folder)
        any_model = cu.load_model(folder, tokenizer=any_model.tokenizer, device="cpu")
        assert_allclose(cu.patch(any_model, ROWS, "all").per_pair, expected, atol=1e-4)
    assert cu.load_model(folder, tokenizer=any_model.tokenizer, dtype="bfloat16").dtype == torch.bfloat16


def test_offloaded_layers_give_the_same_scores(checkpoint):
    placed = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.2"], "cpu"
    )
    placed |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
    offloaded, whole = cu.load_model(checkpoint, device_map=placed), cu.load_model(checkpoint, device="cpu")
    assert offloaded.module.lm_head.weight.is_meta
    assert_allclose(
        cu.patch(offloaded, ROWS, "all").per_pair, cu.patch(whole, ROWS, "all").per_pair, atol=1e-4
    )


def test_other_architectures_are_refused_by_name(tokenizer, tmp_path):
    config = transformers.OPTConfig(
        hidden_size=8, ffn_dim=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=9
    )
    with pytest.raises(cu.InputError, match="'opt' architecture"):
        cu.load_model(transformers.OPTForCausalLM(config), tokenizer=tokenizer)
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    with pytest.raises(cu.InputError, match="'own' architecture"):
        cu.load_model(tmp_path)


def test_incomplete_and_pickled_checkpoints_are_refused(model, tmp_path):
    model.module.model.save_pretrained(tmp_path)
    with pytest.raises(cu.InputError, match="tokenizer"):
        cu.load_model(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    with pytest.raises(cu.InputError, match="lacks weights such as lm_head"):
        cu.load_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.module.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(cu.InputError, match="safetensors"):
        cu.load_model(tmp_path)
    with pytest.raises(cu.InputError, match="needs its tokenizer"):
        cu.load_model(model.module)


def test_a_local_revision_follows_contents_not_dates(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("circutils.io.files._REMEMBER_ABOVE", 1000)
    monkeypatch.setattr("circutils.io.files.cache", lambda: tmp_path)
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    weights, first = folder / "model.safetensors", checkpoints.revision(str(folder))
    weights.touch()
    assert checkpoints.revision(str(folder)) == first
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert checkpoints.revision(str(folder)) != first


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401 if "gated" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()


def locate(names, port, cache):
    script = (
        "import sys, circutils.models.checkpoints as c\nfor name in sys.argv[1:]:\n"
        "  try: c.locate(name)\n  except c.InputError as error: print(error)"
    )
    env = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(cache),
        "HF_HUB_OFFLINE": "0",
    }
    return subprocess.run(
        [sys.executable, "-c", script, *names], env=env, capture_output=True, text=True
    ).stdout.splitlines()


def test_hub_failures_each_give_one_sentence(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        gated, absent, path, folder = locate(
            ["a/gated", "a/absent", "./no/such/folder", str(tmp_path)], server.server_port, tmp_path
        )
        server.shutdown()
    (offline,) = locate(["a/any"], server.server_port, tmp_path)
    assert "accept its terms" in gated and "check the spelling" in absent and "check the spelling" in path
    assert "no config.json" in folder and "cannot be reached" in offline


def test_importing_does_not_load_optional_libraries():
    script = "import sys, circutils.running.cli; assert 'torch' not in sys.modules\n"
    script += "import circutils; circutils.patch; assert 'transformer_lens' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
