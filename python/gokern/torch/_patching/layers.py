"""Computes a single layer's formula with gokern's operations, in the calls that suit them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._arrays._frameworks import autocast
from ..._ops.conv import conv1d, conv2d
from ..._ops.elementwise import gelu, rotary
from ..._ops.matmul import linear
from ..._ops.rows import layer_norm, rms_norm
from .formulas import Activation, Convolution, Layer, Norm, Product, Rotary
from .records import PLAIN, Record, attribute, has_tensor_cores, suits

APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def product_operands(module: Any, record: Any, x: Any) -> tuple[Tensor, Tensor | None] | None:
    """Return a product's weight and bias, if the call suits gokern. With a gradient, torch's calls cost less."""
    formula, force = record.formula, record.force
    weight = attribute(module, formula.weight)
    if not (suits(x, force) and type(weight) in PLAIN and (weight.dtype == x.dtype or autocast.may_be_on())):
        return None
    if not force and (
        not has_tensor_cores(weight) or (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
    ):
        return None
    return weight.t() if type(formula) is Product and formula.transposed else weight, attribute(module, formula.bias)


def norm_operands(module: Any, record: Any, x: Any) -> tuple[Tensor | None, Tensor | None] | None:
    """Return a norm's weight and bias, if the call suits gokern. Among mixed types, each norm has its own result."""
    formula = record.formula
    if not suits(x, record.force) or (x.dtype.itemsize == 2 and autocast.may_be_on()):
        return None
    weight, bias, shape = attribute(module, formula.weight), attribute(module, formula.bias), formula.shape
    for parameter in weight, bias:
        if parameter is not None and (type(parameter) not in PLAIN or parameter.dtype != x.dtype):
            return None
    return (weight, bias) if shape is None or x.shape[-len(shape) :] == shape else None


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


def _product(module: Any, record: Any, x: Any) -> Any:
    operands = product_operands(module, record, x)
    return None if operands is None else linear(x, *operands)


def _norm(module: Any, record: Any, x: Any) -> Any:
    operands = norm_operands(module, record, x)
    return None if operands is None else normalise(record.formula, x, *operands)


def _activation(module: Any, record: Any, x: Any) -> Any:
    kind = record.formula.kind
    return gelu(x, approximate=APPROXIMATIONS[kind]) if kind in APPROXIMATIONS and suits(x, record.force) else None


def _convolution(module: Any, record: Any, x: Any) -> Any:
    formula, operands = record.formula, product_operands(module, record, x)
    if operands is None or not (record.force or is_depthwise(formula, operands[0])):
        return None
    convolve = conv1d if len(formula.stride) == 1 else conv2d
    return convolve(x, *operands, formula.stride, formula.padding, formula.dilation, formula.groups)


def runner(formula: Layer) -> Callable[[Any, Record, Any], Any]:
    """Return the function that gives a layer's result, or None where its own `forward` must."""
    return {Product: _product, Norm: _norm, Activation: _activation, Convolution: _convolution}[type(formula)]
