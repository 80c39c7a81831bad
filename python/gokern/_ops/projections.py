"""Linear layers that multiply one input by several weights, each read where it lies.

A weight is `(outputs, inputs)`: an array of `x`'s type, or a `QuantizedWeight`. A bias is `(outputs,)`. Sums, autocast,
`out`, `device` and `variant` are as for `linear`, and so is `precision`, which a quantised weight ignores.
"""

from collections.abc import Sequence
from typing import Any

from .._call._entry import caller
from .quantized import QuantizedWeight

_MOST_WEIGHTS = 3


def _layer(weight: Any, bias: Any) -> tuple[Any, ...]:
    if isinstance(weight, QuantizedWeight):
        return weight._packed, weight._order, weight._text, bias
    return weight, None, None, bias


def _refusal(weights: Any, biases: Any) -> Exception:
    for name, value in ("weights", weights), ("biases", () if biases is None else biases):
        if not isinstance(value, (list, tuple)):
            return TypeError(f"multi_linear: {name} is of type {type(value).__name__}, but must be a list or a tuple")
    if not 0 < len(weights) <= _MOST_WEIGHTS:
        return ValueError(f"multi_linear: there are {len(weights)} weights, but must be 1 to {_MOST_WEIGHTS}")
    return ValueError(f"multi_linear: there are {len(weights)} weights and {len(biases)} biases, but must be as many")


def multi_linear(
    x: Any,
    weights: Sequence[Any],
    biases: Sequence[Any] | None = None,
    *,
    precision: str = "exact",
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `x @ weight.T + bias` for each of one to three weights, side by side along the last axis.

    `biases` is None, or has an array or None for each weight.
    """
    count = len(weights) if isinstance(weights, (list, tuple)) else 0
    if not 0 < count <= _MOST_WEIGHTS or not (
        biases is None or (isinstance(biases, (list, tuple)) and len(biases) == count)
    ):
        raise _refusal(weights, biases)
    layers: tuple[Any, ...] = ()
    for i in range(count):
        if weights[i] is None:
            raise TypeError(f"multi_linear: weights[{i}] is None, but must be an array or a QuantizedWeight")
        layers += _layer(weights[i], None if biases is None else biases[i])
    layers += (None,) * (4 * (_MOST_WEIGHTS - count))
    return caller()("multi_linear", out, device, variant, x, *layers, precision)


def gated_linear(
    x: Any,
    gate: Any,
    up: Any,
    gate_bias: Any = None,
    up_bias: Any = None,
    *,
    activation: str | None = "silu",
    precision: str = "exact",
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `activation(x @ gate.T + gate_bias) * (x @ up.T + up_bias)`.

    `activation` is as for `linear`. The weights may be the two halves of one array.
    """
    layers = *_layer(gate, gate_bias), *_layer(up, up_bias)
    return caller()("gated_linear", out, device, variant, x, *layers, activation, precision)
