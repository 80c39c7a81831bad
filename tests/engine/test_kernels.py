"""The engine's kernels and graphs against float64, on simulated GPUs and on a real one."""

import functools

import numpy as np
import pytest

import gokern as gk
from gokern._decoder._engine import Engine, Request

from .models import STYLES, assert_greedy, generate, model, prompt, reference

TOLERANCES = {"float32": 1e-4, "float16": 0.03, "bfloat16": 0.25}


def on(device):
    return functools.partial(gk.asarray, device=device)


def gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    "device, style, dtype",
    [
        ("sim", "normed", "float16"),
        *(gpu(style, "bfloat16") for style in STYLES),
        gpu("normed", "float16"),
        gpu("merged", "float32"),
    ],
)
def test_greedy_tokens(device, style, dtype):
    layers, more = (2, 9) if device == "cuda" else (1, 0)
    host, m = model(style, dtype, layers=layers), model(style, dtype, on(device), layers)
    (free,) = generate(Engine(), host, [Request(prompt(1), 2)])
    requests = [
        Request(prompt(1), 3 + more, stop=free, min_new_tokens=2),
        Request(prompt(2), 3 + more, repetition_penalty=0.2),
        Request(prompt(4 + 6 * more), 3 + more, repetition_penalty=3.0, seen=[202]),
    ]
    assert_greedy(host, requests, generate(Engine(steps_ahead=4), m, requests), 2 * TOLERANCES[dtype])


@pytest.mark.parametrize("device, style, dtype", [("sim:sm_75", "merged", "float32"), gpu("normed", "bfloat16")])
def test_logits(device, style, dtype):
    host, m, engine = model(style, dtype, layers=1), model(style, dtype, on(device), 1), Engine()
    expected, tolerance = reference(host, prompt(4)), TOLERANCES[dtype]
    np.testing.assert_allclose(gk.asnumpy(engine.logits(m, prompt(4)[:3])), expected[:3], atol=tolerance)
    with engine.start_stepwise(m, [Request(prompt(4)[:3], 2)]) as job:
        for row in expected[2:]:
            np.testing.assert_allclose(gk.asnumpy(job.logits())[0], row, atol=tolerance)
            job.supply(prompt(4)[3:])


@pytest.mark.parametrize(
    "device, style, changes, batch",
    [
        ("sim", "experts", {}, 1),
        *(gpu(style, {}, batch) for style in ("experts", "gpt_oss", "normed_experts") for batch in (1, 3, 40)),
        gpu("experts", {"hidden": 2048, "experts": 128, "top_k": 8, "normalized": True}, 2),
        gpu("gpt_oss", {"hidden": 2880, "experts": 32, "top_k": 4}, 1),
    ],
)
def test_every_step_of_a_mixture(device, style, changes, batch):
    host, m = (model(style, "float16", put, 1, **changes) for put in (np.asarray, on(device)))
    texts = [prompt(4, seed) for seed in range(batch)]
    expected = np.stack([reference(host, text) for text in texts], 1)
    with Engine().start_stepwise(m, [Request(text[:2], 3) for text in texts]) as job:
        for position in 1, 2:
            np.testing.assert_allclose(gk.asnumpy(job.logits()), expected[position], atol=TOLERANCES["float16"])
            job.supply([text[position + 1] for text in texts])
    if device == "sim":
        assert Engine().explain(m)[4]["operation"] == "step_router"


@pytest.mark.parametrize("device, new", [("sim:sm_75", 4), gpu(70)])
def test_draws_are_the_cpus(device, new):
    requests = [Request(prompt(1), new, temperature=1.5, top_k=20)]
    expected = generate(Engine(), model("merged", layers=1), requests, seed=3)
    assert generate(Engine(), model("merged", put=on(device), layers=1), requests, seed=3) == expected


def test_knobs_reach_the_plans_that_have_them():
    m = model(put=on("sim:sm_80"), dtype="bfloat16", layers=1)
    calls = Engine(variant="default(threads=64, rotate_and_cache.threads=32, head.threads=96)").explain(m)
    threads = [call["knobs"]["threads"] for call in calls if call["operation"] in ("rms_norm", "rotate_and_cache")]
    assert threads == [64, 32, 64, 96]
    with pytest.raises(ValueError, match=r"sets haed\.threads, treads, but no plan"):
        Engine(variant="default(threads=64, treads=64, haed.threads=96)").explain(m)


@pytest.mark.gpu
def test_a_crowd_in_a_small_cache():
    """Sequences stop while later steps are queued, wait, are evicted, and outgrow the narrowest page table."""
    host, m = model(dtype="float16"), model(dtype="float16", put=on("cuda"))
    requests = [Request(prompt(1 + i * 7 % 90, i), 80, stop=[3, 4], repetition_penalty=1.5) for i in range(12)]
    requests.append(Request(prompt(1010), 30))
    results = generate(Engine(max_batch=8, chunk_tokens=128), m, requests, cache_tokens=1088)
    assert_greedy(host, requests, results, 2 * TOLERANCES["float16"])


@pytest.mark.gpu("torch")
def test_torch_gets_its_memory_back_and_its_stream_is_followed(side):
    import torch

    host, engine, requests = model(dtype="float16"), Engine(), [Request(prompt(5), 20)]
    m = model(dtype="float16", put=lambda array: torch.from_numpy(array).cuda())
    assert_greedy(host, requests, before := generate(engine, m, requests), 2 * TOLERANCES["float16"])
    allocated = torch.cuda.memory_allocated()
    assert generate(engine, m, requests) == before
    host.head.weight[:] = host.head.weight[::-1]
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        m.head.weight.copy_(m.head.weight.flip(0))
        assert_greedy(host, requests, generate(engine, m, requests), 2 * TOLERANCES["float16"])
    assert torch.cuda.memory_allocated() == allocated
