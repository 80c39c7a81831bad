"""3xTF32, float64 on tensor cores, and the shapes for which the usual tiles would be mostly empty."""

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._record.values import normal
from ops.matmul import checks
from ops.matmul.cases import ON_CPU, on_gpu
from support.harness import assert_matches, each
from support.knobs import knobs, tuned

on_a_gpu = pytest.mark.gpu("torch")


@each("case", [on_gpu(variant, "tf32x3") for variant in ("mma", "wgmma", "default")])
def test_tf32x3(case):
    for size in (520, 300, 520), (40, 40, 40_000), (1024, 1024, 9000):
        checks.has_float32s_accuracy(case, *size)
    checks.keeps_infinities_and_nan(case)
    checks.with_an_epilogue(case, 131, 600, 72)


@on_a_gpu
@knobs({"tile_n": 128, "cluster_m": 2}, {"tile_n": 64, "cluster_m": 1, "pingpong": 1, "stages": 2})
@each("order", ["NT", "TN"])
def test_tf32x3_blocks_that_stay_for_several_tiles(knobs, order):
    checks.batch(on_gpu(tuned("wgmma", **knobs), "tf32x3"), 2, 1900, 1500, 200, order)


@on_a_gpu
@pytest.mark.sanitize
@knobs({"tile_m": 128, "tile_n": 128, "split_k": 1}, {"tile_m": 32, "tile_n": 64, "split_k": 3})
@each("dtype", ["float64", "float32", "tf32x3"])
def test_double_buffered_mma(knobs, dtype):
    for size, order in ((264, 136, 328), "NN"), ((264, 136, 328), "TT"), ((131, 135, 333), "NT"):
        checks.batch(on_gpu(tuned("mma", **knobs), dtype), 2, *size, order)


@on_a_gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype, size, order", checks.SMALL, ids=str)
def test_small_products_by_default(dtype, size, order):
    checks.batch(on_gpu("default", dtype), *size, order, kernel="small")


@each("case", [on_gpu("default", dtype) for dtype in ("float32", "float64", "tf32x3")])
def test_tiles_that_follow_the_shape(case):
    for size in (12, 4100, 1100), (30, 4100, 1100), (60, 4100, 1100), (9000, 24, 300), (200, 200, 9001):
        checks.with_an_epilogue(case, *size)


def test_the_cpu_is_exact_whatever_is_allowed():
    case = ON_CPU[1]
    args = case.operands(9, 17, 300, normal)
    assert_matches(case.but(precision="tf32x3").check(*args), case.check(*args))


def test_the_projections_pass_their_precision_on():
    x = gk.asarray(np.ones((40, 64), np.float32), device="sim")
    for name, args in ("multi_linear", (x, [x, x])), ("gated_linear", (x, x, x)):
        for precision, kernel in ("exact", "register_tiled"), ("tf32x3", "mma"):
            assert kernel in gk.explain(name, *args, precision=precision).launches[0].kernel


def test_gradients_keep_the_precision():
    from torch.fx.experimental.proxy_tensor import make_fx

    def gradients(x, weight):
        options = {"precision": "tf32x3"}
        y = gk.gated_linear(
            gk.multi_linear(gk.linear(x, weight, **options), [weight], **options), weight, weight, **options
        )
        return torch.autograd.grad(gk.matmul(y, weight, **options).sum(), (x, weight))

    nodes = make_fx(gradients)(*(torch.ones(4, 4, requires_grad=True) for _ in range(2))).graph.nodes
    products = [node for node in nodes if "linear" in str(node.target) or "matmul" in str(node.target)]
    assert len(products) > 10
    assert {node.args[-1] for node in products} == {"tf32x3"}
