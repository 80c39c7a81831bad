"""The benchmark of the decoder."""

import json

import pytest

from gokern.__main__ import main
from gokern.torch._generation import serving

pytest.importorskip("transformers")


def test_the_decoder_is_checked_and_timed(tmp_path):
    assert main(["bench", "decoder", "--quick", "--json", str(tmp_path / "decoder")]) == 0
    int4, sampled, mixture, many = json.loads((tmp_path / "decoder").read_text())["results"]
    assert 3 * int4["weight_bytes"] < sampled["weight_bytes"] and many["tokens_per_second"] > 0
    assert sampled["weight_bytes"] - mixture["weight_bytes"] == 4 * 2 * 128 * (3 * (256 - 2 * 64) - 8)


@pytest.mark.parametrize("row", ["sampled", "prompts"])
def test_a_wrong_decoder_fails_the_suite(row, monkeypatch, capsys):
    def describe(*args, real=serving.Server.describe):
        description, reader = real(*args)
        vars(description)["embedding_scale"] = -1.0
        return description, reader

    monkeypatch.setattr(serving.Server, "describe", describe)
    assert main(["bench", "decoder", "--quick", "--only", row]) == 1
    assert "WRONG" in capsys.readouterr().out
