"""Decoding on the CUDA cores, and float32 and float64 on tensor cores."""

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._record.values import normal
from ops.attention import ragged
from ops.attention.cases import ON_CPU, check_all_options, check_ragged, on_gpu, random_mask
from sim.simulated import SM_75, SM_90
from support.backends import TORCH
from support.harness import each
from support.sanitizer import check_tightly

DECODING = [
    on_gpu("tiled", "bfloat16", 132).but(backend=SM_75),
    on_gpu("default", "float32", 128),
    on_gpu("default", "float32", 201),
    on_gpu("default", "float64", 64),
]
SPLIT = [
    on_gpu("default", "float32", 28).but(backend=SM_90),
    *(on_gpu("default", "float32", dim) for dim in (64, 128, 200, 300)),
]
TF32X3 = {"precision": "tf32x3"}


@each("case", DECODING)
def test_decoding_packs_heads_and_splits_keys(case):
    assert case.explain(*case.operands(2, 700, heads=6, kv_heads=2)).launches[-1].kernel.count("merge")
    check_all_options(case, 2, 700)


@each("case", DECODING[1:])
def test_decoding_of_other_shapes(case):
    check_ragged(case, 5, 3000, batch=3, heads=14, kv_heads=2)
    case.verify(*case.operands(100, 1500, kv_heads=1), mask=random_mask((2, 100, 1500), "bool"))
    case.verify(*case.counting(1, 20_000, heads=1), causal=True, window=19_000, exact=True)


@each("case", SPLIT)
def test_three_products_have_the_accuracy_of_float32(case):
    args = case.operands(70, 150, kv_heads=1, guard=0)
    assert "mma" in case.explain(*args, **TF32X3).launches[-1].kernel
    check_tightly(case, *args, causal=True, **TF32X3)
    for x in args:  # tensor cores truncate, which shows in sums of one sign
        np.abs(x, out=x)
    check_tightly(case, *args, **TF32X3)


@each("case", SPLIT[:2])
def test_infinities_survive_the_split(case):
    q, k, v = case.operands(70, 150, kv_heads=1)
    q[..., 0], k[:, :, 7, 0], v[:, :, 9, 2] = 1, -1e6, 0
    expected = case.expected(q, k, v)
    k[:, :, 7, 0], v[:, :, 9, 2] = -np.inf, np.inf
    expected[0][..., 2] = expected[1][..., 2] = np.inf
    case.check(q, k, v, expected=expected, **TF32X3)


@each("case", [ON_CPU[1], *SPLIT[1:3]])
def test_three_products_with_every_option(case):
    options = {"softcap": 2.0, "sinks": np.float32([1, -1]), "return_lse": True, **TF32X3}
    case.verify(*case.operands(130, 300), mask=random_mask((130, 300), "float32"), **options)
    case.verify(*case.operands(2, 4500, kv_heads=1), **TF32X3)
    case.verify(*case.counting(70, 4500, heads=1), exact=True, **TF32X3)


@each("case", ragged.on(TORCH, [("default", "float32")]))
def test_three_products_on_a_ragged_batch(case):
    ragged.check(case, ragged.sample_of(case, window=100, return_lse=True, **TF32X3))


@pytest.mark.sanitize
@each(
    "case",
    [
        on_gpu("default", "float64", 70).but(backend=SM_90),
        *(on_gpu("default", "float64", dim) for dim in (24, 256, 339)),
    ],
)
def test_float64_on_tensor_cores(case):
    args = case.operands(40, 150, kv_heads=1, guard=0)
    if "tensor_cores" in case.explain(*args).knobs:
        case = case.but(variant=gk.variant("tiled", tensor_cores=2))
    check_tightly(case, *args, causal=True, softcap=2.0, sinks=np.float64([1, -1]), return_lse=True)


@each("case", [on_gpu("default", "float64", dim) for dim in (17, 128, 200, 600)])
def test_float64_that_fills_a_gpu(case):
    q, k, v = case.operands(700, 700, batch=2, heads=4, kv_heads=2)
    case.verify(q, *(x.swapaxes(2, 3).copy().swapaxes(2, 3) for x in (k, v)), mask=random_mask((700, 700), "bool"))
    check_all_options(case, 530, 300)


@each("case", ragged.on(TORCH, [("default", "float64")]))
def test_float64_on_a_ragged_batch(case):
    sample = ragged.sample_of(case, window=100, return_lse=True)
    if "tensor_cores" in case.explain(sample).knobs:
        case = case.but(variant=gk.variant("tiled", tensor_cores=2))
    ragged.check(case, sample)


def test_the_setting_is_checked_and_differentiates():
    case = ON_CPU[1]
    case.refuses(ValueError, ["precision", "tf32x3"], *case.operands(3, 4), precision="fast")
    x = torch.from_numpy(normal((1, 1, 5, 8), "float32", 0)).requires_grad_()
    first, second = (torch.autograd.grad(gk.attention(x, x, x, **options).sum(), x)[0] for options in ({}, TF32X3))
    assert torch.equal(first, second)
