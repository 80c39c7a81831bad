"""Weights of 4 and 8 bits, and their product. `out`, `device` and `variant` are as for `add`."""

import operator
from typing import Any

import numpy as np

from ..._arrays._frameworks import describe
from ..._call._entry import caller
from ..._runtime import _devices, _dtypes, _events
from ..._runtime._dynamo import opaque
from ..._runtime._operand import CPU
from .format import quantized
from .parts import Reader, detached, placed
from .weight import QuantizedWeight

__all__ = ["QuantizedWeight", "dequantize", "quantize", "quantized_linear"]

_LISTS = list, tuple


def not_quantized(operation: str, name: str, value: Any) -> TypeError:
    return TypeError(f"{operation}: {name} is of type {type(value).__name__}, but must be a QuantizedWeight")


def quantize(
    weight: Any,
    *,
    bits: int | str = 4,
    group_size: int | None = 128,
    symmetric: bool = False,
    out: QuantizedWeight | None = None,
    device: Any = None,
    variant: str | None = None,
) -> QuantizedWeight:
    """Return a weight `(..., N, K)` rounded to the nearest of `2**bits` even steps, chosen for each group of a row.

    `group_size=None` is the whole row. The steps span the group and zero, with a zero point; `symmetric` ones have
    signed codes and none. `bits="fp8"` rounds to e4m3 instead, with a float32 scale. `out` is an earlier result of the
    same call. No gradient passes through.
    """
    weight = detached(Reader("quantize").floats("weight", weight) if isinstance(weight, (list, tuple)) else weight)
    if group_size is True:
        raise TypeError("quantize: group_size is True, but must be an integer or None")
    flag = int(symmetric) if isinstance(symmetric, (bool, np.bool_)) else symmetric
    fp8 = isinstance(bits, str) and Reader("quantize").bits_or_fp8(bits) == "fp8"
    if out is not None:
        _check_out(out, weight, bits, group_size, flag)
    settings = 8 if fp8 else bits, group_size, flag, int(fp8)
    packed = caller()("quantize", None if out is None else out._packed, device, variant, weight, *settings)
    if isinstance(packed, dict):  # the plan, for `explain`
        return packed  # type: ignore[return-value]
    if out is not None:
        return out
    shape, dtype = _shape_and_type(weight)
    n, k, size = operator.index(shape[-2]), operator.index(shape[-1]), group_size and operator.index(group_size)
    bits = bits if isinstance(bits, str) else operator.index(bits)
    return QuantizedWeight(_packed=packed, _format=quantized(n, k, dtype, bits, size, bool(flag)))


def _shape_and_type(array: Any, operation: str = "quantize", name: str = "weight") -> tuple[tuple[int, ...], str]:
    if hasattr(array, "is_cuda"):  # a tensor, which may have no memory to describe
        return tuple(array.shape), str(array.dtype).removeprefix("torch.")
    found = describe(array, operation, name)
    return found.shape, _dtypes.NAMES[found.dtype]


def _check_out(out: Any, weight: Any, bits: int | str, group_size: int | None, symmetric: int) -> None:
    if not isinstance(out, QuantizedWeight):
        raise not_quantized("quantize", "out", out)
    shape, dtype = _shape_and_type(weight)
    wanted = quantized(out._format.n, out._format.k, dtype, bits, group_size, symmetric == 1)
    if out.shape != shape or out._format != wanted or out._order is not None:
        raise ValueError(
            f"quantize: out is {out!r}, but must come from quantize, for a {dtype} weight of shape {shape} with "
            f"bits={bits!r}, group_size={group_size!r} and symmetric={symmetric == 1}"
        )


def dequantize(q: QuantizedWeight, *, out: Any = None, device: Any = None, variant: str | None = None) -> Any:
    """Return a quantised weight's values, in its type and as the kind of array that it came from."""
    if not isinstance(q, QuantizedWeight):
        raise not_quantized("dequantize", "q", q)
    return caller()("dequantize", out, device, variant, q._packed, q._order, q._text)


def quantized_linear(
    x: Any,
    q: QuantizedWeight,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    x_scales: Any = None,
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `activation(x @ dequantize(q).T + bias) + residual`, rounded once, with batches as in `matmul`.

    `x` is a float, whose type the weight and the result take, or int8. `x_scales` `(..., M or M/r, groups)` multiply
    groups of its rows and columns. With int8, the result has their type, or else the weight's. Under torch's autocast,
    a float `x`, the bias and the residual are cast as for `linear`, whose `activation` and `residual` these are.
    """
    if not isinstance(q, QuantizedWeight):
        raise not_quantized("quantized_linear", "q", q)
    if type(x) in _LISTS:
        x = _beside(q, "x", x, q._format.dtype)
    if type(bias) in _LISTS or type(x_scales) in _LISTS or type(residual) in _LISTS:
        bias, x_scales, residual = _in_the_results_type(x, q, bias, x_scales, residual)
    return caller()(
        "quantized_linear", out, device, variant, x, q._packed, q._order, q._text, bias, x_scales, activation, residual
    )


@opaque
def _in_the_results_type(x: Any, q: QuantizedWeight, bias: Any, x_scales: Any, residual: Any) -> tuple[Any, Any, Any]:
    """Give lists the type of the first float among x, x_scales, the bias, the residual and the weight."""
    given = {"x": x, "x_scales": x_scales, "bias": bias, "residual": residual}
    arrays = {name: value for name, value in given.items() if value is not None and type(value) not in _LISTS}
    types = [_shape_and_type(array, "quantized_linear", name)[1] for name, array in arrays.items()]
    dtype = next(found for found in (*types, q._format.dtype) if found in _dtypes.FLOATS)
    typed = {name: _beside(q, name, value, dtype) if type(value) in _LISTS else value for name, value in given.items()}
    return typed["bias"], typed["x_scales"], typed["residual"]


@opaque
def _beside(q: QuantizedWeight, name: str, items: Any, dtype: str) -> Any:
    """Return a list as an array of the weight's kind, on its device."""
    like = describe(q._packed, "quantized_linear", "q")
    if like.device != CPU:
        _devices.open_gpu(like.device)
        if _events.capturing(like.device, like.stream):
            raise ValueError(f"quantized_linear: {name} is a list, which a graph cannot capture; pass a GPU array")
    return placed(caller()("astype", None, "cpu", None, Reader("quantized_linear").floats(name, items), dtype), like)
