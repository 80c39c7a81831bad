"""The shape rules and the derivatives of the products with several weights."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._ops.quantized.format import parse
from .._gradients import About, Gradient, Needs, Values, cast, run
from ._gate import through_gate


class Layer(NamedTuple):
    """Four of an operation's arguments, or what goes with each."""

    weight: Any
    order: Any
    format: Any
    bias: Any

    @property
    def outputs(self) -> Any:
        return 0 if self.weight is None else self.weight.size(0) if self.format is None else parse(self.format).n

    def product(self, x: Tensor, precision: str | None) -> Any:
        return run("multi_linear", x, *self, *(None,) * 8, precision)


def _layers(values: Sequence[Any]) -> list[Layer]:
    return [Layer(*values[i : i + 4]) for i in range(0, len(values) - 3, 4)]


def _multi_rule(x: Tensor, **layers: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], sum(layer.outputs for layer in _layers(list(layers.values())))))


def _gated_rule(x: Tensor, **layers: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], _layers(list(layers.values()))[0].outputs))


def through_layers(
    needs: Needs, x: Any, layers: Sequence[Layer], grads: Sequence[Tensor], precision: str | None = None
) -> Values:
    """Return the gradients of x and of the layers' arguments, from those of the layers' results."""
    of_x, precision = None, precision or "exact"
    found: list[Any] = []
    for layer, needed, grad in zip(layers, _layers(needs[1:]), grads, strict=True):
        of_weight = None
        if needs[0] and layer.weight is not None:
            weight = layer.weight if layer.format is None else cast(run("dequantize", *layer[:3]), grad.dtype)
            of_x = run("linear", grad, weight.mT, None, None, of_x, precision)
        if needed.weight:
            count = math.prod(x.shape[:-1])
            of_weight = run("matmul", grad.reshape(count, grad.size(-1)).mT, x.reshape(count, x.size(-1)), precision)
        found += of_weight, None, None, grad
    return of_x, *found


def _keep_multi(needs: Needs, result: Tensor, x: Tensor, *args: Any) -> Values:
    layers = _layers(args)
    kept = [value for layer in layers for value in ((*layer[:3], None) if needs[0] else (None,) * 4)]
    return x if any(needs[1::4]) else None, [layer.outputs for layer in layers], *kept, args[-1]


def _multi(needs: Needs, grad: Tensor, x: Any, outputs: list[Any], *args: Any) -> Values:
    return through_layers(needs, x, _layers(args), grad.split_with_sizes(outputs, -1), args[-1])


def _gated(needs: Needs, grad: Tensor, x: Tensor, *args: Any) -> Values:
    layers, (activation, precision) = _layers(args), args[-2:]
    gate, up = (layer.product(x, precision) for layer in layers)
    return through_layers(needs, x, layers, through_gate(grad, gate, up, activation), precision)


_BY_TORCH = "the sums for the biases; a copy, if the rows cannot be viewed as a matrix"
_RUNS_ON = "gokern; a quantised weight gets none"

GRADIENTS = {
    "multi_linear": Gradient(
        _keep_multi,
        _multi,
        About("`gk.linear` for `x` and `gk.matmul` for each weight", "`x` and the weights", _BY_TORCH, "yes", _RUNS_ON),
    ),
    "gated_linear": Gradient(
        lambda needs, result, *args: args,
        _gated,
        About(
            "both products again, a fused kernel, and then as for `multi_linear`",
            "the operands",
            f"{_BY_TORCH}; the value of `relu`",
            "without an activation",
            _RUNS_ON,
        ),
    ),
}
RULES = {"multi_linear": _multi_rule, "gated_linear": _gated_rule}
