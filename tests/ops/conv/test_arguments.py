"""What conv1d and conv2d refuse, the result's format, what `explain` says of them, autocast and the fast path."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import gokern as gk
from gokern.bench._ops.conv import CONV1D, CONV2D, FORMATS
from gokern.bench._record.values import INTEGERS
from ops.conv.cases import DESIGNS, Conv, in_both, on_gpu
from support.backends import NUMPY, PROCESSORS, STAGED, TORCH, TORCH_CPU
from support.harness import each
from support.layouts import empty, ones
from support.tensors import assert_same, autocast, took_slow_path

X, WEIGHT = (2, 4, 5, 6), (6, 4, 3, 3)


def refuses(backend, error, words, x=X, weight=WEIGHT, bias=None, out=(2, 6, 3, 4), **settings):
    operands = [ones(*array) if isinstance(array, tuple) else array for array in (x, weight, bias)]
    Conv(backend, CONV2D).refuses(error, words, *operands, out=empty(out, "float32"), **settings)


@each("backend", [*PROCESSORS, TORCH_CPU, STAGED])
def test_shapes_that_do_not_fit(backend):
    for x, weight, settings, why in [
        (X[2:], WEIGHT, {}, "(channels, height, width)"),
        ((1, *X), WEIGHT, {}, "(batch, channels, height, width)"),
        (X, WEIGHT[1:], {}, "(outputs, channels / groups, height, width)"),
        (X, (0, 4, 3, 3), {}, "weight must not be empty"),
        (X, WEIGHT, {"groups": 3}, "4 channels must divide into 3 groups"),
        (X, (6, 1, 3, 3), {"groups": 4}, "6 outputs must divide into 4 groups"),
        (X, WEIGHT, {"groups": 2}, "must have length 2"),
        ((2, 4, 0, 6), WEIGHT, {"padding": 2}, "only x's batch may be empty"),
        (X, (6, 4, 8, 3), {"padding": 1}, "8 taps, with dilation 1, must fit the padded input's 7"),
        (X, WEIGHT, {"dilation": (1, 3)}, "3 taps, with dilation 3, must fit the padded input's 6"),
    ]:
        refuses(backend, ValueError, [str(x), str(weight), why], x, weight, **settings)
    for shape in (), (1,), (4,), (6, 1):
        refuses(backend, ValueError, ["bias", str(shape), "(6,)"], bias=shape)
    refuses(backend, ValueError, ["out", "(2, 6, 5, 6)", "(2, 6, 3, 4)"], out=(2, 6, 5, 6))


@each("backend", PROCESSORS)
def test_types_that_do_not_fit(backend):
    for dtype in INTEGERS:
        refuses(backend, TypeError, [dtype, "floating-point"], ones(*X, dtype=dtype), ones(*WEIGHT, dtype=dtype))
    refuses(backend, TypeError, ["x is float32", "weight is float16"], weight=ones(*WEIGHT, dtype="float16"))
    refuses(backend, TypeError, ["x is float32", "bias is float64"], bias=ones(6, dtype="float64"))
    refuses(backend, TypeError, ["weight is None"], weight=None)
    refuses(backend, TypeError, ["bias", "an array"], bias=1.0)


@each("backend", PROCESSORS)
def test_settings_that_do_not_fit(backend):
    for name, least in ("stride", 1), ("padding", 0), ("dilation", 1):
        for value in least - 1, (1, least - 1), 2**30 + 1:
            refuses(backend, ValueError, [name, f"from {least} to 2^30"], **{name: value})
        for value in 1.0, None, (1, "same"):
            refuses(backend, TypeError, [name, "integer"], **{name: value})
        for value in (), (1, 1, 1):
            refuses(backend, ValueError, [name, str(value), "one integer or two"], **{name: value})
        Conv(backend, CONV1D).refuses(ValueError, [name, "one integer"], ones(4, 5), ones(6, 4, 3), **{name: (1, 1)})
    refuses(backend, ValueError, ["groups is 0", "at least 1"], groups=0)
    refuses(backend, TypeError, ["groups", "integer"], groups=2.0)
    refuses(backend, ValueError, ["padding", "full", "same", "valid"], padding="full")
    refuses(backend, ValueError, ["stride is 2", "same"], padding="same", stride=(1, 2))


@each("case", in_both([Conv(NUMPY, CONV2D)]))
def test_settings_in_every_spelling(case):
    args, settings = case.operands((2, 4, *[9] * case.axes), 6, 3, stride=2, padding=2, dilation=2, groups=2)
    expected = case.expected(*args, **settings)
    for two in np.int32(2), (2,), [np.int64(2)] * case.axes, torch.Size([2] * case.axes):
        case.check(*args, two, two, two, np.int8(2), expected=expected)


@each("variant", ["depthwise", "strips"])
@pytest.mark.gpu("torch")
def test_what_a_variant_refuses(variant):
    case = on_gpu(variant, "bfloat16", "last")
    if variant == "depthwise":
        calls = [case.but(dtype="float64").operands((1, 8, 9, 9))]
        unserved = {"groups": 4}, {"groups": 8, "outputs": 16}, {"stride": 3}, {"dilation": 2}, {"taps": 12}
        calls += [case.operands((1, 8, 12, 12), **settings) for settings in unserved]
    else:
        calls = [case.operands((1, 8, 9, 9), stride=2**16 + 1)]
    for args, settings in calls:
        case.refuses(ValueError, [variant], *args, **settings)


@each("backend", [TORCH_CPU, TORCH])
@each("format", FORMATS)
def test_the_result_has_xs_format_whatever_the_weights(backend, format):
    for case, other in itertools.product(in_both([Conv(backend, CONV2D, format=format)]), FORMATS):
        (x, weight, _), settings = case.operands((2, 8, *[5] * case.axes))
        weight = backend.put(case.but(format=other).holding(weight))
        for images in backend.put(x), backend.put(x[0]):
            result = case.call(images, weight, **settings)
            assert result.movedim(-1 - case.axes, -1 if format == "last" else -1 - case.axes).is_contiguous()


@each("shape", [(2, 1, 4, 5), (2, 3, 1, 1)])
def test_an_x_that_lies_in_both_formats_gives_torchs(shape):
    for formats in itertools.product([torch.contiguous_format, torch.channels_last], repeat=2):
        sizes = shape, (4, shape[1], 3, 3)
        args = [torch.empty(size, memory_format=format).zero_() for size, format in zip(sizes, formats, strict=True)]
        assert gk.conv2d(*args, padding=2).stride() == functional.conv2d(*args, padding=2).stride(), formats


@each("case", in_both(DESIGNS))
def test_explain_counts_the_arrays_and_the_products(case):
    args, settings = case.operands((2, 8, *[3][: case.axes - 1], 16))
    plan, result = case.explain(*args, **settings), case.expected(*args, **settings).values
    assert plan.bytes == sum(array.nbytes for array in (*args, result))
    assert plan.flops == 2 * result.size * args[1][0].size
    assert bool(plan.launches) == case.backend.on_gpu


@each("case", in_both([Conv(backend, CONV2D) for backend in (TORCH_CPU, TORCH)]))
def test_autocast_casts_as_for_torchs_own(case):
    args, settings = case.operands((2, 8, *[5] * case.axes))
    x, weight, bias = (case.backend.put(array) * (1 + 2**-13) for array in args)
    plain = case.call(x, weight, bias, **settings)
    want = case.call(x.bfloat16(), weight.bfloat16(), bias.bfloat16(), **settings)
    with autocast(case.backend):
        assert getattr(functional, case.op.name)(x, weight.bfloat16(), bias).dtype == torch.bfloat16
        assert_same(case.call(x, weight.bfloat16(), bias, **settings), want)
        assert_same(case.call(x, weight, bias, out=torch.empty_like(plain), **settings), plain)
        result = case.call(x, weight.requires_grad_(), bias, **settings)
    result.sum().backward()
    assert weight.grad.dtype == torch.float32


@each("backend", [TORCH_CPU, TORCH])
def test_every_kind_of_setting_takes_the_fast_path(backend):
    # Under some builds of Python small host tensors lie below 4 GiB, where the fast path takes no address.
    memory = torch.zeros(2, 5 << 20, device=backend.device)
    x, out = (row[:36].view(2, 2, 3, 3) for row in memory)
    gk.conv2d(x, x, padding=1, out=out)
    for settings in {"padding": "same"}, {"padding": (1, 1), "bias": memory[0, :2]}:
        assert not took_slow_path(lambda: gk.conv2d(x, x, out=out, **settings))  # noqa: B023
