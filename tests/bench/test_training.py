"""The benchmark's training steps, and its call that needs a gradient."""

import json

import pytest

from gokern.__main__ import main
from gokern.torch._patching import training

pytest.importorskip("transformers")


def test_each_row_is_checked_and_timed(tmp_path):
    assert main(["bench", "training", "--quick", "--json", str(tmp_path / "training")]) == 0
    *rows, curve = json.loads((tmp_path / "training").read_text())["results"]
    assert [len(row["ratios"]) for row in rows] == [0, 1, 0, 1] and all(row["gradient_norm"] > 0 for row in rows)
    assert len(curve["eager"]) == len(curve["patched"]) == 20


@pytest.mark.parametrize("only", ["small step, patched", "curve"])
def test_a_wrong_gradient_fails_the_suite(monkeypatch, only):
    right = training.through_layers
    monkeypatch.setattr(training, "through_layers", lambda *args: [x if x is None else 2 * x for x in right(*args)])
    assert main(["bench", "training", "--quick", "--only", only]) == 1


def test_the_overhead_of_a_call_that_needs_a_gradient(hardly_any_timing, capsys):
    assert main(["bench", "overhead", "--quick", "--only", "gradient"]) == 0
    assert "the speed of torch, per call" in capsys.readouterr().out
