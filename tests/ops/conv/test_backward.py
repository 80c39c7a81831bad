"""The backward pass of depthwise convolution."""

import pytest
import torch
from torch.nn import functional

import gokern as gk
from gokern._call import _entry
from gokern._runtime import _dtypes
from gokern._runtime._operand import Layout
from gokern.torch._tensors import type_name
from support.backward import assert_close, normal
from support.harness import each
from support.sanitizer import tma_stores
from support.tensors import assert_same
from support.tracing import compiled

GPU = pytest.param("cuda", marks=[pytest.mark.gpu("torch"), pytest.mark.sanitize])
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

#: The type, whether the channels are last, x's shape, and the filter, strides and paddings.
CALLS = [
    (BF16, True, (3, 70, 9, 11), (7, 7), (1, 1), (3, 3)),
    (F16, False, (3, 3, 9, 12), (5, 5), (1, 1), (2, 2)),
    (F32, False, (2, 3, 8, 7), (3, 3), (2, 2), (1, 1)),
    (BF16, True, (2, 12, 7, 10), (3, 3), (2, 2), (0, 1)),
    (BF16, False, (5, 2, 1, 136), (1, 4), (1, 1), (0, 3)),
    (F32, True, (2, 6, 1, 37), (1, 4), (1, 2), (0, 3)),
    (F32, True, (2, 3, 3, 4), (2, 3), (1, 1), (4, 5)),
    (F16, False, (2, 2, 5, 6), (1, 1), (2, 1), (3, 2)),
]


def operands(dtype, last, shape, taps, strides, paddings, values=normal):
    x, weight = values(shape, dtype, 0), values((shape[1], 1, *taps), dtype, 1)
    sides = [(n + 2 * p - k) // s + 1 for n, k, s, p in zip(shape[2:], taps, strides, paddings, strict=True)]
    grad = values((*shape[:2], *sides), dtype, 2)
    return [each.contiguous(memory_format=torch.channels_last) if last else each for each in (grad, x)] + [weight]


def ours(device, tensors, strides, paddings, needs=(1, 1, 1), variant=None):
    def placed(tensor):
        if not device.startswith("sim"):
            return tensor.to(device)
        there = gk.asarray(tensor.permute(0, 2, 3, 1) if not tensor.is_contiguous() else tensor, device=device)
        strides = tuple(step * tensor.itemsize for step in tensor.stride())
        return there._view(Layout(_dtypes.CODES[type_name(tensor.dtype)], tuple(tensor.shape), strides), 0)

    found = _entry.call(
        "depthwise_conv_backward", None, None, variant, *map(placed, tensors), *strides, *paddings, *needs
    )
    return [torch.from_dlpack(each).cpu() for each in (found if isinstance(found, tuple) else [found])]


def exactly(tensors, strides, paddings):
    grad, x, weight = (tensor.double() for tensor in tensors)
    leaves = [each.requires_grad_() for each in (x, weight, x.new_zeros(len(weight)))]
    return torch.autograd.grad(functional.conv2d(*leaves, strides, paddings, groups=len(weight)), leaves, grad)


def check(device, call, needs=(1, 1, 1), values=normal, variant=None):
    tensors, moves = operands(*call, values), call[-2:]
    got = ours(device, tensors, *moves, needs, variant)
    expected = zip(exactly(tensors, *moves), exactly([each.abs() for each in tensors], *moves), needs, strict=True)
    for result, (wanted, terms, _) in zip(got, [row for row in expected if row[2]], strict=True):
        assert_close(result, wanted, terms, call[0])
    return got


@pytest.mark.parametrize("device", ["cpu", "sim:sm_90"])
@each("call", CALLS)
def test_each_gradient_against_float64(device, call):
    check(device, call)


@pytest.mark.parametrize("device", ["sim:sm_75", GPU])
def test_each_design_repeats_its_bits(device):
    for call in CALLS[:4] if device == "cuda" else CALLS[2:4]:
        with tma_stores(device == "cuda" and not call[1]):
            assert_same(check(device, call), check(device, call))


@pytest.mark.parametrize("device", ["cpu", "sim:sm_90"])
@each("needs", [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_one_gradient_alone(device, needs):
    check(device, CALLS[3], needs)


@each("steps", [1, 7, 20])
def test_shares_that_begin_and_end_inside_an_image(steps):
    check("sim:sm_90", CALLS[1], (0, 1, 1), variant=gk.variant("default", rows_per_thread=steps))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu("torch"))])
def test_sums_of_one_sign_do_not_drift(device):
    check(device, (F32, False, (16, 3, 256, 257), (3, 3), (2, 2), (1, 1)), values=lambda *args: 1 + normal(*args).abs())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.usefixtures("forget_compiled_code")
@pytest.mark.parametrize(
    "shape, taps, settings",
    [
        ((3, 9), (4,), {"padding": "same"}),
        ((2, 3, 6, 7), (3, 2), {"stride": (2, 1), "padding": 1}),
        ((0, 3, 4), (2,), {}),
    ],
)
def test_autograd_runs_it_for_two_derivatives_and_compiled(shape, taps, settings, monkeypatch):
    def convolve(module):
        return lambda *args: getattr(module, f"conv{len(taps)}d")(*args, groups=3, **settings)

    def derivatives(function, orders):
        results = [function(*leaves)]
        for _ in range(orders):
            results = torch.autograd.grad(sum(each.sin().sum() for each in results), leaves, create_graph=orders > 1)
        return results

    monkeypatch.delattr("gokern.torch._ops.conv.without_tf32")  # so that torch's backward pass cannot be what runs
    leaves = [normal(each, torch.float64, 0).requires_grad_() for each in (shape, (3, 1, *taps), (3,))]
    torch.testing.assert_close(derivatives(compiled(convolve(gk)), 1), derivatives(convolve(functional), 1))
    if shape[0]:
        torch.testing.assert_close(derivatives(convolve(gk), 2), derivatives(convolve(functional), 2))
