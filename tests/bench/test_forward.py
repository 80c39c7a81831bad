"""The benchmark's forward passes."""

import contextlib
import io
import json

import pytest

import gokern as gk
from gokern.__main__ import main
from gokern.bench._suite import startup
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


def test_first_prompts_are_timed_with_and_without_patch(monkeypatch, tmp_path):
    def in_this_process(script, cache, bench):  # a new one takes seconds to import transformers
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(script)
        return json.loads(printed.getvalue())

    monkeypatch.setattr(startup, "in_new_process", in_this_process)
    assert main(["bench", "stalls", "--quick", "--json", str(tmp_path / "stalls")]) == 0
    (result,) = json.loads((tmp_path / "stalls").read_text())["results"]
    assert [len(seconds) for seconds in result["seconds_by_prompt"].values()] == [3] * 3
