"""The table of operations: how to make each one's arguments, and what it must return.

The references use NumPy for values and torch for types, and share nothing with the library.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

from layouts import DTYPES, FLOATS, GUARD, INTEGERS, holding, random

HALVES = ("float16", "bfloat16")


class Expected(NamedTuple):
    """A result. Its bits are required, unless there is a `bound` on the distance from `wide`."""

    values: np.ndarray
    wide: Any = None
    bound: Any = None


def convert(x, dtype):
    """Round once to nearest even; saturate floats to integers, and wrap between integers."""
    x = np.asarray(x)
    if dtype in INTEGERS and x.dtype.name not in INTEGERS:
        wide, limits = x.astype(np.longdouble if dtype == "int64" else np.float64), np.iinfo(dtype)
        x = np.clip(np.rint(np.nan_to_num(wide)), wide.dtype.type(limits.min), wide.dtype.type(limits.max))
    elif dtype in HALVES and x.dtype.name not in ("uint8", "float32", *HALVES):
        # A plain cast may go through float32, and so round twice.
        wide = x.astype(np.longdouble if x.dtype.name == "int64" else np.promote_types(x.dtype, np.float64))
        step = _ulp(wide, dtype)
        x = (np.rint(wide / step) * step).astype(np.float32)
    elif x.dtype.name in HALVES:
        x = x.astype(np.float32)
    return np.asarray(x).astype(dtype)


def _ulp(wide, dtype):
    info = ml_dtypes.finfo(dtype)
    exponent = np.frexp(np.maximum(np.abs(np.nan_to_num(wide)), float(info.tiny)))[1]
    return np.ldexp(wide.dtype.type(1), exponent - 1 - info.nmant)


def _compute_type(dtype):
    return "float32" if dtype in HALVES else dtype


def _wide_type(dtype):
    return np.longdouble if dtype == "float64" else np.float64


def _sum_of(terms, dtype, eps):
    """Allow one unit in the last place, plus eps times the sum of the terms' sizes."""
    wide = np.asarray(sum(terms))
    return Expected(convert(wide, dtype), wide, _ulp(wide, dtype) + float(eps) * sum(np.abs(term) for term in terms))


def _promote(*operands):
    """Return torch's result type, and the operands as the arithmetic sees them."""

    def stand_in(x):
        is_array = isinstance(x, np.ndarray)
        return torch.ones((1,) * min(x.ndim, 1), dtype=getattr(torch, x.dtype.name)) if is_array else x

    *first, last = map(stand_in, operands)
    dtype = str(torch.result_type(functools.reduce(torch.mul, first), last)).removeprefix("torch.")
    return dtype, [convert(convert(x, dtype) if np.ndim(x) else x, _compute_type(dtype)) for x in operands]


def _binary(ufunc, a, b):
    dtype, operands = _promote(a, b)
    return Expected(convert(ufunc(*operands), dtype))


def _saxpy(alpha, x, y):
    dtype, operands = _promote(alpha, x, y)
    alpha, x, y = (operand.astype(_wide_type(dtype)) for operand in operands)
    return _sum_of([alpha * x, y], dtype, np.finfo(x.dtype).eps)  # fused, so only the reference adds error


def _blur1d(x, dim=-1):
    dtype = "int32" if x.dtype.name == "uint8" else x.dtype.name
    rows = np.moveaxis(np.atleast_1d(convert(x, _compute_type(dtype))), dim, 0)
    zeros = np.zeros((1, *rows.shape[1:]), rows.dtype)
    padded = np.concatenate([zeros, rows, zeros])
    sums = (padded[:-2] + padded[1:-1]) + padded[2:]
    return Expected(convert(np.moveaxis(sums, 0, dim).reshape(x.shape), dtype))


def _rgb_to_gray(image, weights=None):
    dtype = image.dtype.name
    r, g, b = (image[..., channel].astype(_wide_type(dtype)) for channel in range(3))
    if dtype == "uint8" and weights is None:
        return Expected(convert((21 * r + 72 * g + 7 * b) // 100, dtype))
    if dtype == "uint8" and weights == "bt601":
        return Expected(convert((19595 * r + 38470 * g + 7471 * b + 32768) // 65536, dtype))
    wr, wg, wb = {None: (0.21, 0.72, 0.07), "bt601": (0.299, 0.587, 0.114)}.get(weights, weights)
    terms = [wr * r, wg * g, wb * b]
    if dtype == "uint8":
        return Expected(convert(sum(terms), dtype))
    return _sum_of(terms, dtype, 2 * np.finfo(_compute_type(dtype)).eps)


@dataclasses.dataclass(frozen=True)
class Operation:
    """One row of the table."""

    name: str
    arrays: tuple[str, ...]  # the names of its array parameters
    dtypes: tuple[str, ...]
    make: Callable  # (new, shape, dtype) to the arguments for a result of that shape; new(shape) gives an array
    reference: Callable
    flops: int  # for each element of the result
    ladder: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)  # the types that each serves

    def __str__(self):
        return self.name

    def arguments(self, shape, dtype="float32", layout="dense", *, only=None, values=random, guard=GUARD):
        """Return a call's arguments, with every array in the layout, or `only` the one of that number."""
        numbers = itertools.count()

        def new(shape):
            number = next(numbers)
            return holding(values(shape, dtype, number), layout if only in (None, number) else "dense", guard=guard)

        return self.make(new, tuple(shape), dtype)

    def expected(self, *args, **kwargs):
        with np.errstate(all="ignore"):
            return self.reference(*args, **kwargs)


ADD = Operation(
    "add",
    ("a", "b"),
    DTYPES,
    lambda new, shape, dtype: (new(shape), new(shape)),
    functools.partial(_binary, np.add),
    1,
    {"f32": ("float32",), "f32x4": ("float32",), "f16x2": ("float16",), "f16x8": ("float16",)},
)
MUL = Operation("mul", ("a", "b"), DTYPES, ADD.make, functools.partial(_binary, np.multiply), 1)
SAXPY = Operation(
    "saxpy",
    ("x", "y"),
    FLOATS,
    lambda new, shape, dtype: (1.7, new(shape), new(shape)),
    _saxpy,
    2,
    {"naive": FLOATS, "grid_stride": FLOATS},
)
ASTYPE = Operation(
    "astype",
    ("x",),
    DTYPES,
    lambda new, shape, dtype: (new(shape), "float32" if dtype == "float16" else "float16"),
    lambda x, dtype: Expected(convert(x, dtype)),
    0,
)
BLUR1D = Operation(
    "blur1d", ("x",), DTYPES, lambda new, shape, dtype: (new(shape),), _blur1d, 2, {"naive": DTYPES, "shared": DTYPES}
)
RGB_TO_GRAY = Operation(
    "rgb_to_gray",
    ("image",),
    ("uint8", *FLOATS),
    lambda new, shape, dtype: (new((*shape, 3)),),
    _rgb_to_gray,
    5,
    {"naive": ("uint8", *FLOATS)},
)

OPERATIONS = (ADD, MUL, SAXPY, ASTYPE, BLUR1D, RGB_TO_GRAY)
