"""What a rewritten `forward` calls. Each function does several parts' work at once, or calls them as the original did.

It calls them if skipping one would show, as with a hook or an adapter, or if the call does not suit gokern.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..._arrays._frameworks import autocast
from ..._arrays._frameworks.torch import is_traced
from ..._ops.elementwise import gelu_mul, silu_mul
from ..._ops.fp8 import scaled_gated_linear, scaled_linear, scaled_multi_linear
from ..._ops.matmul import linear
from ..._ops.projections import gated_linear, multi_linear
from ..._ops.quantized import quantized_linear
from ..._ops.rows import add_layer_norm, add_rms_norm
from .. import _fp8_inputs
from .._quantized_linear import QuantizedLinear
from .._tensors import is_exporting
from . import attention, interface, layers, logits, loss, training
from .formulas import Activation, Norm, Product, Rotary
from .records import PLAIN, Premises, attribute, bypassable, hold, is_unobserved, suits
from .training import Gated, needs_gradient

RESIDUAL = "_gokern_residual"  # the keyword by which `Record.adding` takes it

_FUNCTIONS = (nn.functional.silu, "silu"), (nn.functional.gelu, "gelu"), (nn.functional.relu, "relu")
_DROPOUT, _DROP, _KEEP = nn.functional.dropout, nn.Dropout.forward, nn.Identity.forward
_QUANTIZED = QuantizedLinear.forward


def activation_of_function(function: Any) -> str | None:
    for known, kind in _FUNCTIONS:
        if function is known:
            return kind
    return None


def _activation(part: Any) -> str | None:
    if not isinstance(part, nn.Module):
        return activation_of_function(part)
    record = bypassable(part)
    return record.formula.kind if record is not None and type(record.formula) is Activation else None


def _operands(part: Any, x: Any) -> Any:
    """Return the weight and bias of a linear layer that need not be called, and otherwise None."""
    if type(part) is QuantizedLinear:
        fits = QuantizedLinear.forward is _QUANTIZED and is_unobserved(part) and suits(x, True)
        trains = fits and x.requires_grad and torch.is_grad_enabled()  # a fused backward pass multiplies again
        return (part.weight, attribute(part, "bias")) if fits and not trains else None
    record = bypassable(part)
    return layers.product_operands(part, record, x) if record is not None and type(record.formula) is Product else None


def _weights(parts: Any, x: Any) -> Any:
    """Return the weights and the biases of linear layers, if none need be called."""
    weights, biases = [], []
    for part in parts:
        operands = _operands(part, x)
        if operands is None or (operands[1] is not None and operands[1].dtype != x.dtype and not autocast.may_be_on()):
            return None
        weights.append(operands[0])
        biases.append(operands[1])
    return weights, biases


def _in_fp8(parts: Any, x: Any) -> list[Any]:
    """Return how each of some linear layers would quantise an input, or None for one that would not."""
    return [_fp8_inputs.of_call(part, x) if type(part) is QuantizedLinear else None for part in parts]


def _product(x: Any, operands: Any, activation: str | None, residual: Any) -> Any:
    if activation is None and type(operands[0]) in PLAIN:
        return layers.multiply(x, operands[0], operands[1], residual)
    multiply = linear if type(operands[0]) in PLAIN else quantized_linear
    return multiply(x, operands[0], operands[1], activation=activation, residual=residual)


def _trains(x: Any, weights: Any, biases: Any) -> bool:
    """Return whether dense products need a gradient. A program is exported for inference, even with gradients on."""
    if not torch.is_grad_enabled() or is_exporting():
        return False
    return all([type(weight) in PLAIN for weight in weights]) and needs_gradient(x, *weights, *biases)


def _apart(x: Any, weights: Any, biases: Any) -> Any:
    """Return the results of dense products that need a gradient. A compiler gets one operator."""
    if training.is_eager():
        return training.products(x, weights, biases)
    return multi_linear(x, weights, biases).split_with_sizes([weight.shape[0] for weight in weights], -1)


def projections(x: Any, *parts: Any) -> Any:
    """Return the results of linear layers, or None if they must be called."""
    operands, (how, *others) = _weights(parts, x), _in_fp8(parts, x)
    if operands is None or any([other != how for other in others]):
        return None
    weights, biases = operands
    if how is not None:
        codes, scales = _fp8_inputs.quantized(x, how)
        joined = scaled_multi_linear(codes, scales, weights, biases, dtype=x.dtype)
    elif _trains(x, weights, biases):
        return _apart(x, weights, biases)
    else:
        joined = multi_linear(x, weights, biases)
    return joined.split_with_sizes([weight.shape[0] for weight in weights], -1)


def _gate(activation: Any, gate: Any, up: Any, force: bool, consumer: Any, value: Any = None) -> Any:
    """`consumer` is the layer that alone takes the result, and is called next, or None. `value` is for that alone."""
    kind = _activation(activation)
    if kind is None or kind == "relu" or not (suits(gate, force) and suits(up, force)):
        return activation(gate) * up
    if gate.dtype != up.dtype or gate.shape != up.shape:
        return activation(gate) * up
    if consumer is not None and needs_gradient(gate, up) and training.is_eager():
        operands = _operands(consumer, gate)
        if operands is not None and type(operands[0]) in PLAIN and gate.dtype == training.product_type(gate):
            return Gated(kind, gate, up, operands[0], operands[1], value)
    return silu_mul(gate, up) if kind == "silu" else gelu_mul(gate, up, approximate=layers.APPROXIMATIONS[kind])


def _gate_in_training(block: Any, activation: Any, x: Any, weights: Any, biases: Any, consumer: Any) -> Any:
    """gated_linear's backward pass would multiply again, so gate and up are kept."""
    kind, value = _activation(activation), None
    if consumer is not None and kind != "relu" and training.is_eager() and bypassable(consumer) is not None:
        gate, up, value = training.products(x, weights, biases, activation=kind)
    else:
        gate, up = _apart(x, weights, biases)
    return _gate(activation, gate, up, block._gokern.force, consumer, value)


