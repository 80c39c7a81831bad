"""`Decoder`'s calls, on the default device."""

import concurrent.futures
import gc
import os
import pathlib
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import gokern as gk
from gokern._decoder._engine import Engine
from gokern._runtime import _progress
from support.harness import each

from .models import VOCABULARY, make, padded, prompts

ROWS = prompts(5, 70)
LONG = 100_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make(max_position_embeddings=2 * LONG).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def decoder(folder):
    return gk.Decoder.load(folder)


@pytest.fixture(scope="module")
def greedy(decoder):
    return decoder.generate(ROWS, 12)


def test_a_sequence_does_not_depend_on_its_neighbours_or_on_the_cache(folder, decoder, greedy):
    assert [decoder.generate([row], 12)[0] for row in ROWS] == greedy
    assert gk.Decoder.load(folder, cache_tokens=128).generate(ROWS, 12) == greedy
    sampled = decoder.generate(ROWS, 12, temperature=1.0, seed=3)
    assert decoder.generate([ROWS[0], [5]], 12, temperature=1.0, seed=3)[0] == sampled[0] != greedy[0]


def test_settings(decoder, greedy):
    assert decoder.generate(np.array([ROWS[0]] * 3), [0, 2, 5]) == [[], greedy[0][:2], greedy[0][:5]]
    assert decoder.generate([], 5) == []
    assert decoder.generate(ROWS, 12, top_k=1) == greedy != decoder.generate(ROWS, 12, top_k=50)
    assert decoder.generate(ROWS, 12, temperature=1.0) != decoder.generate(ROWS, 12, temperature=1.0)
    mixed = decoder.generate(ROWS[:2], 12, temperature=[0, 5])
    assert mixed[0] == greedy[0] and mixed[1] != greedy[1]

    end = greedy[0][2]
    assert decoder.generate(ROWS[:1], 12, stop=end) == [greedy[0][: greedy[0].index(end) + 1]]
    options = {"max_new_tokens": 12, "min_new_tokens": 5, "repetition_penalty": 1.7}
    wanted = make().generate(**padded(ROWS[:1]), eos_token_id=end, **options)[:, len(ROWS[0]) :]
    assert decoder.generate(ROWS[:1], stop=[end], **options) == wanted.tolist()


@each(
    "rows, options, error, words",
    [
        ([[1], []], {}, ValueError, "prompt 1 is empty"),
        ([[VOCABULARY]], {}, ValueError, f"token {VOCABULARY}"),
        ([[1]], {"max_new_tokens": 3 * LONG}, ValueError, "positions"),
        ([[1]], {"max_new_tokens": None}, TypeError, "max_new_tokens"),
        ([1, 2], {}, TypeError, "prompt 0 must be a sequence"),
        ("text", {}, TypeError, "prompts"),
        ([[1]], {"top_p": 2}, ValueError, "top_p"),
        ([[1]], {"top_k": [1, 2]}, ValueError, "top_k has 2 values"),
        ([[1]], {"seed": 0.5}, TypeError, "seed"),
        ([[1]], {"stop": "."}, TypeError, "stop"),
    ],
)
def test_wrong_requests(decoder, rows, options, error, words):
    with pytest.raises(error, match=words):
        decoder.generate(rows, **{"max_new_tokens": 2} | options)


def test_a_prompt_longer_than_the_cache(folder):
    with pytest.raises(ValueError, match="the cache holds 64"):
        gk.Decoder.load(folder, cache_tokens=64).stream(ROWS[0], 1)


def test_the_cache_shrinks_until_there_is_memory_for_it(decoder, greedy, monkeypatch):
    def start(*args, cache_tokens, real=Engine.start, **options):
        if cache_tokens > 130:
            raise gk.OutOfMemoryError("there is no room")
        return real(*args, cache_tokens=cache_tokens, **options)

    monkeypatch.setattr(Engine, "start", start)
    assert decoder.generate(ROWS, 12) == greedy
    with pytest.raises(gk.OutOfMemoryError):
        decoder.generate(ROWS, 100)


def test_streams_may_be_abandoned_and_interleaved(decoder, greedy):
    abandoned, paused = decoder.stream(ROWS[0], LONG), decoder.stream(ROWS[1], 12)
    assert (next(abandoned), next(paused)) == (greedy[0][0], greedy[1][0])
    del abandoned
    assert decoder.generate(ROWS, 12) == greedy
    assert list(paused) == greedy[1][1:]
    assert list(decoder.stream([4], 6, top_p=0.9, seed=1)) == decoder.generate([[4]], 6, top_p=0.9, seed=1)[0]


def test_two_threads(decoder, greedy):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda row: decoder.generate([row], 12)[0], ROWS * 2)) == greedy * 2


def test_ctrl_c_leaves_it_usable(decoder, greedy):
    """The call would take many minutes."""
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        decoder.generate(ROWS, LONG)
    assert decoder.generate(ROWS, 12) == greedy


def test_progress_shows_on_a_terminal(decoder, monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    decoder.generate([[1], [2]], 3)
    assert "6/6 tokens" in capsys.readouterr().err


def test_explain(decoder):
    step, weights = decoder.explain(), sum(weight.nbytes for weight in make().parameters())
    assert 0.9 * weights < step.bytes + VOCABULARY * 128 * 4 < 1.1 * weights  # the embedding is not read whole
    assert decoder.explain(batch=8, length=500).bytes > step.bytes
    assert "qkv" in repr(step) and (step.seconds is None) == (decoder.device == "cpu") == (step.launches == 0)


def test_memory_is_flat_over_ten_thousand_requests(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 16}
    make(**sizes).save_pretrained(tmp_path)
    decoder, used = gk.Decoder.load(tmp_path, cache_tokens=1024), []
    for _ in range(5):
        for _ in range(100):
            decoder.generate([[1, 2]] * 20, 1)
        gc.collect()
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
        used.append((sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE")))
    assert used[-1][0] - used[1][0] < 200 and used[-1][1] - used[1][1] < 16 << 20


def test_it_needs_no_torch(folder, greedy):
    program = (
        f"import sys, gokern; print(gokern.Decoder.load(sys.argv[1]).generate({ROWS}, 12), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, folder], text=True) == f"{greedy} False\n"
