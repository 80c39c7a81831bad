"""cuBLAS as the default of the GPUs whose best tensor cores gokern has no tuned kernel for, on the stand-in driver."""

from types import SimpleNamespace

import numpy as np

import gokern as gk
from engine.models import generate, model
from gokern._decoder._engine import Engine, Request
from support.standin import isolated


def square(driver, stream=None):
    """Return a float16 matrix."""
    interface = driver.array(np.ones((256, 128)), stream=stream).__cuda_array_interface__
    return SimpleNamespace(__cuda_array_interface__=interface | {"shape": (256, 256), "typestr": "<f2"})


def library(*args, **options):
    return gk.explain("matmul", *args, **options).library


@isolated
def test_a_t4_leaves_it_only_what_tensor_cores_limit(driver):
    driver.set(arch=75)
    x, single = square(driver), driver.array(np.ones((256, 256)))
    with driver.recording() as calls:
        gk.matmul(single, single)
        gk.matmul(gk.empty((2, 256), dtype="float16"), x)
        gk.matmul(x, x, variant="mma")
    assert not calls.named("cublasCreate_v2", "multiply")
    host = np.ones((256, 256), "float16")
    with driver.recording() as calls:
        gk.matmul(x, x), gk.linear(x, x, activation="relu"), gk.multi_linear(x, [x, x]), gk.matmul(host, host)
    assert len(calls.products) == 5
    assert (library(x, x), library(host, host), library(single, single)) == ("cuBLAS", "cuBLAS", None)
    assert "NVIDIA's cuBLAS" in str(gk.explain("gated_linear", x, x, x))


@isolated
def test_a_first_call_inside_a_capture_takes_our_kernel_and_so_do_later_ones(driver):
    driver.set(arch=100)
    stream = driver.stream()
    x, out = (square(driver, stream=stream) for _ in range(2))
    with driver.recording() as calls:
        with driver.capturing(stream):
            gk.matmul(x, x, out=out)
        gk.linear(x, x, out=out)
    assert len(calls.named("cuLaunchKernelEx")) == 2
    assert not calls.named("cublasCreate_v2", "multiply")


@isolated
def test_once_started_it_is_captured(driver):
    driver.set(arch=100)
    stream = driver.stream()
    x, out = (square(driver, stream=stream) for _ in range(2))
    gk.matmul(x, x, out=out)
    with driver.recording() as calls, driver.capturing(stream):
        gk.linear(x, x, out=out)
    assert [call.stream for call in calls.products] == [stream]


@isolated
def test_without_the_library_a_t4_has_our_tensor_core_kernel(driver):
    driver.set(arch=75)
    driver.cublas_candidates = []
    x = square(driver)
    assert [launch.kernel for launch in gk.explain("matmul", x, x).launches] == ["matmul_mma_f16"]


def test_the_simulator_never_has_it():
    x = gk.empty((256, 256), dtype="float16", device="sim:sm_75")
    assert library(x, x) is None


@isolated
def test_the_decoder_captures_it_in_a_steps_graph(driver):
    driver.set(arch=75)
    m, engine = model(dtype="float16", put=lambda x: gk.asarray(x, device="cuda"), layers=1), Engine()
    with driver.recording() as calls:
        assert generate(engine, m, [Request([1] * 4, 4)] * 40) == [[0] * 4] * 40
    (capture,) = calls.named("cuStreamBeginCapture_v2")
    listed = [launch["kernel"] for call in engine.explain(m, 40, 8) for launch in call["launches"]]
    assert sum(call.stream == capture.stream for call in calls.products) == listed.count("cuBLAS") > 0
