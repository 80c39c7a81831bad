"""Arithmetic, conversion, the activations and `rotary`."""

import functools
import importlib
import math
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._runtime import _dtypes
from .._record import row_cases
from .._record.cases import WIDTHS, Case, Cases, Random, Setup, any_size, any_width, streaming, streaming_power
from .._record.dice import Dice, broadcasting, usual
from .._record.formula import Formula, cupy_kernel, near_torch, to_numpy, to_tensor, widened
from .._record.record import Record
from .._record.rounding import Expected, compute_type, convert, eps, promote, wide_type, within
from .._record.samples import Example, New, Refusal, Sample, call, shaped
from .._record.values import DTYPES

_BROADCASTS = [shaped(*shapes) for shapes in (((3, 1), (2, 1, 4)), ((), (3,)), ((), ()), ((0, 3), (3,)))]


def _two(new: New, shape: tuple[int, ...]) -> Sample:
    return call(new(shape), new(shape))


def _with_a_row(new: New, shape: tuple[int, ...]) -> Sample:
    return call(new(shape), new(shape[-1:]))


def _rounded_once(formula: Formula, a: Any, b: Any) -> Expected:
    dtype, operands = promote(a, b)
    return Expected(convert(formula.in_torch(None, "cpu", *operands), dtype))


def _sampled(operation: str, rng: random.Random) -> Case:
    dtype, height, width = rng.choice(("bfloat16", "float32")), any_size(rng, 64, 16384), any_width(rng, WIDTHS)
    x = Random((height, width), dtype)
    others = {
        "dense": x,
        "by a row": Random((width,), dtype),
        "by a column": Random((height, 1), dtype),
        "transposed": Random((width, height), dtype, transposed=True),
        "sliced": x._replace(offset=1),
    }
    layout = rng.choice(list(others))
    return Case(f"{operation} {dtype} {height}x{width} {layout}", operation, (x, others[layout]))


