"""Paged attention over FP8 caches."""

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._ops.attention import PAGED_ATTENTION
from gokern.bench._record.values import normal
from ops.attention import ragged
from sim.simulated import SM_90
from support.backends import NUMPY, TORCH
from support.harness import Case, each
from support.knobs import tuned
from support.tensors import assert_same
from support.tracing import compiled

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def on(backend, dtype, variant="default"):
    return Case(backend, PAGED_ATTENTION, dtype, variant)


def sample_of(case, fp8, **options):
    """Slots that no query sees hold NaN, or in e5m2 infinities too."""
    sample = ragged.sample_of(case, **options)
    return sample.but(**{name: (8 * sample.named[name]).astype(fp8) for name in ("k_cache", "v_cache")})


CASES = [
    (on(NUMPY, "float32"), E4M3, 20),
    (on(NUMPY, "bfloat16"), E5M2, 16),
    (on(SM_90, "bfloat16"), E4M3, 32),
    (on(TORCH, "bfloat16"), E4M3, 128),
    (on(TORCH, "float16"), E5M2, 80),
    (on(TORCH, "bfloat16"), E5M2, 256),
    (on(TORCH, "bfloat16", "mma"), E4M3, 64),
    (on(TORCH, "float16", "wgmma"), E4M3, 144),
    (on(TORCH, "float16", "decode"), E4M3, 320),
    (on(TORCH, "float32"), E4M3, 64),
    (on(TORCH, "float16", "naive"), E5M2, 21),
]


@each("case, fp8, dim", CASES)
def test_codes_times_scales(case, fp8, dim):
    sizes, by_head = {"heads": (4, 2), "dim": dim}, np.float32([0.11, 0.07])
    ragged.check(case, sample_of(case, fp8, **sizes, k_scale=0.1, v_scale=by_head))
    options = {"window": 21, "sinks": normal((4,), "float32", 0), "return_lse": True}
    ragged.check(case, sample_of(case, fp8, **sizes, **options, k_scale=-by_head, v_scale=np.float32([3])))


@each("case, fp8, dim", CASES[1:4])
def test_queries_beyond_the_range_of_float16(case, fp8, dim):
    for size in 2.0**40, 2.0**-40:
        sample = sample_of(case, fp8, queries=(1, 20), keys=(40, 30), heads=(4, 2), dim=dim, k_scale=0.1 / size)
        sample.args[0][...] *= size
        sample.args[0][0, 1] = 0
        ragged.check(case, sample)


@each("case, fp8, dim", CASES[:4])
def test_a_nan_that_is_seen_spreads(case, fp8, dim):
    sample = sample_of(case, fp8, queries=(1, 20, 1), keys=(9, 30, 5), heads=(4, 2), dim=dim, k_scale=0.1)
    _, k, v, table, _ = sample.args
    expected = ragged.expected_of(case, sample)
    k[table[0, 0], 0, 0, 3] = v[table[1, 0], 0, 1, 5] = np.nan
    for x in expected[:2]:
        x[0, :2] = x[1:21, 2:, 5] = np.nan
    ragged.check(case, sample, expected)


@each("case, fp8, dim", CASES[2:4])
def test_small_pages_and_an_invalid_one(case, fp8, dim):
    sample = sample_of(case, fp8, heads=(4, 2), dim=dim, page_size=5, causal=False, k_scale=0.1, return_lse=True)
    expected = ragged.expected_of(case, sample)
    sample.args[3][3, 27] = -1
    ragged.check(case, sample, ragged.with_nan(expected, ragged.tokens_of(3)))


@pytest.mark.sanitize
@each("backend, variant, knobs", [(TORCH, "wgmma", {"tile_n": 32}), (TORCH, "decode", {"workers": 2})])
def test_blocks_that_take_many_work_tiles(backend, variant, knobs):
    case = on(backend, "bfloat16", tuned(variant, **knobs))
    sizes = {"queries": (1, 3, 2, 1), "keys": (70, 3, 0, 33), "heads": (330, 3), "dim": 32}
    ragged.check(
        case, sample_of(case, E4M3, **sizes, k_scale=np.float32([0.1, 0.2, 0.05]), v_scale=np.float32([1, 2, 3]))
    )


def test_refusals():
    case = on(NUMPY, "float32")
    sample = sample_of(case, E4M3)
    case.refuses(ValueError, ["v_scale", "FP8"], ragged.sample_of(case, v_scale=2.0))
    case.refuses(TypeError, ["v_cache", E5M2], sample.but(v_cache=sample.args[2].astype(E5M2)))
    case.refuses(ValueError, ["k_scale", "(3,)"], sample.but(k_scale=np.ones(3, "float32")))
    case.refuses(TypeError, ["k_scale", "float32"], sample.but(k_scale=np.ones(1, "float16")))


@pytest.mark.usefixtures("forget_compiled_code")
def test_a_compiled_step_reads_what_it_wrote():
    def step(q, k, v, caches, v_scale):
        gk.write_cache(*caches, k, v, torch.arange(3), k_scale=0.01, v_scale=v_scale)
        return gk.paged_attention(q, *caches, torch.tensor([[0]]), torch.tensor([3]), k_scale=0.01, v_scale=v_scale)

    k, v = torch.from_numpy(normal((2, 3, 1, 8), "float32", 0))
    results = [
        function(k[:1], k, v, [torch.zeros(1, 4, 1, 8).to(torch.float8_e4m3fn) for _ in "kv"], torch.tensor(0.02))
        for function in (step, compiled(step))
    ]
    assert_same(*results)
    assert torch.allclose(results[0][0], (k[0] @ k[:, 0].T / 8**0.5).softmax(1) @ v[:, 0], atol=0.2)
