"""`matmul` and `linear`, and the bound that all products share.

An element may be off by one unit in the last place, plus (8 + √k / 2) · eps · Σ|terms|. The terms are the k products,
the bias and the residual, and eps is that of the type summed in. The √k is for tensor cores, which truncate each
partial sum; the bound is for terms of mixed signs, and is below the size of an average term while k < 60,000.
TF32 adds 2⁻⁹ · Σ|products|, for truncating both operands. GELU and SiLU multiply the bound by 1.2, which is above
their largest derivative, and add one unit in the last place of their own value. NaN and infinity must be in place.

A 16-bit unit can hide a missing term, so an exact sample has small integers, for which no error at all is allowed.

A case's title gives rows x outputs x inputs, and every contender allocates its result.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._arrays import arrays_in, type_of
from .._contender import Arguments, Contender
from .._differences import Tolerance
from .._optional import if_it_runs
from .._record.cases import Case, Random, Setup, any_size, any_width
from .._record.dice import Dice, exact
from .._record.formula import Formula, widened
from .._record.record import Record
from .._record.rounding import Expected, compute_type, convert, eps, ulp, within
from .._record.samples import Sample, call, floats, shaped
from .._record.values import HALVES, whole
from .elementwise import numpy_gelu

INNER = 24  # the length of a sample's sums

#: `rtol` and `atol` for results with a variance of one. For 16 bits it is two units in the last place: torch rounds
#: before an activation, and may round the parts of a split-K sum. TF32's operands may be rounded or cut short.
TOLERANCES = {"bfloat16": 1.6e-2, "float16": 2e-3, "float32": 5e-5, "float64": 1e-12, "tf32x3": 5e-5, "tf32": 5e-3}

ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "relu": lambda functional, x: functional.relu(x, inplace=True),
    "gelu": lambda functional, x: functional.gelu(x),
    "gelu_tanh": lambda functional, x: functional.gelu(x, approximate="tanh"),
    "silu": lambda functional, x: functional.silu(x, inplace=True),
}
NUMPY_ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "relu": lambda np, x: np.maximum(x, 0),
    "gelu": numpy_gelu,
    "gelu_tanh": lambda np, x: numpy_gelu(np, x, "tanh"),
    "silu": lambda np, x: x / (1 + np.exp(-x)),
}


def _at_precision(torch: Any, precision: str, multiply: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Call with TF32 allowed exactly if it is for gokern, and leave torch's setting as it was."""
    if args[0].dtype != torch.float32:
        return multiply(*args, **keywords)
    backend, wanted = ("cuda", "tf32" if precision == "tf32" else "ieee") if args[0].is_cuda else ("mkldnn", "ieee")
    # Switching takes microseconds, which would count against torch.
    read = getattr(torch._C, "_get_fp32_precision_getter", None)
    if read and read(backend, "matmul").replace("none", "ieee") == wanted:
        return multiply(*args, **keywords)
    from ...torch._precision import fp32_precision

    with fp32_precision(backend, "matmul", wanted):
        return multiply(*args, **keywords)


def _matmul(torch: Any, a: Any, b: Any, precision: str = "exact", out: Any = None) -> Any:
    return _at_precision(torch, precision, torch.matmul, a, b, out=out)


def _linear(
    torch: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    precision: str = "exact",
    out: Any = None,
) -> Any:
    functional = torch.nn.functional
    if bias is not None and (bias.ndim, weight.ndim) != (1, 2):  # torch's own broadcasts only some
        y = _matmul(torch, x, weight.t(), precision) + bias
    elif activation is None and residual is None:
        return _at_precision(torch, precision, functional.linear, x, weight, bias, out=out)
    else:
        y = _at_precision(torch, precision, functional.linear, x, weight, bias)
    y = y if activation is None else ACTIVATIONS[activation](functional, y)
    return y if residual is None else torch.add(y, residual, out=out)


