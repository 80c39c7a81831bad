"""Computes a single layer's formula with gokern's operations, in the calls that suit them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._arrays._frameworks import autocast
from ..._arrays._frameworks.torch import sharded_types
from ..._ops.conv import conv1d, conv2d
from ..._ops.elementwise import gelu, rotary
from ..._ops.matmul import linear
from ..._ops.rows import layer_norm, rms_norm
from . import training
from .formulas import Activation, Convolution, Layer, Norm, Product, Rotary
from .recomputing import remember
from .records import PLAIN, Record, attribute, has_tensor_cores, is_unobserved, suits

APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def product_operands(module: Any, record: Any, x: Any, kinds: Any = PLAIN) -> tuple[Tensor, Tensor | None] | None:
    """Return a product's weight and bias, if the call suits gokern."""
    formula, force = record.formula, record.force
    weight = attribute(module, formula.weight)
    if not (suits(x, force, kinds) and type(weight) in kinds and (weight.dtype == x.dtype or autocast.may_be_on())):
        return None
    if not (force or has_tensor_cores(weight)):
        return None
    return weight.t() if type(formula) is Product and formula.transposed else weight, attribute(module, formula.bias)


def norm_operands(module: Any, record: Any, x: Any, kinds: Any = PLAIN) -> tuple[Tensor | None, Tensor | None] | None:
    """Return a norm's weight and bias, if the call suits gokern. Among mixed types, each norm has its own result."""
    formula = record.formula
    if not suits(x, record.force, kinds):
        return None
    types = x.dtype, x.dtype
    if x.dtype.itemsize == 2 and autocast.may_be_on():
        if _type_under_autocast(module, record, x) != x.dtype:
            return None
        types = x.dtype, torch.float32
    weight, bias, shape = attribute(module, formula.weight), attribute(module, formula.bias), formula.shape
    for parameter in weight, bias:
        if parameter is not None and (type(parameter) not in kinds or parameter.dtype not in types):
            return None
    return (weight, bias) if shape is None or x.shape[-len(shape) :] == shape else None


def _type_under_autocast(module: Any, record: Any, x: Tensor) -> torch.dtype | None:
    """Return the type of a norm's own result, found once from one row. A compiler fuses that norm itself."""
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.compiler.is_compiling():
        return None
    parameters = [attribute(module, name) for name in (record.formula.weight, record.formula.bias)]
    key = kind, torch.is_autocast_enabled(kind), *[None if each is None else each.dtype for each in (x, *parameters)]
    if key not in record.under_autocast:
        with torch.no_grad():
            row = x[(slice(1),) * (x.dim() - len(record.formula.shape or (0,)))]
            record.under_autocast[key] = record.forward.__wrapped__(module, row).dtype
    return record.under_autocast[key]  # type: ignore[no-any-return]


def recomputable(result: Tensor, module: Any, formula: Norm, x: Tensor, operands: Any) -> None:
    """Let the products that take a norm's result compute it again. A hook could change it unseen."""
    if result.requires_grad and training.is_eager() and is_unobserved(module):
        remember(result, functools.partial(normalise, formula), x, *operands)


def epsilon(formula: Norm, x: Tensor) -> float:
    if formula.eps is None:
        return torch.finfo(torch.float64 if x.dtype == torch.float64 else torch.float32).eps
    return formula.eps


def normalise(formula: Norm, x: Tensor, weight: Any, bias: Any) -> Any:
    if formula.shape is not None and len(formula.shape) > 1:
        flat = [None if parameter is None else parameter.flatten() for parameter in (weight, bias)]
        return _normalise_rows(formula, x.flatten(-len(formula.shape)), *flat).view(x.shape)
    return _normalise_rows(formula, x, weight, bias)


def _normalise_rows(formula: Norm, x: Tensor, weight: Any, bias: Any) -> Any:
    if formula.kind == "rms_norm":
        return rms_norm(x, weight, epsilon(formula, x), offset=formula.offset)
    return layer_norm(x, weight + formula.offset if formula.offset else weight, bias, epsilon(formula, x))


