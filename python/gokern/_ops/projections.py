"""Linear layers that multiply one input by several weights, each read where it lies.

A weight is `(outputs, inputs)`: an array of `x`'s type, or a `QuantizedWeight`. A bias is `(outputs,)`. Sums, autocast,
`out`, `device` and `variant` are as for `linear`, and so is `precision`, which a quantised weight ignores.
"""

from collections.abc import Sequence
from typing import Any

from .._call._entry import caller
from ._layers import layer_arguments, several_layers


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
    layers = several_layers("multi_linear", weights, biases)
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
    layers = *layer_arguments(gate, gate_bias), *layer_arguments(up, up_bias)
    return caller()("gated_linear", out, device, variant, x, *layers, activation, precision)
