"""`quantize`, `dequantize` and `quantized_linear`, whose peer is a product with the dequantised weight.

A case's title gives rows x outputs x inputs, as in `matmul`.
"""

import dataclasses
import functools
import math
import random
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

import gokern as gk

from ..._runtime import _dtypes
from .._contender import Arguments, Contender
from .._record.cases import Case, Given, Random, ResultOf, Setup, any_size, any_width
from .._record.dice import Dice, exact
from .._record.formula import Formula
from .._record.record import Record, Topic
from .._record.rounding import Expected, compute_type, convert, ulp
from .._record.samples import New, Sample, call
from .._record.values import FLOATS, Shape, Values, whole
from . import matmul

_MAIN = 14336, 4096
_OTHERS = (4096, 4096), (4096, 14336), (6144, 4096), (8192, 2048), (28672, 8192), (9001, 3000)

_TRACED_APART: Mapping[Topic, str] = {"tracing": "a QuantizedWeight is no tensor; tests/ops/quantized traces it"}


@dataclasses.dataclass(frozen=True)
class Weight:
    """The arguments of `from_parts`, on the host. In a sample it stands for the `QuantizedWeight`.

    With `bits` of "fp8" or "mxfp4", a code is a byte of such bits. MXFP4's scales are its exponents.
    """

    codes: Any
    scales: Any
    zeros: Any
    bits: Any
    group_size: int | None
    signed: bool = False
    dtype: str | None = None
    g_idx: Any = None

    def but(self, **changes: Any) -> "Weight":
        return dataclasses.replace(self, **changes)

    def on(self, backend: Any) -> gk.QuantizedWeight:
        """Return the weight itself, given something whose `hold` makes arrays of NumPy's."""
        if self.bits == "fp8":
            codes, scales = backend.hold(self.codes), backend.hold(self.scales)
            return gk.QuantizedWeight.from_fp8(codes, scales, block=(1, self.group_size), dtype=self.dtype)
        if self.bits == "mxfp4":
            blocks = backend.hold(self.codes[..., ::2] | self.codes[..., 1::2] << 4)
            return gk.QuantizedWeight.from_mxfp4(blocks, backend.hold(self.scales), dtype=self.dtype)
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        parts: dict[str, Any] = {
            name: backend.hold(x) if isinstance(x, np.ndarray) else x for name, x in fields.items()
        }
        return gk.QuantizedWeight.from_parts(**parts)

    def spread(self, numbers: Any) -> Any:
        """Return scales or zero points, one for each code."""
        n, k = self.codes.shape[-2:]
        groups = np.arange(k) // (self.group_size or max(k, 1)) if self.g_idx is None else self.g_idx
        numbers = np.atleast_2d(numbers)
        rows = np.arange(n) * numbers.shape[-2] // max(n, 1)
        return numbers[..., rows[:, None], np.minimum(groups, numbers.shape[-1] - 1)]

    @functools.cached_property
    def values(self) -> Any:
        dtype = self.dtype or self.scales.dtype.name
        product = "float64" if "float64" in (dtype, self.scales.dtype.name) else "float32"
        steps, scales = (
            self.codes.astype(np.int64) - (0 if self.zeros is None else self.spread(self.zeros)),
            self.scales,
        )
        if self.bits == "fp8":
            steps = self.codes.view(ml_dtypes.float8_e4m3fn)
        elif self.bits == "mxfp4":
            steps, scales = self.codes.view(ml_dtypes.float4_e2m1fn), scales.view(ml_dtypes.float8_e8m0fnu)
        with np.errstate(all="ignore"):
            return convert(steps.astype(product) * self.spread(scales).astype(product), dtype)


def powers(shape: Shape, dtype: str, seed: Any = 0) -> Any:
    """Return scales whose products with codes every type holds, and float32 sums exactly."""
    return np.array(2.0 ** np.random.default_rng(seed).integers(-7, -3, shape), dtype)


def uneven(shape: Shape, dtype: str, seed: Any = 0) -> Any:
    return np.array(np.random.default_rng(seed).uniform(0.004, 0.03, shape), dtype)


