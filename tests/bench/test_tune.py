"""Tuning. Timings come from NumPy functions of known cost, and kernels run on the simulator."""

import collections
import json
import threading
import time

import numpy as np
import pytest
import torch

import gokern as gk
from gokern._runtime import _library
from gokern.bench import _choices, _tune
from gokern.bench._fingerprint import digest
from gokern.bench._suite import tuning
from gokern.bench._suite.harness import Bench

SOURCE = """
#define STEP 1
__global__ void accumulate(int n, const float *x, float *y) {
  static_assert(STEP < 8, "too long a step");
  for (int i = (blockIdx.x * blockDim.x + threadIdx.x) * STEP, j = 0; j < STEP && i + j < n; ++j) y[i + j] += x[i + j];
}"""
X = np.linspace(0.1, 2, 48, dtype=np.float32)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch, hardly_any_timing):
    monkeypatch.setattr(_tune._store, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(_tune._machine, "cold_bytes", lambda device: 1 << 10)
    return tmp_path / "tuning"


@pytest.fixture
def timed(monkeypatch):
    """The names of the settings that get timed."""
    names, real = collections.Counter(), _tune.timed
    monkeypatch.setattr(_tune, "timed", lambda some, *a, **k: names.update(c.name for c in some) or real(some, *a, **k))
    return names


def doubled(x, wait, error=0):
    if wait:
        time.sleep(wait / 1000)
    return 2 * x + error


def test_the_best_is_the_fastest_that_is_correct():
    space = [{"wait": 2}, {"wait": 0, "error": 1}, {"wait": "long"}, {"wait": 0}, {"wait": 9}]
    report = gk.bench.tune(doubled, X, space=space, reference=lambda x: x + x, where=lambda wait, **_: wait != 9)
    assert report.best == {"wait": 0}
    found = [(row.name, row.correct) for row in report.rows]
    assert found == [("reference", True), ("wait=0", True), ("wait=2", True), ("wait=0, error=1", False)]
    assert list(report.failed) == ["wait=long"]
    for text in repr(report), report._repr_html_():
        assert "4 settings: 1 wrong, 1 failed" in text
        assert "[failed] wait=long: TypeError" in text
    assert json.loads(report.to_json())["best"] == report.best
    figure = pytest.importorskip("matplotlib.figure").Figure()
    assert [label.get_text() for label in report.plot(figure.subplots()).get_xticklabels()] == ["0", "2"]


def test_only_what_is_new_is_timed(timed, store):
    def new(fn, x, waits, **keywords):
        timed.clear()
        gk.bench.tune(fn, x, space={"wait": waits}, **keywords)
        return set(timed)

    assert new(doubled, X, [0, 1]) == {"wait=0", "wait=1"}
    assert new(doubled, X + 1, [0, 1, 2]) == {"wait=2"}
    assert new(doubled, X, [0], reuse=False) == new(doubled, X[:9], [0]) == {"wait=0"}
    assert new(lambda x, wait: x + x, X, [0]) == {"wait=0"}
    for path in store.iterdir():
        path.write_text(path.read_text()[:50])
    assert new(doubled, X, [0]) == {"wait=0"}


@pytest.mark.parametrize(
    ("space", "error"), [({"wait": 1}, TypeError), ([1], TypeError), ({}, ValueError), ({"x": [1]}, RuntimeError)]
)
def test_a_bad_space_is_refused(space, error):
    with pytest.raises(error, match=r"^tune: "):
        gk.bench.tune(doubled, X, space=space)


def test_an_output_that_already_holds_the_answer_passes_nothing():
    def fill(x, y, count):
        y[:count] = 2 * x[:count]

    report = gk.bench.tune(fill, X, 2 * X, space={"count": [48, 40]})
    assert [row.correct is False for row in report.rows] == [False, True]


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_compile_apart_and_failures_are_skipped(device, monkeypatch):
    kernel, compilers, callers, ask = gk.Kernel(SOURCE), set(), set(), _library.ask

    def watching(service, *args):
        if service == "kernel_compile" and "-DSTEP" in args[3]:
            compilers.add(threading.current_thread())
        return ask(service, *args)

    def accumulate(x, y, step, block):
        callers.add(threading.current_thread())
        kernel.define(STEP=step)(1, block, (48, x, y))

    monkeypatch.setattr(_library, "ask", watching)
    x, y = gk.asarray(X, device=device), gk.asarray(X, device=device)
    report = gk.bench.tune(accumulate, x, y, space={"step": [8, 2, 1], "block": [32, 2048]})
    assert report.best == {"step": 2, "block": 32}
    assert [(row.name, row.correct) for row in report.rows] == [("step=2, block=32", True), ("step=1, block=32", False)]
    assert "too long a step" in report.failed["step=8, block=32"]
    assert "block is" in report.failed["step=2, block=2048"]
    assert compilers
    assert callers == {threading.current_thread()} != compilers & callers
    np.testing.assert_array_equal(gk.asnumpy(y), X)


def test_define():
    kernel, y = gk.Kernel(SOURCE), 0 * X
    assert kernel.define(STEP=2) is kernel.define(STEP=2)
    kernel.define(STEP=8 - 4).define(STEP=2)(1, 4, (48, X, y), device="sim")
    assert np.count_nonzero(y) == 8
    with pytest.raises(gk.CompileError, match=r"\(4\).*too long"):
        kernel.define(STEP=8)
    with pytest.raises(TypeError, match="define: STEP"):
        kernel.define(STEP=[1])


@pytest.mark.usefixtures("forget_compiled_code")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu("torch"))])
def test_autotune_updates_in_place_once_and_compiles(device):
    kernel, where = gk.Kernel(SOURCE), {"device": "sim"} if device == "cpu" else {}

    @gk.autotune(space={"step": [2, 1]})
    def accumulate(x, y, step):
        kernel.define(STEP=step)(2, 32, (x.numel(), x, y), **where)

    x, y = torch.tensor(X, device=device), torch.zeros(48, device=device)
    accumulate(x, y)
    assert torch.equal(y, x)
    assert len(accumulate.report.rows) == 2
    torch.compile(lambda x, y: accumulate(x, y), fullgraph=True, backend="aot_eager")(x, y)
    assert torch.equal(y, 2 * x)
    torch.compile(lambda x, y: accumulate(x[:9], y[:9]), backend="eager")(x, y)
    assert torch.equal(y[:10], torch.cat([3 * x[:9], 2 * x[9:10]]))


