"""`conv1d` and `conv2d`, which have the bound of `matmul`.

A case's title gives the batch, channels, sides and filter. Contenders allocate their results.
"""

import contextlib
import functools
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..._runtime._operand import CPU
from .._arrays import arrays_in, region_of, type_of
from .._contender import Arguments, Contender
from .._differences import Tolerance
from .._record.cases import WIDTHS, Case, Random, Setup, any_size, both_passes_of
from .._record.dice import Dice, exact
from .._record.formula import Formula
from .._record.record import Record
from .._record.rounding import Expected
from .._record.samples import New, Sample, call
from .._record.values import FLOATS, whole
from . import matmul

#: For float32 results of size one. cuDNN may choose Winograd's method or an FFT, and either loses several bits.
_CUDNN_TOLERANCE = 5e-4

FORMATS = ("first", "last")  # where the channels are in memory


@contextlib.contextmanager
def _tuned(torch: Any) -> Iterator[None]:
    """Turn `cudnn.benchmark` on. The public setting raises once any of torch's testing tools has been imported."""
    before = torch._C._get_cudnn_benchmark()
    torch._C._set_cudnn_benchmark(True)
    try:
        yield
    finally:
        torch._C._set_cudnn_benchmark(before)


def _conv(
    torch: Any, x: Any, weight: Any, *args: Any, out: Any = None, precision: str = "exact", **settings: Any
) -> Any:
    """Call with the fastest algorithm that cuDNN finds without TF32, and leave torch's settings as they were."""
    from ...torch._precision import without_tf32

    convolve = torch.nn.functional.conv1d if weight.dim() == 3 else torch.nn.functional.conv2d
    with _tuned(torch), without_tf32(x):
        return convolve(x, weight, *args, **settings)


