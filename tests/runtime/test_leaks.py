"""Calls keep nothing: no memory on the host or the GPU, and no reference to an argument."""

import concurrent.futures
import contextlib
import ctypes
import gc
import os
import sys
import time

import numpy as np
import pytest
import torch

import gokern as gk
from support.backends import CUPY, INTERFACE, NUMPY, STAGED, TORCH, TORCH_CPU, OnlyDLPack
from support.harness import each

X = np.arange(64, dtype=np.float32)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("_before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("_after", ctypes.c_size_t * 2))


def usage(backend):
    """Return each measure of memory, with the growth that noise can explain."""
    gc.collect()
    gk.clear_caches()  # runs Go's collector, which lets garbage grow as large as what earlier tests have left alive
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    found = {"resident bytes": (resident, 32 << 20), "Python's blocks": (sys.getallocatedblocks(), 1000)}
    if mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None):
        mallinfo.restype = _MallocInfo
        found["malloc's bytes"] = mallinfo().in_use, 2 << 20
    if backend is TORCH:
        found["torch's bytes"] = torch.cuda.memory_allocated(), 0
    if backend is CUPY:
        found["CuPy's bytes"] = CUPY.cupy.get_default_memory_pool().used_bytes(), 0
    return found


def growth(backend, before):
    """Return the measures that have grown by more than their noise."""
    grown = {name: (now - before[name][0], noise) for name, (now, noise) in usage(backend).items()}
    return {name: amount for name, (amount, noise) in grown.items() if amount > noise}


def call_and_be_refused(x, wrong, options, calls):
    refused = 0
    for number in range(calls // 2):
        gk.add(x, x, out=x if number % 2 else None, **options)
        try:
            gk.add(x, wrong, **options)
        except ValueError:
            refused += 1
    assert refused == calls // 2


# A staged call waits for the GPU, which the other workers share.
@each(
    "backend, calls", [*((backend, 100_000) for backend in (NUMPY, TORCH_CPU, TORCH, CUPY, INTERFACE)), (STAGED, 2400)]
)
def test_memory_stays_flat(backend, calls):
    x, wrong = backend.put(X), backend.put(X[:3])
    if backend is INTERFACE:
        x, wrong = gk.mul(x, 1), gk.mul(wrong, 1)
    call_and_be_refused(x, wrong, backend.options, calls // 10)
    before, references = usage(backend), sys.getrefcount(x)
    call_and_be_refused(x, wrong, backend.options, calls)
    assert growth(backend, before) == {}
    assert sys.getrefcount(x) == references


def mixed_calls(x):
    heads = x.view(1, 2, -1, 64)
    return [
        lambda: gk.add(x, x),
        lambda: gk.softmax(x),
        lambda: gk.rms_norm(x),
        lambda: gk.linear(x, x),
        lambda: gk.attention(heads, heads, heads, causal=True),
        lambda: gk.sum(x),
        lambda: gk.cumsum(x),
        lambda: gk.sort(x, return_indices=False),
    ]


@each("backend", [TORCH_CPU, TORCH])
def test_eight_threads_of_mixed_calls_keep_their_results_and_no_memory(backend, request):
    """`--draws 500` makes it a million calls."""
    inputs = torch.randn(8, 16, 64).to(backend.device, torch.bfloat16)
    wanted = [[call().cpu() for call in mixed_calls(x)] for x in inputs]
    streams = [torch.cuda.Stream() if backend.on_gpu else None for _ in inputs]

    def work(index, rounds):
        calls = mixed_calls(inputs[index])
        with torch.cuda.stream(streams[index]) if backend.on_gpu else contextlib.nullcontext():
            for _ in range(rounds):
                results = [call() for call in calls]
            return all(torch.equal(got.cpu(), want) for got, want in zip(results, wanted[index], strict=True))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8), [400] * 8))
        before = usage(backend)
        assert all(pool.map(work, range(8), [32 * request.config.getoption("--draws")] * 8))
        assert growth(backend, before) == {}


def settles(measure, value):
    """Wait for references that are dropped in the background, once the GPU has finished with them."""
    deadline = time.monotonic() + 30
    while measure() > value and time.monotonic() < deadline:
        time.sleep(0.005)
    return measure() == value


@each("backend", [NUMPY, STAGED, INTERFACE])
def test_each_dlpack_deleter_runs_once(backend):
    """Both producers take a reference for each capsule, which its deleter drops."""
    x, wrong = (gk.mul(backend.put(values), 1, **backend.options) for values in (X, X[:3]))
    arrays = [OnlyDLPack(x), OnlyDLPack(wrong)]
    before = sys.getrefcount(x), sys.getrefcount(wrong)
    call_and_be_refused(*arrays, backend.options, 200)
    gc.collect()
    assert settles(lambda: sys.getrefcount(x), before[0])
    assert sys.getrefcount(wrong) == before[1]


@pytest.mark.gpu("torch", "cupy")
def test_each_export_of_our_array_is_released_once():
    ours = gk.mul(INTERFACE.put(X), 1)
    before = sys.getrefcount(ours._block)  # which an export holds, so that it outlives `free`
    for export in torch.from_dlpack, CUPY.cupy.from_dlpack, gk.Array.__dlpack__:
        loan = export(ours)
        during = sys.getrefcount(ours._block)
        del loan
        after = sys.getrefcount(ours._block)
        assert during > after == before


@pytest.mark.gpu("torch")
def test_the_memory_of_our_dropped_arrays_is_used_again():
    x = gk.mul(INTERFACE.put(np.zeros(2**20, np.float32)), 1)
    addresses = {gk.add(x, x).__cuda_array_interface__["data"][0] for _ in range(200)}
    assert len(addresses) < 20