def _add_cases(setup: Setup) -> Iterable[Case]:
    def dense(count: int, length: str, _: Any) -> list[Case]:
        return [
            Case(f"add {dtype} {length}", "add", (Random((count,), dtype),) * 2) for dtype in ("float32", "float16")
        ]

    yield from streaming(dense)(setup)
    if not setup.quick:
        power = streaming_power(setup)
        flat, matrix, square = (1 << power,), (1 << power - 13, 4096), (1 << power // 2,) * 2
        views = {
            f"float32 2^{power}, one input misaligned": (Random(flat, offset=1), Random(flat)),
            f"bfloat16 {matrix} + (4096,)": (Random(matrix, "bfloat16"), Random((4096,), "bfloat16")),
            f"float32 {square}, one input transposed": (Random(square), Random(square, transposed=True)),
        }
        yield from (Case(f"add {title}", "add", args) for title, args in views.items())


def _overhead(_: Setup) -> Iterable[Case]:
    for title, out in ("out=", True), ("a new result", False):
        yield Case(f"add float32 (256, 256) with {title}", "add", (Random((256, 256)),) * 2, out=out, per_call=True)


def _of_a_vector(title: str, operation: str, *args: Any) -> Cases:
    """Each `...` among the arguments stands for a vector of float32."""

    def make(count: int, length: str, _: Any) -> list[Case]:
        return [Case(f"{title} {length}", operation, tuple(Random((count,)) if arg is ... else arg for arg in args))]

    return streaming(make)


_ARITHMETIC: dict[str, Any] = {
    "reference": _rounded_once,
    "sample": _two,
    "draw": usual(broadcasting, special=True),
    "works_by": "element",
    "same_bits": True,
    "flops": 1,
    "traced": _with_a_row,
    "edge_cases": _BROADCASTS,
    "mixes_types": True,
}
ADD = Record(
    "add",
    torch="add",
    numpy="add",
    cupy="add",
    serves={"f32": ("float32",), "f32x4": ("float32",), "f16x2": ("float16",), "f16x8": ("float16",)},
    cases={"streaming": _add_cases, "overhead": _overhead},
    sampled=functools.partial(_sampled, "add"),
    **_ARITHMETIC,
)
MUL = Record(
    "mul",
    torch="mul",
    numpy="multiply",
    cupy="multiply",
    cases={"streaming": _of_a_vector("mul by a scalar float32", "mul", ..., 2.5)},
    sampled=functools.partial(_sampled, "mul"),
    **_ARITHMETIC,
)


def _saxpy(torch: Any, alpha: Any, x: Any, y: Any, out: Any = None) -> Any:
    if isinstance(alpha, torch.Tensor):
        return torch.addcmul(y, alpha, x, out=out)
    return torch.add(y, x, alpha=alpha, out=out)


def _numpy_saxpy(np: Any, alpha: Any, x: Any, y: Any, out: Any = None) -> Any:
    return np.add(np.multiply(x, alpha, out=out), y, out=out)


def _cupy_saxpy(cupy: Any, alpha: float, x: Any, y: Any, out: Any) -> Any:
    return cupy_kernel(cupy, "float32 alpha, float32 x, float32 y", "float32", "alpha * x + y")(alpha, x, y, out)


def _fused(formula: Formula, alpha: Any, x: Any, y: Any) -> Expected:
    """The sum is rounded once, so only the reference adds error."""
    dtype, operands = promote(alpha, x, y)
    terms = formula.wide(dtype, *(np.asarray(np.abs(x)) for x in operands))
    return within(dtype, formula.wide(dtype, *operands), float(np.finfo(wide_type(dtype)).eps) * terms)


SAXPY = Record(
    "saxpy",
    torch=_saxpy,
    numpy=_numpy_saxpy,
    cupy=_cupy_saxpy,
    reference=_fused,
    sample=lambda new, shape: call(1.7, new(shape), new(shape)),
    works_by="element",
    same_bits=True,
    flops=2,
    traced=lambda new, shape: call(new(()), new(shape), new(shape)),
    edge_cases=[shaped((3, 1), (4,), (2, 1, 1))],
    cases={"streaming": _of_a_vector("saxpy float32", "saxpy", 2.5, ..., ...)},
)


def _astype(torch: Any, x: Any, dtype: Any, out: Any = None) -> Any:
    dtype = getattr(torch, _dtypes.name_of(dtype))
    if x.is_floating_point() and not dtype.is_floating_point:  # torch alone would truncate and wrap
        limits = torch.iinfo(dtype)
        x = x.double().nan_to_num(0).round().clamp(limits.min, limits.max)
    return x.to(dtype, copy=True) if out is None else out.copy_(x)


def _numpy_astype(xp: Any, x: Any, dtype: Any, out: Any) -> Any:
    xp.copyto(out, x, casting="unsafe")
    return out


ASTYPE = Record(
    "astype",
    torch=_astype,
    numpy=_numpy_astype,
    cupy=_numpy_astype,
    reference=lambda _, x, dtype: Expected(convert(x, dtype)),  # torch rounds twice from float64 to 16 bits
    sample=lambda new, shape: call(new(shape), "float32" if new.dtype == "float16" else "float16"),
    draw=usual(lambda dice, sample, _: sample.but(dtype=dice.choice(DTYPES)), special=True),
    works_by="element",
    same_bits=True,
    flops=0,
    traced=lambda new, shape: call(new(shape), "float64"),
    cases={"streaming": _of_a_vector("astype float32 to bfloat16", "astype", ..., "bfloat16")},
)


def gelu(torch: Any, x: Any, approximate: str = "none", out: Any = None) -> Any:
    return torch.nn.functional.gelu(x, approximate=approximate, out=out)


def numpy_gelu(np: Any, x: Any, approximate: str = "none") -> Any:
    """The benchmark times the tanh form. The other is a slow series, since no library has erf in long double."""
    one = np.ones((), x.dtype)[()] if x.itemsize > 8 else 1.0
    pi = math.pi if x.itemsize <= 8 else np.arccos(-one)
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh((2 / pi) ** 0.5 * (x + one * 44715 / 10**6 * x * x * x)))
    near = np.clip(x, -9, 9)  # the series converges everywhere, and past 9 the tail is below the precision
    series = functools.reduce(lambda rest, n: 1 + rest * near**2 / n, range(301, 1, -2), 1)
    return x * np.where(np.abs(x) > 9, x > 0, 0.5 + near * series * np.exp(-(near**2) / 2) / (2 * pi) ** 0.5)


