"""The life of a process: importing, forking, threads, faults and running out of memory."""

import concurrent.futures
import ctypes
import gc
import os
import pathlib
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import gokern as gk
from gokern._runtime import _library
from support.standin import Child, forked, isolated, on_both

ROOT = pathlib.Path(__file__).resolve().parents[2]
RAMP = np.arange(1000, dtype=np.float32)


def churn():
    """Plan enough new shapes on the CPU to make Go's collector run many times."""
    for length in range(1, 300):
        assert gk.add(RAMP[:length], 1, device="cpu")[-1] == length


def works_on_gpu(driver):
    """Make a small call on a GPU array. Only a real GPU computes its values."""
    result = gk.asnumpy(gk.add(driver.array(RAMP), 1.0))
    return np.array_equal(result, RAMP + 1) if driver.real else result.shape == RAMP.shape


def test_importing_loads_neither_go_nor_cuda_nor_a_framework():
    code = "import sys, gokern; print(*sys.modules, open('/proc/self/maps').read())"
    loaded = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, timeout=60).stdout
    assert "gokern" in loaded.split()
    assert not {"gokern._core", "torch", "cupy", "jax"} & set(loaded.split())
    assert not [name for name in ("_core.abi3.so", "libcuda.so", "libnvrtc") if name in loaded]


@isolated(GOGC=1, GOMAXPROCS=4)
def test_the_collector_never_sees_what_is_left_on_the_stack(driver):
    """Go's runtime leaves pointers there, which go stale. Here a call by value fills it with addresses in Go's heap."""

    class Litter(ctypes.Structure):
        _fields_ = [("words", ctypes.c_uint64 * 16384)]

    churn()
    maps = [line.split() for line in pathlib.Path("/proc/self/maps").read_text().splitlines()]
    spans = [[int(end, 16) for end in each[0].split("-")] for each in maps if each[1] == "rw-p" and each[4] == "0"]
    start, end = next(span for span in spans if span[0] > 1 << 32)  # the C library's are all above it
    litter, anything = Litter(), ctypes.CDLL(None).getpid
    for address in range(start, end, (end - start) // 3000):
        np.frombuffer(litter, np.uint64)[:] = address
        anything(litter)
        with pytest.raises(Exception, match="there is no service"):
            _library.ask("nothing" * 2000)


@isolated(GOGC=1)
def test_import_then_fork(driver):
    def child():
        churn()
        large = gk.add(np.ones((5000, 1), np.float32), np.ones(5000, np.float32), device="cpu")
        return large.nbytes, float(large[-1, -1]), works_on_gpu(driver)

    assert forked(child) == [100_000_000, 2, True]


@isolated(GOGC=1)
def test_call_then_fork_even_while_a_thread_is_calling(driver):
    def child():
        churn()
        return forked(churn) is None

    churn()
    vars(os).pop("memfd_create", None)  # as in conda's Python
    stop = threading.Event()

    def keep_calling():
        while not stop.is_set():
            churn()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        calling = pool.submit(keep_calling)
        try:
            assert all(forked(child) for _ in range(2))
        finally:
            stop.set()
    calling.result()


@on_both
@isolated
def test_after_a_gpu_call_a_forked_child_has_the_cpu_and_is_told_to_spawn(driver):
    inherited = [gk.add(driver.array(RAMP), 1.0)]

    def child():
        churn()
        for call in (lambda: gk.add(RAMP, 1, device="cuda"), lambda: gk.add(inherited[0], 1)):
            with pytest.raises(gk.NoDeviceError, match="spawn"):
                call()
        with pytest.warns(RuntimeWarning, match="using the CPU.*spawn"):
            assert gk.add(RAMP, 1)[0] == 1
        inherited.clear()  # its finaliser must not enter the parent's Go runtime
        gc.collect()

    forked(child)
    assert works_on_gpu(driver)


def eight_threads(driver):
    """Call from eight threads, with shapes old and new. Only a real GPU computes its values."""
    on_gpu = driver.array(RAMP)

    def work(thread):
        for turn in range(15):
            x = RAMP[: 1 + 8 * turn + thread]
            assert np.array_equal(gk.saxpy(thread, x, x, device="cpu"), (thread + 1) * x)
            staged, direct = gk.add(x, thread, device="cuda"), gk.asnumpy(gk.add(on_gpu.view(x.shape), thread))
            assert not driver.real or np.array_equal([staged, direct], [x + thread] * 2)
            with pytest.raises(ValueError, match="do not broadcast"):
                gk.add(RAMP[:2], RAMP[:3])
        large = np.full(1 << 20, thread, np.float16)  # for the CPU's worker goroutines
        assert (gk.blur1d(large, device="cpu")[1:-1] == 3 * thread).all()

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    return gk.__file__


@on_both
def test_eight_threads_with_an_eager_collector(request, real):
    assert Child(request, eight_threads, real=real, env={"GOGC": 1}).result() == gk.__file__


@pytest.mark.slow_build
@pytest.mark.skipif(not (shutil.which("go") and (ROOT / "gobuild.py").exists()), reason="needs Go and the sources")
def test_eight_threads_with_every_cgo_pointer_checked(request, tmp_path):
    package = shutil.copytree(ROOT / "python" / "gokern", tmp_path / "gokern", ignore=shutil.ignore_patterns("*.so"))
    build = [sys.executable, ROOT / "gobuild.py", "build", package / "_core.abi3.so"]
    # The experiment rebuilds every package. Its checks need no optimiser, which takes much of that time.
    quickly = {"GOFLAGS": "'-gcflags=all=-N -l -dwarf=false'", "CGO_CFLAGS": "-O0", "GOGC": "400"}
    subprocess.run(build, env=os.environ | quickly | {"GOEXPERIMENT": "cgocheck2"}, check=True)
    imported = Child(request, eight_threads, env={"GOGC": 1, "PYTHONPATH": tmp_path}).result()
    assert imported == str(package / "__init__.py")


@on_both
@isolated
def test_a_kernel_that_faults_says_to_restart_and_the_exit_is_quiet(driver):
    x = driver.array(RAMP)
    global survivor  # for the interpreter to finalise as it exits
    survivor = gk.add(x, 1.0)
    if not driver.real:
        driver.play_kernel(lambda _: driver.set(fault=700))

    terabyte = x.view((4096,), (1 << 28,))
    for call in (lambda: gk.asnumpy(gk.add(terabyte, 1.0)), lambda: gk.add(survivor, 1.0), lambda: gk.add(RAMP, 1)):
        with pytest.raises(gk.CudaError) as caught:
            call()
        assert str(caught.value).count("restart the process") == 1
    assert gk.add(RAMP, 1, device="cpu")[0] == 1


@on_both
@isolated
def test_out_of_memory_gives_the_size_and_the_next_call_works(driver):
    x = driver.array(RAMP)
    with pytest.raises(gk.OutOfMemoryError, match=rf"add: .*{1 << 42} bytes \(4096.00 GiB\)"):
        gk.add(x.view((1 << 20, 1), (0, 0)), x.view((1 << 20,), (0,)))
    assert works_on_gpu(driver)