def numpy_linear(np: Any, x: Any, weight: Any, bias: Any = None, activation: str | None = None) -> Any:
    """It serves CuPy too."""
    y = np.matmul(x, weight.T)
    if bias is not None:
        y += bias
    return y if activation is None else NUMPY_ACTIVATIONS[activation](np, y)


def exactly(values: Any, dtype: str) -> Expected:
    """Return the one right result where float32 holds every partial sum. Only the sign of a zero is free."""
    values = convert(values, dtype)
    return Expected(values, values.astype(np.float64), 0)


def bounded(
    dtype: str,
    wide: Any,
    products: Any,
    k: int,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    precision: str = "exact",
) -> Expected:
    """Return the bound, given the result before its residual and the sums of the k products' sizes."""
    bias, residual = widened(dtype, *(0 if x is None else x for x in (bias, residual)))
    share = (8 + k**0.5 / 2) * eps(dtype)
    bound = share * (products + np.abs(bias)) + (2**-9 * products if (precision, dtype) == ("tf32", "float32") else 0)
    if activation not in (None, "relu"):
        bound = 1.2 * bound + ulp(np.asarray(wide), dtype)
    return within(dtype, wide + residual, np.nan_to_num(bound + share * np.abs(residual), nan=0, posinf=0))


def _reference(
    formula: Formula, a: Any, b: Any, *bias: Any, residual: Any = None, precision: str = "exact", **activation: Any
) -> Expected:
    dtype = a.dtype.name
    if formula.exact:
        assert activation.get("activation") in (None, "relu")
        epilogue = activation | ({} if residual is None else {"residual": residual})
        return exactly(formula.in_torch(compute_type(dtype), "cpu", a, b, *bias, **epilogue), dtype)
    wide, products = formula.wide(dtype, a, b, *bias, **activation), formula.wide(dtype, np.abs(a), np.abs(b))
    return bounded(dtype, wide, products, a.shape[-1], *bias, residual=residual, precision=precision, **activation)


def _draw_a(dice: Dice) -> tuple[Any, tuple[int, ...], int]:
    """Return the first operand, its batch, and a number of outputs."""
    m, n, k = (dice.size(400) for _ in "mnk")
    batches: list[tuple[int, ...]] = [(), (), (dice.size(4),)]
    batch = dice.choice(batches)
    return dice.spoiled(dice.array((*batch, m, k), whole)), batch, n


def _draw_matmul(dice: Dice) -> Sample:
    a, batch, n = _draw_a(dice)
    return exact(call(a, dice.array((*dice.choice(((), batch)), a.shape[-1], n), whole)))


def _draw_linear(dice: Dice) -> Sample:
    x, _, n = _draw_a(dice)
    args = x, dice.array((n, x.shape[-1]), whole), dice.choice((None, dice.array((n,), whole)))
    return exact(call(*args, **dice.maybe(activation="relu", residual=dice.array((*x.shape[:-1], n), whole))))


def allows_tf32(shared: Arguments) -> bool:
    return shared.keywords.get("precision") == "tf32" and type_of(arrays_in(shared.args)[0]) == "float32"


def tolerance(_: Contender, shared: Arguments) -> Tolerance:
    """Allow for long float32 sums, whose results an activation may have left smaller than their terms."""
    if type_of(arrays_in(shared.args)[0]) != "float32":
        return Tolerance()
    return Tolerance(noise=2 * TOLERANCES["tf32" if allows_tf32(shared) else "float32"])


def _fused_name(
    x: Any, weight: Any, bias: Any = None, activation: str | None = None, residual: Any = None, **_: Any
) -> str | None:
    """Return the name of `_fused_linear` as a peer for `linear` of these tensors, if it is one."""
    if not x.is_cuda or bias is None or residual is not None or weight.ndim != 2 or bias.shape != weight.shape[:1]:
        return None
    if activation == "gelu":  # cuBLASLt has only the tanh form, which 16 bits can hardly tell from the exact one
        return "cuBLASLt tanh" if x.element_size() == 2 else None
    return "cuBLASLt" if activation in ("relu", "gelu_tanh") else None


