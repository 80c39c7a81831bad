"""The benchmark's patched model."""

import json

import pytest
import torch

import gokern as gk
from gokern.__main__ import main
from gokern.torch._patching import fused

pytest.importorskip("transformers")


def test_the_model_is_checked_and_timed(tmp_path, capsys):
    assert main(["bench", "model", "--quick", "--json", str(tmp_path / "model")]) == 0
    results = json.loads((tmp_path / "model").read_text())["results"]
    assert len(results) == (3 if gk.is_available() and torch.cuda.is_available() else 1)
    assert all(result["ratios"][0]["ratio"] > 0 for result in results)
    assert "the speed of unpatched" in capsys.readouterr().out


def test_a_wrong_fusion_fails_the_suite(monkeypatch):
    monkeypatch.setattr(fused, "add_rms_norm", lambda x, _, *rest, **more: gk.add_rms_norm(x, x, *rest, **more))
    assert main(["bench", "model", "--quick", "--only", "prefill"]) == 1