def weight(
    shape: Shape,
    dtype: str = "float32",
    bits: Any = 4,
    group_size: int | None = 128,
    zeros: bool = True,
    signed: bool = False,
    scales: Values = powers,
    shuffled: bool = False,
) -> Weight:
    """Return a weight with random codes and zero points. FP8's are eighths up to 15, which float32 sums exactly."""
    rng: Any = np.random.default_rng(7)
    if bits == "mxfp4":
        exponents = rng.integers(120, 124, (*shape[:-1], shape[-1] // 32), "uint8")
        return Weight(rng.integers(0, 16, shape, "uint8"), exponents, None, bits, 32, dtype=dtype)
    if bits == "fp8":
        codes = rng.integers(0x38, 0x58, shape, "uint8") | rng.integers(0, 2, shape, "uint8") << 7
        each = (*shape[:-1], -(-shape[-1] // group_size) if group_size else 1)
        return Weight(codes, scales(each, "float32", 0), None, bits, group_size, dtype=dtype)
    low, k, group = -(2 ** (bits - 1)) if signed else 0, shape[-1], group_size or max(shape[-1], 1)
    each = (*shape[:-1], -(-k // group))
    codes, points = (rng.integers(low, low + 2**bits, size, "int8" if signed else "uint8") for size in (shape, each))
    g_idx = rng.permutation(k).astype(np.int32) // group if shuffled else None
    return Weight(codes, scales(each, dtype, 0), points if zeros else None, bits, group_size, signed, g_idx=g_idx)


def _sample_weight(new: New, shape: Shape) -> Weight:
    return weight(shape, new.dtype if new.dtype in FLOATS else "float32")


def _matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, *shape) if len(shape) < 2 else shape


def _rounded(
    _: Formula, weight: Any, *, bits: Any = 4, group_size: int | None = 128, symmetric: bool = False
) -> Expected:
    """A value may move by half a step, rounded up to its type. A group with NaN or infinity becomes NaN."""
    dtype, wide, k = weight.dtype.name, weight.astype(np.longdouble), weight.shape[-1]
    if not weight.size:
        return Expected(np.empty(weight.shape, dtype))
    starts = np.arange(0, k, group_size or k)
    low, high = (extreme(extreme.reduceat(wide, starts, -1), 0) for extreme in (np.minimum, np.maximum))
    low, high = (each[..., np.arange(k) // (group_size or k)] for each in (low, high))
    if bits == "fp8":  # whose steps are at most an eighth of the value, and at least 2^-9 scales
        scale = np.maximum(high, -low) / 448
        step = np.maximum(np.abs(wide) / 8, (scale + ulp(scale, "float32")) / 512)
    else:
        step = np.maximum(high, -low) / (2 ** (bits - 1) - 1) if symmetric else (high - low) / (2**bits - 1)
    wide = np.where(np.isfinite(step), wide, np.nan)
    bound = (0.5 + 2.0**-14) * (step + 2 * ulp(step, dtype)) + ulp(wide, dtype)  # the division is rounded too
    return Expected(wide.astype(np.float64).astype(dtype), wide, np.where(wide == 0, 0, bound))


def _draw_format(dice: Dice) -> tuple[tuple[int, ...], dict[str, Any], bool]:
    """Return a shape, a format, and whether its codes are signed."""
    shape = dice.shape(30_000, (2, 2, 3))
    format = {
        "bits": dice.choice((4, 4, 8, 8, "fp8")),
        "group_size": dice.choice((32, 128, None, dice.size(shape[-1]))),
    }
    return shape, format, dice.random() < 0.4


def _draw_quantize(dice: Dice) -> Sample:
    shape, format, signed = _draw_format(dice)
    return call(dice.spoiled(dice.array(shape), (math.nan, math.inf, -math.inf)), **format, symmetric=signed)


def _draw_dequantize(dice: Dice) -> Sample:
    shape, format, signed = _draw_format(dice)
    format |= {"zeros": dice.random() < 0.6, "signed": signed, "shuffled": dice.random() < 0.3}
    return call(weight(shape, dice.dtype, scales=uneven, **format))


QUANTIZE = Record(
    "quantize",
    torch=None,
    reference=_rounded,
    unpacked_by="dequantize",
    sample=lambda new, shape: call(new(_matrix(shape))),
    draw=_draw_quantize,
    skips={**_TRACED_APART, "out": "its `out` is a QuantizedWeight, which tests/ops/quantized tries"},
    derivatives=0,
)
DEQUANTIZE = Record(
    "dequantize",
    torch=None,
    reference=lambda _, q: Expected(q.values),
    sample=lambda new, shape: call(_sample_weight(new, _matrix(shape))),
    draw=_draw_dequantize,
    skips=_TRACED_APART,
    derivatives=0,
)


class _Dequantized(Contender):
    """Dequantises each copy of the weight ahead of the timing, so that its own weights rotate as gokern's do."""

    def bind(self, shared: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = dict(zip(("x", "q", "bias"), shared.args, strict=False)) | shared.keywords
        x, q, keywords = given.pop("x"), given.pop("q"), given
        dtype, scales = _dtypes.name_of(x.dtype), keywords.get("x_scales")
        if dtype == "int8":
            dtype = _dtypes.name_of((q if scales is None else scales).dtype)
        if scales is not None:
            groups = scales.shape[-1] if scales.shape else 1
            keywords["x_group"] = q._format.group if groups == q._format.groups else q.shape[-1] // groups
        return super().bind(Arguments((x, gk.astype(gk.dequantize(q), dtype)), keywords, shared.out))


def _linear(
    torch: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    x_scales: Any = None,
    x_group: int = 0,
    out: Any = None,
    activation: str | None = None,
    residual: Any = None,
) -> Any:
    """It takes the dequantised weight, and how many of x's columns share a scale."""
    if activation is not None or residual is not None:
        y = _linear(torch, x, weight, bias, x_scales, x_group)
        y = y if activation is None else matmul.ACTIVATIONS[activation](torch.nn.functional, y)
        return y if residual is None else torch.add(y, residual, out=out)
    if x_scales is not None:
        scales = torch.atleast_2d(x_scales).repeat_interleave(x_group, -1)[..., : x.size(-1)]
        x = x * (scales.repeat_interleave(x.size(-2) // scales.size(-2), -2) if x.dim() > 1 else scales[..., 0, :])
    if x.dtype != weight.dtype:
        x = x.to(weight.dtype)
    if weight.dim() == 2 and (bias is None or bias.dim() == 1):
        return torch.nn.functional.linear(x, weight, bias)
    return torch.matmul(x, weight.mT, out=out) if bias is None else torch.add(x @ weight.mT, bias, out=out)


def _numpy_linear(np: Any, x: Any, weight: Any, bias: Any = None, activation: str | None = None) -> Any:
    y = np.matmul(x, weight.swapaxes(-1, -2))
    y = y if bias is None else y + bias
    return y if activation is None else matmul.NUMPY_ACTIVATIONS[activation](np, y)


def _linear_reference(
    formula: Formula,
    x: Any,
    q: Weight,
    bias: Any = None,
    x_scales: Any = None,
    activation: str | None = None,
    residual: Any = None,
) -> Expected:
    if x.dtype == np.int8:
        dtype, values = (q.values if x_scales is None else x_scales).dtype.name, q.values
        x = x.astype(np.float64)
    else:
        dtype, values = x.dtype.name, convert(q.values, x.dtype.name)
    if x_scales is not None:
        k, groups = x.shape[-1], np.atleast_1d(x_scales).shape[-1]
        group = q.group_size if groups == -(-k // (q.group_size or k)) else k // groups
        scales = Weight(np.atleast_2d(x), x_scales, None, 8, group).spread(x_scales)
        x = x.astype(np.float64) * (scales[..., 0, :] if x.ndim == 1 else scales).astype(np.float64)
    if formula.exact:
        return matmul.exactly(
            formula.in_torch(compute_type(dtype), "cpu", x, values, bias, activation=activation, residual=residual),
            dtype,
        )
    wide, products = (
        formula.wide(dtype, x, values, bias, activation=activation),
        formula.wide(dtype, np.abs(x), np.abs(values)),
    )
    return matmul.bounded(dtype, wide, products, x.shape[-1], bias, activation=activation, residual=residual)


def _linear_sample(new: New, shape: tuple[int, ...]) -> Sample:
    return call(new((*shape[:-1], matmul.INNER)), _sample_weight(new, (shape[-1], matmul.INNER)), new(shape[-1:]))


def _draw_linear(dice: Dice) -> Sample:
    bits, group_size = dice.choice((4, 4, 8, "fp8", "mxfp4")), dice.choice((16, 32, 48, 64, 128, None))
    m, n, k, zeros = dice.size(300), dice.size(500), dice.size(700), dice.random() < 0.6
    k += -k % 32 * (bits == "mxfp4")
    x, bias = dice.array((m, k), whole), dice.choice((None, dice.array((n,), whole)))
    epilogue = dice.maybe(activation="relu", residual=dice.array((m, n), whole))
    return exact(
        call(dice.spoiled(x), weight((n, k), dice.dtype, bits, group_size, zeros, not zeros), bias, **epilogue)
    )


def random_weight(shape: tuple[int, ...], dtype: str, bits: int | str = 4, group_size: int | None = 128) -> ResultOf:
    """Return a case's weight, whose products with a normal x are about 1."""
    *rows, k = shape
    if bits != "mxfp4":
        return ResultOf("quantize", Random(shape, dtype, scale=k**-0.5), {"bits": bits, "group_size": group_size})
    scales = Given(np.full((*rows, k // 32), 125 - k.bit_length() // 2, np.uint8))
    return ResultOf("QuantizedWeight.from_mxfp4", Random((*rows, k // 2), "uint8"), {"scales": scales, "dtype": dtype})


def _case(dtype: str, m: int, n: int, k: int, bits: int | str = 4, group_size: int | None = 128) -> Case:
    title = f"{bits if isinstance(bits, str) else f'int{bits}'} linear {dtype} {m}x{n}x{k}"
    if group_size != 128:
        title += f" in groups of {group_size}" if group_size else " by whole rows"
    args, allowed = (Random((m, k), dtype), random_weight((n, k), dtype, bits, group_size)), matmul.TOLERANCES[dtype]
    return Case(title, "quantized_linear", args, out=False, rtol=allowed, atol=allowed)


def _of_int8(case: Case) -> Case:
    x, q = case.args
    return case._replace(title=f"{case.title}, of int8", args=(Random(x.shape, "int8", below=2), q))


def _cases(setup: Setup) -> Iterable[Case]:
    case = functools.partial(_case, setup.usual_type)
    if not setup.full_size:
        return [case(1, 2048, 1024)]
    cases = [
        *(case(rows, *_MAIN) for rows in (1, 4, 16, 32, 64, 128, 512, 2048)),
        *(case(rows, *_MAIN, bits=8) for rows in (1, 16, 128, 2048)),
        *(case(rows, *size) for size in _OTHERS for rows in (1, 16)),
        *(case(rows, *size) for size in _OTHERS[:2] for rows in (128, 2048)),
        *(case(16, *_MAIN, group_size=size) for size in (32, None)),
        *(_case("float16", rows, *_MAIN) for rows in (1, 128)),
        *(case(rows, *_MAIN, "fp8", size) for rows in (1, 16, 2048) for size in (None, 128)),
        *(case(rows, 5760, 2880, "mxfp4") for rows in (1, 16, 2048)),
        *(case(rows, 4096, 4608, group_size=size) for rows in (1, 512) for size in (16, 48, 100)),
        *(_case("float32", rows, *_MAIN) for rows in (1, 16, 48, 64, 512)),
        *(_of_int8(case(rows, *_MAIN, bits=8)) for rows in (16, 2048)),
        case(1, 512, 4096),
    ]
    return {each.title: each for each in cases}.values()


def _sampled(rng: random.Random) -> Case:
    return _case("bfloat16", any_size(rng, 1, 2048), any_width(rng), any_width(rng), rng.choice((4, 4, 8, "fp8")))


QUANTIZED_LINEAR = Record(
    "quantized_linear",
    torch=_linear,
    numpy=_numpy_linear,
    cupy=_numpy_linear,
    reference=_linear_reference,
    sample=_linear_sample,
    draw=_draw_linear,
    skips=_TRACED_APART,
    cases={"quantized": _cases},
    sampled=_sampled,
    blas=True,
    adapt=lambda peer: _Dequantized(f"{peer.name}, dequantised", peer.fn, convert=peer.convert),
    tolerance=matmul.tolerance,
)