def _fused_linear(
    torch: Any, x: Any, weight: Any, bias: Any, activation: str, precision: str = "exact", **_: Any
) -> Any:
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    y = _at_precision(torch, precision, torch._addmm_activation, bias, rows, weight.T, use_gelu=activation != "relu")
    return y if x.ndim == 2 else y.view(*x.shape[:-1], -1)


def _with_cublaslt(eager: Contender, shared: Arguments) -> list[Contender]:
    args, keywords = eager.bind(shared)
    if (name := _fused_name(*args, **keywords)) is None:
        return [eager]
    fn = functools.partial(_fused_linear, importlib.import_module("torch"))
    return [eager, *if_it_runs(lambda: dataclasses.replace(eager, name=name, fn=fn, takes_out=False), name, shared)]


def _case(title: str, operation: str, args: tuple[Random, ...], **keywords: Any) -> Case:
    """The second operand is scaled so that results have a variance of one."""
    allowed = TOLERANCES[keywords.get("precision", args[0].dtype)]
    return Case(title, operation, args, out=False, keywords=keywords, rtol=allowed, atol=allowed)


def _linear_case(dtype: str, m: int, n: int, k: int, activation: str | None = None) -> Case:
    title, args = f"linear {dtype} {m}x{n}x{k}", (Random((m, k), dtype), Random((n, k), dtype, scale=k**-0.5))
    if activation is None:
        return _case(title, "linear", args)
    return _case(f"{title} with bias and {activation}", "linear", (*args, Random((n,), dtype)), activation=activation)


def _matmul_case(dtype: str, *shape: int, precision: str | None = None, ladder: bool = False) -> Case:
    *batch, m, n, k = shape
    title = f"matmul {precision or dtype} {m}x{n}x{k}" + "".join(f" in a batch of {size}" for size in batch)
    args = (Random((*batch, m, k), dtype), Random((*batch, k, n), dtype, scale=k**-0.5))
    case = _case(title + ", the ladder" * ladder, "matmul", args, **{"precision": precision} if precision else {})
    return case._replace(ladder=ladder)


#: Long sums with a small result, batches of tiny products, and an outer product.
_UNCOMMON = [
    *[(3, 3, 4_000_000), (64, 64, 2**20), (256, 256, 65536)],
    *[(100_000, 16, 16, 16), (100_000, 3, 3, 3), (100_000, 4, 4, 64), (4096, 4096, 1)],
]


def _matmul_cases(setup: Setup) -> Iterable[Case]:
    usual = setup.usual_type
    if not setup.full_size:
        yield from (_matmul_case(usual, 512, 512, 512, ladder=setup.on_gpu), _matmul_case(usual, 8, 128, 128, 64))
        yield _matmul_case("float32", 2000, 4, 4, 4)
        return
    yield from (_matmul_case(dtype, 4096, 4096, 4096) for dtype in dict.fromkeys((usual, "float16", "float32")))
    yield from (_matmul_case(usual, 32, 1024, 1024, 512), _matmul_case(usual, 2048, 2048, 2048, ladder=True))
    yield from (_matmul_case("float64", size, size, size) for size in (4096, 1024))
    yield from (_matmul_case("float32", size, size, size, precision="tf32x3") for size in (4096, 1024))
    for dtype in dict.fromkeys((usual, "float32")):
        yield from (_matmul_case(dtype, *shape) for shape in _UNCOMMON)
    if setup.with_torch:
        yield (tf32 := _matmul_case("float32", 4096, 4096, 4096, precision="tf32"))
        transposed = Random((4096, 4096), "float32", swapped=(0, 1))
        yield tf32._replace(title=f"{tf32.title}, the first operand transposed", args=(transposed, *tf32.args[1:]))


