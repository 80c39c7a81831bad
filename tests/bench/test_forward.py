"""The benchmark's forward passes."""

import json

import pytest

import gokern as gk
from gokern.__main__ import main
from gokern.torch._patching import attending

pytest.importorskip("transformers")


def test_each_model_is_checked_and_timed(tmp_path):
    assert main(["bench", "forward", "--quick", "--json", str(tmp_path / "forward")]) == 0
    patching, *models = json.loads((tmp_path / "forward").read_text())["results"]
    assert patching["patch_seconds"] > 0 and [len(result["ratios"]) for result in models] == [1] * 5


def test_wrong_attention_fails_the_suite(monkeypatch):
    monkeypatch.setattr(attending, "attention", lambda q, k, v, **options: gk.attention(q, k, -v, **options))
    monkeypatch.setattr(attending, "has_tensor_cores", lambda x: True)
    assert main(["bench", "forward-eager", "--quick", "--only", "llama"]) == 1
