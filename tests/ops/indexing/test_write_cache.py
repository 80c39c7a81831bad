"""write_cache on the layouts that servers have, and with slots that many tokens share."""

import ml_dtypes
import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._ops.indexing import WRITE_CACHE
from gokern.bench._record.values import random
from sim.simulated import SM_90
from support.backends import NUMPY, TORCH, TORCH_CPU
from support.harness import Case, each
from support.layouts import holding

DEVICES = (NUMPY, TORCH, SM_90)


def values(*shape, seed=0):
    return holding(random(shape, "float16", seed), guard=0)


@each("backend", DEVICES)
def test_the_halves_of_one_cache_by_head_from_a_joined_projection(backend):
    both, joined = values(5, 2, 2, 4, 16).swapaxes(2, 3), values(7, 8, 16, seed=1)
    slots = holding(np.array([19, 0, 3, 4, -1, 20, 11]))
    Case(backend, WRITE_CACHE).check(both[:, 0], both[:, 1], joined[:, 4:6], joined[:, 6:], slots)


@each("backend", DEVICES)
@each("value_dim", [0, 24])
def test_the_last_token_of_a_slot_is_kept(backend, value_dim):
    tokens = 600 if backend is SM_90 else 40_000
    slots = np.random.default_rng(0).integers(-5, tokens // 2 + 5, tokens)
    slots[::7] = 0
    caches = values(tokens // 8, 4, 1, 8), values(tokens // 8, 4, 1, value_dim, seed=1)
    rows = values(tokens, 1, 8, seed=2), values(tokens, 1, value_dim, seed=3)
    want = [cache.copy() for cache in caches]
    for token in np.flatnonzero((slots >= 0) & (slots < tokens // 2)):
        for cache, new in zip(want, rows, strict=True):
            cache[divmod(slots[token], 4)] = new[token]
    case = Case(
        backend, WRITE_CACHE, variant=gk.variant("default", tokens_per_block=70) if backend is SM_90 else "default"
    )
    case.check(*caches, *rows, holding(slots), expected=tuple(want))


@each("backend", DEVICES)
def test_rows_that_come_from_the_cache_are_read_first(backend):
    k_cache, v_cache = values(2, 4, 2, 8), values(2, 4, 2, 8, seed=1)
    Case(backend, WRITE_CACHE).check(k_cache, v_cache, k_cache[0], k_cache[1], holding(np.arange(1, 5)))


@each(
    "backend, fp8, dtype",
    [(SM_90, "float8_e4m3fn", "float16")]
    + [
        (backend, *types)
        for backend in (NUMPY, TORCH)
        for types in (("float8_e4m3fn", "float16"), ("float8_e5m2", "float64"))
    ],
)
def test_an_fp8_cache_stores_quotients_and_saturates(backend, fp8, dtype):
    caches = [holding(random((3, 4, 2, dim), "float32", dim).astype(fp8), guard=0) for dim in (16, 24)]
    rows = [holding(random((5, 2, dim), dtype, dim), guard=0) for dim in (16, 24)]
    rows[0][0, 0, :6] = rows[1][2, 1, :6] = np.inf, -np.inf, 60000, -60000, np.nan, 1e-4
    slots, scales, largest = np.array([7, -1, 0, 12, 5]), (0.3, np.float32([2, 0.01])), float(ml_dtypes.finfo(fp8).max)
    want = [cache.copy() for cache in caches]
    for cache, new, scale in zip(want, rows, scales, strict=True):
        quotients = new.astype("float32") / np.float32(scale).reshape(-1, 1)
        cache.reshape(12, 2, -1)[[7, 0, 5]] = quotients.clip(-largest, largest).astype(fp8)[::2]
    options = {"k_scale": scales[0], "v_scale": holding(scales[1], guard=0), "expected": tuple(want)}
    Case(backend, WRITE_CACHE).check(*caches, *rows, holding(slots), **options)


@each("backend", [TORCH_CPU, TORCH])
def test_what_is_refused(backend):
    case, cache, rows = Case(backend, WRITE_CACHE), values(2, 4, 2, 8), values(1, 2, 8)
    case.refuses(ValueError, ["k_cache and v_cache overlap"], cache, cache, rows, rows, [0])
    case.refuses(TypeError, ["v is float32"], cache, values(2, 4, 2, 8), rows, holding(rows.astype("float32")), [0])
    wide = holding(rows.astype("float32"))
    case.refuses(TypeError, ["k_cache is float16 and k is float32"], cache, values(2, 4, 2, 8), wide, wide, [0])
    case.refuses(ValueError, ["k_scale", "FP8"], cache, values(2, 4, 2, 8), rows, rows, [0], k_scale=2.0)
    learned = backend.put(rows).requires_grad_()
    case.refuses(TypeError, ["k requires a gradient"], cache, values(2, 4, 2, 8), learned, rows, [0])


@pytest.mark.gpu("torch")
def test_a_cache_of_over_2_to_the_32_elements(room):
    both = torch.zeros(2**17 + 1, 2, 16, 8, 128, dtype=torch.float16, device="cuda")
    rows = torch.ones(1, 8, 128, dtype=torch.float16, device="cuda")
    gk.write_cache(both[:, 0], both[:, 1], rows, 2 * rows, torch.tensor([2**21 + 15], dtype=torch.int32, device="cuda"))
    assert both[-1, :, 15].sum((1, 2)).tolist() == [1024, 2048] and both.sum(dtype=torch.float32) == 3072