def rotate(formula: Rotary, tensors: Any, cos: Tensor, sin: Tensor) -> Any:
    cos, sin = _spread(formula, cos), _spread(formula, sin)
    results = []
    for x in tensors:
        result = rotary(x, cos, sin, interleaved=formula.interleaved)
        results.append(result.to(x.dtype) if formula.keeps_type and result.dtype != x.dtype else result)
    return results[0] if formula.tensors == 1 else tuple(results)


def _spread(formula: Rotary, angles: Tensor) -> Tensor:
    """Return an angle for each element that is rotated."""
    if formula.angles == "first half":
        angles = angles[..., : angles.size(-1) // 2]
    if formula.angles != "element":
        angles = angles.repeat_interleave(2, -1) if formula.interleaved else torch.cat((angles, angles), -1)
    return angles if formula.axis is None else angles.unsqueeze(formula.axis)


def is_depthwise(formula: Convolution, weight: Tensor) -> bool:
    """Return whether a convolution is of the one kind at which gokern is faster than cuDNN."""
    return formula.groups == weight.size(0) > 1 and weight.size(1) == 1 and max(formula.dilation) == 1


def multiply(x: Tensor, weight: Tensor, bias: Any, residual: Any = None) -> Any:
    if torch.is_grad_enabled() and training.needs_gradient(weight) and training.is_eager():
        return training.products(x, [weight], [bias], residual)[0]
    return linear(x, weight, bias, residual=residual)


def _sharded() -> frozenset[type]:
    """Return the types of tensor parallelism's operands. In a compiled graph they stay with torch."""
    return frozenset() if torch.compiler.is_compiling() else sharded_types()


def _product(module: Any, record: Any, x: Any) -> Any:
    if type(x) is training.Gated:
        return x.product()
    if type(x) not in PLAIN:  # a product of DTensors gains nothing, and costs more on the host
        operands = product_operands(module, record, x, _sharded()) if record.force else None
        return None if operands is None else linear(x, *operands)
    operands = product_operands(module, record, x)
    return None if operands is None else multiply(x, *operands)


def _norm(module: Any, record: Any, x: Any) -> Any:
    if type(x) not in PLAIN:
        operands = norm_operands(module, record, x, _sharded())
        return None if operands is None else normalise(record.formula, x, *operands)
    operands = norm_operands(module, record, x)
    if operands is None:
        narrow = suits(x, record.force) and x.dtype.itemsize == 2 and autocast.may_be_on()
        widens = narrow and _type_under_autocast(module, record, x) == torch.float32
        return _norm(module, record, x.float()) if widens else None
    result = normalise(record.formula, x, *operands)
    recomputable(result, module, record.formula, x, operands)
    return result


def _activation(module: Any, record: Any, x: Any) -> Any:
    kind = record.formula.kind
    if kind not in APPROXIMATIONS or not suits(x, record.force):
        return None
    result = gelu(x, approximate=APPROXIMATIONS[kind])
    if result.requires_grad and training.is_eager() and is_unobserved(module):
        remember(result, functools.partial(gelu, approximate=APPROXIMATIONS[kind]), x)
    return result


def _convolution(module: Any, record: Any, x: Any) -> Any:
    formula, operands = record.formula, product_operands(module, record, x)
    if operands is None or not (record.force or is_depthwise(formula, operands[0])):
        return None
    convolve = conv1d if len(formula.stride) == 1 else conv2d
    return convolve(x, *operands, formula.stride, formula.padding, formula.dilation, formula.groups)


def runner(formula: Layer) -> Callable[[Any, Record, Any], Any]:
    """Return the function that gives a layer's result, or None where its own `forward` must."""
    return {Product: _product, Norm: _norm, Activation: _activation, Convolution: _convolution}[type(formula)]
