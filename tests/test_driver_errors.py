"""What becomes of the driver's and the compiler's errors."""

import itertools

import numpy as np
import pytest

import gokern as gk
from standin import eventually, forked, isolated

ONES = np.ones(1000, np.float32)
OUT_OF_MEMORY, ILLEGAL_ADDRESS, UNKNOWN = 2, 700, 999

# Besides a typed error, what may come of a call's failure.
ALSO = {"cuStreamIsCapturing": [None]}
# Their failure lasts, as it does in the real driver.
STARTUP = {"cuDriverGetVersion", "cuInit", "cuDeviceGetCount"}


def on_host(driver):
    return lambda: gk.add(ONES, ONES, device="cuda"), {"pinned": 8 << 20, "device": 8 << 20, "streams": 1}


def on_gpu(driver):
    a, b = (driver.array(ONES, stream=driver.stream()) for _ in range(2))
    gk.is_available()  # on_host fails each step of finding the GPU
    return lambda: gk.add(a, b), {"pools": 1}


def fail_one_call(driver, scenario, index):
    """Fail the index-th driver call of a process's first operation, and return whether it has that many."""
    call, kept = scenario(driver)
    expected = driver.live()
    for kind, amount in (kept | {"modules": 1}).items():
        expected[kind] += amount

    raised, results = None, []
    with driver.recording() as calls, driver.failing(UNKNOWN, skip=index):
        try:
            results.append(call())  # a collector has nobody to tell of a failure
        except Exception as error:
            raised = type(error)
    if not calls.having("injected"):
        return False
    name = calls.having("injected")[0].name
    assert raised in (gk.CudaError, gk.NoDeviceError, *ALSO.get(name, ()))
    assert driver.current_gpu == -1

    if name not in STARTUP:
        call()
        results.clear()
        expected["events"] += name == "cuEventDestroy_v2"
        assert eventually(lambda: driver.live() == expected)
        assert not driver.misuses()
    return True


@pytest.mark.parametrize("scenario", ["on_host", "on_gpu"])
@isolated
def test_each_driver_call_failing_in_turn_raises_and_leaks_nothing(driver, scenario):
    """Each child has a library of its own, so every attempt is a first call."""
    for index in itertools.count():
        reached = forked(lambda index=index: fail_one_call(driver, globals()[scenario], index))
        if not reached:
            break
    assert index > 25


@isolated
def test_after_a_fault_a_foreign_array_is_not_blamed(driver):
    x = driver.array(ONES)
    driver.set(fault=ILLEGAL_ADDRESS)
    with pytest.raises(gk.CudaError, match="restart the process"):
        gk.add(x, x)


@isolated
def test_a_context_that_found_no_memory_is_tried_again(driver):
    with (
        driver.failing(OUT_OF_MEMORY, "cuDevicePrimaryCtxRetain"),
        pytest.raises(gk.OutOfMemoryError, match=r"add: .*context"),
    ):
        gk.add(ONES, ONES)
    assert gk.add(ONES, ONES).shape == ONES.shape


@isolated
def test_a_kernel_that_does_not_compile_gives_the_log_and_nothing_runs(driver):
    x = driver.array(ONES)
    gk.blur1d(x)
    driver.set(rejecting=True)
    with driver.recording() as calls, pytest.raises(gk.CompileError, match=r"(?s)blur1d: .*rejects this source"):
        gk.blur1d(x, out=x)  # its second kernel is new
    assert not calls.launches
    driver.set(rejecting=False)
    assert gk.blur1d(x, out=x) is x