def _own_gelu(x: Any, approximate: str) -> Any:
    """A strided input keeps torch off oneDNN, which unlike torch's own kernels gives NaN for infinity."""
    torch = importlib.import_module("torch")
    return gelu(torch, torch.stack([x] * 2, -1)[..., 0], approximate)


def _gelu_reference(formula: Formula, *addends: Any, approximate: str = "none") -> Expected:
    dtype, (*addends_, _) = promote(*addends, 1.0)
    x = np.asarray(sum(widened(dtype, *addends_)))
    torchs = _own_gelu(sum(to_tensor(np.array(each, order="C")).to(formula.peer) for each in addends_), approximate)
    return near_torch(dtype, formula.of(GELU).wide(dtype, x, approximate=approximate), to_numpy(torchs), np.abs(x))


def _any_form(dice: Dice, sample: Sample, _: Any) -> Sample:
    return sample.but(**dice.maybe(approximate="tanh"))


def _tanh_beside_numpy(cases: Cases) -> Cases:
    def changed(setup: Setup) -> Iterable[Case]:
        for case in cases(setup):
            tanh = case._replace(title=f"{case.title}, tanh form", keywords={"approximate": "tanh"})
            yield case if setup.with_torch else tanh

    return changed


_GELU, _BIAS_GELU, _SILU_MUL = row_cases.Rows("gelu"), row_cases.Rows("bias_gelu", 1, 1), row_cases.Rows("silu_mul", 2)

GELU = Record(
    "gelu",
    torch=gelu,
    numpy=numpy_gelu,
    reference=_gelu_reference,
    sample=lambda new, shape: call(new(shape)),
    draw=usual(_any_form),
    works_by="element",
    flops=8,
    like="bias_gelu",
    derivatives=1,
    edge_cases=[shaped((5,), approximate="tanh")],
    cases={"rows": _tanh_beside_numpy(_GELU.forward()), "backward": _GELU.backward(3)},
    fuses=True,
)
BIAS_GELU = Record(
    "bias_gelu",
    torch=lambda torch, x, bias, approximate="none", out=None: gelu(torch, x + bias, approximate, out),
    numpy=lambda np, x, bias, approximate="none": numpy_gelu(np, x + bias, approximate),
    reference=_gelu_reference,
    sample=_with_a_row,
    draw=usual(_any_form),
    works_by="element",
    flops=9,
    derivatives=1,
    edge_cases=[*_BROADCASTS, shaped((2, 3), (3,), approximate="tanh")],
    mixes_types=True,
    saves=lambda x, bias: [bias],  # torch keeps their sum
    cases={"rows": _tanh_beside_numpy(_BIAS_GELU.forward(row_cases.wide(4097), (8, 4096)))},
    sampled=_BIAS_GELU.sampled,
    fuses=True,
)


def _silu_mul(torch: Any, gate: Any, up: Any, out: Any = None) -> Any:
    gate = gate if isinstance(gate, torch.Tensor) else torch.tensor(float(gate), dtype=torch.float64)
    return torch.mul(torch.nn.functional.silu(gate), up, out=out)


