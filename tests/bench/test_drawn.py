"""The benchmark's calls that are drawn afresh."""

import json
import threading

from gokern.__main__ import main
from gokern.bench._suite import draws, precompile


def titles(seed):
    drawn = draws.Draws(seed, on_gpu=True, quick=False)
    return [drawn.case().title for _ in range(300)]


def test_a_seed_decides_the_calls_and_reaches_every_type():
    assert titles(1) == titles(1) != titles(2)
    assert {title.split()[1] for title in titles(1)} == {"float16", "bfloat16", "float32", "float64"}


def test_each_call_is_checked_and_timed(tmp_path, capsys):
    assert main(["bench", "drawn", "--quick", "--seed", "3", "--json", str(tmp_path / "drawn")]) == 0
    results = json.loads((tmp_path / "drawn").read_text())["results"]
    assert [(result["seed"], len(result["ratios"])) for result in results] == [(3, 1)] * 12
    assert "--seed 3" in capsys.readouterr().out


def test_kernels_are_compiled_on_other_threads_whatever_fails():
    threads = []

    def works():
        return lambda: threads.append(threading.current_thread())

    precompile.in_threads([works, lambda: 1 / 0, lambda: lambda: 1 / 0] * 20)
    assert len(threads) == 20
    assert threading.current_thread() not in threads
