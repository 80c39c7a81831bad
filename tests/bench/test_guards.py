"""Writes outside a call's arrays are reported, and reach nothing of the caller's."""

import ctypes
import importlib
import struct

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import gokern as gk
from gokern import bench
from gokern.bench import _machine
from gokern.bench._arrays import region_of
from support.standin import isolated, on_both

pytestmark = pytest.mark.usefixtures("hardly_any_timing")

ADD = """
__global__ void add(const float *a, const float *b, float *out, int limit) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < limit) out[i] = a[i] + b[i];
}"""


def window(x, start, stop):
    """Return elements of the memory round a vector, as a kernel would see them."""
    if not isinstance(x, np.ndarray):
        return x.as_strided((stop - start,), (1,), x.storage_offset() + start)
    memory = (ctypes.c_char * ((stop - start) * x.itemsize)).from_address(x.ctypes.data + start * x.itemsize)
    return np.frombuffer(memory, x.dtype)


def over(start, stop, formula):
    def kernel(a, b, out):
        window(out, start, stop)[...] = formula(
            window(a, start, stop), window(b, start, stop), window(out, start, stop)
        )

    return kernel


def added(a, b, out):
    return a + b


def complaints(fns, *args, **keywords):
    rows = bench.compare(dict(enumerate(fns)), *args, cache="warm", **keywords).rows
    assert [row.correct is False for row in rows] == ["wrong" in row.flags for row in rows]
    return [row.flags.get("wrong") for row in rows]


@pytest.mark.parametrize(
    "module, dtype",
    [("numpy", name) for name in ("float32", "float16", "float64", "complex64", "int32")]
    + [("torch", name) for name in ("bfloat16", "float32", "int64")],
)
@pytest.mark.parametrize(
    "formula", [added, lambda a, b, out: a, lambda a, b, out: b, lambda a, b, out: 0], ids=["add", "a", "b", "zero"]
)
def test_a_kernel_with_no_bounds_check(module, dtype, formula):
    module = importlib.import_module(module)  # at the top, torch would slow the start of each isolated test
    a, b, out = module.zeros((3, 1000), dtype=getattr(module, dtype))
    right, long, early = over(0, 1000, formula), over(0, 1024, formula), over(-1, 1000, formula)
    past = "wrote 24 elements past the end of out"
    assert complaints([right, long, early], a, b, out=out) == [None, past, "wrote 1 element before the start of out"]
    assert complaints([long, right], a, b, out=out) == [past, None]
    assert complaints([long], a, b, out=out) == [past]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, bool])
def test_a_copy_of_bytes(dtype):
    a, b, out = np.zeros((3, 1000), dtype)
    copy = over(0, 1024, lambda a, b, out: a)
    assert complaints([copy], a, b, out=out) == ["wrote 24 elements past the end of out"]


@pytest.mark.parametrize("formula", [np.abs, np.negative, np.tanh, lambda x: np.maximum(x, 0), lambda x: x + 1])
def test_a_change_in_place_past_an_input(formula):
    def kernel(n, nested):
        x = window(nested["x"], 0, 1024)
        x[...] = formula(x)

    assert complaints([kernel], 5, {"x": np.ones(1000, "f4")}) == ["wrote 24 elements past the end of args[1]['x']"]


def test_a_result_that_reads_past_the_end_is_wrong():
    assert complaints([np.sum, lambda x: window(x, 0, 1001).sum()], np.ones(1000, "f4"))[1]


def test_both_faults_are_told_and_shown():
    a, b, out = np.ones((3, 1000), "f4")
    report = bench.compare({"long": over(0, 1024, added), "both": over(0, 1024, lambda a, b, out: a)}, a, b, out=out)
    assert report.rows[1].flags["wrong"].startswith("wrote 24 elements past the end of out; 1,000 of 1,000 elements")
    assert str(report).count("WRONG") == 2