def _linear_cases(setup: Setup) -> Iterable[Case]:
    case = functools.partial(_linear_case, setup.usual_type)
    if not setup.full_size:
        return [case(1, 2048, 1024), case(200, 700, 300, "gelu_tanh")]
    return [
        *(case(size, size, size) for size in (8192, 4096, 2048, 1024)),
        case(2048, 14336, 4096),
        case(3000, 5000, 2600),
        case(3608, 2816, 2840),
        case(777, 3000, 1500),
        case(512, 1024, 8192),
        case(4096, 50257, 768),
        *(case(rows, 14336, 4096) for rows in (1, 16, 64)),
        *(case(128, size, size) for size in (4096, 5120)),
        *(_linear_case("float32", rows, 4096, 4096) for rows in (16, 48, 128)),
        _linear_case("float64", 32, 4096, 4096),
        *(case(8192, 4096, 1024, activation) for activation in ("gelu_tanh", "gelu") if setup.with_torch),
    ]


_SHAPES: list[Any] = [
    *[((4,), (4,)), ((4,), (4, 3)), ((3, 4), (4,)), ((3, 4), (4, 2)), ((1, 4), (4, 1)), ((4,), (2, 4, 3))],
    *[((2, 3, 4), (4,)), ((3, 4), (2, 4, 3)), ((2, 3, 4), (2, 4, 2)), ((2, 1, 3, 4), (3, 4, 2))],
    *[((2, 3, 2, 4), (2, 1, 4, 3)), ((1, 3, 4), (1, 1, 4, 2))],
    *[((2, 0), (0, 3)), ((0, 4), (4, 3)), ((0, 3, 4), (4, 2)), ((3, 4), (0, 4, 2)), ((2, 4), (4, 0))],
]

MATMUL = Record(
    "matmul",
    torch=_matmul,
    numpy="matmul",
    cupy="matmul",
    reference=_reference,
    sample=lambda new, shape: call(new((*shape[:-1], INNER)), new((INNER, *shape[-1:]))),
    draw=_draw_matmul,
    serves={"mma": (*HALVES, "float64"), "wgmma": HALVES},
    traced=lambda new, shape: call(new(shape), new(shape[-1:] * 2)),
    edge_cases=[shaped(*shapes) for shapes in _SHAPES],
    cases={"matmul": _matmul_cases},
    blas=True,
    tolerance=tolerance,
)
LINEAR = Record(
    "linear",
    torch=_linear,
    numpy=numpy_linear,
    cupy=numpy_linear,
    reference=_reference,
    sample=lambda new, shape: call(new((*shape[:-1], INNER)), new((*shape[-1:], INNER)), new(shape[-1:])),
    draw=_draw_linear,
    serves={"mma": (*HALVES, "float64"), "wgmma": HALVES},
    derivatives=lambda sample: 1 if sample.keywords.get("activation") else 2,
    traced=lambda new, shape: call(
        new(shape), new(shape[-1:] * 2), new(shape[-1:]), activation="gelu", residual=new(shape)
    ),
    edge_cases=[
        *(shaped(x, weight) for x in ((4,), (3, 4), (2, 0, 4)) for weight in ((4,), (2, 4))),
        *(
            shaped((3, 4), (2, 4), (2,), activation=name, residual=floats(3, 1))
            for name in (None, "relu", "gelu_tanh", "silu")
        ),
        shaped((4,), (4,), (), activation="silu", residual=floats()),
    ],
    saves=lambda x, *others: others,  # where torch keeps the product, to differentiate the activation
    cases={"matmul": _linear_cases},
    sampled=lambda rng: _linear_case("bfloat16", any_size(rng, 1, 8192), any_width(rng), any_width(rng)),
    blas=True,
    torch_peers=_with_cublaslt,
    tolerance=tolerance,
)
