"""The kernels for narrow groups, and each way in which a product comes by its patches."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import gokern as gk
from gokern.bench._record.values import normal
from ops.conv.cases import exactly, on_gpu
from sim.simulated import SM_75, SM_80, SM_90, SM_120
from support.backends import TORCH
from support.harness import each
from support.sanitizer import tma_stores
from support.tracing import compiled

F16, BF16, F32, F64 = "float16", "bfloat16", "float32", "float64"
SPLIT = {"precision": "tf32x3"}


def strips(**knobs):
    return gk.variant("strips", **knobs)


def gemm(**knobs):
    return gk.variant("implicit_gemm", **knobs)


#: What a launch's name has in it, the variant, type and format, x's shape, the outputs, the filter and the settings.
CALLS = [
    ("strips", None, BF16, "first", (2, 3, 9, 7), 3, (19, 2), {"groups": 3, "padding": (9, 1)}),
    ("strips", strips(strip_length=3), F16, "last", (1, 36, 4, 17), 72, 3, {"groups": 36, "dilation": (1, 4)}),
    ("strips", strips(strip_length=4), BF16, "last", (2, 12, 5, 13), 9, 3, {"groups": 3, "padding": 1}),
    ("strips", strips(), F32, "first", (2, 2, 1, 150), 8, (1, 3), {"stride": 3, "dilation": 2, "padding": (0, 4)}),
    ("strips", strips(lanes=4, slices=2, promotion_interval=16), F64, "last", (1, 40, 2, 1), 2, 3, {"padding": 1}),
    ("halo", gemm(), BF16, "last", (2, 24, 7, 9), 24, 3, {"groups": 3, "padding": 1}),
    ("halo", gemm(tiles_m=2), F16, "first", (1, 24, 21, 40), 34, (2, 3), {"groups": 2, "stride": 2, "dilation": 2}),
    ("mma", gemm(halo=1), BF16, "last", (2, 24, 7, 9), 24, 3, {"groups": 3, "padding": 1}),
    ("mma", gemm(), F32, "last", (2, 24, 7, 9), 70, 3, {"groups": 2, "padding": 1}),
    ("tf32x3", gemm(), F32, "last", (2, 20, 7, 9), 40, 3, {"padding": 1, **SPLIT}),
    ("mma", gemm(), F32, "first", (2, 6, 7, 9), 40, 2, SPLIT),
    ("mma", gemm(), F64, "last", (2, 5, 7, 9), 40, 3, {"stride": 2}),
    ("clear", gemm(), F32, "first", (1, 256, 3, 4), 40, 3, {"padding": (1, 0), "stride": (2, 1)}),
    ("clear", gemm(unfold=2), F32, "last", (2, 6, 4, 5), 6, (2, 3), {"groups": 2, "padding": "same"}),
    ("wgmma", None, BF16, "first", (2, 96, 8, 9), 144, 1, {"groups": 2}),
    ("pack", gemm(), BF16, "first", (2, 57, 7, 9), 24, (1, 3), {"groups": 3, "padding": 1}),
    ("clear", gemm(pack=1), BF16, "last", (2, 15, 7, 9), 24, 3, {"groups": 3, "padding": 1}),
]


def check(backend, name, variant, dtype, format, shape, outputs, taps, settings):
    """Check small integers, and that a NaN and an infinity stay in their own groups and windows."""
    case = on_gpu(variant, dtype, format).but(backend=backend)
    args, settings = case.operands(shape, outputs, taps, guard=0, **settings)
    args[0][0, -1, -1, 0], args[0][-1, 0, 0, -1] = np.nan, np.inf
    if backend in (SM_75, SM_90):
        assert any(name in launch.kernel for launch in case.explain(*args, **settings).launches)
    with tma_stores(backend is TORCH and name in ("wgmma", "pack", "clear")):
        case.check_exactly(args, settings, guard=0)


@each("number", range(len(CALLS)))
def test_in_the_simulator(number):
    check(SM_90, *CALLS[number])


def test_on_other_architectures():
    check(SM_75, "mma", None, F16, "last", (8, 64, 16, 18), 64, 2, {})
    check(SM_80, *CALLS[5])
    check(SM_120, *CALLS[6])


@pytest.mark.gpu("torch")
@pytest.mark.sanitize
@each("number", range(len(CALLS)))
def test_on_a_gpu(number):
    TORCH.require("implicit_gemm")
    check(TORCH, *CALLS[number])


#: Sizes at which the defaults take their larger tiles.
LAYERS = [
    ((8, 128, 28, 28), 128, 13, {"groups": 128, "padding": 6}),
    ((8, 64, 1, 2000), 64, (1, 33), {"groups": 64, "padding": (0, 16)}),
    ((8, 64, 33, 33), 128, 3, {"groups": 64, "padding": 6, "dilation": 6}),
    *(((16, wide, 28, 28), wide, 3, {"groups": 32, "padding": 1}) for wide in (128, 256, 512)),
    ((4, 28, 1, 3000), 6, (1, 184), {"padding": (0, 92)}),
    ((4, 64, 96, 96), 3, 3, {"padding": 1}),
    ((16, 3, 64, 64), 96, 8, {"stride": 8}),
    ((1, 1024, 7, 7), 96, 3, {"padding": 1}),
    ((16, 128, 28, 28), 128, 3, {"padding": 1}),
]


@pytest.mark.gpu("torch")
@each("format", ["first", "last"])
@each("number", range(len(LAYERS)))
def test_whole_layers(format, number):
    *sizes, settings = LAYERS[number]
    for dtype, more in (BF16, {}), (F32, {}), (F32, SPLIT):
        on_gpu(None, dtype, format).check_shape(*sizes, **settings, **more)


@each("backend", [SM_90, TORCH])
@each("precision", ["exact", "tf32x3"])
def test_float32_on_tensor_cores_keeps_its_accuracy(backend, precision):
    case = on_gpu("implicit_gemm", F32, "last").but(backend=backend)
    args, settings = case.operands((2, 20, 7, 9), 40, values=normal, precision=precision)
    case.check(*args, **settings)


@each("backend", [SM_90, TORCH])
def test_a_strips_long_sum_does_not_drift(backend):
    case = on_gpu(strips(lanes=1, slices=1), F32, "first").but(backend=backend)
    x, weight = np.full((1, 1 << 14, 1, 1), 0.1, F32), np.ones((1, 1 << 14, 1, 1), F32)
    got = backend.to_numpy(case.call(backend.put(x), backend.put(weight)))
    assert got.item() == pytest.approx(exactly(x, weight).values.item(), rel=4e-6)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.usefixtures("forget_compiled_code")
def test_the_gradients_at_tf32x3():
    def loss(module, **more):
        settings = {"padding": (1, 0), "dilation": (1, 2)}, {"padding": "same"}, {"stride": 2}, {"padding": 3}
        return lambda *args: sum(module.conv2d(*args, groups=2, **given, **more).sin().sum() for given in settings)

    shapes = (2, 4, 5, 6), (6, 2, 3, 3), (6,)
    leaves = [torch.from_numpy(normal(shape, F32, seed) / 2).requires_grad_() for seed, shape in enumerate(shapes)]
    want = torch.autograd.grad(loss(functional)(*leaves), leaves)
    for function in loss(gk, **SPLIT), compiled(loss(gk, **SPLIT)):
        torch.testing.assert_close(torch.autograd.grad(function(*leaves), leaves), want, atol=1e-4, rtol=1e-5)


def test_a_precision_that_it_lacks():
    x = np.ones((1, 1, 1), F32)
    with pytest.raises(ValueError, match="precision"):
        gk.conv1d(x, x, precision="tf32")
