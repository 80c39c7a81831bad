"""The FP8 products' tilings and designs, and what they do with values that are not small whole numbers."""

import dataclasses

import numpy as np
import pytest

import gokern as gk
from gokern.bench._ops.fp8 import BLOCKS, E4M3, SCALED_LINEAR, codes, prepacked
from gokern.bench._record.values import normal, whole
from ops.fp8.cases import ANY_DESIGN, BLOCK, GROUP, MORE_TILINGS, ROW, TENSOR, TILINGS, Product
from sim.simulated import SM_80, SM_90
from support.backends import NUMPY, PROCESSORS, TORCH
from support.harness import Case, each
from support.layouts import holding


@each("product", TILINGS + ANY_DESIGN)
def test_on_the_cpu(product):
    dataclasses.replace(product, knobs={}).check(NUMPY)


@each("product", TILINGS)
def test_tilings_on_the_simulator(product):
    product.check(SM_90, "wgmma")


def test_mma_sync_on_the_simulator():
    ANY_DESIGN[1].check(SM_80)


@pytest.mark.sanitize
@each("backend, product", [(TORCH, product) for product in TILINGS + MORE_TILINGS])
def test_tilings(backend, product):
    product.check(backend, "wgmma")


@pytest.mark.sanitize
@each("backend, product", [(TORCH, product) for product in ANY_DESIGN])
def test_mma_sync(backend, product):
    product.check(backend, "mma_sync")


LARGE = [
    Product(2100, 2304, 1024, TENSOR, TENSOR),
    Product(2100, 2304, 1024, GROUP, BLOCK),
    Product(1024, (4096, 1024, 1024), 1024),
    Product(1024, (4096,), 1024, extras="residual"),
    Product(1000, (4096, 4096), 1024, extras="gated"),
    *(Product(m, 14336, 1024) for m in (1, 64)),
    Product(50, 1000, 2100, ROW, BLOCK, "bias residual"),
    Product(40, 14336, 1024, GROUP, BLOCK),
]


@each("backend, product", [(TORCH, product) for product in LARGE])
def test_default_tilings_that_fill_a_gpu(backend, product):
    product.check(backend)


@each("backend", PROCESSORS)
def test_every_block_of_a_batch(backend):
    x, weight = normal((2, 130, 260), "float32", 1), normal((9, 260), "float32", 2)
    for block in (block for block in BLOCKS if block[1] != 1):
        operands = [holding(y) for z in (x, weight) for y in gk.quantize_fp8(z, block=block, device="cpu")]
        got = Case(backend, SCALED_LINEAR).check(*operands, dtype="float32")
        assert np.linalg.norm(got - x @ weight.T) < 0.04 * np.linalg.norm(got)  # three bits of mantissa, twice


@each("backend", [*PROCESSORS, SM_90])
def test_a_long_sum_of_one_sign_is_promoted(backend):
    """The tensor cores alone would drop every term once the sum is 2^13 times as large."""
    k, one = 1 << 15, np.ones((), np.float32)
    ones = backend.hold(np.ones((1, k), E4M3))
    variant = gk.variant("wgmma", cluster_k=1) if backend is SM_90 else None
    got = gk.scaled_linear(
        ones, backend.hold(one), ones, backend.hold(one), dtype="float32", variant=variant, **backend.options
    )
    assert backend.to_numpy(got).tolist() == [[k]]


@each("backend", PROCESSORS)
def test_nan_reaches_only_its_own_row_and_output(backend):
    x, weight = codes((5, 300), 1), codes((70, 300), 2)
    x_scales, scales = np.ones((5, 3), np.float32), np.ones((70, 1), np.float32)
    x[1, 299] = weight[66, 0] = x_scales[3, 1] = np.nan
    got = Case(backend, SCALED_LINEAR).check(*map(holding, (x, x_scales, weight, scales)))
    assert np.isnan(got).sum() == 2 * 70 + 3


@each("backend", [*PROCESSORS, SM_90])
def test_no_inputs_leave_the_bias_and_the_residual_may_be_the_result(backend):
    residual, bias = holding(whole((3, 4), "bfloat16")), holding(whole((4,), "bfloat16"))
    x = holding(codes((3, 0))), holding(np.ones((3, 0), np.float32))
    Case(backend, SCALED_LINEAR).check(*x, prepacked((4, 0)), None, bias, residual=residual, out=residual)
