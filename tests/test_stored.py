"""What released versions wrote opens whole, with the same numbers. Each folder of samples is named after its commit."""

import json
from pathlib import Path

import pytest

import circutils as cu

pytestmark = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("samples").glob("stored/*")), ids=lambda path: path.name
)


def expected(folder):
    return json.loads((folder / "expected.json").read_bytes())


def test_scores(folder, tmp_path):
    for name, total in expected(folder)["sum of absolute scores"].items():
        scores = cu.load_scores(folder / f"{name}.safetensors")
        assert scores.to_series().abs().sum() == pytest.approx(total, abs=1e-3)
        scores.save(tmp_path / "again")
        assert cu.load_scores(tmp_path / "again").per_pair.equals(scores.per_pair)


def test_a_circuit(folder, distilgpt2):
    circuit = cu.read_circuit(distilgpt2, folder / "circuit.json")
    found = {
        "edges": len(circuit),
        "faithfulness": cu.faithfulness(distilgpt2, folder / "pairs.csv", circuit).value,
    }
    assert found == pytest.approx(expected(folder)["circuit"], abs=1e-3)


def test_tuned_weights(folder, distilgpt2):
    models = {
        name: cu.load_update(folder / f"{name}.safetensors").merged(distilgpt2) for name in ("update", "lora")
    }
    found = {
        name: cu.measure(model, folder / "pairs.csv").mean()
        for name, model in (models | {"base": distilgpt2}).items()
    }
    assert found == pytest.approx(expected(folder)["mean logit difference"], abs=1e-3)
    with pytest.raises(cu.InputError, match="already in"):
        cu.load_update(folder / "lora.safetensors").merged(models["lora"])


def test_a_run(folder):
    claims = cu.read_runs([folder], "claims")
    assert len(claims) == len((folder / "run" / "claims.csv").read_bytes().splitlines()) - 1
    assert set(claims.model) == {
        json.loads((folder / "run" / "run.json").read_bytes())["parameters"]["model"]
    }
