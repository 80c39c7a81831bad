"""The engine's calls of the driver. The stand-in runs no kernel, so every token is 0."""

import functools
from unittest import mock

import pytest

import gokern as gk
from gokern._decoder._engine import Engine, Request
from support.standin import eventually, isolated

from .models import generate, model

UNKNOWN = 999
DEPENDENT_LAUNCH = [6, 1]  # the attribute and its value


def on_gpu():
    return model(dtype="float16", put=functools.partial(gk.asarray, device="cuda"), layers=1)


@isolated
def test_decoding_is_one_graph_launch_a_step(driver):
    m, requests, stream = on_gpu(), [Request([1] * 60, 12)] * 3, gk.Stream()
    engine = Engine(keep_memory=True)
    with stream, driver.recording() as first:
        assert generate(engine, m, requests) == [[0] * 12] * 3
    (capture,) = first.named("cuStreamBeginCapture_v2")
    captured = [launch for launch in first.launches if launch.stream == capture.stream]
    assert len(captured) == sum(len(call["launches"]) for call in engine.explain(m, 3, 70))
    assert capture.stream != stream.handle and all(DEPENDENT_LAUNCH in launch.attributes for launch in captured)

    with stream, driver.recording() as second:
        generate(engine, m, requests)
    work = second.named("cuMemcpyAsync", "cuGraphLaunch", "cuStreamBeginCapture_v2")
    copy, step = (
        ["cuMemcpyAsync"],
        ["cuGraphLaunch"],
    )  # inputs are sent for the prompts, for decoding, and for new pages
    assert [call.name for call in work] == 2 * copy + 4 * step + copy + 7 * step
    assert {call.stream for call in work + second.launches} == {stream.handle}
    assert not any(call.pageable for call in work.having("pageable"))

    with driver.recording() as last:
        del engine
    assert len(last.named("cuGraphExecDestroy")) == 1
    assert eventually(lambda: driver.live()["pinned"] <= 8 << 20 and driver.live()["events"] == 0)


@isolated
def test_a_busy_or_failing_gpu(driver):
    m, requests, engine = on_gpu(), [Request([1], 9)], Engine()
    for name in "cuStreamBeginCapture_v2", "cuLaunchKernelEx", "cuGraphInstantiateWithFlags", "cuGraphLaunch":
        with driver.failing(UNKNOWN, name), pytest.raises(gk.CudaError):
            generate(engine, m, requests)
    with driver.recording() as calls, engine.start(m, requests) as job:
        driver.set(busy=1)
        assert job.poll() == job.poll() == []
    assert len(calls.named("cuGraphLaunch")) == 4
    driver.set(busy=0)
    assert generate(engine, m, requests) == [[0] * 9]

    with driver.green(16), driver.recording() as calls:
        assert generate(engine, m, requests) == [[0] * 9]
    assert not calls.named("cuGraphLaunch") and {launch.context for launch in calls.launches} == {"green"}


@isolated
def test_the_default_cache_follows_the_free_memory(driver):
    decoder = gk.Decoder(_model=on_gpu())

    def cache_tokens():
        with mock.patch.object(Engine, "start", autospec=True, side_effect=Engine.start) as start:
            decoder.generate([[1]], 1)
        return start.call_args.kwargs["cache_tokens"]

    alone = cache_tokens()
    others = gk.empty(gk.devices()[0].memory_bytes // 2, "uint8", device="cuda")
    assert cache_tokens() == pytest.approx(alone / 2, rel=0.02)
    del others  # which stays in the pool
    assert cache_tokens() == pytest.approx(alone, rel=0.02)
