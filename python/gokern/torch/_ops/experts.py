"""The shape rules and the derivatives of the grouped layer and of a mixture of experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops.quantized.format import parse
from .._gradients import About, Gradient, Needs, Values, cast, run
from .projections import Layer


def _grouped_rule(x: Tensor, weight: Tensor, weight_format: str | None, **_: Any) -> Tensor:
    return x.new_empty((x.size(0), weight.size(1) if weight_format is None else parse(weight_format).n))


def _product(x: Any, weight: Any, offsets: Tensor) -> Any:
    return run("grouped_linear", x, weight, None, None, None, offsets)


def _of_input(grad: Tensor, layer: Layer, offsets: Tensor) -> Any:
    weight = layer.weight if layer.format is None else cast(run("dequantize", *layer[:3]), grad.dtype)
    return _product(grad, weight.mT, offsets)


def _sums(grad: Tensor, x: Any, offsets: Tensor) -> Any:
    return run("grouped_weight_gradient", grad, x, offsets, offsets.size(0) - 1)


def _is_transposed(weight: Tensor) -> bool:
    return bool(weight.stride(1) == 1 and weight.stride(2) != 1)


def _of_layer(needs: Needs, grad: Tensor, x: Any, offsets: Tensor, transposed: bool, factors: Any = None) -> Values:
    """Return the gradients of a layer's arguments. `factors` multiplied its bias in each row.

    The weight's has that weight's layout, or autograd would copy it.
    """
    of_weight = of_bias = None
    if needs[0]:
        of_weight = _sums(x, grad, offsets).mT if transposed else _sums(grad, x, offsets)
    if needs[3]:
        of_bias = _sums(grad, grad.new_ones(grad.size(0), 1) if factors is None else factors, offsets).squeeze(2)
    return of_weight, None, None, of_bias


def _keep_grouped(needs: Needs, result: Tensor, x: Tensor, *args: Any) -> Values:
    *layer, _, offsets = args
    return x if needs[1] else None, offsets, _is_transposed(layer[0]), *(layer if needs[0] else (None,) * 3)


def _grouped(needs: Needs, grad: Tensor, x: Any, offsets: Tensor, transposed: bool, *weight: Any) -> Values:
    of_x = _of_input(grad, Layer(*weight, None), offsets) if needs[0] else None  # type: ignore[call-arg]
    return of_x, *_of_layer(needs[1:], grad, x, offsets, transposed)


def _through_sums(needs: Needs, of_sums: Tensor, grad: Any, x: Any, offsets: Tensor) -> Values:
    return _product(x, of_sums, offsets) if needs[0] else None, _product(grad, of_sums.mT, offsets) if needs[
        1
    ] else None


def _through_experts(needs: Needs, grad: Tensor, x: Tensor, args: Sequence[Any]) -> Values:
    """Work on rows that are sorted by expert, and compute the first product again."""
    gate_up, down, (experts, weights, *gate) = Layer(*args[:4]), Layer(*args[4:8]), args[8:]
    count = down.weight.size(0)
    offsets, order, positions = run("moe_sort", experts, count)
    tokens = order.flatten() // max(experts.size(1), 1)
    rows, grads = (run("embedding", tokens, each, None) if each.size(0) else each for each in (x, grad))
    factors = weights.flatten()[order.flatten(), None]
    inner = run("grouped_linear", rows, *gate_up, offsets)
    of_inner, hidden, of_factors = run("moe_gate_backward", _of_input(grads, down, offsets), inner, factors, *gate)
    of_x = of_weights = None
    if needs[0]:
        of_x = run("moe_combine", _of_input(of_inner, gate_up, offsets), experts, positions, count)
    if needs[10]:
        if down.bias is not None:
            of_factors = of_factors + _product(grads, down.bias[:, None], offsets)
        of_weights = of_factors.flatten()[positions].masked_fill((experts < 0) | (experts > count), torch.nan)
    of_gate_up = _of_layer(needs[1:], of_inner, rows, offsets, _is_transposed(gate_up.weight))
    of_bias = cast(factors, grad.dtype) if needs[8] else None
    of_down = _of_layer(needs[5:], grads, hidden, offsets, _is_transposed(down.weight), of_bias)
    return of_x, *of_gate_up, *of_down, None, of_weights


def _moe(needs: Needs, grad: Tensor, x: Tensor, *args: Any) -> Values:
    found = _through_experts(needs, grad, x, args) if any(needs[:11]) else (None,) * 11
    return *found, None, None, None, None, grad


_RUNS_ON = "gokern; a quantised weight gets none"

GRADIENTS = {
    "grouped_linear": Gradient(
        _keep_grouped,
        _grouped,
        About(
            "`gk.grouped_linear` for `x`, and a grouped product for the weight and the bias",
            "`x`, the weight and the offsets",
            second="yes",
            runs_on=_RUNS_ON,
        ),
    ),
    "grouped_weight_gradient": Gradient(
        lambda needs, result, grad, x, offsets, count: (grad if needs[1] else None, x if needs[0] else None, offsets),
        _through_sums,
        About("`gk.grouped_linear`", "the operands", second="yes"),
    ),
    "moe": Gradient(
        lambda needs, result, *args: args[:-1],
        _moe,
        About(
            "the sort and the first product again, a fused kernel for the gate, and four grouped products",
            "the operands, but not `residual`",
            "permuting `weights` and their gradient",
            runs_on=_RUNS_ON,
        ),
    ),
}
RULES = {"grouped_linear": _grouped_rule, "moe": lambda x, **_: x.new_empty(x.shape)}
