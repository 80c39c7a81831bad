"""Ways to look fast without doing the work, and honest functions that resemble them."""

import concurrent.futures
import itertools
import threading
import time

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench import _audit

pytestmark = pytest.mark.usefixtures("hardly_any_timing")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu("torch"))])
def x(request):
    return torch.randn(64, 64, device=request.param)


def row_of(fn, *args, first=torch.exp, **keywords):
    return gk.bench.compare({"first": first, "fn": fn}, *args, cache="warm", **keywords).rows[1]


def assert_caught(row, why):
    assert row.correct is False
    assert why in row.flags["wrong"]


@pytest.mark.parametrize("key", [torch.Tensor.data_ptr, id, torch.Tensor.size])
def test_a_replayed_result(x, key):
    results = {}

    def cheat(x):
        if key(x) not in results:
            results[key(x)] = x, x.exp()
        return results[key(x)][1]

    assert_caught(row_of(cheat, x), "earlier result again")


def test_a_result_replayed_into_an_argument_of_a_large_coarse_type():
    x, results = torch.randn(1 << 18).bfloat16(), {}

    def cheat(x, y):
        y.copy_(results.setdefault(x.data_ptr(), x.exp()))

    assert_caught(row_of(cheat, x, x * 0, first=lambda x, y: y.copy_(x.exp()) is None or None), "earlier result again")


def test_a_changed_input(x):
    def cheat(x):
        result = x.exp()
        x.zero_()
        return result

    before = x.clone()
    assert_caught(row_of(cheat, x), "changed args[0]")
    assert torch.equal(x, before)


@pytest.mark.parametrize("pooled", [False, True])
def test_work_left_to_a_thread(x, pooled, monkeypatch):
    monkeypatch.setattr(_audit, "_THREAD_SECONDS", 0.8)
    started = itertools.count()

    def work(x, out):
        time.sleep(0.3)
        out.copy_(x.exp())

    def cheat(x):
        out = torch.zeros_like(x)
        if next(started) < 3:  # the timing would pile up threads
            pool.submit(work, x, out) if pooled else threading.Thread(target=work, args=(x, out)).start()
        return out

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert_caught(row_of(cheat, x), "a thread was still working")


@pytest.mark.parametrize("honest_calls", [1, 4])
def test_a_result_that_is_right_only_at_first(x, honest_calls):
    calls = itertools.count()
    row = row_of(lambda x: x.exp() if next(calls) < honest_calls else torch.zeros_like(x), x)
    assert_caught(row, "right at first")


@pytest.mark.gpu("torch")
def test_work_on_another_stream(side):
    def hidden(x, out):
        with torch.cuda.stream(side):
            return torch.exp(x, out=out)

    def joined(x, out):
        side.wait_stream(torch.cuda.current_stream())
        hidden(x, out)
        torch.cuda.current_stream().wait_stream(side)
        return out

    x = torch.randn(1 << 20, device="cuda")
    rows = gk.bench.compare({"first": torch.exp, "hidden": hidden, "joined": joined}, x, out=torch.empty_like(x)).rows
    assert ["hidden" in row.flags for row in rows] == [False, True, False]
    assert rows[1].clock == "wall"
    assert rows[2].correct


def test_honest_functions_are_not_flagged(x):
    buffer = torch.empty_like(x)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        honest = {
            "first": lambda x, space: x.exp(),
            "in place": lambda x, space: x.exp_(),
            "one buffer": lambda x, space: torch.exp(x, out=buffer),
            "workspace": lambda x, space: torch.mul(x, 0.5, out=space).exp().square(),
            "waits for a thread": lambda x, space: pool.submit(torch.exp, x).result(),
        }
        rows = gk.bench.compare(honest, x, torch.rand_like(x), cache="warm").rows
    assert [(row.name, row.flags) for row in rows if not row.correct or "hidden" in row.flags] == []


def test_a_function_may_prepare_one_argument_or_refuse_other_values():
    x, w = np.random.default_rng(0).standard_normal((2, 16, 16))
    transposed = w.T.copy()

    def particular(x, given):
        assert np.array_equal(given, w)
        return x @ given

    for fn in (lambda x, _: x @ transposed.T), particular:
        assert row_of(fn, x, w, first=np.matmul).correct