def _silu_mul_reference(formula: Formula, gate: Any, up: Any) -> Expected:
    dtype, operands = promote(gate, up)
    underflow = np.finfo(compute_type(dtype)).tiny / eps(dtype)  # of the sigmoid
    wide, product = formula.wide(dtype, *operands), np.multiply(*widened(dtype, *operands))
    return near_torch(dtype, wide, formula.torchs(dtype, *operands), np.abs(wide) + np.abs(product) * underflow)


SILU_MUL = Record(
    "silu_mul",
    torch=_silu_mul,
    numpy=lambda np, gate, up: gate / (1 + np.exp(-gate)) * up,
    reference=_silu_mul_reference,
    sample=_two,
    draw=usual(broadcasting),
    works_by="element",
    flops=5,
    like="bias_gelu",
    derivatives=1,
    edge_cases=_BROADCASTS,
    saves=lambda gate, up: [up],
    cases={"rows": _SILU_MUL.forward(), "backward": _SILU_MUL.backward(5)},
    sampled=_SILU_MUL.sampled,
    fuses=True,
)


def _gelu_mul(torch: Any, gate: Any, up: Any, approximate: str = "none", out: Any = None) -> Any:
    gate = gate if isinstance(gate, torch.Tensor) else torch.tensor(float(gate), dtype=torch.float64)
    return torch.mul(gelu(torch, gate, approximate), up, out=out)


def _gelu_mul_reference(formula: Formula, gate: Any, up: Any, approximate: str = "none") -> Expected:
    dtype, operands = promote(gate, up)
    wide, product = formula.wide(dtype, *operands, approximate=approximate), np.multiply(*widened(dtype, *operands))
    gate, up = (to_tensor(np.array(x, order="C")).to(formula.peer) for x in operands)
    return near_torch(dtype, wide, to_numpy(_own_gelu(gate, approximate) * up), np.abs(product))


_GELU_MUL = row_cases.Rows("gelu_mul", 2)

GELU_MUL = Record(
    "gelu_mul",
    torch=_gelu_mul,
    numpy=lambda np, gate, up, approximate="none": numpy_gelu(np, gate, approximate) * up,
    reference=_gelu_mul_reference,
    sample=_two,
    draw=usual(lambda dice, sample, shape: _any_form(dice, broadcasting(dice, sample, shape), shape)),
    works_by="element",
    flops=9,
    like="bias_gelu",
    derivatives=1,
    edge_cases=[*_BROADCASTS, shaped((2, 3), (3,), approximate="tanh")],
    saves=lambda gate, up: [up],
    cases={"rows": _tanh_beside_numpy(_GELU_MUL.forward()), "backward": _GELU_MUL.backward(5)},
    sampled=_GELU_MUL.sampled,
    fuses=True,
)


def _turned(module: Any, x: Any, interleaved: bool) -> Any:
    """Return each element's partner, negated for the first of a pair."""
    if interleaved:
        return module.stack((-x[..., 1::2], x[..., ::2]), -1).reshape(x.shape)
    half = x.shape[-1] // 2
    return module.concatenate((-x[..., half:], x[..., :half]), -1)


def _rotary(module: Any, x: Any, cos: Any, sin: Any, interleaved: bool = False, out: Any = None) -> Any:
    """It serves NumPy too."""
    if (rotated := cos.shape[-1]) == x.shape[-1]:
        return module.add(x * cos, _turned(module, x, interleaved) * sin, out=out)
    turned = _rotary(module, x[..., :rotated], cos, sin, interleaved)
    rest = module.broadcast_to(x[..., rotated:], (*turned.shape[:-1], x.shape[-1] - rotated))
    return module.concatenate((turned, rest), -1, out=out)