def gate(block: Any, activation: Any, left: Any, right: Any, gate_left: bool, consumer: Any = None) -> Any:
    if not gate_left:
        left, right = right, left
    if isinstance(activation, nn.Module) and activation.__dict__.get("inplace"):  # others may read its input
        return activation(left) * right
    return _gate(activation, left, right, block._gokern.force, consumer)


def gated(block: Any, gate: Any, activation: Any, up: Any, x: Any, consumer: Any = None) -> Any:
    kind = _activation(activation)
    if kind is None:
        return activation(gate(x)) * up(x)
    operands, (how, other) = _weights((gate, up), x), _in_fp8((gate, up), x)
    if operands is None or operands[0][0].shape != operands[0][1].shape or how != other:
        return _gate(activation, gate(x), up(x), block._gokern.force, consumer)
    if how is not None:
        arguments = *_fp8_inputs.quantized(x, how), *operands[0], *operands[1]
        return scaled_gated_linear(*arguments, activation=kind, dtype=x.dtype)
    if _trains(x, *operands):
        return _gate_in_training(block, activation, x, operands[0], operands[1], consumer)
    return gated_linear(x, *operands[0], *operands[1], activation=kind)


def gated_halves(block: Any, both: Any, activation: Any, x: Any, gate_first: bool, consumer: Any = None) -> Any:
    kind, operands, order = _activation(activation), _operands(both, x), 1 if gate_first else -1
    if kind is None or operands is None or type(operands[0]) not in PLAIN or operands[0].size(0) % 2:
        gate, up = both(x).chunk(2, -1)[::order]
        return _gate(activation, gate, up, block._gokern.force, consumer)
    weight, bias = operands
    weights, biases = weight.chunk(2)[::order], (None, None) if bias is None else bias.chunk(2)[::order]
    if _trains(x, weights, biases):
        return _gate_in_training(block, activation, x, weights, biases, consumer)
    return gated_linear(x, *weights, *biases, activation=kind)


def activated(layer: Any, activation: Any, x: Any) -> Any:
    kind = _activation(activation)
    operands = None if kind is None or _in_fp8([layer], x)[0] is not None else _operands(layer, x)
    if operands is None or _trains(x, operands[:1], operands[1:]):  # a fused backward pass multiplies again
        return activation(layer(x))
    return _product(x, operands, kind, None)