def test_autotune_checks_its_choice_at_an_integer_that_the_tile_does_not_divide():
    @gk.autotune(space={"tile": [1, 4]})
    def head(x, n, tile):
        time.sleep(0.002 * (tile == 1))
        return np.where(np.arange(len(x)) < n // tile * tile, 2 * x, 0)

    for n in 32, 30:
        np.testing.assert_array_equal(head(X, n), np.where(np.arange(len(X)) < n, 2 * X, 0))


def test_autotune_keeps_a_choice_for_each_class_and_checks_it_at_new_sizes(timed):
    def tiled(x, tile):
        time.sleep(0.002 * (tile == 1))
        return np.pad(2 * x[: len(x) // tile * tile], (0, len(x) % tile))

    def tunes(fn, x):
        timed.clear()
        np.testing.assert_array_equal(fn(x), 2 * x)
        return bool(timed)

    first, second = (gk.autotune(space={"tile": [1, 4]})(tiled) for _ in range(2))
    assert tunes(first, X)
    assert first.report.best == {"tile": 4}
    assert [tunes(first, x) for x in (X, X[:44], X[:43], X[:16], X.astype(float))] == [False, False, True, True, True]
    assert [tunes(second, x) for x in (X, X[:43])] == [False, False]
    assert second.report is None
    with pytest.raises(TypeError, match="tuning chooses"):
        first(X, tile=1)


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_a_call_finds_the_setting_of_its_own_sizes_and_numbers(make, monkeypatch):
    chosen = iter(range(100))
    monkeypatch.setattr(_choices.Chooser, "choose", lambda *_: {"number": next(chosen)})
    tuned, x = gk.autotune(space={"number": [0]})(lambda *_, number, **__: number), make(4)
    calls = [(x,), (make(5),), (make((4, 1)),), (x > 0,), (x, None), (x, 0.5), (x, True), (x, "a"), ([x],)]
    calls += [(x, number) for number in (1, 2, 3, 5, 2**70)]
    for _ in range(2):
        assert [tuned(*call) for call in calls] == list(range(len(calls)))
    assert [tuned(x + 1), tuned(x, 1.5), tuned(x, 7), tuned(x, more=1)] == [0, 5, 12, len(calls)]


@pytest.mark.parametrize("key", [["n"], lambda x, n: n])
def test_a_key_replaces_the_class_of_shape(key):
    tuned = gk.autotune(space={"wait": [0]}, key=key)(lambda x, n, wait: x * n)
    reports = []
    for call in (lambda: tuned(X, 5)), (lambda: tuned(X[:2], n=5)), (lambda: tuned(X, 6)):
        call()
        reports.append(tuned.report)
    assert reports[0] is reports[1] is not reports[2]


def test_the_benchmark_tunes_a_correct_kernel():
    section = tuning.many_settings(Bench(quick=True), "tuning", 0, n=128, count=1)
    assert section.correct, section.text


def test_stored_choices_follow_the_code_in_a_class():
    def digests(size, step):
        class Ops:
            SIZE, kernel = size, gk.Kernel(SOURCE).define(STEP=step)

            @staticmethod
            def launch():
                return Ops.SIZE

        return digest(lambda: Ops.launch()), digest(lambda: Ops.kernel), digest(Ops())

    first = digests(1, 1)
    assert digests(1, 1) == first
    assert not {*digests(2, 2)} & {*first}
