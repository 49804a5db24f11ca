"""`circutils fetch`, on local checkpoints and a stand-in for the hub."""

import shutil
from pathlib import Path

import pytest
from toy import write_grid, write_notebook
from typer.testing import CliRunner

import circutils as cu
from circutils.datasets import sources
from circutils.models import checkpoints
from circutils.running.cli import app


def test_fetch_reports_each_part_and_goes_on_after_a_failure(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CIRCUTILS_DATA", str(tmp_path))
    shutil.copytree(checkpoint, "pickled")
    Path("pickled/model.safetensors").rename("pickled/pytorch_model.bin")
    write_notebook("study.ipynb")
    write_grid(vary={"model": ["pickled", str(checkpoint)], "seed": [0, 1]})
    result = CliRunner().invoke(app, ["fetch", "grid.yaml"])
    pickled, whole, data, installation, _ = result.output.splitlines()
    assert result.exit_code == 1 and pickled.startswith("failed") and "only safetensors" in pickled
    assert data.startswith("failed") and next(iter(sources.PUBLIC)) in data.replace("\\", "/")
    assert whole.startswith(f"ready  {checkpoint}") and installation.startswith("ready  installation: Python")


def test_weights_that_were_cut_short_are_fetched_again(checkpoint, tmp_path, monkeypatch):
    snapshot = shutil.copytree(checkpoint, tmp_path / "commit")
    weights, whole = snapshot / "model.safetensors", (checkpoint / "model.safetensors").read_bytes()

    def serve(repository, name, force_download=False, **_):
        return shutil.copy(checkpoint / name, snapshot) if force_download else snapshot / name

    monkeypatch.setattr(checkpoints, "hf_hub_download", serve)
    monkeypatch.setattr(checkpoints, "snapshot_download", lambda *_, **__: snapshot)
    weights.write_bytes(whole[:-9])
    with pytest.raises(cu.InputError, match="is damaged"):
        checkpoints.download(str(snapshot))
    assert checkpoints.download("someone/model") == snapshot and weights.read_bytes() == whole