def _rotary_reference(formula: Formula, x: Any, cos: Any, sin: Any, interleaved: bool = False) -> Expected:
    dtype, operands = promote(x, cos, sin)
    x, cos, sin = widened(dtype, *operands)
    rotated = x[..., : cos.shape[-1]]
    terms = np.abs(rotated * cos) + np.abs(_turned(np, rotated, interleaved) * sin)
    terms = np.concatenate((terms, np.zeros((*terms.shape[:-1], x.shape[-1] - cos.shape[-1]))), -1)
    return within(dtype, formula.wide(dtype, *operands, interleaved=interleaved), eps(dtype) * terms)


def _rotary_sample(new: New, shape: tuple[int, ...], angles: int = 2) -> Sample:
    """The angles have so many of x's last axes."""
    shape = (*shape[:-1], *(size + size % 2 for size in shape[-1:]))
    return call(new(shape), new(shape[-angles:]), new(shape[-angles:]))


def _rotary_cases(setup: Setup) -> Iterable[Case]:
    full = [(8192, 40, 128), (1, 40, 128)] * (not setup.quick)
    dtype = "bfloat16" if setup.with_torch else "float32"
    for tokens, heads, dim in full if setup.with_torch else [(512, 16, 64)]:
        args = Random((tokens, heads, dim), dtype), *[Random((tokens, 1, dim), dtype)] * 2
        yield Case(f"rotary {dtype} {tokens}x{heads}x{dim}", "rotary", args, out=False)
    for tokens, heads, dim in full[:1] if setup.with_torch else ():
        for title, rotated, interleaved in ("half of each row", dim // 2, False), ("interleaved", dim, True):
            args = Random((tokens, heads, dim), dtype, swapped=(0, 1)), *[Random((tokens, rotated), dtype)] * 2
            title = f"rotary {dtype} {heads}x{tokens}x{dim} with the heads inside, {title}"
            yield Case(title, "rotary", args, out=False, keywords={"interleaved": interleaved})


ROTARY = Record(
    "rotary",
    torch=_rotary,
    numpy=_rotary,
    reference=_rotary_reference,
    sample=_rotary_sample,
    examples=[
        Example(
            "a quarter turn",
            lambda _: call(*np.array([[1, 2, 3, 4], [0, 1, 0, 1], [1, 0, 1, 0]], "float32")),
            gives=lambda *_: np.array([-3, 2, 1, 4], "float32"),
        ),
        Example(
            "a quarter turn of the first two neighbours",
            lambda _: call(
                np.arange(1, 6, dtype="float32"), *np.array([[0, 0, 1, 1], [1, 1, 0, 0]], "float32"), interleaved=True
            ),
            gives=lambda *_, **__: np.array([-2, 1, 3, 4, 5], "float32"),
        ),
        Example(
            "more angles than columns",
            lambda new: call(new((3, 4)), new((3, 6)), new((3, 6))),
            refused=Refusal(ValueError, ("(3, 4)", "(3, 6)", "no wider")),
        ),
        Example(
            "odd rows",
            lambda new: call(new((3, 3)), new((3, 3)), new((3, 3))),
            refused=Refusal(ValueError, ("(3, 3)", "even")),
        ),
        Example(
            "one angle a row",
            lambda new: call(new((3, 4)), new((3, 4)), new((3, 1))),
            refused=Refusal(ValueError, ("sin", "(3, 1)", "(3, 4)")),
        ),
        Example(
            "too few rows of angles",
            lambda new: call(new((3, 4)), new((2, 4)), new((3, 4))),
            refused=Refusal(ValueError, ("(3, 4)", "(2, 4)", "broadcast")),
        ),
        Example(
            "integer angles",
            lambda new: call(new((3, 4)), new((3, 4), dtype="int32"), new((3, 4))),
            refused=Refusal(TypeError, ("cos", "int32")),
        ),
    ],
    traced=functools.partial(_rotary_sample, angles=1),
    edge_cases=[shaped((2, 7), (4,), (3, 1, 4), interleaved=each) for each in (False, True)],
    cases={"rows": _rotary_cases},
    fuses=True,
)