@pytest.mark.parametrize("order", [1, -1])
def test_the_gaps_of_views(order):
    def copy(width):
        def kernel(x, out):
            as_strided(out, (10, width))[...] = as_strided(x, (10, width))

        return kernel

    x, out = np.zeros((2, 10, 16), "f4")[:, ::order, :13]
    found = complaints([copy(13), copy(16)], x, out=out)
    assert found == [None, "wrote 3 elements past the end of out; wrote 27 elements in the gaps of out"]


def test_views_that_fill_each_others_gaps_may_all_be_written():
    def swap(even, odd):
        even[...], odd[...] = odd.copy(), even.copy()

    x = np.arange(100.0)
    assert complaints([swap, swap], x[::2], x[1::2]) == [None, None]


def test_a_tile_of_rows_past_the_end():
    def kernel(out):
        as_strided(out, (128, 1000)).fill(1)

    assert complaints([kernel], out=np.zeros((3, 1000), "f4")) == ["wrote 125,000 elements past the end of out"]


@pytest.mark.parametrize("check", [True, False])
def test_every_copy_has_slack(monkeypatch, check):
    monkeypatch.setattr(_machine, "cold_bytes", lambda device: 1 << 16)
    room = set()

    def spy(x):
        low, high = region_of(x.base).low, region_of(x.base).high
        room.add(min(region_of(x).low - low, high - region_of(x).high))

    bench.compare({"spy": spy}, np.ones(1000, "f4"), check=check)
    assert min(room) >= 64 << 10


def test_a_sweep_is_guarded():
    def rounded_up(a, b, out):
        over(0, -(-len(a) // 256) * 256, added)(a, b, out)

    report = bench.sweep({"add": rounded_up}, lambda n: (np.ones(n),) * 2, [512, 1000], out=np.empty, cache="warm")
    assert [row.correct for row in report.rows] == [None, False]


@on_both
@isolated
def test_a_kernel_on_arrays(driver):
    def add(parameters):
        if driver.last_kernel.startswith("_Z3add"):
            *addresses, limit = struct.unpack_from("PPPi", parameters)
            a, b, out = (np.ctypeslib.as_array((ctypes.c_float * limit).from_address(at)) for at in addresses)
            out[...] = a + b

    if not driver.real:
        driver.nvrtc_candidates = driver.real_nvrtc_candidates()
        driver.play_kernel(add)
    kernel = gk.Kernel(ADD)
    for memory in ("device", *["managed"] * driver.real):
        a, b, out = (gk.asarray(np.ones(1000, "f4"), memory=memory) for _ in range(3))
        fns = [lambda a, b, out, limit=limit: kernel(4, 256, (a, b, out, limit)) for limit in (1000, 1024)]
        assert complaints(fns, a, b, out=out) == [None, "wrote 24 elements past the end of out"]


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.gpu(name)) for name in ("torch", "cupy")])
def test_a_kernel_on_a_frameworks_arrays(name):
    module, kernel = pytest.importorskip(name), gk.Kernel(ADD)
    whole = module.ones((3, 1000), dtype=module.float32, **{"device": "cuda"} if name == "torch" else {})
    fns = [lambda a, b, out, limit=limit: kernel(4, 256, (a, b, out, limit)) for limit in (1000, 1024)]
    report = bench.compare(dict(enumerate(fns)), whole[0], whole[1], out=whole[2])
    assert [row.flags.get("wrong") for row in report.rows] == [None, "wrote 24 elements past the end of out"]
    assert (whole == 1).all()


@on_both
@isolated
def test_arrays_that_cannot_be_copied_are_judged_and_left_as_they_were(driver):
    def filling(value):
        return lambda out: gk.copy(out, np.full(4, value, "f4"))

    out = driver.array(np.arange(4))
    found = complaints([filling(1), filling(1), filling(2)], out=out)
    assert [bool(each) for each in found] == [False, False, True]
    assert gk.asnumpy(out).tolist() == [0, 1, 2, 3]