def _are_idle(dropouts: Any) -> bool:
    for dropout in dropouts:
        if type(dropout) is tuple:
            idle = dropout[0] is _DROPOUT and not (dropout[2] and dropout[1])
        elif type(dropout) is nn.Dropout:
            idle = nn.Dropout.forward is _DROP and not (dropout.training and dropout.p) and is_unobserved(dropout)
        else:
            idle = type(dropout) is nn.Identity and nn.Identity.forward is _KEEP and is_unobserved(dropout)
        if not idle:
            return False
    return True


def _dropped(dropouts: Any, x: Any) -> Any:
    for dropout in dropouts:
        x = dropout[0](x, p=dropout[1], training=dropout[2]) if type(dropout) is tuple else dropout(x)
    return x


def _is_result(y: Any, x: Any, weight: Any) -> bool:
    """Return whether a value has the type and shape of a product."""
    return suits(y, True) and y.dtype == training.product_type(x) and y.shape == (*x.shape[:-1], weight.shape[0])


def plus(part: Any, dropouts: Any, residual: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return `residual + dropouts(part(...))`."""
    if _are_idle(dropouts):
        x = args[0] if len(args) == 1 and not kwargs else None
        if type(x) is Gated and _is_result(residual, x.gate, x.weight):
            return x.product(residual)
        record = None if type(part) is QuantizedLinear else bypassable(part)
        if record is None:
            operands = _operands(part, x) if type(part) is QuantizedLinear else None
        elif record.adding is not None and not record.adds_to_first:
            return record.adding(part, *args, _gokern_residual=residual, **kwargs)
        else:
            operands = layers.product_operands(part, record, x) if type(record.formula) is Product else None
        if operands is not None and _is_result(residual, x, operands[0]):
            if (how := _in_fp8([part], x)[0]) is None:
                return _product(x, operands, None, residual)
            codes, scales = _fp8_inputs.quantized(args[0], how)
            return scaled_linear(codes, scales, operands[0], None, operands[1], residual=residual, dtype=residual.dtype)
    return residual + _dropped(dropouts, part(*args, **kwargs))


def plus_first(part: Any, dropouts: Any, residual: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As `plus`, for the first of a part's results."""
    record = bypassable(part) if _are_idle(dropouts) else None
    if record is not None and record.adding is not None and record.adds_to_first:
        return record.adding(part, *args, _gokern_residual=residual, **kwargs)
    first, *rest = part(*args, **kwargs)
    return residual + _dropped(dropouts, first), *rest


def _norm_of_rows(norm: Any, x: Any) -> Any:
    """Return the record of a norm that need not be called, its weight and its bias, if one kernel computes it."""
    record = bypassable(norm)
    formula: Any = None if record is None else record.formula
    if type(formula) is not Norm or len(formula.shape or ()) > 1 or (formula.offset and formula.kind != "rms_norm"):
        return None
    operands = layers.norm_operands(norm, record, x)
    return None if operands is None else (record, *operands)


def add_norm(norm: Any, a: Any, b: Any) -> Any:
    """Return `norm(a + b)` and the sum."""
    found = _norm_of_rows(norm, a)
    if found is None or not (suits(b, found[0].force) and b.dtype == a.dtype and b.shape == a.shape):
        return norm_beside(norm, a + b)
    record, weight, bias = found
    formula, eps = record.formula, layers.epsilon(record.formula, a)
    if formula.kind == "rms_norm":
        result, total = add_rms_norm(a, b, weight, eps, offset=formula.offset)
    else:
        result, total = add_layer_norm(a, b, weight, bias, eps)
    layers.recomputable(result, norm, formula, total, (weight, bias))
    return result, total


def norm_beside(norm: Any, x: Any) -> Any:
    """Return `norm(x)`, and `x` for use as a residual."""
    trains = torch.is_grad_enabled() and needs_gradient(x) and training.is_eager()
    found = _norm_of_rows(norm, x) if trains else None
    if found is None:
        return norm(x), x
    record, weight, bias = found
    formula, eps = record.formula, layers.epsilon(record.formula, x)
    numbers = (eps, formula.offset or None) if formula.kind == "rms_norm" else (eps,)
    result, residual = training.norm_beside(x, weight, bias, formula.kind, numbers)
    layers.recomputable(result, norm, formula, x, (weight, bias))
    return result, residual


def head(block: Any, labels: Any, layer: Any, x: Any) -> Any:
    """Return `layer(x)`, which waits to be read if the block's loss can do without it. A CUDA graph could not wait."""
    if labels is not None and torch.is_grad_enabled() and loss.is_served(block.loss_function):
        operands: Any = _operands(layer, x) if type(x) is torch.Tensor else None
        trains = operands is not None and _trains(x, operands[:1], operands[1:]) and not is_traced([x])
        if trains and x.numel() and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return logits.deferred(x, *operands)
    return layer(x)


def loss_function(block: Any, function: Any) -> Any:
    """Return what a block calls in place of its loss function."""
    return loss.substitute(function, block._gokern.force)


@dataclass(frozen=True)
class Rotation:
    function: Callable[..., Any]
    formula: Rotary
    premises: Premises


def rotate(block: Any, known: Rotation, function: Any, /, *args: Any, **options: Any) -> Any:
    formula, tensors = known.formula, args[:-2]
    cos, sin = (args[-1], args[-2]) if formula.sin_first else args[-2:]
    same = function is known.function and (not isinstance(function, nn.Module) or _has_no_hub_kernel(block, function))
    if same and hold(known.premises, block) and _fit(formula, tensors, cos, sin, block):
        return layers.rotate(formula, tensors, cos, sin)
    return function(*args, **options)


def _has_no_hub_kernel(block: Any, wrapper: nn.Module) -> bool:
    """The `kernels` package sets the `forward` of a function's wrapper, or of a block's own copy of that."""
    return all([is_unobserved(each) for each in (wrapper, *block.__dict__.get("_kernel_funcs", {}).values())])


def _fit(formula: Rotary, tensors: Any, cos: Any, sin: Any, block: Any) -> bool:
    """Return whether a rotary function's arguments are of the forms in which it was confirmed."""
    if type(cos) not in PLAIN or type(sin) not in PLAIN or cos.shape != sin.shape or cos.dtype != sin.dtype:
        return False
    if not (cos.dim() == 3 or (formula.axis is None and 2 <= cos.dim() <= 4)):
        return False
    width = cos.size(-1) * (2 if formula.angles == "pair" else 1)
    for x in tensors:
        if not (suits(x, block._gokern.force) and x.dim() == 4 and x.dtype == tensors[0].dtype):
            return False
        if x.dtype != cos.dtype and not (cos.dtype == torch.float32 and x.dtype.itemsize == 2):
            return False
        if x.size(3) != width and not (formula.partial and x.size(3) > width):
            return False
        if not _has_angles_for_each_token(formula, x, cos):
            return False
    return bool(width > 0 and width % 2 == 0)


def _has_angles_for_each_token(formula: Rotary, x: Any, cos: Any) -> bool:
    """With more or fewer, a function may slice them, or spare some tokens as DINOv3's does."""
    if formula.axis is not None:
        return bool(cos.size(1) == x.size(3 - formula.axis) and (cos.size(0) == 1 or cos.size(0) == x.size(0)))
    sizes = zip(cos.shape[:-2], x.shape[4 - cos.dim() : 2], strict=True)
    return bool(cos.size(-2) == x.size(2)) and all([size == 1 or size == full for size, full in sizes])


def served(block: Any, function: Any) -> Any:
    """Return what a block calls in place of an attention function, or of one that makes its mask."""
    return attention.substitute(function, block._gokern.force)


def attend_scaled(block: Any, function: Any, factor: Any, module: Any, query: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call an attention function with `query * factor`, and no further scaling."""
    ours = served(block, function)
    if ours is function or type(factor) is not float or not interface.takes_scaling(function):
        return ours(module, query * factor, *args, scaling=1.0, **kwargs)
    return ours(module, query, *args, scaling=factor, **kwargs)
