"""Mixtures of experts, and the grouped linear layer that they are made of.

A layer's weight is `(experts, outputs, inputs)`: an array of `x`'s type at any strides, or a `QuantizedWeight`. Its
bias is `(experts, outputs)`. Sums, autocast, `out`, `device` and `variant` are as for `linear`.
"""

from typing import Any

from .._call._entry import caller
from ._layers import layer_arguments


def grouped_linear(
    x: Any,
    weight: Any,
    offsets: Any,
    bias: Any = None,
    *,
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `x @ weight[e].T + bias[e]` for the rows of `x` from `offsets[e]` to `offsets[e + 1]`, for each expert.

    `offsets` has one integer more than there are experts, and stays on the device. Rows outside them give zeros.
    """
    return caller()("grouped_linear", out, device, variant, x, *layer_arguments(weight, bias), offsets)


def moe(
    x: Any,
    gate_up: Any,
    down: Any,
    experts: Any,
    weights: Any,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    *,
    activation: str = "silu",
    interleaved: bool = False,
    alpha: float = 1.702,
    limit: float | None = None,
    residual: Any = None,
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return, for each token, the weighted sum of its experts' gated feed-forward layers.

    `x` is `(tokens, H)`, `gate_up` `(E, 2I, H)` and `down` `(E, H, I)`. `experts` and `weights` are `(tokens, top_k)`,
    and the expert `E` is none. The gate's rows come before up's, or alternate with them if `interleaved`.

    The gate is `activation(gate) * up`, or for "swiglu_oai" `gate * sigmoid(alpha * gate) * (up + 1)`. A `limit` first
    clamps `gate` from above and `up` on both sides. `residual` is added to the result, and may be `out`.
    """
    layers = *layer_arguments(gate_up, gate_up_bias), *layer_arguments(down, down_bias)
    gate = activation, interleaved, alpha, limit
    return caller()("moe", out, device, variant, x, *layers, experts, weights, *gate, residual)
