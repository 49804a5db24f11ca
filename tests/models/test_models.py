import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from conftest import download
from huggingface_hub import errors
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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offloaded_layers_give_the_same_scores(checkpoint, dtype, monkeypatch):
    monkeypatch.setattr("circutils.models.precision._has_bfloat16", lambda model: False)
    placed = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.2"], "cpu"
    )
    placed |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
    offloaded, whole = (cu.load_model(checkpoint, device_map=where, dtype=dtype) for where in (placed, "cpu"))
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
        codes = {"gated": "GatedRepo", "v9": "RevisionNotFound", "": "RepoNotFound"}
        self.send_header("X-Error-Code", next(code for word, code in codes.items() if word in self.path))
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
        revision, gated, absent, path, folder = locate(
            ["a/b@v9", "a/gated", "a/absent", "./no/such/folder", str(tmp_path)], server.server_port, tmp_path
        )
        server.shutdown()
    (offline,) = locate(["a/any"], server.server_port, tmp_path)
    assert "accept its terms" in gated and "check the spelling" in absent and "check the spelling" in path
    assert (
        "has no revision 'v9'" in revision and "no config.json" in folder and "cannot be reached" in offline
    )


def test_importing_does_not_load_optional_libraries():
    script = "import sys, circutils.running.cli; assert 'torch' not in sys.modules\n"
    script += "import circutils; circutils.patch; assert 'transformer_lens' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_truncated_weights_are_named(checkpoint, tmp_path):
    weights = shutil.copytree(checkpoint, tmp_path / "copy") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(cu.InputError, match="cut short"):
        cu.load_model(weights.parent)


def test_loading_asks_for_no_code_from_the_hub(checkpoint, monkeypatch):
    load, asked = transformers.AutoModelForCausalLM.from_pretrained, {}
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM,
        "from_pretrained",
        lambda *a, **options: asked.update(options) or load(*a, **options),
    )
    cu.load_model(checkpoint)
    assert (asked["use_kernels"], asked["trust_remote_code"], asked["use_safetensors"]) == (
        False,
        False,
        True,
    )


def test_pickled_weights_are_replaced_by_the_hubs_conversion_of_the_same_ones(monkeypatch):
    blobs = {"main": "new", "refs/pr/1": "old", "refs/pr/2": "new", "refs/pr/45": "new"}
    authors = {"refs/pr/1": "SFconvertbot", "refs/pr/2": "someone", "refs/pr/45": "SFconvertbot"}

    def fetch(repository, name, revision):
        if name != "config.json":
            raise errors.EntryNotFoundError(name)
        return f"snapshots/commit-{revision[8:]}/config.json"

    hub = SimpleNamespace(
        model_info=lambda _, revision, **__: SimpleNamespace(
            siblings=[SimpleNamespace(rfilename="pytorch_model.bin", blob_id=blobs[revision])]
        ),
        get_repo_discussions=lambda *_, **__: [
            SimpleNamespace(author=a, git_reference=r) for r, a in authors.items()
        ],
    )
    monkeypatch.setattr(checkpoints, "HfApi", lambda: hub)
    monkeypatch.setattr(checkpoints, "hf_hub_download", fetch)
    assert checkpoints.weights_commit("a/b", "main") == "commit-45"
    del authors["refs/pr/45"]
    with pytest.raises(cu.InputError, match="pickles are never read"):
        checkpoints.weights_commit("a/b", "main")


def test_tests_are_skipped_only_where_the_hub_cannot_be_reached(tmp_path):
    with pytest.raises(cu.InputError, match="no config"):
        download(tmp_path)