def _numpy_conv(
    np: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    precision: str = "exact",
) -> Any:
    """The product of the filters and a matrix of patches."""
    if x.ndim < weight.ndim:
        return _numpy_conv(np, x[None], weight, bias, stride, padding, dilation, groups)[0]
    axes = x.ndim - 2
    strides, dilations = (np.broadcast_to(setting, axes) for setting in (stride, dilation))
    spans = (np.array(weight.shape[2:]) - 1) * dilations
    named = isinstance(padding, str)
    totals = spans * (padding == "same") if named else 2 * np.broadcast_to(padding, axes)
    padded = np.pad(x, [(0, 0)] * 2 + [(total // 2, total - total // 2) for total in totals])
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans + 1, tuple(range(2, x.ndim)))
    windows = windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    filters, places = weight.reshape(groups, len(weight) // groups, -1), windows.shape[2 : x.ndim]
    patches = np.moveaxis(windows, range(-axes, 0), range(2, x.ndim))
    y = (filters @ patches.reshape(len(x), groups, filters.shape[2], math.prod(places))).reshape(
        len(x), len(weight), *places
    )
    return y if bias is None else y + bias.reshape(-1, *[1] * axes)


def _reference(formula: Formula, x: Any, weight: Any, bias: Any = None, *args: Any, **settings: Any) -> Expected:
    dtype = x.dtype.name
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same'")
        if formula.exact:
            return matmul.exactly(formula.in_torch("float64", "cpu", x, weight, bias, *args, **settings), dtype)
        wide = formula.wide(dtype, x, weight, bias, *args, **settings)
        products = formula.wide(dtype, np.abs(x), np.abs(weight), None, *args, **settings)
    bias = None if bias is None else bias.reshape(-1, *[1] * (weight.ndim - 2))
    return matmul.bounded(dtype, wide, products, math.prod(weight.shape[1:]), bias)


def in_format(format: str, axes: int, values: Any, lay: Callable[[Any], Any]) -> Any:
    """Return what `lay` makes of images or filters, having moved their channels last for it if the format says so."""
    if format == "first":
        return lay(values)
    return np.moveaxis(lay(np.moveaxis(values, -1 - axes, -1)), -1, -1 - axes)


def _sample(axes: int, new: New, shape: tuple[int, ...]) -> Sample:
    sides = (3, -(-shape[-1] // 24)) if axes == 2 else (-(-shape[-1] // 8),)
    return call(new((math.prod(shape[:-1]), 8, *sides)), new((8, 8, *[3] * axes)), new((8,)), padding=1)


def _draw(axes: int, dice: Dice) -> Sample:
    format, depthwise = dice.choice(FORMATS), dice.random() < 0.4
    taps = dice.choice((1, 3, 3, 5, dice.size(7)))
    dilations: list[dict[str, int]] = [{}, {}, {"dilation": 2}]
    settings = dice.maybe(stride=dice.size(3), padding=dice.randint(0, taps)) | dice.choice(dilations)
    sides = [(taps - 1) * settings.get("dilation", 1) + dice.size((600, 24)[axes - 1]) for _ in range(axes)]
    groups = 1 if depthwise else dice.choice((1, 1, 2, 3))
    batch, channels, outputs = dice.size(3), groups * dice.size(80 // groups), groups * dice.size(80 // groups)
    groups, outputs = (channels, channels) if depthwise else (groups, outputs)
    new = New(dice.dtype, whole)
    x, weight, bias = (
        new((batch, channels, *sides)),
        new((outputs, channels // groups, *[taps] * axes)),
        new((outputs,)),
    )
    layout = dice.layout("broadcast")
    x = in_format(format, axes, x, lambda moved: dice.hold(moved, layout))
    weight = in_format(format, axes, weight, lambda moved: dice.hold(moved, "dense"))
    bias = dice.choice((None, dice.laid(bias)))
    return exact(call(dice.spoiled(x), weight, bias, groups=groups, **settings))


def _tolerance(torchs: Contender, shared: Arguments) -> Tolerance:
    x = arrays_in(shared.args)[0]
    by_cudnn = type_of(x) == "float32" and region_of(x).device != CPU
    return Tolerance(noise=_CUDNN_TOLERANCE) if by_cudnn else matmul.tolerance(torchs, shared)


def _case(
    shape: tuple[int, ...],
    outputs: int | None,
    taps: int,
    *,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    last: bool = False,
    dtype: str = "bfloat16",
    precision: str | None = None,
) -> Case:
    """With no `outputs` it is depthwise. An even filter is padded as a causal one is."""
    batch, channels, *sides = shape
    operation, inputs = f"conv{len(sides)}d", channels // groups if outputs else 1
    kind = f"{channels}->{outputs}" if outputs else f"depthwise {channels}"
    title = f"{operation} {precision or dtype} n{batch} {kind} {'x'.join(map(str, sides))} k{taps}"
    named = {"stride": stride, "dilation": dilation, "groups": groups}
    title += "".join(f" {name} {value}" for name, value in named.items() if value > 1)
    title += f" channels {'last' if last else 'first'}"
    x = Random(shape, dtype, channels_last=last)
    filters = outputs or channels, inputs, *[taps] * len(sides)
    weight = Random(filters, dtype, scale=(inputs * taps ** len(sides)) ** -0.5, channels_last=last)
    padding = dilation * (taps // 2 if taps % 2 else taps - 1)
    keywords: dict[str, Any] = {**named, "padding": padding, "groups": channels // inputs}
    keywords |= {"precision": precision} if precision else {}
    rtol = matmul.TOLERANCES[dtype]
    atol = max(rtol, _CUDNN_TOLERANCE)
    return Case(title, operation, (x, weight), out=False, keywords=keywords, rtol=rtol, atol=atol)


def _cases_1d(setup: Setup) -> Iterable[Case]:
    if setup.with_torch and setup.full_size:
        return [
            _case((8, 4096, 4096), None, 4),
            _case((8, 2048, 4099), None, 7),
            *(_case((32, 512, 500), None, 33, last=last) for last in (True, False)),
            _case((8, 256, 4096), None, 257),
            _case((16, 1, 160_000), 512, 10, stride=5),
        ]
    return [_case((2, 64, 1024), None, 4, dtype="bfloat16" if setup.with_torch else "float32")]


def _cases_2d(setup: Setup) -> Iterable[Case]:
    if not (setup.with_torch and setup.full_size):
        case = functools.partial(_case, dtype="bfloat16" if setup.with_torch else "float32")
        return [
            case((2, 32, 28, 28), None, 7),
            case((2, 64, 28, 28), 64, 3, stride=2, last=True),
            case((2, 32, 14, 14), 32, 3, groups=8, last=True),
        ]
    return [
        *(_case((64, 192, 56, 56), None, taps, last=last) for taps in (7, 5, 3) for last in (True, False)),
        *(_case((64, 192, 56, 56), None, 3, last=last, dtype="float32") for last in (True, False)),
        _case((64, 128, 56, 56), 128, 3, last=True),
        _case((64, 256, 14, 14), 256, 3, last=True),
        _case((64, 64, 56, 56), 64, 3, last=True),
        _case((64, 64, 56, 56), 256, 1, last=True),
        _case((64, 1024, 14, 14), 256, 1, last=True),
        _case((64, 128, 56, 56), 128, 3),
        _case((64, 128, 28, 28), 128, 3, last=True, dtype="float32"),
        _case((64, 128, 28, 28), 128, 3, last=True, dtype="float32", precision="tf32x3"),
        _case((64, 128, 28, 28), 128, 3, last=True, dtype="float64"),
        _case((64, 3, 224, 224), 64, 7, stride=2, last=True),
        *_uncommon_2d(last=True),
        *_uncommon_2d(last=False),
    ]


def _uncommon_2d(last: bool) -> list[Case]:
    """Large and dilated depthwise filters, narrow groups, few outputs, few channels and few pixels."""
    case = functools.partial(_case, last=last)
    return [
        *(case((16, 128, 56, 56), None, taps) for taps in (13, 31)),
        case((16, 256, 64, 64), None, 3, dilation=6),
        case((32, 64, 56, 56), 128, 3, groups=64),
        *(case((32, wide, side, side), wide, 3, groups=32) for wide, side in ((128, 56), (256, 28), (512, 14))),
        case((32, 128, 56, 56), 128, 3, groups=32, dtype="float32"),
        *(case((8, 64, 256, 256), outputs, 3) for outputs in (1, 3)),
        case((64, 1, 128, 128), 32, 3),
        *(case((1, 2048, 7, 7), 512, 3, dtype=dtype) for dtype in ("bfloat16", "float32")),
        case((32, 256, 28, 28), 128, 1),
    ]


def _both_passes(case: Case) -> Case:
    x, weight = case.args
    size, results = (
        4 if x.dtype == "float32" else 2,
        math.prod(x.shape) // case.keywords["stride"] ** (len(x.shape) - 2),
    )
    return both_passes_of(
        case, size * (3 * math.prod(x.shape) + 2 * results), 6 * results * math.prod(weight.shape[1:])
    )


def _training_1d(setup: Setup) -> Iterable[Case]:
    return [
        _both_passes(
            _case((8, 4096, 4096), None, 4) if setup.full_size else _case((2, 8, 256), None, 4, dtype="float32")
        )
    ]


def _training_2d(setup: Setup) -> Iterable[Case]:
    if not setup.full_size:
        return [_both_passes(_case((2, 8, 14, 14), None, 7, last=True, dtype="float32"))]
    return [
        _both_passes(_case((batch, 192, 56, 56), None, taps, stride=stride, last=last))
        for batch, taps, stride in ((64, 7, 1), (64, 3, 1), (64, 3, 2), (8, 13, 1))
        for last in (True, False)
    ]


def _sampled(rng: random.Random) -> Case:
    """A quarter are of `conv1d`."""
    channels, side = rng.choice((64, 96, 128, 160, 256, 320, 384, 512)), any_size(rng, 7, 112)
    shape, kind = (any_size(rng, 4, 64), channels, side, side), rng.randrange(4)
    if kind == 0:
        return _case((any_size(rng, 1, 8), rng.choice(WIDTHS), any_size(rng, 256, 4096)), None, rng.randint(3, 7))
    if kind == 1:
        return _case(shape, None, rng.choice((3, 5, 7)), last=rng.random() < 0.5)
    return _case(shape, channels * rng.choice((1, 2)), rng.choice((1, 3)), last=True)


def _either(axes: int, **fields: Any) -> Record:
    def traced(new: New, shape: tuple[int, ...]) -> Sample:
        channels, taps, length = shape
        x = new((channels, channels, length) if axes == 1 else (channels, channels, taps, taps))
        return call(x, new((channels, channels, *[taps] * axes)), new((channels,)), padding=1)

    return Record(
        f"conv{axes}d",
        torch=_conv,
        numpy=_numpy_conv,
        reference=_reference,
        sample=functools.partial(_sample, axes),
        draw=functools.partial(_draw, axes),
        serves={"depthwise": FLOATS[:3]},
        traced=traced,
        tolerance=_tolerance,
        **fields,
    )


CONV1D = _either(1, like="conv2d", cases={"conv": _cases_1d, "backward": _training_1d})
CONV2D = _either(2, cases={"conv": _cases_2d, "backward": _training_2d}, sampled=_sampled)
