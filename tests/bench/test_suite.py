"""The suite and its command line."""

import json

import pytest

import gokern as gk
from gokern.__main__ import main
from gokern.bench import _peers
from gokern.bench._suite import FAMILIES, sampled

pytestmark = pytest.mark.usefixtures("brief")


def test_info(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert gk.__version__ in text
    assert ("no usable GPU" in text) != gk.is_available()


def test_the_suite(tmp_path, capsys):
    tested_apart = {"backward", "decoder", "drawn", "forward", "forward-eager", "stalls", "training"}
    families = set(FAMILIES) - tested_apart - {"workbench", "model", "sampled", "fp8"}  # which need a GPU
    assert main(["bench", *families, "--quick", "--json", str(tmp_path / "all")]) == 0
    results = json.loads((tmp_path / "all").read_text())["results"]
    assert {result["family"] for result in results} == families
    assert all(ratio["ratio"] > 0 for result in results for ratio in result["ratios"])
    assert "gokern's speed" in capsys.readouterr().out


def test_only_picks_jobs_by_title(tmp_path, capsys):
    assert main(["bench", "rows", "--quick", "--only", "silu", "--only", "log_", "--json", str(tmp_path / "two")]) == 0
    results = json.loads((tmp_path / "two").read_text())["results"]
    assert sorted(result["title"].split()[0] for result in results) == ["log_softmax", "silu_mul"]
    assert main(["bench", "rows", "--only", "nonesuch"]) == 1
    assert "no title contains 'nonesuch'" in capsys.readouterr().err


def test_a_softmax_that_is_slightly_off_fails_the_suite(monkeypatch):
    softmax = gk.softmax
    monkeypatch.setattr(_peers, "ours", lambda _: _peers.Contender("gokern", lambda x: gk.mul(softmax(x), 1.02)))
    assert main(["bench", "rows", "--quick", "--only", "softmax"]) == 1


def test_attention_that_lacks_one_key_fails_the_suite(monkeypatch):
    short = _peers.Contender("gokern", lambda q, k, v: gk.attention(q, k[:, :, 1:], v[:, :, 1:]))
    monkeypatch.setattr(_peers, "ours", lambda *_: short)
    assert main(["bench", "attention", "--quick", "--only", "1x2048"]) == 1


def test_a_product_that_lacks_one_term_fails_the_suite(monkeypatch):
    matmul = gk.matmul
    short = _peers.Contender("gokern", lambda a, b: matmul(a[..., 1:], b[..., 1:, :]))
    monkeypatch.setattr(_peers, "ours", lambda *_: short)
    assert main(["bench", "matmul", "--quick", "--only", "in a batch"]) == 1


def test_a_wrong_result_fails_the_suite(monkeypatch, capsys):
    monkeypatch.setattr(gk, "add", gk.mul)
    assert main(["bench", "overhead"]) == 1
    assert "WRONG" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["nonesuch"], ["--json", "."]])
def test_bad_command_lines(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])


def test_a_run_that_never_starts_keeps_the_earlier_results(tmp_path):
    path = tmp_path / "results.json"
    path.write_text("earlier")
    assert main(["bench", "rows", "--quick", "--only", "nonesuch", "--json", str(path)]) == 1
    assert path.read_text() == "earlier"
    assert main(["bench", "rows", "--quick", "--only", "silu", "--json", str(path)]) == 0
    assert len(json.loads(path.read_text())["results"]) == 1


def test_the_sample_is_seeded_and_spans_the_families():
    cases = sampled.cases()
    assert len(cases) >= 200 and cases == sampled.cases()
    operations = {case.operation for case in cases}
    assert operations >= {"add", "softmax", "linear", "quantized_linear", "attention", "sort", "conv1d", "conv2d"}
